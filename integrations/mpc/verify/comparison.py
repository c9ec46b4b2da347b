"""How a controller's runs are compared with the exact controller's, from the same starts and through the same events.

The controller's runs are cheap, so there are many. The exact controller's are dear, and are made only beside those that
fail. A run is blamed for whatever it does worse, however badly the exact controller does itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from ..problem.formulation import VIOLATION
from .verdict import CONFIDENCE, MAX_OFFSET, ROUNDING, Faults, Tolerance

_SIMILAR_OFFSET = 1.1  # where the exact controller has an offset too, one within this factor of it is as good
_BATCH_GROWTH = 4


@dataclass(frozen=True)
class Outcomes:
    """One entry for each run."""

    cost: np.ndarray
    peaks: np.ndarray  # (runs, bounds): the most by which each is passed, over its scale. Below 0 it is the room left
    offset: np.ndarray  # the largest error in the last steps, as a share of the range
    diverged: np.ndarray  # or the controller gave no answer
    unsettled: np.ndarray  # it did not diverge, but did not arrive either
    at_rest: np.ndarray  # it no longer moves. If it is unsettled, it has an offset

    @property
    def overshoot(self) -> np.ndarray:
        return np.asarray(self.peaks.max(axis=1, initial=0))

    @property
    def violated(self) -> np.ndarray:
        return self.overshoot > VIOLATION

    @property
    def failed(self) -> np.ndarray:
        return np.asarray(self.violated | self.diverged | self.unsettled)

    def columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(Outcomes)]

    def take(self, which: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[which] for column in self.columns()))

    def worst_first(self) -> np.ndarray:
        """The indices of the runs. Cost, offset and each bound take turns, so that none hides behind another."""
        harms = np.column_stack([self.cost, self.offset, self.peaks])
        ranks = np.argsort(np.argsort(-harms, axis=0, kind="stable"), axis=0)
        ranks[~self.unsettled, 1] = len(ranks)
        return np.lexsort((-self.overshoot, ranks.min(axis=1)))


class Blame(NamedTuple):
    """What each run does worse than the exact controller's."""

    overshoot: np.ndarray  # the most by which it passes any bound farther. It is 0 for a run that diverges
    diverged: np.ndarray
    unsettled: np.ndarray

    @classmethod
    def of(cls, own: Outcomes, exact: Outcomes) -> "Blame":
        farther = (own.peaks - exact.peaks.clip(0)).max(axis=1, initial=0)
        ends_farther = own.offset > _SIMILAR_OFFSET * exact.offset + MAX_OFFSET
        return cls(
            overshoot=np.where(own.diverged, 0, farther),
            diverged=own.diverged & ~exact.diverged,
            unsettled=own.unsettled & ~exact.diverged & ends_farther,
        )


def compare(
    own: Outcomes, blame_of: Callable[[np.ndarray], Blame], tolerance: Tolerance, first: int, most: int
) -> Faults:
    """The faults of runs that were drawn at random, all but their cost.

    Args:
        blame_of: runs the exact controller beside the runs with these indices.
        first: so many of the worst runs that fail are compared, and as many in their order.
        most: more follow in their order, until a miss is certain, none is left, or so many have been compared.
    """
    n_runs = len(own.cost)
    may_miss = own.overshoot > min(VIOLATION, tolerance.overshoot + ROUNDING)
    suspects = np.flatnonzero(may_miss | own.failed)
    worst = suspects[own.take(suspects).worst_first()[:first]]

    blame = Blame(np.zeros(n_runs), np.zeros(n_runs, bool), np.zeros(n_runs, bool))
    compared = suspects[:0]
    size = first
    while len(new := np.setdiff1d(np.append(worst, suspects[:size]), compared)):
        for column, values in zip(blame, blame_of(new), strict=True):
            column[new] = values
        compared = np.append(compared, new)
        is_miss = (
            (blame.diverged | blame.unsettled).any()
            or blame.overshoot.max() > tolerance.overshoot + ROUNDING
            or np.mean(blame.overshoot > VIOLATION) > tolerance.violating
        )
        if is_miss:
            break
        size = max(min(_BATCH_GROWTH * size, most), size)

    # All runs before the first suspect that is left are judged, and they are a fair sample of the others.
    judged = int(np.setdiff1d(suspects, compared).min(initial=n_runs))

    def share(blamed: np.ndarray) -> float:
        return float(max(blamed[:judged].mean(), blamed.mean()))

    violating = blame.overshoot > VIOLATION
    displaced = blame.unsettled & own.at_rest
    return Faults(
        violating=share(violating),
        overshoot=float(blame.overshoot.max()),
        diverged=share(blame.diverged),
        restless=share(blame.unsettled & ~own.at_rest),
        displaced=share(displaced),
        offset=float(own.offset[displaced].max(initial=0)),
        violating_bound=upper_confidence_bound(int(violating[:judged].sum()), judged) if own.peaks.size else 0.0,
        unseen=upper_confidence_bound(0, judged),
    )


def excess_cost(own: np.ndarray, exact: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """Of runs with these costs, and its upper confidence bound. Those in which `exact` diverges are left out.

    `weights` say for how many runs each stands. One of the weight 1 among larger ones was picked, and adds no doubt.
    """
    weights = np.ones(len(own)) if weights is None else weights
    own, exact, weights = (values[np.isfinite(exact)] for values in (own, exact, weights))
    total = float(weights @ exact)
    if total == 0:
        return 0.0, 0.0
    excess = float(weights @ own) / total - 1
    drawn = (weights * (own - exact))[weights == weights.max()]
    if excess == np.inf or len(drawn) < 2:
        return excess, np.inf
    residuals = drawn - excess * (weights * exact)[weights == weights.max()]
    standard_error = np.sqrt(len(drawn)) * residuals.std(ddof=1) / total
    return excess, excess + float(stdtrit(len(drawn) - 1, CONFIDENCE) * standard_error)


def upper_confidence_bound(events: int, trials: int) -> float:
    """On the probability of an event, by Clopper and Pearson's one-sided interval."""
    if events == trials:
        return 1.0
    return float(betaincinv(events + 1, trials - events, CONFIDENCE))
