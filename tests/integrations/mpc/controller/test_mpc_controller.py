"""Distilled controllers: in closed loop, in C, on disk, and what is claimed about them."""

import copy
import ctypes
import json
import pickle
import subprocess
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from mpc_cases import BOUNDED, CASES, distilled, problem
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, STRICT_C
from raddt_integrations.mpc import ControlLaw, LinearMPC, PiecewiseAffineController, check_controller, distill_mpc
from scipy import optimize

SAMPLES = Path(__file__).parents[3] / "samples"


def states_for(controller, count=2000):
    return np.random.default_rng(1).uniform(*controller.domain, (count, len(controller.state_names)))


def changed(controller, tmp_path, change):
    controller.save(tmp_path / "c.json")
    document = json.loads((tmp_path / "c.json").read_text())
    change(document)
    (tmp_path / "c.json").write_text(json.dumps(document))
    return PiecewiseAffineController.load(tmp_path / "c.json")


def test_a_small_problem_is_exact_and_proved():
    result, x = distilled("bounded"), states_for(distilled("bounded").controller)
    solution = problem("bounded").solve(x)
    assert np.quantile(np.abs(result.controller(x) - solution.u)[solution.feasible], 0.995) < 1e-5
    assert result.controller.nbytes < 2000
    assert result.report.meets_tolerance
    assert all(claim.proved for claim in result.report.claims.values())
    assert result.report.lqr.violating > 0.1 > result.report.controller.violating_bound
    assert "NOT PROVED" not in str(result.report)


@pytest.mark.parametrize("name", CASES)
def test_closed_loop_keeps_the_limits_and_leaves_no_offset(name):
    mpc, controller, case = problem(name), distilled(name).controller, CASES[name]
    x = np.random.default_rng(2).uniform(*mpc._model.sample_box, (200, mpc.n_states)) / 2
    for _ in range(150):
        u = controller(x)
        assert (u >= case.get("u_min", -np.inf)).all()
        assert (u <= case.get("u_max", np.inf)).all()
        assert "du_max" not in case or np.abs(u[:, 0] - x[:, 2]).max() <= case["du_max"]
        x = mpc.step(x, u)
    assert_allclose(x[:, 0], x[:, -1] if "track" in case else 0, atol=1e-6)
    assert distilled(name).report.claims["local stability"].proved
    assert controller.nbytes <= 4000


def test_a_miss_is_loud_and_has_a_true_counterexample():
    with pytest.warns(UserWarning, match="MISSES ITS TOLERANCE"):
        result = distill_mpc(problem("bounded"), 0, max_bytes=60, effort=0.02, progress=False)
    assert str(result.report).startswith("*** MISSES")
    claim = result.report.claims["state bounds"]
    after = problem("bounded").step(claim.state, result.controller(claim.state))
    assert not claim.proved
    assert problem("bounded").solve(claim.state).feasible
    assert abs(after[1]) > 2.02 or after[0] > 6.05


def test_a_narrow_constraint_is_measured_against_its_limit():
    """Over the sample box x0 + x1 reaches 100 times its limit, so 1 % of that would excuse twice the limit."""
    box = {"sample_min": [-10, -10], "sample_max": [10, 10], "u_min": -1, "u_max": 1}
    mpc = LinearMPC([[0.9, 0], [0, 0.8]], [1, 1], 1, 1, 3, H_x=[[1, 1], [-1, -1]], h=0.2, **box)
    with pytest.warns(UserWarning, match="MISSES"):
        result = distill_mpc(mpc, 0, max_bytes=60, effort=0.02, progress=False)
    claim = result.report.claims["state bounds"]
    assert abs(mpc.step(claim.state, result.controller(claim.state)).sum()) == pytest.approx(0.2 * (1 + claim.bound))
    assert result.report.controller.overshoot > 0.01 > result.report.exact.overshoot
    assert "0.002 for row 0 of h" in " ".join(str(result.report).split())
    assert "row 1 of h" in [axes.get_title() for axes in result.report.plot_trajectories().axes]


