"""Starting values for the layer's parameters. docs/method.md says why they look like this."""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor, nn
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


def in_from_pretrained() -> bool:
    """Whether transformers is starting what a checkpoint lacks. It also visits new models, with trained trees."""
    return any(frame.f_code.co_name == "_initialize_missing_keys" for frame, _ in traceback.walk_stack(None))


@torch.no_grad()
def initialize_missing(tree: nn.Module, reset: Callable[[], None]) -> bool:
    """Start the tensors that `from_pretrained` left empty, and keep the rest. Returns whether all were loaded."""
    tensors: dict[str, Tensor] = {**dict(tree.named_parameters()), **dict(tree.named_buffers())}
    loaded = {name: tensor.clone() for name, tensor in tensors.items() if getattr(tensor, "_is_hf_initialized", False)}
    if len(loaded) == len(tensors):
        return True
    for name, tensor in tensors.items():  # `reset` does not reach what lies behind a pruned or parametrised tensor
        if name.startswith(("split_", "leaf_", "parametrizations.")):
            tensor.copy_(torch.randn_like(tensor) if isinstance(tensor, nn.Parameter) else torch.ones_like(tensor))
    reset()
    for name, value in loaded.items():
        tensors[name].copy_(value)
    return False
