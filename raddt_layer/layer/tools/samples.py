"""What the tools are given, layers and sample rows: checked, and as the arrays that the fits of `trees` take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import checks, topology
from ...trees.column_statistics import moments
from ...trees.leaf_fits import LeafFits
from ...trees.splits import Splits
from ..batch import Batch, full_precision, single, widest_float
from ..leaves import SHARED_BIAS_SCALE, SHARED_SLOPE_SCALE, Leaves
from ..module import TreeModule
from ..router import Router
from ..state import calibration, parameters


def check_layer(tree: object, *kinds: type) -> None:
    """Refuse anything but these `kinds`. The usual mistake is to pass the model, so say where its trees are."""
    if isinstance(tree, kinds):
        return
    accepted = " or ".join(f"a {kind.__name__}" for kind in kinds)
    modules = tree.named_modules() if isinstance(tree, nn.Module) else ()
    inside = [name for name, module in modules if isinstance(module, kinds)]
    hint = f": pass one of its submodules {inside}, with the rows that reach it" if inside else ""
    raise TypeError(f"tree must be {accepted} itself, got {type(tree).__name__}{hint}")


def checked_rows(tree: TreeModule | nn.Linear, x: Any) -> np.ndarray:
    """(rows, features): finite, and at least one."""
    array = checks.floats("x", x)
    checks.width("x", array.shape, tree.in_features)
    if array.size == 0:
        raise ValueError(f"x must have at least one row, got shape {array.shape}")
    return np.ascontiguousarray(checks.finite("x", array.reshape(-1, tree.in_features)))


def rows_on_device(tree: TreeModule, x: Any) -> Tensor:
    device = tree.softmin_alpha.device
    return torch.tensor(checked_rows(tree, x), device=device, dtype=widest_float(device))


class Affine(NamedTuple):
    """A trained linear layer, in float32 at least."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor

    @staticmethod
    def of(name: str, layer: Any) -> "Affine":
        """transformers' Conv1D, as in GPT-2, is a linear layer whose weight is transposed."""
        is_transposed = type(layer).__name__ == "Conv1D"
        checks.instance(name, layer, nn.Module if is_transposed else nn.Linear, "an nn.Linear or a Conv1D")
        weight = single(layer.weight.T if is_transposed else layer.weight).detach()
        return Affine(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().to(weight))

    def __call__(self, rows: Tensor) -> Tensor:
        with full_precision(rows):
            return nn.functional.linear(rows, *self)


def finite_array(name: str, tensor: Tensor) -> np.ndarray:
    return checks.finite(name, checks.floats(name, tensor)).astype(np.float64)


class Sample:
    """A layer as it is now, on the rows `x` or on none, in float64.

    Attributes:
        inputs: the rows that the parameters act on in `eval()`. The `splits` do too.
        rows: the same at mean 0 and variance 1, which the fits are meant for: `(inputs - center) / scale`.
        leaf: each row's own.
    """

    def __init__(self, tree: Any, x: Any, weight: np.ndarray | None = None) -> None:
        parameters.refresh(tree)
        router, width = Router.of(tree), tree.in_features
        arrays = finite_array("split_weight", router.weight), finite_array("split_threshold", router.threshold)
        self.tree, self.splits = tree, Splits(tree.nodes.children, *arrays)
        self.inputs, self.leaf = np.zeros((0, width)), np.zeros(0, np.int64)
        self.center, self.scale = np.zeros(width), np.ones(width)
        if x is not None:
            rows = rows_on_device(tree, x)
            rows = rows if tree.input_clip is None else rows.clamp(*tree.input_clip.to(rows))
            inputs = Batch(rows, None if tree.standardizer is None else tree.standardizer.running).standardized().rows
            self.inputs = inputs.numpy(force=True).astype(np.float64)
            self.leaf = tree.leaf_index(rows).numpy(force=True)
            shares = np.ones(len(rows)) if weight is None else weight
            self.center, self.scale, *_ = moments(lambda sums: [sums(self.inputs[shares > 0], shares[shares > 0])])
        self.rows = (self.inputs - self.center) / self.scale

    def rows_by_node(self) -> list[np.ndarray]:
        return topology.rows_by_node(self.splits.children, self.leaf)

    def leaves(self) -> LeafFits:
        """As they act on the `rows`."""
        leaves = Leaves.of(self.tree)
        bias = checks.floats("leaf_bias", leaves.bias).astype(np.float64)
        if leaves.slopes is None:
            return LeafFits(bias, None)
        slopes = checks.floats("leaf_weight", leaves.slopes).astype(np.float64)
        return LeafFits(bias + slopes @ self.center, slopes * self.scale)

    def assign_leaves(self, leaves: LeafFits) -> None:
        """The reverse. Shared leaves keep their common map, and what held for the old values is dropped."""
        tree, (bias, slopes) = self.tree, leaves
        if slopes is not None:
            slopes = slopes / self.scale
            bias = bias - slopes @ self.center
            if tree.leaves == "shared":
                bias = (bias - checks.floats("shared_bias", tree.shared_bias)) / SHARED_BIAS_SCALE
                slopes = slopes / SHARED_SLOPE_SCALE - checks.floats("shared_weight", tree.shared_weight)
        parameters.assign(tree, leaf_bias=bias, leaf_weight=slopes)
        tree.slope_limits = None
        calibration.forget(tree)
