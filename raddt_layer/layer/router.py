"""What every trainable tree has, whatever its leaves are: splits, α, input statistics and the choice of path."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import checks, functional
from ..kernels.eligibility import in_torch_func, is_readable
from . import constraints, dispatch, fused, hard_path, parameters, pretrained, replay
from .recent_rows import RecentRows
from .standardizer import MAX_MAGNITUDE, PreciseBuffers, Standardizer, Statistics, keeping_single, widest_float

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Inputs(NamedTuple):
    """Rows as the parameters see them."""

    rows: Tensor  # (rows, features), standardised. Those that were not finite are replaced, so that no gradient is NaN
    finite: Tensor | None  # (rows,), or None if all were


class Router(PreciseBuffers):
    """The base of the trainable trees. A subclass adds leaves, and ends its constructor with `reset_parameters`."""

    softmin_alpha: Tensor
    split_mask: Tensor | None = None  # these four are the `constraints`
    leaf_mask: Tensor | None = None
    input_clip: Tensor | None = None
    slope_limits: Tensor | None = None

    def __init__(
        self,
        in_features: int,
        depth: int,
        alpha: float,
        normalize: bool | Literal["manual"],
        backend: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        numbers_per_leaf: int = 0,
    ) -> None:
        super().__init__()
        self.in_features = checks.integer("in_features", in_features, 1, checks.MAX_WIDTH)
        self.normalize = checks.choice("normalize", normalize, (True, False, "manual"))
        self.backend = backend
        self._initial_alpha = checks.alpha("alpha", alpha)
        dtype = checks.choice("dtype", torch.get_default_dtype() if dtype is None else dtype, _DTYPES)
        self.depth = checks.complete_depth(depth, (self.in_features + 1 + numbers_per_leaf) * dtype.itemsize)

        n_splits = 2**self.depth - 1
        self.split_weight = nn.Parameter(torch.empty(n_splits, self.in_features, device=device, dtype=dtype))
        self.split_threshold = nn.Parameter(torch.empty(n_splits, device=device, dtype=dtype))
        device = self.split_weight.device
        self.register_buffer("softmin_alpha", torch.empty((), device=device, dtype=self._dtype))
        self.standardizer = Standardizer(self.in_features, normalize is True, device, dtype) if normalize else None

    def reset_parameters(self) -> None:
        """Draw new parameters, and reset α, the input statistics and what `sparsify` did."""
        self._draw_parameters()
        self._reset_state()

    def train(self, mode: bool = True) -> Self:
        parameters.clear_masked(self)
        return super().train(mode)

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
        self._backend = checks.choice("backend", value, dispatch.BACKENDS)

    def violations(self, x: Tensor) -> Tensor:
        """U, (..., leaves): how far each row of `x` lies on the wrong side of the splits above each leaf, in sum."""
        return self._for_each_row(x, self._violations)

    def routing_weights(self, x: Tensor) -> Tensor:
        """The Softmin weights of the rows `x`, S = softmax(-α U), (..., leaves), in either mode."""
        return self._for_each_row(x, lambda rows: functional.softmin(self._violations(rows), self._fixed_alpha()))

    def route_standardized(self, rows: Tensor) -> Tensor:
        """The log of `routing_weights`, for finite `rows` that are standardised by `input_statistics()` already.

        It checks nothing, which makes it the quickest way to mix leaves of your own on small batches.
        """
        weight = parameters.read(self, "split_weight")
        if self.normalize and self._backend == "auto":
            log_shares = fused.log_shares(rows, weight, self.split_threshold, self.alpha)
            if log_shares is not None:
                return log_shares
        sharpness = self.alpha / self._split_norms(weight)
        weight = weight * sharpness.unsqueeze(1)
        return torch.log_softmax(-functional.violations(rows, weight, self.split_threshold * sharpness), dim=-1)

    def leaf_index(self, x: Tensor) -> Tensor:
        """The leaf of each row of `x`, (...,): 0 is the leftmost, ties go left, and a row that is not finite has -1."""
        return self._leaf_of(self._rows(x)).reshape(x.shape[:-1])

    @torch.no_grad()
    def update_statistics(self, x: Tensor, *, keep_tree: bool = False) -> None:
        """Add rows to the stored input statistics. With `normalize="manual"`, nothing else moves them.

        Args:
            x: the rows, (..., in_features). Those that are not finite are left out.
            keep_tree: change the parameters too, so that `eval()` gives what it gave before.
        """
        if self.standardizer is None:
            raise ValueError("update_statistics needs normalize=True or 'manual', got a tree with normalize=False")
        rows = self._rows(x).to(self._dtype)
        old_mean, old_scale = self.input_statistics()
        self.standardizer.update(rows, _is_moderate(rows))
        if keep_tree:
            mean, scale = self.input_statistics()
            self._follow_inputs(shift=(mean - old_mean) / old_scale, stretch=scale / old_scale)

    def input_statistics(self) -> tuple[Tensor, Tensor]:
        """The stored mean and scale: the parameters act on `(x - mean) / scale`. 0 and 1 with `normalize=False`."""
        if self.standardizer is None:
            return self.split_weight.new_zeros(self.in_features), self.split_weight.new_ones(self.in_features)
        mean, scale = self.standardizer.statistics(self._dtype)
        return mean.clone(), scale

    def _draw_parameters(self) -> None:
        raise NotImplementedError

    def _reset_state(self) -> None:
        """All that is not a parameter."""
        self.alpha = self._initial_alpha
        self._recent_rows.clear()
        for name in constraints.OWNERS:
            constraints.write(self, name, None)
        if self.standardizer is not None:
            self.standardizer.reset_parameters()

    def _follow_inputs(self, shift: Tensor, stretch: Tensor) -> None:
        """Make the parameters give for an input x what they gave for `shift + stretch * x`."""
        self.split_threshold.sub_(parameters.read(self, "split_weight") @ shift)
        self.split_weight.mul_(stretch)
        norm = self._split_norms(parameters.read(self, "split_weight"))
        self.split_weight.div_(norm.unsqueeze(1))
        self.split_threshold.div_(norm)

    def _optional_shapes(self) -> constraints.Shapes:
        """The optional buffers that this layer can load."""
        return {constraints.SPLIT_MASK: (2**self.depth - 1, self.in_features)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.split_threshold.is_meta:
            pretrained.expect_buffers(self, self._optional_shapes(), prefix)
        parameters.clear_masked(self)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in constraints.present(self).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        constraints.load(self, self._optional_shapes(), state_dict, prefix, errors=args[-1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in constraints.OWNERS and isinstance(value, nn.Parameter):  # as transformers loads what is no buffer
            value = value.detach()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in constraints.OWNERS.keys() & self._buffers.keys():
            constraints.write(self, name, self._buffers.pop(name))
        if self._dtype != torch.float64:
            self.softmin_alpha = self.softmin_alpha.float()

    @cached_property
    def _recent_rows(self) -> RecentRows:
        return RecentRows()

    @cached_property
    def _is_hf_initialized(self) -> bool:
        """transformers reads this before a model's `_init_weights`, which seldom knows trees, and sets it after."""
        return pretrained.is_loading() and pretrained.initialize_missing(self, self.reset_parameters)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` from the meta device leaves NaN, and not stray numbers on which the layer would run."""
        was_meta = all(tensor.is_meta for tensor in (*self.parameters(), *self.buffers()))
        super()._apply(fn, recurse)
        for name, tensor in constraints.present(self).items():
            setattr(self, name, keeping_single(fn, tensor))
        if was_meta and not self.softmin_alpha.is_meta:
            self._reset_state()
            for parameter in self.parameters(recurse):
                parameter.detach().fill_(math.nan)
        return self

    @property
    def _standardizer(self) -> Any:
        """`standardizer`, for the short paths: a module's attributes take a slow detour."""
        return self._modules.get("standardizer")

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of all arithmetic: half precision would flip splits."""
        return torch.float64 if self.split_threshold.dtype == torch.float64 else torch.float32

    @property
    def _adapts(self) -> bool:
        """Whether a call changes the tree's buffers. Those of a frozen tree stay, as no optimiser would follow them."""
        if not self.training:
            return False
        splits = (tensor for name, tensor in self.named_parameters() if "split_" in name)
        return self.split_threshold.requires_grad or any(tensor.requires_grad for tensor in splits)

    def _begin(self, rows: Tensor) -> replay.Call | None:
        """None unless the rows are standardised by their batch."""
        if self.normalize is not True or not self._adapts:
            return None
        if in_torch_func():
            raise RuntimeError("torch.func cannot update running statistics: use eval(), or normalize='manual'")
        return replay.begin(self, rows, self._standardizer.running)

    def _fixed_alpha(self) -> Tensor:
        """A copy, since a scheduler may change α before the backward pass."""
        return self.softmin_alpha.clone()

    def _split_norms(self, weight: Tensor) -> Tensor:
        """What each split is divided by, so that α alone sets its sharpness."""
        return weight.new_ones(len(weight)) if self.standardizer is None else fused.split_norms(weight)

    def _splits(self) -> tuple[Tensor, Tensor]:
        """The weights and thresholds that Softmin sees."""
        weight = at_least_single(parameters.read(self, "split_weight"))
        threshold = at_least_single(self.split_threshold)
        return (weight, threshold) if self.standardizer is None else fused.unit_splits(weight, threshold)

    def _violations(self, rows: Tensor) -> Tensor:
        return functional.violations(rows, *self._splits())

    def _leaf_of(self, rows: Tensor) -> Tensor:
        """Each raw row's leaf, or -1 if it is not finite."""
        weight = parameters.read(self, "split_weight")
        return hard_path.leaf_index(rows, self.standardizer, weight, self.split_threshold, self._backend)

    def _rows(self, x: Tensor) -> Tensor:
        """`x` as (rows, features). Every computation starts here."""
        parameters.refresh(self)
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"x must be a tensor of real numbers, got {x.dtype if isinstance(x, Tensor) else type(x)}")
        checks.width("x", x.shape, self.in_features)
        return x if x.ndim == 2 else x.reshape(-1, self.in_features)

    def _fused(
        self, function: Callable[..., Tensor | None], rows: Tensor, call: replay.Call | None, *arguments: Any
    ) -> Tensor | None:
        """A `function` of `fused.py`, in place of `_soft_inputs` and `_splits`, if all rows count."""
        result = function(rows, *arguments, self._standardizer, call)
        if result is not None and self.training:
            self._recent_rows.add(rows, None)
        return result

    def _soft_inputs(
        self, rows: Tensor, counted: Tensor | None, call: replay.Call | None, is_batch: bool = True
    ) -> Inputs:
        """For Softmin. A `call` uses the statistics of the `counted` rows (None: all)."""
        rows, finite, counted = self._screened(rows, counted, is_batch)
        if call is not None:
            return Inputs(Statistics(*call.state).by_batch(rows, counted, call.group), finite)
        return Inputs(rows if self.standardizer is None else self.standardizer(rows), finite)

    def _screened(
        self, rows: Tensor, counted: Tensor | None, is_batch: bool = True
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """As `_harmless`. The sample of recent rows takes some of a batch that the tree trains on."""
        rows, finite, counted = self._harmless(rows, counted)
        if is_batch and self.training and is_readable(rows):
            self._recent_rows.add(rows, counted)
        return rows, finite, counted

    def _harmless(self, rows: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The rows with zeros for those that would do harm; which were finite; and which may enter the statistics."""
        rows = rows.to(self._dtype)
        if is_readable(rows) and len(rows) > 0 and _all_moderate(rows):
            return rows, None, counted
        finite = rows.isfinite().all(dim=-1)
        moderate = _is_moderate(rows)
        harmless = finite if counted is None else finite & (moderate | counted)  # padding may be huge
        counted = moderate if counted is None else moderate & counted
        return torch.where(harmless.unsqueeze(-1), rows, 0), finite, counted

    def _for_each_row(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the rows as the stored statistics standardise them."""
        rows = self._rows(x)
        with full_precision(x):
            inputs = self._soft_inputs(rows, None, None, is_batch=False)
            return self._shaped_like(x, function(inputs.rows), inputs.finite)

    def _shaped_like(self, x: Tensor, result: Tensor, finite: Tensor | None) -> Tensor:
        """A result for each row, with NaN for those that were not finite, in the layer's dtype and with x's axes."""
        if finite is not None:
            result = torch.where(finite.reshape(-1, *[1] * (result.ndim - 1)), result, math.nan)
        result = result.to(self.split_threshold.dtype)
        return result if x.ndim == 2 else result.reshape((*x.shape[:-1], *result.shape[1:]))


def sample_rows(tree: Router, x: Any) -> np.ndarray:
    """The rows `x` that a tool was given, checked: finite, at least one, (rows, features)."""
    array = checks.floats("x", x)
    checks.width("x", array.shape, tree.in_features)
    if array.size == 0:
        raise ValueError(f"x must have at least one row, got shape {array.shape}")
    return np.ascontiguousarray(checks.finite("x", array.reshape(-1, tree.in_features)))


def tensor_rows(tree: Router, x: Any) -> Tensor:
    """`sample_rows` on the tree's device."""
    device = tree.split_weight.device
    return torch.tensor(sample_rows(tree, x), device=device, dtype=widest_float(device))


@torch.no_grad()
def fold_offsets(tree: Router) -> None:
    """Move what a subclass adds to the thresholds, such as a router's balance, into them. No split moves."""
    mean, scale = tree.input_statistics()
    tree._follow_inputs(shift=torch.zeros_like(mean), stretch=torch.ones_like(scale))


def recent_rows(tree: Router) -> Tensor | None:
    """A sample (rows, features) of what the tree was last trained on, or None if it has none."""
    return tree._recent_rows.rows()


@torch.no_grad()
def route_sample(tree: Router, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The float64 rows that the parameters act on in `eval()`, and their leaves."""
    parameters.refresh(tree)
    for name in ("split_weight", "split_threshold"):
        checks.finite(name, checks.floats(name, parameters.read(tree, name)))
    rows = tree._rows(tensor_rows(tree, x))
    inputs = rows if tree.standardizer is None else tree.standardizer(rows)
    return inputs.numpy(force=True).astype(np.float64), tree.leaf_index(rows).numpy(force=True)


def at_least_single(parameter: Tensor) -> Tensor:
    """In float32, if it is in half precision."""
    return parameter if parameter.dtype.itemsize >= 4 else parameter.float()


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext()


def _is_moderate(rows: Tensor) -> Tensor:
    """(rows,): which are small enough for the statistics. NaN is not."""
    return (rows.abs() < MAX_MAGNITUDE).all(dim=-1)


def _all_moderate(rows: Tensor) -> bool:
    """`_is_moderate(rows).all()`, in one pass."""
    low, high = torch.aminmax(rows.detach())
    return float(low) > -MAX_MAGNITUDE and float(high) < MAX_MAGNITUDE
