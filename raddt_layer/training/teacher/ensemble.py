"""An average of soft trees, and of boosted ones where they help: the model that teaches one hard tree.

Each member leaves out one fold of the rows, on which it stops early. So every choice is made on held-out rows, and yet
the average has seen them all.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...trees.leaf_fits import LeafModel
from ..data.problem import Problem
from ..descent.annealing import MemoryDescent
from ..descent.coordinates import Coordinates
from ..runner import Runner
from ..search.starts import grow
from .boosting import Booster

FOLDS = 5

_ALPHA = 1.2
_TAIL = 3.0  # standard deviations, beyond which the teacher sees a feature on a log scale
_MIN_SHARE = 0.1
_MAX_BOOSTED_OUTPUTS = 8  # with more, boosting is slow and adds little
_WORK_PER_ROW = 500  # steps of the longest cycle × parameters: a small table is fitted quickly, however wide

Member = Callable[[np.ndarray], np.ndarray]


class SoftTree:
    """One tree trained on the loss of its blended output, in cycles of doubling length, until `valid` stops gaining."""

    def __init__(
        self, train: Problem, valid: Problem, rng: np.random.Generator, check: Callable[[], None], whiten: bool
    ) -> None:
        n_outputs = train.y.shape[1]
        linear = train.n_features * n_outputs <= 64
        depth = min(5 + (n_outputs > 4) + (n_outputs > 16), max(len(train).bit_length() - 4, 1))
        self.frame = Coordinates(replace(train, model=LeafModel(train.model.loss, linear)), whiten)
        start = grow(self.frame.problem, depth, "guided", rng).flatten(self.frame.problem.n_features)
        self.descent = MemoryDescent(self.frame, start, rng, check, blended=True)
        least, best, steps = np.inf, self.descent.parameters, 25
        affordable = _WORK_PER_ROW * len(train) / sum(array.size for array in best)
        while steps <= np.clip(affordable, 100, 1600) and least > 1e-5 * valid.weight.sum():
            self.descent.run(_ALPHA, steps)
            loss = valid.row_losses(self(valid.x)).sum()
            if loss < least:
                least, best = loss, self.descent.parameters.copy()
            elif loss > 1.03 * least:
                break
            steps *= 2
        self.descent.parameters = best

    def __call__(self, x: np.ndarray) -> np.ndarray:
        frame = self.frame
        return self.descent.blend((x - frame.center) @ frame.basis, _ALPHA) * frame.y_variance**0.5 + frame.y_center


class Teacher:
    """Fitted to the given `columns` of a problem. Calling it on rows of those gives values, or probabilities.

    Attributes:
        error: the mean squared error of its members' blend on their held-out rows.
    """

    def __init__(
        self, problem: Problem, columns: np.ndarray, fold: np.ndarray, runner: Runner, rng: np.random.Generator
    ) -> None:
        self.columns, self.loss = columns, problem.model.loss
        self._check = runner.check
        data = Problem(_view(problem.x[:, columns]), problem.y, problem.weight, problem.model)
        kinds: dict[str, Callable[..., Member]] = {"scaled": partial(SoftTree, whiten=False)}
        if data.y.shape[1] <= _MAX_BOOSTED_OUTPUTS:
            kinds["boosted"] = Booster
        if len(data) >= 10 * len(columns) > 10:
            kinds["whitened"] = partial(SoftTree, whiten=True)
        self.members: dict[str, list[Member]] = {kind: [] for kind in kinds}
        self.held_out: list[Problem] = []

        def fit(task: tuple[str, int, np.random.Generator]) -> Member:
            kind, k, rng = task
            return kinds[kind](data.subset(fold != k).sample(50_000, rng), self.held_out[k], rng, runner.check)

        # Some hundred held-out rows are enough to tell which kinds are not worth more members.
        n_first = min(-(-400 * FOLDS // len(data)), FOLDS)
        for folds in (range(n_first), range(n_first, FOLDS if len(data) < 10_000 else 3)):
            self.held_out += [data.subset(fold == k).sample(10_000, rng) for k in folds]
            tasks = [(kind, k, rng.spawn(1)[0]) for kind in self.members for k in folds]
            for (kind, _, _), member in zip(tasks, runner.map(fit, tasks), strict=True):
                self.members[kind].append(member)
                runner.advance(0.025)
            self._weigh()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = _view(x)
        parts = (
            self.shares[kind] / len(members) * self._output(m, x)
            for kind, members in self.members.items()
            for m in members
        )
        return sum(parts, np.zeros(1))

    def row_errors(self, k: int, x: np.ndarray) -> np.ndarray:
        """The weighted squared errors of fold k's members on its first held-out rows, with these features."""
        rows = self.held_out[k].subset(np.arange(len(x)))
        blend = sum(self.shares[kind] * self._output(members[k], x) for kind, members in self.members.items())
        return rows.weight * ((blend - rows.y) ** 2).sum(axis=1)

    def _output(self, member: Member, x: np.ndarray) -> np.ndarray:
        self._check()
        return self.loss.mean(member(x))

    def _weigh(self) -> None:
        """Give each kind its share in the convex blend of least held-out error, and drop those with hardly any."""
        from scipy.optimize import nnls

        def errors(members: list[Member]) -> np.ndarray:
            pairs = zip(members, self.held_out, strict=True)
            return np.concatenate(
                [((self._output(m, rows.x) - rows.y) * rows.weight[:, None] ** 0.5).ravel() for m, rows in pairs]
            )

        matrix = np.column_stack([errors(members) for members in self.members.values()])
        matrix /= (scale := max(float(np.linalg.norm(matrix)), 1e-100))
        shares = nnls(np.vstack([matrix, np.ones(len(self.members))]), np.append(np.zeros(len(matrix)), 1))[0]
        shares *= shares >= _MIN_SHARE * shares.sum()
        shares /= shares.sum()
        self.error = float(np.sum((scale * matrix @ shares) ** 2) / sum(rows.weight.sum() for rows in self.held_out))
        self.shares = {kind: share for kind, share in zip(self.members, shares, strict=True) if share > 0}
        self.members = {kind: self.members[kind] for kind in self.shares}


def _view(x: np.ndarray) -> np.ndarray:
    view, far = np.array(x, order="C"), np.abs(x) > _TAIL
    view[far] = np.sign(x[far]) * (_TAIL + np.log1p(np.abs(x[far]) - _TAIL))
    return view


def deal_folds(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. Rows are dealt in the order of their targets, so that each class is spread evenly.

    Copies of a row share a fold, or memorising would look like learning. But where the columns allow few distinct rows,
    new data repeats them too, and they are dealt like any others.
    """
    fingerprint = (problem.x * rng.normal(size=problem.n_features)).sum(axis=1)
    fingerprint += (problem.y * rng.normal(size=problem.y.shape[1])).sum(axis=1)
    _, first, group = np.unique(fingerprint, return_index=True, return_inverse=True)
    counts = [len(np.unique(column)) for column in problem.x[first[:2000]].T]
    if len(first) < 2 * FOLDS or sum(np.log(count) for count in counts if count > 2) < np.log(100 * len(first)):
        first = group = np.arange(len(problem))
    order = rng.permutation(len(first))
    key = problem.y[first].argmax(axis=1) if problem.model.classify else problem.y[first, 0]
    fold = np.empty(len(first), np.int64)
    fold[order[np.argsort(key[order], kind="stable")]] = np.arange(len(first)) % FOLDS
    return fold[group]
