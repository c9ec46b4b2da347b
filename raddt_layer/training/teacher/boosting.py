"""Gradient boosting. It ranks the columns, and covers what soft oblique trees fit badly: steps along axes."""

from collections.abc import Callable

import numpy as np

from ..data.problem import Problem

_MAX_ROUNDS = 400
_RANKING_ROUNDS = 50
_MAX_COLUMNS = 32  # for one tree
_RATE = 0.2
_RIDGE = 3.0  # rows
_SAMPLED = 0.7  # the share of rows, and of columns, on which a tree's cuts are chosen


class Booster:
    """Fitted to `train` until the loss on `valid` stops falling. Calling it gives values, or logits.

    With `ranking`, only its `gains` are wanted: it looks at most of the columns for each tree, and grows few.
    """

    def __init__(
        self, train: Problem, valid: Problem, rng: np.random.Generator, check: Callable[[], None], ranking: bool = False
    ) -> None:
        from scipy.special import softmax

        from ...kernels import boosting
        from ...kernels.sums import leaf_sums

        self.edges = [_edges(column, boosting.BINS) for column in train.sample(20_000, rng).x.T]
        rounds = _RANKING_ROUNDS if ranking else int(np.clip(len(train) / 4, 100, _MAX_ROUNDS))
        column_share = _SAMPLED if ranking else min(_SAMPLED, _MAX_COLUMNS / train.n_features)
        n_bins, classify = np.array([len(edges) + 1 for edges in self.edges]), train.model.classify
        mean = train.weight @ train.y / train.weight.sum()
        self.offset = np.log(mean + 1e-3) if classify else mean
        depth = int(np.clip(np.log2(len(train)) - 4, 2, 7))
        self.cuts, self.values = np.zeros((rounds, depth, 2), np.int64), np.zeros((rounds, 2**depth, len(mean)))
        self.gains = np.zeros(train.n_features)
        bins, valid_bins = self._bin(train.x), self._bin(valid.x)
        out, valid_out = np.tile(self.offset, (len(train), 1)), np.tile(self.offset, (len(valid), 1))
        cell, best = np.empty(len(train), np.uint8), (valid.row_losses(valid_out).sum(), 0)
        for index in range(rounds):
            check()
            p = softmax(np.asfortranarray(out), axis=1) if classify else out
            residual = train.y - p
            weight = train.weight * (rng.random(len(train)) < _SAMPLED)
            # Many outputs choose their cuts by one random mix of them.
            sketch = residual[:, 0] if len(mean) == 1 else residual @ rng.normal(size=len(mean))
            used = n_bins * (rng.random(len(n_bins)) < column_share)
            boosting.choose_cuts(
                bins, used, np.float32(sketch * weight), np.float32(weight), _RIDGE, self.cuts[index], self.gains
            )
            boosting.find_cells(bins, self.cuts[index], cell)
            leaf = cell.astype(np.int64)
            sums = leaf_sums(train.x, 0, residual, train.weight, leaf, 2**depth)[:, 0]
            curvature = (
                leaf_sums(train.x, 0, p * (1 - p), train.weight, leaf, 2**depth)[:, 0, 1:] if classify else sums[:, :1]
            )
            self.values[index] = _RATE * sums[:, 1:] / (curvature + (1.0 if classify else _RIDGE))
            tree = self.cuts[index : index + 1], self.values[index : index + 1]
            boosting.add_trees(bins, *tree, out)
            boosting.add_trees(valid_bins, *tree, valid_out)
            if (loss := valid.row_losses(valid_out).sum()) < best[0] - 1e-5 * valid.weight.sum():
                best = loss, index + 1
            if index > best[1] * 1.1 + 25:
                break
        self.cuts, self.values = self.cuts[: best[1]], self.values[: best[1]]

    def _bin(self, x: np.ndarray) -> np.ndarray:
        return np.array(
            [np.searchsorted(edges, column) for edges, column in zip(self.edges, x.T, strict=True)], np.uint8
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        from ...kernels import boosting

        out = np.tile(self.offset, (len(x), 1))
        boosting.add_trees(self._bin(x), self.cuts, self.values, out)
        return out


def _edges(column: np.ndarray, n_bins: int) -> np.ndarray:
    """Midpoints between distinct values: all of them if they are few, else half at quantiles of the rows and half at
    quantiles of the distinct values, which keeps the tails apart."""
    values = np.unique(column)
    below = np.arange(len(values) - 1)
    if len(values) > n_bins:
        shares = (np.arange(n_bins // 2) + 0.5) / (n_bins // 2)
        by_rows = np.searchsorted(values, np.quantile(column, shares, method="lower"))
        by_values = (np.linspace(0, 1, n_bins // 2 + 1)[1:-1] * len(below)).astype(int)
        below = np.union1d(by_rows, by_values).clip(max=len(values) - 2)
    return (values[below] + values[below + 1]) / 2
