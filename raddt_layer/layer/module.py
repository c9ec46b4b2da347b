"""What `HardObliqueTree` and `TreeRouter` both are: a torch module with splits, a shape, α and input statistics."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .. import checks, migrations, topology
from ..functional import Shape
from ..torch_state import is_readable
from . import backends
from .batch import Batch, Standardizer, Statistics, full_precision, keeping_single, only_rows, single
from .router import Router, norms
from .state import constraints, parameters, pretrained
from .state.calls import RecentRows

Layer = TypeVar("Layer", bound="TreeModule")

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class RowsInUse(NamedTuple):
    """For a tree from which `sparsify` has removed leaves: each split's and each leaf's row in the parameters."""

    splits: Tensor
    leaves: Tensor


class TreeModule(pretrained.StartsItself):
    """The splits of a tree as a torch module. A subclass adds the rest, and ends its constructor with a reset.

    The parameters stand directly on the module, where torch's pruning, parametrisations and `state_dict` look for them.
    Each call gathers them into a `Router`, which does the computing.
    """

    softmin_alpha: Tensor
    nodes: Shape
    rows_in_use: RowsInUse | None

    # The `constraints`.
    split_children: Tensor | None = None  # (splits, 2): each split's two nodes, unless the tree is complete
    leaf_kept: Tensor | None = None  # (leaves,): those that `sparsify` left. The others keep their parameters
    split_mask: Tensor | None = None  # (splits, features): which features a split may use
    leaf_mask: Tensor | None = None  # (leaves, 1, features): which a linear leaf may use
    input_clip: Tensor | None = None  # (2, features): a frozen tree's bounds of the raw rows
    slope_limits: Tensor | None = None  # (2, leaves, outputs): its bounds of what a linear leaf adds to its bias
    leaf_bounds: Tensor | None = None  # (2, leaves, outputs): a policy's bounds of the values, wherever the bias moves

    def __init__(
        self,
        in_features: int,
        children: np.ndarray,
        alpha: float,
        normalize: bool | Literal["manual"],
        backend: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.normalize = checks.choice("normalize", normalize, (True, False, "manual"))
        self.backend = backend
        self._initial_alpha = checks.alpha("alpha", alpha)
        dtype = checks.choice("dtype", torch.get_default_dtype() if dtype is None else dtype, _DTYPES)

        self.split_weight = nn.Parameter(torch.empty(len(children), in_features, device=device, dtype=dtype))
        self.split_threshold = nn.Parameter(torch.empty(len(children), device=device, dtype=dtype))
        device = self.split_weight.device
        self.register_buffer("softmin_alpha", torch.empty((), device=device, dtype=self._dtype))
        self.standardizer = Standardizer(in_features, device, self._dtype) if normalize else None
        is_complete = len(children) + 1 == 2 ** len(topology.levels(children))
        self.split_children = None if is_complete else torch.from_numpy(children)

    def train(self, mode: bool = True) -> Self:
        parameters.clear_masked(self)
        return super().train(mode)

    @property
    def n_leaves(self) -> int:
        """The number of leaves, which is one more than that of splits."""
        return self.nodes.n_leaves

    @property
    def depth(self) -> int:
        """The number of splits on the longest path."""
        return self.nodes.depth

    @property
    def alpha(self) -> float:
        """The sharpness of Softmin. Settable, and part of `state_dict`."""
        value = float(self.softmin_alpha)
        return value if self.softmin_alpha.dtype == torch.float64 else float(str(np.float32(value)))  # 0.1 stays 0.1

    @alpha.setter
    def alpha(self, value: float) -> None:
        self.softmin_alpha.fill_(checks.alpha("alpha", value))

    @property
    def backend(self) -> str:
        """How the tree is computed: "auto", "dense" or "frontier", as in `HardObliqueTree`. Settable."""
        return self._backend

    @backend.setter
    def backend(self, value: str) -> None:
        self._backend = checks.choice("backend", value, backends.NAMES)

    def margins(self, x: Tensor) -> Tensor:
        """z, (..., splits): how far each row of `x` lies to the right of each split, with a gradient in either mode.

        The splits come level by level, as in `freeze()`. Right is the ELSE of the rules, and the "no" of a plot. Unless
        `normalize=False`, the unit is a standard deviation.
        """
        return self._for_each_row(x, lambda rows: self._router().margins(rows))

    def violations(self, x: Tensor) -> Tensor:
        """U, (..., leaves): how far each row of `x` lies on the wrong side of the splits above each leaf, in sum."""
        return self._for_each_row(x, lambda rows: self._router().violations(rows))

    def routing_weights(self, x: Tensor) -> Tensor:
        """The Softmin weights of the rows `x`, S = softmax(-α U), (..., leaves), in either mode."""
        return self._for_each_row(x, lambda rows: self._router().shares(rows))

    def route_standardized(self, rows: Tensor) -> Tensor:
        """The log of `routing_weights`, for finite `rows` that are standardised by `input_statistics()` already.

        It checks nothing, which makes it the quickest way to mix leaves of your own on small batches.
        """
        return self._router().log_shares(rows)

    def leaf_index(self, x: Tensor) -> Tensor:
        """The leaf of each row of `x`, (...,): 0 is the leftmost, ties go left, and a row that is not finite has -1."""
        return self._leaf_of(self._rows(x)).reshape(x.shape[:-1])

    @torch.no_grad()
    def update_statistics(self, x: Tensor, *, keep_tree: bool = False) -> None:
        """Add rows to the stored input statistics. With `normalize="manual"`, nothing else moves them.

        Args:
            x: the rows, (..., in_features). Those that are not finite are left out.
            keep_tree: change the parameters too, so that `eval()` gives what it gave before. If a parametrised one
                cannot take its new values, this raises and changes nothing.
        """
        if self.standardizer is None:
            raise ValueError("update_statistics needs normalize=True or 'manual', got a tree with normalize=False")
        batch = Batch(self._rows(x).to(self._dtype), None).screened()
        old_mean, old_scale = self.input_statistics()
        with parameters.all_or_nothing(self) if keep_tree else nullcontext():
            self.standardizer.running.add(batch.rows, batch.counted, None, forgets=self.normalize is True)
            if keep_tree:
                mean, scale = self.input_statistics()
                self._follow_inputs(shift=(mean - old_mean) / old_scale, stretch=scale / old_scale)

    def input_statistics(self) -> tuple[Tensor, Tensor]:
        """The stored mean and scale: the parameters act on `(x - mean) / scale`. 0 and 1 with `normalize=False`."""
        if self.standardizer is None:
            return self.split_weight.new_zeros(self.in_features), self.split_weight.new_ones(self.in_features)
        mean, scale = self.standardizer.running.stored(self._dtype)
        return mean.clone(), scale

    @cached_property
    def recent_rows(self) -> RecentRows:
        """A sample of what the tree was last trained on, for `sparsify`."""
        return RecentRows()

    # The steps of a call.

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of all arithmetic: half precision would flip splits."""
        return torch.float64 if self.split_threshold.dtype == torch.float64 else torch.float32

    @property
    def _statistics(self) -> Statistics | None:
        return self.standardizer.running if self.normalize else None  # type: ignore[union-attr]

    @property
    def _adapts(self) -> bool:
        """Whether a call changes the tree's buffers. Those of a frozen tree stay, as no optimiser would follow them."""
        if not self.training:
            return False
        splits = (tensor for name, tensor in self.named_parameters() if "split_" in name)
        return self.split_threshold.requires_grad or any(tensor.requires_grad for tensor in splits)

    def _router(self) -> Router:
        return Router.of(self)

    def _rows(self, x: Tensor) -> Tensor:
        """`x` as (rows, features), with its finite values within the input clip. Every computation starts here."""
        parameters.refresh(self)
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"x must be a tensor of real numbers, got {x.dtype if isinstance(x, Tensor) else type(x)}")
        checks.width("x", x.shape, self.in_features)
        rows = x if x.ndim == 2 else x.reshape(-1, self.in_features)
        if self.input_clip is None:
            return rows
        return torch.where(rows.isfinite(), rows.clamp(*self.input_clip.to(rows.device).unbind()), rows)

    def _screened(self, rows: Tensor, counted: Tensor | None) -> Batch:
        """The rows as a soft call takes them. In `train()`, some join the sample of recent rows."""
        dtype = self._dtype
        batch = Batch(rows if rows.dtype == dtype else rows.to(dtype), self._statistics, None, counted).screened()
        if self.training and is_readable(rows):
            self.recent_rows.add(batch.rows, batch.counted)
        return batch

    @torch.no_grad()
    def _leaf_of(self, rows: Tensor) -> Tensor:
        batch, router = Batch(rows, self._statistics), self._router()
        return backends.choose(self._backend, batch, router, None, soft=False).leaf_index(batch, router)

    def _for_each_row(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the rows as the stored statistics standardise them."""
        batch = Batch(self._rows(x).to(self._dtype), self._statistics).screened()
        with full_precision(x):
            return self._shaped_like(x, only_rows(batch.finite, function(batch.standardized().rows)))

    def _shaped_like(self, x: Tensor, per_row: Tensor) -> Tensor:
        """In the layer's dtype, and with x's leading axes."""
        dtype = self.split_threshold.dtype
        per_row = per_row if per_row.dtype == dtype else per_row.to(dtype)
        return per_row if x.ndim == 2 else per_row.reshape((*x.shape[:-1], *per_row.shape[1:]))

    # Starting, and changing the state.

    def _reset_state(self) -> None:
        """All that is not a parameter, apart from the shape that the tree was built with."""
        self.alpha = self._initial_alpha
        self.recent_rows = RecentRows()
        for name in constraints.present(self).keys() - {"split_children"}:
            setattr(self, name, None)
        if self.standardizer is not None:
            self.standardizer.reset_parameters()

    def _follow_inputs(self, shift: Tensor, stretch: Tensor) -> None:
        """Make the parameters give for an input x what they gave for `shift + stretch * x`."""
        weight = parameters.masked(single(self.split_weight), self.split_mask)
        weight, threshold = weight * stretch, self.split_threshold - weight @ shift
        norm = norms(weight)
        parameters.write(self, split_weight=weight / norm.unsqueeze(1), split_threshold=threshold / norm)

    def __setattr__(self, name: str, value: Any) -> None:
        """A constraint takes any array. transformers sets it as a parameter, since it is no buffer."""
        if name in constraints.OWNERS:
            value = constraints.converted(self, name, value)
        super().__setattr__(name, value)
        if name in constraints.OF_SHAPE:
            self._derive_shape()

    def _set_constraints(self, arrays: dict[str, Any]) -> None:
        """All at once, since a new shape and the old `leaf_kept` may not fit each other."""
        vars(self).update({name: constraints.converted(self, name, array) for name, array in arrays.items()})
        self._derive_shape()

    def _derive_shape(self) -> None:
        device = "cpu" if self.softmin_alpha.is_meta else self.softmin_alpha.device
        n_rows = len(self.split_threshold)
        children = topology.heap(n_rows.bit_length()) if self.split_children is None else self.split_children.numpy()
        self.rows_in_use = None
        if self.leaf_kept is not None:
            children, old_nodes = topology.renumber(children, self.leaf_kept.numpy())
            with torch.inference_mode(False):
                rows = torch.tensor(old_nodes, device=device)
                self.rows_in_use = RowsInUse(rows[: len(children)], rows[len(children) :] - n_rows)
        self.nodes = Shape(children, device)

    # torch's hooks for moving, saving and loading.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Buffers stay in float32 under `.half()`. `to_empty` from the meta device leaves NaN, not stray numbers."""
        was_meta = all(tensor.is_meta for tensor in (*self.parameters(), *self.buffers()))
        precise = [*self.buffers(recurse=False), *(self._statistics or ())]

        def convert(tensor: Tensor) -> Tensor:
            return keeping_single(fn, tensor) if any(tensor is buffer for buffer in precise) else fn(tensor)

        super()._apply(convert, recurse)
        if was_meta and not self.softmin_alpha.is_meta:
            self._reset_state()
            for parameter in self.parameters(recurse):
                parameter.detach().fill_(math.nan)
        for name, tensor in constraints.present(self).items():
            if name not in constraints.OF_SHAPE:
                vars(self)[name] = keeping_single(fn, tensor)
        self._derive_shape()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        device = self.softmin_alpha.device
        if self.split_threshold.is_meta:
            pretrained.expect_constraints(self, prefix)
        parameters.clear_masked(self)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor.to(device) for name, tensor in constraints.present(self).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        try:
            loaded = constraints.take_from(self, state_dict, prefix)
        except ValueError as error:
            args[-1].append(str(error))  # torch raises all its messages at the end
            return
        with migrations.loading_layer(self, state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._set_constraints(loaded)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("nodes", "rows_in_use")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.layer_state(state))
        self._set_constraints(constraints.present(self))  # `map_location` has moved those of the shape too
        migrations.calibrate_by_confidence(self, self._buffers.pop(migrations.CONFIDENCE, None))


def blank_layer(make: Callable[..., Layer], device: torch.device, *sizes: int, **options: Any) -> Layer:
    """A layer to fill, which draws no random numbers. `to_empty` would do too, but takes seconds to import sympy."""
    return make(*sizes, device="meta", **options)._apply(lambda meta: meta.new_empty(meta.shape, device=device))
