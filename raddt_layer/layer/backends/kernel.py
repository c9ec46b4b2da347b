"""The kernel backend: numba standardises, routes and blends a batch, in one node of torch's graph.

It hands a call to the reference where it finds that it cannot serve: for a parameter that is not finite, a probability
that underflows, and a gradient that is to be differentiated again or is batched.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import losses
from ...kernels.layout import BY_BATCH, BY_STORED, LANES, LOG_SOFTMAX, MIN_BATCH, NO_LINK, RAW, SOFTMAX
from ...torch_state import is_ordinary
from .. import grouped
from ..batch import Batch, moments, only_rows
from ..leaves import Leaves
from ..router import Router
from . import reference
from .frontier import blend_probabilities, cutoff

Gradients = Callable[[np.ndarray], Sequence[np.ndarray]]  # from that of a result to those of a `_Call`'s tensors

_NO_STATISTICS: tuple[np.ndarray, ...] = (*[np.empty(0, np.float32)] * 3, np.zeros((), np.int64))

# The kernels scale on one thread, so with more than a few, torch scales a large batch or tree.
_FEW_THREADS = 2
_MAX_SCALED_CELLS = 2**16  # rows × features, and leaves × features
_FEW_PRODUCTS = 2**17  # of linear leaves in `eval()`. More than that are worth sorting the rows by their leaf
_MIN_WIDE_OUTPUTS = 4
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def blend(batch: Batch, router: Router, leaves: Leaves, known: Tensor | None = None) -> Tensor:
    """A caller that wants only the gradients saves a sweep by giving the `known` result."""
    has_classes, is_linear = leaves.loss.has_classes, leaves.slopes is not None
    link = SOFTMAX if has_classes and not is_linear else NO_LINK  # constant leaves take it once, and not for each row
    call = _Call(batch, router, leaves, reference.blend, link, softmax=has_classes and is_linear)
    step, of_rows = call.step, batch.rows.requires_grad
    if math.isnan(step.spread):
        return call.by_reference(*call.tensors)

    def blend_at(tau: float) -> np.ndarray:
        step.cutoff = tau
        if known is None:
            return step.blend()
        return np.exp(_array(known)) if has_classes else _array(known)

    if not has_classes:
        return call.attach(blend_at(step.cutoff), lambda grad: step.gradients_of_blend(grad, of_rows))
    blended = blend_probabilities(blend_at, step.cutoff, None if is_linear else step.spread)
    if blended is None:
        return call.by_reference(*call.tensors)
    return call.attach(np.log(blended), lambda grad: step.gradients_of_blend(grad / blended, of_rows))


def expected_loss(batch: Batch, router: Router, leaves: Leaves, y: Tensor, row_weight: Tensor) -> Tensor:
    """The result is one number, so one sweep gives it and its gradients."""
    objective = leaves.loss.objective(linear=leaves.slopes is not None)
    is_product = objective == losses.INNER_PRODUCT  # of the leaves' log-probabilities and minus the target
    in_torch = partial(reference.expected_loss, y=y, row_weight=row_weight)
    link = LOG_SOFTMAX if is_product else NO_LINK
    call = _Call(batch, router, leaves, in_torch, link, softmax=objective == losses.CROSS_ENTROPY)
    if math.isnan(call.step.spread):
        return call.by_reference(*call.tensors)
    target, weight = _array(-y if is_product else y), _array(row_weight)
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
    row_losses, grads = call.step.losses(objective, target, weight, backward, backward and batch.rows.requires_grad)
    return call.attach(np.asarray((row_losses[:, 0] * weight).sum()), lambda grad: [part * grad for part in grads])


def leaf_index(batch: Batch, router: Router) -> Tensor:
    return torch.from_numpy(_route(batch, router, keeps_rows=False)[0])


def predict(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    is_linear, has_grad = leaves.slopes is not None, torch.is_grad_enabled()
    if is_linear and has_grad and batch.rows.requires_grad:
        return reference.predict(batch, router, leaves)
    leaf, n_lost, rows = _route(batch, router, keeps_rows=is_linear)
    own_leaf = torch.from_numpy(leaf.clip(0) if n_lost else leaf)
    outputs = leaves.own_outputs(torch.from_numpy(rows), own_leaf, grouped.own_leaf_values if has_grad else _own_values)
    return only_rows(torch.from_numpy(leaf >= 0), outputs) if n_lost else outputs


def _own_values(rows: Tensor, leaf: Tensor, bias: Tensor, slopes: Tensor | None) -> Tensor:
    """`grouped.own_leaf_values`, without a gradient."""
    if slopes is None:
        return torch.from_numpy(_array(bias).take(leaf.numpy(), axis=0))
    x, own, weight, offset = rows.numpy(), leaf.numpy(), _array(slopes), _array(bias)
    if x.size * offset.shape[1] <= _FEW_PRODUCTS:
        values = offset.take(own, axis=0)
        _kernels().add_linear_terms(x, own, weight, values)
        return torch.from_numpy(values)
    if _HAS_AVX512 and x.dtype == np.float32 and x.shape[1] % LANES == 0 and offset.shape[1] >= _MIN_WIDE_OUTPUTS:
        return torch.from_numpy(_kernels().linear_leaves(x, own, weight, offset))
    return grouped.own_leaf_values(rows, leaf, bias, slopes)


def _route(batch: Batch, router: Router, keeps_rows: bool) -> tuple[np.ndarray, int, np.ndarray]:
    """What `hard.route` gives, and the standardised rows, which are empty unless it `keeps_rows`."""
    x = _array(batch.rows if batch.rows.dtype in (torch.float32, torch.float64) else batch.rows.double())
    weight, threshold = _array(router.weight), _array(router.threshold)
    statistics = _NO_STATISTICS[:3] if batch.statistics is None else tuple(map(_array, batch.statistics[:3]))
    rows = np.empty((len(x) if keeps_rows else 0, x.shape[1]), weight.dtype)
    leaf, n_lost = _kernels().route(x, statistics, router.shape.children, weight, threshold, rows)
    return leaf, n_lost, rows


class _Call:
    """One soft call: its tensors, the kernels' `Step` on their arrays, and the same function in torch."""

    def __init__(
        self, batch: Batch, router: Router, leaves: Leaves, in_torch: Callable[..., Tensor], link: int, softmax: bool
    ) -> None:
        (n_rows, n_features), n_leaves = batch.rows.shape, router.shape.n_leaves
        if max(n_rows, n_leaves) * n_features > _MAX_SCALED_CELLS and torch.get_num_threads() > _FEW_THREADS:
            batch, router = batch.standardized(), router.divided()
        statistics = _arrays_of_statistics(batch)
        if statistics is None:
            batch, statistics = batch.standardized(), _NO_STATISTICS
        mode = RAW if batch.statistics is None else BY_BATCH if batch.adapts else BY_STORED

        self.tensors = [batch.rows, router.weight, router.threshold, leaves.bias]
        arrays = [_array(tensor) for tensor in self.tensors]
        if leaves.slopes is None:
            arrays.append(np.empty((*arrays[3].shape, 0), np.float32))
        else:
            self.tensors.append(leaves.slopes)
            arrays.append(_array(leaves.slopes))
        alpha = router.alpha.item()
        tau = cutoff(n_leaves, alpha)
        self.step = _kernels().Step(
            tuple(arrays), router.shape, alpha, tau, statistics, mode, router.divides_by_norm, link, softmax
        )
        self._for_torch = in_torch, router, leaves, alpha, mode == BY_BATCH and n_rows >= MIN_BATCH

    def attach(self, result: np.ndarray, gradients: Gradients) -> Tensor:
        """The `result` as a node of torch's graph."""
        return _ByKernel.apply((result, gradients, self.by_reference), *self.tensors)

    def by_reference(self, x: Tensor, weight: Tensor, threshold: Tensor, bias: Tensor, slopes: Any = None) -> Tensor:
        """With the α and the statistics that this call had, which may have changed since."""
        in_torch, router, leaves, alpha, by_batch = self._for_torch
        mean, inverse_scale = torch.from_numpy(self.step.scaling[:2])
        if by_batch:  # the batch's statistics have a gradient too, but the floor under its variance has none
            _, mean, var = moments(x.double(), None, None)
            inverse_scale = (var + (inverse_scale**-2 - var.detach())).rsqrt()
        batch = Batch(((x - mean) * inverse_scale).float(), None)
        router = router._replace(weight=weight, threshold=threshold, alpha=x.new_tensor(alpha))
        return in_torch(batch, router, leaves._replace(bias=bias, slopes=slopes))


