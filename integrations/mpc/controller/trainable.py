"""A law's trees as layers through which gradients pass, and back.

A layer is a complete tree, so a leaf above the last level is padded: it becomes a subtree of copies of itself. The
copies share their parameters, which lets the tuned tree be cut back to the shape, and so the bytes, that it had.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raddt_layer import FrozenTree, HardObliqueTree

from .law import Law

_ALPHA = 100.0  # the splits' sharpness in train(): high, so that the soft law stays near the one that was checked


def to_layers(law: Law) -> list[HardObliqueTree]:
    """One float64 layer for each input, on states that are standardised over the law's domain."""
    low, high = law.safeguards.domain
    quartiles = np.stack([0.75 * low + 0.25 * high, 0.25 * low + 0.75 * high])
    return [_to_layer(tree, quartiles) for tree in law.trees]


def from_layers(layers: Iterable[nn.Module], original: Law) -> Law:
    """The law of layers that `to_layers` made of `original`, as they are after tuning."""
    trees = []
    for layer, tree in zip(layers, original.trees, strict=True):
        assert isinstance(layer, HardObliqueTree)
        repeats = np.flatnonzero(~_is_first_copy(_original_leaves(tree)))
        tuned = layer.freeze().prune(repeats)
        trees.append(tuned.replace(feature_names=tree.feature_names, output_names=tree.output_names))
    return original._replace(trees=tuple(trees))


def _to_layer(tree: FrozenTree, sample: np.ndarray) -> HardObliqueTree:
    layer = HardObliqueTree.from_frozen(tree, _ALPHA, torch.float64, x=sample)
    for name in ("leaf_bias", "leaf_weight"):
        parametrize.register_parametrization(layer, name, _SharedLeaves(_original_leaves(tree)))
    return layer


class _SharedLeaves(nn.Module):
    """A torch parametrisation: from one row for each original leaf to one for each leaf of the complete tree."""

    original_leaves: Tensor

    def __init__(self, original_leaves: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("original_leaves", torch.from_numpy(original_leaves), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.original_leaves)

    def right_inverse(self, rows: Tensor) -> Tensor:
        """torch calls this to find the shared rows from which `forward` gives these."""
        is_first = _is_first_copy(self.original_leaves.numpy(force=True))
        return rows[torch.from_numpy(is_first)]


def _original_leaves(tree: FrozenTree) -> np.ndarray:
    """(2 ** depth,): for each leaf of the complete tree, the leaf of `tree` that it is a copy of."""
    n_splits = tree.n_leaves - 1
    depths = np.zeros(n_splits + tree.n_leaves, np.int64)
    for split in range(n_splits):  # parents come before their children
        depths[tree.left[split]] = depths[split] + 1
        depths[tree.right[split]] = depths[split] + 1
    n_copies = 2 ** (tree.depth - depths[n_splits:])
    return np.arange(tree.n_leaves).repeat(n_copies)


def _is_first_copy(original_leaves: np.ndarray) -> np.ndarray:
    return np.diff(original_leaves, prepend=-1) > 0
