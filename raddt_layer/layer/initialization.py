"""Starting values for the layer's parameters, for standardised inputs. docs/method.md says why they look like this.

All are written in place, and drawn from torch's global generator.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_CLASS_LOGIT = 3.0  # a leaf's lead for its class: clear, and yet soft enough to be changed
_FAN = 0.1  # how far a regressor's splits differ from their common direction
_SLOPE = 0.1  # the spread that a linear leaf's slopes add to its value


@torch.no_grad()
def start_classifier(split_weight: Tensor, split_threshold: Tensor, leaf_bias: Tensor) -> None:
    """Random splits through the centre, and leaves that take the classes in turn."""
    n_leaves, n_classes = leaf_bias.shape
    split_weight.copy_(_random_directions(split_weight))
    split_threshold.zero_()
    leaf = torch.arange(n_leaves, device=leaf_bias.device)
    leaf_bias.copy_(_CLASS_LOGIT * one_hot(leaf % n_classes, n_classes))


@torch.no_grad()
def start_regressor(split_weight: Tensor, split_threshold: Tensor, leaf_bias: Tensor) -> None:
    """Nearly parallel splits cut a normal input into equal slices, whose values rise from left to right."""
    n_leaves, device = len(leaf_bias), leaf_bias.device
    directions = _random_directions(split_weight)
    common = normalize(torch.randn(split_weight.shape[1], device=device), dim=0)
    split_weight.copy_(normalize(common + _FAN * directions, dim=1))

    node = torch.arange(1, n_leaves, device=device)  # counted from 1, so that a level starts at a power of 2
    level_size = 2 ** node.log2().floor()
    split_threshold.copy_(torch.special.ndtri((node - level_size + 0.5) / level_size))
    leaf = torch.arange(n_leaves, device=device)
    leaf_bias.copy_(torch.special.ndtri((leaf + 0.5) / n_leaves).unsqueeze(1))


@torch.no_grad()
def start_shared(split_weight: Tensor, split_threshold: Tensor, shared_weight: Tensor, shared_bias: Tensor) -> None:
    """Random splits through the centre, and a small linear map."""
    split_weight.copy_(_random_directions(split_weight))
    split_threshold.zero_()
    start_slopes(shared_weight)
    shared_bias.zero_()


@torch.no_grad()
def start_slopes(leaf_weight: Tensor) -> None:
    leaf_weight.normal_(std=_SLOPE / leaf_weight.shape[-1] ** 0.5)


def _random_directions(split_weight: Tensor) -> Tensor:
    return normalize(torch.randn(split_weight.shape, device=split_weight.device), dim=1)
