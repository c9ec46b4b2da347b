"""Plants as they are published: against an independent formulation in CasADi, and what is refused."""

import json
import pickle

import casadi
import control
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loop_cases import PLANTS, problem, stated
from mpc_cases import BOUNDED, MASS
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import LinearMPC
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.problem.runaway import RunawaySolver
from raddt_integrations.mpc.verify.proofs.claims import _local_stability
from scipy import linalg, signal

SERVO = stated("dc_servo")
AIRCRAFT = stated("afti16")
REACTOR = stated("cstr")
CASES = {
    "servo": SERVO,
    "aircraft": AIRCRAFT,
    "reactor": REACTOR,
    "Riccati with R_du": SERVO | {"P": None, "control_horizon": 4, "u_min": None, "u_max": None},
    "reactor, held and limited": REACTOR
    | {"R_du": [0.1, 1e4], "du_max": [2, 0.01], "control_horizon": 3, "y_max": [0.9, None, None], "continuous": 0},
    "continuous disturbance": SERVO | {"B_measured": [0, 1, 0, 0], "measured_min": -1, "measured_max": 1},
}


def casadi_move(case, estimated_directions, augmented_state):
    """The first move, from the definition: in absolute units, with states, inputs and steady state as variables.

    The augmented state and the move are deviations, as `solve` has them. None if there is no solution.
    """
    A = np.array(case["A"], float)
    n = len(A)
    B = np.reshape(case["B"], (n, -1))
    B_v = np.reshape(case.get("B_measured", []), (n, -1))
    m = B.shape[1]
    C = np.array(case.get("C", np.eye(n)), float)
    if case.get("continuous"):
        A, both, *_ = signal.cont2discrete((A, np.hstack([B, B_v]), C, 0), case["sample_time"])
        B, B_v = np.hsplit(both, [m])
    Q = np.diag(case.get("Q", np.zeros(n))) + C.T @ np.diag(case.get("Q_y", np.zeros(len(C)))) @ C
    R = np.diag(case["R"]).astype(float)
    R_du = np.diag(case.get("R_du", np.zeros(m)))
    x_op = np.array(case.get("x_op", np.zeros(n)))
    u_op = np.array(case.get("u_op", np.zeros(m)))
    sizes = [n, m * ("R_du" in case), B_v.shape[1], estimated_directions.shape[1]]
    x0, previous, v, d, reference = np.split(augmented_state, np.cumsum(sizes))
    push = x_op - A @ x_op - B @ u_op + B_v @ v + estimated_directions @ d
    tracked = C[case["tracked_outputs"]]
    at_rest = np.block([[np.eye(n) - A, -B], [tracked, np.zeros((m, m))]])
    x_s, u_s = np.split(np.linalg.solve(at_rest, np.append(push, reference + tracked @ x_op)), [n])

    opti = casadi.Opti("conic")

    def keep(values, low, high):
        if low or high:
            low = np.nan_to_num(np.array(low, float), nan=-np.inf)
            high = np.nan_to_num(np.array(high, float), nan=np.inf)
            opti.subject_to(opti.bounded(low, values, high))

    moves = [opti.variable(m) for _ in range(case.get("control_horizon", case["horizon"]))]
    x = casadi.DM(x0 + x_op)
    last = u_op + (previous if len(previous) else 0)
    cost = 0
    for k in range(case["horizon"]):
        u = moves[min(k, len(moves) - 1)]
        cost += casadi.bilin(Q, x - x_s) + casadi.bilin(R, u - u_s) + casadi.bilin(R_du, u - last)
        if k < len(moves):
            keep(u, case["u_min"], case["u_max"])
            keep(u - last, [-limit for limit in case.get("du_max", [])], case.get("du_max"))
        x = casadi.DM(A) @ x + casadi.DM(B) @ u + push
        last = u
        keep(x, case.get("x_min"), case.get("x_max"))
        keep(casadi.DM(C) @ x, case.get("y_min"), case.get("y_max"))

    if case.get("P") == "stage":
        cost += casadi.bilin(Q, x - x_s)
    elif "R_du" in case:  # with Δu as the input there is no cross term, as long as this step's u is charged in the next
        augmented_A = np.block([[A, B], [np.zeros((m, n)), np.eye(m)]])
        P = linalg.solve_discrete_are(augmented_A, np.vstack([B, np.eye(m)]), linalg.block_diag(Q, R), R_du)
        cost += casadi.bilin(P, casadi.vertcat(x - x_s, last - u_s)) - casadi.bilin(R, last - u_s)
    else:
        cost += casadi.bilin(linalg.solve_discrete_are(A, B, Q, R), x - x_s)
    opti.minimize(cost)
    opti.solver("qpoases", {"printLevel": "none", "error_on_fail": False})
    try:
        return np.ravel(opti.solve().value(moves[0])) - u_op
    except RuntimeError:
        return None


