"""How a controller behaves on fresh states, and what can be proved about it."""

from dataclasses import dataclass, field, replace
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..controller.controller import PiecewiseAffineController, law_of
from ..controller.safeguards import Safeguards
from ..controller.shield import guard_within
from ..problem import arguments
from ..problem.formulation import Formulation, Problem, formulation_of
from . import tables
from .closed_loop import Feedback, Measures, Trial
from .comparison import Outcomes
from .loop_runs import LoopTrial, ScenarioMeasures
from .proofs import Claim, prove
from .responses import Responses, plot_responses, responses
from .scenarios import has_events
from .trajectories import Paths, plot_trajectories
from .true_plant import TruePlant, true_plant
from .verdict import MAX_OFFSET, ROUNDING, Faults, Tolerance, headline, misses, percent, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_RUNS = 5
_HOPELESS = 0.5  # a loop that diverges in more than this share of a scenario's runs misses, whatever exact MPC does
_SAMPLED = "from sampled states"  # the name of these runs in a miss, where others have that of their scenario
_SEARCHED = "in a search for the worst starts"
_SEARCHED_EVENTS = "in a search for the worst scenarios"

_MEASURED = "MEASURED, over all states"
_PROVED = "PROVED, for the float32 tables on {}"
_NOT_PROVED = "NOT PROVED, on {}"
_SIZES = ("largest jump",)  # claims that say how large something is, and guarantee nothing

