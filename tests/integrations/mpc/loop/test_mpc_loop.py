"""The loop in Python: estimator, feed-forward, target and bad input."""

import numpy as np
import pytest
from loop_cases import RESTS, Simulation, linear_controller, problem, stated
from mpc_cases import MASS
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import ControlLaw, LinearMPC
from raddt_integrations.mpc.loop.estimator import Estimator
from raddt_integrations.mpc.loop.loop import BatchLoop
from scipy.linalg import solve_discrete_are
from scipy.optimize import linprog
from scipy.signal import StateSpace

CORNER = [0.8878, 0.709]  # of the reactor's setpoints
RANGE = np.array([0.02, 0.1])


@pytest.mark.parametrize("source", [problem, linear_controller])
def test_the_reactor_has_no_offset_despite_disturbances_and_a_wrong_gain(source):
    plant = Simulation(problem("cstr"), gain=0.9)
    loop = source("cstr").start()
    plant.run(loop, 50, CORNER, measured=[353], unmeasured=[0.01])
    assert (np.abs(plant.tracked - CORNER) < 1e-4 * RANGE).all()
    assert loop.status == 0


def test_a_wrong_gain_is_not_taken_for_a_push_on_a_slow_state():
    mpc = LinearMPC(**stated("afti16"), offset_free=True)
    plant = Simulation(mpc, gain=1.1)
    plant.run(mpc.start(), 60, [0.1, 5])
    assert_allclose(plant.tracked, [0.1, 5], rtol=0.02)


@pytest.mark.parametrize(
    ("name", "x0", "u0", "signals"),
    [
        ("dc_servo", None, None, {"reference": 3}),
        ("dc_servo", [1, 0.2, 20.5, -3], [100], {"reference": -3}),
        ("afti16", [200, 0.1, 1, -4], [3, -3], {"reference": [0.2, 10]}),
        ("cstr", [0.86, 327, 0.6], None, {"reference": CORNER, "measured": [352]}),
        ("mixed sensors", [1, -1], None, {}),
    ],
)
def test_on_the_exact_model_the_loop_is_exact_mpc_on_the_true_state(name, x0, u0, signals):
    mpc = problem(name)
    plant = Simulation(mpc, x0)
    loop = mpc.start(x0, u0)
    model = plant.plant
    previous = model.u_op if u0 is None else u0
    constants = [
        signals.get("measured", model.measured_op) - model.measured_op,
        np.zeros(model.B_estimated.shape[1]),
        signals.get("reference", 0) - model.tracked @ model.x_op,
    ]
    for _ in range(20):
        u = loop.step(plant.y, **signals)
        assert_allclose(loop.estimate, plant.x, atol=1e-9)
        held = [previous - model.u_op] if model.has_previous_input else []
        assert_allclose(u - model.u_op, mpc.solve(np.hstack([plant.x - model.x_op, *held, *constants])).u, atol=1e-5)
        plant.apply(u, signals.get("measured"))
        previous = u


def test_the_estimator_finds_a_state_that_it_was_not_told():
    plant = Simulation(problem("dc_servo"), [1, 0, 20, 0])
    loop = problem("dc_servo").start()
    plant.run(loop, 80, reference=0.5)
    assert_allclose(plant.tracked, 0.5, atol=1e-3)


def test_none_keeps_the_last_signals():
    told, untold = problem("cstr").start(), problem("cstr").start()
    y = stated("cstr")["x_op"]
    assert_allclose(untold.step(y), stated("cstr")["u_op"])
    told.step(y)
    assert_array_equal(told.step(y, CORNER, 352), untold.step(y, CORNER, 352))
    assert_array_equal(told.step(y, CORNER, 352), untold.step(y))


