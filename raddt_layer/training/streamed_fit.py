"""The fit of a large table, of one on several ranks, or on an accelerator.

The top of the tree comes from the usual search on a sample. From there the whole tree grows two levels at a time, and
is annealed and refitted by sums over all rows. Subtrees are not searched one by one, and margins are not adjusted:
neither is a sum.

Leaves that have no fit by sums, such as a classifier's linear ones, are those that gradient descent ends with. Pruning
would have to refit them. So they are not pruned, and their tree is grown no larger than it may stay.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..trees.leaf_fits import LeafFits, LeafModel
from ..trees.problem import Problem
from ..trees.pruning import limit_leaves, prune_on_held_out, without_small_leaves
from ..trees.splits import Splits
from .data.stream import Stream
from .data.table import Table
from .data.units import ScaledTree, bounds_for_new_data, make_result
from .descent.streamed import StreamedDescent
from .result import Candidate, FitResult
from .runner import TimeIsUp
from .search.oblique_moves import JOINT_LEVELS
from .search.search import Search, SearchOptions
from .search.streamed_growth import grow
from .teacher.screening import FEWER, MANY_COLUMNS, SAMPLE_ROWS, shortlist

# The top of the tree. Each of these trades time for loss.
_SEARCH_CELLS = 400_000  # of the sample on which it is searched
_MIN_SEARCH_ROWS = 4000
_SEARCH_STEPS = 250  # of each start there, if more levels will follow
_RANKING_ROWS = 100_000  # on which the proposed tops are compared
_LIMITED_CELLS = 10_000_000  # of the sample on which a tree of limited splits is searched
_N_STARTS = 3  # the best of them, which are annealed on all rows
_MIN_SHORTLIST_ROWS = 100  # fewer say too little about which columns matter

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
_TINY = 1e-300  # in place of a divisor of 0


class _Score(NamedTuple):
    leaves: LeafFits
    loss: float  # the mean over the rows
    occupied: np.ndarray  # (leaves,): which have rows


class _Best(NamedTuple):
    splits: Splits
    leaves: LeafFits
    loss: float
    start: int  # the number of the start that it comes from


class StreamedFit:
    """All ranks run the same steps on the same sums, and so hold the same tree.

    Attributes:
        stream: the rows that the tree is trained on.
        depth: the depth to grow to.
        shared_rng: gives the same numbers on all ranks.
        own_rng: this rank's, by which it samples its rows.
    """

    def __init__(
        self,
        table: Table,
        blank: Problem,
        options: SearchOptions,
        rng: np.random.Generator,
        device: torch.device | None,
    ) -> None:
        self.model = blank.model
        self.options = options
        self.device = device
        self.ranks = table.ranks
        self.runner = table.runner
        self.shared_rng = rng
        self.own_rng = rng.spawn(table.ranks.count)[table.ranks.index]
        self.stream = _training_rows(table, blank, options.regularize)
        self.depth = _depth_to_grow(options, blank, table.layout.n_rows)
        self.history: list[Candidate] = []
        self._best: _Best | None = None

    @property
    def has_tree(self) -> bool:
        return self._best is not None

    def run(self) -> None:
        """Limited splits are also searched on a sample. Only that search can put levels into sets."""
        blank = self.stream.blank
        searches_limited = blank.split_features is not None and self.model.fits_by_sums
        if not searches_limited or blank.categories is None:
            self._descend()
        if searches_limited:
            self._search_limited()

    def _search_limited(self) -> None:
        best = self._best_so_far()
        splits = limit_leaves(best.splits, self.stream, self.options.max_leaves)  # so that it can be compared
        scored = self._score(self.stream, splits)
        self._best = _Best(splits, scored.leaves, scored.loss, best.start)
        sample = self._own_sample(min(_RANKING_ROWS, _LIMITED_CELLS // self.stream.table.layout.cells_per_row))
        options = self.options._replace(depth=self.options.depth or self.depth)
        own_tree = self._search_sample(sample, options, Search.run_limited)
        for found in self.ranks.gather(own_tree):
            if found is not None:
                self._consider(_N_STARTS, found)

    def _descend(self) -> None:
        self._fit_top()
        if self.options.init is None and self.stream.blank.n_features > MANY_COLUMNS:
            self._try_fewer_columns()
        self.runner.advance(0.15)

        top = self._best_so_far()
        splits = top.splits
        for depth in reversed(range(self.depth, splits.depth, -_LEVELS_PER_ROUND)):
            splits = self._anneal(top.start, self._grown(splits, depth))
            # For the bar: the last round takes about half the time, and one a level higher two thirds of that.
            self.runner.advance(0.5 * 2 ** ((depth - self.depth) * 0.6))

    def result(self) -> FitResult:
        """The best tree so far, finished. The fit may go on."""
        splits, leaves = self._pruned(self._best_so_far())
        all_rows = replace(self.stream, part="all")
        bounds = bounds_for_new_data(all_rows, splits) if self.options.regularize else None
        result = make_result(all_rows.table, all_rows, ScaledTree(splits, leaves, bounds), self.history)
        return self.ranks.gather(result)[0]  # ranks on unlike processors may round differently

    def _best_so_far(self) -> _Best:
        """A single leaf, if there has been no other tree."""
        if self._best is None:
            self._consider(0, Splits.leaf(self.stream.blank.n_features))
        assert self._best is not None
        return self._best

    def _pruned(self, best: _Best) -> tuple[Splits, LeafFits]:
        """Cut down to `max_leaf_nodes`, and then to what the held-out rows support."""
        splits = best.splits
        leaves = best.leaves
        if self.options.max_leaves is not None and splits.n_leaves > self.options.max_leaves:
            splits = limit_leaves(splits, self.stream, self.options.max_leaves)
            leaves = self._fit_leaves(self.stream, splits)
        if self.stream.part == "training" and self.model.fits_by_sums:
            held_out = replace(self.stream, part="held out")
            if held_out.mass > 0:
                tolerance = _PRUNING_SHARE * best.loss + _PRUNING_FLOOR
                splits, leaves, _ = prune_on_held_out(splits, self.stream, held_out, tolerance)
        if self.options.min_leaf_rows > 1:
            splits = without_small_leaves(splits, replace(self.stream, part="all"), self.options.min_leaf_rows)
            leaves = self._fit_leaves(self.stream, splits)
        return splits, leaves

    def _fit_top(self) -> None:
        """Find the first levels, or take those of `init`."""
        init = self.options.init
        if init is not None:
            self._consider(0, init)
            if init.depth >= self.depth:  # else it is annealed once it has grown
                self._anneal(0, init)
            return
        leaf = Splits.leaf(self.stream.blank.n_features)
        self._consider(0, leaf)
        proposals = [self._grown(leaf, min(self.depth, JOINT_LEVELS)), *self._searched_tops()]
        sample = self.stream.sample(_RANKING_ROWS, self.own_rng)
        proposals.sort(key=lambda splits: self._score(sample, splits).loss)
        for start, splits in enumerate(proposals[:_N_STARTS]):
            self._consider(start, splits)
            self._anneal(start, splits)

    def _searched_tops(self) -> list[Splits]:
        """Each rank's best top for a sample of its own rows."""
        sample = self._own_sample(max(_SEARCH_CELLS // self.stream.table.layout.cells_per_row, _MIN_SEARCH_ROWS))
        if not self.model.fits_by_sums:  # the search would fit such leaves by iteration, for every candidate
            sample = replace(sample, model=LeafModel(self.model.loss, linear=False))
        options = self.options._replace(depth=min(self.depth, JOINT_LEVELS), max_leaves=None)

        def anneal_only(search: Search) -> None:
            search.anneal_starts(JOINT_LEVELS, options.starts, _SEARCH_STEPS, share=0.05)

        own_top = self._search_sample(
            sample, options, Search.run_oblique if self.depth <= JOINT_LEVELS else anneal_only
        )
        return [top for top in self.ranks.gather(own_top) if top is not None]

    def _search_sample(self, sample: Problem, options: SearchOptions, run: Callable[[Search], None]) -> Splits | None:
        """The tree that a search finds in the time that is left. None if the sample is too small for one."""
        if len(sample) < 2:
            return None
        search = Search(sample, options._replace(saved=False), self.runner, self.own_rng)
        with contextlib.suppress(TimeIsUp):  # all ranks stop together, at the stream's next check
            run(search)
        return search.result()

    def _own_sample(self, size: int) -> Problem:
        """At most so many of this rank's rows, in memory, with a mean weight of 1."""
        sample = self.stream.draw(min(size, len(self.stream.table.shard.x)), self.own_rng)
        if len(sample) == 0:
            return sample
        return replace(sample, weight=sample.weight / sample.weight.mean())

    def _try_fewer_columns(self) -> None:
        """Go on with the shortlisted columns, if the top of a tree does as well with them as with all."""
        blank = self.stream.blank
        columns = self._shortlisted_columns()
        if not 0 < len(columns) <= FEWER * blank.n_features:
            return
        narrow_blank = blank.narrowed(columns)
        narrow_fit = StreamedFit(
            self.stream.table.narrowed(columns), narrow_blank, self.options, self.shared_rng, self.device
        )
        narrow_fit._fit_top()
        narrow = narrow_fit._best_so_far()
        wide = self._best_so_far()

        # By fitting noise alone, each further weight lowers the training loss by about one row's share.
        further_weights = wide.splits.n_splits * (blank.n_features - len(columns))
        if narrow.loss <= wide.loss * (1 + further_weights / len(self.stream)):
            self.stream = narrow_fit.stream
            self.depth = narrow_fit.depth
            self._best = narrow
            self.history += narrow_fit.history

    def _shortlisted_columns(self) -> np.ndarray:
        """Those that seem to matter on a sample of any rank's rows."""
        own_columns = np.zeros(0, np.int64)
        sample = self._own_sample(SAMPLE_ROWS)
        if len(sample) >= _MIN_SHORTLIST_ROWS:
            with contextlib.suppress(TimeIsUp):  # all ranks stop together, at the check below
                own_columns = shortlist(sample, self.runner, self.own_rng)
        self.stream.check()
        return np.unique(np.concatenate(self.ranks.gather(own_columns)))

    def _grown(self, splits: Splits, depth: int) -> Splits:
        return grow(self.stream, splits, depth, self.shared_rng, self.own_rng)

    def _anneal(self, start: int, splits: Splits) -> Splits:
        """Train all splits together, and consider the tree that the last stage ends with."""
        alphas, steps = self._schedule(splits.depth)
        descent = StreamedDescent(self.stream, splits, self.own_rng, self.device)
        stages = list(descent.stages(alphas, steps, _batch_size(len(self.stream))))
        alpha, soft_loss = stages[-1]
        leaves = None if self.model.fits_by_sums else descent.leaves
        return self._consider(start, descent.splits, leaves, alpha, soft_loss)

    def _schedule(self, depth: int) -> tuple[Sequence[float], int]:
        """The α of each stage, and the number of steps in a stage, for a tree of this depth."""
        effort = max(self.options.effort, _MIN_EFFORT)
        if depth < self.depth:
            return self.options.alphas or _INTERIM_ALPHAS, math.ceil(effort * _INTERIM_STEPS)
        final_alphas = _FINAL_DEEP_ALPHAS if depth > JOINT_LEVELS else _FINAL_SHALLOW_ALPHAS
        return self.options.alphas or final_alphas, math.ceil(effort * _FINAL_STEPS)

    def _consider(
        self,
        start: int,
        splits: Splits,
        leaves: LeafFits | None = None,
        alpha: float = math.nan,
        soft_loss: float = math.nan,
    ) -> Splits:
        """Record the tree, and keep it if its exact loss is the least so far. Returns it without its empty leaves."""
        if not self.stream.blank.allows(splits):
            return splits
        scored = self._score(self.stream, splits, leaves)
        splits = splits.keep(scored.occupied)
        step = "start" if math.isnan(alpha) else "anneal"
        self.history.append(Candidate(start, alpha, soft_loss, scored.loss, step))
        if self._best is None or scored.loss < self._best.loss * (1 - _ROUNDING):
            self._best = _Best(splits, scored.leaves.take(np.flatnonzero(scored.occupied)), scored.loss, start)
            self.runner.improved()
        return splits

    def _score(self, rows: Stream, splits: Splits, leaves: LeafFits | None = None) -> _Score:
        """The leaves are fitted to the rows, unless they are given."""
        if leaves is None:
            leaves = self._fit_leaves(rows, splits)
        leaf_mass, summed_loss = rows.leaf_scores(splits, leaves)
        return _Score(leaves, float(summed_loss / max(leaf_mass.sum(), _TINY)), occupied=leaf_mass > 0)

    def _fit_leaves(self, rows: Stream, splits: Splits) -> LeafFits:
        return rows.fit_shrunk_leaves(splits, _SHRINKAGE if self.options.regularize else 0.0)


def _training_rows(table: Table, blank: Problem, regularize: bool) -> Stream:
    """All the rows; with `regularize`, all but those on which the tree will be pruned."""
    n_rows = table.layout.n_rows
    if not regularize or n_rows < _MIN_ROWS_TO_HOLD_OUT:
        return Stream(table, blank)
    one_in = max(n_rows // _ENOUGH_HELD_OUT_ROWS, _HOLD_OUT_ONE_IN)
    return Stream(table, blank, part="training", hold_out_one_in=one_in)


def _depth_to_grow(options: SearchOptions, blank: Problem, n_rows: int) -> int:
    can_prune = blank.model.fits_by_sums
    if options.depth is None:
        rows_per_leaf = _ROWS_PER_CONSTANT_LEAF
        if blank.model.linear:
            rows_per_leaf = _ROWS_PER_LEAF_COEFFICIENT * (blank.n_features + 1)
        supported = int(np.clip(np.log2(n_rows / rows_per_leaf), 1, _MAX_AUTO_DEPTH if can_prune else JOINT_LEVELS))
        options = options._replace(depth=max(supported, options.init.depth if options.init else 0))
    if can_prune or options.max_leaves is None:
        return options.grown_depth
    deepest_within_limit = options.max_leaves.bit_length() - 1
    return min(options.grown_depth, deepest_within_limit)


def _batch_size(n_rows: int) -> int:
    """Rows in a step: 8,192 at a million. It follows the table's size up to there, and its square root beyond."""
    return int(np.clip(min(n_rows / 122, 8.192 * n_rows**0.5), _MIN_BATCH_ROWS, _MAX_BATCH_ROWS))
