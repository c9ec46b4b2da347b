"""The shield: what is proved holds against hostile trees in float32 C, and what is false is not proved."""

import ctypes
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from mpc_cases import BOUNDED, CASES, changed, distilled, problem
from numpy.testing import assert_allclose
from oracle import STRICT_C
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController, check_controller, distill_mpc
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.controller.shield import guard_within
from raddt_integrations.mpc.distill import shield_design
from raddt_integrations.mpc.distill.shield_design import design_shield
from raddt_integrations.mpc.problem.formulation import formulation_of, uniform
from raddt_integrations.mpc.verify.proofs.claims import prove
from raddt_integrations.mpc.verify.proofs.invariance import flaw_of
from raddt_integrations.mpc.verify.starts import feasible_starts

from raddt_layer import FrozenTree

PLANTS = Path(__file__).parents[4] / "benchmarks" / "mpc_problems"
PUSHED = BOUNDED | {"B_unmeasured": [[0.05], [0.1]], "unmeasured_min": -1, "unmeasured_max": 1}
PUSHED |= {"B_measured": [[0], [0.1]], "measured_min": -1, "measured_max": 1}
LEVEL = {"A": [[1, 0, 0.1], [0, 0, 0], [0, 1, 0]], "B": [0, 1, 0]}
OUTFLOW = {"B_unmeasured": [-0.1, 0, 0], "unmeasured_min": -0.3, "unmeasured_max": 0.3}
BATCH_C = """
void predict_all(int count, int n, int m, const float *x, float *u, int *status)
{
    for (int i = 0; i < count; ++i)
        status[i] = law_predict(x + i * n, u + i * m);
}
"""


@cache
def shielded(name):
    """The formulation, and safeguards that have no guard."""
    if name in CASES:
        mpc = problem(name)
    else:
        mpc = LinearMPC(**PUSHED) if name == "pushed" else LinearMPC.from_json(PLANTS / f"{name}.json")
    formulation = formulation_of(mpc)
    model = formulation.model
    return formulation, Safeguards.around(model, None, 2 * model.sample_box, design_shield(formulation).shield)


def wild_controller(formulation, safeguards, rng, loop=None):
    """Each tree has a leaf that pushes fully up, one that pushes down, one that overflows, and a random one."""
    n = formulation.n_states
    weight_sizes = np.where(np.arange(n) < formulation.model.n_errors, 1, 10)  # new setpoints lead to other leaves
    trees = []
    for name, size in zip(formulation.input_names, formulation.input_range, strict=True):
        leaf_weight = np.zeros((4, 1, n))
        leaf_weight[2] = 3e38
        leaf_weight[3] = size * rng.normal(size=n) / formulation.half_width
        tree = FrozenTree(
            left=[1, 3, 5],
            right=[2, 4, 6],
            split_weight=rng.normal(0, weight_sizes, (3, n)) / formulation.half_width,
            split_threshold=np.zeros(3),
            leaf_bias=[[1e30], [-1e30], [3e38], [0]],
            leaf_weight=leaf_weight,
            feature_names=formulation.state_names,
            output_names=[name],
        )
        trees.append(tree)
    return PiecewiseAffineController(trees, safeguards, loop)


def library_of(controller, tmp_path):
    (tmp_path / "c.c").write_text(controller.to_c("law") + BATCH_C)
    subprocess.run(["gcc", *STRICT_C, "-O1", "-shared", "-fPIC", "c.c", "-o", "c.so"], cwd=tmp_path, check=True)
    return ctypes.CDLL(tmp_path / "c.so")


def compiled(controller, tmp_path):
    """From states (rows, states) to the C's inputs and statuses."""
    library = library_of(controller, tmp_path)

    def predict(x):
        x = np.ascontiguousarray(x, np.float32)
        u = np.zeros((len(x), len(controller.input_names)), np.float32)
        status = np.zeros(len(x), np.intc)
        library.predict_all(*x.shape, u.shape[1], x.ctypes, u.ctypes, status.ctypes)
        return np.float64(u), status

    return predict


