"""The arguments of `fit_tree` that decide the tree, and the checks that only it needs."""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from .. import checks, losses
from ..trees.splits import Splits

# Beyond these a value is surely a mistake, and the fit would fill the memory before it could be stopped.
MAX_EFFORT = 1000
MAX_STARTS = 10_000
_MAX_ALPHAS = 1000
_MAX_THREADS_PER_CORE = 4  # more would only take memory, and delay a stop

MAX_TAUGHT_COLUMNS = 1024  # of more, a teacher uses only a shortlist


class Options(NamedTuple):
    """Each field is the checked argument of that name. All ranks must have the same, but for `device`."""

    depth: int | None  # None: chosen by the rows
    linear: bool  # whether `leaves` is "linear"
    loss: losses.Loss
    regularize: bool
    effort: float
    max_features_per_split: int | None
    max_features_per_leaf: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int  # 0: a leaf needs a row, but one of the teacher's will do
    l1: float
    starts: int
    alphas: Sequence[float] | None
    margins: str | None
    feature_levels: Any  # the table checks it
    device: torch.device | None  # None for the CPU
    init: Splits | None = None  # once it is scaled to the table

    @property
    def grown_depth(self) -> int:
        """One level more than `max_leaf_nodes` needs, at most: pruning would only take further ones away again."""
        depth = self.depth or 0
        return depth if self.max_leaf_nodes is None else min(depth, (self.max_leaf_nodes - 1).bit_length() + 1)

    @property
    def most_leaves(self) -> int:
        within_depth = 1 << (self.depth or 0)
        return min(within_depth, self.max_leaf_nodes or within_depth)

    def fitting_depth(self, depth: int) -> int:
        """The nearest to this one that the argument `depth` allows, and that has room for `init`."""
        allowed = depth if self.depth is None else min(depth, self.depth)
        return allowed if self.init is None else max(allowed, self.init.depth)


def loss(task: str, name: str | None, quantile: float | None, regularize: bool) -> losses.Loss:
    usual = losses.for_task(task)
    if name is None:
        return usual
    if usual.has_classes:
        raise ValueError(f"loss must be None for task={task!r}, got {name!r}")
    named = losses.for_regression(name, quantile)
    if not (named.is_direct or regularize):
        raise ValueError(f"regularize must be True for loss={name!r}, got False")
    return named


def depth(value: Any, regularize: bool) -> int | None:
    if not isinstance(value, str):
        return checks.complete_depth(value, 8)  # a leaf holds one float64 at the least
    if value == "auto" and regularize:
        return None
    raise ValueError(f"depth must be an integer, or 'auto' with regularize=True, got {value!r}")


def alphas(given: Any) -> list[float] | None:
    if given is None:
        return None
    first = islice(given, _MAX_ALPHAS + 1) if isinstance(given, Iterable) else ()  # an iterator may have no end
    values = [checks.alpha("each of alphas", value) for value in first]
    if not 1 <= len(values) <= _MAX_ALPHAS:
        raise ValueError(
            f"alphas must be a sequence of at least one positive number, and at most {_MAX_ALPHAS:,}, "
            f"got {reprlib.repr(given)}"
        )
    return values


def n_threads(n_jobs: Any) -> int:
    return min(checks.n_jobs(n_jobs), _MAX_THREADS_PER_CORE * checks.n_jobs(-1))
