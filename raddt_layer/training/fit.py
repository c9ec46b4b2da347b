"""fit_tree: from a table to a frozen tree."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import checks
from ..margin import widen
from .nodes import Splits
from .result import Candidate, FitResult
from .runner import Runner
from .search import Plan, Search
from .table import Table


def fit_tree(
    X: Any,
    y: Any,
    *,
    depth: int,
    leaves: str = "constant",
    task: str = "regression",
    seed: int | None = None,
    sample_weight: Any = None,
    feature_names: Sequence[str] | None = None,
    l1: float = 0.0,
    starts: int = 6,
    alphas: Sequence[float] | None = None,
    margins: str | None = "midpoint",
    progress: bool | None = None,
) -> FitResult:
    """Fit the hard oblique tree of least training loss, up to the given depth.

    Args:
        X: (rows, features): an array, tensor or DataFrame of finite numbers, in any units.
        y: (rows,) or (rows, outputs). For classification: class indices, text labels, or probabilities.
        depth: at most 24. Leaves that no row reaches are removed, so the tree may be smaller.
        leaves: "constant" or "linear".
        task: "regression" (squared error) or "classification" (cross-entropy).
        seed: the same seed gives the same tree. No global random state is used.
        sample_weight: (rows,). Only the ratios matter, and rows of weight 0 count for nothing.
        feature_names: by default a DataFrame's column names.
        l1: a penalty on the absolute weights of the splits, which have unit norm on standardised columns, relative to
            the target's variance. Try 1e-3.
        starts: the number of trees to start from. The first is grown greedily.
        alphas: α of each stage. By default five values up to 128, for whitened features.
        margins: "midpoint", "svm" or None: how the splits of each start and of the result are moved away from the
            nearest rows. See `adjust_margins`.
        progress: whether to show a bar. By default it appears once the fit has taken three seconds.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FitResult` so far as its attribute `result`.

    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> result = fit_tree(X, X[:, 0] > X[:, 1], depth=1, task="classification", seed=0)
    >>> result.tree.predict([[1.0, 0.0], [0.0, 1.0]]).argmax(axis=1)
    array([1, 0])
    """
    linear = checks.choice("leaves", leaves, checks.LEAF_KINDS) == "linear"
    checks.choice("task", task, checks.TASKS)
    checks.choice("progress", progress, (True, False, None))
    rng = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0))
    plan = Plan(
        checks.integer("starts", starts, 1),
        _alphas(alphas),
        checks.choice("margins", margins, ("midpoint", "svm", None)),
    )
    depth = checks.complete_depth(depth, 8)
    table = Table(X, y, sample_weight, task, feature_names)
    problem = table.problem(linear=linear, l1=checks.positive("l1", l1, or_zero=True))
    problem.check_memory(depth)

    runner = Runner(1, progress)
    search = Search(problem, depth, plan, runner)
    try:
        with runner:
            search.run(rng)
        return _result(table, search)
    except KeyboardInterrupt as interrupt:
        interrupt.result = _result(table, search)  # type: ignore[attr-defined]
        raise


def _alphas(alphas: Any) -> list[float] | None:
    if alphas is None:
        return None
    if not isinstance(alphas, Iterable) or not (values := [checks.alpha("each of alphas", value) for value in alphas]):
        raise ValueError(f"alphas must be a sequence of at least one positive number, got {alphas!r}")
    return values


def _result(table: Table, search: Search) -> FitResult:
    problem = search.problem
    splits = search.root.flatten(problem.n_features).occupied(problem.x)
    leaf = splits.route(problem.x)
    if search.plan.margins is not None:
        splits = Splits(splits.children, *widen(*splits, problem.x, leaf, search.plan.margins))
    leaves = problem.fit_leaves(splits, leaf)
    loss = problem.row_losses(problem.outputs(leaves, leaf)).sum() / problem.weight.sum()
    history = tuple(
        Candidate(start, alpha, table.user_loss(soft), table.user_loss(float(exact)), step)
        for start, alpha, soft, exact, step in search.trials
    )
    return FitResult(table.freeze(splits, leaves), table.user_loss(float(loss)), history)