def border_states(formulation, safeguards, rng):
    """States at the very edge of the shield's set. A random walk outward takes them toward its corners."""
    model = formulation.model
    free = np.arange(formulation.n_states) < model.n_plant_states
    x = 0.01 * uniform(model.sample_box, 100, rng)
    outward = rng.normal(size=x.shape) * free
    for size in np.geomspace(2, 1e-6, 40):
        tried = x + size * (outward + 2 * free * rng.normal(size=x.shape)) * formulation.half_width
        moves = safeguards.wrap(lambda x: np.zeros((len(x), formulation.n_inputs)))(tried)
        is_inside = safeguards.shield.excess(torch.tensor(tried), torch.tensor(moves)).numpy() < 1e-9
        is_better = is_inside & (((tried - x) / formulation.half_width * outward).sum(1) > 0)
        x = np.where(is_better[:, None], tried, x)
    return x


@pytest.mark.parametrize("name", ["polytope", "tracking", "pushed", "cart_pendulum", "quadruple_tank", "dc_servo"])
def test_no_trees_make_the_c_pass_a_bound(name, tmp_path):
    formulation, safeguards = shielded(name)
    model = formulation.model
    plant = formulation.plant
    rng = np.random.default_rng(0)
    assert flaw_of(safeguards, formulation) is None
    predict = compiled(wild_controller(formulation, safeguards, rng), tmp_path)

    x = border_states(formulation, safeguards, rng)
    statuses = set()
    closest = -np.inf
    for _ in range(100):
        u, status = predict(x)
        statuses |= set(status.tolist())
        after = formulation.step(x, u)
        pushes = rng.choice([-1, 1], (len(x), plant.B_unmeasured.shape[1]))
        after[:, : len(plant.A)] += pushes @ plant.B_unmeasured.T
        excess = formulation.excess(x @ model.rows.now.T + u @ model.rows.input.T + after @ model.rows.after.T)
        closest = max(closest, excess.max())
        low, high = safeguards.limits(torch.tensor(x))
        assert ((u >= low.numpy() - 1e-7) & (u <= high.numpy() + 1e-7)).all()
        x = after
        x[:, model.n_errors :] = uniform(model.sample_box, len(x), rng)[:, model.n_errors :]
    assert -0.01 < closest <= 0
    assert 2 in statuses
    assert 4 not in statuses


def test_the_servo_keeps_its_torque_on_a_float32_estimate(tmp_path):
    formulation, safeguards = shielded("dc_servo")
    plant = formulation.plant
    rng = np.random.default_rng(0)
    library = library_of(wild_controller(formulation, safeguards, rng, formulation.loop_design), tmp_path)
    loop = np.zeros(1000, np.float32)  # more than the struct takes
    library.law_init(loop.ctypes)
    x = np.zeros(4)
    u = np.zeros(1, np.float32)
    statuses = set()
    torques = []
    for reference in np.float32(rng.uniform(-3, 3, (1000, 1))).repeat(3, axis=0):
        statuses.add(
            library.law_step(loop.ctypes, np.float32(plant.sensors @ x).ctypes, reference.ctypes, None, u.ctypes)
        )
        x = plant.A @ x + plant.B @ u
        torques.append(plant.C[1] @ x)
    assert 78 < np.abs(torques).max() <= 78.5398
    assert 2 in statuses
    assert 4 not in statuses


@pytest.mark.parametrize("name", ["cart_pendulum", "quadruple_tank"])
def test_the_set_is_large_and_its_tables_are_small(name):
    formulation, safeguards = shielded(name)
    assert safeguards.share_held(feasible_starts(formulation, 500, np.random.default_rng(1))[0].x) >= 0.95
    assert safeguards.nbytes < 8000


def test_one_input_is_corrected_as_little_as_possible():
    formulation, safeguards = shielded("bounded")
    rng = np.random.default_rng(0)
    x = feasible_starts(formulation, 200, rng)[0].x
    x = x[safeguards.status(x) != 4]
    wanted = rng.uniform(-1, 0.7, (len(x), 1))
    grid = np.linspace(-1, 0.7, 1701)
    states, moves = np.broadcast_arrays(x[:, None], grid[:, None])
    is_safe = safeguards.shield.excess(torch.tensor(states.copy()), torch.tensor(moves[..., :1].copy())).numpy() <= 0
    nearest = grid[np.where(is_safe, np.abs(grid - wanted), np.inf).argmin(axis=1)]
    assert np.abs(nearest - wanted[:, 0]).max() > 0.5
    assert_allclose(safeguards.wrap(lambda _: wanted)(x)[:, 0], nearest, atol=1.1e-3)


