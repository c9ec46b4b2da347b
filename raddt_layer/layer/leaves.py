"""The leaves of a tree: the part that gives the outputs. They are constant, linear, or share one linear map."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import checks, functional, losses
from ..losses import Loss
from . import grouped
from .batch import single
from .state import calibration, parameters

OwnValues = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of the rows, their leaves, bias and slopes

KINDS = (*checks.LEAF_KINDS, "shared")

# The parameters of shared leaves are multiplied by these, so that under Adam they learn so much slower than the splits.
# At the splits' rate the slopes are too noisy, and the leaves' own biases too sure.
SHARED_SLOPE_SCALE = 0.3
SHARED_BIAS_SCALE = 0.1


class Leaves(NamedTuple):
    """A layer's leaves as they are in one call. They act on standardised rows (rows, features).

    A leaf's *values* are `bias + slopes @ row`, and its *outputs* are those after the loss's link, such as log-softmax.
    """

    bias: Tensor  # (leaves, outputs)
    slopes: Tensor | None  # (leaves, outputs, features)
    loss: Loss
    bounds: Tensor | None = None  # (2, leaves, outputs), of the values
    shared_slopes: Tensor | None = None  # (outputs, features). With it, `slopes` are corrections: see `whole`

    @staticmethod
    def of(tree: Any, hard: bool = False, in_use: bool = True) -> "Leaves":
        """Those of a `HardObliqueTree`, as its soft tree has them, or as its `hard` one does.

        Unless `in_use`, there is one for each row of the parameters, though `sparsify` may have removed it.
        """
        bias = single(tree.leaf_bias)
        slopes = None if tree.leaves == "constant" else single(tree.leaf_weight)
        leaves = Leaves(bias, slopes, losses.for_task(tree.task), tree.leaf_bounds)
        if tree.leaves == "shared":
            bias = single(tree.shared_bias) + SHARED_BIAS_SCALE * bias
            leaves = leaves._replace(bias=bias, shared_slopes=single(tree.shared_weight))
            if not hard or tree.leaf_mask is not None:
                leaves = leaves.whole()
        elif hard and (offsets := calibration.of(tree)) is not None:
            leaves = leaves._replace(bias=bias + offsets)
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
        )

    def whole(self) -> "Leaves":
        """The same leaves, with the shared slopes worked into `slopes`."""
        if self.slopes is None or self.shared_slopes is None:
            return self
        return self._replace(slopes=SHARED_SLOPE_SCALE * (self.shared_slopes + self.slopes), shared_slopes=None)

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
        if self.bounds is not None:
            values = values.clamp(*self.bounds.index_select(1, leaf).unbind())
        return self.loss.tensor_link(values)