# What the claims are about, and what else a reader must know, if `check_controller` is given more than the model.
_OWN_MODEL = "the model"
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


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How a controller behaves in closed loop, and what is proved about it. It prints as a verdict and tables.

    Attributes:
        controller: the controller's `Measures`, on runs from sampled states.
        exact: the exact controller's, on the first of those states.
        lqr: those of the LQR with its input clipped, as a baseline.
        claims: each `Claim` about the exported float32 tables. The keys are "input bounds", "local stability",
            "largest jump" and, if there are any, "state bounds". Where those are not proved, a weaker claim may be:
            "state bounds, from a known start", "state bounds, given the true state" or "state bounds, for one step".
        tightening: the share by which the labels' state bounds were tightened. The controller's RMSE is against that
            law. Everything else is against the original.
        nbytes: the size of the C's tables.
        multiply_adds: the work of the C's `NAME_predict`, in the worst case. `NAME_step` adds the filter, and the
            search for the nearest setpoint that the plant can hold.
        misses: in words, each way in which the controller is outside its tolerance. If the runs show none but are
            too few to rule one out, it holds the doubts, each of which begins with "not known".
        scenarios: the `ScenarioMeasures` of the whole loop, by the names that are printed. A `ControlLaw` has none.

    Note:
        Only what the exact controller does better counts as a miss, in the run from the same start. If both pass a
        bound, the controller is blamed for how much further it passes each, and the run counts against `max_violating`
        if this is over 1 % of the bound's scale. An offset counts if it is above 1.1 times the exact controller's, plus
        0.1 % of the range. A loop that diverges in most runs of a scenario misses, whatever the exact controller does.

        The verdict is "not known" unless the runs show, with 95 % confidence, that the excess cost and the share of
        violating runs are within the tolerance, and that under 0.5 % of runs fail in a way that none has shown.
    """

    controller: Measures
    exact: Measures
    lqr: Measures
    claims: dict[str, Claim]
    tightening: float
    nbytes: int
    multiply_adds: int
    misses: tuple[str, ...]
    scenarios: dict[str, ScenarioMeasures] = field(default_factory=dict)
    _problem: Problem = field(kw_only=True)
    _paths: Paths = field(kw_only=True)
    _responses: Responses | None = field(default=None, kw_only=True)
    _summary: str = field(default="", kw_only=True)  # of a pass
    _claims_on: str = field(default=_OWN_MODEL, kw_only=True)
    _remarks: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def meets_tolerance(self) -> bool:
        """The verdict: whether there are no `misses`."""
        return not self.misses

    def plot_trajectories(self) -> "Figure":
        """Runs beside the exact controller's, in the plant's own units and with the bounds. Failing ones are preferred.

        With setpoints, disturbances or another plant, it shows one run of each scenario, the first of which is a step
        response. Otherwise it shows a few runs from sampled states, which end at the guard.
        """
        if self._responses is not None:
            return plot_responses(self._responses)
        return plot_trajectories(formulation_of(self._problem), self._paths)

    def __repr__(self) -> str:
        verdict = f"Within tolerance. {self._summary}"
        if self.misses:
            verdict = f"*** {headline(self.misses)} ***"
        formulation = formulation_of(self._problem)
        sections = [fill(text, tables.WIDTH) for text in (verdict, *self._remarks)]
        if self.scenarios:
            sections.append(tables.scenarios(self.scenarios, formulation))
        sections.append(tables.sampled([self.controller, self.exact, self.lqr], formulation, self.tightening))
        sections += _claim_sections(self.claims, self._claims_on)
        sections.append(f"{self.nbytes:,} bytes of tables; at most {self.multiply_adds} multiply-adds a call.")
        return "\n\n".join(sections)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored report may lack the scenarios. The defaults of the other fields are attributes of the class."""
        vars(self).update({"scenarios": {}} | state)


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
        plant: a plant that differs from the problem's model, on which both loops run the scenarios. It is another
            `LinearMPC` with the same signals, of which only the plant is used. Or it is a function
            `plant(x, u, measured, unmeasured)` that returns the state one sample later. The function gets one state at
            a time, and only those kinds of disturbance that the problem has. All its values are absolute, except the
            unmeasured disturbances, which are deviations.
    """
    formulation = formulation_of(problem)
    if not isinstance(controller, PiecewiseAffineController):
        raise TypeError(
            f"controller must be a PiecewiseAffineController, as from freeze(), got {type(controller).__name__}"
        )
    sizes = (len(controller.state_names), len(controller.trees))
    if sizes != (problem.n_states, problem.n_inputs):
        raise ValueError(f"controller must have {problem.n_states} states and {problem.n_inputs} inputs, got {sizes}")
    tolerance = Tolerance.checked(max_excess_cost, max_violating, max_overshoot)
    rng = arguments.generator(seed)
    other_plant = None if plant is None else true_plant(formulation, plant)

    # A run may end in the guard only if the controller has this very one. That of another plant proves nothing here.
    guard = guard_within(law_of(controller).safeguards.shield, formulation.guard(rng), formulation.frame)
    is_foreign = guard is not None and not guard.is_close(law_of(controller).safeguards.guard, formulation.half_width)
    needs_estimator = is_foreign and formulation.plant is not None and formulation.plant.offset_free
    budget = formulation.budget.scaled(effort)
    trial = Trial(formulation, None if is_foreign else guard, budget, rng, judges_rest=not needs_estimator)
    report = make_report(controller, problem, trial, tolerance, rng, plant=other_plant)

    may_be_foreign = is_foreign or guard is None
    remarks = (
        (_REDESIGNED if plant is None else _OTHER_DESIGN, may_be_foreign),
        (_NO_ESTIMATOR, needs_estimator),
        (_ON_THE_PLANT, plant is not None),
    )
    return replace(
        report,
        _claims_on=_PASSED_PROBLEM if plant is None else _NOT_THE_PLANT,
        _remarks=(*report._remarks, *(text for text, applies in remarks if applies)),
    )


def make_report(
    controller: PiecewiseAffineController,
    problem: Problem,
    trial: Trial,
    tolerance: Tolerance,
    rng: np.random.Generator,
    tightening: float = 0.0,
    plant: TruePlant | None = None,
) -> Report:
    """The `trial` must be one of the `problem`, on states that played no part in choosing the controller."""
    formulation = trial.formulation
    law = law_of(controller)
    claims = prove(controller, formulation)
    starts, runs = trial.run_many(controller, rng)
    faults = {}
    faults[_SAMPLED], faults[_SEARCHED] = trial.verdict(controller, starts, runs, tolerance, rng)
    cost = faults[_SAMPLED].excess_cost if trial.judges_rest else None

    scenarios = {}
    shown = None
    if formulation.plant is not None:
        loop_trial = LoopTrial(trial, rng, plant)
        loop_runs = loop_trial.run(controller, law.loop)
        scenarios = loop_trial.measures(loop_runs)
        if not _hopeless(scenarios):
            many, faults[_SEARCHED_EVENTS] = loop_trial.verdict(controller, law.loop, tolerance, rng)
            for name, few in loop_trial.faults(loop_runs, tolerance).items():
                faults[name] = Faults.worst([few._replace(violating=0), many[name]])  # the many know that share better
        if has_events(formulation.plant) or plant is not None:
            shown = responses(loop_trial, loop_runs)

    lqr = _clipped_lqr(formulation, law.safeguards)
    is_shielded = law.safeguards.shield is not None and law.safeguards.shield.in_turn  # a look-ahead has no turns
    margin_may_cost = is_shielded and _has_unknown_pushes(formulation) and _is_too_cautious(faults, tolerance)
    missed = _hopeless(scenarios) or misses(faults, tolerance)
    remarks = _faults_of_the_design(scenarios, tolerance) if missed else []  # a pass has them in its summary
    if margin_may_cost:
        remarks.append(_SHIELD_MARGIN)
    return Report(
        controller=trial.measures(runs, trial.rmse(controller, tightening), cost),
        exact=trial.measures(trial.exact, rmse=0.0),
        lqr=trial.measures(trial.run(lqr), trial.rmse(lqr)),
        claims=claims,
        tightening=tightening,
        nbytes=law.nbytes,
        multiply_adds=law.multiply_adds,
        misses=missed,
        scenarios=scenarios,
        _problem=problem,
        _paths=_shown_paths(controller, trial, runs),
        _responses=shown,
        _remarks=tuple(remarks),
        _summary=" ".join([summary(faults), *_shared_faults(scenarios, tolerance)]),
    )


def with_obstacle(report: Report, obstacle: str | None) -> Report:
    """The claim on the state bounds also says why the controller has no shield that is proved."""
    if obstacle is None:
        return report
    claim = report.claims["state bounds"]
    claim = claim._replace(text=f"{claim.text} A proved shield was ruled out because {obstacle}.")
    return replace(report, claims=report.claims | {"state bounds": claim})


def _has_unknown_pushes(formulation: Formulation) -> bool:
    """Whether a proved shield must keep a margin to the bounds."""
    plant = formulation.plant
    return plant is not None and (plant.offset_free or plant.B_unmeasured.size > 0)


def _is_too_cautious(faults: dict[str, Faults], tolerance: Tolerance) -> bool:
    """Whether the tolerance is missed in a way that a margin to the bounds can explain."""
    worst = Faults.worst(list(faults.values()))
    return worst.excess_cost > tolerance.excess_cost + ROUNDING or worst.displaced > 0


def _hopeless(scenarios: dict[str, ScenarioMeasures]) -> tuple[str, ...]:
    """To be as good as exact MPC is no pass where that cannot control the plant either."""
    for name, scenario in scenarios.items():
        if min(scenario.diverged, scenario.exact_diverged) > _HOPELESS:
            return (f"{percent(scenario.diverged)} of runs diverge, and exact MPC cannot control them either ({name})",)
    return ()


def _shared_faults(scenarios: dict[str, ScenarioMeasures], tolerance: Tolerance) -> list[str]:
    """Sentences on what is not blamed on a controller that passes, since exact MPC does it too."""
    faults = _scenario_faults(scenarios, tolerance)
    return (
        [f"But it shares these faults with exact MPC, which only another design can mend: {faults}."] if faults else []
    )


def _faults_of_the_design(scenarios: dict[str, ScenarioMeasures], tolerance: Tolerance) -> list[str]:
    """Sentences on what would be left if a controller that misses were exact."""
    faults = _scenario_faults(scenarios, tolerance, prefix="exact_")
    return [f"Exact MPC has faults of its own, which only another design can mend: {faults}."] if faults else []


def _scenario_faults(scenarios: dict[str, ScenarioMeasures], tolerance: Tolerance, prefix: str = "") -> str:
    """In words, the worst of each kind of fault, among the measures whose names have this prefix."""
    faults = []
    for measure, limit, text in (
        ("diverged", 0, "{} of runs diverge"),
        ("overshoot", tolerance.overshoot + ROUNDING, "a bound is passed by up to {}"),
        ("offset", MAX_OFFSET, "runs end up to {} of the range away from where they should"),
    ):
        sizes = {name: getattr(scenario, prefix + measure) for name, scenario in scenarios.items()}
        worst = max(sizes, key=sizes.__getitem__, default=None)
        if worst is not None and sizes[worst] > limit:
            faults.append(f"{text.format(percent(sizes[worst]))} ({worst})")
    return "; ".join(faults)


def _clipped_lqr(formulation: Formulation, safeguards: Safeguards) -> Feedback:
    """The baseline: the LQR everywhere, within the controller's own limits."""

    def lqr(x: np.ndarray) -> np.ndarray:
        low, high = safeguards.limits(torch.tensor(x))
        return (x @ formulation.model.lqr.T).clip(low.numpy(), high.numpy())

    return lqr


def _shown_paths(controller: Feedback, trial: Trial, runs: Outcomes) -> Paths:
    """A few of the controller's `runs`, failed ones first, from states where the exact controller's were recorded."""
    failed = runs.failed[: len(trial.exact.cost)]
    shown = np.argsort(~failed, kind="stable")[:_SHOWN_RUNS]
    recorded = trial.run(controller, trial.starts.x[: shown.max() + 1], record=True)
    paths = {}
    for name, visits in (("controller", recorded.visits), ("exact", trial.exact.visits)):
        steps = np.hstack([visits.x, visits.u])
        paths[name] = [steps[visits.run == run] for run in shown]
    return paths


def _claim_sections(claims: dict[str, Claim], about: str) -> list[str]:
    sections: dict[str, list[str]] = {_MEASURED: [], _PROVED: [], _NOT_PROVED: []}
    for name, claim in claims.items():
        if name in _SIZES:
            title = _MEASURED
        elif claim.proved:
            title = _PROVED
        else:
            title = _NOT_PROVED
        sections[title].append(
            fill(f"{name}: {claim.text}", tables.WIDTH, initial_indent="  ", subsequent_indent="    ")
        )
    return ["\n".join([title.format(about), *lines]) for title, lines in sections.items() if lines]
