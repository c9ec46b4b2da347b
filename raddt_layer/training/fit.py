"""fit_tree: from a table to a frozen tree."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from .. import checks
from ..leaf_fits import LeafModel
from ..margin import widen
from . import teaching
from .nodes import Splits
from .problem import Problem
from .result import FitResult
from .runner import Runner
from .search import Plan, Search
from .table import Table


def fit_tree(
    X: Any,
    y: Any,
    *,
    depth: int | Literal["auto"],
    leaves: str = "constant",
    task: str = "regression",
    seed: int | None = None,
    sample_weight: Any = None,
    feature_names: Sequence[str] | None = None,
    regularize: bool = False,
    effort: float = 1.0,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    max_leaf_nodes: int | None = None,
    l1: float = 0.0,
    starts: int = 6,
    alphas: Sequence[float] | None = None,
    margins: str | None = "midpoint",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> FitResult:
    """Fit one hard oblique tree: by default, that of least training loss up to the given depth.

    Args:
        X: (rows, features): an array, tensor or DataFrame of finite numbers, in any units.
        y: (rows,) or (rows, outputs). For classification: class indices, text labels, or probabilities.
        depth: at most 24; with `regularize`, also "auto". Leaves that no row reaches are removed.
        leaves: "constant" or "linear".
        task: "regression" (squared error) or "classification" (cross-entropy).
        seed: the same seed gives the same tree. No global random state is used.
        sample_weight: (rows,). Only the ratios matter, and rows of weight 0 count for nothing.
        feature_names: by default a DataFrame's column names.
        regularize: aim at new data. Irrelevant columns are dropped, an average of soft trees teaches the tree, and its
            size is chosen on held-out rows. The scikit-learn estimators do this.
        effort: trades time for loss, roughly in proportion. 0 is the paper's algorithm, with no structure search.
        max_features_per_split, max_features_per_leaf: the most columns that a split, or a linear leaf, may use. The
            other weights are exactly 0.
        max_leaf_nodes: the most leaves that the tree may have.
        l1: a penalty on the absolute weights of the splits, which have unit norm on standardised columns, relative to
            the target's variance. Try 1e-2.
        starts: the number of trees to start from. The first is grown greedily.
        alphas: α of each stage of a start. By default five values up to 128, for whitened features.
        margins: "midpoint", "svm" or None: how the splits of each start and of the result are moved away from the
            nearest rows. See `adjust_margins`. Sparse splits are not turned.
        n_jobs: the number of threads, or -1 for one per core. The tree does not depend on it.
        progress: whether to show a bar. By default it appears once the fit has taken three seconds.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FitResult` so far as its attribute `result`.

    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> result = fit_tree(X, X[:, 0] > X[:, 1], depth=1, task="classification", seed=0)
    >>> result.tree.predict([[1.0, 0.0], [0.0, 1.0]]).argmax(axis=1)
    array([1, 0])
    """
    linear = checks.choice("leaves", leaves, checks.LEAF_KINDS) == "linear"
    classify = checks.choice("task", task, checks.TASKS) == "classification"
    auto = checks.choice("regularize", regularize, (True, False)) and isinstance(depth, str) and depth == "auto"
    if isinstance(depth, str) and not auto:
        raise ValueError(f"depth must be an integer, or 'auto' with regularize=True, got {depth!r}")
    plan = Plan(
        depth=0 if auto else checks.complete_depth(depth, 8),
        max_leaves=_limit("max_leaf_nodes", max_leaf_nodes),
        effort=checks.positive("effort", effort, or_zero=True),
        starts=checks.integer("starts", starts, 1),
        alphas=_alphas(alphas),
        margins=checks.choice("margins", margins, ("midpoint", "svm", None)),
    )
    model = LeafModel(linear, classify, _limit("max_features_per_leaf", max_features_per_leaf) if linear else None)
    sparsity = checks.positive("l1", l1, or_zero=True), _limit("max_features_per_split", max_features_per_split)
    rng = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0))
    n_jobs = (os.cpu_count() or 1) if n_jobs == -1 else checks.integer("n_jobs, unless it is -1,", n_jobs, 1)
    checks.choice("progress", progress, (True, False, None))
    table = Table(X, y, sample_weight, task, feature_names, regularize)
    problem = Problem(table.x, table.y, table.weight, model, *sparsity)

    runner = Runner(n_jobs, progress)
    search, lesson = Search(problem, plan, runner, rng), None
    try:
        with runner:
            if not regularize:
                search.run()
            elif len(problem) < teaching.MIN_ROWS:
                # The smallest tree that can tell the classes apart, or high from low.
                least = 0 if linear else max(problem.y.shape[1] * classify - 1, 1).bit_length()
                search = Search(problem, plan._replace(depth=least if auto else min(least, plan.depth)), runner, rng)
                search.run()
            else:
                taught = teaching.Lesson(problem, plan.effort, runner, rng)
                plan = plan._replace(depth=taught.depth if auto else plan.depth)
                search, lesson = Search(taught.problem, plan, runner, rng), taught
                search.run_quickly(taught.negligible_loss)
        return _result(table, problem, search, lesson, regularize)
    except KeyboardInterrupt as interrupt:
        interrupt.result = _result(table, problem, search, lesson, regularize)  # type: ignore[attr-defined]
        raise


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else checks.integer(f"{name}, unless it is None,", value, 1)


def _alphas(alphas: Any) -> list[float] | None:
    if alphas is None:
        return None
    if not isinstance(alphas, Iterable) or not (values := [checks.alpha("each of alphas", value) for value in alphas]):
        raise ValueError(f"alphas must be a sequence of at least one positive number, got {alphas!r}")
    return values


def _result(table: Table, real: Problem, search: Search, lesson: teaching.Lesson | None, regularize: bool) -> FitResult:
    problem, splits, margins = search.problem, search.result(), search.plan.margins
    if lesson is not None:
        splits, fits = lesson.prune(splits)
    elif regularize:
        fits = problem.fit_nodes(splits, splits.route(problem.x), 1.0).take(slice(len(splits.children), None))
    else:
        fits = problem.fit_leaves(splits, splits.route(problem.x))
    leaf, columns = splits.route(problem.x), np.arange(real.n_features) if lesson is None else lesson.columns
    if margins is not None:
        splits = Splits(splits.children, *widen(*splits, problem.x, leaf, "midpoint" if problem.sparse else margins))
    bounded = regularize and problem.model.linear and not problem.model.classify
    bounds = teaching.leaf_bounds(problem, leaf, len(fits.bias)) if bounded else None

    x, leaf = problem.x[: len(real)], leaf[: len(real)]  # a lesson starts with the real rows
    outputs = fits(x, leaf) if bounds is None else fits(x, leaf).clip(bounds[0, leaf], bounds[1, leaf])
    history = tuple(
        replace(c, soft_loss=table.scaled_back(c.soft_loss), exact_loss=table.scaled_back(c.exact_loss))
        for c in search.history
    )
    loss = np.sum(real.row_losses(outputs)) / real.weight.sum() if table.classify else table.mean_squared_error(outputs)
    return FitResult(table.freeze(splits, fits, bounds, columns, leaf), float(loss), history)
