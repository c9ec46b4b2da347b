"""`distill_mpc` from end to end, and its controllers in closed loop."""

from unittest import mock

import numpy as np
import pytest
from mpc_cases import CASES, distilled, problem, states_for
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import ControlLaw, PiecewiseAffineController, distill_mpc
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.problem.formulation import formulation_of


def test_a_small_problem_is_exact_and_proved():
    result, x = distilled("bounded"), states_for(distilled("bounded").controller)
    solution = problem("bounded").solve(x)
    shielded = law_of(result.controller).safeguards.wrap(lambda _: solution.u)(x)
    assert np.abs(shielded - solution.u)[solution.feasible].max() < 1e-4  # the shield's margin
    assert np.quantile(np.abs(result.controller(x) - shielded)[solution.feasible], 0.995) < 1e-5
    assert result.controller.nbytes < 2000
    assert result.report.meets_tolerance
    assert all(claim.proved for claim in result.report.claims.values())
    assert result.report.lqr.violating > 0.1 > result.report.controller.violating_bound
    assert "NOT PROVED" not in str(result.report)


@pytest.mark.parametrize("name", CASES)
def test_closed_loop_keeps_the_limits_and_leaves_no_offset(name):
    mpc, controller, case = problem(name), distilled(name).controller, CASES[name]
    x = np.random.default_rng(2).uniform(*formulation_of(mpc).model.sample_box, (200, mpc.n_states)) / 2
    for _ in range(150):
        u = controller(x)
        assert (u >= case.get("u_min", -np.inf)).all()
        assert (u <= case.get("u_max", np.inf)).all()
        assert "du_max" not in case or np.abs(u[:, 0] - x[:, 2]).max() <= case["du_max"]
        x = mpc.step(x, u)
    assert_allclose(x[:, 0], x[:, -1] if "track" in case else 0, atol=1e-6)
    assert distilled(name).report.claims["local stability"].proved
    assert controller.nbytes <= 4000


def test_the_seed_decides():
    with mock.patch(f"{distill_mpc.__module__}.make_report"):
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
        distill_mpc(pendulum(law), 0, effort=0.1, progress=False),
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


def test_max_seconds_ends_the_work_after_a_round():
    with mock.patch(f"{distill_mpc.__module__}.Sampler.refine") as refine:
        result = distill_mpc(problem("unconstrained"), 0, effort=0.01, max_seconds=1e-9)
    refine.assert_not_called()
    assert result.report.meets_tolerance
    with pytest.raises(ValueError, match="max_seconds must be a positive, finite number, got 0"):
        distill_mpc(problem("unconstrained"), max_seconds=0)


@pytest.mark.parametrize(
    ("where", "error", "found"),
    [("Sampler", KeyboardInterrupt, False), ("make_report", KeyboardInterrupt, True), ("make_report", OSError, True)],
)
def test_ctrl_c_or_an_error_keeps_the_best_controller(where, error, found):
    with (
        mock.patch(f"{distill_mpc.__module__}.{where}", side_effect=error),
        pytest.raises(error) as stop,
    ):
        distill_mpc(problem("unconstrained"), 0, effort=0.01)
    assert isinstance(stop.value.result, PiecewiseAffineController if found else type(None))
