"""How a controller behaves on fresh states, and what can be proved about it."""

from dataclasses import dataclass, field
from textwrap import fill
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..controller.controller import PiecewiseAffineController, law_of
from ..controller.safeguards import Safeguards
from ..controller.shield import guard_within
from ..problem import arguments
from ..problem.formulation import VIOLATION, Formulation, Problem, formulation_of
from .closed_loop import Feedback, Measures, Runs, Trial
from .proofs import Claim, prove
from .trajectories import Paths, plot_trajectories

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COST_ROUNDING = 1e-6  # an excess cost this far above the tolerance is no miss, so an exact controller can meet 0
_SHOWN_RUNS = 5
_WIDTH = 100  # of the printed report, in characters

_MEASURED = "MEASURED, over all states"
_PROVED = "PROVED, for the float32 tables on the model"
_NOT_PROVED = "NOT PROVED"
_SIZES = ("largest jump",)  # claims that say how large something is, and guarantee nothing

# The label of each share among the `Measures`.
_LABELS = {
    "rmse": "RMSE, of the range",
    "excess_cost": "excess cost",
    "violating": "violating runs",
    "violating_bound": "  95 % upper bound",
    "overshoot": "  largest overshoot",
    "diverged": "diverged",
    "unsettled": "unsettled",
}


class Tolerance(NamedTuple):
    """The most excess cost, and the largest share of violating runs, that the user accepts."""

    excess_cost: float
    violating: float

    @classmethod
    def checked(cls, max_excess_cost: float, max_violating: float) -> "Tolerance":
        return cls(
            arguments.share("max_excess_cost", max_excess_cost, np.inf),
            arguments.share("max_violating", max_violating, 1),
        )


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Prints as a table.

    Attributes:
        controller, exact, lqr: the sampled `Measures` of the controller, the exact one, and the clipped LQR.
        claims: by name, each `Claim` about the exported float32 tables.
        tightening: the share by which the labels' state bounds were tightened. The controller's RMSE is against that
            law; all else is against the original.
        nbytes, multiply_adds: the C's tables, and its work in the worst case.
        misses: in words, each way in which the controller is outside its tolerance.
    """

    controller: Measures
    exact: Measures
    lqr: Measures
    claims: dict[str, Claim]
    tightening: float
    nbytes: int
    multiply_adds: int
    misses: tuple[str, ...]
    _problem: Problem = field(kw_only=True)
    _paths: Paths = field(kw_only=True)

    @property
    def meets_tolerance(self) -> bool:
        return not self.misses

    def plot_trajectories(self) -> "Figure":
        """A few runs beside the exact controller's, failing ones first, with the bounds. They end at the guard."""
        return plot_trajectories(formulation_of(self._problem), self._paths)

    def __repr__(self) -> str:
        verdict = "Within tolerance."
        if self.misses:
            verdict = f"*** MISSES ITS TOLERANCE: {'; '.join(self.misses)} ***"
        sampled = _table([self.controller, self.exact, self.lqr]) + _notes(
            formulation_of(self._problem), self.tightening
        )
        size = f"{self.nbytes:,} bytes of tables; at most {self.multiply_adds} multiply-adds a call."
        return "\n\n".join([fill(verdict, _WIDTH), "\n".join(sampled), *_claim_sections(self.claims), size])


def check_controller(
    controller: PiecewiseAffineController,
    problem: Problem,
    seed: int | None = None,
    *,
    max_excess_cost: float = 0.005,
    max_violating: float = 0.01,
    effort: float = 1.0,
) -> Report:
    """`distill_mpc`'s report for any controller, such as one that was tuned or loaded. The arguments are the same."""
    formulation = formulation_of(problem)
    if not isinstance(controller, PiecewiseAffineController):
        raise TypeError(
            f"controller must be a PiecewiseAffineController, as from freeze(), got {type(controller).__name__}"
        )
    sizes = (len(controller.state_names), len(controller.trees))
    if sizes != (problem.n_states, problem.n_inputs):
        raise ValueError(f"controller must have {problem.n_states} states and {problem.n_inputs} inputs, got {sizes}")
    tolerance = Tolerance.checked(max_excess_cost, max_violating)
    rng = arguments.generator(seed)

    # A run may end in the guard only if the controller has this very one. That of another plant proves nothing here.
    guard = guard_within(law_of(controller).safeguards.shield, formulation.guard(rng), formulation.frame)
    if guard is not None and not guard.is_close(law_of(controller).safeguards.guard, formulation.half_width):
        guard = None
    trial = Trial(formulation, guard, formulation.budget.scaled(effort), rng)
    return make_report(controller, problem, trial, tolerance)