@pytest.mark.parametrize("name", CASES)
def test_exact_moves_are_those_of_an_independent_formulation(name):
    mpc = LinearMPC(**CASES[name])
    formulation = formulation_of(mpc)
    drawn = formulation.draw_starts(600, np.random.default_rng(0)) * np.geomspace(3, 0.1, 600)[:, None]
    solution = mpc.solve(drawn)
    is_linear = np.isclose(solution.u, drawn @ formulation.program.gain.T).all(axis=1)
    kinds = (solution.feasible & ~is_linear, is_linear, ~solution.feasible)
    assert kinds[0].any()
    for i in np.concatenate([np.flatnonzero(kind)[:count] for kind, count in zip(kinds, (3, 1, 1), strict=True)]):
        expected = casadi_move(CASES[name], formulation.plant.B_estimated, drawn[i])
        assert solution.feasible[i] == (expected is not None)
        if expected is not None:
            assert_allclose((solution.u[i] - expected) / formulation.input_range, 0, atol=1e-8)


def test_a_held_input_on_a_plant_that_runs_away():
    """Over 30 steps x⁺ = 2 x + u grows by 1e9, so the one held input must cancel x if it can."""
    mpc = LinearMPC(2, 1, 1, 1, 30, control_horizon=1, u_min=-1, u_max=1)
    assert_allclose(mpc.solve([[0.5], [1.5], [-7], [1e3]]).u[:, 0], [-0.5, -1, 1, -1], atol=1e-6)


def test_the_runaway_solver_holds_the_input_too():
    program = formulation_of(LinearMPC(2, 1, 1, 1, 12, control_horizon=2, u_max=1, x_min=-9, x_max=9)).program
    x = np.array([[0.1], [-0.9]])
    laws = RunawaySolver(program.model, program.horizon).laws(x)
    assert_allclose(laws, program.solve(x, laws=True).law, atol=1e-6)


@given(exponents=st.lists(st.floats(-4, 4), min_size=6, max_size=6))
def test_a_published_plant_in_other_units(exponents):
    state, inputs, flow = np.split(10.0 ** np.array(exponents), [3, 5])
    rows = state[:, None]
    factors = {"A": rows / state, "B": rows / inputs, "B_measured": rows, "B_unmeasured": rows / flow}
    factors |= {"Q": state**-2, "R": inputs**-2, "x_op": state, "u_op": inputs}
    for stem, factor in {"x": state, "sample": state, "u": inputs, "reference": state[::2], "unmeasured": flow}.items():
        factors |= {f"{stem}_min": factor, f"{stem}_max": factor}
    plain = formulation_of(problem("cstr"))
    other = formulation_of(LinearMPC(**REACTOR | {key: REACTOR[key] * factor for key, factor in factors.items()}))
    augmented = np.concatenate([state, [1], flow, inputs, state[::2]])
    assert_allclose(other.model.sample_box / augmented, plain.model.sample_box, rtol=1e-6)
    x = 2 * plain.draw_starts(50, np.random.default_rng(0))
    assert_allclose(other.program.solve(x * augmented).u / inputs, plain.program.solve(x).u, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    "case",
    [
        REACTOR,
        REACTOR | {"measured_outputs": ["c", "h"]},
        REACTOR | {"B_unmeasured": np.array(REACTOR["B"])[:, [1, 1]], "unmeasured_min": -0.01, "unmeasured_max": 0.01},
        SERVO | {"offset_free": True, "measured_outputs": [0, 1]},
        AIRCRAFT | {"offset_free": True},
    ],
)
def test_one_disturbance_for_each_sensor_can_be_told_from_the_state(case):
    plant = formulation_of(LinearMPC(**case)).plant
    n_sensors, n = plant.sensors.shape
    at_rest = np.block([[plant.A - np.eye(n), plant.B_estimated], [plant.sensors, np.zeros((n_sensors, n_sensors))]])
    assert np.linalg.matrix_rank(at_rest) == n + n_sensors
    assert (plant.estimated_box[0] < 0).all()
    assert (plant.estimated_box[1] > 0).all()
    if "B_unmeasured" in case:
        assert_array_equal(plant.B_estimated[:, 0], plant.B_unmeasured[:, 0])
        assert plant.estimated_box[1, 0] >= 0.01 * (1 - 1e-9)


