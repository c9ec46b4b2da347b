"""The fit of a table that is small enough to be held in float64, and searched subtree by subtree."""

import numpy as np

from ..trees.widening import widen
from .data.problem import Problem
from .data.splits import Splits
from .data.table import Table
from .result import FitResult, make_result
from .search.pruning import prune_on_held_out
from .search.search import Plan, Search
from .teacher import taught_rows as teaching


class MemoryFit:
    def __init__(self, table: Table, real: Problem, plan: Plan, rng: np.random.Generator) -> None:
        self.table, self.real, self.plan, self.rng = table, real, plan, rng
        # The smallest tree that can tell the classes apart, or high from low: all that a few rows can support.
        least = 0 if real.model.linear else max(real.y.shape[1] * real.model.classify - 1, 1).bit_length()
        least = max(least if plan.depth is None else min(least, plan.depth), plan.init.depth if plan.init else 0)
        self.search = Search(real, plan._replace(depth=least) if plan.regularize else plan, table.runner, rng)
        self.lesson: teaching.TaughtRows | None = None

    def run(self) -> None:
        plan, runner = self.plan, self.table.runner
        if not plan.regularize or len(self.real) < teaching.MIN_ROWS:
            self.search.run()
            return
        if runner.is_watched and plan.init is None:  # the teacher takes a while, so have a modest tree at hand
            depth = min(
                len(self.real).bit_length() // (5 if self.real.model.linear else 2),
                4,
                4 if plan.depth is None else plan.depth,
            )
            self.search = Search(self.real, plan._replace(depth=depth), runner, np.random.default_rng(0))
            self.search.start(self.search.root.depth, 1, 100, share=0.0)
        lesson = teaching.TaughtRows(self.real, plan.effort, runner, self.rng)
        init = plan.init and plan.init._replace(weight=plan.init.weight.take(lesson.columns, axis=1))
        depth = plan.depth if plan.depth is not None else max(lesson.depth, init.depth if init else 0)
        search = Search(lesson.problem, plan._replace(depth=depth, init=init), runner, self.rng)

        def adopt() -> None:
            self.search, self.lesson = search, lesson

        search.run_quickly(lesson.negligible_loss, adopt)

    @property
    def has_tree(self) -> bool:
        return bool(self.search.history) or self.plan.init is not None

    def result(self) -> FitResult:
        real, lesson, problem, splits = self.real, self.lesson, self.search.problem, self.search.result()
        if lesson is not None:
            splits, leaves = prune_on_held_out(splits, problem, lesson.held_out, lesson.tolerance)
            real = problem.subset(np.arange(len(real)))  # a lesson starts with the real rows
        elif self.plan.regularize:
            leaves = problem.fit_nodes(splits, 1.0).take(slice(len(splits.children), None))
        else:
            leaves = problem.fit_leaves(splits, splits.route(problem.x))
        if (margins := self.plan.margins) is not None:
            widened = widen(*splits, problem.x, splits.route(problem.x), "midpoint" if problem.sparse else margins)
            splits = Splits(splits.children, *widened)
        columns = slice(None) if lesson is None else lesson.columns
        return make_result(
            self.table, real, problem, splits, leaves, columns, self.search.history, self.plan.regularize
        )
