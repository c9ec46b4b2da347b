"""From a controller to its report: the trials, the proofs, and the remarks that a reader needs."""

from dataclasses import replace
from typing import Any

import numpy as np

from raddt_layer import checks

from ..controller.controller import PiecewiseAffineController, law_of
from ..controller.safeguards import Safeguards
from ..controller.shield import guard_within
from ..problem.formulation import Feedback, Formulation, Problem, formulation_of
from .plots import shown_paths, shown_responses
from .proofs.claims import prove
from .report import Report
from .runs import Runs
from .scenarios import ScenarioMeasures, ScenarioTrial
from .starts import SAMPLED, Measures, StartTrial
from .trial import Trial
from .true_plant import TruePlant, true_plant
from .verdict import MAX_OFFSET, ROUNDING, Faults, Tolerance, misses, percent, summary

_HOPELESS = 0.5  # a loop that diverges in more than this share of a scenario's runs misses, whatever exact MPC does
_SAMPLED_SOLVES = 0.4  # of those that are left for a report, if it has scenarios too
_TABLE_SOLVES = 0.6  # of those for the scenarios: for their first runs. The others go to their verdict

# What the claims are about, and what else a reader must know, if `check_controller` is given more than the model.
_PASSED_PROBLEM = "the plant of the problem that was passed in"
_NOT_THE_PLANT = "the problem's model, not on the plant that was passed in"
_REDESIGNED = (
    "The exact controller and the clipped LQR are designed for the problem that was passed in. If the controller was "
    "made for another, they know this plant and it does not: pass that other problem, and this one as plant=, to "
    "compare like with like."
)
_OTHER_DESIGN = (
    "The exact controller is that of the problem that was passed in. If the controller was made for another, such as "
    "one with tighter bounds, expect an excess cost."
)
_ON_THE_PLANT = (
    "The scenarios run on the plant that was passed in, which neither the controller nor exact MPC knows. The sampled "
    "runs and the claims are on the problem's model."
)
_NO_ESTIMATOR = (
    "This problem differs from the controller's own, and the sampled runs lack the estimator that would make up for "
    "that. So their cost and their offsets do not count in the verdict, while those of the scenarios do."
)
_SHIELD_MARGIN = (
    "The shield keeps a margin to the bounds, for the worst disturbance that is not measured and, with offset_free, "
    "for a wrong model. Exact MPC keeps none. If that is the cause, more effort will not help, and shield=False will "
    "show it. To keep the proof, accept the cost, or keep the setpoints further from the bounds."
)


def check_controller(
    controller: PiecewiseAffineController,
    problem: Problem,
    seed: int | None = None,
    *,
    max_excess_cost: float = 0.005,
    max_violating: float = 0.01,
    max_overshoot: float = 0.02,
    effort: float = 1.0,
    plant: Any = None,
    max_solves: int | None = None,
    n_jobs: int | None = None,
) -> Report:
    """`distill_mpc`'s report for any controller, such as one that was tuned or loaded. A miss gives no warning.

    The controller runs in its own loop, with the estimator that it was saved with. The claims are proved afresh from
    its stored float32 tables, so a changed file or another plant loses the proofs that no longer hold.

    Args:
        controller: from `distill_mpc`, `PiecewiseAffineController.load` or `TrainableController.freeze`.
        problem: gives the exact controller, and the model that the claims are about. If the controller was made for
            another problem, expect an excess cost. With `offset_free`, only the scenarios then judge cost and offset.
        seed: the same seed gives the same runs. None draws a new one.
        max_excess_cost, max_violating, max_overshoot: the tolerance, as in `distill_mpc`.
        effort: multiplies the numbers of runs, above a floor for the controller's own. At 1 it runs each scenario 2,000
            times, or 666 if `plant` is a function.
        plant: for a `LinearMPC`, one unlike its model, on which both loops run the scenarios. It is another
            `LinearMPC` with the same signals, of which only the plant is used. Or it is a function
            `plant(x, u, measured, unmeasured)` that returns the state one sample later. The function gets one state at
            a time, and only those kinds of disturbance that the problem has. All its values are absolute, except the
            unmeasured disturbances, which are deviations.
        max_solves, n_jobs: for the calls of a `ControlLaw`'s law, as in `distill_mpc`.
    """
    formulation = formulation_of(problem)
    accepted = "a PiecewiseAffineController, as from freeze()"
    checks.instance("controller", controller, PiecewiseAffineController, accepted)
    sizes = (len(controller.state_names), len(controller.input_names))
    if sizes != (problem.n_states, problem.n_inputs):
        raise ValueError(f"controller must have {problem.n_states} states and {problem.n_inputs} inputs, got {sizes}")
    tolerance = Tolerance.checked(max_excess_cost, max_violating, max_overshoot)
    rng = checks.generator(checks.whole(seed))
    budget = formulation.budget.scaled(effort)
    formulation = formulation.with_solves(max_solves, n_jobs, effort)
    other_plant = None if plant is None else true_plant(formulation, plant)

    # A run may end in the guard only if the controller has this very one. That of another plant proves nothing here.
    safeguards = law_of(controller).safeguards
    guard = guard_within(safeguards.shield, formulation.guard(rng), formulation.frame)
    is_foreign = guard is not None and not guard.is_close(safeguards.guard, formulation.half_width)
    needs_estimator = is_foreign and formulation.plant is not None and formulation.plant.offset_free
    trial = StartTrial(formulation, None if is_foreign else guard, budget, rng, judges_rest=not needs_estimator)

    remarks = {
        _REDESIGNED if plant is None else _OTHER_DESIGN: formulation.plant is not None and trial.guard is None,
        _NO_ESTIMATOR: needs_estimator,
        _ON_THE_PLANT: plant is not None,
    }
    caveats = tuple(text for text, applies in remarks.items() if applies)
    report = make_report(controller, problem, trial, tolerance, other_plant, caveats)
    return replace(report, _claims_on=_PASSED_PROBLEM if plant is None else _NOT_THE_PLANT)


