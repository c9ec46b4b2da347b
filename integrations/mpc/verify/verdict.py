"""What the user accepts, where a controller does worse than the exact one, and the verdict on that in words.

Each run is compared with the exact controller's of the same case. It is blamed for whatever it does worse, however
badly the exact controller does itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from raddt_layer import checks

from ..problem.formulation import VIOLATION
from .runs import Outcomes

MAX_OFFSET = 0.001  # of a setpoint's range: a run that ends farther away than the exact controller's has an offset
ROUNDING = 1e-6  # a share this far above its tolerance is no miss, so that an exact controller can meet 0
CONFIDENCE = 0.95
NOT_KNOWN = "not known"  # begins a miss that says only that the runs were too few to tell

_NO_LAW = f"{NOT_KNOWN}, as there is no law to compare with: the excess cost"
_MOST_UNSEEN = 0.005  # a set of runs is too small if it might overlook a fault that comes more often
_SIMILAR_OFFSET = 1.1  # where the exact controller has an offset too, one within this factor of it is as good
_SAME_END = 0.01  # of the ranges: without an equilibrium, a run that ends so near the exact controller's is as good
_BATCH_GROWTH = 4


class Tolerance(NamedTuple):
    """The most excess cost, the largest share of violating runs, and the largest violation, that the user accepts."""

    excess_cost: float
    violating: float
    overshoot: float

    @classmethod
    def checked(cls, max_excess_cost: float, max_violating: float, max_overshoot: float) -> "Tolerance":
        is_any_cost = isinstance(max_excess_cost, float) and max_excess_cost == np.inf
        return cls(
            np.inf if is_any_cost else checks.share("max_excess_cost", max_excess_cost, np.inf),
            checks.share("max_violating", max_violating, 1),
            checks.share("max_overshoot", max_overshoot, np.inf),
        )


class Faults(NamedTuple):
    """How a controller does worse than the exact one, on one set of runs. All are shares of 1.

    Attributes:
        violating: the runs that pass a bound farther than the exact controller's, by 1 % of the bound's scale.
        overshoot: the most by which a run passes a bound farther than the exact controller's, over the bound's scale.
        diverged: the runs that leave for good, where the exact controller's do not.
        restless: the runs that never come to rest, where the exact controller's arrive.
        displaced: the runs that come to rest with an offset, where the exact controller's have none or a smaller one.
        offset: the largest such offset.
        cost_bound, violating_bound: with `CONFIDENCE`, the true excess cost and violating share are below these.
        unseen: with the same, a fault that none of the runs has shown is rarer than this.
    """

    excess_cost: float = 0.0
    violating: float = 0.0
    overshoot: float = 0.0
    diverged: float = 0.0
    restless: float = 0.0
    displaced: float = 0.0
    offset: float = 0.0
    cost_bound: float = 0.0
    violating_bound: float = 0.0
    unseen: float = 0.0

    @property
    def lost(self) -> float:
        """The runs that do not arrive, in any of the three ways."""
        return self.diverged + self.restless + self.displaced

    def as_found(self) -> "Faults":
        """Searched runs are no sample. They show that a fault exists and its size, but not how often it comes."""
        lost = {name: np.finfo(float).tiny for name in ("diverged", "restless", "displaced") if getattr(self, name)}
        return Faults(overshoot=self.overshoot, offset=self.offset, **lost)

    @classmethod
    def worst(cls, all_faults: "list[Faults]") -> "Faults":
        return cls(*(float(max(values)) for values in zip(*all_faults, strict=True)))


class Blame(NamedTuple):
    """What each run does worse than the exact controller's."""

    overshoot: np.ndarray  # the most by which it passes any bound farther. It is 0 for a run that diverges
    diverged: np.ndarray
    unsettled: np.ndarray
    offset: np.ndarray  # how far it ends from where it should, whether or not it is blamed for that

    @classmethod
    def of(cls, own: Outcomes, exact: Outcomes) -> "Blame":
        """For a plant with an equilibrium."""
        farther = (own.peaks - exact.peaks.clip(0)).max(axis=1, initial=0)
        is_infeasible = exact.diverged & np.isneginf(exact.peaks).all(axis=1)  # it had no first move
        ends_farther = own.offset > _SIMILAR_OFFSET * exact.offset + MAX_OFFSET
        return cls(
            overshoot=np.where(own.diverged | is_infeasible, 0, farther),
            diverged=own.diverged & ~exact.diverged,
            unsettled=own.unsettled & ~exact.diverged & ends_farther,
            offset=own.offset,
        )

    @classmethod
    def of_ends(cls, own: Outcomes, exact: Outcomes, negligible_cost: float) -> "Blame":
        """Without an equilibrium, a run should end where the exact controller's rests, or where a step costs no more.

        So another turn of an angle is as good, and so is any value of a state that is free.
        """
        distance = np.abs(own.ends - exact.ends.mean(axis=1, keepdims=True)).max(axis=(1, 2), initial=0)
        offset = np.where(exact.at_rest & ~exact.diverged & ~own.diverged, distance, 0)
        is_dearer = own.last_cost > exact.last_cost + negligible_cost
        return cls.of(own, exact)._replace(unsettled=(offset > _SAME_END) & is_dearer, offset=offset)

    @classmethod
    def alone(cls, own: Outcomes) -> "Blame":
        """Where there is no exact controller, nothing is excused."""
        return cls(np.where(own.diverged, 0, own.overshoot), own.diverged.copy(), own.unsettled.copy(), own.offset)


