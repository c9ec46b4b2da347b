"""The report on a plant that has a cost and no known equilibrium, with few solves or none."""

import pickle
import re
from functools import cache

import numpy as np
import pytest
from law_cases import Counted, cost, law, oven, step
from numpy.testing import assert_allclose
from raddt_integrations.mpc import ControlLaw, PiecewiseAffineController, check_controller
from raddt_integrations.mpc.controller.loop_tables import loop_to_store
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.scenarios import ScenarioTrial
from raddt_integrations.mpc.verify.starts import SAMPLED, StartTrial
from raddt_integrations.mpc.verify.verdict import Tolerance, misses

from raddt_layer import FrozenTree

ANY_COST = Tolerance(np.inf, 0.01, 0.02)


def report_on(problem, gain=2.0, bias=0.0, **options):
    """Of the controller u = r + gain (r − x) + bias, which by default is the oven's law."""
    formulation = formulation_of(problem)
    names = formulation.state_names
    weights = np.array([-gain, 1 + gain])
    x_op, u_op = np.split(formulation.operating_point, [2])
    tree = FrozenTree.from_arrays(np.zeros((0, 2)), np.zeros(0), [bias + weights @ x_op - u_op], weights[None, None])
    safeguards = Safeguards.around(formulation.model, None, formulation.model.sample_box)
    loop = loop_to_store(formulation.loop_design, names, safeguards)
    trees = [tree.replace(feature_names=names, output_names=formulation.input_names)]
    return check_controller(PiecewiseAffineController(trees, safeguards, loop), problem, 0, effort=0.03, **options)


@cache
def exact_report():
    return report_on(oven(x_op=350, u_op=340))


def trial_of(problem):
    formulation = formulation_of(problem).with_solves()
    return StartTrial(formulation, None, formulation.budget.scaled(0.1), np.random.default_rng(0))


def verdict_on(feedback, trial):
    return misses(trial.verdict(feedback, ANY_COST).faults, ANY_COST)


def text_of(report):
    return " ".join(str(report).split())


def test_the_law_itself_passes_and_nothing_sampled_is_proved():
    report = pickle.loads(pickle.dumps(exact_report()))
    assert report.meets_tolerance
    assert report.controller.excess_cost == pytest.approx(0, abs=1e-4)
    assert list(report.scenarios) == ["setpoint steps", "changing setpoints"]
    assert all(scenario.runs == 600 and scenario.offset < 1e-3 for scenario in report.scenarios.values())
    assert not report.claims["state bounds"].proved
    assert not report.claims["local stability"].proved
    assert "LQR" not in str(report)
    assert "0.175 for temperature" in text_of(report)  # 1 % of half the sample box, whatever the operating point


def test_the_step_response_spans_the_range_in_absolute_units():
    temperature, jacket = (axes for axes in exact_report().plot_trajectories().axes if axes.get_ylabel())
    lines = {line.get_label(): line.get_ydata() for line in temperature.lines}
    assert jacket.get_ylabel() == "jacket"
    assert_allclose([lines["controller"][[0, -1]], lines["exact"][[0, -1]]], [[340, 360]] * 2, atol=0.1)
    assert_allclose(lines["setpoint"], 360)


@pytest.mark.parametrize("shift", [0, 50, -1000])
def test_an_exact_run_stops_at_rest_and_is_costed_over_all_steps(shift):
    """The shift is what rest costs, or gains."""
    trial = trial_of(oven(cost=lambda x, u, r: cost(x, u, r) + shift))
    x, r = trial.cases[: trial.exact.size].T[:, None]
    total = 0
    for _ in range(trial.steps):
        total += cost(x, law(x, r), r) + shift
        x = np.array(step(x, law(x, r)))
    assert trial.exact.lengths().max() < 20 < trial.steps < 100
    assert_allclose(trial.exact.cost, total, atol=0.01)

    slow = trial.run(lambda x: x[:, 1:])
    assert trial.first_excess_cost(slow, np.arange(5))[0] == pytest.approx(
        (slow.cost[:5] - total).sum() / abs(total.sum()), rel=1e-3
    )


def test_an_offset_counts_from_where_the_law_rests():
    """The law itself leaves 2 K, and the controller 1 K more: 2.86 % of the sample box."""
    problem = oven(law=lambda x, r: law(x, r + 2))
    assert report_on(problem, bias=6.0).meets_tolerance
    assert report_on(problem, bias=6.5, max_excess_cost=np.inf).meets_tolerance
    assert report_on(problem, bias=0.0).meets_tolerance  # it ends elsewhere, at a lower cost
    (miss,) = report_on(problem, bias=9.0, max_excess_cost=np.inf).misses
    assert float(re.search(r"offset of up to (\S+) % of the range", miss)[1]) == pytest.approx(2.86, abs=0.1)


