"""The options of `fit_tree`, checked."""

import os
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any, Literal

from .. import checks, losses
from ..frozen.tree import FrozenTree, check_frozen
from ..trees.leaf_fits import LeafModel
from ..trees.problem import Categories
from .search.search import SearchOptions

# Beyond these a value is surely a mistake, and the fit would fill the memory before it could be stopped.
_MAX_EFFORT = 1000
_MAX_STARTS = 10_000
_MAX_ALPHAS = 1000
_MAX_THREADS_PER_CORE = 4  # more would only take memory, and delay a stop

_PER_RANK = {"per rank": True}


@dataclass(kw_only=True)
class FitOptions:
    """Each field is the argument of `fit_tree` of that name; `loss_name` is its `loss`. Making it checks them.

    All ranks must have the same value in a field, unless it is marked `_PER_RANK`.
    """

    depth: int | Literal["auto"]
    leaves: str
    task: str
    loss_name: str | None
    quantile: float | None
    min_samples_leaf: int | None
    max_leaf_nodes: int | None
    l1: float
    init: FrozenTree | None
    effort: float
    starts: int
    alphas: Sequence[float] | None
    margins: str | None
    regularize: bool
    max_features_per_split: int | None
    max_features_per_leaf: int | None
    feature_levels: Any  # it is checked once the number of features is known
    seed: int | None = field(metadata=_PER_RANK)  # rank 0's counts
    n_jobs: int | None = field(metadata=_PER_RANK)
    max_seconds: float | None = field(metadata=_PER_RANK)  # the first to run out stops all
    progress: bool | None = field(metadata=_PER_RANK)
    checkpoint: str | os.PathLike[str] | None = field(metadata=_PER_RANK)  # `Checkpoint` checks it

    def __post_init__(self) -> None:
        checks.choice("leaves", self.leaves, checks.LEAF_KINDS)
        checks.choice("regularize", self.regularize, (True, False))
        self.loss = _loss(self.task, self.loss_name, self.quantile, self.regularize)
        if self.min_samples_leaf is not None:
            self.min_samples_leaf = checks.integer("min_samples_leaf", self.min_samples_leaf, 1)
        self.depth = _depth(self.depth, self.regularize)
        self.max_leaf_nodes = _limit("max_leaf_nodes", self.max_leaf_nodes)
        self.effort = checks.positive("effort", self.effort, or_zero=True, at_most=_MAX_EFFORT)
        self.starts = checks.integer("starts", self.starts, 1, _MAX_STARTS)
        self.alphas = _alphas(self.alphas)
        checks.choice("margins", self.margins, ("midpoint", "svm", None))
        leaf_limit = self.max_features_per_leaf if self.linear else None  # a constant leaf uses no features
        self.max_features_per_leaf = _limit("max_features_per_leaf", leaf_limit)
        self.l1 = checks.positive("l1", self.l1, or_zero=True)
        self.max_features_per_split = _limit("max_features_per_split", self.max_features_per_split)
        self.seed = None if self.seed is None else checks.integer("seed", self.seed, 0)
        self.n_threads = _n_threads(self.n_jobs)
        self.max_seconds = checks.time_limit(self.max_seconds)
        checks.choice("progress", self.progress, (True, False, None))
        self.init = None if self.init is None else check_frozen(self.init, "init")

    @property
    def linear(self) -> bool:
        return self.leaves == "linear"

    def shared(self) -> dict[str, Any]:
        """What all ranks must agree on, under the names by which an error calls it."""
        names = [option.name for option in fields(self) if option.metadata != _PER_RANK]
        shared = {name: getattr(self, name) for name in names}
        shared["whether checkpoint is given"] = self.checkpoint is not None  # all ranks help to finish each saved tree
        return shared

    def leaf_model(self, categories: Categories | None) -> LeafModel:
        columns = None if categories is None else categories.column
        return LeafModel(self.loss, self.linear, self.max_features_per_leaf, columns)

    def for_search(self) -> SearchOptions:
        """The search's part. It lacks `init`, which must first be scaled to the table."""
        return SearchOptions(
            depth=None if self.depth == "auto" else self.depth,
            max_leaves=self.max_leaf_nodes,
            effort=self.effort,
            starts=self.starts,
            alphas=self.alphas,
            margins=self.margins,
            regularize=self.regularize,
            min_leaf_rows=self.min_samples_leaf or 0,
        )


def _loss(task: str, name: str | None, quantile: float | None, regularize: bool) -> losses.Loss:
    usual = losses.for_task(task)
    if name is None:
        return usual
    if usual.has_classes:
        raise ValueError(f"loss must be None for task={task!r}, got {name!r}")
    loss = losses.for_regression(name, quantile)
    if not (loss.is_direct or regularize):
        raise ValueError(f"regularize must be True for loss={name!r}, got False")
    return loss


def _depth(depth: Any, regularize: bool) -> int | Literal["auto"]:
    if not isinstance(depth, str):
        return checks.complete_depth(depth, 8)  # a leaf holds one float64 at the least
    if depth == "auto" and regularize:
        return "auto"
    raise ValueError(f"depth must be an integer, or 'auto' with regularize=True, got {depth!r}")


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else checks.integer(f"{name}, unless it is None,", value, 1)


def _alphas(alphas: Any) -> list[float] | None:
    if alphas is None:
        return None
    given = islice(alphas, _MAX_ALPHAS + 1) if isinstance(alphas, Iterable) else ()  # an iterator may have no end
    values = [checks.alpha("each of alphas", value) for value in given]
    if not 1 <= len(values) <= _MAX_ALPHAS:
        raise ValueError(
            f"alphas must be a sequence of at least one positive number, and at most {_MAX_ALPHAS:,}, "
            f"got {reprlib.repr(alphas)}"
        )
    return values


def _n_threads(n_jobs: Any) -> int:
    if n_jobs is None:
        return 1
    n_cores = os.cpu_count() or 1
    if n_jobs == -1:
        return n_cores
    return min(checks.integer("n_jobs, unless it is None or -1,", n_jobs, 1), _MAX_THREADS_PER_CORE * n_cores)
