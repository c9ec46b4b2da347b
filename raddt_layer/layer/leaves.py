"""The leaves of a tree: the part that gives the outputs. They are constant, linear, or share one linear map."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import checks, functional, losses
from ..losses import Loss
from . import grouped
from .state import parameters

OwnValues = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of the rows, their leaves, bias and slopes

KINDS = (*checks.LEAF_KINDS, "shared")

# The parameters of shared leaves are multiplied by these, so that under Adam they learn so much slower than the splits.
# At the splits' rate the slopes are too noisy, and the leaves' own biases too sure.
SHARED_SLOPE_SCALE = 0.3
SHARED_BIAS_SCALE = 0.1

# With many features, splits must stay soft in training, or they learn the rows by heart. The doubt about a row then
# lies in its Softmin weights, which the hard tree drops, and each constant leaf learns to be certain of one class.
# So the layer records each leaf's *confidence*, how sure the soft tree is on its rows, and `eval()` makes it no surer.
WIDE = 32  # with at most so many features, α ends high, and the hard tree is about as sure as the soft one
_CONFIDENCE_MEMORY = 16  # a leaf's record follows about so many of its latest rows
_CONFIDENCE_FLOOR = 1.05  # times the uniform probability: a leaf's class keeps that much, and so stays the likeliest


class Leaves(NamedTuple):
    """A layer's leaves as they are in one call. They act on standardised rows (rows, features).

    A leaf's *values* are `bias + slopes @ row`, and its *outputs* are those after the loss's link, such as log-softmax.
    """

    bias: Tensor  # (leaves, outputs)
    slopes: Tensor | None  # (leaves, outputs, features)
    loss: Loss
    bounds: Tensor | None = None  # (2, leaves, outputs), of the values
    shared_slopes: Tensor | None = None  # (outputs, features). With it, `slopes` are corrections: see `whole`
    confidence: Tensor | None = None  # (leaves,)

    @staticmethod
    def of(tree: Any, hard: bool = False, in_use: bool = True) -> "Leaves":
        """Those of a `HardObliqueTree`, as its soft tree has them, or as its `hard` one does.

        Unless `in_use`, there is one for each row of the parameters, though `sparsify` may have removed it.
        """
        bias = parameters.single(tree.leaf_bias)
        slopes = None if tree.leaves == "constant" else parameters.single(tree.leaf_weight)
        leaves = Leaves(bias, slopes, losses.for_task(tree.task), tree.leaf_bounds)
        if tree.leaves == "shared":
            bias = parameters.single(tree.shared_bias) + SHARED_BIAS_SCALE * bias
            leaves = leaves._replace(bias=bias, shared_slopes=parameters.single(tree.shared_weight))
            if not hard or tree.leaf_mask is not None:
                leaves = leaves.whole()
        elif hard and tree.records_confidence:
            leaves = leaves._replace(confidence=tree.leaf_confidence)
        if tree.slope_limits is not None:
            leaves = leaves._replace(bounds=bias + tree.slope_limits.to(bias.device))
        if tree.leaf_mask is not None:
            leaves = leaves._replace(slopes=parameters.masked(leaves.slopes, tree.leaf_mask))
        return leaves if tree.rows_in_use is None or not in_use else leaves.take(tree.rows_in_use.leaves)

    def take(self, leaf: Tensor) -> "Leaves":
        """Only these leaves."""
        leaf = leaf.to(self.bias.device)
        return self._replace(
            bias=self.bias.index_select(0, leaf),
            slopes=None if self.slopes is None else self.slopes.index_select(0, leaf),
            bounds=None if self.bounds is None else self.bounds.index_select(1, leaf),
            confidence=None if self.confidence is None else self.confidence.index_select(0, leaf),
        )

    def whole(self) -> "Leaves":
        """The same leaves, with the shared slopes and the confidence worked into `slopes` and `bias`."""
        bias = self.bias if self.confidence is None else _no_surer_than(self.confidence, self.bias)
        slopes = self.slopes
        if slopes is not None and self.shared_slopes is not None:
            slopes = SHARED_SLOPE_SCALE * (self.shared_slopes + slopes)
        return Leaves(bias, slopes, self.loss, self.bounds)

    def values(self, rows: Tensor) -> Tensor:
        """Of whole leaves: (rows, leaves, outputs), or (leaves, outputs) if they are constant."""
        values = self.bias if self.slopes is None else functional.leaf_outputs(rows, self.bias, self.slopes)
        return values if self.bounds is None else values.clamp(*self.bounds.unbind())

    def outputs(self, rows: Tensor) -> Tensor:
        """Of whole leaves: (rows, leaves, outputs)."""
        return self.loss.tensor_link(self.values(rows)).expand(rows.shape[0], *self.bias.shape)

    def own_outputs(self, rows: Tensor, leaf: Tensor, own_values: OwnValues = grouped.own_leaf_values) -> Tensor:
        """(rows, outputs): what each row's `leaf` gives. The other leaves cost nothing."""
        if self.shared_slopes is None:
            values = own_values(rows, leaf, self.bias, self.slopes)
        else:
            rows = SHARED_SLOPE_SCALE * rows
            values = own_values(rows, leaf, self.bias, self.slopes).addmm(rows, self.shared_slopes.T)
        if self.confidence is not None:
            values = _no_surer_than(self.confidence.index_select(0, leaf), values)
        if self.bounds is not None:
            values = values.clamp(*self.bounds.index_select(1, leaf).unbind())
        return self.loss.tensor_link(values)


