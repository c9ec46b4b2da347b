"""`fit_tree`: from a table to a frozen tree."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from .. import checks
from ..frozen.tree import FrozenTree, check_frozen
from ..ranks import Ranks
from . import options as checked
from .options import Options
from .result import FitResult
from .runner import Checkpoint, Runner, TimeIsUp
from .shard import Layout, Shard
from .table import Table

# From so many rows or cells on, a search of each subtree takes too long, and the table is streamed.
_LARGE_ROWS = 100_000
_LARGE_CELLS = 10_000_000
_MIN_STREAMED_ROWS = 20_000  # a table with fewer stays in memory, however wide it is
_TEACHER_ALLOWANCE = 2  # only a fit in memory has a teacher, so with `regularize` a table may be this much larger

_ASSUMED_AUTO_DEPTH = 8  # for the estimate of memory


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
    feature_levels: Sequence[Sequence[str] | None] | None = None,
    regularize: bool = False,
    effort: float = 1.0,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    max_leaf_nodes: int | None = None,
    min_samples_leaf: int | None = None,
    loss: str | None = None,
    quantile: float | None = None,
    l1: float = 0.0,
    starts: int = 6,
    alphas: Sequence[float] | None = None,
    margins: str | None = "midpoint",
    init: FrozenTree | None = None,
    max_seconds: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    n_jobs: int | None = None,
    device: torch.device | str | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Fit one hard oblique tree: by default, that of least training loss up to the given depth.

    Args:
        X: (rows, features): an array, memory map, tensor or DataFrame of finite numbers, in any units. A large one
            is read in blocks, and not copied.
        y: (rows,) or (rows, outputs). For classification: class indices, text labels, or probabilities.
        depth: at most 24; with `regularize`, also "auto". Leaves that no row reaches are removed.
        leaves: "constant" or "linear".
        task: "regression" (squared error) or "classification" (cross-entropy).
        seed: the same seed gives the same tree. No global random state is used.
        sample_weight: (rows,). Only the ratios matter, and rows of weight 0 count for nothing.
        feature_names: by default a DataFrame's column names.
        feature_levels: for each feature None, or the texts (column, level) if it is 1 where a categorical column has
            that level, and else 0. The limits then count such a column once, and rules name sets of its levels.
        regularize: aim at new data, as the scikit-learn estimators do. Irrelevant columns are dropped, the tree
            imitates an ensemble, its *teacher*, and its size is chosen on held-out rows.
        effort: trades time for loss, roughly in proportion; at most 1,000. 0 is the paper's algorithm, with no
            structure search. With `regularize`, the rows that the teacher labels stop growing at 720,000, or at about
            50 million cells.
        max_features_per_split, max_features_per_leaf: the most columns that a split, or a linear leaf, may use. The
            other weights are exactly 0. Such a split tests a categorical column by one set of its levels. The search
            then makes other moves, and `starts` and `alphas` count only for a tree of over 64 leaves.
        max_leaf_nodes: the most leaves that the tree may have.
        min_samples_leaf: the fewest rows that a leaf may have. After the search, splits are moved or removed for that.
            By default 1, but with `regularize` and no other limit, a leaf may stay that only the teacher's rows reach.
        loss: for regression with `regularize`: "squared_error", which is the default, "absolute_error", "quantile",
            "poisson" or "gamma". The last two predict a positive mean. Only the first can be streamed.
        quantile: between 0 and 1, for `loss="quantile"`.
        l1: a penalty on the absolute weights of the splits, which have unit norm on standardised columns, relative to
            the target's variance. Try 1e-2.
        starts: the number of trees to start from, at most 10,000. The first is grown greedily.
        alphas: the sharpness α of the soft tree in each stage of gradient descent, for at most 1,000 stages. By
            default there are five values up to 128. They refer to whitened features.
        margins: "midpoint", "svm" or None: how the splits of each start and of the result are moved away from the
            nearest rows. See `adjust_margins`. Sparse splits are not turned.
        init: a tree to go on from, in place of the starts. It must have the data's features and outputs, and at most
            `depth` levels. Its leaves are fitted anew.
        max_seconds: stop then, and return the best tree so far. Finishing that takes a few passes over the rows.
        checkpoint: a path at which the best tree so far is kept, as tree JSON. The file is always whole. One that
            exists is replaced only if it holds `init`. If a write fails, the fit warns and goes on.
        n_jobs: the number of threads. None means one, and -1 one per core. At most four per core are started. The tree
            does not depend on it.
        device: an accelerator, such as "cuda", for the gradients. All else runs on the CPU.
        distributed: whether X and y are this rank's shard of a table. All ranks must then make the call, and all get
            the same tree. By default so under `torchrun`, or if `torch.distributed` is initialised.
        progress: whether to show a bar. By default it appears on a terminal or in a notebook, after three seconds.

    Returns:
        A `FitResult`, whose `tree` is the `FrozenTree`.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FitResult` so far as its attribute `result`, and that tree in
            the checkpoint. It is None before the first tree.

    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> result = fit_tree(X, X[:, 0] > X[:, 1], depth=1, task="classification", seed=0)
    >>> result.tree.predict([[1.0, 0.0], [0.0, 1.0]]).argmax(axis=1)
    array([1, 0])
    """
    runner = None
    try:
        accelerator = _accelerator(device)
        ranks = Ranks.of_job(checks.choice("distributed", distributed, (True, False, None)), accelerator)
        must_stream = ranks.count > 1 or accelerator is not None
        with ranks.failing_together():
            linear = checks.choice("leaves", leaves, checks.LEAF_KINDS) == "linear"
            options = Options(
                linear=linear,
                regularize=checks.choice("regularize", regularize, (True, False)),
                loss=checked.loss(task, loss, quantile, regularize),
                depth=checked.depth(depth, regularize),
                effort=checks.positive("effort", effort, or_zero=True, at_most=checked.MAX_EFFORT),
                max_features_per_split=checks.limit("max_features_per_split", max_features_per_split),
                max_features_per_leaf=checks.limit("max_features_per_leaf", max_features_per_leaf if linear else None),
                max_leaf_nodes=checks.limit("max_leaf_nodes", max_leaf_nodes),
                min_samples_leaf=checks.limit("min_samples_leaf", min_samples_leaf) or 0,
                l1=checks.positive("l1", l1, or_zero=True),
                starts=checks.integer("starts", starts, 1, checked.MAX_STARTS),
                alphas=checked.alphas(alphas),
                margins=checks.choice("margins", margins, ("midpoint", "svm", None)),
                feature_levels=feature_levels,
                device=accelerator,
            )
            if must_stream and not options.loss.is_direct:
                raise ValueError(f"loss must be 'squared_error' with a device or several ranks, got {loss!r}")
            init = None if init is None else check_frozen(init, "init")
            seeds = np.random.SeedSequence(None if seed is None else checks.integer("seed", seed, 0))
            n_threads, time_limit = checked.n_threads(n_jobs), checks.time_limit(max_seconds)
            checks.choice("progress", progress, (True, False, None))
            file = Checkpoint(checkpoint, init, linear) if checkpoint is not None and ranks.index == 0 else None
            shard = Shard(X, y, sample_weight, options.loss, feature_names, alone=ranks.count == 1)
        as_given = {"depth": depth, "init": init, "whether checkpoint is given": checkpoint is not None}
        ranks.agree({"task": task, "leaves": leaves} | options._replace(device=None)._asdict() | as_given)

        with Runner(ranks, n_threads, progress, time_limit) as runner:
            layout = shard.joint_layout(ranks)
            streamed = must_stream or (options.loss.is_direct and _is_large(layout, regularize))
            _check_memory(layout, options, streamed)
            table = Table(shard, layout, options, runner)
            if init is not None:
                options = options._replace(init=table.scaled_init(init, options.depth))
            rng = np.random.default_rng(ranks.gather(seeds)[0])  # the same on all ranks, even without a seed
            runner.defer_interrupts()
            _run(table, options, rng, streamed, file)
            if file is not None:
                file.warn_if_unsaved(runner.result)
            return runner.result
    except KeyboardInterrupt as interrupt:
        interrupt.result = None if runner is None else runner.result  # type: ignore[attr-defined]
        raise


