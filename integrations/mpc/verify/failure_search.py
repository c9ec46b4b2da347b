"""The search for failures that are too rare for random runs. It runs only the controller, never the exact one."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .comparison import Outcomes
from .verdict import Faults

Cases = TypeVar("Cases")  # all that decides a set of runs: their starts, or their scenarios

_GENERATIONS = 4
_MOST_PARENTS = 24
_CHILDREN = 12  # of each parent
_STEP_DECADES = (-2.5, 0)  # so many powers of 10, since a tree has leaves of many sizes


def search_failures(
    cases: Cases,
    outcomes: Outcomes,
    vary: Callable[[Cases, np.ndarray, np.ndarray], tuple[Cases, Outcomes]],
    rng: np.random.Generator,
) -> tuple[Cases, Outcomes]:
    """Cases near the worst of these, and then near the worst of those, with their outcomes.

    A run that does not fail is the worse the more it costs, and the nearer it comes to a bound. The search makes about
    as many runs as it was given, at most.

    Args:
        vary: takes cases, the indices of some, and for each a step between 0 and 1. It moves each by its step, as a
            share of the distance to a random case, and runs it. It may leave out those that are not feasible.
    """
    n_parents = min(math.ceil(len(outcomes.cost) / (_GENERATIONS * _CHILDREN)), _MOST_PARENTS)
    for _ in range(_GENERATIONS):
        parents = outcomes.worst_first()[:n_parents]
        steps = 10 ** rng.uniform(*_STEP_DECADES, (_CHILDREN, len(parents)))
        steps[0] = 0  # the parents themselves stay
        cases, outcomes = vary(cases, np.tile(parents, _CHILDREN), steps.ravel())
    return cases, outcomes


def as_found(faults: Faults) -> Faults:
    """Searched runs are no sample. They show that a fault exists, and how large it is, but not how often it comes."""
    lost = {name: np.finfo(float).tiny for name in ("diverged", "restless", "displaced") if getattr(faults, name)}
    return Faults(overshoot=faults.overshoot, offset=faults.offset, **lost)