def stability_claim(formulation):
    guard = formulation.guard(np.random.default_rng(0))
    domain = formulation.frame.with_slow_range(formulation.model.sample_box)
    safeguards = Safeguards.around(formulation.model, guard, domain)
    return _local_stability(safeguards, formulation.frame, formulation.operating_point)


def test_the_guard_holds_the_aircraft_while_its_speed_creeps():
    mpc = LinearMPC(**AIRCRAFT)
    formulation = formulation_of(mpc)
    guard = formulation.guard(np.random.default_rng(0))
    domain = formulation.frame.with_slow_range(formulation.model.sample_box)
    x = np.array([[0, 0, 0, 0, 0, 0, -0.4, 10.0]])
    for _ in range(60):
        x = mpc.step(x, mpc.solve(x).u)
    assert formulation.settled(x, guard).all()
    assert formulation.settled(x, None).all()
    for _ in range(10_000):
        u = x @ guard.gain.T
        x = mpc.step(x, u)
        assert guard.holds(x).all()
        assert np.abs(u).max() < 25
    assert domain[0, 0] < x[0, 0] < -30_000

    claim = stability_claim(formulation)
    assert claim.proved
    assert "This holds while speed is within [-4" in claim.text
    assert "arrival is not proved" in claim.text


@pytest.mark.parametrize("change", [{"x_max": [2000, None, None, None]}, {"Q": [1e-4, 0, 0, 0]}])
def test_a_slow_state_that_is_bounded_or_costs_is_not_left_out(change):
    assert formulation_of(LinearMPC(**AIRCRAFT | change)).frame.slow.size == 0


def test_a_slow_state_is_left_out_although_the_inputs_that_make_up_for_it_cost():
    assert formulation_of(LinearMPC(**AIRCRAFT | {"R": 0.03})).frame.slow.tolist() == [0]


def test_a_range_of_references_alone_is_for_all_outputs():
    assert LinearMPC(**AIRCRAFT | {"tracked_outputs": None}).state_names[-2:] == ("reference attack", "reference pitch")


def test_setpoints_that_cannot_be_held_leave_a_guard_and_a_limited_claim():
    formulation = formulation_of(LinearMPC(**REACTOR | {"reference_min": [0.87, 0.4], "reference_max": [0.89, 0.92]}))
    claim = stability_claim(formulation)
    assert claim.proved
    assert "reference h is within [0.4" in claim.text
    assert not formulation.frame.covers(formulation.model.sample_box)
    level = formulation.draw_starts(500, np.random.default_rng(0))[:, -1] + 0.659
    assert 0.459 < level.min() < 0.47
    assert 0.85 < level.max() < 0.859


def test_json_as_matlab_writes_it(tmp_path):
    flat = {"B": [0, 0, 0, 1], "tracked_outputs": 0, "measured_outputs": 0.0, "R": 0, "R_du": 0.0025, "continuous": 1}
    flat |= {"input_names": "voltage", "u_min": -220, "Q": [], "x_op": [], "offset_free": [], "control_horizon": 2.0}
    (tmp_path / "p.json").write_text(json.dumps(SERVO | flat))
    x = np.array([0.1, 0, 2, 0, 10, 1])
    expected = LinearMPC.from_json(PLANTS / "dc_servo.json").solve(x).u
    mpc = LinearMPC.from_json(tmp_path / "p.json")
    assert_array_equal(mpc.solve(x).u, expected)
    assert_array_equal(pickle.loads(pickle.dumps(mpc)).solve(x).u, expected)


