"""Which leaves the kernel and the frontier skip: those with α U > τ, the *cutoff*. docs/method.md bounds the error."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)

MAX_SPREAD = 50.0  # a blend of float32 probabilities underflows not far beyond e**-50

_MAX_DROPPED_WEIGHT = 1e-5
_USUAL_SPREAD = 20.0


def cutoff(n_leaves: int, alpha: float) -> float:
    """A τ at which all dropped leaves together hold less than 1e-5: the row's own leaf has weight 1.

    A gradient's error is α times that of a weight, so τ is larger where that costs little: small trees, and large α.
    """
    return math.log(max(n_leaves, 256, 10 * alpha) / _MAX_DROPPED_WEIGHT)


def blend_probabilities(blend: Callable[[float], Array], tau: float, spread: float | None) -> Array | None:
    """A classifier's `blend(cutoff)`, or None if a probability is too small for float32.

    A probability of e**-spread needs an error that is as much smaller, so τ grows by that. For constant leaves, their
    logits give a bound on the `spread`. For linear ones it is None, and the result shows whether a guess was enough.
    """
    if spread is not None and spread <= MAX_SPREAD:
        return blend(tau + spread)
    for guess in (_USUAL_SPREAD, MAX_SPREAD):
        probabilities = blend(tau + guess)
        if probabilities.min() >= math.exp(-guess):
            return probabilities
    return None
