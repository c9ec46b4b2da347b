"""What `eval()` computes: each row's one leaf, and that leaf's value."""

import torch
from torch import Tensor

from .. import functional
from ..kernels.eligibility import is_readable
from . import dispatch
from .standardizer import Standardizer, widest_float


def route(
    rows: Tensor, standardizer: Standardizer | None, weight: Tensor, threshold: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Each raw row's leaf, or -1 if it is not finite; and the standardised rows, with zeros for those.

    Routing is in float64 where that is cheap, so that a row takes the leaf that `freeze()` gives it.
    """
    dtype = torch.promote_types(weight.dtype, torch.float32)
    rows = rows.to(widest_float(rows.device) if is_readable(rows) else dtype)
    if standardizer is not None:
        rows = standardizer(rows)
    leaf = dispatch.leaf_index(rows, weight, threshold, backend)
    return leaf, torch.where((leaf >= 0).unsqueeze(-1), rows, 0).to(dtype)


def leaf_values(rows: Tensor, leaf: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None) -> Tensor:
    """(rows, outputs): what each standardised row's `leaf` gives, before the link."""
    return functional.leaf_outputs(rows, leaf_bias, leaf_weight, leaf)
