"""What the user accepts, where a controller does worse than the exact one, and the verdict on that in words."""

from typing import NamedTuple

import numpy as np

from ..problem import arguments

MAX_OFFSET = 0.001  # of a setpoint's range: a run that ends farther away than the exact controller's has an offset
ROUNDING = 1e-6  # a share this far above its tolerance is no miss, so that an exact controller can meet 0
CONFIDENCE = 0.95
NOT_KNOWN = "not known"  # begins a miss that says only that the runs were too few to tell

_MOST_UNSEEN = 0.005  # a set of runs is too small if it might overlook a fault that comes more often


class Tolerance(NamedTuple):
    """The most excess cost, the largest share of violating runs, and the largest violation, that the user accepts."""

    excess_cost: float
    violating: float
    overshoot: float

    @classmethod
    def checked(cls, max_excess_cost: float, max_violating: float, max_overshoot: float) -> "Tolerance":
        return cls(
            arguments.share("max_excess_cost", max_excess_cost, np.inf),
            arguments.share("max_violating", max_violating, 1),
            arguments.share("max_overshoot", max_overshoot, np.inf),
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

    @classmethod
    def worst(cls, all_faults: "list[Faults]") -> "Faults":
        return cls(*(float(max(values)) for values in zip(*all_faults, strict=True)))


def misses(faults: dict[str, Faults], tolerance: Tolerance) -> tuple[str, ...]:
    """In words, each way in which the tolerance is missed, on the set of runs where it is missed the most.

    The keys of `faults` name the sets of runs. If there is no such way, it is each in which the runs cannot tell.
    """
    worst = Faults.worst(list(faults.values()))
    sentences = {}  # by the field of `Faults`
    if worst.diverged > 0:
        sentences["diverged"] = f"{_runs(worst.diverged)} diverge where the exact controller's do not"
    if worst.restless > 0:
        sentences["restless"] = f"{_runs(worst.restless)} never come to rest where the exact controller's do"
    if worst.displaced > 0:
        sentences["offset"] = (
            f"runs end with an offset of up to {percent(worst.offset)} of the range where the exact controller's "
            "end nearer"
        )
    if worst.violating > tolerance.violating:
        sentences["violating"] = (
            f"{percent(worst.violating)} of runs pass a bound farther than the exact controller's, "
            f"above {percent(tolerance.violating)}"
        )
    if worst.overshoot > tolerance.overshoot + ROUNDING:
        sentences["overshoot"] = (
            f"a bound is passed by {percent(worst.overshoot)} more than by the exact controller, "
            f"above {percent(tolerance.overshoot)}"
        )
    if worst.excess_cost > tolerance.excess_cost + ROUNDING:
        sentences["excess_cost"] = f"excess cost {percent(worst.excess_cost)}, above {percent(tolerance.excess_cost)}"

    def where(field: str) -> str:
        return max(faults, key=lambda name: getattr(faults[name], field))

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
        doubts["cost_bound"] = (
            f"the excess cost may be {percent(worst.cost_bound)}, above {percent(tolerance.excess_cost)}"
        )
    return {field: f"{NOT_KNOWN}, from too few runs: {doubt}" for field, doubt in doubts.items()}


def _runs(share: float) -> str:
    return f"{percent(share)} of runs" if share > ROUNDING else "some runs"


def headline(missed: tuple[str, ...]) -> str:
    """What to say of a controller with these `misses`."""
    if missed[0].startswith(NOT_KNOWN):
        return f"MAY MISS ITS TOLERANCE: {'; '.join(missed)}. Raise effort"
    return f"MISSES ITS TOLERANCE: {'; '.join(missed)}"


def summary(faults: dict[str, Faults]) -> str:
    """In words, how a controller that is within its tolerance compares with the exact one."""
    worst = Faults.worst(list(faults.values()))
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
    if share == np.inf:
        return "infinite"
    if share >= 10:  # three digits would need an exponent
        return f"{100 * share:,.0f} %"
    return f"{100 * round(share, 7):z.3g} %"  # z prints a negative zero as 0
