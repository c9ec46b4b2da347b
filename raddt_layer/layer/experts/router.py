"""TreeRouter: a hard tree without leaf values, which tells each row where to go."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, softshrink

from ... import checks, functional, topology
from ...ranks import SumOverRanks
from ...torch_state import in_torch_func, is_on_host
from .. import backends
from ..batch import Batch, Standardizer, Statistics, full_precision, only_rows
from ..module import TreeModule
from ..router import Router, norms
from ..state import calls, parameters
from ..targets import row_mask
from . import beam

DEFAULT_ALPHA = 1.5

_STARTING_NORM = 0.3  # only a split's direction counts, and a short one turns sooner at the rest of the model's rate
_TOLERATED_IMBALANCE = 0.3  # (right - left) / (right + left): a split may send 65 % of its rows one way
_BALANCING_ROWS = 256  # a split moves by half of its estimated error after a batch in which so many rows reach it
_MAX_DISTANCE = 4.0  # standard deviations. A row further from a split counts as this far, so an outlier moves it little
_MAX_SPREAD = 20.0  # the same for a feature, in the statistics
_SETTLED_ROWS = 64  # from so many on, the statistics can tell an outlier


class TreeRouter(TreeModule):
    """A complete oblique tree that gives each row its own leaf, and the leaves that it misses most narrowly.

    The splits act on inputs that are standardised by running statistics. In `train()`, each call adds its rows to
    those, and moves every lopsided split toward the median of its rows, which keeps the leaves in use with no term in
    the loss. Both happen after the call's result is fixed, so that a row's result depends on no other row of its batch.
    Neither happens while the splits are frozen.

    Args:
        in_features: the width of a row.
        depth: the tree has 2**depth leaves. At most 24.
        alpha: the sharpness of Softmin, which turns the leaves' violations into weights. It needs no schedule.
        device: that of the parameters, as in `nn.Linear`.
        dtype: that of the parameters. Under autocast and in half precision the routing stays in float32.

    Examples:
        >>> router = TreeRouter(8, depth=3)
        >>> leaves, weights = router(torch.randn(4, 10, 8), k=2)
        >>> leaves.shape, weights.shape
        (torch.Size([4, 10, 2]), torch.Size([4, 10, 2]))

    Note: With the rest of torch
        This holds for `TreeExperts` and `TreeFeedForward` too, whose experts follow autocast.

        - In `DistributedDataParallel` all ranks keep the same router. An expert without rows gets a gradient of zero,
          so `find_unused_parameters` is not needed.
        - Under activation checkpointing, a recomputed call routes as it did the first time, and counts once.
        - The statistics and the balancing are buffers, so they are in `state_dict`. In transformers'
          `from_pretrained`, a block that the checkpoint lacks starts fresh.
        - `torch.compile` works, with `fullgraph=True` too. A compiled router cannot tell that it is recomputed or that
          there are other ranks: do not checkpoint it, and leave DDP's `broadcast_buffers` on.
        - Both of torch's ONNX exporters work in `eval()`, with a dynamic batch.
    """

    standardizer: Standardizer
    balance_offset: Tensor  # (splits,): what balancing has added to the thresholds of the unit-norm splits

    def __init__(
        self,
        in_features: int,
        depth: int,
        *,
        alpha: float = DEFAULT_ALPHA,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features = checks.integer("in_features", in_features, 1, checks.MAX_WIDTH)
        children = topology.heap(checks.complete_depth(depth, (in_features + 1) * torch.float32.itemsize))
        super().__init__(in_features, children, alpha, normalize=True, backend="auto", device=device, dtype=dtype)
        self.register_buffer("balance_offset", torch.empty_like(self.split_threshold, dtype=self._dtype))
        self.reset_parameters()

    def forward(self, x: Tensor, k: int = 2, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each row's `k` nearest leaves, with its own first, and Softmin weights over them. Each is (..., k).

        The nearest leaves are those of least `violations`. A row that is not finite gives the leaves -1 and the weights
        NaN. It harms no other row and no gradient, and is left out of the statistics and the balancing.

        Args:
            x: the rows, (..., in_features).
            k: the number of leaves for each row. The splits get a gradient only if it is 2 or more.
            mask: (...,). Rows where it is False, such as padding, change neither the statistics nor the balancing.
        """
        n_leaves = self.n_leaves
        k = checks.integer(f"k, in a tree of {n_leaves} leaves,", k, 1, n_leaves)
        rows = self._rows(x)
        shape = x.shape[:-1]
        counted = row_mask(mask, shape)
        if k == 1 and (n_leaves == 1 or not self.training):
            leaves = self._leaf_of(rows)
            weights = torch.ones_like(leaves, dtype=self.split_threshold.dtype)
            weights = only_rows(have_leaves(leaves), weights)
        else:
            with full_precision(x):
                leaves, weights = self._search(rows, k, counted)
        return leaves.reshape(*shape, k), weights.reshape(*shape, k)

    def extra_repr(self) -> str:
        alpha = "" if self.softmin_alpha.is_meta else f", alpha={self.alpha:.3g}"
        return f"in_features={self.in_features}, depth={self.depth}{alpha}"

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new splits, and reset α, the input statistics, the balancing and what `sparsify` did."""
        self._reset_state()
        directions = normalize(torch.randn_like(self.split_weight, dtype=self._dtype), dim=1)
        self.split_weight.copy_(_STARTING_NORM * directions)
        self.split_threshold.zero_()

    def _reset_state(self) -> None:
        super()._reset_state()
        self.balance_offset.zero_()

    def _follow_inputs(self, shift: Tensor, stretch: Tensor) -> None:
        fold_balance(self)
        super()._follow_inputs(shift, stretch)

    def _router(self) -> Router:
        return _balanced(Router.of(self), self.balance_offset)

    def _leaf_of(self, rows: Tensor) -> Tensor:
        return self._own_leaf(rows, Router.of(self), self.standardizer.running, self.balance_offset)

    def _own_leaf(self, rows: Tensor, router: Router, statistics: Statistics, offset: Tensor) -> Tensor:
        """A margin's sign does not depend on its split's norm, so the offsets are scaled, and not the weights."""
        threshold = router.threshold.addcmul(offset, norms(router.weight.detach()))
        router = router._replace(threshold=threshold)
        batch = Batch(rows if rows.dtype == threshold.dtype else rows.to(threshold.dtype), statistics)
        return backends.choose(self._backend, batch, router, None, soft=False).leaf_index(batch, router)

    def _search(self, raw_rows: Tensor, k: int, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's `k` leaves, and their weights."""
        batch, adapts = self._screened(raw_rows, counted), self._adapts
        rows, buffers = batch.rows, [*self.standardizer.running, self.balance_offset]
        state, group, is_repeated = calls.begin(self, rows, buffers) if adapts else (buffers, None, False)
        copy = _opaque_copy if self.training and torch.compiler.is_compiling() else torch.clone
        *running, offset = [copy(buffer) for buffer in state]  # which a later call does not change
        statistics, router = Statistics(*running), Router.of(self)
        own_leaf = self._own_leaf(raw_rows, router, statistics, offset)

        mean, scale = statistics.stored(self._dtype)
        router = _balanced(router, offset)
        leaves, violations, path = beam.search((rows - mean) / scale, router, own_leaf.clamp(min=0), k)
        weights = functional.softmin(violations, router.alpha).to(self.split_threshold.dtype)

        if adapts and not is_repeated:
            if in_torch_func():
                raise RuntimeError("torch.func cannot update a router's statistics: call eval() on the TreeRouter")
            self._adapt(rows.detach(), path, batch.counted, group)
        finite = have_leaves(own_leaf)
        return only_rows(finite, leaves, -1), only_rows(finite, weights)

    @torch.no_grad()
    def _adapt(self, rows: Tensor, path: beam.Path, counted: Tensor | None, group: Any) -> None:
        """Balance the splits and update the statistics, by the `counted` rows (None: all) of all ranks."""
        tally = _tally(path, counted, n_splits=self.balance_offset.shape[0])
        if group is not None:
            tally = SumOverRanks.apply(tally, group)
        had_statistics = self.standardizer.rows_seen > 0  # without them, the margins say nothing about the next batch
        self.balance_offset.add_(torch.where(had_statistics, _balancing_step(tally), 0))
        mean, scale = self.input_statistics()
        moderated = rows.clamp(mean - _MAX_SPREAD * scale, mean + _MAX_SPREAD * scale)
        is_settled = self.standardizer.rows_seen >= _SETTLED_ROWS
        self.standardizer.running.add(torch.where(is_settled, moderated, rows), counted, group, forgets=True)


