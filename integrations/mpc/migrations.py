"""How to open the controllers and problems that earlier releases stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raddt_layer import HardObliqueTree

from .problem.model import Constraints

FORMER_NAMES = {"Rows": Constraints}


class _Copies(nn.Module):
    """A parametrisation: from one row for each leaf to one for each of its copies in the complete tree."""

    def __init__(self, source: np.ndarray) -> None:
        super().__init__()
        self.source = source.tolist()

    def forward(self, rows: Tensor) -> Tensor:
        return rows[self.source]


def pad_as_stored(layer: HardObliqueTree, state_dict: dict[str, Any], prefix: str) -> None:
    """Up to 0.2.0, a `TrainableController` padded its trees with copies of their leaves, which shared their parameters.

    The layer takes the stored parameters as they are, for an optimiser that was stored with them, but drops the copies.
    """
    if f"{prefix}parametrizations.leaf_bias.original" not in state_dict:
        return
    if not parametrize.is_parametrized(layer):
        depths = np.zeros(2 * layer.n_leaves - 1, np.int64)
        for split, children in enumerate(layer.nodes.children):
            depths[children] = depths[split] + 1
        source = np.arange(layer.n_leaves).repeat(2 ** (layer.depth - depths[layer.n_leaves - 1 :]))
        for name in ("leaf_bias", "leaf_weight"):
            parametrize.register_parametrization(layer, name, _Copies(source), unsafe=True)
    source = layer.get_submodule("parametrizations.leaf_bias.0").source
    state_dict.setdefault(f"{prefix}leaf_kept", torch.from_numpy(np.diff(source, prepend=-1) > 0))
