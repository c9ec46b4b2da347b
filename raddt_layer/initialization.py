"""Starting values for the layer's parameters. docs/method.md says why they look like this."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot


@torch.no_grad()
def initialize(
    split_weight: Tensor, split_threshold: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None, classify: bool
) -> None:
    """Fill the parameters in place, for standardised inputs, from torch's global generator."""
    (n_leaves, n_outputs), device = leaf_bias.shape, leaf_bias.device
    directions = normalize(torch.randn(split_weight.shape, device=device), dim=1)
    leaf = torch.arange(n_leaves, device=device)
    if classify:  # the leaves take the classes in turn
        split_weight.copy_(directions)
        split_threshold.zero_()
        leaf_bias.copy_(3.0 * one_hot(leaf % n_outputs, n_outputs))
    else:  # nearly parallel splits cut a normal input into equal slices, whose values rise from left to right
        node = torch.arange(1, n_leaves, device=device)
        level_size = 2 ** node.log2().floor()
        quantile = (node - level_size + 0.5) / level_size
        common = normalize(torch.randn(split_weight.shape[1], device=device), dim=0)
        split_weight.copy_(normalize(common + 0.1 * directions, dim=1))
        split_threshold.copy_(torch.special.ndtri(quantile))
        leaf_bias.copy_(torch.special.ndtri((leaf + 0.5) / n_leaves).unsqueeze(1))
    if leaf_weight is not None:
        leaf_weight.normal_(std=0.1 / leaf_weight.shape[-1] ** 0.5)
