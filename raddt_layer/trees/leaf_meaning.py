"""Telling from a trained tree's outputs that another loss than squared error made them.

A reading of the outputs is *plain* if they are then nearly as good as leaves can be, and clearly better than in the
reading as means. An untrained tree fits its targets in no reading.
"""

import numpy as np

from ..losses import Quantile
from .leaf_fits import LeafFits
from .problem import Problem

_MIN_ROWS = 50
_UNGAINED = 0.35  # of what leaves can gain over one constant: a trained tree lacks no more
_NOISE = 0.02  # of one constant's loss
_LEAD = 0.08  # of a loss, by which a reading must beat that as means
_LEAST_LINKED = 0.3  # outputs nearer to 0 are a fresh tree's, and would pass for the logits of a fair coin
_MAX_EXPONENT = 50.0
_LEAST_SHARE = 0.02  # outputs with fewer rows on one side are off the mark, and no quantile


def other_than_means(problem: Problem, leaf: np.ndarray, trained: LeafFits, means: LeafFits) -> str | None:
    """What some output of the `trained` leaves plainly is of the targets, if not their `means`."""
    counted = problem.weight > 0
    if counted.sum() < _MIN_ROWS:
        return None
    problem, leaf = problem.subset(counted), leaf[counted]
    for columns in zip(problem.values(trained, leaf).T, problem.values(means, leaf).T, problem.y.T, strict=True):
        output = (*columns, leaf, problem.weight)  # each is (rows,)
        if meaning := _link(*output) or _quantile(*output):
            return meaning
    return None


def _link(value: np.ndarray, mean: np.ndarray, y: np.ndarray, leaf: np.ndarray, weight: np.ndarray) -> str | None:
    from scipy.optimize import minimize_scalar
    from scipy.special import expit

    if y.min() < 0 or np.abs(value).max() < _LEAST_LINKED:
        return None

    def error(prediction: np.ndarray | float) -> float:
        return np.average((y - prediction) ** 2, weights=weight)

    errors = {"logarithms": error(np.exp(value.clip(max=_MAX_EXPONENT)))}
    if y.max() <= 1:  # weights on the classes shift the logits
        errors["logits"] = minimize_scalar(lambda shift: error(expit(value + shift)), bounds=(-6, 6)).fun
    name = min(errors, key=errors.__getitem__)
    best = error(mean) * (1 + 2 * len(np.unique(leaf)) / len(y))  # as on new rows
    is_plain = _is_trained(errors[name], best, constant=error(np.average(y, weights=weight)))
    return name if is_plain and errors[name] < (1 - _LEAD) * error(value) else None


def _quantile(value: np.ndarray, mean: np.ndarray, y: np.ndarray, leaf: np.ndarray, weight: np.ndarray) -> str | None:
    share = float(np.average(y < value, weights=weight))
    if not _LEAST_SHARE <= share <= 1 - _LEAST_SHARE:
        return None
    pinball = Quantile(share)

    def error(prediction: np.ndarray) -> float:
        return np.average(pinball.value(prediction[:, None], y[:, None]), weights=weight)

    def shifted(prediction: np.ndarray, groups: np.ndarray) -> np.ndarray:
        prediction = prediction.copy()
        order = np.argsort(groups)
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            prediction[rows] += pinball.best_shift(prediction[rows], y[rows], weight[rows])
        return prediction

    constant = error(shifted(np.zeros_like(y), np.zeros_like(leaf)))
    is_plain = _is_trained(error(value), best=error(shifted(mean, leaf)), constant=constant)
    if is_plain and error(value) < (1 - _LEAD) * error(mean) and error(value) < (1 - _NOISE) * constant:
        return f"quantiles (at {share:.0%})"
    return None


def _is_trained(error: float, best: float, constant: float) -> bool:
    return error <= best + _UNGAINED * max(constant - best, 0) + _NOISE * constant