@pytest.mark.parametrize("name", ["bounded", "polytope"])
def test_outside_the_set_no_row_gets_worse_and_some_get_better(name):
    formulation, safeguards = shielded(name)
    shield = safeguards.shield
    rng = np.random.default_rng(0)
    x = uniform(2 * formulation.model.sample_box, 1000, rng)
    x = x[safeguards.status(x) == 4]
    wanted = uniform(safeguards.u_bounds, len(x), rng)

    def beyond(u):
        values = np.hstack([x, u]) @ shield.rows.T
        return np.abs(values - values.clip(*shield.bounds))

    change = beyond(safeguards.wrap(lambda _: wanted)(x)) - beyond(wanted)
    assert change.max() <= 1.001 * shield.slack
    assert np.mean(change.min(axis=1) < -100 * shield.slack) > 0.5


def test_the_look_ahead_spares_the_exact_mpc_and_is_the_same_in_c(monkeypatch, tmp_path):
    trees = distilled("tracking").controller.trees
    monkeypatch.setattr(shield_design, "_MOST_DIMENSIONS", 0)
    formulation, safeguards = shielded.__wrapped__("tracking")
    rng = np.random.default_rng(0)
    exact = feasible_starts(formulation, 500, rng)[0]
    assert "looks some steps ahead" in flaw_of(safeguards, formulation)
    assert_allclose(safeguards.wrap(lambda _: exact.u)(exact.x), exact.u, atol=1e-4)

    controller = PiecewiseAffineController(trees, safeguards)
    x = np.float64(np.float32(uniform(1.2 * formulation.model.sample_box, 500, rng)))
    u, status = compiled(controller, tmp_path)(x)
    assert_allclose(u, controller(x), atol=1e-4)
    assert status.tolist() == safeguards.status(x, controller(x)).tolist()
    assert 4 in status


@pytest.mark.parametrize(
    ("change", "flaw"),
    [
        ({"B": [[0.11], [0.44]]}, "after which this plant"),
        ({"x_max": [6, 1.99]}, "passes a bound"),
        ({"H_x": [[0, 1]], "H_u": [[1]], "h": 1.5}, "passes a constraint"),
        (PUSHED | {"B_measured": None, "measured_min": None, "measured_max": None}, "after which this plant"),
    ],
)
def test_another_problem_loses_the_proof(change, flaw):
    assert flaw in flaw_of(shielded("bounded")[1], formulation_of(LinearMPC(**BOUNDED | change)))


@pytest.mark.parametrize("name", ["bounded", "polytope"])
def test_changed_tables_lose_the_proof(name):
    formulation, safeguards = shielded(name)
    shield = safeguards.shield
    of_first_input = (shield.on_inputs[:, 0] != 0) & ~shield.on_inputs[:, 1:].any(axis=1)
    for change in (
        {"bounds": 1.001 * shield.bounds},
        {"slack": shield.slack / 4},
        {"slack": shield.slack * 1000},
        {"rows": shield.rows[~of_first_input], "bounds": shield.bounds[:, ~of_first_input]},
        {"states": shield.states[::-1]},
    ):
        assert flaw_of(replace(safeguards, shield=replace(shield, **change)), formulation), change
    assert flaw_of(replace(safeguards, u_bounds=safeguards.u_bounds / 4), formulation)


def test_the_claims_of_a_shielded_controller(tmp_path):
    result = distilled("tracking")
    claims = result.report.claims
    assert all(claim.proved for claim in claims.values())
    assert "no bound is ever passed, for any sequence of setpoints" in claims["state bounds"].text
    assert claims["largest jump"].text.startswith("before the shield")
    assert "the shield corrects the move" in result.controller.to_rules()

    def narrow(document):
        document["shield"]["bounds"] = (0.01 * law_of(result.controller).safeguards.shield.bounds.clip(-9, 9)).tolist()

    claims = prove(changed(result.controller, tmp_path, narrow), formulation_of(problem("tracking")))
    assert "the shield may correct its law" in claims["local stability"].text
    assert not claims["state bounds"].proved