def _arrays_of_statistics(batch: Batch) -> tuple[np.ndarray, ...] | None:
    """Views, which the kernels change in place. None if they cannot standardise this batch, or need not."""
    if batch.statistics is None or (batch.adapts and (batch.counted is not None or batch.group is not None)):
        return None
    for tensor in batch.statistics:
        if type(tensor) is not Tensor or tensor.requires_grad or not tensor.is_contiguous():
            return None
    return tuple(map(Tensor.numpy, batch.statistics))


class _ByKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[np.ndarray, Gradients, Callable[..., Tensor]], *tensors: Tensor) -> Tensor:
        result, ctx.gradients, ctx.by_reference = call
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors  # raises if one was changed in place: the arrays share their memory
        needed = ctx.needs_input_grad[1:]
        create_graph = torch.is_grad_enabled()
        if not create_graph and is_ordinary(grad):
            arrays = zip(ctx.gradients(_array(grad)), needed, strict=False)
            return None, *[torch.from_numpy(array) if need else None for array, need in arrays]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views keep a path from one input to another, such as a shared parameter, from being counted twice.
            inputs = [tensor.view_as(tensor) for tensor in tensors]
            result, wanted = ctx.by_reference(*inputs), list(compress(inputs, needed))
            found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph, allow_unused=True))
        return None, *[next(found) if need else None for need in needed]


def _array(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.numpy(force=True), order="C")


@cache
def _kernels() -> SimpleNamespace:
    """Imported on first use, as they import numba; and cached, as a small call would feel an import statement."""
    from ...kernels.hard import add_linear_terms, route
    from ...kernels.softmin.step import Step
    from ...kernels.wide import linear_leaves

    return SimpleNamespace(Step=Step, route=route, add_linear_terms=add_linear_terms, linear_leaves=linear_leaves)