def make_report(
    controller: PiecewiseAffineController,
    problem: Problem,
    trial: StartTrial,
    tolerance: Tolerance,
    plant: TruePlant | None = None,
    caveats: tuple[str, ...] = (),
    obstacle: str | None = None,
) -> Report:
    """The `trial` is one of the `problem`, on fresh states. `obstacle` says why there is no shield that is proved."""
    formulation, law = trial.formulation, law_of(controller)
    has_scenarios = formulation.plant is not None or formulation.has_events
    with formulation.spending(formulation.solves_left * (_SAMPLED_SOLVES if has_scenarios else 1)):
        faults, runs, _ = trial.verdict(controller, tolerance)
    own, sampled = trial.measures(runs, trial.rmse(controller)), faults[SAMPLED]
    if trial.verdict_has_cost and trial.exact.size:
        own = own._replace(excess_cost=sampled.excess_cost)
    if not formulation.rests:  # the runs by themselves only give suspects
        own = own._replace(unsettled=sampled.restless + sampled.displaced if trial.exact.size else np.nan)

    scenarios: dict[str, ScenarioMeasures] = {}
    responses = scenario_trial = None
    if has_scenarios:
        with formulation.spending(formulation.solves_left * _TABLE_SOLVES):
            scenario_trial = ScenarioTrial(trial, plant, controller=controller)
        few_runs = scenario_trial.run(controller, record=True)
        scenarios, found = _in_scenarios(controller, few_runs, scenario_trial, tolerance)
        faults |= found
        if formulation.has_events or plant is not None:
            responses = shown_responses(scenario_trial, few_runs)

    worst = Faults.worst(faults.values())
    missed = _hopeless(scenarios) or misses(faults, tolerance, formulation.has_law)
    # A `ControlLaw`'s exact runs are other and far fewer than the controller's, so they do not show what is shared.
    shared = "" if formulation.plant is None else _faults_of_the_design(scenarios, tolerance, bool(missed))
    remarks = [shared] if missed and shared else []  # a pass has it in its summary
    if formulation.plant is None:
        remarks.append(_what_was_compared(trial, scenario_trial, runs))
    if _margin_may_cost(law.safeguards, formulation, worst, tolerance):
        remarks.append(_SHIELD_MARGIN)
    return Report(
        controller=own,
        exact=trial.measures(trial.exact, rmse=0.0),
        lqr=_clipped_lqr(trial, law.safeguards),
        claims=prove(controller, formulation, obstacle),
        tightening=0.0,
        nbytes=law.nbytes,
        multiply_adds=law.multiply_adds,
        misses=missed,
        scenarios=scenarios,
        solves=formulation.solves_made if formulation.plant is None else None,
        _problem=problem,
        _paths={} if responses else shown_paths(trial, controller),
        _responses=responses,
        _remarks=(*remarks, *caveats),
        _summary=f"{summary(worst, formulation.has_law)} {shared}".strip(),
    )


