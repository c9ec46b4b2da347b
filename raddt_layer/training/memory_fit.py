"""The fit of a table that is small enough to be held in float64, and searched subtree by subtree."""

from typing import NamedTuple

import numpy as np

from ..trees.problem import Problem, ScaledTree
from ..trees.pruning import with_room_for_leaves
from ..trees.splits import Splits, widen
from .options import Options
from .result import FitResult, make_result
from .runner import TimeIsUp
from .search.search import Search
from .table import Table
from .teacher.student import finish_student
from .teacher.targets import TargetParts, WorkingProblem, targets_for_teacher
from .teacher.taught_rows import MIN_ROWS, TaughtRows

# The stopgap is the tree that a fit returns if it is stopped while its teacher learns. It must be quick, and small
# enough not to overfit: it gets a level for every so many doublings of the rows.
_STOPGAP_MAX_DEPTH = 4
_STOPGAP_STEPS = 100
_DOUBLINGS_PER_LEVEL = 2
_DOUBLINGS_PER_LINEAR_LEVEL = 5

_UNTAUGHT_SHRINKAGE = 1.0  # rows: the pull toward its parent on each leaf of a tree for new data that has no teacher


class _Attempt(NamedTuple):
    """A search, and what its rows are."""

    search: Search
    working: WorkingProblem | TargetParts | None  # what stands in for the user's targets, if anything
    taught: TaughtRows | None = None  # if a teacher labelled them


class MemoryFit:
    """A search on the user's `real` rows or, with `regularize`, on those and many more that a teacher labels."""

    def __init__(self, table: Table, options: Options, rng: np.random.Generator) -> None:
        self.table = table
        self.real = table.read(slice(None))
        self.options = options
        self.rng = rng
        self._untaught = self._without_teacher(self._least_depth() if options.regularize else options.depth, rng)
        self._taught: _Attempt | None = None

    @property
    def has_tree(self) -> bool:
        return bool(self._best.search.history) or self.options.init is not None

    def run(self) -> None:
        if not self.options.regularize or len(self.real) < MIN_ROWS:
            self._untaught.search.run()
            return
        if self.table.runner.is_watched and self.options.init is None:
            self._fit_stopgap()
        try:
            self._learn_from_teacher()
        except TimeIsUp:
            if not self.has_tree:  # nothing foretells a Ctrl-C. This late, the stopgap is only grown, and not trained
                self._fit_stopgap()
            raise

    def result(self) -> FitResult:
        """The best tree so far, finished. The search is left as it is, and may go on."""
        search, working, taught = self._best
        splits = search.result()
        tree = self._finish(splits, search.problem) if taught is None else finish_student(splits, taught, self.options)
        if working is not None:
            tree = working.restored(tree, taught)
        return make_result(self.table, self.real, tree, search.history)

    @property
    def _best(self) -> _Attempt:
        """The taught one, once it has a tree."""
        return self._taught if self._taught is not None and self._taught.search.history else self._untaught

    def _without_teacher(self, depth: int | None, rng: np.random.Generator) -> _Attempt:
        working = None if self.real.model.loss.is_direct else WorkingProblem(self.real)
        problem = self.real if working is None else working.problem
        return _Attempt(Search(problem, self.options._replace(depth=depth), self.table.runner, rng), working)

    def _least_depth(self) -> int:
        """That of the smallest tree that can tell the classes apart, or high from low: all that few rows support."""
        model = self.real.model
        n_groups = max(self.real.y.shape[1], 2) if model.loss.has_classes else 2
        return self.options.fitting_depth(0 if model.linear else (n_groups - 1).bit_length())

    def _fit_stopgap(self) -> None:
        doublings_per_level = _DOUBLINGS_PER_LINEAR_LEVEL if self.real.model.linear else _DOUBLINGS_PER_LEVEL
        depth = min(len(self.real).bit_length() // doublings_per_level, _STOPGAP_MAX_DEPTH)
        rng = np.random.default_rng(0)  # not the fit's own, so that the final tree is the same with or without this
        self._untaught = self._without_teacher(self.options.fitting_depth(depth), rng)
        self._untaught.search.run_briefly(_STOPGAP_STEPS)

    def _learn_from_teacher(self) -> None:
        options, runner = self.options, self.table.runner
        working = targets_for_teacher(self.real, options, runner, self.rng)
        taught = TaughtRows(self.real if working is None else working.problem, options, runner, self.rng)
        if options.init is not None:  # its coding only selects features
            options = options._replace(init=options.init._replace(weight=taught.coding.encode(options.init.weight)))
        if options.depth is None:
            options = options._replace(depth=options.fitting_depth(taught.depth))
        search = Search(taught.problem, options, runner, self.rng, taught.negligible_loss)
        self._taught = _Attempt(search, working, taught)
        search.run(quickly=True)

    def _finish(self, splits: Splits, rows: Problem) -> ScaledTree:
        """For a search without a teacher. The splits are moved away from the nearest rows, which keep their leaves."""
        splits = with_room_for_leaves(splits, rows, self.options.min_samples_leaf)
        leaf = splits.route(rows.x)
        if self.options.regularize:
            leaves, bounds = rows.fit_shrunk_leaves(splits, _UNTAUGHT_SHRINKAGE), rows.leaf_bounds(splits)
        else:
            leaves, bounds = rows.fit_leaves(leaf, splits.n_leaves), None
        if self.options.margins is not None:
            method = "midpoint" if rows.sparse else self.options.margins  # turning a split would fill in its zeros
            splits = widen(splits, rows.x, leaf, method)
        return ScaledTree(splits, leaves, bounds)