def _accelerator(device: Any) -> torch.device | None:
    """None for the CPU."""
    try:
        found = torch.device("cpu" if device is None else device)
        torch.ones(1, device=found).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device must be one that torch can use here, such as 'cpu', got {device!r}: {error}"
        ) from None
    return None if found.type == "cpu" else found


def _is_large(layout: Layout, regularize: bool) -> bool:
    allowance = _TEACHER_ALLOWANCE if regularize else 1
    if layout.n_rows >= allowance * _LARGE_ROWS:
        return True
    return layout.n_rows >= _MIN_STREAMED_ROWS and layout.n_rows * layout.cells_per_row >= allowance * _LARGE_CELLS


def _check_memory(layout: Layout, options: Options, streamed: bool) -> None:
    """Refuse a fit whose largest arrays cannot fit. The numbers of their copies are rough."""
    n_features = layout.n_features
    if options.regularize and not streamed:
        n_features = min(n_features, checked.MAX_TAUGHT_COLUMNS)  # the teacher drops the others

    # A node's sums are (width, width + outputs). Linear leaves and sparse descent need the features' products.
    needs_products = options.linear or (options.max_features_per_split is not None and options.feature_levels is None)
    width = n_features + 1 if needs_products else 1
    if options.depth is None:
        n_leaves = min(2**_ASSUMED_AUTO_DEPTH, layout.n_rows // width + 1)
    else:
        n_leaves = min(2**options.grown_depth, layout.n_rows + 1)

    split_cells = 8 * n_leaves * n_features  # weights, gradients, the optimiser's state and candidates
    sum_cells = 6 * n_leaves * width * (width + layout.n_outputs)
    whitening_cells = 4 * n_features**2
    row_cells = 0 if streamed else 4 * layout.n_rows * layout.cells_per_row
    n_bytes = np.dtype(np.float64).itemsize * (split_cells + sum_cells + whitening_cells + row_cells)
    depth = "auto" if options.depth is None else options.depth
    what = f"a fit of depth={depth} on {layout.n_features:,} features and {layout.n_outputs:,} outputs"
    checks.fits_in_memory(what, n_bytes)


def _run(table: Table, options: Options, rng: np.random.Generator, streamed: bool, file: Checkpoint | None) -> None:
    """Run the fit until it is done or stopped. However it ends, the runner and the checkpoint hold the same tree."""
    from .memory_fit import MemoryFit  # these two load numba
    from .streamed_fit import StreamedFit

    runner = table.runner
    fit = StreamedFit(table, options, rng) if streamed else MemoryFit(table, options, rng)

    def publish() -> None:
        runner.result = fit.result()
        if file is not None:
            file.save(runner.result.tree)

    runner.save_best = publish if runner.ranks.gather(file is not None)[0] else None  # all ranks help to finish a tree
    try:
        with contextlib.suppress(TimeIsUp):
            fit.run()
        runner.save_best = None
        if runner.time_is_up:
            runner.settle()
        if runner.interrupted and not fit.has_tree:
            raise KeyboardInterrupt
        publish()
    except KeyboardInterrupt:
        # An interrupt that was not deferred. The tree is still finished, unless the user has asked to stop before and
        # now insists, or finishing needs other ranks, which may be anywhere.
        if fit.has_tree and not runner.interrupted and runner.ranks.count == 1:
            runner.settle()
            publish()
        elif file is not None and runner.result is not None:
            file.save(runner.result.tree)
        raise
    if any(runner.ranks.gather(runner.interrupted)):  # Ctrl-C on one rank raises on all
        runner.interrupted = True