def test_a_rare_wrong_rest_is_found():
    def feedback(x):
        return law(x[:, :1], x[:, 1:] - 3 * (np.abs(x[:, 1:] - 350) < 0.02))

    assert "offset of up to 8." in verdict_on(feedback, trial_of(oven()))[0]


def test_a_plant_that_never_rests_has_no_offset():
    def relay(x, r, band=0):
        return 300 + 100.0 * (x < r + band)

    trial = trial_of(oven(law=relay, x_max=None, u_min=None, u_max=None, u_values=[300, 400]))
    assert trial.steps == 100
    assert verdict_on(lambda x: relay(x[:, :1], x[:, 1:], band=5), trial) == ()


def test_a_slow_runaway_shows_in_absolute_units():
    """It ends within half of 350 K of the sample box."""
    trial = trial_of(oven(x_max=None, u_max=600))
    assert "diverge where" in verdict_on(lambda x: x[:, :1] + 15, trial)[0]


def test_a_start_at_which_the_law_fails_is_not_held_against_a_controller():
    problem = ControlLaw(
        lambda x: None if x[0] > 0.5 else -x,
        lambda x, u: x + 0.1 * u,
        cost=lambda x, u: x[0] ** 2,
        vectorized=True,
        sample_min=-1,
        sample_max=1,
        x_max=0.6,
        u_min=-1,
        u_max=1,
    )
    assert verdict_on(np.negative, trial_of(problem)) == ()


@pytest.mark.parametrize("max_solves", [48, 100])
def test_too_few_solves_make_a_doubt_and_no_fault(max_solves):
    counted = Counted(law)
    report = report_on(oven(law=counted), max_solves=max_solves)
    assert len(set(counted.calls)) == len(counted.calls) == report.solves <= max_solves
    assert report.misses
    assert all(miss.startswith("not known") for miss in report.misses)
    assert not report.exact.diverged > 0
    assert f"of the {max_solves} that max_solves allows" in text_of(report)
    lines = {line.get_label(): line.get_ydata() for line in report.plot_trajectories().axes[0].lines}
    assert lines["controller"][-1] == pytest.approx(360, abs=0.1)


def test_without_a_law_no_exact_controller_is_said_to_diverge():
    (miss,) = report_on(oven(law=None, x_max=None, u_max=1e5), gain=-1.0, bias=15.0).misses
    assert miss == "100 % of runs diverge (setpoint steps)"


def test_without_a_law_the_report_says_what_it_could_not_compare():
    x, r = np.array([[340.0], [350.0]]), np.array([[345.0], [350.0]])
    logged = oven(law=None, log=(x, r, law(x, r) + 1))
    report = report_on(logged)
    assert report.misses == ("not known, as there is no law to compare with: the excess cost",)
    assert (report.solves, report.exact.runs, report.controller.rmse) == (0, 0, pytest.approx(0.01))
    assert np.isnan(report.controller.excess_cost)
    assert "The RMSE is against the log" in text_of(report)
    assert "exact" not in {line.get_label() for line in report.plot_trajectories().axes[0].lines}
    assert report_on(logged, max_excess_cost=np.inf).meets_tolerance

    hot = report_on(oven(law=None), bias=33.0, max_excess_cost=np.inf)  # it rests at up to 371 K
    assert "a bound is passed by 5.71 %, above 2 %" in " ".join(hot.misses)


def test_a_log_alone_is_judged_by_its_equilibrium():
    problem = ControlLaw(
        None, np.add, log=([0.5], [-0.25]), vectorized=True, sample_min=-1, sample_max=1, u_min=-1, u_max=1
    )
    trial = trial_of(problem)
    assert trial.rmse(lambda x: -0.5 * x) == 0
    assert trial.faults(np.negative, trial.run(np.negative), ANY_COST)[SAMPLED].lost == 0
    assert trial.faults(lambda x: 0.1 - x, trial.run(lambda x: 0.1 - x), ANY_COST)[SAMPLED].displaced == 1


def test_scenarios_start_from_the_rests_of_the_controller():
    def feedback(x):
        return law(x[:, :1], x[:, 1:] + 1)

    trial = ScenarioTrial(trial_of(oven()), controller=feedback)
    runs = trial.run(feedback, trial.verdict(feedback, ANY_COST).runs.cases, record=True, steps=1)
    first = runs.visits.given
    assert_allclose([first.min(axis=0), first.max(axis=0)], [[341, 340], [361, 360]], atol=1e-6)
