"""What makes the probabilities of a classifier's constant leaves true in `eval()`.

Under a loss on the blend, the doubt about a row lies in its Softmin weights, and each leaf learns to be certain of one
class. The hard tree drops those weights. The best that it can give in their place is the mean of the soft tree's
probabilities over the rows of each leaf, and that needs no labels. So the layer follows this mean as it follows its
input statistics. The buffer `leaf_calibration`, (leaves, classes), is what `eval()` adds to the logits to reach it.
"""

from typing import Any

import torch
from torch import Tensor

from ..batch import only_rows, single

_MEMORY = 2048  # a leaf's mean is over its part of about so many of the latest rows,
_LEAST_MEMORY = 8  # and over at least so many of its own
_LEAST_PROBABILITY = 1e-30


def of(tree: Any) -> Tensor | None:
    """The buffer, which only a classifier with constant leaves and input statistics has."""
    return tree._buffers.get("leaf_calibration")


@torch.no_grad()
def measure(tree: Any, x: Tensor, outputs: Tensor) -> None:
    """Start anew from the log-probabilities that the rows `x` should have. A leaf's logits count as one row more."""
    forget(tree)
    follow(tree, tree.leaf_index(x), outputs, None, memory=0, least=1)


def forget(tree: Any) -> None:
    if (calibration := of(tree)) is not None:
        calibration.zero_()


def follow(
    tree: Any, leaf: Tensor, outputs: Tensor, counted: Tensor | None, memory: int = _MEMORY, least: int = _LEAST_MEMORY
) -> None:
    """Take in a batch: its rows' leaves, their log-probabilities by the soft tree, and which count, or None if all."""
    calibration, logits = tree.leaf_calibration, single(tree.leaf_bias.detach())
    leaf = leaf.clamp(min=0)
    if tree.rows_in_use is not None:
        leaf = tree.rows_in_use.leaves.to(leaf.device)[leaf]
    soft = only_rows(counted, outputs.detach().to(logits.dtype).exp(), 0)
    sums = torch.zeros_like(calibration).index_add_(0, leaf, soft)
    n_rows = sums.sum(dim=1, keepdim=True)
    n_earlier_rows = (memory * n_rows).div_(n_rows.sum().clamp_(min=1)).clamp_(min=least)
    odds = (logits + calibration).softmax(dim=1).addcdiv_(sums, n_earlier_rows)
    calibration.copy_(odds.clamp_(min=_LEAST_PROBABILITY).log_().sub_(logits)).nan_to_num_(0, 0, 0)
