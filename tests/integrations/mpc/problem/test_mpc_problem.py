"""LinearMPC against a literal optimisation, and what it accepts."""

import json
import pickle

import control
import daqp
import numpy as np
import pytest
from mpc_cases import BOUNDED, CASES, MASS, problem
from numpy.testing import assert_allclose
from raddt_integrations.mpc import LinearMPC, SolverError, distill_mpc
from raddt_integrations.mpc.problem.formulation import formulation_of
from scipy import optimize, signal
from scipy.linalg import solve_discrete_are


def literal_move(case, state):
    """The definition, handed to SLSQP; None if an LP finds no feasible inputs."""
    A, B, N = np.array(case["A"], float), np.array(case["B"], float), case["horizon"]
    (n, m), soft = B.shape, case.get("soft_weight")
    Q, R = np.eye(n) * case["Q"], np.eye(m) * case["R"]
    P, x0, previous = solve_discrete_are(A, B, Q, R), state[:n], state[n : n + m]
    target = np.array([state[-1], 0]) if "track" in case else np.zeros(n)
    low, high = (np.array(np.broadcast_to(case.get(key), n), float) for key in ("x_min", "x_max"))

    def walk(flat):
        x, last, cost, slacks = x0, previous, 0.0, [np.ones(1)]
        for u in flat.reshape(N, m):
            cost += (x - target) @ Q @ (x - target) + u @ R @ u
            slacks += [case["du_max"] - (u - last), case["du_max"] + (u - last)] if "du_max" in case else []
            after = A @ x + B @ u
            for on_x, on_u, h in zip(*(case.get(key, []) for key in ("H_x", "H_u", "h")), strict=True):
                slacks.append([h - np.dot(on_x, x if any(on_u) else after) - np.dot(on_u, u)])
            x, last = after, u
            room = np.append((x - low)[~np.isnan(low)], (high - x)[~np.isnan(high)])
            cost += (soft or 0) * np.square(room.clip(max=0)).sum()
            slacks += [] if soft else [room]
        return cost + (x - target) @ P @ (x - target), np.concatenate(slacks)

    bounds = [(np.ravel(case.get("u_min"))[0], np.ravel(case.get("u_max"))[0])] * (N * m)
    base = walk(np.zeros(N * m))[1]
    slopes = np.array([walk(e)[1] - base for e in np.eye(N * m)]).T  # the slacks are affine in the inputs
    start = optimize.linprog(np.zeros(N * m), -slopes, base, bounds=bounds)
    if start.status == 2:
        return None
    constraint = {"type": "ineq", "fun": lambda u: base + slopes @ u, "jac": lambda u: slopes}
    options = {"bounds": bounds, "constraints": constraint, "tol": 1e-13, "jac": "3-point"}
    return optimize.minimize(lambda u: walk(u)[0] / 100, start.x, method="SLSQP", **options).x[:m]


@pytest.mark.parametrize("name", CASES)
def test_solution_and_local_law(name):
    mpc, rng = problem(name), np.random.default_rng(0)
    states = rng.uniform(*formulation_of(mpc).model.sample_box, (8, mpc.n_states)) * np.linspace(0.1, 1.1, 8)[:, None]
    solution = mpc.solve(states)
    for state, u, feasible, gain, offset in zip(states, *solution, strict=True):
        expected = literal_move(CASES[name], state)
        assert feasible == (expected is not None)
        assert_allclose(u, expected if feasible else np.nan, atol=2e-4)
        near = state + 1e-6 * rng.normal(size=len(state))
        assert_allclose(gain @ near + offset, mpc.solve(near).u, atol=1e-9)


def test_unstable_plant_with_a_long_horizon():
    solution = LinearMPC(2.0, 1.0, 1, 1, 200, u_min=-1, u_max=1).solve([[0.1], [0.9]])
    assert_allclose(solution.u[:, 0], [-0.1 * (1 + 5**0.5) / 2, -1], atol=1e-6)


def test_equal_bounds_fix_an_input():
    mpc = LinearMPC(**CASES["polytope"] | {"u_min": [0, -1], "u_max": [0, 1]})
    assert_allclose(mpc.solve([[0.5, 0.2], [-1, 0.5]]).u[:, 0], 0)


def test_a_changed_horizon_is_heeded():
    mpc = LinearMPC(**BOUNDED)
    states = np.random.default_rng(0).normal(size=(50, 2)) * 3
    before = mpc.solve(states).feasible
    mpc.horizon = 1
    assert_allclose(mpc.solve(states).u, LinearMPC(**BOUNDED | {"horizon": 1}).solve(states).u)
    assert mpc.solve(states).feasible.sum() > before.sum()


def test_a_pickle_holds_only_what_was_stated():
    stored = pickle.dumps(problem("tracking"))
    assert b"Formulation" not in stored
    assert b"Program" not in stored
    state = [1.0, 0.5, 0.1, 0.3]
    assert_allclose(pickle.loads(stored).solve(state).u, problem("tracking").solve(state).u)