def compare(
    own: Outcomes,
    blame_of: Callable[[np.ndarray], tuple[np.ndarray, Blame]],
    tolerance: Tolerance,
    first: int,
    most: int,
) -> Faults:
    """The faults of runs that were drawn at random, all but their cost.

    Args:
        blame_of: runs the exact controller beside the runs with these indices, as far as it can be afforded. It gives
            the indices of those, and their blame.
        first: so many of the worst runs that fail are compared, and as many in their order.
        most: more follow in their order, until a miss is certain, none is left, or so many have been compared.
    """
    n_runs = len(own.cost)
    may_miss = own.overshoot > min(VIOLATION, tolerance.overshoot + ROUNDING)
    suspects = np.flatnonzero(may_miss | own.failed)
    worst = suspects[own.take(suspects).worst_first()[:first]]

    blame = Blame(np.zeros(n_runs), np.zeros(n_runs, bool), np.zeros(n_runs, bool), np.zeros(n_runs))
    compared = suspects[:0]
    size = first
    while len(new := np.setdiff1d(_in_order(worst, suspects[:size]), compared, assume_unique=True)):
        afforded, found = blame_of(new)
        for column, values in zip(blame, found, strict=True):
            column[afforded] = values
        compared = np.append(compared, afforded)
        is_miss = (
            (blame.diverged | blame.unsettled).any()
            or blame.overshoot.max() > tolerance.overshoot + ROUNDING
            or np.mean(blame.overshoot > VIOLATION) > tolerance.violating
        )
        if is_miss or len(afforded) < len(new):
            break
        size = max(min(_BATCH_GROWTH * size, most), size)

    # All runs before the first suspect that is left are judged, and they are a fair sample of the others.
    judged = int(np.setdiff1d(suspects, compared).min(initial=n_runs))

    def share(blamed: np.ndarray, failing: np.ndarray) -> float:
        """Of the runs that are `failing` in some way, as many are to blame as of the judged ones that are."""
        return float(max(blamed[:judged].sum() / max(failing[:judged].sum(), 1) * failing.mean(), blamed.mean()))

    violating = blame.overshoot > VIOLATION
    displaced = blame.unsettled & own.at_rest
    return Faults(
        violating=share(violating, own.violated),
        overshoot=float(blame.overshoot.max()),
        diverged=share(blame.diverged, own.diverged),
        restless=share(blame.unsettled & ~own.at_rest, own.unsettled & ~own.at_rest),
        displaced=share(displaced, own.unsettled & own.at_rest),
        offset=float(blame.offset[displaced].max(initial=0)),
        violating_bound=upper_confidence_bound(int(violating[:judged].sum()), judged) if own.peaks.size else 0.0,
        unseen=upper_confidence_bound(0, judged),
    )


def _in_order(first: np.ndarray, then: np.ndarray) -> np.ndarray:
    return np.append(first, np.setdiff1d(then, first))


