"""Targets that stand in for the user's, where the teacher and the search could not learn those as they are.

Each kind has a `problem` to fit, and `restored` turns the tree for that into one for the user's targets.
"""

from dataclasses import replace

import numpy as np

from ...losses import SquaredError
from ...trees.leaf_fits import TINY, LeafFits
from ...trees.problem import Problem, ScaledTree
from ..options import Options
from ..runner import Runner
from .coding import coded_problem, with_scores
from .ensemble import FOLDS, deal_folds
from .members import Booster
from .taught_rows import TaughtRows

_MOST_PILOT_ROWS = 50_000
_CLEAR_GAIN = 15  # times a usual row's loss. Chance seldom gains as much.
_HEAVY_TAIL = 20  # a target of so many times its predicted mean shows one
_PILOTS_SHARE = 0.1  # of the targets on which a pilot is calibrated, so that counts of 0 do not give a mean of 0

_USUAL_RANGE = (0.05, 0.95)  # quantiles
_LARGE = 50  # a large target lies so many usual ranges outside of that range


def targets_for_teacher(
    real: Problem, options: Options, runner: Runner, rng: np.random.Generator
) -> "WorkingProblem | TargetParts | None":
    """None if the user's own will do."""
    if not real.model.loss.is_direct:
        return WorkingProblem(real, _fit_pilot(real, runner, rng))
    if real.model.loss.has_classes or not (excess := _excess_of(real.y)).any():
        return None
    return TargetParts(real, excess, is_small=options.max_leaf_nodes is not None or options.depth is not None)


class WorkingProblem:
    """Any other regression loss, as squared error.

    A boosted *pilot* model is fitted with the true loss. One Newton step from its predictions gives each row a
    *working* target and weight, as in iteratively reweighted least squares. Their weighted mean, for any value of the
    features, is close to the best prediction under the true loss.

    `pilot` (rows, outputs) are values that were predicted without the row itself; by default the best constant.
    """

    def __init__(self, real: Problem, pilot: np.ndarray | None = None) -> None:
        self._real = real
        loss = real.model.loss
        if pilot is None:
            pilot = np.zeros_like(real.y)
            pilot += loss.best_shift(pilot, real.y, real.weight)
        slope, curvature = loss.newton_step(pilot, real.y)
        targets = pilot + slope / curvature
        weight = real.weight * curvature.mean(axis=1)
        self._center = np.average(targets, axis=0, weights=weight)
        spread = np.sqrt(np.average(np.square(targets - self._center), axis=0, weights=weight))
        self._scale = np.where(spread > 0, spread, 1.0)
        y, model = (targets - self._center) / self._scale, real.model._replace(loss=SquaredError())
        self.problem = replace(real, y=y, weight=weight / weight.mean(), model=model)

    def restored(self, tree: ScaledTree, taught: TaughtRows | None) -> ScaledTree:
        """A tree for the working targets as one for the real ones, with its leaves shifted for the true loss."""
        real = self._real
        splits, leaves, bounds = tree
        leaf, values = real.predict(tree)
        if taught is not None:
            values = _as_if_unseen(values, taught)
        values = values * self._scale + self._center
        centers = self._center + _shifts(real, values, leaf, splits.n_leaves)  # (leaves, outputs)
        bias = leaves.bias * self._scale + centers
        low, high = real.y.min(axis=0), real.y.max(axis=0)  # no prediction needs to lie outside the targets' range
        if real.model.loss.link is not None:
            low, high = -np.inf, np.log(high)
        if leaves.weight is None or bounds is None:
            return ScaledTree(splits, LeafFits(bias.clip(low, high), None), None)
        bounds = (bounds * self._scale + centers).clip(low, high)
        return ScaledTree(splits, LeafFits(bias, leaves.weight * self._scale[:, None]), bounds)