def one_leaf(formulation, safeguards, weight, bias):
    """The controller of one input whose tree is `weight @ x + bias`, in the problem's loop."""
    no_splits = {"left": [], "right": [], "split_weight": np.zeros((0, formulation.n_states)), "split_threshold": []}
    names = {"feature_names": formulation.state_names, "output_names": formulation.input_names}
    tree = FrozenTree(**no_splits, leaf_bias=[[bias]], leaf_weight=[weight], **names)
    return PiecewiseAffineController([tree], safeguards, formulation.loop_design)


def filling(**arguments):
    """A level with a dead time of two steps, and a controller that fills it as far as its shield allows."""
    bounds = {"u_min": -1, "u_max": 1, "x_min": [-1, None, None], "x_max": [1, None, None]}
    mpc = LinearMPC(**LEVEL, Q=[1, 0, 0], R=0.1, horizon=15, sample_min=-1, sample_max=1, **bounds, **arguments)
    formulation = formulation_of(mpc)
    model = formulation.model
    safeguards = Safeguards.around(model, None, 2 * model.sample_box, design_shield(formulation).shield)
    return mpc, one_leaf(formulation, safeguards, np.zeros((1, 3)), 1)


@pytest.mark.parametrize(
    ("arguments", "is_proved"),
    [
        (OUTFLOW, True),
        (OUTFLOW | {"measured_outputs": [0]}, False),
        ({"sensor_noise": 0.3}, False),
    ],
)
def test_state_bounds_are_proved_only_where_the_whole_loop_keeps_them(arguments, is_proved):
    mpc, controller = filling(**arguments)
    claims = prove(controller, formulation_of(mpc))
    assert claims["state bounds"].proved == is_proved
    assert is_proved or claims["state bounds, given the true state"].proved

    rng = np.random.default_rng(0)
    x = np.array([0.5, 0.2, -0.2])
    loop = controller.start(x)
    peak = 0
    for outflow in np.repeat([-0.3, 0.3] * 3, 50):
        y = x + arguments.get("sensor_noise", 0) * rng.normal(size=3)
        x = mpc.step(x, loop.step(y[arguments.get("measured_outputs", slice(None))]))
        x += outflow * np.array(arguments.get("B_unmeasured", 0))
        peak = max(peak, abs(x[0]))
    assert (peak <= 1) == is_proved


def test_state_bounds_with_a_filter_are_proved_only_from_a_known_start():
    mpc, controller = filling(measured_outputs=[0])
    claims = prove(controller, formulation_of(mpc))
    assert not claims["state bounds"].proved
    assert claims["state bounds, from a known start"].proved

    def peak(loop, x):
        levels = []
        for _ in range(30):
            x = mpc.step(x, loop.step(x[:1]))
            levels.append(x[0])
        return max(levels)

    start = np.array([0.8, 0.9, 0.9])
    assert peak(controller.start(start), start) <= 1 < peak(controller.start(), start)


def test_a_loop_with_an_unstable_filter_is_not_proved():
    mpc, controller = filling(measured_outputs=[0])
    formulation = formulation_of(mpc)
    design = formulation.loop_design
    unstable = replace(design, estimator=design.estimator._replace(gain=-design.estimator.gain))
    trees, safeguards, _ = law_of(controller)
    claims = prove(PiecewiseAffineController(trees, safeguards, unstable), formulation)
    assert "not stable" in claims["state bounds"].text
    assert "state bounds, from a known start" not in claims


def test_a_loop_with_other_sensors_is_not_proved():
    claim = prove(filling(measured_outputs=[0])[1], formulation_of(filling()[0]))["state bounds"]
    assert not claim.proved
    assert "other sensors" in claim.text


def test_a_start_outside_a_proved_shield_counts_like_any_other():
    formulation, safeguards = shielded("cart_pendulum")
    guard = guard_within(safeguards.shield, formulation.guard(np.random.default_rng(0)), formulation.frame)
    safeguards = Safeguards.around(formulation.model, guard, safeguards.domain, safeguards.shield)
    controller = one_leaf(formulation, safeguards, formulation.model.lqr, 0)
    report = check_controller(controller, LinearMPC.from_json(PLANTS / "cart_pendulum.json"), 0, effort=0.001)
    assert report.claims["state bounds"].proved
    assert any(miss.startswith("a bound is passed by") for miss in report.misses)


