"""The fit of a large table, of one on several ranks, or on an accelerator.

The top of the tree comes from the usual search on a sample. From there the whole tree grows two levels at a time, and
is annealed and refitted by sums over all rows. Subtrees are not searched one by one, and margins are not adjusted:
neither is a sum.

Leaves that have no fit by sums, such as a classifier's linear ones, are those that gradient descent ends with. Pruning
would have to refit them. So they are not pruned, and their tree is grown no larger than it may stay.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import topology
from ..kernels.fitting.sums import leaf_sums
from ..trees.leaf_fits import TINY, LeafFits, LeafModel, center_sums
from ..trees.problem import Problem, ScaledTree
from ..trees.pruning import limit_leaves, prune_on_held_out, without_small_leaves
from ..trees.splits import Splits
from .descent.descent import NO_STAGE, Stage
from .descent.streamed import StreamedDescent, can_whiten
from .options import Options
from .result import Candidate, FitResult, make_result
from .runner import TimeIsUp
from .search.oblique_moves import JOINT_LEVELS
from .search.search import Search
from .table import Stream, Table
from .teacher.screening import FEWER, MANY_COLUMNS, SAMPLE_ROWS, shortlist

# The top of the tree. Each of these trades time for loss.
_SEARCH_CELLS = 400_000  # of the sample on which it is searched
_MIN_SEARCH_ROWS = 4000
_SEARCH_STEPS = 250  # of each start there, if more levels will follow
_RANKING_ROWS = 100_000  # on which the proposed tops are compared
_LIMITED_CELLS = 10_000_000  # of the sample on which a tree of limited splits is searched
_N_STARTS = 3  # the best of them, which are annealed on all rows
_MIN_SHORTLIST_ROWS = 100  # fewer say too little about which columns matter

# Growth.
_MAX_TARGETS = 8  # more outputs are mixed at random into so many, which bounds the size of each leaf's sums
_SAMPLE_ROWS_PER_LEAF = 200  # a rough direction will do, since annealing follows
_MIN_SAMPLE_ROWS = 20_000
_LEAVES_PER_TASK = 512  # whose directions one thread solves for at a time

# Noise is added to each unit direction, to part the rows where the target has no slope. More is added at the top of the
# tree, where annealing has time to correct it, and for linear leaves, which take the slope out by themselves.
_MUCH_NOISE = 0.3
_LITTLE_NOISE = 1e-3

# The ridge on a leaf's covariance is _RIDGE + _RIDGE_ROWS / its weight, so that few rows give no wild direction.
_RIDGE = 1e-3
_RIDGE_ROWS = 3

_NEGLIGIBLE = 1e-9  # as a weight of rows, and as a variance of scaled targets

# Annealing. A tree that will grow further is only roughed out, and stays soft so that its splits can still move.
_LEVELS_PER_ROUND = 2
_INTERIM_ALPHAS = (4.0, 12.0)
_FINAL_SHALLOW_ALPHAS = (4.0, 16.0, 64.0)
_FINAL_DEEP_ALPHAS = (8.0, 25.0)  # its upper levels were annealed before, and a low α keeps many leaves live
_INTERIM_STEPS = 150  # of each stage, at effort 1
_FINAL_STEPS = 350
_MIN_EFFORT = 0.1  # so that effort=0 takes some steps too
_MIN_BATCH_ROWS = 256  # a smaller step is mostly overhead
_MAX_BATCH_ROWS = 32_768  # bounds the time of a step

# With `regularize`.
_ROWS_PER_CONSTANT_LEAF = 100  # depth="auto" leaves about so many, and pruning then takes out what they cannot support
_ROWS_PER_LEAF_COEFFICIENT = 30
_MAX_AUTO_DEPTH = 14
_HOLD_OUT_ONE_IN = 10
_ENOUGH_HELD_OUT_ROWS = 100_000  # a larger table holds out a smaller share
_MIN_ROWS_TO_HOLD_OUT = 100
_SHRINKAGE = 3.0  # rows: the pull on each leaf toward its parent
_PRUNING_SHARE = 0.002  # pruning may raise the held-out loss by this share of the training loss
_PRUNING_FLOOR = 1e-5  # and by this much more, so that a loss near 0 allows some too

_ROUNDING = 1e-9  # a loss must fall by more than this share to count as better


class _Best(NamedTuple):
    splits: Splits
    leaves: LeafFits
    loss: float  # the mean over the rows
    start: int  # the number of the start that it comes from


class StreamedFit:
    """All ranks run the same steps on the same sums, and so hold the same tree."""

    def __init__(self, table: Table, options: Options, rng: np.random.Generator) -> None:
        self.table = table
        self.options = options
        self.ranks = table.ranks
        self.runner = table.runner
        self.shared_rng = rng  # gives the same numbers on all ranks
        self.own_rng = rng.spawn(table.ranks.count)[table.ranks.index]  # by which this rank samples its rows
        self.n_rows = table.layout.n_rows
        self.stream = Stream(table)  # the rows that the tree is trained on
        if options.regularize and self.n_rows >= _MIN_ROWS_TO_HOLD_OUT:  # for the pruning
            self.stream = Stream(table, "training", max(self.n_rows // _ENOUGH_HELD_OUT_ROWS, _HOLD_OUT_ONE_IN))
        self._fits_by_sums = table.blank.model.fits_by_sums
        self._shrinkage = _SHRINKAGE if options.regularize else 0.0
        self.depth = self._depth_to_grow()
        self.history: list[Candidate] = []
        self._best: _Best | None = None

    @property
    def has_tree(self) -> bool:
        return self._best is not None

    def run(self) -> None:
        """Limited splits are also searched on a sample. Only that search can put levels into sets."""
        searches_limited = self.options.max_features_per_split is not None and self._fits_by_sums
        if not searches_limited or self.table.blank.categories is None:
            self._descend()
        if searches_limited:
            self._search_limited()

    def result(self) -> FitResult:
        """The best tree so far, cut down to the limits and to what the held-out rows support. The fit may go on."""
        splits, leaves, loss, _ = self._best_so_far()
        options, all_rows, held_out = self.options, Stream(self.table), replace(self.stream, part="held out")
        if splits.n_leaves > (options.max_leaf_nodes or math.inf):
            splits = limit_leaves(splits, self.stream, options.max_leaf_nodes)
            leaves = self.stream.fit_shrunk_leaves(splits, self._shrinkage)
        if self.stream.part == "training" and self._fits_by_sums and held_out.mass > 0:
            splits, leaves, _ = prune_on_held_out(splits, self.stream, held_out, _PRUNING_SHARE * loss + _PRUNING_FLOOR)
        if options.min_samples_leaf > 1:
            splits = without_small_leaves(splits, all_rows, options.min_samples_leaf)
            leaves = self.stream.fit_shrunk_leaves(splits, self._shrinkage)
        tree = ScaledTree(splits, leaves, all_rows.leaf_bounds(splits) if options.regularize else None)
        result = make_result(self.table, all_rows, tree, self.history)
        return self.ranks.gather(result)[0]  # ranks on unlike processors may round differently

    def _depth_to_grow(self) -> int:
        options = self.options
        if options.depth is None:
            coefficients = self.table.blank.n_features + 1
            rows_per_leaf = _ROWS_PER_LEAF_COEFFICIENT * coefficients if options.linear else _ROWS_PER_CONSTANT_LEAF
            deepest = _MAX_AUTO_DEPTH if self._fits_by_sums else JOINT_LEVELS
            supported = int(np.clip(np.log2(self.n_rows / rows_per_leaf), 1, deepest))
            options = options._replace(depth=options.fitting_depth(supported))
        if self._fits_by_sums or options.max_leaf_nodes is None:
            return options.grown_depth
        return min(options.grown_depth, options.max_leaf_nodes.bit_length() - 1)  # as it cannot be pruned

    def _search_limited(self) -> None:
        best = self._best_so_far()
        splits = limit_leaves(best.splits, self.stream, self.options.max_leaf_nodes)  # so that it can be compared
        leaves, loss, _ = self._score(self.stream, splits)
        self._best = _Best(splits, leaves, loss, best.start)
        sample = self._own_sample(min(_RANKING_ROWS, _LIMITED_CELLS // self.table.layout.cells_per_row))
        options = self.options._replace(depth=self.options.depth or self.depth)
        for found in self._search_samples(sample, options, Search.run_limited):
            self._consider(_N_STARTS, found)

    def _descend(self) -> None:
        self._fit_top()
        if self.options.init is None and self.table.blank.n_features > MANY_COLUMNS:
            self._try_fewer_columns()
        self.runner.advance(0.15)

        splits, _, _, start = self._best_so_far()
        for depth in reversed(range(self.depth, splits.depth, -_LEVELS_PER_ROUND)):
            splits = self._anneal(start, self._grown(splits, depth))
            # For the bar: the last round takes about half the time, and one a level higher two thirds of that.
            self.runner.advance(0.5 * 2 ** ((depth - self.depth) * 0.6))

    def _best_so_far(self) -> _Best:
        """A single leaf, if there has been no other tree."""
        if self._best is None:
            self._consider(0, Splits.leaf(self.table.blank.n_features))
        assert self._best is not None
        return self._best

    def _fit_top(self) -> None:
        """Find the first levels, or take those of `init`."""
        init = self.options.init
        if init is not None:
            self._consider(0, init)
            if init.depth >= self.depth:  # else it is annealed once it has grown
                self._anneal(0, init)
            return
        proposals = [self._grown(self._best_so_far().splits, min(self.depth, JOINT_LEVELS)), *self._searched_tops()]
        sample = self.stream.sample(_RANKING_ROWS, self.own_rng)
        proposals.sort(key=lambda splits: self._score(sample, splits)[1])
        for start, splits in enumerate(proposals[:_N_STARTS]):
            self._consider(start, splits)
            self._anneal(start, splits)

    def _searched_tops(self) -> list[Splits]:
        sample = self._own_sample(max(_SEARCH_CELLS // self.table.layout.cells_per_row, _MIN_SEARCH_ROWS))
        if not self._fits_by_sums:  # the search would fit such leaves by iteration, for every candidate
            sample = replace(sample, model=LeafModel(self.options.loss, linear=False))
        options = self.options._replace(depth=min(self.depth, JOINT_LEVELS), max_leaf_nodes=None)

        def anneal_only(search: Search) -> None:
            search.anneal_starts(JOINT_LEVELS, options.starts, _SEARCH_STEPS, share=0.05)

        return self._search_samples(sample, options, Search.run_oblique if self.depth <= JOINT_LEVELS else anneal_only)

    def _search_samples(self, sample: Problem, options: Options, run: Callable[[Search], None]) -> list[Splits]:
        """The tree that each rank finds for its own sample in the time that is left, unless that is too small."""
        own_tree = None
        if len(sample) > 1:
            search = Search(sample, options, self.runner, self.own_rng, is_saved=False)
            with contextlib.suppress(TimeIsUp):  # all ranks stop together, at their next check
                run(search)
            own_tree = search.result()
        return [tree for tree in self.ranks.gather(own_tree) if tree is not None]

    def _own_sample(self, size: int) -> Problem:
        """At most so many of this rank's rows, in memory, with a mean weight of 1."""
        sample = self.stream.draw(min(size, len(self.table.shard.x)), self.own_rng)
        return replace(sample, weight=sample.weight / sample.weight.mean()) if len(sample) else sample

    def _try_fewer_columns(self) -> None:
        """Go on with the columns that seem to matter on a sample of any rank, if the top does as well with those."""
        own_columns = np.zeros(0, np.int64)
        sample = self._own_sample(SAMPLE_ROWS)
        if len(sample) >= _MIN_SHORTLIST_ROWS:
            with contextlib.suppress(TimeIsUp):  # all ranks stop together, at the check below
                own_columns = shortlist(sample, self.runner, self.own_rng)
        self.runner.check_on_all_ranks()
        columns = np.unique(np.concatenate(self.ranks.gather(own_columns)))
        if not 0 < len(columns) <= FEWER * sample.n_features:
            return
        narrow = StreamedFit(self.table.narrowed(columns), self.options, self.shared_rng)
        narrow._fit_top()

        # By fitting noise alone, each further weight lowers the training loss by about one row's share.
        wide = self._best_so_far()
        further_weights = wide.splits.n_splits * (sample.n_features - len(columns))
        if narrow._best_so_far().loss <= wide.loss * (1 + further_weights / self.n_rows):
            self.table, self.stream, self.depth, self._best = narrow.table, narrow.stream, narrow.depth, narrow._best
            self.history += narrow.history

    def _grown(self, splits: Splits, depth: int) -> Splits:
        """Down to `depth`, each leaf is cut through its centre, across the way in which its target changes most."""
        n_features, n_outputs = self.table.blank.n_features, self.table.layout.n_outputs
        mix = np.eye(n_outputs) if n_outputs <= _MAX_TARGETS else self.shared_rng.normal(size=(n_outputs, _MAX_TARGETS))
        noise_size = _MUCH_NOISE if self.options.linear or depth <= JOINT_LEVELS else _LITTLE_NOISE
        for _ in range(depth):
            shallow = np.flatnonzero(topology.leaf_depths(splits.children) < depth)
            if len(shallow) == 0:
                break
            sample = self.stream.sample(max(_SAMPLE_ROWS_PER_LEAF * splits.n_leaves, _MIN_SAMPLE_ROWS), self.own_rng)
            can_be_cut, center, direction = _survey(sample, splits, shallow, mix)
            if not can_be_cut.any():
                break
            noise = self.shared_rng.normal(size=(splits.n_leaves, n_features))[shallow] / n_features**0.5
            weight = direction + noise_size * noise
            threshold = np.einsum("ij,ij->i", weight, center)
            to_cut = np.isin(np.arange(splits.n_leaves), shallow[can_be_cut])
            splits = splits.cut(to_cut, weight[can_be_cut], threshold[can_be_cut])
        return splits

    def _anneal(self, start: int, splits: Splits) -> Splits:
        """Train all splits together, and consider the tree that the last stage ends with."""
        final_alphas = _FINAL_DEEP_ALPHAS if splits.depth > JOINT_LEVELS else _FINAL_SHALLOW_ALPHAS
        alphas, steps = (_INTERIM_ALPHAS, _INTERIM_STEPS) if splits.depth < self.depth else (final_alphas, _FINAL_STEPS)
        steps = math.ceil(max(self.options.effort, _MIN_EFFORT) * steps)
        # Rows in a step: 8,192 at a million. It follows the table's size up to there, and its square root beyond.
        batch_size = int(np.clip(min(self.n_rows / 122, 8.192 * self.n_rows**0.5), _MIN_BATCH_ROWS, _MAX_BATCH_ROWS))
        descent = StreamedDescent(self.stream, splits, self.own_rng, self.options.device)
        *_, stage = descent.stages(self.options.alphas or alphas, steps, batch_size)
        return self._consider(start, descent.splits, None if self._fits_by_sums else descent.leaves, stage)

    def _consider(self, start: int, splits: Splits, leaves: LeafFits | None = None, stage: Stage = NO_STAGE) -> Splits:
        """Record the tree, and keep it if its exact loss is the least so far. Returns it without its empty leaves."""
        if not self.table.blank.allows(splits):
            return splits
        leaves, loss, is_occupied = self._score(self.stream, splits, leaves)
        splits = splits.keep(is_occupied)
        self.history.append(Candidate(start, *stage, loss, "start" if stage is NO_STAGE else "anneal"))
        if self._best is None or loss < self._best.loss * (1 - _ROUNDING):
            self._best = _Best(splits, leaves.take(np.flatnonzero(is_occupied)), loss, start)
            self.runner.improved()
        return splits

    def _score(self, rows: Stream, splits: Splits, given: LeafFits | None = None) -> tuple[LeafFits, float, np.ndarray]:
        """The leaves, which are fitted to the rows unless they are `given`; their mean loss; and which have rows."""
        leaves = given or rows.fit_shrunk_leaves(splits, self._shrinkage)
        leaf_mass, summed_loss = rows.leaf_scores(ScaledTree(splits, leaves))
        return leaves, float(summed_loss / max(leaf_mass.sum(), TINY)), leaf_mass > 0