def test_an_unreachable_setpoint_gives_the_nearest_steady_state_and_no_wind_up():
    def state_after_recovery(steps_beyond):
        plant = Simulation(problem("cstr"), gain=0.9)
        loop = problem("cstr").start()
        plant.run(loop, steps_beyond, [0.8778, 2.0], unmeasured=[0.005])
        assert loop.status == 3
        assert_allclose(plant.tracked, loop.target, atol=1e-5)
        assert 0.858 < loop.target[1] < 0.859  # the level's bound
        plant.run(loop, 20, CORNER, unmeasured=[0.005])
        assert (np.abs(plant.tracked - CORNER) < 1e-3 * RANGE).all()
        return plant.x

    assert_allclose(state_after_recovery(40), state_after_recovery(120), rtol=1e-6)


@pytest.mark.parametrize("name", ["cstr", "afti16", "spare input"])
def test_the_target_alters_just_the_setpoints_that_no_steady_state_meets(name):
    formulation = problem(name)._formulation
    model, plant, design = formulation.model, formulation.plant, formulation.loop_design
    n, m = plant.B.shape
    rng = np.random.default_rng(0)
    references = rng.normal(size=(30, len(plant.tracked))) * np.geomspace(1, 100, 30)[:, None] * design.target.scale
    box = np.hstack([plant.measured_box, plant.estimated_box])
    disturbances = 0.3 * rng.uniform(*box, (30, box.shape[1]))

    def is_reachable(reference, disturbance):
        equations = np.block([[plant.A - np.eye(n), plant.B], [plant.tracked, np.zeros((len(reference), m))]])
        right_side = np.append(-np.hstack([plant.B_measured, plant.B_estimated]) @ disturbance, reference)
        rows = np.pad(model.rows.after[:, :n], ((0, 0), (0, m)))
        limits = np.append(model.rows.bounds[:, 1], -model.rows.bounds[:, 0])
        bounds = [(None, None)] * n + model.u_bounds.T.tolist()
        return linprog(np.zeros(n + m), np.vstack([rows, -rows]), limits, equations, right_side, bounds).success

    targets = design.target.nearest(references, disturbances, design.reference_box)
    is_kept = (targets == references).all(axis=1)
    assert 0 < is_kept.sum() < len(is_kept)
    for reference, disturbance, target, kept in zip(references, disturbances, targets, is_kept, strict=True):
        assert is_reachable(reference, disturbance) == kept
        assert is_reachable(target, disturbance)
        if not kept:
            toward = (reference - target) / np.linalg.norm((reference - target) / design.target.scale)
            assert not is_reachable(target + 0.05 * toward, disturbance)


def test_a_reachable_setpoint_beyond_the_range_is_met_and_flagged():
    plant = Simulation(problem("dc_servo"))
    loop = problem("dc_servo").start()
    plant.run(loop, 90, reference=5)
    assert_allclose(plant.tracked, 5, atol=1e-3)
    assert loop.status == 3


@pytest.mark.parametrize("source", [problem, linear_controller])
@pytest.mark.parametrize("name", RESTS)
def test_a_plant_at_rest_is_taken_over_with_no_jolt(name, source):
    plant, u0 = Simulation.at_rest(problem(name), **RESTS[name])
    for x0 in plant.x, None:
        inputs = plant.run(source(name).start(x0, u0), 10, **RESTS[name])
        assert_allclose(inputs, np.tile(u0, (10, 1)), rtol=1e-5)


def test_the_first_state_stands_in_for_a_missing_first_reading():
    plant, u0 = Simulation.at_rest(problem("dead time"), **RESTS["dead time"])
    assert_allclose(problem("dead time").start(plant.x, u0).step([None], 5.5, 2.2), u0)


@pytest.mark.parametrize(("bad", "status"), [(np.nan, 1), (None, 1), (-np.inf, 1), (1e30, 2)])
def test_a_missing_setpoint_or_disturbance_keeps_its_last_value(bad, status):
    hit, spared = problem("cstr").start(), problem("cstr").start()
    y = [0.87, 325, 0.66]
    hit.step(y, CORNER, 351)
    spared.step(y, CORNER, 351)
    assert_array_equal(hit.step(y, [bad, 0.65], [bad]), spared.step(y, [CORNER[0], 0.65], 351))
    assert hit.status == status
    assert_array_equal(hit.step(y), spared.step(y))
    assert hit.status == 0


