"""The fit of a large table, of one on several ranks, or on an accelerator.

The top of the tree comes from the usual search on a sample. From there the whole tree grows two levels at a time, and
is annealed and refitted by sums over all rows. Subtrees are not searched one by one, and margins are not adjusted:
neither is a sum.
"""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..trees.leaf_fits import LeafFits, LeafModel, center_sums
from .data.problem import Problem
from .data.splits import Splits
from .data.stream import Stream
from .data.table import Table
from .descent.streamed import StreamedDescent, can_whiten
from .result import Candidate, FitResult, make_result
from .runner import TimeIsUp
from .search.moves import HORIZON
from .search.pruning import limit_leaves, prune_on_held_out
from .search.search import Plan, Search
from .teacher.screening import FEWER, MANY_COLUMNS, SAMPLE_ROWS, shortlist

_SAMPLE_CELLS = 400_000  # of the rows on which the top is searched
_STARTS = 3  # that are annealed on all rows
_SKETCH = 8  # mixes of the outputs, by which new splits are aimed


class _Tree(NamedTuple):
    loss: float
    start: int
    splits: Splits
    leaves: LeafFits


class StreamedFit:
    def __init__(
        self, table: Table, blank: Problem, plan: Plan, rng: np.random.Generator, device: torch.device | None
    ) -> None:
        self.table, self.plan, self.device, self.history = table, plan, device, list[Candidate]()
        self.rng, self.own_rng = rng, rng.spawn(table.ranks.count)[table.ranks.index]
        self.logistic = blank.model.linear and blank.model.classify  # these leaves have no fit by sums
        held_out = max(table.n_rows // 100_000, 10) if plan.regularize and table.n_rows >= 100 else 0
        self.stream = Stream(table, blank, held_out)
        per_leaf = 30 * (blank.n_features + 1) if blank.model.linear else 100
        auto = int(np.clip(np.log2(table.n_rows / per_leaf), 1, HORIZON if self.logistic else 14))
        auto = max(auto, plan.init.depth if plan.init else 0)
        self.depth = (plan if plan.depth is not None else plan._replace(depth=auto)).grown_depth
        if self.logistic and plan.max_leaves:  # pruning would lose their slopes
            self.depth = min(self.depth, plan.max_leaves.bit_length() - 1)
        self.batch_size = int(np.clip(min(table.n_rows / 122, 8.192 * table.n_rows**0.5), 256, 32_768))
        self.best: _Tree | None = None

    def run(self) -> None:
        runner = self.table.runner
        self._start()
        if self.plan.init is None and self.stream.blank.n_features > MANY_COLUMNS:
            self._try_fewer_columns()
        runner.advance(0.15)
        assert self.best is not None
        index, splits = self.best.start, self.best.splits
        for depth in range(self.depth, splits.depth, -2)[::-1]:
            splits = self._anneal(index, self._grown(splits, depth))
            runner.advance(0.5 * 2 ** ((depth - self.depth) * 0.6))

    @property
    def has_tree(self) -> bool:
        return self.best is not None

    def result(self) -> FitResult:
        if self.best is None:
            self._consider(0, Splits.leaf(self.stream.blank.n_features))
        assert self.best is not None
        stream, (loss, _, splits, leaves), limit = self.stream, self.best, self.plan.max_leaves
        if limit is not None and len(splits.children) >= limit:
            splits = limit_leaves(splits, stream, limit)
            leaves = self._fitted(stream, splits)[0]
        if stream.held_out and not self.logistic and (aside := replace(stream, held_out=-stream.held_out)).mass:
            splits, leaves = prune_on_held_out(splits, stream, aside, 0.002 * loss + 1e-5)
        every = replace(stream, held_out=0)
        result = make_result(self.table, every, every, splits, leaves, slice(None), self.history, self.plan.regularize)
        return self.table.ranks.gather(result)[0]  # ranks on unlike processors may round differently

    def _start(self) -> None:
        plan = self.plan
        first = Splits.leaf(self.stream.blank.n_features) if plan.init is None else plan.init
        self._consider(0, first)
        if plan.init is None:
            proposals = [self._grown(first, min(self.depth, HORIZON)), *self._searched()]
            sample = self.stream.sample(100_000, self.own_rng)
            starts = sorted(proposals, key=lambda splits: self._fitted(sample, splits)[1])[:_STARTS]
        else:
            starts = [first]
        for index, start in enumerate(starts):
            self._consider(index, start)
            if plan.init is None or start.depth >= self.depth:
                self._anneal(index, start)

    def _try_fewer_columns(self) -> None:
        """Go on with the columns on any rank's shortlist, if the top of a tree does as well with them as with all."""
        table, blank, found = self.table, self.stream.blank, np.zeros(0, np.int64)
        if len(sample := self._own_sample(SAMPLE_ROWS)) >= 100:
            with contextlib.suppress(TimeIsUp):
                found = shortlist(sample, table.runner, self.own_rng)
        self.stream.check()
        columns = np.unique(np.concatenate(table.ranks.gather(found)))
        if not 0 < len(columns) <= FEWER * blank.n_features:
            return
        rival = StreamedFit(
            table.narrowed(columns), replace(blank, x=blank.x[:, columns]), self.plan, self.rng, self.device
        )
        rival._start()
        assert self.best is not None
        assert rival.best is not None
        spare_weights = len(self.best.splits.children) * (blank.n_features - len(columns))
        if rival.best.loss <= self.best.loss * (1 + spare_weights / table.n_rows):  # they gain that much from noise
            self.table, self.stream, self.depth, self.best = rival.table, rival.stream, rival.depth, rival.best
            self.history += rival.history

    def _own_sample(self, size: int) -> Problem:
        """At most so many of this rank's rows, in memory, with a mean weight of 1."""
        sample = self.stream.draw(min(size, len(self.table.shard.x)), self.own_rng)
        return replace(sample, weight=sample.weight / sample.weight.mean()) if len(sample) else sample

    def _searched(self) -> list[Splits]:
        """Each rank's best top for a sample of its own rows."""
        table, plan, found = self.table, self.plan, []
        if len(sample := self._own_sample(max(_SAMPLE_CELLS // (table.n_features + table.n_outputs), 4000))) > 1:
            sample = replace(sample, model=LeafModel(sample.model.loss, linear=False)) if self.logistic else sample
            top = plan._replace(depth=min(self.depth, HORIZON), max_leaves=None, saved=False)
            search = Search(sample, top, table.runner, self.own_rng)
            with contextlib.suppress(TimeIsUp):  # all ranks stop together, at the next check
                search.run() if self.depth <= HORIZON else search.start(HORIZON, plan.starts, 250, share=0.05)
            found.append(search.result())
        return [splits for proposals in table.ranks.gather(found) for splits in proposals]

    def _grown(self, splits: Splits, depth: int) -> Splits:
        """Each leaf above `depth` is cut through its centre, across the direction in which its target changes most."""
        blank = self.stream.blank
        width, n_outputs = blank.n_features, blank.y.shape[1]
        mix = np.eye(n_outputs) if n_outputs <= _SKETCH else self.rng.normal(size=(n_outputs, _SKETCH))
        for _ in range(depth):
            if not (shallow := splits.leaf_depths() < depth).any():
                break
            sample = self.stream.sample(max(200 * len(shallow), 20_000), self.own_rng)
            counts, centers, directions, varied = _aims(sample, splits, mix, can_whiten(sample, len(shallow)))
            if not (cut := shallow & varied & (counts > 1)).any():
                break
            # Noise parts the rows where the target has no slope; a linear leaf has taken that out already.
            noise = self.rng.normal(size=directions.shape) / width**0.5
            directions = directions + (0.3 if blank.model.linear or depth <= HORIZON else 1e-3) * noise
            splits = splits.cut(cut, directions[cut], np.einsum("ij,ij->i", directions, centers)[cut])
        return splits

    def _anneal(self, index: int, start: Splits) -> Splits:
        last, effort = start.depth >= self.depth, max(self.plan.effort, 0.1)
        alphas = self.plan.alphas or (
            (8.0, 25.0) if last and start.depth > HORIZON else (4.0, 16.0, 64.0) if last else (4.0, 12.0)
        )
        steps = math.ceil(effort * (350 if last else 150))
        descent = StreamedDescent(self.stream, start, self.own_rng, self.device)
        *_, (alpha, soft_loss) = descent.stages(alphas, steps, self.batch_size)
        return self._consider(index, descent.splits, alpha, soft_loss, descent.leaves if self.logistic else None)

    def _consider(
        self,
        start: int,
        splits: Splits,
        alpha: float = math.nan,
        soft_loss: float = math.nan,
        leaves: LeafFits | None = None,
    ) -> Splits:
        """Keep the tree if its exact loss is the least so far. Returns it without its empty leaves."""
        if not self.stream.blank.allows(splits):
            return splits
        leaves, loss, occupied = self._fitted(self.stream, splits, leaves)
        splits, leaves = splits.keep(occupied), leaves.take(np.flatnonzero(occupied))
        self.history.append(Candidate(start, alpha, soft_loss, loss, "start" if math.isnan(alpha) else "anneal"))
        if self.best is None or loss < self.best.loss * (1 - 1e-9):
            self.best = _Tree(loss, start, splits, leaves)
            self.table.runner.improved()
        return splits

    def _fitted(
        self, rows: Stream, splits: Splits, leaves: LeafFits | None = None
    ) -> tuple[LeafFits, float, np.ndarray]:
        """The leaves, their mean loss, and which have rows."""
        if leaves is None:
            shrinkage = 3.0 if self.plan.regularize else 0.0
            leaves = rows.fit_nodes(splits, shrinkage).take(slice(len(splits.children), None))
        mass, errors = rows.leaf_scores(splits, leaves)
        return leaves, float(errors.sum() / max(mass.sum(), 1e-300)), mass > 0


def _aims(rows: Stream, splits: Splits, mix: np.ndarray, whiten: bool) -> tuple[np.ndarray, ...]:
    """For each leaf: its rows' weight, their centre, the unit direction of its cut, and whether its targets differ."""
    from ..kernels.sums import leaf_sums

    n_leaves, k = len(splits.children) + 1, mix.shape[1]

    def sums_of(block: Problem) -> np.ndarray:
        both = np.hstack([block.y @ mix, block.x])
        squared = both.shape[1] if whiten else k
        return leaf_sums(both, squared, both[:, squared:], block.weight, splits.route(block.x), n_leaves)

    count, means, centered = center_sums(rows.total(sums_of))
    spread = centered / (count := count + 1e-9)
    slopes = cross = spread[:, :k, k:].mT
    if whiten:
        slopes = np.linalg.solve(spread[:, k:, k:] + (1e-3 + 3 / count) * np.eye(cross.shape[1]), cross)
    directions = (slopes @ np.linalg.eigh(cross.mT @ slopes)[1][:, :, -1:])[..., 0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-300)
    return count[:, 0, 0], means[:, 0, k:], directions, np.trace(spread[:, :k, :k], axis1=1, axis2=2) > 1e-9
