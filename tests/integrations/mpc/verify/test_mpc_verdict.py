"""A verdict is true: nothing is forgiven, rare failures are found, and too few runs pass nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.mpc import ControlLaw, LinearMPC
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.scenarios import ScenarioTrial
from raddt_integrations.mpc.verify.starts import StartTrial
from raddt_integrations.mpc.verify.true_plant import true_plant
from raddt_integrations.mpc.verify.verdict import Tolerance, excess_cost, headline, misses

BOX = {"sample_min": [-1, -1], "sample_max": [1, 1], "u_min": -2, "u_max": 2}
ANY_COST = Tolerance(np.inf, 0.01, 0.02)
SETPOINTS = {
    "u_min": -3,
    "u_max": 3,
    "x_min": -1,
    "x_max": 1,
    "track": [1],
    "reference_min": -0.8,
    "reference_max": 0.8,
}


def trial_of(problem, effort=0.02, **options):
    formulation = formulation_of(problem)
    return StartTrial(formulation, None, formulation.budget.scaled(effort), np.random.default_rng(0), **options)


def verdict_on(law, trial, tolerance=ANY_COST):
    return misses(trial.verdict(law, tolerance).faults, tolerance)


def kicks(up, down):
    """A law that sets x1 to `up` from the right quarter of the box, and to −`down` from the left."""
    return lambda x: up * (x[..., :1] > 0.5) - down * (x[..., :1] < -0.5)


def kicked(law):
    return ControlLaw(law, lambda x, u: [0.0, u[0]], x_min=[None, -1], x_max=[None, 1], **BOX)


@pytest.mark.parametrize(
    ("exact", "own", "farther"),
    [((1.02, 0), (1.9, 0), "88 %"), ((1.9, 1.5), (1.9, 1.6), "10 %"), ((1.9, 0), (0, 1.5), "50 %")],
)
def test_an_overshoot_counts_however_far_the_exact_controller_goes(exact, own, farther):
    found = verdict_on(kicks(*own), trial_of(kicked(kicks(*exact))))
    assert any(f"passed by {farther} more than by the exact controller" in miss for miss in found)


def test_each_bound_is_compared_on_its_own():
    """In the same run, the exact controller passes the upper bound by 90 % and the other the lower one by 50 %."""
    found = verdict_on(kicks(-1.5, 0), trial_of(kicked(kicks(1.9, 0))), Tolerance(np.inf, 1, 0.02))
    assert found == ("a bound is passed by 50 % more than by the exact controller, above 2 % (from sampled states)",)


def test_an_overshoot_that_the_exact_controller_shares_passes_only_with_enough_runs():
    law = kicks(1.9, 1.9)
    assert verdict_on(law, trial_of(kicked(law), effort=1)) == ()
    doubts = verdict_on(law, trial_of(kicked(law)))
    assert doubts[0].startswith("not known, from too few runs")
    assert headline(doubts).startswith("MAY MISS")


@pytest.mark.parametrize("share", [1 / 200, 1 / 1000])
def test_a_rare_runaway_is_found_at_any_effort(share):
    def law(x):
        return np.where((np.abs(x - 0.7) < share) | (x > 1), 2 * x, -0.5 * x)

    trial = trial_of(LinearMPC([[0.5]], [[1]], 1, 1, 2, sample_min=-1, sample_max=1), effort=0.001)
    assert "diverge where the exact controller's do not" in verdict_on(law, trial)[0]


def test_the_search_finds_a_corner_that_random_starts_miss():
    """The bound is passed from one start in two million."""

    def law(x):
        return -0.5 * x + np.exp(200 * (x.sum(axis=1, keepdims=True) - 2)) * [1.5, 0]

    found = verdict_on(law, trial_of(LinearMPC(0.5 * np.eye(2), np.eye(2), 1, 1, 2, x_min=-1, x_max=1)))
    (miss,) = found
    assert miss.startswith("a bound is passed by 50 % more")
    assert miss.endswith("(in a search for the worst starts)")


def test_a_rare_setpoint_is_found_in_the_scenarios():
    problem = LinearMPC([[0.5]], [[1]], 1, 1, 2, **SETPOINTS)
    trial = trial_of(problem, effort=0.002)
    gain = problem.solve([0.0, 0.0]).gain

    def law(x):
        return x @ gain.T + (np.abs(x[:, 1:] - 0.6) < 0.002)

    scenario_trial = ScenarioTrial(trial)
    assert not scenario_trial.run(law).failed.any()
    faults = scenario_trial.verdict(law, ANY_COST).faults
    assert any("a bound is passed" in miss for miss in misses(faults, ANY_COST))


def test_a_wrong_model_excuses_an_offset_but_no_overshoot():
    trial = trial_of(LinearMPC([[0.5]], [[1]], 1, 1, 2, x_min=-1, x_max=1), judges_rest=False)
    assert verdict_on(lambda x: 0.1 - 0.5 * x, trial) == ()
    assert "passed by 10 %" in verdict_on(lambda x: 0.1 + (x < -0.5) - 0.5 * x, trial)[-1]


def test_the_bound_on_the_excess_cost_holds_as_often_as_it_says():
    rng = np.random.default_rng(0)
    exact = rng.uniform(1, 2, (1000, 12))
    own = exact * rng.normal(1.01, 0.02, exact.shape)
    costs, bounds = np.transpose([excess_cost(*pair) for pair in zip(own, exact, strict=True)])
    assert costs.mean() == pytest.approx(0.01, abs=1e-3)
    assert np.mean(bounds > 0.01) == pytest.approx(0.95, abs=0.02)


def reusing(function, size):
    """The same function, which returns one array in every call."""
    result = np.zeros(size)

    def filled(*arguments):
        result[:] = function(*arguments)
        return result

    return filled


def test_functions_may_return_the_same_array_in_every_call():
    def law(x):
        return -x[0] - x[1]

    def step(x, u):
        return [x[0] + 0.5 * x[1], x[1] + 0.5 * u[0]]

    plain = trial_of(ControlLaw(law, step, **BOX))
    reused = trial_of(ControlLaw(reusing(law, 1), reusing(step, 2), **BOX))
    assert_allclose(reused.exact.visits.u, plain.exact.visits.u)
    assert_allclose(reused.exact.cost, plain.exact.cost)

    formulation = formulation_of(LinearMPC([[1, 0.5], [0, 1]], [0, 0.5], 1, 1, 2, **BOX))
    arguments = (plain.cases, plain.exact_law(plain.cases), *np.zeros((2, len(plain.cases), 0)))
    expected = true_plant(formulation).step(*arguments)
    assert_allclose(true_plant(formulation, reusing(step, 2)).step(*arguments), expected)
