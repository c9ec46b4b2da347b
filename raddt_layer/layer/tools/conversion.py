"""From a layer to the `FrozenTree` that predicts the same, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import checks, losses, topology
from ...frozen.output_map import OutputMap
from ...frozen.tree import FrozenTree, check_frozen, with_shares
from ..batch import widest_float
from ..leaves import Leaves
from ..module import Layer, TreeModule, blank_layer
from ..router import Router
from ..state import parameters
from .samples import checked_rows, rows_on_device

_TIE_ROUNDINGS = 2  # enough for rows within four standard deviations, or for any row if the split has one feature


@torch.no_grad()
def to_frozen(tree: TreeModule, x: Any) -> FrozenTree:
    parameters.refresh(tree)
    router, leaves = Router.of(tree), Leaves.of(tree, hard=True).whole()
    left, right = router.shape.children.T
    frozen = FrozenTree.from_nodes(
        left,
        right,
        checks.floats("split_weight", router.weight),
        checks.floats("split_threshold", router.threshold),
        checks.floats("leaf_bias", leaves.bias),
        None if leaves.slopes is None else checks.floats("leaf_weight", leaves.slopes),
        leaf_bounds=None if leaves.bounds is None else checks.floats("leaf_bounds", leaves.bounds),
        output_map=None if leaves.loss.link is None else OutputMap(leaves.loss.link),
    )
    if tree.normalize:
        frozen = frozen.fold_input_scaling(*exact_statistics(tree))
    if tree.input_clip is not None:
        frozen = frozen.replace(input_clip=tree.input_clip)
    return frozen if x is None else with_shares(frozen, checked_rows(tree, x), prune=True)


def from_frozen(make: Callable[..., Layer], frozen: FrozenTree, alpha: float, dtype: Any, x: Any) -> Layer:
    check_frozen(frozen)
    loss = losses.for_link(None if frozen.output_map is None else frozen.output_map.kind)
    if loss is None or (loss.has_classes and frozen.leaf_bounds is not None):
        part = "output_map" if loss is None else "leaf_bounds"
        raise ValueError(f"a layer cannot reproduce the tree's {part}: to do without, pass frozen.replace({part}=None)")
    tree = blank_layer(
        make,
        torch.get_default_device(),
        frozen.n_features,
        frozen.n_outputs,
        shape=topology.to_pairs(frozen.children),
        leaves="constant" if frozen.leaf_weight is None else "linear",
        task=loss.task,
        alpha=alpha,
        normalize=False if x is None else "manual",
        dtype=dtype,
    )
    tree.input_clip = frozen.input_clip  # type: ignore[assignment]
    if x is not None:
        tree.update_statistics(rows_on_device(tree, x))
    take_numbers(tree, frozen)
    return tree


def take_numbers(tree: TreeModule, frozen: FrozenTree) -> None:
    """Give a layer of the same shape the splits and leaves of `frozen`, in the units of its statistics."""
    weight, threshold = frozen.split_weight, frozen.split_threshold
    if tree.normalize:
        mean, scale = exact_statistics(tree)
        frozen = frozen.fold_input_scaling(-mean / scale, 1 / scale)
        norm = np.linalg.norm(frozen.split_weight, axis=1)
        norm[norm == 0] = 1
        weight, threshold = frozen.split_weight / norm[:, None], frozen.split_threshold / norm
        threshold = threshold + tie_margin(weight, threshold, tree.softmin_alpha.dtype)
    bias, bounds = frozen.leaf_bias, frozen.leaf_bounds
    if bounds is not None and frozen.leaf_weight is None:
        bias, bounds = bias.clip(*bounds), None
    parameters.assign(
        tree, split_weight=weight, split_threshold=threshold, leaf_bias=bias, leaf_weight=frozen.leaf_weight
    )
    tree.slope_limits = None if bounds is None else bounds - bias


def tie_margin(weight: Any, threshold: Any, dtype: torch.dtype) -> Any:
    """By how much to raise thresholds that are rounded to `dtype`, so that a row exactly on a split still goes left."""
    return _TIE_ROUNDINGS * torch.finfo(dtype).eps * (abs(threshold) + abs(weight).sum(1))


def exact_statistics(tree: TreeModule) -> tuple[np.ndarray, np.ndarray]:
    """`input_statistics`, in the precision in which `eval()` routes."""
    assert tree.standardizer is not None
    mean, scale = tree.standardizer.running.stored(widest_float(tree.softmin_alpha.device))
    return mean.numpy(force=True).astype(np.float64), scale.numpy(force=True).astype(np.float64)
