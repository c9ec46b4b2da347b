"""A controller's differentiable form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raddt_layer import FrozenTree, HardObliqueTree

from .controller import PiecewiseAffineController

_ALPHA = 100.0


class TrainableController(nn.Module):
    """What `PiecewiseAffineController.trainable()` returns: the same law, for tensors.

    It starts in `eval()`, where the law is exact and gradients reach the states and the leaves. In `train()` the splits
    are soft, and learn too. Guard and limits stay as they are.

    Attributes:
        trees: one `HardObliqueTree` for each input, on standardised states. A leaf above the last level is padded with
            copies, which share its parameters.
    """

    def __init__(self, controller: PiecewiseAffineController) -> None:
        super().__init__()
        self._envelope, self._originals = controller._envelope, controller.trees
        low, high = controller.domain
        sample = np.stack([0.75 * low + 0.25 * high, 0.25 * low + 0.75 * high])
        self.trees = nn.ModuleList(_layer(tree, sample) for tree in controller.trees)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        with parametrize.cached():
            values = torch.cat([tree(x) for tree in self.trees], dim=-1)
        return self._envelope(x, values.to(x.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        """torch cannot pickle the parametrisation that ties a leaf's copies, so it is built anew."""
        controller = PiecewiseAffineController(self._originals, self._envelope)
        return type(self), (controller,), {"tensors": self.state_dict(keep_vars=True), "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The stored parameters themselves are taken, so that an optimiser that was saved with them still has them."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(state["tensors"][name].requires_grad)
        self.load_state_dict(state["tensors"], assign=True)
        self.train(state["training"])

    def freeze(self) -> PiecewiseAffineController:
        """The tuned law, with trees of the shapes that they had."""
        trees = []
        for layer, original in zip(self.trees, self._originals, strict=True):
            copies = np.flatnonzero(np.diff(_owners(original), prepend=-1) == 0)
            tree = layer.freeze().prune(copies)  # type: ignore[operator]
            trees.append(tree.replace(feature_names=original.feature_names, output_names=original.output_names))
        return PiecewiseAffineController(trees, self._envelope)


class _Copies(nn.Module):
    """From one row for each true leaf to one for each leaf of the complete tree."""

    owners: Tensor

    def __init__(self, owners: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("owners", torch.from_numpy(owners), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.owners)

    def right_inverse(self, rows: Tensor) -> Tensor:
        return rows[self.owners.diff(prepend=self.owners.new_tensor([-1])) > 0]


def _layer(tree: FrozenTree, sample: np.ndarray) -> HardObliqueTree:
    layer = HardObliqueTree.from_frozen(tree, _ALPHA, torch.float64, x=sample)
    for name in ("leaf_bias", "leaf_weight"):
        parametrize.register_parametrization(layer, name, _Copies(_owners(tree)))
    return layer


def _owners(tree: FrozenTree) -> np.ndarray:
    """For each leaf of the padded tree, the leaf that it is a copy of."""
    depths = np.zeros(2 * tree.n_leaves - 1, np.int64)
    for split, children in enumerate(zip(tree.left, tree.right, strict=True)):
        depths[list(children)] = depths[split] + 1
    return np.arange(tree.n_leaves).repeat(2 ** (tree.depth - depths[tree.n_leaves - 1 :]))