def test_json_as_engineers_write_it(tmp_path):
    loose = BOUNDED | {"R": 0.1, "Q": [1, 0.1], "B": [0.125, 0.5], "u_min": -1, "x_min": [-np.inf, -2], "horizon": 6.0}
    (tmp_path / "p.json").write_text(
        json.dumps(loose | {"comment": "a mass", "P": None, "H_x": [], "input_names": "force"}), encoding="utf-8-sig"
    )
    states = np.random.default_rng(0).normal(size=(50, 2)) * 2
    assert_allclose(LinearMPC.from_json(tmp_path / "p.json").solve(states).u, problem("bounded").solve(states).u)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": [[1, 0.5]]}, r"A must have shape \(1, 1\), got \(1, 2\)"),
        ({"B": [1, 2, 3]}, r"B must have shape \(2, any\), got \(3,\)"),
        ({"A": [[1, "0.5"], [0, 1]]}, "A must be .* real numbers, got the entry '0.5'"),
        ({"A": [[1, np.nan], [0, 1]]}, "A must hold finite numbers"),
        ({"Q": [1, -1]}, "Q must be positive semidefinite, got the eigenvalue -1"),
        ({"Q": [[1, 1], [0, 1]]}, "Q must be symmetric"),
        ({"Q": 0}, "Q must weigh every mode"),
        ({"R": 0}, "R must be positive definite"),
        ({"A": [[2, 0], [0, 1]], "B": [0, 1]}, "no input reaches the mode with the eigenvalue 2"),
        ({"u_min": 1}, r"u_min must be at most u_max, got crossed bounds \[1.0, 0.7\]"),
        ({"x_max": [1, 2, 3]}, "x_max must be one number or a list of 2"),
        ({"H_x": [[1, 0], [-1, 0]], "h": [-1, -1]}, "the feasible set is empty"),
        ({"H_x": [[1, 0]]}, "h must come with H_x"),
        ({"horizon": 0}, "horizon must be an integer from 1 to 2,000, got 0"),
        ({"horizon": 10**6}, "horizon must be an integer from 1 to 2,000"),
        ({"track": [[1, 0], [0, 1]], "reference_min": 0, "reference_max": 1}, "track must give outputs"),
        ({"track": [1, 0]}, "reference_min and reference_max must be given"),
        ({"umax": 1}, "unknown key 'umax': did you mean 'u_max'"),
    ],
)
def test_bad_problems(change, message, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(BOUNDED | change))
    with pytest.raises(ValueError, match=message):
        LinearMPC.from_json(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"sample_min": None}, {}, "sample_min and sample_max must be given"),
        ({"sample_min": [-5, 10], "sample_max": [5, 11]}, {}, "the feasible set is empty there"),
        ({"x_min": [1, -2], "sample_min": 1}, {}, "the equilibrium must keep every constraint"),
        ({"P": 0, "horizon": 1}, {}, "P and horizon must let the MPC stabilise"),
        ({}, {"max_bytes": 10}, "max_bytes must be at least 98"),
        ({}, {"effort": 1e9}, "effort must be at most 100"),
        ({}, {"max_violating": 5}, "max_violating must be a share"),
    ],
)
def test_problems_that_cannot_be_distilled(change, options, message):
    with pytest.raises(ValueError, match=message):
        distill_mpc(LinearMPC(**BOUNDED | change), **options)


@pytest.mark.parametrize("flag", [-4, 1])
def test_a_solver_failure_is_an_error(flag, monkeypatch):
    class Broken(daqp.Model):
        def solve(self):
            w, value, _, info = super().solve()
            return 0 * w, value, flag, info

    monkeypatch.setattr(daqp, "Model", Broken)
    with pytest.raises(SolverError, match=f"exit flag {flag}"):
        problem("bounded").solve([4.0, 0.0])


@pytest.mark.parametrize("make", [control.ss, signal.StateSpace])
def test_state_space_systems(make):
    rest, costs = (np.eye(2), np.zeros((2, 1))), (1, 1, 5)
    continuous, discrete = make([[0, 1], [0, 0]], [[0], [1]], *rest), make(MASS["A"], MASS["B"], *rest, dt=0.5)
    for mpc in (
        LinearMPC.from_state_space(continuous, *costs, sample_time=0.5),
        LinearMPC.from_state_space(discrete, *costs),
    ):
        assert_allclose(np.hstack([mpc.A, mpc.B]), np.hstack([MASS["A"], MASS["B"]]), atol=1e-14)
    with pytest.raises(ValueError, match="sample_time must be given"):
        LinearMPC.from_state_space(continuous, *costs)
    with pytest.raises(ValueError, match=r"discrete system's 0\.5, got 1"):
        LinearMPC.from_state_space(discrete, *costs, sample_time=1)


def test_labels_of_a_state_space_system_are_kept():
    system = control.ss([[-1]], [[1]], [[1]], 0, states=["level"], inputs=["pump"])
    mpc = LinearMPC.from_state_space(system, 1, 1, 3, sample_time=0.1, input_names=["valve"])
    assert (mpc.state_names, mpc.input_names) == (("level",), ("valve",))


def test_track_is_another_way_to_give_the_tracked_outputs():
    """The highest setpoint is beyond the bound, and the plant cannot rest there."""
    case = BOUNDED | {"reference_min": -1, "reference_max": 7}
    by_matrix, by_index = LinearMPC(**case, track=[1, 0]), LinearMPC(**case, tracked_outputs=0)
    assert by_matrix.state_names == by_index.state_names
    starts = [formulation_of(mpc).draw_starts(50, np.random.default_rng(0)) for mpc in (by_matrix, by_index)]
    assert_allclose(*starts)
    assert starts[0][:, -1].max() < 6
    assert LinearMPC(**case, track=[1, 1]).state_names[-1] == "reference output 0"