def have_leaves(leaves: Tensor) -> Tensor | None:
    """Where `leaves` is not -1. None if it never is, and to see that is free."""
    if is_on_host(leaves):
        values = leaves.numpy()
        if values.size == 0 or values.item(values.argmin()) >= 0:  # `min` takes several times as long to start
            return None
    return leaves >= 0


def _balanced(router: Router, offset: Tensor) -> Router:
    """With the splits that Softmin sees, and a copy of α, which a scheduler may change before the backward pass."""
    router = router.divided()
    return router._replace(threshold=router.threshold + offset, alpha=router.alpha.clone())


@torch.no_grad()
def fold_balance(router: TreeRouter) -> None:
    """Move the balance into the thresholds, so that the parameters alone say where the splits are. No split moves."""
    moved = router.balance_offset * norms(Router.of(router).weight)
    parameters.write(router, split_threshold=router.split_threshold + moved)
    router.balance_offset.zero_()


@torch.library.custom_op("raddt_layer::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    """A copy that the compiler keeps for the backward pass. It would redo a plain one, from buffers that changed."""
    return tensor.clone()


_opaque_copy.register_fake(lambda tensor: torch.empty_like(tensor))


def _tally(path: beam.Path, counted: Tensor | None, n_splits: int) -> Tensor:
    """(3, splits): how many rows reach each split, how many of them go right, and their total distance from it."""
    distances = path.margins.detach().abs().nan_to_num().clamp(max=_MAX_DISTANCE)
    terms = torch.stack([torch.ones_like(distances), path.sides.to(distances.dtype), distances])
    if counted is not None:
        terms = terms * counted.unsqueeze(1)
    return terms.new_zeros(3, n_splits).scatter_add(1, path.splits.reshape(1, -1).expand(3, -1), terms.flatten(1))


def _balancing_step(tally: Tensor) -> Tensor:
    """(splits,): how far to move each threshold.

    The imbalance times the rows' mean distance estimates the way to their median, at any scale: it is exact for a
    tight cluster on one side, and about two thirds of the way for normal margins that are nearly balanced.
    """
    n_rows, n_right, total_distance = tally
    imbalance = (2 * n_right - n_rows) / n_rows.clamp(min=1)
    return softshrink(imbalance, _TOLERATED_IMBALANCE) * total_distance / (n_rows + _BALANCING_ROWS)
