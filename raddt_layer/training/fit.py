"""fit_tree: from a table to a frozen tree."""

import contextlib
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from .. import checks, losses
from ..frozen.tree import FrozenTree
from ..ranks import Ranks
from ..trees.leaf_fits import LeafModel
from .checkpoint import Checkpoint
from .data.problem import Problem
from .data.shard import Shard
from .data.table import Table
from .memory_fit import MemoryFit
from .result import FitResult
from .runner import Runner, TimeIsUp
from .search.search import Plan
from .streamed_fit import StreamedFit
from .teacher.screening import MAX_COLUMNS

_LARGE_ROWS = 100_000
_LARGE_CELLS = 10_000_000
_MAX_EFFORT = 1000
_MAX_STARTS = 10_000
_MAX_ALPHAS = 1000
_MAX_THREADS_PER_CORE = 4  # more would only take memory, and delay a stop


@contextlib.contextmanager
def _interrupts_have_a_result() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        vars(interrupt).setdefault("result", None)
        raise


@_interrupts_have_a_result()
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
    init: FrozenTree | None = None,
    max_seconds: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    n_jobs: int = 1,
    device: torch.device | str | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Fit one hard oblique tree: by default, that of least training loss up to the given depth.

    Args:
        X: (rows, features): an array, memory map, tensor or DataFrame of finite numbers, in any units. From
            100,000 rows on it is read in blocks, and not copied.
        y: (rows,) or (rows, outputs). For classification: class indices, text labels, or probabilities.
        depth: at most 24; with `regularize`, also "auto". Leaves that no row reaches are removed.
        leaves: "constant" or "linear".
        task: "regression" (squared error) or "classification" (cross-entropy).
        seed: the same seed gives the same tree. No global random state is used.
        sample_weight: (rows,). Only the ratios matter, and rows of weight 0 count for nothing.
        feature_names: by default a DataFrame's column names.
        regularize: aim at new data. Irrelevant columns are dropped, an average of soft trees teaches the tree, and its
            size is chosen on held-out rows. The scikit-learn estimators do this.
        effort: trades time for loss, roughly in proportion; at most 1,000. 0 is the paper's algorithm, with no
            structure search.
        max_features_per_split, max_features_per_leaf: the most columns that a split, or a linear leaf, may use. The
            other weights are exactly 0.
        max_leaf_nodes: the most leaves that the tree may have.
        l1: a penalty on the absolute weights of the splits, which have unit norm on standardised columns, relative to
            the target's variance. Try 1e-2.
        starts: the number of trees to start from, at most 10,000. The first is grown greedily.
        alphas: α of each stage of a start, at most 1,000. By default five values up to 128, for whitened features.
        margins: "midpoint", "svm" or None: how the splits of each start and of the result are moved away from the
            nearest rows. See `adjust_margins`. Sparse splits are not turned.
        init: a tree to go on from, in place of the starts. Its leaves are fitted anew.
        max_seconds: stop then, and return the best tree so far. Finishing that takes a few passes over the rows.
        checkpoint: a path at which the best tree so far is kept, as tree JSON. The file is always whole. One that
            exists is replaced only if it holds `init`. If a write fails, the fit warns and goes on.
        n_jobs: the number of threads, or -1 for one per core. The tree does not depend on it.
        device: an accelerator, such as "cuda", for the gradients. All else runs on the CPU.
        distributed: whether X and y are this rank's shard of a table. All ranks must then make the call, and all get
            the same tree. By default so under `torchrun`, or if `torch.distributed` is initialised.
        progress: whether to show a bar. By default it appears on a terminal or in a notebook, after three seconds.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FitResult` so far as its attribute `result`, and that tree in
            the checkpoint. It is None before the first tree.

    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> result = fit_tree(X, X[:, 0] > X[:, 1], depth=1, task="classification", seed=0)
    >>> result.tree.predict([[1.0, 0.0], [0.0, 1.0]]).argmax(axis=1)
    array([1, 0])
    """
    accelerator = _accelerator(device)
    ranks = Ranks.of_job(checks.choice("distributed", distributed, (True, False, None)), accelerator)
    with ranks.failing_together():
        linear = checks.choice("leaves", leaves, checks.LEAF_KINDS) == "linear"
        classify = losses.for_task(task).has_classes
        auto = checks.choice("regularize", regularize, (True, False)) and isinstance(depth, str) and depth == "auto"
        if isinstance(depth, str) and not auto:
            raise ValueError(f"depth must be an integer, or 'auto' with regularize=True, got {depth!r}")
        plan = Plan(
            depth=None if auto else checks.complete_depth(depth, 8),
            max_leaves=_limit("max_leaf_nodes", max_leaf_nodes),
            effort=_effort(effort),
            starts=checks.integer("starts", starts, 1, _MAX_STARTS),
            alphas=_alphas(alphas),
            margins=checks.choice("margins", margins, ("midpoint", "svm", None)),
            regularize=regularize,
        )
        model = LeafModel(
            losses.for_task(task), linear, _limit("max_features_per_leaf", max_features_per_leaf) if linear else None
        )
        sparsity = checks.positive("l1", l1, or_zero=True), _limit("max_features_per_split", max_features_per_split)
        entropy = np.random.SeedSequence(None if seed is None else checks.integer("seed", seed, 0)).entropy
        n_cores = os.cpu_count() or 1
        n_jobs = n_cores if n_jobs == -1 else checks.integer("n_jobs, unless it is -1,", n_jobs, 1)
        n_jobs = min(n_jobs, _MAX_THREADS_PER_CORE * n_cores)
        seconds = np.inf if max_seconds is None else checks.positive("max_seconds", max_seconds)
        checks.choice("progress", progress, (True, False, None))
        saver = None if checkpoint is None else Checkpoint(checkpoint, ranks, init, linear)
        shard = Shard(X, y, sample_weight, classify, feature_names, ranks.count == 1)
    ranks.agree(
        {"depth": depth, "leaves": leaves, "task": task, "max_leaf_nodes": max_leaf_nodes, "l1": l1, "init": init}
        | {name: getattr(plan, name) for name in ("effort", "starts", "alphas", "margins", "regularize")}
        | {"max_features_per_split": max_features_per_split, "max_features_per_leaf": max_features_per_leaf}
        | {"whether checkpoint is given": saver is not None}
    )
    rng = np.random.default_rng(ranks.gather(entropy)[0])

    with Runner(n_jobs, progress if ranks.index == 0 else False, seconds) as runner:
        table = Table(shard, classify, ranks, runner)
        cells, factor = table.n_rows * (table.n_features + table.n_outputs), 2 if regularize else 1
        large = table.n_rows >= factor * _LARGE_ROWS or (cells >= factor * _LARGE_CELLS and table.n_rows >= 20_000)
        streamed = large or ranks.count > 1 or accelerator is not None
        _check_memory(table, plan, linear or sparsity[1] is not None, streamed)
        table.measure(regularize)
        problem = Problem(*table.read(slice(0) if streamed else slice(None)), model, *sparsity)
        if init is not None:
            plan = plan._replace(init=table.start_from(init, plan.depth))
            if not problem.allows(table.start_from(init, None)):
                raise ValueError(f"init must keep to max_features_per_split={sparsity[1]}, got a split with more")
        fit = StreamedFit(table, problem, plan, rng, accelerator) if streamed else MemoryFit(table, problem, plan, rng)
        return _run(fit, runner, ranks, saver)


def _run(fit: MemoryFit | StreamedFit, runner: Runner, ranks: Ranks, saver: Checkpoint | None) -> FitResult:
    """However the fit ends, the runner and the checkpoint hold the same tree."""

    def keep() -> FitResult:
        runner.result = fit.result()
        if saver is not None:
            saver.save(runner.result.tree)
        return runner.result

    runner.on_improvement = None if saver is None else saver.watch(keep)
    runner.defer_interrupts()
    try:
        with contextlib.suppress(TimeIsUp):
            fit.run()
        runner.on_improvement = None
        if runner.time_is_up:
            runner.settle()
        if runner.interrupted and not fit.has_tree:
            raise KeyboardInterrupt
        result = keep()
    except KeyboardInterrupt:
        # A user who insists does not wait for another result, and other ranks, which it needs, may be anywhere.
        if fit.has_tree and not runner.interrupted and ranks.count == 1:
            runner.settle()
            keep()
        elif saver is not None and runner.result is not None:
            saver.save(runner.result.tree)
        raise
    if any(ranks.gather(runner.interrupted)):
        runner.interrupted = True
    if saver is not None and saver.failure is not None:
        warning = RuntimeWarning(f"save the fit's tree yourself, as {saver.failure}")
        warning.result = result  # type: ignore[attr-defined]  # for where warnings are set to raise
        warnings.warn(warning, stacklevel=4)
    return result


def _accelerator(device: Any) -> torch.device | None:
    try:
        found = torch.device("cpu" if device is None else device)
        torch.ones(1, device=found).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device must be one that torch can use here, such as 'cpu', got {device!r}: {error}"
        ) from None
    return None if found.type == "cpu" else found


def _check_memory(table: Table, plan: Plan, squared: bool, streamed: bool) -> None:
    """With `squared`, each node holds sums of products of the features."""
    n_features = min(table.n_features, MAX_COLUMNS) if plan.regularize and not streamed else table.n_features
    depth, width = 8 if plan.depth is None else plan.grown_depth, n_features * squared + 1
    per_leaf = 8 * (8 * n_features + 6 * width * (width + table.n_outputs))
    rows = 0 if streamed else 32 * table.n_rows * (table.n_features + table.n_outputs)
    leaves = min(2**depth, table.n_rows // (1 if plan.depth else width) + 1)
    what = f"a fit of depth={plan.depth or 'auto'} on {table.n_features:,} features and {table.n_outputs:,} outputs"
    checks.fits_in_memory(what, leaves * per_leaf + 32 * n_features**2 + rows)


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else checks.integer(f"{name}, unless it is None,", value, 1)


def _effort(effort: Any) -> float:
    if checks.positive("effort", effort, or_zero=True) > _MAX_EFFORT:
        raise ValueError(f"effort must be at most {_MAX_EFFORT:,}, got {effort!r}")
    return float(effort)


def _alphas(alphas: Any) -> list[float] | None:
    if alphas is None:
        return None
    given = islice(alphas, _MAX_ALPHAS + 1) if isinstance(alphas, Iterable) else ()
    values = [checks.alpha("each of alphas", value) for value in given]
    if not 1 <= len(values) <= _MAX_ALPHAS:
        raise ValueError(
            f"alphas must be a sequence of at least one positive number, and at most {_MAX_ALPHAS:,}, "
            f"got {reprlib.repr(alphas)}"
        )
    return values