def make_report(
    controller: PiecewiseAffineController, problem: Problem, trial: Trial, tolerance: Tolerance, tightening: float = 0.0
) -> Report:
    """The `trial` must be one of the `problem`, on states that played no part in choosing the controller."""
    law = law_of(controller)
    lqr = _clipped_lqr(trial.formulation, law.safeguards)
    runs = trial.run(controller)
    measures = trial.measures(runs, trial.rmse(controller, tightening))
    violating, lost = trial.avoidable(controller, runs, tolerance.violating)
    paths = _shown_paths(controller, trial, runs)
    return Report(
        controller=measures,
        exact=trial.measures(trial.exact, rmse=0.0),
        lqr=trial.measures(trial.run(lqr), trial.rmse(lqr)),
        claims=prove(controller, trial.formulation),
        tightening=tightening,
        nbytes=law.nbytes,
        multiply_adds=law.multiply_adds,
        misses=_misses(measures.excess_cost, violating, lost, tolerance),
        _problem=problem,
        _paths=paths,
    )


def _clipped_lqr(formulation: Formulation, safeguards: Safeguards) -> Feedback:
    """The baseline: the LQR everywhere, within the controller's own limits."""

    def lqr(x: np.ndarray) -> np.ndarray:
        low, high = safeguards.limits(torch.tensor(x))
        return (x @ formulation.model.lqr.T).clip(low.numpy(), high.numpy())

    return lqr


def _misses(excess_cost: float, violating: float, lost: float, tolerance: Tolerance) -> tuple[str, ...]:
    """`violating` and `lost` are the shares of `Trial.avoidable`."""
    misses = []
    if excess_cost > tolerance.excess_cost + _COST_ROUNDING:
        misses.append(f"excess cost {_percent(excess_cost)}, above {_percent(tolerance.excess_cost)}")
    if violating > tolerance.violating:
        misses.append(f"{_percent(violating)} of runs pass a bound that the exact controller keeps")
    if lost > 0:
        misses.append(f"{_percent(lost)} of runs diverge or stall where the exact controller arrives")
    return tuple(misses)


def _shown_paths(controller: Feedback, trial: Trial, runs: Runs) -> Paths:
    """A few of the controller's `runs`, failed ones first, from states where the exact controller's were recorded."""
    failed = runs.failed[: len(trial.exact.cost)]
    shown = np.argsort(~failed, kind="stable")[:_SHOWN_RUNS]
    recorded = trial.run(controller, shown.max() + 1, record=True)
    paths = {}
    for name, visits in (("controller", recorded.visits), ("exact", trial.exact.visits)):
        steps = np.hstack([visits.x, visits.u])
        paths[name] = [steps[visits.run == run] for run in shown]
    return paths


def _table(columns: list[Measures]) -> list[str]:
    """The lines that compare the controller, the exact one and the clipped LQR."""
    line = "{:<26}{:>12}{:>12}{:>13}"
    lines = [line.format("SAMPLED, on fresh states", "controller", "exact", "clipped LQR")]
    counts = [f"{column.runs:,}" for column in columns]
    lines.append(line.format("  runs", *counts))
    for name, label in _LABELS.items():
        shares = [_percent(getattr(column, name)) for column in columns]
        lines.append(line.format(f"  {label}", *shares))
    return lines


def _notes(formulation: Formulation, tightening: float) -> list[str]:
    """What the table's violations and RMSE are measured against."""
    notes = []
    names = formulation.model.rows.names
    if len(names):
        allowed = [f"{VIOLATION * scale:.3g} for {name}" for name, scale in zip(names, formulation.scales, strict=True)]
        note = f"A run violates if it passes a bound by more than {_percent(VIOLATION)}: {', '.join(allowed)}."
        notes.append(fill(note, _WIDTH, initial_indent="  ", subsequent_indent="  ", max_lines=4))
    if tightening:
        notes.append(f"  The controller's RMSE is against the law with state bounds tightened by {tightening:.0%}.")
    return notes


def _claim_sections(claims: dict[str, Claim]) -> list[str]:
    sections: dict[str, list[str]] = {_MEASURED: [], _PROVED: [], _NOT_PROVED: []}
    for name, claim in claims.items():
        if name in _SIZES:
            title = _MEASURED
        elif claim.proved:
            title = _PROVED
        else:
            title = _NOT_PROVED
        sections[title].append(fill(f"{name}: {claim.text}", _WIDTH, initial_indent="  ", subsequent_indent="    "))
    return ["\n".join([title, *lines]) for title, lines in sections.items() if lines]


def _percent(share: float) -> str:
    if share == np.inf:
        return "infinite"
    return f"{100 * round(share, 7):z.3g} %"  # z prints a negative zero as 0
