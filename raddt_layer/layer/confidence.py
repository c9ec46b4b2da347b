"""Keeping the probabilities of a wide classifier with constant leaves honest.

With many features, splits must stay soft in training, or they learn the rows by heart. The doubt about a row then lies
in its Softmin weights, and each leaf learns to be certain of one class. The hard tree drops those weights, and would be
certain of every row. So the layer records how sure the soft tree is on each leaf's rows, and the leaf is made no surer.
"""

import torch
from torch import Tensor

WIDE = 32  # with at most so many features, α ends high, and the hard tree is about as sure as the soft one

_MEMORY = 16  # a leaf's record follows about so many of its latest rows
_FLOOR = 1.05  # times the uniform probability, which a leaf's class keeps at least, so that it stays the likeliest


@torch.no_grad()
def record(confidence: Tensor, logits: Tensor, leaf: Tensor, soft_outputs: Tensor, masks: list[Tensor | None]) -> None:
    """Move each leaf's `confidence` toward the probability that the soft tree gives its class on its rows.

    A row counts if it is True in all the `masks` (rows,) that are given. Shapes:
    `confidence` (leaves,), `logits` (leaves, classes), `leaf` (rows,), `soft_outputs` (rows, classes).
    """
    leaf_class = logits.argmax(dim=-1)[leaf]
    probability = soft_outputs.gather(1, leaf_class.unsqueeze(1)).squeeze(1).exp().to(confidence.dtype)
    usable = probability.isfinite()
    for mask in masks:
        usable = usable if mask is None else usable & mask
    counts = torch.zeros_like(confidence).index_add(0, leaf, usable.to(confidence.dtype))
    sums = torch.zeros_like(confidence).index_add(0, leaf, torch.where(usable, probability, 0))
    confidence.copy_((_MEMORY * confidence + sums) / (_MEMORY + counts))


def limited(logits: Tensor, confidence: Tensor) -> Tensor:
    """Logits (..., classes), mixed with the uniform distribution as far as keeps each to its `confidence` (...,)."""
    uniform = 1 / logits.shape[-1]
    probabilities = logits.softmax(dim=-1)
    top = probabilities.amax(dim=-1, keepdim=True)
    allowed = confidence.unsqueeze(-1).to(logits.dtype).clamp(min=_FLOOR * uniform)
    too_sure = top > allowed
    kept = torch.where(too_sure, (allowed - uniform) / torch.where(too_sure, top - uniform, 1), 0.5)
    return torch.where(too_sure, (kept * probabilities + (1 - kept) * uniform).log(), logits)
