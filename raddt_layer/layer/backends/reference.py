"""The reference backend: the formulas of `functional`, for every leaf and row, in chunks that bound the memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ... import functional, losses
from ...torch_state import is_on_host, is_ordinary, is_readable
from ..batch import Batch, only_rows, widest_float
from ..leaves import Leaves
from ..router import Router
from ..targets import CustomLoss, leaf_losses

MAX_SPREAD = 50.0  # a blend of float32 probabilities underflows not far beyond e**-50
MAX_LEAVES_AT_ONCE = 256  # a device pays for each operator, so it weighs up to so many leaves rather than walk down
_CHUNK_CELLS = 2**24  # rows × leaves × outputs
_NEGLIGIBLE_SHARE = 1e-30  # far below e**-MAX_SPREAD. Smaller ones are dropped, as denormal numbers are slow


def blend(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    """(rows, outputs): Σ_t S_t · leaf_t. For a classifier it is the logarithm of the blended probabilities."""
    rows, router = batch.standardized().rows, _held(router, leaves)
    cells = router.shape.n_leaves if leaves.slopes is None else leaves.bias.numel()

    def of_values(rows: Tensor) -> Tensor:
        return functional.blend(router.shares(rows), leaves.values(rows))

    def of_probabilities(rows: Tensor) -> Tensor:
        shares = torch.nn.functional.threshold(router.shares(rows), _NEGLIGIBLE_SHARE, 0.0)
        return functional.blend(shares, leaves.values(rows).softmax(dim=-1))

    def of_log_probabilities(rows: Tensor) -> Tensor:
        return functional.log_blend(router.violations(rows), router.alpha, leaves.outputs(rows))

    if not leaves.loss.has_classes:
        return _in_chunks(of_values, cells, rows)
    if is_on_host(rows):  # then it is free to try the far quicker way, and to see whether that underflowed
        probabilities = _in_chunks(of_probabilities, cells, rows)
        if (probabilities >= math.exp(-MAX_SPREAD)).all():
            return probabilities.log()
    return _in_chunks(of_log_probabilities, leaves.bias.numel(), rows)


def expected_loss(
    batch: Batch, router: Router, leaves: Leaves, y: Tensor, row_weight: Tensor, custom: CustomLoss | None = None
) -> Tensor:
    """(): Σ_rows weight · Σ_t S_t · loss(leaf_t, y). This backend alone also takes a `custom` loss."""
    rows, router = batch.standardized().rows, _held(router, leaves)
    is_product = custom is None and leaves.loss.objective(leaves.slopes is not None) == losses.INNER_PRODUCT

    def row_losses(rows: Tensor, y: Tensor) -> Tensor:
        if is_product:  # which needs no rows × leaves × classes
            each = -y @ leaves.loss.tensor_link(leaves.values(rows)).T
        elif custom is None:
            each = leaves.loss.tensor_value(leaves.outputs(rows), y.unsqueeze(-2))
        else:
            each = leaf_losses(custom, leaves.outputs(rows), y)
        return functional.expected_loss(router.shares(rows), each)

    cells = router.shape.n_leaves if is_product else leaves.bias.numel()
    return (_in_chunks(row_losses, cells, rows, y, may_draw=custom is not None) * row_weight).sum()


def leaf_index(batch: Batch, router: Router) -> Tensor:
    """(rows,): each row's own leaf, or -1 if the row is not finite or meets a NaN."""
    return _route(batch, router)[0]


def predict(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    """(rows, outputs): what that leaf gives, or NaN."""
    leaf, rows = _route(batch, router)
    has_leaf = leaf >= 0
    rows = only_rows(has_leaf, rows, 0).to(router.weight.dtype)  # so that no gradient is NaN
    return only_rows(has_leaf, leaves.own_outputs(rows, leaf.clamp(min=0)))


def nan_unless_finite(result: Tensor, router: Router, leaves: Leaves) -> Tensor:
    """NaN, with NaN gradients, if a parameter is not finite, whether or not a row has met it."""
    parts = router.weight, router.threshold, leaves.bias, leaves.slopes
    tensors = [part.detach() for part in parts if part is not None]
    if is_on_host(result) and is_readable(*tensors) and math.isfinite(sum(part.sum().item() for part in tensors)):
        return result
    numbers = torch.cat([part.flatten() for part in tensors])
    return result.addcmul(result, (numbers - numbers).sum())  # the sum is 0 or NaN


def is_one_chunk(n_rows: int, n_leaves: int) -> bool:
    """Whether the Softmin weights of all rows fit into one chunk."""
    return n_rows * n_leaves <= _CHUNK_CELLS


def _route(batch: Batch, router: Router) -> tuple[Tensor, Tensor]:
    """The leaves, and the standardised rows. Where it can, this works in float64, as a frozen tree does."""
    dtype = widest_float(batch.rows.device) if is_readable(batch.rows) else router.weight.dtype
    rows = batch._replace(rows=batch.rows.to(dtype)).standardized().rows
    weight, threshold = router.weight.detach().to(dtype), router.threshold.detach().to(dtype)
    is_for_device = not rows.is_cpu and is_readable(rows) and 1 < router.shape.n_leaves <= MAX_LEAVES_AT_ONCE
    find = _argmin_at_once if is_for_device and is_one_chunk(len(rows), router.shape.n_leaves) else functional.argmin
    return find(rows.detach(), weight, threshold, router.shape), rows


def _argmin_at_once(rows: Tensor, weight: Tensor, threshold: Tensor, shape: functional.Shape) -> Tensor:
    """`functional.argmin`, from all margins: the leaf without a wrong turn. A NaN on the way leaves several."""
    with torch.autocast(rows.device.type, enabled=False):
        margins = functional.margins(rows, weight, threshold)
        wrong_turns = functional.sum_violations((margins > 0).float() - (margins <= 0).float(), shape)
    is_valid = rows.isfinite().all(dim=1) & ((wrong_turns == 0).sum(dim=1) == 1)
    return torch.where(is_valid, wrong_turns.argmin(dim=1), -1)


def _held(router: Router, leaves: Leaves) -> Router:
    """With a copy of α, which a scheduler may change before the backward pass. A NaN there spoils every result."""
    alpha = nan_unless_finite(router.alpha, router, leaves)
    return router._replace(alpha=alpha.clone() if alpha is router.alpha else alpha)


def _in_chunks(function: Callable[..., Tensor], cells_per_row: int, *per_row: Tensor, may_draw: bool = False) -> Tensor:
    """Each chunk is computed again in the backward pass, so that only one is in memory at a time.

    The random state is kept for that only if the function `may_draw` numbers, since a CUDA graph cannot read it.
    """
    size = max(_CHUNK_CELLS // cells_per_row, 1)
    if not is_ordinary(*per_row) or len(per_row[0]) <= size:
        return function(*per_row)
    chunks = zip(*(tensor.split(size) for tensor in per_row), strict=True)
    results = [checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=may_draw) for chunk in chunks]
    return torch.cat(results)