@pytest.mark.parametrize("name", ["cstr", "afti16", "cart_pendulum", "mixed sensors", "rate limits"])
def test_on_the_exact_model_missing_readings_change_only_the_status(name):
    mpc = problem(name)
    x0 = Simulation(mpc).x + 0.01
    plant, hit, spared = Simulation(mpc, x0), mpc.start(x0), mpc.start(x0)
    for is_missing in np.random.default_rng(0).random((20, len(plant.y))) < 0.5:
        u = spared.step(plant.y)
        assert_allclose(hit.step(np.where(is_missing, np.nan, plant.y)), u, atol=1e-7)
        assert hit.status == is_missing.any()
        plant.apply(u)


@pytest.mark.parametrize("periods", [[1, 1, 4], [7, 1, 1], [2, 3, 5]])
def test_sensors_that_are_read_seldom_leave_no_offset(periods):
    plant, loop = Simulation(problem("cstr"), gain=0.9), linear_controller("cstr").start()
    for step in range(200):
        u = loop.step(np.where(step % np.array(periods), np.nan, plant.y), CORNER, [353])
        plant.apply(u, [353], [0.005])
    assert (np.abs(plant.tracked - CORNER) < 1e-2 * RANGE).all()


def test_the_other_sensors_hold_an_unstable_plant_when_one_is_dead():
    plant, loop = Simulation(problem("cart_pendulum"), [0, 0, 0, 0.1], gain=0.9), problem("cart_pendulum").start()
    for _ in range(200):
        plant.apply(loop.step([*plant.y[:3], np.nan]))
    assert_allclose(plant.x, 0, atol=1e-4)


def test_gaps_are_bridged_as_by_the_textbook_kalman_filter():
    rng = np.random.default_rng(0)
    A, C, noise = rng.normal(size=(3, 3)) / 2, rng.normal(size=(2, 3)), 0.01 * rng.normal(size=(3, 3))
    Q, R = noise @ noise.T, np.diag([1e-4, 4e-4])
    P = solve_discrete_are(A.T, C.T, Q, R)
    S = C @ P @ C.T + R
    estimator = Estimator(C, P @ C.T @ np.linalg.inv(S), A, np.ones(3), np.linalg.cholesky(S))
    expected, prediction, doubt = np.zeros(3), np.zeros((1, 3)), np.zeros((1, 3, 3))
    for y, is_read in zip(rng.normal(size=(30, 2)), rng.random((30, 2)) < 0.6, strict=True):
        seen = C[is_read]
        gain = P @ seen.T @ np.linalg.inv(seen @ P @ seen.T + R[is_read][:, is_read])
        expected = A @ (expected + gain @ (y[is_read] - seen @ expected))
        P = A @ (P - gain @ seen @ P) @ A.T + Q
        estimate, doubt = estimator.bridge(prediction, doubt, np.where(is_read, y, np.nan)[None])
        prediction = estimate @ A.T
        assert_allclose(prediction[0], expected, atol=1e-5)


@pytest.mark.parametrize("n", [1, 2])
def test_a_range_alone_gives_every_output_a_setpoint_whatever_c_is(n):
    case = {"Q_y": 1, "R": 0.1, "horizon": 5, "reference_min": -1, "reference_max": 1}
    A, B = 0.9 * np.eye(n), 0.1 * np.eye(n)
    expected = LinearMPC(A, B, tracked_outputs=range(n), **case).start().step([0] * n, [0.5] * n)
    system = StateSpace(A, B, np.eye(n), 0 * B, dt=1)
    for mpc in (
        LinearMPC(A, B, C=np.eye(n), **case),
        LinearMPC(A, B, **case),
        LinearMPC.from_state_space(system, **case),
    ):
        assert_allclose(mpc.start().step([0] * n, [0.5] * n), expected)


