"""What the user accepts, the ways in which a controller may do worse than the exact one, and the verdict in words."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from raddt_layer import checks

MAX_OFFSET = 0.001  # of a setpoint's range: a run that ends farther away than the exact controller's has an offset
ROUNDING = 1e-6  # a share this far above its tolerance is no miss, so that an exact controller can meet 0
_CONFIDENCE = 0.95
_NOT_KNOWN = "not known"  # begins a miss that says only that the runs were too few to tell

_NO_LAW = f"{_NOT_KNOWN}, as there is no law to compare with: the excess cost"
_MOST_UNSEEN = 0.005  # a set of runs is too small if it might overlook a fault that comes more often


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
    """How a controller does worse than the exact one, on one set of runs. All are shares of 1."""

    excess_cost: float = 0.0
    violating: float = 0.0  # the runs that pass a bound farther than the exact controller's, by 1 % of its scale
    overshoot: float = 0.0  # the most by which a run does that, over the bound's scale
    diverged: float = 0.0  # the runs that leave for good, where the exact controller's do not
    restless: float = 0.0  # the runs that never come to rest, where the exact controller's arrive
    displaced: float = 0.0  # the runs that rest with an offset, where the exact controller's have none or a smaller one
    offset: float = 0.0  # the largest such offset
    cost_bound: float = 0.0  # with `_CONFIDENCE`, the true excess cost is below this,
    violating_bound: float = 0.0  # the true share of violating runs below this,
    unseen: float = 0.0  # and a fault that none of the runs has shown is rarer than this

    @property
    def lost(self) -> float:
        """The runs that do not arrive, in any of the three ways."""
        return self.diverged + self.restless + self.displaced

    def as_found(self) -> "Faults":
        """Searched runs are no sample. They show that a fault exists and its size, but not how often it comes."""
        lost = {name: np.finfo(float).tiny for name in ("diverged", "restless", "displaced") if getattr(self, name)}
        return Faults(overshoot=self.overshoot, offset=self.offset, **lost)

    @classmethod
    def worst(cls, all_faults: "Iterable[Faults]") -> "Faults":
        return cls(*(float(max(values)) for values in zip(*all_faults, strict=True)))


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
    return excess, excess + float(stdtrit(len(drawn) - 1, _CONFIDENCE) * standard_error)


def upper_confidence_bound(events: int, trials: int) -> float:
    """On the probability of an event, by Clopper and Pearson's one-sided interval."""
    if events == trials:
        return 1.0
    return float(betaincinv(events + 1, trials - events, _CONFIDENCE))


def misses(faults: dict[str, Faults], tolerance: Tolerance, has_law: bool = True) -> tuple[str, ...]:
    """In words, each way in which the tolerance is missed, with the name of the runs in which it is missed the most.

    If there is no such way, it is each in which the runs cannot tell. No sample shows a share of 0, so a tolerance of 0
    violating runs asks only that none is found.
    """
    worst = Faults.worst(faults.values())
    most_cost, most_violating, most_overshoot = (f"above {percent(share)}" for share in tolerance)
    found = []

    def add(field: str, fault: str, comparison: str = "", limit: str = "") -> None:
        where = max(faults, key=lambda name: getattr(faults[name], field))
        sentence = f"{fault} {comparison}" if has_law and comparison else fault
        found.append(f"{sentence}, {limit} ({where})" if limit else f"{sentence} ({where})")

    if worst.diverged > 0:
        add("diverged", f"{_runs(worst.diverged)} diverge", "where the exact controller's do not")
    if worst.restless > 0:
        add("restless", f"{_runs(worst.restless)} never come to rest", "where the exact controller's do")
    if worst.displaced > 0:
        offset = f"runs end with an offset of up to {percent(worst.offset)} of the range"
        add("offset", offset, "where the exact controller's end nearer")
    if worst.violating > tolerance.violating:
        violating = f"{percent(worst.violating)} of runs pass a bound"
        add("violating", violating, "farther than the exact controller's", most_violating)
    if worst.overshoot > tolerance.overshoot + ROUNDING:
        overshoot = f"a bound is passed by {percent(worst.overshoot)}"
        add("overshoot", overshoot, "more than by the exact controller", most_overshoot)
    if worst.excess_cost > tolerance.excess_cost + ROUNDING:
        add("excess_cost", f"excess cost {percent(worst.excess_cost)}", limit=most_cost)
    if found:
        return tuple(found)
    if not has_law and tolerance.excess_cost < np.inf:
        return (_NO_LAW,)

    if worst.unseen > _MOST_UNSEEN:
        add("unseen", f"up to {percent(worst.unseen)} of runs may fail")
    elif worst.violating_bound > tolerance.violating > 0:
        add("violating_bound", f"up to {percent(worst.violating_bound)} of runs may pass a bound", limit=most_violating)
    if worst.cost_bound > tolerance.excess_cost + ROUNDING:
        size = f"{percent(worst.cost_bound)}, " if worst.cost_bound < np.inf else ""
        add("cost_bound", f"the excess cost may be {size}{most_cost}")
    return tuple(f"{_NOT_KNOWN}, from too few runs: {doubt}" for doubt in found)


def _runs(share: float) -> str:
    return f"{percent(share)} of runs" if share > ROUNDING else "some runs"


def headline(missed: tuple[str, ...]) -> str:
    """What to say of a controller with these `misses`."""
    if missed[0].startswith(_NOT_KNOWN):
        advice = "Give a law, or max_excess_cost=math.inf" if missed[0] == _NO_LAW else "Raise effort"
        return f"MAY MISS ITS TOLERANCE: {'; '.join(missed)}. {advice}"
    return f"MISSES ITS TOLERANCE: {'; '.join(missed)}"


def summary(worst: Faults, has_law: bool) -> str:
    """In words, how a controller that is within its tolerance compares with the exact one."""
    if not has_law:
        passing = f"at most {percent(worst.violating)} pass" if worst.violating > 0 else "none passes"
        return f"None of the controller's runs diverges, and {passing} a bound."
    cost = f"at most {percent(worst.excess_cost)} higher" if worst.excess_cost > ROUNDING else "no higher"
    bounds = "keeps the bounds wherever the exact one does"
    if worst.violating > 0:
        bounds = f"passes a bound farther than the exact one in at most {percent(worst.violating)} of runs"
        if worst.overshoot > 0:
            bounds += f", by up to {percent(worst.overshoot)}"
    return f"The controller's mean cost is {cost} than the exact one's in each kind of run. It {bounds}, and settles."


def percent(share: float) -> str:
    if np.isnan(share):
        return "not known"
    if share == np.inf:
        return "infinite"
    if share >= 10:  # three digits would need an exponent
        return f"{100 * share:,.0f} %"
    return f"{100 * round(share, 7):z.3g} %"  # z prints a negative zero as 0
