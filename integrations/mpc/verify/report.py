"""How a controller behaves on fresh states, and what can be proved about it."""

from dataclasses import dataclass, field
from textwrap import fill
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..controller import c_code, display
from ..controller.controller import PiecewiseAffineController
from ..problem import arguments
from ..problem.formulation import VIOLATION, Problem, check_problem
from . import proofs
from .closed_loop import Measures, Runs, Trial
from .proofs import Claim

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_RUNS = 5
_MEASURED = "MEASURED, over all states"
_PROVED = "PROVED, for the float32 tables on the model"
_NOT_PROVED = "NOT PROVED"
_SIZES = ("largest jump",)  # claims that say how large something is, and guarantee nothing


class Tolerance(NamedTuple):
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
    _paths: dict[str, list[np.ndarray]] = field(kw_only=True)

    @property
    def meets_tolerance(self) -> bool:
        return not self.misses

    def plot_trajectories(self) -> "Figure":
        """A few runs beside the exact controller's, failing ones first, with the bounds. They end at the guard."""
        return display.trajectories(self._problem, self._paths)

    def __repr__(self) -> str:
        verdict = (
            "Within tolerance." if self.meets_tolerance else f"*** MISSES ITS TOLERANCE: {'; '.join(self.misses)} ***"
        )
        labels = (
            "runs",
            "RMSE, of the range",
            "excess cost",
            "violating runs",
            "  95 % upper bound",
            "  largest overshoot",
            "diverged",
            "unsettled",
        )
        table = [f"{'SAMPLED, on fresh states':<26}{'controller':>12}{'exact':>12}{'clipped LQR':>13}"]
        for i, label in enumerate(labels):
            cells = (
                _percent(column[i]) if i else f"{column[i]:,}" for column in (self.controller, self.exact, self.lqr)
            )
            table.append("  {:<24}{:>12}{:>12}{:>13}".format(label, *cells))
        if len(names := self._problem._model.rows.names):
            allowed = (
                f"{VIOLATION * scale:.3g} for {name}" for name, scale in zip(names, self._problem._scales, strict=True)
            )
            note = f"A run violates if it passes a bound by more than {_percent(VIOLATION)}: {', '.join(allowed)}."
            table.append(fill(note, 100, initial_indent="  ", subsequent_indent="  ", max_lines=4))
        if self.tightening:
            table.append(
                f"  The controller's RMSE is against the law with state bounds tightened by {self.tightening:.0%}."
            )
        parts = [fill(verdict, 100), "\n".join(table)]
        sections: dict[str, list[str]] = {_MEASURED: [], _PROVED: [], _NOT_PROVED: []}
        for name, claim in self.claims.items():
            title = _MEASURED if name in _SIZES else _PROVED if claim.proved else _NOT_PROVED
            sections[title].append(fill(f"{name}: {claim.text}", 100, initial_indent="  ", subsequent_indent="    "))
        parts += ["\n".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join(
            [*parts, f"{self.nbytes:,} bytes of tables; at most {self.multiply_adds} multiply-adds a call."]
        )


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
    check_problem(problem)
    if not isinstance(controller, PiecewiseAffineController):
        raise TypeError(
            f"controller must be a PiecewiseAffineController, as from freeze(), got {type(controller).__name__}"
        )
    if (sizes := (len(controller.state_names), len(controller.trees))) != (problem.n_states, problem.n_inputs):
        raise ValueError(f"controller must have {problem.n_states} states and {problem.n_inputs} inputs, got {sizes}")
    tolerance, rng = Tolerance.checked(max_excess_cost, max_violating), arguments.generator(seed)
    guard = problem._guard(rng)
    # A run may end in the guard only if the controller has this very one. That of another plant proves nothing here.
    if guard is not None and not guard.is_close(controller._envelope.guard, problem._half_width):
        guard = None
    return make_report(controller, Trial(problem, guard, problem._budget.scaled(effort), rng), tolerance)


def make_report(
    controller: PiecewiseAffineController, trial: Trial, tolerance: Tolerance, tightening: float = 0.0
) -> Report:
    def lqr(x: np.ndarray) -> np.ndarray:
        return (x @ trial.problem._model.lqr.T).clip(
            *(side.numpy() for side in controller._envelope.limits(torch.tensor(x)))
        )

    runs = trial.run(controller)
    measures = trial.measures(runs, trial.rmse(controller, tightening))
    violating, lost = trial.avoidable(controller, runs, tolerance.violating)
    misses = {
        f"excess cost {_percent(measures.excess_cost)}, above {_percent(tolerance.excess_cost)}": measures.excess_cost
        > tolerance.excess_cost + 1e-6,
        f"{_percent(violating)} of runs pass a bound that the exact controller keeps": violating > tolerance.violating,
        f"{_percent(lost)} of runs diverge or stall where the exact controller arrives": lost > 0,
    }
    shown = np.argsort(~runs.failed[: len(trial.exact.cost)], kind="stable")[:_SHOWN_RUNS]
    recorded = trial.run(controller, shown.max() + 1, record=True)
    return Report(
        measures,
        trial.measures(trial.exact, 0.0),
        trial.measures(trial.run(lqr), trial.rmse(lqr)),
        proofs.prove(controller, trial.problem),
        tightening,
        controller.nbytes,
        c_code.multiply_adds(controller),
        tuple(text for text, missed in misses.items() if missed),
        _problem=trial.problem,
        _paths={"controller": _paths(recorded, shown), "exact": _paths(trial.exact, shown)},
    )


def _paths(runs: Runs, which: np.ndarray) -> list[np.ndarray]:
    return [np.hstack([runs.visits.x, runs.visits.u])[runs.visits.run == run] for run in which]


def _percent(share: float) -> str:
    return "infinite" if share == np.inf else f"{100 * round(share, 7) + 0:.3g} %"