@pytest.mark.parametrize("name", ["bounded", "polytope", "tracking"])
def test_no_sampled_jump_exceeds_the_proved_one(name):
    result = distilled(name, 700)
    controller, claim, (a, b) = (
        result.controller,
        result.report.claims["largest jump"],
        np.split(states_for(result.controller, 20_000), 2),
    )
    for _ in range(40):  # each segment is halved toward its larger change
        middle = (a + b) / 2
        first = (np.abs(controller(middle) - controller(a)) > np.abs(controller(middle) - controller(b)))[:, :1]
        a, b = np.where(first, a, middle), np.where(first, middle, b)
    rows = problem(name)._model.rows
    inside = ((a @ rows.after.T >= rows.bounds[:, 0]) & (a @ rows.after.T <= rows.bounds[:, 1])).all(axis=1)
    jumps = np.abs(controller(a) - controller(b))[inside & problem(name).solve(a).feasible] / problem(name)._input_range
    assert claim.proved
    assert claim.bound / 20 - 1e-4 < jumps.max() <= claim.bound


def test_a_thin_fault_is_found_by_the_proof(tmp_path):
    """A slice of width 1e-3 pushes on at full speed. Sampling would hardly meet it."""

    def add_slice(document):
        tree = document["trees"][0]
        shift = [[node + 2 for node in tree[side]] for side in ("left", "right")]
        end = 2 * len(tree["left"]) + 3
        tree |= {"left": [1, end, *shift[0]], "right": [2, end + 1, *shift[1]]}
        tree["split_weight"][:0], tree["split_threshold"][:0] = [[1, 0], [1, 0]], [document["domain"][0][0] + 1e-3, -99]
        tree["leaf_bias"] += [[0], [0.7]]
        tree["leaf_weight"] += [[[0, 0]], [[0, 0]]]

    faulty = changed(distilled("bounded").controller, tmp_path, add_slice)
    claims = check_controller(faulty, problem("bounded"), 0, effort=0.01).claims
    assert not claims["state bounds"].proved
    assert claims["state bounds"].state[0] < faulty.domain[0, 0] + 1.1e-3
    assert claims["largest jump"].bound == pytest.approx(0.7 / 1.7, abs=1e-3)


@pytest.mark.parametrize(
    ("key", "factor", "claim"),
    [
        ("guard_gain", -1, "local stability"),
        ("guard_shape", 0.9, "local stability"),
        ("u_bounds", 1.01, "input bounds"),
    ],
)
def test_a_changed_controller_loses_its_claim(key, factor, claim, tmp_path):
    other = changed(
        distilled("bounded").controller, tmp_path, lambda d: d.update({key: (factor * np.array(d[key])).tolist()})
    )
    assert not check_controller(other, problem("bounded"), 0, effort=0.01).claims[claim].proved


def test_a_failed_lp_proves_nothing(monkeypatch):
    controller = distilled("bounded").controller
    monkeypatch.setattr(optimize, "linprog", lambda *_, **__: optimize.OptimizeResult(status=4))
    claims = check_controller(controller, problem("bounded"), 0, effort=0.01).claims
    assert [name for name, claim in claims.items() if not claim.proved] == ["state bounds", "largest jump"]