def _in_scenarios(
    controller: Feedback, few_runs: Runs, trial: ScenarioTrial, tolerance: Tolerance
) -> tuple[dict[str, ScenarioMeasures], dict[str, Faults]]:
    """The report's table and the faults, given the controller's runs of the trial's own cases."""
    table = trial.measures(few_runs, few_runs)
    if _hopeless(table):
        return table, {}
    faults, many_runs, _ = trial.verdict(controller, tolerance)
    if trial.verdict_has_cost:  # the exact runs are too few for a table of their own
        for name, row in trial.measures(few_runs, many_runs).items():
            table[name] = row if np.isnan(row.excess_cost) else row._replace(excess_cost=faults[name].excess_cost)
    else:  # the few runs have the cost, and the many know the share of violating runs better
        for name, few in trial.faults(controller, few_runs, tolerance).items():
            faults[name] = Faults.worst([few._replace(violating=0), faults[name]])
    return table, faults


def _what_was_compared(trial: StartTrial, scenario_trial: Trial | None, runs: Runs) -> str:
    """For a `ControlLaw`, whose sampled `runs` these are."""
    formulation = trial.formulation
    if formulation.has_law:
        in_scenarios = "" if scenario_trial is None else f" and {len(scenario_trial.known):,} in the scenarios"
        solves = formulation.solves_made
        text = (
            f"The law was solved {solves:,} times, of the {solves + formulation.solves_left:,} that max_solves allows. "
            f"It ran beside the controller in {len(trial.known):,} sampled runs{in_scenarios}."
        )
    else:
        unknown = "the excess cost is" if formulation.rests else "the excess cost and offsets are"
        rmse = "There is no RMSE either" if formulation.log is None else "The RMSE is against the log"
        text = (
            f"There is no law to compare with, so {unknown} not known. Every passed bound counts, even from a start "
            f"at which no controller could keep it. {rmse}."
        )
    kept = runs.take(~runs.diverged)
    if not formulation.rests and kept.size:
        text += (
            f" A sampled run has {trial.steps} steps. Those that do not diverge cost {kept.cost.mean():.5g} on "
            f"average, and {percent(kept.at_rest.mean())} of them come to rest."
        )
    return text


def _margin_may_cost(safeguards: Safeguards, formulation: Formulation, worst: Faults, tolerance: Tolerance) -> bool:
    """Whether a proved shield must keep a margin to the bounds, and that can explain a miss."""
    plant, shield = formulation.plant, safeguards.shield
    if plant is None or shield is None or not shield.in_turn:  # a look-ahead has no turns
        return False
    is_too_cautious = worst.excess_cost > tolerance.excess_cost + ROUNDING or worst.displaced > 0
    return is_too_cautious and (plant.offset_free or plant.B_unmeasured.size > 0)


def _hopeless(scenarios: dict[str, ScenarioMeasures]) -> tuple[str, ...]:
    """To be as good as exact MPC is no pass where that cannot control the plant either, or has made no run."""
    for name, scenario in scenarios.items():
        if min(scenario.diverged, scenario.exact_diverged) > _HOPELESS:
            too = "" if np.isnan(scenario.exact_diverged) else ", and exact MPC cannot control them either"
            return (f"{percent(scenario.diverged)} of runs diverge{too} ({name})",)
    return ()


def _faults_of_the_design(scenarios: dict[str, ScenarioMeasures], tolerance: Tolerance, has_missed: bool) -> str:
    """What a controller that passes is not blamed for, or what would be left if one that misses were exact."""
    prefix = "exact_" if has_missed else ""
    faults = []
    for measure, limit, text in (
        ("diverged", 0, "{} of runs diverge"),
        ("overshoot", tolerance.overshoot + ROUNDING, "a bound is passed by up to {}"),
        ("offset", MAX_OFFSET, "runs end up to {} of the range away from where they should"),
    ):
        sizes = {name: getattr(scenario, prefix + measure) for name, scenario in scenarios.items()}
        worst = max(sizes, key=sizes.__getitem__)
        if sizes[worst] > limit:
            faults.append(f"{text.format(percent(sizes[worst]))} ({worst})")
    whose = "Exact MPC has faults of its own" if has_missed else "But it shares these faults with exact MPC"
    return f"{whose}, which only another design can mend: {'; '.join(faults)}." if faults else ""


def _clipped_lqr(trial: StartTrial, safeguards: Safeguards) -> Measures:
    """The baseline: the LQR everywhere, within the controller's own limits. It needs an equilibrium."""
    formulation = trial.formulation
    limits = replace(safeguards, guard_gain=None, guard_shape=None, shield=None)
    lqr = limits.wrap(lambda x: x @ formulation.model.lqr.T)
    return trial.measures(trial.run(lqr, trial.cases if formulation.rests else trial.cases[:0]), trial.rmse(lqr))