def test_exact_mpc_recovers_where_it_is_infeasible_even_without_a_sample_box():
    mpc = LinearMPC(**MASS, u_min=-1, u_max=1, x_max=[3, None])
    plant = Simulation(mpc, [3, 2])
    loop = mpc.start()
    assert_allclose(plant.run(loop, 1), -1)
    assert loop.status == 4
    plant.run(loop, 40)
    assert loop.status == 0
    assert_allclose(plant.x, 0, atol=1e-6)


def test_a_function_runs_in_the_loop_too():
    def law(x):
        return -0.5 * x if x[0] < 2 else None

    loop = ControlLaw(law, lambda x, u: x + u, sample_min=-1, sample_max=1, u_min=-1, u_max=1).start()
    assert (loop.step(0.5).tolist(), loop.status) == ([-0.25], 0)
    assert (loop.step(3).tolist(), loop.status) == ([-0.25], 4)
    assert (loop.step(np.nan).tolist(), loop.status) == ([0], 1)


def test_the_loop_does_not_depend_on_units():
    case = stated("cstr")
    unit = np.array([1e-4, 10, 1e3])  # of each state
    changed = {key: np.array(case[key]) * unit for key in ("x_op", "x_min", "x_max", "sample_min", "sample_max")}
    changed |= {key: np.array(case[key]) * unit[:, None] for key in ("B", "B_measured", "B_unmeasured")}
    changed |= {key: np.array(case[key]) * unit[[0, 2]] for key in ("reference_min", "reference_max")}
    changed |= {"A": np.array(case["A"]) * unit[:, None] / unit, "Q": case["Q"] / unit**2}
    inputs = []
    for mpc, scale in ((problem("cstr"), 1), (LinearMPC(**case | changed), unit[[0, 2]])):
        inputs.append(Simulation(mpc, gain=0.9).run(mpc.start(), 15, np.array([0.99, 0.6]) * scale, [353], [0.01]))
    assert_allclose(*inputs, rtol=1e-6)


def test_stated_sensor_noise_calms_the_input():
    spreads = []
    for mpc in problem("dc_servo"), LinearMPC(**stated("dc_servo"), sensor_noise=0.1):
        loop = mpc.start()
        spreads.append(np.std([loop.step(y) for y in np.random.default_rng(0).normal(0, 0.01, 50)]))
    assert spreads[1] < spreads[0] / 3
    with pytest.raises(ValueError, match=r"sensor_noise must be positive for each of \['load angle'\]"):
        LinearMPC(**stated("dc_servo"), sensor_noise=0)


def test_runs_of_a_batch_do_not_touch_each_other():
    formulation = problem("cstr")._formulation
    y = np.array([[0.87, 325, 0.66], [np.nan, 324, 0.65], [0.88, 322, 0.7]])
    references = np.array([CORNER, CORNER, [0.5, 2]])
    batch = BatchLoop(formulation.loop_design, lambda x: formulation.program.solve(x).u, 3)
    singles = [problem("cstr").start() for _ in y]
    for _ in range(3):
        expected = [loop.step(*signals) for loop, *signals in zip(singles, y, references, strict=True)]
        assert_allclose(batch.step(y, references), expected)
        assert batch.status.tolist() == [loop.status for loop in singles]
        y = np.roll(y, 1, axis=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mpc: mpc.start().step([1, 2, 3, 4]), r"y must hold one number for each of \['load angle'\]"),
        (lambda mpc: mpc.start().step("1"), "y must hold one number"),
        (lambda mpc: mpc.start().step(0, [1, 2]), r"reference must hold one number for each of \['load angle'\]"),
        (lambda mpc: mpc.start().step(0, measured=1), "measured must be None, as the plant has none, got 1"),
        (lambda mpc: mpc.start([0]), r"x0 must hold one number for each of \['load angle', 'load speed'"),
        (lambda mpc: mpc.start(u0=np.nan), "u0 must be finite"),
    ],
)
def test_wrong_signals_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(problem("dc_servo"))
