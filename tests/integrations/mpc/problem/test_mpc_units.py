"""A problem's answers do not depend on its units, on bounds that are never reached, or on its conditioning."""

import json
import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpc_cases import BOUNDED, CASES, ONE_ROUND, TWO_INPUTS, problem, rough_controller, without_report
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import (
    ControlLaw,
    LinearMPC,
    PiecewiseAffineController,
    SolverError,
    check_controller,
)
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.proofs.claims import prove

SPARE_INPUT = TWO_INPUTS | {"u_min": -1, "u_max": 1, "track": [1, 0], "reference_min": -1, "reference_max": 1}
ALL_CASES = CASES | {"spare input": SPARE_INPUT | {"sample_min": -2, "sample_max": 2}}
FACTOR = st.floats(-6, 6).map(lambda exponent: 10.0**exponent)
PAIR = st.tuples(FACTOR, FACTOR).map(np.array)
UNUSED = st.floats(3, 15).map(lambda exponent: 10.0**exponent)


def rescaled(case, state, inputs, cost, unused):
    """The same problem with every state and input multiplied by a factor, and a number for each missing bound.

    Also returns the factors of the states that the problem has in the end, and of its inputs.
    """
    B = np.array(case["B"], float)
    inputs = inputs[: B.shape[1]]
    if "soft_weight" in case:  # one weight serves all states
        state = np.full(2, state[0])
    new = {
        "A": np.array(case["A"]) * state[:, None] / state,
        "B": B * state[:, None] / inputs,
        "Q": cost * np.eye(2) * case["Q"] / state**2,
        "R": cost * np.eye(len(inputs)) * case["R"] / inputs**2,
    }
    for stem, factor in {"x": state, "u": inputs, "sample": state}.items():
        for key, sign in ((f"{stem}_min", -1), (f"{stem}_max", 1)):
            given = case.get(key, case.get(key.replace("sample", "x")))
            scaled = np.nan_to_num(np.array(given, float), nan=sign * unused) * factor
            new[key] = scaled
    augmented = [state]
    if "H_x" in case:
        new |= {"H_x": case["H_x"] / state, "H_u": case["H_u"] / inputs}
    if "soft_weight" in case:
        new["soft_weight"] = case["soft_weight"] * cost / state[0] ** 2
    if "du_max" in case:
        new["du_max"] = case["du_max"] * inputs
        augmented.append(inputs)
    if "track" in case:
        new |= {key: case[key] * state[0] for key in ("reference_min", "reference_max")}
        augmented.append(state[:1])
    return LinearMPC(**case | new), np.concatenate(augmented), inputs


def converted(controller, state, inputs, tmp_path):
    """The same law in other units. Without a loop of its own, a report runs it in the problem's."""
    controller.save(tmp_path / "c.json")
    document = json.loads((tmp_path / "c.json").read_text())
    del document["loop"]
    factors = {"u_bounds": inputs, "du_bounds": inputs, "domain": state, "guard_shape": 1 / state}
    factors["guard_gain"] = inputs[:, None] / state
    document |= {key: (document[key] * factor).tolist() for key, factor in factors.items() if key in document}
    if "shield" in document:
        shield = document["shield"]
        shield["rows"] = (shield["rows"] / np.append(state[shield["states"]], inputs)).tolist()
        shield["weights"] = (shield["weights"] * inputs**2).tolist()
    trees = [tree.fold_input_scaling(0, state) for tree in controller.trees]
    document["trees"] = [
        tree.replace(leaf_bias=tree.leaf_bias * factor, leaf_weight=tree.leaf_weight * factor).to_dict()
        for tree, factor in zip(trees, inputs, strict=True)
    ]
    (tmp_path / "c.json").write_text(json.dumps(document))
    return PiecewiseAffineController.load(tmp_path / "c.json")


@cache
def solved(name):
    mpc = LinearMPC(**ALL_CASES[name])
    x = np.random.default_rng(0).uniform(-1, 1, (60, mpc.n_states)) * [6, 2.5, 0.7, 1][: mpc.n_states]
    return x, mpc.solve(x)


@pytest.mark.parametrize("name", ALL_CASES)
@given(state=PAIR, inputs=PAIR, cost=FACTOR, unused=UNUSED)
def test_moves_and_feasibility(name, state, inputs, cost, unused):
    x, right = solved(name)
    other, state, inputs = rescaled(ALL_CASES[name], state, inputs, cost**2, unused)
    got = other.solve(x * state)
    assert_array_equal(got.feasible, right.feasible)
    assert_allclose(got.u / inputs, right.u, atol=1e-6)
    assert_allclose(got.gain * state / inputs[:, None], right.gain, atol=1e-5)


