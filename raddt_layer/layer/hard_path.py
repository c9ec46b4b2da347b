"""How `eval()` finds each row's one leaf."""

import numpy as np
import torch
from torch import Tensor

from ..kernels import lazy
from ..kernels.calls import contiguous, heap_children
from ..kernels.eligibility import is_plain, is_plain_single, is_readable
from . import dispatch, fused
from .standardizer import Standardizer, widest_float

_FEW_ROWS = 16
_FEW_PRODUCTS = 2**17  # of linear leaves. More than that are worth the calls of `grouped.py`


def leaf_index(
    rows: Tensor, standardizer: Standardizer | None, weight: Tensor, threshold: Tensor, backend: str
) -> Tensor:
    """Each raw row's leaf, or -1 if it is not finite.

    Routing is in float64 where that is cheap, so that a row takes the leaf that `freeze()` gives it.
    """
    if backend == "auto" and is_plain(rows, weight, threshold):
        return _route_by_kernel(rows, standardizer, weight, threshold, keeps_rows=False)[0]
    return dispatch.leaf_index(_standardize(rows, standardizer, _working_dtype(weight)), weight, threshold, backend)


def route(
    rows: Tensor, standardizer: Standardizer | None, weight: Tensor, threshold: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """`leaf_index`, and the standardised rows that linear leaves need, with zeros for those that are not finite."""
    needs_gradient = rows.requires_grad and torch.is_grad_enabled()
    if backend == "auto" and is_plain(rows, weight, threshold) and not needs_gradient:
        return _route_by_kernel(rows, standardizer, weight, threshold, keeps_rows=True)
    dtype = _working_dtype(weight)
    standardized = _standardize(rows, standardizer, dtype)
    leaf = dispatch.leaf_index(standardized, weight, threshold, backend)
    return leaf, torch.where((leaf >= 0).unsqueeze(-1), standardized, 0).to(dtype)


def route_few(
    x: Tensor, standardizer: Standardizer | None, weight: Tensor, threshold: Tensor
) -> tuple[np.ndarray, np.ndarray] | None:
    """`route` in the fewest calls, for a few finite float32 rows without a gradient. None for any others."""
    if not is_plain_single(x, weight, threshold) or x.requires_grad or not 0 < x.shape[0] <= _FEW_ROWS:
        return None
    raw = contiguous(x)
    if standardizer is None:
        rows = raw.astype(np.float64)
    else:
        stored = fused.stored_arrays(standardizer.running)
        if stored is None:
            return None
        rows = np.empty(raw.shape)
        scaling = lazy.module("scaling")
        scaling.standardize(raw, *stored, scaling.STORED, np.empty((2, raw.shape[1])), rows)
    hard = lazy.module("hard")
    leaf = hard.leaf_index(rows, heap_children(threshold.shape[0]), contiguous(weight), contiguous(threshold))
    return None if -1 in leaf.tolist() else (leaf, rows)


def few_linear_values(rows: np.ndarray, leaf: np.ndarray, bias: Tensor, slopes: Tensor) -> Tensor | None:
    """What each row's linear leaf gives, for the results of `route_few`. None if that needs a gradient, or is long."""
    needs_gradient = torch.is_grad_enabled() and (bias.requires_grad or slopes.requires_grad)
    if needs_gradient or not is_plain_single(bias, slopes) or rows.size * bias.shape[1] > _FEW_PRODUCTS:
        return None
    values = bias.numpy(force=True).take(leaf, 0)
    lazy.module("hard").add_linear_terms(rows, leaf, contiguous(slopes), values)
    return torch.from_numpy(values)


def _working_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _standardize(rows: Tensor, standardizer: Standardizer | None, dtype: torch.dtype) -> Tensor:
    rows = rows.to(widest_float(rows.device) if is_readable(rows) else dtype)
    return rows if standardizer is None else standardizer(rows)


def _route_by_kernel(
    rows: Tensor, standardizer: Standardizer | None, weight: Tensor, threshold: Tensor, keeps_rows: bool
) -> tuple[Tensor, Tensor]:
    """`route` in one pass over the rows. Without `keeps_rows`, the standardised rows are left empty."""
    from ..kernels import hard

    if standardizer is None:
        mean = np.zeros(rows.shape[1])
        scale = np.ones(rows.shape[1])
    else:
        mean, scale = (tensor.numpy() for tensor in standardizer.statistics(torch.float64))
    dtype = _working_dtype(weight)
    standardized = torch.empty(rows.shape[0] if keeps_rows else 0, rows.shape[1], dtype=dtype, device="cpu")
    x = _array(rows, torch.float32 if rows.dtype == torch.float32 else torch.float64)
    children = heap_children(threshold.shape[0])
    leaf = hard.route(x, mean, scale, children, _array(weight, dtype), _array(threshold, dtype), standardized.numpy())
    return torch.from_numpy(leaf), standardized


def _array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    return np.ascontiguousarray((tensor if tensor.dtype == dtype else tensor.to(dtype)).numpy(force=True))
