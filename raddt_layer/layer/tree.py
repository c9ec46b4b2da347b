"""HardObliqueTree: the trainable tree, as a torch layer."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import checks, functional, losses
from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree
from ..kernels.eligibility import in_torch_func, is_readable
from . import dispatch, padding, targets
from .initialization import in_from_pretrained, initialize, initialize_missing
from .standardizer import MAX_MAGNITUDE, PreciseBuffers, Standardizer, widest_float

DEFAULT_ALPHA = 5.0

_ROUND_TRIP = 4  # roundings by which a value may change on its way through a parametrisation's inverse and back


class HardObliqueTree(PreciseBuffers):
    """A complete oblique decision tree: Softmin-weighted in `train()`, one exact leaf in `eval()`.

    Maps (..., in_features) to (..., out_features). A row that is not finite gives NaN, and in `train()` so does
    any parameter that is not.

    Args:
        in_features: the width of a row.
        out_features: the number of outputs, or of classes.
        depth: the tree has 2**depth leaves. At most 24.
        leaves: "constant", or "linear" for an affine function of the row in each leaf.
        task: "regression", or "classification", whose outputs are log-probabilities.
        alpha: the sharpness of Softmin. Raise it during training with an `AlphaScheduler`.
        normalize: True standardises the input as BatchNorm does and gives the splits unit norm, which keeps the tree
            from collapsing behind an encoder. "manual" does so with statistics that move only in `update_statistics`.
            False is the paper's plain layer.
        backend: "auto" takes the fastest valid path; "dense" forces the plain torch reference, and "frontier" the
            pruned torch path that accelerators take for deep trees.

    >>> import torch
    >>> tree = HardObliqueTree(4, 3, depth=2, task="classification")
    >>> tree(torch.randn(10, 4)).shape
    torch.Size([10, 3])

    Score a model in `eval()`: only there is it the hard tree that `freeze` returns.
    """

    softmin_alpha: Tensor
    leaf_weight: nn.Parameter | None
    _trained_with_custom_loss = False

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        depth: int = 3,
        *,
        leaves: str = "constant",
        task: str = "regression",
        alpha: float = DEFAULT_ALPHA,
        normalize: bool | Literal["manual"] = True,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.integer("in_features", in_features, 1, checks.MAX_WIDTH)
        self.out_features = checks.integer("out_features", out_features, 1, checks.MAX_WIDTH)
        self.leaves = checks.choice("leaves", leaves, checks.LEAF_KINDS)
        self.task = losses.for_task(task).task
        self.normalize = checks.choice("normalize", normalize, (True, False, "manual"))
        self.backend = backend
        self._initial_alpha = checks.alpha("alpha", alpha)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        checks.choice("dtype", dtype, (torch.float32, torch.float64, torch.float16, torch.bfloat16))
        if self._classify and out_features == 1:
            raise ValueError(
                "task='classification' needs out_features of at least 2, got 1, whose log-softmax is always 0. Use "
                "out_features=2; or, for binary and multi-label targets, task='regression' to get logits for "
                "F.binary_cross_entropy_with_logits"
            )
        per_leaf = (self.in_features + 1) + self.out_features * (self.in_features * (leaves == "linear") + 1)
        self.depth = checks.complete_depth(depth, per_leaf * dtype.itemsize)
        if self._classify and leaves == "constant" and 2**self.depth < out_features and device != "meta":
            warnings.warn(
                f"depth={depth} gives {2**self.depth} constant leaves, so the hard tree cannot predict all "
                f"{out_features} classes: use a depth above {(out_features - 1).bit_length()}, or leaves='linear'",
                stacklevel=2,
            )

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        n_leaves = 2**self.depth
        self.split_weight = parameter(n_leaves - 1, in_features)
        self.split_threshold = parameter(n_leaves - 1)
        self.leaf_bias = parameter(n_leaves, out_features)
        self.register_parameter(
            "leaf_weight", parameter(n_leaves, out_features, in_features) if leaves == "linear" else None
        )
        home = self.leaf_bias.device
        self.register_buffer("softmin_alpha", torch.empty((), device=home, dtype=widest_float(home)))
        self.standardizer = Standardizer(in_features, normalize is True, home, dtype) if normalize else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new parameters, and reset α and the input statistics."""
        initialize(self.split_weight, self.split_threshold, self.leaf_bias, self.leaf_weight, self._classify)
        self._reset_state()

    def _reset_state(self) -> None:
        self.alpha = self._initial_alpha
        self._trained_with_custom_loss = False
        if self.standardizer is not None:
            self.standardizer.reset_parameters()

    @cached_property
    def _is_hf_initialized(self) -> bool:
        """transformers reads this before a model's `_init_weights`, which seldom knows trees, and sets it after."""
        return in_from_pretrained() and initialize_missing(self, self.reset_parameters)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` from the meta device leaves NaN, and not stray numbers on which the layer would run."""
        was_meta = all(tensor.is_meta for tensor in (*self.parameters(), *self.buffers()))
        super()._apply(fn, recurse)
        if was_meta and not self.softmin_alpha.is_meta:
            self._reset_state()
            for parameter in self.parameters(recurse):
                parameter.detach().fill_(math.nan)
        return self

    @property
    def alpha(self) -> float:
        """The sharpness of Softmin. Settable, and part of `state_dict`."""
        return float(self.softmin_alpha)

    @alpha.setter
    def alpha(self, value: float) -> None:
        self.softmin_alpha.fill_(checks.alpha("alpha", value))

    @property
    def backend(self) -> str:
        """As in the constructor. Settable."""
        return self._backend

    @backend.setter
    def backend(self, value: str) -> None:
        self._backend = checks.choice("backend", value, dispatch.BACKENDS)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Rows where the boolean `mask` (...,) is False, such as padding, are left out of the batch statistics."""
        rows = self._rows(x)
        with _full_precision(x):
            if self.training:
                inputs, finite = self._training_inputs(rows, targets.row_mask(mask, x.shape[:-1]))
                parameters = self._weights()
                out = dispatch.blend(inputs, parameters, self.softmin_alpha.clone(), self._classify, self._backend)
                out = dispatch.nan_unless_finite(out, parameters)
            else:
                inputs = self._routing_inputs(rows)
                leaf = dispatch.leaf_index(inputs, self.split_weight, self.split_threshold, self._backend)
                finite = leaf >= 0
                if self.leaf_weight is not None:
                    inputs = torch.where(finite.unsqueeze(-1), inputs, 0).to(self._dtype)
                out = dispatch.leaf_outputs(inputs, *self._leaves(), self._classify, leaf.clamp(min=0))
        return self._result(out, finite, x)

    def expected_loss(
        self,
        x: Tensor,
        y: Tensor,
        weights: Tensor | None = None,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The paper's objective Σ_t S_t · loss(leaf_t(x), y), averaged over rows and outputs, in either mode.

        It gives better hard trees than a loss on the blended output, above all for regression with constant leaves.

        Args:
            x: (..., in_features).
            y: (..., out_features), or (...,) for one output. For classification, class indices (...,) or
                probabilities (..., out_features).
            weights: (...,) for a weighted mean. Rows of weight 0 count for nothing, in the batch statistics too.
            loss: replaces squared error or cross-entropy. Called as `loss(outputs, targets)` on one row for each pair
                of a row and a leaf, and must not reduce: `partial(F.l1_loss, reduction="none")`. Takes the dense path.
                `refit_leaves` does not know this loss, and would undo its fit.
        """
        rows, shape = self._rows(x), x.shape[:-1]
        with _full_precision(x):
            row_weight, counted = targets.row_weights(weights, shape, self.leaf_bias.new_empty(0, dtype=self._dtype))
            y = targets.rows(y, shape, self.out_features, self._classify, counted, custom=loss is not None)
            inputs, finite = self._training_inputs(rows, counted)
            parameters = self._weights()
            rest = (parameters, self.softmin_alpha.clone(), self._classify, self._backend)
            if loss is not None:
                if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # a compiled checkpoint forbids it
                    self._trained_with_custom_loss = True
                y = y.to(self._dtype) if y.dtype == torch.bool else y
                total = dispatch.expected_loss(inputs, y, row_weight, *rest, targets.per_leaf(loss))
            else:
                y = targets.dense(y, self.out_features, self._dtype)
                row_weight = row_weight if self._classify else row_weight / self.out_features
                total = dispatch.expected_loss(inputs, y, row_weight, *rest)
        total = dispatch.nan_unless_finite(total, parameters)
        if finite is None and len(rows) > 0:
            return total
        defined = row_weight.sum() > 0 if finite is None else (finite | (row_weight == 0)).all() & (len(rows) > 0)
        return torch.where(defined, total, math.nan)

    def violations(self, x: Tensor) -> Tensor:
        """U, (..., leaves): the sum of the margins that the row violates on the way to each leaf."""
        return self._per_leaf(x, lambda inputs: functional.violations(inputs, *self._weights()[:2]))

    def routing_weights(self, x: Tensor) -> Tensor:
        """S = softmax(-α U), (..., leaves), in either mode."""
        alpha = self.softmin_alpha.clone()
        return self._per_leaf(
            x, lambda inputs: functional.softmin(functional.violations(inputs, *self._weights()[:2]), alpha)
        )

    def leaf_outputs(self, x: Tensor) -> Tensor:
        """Every leaf's output, (..., leaves, out_features)."""
        return self._per_leaf(x, lambda inputs: dispatch.leaf_outputs(inputs, *self._leaves(), self._classify))

    def leaf_index(self, x: Tensor) -> Tensor:
        """Each row's leaf, (...,) int64: 0 is the leftmost, ties go left, and a row that is not finite gives -1."""
        inputs = self._routing_inputs(self._rows(x))
        return dispatch.leaf_index(inputs, self.split_weight, self.split_threshold, self._backend).reshape(x.shape[:-1])

    @torch.no_grad()
    def update_statistics(self, x: Tensor) -> None:
        """Add the finite rows of `x` to the stored input statistics."""
        if self.standardizer is None:
            raise ValueError("update_statistics needs normalize=True or 'manual', got a tree with normalize=False")
        rows = self._rows(x).to(self._dtype)
        self.standardizer.update(rows, (rows.abs() < MAX_MAGNITUDE).all(dim=-1))

    def input_statistics(self) -> tuple[Tensor, Tensor]:
        """The stored mean and scale: the parameters act on `(x - mean) / scale`. 0 and 1 with `normalize=False`."""
        if self.standardizer is None:
            return self.leaf_bias.new_zeros(self.in_features), self.leaf_bias.new_ones(self.in_features)
        mean, scale = self.standardizer.statistics(self._dtype)
        return mean.clone(), scale

    def freeze(self) -> FrozenTree:
        """What `eval()` computes, as a `FrozenTree` on the layer's raw input."""
        self._refresh()
        tensors = (self.split_weight, self.split_threshold, self.leaf_bias, self.leaf_weight)
        arrays: list[Any] = [None if tensor is None else checks.floats("a parameter", tensor) for tensor in tensors]
        frozen = FrozenTree.from_arrays(*arrays, output_map=OutputMap("log_softmax") if self._classify else None)
        if self.standardizer is None:
            return frozen
        mean, scale = self.standardizer.statistics(widest_float(self.leaf_bias.device))
        return frozen.fold_input_scaling(mean.numpy(force=True), scale.numpy(force=True))

    @classmethod
    def from_frozen(
        cls,
        frozen: FrozenTree,
        alpha: float = DEFAULT_ALPHA,
        dtype: torch.dtype | None = None,
        *,
        x: ArrayLike | None = None,
    ) -> "HardObliqueTree":
        """A layer whose `eval()` predicts as `frozen` does. A pruned tree is padded with copies of its leaves.

        The layer has `normalize=False` and the arrays as they are, so α depends on their units. Given sample rows `x`,
        it has `normalize="manual"` with their statistics instead, and α has its usual meaning: use that to fine-tune.
        """
        classify = padding.check_reproducible(frozen)
        tree = cls(
            frozen.n_features,
            frozen.n_outputs,
            frozen.depth,
            leaves="constant" if frozen.leaf_weight is None else "linear",
            task="classification" if classify else "regression",
            alpha=alpha,
            normalize=False if x is None else "manual",
            device="meta",  # draws no random numbers
            dtype=dtype,
        ).to_empty(device=torch.get_default_device())
        if tree.standardizer is not None:
            tree.update_statistics(torch.tensor(tree._sample(x), device=tree.leaf_bias.device))
            mean, scale = (
                t.numpy(force=True) for t in tree.standardizer.statistics(widest_float(tree.leaf_bias.device))
            )
            frozen = frozen.fold_input_scaling(-mean / scale, 1 / scale)
        tree._assign(**padding.complete(frozen, unit_norm=x is not None))
        return tree

    def extra_repr(self) -> str:
        alpha = "" if self.softmin_alpha.is_meta else f"alpha={self.alpha:.3g}, "
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, depth={self.depth}, "
            f"leaves={self.leaves!r}, task={self.task!r}, {alpha}normalize={self.normalize!r}"
        )

    @property
    def _classify(self) -> bool:
        return self.task == "classification"

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype of all arithmetic: half precision would flip splits."""
        return torch.float64 if self.leaf_bias.dtype == torch.float64 else torch.float32

    def _leaves(self) -> tuple[Tensor, Tensor | None]:
        return _widened(self.leaf_bias), None if (weight := self.leaf_weight) is None else _widened(weight)

    def _weights(self) -> dispatch.Weights:
        weight, threshold = _widened(self.split_weight), _widened(self.split_threshold)
        if self.standardizer is not None:
            norm = torch.linalg.vector_norm(weight, dim=1)
            norm = torch.where(norm > 0, norm, 1)
            weight, threshold = weight / norm.unsqueeze(1), threshold / norm
        return dispatch.Weights(weight, threshold, *self._leaves())

    def _refresh(self) -> None:
        """Recompute the tensors that pruning and torch's older norms keep current only when the module is called."""
        for hook in self._forward_pre_hooks.values():
            if isinstance(hook, (BasePruningMethod, WeightNorm)):
                hook(self, ())
            elif isinstance(hook, SpectralNorm):
                setattr(self, hook.name, hook.compute_weight(self, do_power_iteration=False))

    def _rows(self, x: Tensor) -> Tensor:
        """`x` as (rows, features). Every computation starts here."""
        self._refresh()
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"x must be a tensor of real numbers, got {x.dtype if isinstance(x, Tensor) else type(x)}")
        checks.width("x", x.shape, self.in_features)
        return x if x.ndim == 2 else x.reshape(-1, self.in_features)

    def _routing_inputs(self, rows: Tensor) -> Tensor:
        """Standardised rows, in float64 where that is cheap, so that they take the leaf that `freeze()` gives them."""
        rows = rows.to(widest_float(rows.device) if is_readable(rows) else self._dtype)
        return rows if self.standardizer is None else self.standardizer(rows)

    def _training_inputs(
        self, rows: Tensor, counted: Tensor | None, batch: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Standardised rows, with zeros for those that are not finite; and which are finite, or None if all are."""
        rows, finite = rows.to(self._dtype), None
        if not (is_readable(rows) and len(rows) > 0 and _is_tame(rows)):
            finite, tame = rows.isfinite().all(dim=-1), (rows.abs() < MAX_MAGNITUDE).all(dim=-1)
            used = finite if counted is None else finite & (tame | counted)  # padding may be huge
            rows, counted = torch.where(used.unsqueeze(-1), rows, 0), tame if counted is None else tame & counted
        if self.standardizer is None:
            return rows, finite
        if batch and self.training and self.normalize is True:
            if in_torch_func():
                raise RuntimeError("torch.func cannot update running statistics: use eval(), or normalize='manual'")
            return self.standardizer.by_batch(rows, counted), finite
        return self.standardizer(rows), finite

    def _per_leaf(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        rows = self._rows(x)
        with _full_precision(x):
            inputs, finite = self._training_inputs(rows, None, batch=False)
            return self._result(function(inputs), finite, x)

    def _result(self, out: Tensor, finite: Tensor | None, x: Tensor) -> Tensor:
        if finite is not None:
            out = torch.where(finite.reshape(-1, *[1] * (out.ndim - 1)), out, math.nan)
        out = out.to(self.leaf_bias.dtype)
        return out if x.ndim == 2 else out.reshape((*x.shape[:-1], *out.shape[1:]))

    def _sample(self, x: Any) -> np.ndarray:
        """Rows for a fit: finite, at least one, (rows, features)."""
        array = checks.floats("x", x)
        checks.width("x", array.shape, self.in_features)
        if array.size == 0:
            raise ValueError(f"x must have at least one row, got shape {array.shape}")
        return np.ascontiguousarray(checks.finite("x", array.reshape(-1, self.in_features)))

    @torch.no_grad()
    def _route_sample(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """The float64 rows that the parameters act on in `eval()`, and their leaves."""
        self._refresh()
        for name in ("split_weight", "split_threshold"):
            checks.finite(name, checks.floats(name, getattr(self, name)))
        rows = torch.tensor(self._sample(x), device=self.leaf_bias.device, dtype=widest_float(self.leaf_bias.device))
        inputs = self._routing_inputs(rows).numpy(force=True).astype(np.float64)
        return inputs, self.leaf_index(rows).numpy(force=True)

    @torch.no_grad()
    def _assign(self, **arrays: np.ndarray | None) -> None:
        """Overwrite parameters: all of those given, or none if one cannot take its values."""
        dtype = self.leaf_bias.dtype
        tensors = {name: torch.tensor(array, dtype=dtype) for name, array in arrays.items() if array is not None}
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} overflows {dtype}: rescale the data, or use dtype=torch.float64")
        before = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        for name, tensor in tensors.items():
            if not self._store(name, tensor.to(self.leaf_bias.device)):
                self.load_state_dict(before)
                self._refresh()
                raise ValueError(
                    f"{name} is pruned or parametrised so that it cannot take the fitted values. Make it a plain "
                    "parameter first, with prune.remove, parametrize.remove_parametrizations or remove_weight_norm"
                )

    def _store(self, name: str, value: Tensor) -> bool:
        """Write to the tensors from which `name` is computed. Returns whether it then has that value."""
        if name in self._parameters or name in self._buffers:
            getattr(self, name).copy_(value)
            return True
        if parametrize.is_parametrized(self, name):
            try:
                setattr(self, name, value.clone())
            except (RuntimeError, ValueError):  # it has no right_inverse, or none for this value
                return False
        elif f"{name}_orig" in self._parameters:  # pruned
            getattr(self, f"{name}_orig").copy_(value)
        else:
            return False
        self._refresh()
        tolerance = _ROUND_TRIP * torch.finfo(value.dtype).eps
        typical = float(value.abs().median().nan_to_num())  # a tree of depth 0 has no splits
        return torch.allclose(getattr(self, name), value, rtol=tolerance, atol=tolerance * typical)


def check_layer(tree: object) -> None:
    if not isinstance(tree, HardObliqueTree):
        raise TypeError(f"tree must be a HardObliqueTree itself, not a model around it, got {type(tree).__name__}")


def trees_in(model: nn.Module) -> list[HardObliqueTree]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (trees := [module for module in modules if isinstance(module, HardObliqueTree)]):
        raise ValueError(f"model must be a module that contains a HardObliqueTree, got {type(model).__name__}")
    return trees


def _widened(parameter: Tensor) -> Tensor:
    return parameter if parameter.dtype.itemsize >= 4 else parameter.float()


def _is_tame(rows: Tensor) -> bool:
    low, high = torch.aminmax(rows.detach())
    return float(low) > -MAX_MAGNITUDE and float(high) < MAX_MAGNITUDE


def _full_precision(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext()
