"""The grouped product: sort the rows by leaf, multiply each leaf's rows by its own matrix, and put them back."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional
from ..torch_state import is_ordinary

# Gathering a copy of its leaf's matrix for each row is quickest while the copies are small. In copied numbers:
_NARROW_CELLS = 4  # for each of a row's inputs and outputs; a matrix with no more is narrow
_CELLS_PER_PRODUCT = 2**13  # what it costs to start one leaf's matrix product
_SORTING_CELLS = 2**17  # what it costs to set up the groups
_MAX_GATHERED_CELLS = 2**20  # of matrices that are not narrow


def own_leaf_values(x: Tensor, leaf: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None) -> Tensor:
    """`functional.leaf_outputs` for each row's `leaf`, in memory that does not grow with rows × inputs × outputs."""
    if leaf_weight is None or _is_cheap_to_gather(x, leaf_weight):
        return functional.leaf_outputs(x, leaf_bias, leaf_weight, leaf)
    groups = Groups(leaf, leaf_weight.shape[0])
    return groups.unsort(groups.linear(groups.sort(x), leaf_weight, leaf_bias))


def _is_cheap_to_gather(x: Tensor, leaf_weight: Tensor) -> bool:
    n_leaves, n_outputs, n_inputs = map(int, leaf_weight.shape)
    cells = n_outputs * n_inputs
    is_narrow = cells <= _NARROW_CELLS * (n_inputs + n_outputs)
    if not is_ordinary(x):  # a graph serves any number of rows
        return is_narrow
    n_rows = x.shape[0]
    gathered = n_rows * cells
    if gathered > _MAX_GATHERED_CELLS and not is_narrow:
        return False
    sorted_cells = n_rows * (n_inputs + n_outputs)
    return gathered <= _SORTING_CELLS + sorted_cells + _CELLS_PER_PRODUCT * min(n_leaves, n_rows)


class _Runs(NamedTuple):
    """The leaves that have rows, from the left, and how many each has."""

    leaves: list[int]
    sizes: list[int]