def excess_cost(own: np.ndarray, exact: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """Of runs with these costs, and its upper confidence bound. Those in which `exact` diverges are left out.

    `weights` say for how many runs each stands. One of the weight 1 among larger ones was picked, and adds no doubt.
    """
    weights = np.ones(len(own)) if weights is None else weights
    own, exact, weights = (values[np.isfinite(exact)] for values in (own, exact, weights))
    total = float(weights @ exact)
    if total == 0:
        return 0.0, 0.0 if len(exact) else np.inf
    excess = float(weights @ (own - exact)) / abs(total)  # a user's cost may be a gain, and so below 0
    drawn = (weights * (own - exact))[weights == weights.max()]
    if excess == np.inf or len(drawn) < 2:
        return excess, np.inf
    residuals = drawn - excess * np.sign(total) * (weights * exact)[weights == weights.max()]
    standard_error = np.sqrt(len(drawn)) * residuals.std(ddof=1) / abs(total)
    return excess, excess + float(stdtrit(len(drawn) - 1, CONFIDENCE) * standard_error)


def upper_confidence_bound(events: int, trials: int) -> float:
    """On the probability of an event, by Clopper and Pearson's one-sided interval."""
    if events == trials:
        return 1.0
    return float(betaincinv(events + 1, trials - events, CONFIDENCE))


def misses(faults: dict[str, Faults], tolerance: Tolerance, has_law: bool = True) -> tuple[str, ...]:
    """In words, each way in which the tolerance is missed, on the set of runs where it is missed the most.

    The keys of `faults` name the sets of runs. If there is no such way, it is each in which the runs cannot tell.
    """
    worst = Faults.worst(list(faults.values()))
    sentences = {}  # by the field of `Faults`

    def beside(words: str) -> str:
        return f" {words}" if has_law else ""

    if worst.diverged > 0:
        sentences["diverged"] = f"{_runs(worst.diverged)} diverge" + beside("where the exact controller's do not")
    if worst.restless > 0:
        sentences["restless"] = f"{_runs(worst.restless)} never come to rest" + beside(
            "where the exact controller's do"
        )
    if worst.displaced > 0:
        nearer = beside("where the exact controller's end nearer")
        sentences["offset"] = f"runs end with an offset of up to {percent(worst.offset)} of the range{nearer}"
    if worst.violating > tolerance.violating:
        farther = beside("farther than the exact controller's")
        sentences["violating"] = (
            f"{percent(worst.violating)} of runs pass a bound{farther}, above {percent(tolerance.violating)}"
        )
    if worst.overshoot > tolerance.overshoot + ROUNDING:
        more = beside("more than by the exact controller")
        sentences["overshoot"] = (
            f"a bound is passed by {percent(worst.overshoot)}{more}, above {percent(tolerance.overshoot)}"
        )
    if worst.excess_cost > tolerance.excess_cost + ROUNDING:
        sentences["excess_cost"] = f"excess cost {percent(worst.excess_cost)}, above {percent(tolerance.excess_cost)}"

    def where(field: str) -> str:
        return max(faults, key=lambda name: getattr(faults[name], field))

    if not (sentences or has_law or tolerance.excess_cost == np.inf):
        return (_NO_LAW,)
    return tuple(f"{sentence} ({where(field)})" for field, sentence in (sentences or _doubts(worst, tolerance)).items())


def _doubts(worst: Faults, tolerance: Tolerance) -> dict[str, str]:
    """By the field of `Faults`. No sample shows a share of 0, so that tolerance asks only that no run is found."""
    doubts = {}
    if worst.unseen > _MOST_UNSEEN:
        doubts["unseen"] = f"up to {percent(worst.unseen)} of runs may fail"
    elif worst.violating_bound > tolerance.violating > 0:
        doubts["violating_bound"] = (
            f"up to {percent(worst.violating_bound)} of runs may pass a bound, above {percent(tolerance.violating)}"
        )
    if worst.cost_bound > tolerance.excess_cost + ROUNDING:
        size = f"{percent(worst.cost_bound)}, " if worst.cost_bound < np.inf else ""
        doubts["cost_bound"] = f"the excess cost may be {size}above {percent(tolerance.excess_cost)}"
    return {field: f"{NOT_KNOWN}, from too few runs: {doubt}" for field, doubt in doubts.items()}


def _runs(share: float) -> str:
    return f"{percent(share)} of runs" if share > ROUNDING else "some runs"


def headline(missed: tuple[str, ...]) -> str:
    """What to say of a controller with these `misses`."""
    if missed[0].startswith(NOT_KNOWN):
        advice = "Give a law, or max_excess_cost=math.inf" if missed[0] == _NO_LAW else "Raise effort"
        return f"MAY MISS ITS TOLERANCE: {'; '.join(missed)}. {advice}"
    return f"MISSES ITS TOLERANCE: {'; '.join(missed)}"


def summary(faults: dict[str, Faults], has_law: bool) -> str:
    """In words, how a controller that is within its tolerance compares with the exact one."""
    worst = Faults.worst(list(faults.values()))
    if not has_law:
        passing = f"at most {percent(worst.violating)} pass" if worst.violating > 0 else "none passes"
        return f"None of the controller's runs diverges, and {passing} a bound."
    cost = "no more"
    if worst.excess_cost > ROUNDING:
        cost = f"at most {percent(worst.excess_cost)} more"
    bounds = "keeps the bounds wherever that does"
    if worst.violating > 0:
        bounds = f"passes a bound farther than that does in at most {percent(worst.violating)} of runs"
        if worst.overshoot > 0:
            bounds += f", by up to {percent(worst.overshoot)}"
    return f"In all its runs, the controller costs {cost} than the exact one, {bounds}, and settles as well."


def percent(share: float) -> str:
    if np.isnan(share):
        return "not known"
    if share == np.inf:
        return "infinite"
    if share >= 10:  # three digits would need an exponent
        return f"{100 * share:,.0f} %"
    return f"{100 * round(share, 7):z.3g} %"  # z prints a negative zero as 0
