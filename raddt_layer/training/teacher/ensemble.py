"""The teacher: an average of models that predicts better than one hard tree can, and labels rows for that tree.

Its *members* are of up to four *kinds*: soft trees on scaled or on whitened features, boosted trees, and linear models.
Each member leaves out one fold of the rows, on which it stops early. So every choice is made on held-out rows, and yet
the average has seen them all.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...trees.problem import Problem
from ..runner import Runner
from .members import Booster, Member, linear_model, soft_tree

FOLDS = 5
_INSPECTED_ROWS = 2000  # on which the distinct values of each column are counted
_RARELY_REPEATED = 100  # with this many possible rows for each real one, few rows are equal by chance

_TAIL = 3.0  # standard deviations, beyond which the teacher sees a feature on a log scale
_MAX_BOOSTED_OUTPUTS = 8  # with more, boosted and linear models are slow and add little
_WHITENING_ROWS = 10  # for each column. With fewer, the covariance is mostly noise.
_ROWS_TO_JUDGE_KINDS = 400  # held-out rows, which are enough to tell which kinds are not worth more members
_MIN_SHARE = 0.1  # a kind with less of the blend is not worth its time

# These limits trade a little accuracy for time on large tables.
_MOST_TRAINING_ROWS = 50_000  # of one member
_MOST_HELD_OUT_ROWS = 10_000  # of one fold
_LARGE_TABLE = 10_000  # rows
_FOLDS_OF_LARGE_TABLE = 3  # that get members

_PROGRESS_PER_MEMBER = 0.025  # as a share of the whole fit


def deal_folds(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """(rows,): each row's fold. Rows are dealt in the order of their targets, so that each class is spread evenly.

    Copies of a row share a fold, or memorising would look like learning. But where the columns allow few distinct rows,
    new data repeats them too, and they are dealt like any others.
    """
    originals, original_of_row = problem.distinct_rows(rng)
    # Columns with two values are not counted: they are often one-hot, and allow far fewer rows than their product.
    n_values = [len(np.unique(column)) for column in problem.x[originals[:_INSPECTED_ROWS]].T]
    log_possible_rows = sum(np.log(count) for count in n_values if count > 2)
    if len(originals) < 2 * FOLDS or log_possible_rows < np.log(_RARELY_REPEATED * len(originals)):
        originals = original_of_row = np.arange(len(problem))

    y = problem.y[originals]
    target = y.argmax(axis=1) if problem.model.loss.has_classes else y[:, 0]
    shuffled = rng.permutation(len(originals))  # breaks the ties between equal targets
    order = shuffled[np.argsort(target[shuffled], kind="stable")]
    fold = np.empty(len(originals), np.int64)
    fold[order] = np.arange(len(originals)) % FOLDS
    return fold[original_of_row]


class Teacher:
    """Fitted to the given `columns` of a problem. Calling it on rows of those gives values, or probabilities.

    Its `error` is the mean squared error of the members' blend on their held-out rows.
    """

    def __init__(
        self, problem: Problem, columns: np.ndarray, fold_of_row: np.ndarray, runner: Runner, rng: np.random.Generator
    ) -> None:
        self.columns = columns
        self.held_out: list[Problem] = []  # for each fold that has members, its rows as the members see them
        self._loss = problem.model.loss
        self._runner = runner
        rows = Problem(compress_tails(problem.x[:, columns]), problem.y, problem.weight, problem.model)
        self._kinds = _suitable_kinds(rows)
        self._members: dict[str, list[Member]] = {kind: [] for kind in self._kinds}  # one for each fold

        n_trial_folds = min(math.ceil(_ROWS_TO_JUDGE_KINDS * FOLDS / len(rows)), FOLDS)
        n_folds = FOLDS if len(rows) < _LARGE_TABLE else _FOLDS_OF_LARGE_TABLE
        for folds in (range(n_trial_folds), range(n_trial_folds, n_folds)):
            self._add_members(rows, fold_of_row, folds, rng)
            self._weigh_kinds()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = compress_tails(x)
        blend = np.zeros(1)
        for kind, members in self._members.items():
            for member in members:
                blend = blend + self._shares[kind] / len(members) * self._predict(member, x)
        return blend

    @property
    def boosted_share(self) -> float:
        """Of the blend. It is high where the target moves in steps along the columns."""
        return self._shares.get("boosted", 0.0)

    def out_of_fold(self, x: np.ndarray, fold_of_row: np.ndarray) -> np.ndarray:
        """For the problem's own rows, the blend of the members that did not see the row; NaN if all did."""
        blend = np.full((len(x), self.held_out[0].y.shape[1]), np.nan)
        for fold in range(len(self.held_out)):
            blend[fold_of_row == fold] = self.blend_of_fold(fold, compress_tails(x[fold_of_row == fold]))
        return blend

    def blend_of_fold(self, fold: int, x: np.ndarray) -> np.ndarray:
        """Of the members that left this fold out, for rows as they see them."""
        parts = [self._shares[kind] * self._predict(members[fold], x) for kind, members in self._members.items()]
        return np.sum(parts, axis=0)

    def _predict(self, member: Member, x: np.ndarray) -> np.ndarray:
        self._runner.check()
        return self._loss.mean(member(x))

    def _add_members(self, rows: Problem, fold_of_row: np.ndarray, folds: range, rng: np.random.Generator) -> None:
        """Fit a member of each remaining kind for each of these folds."""

        def fit(task: tuple[str, int, np.random.Generator]) -> Member:
            kind, fold, own_rng = task
            train = rows.subset(fold_of_row != fold).sample(_MOST_TRAINING_ROWS, own_rng)
            return self._kinds[kind](train, self.held_out[fold], own_rng, self._runner.check)

        self.held_out += [rows.subset(fold_of_row == fold).sample(_MOST_HELD_OUT_ROWS, rng) for fold in folds]
        tasks = [(kind, fold, rng.spawn(1)[0]) for kind in self._members for fold in folds]
        for (kind, _, _), member in zip(tasks, self._runner.map(fit, tasks), strict=True):
            self._members[kind].append(member)
            self._runner.advance(_PROGRESS_PER_MEMBER)

    def _weigh_kinds(self) -> None:
        """Give each kind its share in the blend of least held-out error, and drop those with hardly any."""
        residuals = np.column_stack([self._held_out_residuals(members) for members in self._members.values()])
        shares = _convex_shares(residuals)
        self.error = float(np.sum((residuals @ shares) ** 2) / sum(rows.mass for rows in self.held_out))
        self._shares = {kind: share for kind, share in zip(self._members, shares, strict=True) if share > 0}
        self._members = {kind: self._members[kind] for kind in self._shares}

    def _held_out_residuals(self, members: list[Member]) -> np.ndarray:
        """One flat array, scaled so that its sum of squares is the members' weighted error on their own folds."""
        pairs = zip(members, self.held_out, strict=True)
        weighted = [(self._predict(member, rows.x) - rows.y) * rows.weight[:, None] ** 0.5 for member, rows in pairs]
        return np.concatenate(weighted, axis=None)