@pytest.mark.parametrize("name", ["bounded", "tracking"])
def test_claims(name, tmp_path):
    """By powers of two, which leave the controller's float32 tables exactly what they were."""
    factors = 2.0 ** np.array([-17, 12, 9, -6])
    controller = rough_controller(name)
    other, state, inputs = rescaled(CASES[name], factors[:2], factors[2:3], factors[3] ** 3, unused=1e9)
    right = check_controller(controller, problem(name), 0, effort=0.003)
    got = check_controller(converted(controller, state, inputs, tmp_path), other, 0, effort=0.003)
    got_kinds, right_kinds = ([re.sub(r"[\d.]+", "", miss) for miss in report.misses] for report in (got, right))
    assert got_kinds == right_kinds  # rounding may lead a search to another worst start
    assert_allclose(got.controller, right.controller, atol=1e-6)
    assert [claim.proved for claim in got.claims.values()] == [claim.proved for claim in right.claims.values()]
    assert got.claims["largest jump"].bound == pytest.approx(right.claims["largest jump"].bound, abs=1e-4)


@pytest.mark.parametrize("changes", [{"du_max": 1}, {"sample_min": [-5, 0], "sample_max": [5, 0]}])
def test_a_controller_for_a_bound_that_stands_for_none(changes):
    mpc, state, inputs = rescaled(BOUNDED | changes | {"u_max": [None]}, np.array([1e5, 1e-4]), np.array([1e3]), 1, 1e6)
    controller = without_report(mpc, effort=0.04, max_bytes=2000, max_excess_cost=1, max_violating=1, **ONE_ROUND)
    x = np.random.default_rng(0).uniform(-1, 1, (200, len(state))) * state
    assert np.nanmedian(np.abs(controller(x) - mpc.solve(x).u) / inputs) < 0.01
    claims = prove(controller, formulation_of(mpc))
    assert claims["input bounds"].proved
    assert claims["local stability"].proved


def test_a_function_whose_bound_stands_for_none():
    law = ControlLaw(lambda x: -np.tanh(x), np.add, sample_min=-2, sample_max=2, u_min=-1e6, u_max=1e6)
    x = np.linspace(-2, 2, 50)[:, None]
    assert_allclose(without_report(law, effort=0.1)(x), -np.tanh(x), atol=0.03)


def exact_first_move(A, B, P, horizon, x):
    """For Q = R = 1, one input within ±1, and a state that runs away: coordinate descent in exact arithmetic."""
    A, B, P, x = (np.vectorize(Fraction)(np.array(array, float)) for array in (A, B, P, x))

    def cost(moves):
        state, total = x, sum(move * move for move in moves)
        for move in moves:
            total += state @ state
            state = A @ state + B * move
        return total + state @ P @ state

    moves = [Fraction(0)] * horizon
    for _ in range(3):
        for k in range(horizon):
            low, middle, high = (cost([*moves[:k], value, *moves[k + 1 :]]) for value in (-1, 0, 1))
            best = (low - high) / (2 * (low + high - 2 * middle))
            moves[k] = Fraction(float(min(max(best, -1), 1)))
    return float(moves[0])


@pytest.mark.parametrize("horizon", [20, 30, 60, 600])
def test_with_input_bounds_alone_every_state_is_feasible(horizon):
    x = np.array([[-1e3], [-1.01], [0.1], [0.999], [1.001], [7]])
    solution = LinearMPC(2, 1, 1, 1, horizon, u_min=-1, u_max=1).solve(x)
    assert_allclose(solution.u, (-x * (1 + 5**0.5) / 2).clip(-1, 1), atol=1e-9)
    assert_allclose(solution.gain[:, 0] * x + solution.offset, solution.u, atol=1e-9)


def test_a_plant_that_spirals_away():
    A, B, P = [[1.5, 1.5], [-1.5, 1.5]], [0, 1], [[1, 0], [0, 9]]
    x = np.random.default_rng(0).normal(size=(3, 2)) * 20
    got = LinearMPC(A, B, 1, 1, 22, P=P, u_min=-1, u_max=1, x_max=1e15).solve(x).u
    assert_allclose(got[:, 0], [exact_first_move(A, B, P, 22, state) for state in x], atol=1e-6)


def test_a_feasible_state_that_cannot_be_solved_is_not_called_infeasible():
    mpc = LinearMPC(2, 1, 1, 1, 60, u_min=-1, u_max=1, du_max=0.1)
    assert not mpc.solve([0.0, 1.2]).feasible
    with pytest.raises(SolverError, match="shorten the horizon"):
        mpc.solve([3.0, 0.0])
