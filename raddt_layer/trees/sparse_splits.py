"""One split of few features, fitted to the standardised rows of its node."""

from typing import NamedTuple

import numpy as np

from ..losses import Loss
from .selection import solve_sparse

_RIDGE = 1e-3  # settles collinear columns, and nodes with few rows
_PRIOR_ROWS = 1.0  # rows' worth of variance in every direction, so that a few rows do not decide which features stay
_NEWTON_STEPS = 8
_LEAST_CURVATURE = 1e-3  # of a row's logistic loss. Without it, one row far on the wrong side makes a step overshoot.
_CANDIDATES = 64  # features, beyond the limit, that a search looks at. Its time grows with their square.
_STARTS = 3  # single features, from each of which a new split is sought
_QUANTILES = np.arange(1, 16) / 16  # at which a single feature is tried
_ALTERNATIONS = 3  # between a new split and the values of its two sides


class Split(NamedTuple):
    weight: np.ndarray  # (features,)
    threshold: float

    def goes_right(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight > self.threshold


def closest_map(x: np.ndarray, slopes: np.ndarray, allowed: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The affine map of at most `size` `allowed` features that is closest to `x @ slopes` on the rows `x`.

    `slopes` is (features, outputs). Returns the new slopes and the bias. Without rows, the largest slopes stay.
    """
    center = x.sum(axis=0) / max(len(x), 1)
    centered = x - center
    cross = centered.T @ (centered @ slopes) + _PRIOR_ROWS * slopes
    spread = np.sqrt(np.square(centered).sum(axis=0) + _PRIOR_ROWS)
    correlated = _strongest(np.linalg.norm(cross, axis=1) / spread, allowed, size + _CANDIDATES // 2)
    heavy = _strongest(np.linalg.norm(slopes, axis=1) * spread, allowed, size + _CANDIDATES // 2)
    columns = np.union1d(correlated, heavy)

    gram = centered[:, columns].T @ centered[:, columns] + _PRIOR_ROWS * np.eye(len(columns))
    sparse = np.zeros_like(slopes)
    sparse[columns] = solve_sparse(gram[None], cross[None, columns], size)[0]
    return sparse, center @ (slopes - sparse)


def best_split(x: np.ndarray, gain: np.ndarray, start: Split, allowed: np.ndarray, size: int) -> Split:
    """A split of at most `size` `allowed` features that sends the largest sum of `gain` (rows,) right.

    A row's gain is what it saves by going right, and negative if it is better off on the left. This is logistic
    regression, weighted by the gains, that selects its features anew in each Newton step. `start` stays unless beaten.
    """
    matters = gain != 0
    x = x[matters]
    gain = gain[matters]
    is_wrong = start.goes_right(x) != (gain > 0)
    if not is_wrong.any() or (gain > 0).all() or (gain < 0).all():
        return start

    def gained(split: Split) -> float:
        return gain[split.goes_right(x)].sum()

    best = max(start, _with_best_threshold(x, gain, start.weight), key=gained)
    stake = np.abs(gain) / np.abs(gain).mean()
    columns = _candidates(x, gain > 0, stake, allowed, size)
    logit = np.zeros(len(x))
    for _ in range(_NEWTON_STEPS):
        if (best.goes_right(x) == (gain > 0)).all():
            break
        weight = np.zeros(x.shape[1])
        weight[columns], logit = _newton_step(x[:, columns], gain > 0, stake, logit, size)
        if weight.any():
            best = max(best, _with_best_threshold(x, gain, weight), key=gained)
    return best


def dividing_split(x: np.ndarray, target: np.ndarray, loss: Loss, allowed: np.ndarray, size: int) -> Split | None:
    """A split, within the limit, whose two constant sides fit `target` (rows, outputs) well. None if it is constant."""
    if (target == target[0]).all() or not allowed.any():
        return None
    cuts = np.quantile(x, _QUANTILES, axis=0)
    saved = np.stack([_loss_saved(cut[:, None] < x.T, target, loss) for cut in cuts])  # (quantiles, features)
    found = []
    for feature in _strongest(saved.max(axis=0), allowed, _STARTS):
        weight = np.zeros(x.shape[1])
        weight[feature] = 1
        start = Split(weight, cuts[saved[:, feature].argmax(), feature])
        found.append(_alternate(x, target, loss, start, allowed, size))
    sides = np.stack([split.goes_right(x) for split in found])
    return found[_loss_saved(sides, target, loss).argmax()]


def best_constant(loss: Loss, target: np.ndarray) -> np.ndarray:
    """(1, outputs): the value of a constant leaf with these targets."""
    return loss.best_constant(target.mean(axis=0, keepdims=True), np.full((1, 1), len(target)))


def _alternate(x: np.ndarray, target: np.ndarray, loss: Loss, split: Split, allowed: np.ndarray, size: int) -> Split:
    """Fit the two sides to the split, and the split to the two sides, in turn."""
    for _ in range(_ALTERNATIONS):
        right = split.goes_right(x)
        if right.all() or not right.any():
            break
        left_value = np.broadcast_to(best_constant(loss, target[~right]), target.shape)
        right_value = np.broadcast_to(best_constant(loss, target[right]), target.shape)
        gain = loss.value_of_constants(left_value, target) - loss.value_of_constants(right_value, target)
        better = best_split(x, gain, split, allowed, size)
        if better is split:
            break
        split = better
    return split


def _loss_saved(right: np.ndarray, target: np.ndarray, loss: Loss) -> np.ndarray:
    """For each way to divide the rows, (ways, rows): by how much a constant on each side beats one for all."""
    common = np.broadcast_to(best_constant(loss, target), (len(right), target.shape[1]))
    saved = np.zeros(len(right))
    for side in (right, ~right):
        count = side.sum(axis=1)
        mean = side.astype(np.float64) @ target / np.maximum(count, 1)[:, None]
        saved += count * (loss.value_of_constants(common, mean) - loss.least_value(mean))
    return saved


def _strongest(score: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """The `count` allowed features of the highest score, best first."""
    columns = np.flatnonzero(allowed)
    return columns[np.argsort(-score[columns], kind="stable")[:count]]


def _candidates(x: np.ndarray, right: np.ndarray, stake: np.ndarray, allowed: np.ndarray, size: int) -> np.ndarray:
    """The features that correlate best with the side that a row belongs on."""
    centered = x - stake @ x / stake.sum()
    spread = np.sqrt(stake @ np.square(centered) + _RIDGE)
    return _strongest(np.abs((stake * right) @ centered) / spread, allowed, size + _CANDIDATES)


def _newton_step(
    x: np.ndarray, right: np.ndarray, stake: np.ndarray, logit: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """One step of iteratively reweighted least squares, within `size` features. Returns the weights and new logits."""
    probability = (1 + np.tanh(logit / 2)) / 2
    curvature = np.maximum(probability * (1 - probability), _LEAST_CURVATURE)
    response = logit + (right - probability) / curvature
    row_weight = stake * curvature

    centered = x - row_weight @ x / row_weight.sum()
    weighted = centered.T * row_weight
    gram = weighted @ centered + _RIDGE * np.eye(x.shape[1])
    weight = solve_sparse(gram[None], (weighted @ response)[None, :, None], size)[0, :, 0]
    return weight, centered @ weight + row_weight @ response / row_weight.sum()


def _with_best_threshold(x: np.ndarray, gain: np.ndarray, weight: np.ndarray) -> Split:
    """Midway between the two rows at which the most gain goes right."""
    position = x @ weight
    order = np.argsort(position)
    position = position[order]
    gain_on_the_left = np.cumsum(gain[order])[:-1]
    cut = np.where(position[1:] > position[:-1], gain_on_the_left, np.inf).argmin()
    return Split(weight, (position[cut] + position[cut + 1]) / 2)