def _suitable_kinds(rows: Problem) -> dict[str, Callable[..., Member]]:
    kinds: dict[str, Callable[..., Member]] = {"scaled": partial(soft_tree, whiten=False)}
    if rows.y.shape[1] <= _MAX_BOOSTED_OUTPUTS:
        kinds["boosted"] = Booster
        kinds["linear"] = linear_model
    if rows.n_features > 1 and len(rows) >= _WHITENING_ROWS * rows.n_features:
        kinds["whitened"] = partial(soft_tree, whiten=True)
    return kinds


def _convex_shares(residuals: np.ndarray) -> np.ndarray:
    """(kinds,): shares that sum to 1 and make `residuals @ shares` small. None lies between 0 and `_MIN_SHARE`."""
    from scipy.optimize import nnls

    # The last equation asks for a sum of 1. It is met only up to a factor, which leaves the proportions optimal.
    scale = max(float(np.linalg.norm(residuals)), 1e-100)
    system = np.vstack([residuals / scale, np.ones(residuals.shape[1])])
    shares, _ = nnls(system, np.append(np.zeros(len(residuals)), 1))
    shares[shares < _MIN_SHARE * shares.sum()] = 0
    return shares / shares.sum()


def compress_tails(x: np.ndarray) -> np.ndarray:
    """A copy of standardised features in which outliers cannot dominate a split or a slope."""
    compressed = np.array(x, order="C")
    far = np.abs(x) > _TAIL
    compressed[far] = np.sign(x[far]) * (_TAIL + np.log1p(np.abs(x[far]) - _TAIL))
    return compressed
