"""The fit of a table that is small enough to be held in float64, and searched subtree by subtree."""

import numpy as np

from ..trees.widening import widen
from .data.problem import Problem
from .data.splits import Splits
from .data.table import Table
from .large_targets import TargetParts, excess_of
from .limited.search import search_for
from .result import FitResult
from .runner import TimeIsUp
from .search.pruning import with_room_for_leaves
from .search.search import Plan
from .student import finish_student
from .teacher.taught_rows import MIN_ROWS, TaughtRows
from .units import ScaledTree, bounds_for_new_data, make_result
from .working_problem import WorkingProblem, fit_pilot

# The stopgap is the tree that a fit returns if it is stopped while its teacher learns. It must be quick, and small
# enough not to overfit: it gets a level for every so many doublings of the rows.
_STOPGAP_MAX_DEPTH = 4
_STOPGAP_STEPS = 100
_DOUBLINGS_PER_LEVEL = 2
_DOUBLINGS_PER_LINEAR_LEVEL = 5

_UNTAUGHT_SHRINKAGE = 1.0  # rows: the pull toward its parent on each leaf of a tree for new data that has no teacher


class MemoryFit:
    """A search on the user's rows or, with `regularize`, on those and many more that a teacher labels.

    Attributes:
        real: the user's rows.
        search: the one that holds the best tree so far.
        taught: the rows of that search, if they come from a teacher.
        working: what stands for the user's rows in that search, if their loss is not a direct one, or a few of
            their targets are very large.
    """

    def __init__(self, table: Table, real: Problem, plan: Plan, rng: np.random.Generator) -> None:
        self.table = table
        self.real = real
        self.plan = plan
        self.rng = rng
        self._init_depth = 0 if plan.init is None else plan.init.depth
        self.working: WorkingProblem | TargetParts | None = None if real.model.loss.is_direct else WorkingProblem(real)
        untaught_plan = plan._replace(depth=self._least_depth()) if plan.regularize else plan
        self.search = search_for(self._rows_to_fit(self.working), untaught_plan, table.runner, rng)
        self.taught: TaughtRows | None = None

    @property
    def has_tree(self) -> bool:
        return bool(self.search.history) or self.plan.init is not None

    def run(self) -> None:
        if not self.plan.regularize or len(self.real) < MIN_ROWS:
            self.search.run()
            return
        if self.table.runner.is_watched and self.plan.init is None:
            self._fit_stopgap()
        try:
            self._learn_from_teacher()
        except TimeIsUp:
            if not self.has_tree:  # nothing foretells a Ctrl-C. This late, the stopgap is only grown, and not trained
                self._fit_stopgap()
            raise

    def result(self) -> FitResult:
        """The best tree so far, finished. The search is left as it is, and may go on."""
        splits = self.search.result()
        tree = self._finish(splits) if self.taught is None else finish_student(splits, self.taught, self.plan)
        if self.working is not None:
            tree = self.working.restored(tree, self.taught)
        return make_result(self.table, self.real, tree, self.search.history)

    def _rows_to_fit(self, working: WorkingProblem | TargetParts | None) -> Problem:
        return self.real if working is None else working.problem

    def _least_depth(self) -> int:
        """That of the smallest tree that can tell the classes apart, or high from low: all that few rows support."""
        model = self.real.model
        n_groups = max(self.real.y.shape[1], 2) if model.loss.has_classes else 2
        depth = 0 if model.linear else (n_groups - 1).bit_length()
        if self.plan.depth is not None:
            depth = min(depth, self.plan.depth)
        return max(depth, self._init_depth)

    def _fit_stopgap(self) -> None:
        doublings_per_level = _DOUBLINGS_PER_LINEAR_LEVEL if self.real.model.linear else _DOUBLINGS_PER_LEVEL
        depth = min(len(self.real).bit_length() // doublings_per_level, _STOPGAP_MAX_DEPTH)
        if self.plan.depth is not None:
            depth = min(depth, self.plan.depth)
        plan = self.plan._replace(depth=depth)
        rng = np.random.default_rng(0)  # not the fit's own, so that the final tree is the same with or without this
        self.search = search_for(self._rows_to_fit(self.working), plan, self.table.runner, rng)
        self.search.start(plan.grown_depth, starts=1, steps=_STOPGAP_STEPS, share=0.0)

    def _learn_from_teacher(self) -> None:
        plan = self.plan
        runner = self.table.runner
        working = self._working_rows_for_teacher()
        keep_levels = plan.init is not None or self.real.split_features is not None
        taught = TaughtRows(self._rows_to_fit(working), plan.effort, keep_levels, runner, self.rng)
        if plan.init is not None:  # its coding only selects features
            plan = plan._replace(init=plan.init._replace(weight=taught.coding.encode(plan.init.weight)))
        if plan.depth is None:
            plan = plan._replace(depth=max(taught.depth, self._init_depth))
        search = search_for(taught.problem, plan, runner, self.rng)

        def adopt() -> None:
            """Called once the new search has a tree."""
            self.search = search
            self.taught = taught
            self.working = working

        search.run_quickly(taught.negligible_loss, adopt)

    def _working_rows_for_teacher(self) -> WorkingProblem | TargetParts | None:
        real = self.real
        if not real.model.loss.is_direct:
            return WorkingProblem(real, fit_pilot(real, self.table.runner, self.rng))
        if real.model.loss.has_classes or not (excess := excess_of(real.y)).any():
            return None
        return TargetParts(real, excess, is_small=self.plan.max_leaves is not None or self.plan.depth is not None)

    def _finish(self, splits: Splits) -> ScaledTree:
        """For a search without a teacher. The splits are moved away from the nearest rows, which keep their leaves."""
        rows = self.search.problem
        splits = with_room_for_leaves(splits, rows, self.plan.min_leaf_rows)
        leaf = splits.route(rows.x)
        bounds = None
        if self.plan.regularize:
            leaves = rows.fit_shrunk_leaves(splits, _UNTAUGHT_SHRINKAGE)
            bounds = bounds_for_new_data(rows, splits)
        else:
            leaves = rows.fit_leaves(splits, leaf)
        if self.plan.margins is not None:
            method = "midpoint" if rows.sparse else self.plan.margins  # turning a split would fill in its zeros
            splits = Splits(splits.children, *widen(*splits, rows.x, leaf, method))
        return ScaledTree(splits, leaves, bounds)