def test_a_proof_needs_the_input_limits_too(tmp_path):
    wider = changed(distilled("tracking").controller, tmp_path, lambda d: d.update(du_bounds=[[-0.401], [0.401]]))
    assert not prove(wider, formulation_of(problem("tracking")))["state bounds"].proved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0, 1, 9]}, "each of the shield's states must be an integer from 0 to 3"),
        ({"rows": [[1, 2]]}, "the shield's rows"),
        ({"slack": -1}, "must not be negative"),
        ({"in_turn": "yes"}, "true or false"),
        ({"sweep": 1}, "unknown key 'sweep': did you mean 'sweeps'"),
    ],
)
def test_a_damaged_shield_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(distilled("tracking").controller, tmp_path, lambda document: document["shield"].update(change))


def test_units_do_not_change_the_shield():
    state_unit = np.array([1e-5, 1e4])
    input_unit = 1e3
    mpc = LinearMPC(
        A=np.array(BOUNDED["A"]) * state_unit[:, None] / state_unit,
        B=np.array(BOUNDED["B"]) * state_unit[:, None] / input_unit,
        Q=np.array(BOUNDED["Q"]) / state_unit**2,
        R=0.1 / input_unit**2,
        horizon=6,
        u_min=-input_unit,
        u_max=0.7 * input_unit,
        x_min=[-np.inf, -2] * state_unit,
        x_max=[6, 2] * state_unit,
        sample_min=[-5, -2] * state_unit,
    )
    shield = design_shield(formulation_of(mpc)).shield
    expected = shielded("bounded")[1].shield
    assert_allclose(shield.rows * [*state_unit, input_unit], expected.rows, rtol=1e-5)
    assert_allclose(shield.bounds, expected.bounds, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "max_bytes", "obstacle"),
    [
        ({}, 10, "Raise max_bytes"),
        ({"B_unmeasured": [0, 1], "unmeasured_min": -1, "unmeasured_max": 1}, np.inf, "shrinks to nothing"),
    ],
)
def test_the_design_says_why_nothing_is_proved(change, max_bytes, obstacle):
    design = design_shield(formulation_of(LinearMPC(**BOUNDED | change)), max_bytes)
    assert design.shield is None or not design.shield.in_turn
    assert obstacle in design.obstacle


@pytest.mark.filterwarnings("ignore:The controller MISSES")
def test_the_report_says_what_the_shield_lacks_or_costs():
    plant = {"A": [[0.5]], "B": [[0.5]], "Q": 1, "R": 0.01, "horizon": 2, "x_min": -30, "x_max": 20}
    setpoint = {"track": [1], "reference_min": -5, "reference_max": 20, "offset_free": True, "u_min": -50, "u_max": 50}
    on_the_bound = distill_mpc(LinearMPC(**plant, **setpoint), 0, effort=0.002, max_seconds=1e-9).report
    assert "ruled out because it would leave the plant too little" in on_the_bound.claims["state bounds"].text
    assert "keeps a margin" not in str(on_the_bound)

    pushed = distill_mpc(LinearMPC(**PUSHED), 0, effort=0.002, max_seconds=1e-9, max_excess_cost=0).report
    assert pushed.claims["state bounds"].proved
    assert "keeps a margin" in str(pushed)


def test_a_claim_names_its_state_in_absolute_units():
    bounds = {"x_max": [106, 2], "sample_min": [95, -2.5]}
    moved = LinearMPC(**CASES["soft"] | bounds, x_op=[100, 0], state_names=["position", "speed"])
    jump = prove(distilled("soft").controller, formulation_of(moved))["largest jump"]
    assert f"near (position = {jump.state[0] + 100:.6g}, speed = {jump.state[1]:.6g})." in jump.text


def test_problems_without_a_shield():
    assert design_shield(formulation_of(problem("soft"))).shield is None
    assert design_shield(formulation_of(problem("unconstrained"))).shield is None
    assert design_shield(formulation_of(problem("bounded")), max_bytes=10).shield is None
    with pytest.raises(ValueError, match="shield must be True or False"):
        distill_mpc(problem("bounded"), shield="no")