@pytest.mark.parametrize("optimise", ["-O2", "-Ofast"])
@pytest.mark.parametrize("name", ["polytope", "tracking", "unconstrained"])
def test_c(name, optimise, tmp_path):
    controller, case = distilled(name).controller, CASES[name]
    (tmp_path / "c.h").write_text(controller.to_c_header("law"))
    (tmp_path / "c.c").write_text('#include "c.h"\n' + controller.to_c("law"))
    for command in (
        ["g++", *STRICT_C, "-Dlaw_SELF_TEST", "-fsyntax-only", "-x", "c++", "c.c"],
        ["gcc", "-std=c99", *STRICT_C, optimise, "-Dlaw_SELF_TEST", "-fPIC", "-c", "c.c"],
        ["gcc", "-shared", "c.o", "-o", "c.so"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    library, x = ctypes.CDLL(tmp_path / "c.so"), np.float32(states_for(controller))
    x[::2] *= 0.1
    x[0], x[1, 0], x[2, 0], x[3] = np.nan, np.inf, 100, 3e38
    u = np.full((len(x), len(controller.trees)), np.nan, np.float32)
    status = [library.law_predict(state.ctypes, move.ctypes) for state, move in zip(x, u, strict=True)]
    assert status[:3] == [1, 1, 3]
    assert status[3] in (2, 3)
    assert not any(status[4:])
    assert_allclose(u[4:], controller(x[4:]), atol=1e-5)
    assert ((np.float64(u) >= case.get("u_min", -np.inf)) & (np.float64(u) <= case.get("u_max", np.inf))).all()
    assert "du_max" not in case or np.abs(np.float64(u[4:, 0]) - x[4:, 2]).max() <= case["du_max"]
    assert library.law_self_test() == 0


def test_nbytes_counts_the_tables(tmp_path):
    controller = distilled("tracking").controller
    (tmp_path / "c.c").write_text(controller.to_c("law"))
    subprocess.run(["gcc", "-c", "c.c"], cwd=tmp_path, check=True)
    symbols = [line.split() for line in subprocess.check_output(["nm", "-S", tmp_path / "c.o"], text=True).splitlines()]
    assert sum(int(s[1], 16) for s in symbols if len(s) == 4 and s[2] == "r") == controller.nbytes


def test_shapes_and_dtypes():
    controller = distilled("polytope").controller
    for dtype in (torch.float32, torch.float64):
        u = controller(torch.zeros(3, 0, 2, dtype=dtype))
        assert (u.shape, u.dtype) == ((3, 0, 2), dtype)
    assert controller([0, 0]).tolist() == [0, 0]
    assert np.isnan(controller([np.nan, 0])).all()
    with pytest.raises(ValueError, match=r"x must be numbers of shape \(..., 2\)"):
        controller([1.0, 2.0, 3.0])


@pytest.mark.parametrize("name", ["tracking", "unconstrained"])
def test_copies_are_exact(name, tmp_path):
    controller, other = distilled(name).controller, copy.deepcopy(distilled("polytope").controller)
    other.load_state_dict(controller.state_dict())
    for twin in (changed(controller, tmp_path, dict), pickle.loads(pickle.dumps(controller)), other):
        assert twin.to_c("law") == controller.to_c("law")


def test_saved_sample_still_opens():
    controller, expected = (
        PiecewiseAffineController.load(SAMPLES / "controller_v1.json"),
        json.loads((SAMPLES / "controller_v1_moves.json").read_text()),
    )
    assert_allclose(controller(expected["x"]), expected["u"], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer than this release"),
        ({"guard_gain": None}, "lacks the key 'guard_gain'"),
        ({"du_bound": 1}, "unknown key 'du_bound'"),
        ({"u_bounds": [[1], [0]]}, "crossed bounds"),
        ({"previous_input": 4}, "previous_input must be an integer from 0 to 3"),
        ({"trees": []}, "trees must be a list"),
    ],
)
def test_damaged_files(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(distilled("tracking").controller, tmp_path, lambda document: document.update(change))


def test_trainable_is_the_same_law_and_learns_through_a_rollout():
    mpc, controller = problem("polytope"), distilled("polytope", 700).controller
    trainable, x = controller.trainable(), torch.tensor(states_for(controller, 300))
    assert_allclose(trainable(x).detach(), controller(x), atol=1e-9)
    assert_allclose(trainable.freeze()(x), controller(x), atol=1e-5)

    def cost(law, x=x):
        total = 0
        for _ in range(5):
            x = mpc.step(x, law(x))
            total = total + x[:, 0].square().mean()
        return total

    optimizer = torch.optim.Adam(trainable.parameters(), 0.02)
    for _ in range(15):
        optimizer.zero_grad()
        cost(trainable).backward()
        optimizer.step()
    tuned = trainable.freeze()
    assert cost(tuned) < 0.97 * cost(controller)
    assert [tree.n_leaves for tree in tuned.trees] == [tree.n_leaves for tree in controller.trees]


def test_names_stay_text(tmp_path):
    mpc = LinearMPC(**BOUNDED, state_names=HOSTILE_NAMES[:2], input_names=["*/ @ $x^{$"])
    result = distill_mpc(mpc, 0, effort=0.02, max_violating=1, max_excess_cost=1, progress=False)
    (tmp_path / "c.c").write_text(result.controller.to_c("law"), encoding="utf-8")
    subprocess.run(["gcc", *STRICT_C, "-fsyntax-only", tmp_path / "c.c"], check=True)
    assert "Clip */ @ $x^{$ to [-1, 0.7]" in result.controller.to_rules()
    for figure in result.controller.plot_regions().figure, result.report.plot_trajectories():
        figure.savefig(tmp_path / "plot.png")
        plt.close(figure)


def test_the_seed_decides():
    again = distill_mpc(problem("soft"), seed=0, effort=0.03, max_bytes=4000, progress=False)
    assert_array_equal(again.controller.to_c("law"), distilled("soft").controller.to_c("law"))


def pendulum(law):
    def step(x, u):
        return [x[0] + 0.1 * x[1], x[1] + 0.1 * (np.sin(x[0]) + u[0])]

    return ControlLaw(law, step, sample_min=[-1, -1], sample_max=[1, 1], u_min=-2, u_max=2)


def test_a_callable_that_sometimes_fails():
    def law(x):
        return None if x[0] > 0.9 and x[1] < -0.5 else -np.sin(x[0]) - 2 * x[0] - 2 * x[1]

    result, x = (
        distill_mpc(pendulum(law), 0, effort=0.2, progress=False),
        np.random.default_rng(0).uniform(-0.9, 0.9, (99, 2)),
    )
    assert np.abs(result.controller(x)[:, 0] - np.clip([law(state) for state in x], -2, 2)).mean() < 0.02
    assert result.report.meets_tolerance
    assert not result.report.claims["local stability"].proved


def test_callables_that_are_refused():
    memory = [0.0]

    def remembers(x):
        memory[0] = 0.3 * memory[0] - x.sum()
        return memory[0]

    for law, message in (
        (remembers, "order of calls"),
        (lambda x: 1.0, "hold the plant at x = 0"),
        (lambda x: x, "return 1 numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            pendulum(law)
    with pytest.raises(TypeError, match="ControlLaw"):
        distill_mpc(remembers)


def test_runs_that_exact_mpc_does_not_finish_either_are_not_blamed():
    slow = LinearMPC([[0.9999, 0], [0, 0.5]], [0, 1], 1, 1, 2, u_min=0, u_max=1, sample_min=-1, sample_max=[1, 0])
    slow._budget = slow._budget._replace(steps=40)
    report = distill_mpc(slow, 0, effort=0.02).report
    assert report.controller.unsettled > 0.9
    assert report.meets_tolerance


def test_an_offset_on_another_plant_is_not_called_rounding():
    leaky = LinearMPC(**CASES["tracking"] | {"A": [[0.99999, 0.5], [0, 1]]})
    claim = check_controller(distilled("tracking").controller, leaky, 0, effort=0.01).claims["local stability"]
    assert not claim.proved
    assert "there is an offset" in claim.text


def test_the_jump_is_not_printed_as_a_guarantee():
    before, proved = str(distilled("bounded").report).split("\nPROVED")
    assert "largest jump" in before
    assert "largest jump" not in proved


def test_trainable_is_saved_with_its_optimiser(tmp_path):
    law, x = distilled("polytope", 700).controller.trainable(), torch.ones(1, 2)
    torch.save((law, torch.optim.SGD(law.parameters(), 0.1)), tmp_path / "law.pt")
    twin, optimizer = torch.load(tmp_path / "law.pt", weights_only=False)
    assert torch.equal(twin(x), law(x))
    assert set(optimizer.param_groups[0]["params"]) == set(twin.parameters())
    assert not set(copy.deepcopy(law).parameters()) & set(law.parameters())


@pytest.mark.parametrize(("where", "found"), [("Sampler", False), ("make_report", True)])
def test_ctrl_c_keeps_the_best_controller(where, found):
    with (
        mock.patch(f"{distill_mpc.__module__}.{where}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as stop,
    ):
        distill_mpc(problem("unconstrained"), 0, effort=0.01)
    assert isinstance(stop.value.result, PiecewiseAffineController if found else type(None))