def _survey(rows: Stream, splits: Splits, leaves: np.ndarray, mix: np.ndarray) -> list[np.ndarray]:
    """For each listed leaf: whether its targets y @ mix differ, its centre, and the unit direction to cut across.

    That is the least-squares slope of the combination of the targets of which the slopes explain most.
    """
    n_targets = mix.shape[1]
    whiten = can_whiten(rows.table.blank, splits.n_leaves)
    place_in_list = np.full(splits.n_leaves, -1)
    place_in_list[leaves] = np.arange(len(leaves))

    def block_sums(block: Problem) -> np.ndarray:
        """Products of the targets with [targets, x]; for whitening, also those of x with itself."""
        place = place_in_list[splits.route(block.x)]
        listed = np.flatnonzero(place >= 0)
        columns = np.hstack([block.y[listed] @ mix, block.x.take(listed, axis=0)])
        n_squared = columns.shape[1] if whiten else n_targets
        return leaf_sums(columns, n_squared, columns[:, n_squared:], block.weight[listed], place[listed], len(leaves))

    def solve(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mass, mean, centered = center_sums(sums)
        mass = mass + _NEGLIGIBLE
        covariance = centered / mass
        varies = np.trace(covariance[:, :n_targets, :n_targets], axis1=1, axis2=2) > _NEGLIGIBLE
        slopes = cross = covariance[:, :n_targets, n_targets:].mT  # the slopes, if the features were uncorrelated
        if whiten:
            ridge = (_RIDGE + _RIDGE_ROWS / mass) * np.eye(cross.shape[1])
            slopes = np.linalg.solve(covariance[:, n_targets:, n_targets:] + ridge, cross)
        direction = (slopes @ np.linalg.eigh(cross.mT @ slopes).eigenvectors[:, :, -1:])[..., 0]
        direction /= np.linalg.norm(direction, axis=1, keepdims=True).clip(TINY)
        return varies & (mass[:, 0, 0] > 1), mean[:, 0, n_targets:], direction

    pieces = np.split(rows.total(block_sums), range(_LEAVES_PER_TASK, len(leaves), _LEAVES_PER_TASK))
    return [np.concatenate(parts) for parts in zip(*rows.table.runner.map(solve, pieces), strict=True)]