def assign_leaves(tree: Any, bias: np.ndarray, slopes: np.ndarray | None) -> None:
    """Give the leaves this whole bias and these slopes. Shared leaves keep their common map."""
    if slopes is not None and tree.leaves == "shared":
        bias = (bias - checks.floats("shared_bias", tree.shared_bias)) / SHARED_BIAS_SCALE
        slopes = slopes / SHARED_SLOPE_SCALE - checks.floats("shared_weight", tree.shared_weight)
    parameters.assign(tree, leaf_bias=bias, leaf_weight=slopes)
    forget_records(tree)


def forget_records(tree: Any) -> None:
    """Drop what held for the leaves' old values."""
    tree.slope_limits = None
    if tree.records_confidence:
        tree.leaf_confidence.fill_(1)


@torch.no_grad()
def record_confidence(tree: Any, leaf: Tensor, soft_outputs: Tensor, counted: Tensor | None) -> None:
    """Move each leaf's confidence toward the probability that the soft tree gives its class, on its `counted` rows."""
    confidence = tree.leaf_confidence
    if tree.rows_in_use is not None:
        leaf = tree.rows_in_use.leaves.to(leaf.device)[leaf]
    leaf_class = tree.leaf_bias.argmax(dim=-1)[leaf]
    probability = soft_outputs.gather(1, leaf_class.unsqueeze(1)).squeeze(1).exp().to(confidence.dtype)
    usable = probability.isfinite() if counted is None else probability.isfinite() & counted
    counts = torch.zeros_like(confidence).index_add(0, leaf, usable.to(confidence.dtype))
    sums = torch.zeros_like(confidence).index_add(0, leaf, torch.where(usable, probability, 0))
    confidence.copy_((_CONFIDENCE_MEMORY * confidence + sums) / (_CONFIDENCE_MEMORY + counts))


def _no_surer_than(confidence: Tensor, logits: Tensor) -> Tensor:
    """Logits (..., classes), mixed with the uniform distribution as far as keeps each to its `confidence` (...,)."""
    uniform = 1 / logits.shape[-1]
    probabilities = logits.softmax(dim=-1)
    top = probabilities.amax(dim=-1, keepdim=True)
    allowed = confidence.unsqueeze(-1).to(logits.dtype).clamp(min=_CONFIDENCE_FLOOR * uniform)
    too_sure = top > allowed
    kept = torch.where(too_sure, (allowed - uniform) / torch.where(too_sure, top - uniform, 1), 0.5)
    return torch.where(too_sure, (kept * probabilities + (1 - kept) * uniform).log(), logits)