def test_a_state_space_system_gives_its_outputs_and_their_labels():
    of_system = ("A", "B", "C", "continuous", "output_names")
    options = {key: value for key, value in SERVO.items() if key not in of_system} | {"tracked_outputs": "angle"}
    system = control.ss(SERVO["A"], SERVO["B"], SERVO["C"], 0, outputs=["angle", "torque"])
    mpc = LinearMPC.from_state_space(system, **options)
    x = np.array([0.1, 0, 2, 0, 10, 1])
    assert_array_equal(mpc.solve(x).u, LinearMPC(**SERVO).solve(x).u)
    assert formulation_of(mpc).plant.output_names == ("angle", "torque")


def test_state_feedback_needs_no_usable_outputs():
    system = control.ss(MASS["A"], MASS["B"], [[0, 1]], 1, dt=0.5)
    assert LinearMPC.from_state_space(system, 1, 1, 5, u_max=1).solve([-9.0, 0]).u == pytest.approx(1)
    with pytest.raises(ValueError, match="D must be 0"):
        LinearMPC.from_state_space(system, 1, 1, 5, y_max=1)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (SERVO | {"measured_outputs": 1}, r"detectable from its measured_outputs \['shaft torque'\].*eigenvalue 1 "),
        (SERVO | {"tracked_outputs": [0, 1]}, "no more tracked outputs than inputs, got 2 for 1: track fewer"),
        (SERVO | {"tracked_outputs": 1}, "tracked_outputs must give outputs that the 1 inputs can hold"),
        (SERVO | {"tracked_outputs": 2}, "tracked_outputs must list different rows of C, counted from 0 to 1"),
        (SERVO | {"track": [1, 0, 0, 0]}, "track and tracked_outputs both"),
        (SERVO | {"R_du": None}, "ill posed: R must be positive definite, alone or together with R_du"),
        (SERVO | {"x_op": [5, 0, 100, 0]}, "x_op has 5 for 'load angle', outside sample_min and sample_max.* absolute"),
        (SERVO | {"Q_y": [0, 1]}, "ill posed: Q must weigh every mode"),
        (AIRCRAFT | {"Q_y": [0, 1]}, "ill posed: .* R the inputs that these leave free"),
        (SERVO | {"sample_time": None}, "sample_time must be given"),
        (SERVO | {"continuous": "yes"}, "continuous must be True or False, got 'yes'"),
        (SERVO | {"P": "riccati"}, "P must be a weight, 'stage', or None"),
        (SERVO | {"control_horizon": 11}, "control_horizon must be an integer from 1 to 10, got 11"),
        (SERVO | {"horizon": None}, "horizon must be an integer"),
        (AIRCRAFT | {"horizon": 200}, "control_horizon must be nearer to the horizon"),
        (REACTOR | {"u_op": [0, 0]}, r"operating point .* u_op has 0 for 'Tc', outside u_min and u_max, \[292, "),
        (REACTOR | {"x_max": [0.1, 10, 0.2], "x_min": None}, "operating point .* has 0.8778 for 'c', outside"),
        (REACTOR | {"measured_op": None}, "operating point .* measured_op has 0 for 'T0'"),
        (REACTOR | {"measured_min": None}, "measured_min and measured_max must be given"),
        (REACTOR | {"B_unmeasured": None}, "unmeasured_min needs B_unmeasured"),
        (REACTOR | {"measured_outputs": [1, 2]}, "sensor on every tracked output.* none on 'c'"),
        (REACTOR | {"measured_names": "T"}, "measured_names must differ from state_names"),
        (BOUNDED | {"du_min": 0.1}, "du_min must be negative and du_max positive"),
        (BOUNDED | {"offset_free": True}, "offset_free needs tracked_outputs"),
        (BOUNDED | {"reference_max": 1}, "reference_max needs tracked_outputs or track"),
    ],
)
def test_bad_plants(case, message):
    with pytest.raises(ValueError, match=message):
        LinearMPC(**case)
