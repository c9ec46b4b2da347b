"""HardObliqueTree: the trainable tree, as a torch layer."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import checks, functional, losses
from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree
from ..kernels.eligibility import is_plain, is_readable
from . import (
    confidence,
    constraints,
    conversion,
    dispatch,
    fused,
    hard_path,
    initialization,
    parameters,
    replay,
    targets,
)
from .constraints import INPUT_CLIP, SLOPE_LIMITS
from .leaves import RouterWithLeaves
from .router import Inputs, Router, full_precision, sample_rows, tensor_rows
from .standardizer import widest_float

DEFAULT_ALPHA = 5.0
IGNORE_INDEX = -100  # as in torch's own losses

_LEAF_KINDS = (*checks.LEAF_KINDS, "shared")
_PLAIN_PARAMETERS = {"split_weight", "split_threshold", "leaf_bias", "leaf_weight"}


class HardObliqueTree(RouterWithLeaves):
    """A decision tree as a torch layer, whose splits compare a weighted sum of the features with a threshold.

    It maps (..., in_features) to (..., out_features). In `eval()` each row goes down to one leaf and gets that leaf's
    output. In `train()` it gets a blend of all leaves, so that the splits have a gradient. The blend's weights are
    Softmin, softmax(-α U), where U is how far the row lies on the wrong side of the splits above a leaf. Score a model
    in `eval()`: only there is it the hard tree that `freeze` returns.

    Args:
        in_features: the width of a row.
        out_features: the number of outputs, or of classes.
        depth: the tree has 2**depth leaves. At most 24.
        leaves: "constant", for a value in each leaf; "linear", for an affine function of the row in each; or "shared",
            for one affine function that all leaves share, plus a small correction in each.
        task: "regression", or "classification", whose outputs are log-probabilities.
        alpha: the sharpness of Softmin. By default 5, and less for a classifier on many features. Raise it during
            training with an `AlphaScheduler`.
        normalize: True standardises the input as BatchNorm does, by the batch in `train()` and by running statistics
            in `eval()`, and gives the splits unit norm. That keeps the tree from collapsing behind an encoder.
            "manual" does the same with statistics that move only in `update_statistics`, so nothing is standardised
            until you call that. False takes the input and the splits as they are, as the paper does.
        backend: "auto" takes the fastest valid path. It chooses by the sizes, α and the values, and times nothing, so
            results do not depend on the machine's load. "dense" forces the plain torch formulas, and "frontier" the
            torch path that skips leaves of negligible weight.
        device: that of the parameters, as in `nn.Linear`.
        dtype: that of the parameters. Under autocast and in half precision the tree still computes in float32, and
            α and the statistics are never rounded.

    Examples:
        >>> tree = HardObliqueTree(4, 3, depth=2, task="classification")
        >>> tree(torch.randn(10, 4)).shape
        torch.Size([10, 3])

    Note: Batch statistics
        With `normalize=True`, only `forward` and `expected_loss` in `train()` use or update them, and only while
        the splits require a gradient. A batch of fewer than 8 rows updates the running statistics and is standardised
        by those. Rows that are not finite, exceed 1e15, have weight 0 or are masked are left out. As with BatchNorm, an
        outlier disturbs the running statistics for some hundred batches.

    Note: Values that are not finite
        Such a row gives NaN, and makes `expected_loss` NaN. It adds nothing to the tree's gradients, and does not
        affect other rows. Such a parameter makes every output in `train()` NaN, and `freeze` refuses the layer.
        `eval()` reads only the parameters on a row's path, and gives NaN where it meets a NaN.

    Note: With the rest of torch
        - `torch.func`, `torch.compile(fullgraph=True)`, `torch.export` and double backward work, on the dense path.
          Changing α does not recompile. `torch.func` cannot update running statistics, so it needs `eval()` or another
          `normalize`.
        - In `eval()`, gradients reach the chosen leaf and, through a linear leaf, the input.
        - Activation checkpointing, reentrant or not, gives the same gradients and counts each batch once, in
          `DistributedDataParallel` too.
        - Parameters may be pruned or parametrised. `refit_leaves`, `adjust_margins` and `sparsify` write through a
          pruning mask or a `right_inverse`. If that would not give the fitted values, they raise and change nothing.
          Call `prune.remove` before you save, since a pruned tensor has other keys, which a new layer does not load.
        - After `to_empty` from the meta device the parameters are NaN, until `reset_parameters` or `load_state_dict`.
        - The compiled kernels use as many threads as `torch.get_num_threads()`, and survive a fork.
    """

    _trained_with_custom_loss = False

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        depth: int = 3,
        *,
        leaves: str = "constant",
        task: str = "regression",
        alpha: float | None = None,
        normalize: bool | Literal["manual"] = True,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        n_features = checks.integer("in_features", in_features, 1, checks.MAX_WIDTH)
        n_outputs = checks.integer("out_features", out_features, 1, checks.MAX_WIDTH)
        linear = checks.choice("leaves", leaves, _LEAF_KINDS) != "constant"
        numbers_per_leaf = n_outputs * (n_features + 1) if linear else n_outputs
        has_classes = losses.for_task(task).has_classes
        if alpha is None:
            _, last_alpha = initialization.alpha_range(n_features if normalize else 1, has_classes, leaves)
            alpha = min(DEFAULT_ALPHA, last_alpha)
        super().__init__(n_features, depth, alpha, normalize, backend, device, dtype, numbers_per_leaf)
        self._add_leaves(n_outputs, leaves, task)
        if has_classes:
            self._check_classes(warn=device != "meta")
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The blend of the leaves in `train()`, and each row's own leaf in `eval()`: (..., out_features).

        Args:
            x: the rows, (..., in_features).
            mask: (...,). Rows where it is False, such as padding, are left out of the batch statistics.
        """
        if not self.training:
            outputs = self._few_hard_outputs(x)
            if outputs is not None:
                return outputs
        rows = self._rows(x)
        counted = targets.row_mask(mask, x.shape[:-1]) if self.training else None
        call = self._begin(rows)
        if self.training and mask is None and self._is_usual():
            rows = rows.float() if rows.dtype.itemsize < 4 else rows  # as autocast leaves them
            outputs = self._fused(fused.blend, rows, call, self._raw_tree())
            if outputs is not None:
                return outputs if rows is x else self._shaped_like(x, outputs, None)
        with full_precision(x):
            if self.training:
                outputs, finite = self._soft_outputs(rows, counted, call)
            else:
                outputs, finite = self._hard_outputs(rows)
        return self._shaped_like(x, outputs, finite)

    def expected_loss(
        self,
        x: Tensor,
        y: Tensor,
        weights: Tensor | None = None,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        ignore_index: int = IGNORE_INDEX,
    ) -> Tensor:
        """Each leaf's own loss, averaged by the Softmin weights and then over rows and outputs, in either mode.

        This is the paper's objective, Σ_t S_t · loss(leaf_t(x), y). Errors of two leaves cannot cancel in it, so it
        gives better hard trees than a loss on the blended output, above all for regression with constant leaves.

        Args:
            x: the rows, (..., in_features).
            y: (..., out_features), or (...,) for one output. For classification, class indices (...,) or
                probabilities (..., out_features).
            weights: (...,) for a weighted mean. Rows of weight 0 count for nothing, in the batch statistics too.
            loss: replaces squared error or cross-entropy. Called as `loss(outputs, targets)` on one row for each pair
                of a row and a leaf, and must not reduce: `partial(F.l1_loss, reduction="none")`. Takes the dense path.
                Give `refit_leaves` the same loss.
            ignore_index: for classification, a class index that gives its row the weight 0.
        """
        rows = self._rows(x)
        shape = x.shape[:-1]
        if self._loss.has_classes:
            weights = targets.without_ignored(weights, y, shape, ignore_index)
        with full_precision(x):
            row_weight, counted = targets.row_weights(weights, shape, self.leaf_bias.new_empty(0, dtype=self._dtype))
            call = self._begin(rows)
            if loss is None:
                y = targets.for_own_loss(y, shape, self.out_features, self._loss, counted).to(self._dtype)
                if not self._loss.has_classes:
                    row_weight = row_weight / self.out_features
                if counted is None and self._is_usual() and is_plain(y) and not y.requires_grad:
                    total = self._fused(fused.expected_loss, rows, call, y, row_weight, self._raw_tree())
                    if total is not None:
                        return total
            else:
                y = targets.for_custom_loss(y, shape, self.out_features, self._loss, counted)
                y = y.to(self._dtype) if y.dtype == torch.bool else y
                if torch.is_grad_enabled() and not is_compiling():  # a compiled checkpoint forbids it
                    self._trained_with_custom_loss = True
            return self._stepwise_loss(
                rows, y, row_weight, counted, call, None if loss is None else targets.per_leaf(loss)
            )

    def soft_outputs(self, x: Tensor) -> Tensor:
        """The blend that `train()` gives for the rows `x`, in either mode, by the stored statistics, which stay."""
        rows = self._rows(x)
        if self._is_usual():
            outputs = fused.blend(rows, self._raw_tree(), self._standardizer, None)
            if outputs is not None:
                return outputs if rows is x else self._shaped_like(x, outputs, None)
        return self._for_each_row(x, lambda standardized: self._blend(standardized, self._soft_tree()))

    def leaf_outputs(self, x: Tensor) -> Tensor:
        """What every leaf would give for the rows `x`, (..., leaves, out_features), in either mode."""
        return self._for_each_row(x, self._all_outputs)

    @torch.no_grad()
    def freeze(self, x: ArrayLike | None = None) -> FrozenTree:
        """What `eval()` computes, as a `FrozenTree` on the layer's raw input.

        A layer holds no names. Give them to the result with `.replace(feature_names=..., output_names=...)`.

        Args:
            x: sample rows (..., in_features). The result then has only the leaves that they reach, and records each
                leaf's share of them. A new row that the layer sends to a removed leaf goes to another one.
        """
        parameters.refresh(self)
        bias, slopes = self._hard_leaves()
        bounds = self.slope_limits
        link = self._loss.link
        frozen = FrozenTree.from_arrays(
            checks.floats("split_weight", parameters.read(self, "split_weight")),
            checks.floats("split_threshold", self.split_threshold),
            checks.floats("leaf_bias", bias),
            None if slopes is None else checks.floats("leaf_weight", slopes),
            leaf_bounds=None if bounds is None else checks.floats("leaf_bounds", bias + bounds),
            output_map=None if link is None else OutputMap(link),
        )
        if self.standardizer is not None:
            frozen = frozen.fold_input_scaling(*self._exact_statistics())
        clip = self.input_clip
        if clip is not None:
            frozen = frozen.replace(input_clip=clip)
        return frozen if x is None else conversion.with_shares(frozen, sample_rows(self, x))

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

        It takes every tree that the estimators make. An input clip stays as it is, and the bounds of a linear leaf move
        with its bias until a refit. An output map other than log-softmax is refused.

        Args:
            frozen: the tree. The layer takes its numeric features, and does not keep their names.
            alpha: the layer's α.
            dtype: that of the layer's parameters.
            x: sample rows, which you should give if you mean to fine-tune. The layer then has `normalize="manual"`
                with their statistics, so that α and learning rates have their usual meaning. Without them it has
                `normalize=False` and the arrays as they are, so that α depends on their units.
        """
        loss = conversion.loss_to_reproduce(frozen)
        tree = cls(
            frozen.n_features,
            frozen.n_outputs,
            frozen.depth,
            leaves="constant" if frozen.leaf_weight is None else "linear",
            task=loss.task,
            alpha=alpha,
            normalize=False if x is None else "manual",
            device="meta",  # draws no random numbers
            dtype=dtype,
        ).to_empty(device=torch.get_default_device())
        constraints.write(tree, INPUT_CLIP, frozen.input_clip)
        if x is None:
            complete = conversion.padded(frozen)
        else:
            tree.update_statistics(tensor_rows(tree, x))
            mean, scale = tree._exact_statistics()
            standardized = frozen.fold_input_scaling(-mean / scale, 1 / scale)
            complete = conversion.with_unit_splits(conversion.padded(standardized))
        parameters.assign(
            tree,
            split_weight=complete.split_weight,
            split_threshold=complete.split_threshold,
            leaf_bias=complete.leaf_bias,
            leaf_weight=complete.leaf_weight,
        )
        if complete.leaf_bounds is not None:
            constraints.write(tree, SLOPE_LIMITS, complete.leaf_bounds - complete.leaf_bias)
        return tree

    def extra_repr(self) -> str:
        alpha = "" if self.softmin_alpha.is_meta else f"alpha={self.alpha:.3g}, "
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, depth={self.depth}, "
            f"leaves={self.leaves!r}, task={self.task!r}, {alpha}normalize={self.normalize!r}"
        )

    def _check_classes(self, warn: bool) -> None:
        if self.out_features == 1:
            raise ValueError(
                "task='classification' needs out_features of at least 2, got 1, whose log-softmax is always 0. Use "
                "out_features=2; or, for binary and multi-label targets, task='regression' to get logits for "
                "F.binary_cross_entropy_with_logits"
            )
        if warn and self.leaves == "constant" and 2**self.depth < self.out_features:
            warnings.warn(
                f"depth={self.depth} gives {2**self.depth} constant leaves, so the hard tree cannot predict all "
                f"{self.out_features} classes: use a depth above {(self.out_features - 1).bit_length()}, "
                "or leaves='linear'",
                stacklevel=3,
            )

    def _reset_state(self) -> None:
        super()._reset_state()
        self._trained_with_custom_loss = False

    def _exact_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """`input_statistics`, in the precision in which `eval()` routes."""
        assert self.standardizer is not None
        mean, scale = self.standardizer.statistics(widest_float(self.leaf_bias.device))
        return mean.numpy(force=True), scale.numpy(force=True)

    def _shares(self, rows: Tensor) -> Tensor:
        return functional.softmin(self._violations(rows), self._fixed_alpha())

    def _soft_tree(self) -> dispatch.SoftTree:
        return dispatch.SoftTree(*self._splits(), *self._leaves(), self._fixed_alpha(), self._loss, self._backend)

    def _is_usual(self) -> bool:
        """Whether the short paths know all that the layer does: it has no limits and no record of its confidence."""
        has_limits = self.input_clip is not None or self.slope_limits is not None or self._confidence is not None
        return self._backend == "auto" and not is_compiling() and not has_limits

    def _raw_tree(self) -> dispatch.SoftTree:
        """`_soft_tree` before the splits are scaled."""
        own: Any = self._parameters
        buffers: Any = self._buffers
        if own.keys() == _PLAIN_PARAMETERS and self.split_mask is self.leaf_mask is None:
            tensors = own["split_weight"], own["split_threshold"], own["leaf_bias"], own["leaf_weight"]
            return dispatch.SoftTree(*tensors, buffers["softmin_alpha"], self._loss, self._backend)
        splits = parameters.read(self, "split_weight"), self.split_threshold
        return dispatch.SoftTree(*splits, *self._leaves(), self.softmin_alpha, self._loss, self._backend)

    def _few_hard_outputs(self, x: Tensor) -> Tensor | None:
        """`forward` in `eval()` for a few usual rows, whose time is all in the calls. None for any others."""
        if type(x) is not Tensor or x.ndim != 2 or not self._is_usual():
            return None
        own: Any = self._parameters  # quicker than the attributes. It lacks one that is pruned or parametrised.
        try:
            weight, threshold, bias = own["split_weight"], own["split_threshold"], own["leaf_bias"]
        except KeyError:
            return None
        if x.shape[1] != self.in_features:
            return None
        weight = parameters.masked(self, "split_weight", weight)
        routed = hard_path.route_few(x, self._standardizer, weight, threshold)
        if routed is None:
            return None
        leaf, rows = routed
        if self.leaves == "constant":
            return self._loss.tensor_link(bias.index_select(0, torch.from_numpy(leaf)))
        if own.keys() == _PLAIN_PARAMETERS and self.leaf_mask is None:
            values = hard_path.few_linear_values(rows, leaf, bias, own["leaf_weight"])
            if values is not None:
                return self._loss.tensor_link(values)
        parameters.refresh(self)
        with full_precision(x):
            return self._loss.tensor_link(self._own_values(torch.from_numpy(rows).float(), torch.from_numpy(leaf)))

    def _soft_outputs(
        self, rows: Tensor, counted: Tensor | None, call: replay.Call | None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and which rows were finite."""
        inputs = self._soft_inputs(rows, counted, call)
        tree = self._soft_tree()
        outputs = self._blend(inputs.rows, tree)
        if (
            self._confidence is not None
            and any(tensor.requires_grad for tensor in self.parameters())
            and not replay.in_backward_pass()
        ):
            leaf = dispatch.leaf_index(inputs.rows, tree.split_weight, tree.split_threshold, self._backend).clamp(min=0)
            confidence.record(self._confidence, tree.leaf_bias, leaf, outputs, [counted, inputs.finite])
        return outputs, inputs.finite

    def _stepwise_loss(
        self,
        rows: Tensor,
        y: Tensor,
        row_weight: Tensor,
        counted: Tensor | None,
        call: replay.Call | None,
        custom: dispatch.LeafLosses | None,
    ) -> Tensor:
        """`expected_loss` of checked rows and targets, for a batch that `fused.py` does not take."""
        inputs = self._soft_inputs(rows, counted, call)
        finite_weight = row_weight if inputs.finite is None else row_weight * inputs.finite
        tree = self._soft_tree()
        if self.slope_limits is None:
            total = dispatch.expected_loss(inputs.rows, y, finite_weight, tree, custom)
        else:  # the fast paths know no limits
            outputs = self._all_outputs(inputs.rows)
            leaf_losses = self._loss.tensor_value(outputs, y.unsqueeze(-2)) if custom is None else custom(outputs, y)
            total = functional.expected_loss(self._shares(inputs.rows), leaf_losses) @ finite_weight
        return _nan_unless_defined(dispatch.nan_unless_finite(total, *tree.parameters()), inputs, row_weight)

    def _blend(self, rows: Tensor, tree: dispatch.SoftTree) -> Tensor:
        if self.slope_limits is None:
            outputs = dispatch.blend(rows, tree)
        else:  # the fast paths know no limits
            outputs = functional.blend(self._shares(rows), self._all_outputs(rows))
        return dispatch.nan_unless_finite(outputs, *tree.parameters())

    def _hard_outputs(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs, and which rows were finite."""
        if self.leaves == "constant":
            leaf = self._leaf_of(rows)
        else:
            weight = parameters.read(self, "split_weight")
            leaf, rows = hard_path.route(rows, self.standardizer, weight, self.split_threshold, self._backend)
        finite = leaf >= 0
        values = self._own_values(rows, leaf.clamp(min=0))
        return self._loss.tensor_link(values), None if is_readable(finite) and finite.all() else finite


def check_layer(tree: object, or_router: bool = False) -> None:
    """Refuse anything but a tree. The usual mistake is to pass the model around it, so say where its trees are."""
    kind = Router if or_router else HardObliqueTree
    if isinstance(tree, kind):
        return
    accepted = "a HardObliqueTree or a TreeRouter" if or_router else "a HardObliqueTree"
    modules = tree.named_modules() if isinstance(tree, nn.Module) else ()
    inside = [name for name, module in modules if isinstance(module, kind)]
    hint = f": pass one of its submodules {inside}, with the rows that reach it" if inside else ""
    raise TypeError(f"tree must be {accepted} itself, got {type(tree).__name__}{hint}")


def trees_in(model: nn.Module) -> list[Router]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    trees = [module for module in modules if isinstance(module, Router)]
    if not trees:
        raise ValueError(f"model must be a module that contains a HardObliqueTree, got {type(model).__name__}")
    return trees


def trained_with_custom_loss(tree: HardObliqueTree) -> bool:
    return tree._trained_with_custom_loss


def _nan_unless_defined(total: Tensor, inputs: Inputs, row_weight: Tensor) -> Tensor:
    """A mean loss needs a row, and every row that counts must be finite."""
    if len(inputs.rows) == 0:
        return total * math.nan
    if inputs.finite is None:
        return total
    is_defined = (inputs.finite | (row_weight == 0)).all()
    return total + torch.where(is_defined, 0.0, math.nan).to(total.dtype)  # a sum keeps the other rows' gradients
