"""The grouped product: sort the rows by leaf, multiply each leaf's rows by its own matrix, and put them back."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .. import functional
from ..torch_state import is_ordinary

# Gathering a copy of its leaf's matrix for each row is quickest while the copies are small. In copied numbers:
_NARROW_CELLS = 4  # for each of a row's inputs and outputs; a matrix with no more is narrow
_CELLS_PER_PRODUCT = 2**13  # what it costs to start one leaf's matrix product
_SORTING_CELLS = 2**17  # what it costs to set up the groups
_MAX_GATHERED_CELLS = 2**20  # of matrices that are not narrow

_Sizes = dict[int, int]  # the leaves that may have rows, from the left, and how many each has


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
        self._is_on_host = self._is_eager and leaf.is_cpu
        self._sizes = _nonzero(np.bincount(leaf.numpy())) if self._is_on_host else {}
        self._is_one_group = len(self._sizes) == 1
        self._leaf = leaf
        if not self._is_one_group:
            # ONNX has no stable sort. The order within a leaf decides only how a sum over its rows is rounded.
            self._leaf, self._order = leaf.sort(stable=True) if self._is_eager else leaf.sort()
            position = torch.arange(leaf.shape[0], device=leaf.device)
            self._inverse = torch.zeros_like(self._order).scatter(0, self._order, position)

    @classmethod
    def to_split(cls, leaves: Tensor, n_leaves: int) -> list[Self]:
        """The groups by each column of `leaves` (rows, k), ready to `split`. One wait for a device counts them all."""
        by_column = [cls(leaf, n_leaves) for leaf in leaves.unbind(1)]
        if not (by_column[0]._is_on_host or torch.jit.is_tracing()):
            counts = leaves.new_zeros(n_leaves, len(by_column)).scatter_add(0, leaves, torch.ones_like(leaves))
            for groups, sizes in zip(by_column, counts.t().tolist(), strict=True):
                groups._sizes = _nonzero(np.array(sizes)) if groups._is_eager else dict(enumerate(sizes))
        return by_column

    def sort(self, x: Tensor) -> Tensor:
        """(rows, ...): the first leaf's rows, then the second's, and so on."""
        return x if self._is_one_group else _permute(x, self._order, self._inverse)

    def unsort(self, y: Tensor) -> Tensor:
        """(rows, ...): sorted rows, back in their first order."""
        return y if self._is_one_group else _permute(y, self._inverse, self._order)

    def split(self, x: Tensor, keeps_empty: bool) -> dict[int, Tensor]:
        """A copy of each leaf's rows, which may be changed in place. A graph always keeps the leaves that have none.

        The shapes depend on the data, which `torch.vmap` does not allow.
        """
        copy = x.clone(memory_format=torch.contiguous_format) if self._is_one_group else self.sort(x)
        if torch.jit.is_tracing():  # a trace would keep the example's counts
            return {leaf: copy[self._leaf == leaf] for leaf in range(self.n_leaves)}
        if not self._is_eager:
            return {leaf: part.clone() for leaf, part in enumerate(_parts(copy, self._sizes))}
        sizes = dict.fromkeys(range(self.n_leaves), 0) | self._sizes if keeps_empty else self._sizes
        parts = copy.unsafe_split_with_sizes(list(sizes.values()))  # safe, as only the parts can be changed
        return dict(zip(sizes, parts, strict=True))

    def linear(self, sorted_x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(rows, outputs): `weight[leaf] @ row + bias[leaf]` for each of the sorted rows (rows, inputs).

        `weight` is (leaves, outputs, inputs) and `bias` (leaves, outputs). Autocast acts as it does on `nn.Linear`.
        """
        if self._is_one_group:
            (leaf,) = self._sizes
            return torch.nn.functional.linear(sorted_x, weight[leaf], bias[leaf])
        if not (self._is_on_host and is_ordinary(sorted_x, weight, bias)):
            return self._linear_in_blocks(sorted_x, weight, bias)
        return _LinearByLeaf.apply(_autocast(sorted_x), _autocast(weight), _autocast(bias), self._sizes)

    def _linear_in_blocks(self, sorted_x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`linear` for a graph or a device: one batched product, whose shapes do not depend on the rows' leaves.

        The sorted rows are cut into as many equal stretches as there are leaves, and again wherever the leaf changes.
        That gives fewer than two pieces for each leaf. Each is padded with zeros to a block as long as a stretch.
        """
        n_rows = self._leaf.shape[0]
        n_blocks = 2 * self.n_leaves - 1
        offsets = _autocast(bias.index_select(0, self._leaf))
        sorted_x = _autocast(sorted_x)

        def matrices(leaf: Tensor) -> Tensor:
            return _autocast(weight.index_select(0, leaf)).transpose(1, 2)

        if self._is_eager and n_rows <= n_blocks:  # a block for each row then copies fewer matrices
            return (sorted_x.unsqueeze(1) @ matrices(self._leaf)).squeeze(1) + offsets

        length = n_rows // self.n_leaves + 2  # never 1, for which torch.export would fix the batch size
        position = torch.arange(n_rows, device=sorted_x.device)
        stretch = position // length
        slot = position - stretch * length
        block = stretch + self._leaf  # both only rise, so no two pieces have the same sum
        block_leaf = self._leaf.new_zeros(n_blocks).scatter(0, block, self._leaf)
        blocks = sorted_x.new_zeros(n_blocks, length, weight.shape[2]).index_put((block, slot), sorted_x)
        return (blocks @ matrices(block_leaf))[block, slot] + offsets


def _nonzero(counts: np.ndarray) -> _Sizes:
    return {leaf: counts.item(leaf) for leaf in counts.nonzero()[0].tolist()}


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
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, sizes: _Sizes) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = sizes
        result = x.new_empty(len(x), weight.shape[1])
        transposed = weight.transpose(1, 2)
        for leaf, rows, out in zip(sizes, _parts(x, sizes), _parts(result, sizes), strict=True):
            torch.addmm(bias[leaf], rows, transposed[leaf], out=out)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """In place, and not by `out`, so that it can be differentiated again, or batched."""
        x, weight = ctx.saved_tensors
        sizes, (needs_x, needs_weight, needs_bias, _) = ctx.sizes, ctx.needs_input_grad
        allocate = grad.new_empty if len(sizes) == len(weight) else grad.new_zeros
        grad_x = grad.new_empty(x.shape) if needs_x else None
        grad_weight = allocate(weight.shape) if needs_weight else None
        grad_bias = allocate(weight.shape[:2]) if needs_bias else None
        start = 0
        for leaf, part, rows in zip(sizes, _parts(grad.contiguous(), sizes), _parts(x, sizes), strict=True):
            if grad_x is not None:
                grad_x.narrow(0, start, sizes[leaf]).addmm_(part, weight[leaf], beta=0)
            if grad_weight is not None:
                grad_weight[leaf].addmm_(part.t(), rows, beta=0)
            if grad_bias is not None:
                grad_bias[leaf] = part.sum(dim=0)
            start += sizes[leaf]
        return grad_x, grad_weight, grad_bias, None


def _parts(sorted_rows: Tensor, sizes: _Sizes) -> tuple[Tensor, ...]:
    return sorted_rows.split_with_sizes(list(sizes.values()))
