"""Of all the ways to write the same split or sum, the shortest.

A row has exactly one level of a complete category. So a number that is added to the weights of all its levels can be
taken from the constant instead, and a set of its levels says the same as the set of the others.
"""

from typing import NamedTuple

import numpy as np

from ..inputs import Input

_COST_OF_NAMING_A_POOL = 3  # in levels. A set that holds the pool needs a note on what that is.


class Split(NamedTuple):
    """Rows go left where `weight @ x <= threshold`."""

    weight: np.ndarray
    threshold: float
    unit: float  # its largest term's weight, by which it is divided for print. If that is negative, the sides swap
    levels_of: Input | None = None  # the input, if it tests only a set of that one's levels, with weights of 1 or -1
    value_of: Input | None = None  # the input, if it tests only that one's number, flag or rank


def shortest_sum(inputs: list[Input], weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights with as many zeros as can be had, and the constant with which they give the same sum.

    Of more than two levels that all differ, each keeps its weight: dropping just one would save little.
    """
    weight = weight.copy()
    constant = 0.0
    for levels in (own.levels for own in inputs if own.is_complete):
        values, counts = np.unique(weight[levels], return_counts=True)
        n_zeros = counts[values == 0].sum()
        if counts.max() > max(n_zeros, 1) or (len(levels) == 2 and n_zeros == 0):
            weight[levels] -= values[counts.argmax()]
            constant += values[counts.argmax()]
    return weight, constant


def shortest_split(
    inputs: list[Input], weight: np.ndarray, threshold: float, scale: np.ndarray, clip: np.ndarray
) -> Split:
    """For features with the spreads `scale` (features,), within `clip` (2, features). Each row keeps its side."""
    if (sole := _sole_input(inputs, weight)) is None:
        weight, constant = shortest_sum(inputs, weight)
        threshold -= constant
        sole = _sole_input(inputs, weight)
    if sole is not None and (sole.value is None or weight[sole.value] == 0):
        return _test_of_levels(sole, weight, threshold)
    if sole is not None:
        marked = np.array([*range(len(sole.words)), *[sole.fill] * (sole.gap is not None)])
        if (marked.clip(*clip[:, sole.value]) == marked).all():  # or its flags, ranks and gaps are no longer those
            return _test_of_value(sole, weight, threshold, float(scale[sole.value]))
    sizes = np.abs(weight * scale)
    sizes[[own.gap for own in inputs if own.gap is not None]] = 0  # so that it is in the units of a value, if it can be
    return Split(weight, threshold, weight[(sizes if sizes.any() else np.abs(weight * scale)).argmax()] or 1.0)


def _sole_input(inputs: list[Input], weight: np.ndarray) -> Input | None:
    """The one that has all the non-zero weights, if there is one."""
    used = set(np.flatnonzero(weight).tolist())
    return next((own for own in inputs if used and used.issubset(own.features)), None)


def _test_of_levels(own: Input, weight: np.ndarray, threshold: float) -> Split:
    """With weights only for the side that has fewer levels to name."""
    levels = np.array(own.levels)
    goes_right = weight[levels] > threshold
    lists_right = threshold >= 0  # the side that a row without any level does not take
    costs = np.where(levels == own.pool, 1 + _COST_OF_NAMING_A_POOL, 1)
    if own.is_complete and 2 * costs[goes_right == lists_right].sum() > costs.sum():
        lists_right = not lists_right
    sign = 1 if lists_right else -1
    listed = np.zeros_like(weight)
    listed[levels[goes_right == lists_right]] = sign
    return Split(listed, sign / 2, sign, levels_of=own)


def _test_of_value(own: Input, weight: np.ndarray, threshold: float, spread: float) -> Split:
    """In a form that rounding cannot change for a gap, a flag or a rank."""
    slope = float(weight[own.value])
    gap_goes_right = own.gap is not None and slope * own.fill + weight[own.gap] > threshold
    plain = np.zeros_like(weight)
    limit = threshold / abs(slope)
    goes_right = slope * np.arange(len(own.words)) > threshold
    if goes_right.any() and not goes_right.all():
        limit = np.floor(limit) + 0.5
    elif own.words and own.gap is not None and gap_goes_right != goes_right[0]:  # it only tells gaps from the rest
        plain[own.gap] = sign = 1 if gap_goes_right else -1
        return Split(plain, sign / 2, sign, levels_of=own)
    plain[own.value] = sign = 1 if slope > 0 else -1
    if own.gap is not None:
        far = abs(sign * own.fill - limit) + spread
        plain[own.gap] = 2 * far if gap_goes_right else -2 * far
    return Split(plain, float(limit), sign, value_of=own)