def _shifts(real: Problem, values: np.ndarray, leaf: np.ndarray, n_leaves: int) -> np.ndarray:
    """(leaves, outputs): what to add for the least true loss. Rows whose `values` are NaN do not count.

    One Newton step falls short, or overshoots, where the pilot was far off. So a leaf that clearly needs a shift
    gets its own. The others share one, since their own would be mostly noise.
    """
    loss = real.model.loss
    rows = np.flatnonzero(~np.isnan(values[:, 0]))

    def best_shift(rows: np.ndarray) -> np.ndarray:
        return loss.best_shift(values[rows], real.y[rows], real.weight[rows])

    def row_losses(rows: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
        return real.weight[rows] * loss.value(values[rows] + shift, real.y[rows])

    shifts = np.zeros((n_leaves, real.y.shape[1]))
    has_own = np.zeros(n_leaves, bool)
    usual_loss = np.median(row_losses(rows, 0.0))
    for index in np.unique(leaf[rows]):
        own = rows[leaf[rows] == index]
        if loss.link is None or real.y[own].any(axis=0).all():  # the logarithm of a count of 0 has no best value
            shifts[index] = best_shift(own)
            after = row_losses(own, shifts[index])
            gain = row_losses(own, 0.0).sum() - after.sum()
            has_own[index] = len(own) > 1 and gain > _CLEAR_GAIN * max(np.median(after), usual_loss)
    others = rows[~has_own[leaf[rows]]]
    can_shift = len(others) > 0 and (loss.link is None or real.y[others].any(axis=0).all())
    shifts[~has_own] = best_shift(others) if can_shift else 0
    return shifts


def _fit_pilot(real: Problem, runner: Runner, rng: np.random.Generator) -> np.ndarray:
    """(rows, outputs): each row's values by a model that was trained on the other folds."""
    fold_of_row = deal_folds(real, rng)
    # Categories are scored on working targets, in which a few wild rows count for no more than the loss lets them.
    rows = coded_problem(real, *with_scores(WorkingProblem(real).problem, fold_of_row))
    rngs = rng.spawn(FOLDS)

    def predict_fold(fold: int) -> np.ndarray:
        train = rows.subset(fold_of_row != fold).sample(_MOST_PILOT_ROWS, rngs[fold])
        held_out = rows.subset(fold_of_row == fold)
        return Booster(train, held_out, rngs[fold], runner.check)(held_out.x)

    pilot = np.empty_like(real.y)
    for fold, values in enumerate(runner.map(predict_fold, range(FOLDS))):
        pilot[fold_of_row == fold] = values
    has_heavy_tail = real.model.loss.link == "exp" and (real.y > _HEAVY_TAIL * np.exp(pilot)).any()
    return _calibrated(pilot, real) if has_heavy_tail else pilot


def _calibrated(log_means: np.ndarray, real: Problem) -> np.ndarray:
    """The pilot's values in the same order, but so that the rows that share a value have the mean that it predicts.

    With a heavy tail the pilot is far too low for some rows of a group. A Newton step from there overshoots, since
    it goes by the ratio of target to prediction, where the logarithm of that ratio is due.
    """
    from scipy.optimize import isotonic_regression

    targets = (1 - _PILOTS_SHARE) * real.y + _PILOTS_SHARE * np.exp(log_means)
    calibrated = np.empty_like(log_means)
    for output, column in enumerate(log_means.T):
        _, rank = np.unique(column, return_inverse=True)
        mass = np.bincount(rank, real.weight)
        means = np.bincount(rank, real.weight * targets[:, output]) / mass
        calibrated[:, output] = np.log(isotonic_regression(means, weights=mass).x)[rank]
    return calibrated


def _as_if_unseen(values: np.ndarray, taught: TaughtRows) -> np.ndarray:
    """The tree's values on its own rows, less what it has memorised of them; NaN where that is not known.

    A quantile that covered its share of the training rows would cover too few new ones. The teacher has memorised the
    gap between its fit and its prediction out of fold, and a regression tells how much of that the tree took over.
    """
    memorised = taught.fitted - taught.out_of_fold
    taken_over = np.nansum((values - taught.out_of_fold) * memorised) / max(np.nansum(memorised**2), TINY)
    return values - max(taken_over, 0) * memorised


def _excess_of(y: np.ndarray) -> np.ndarray:
    """(rows, outputs): how far each large target lies outside the range of the others; 0 for those."""
    low, high = np.quantile(y, _USUAL_RANGE, axis=0)
    margin = np.where(high > low, _LARGE * (high - low), np.inf)
    is_usual = (y >= low - margin) & (y <= high + margin)
    return y - y.clip(y.min(axis=0, where=is_usual, initial=np.inf), y.max(axis=0, where=is_usual, initial=-np.inf))


class TargetParts:
    """Rare large targets, such as an insurer's largest claims, as outputs of their own. It is for squared error.

    They make up the mean, so they cannot be clipped. But their noise would drown all that the other rows show. So the
    tree learns each target as two parts, which are standardised apart: what lies in the others' range, and the
    `excess`.

    The leaves of a tree that `is_small` belong where they save most loss, so its parts keep the targets' scale.
    """

    def __init__(self, real: Problem, excess: np.ndarray, is_small: bool) -> None:
        has_excess = excess.any(axis=0)
        self._excess = excess[:, has_excess]
        parts = np.hstack([real.y - excess, self._excess])  # the outputs of `problem`
        self._center = np.average(parts, axis=0, weights=real.weight)
        spread = np.sqrt(np.average(np.square(parts - self._center), axis=0, weights=real.weight))
        self._scale = np.where(is_small | (spread == 0), 1.0, spread)
        self.problem = replace(real, y=(parts - self._center) / self._scale)
        outputs = np.eye(excess.shape[1])
        self._adding = np.vstack([outputs, outputs[has_excess]])  # (parts, outputs)

    def restored(self, tree: ScaledTree, taught: TaughtRows | None) -> ScaledTree:
        """A tree for the parts as one for their sums."""
        factors = self._credibility(tree)  # (leaves, parts)

        def summed(values: np.ndarray) -> np.ndarray:
            return (factors * (values * self._scale + self._center)) @ self._adding

        splits, (bias, slopes), bounds = tree
        if slopes is not None:
            slopes = self._adding.T @ ((factors * self._scale)[..., None] * slopes)
        return ScaledTree(splits, LeafFits(summed(bias), slopes), None if bounds is None else summed(bounds))

    def _credibility(self, tree: ScaledTree) -> np.ndarray:
        """(leaves, parts): 1, but for an excess the ratio of what a leaf's real rows have to what it predicts for them.

        A small error in the excess is large beside a usual target, and this takes it out of a leaf with no large one.
        Both sums start at one large target, so a leaf with few rows keeps what it was taught.
        """
        rows = self.problem
        leaf, values = rows.predict(tree._replace(bounds=None))
        predicted = values * self._scale + self._center
        factors = np.ones_like(tree.leaves.bias)
        for part, excess in enumerate(self._excess.T, start=self._adding.shape[1]):
            one_large = np.abs(excess[excess != 0]).mean()
            found = np.abs(np.bincount(leaf, rows.weight * excess, len(factors)))
            expected = np.abs(np.bincount(leaf, rows.weight * predicted[:, part], len(factors)))
            factors[:, part] = (found + one_large) / (expected + one_large)
        return factors