class Groups:
    """Rows grouped by `leaf` (rows,), which holds integers from 0 to `n_leaves` - 1. Every method is differentiable.

    >>> groups = Groups(torch.tensor([1, 0, 1]), n_leaves=2)
    >>> rows = groups.sort(torch.tensor([[1.0], [2.0], [3.0]]))
    >>> weight = torch.tensor([[[10.0]], [[-1.0]]])
    >>> groups.unsort(groups.linear(rows, weight, torch.zeros(2, 1))).flatten()
    tensor([-1., 20., -3.])
    """

    def __init__(self, leaf: Tensor, n_leaves: int) -> None:
        self.n_leaves = n_leaves
        self._is_eager = is_ordinary(leaf)
        # ONNX has no stable sort. The order within a leaf decides only how a sum over its rows is rounded.
        self._leaf, self._order = leaf.sort(stable=True) if self._is_eager else leaf.sort()
        self._position = torch.arange(leaf.shape[0], device=leaf.device)
        self._inverse = torch.zeros_like(self._order).scatter(0, self._order, self._position)

    def sort(self, x: Tensor) -> Tensor:
        """(rows, ...): the first leaf's rows, then the second's, and so on."""
        return _permute(x, self._order, self._inverse)

    def unsort(self, y: Tensor) -> Tensor:
        """(rows, ...): sorted rows, back in their first order."""
        return _permute(y, self._inverse, self._order)

    def split(self, sorted_x: Tensor) -> tuple[Tensor, ...]:
        """Each leaf's rows, which may be none. Their shapes depend on the data, which `torch.vmap` does not allow."""
        if torch.jit.is_tracing():  # a trace would keep the example's counts
            return tuple(sorted_x[self._leaf == leaf] for leaf in range(self.n_leaves))
        counts = self._leaf.new_zeros(self.n_leaves).scatter_add(0, self._leaf, torch.ones_like(self._leaf))
        return sorted_x.split(counts.tolist())

    def linear(self, sorted_x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(rows, outputs): `weight[leaf] @ row + bias[leaf]` for each of the sorted rows (rows, inputs).

        `weight` is (leaves, outputs, inputs) and `bias` (leaves, outputs). Autocast acts as it does on `nn.Linear`.
        """
        sorted_x, weight, bias = (_autocast(tensor) for tensor in (sorted_x, weight, bias))
        if not (self._is_eager and is_ordinary(sorted_x, weight, bias)):
            return self._linear_in_blocks(sorted_x, weight, bias)
        return _LinearByLeaf.apply(sorted_x, weight, bias, self._runs)

    @cached_property
    def _runs(self) -> _Runs:
        leaves, sizes = self._leaf.unique_consecutive(return_counts=True)
        return _Runs(leaves.tolist(), sizes.tolist())

    def _linear_in_blocks(self, sorted_x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`linear` for a graph: one batched product, whose shapes do not depend on the rows' leaves.

        The sorted rows are cut into as many equal stretches as there are leaves, and again wherever the leaf changes.
        That gives fewer than two pieces for each leaf. Each is padded with zeros to a block as long as a stretch.
        """
        n_blocks = 2 * self.n_leaves - 1
        length = self._leaf.shape[0] // self.n_leaves + 2  # never 1, for which torch.export would fix the batch size
        stretch = self._position // length
        slot = self._position - stretch * length
        block = stretch + self._leaf  # both only rise, so no two pieces have the same sum
        block_leaf = self._leaf.new_zeros(n_blocks).scatter(0, block, self._leaf)

        blocks = sorted_x.new_zeros(n_blocks, length, weight.shape[2]).index_put((block, slot), sorted_x)
        products = blocks @ weight.index_select(0, block_leaf).transpose(1, 2)  # (blocks, length, outputs)
        return products[block, slot] + bias.index_select(0, self._leaf)


def _autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product. It passes over products that are given `out`."""
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def _permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    if x.requires_grad and is_ordinary(x, order):
        return _Permute.apply(x, order, inverse)
    return x.index_select(0, order)


class _Permute(torch.autograd.Function):
    """`x[order]`. Its gradient is permuted back, which is quicker than autograd's adding of rows to zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        return grad.index_select(0, inverse), None, None


class _LinearByLeaf(torch.autograd.Function):
    """One matrix product for each leaf that has rows, written straight into its part of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, runs: _Runs) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.runs = runs
        result = x.new_empty(len(x), weight.shape[1])
        transposed = weight.transpose(1, 2)
        for leaf, rows, out in zip(runs.leaves, _parts(x, runs), _parts(result, runs), strict=True):
            torch.addmm(bias[leaf], rows, transposed[leaf], out=out)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *_gradients(grad, x, weight, ctx.runs, ctx.needs_input_grad), None


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, runs: _Runs, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Those of the sorted rows, the weight and the bias."""
    if runs.leaves and (torch.is_grad_enabled() or not is_ordinary(grad)):
        return _composable_gradients(grad, x, weight, runs)
    needs_x, needs_weight, needs_bias = needed[:3]
    grads = _parts(grad.contiguous(), runs)
    allocate = weight.new_empty if len(runs.leaves) == len(weight) else weight.new_zeros
    grad_x = grad_weight = grad_bias = None
    if needs_x:
        grad_x = x.new_empty(x.shape)
        for leaf, part, out in zip(runs.leaves, grads, _parts(grad_x, runs), strict=True):
            torch.mm(part, weight[leaf], out=out)
    if needs_weight:
        grad_weight = allocate(weight.shape)
        for leaf, part, rows in zip(runs.leaves, grads, _parts(x, runs), strict=True):
            torch.mm(part.t(), rows, out=grad_weight[leaf])
    if needs_bias:
        grad_bias = allocate(weight.shape[:2])
        for leaf, part in zip(runs.leaves, grads, strict=True):
            torch.sum(part, dim=0, out=grad_bias[leaf])
    return grad_x, grad_weight, grad_bias


def _composable_gradients(grad: Tensor, x: Tensor, weight: Tensor, runs: _Runs) -> tuple[Tensor, Tensor, Tensor]:
    """`_gradients`, in operations that can be differentiated again, or batched."""
    leaves = torch.tensor(runs.leaves, device=weight.device)
    grads = _parts(grad, runs)
    grad_x = torch.cat([part @ matrix for part, matrix in zip(grads, weight[leaves].unbind(), strict=True)])
    matrices = torch.stack([part.t() @ rows for part, rows in zip(grads, _parts(x, runs), strict=True)])
    sums = torch.stack([part.sum(dim=0) for part in grads])
    grad_weight = matrices.new_zeros(weight.shape).index_copy(0, leaves, matrices)
    grad_bias = sums.new_zeros(weight.shape[:2]).index_copy(0, leaves, sums)
    return grad_x, grad_weight, grad_bias


def _parts(sorted_rows: Tensor, runs: _Runs) -> tuple[Tensor, ...]:
    return sorted_rows.split_with_sizes(runs.sizes)
