"""What a report measures, whom it blames, and how it prints."""

import numpy as np
import pytest
from mpc_cases import ONE_ROUND, distilled, problem
from raddt_integrations.mpc import LinearMPC, distill_mpc
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.starts import SAMPLED, StartTrial
from raddt_integrations.mpc.verify.verdict import Tolerance, misses


def test_a_miss_is_loud_and_has_a_true_counterexample():
    with pytest.warns(UserWarning, match="MISSES ITS TOLERANCE"):
        result = distill_mpc(problem("bounded"), 0, max_bytes=100, effort=0.002, **ONE_ROUND)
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
        result = distill_mpc(mpc, 0, max_bytes=100, effort=0.002, **ONE_ROUND)
    claim = result.report.claims["state bounds"]
    assert abs(mpc.step(claim.state, result.controller(claim.state)).sum()) == pytest.approx(0.2 * (1 + claim.bound))
    assert result.report.controller.overshoot > 0.01 > result.report.exact.overshoot
    assert "0.002 for row 0 of h" in " ".join(str(result.report).split())
    assert "row 1 of h" in [axes.get_title() for axes in result.report.plot_trajectories().axes]


def test_runs_that_exact_mpc_does_not_finish_either_are_not_blamed():
    slow = LinearMPC([[0.9999, 0], [0, 0.5]], [0, 1], 1, 1, 2, u_min=0, u_max=1, sample_min=-1, sample_max=[1, 0])
    formulation = formulation_of(slow)
    formulation.budget = formulation.budget._replace(steps=40)
    report = distill_mpc(slow, 0, effort=0.02, **ONE_ROUND).report
    assert report.controller.unsettled > 0.9
    assert report.meets_tolerance


def test_the_jump_is_not_printed_as_a_guarantee():
    before, proved = str(distilled("bounded").report).split("\nPROVED")
    assert "largest jump" in before
    assert "largest jump" not in proved


def faults_of(mpc, law, max_overshoot=0.02):
    """With any share of violating runs and any cost allowed."""
    formulation = formulation_of(mpc)
    trial = StartTrial(formulation, None, formulation.budget.scaled(0.3), np.random.default_rng(0))
    runs = trial.run(law)
    tolerance = Tolerance(np.inf, 1, max_overshoot)
    return runs, misses({"here": trial.faults(law, runs, tolerance)[SAMPLED]}, tolerance)


def test_the_size_of_a_violation_counts():
    mpc = LinearMPC([[0.5]], [[1]], 1, 1, 2, x_min=-1, x_max=1)

    def law(x):
        return np.where(x > 0.5, -1.1, 0) - 0.5 * x  # from the upper quarter, one step passes the lower bound by 10 %

    assert faults_of(mpc, law)[1] == ("a bound is passed by 10 % more than by the exact controller, above 2 % (here)",)
    assert faults_of(mpc, law, max_overshoot=0.11)[1] == ()


def test_a_run_that_grows_slowly_has_diverged_and_one_that_cycles_has_not():
    mpc = LinearMPC([[0.5]], [[1]], 1, 1, 2, x_min=-1, x_max=1, sample_min=0.5)
    growing, found = faults_of(mpc, lambda x: 0.6 * x)
    assert growing.diverged.all()
    assert growing.overshoot.max() < 99  # short of where a run is given up
    assert found == ("100 % of runs diverge where the exact controller's do not (here)",)
    assert "never come to rest" in faults_of(mpc, lambda x: -1.5 * x)[1][0]
