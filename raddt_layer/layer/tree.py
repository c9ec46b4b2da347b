"""HardObliqueTree: the trainable tree, as a torch layer."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .. import checks, losses, topology
from ..frozen.tree import FrozenTree
from ..torch_state import backward_pass, in_torch_func
from . import backends, initialization
from .batch import Batch, Statistics, full_precision, only_rows
from .leaves import KINDS, SHARED_BIAS_SCALE, Leaves
from .module import TreeModule
from .router import Router
from .state import calibration, calls, parameters
from .targets import IGNORE_INDEX, row_mask, weighted_targets
from .tools import conversion, hierarchy

DEFAULT_ALPHA = 5.0
DEFAULT_DEPTH = 3


class HardObliqueTree(TreeModule):
    """A decision tree as a torch layer, whose splits compare a weighted sum of the features with a threshold.

    It maps (..., in_features) to (..., out_features). In `eval()` each row goes down to one leaf and gets that leaf's
    output. In `train()` it gets a blend of all leaves, so that the splits have a gradient. The blend's weights are
    Softmin, softmax(-α U), where U is how far the row lies on the wrong side of the splits above a leaf. Score a model
    in `eval()`: only there is it the hard tree that `freeze` returns.

    Args:
        in_features: the width of a row.
        out_features: the number of outputs, or of classes.
        depth: that of a complete tree, which has 2**depth leaves. By default 3, and at most 24.
        shape: any other binary tree, in place of `depth`: nested pairs, such as `((0, 1), (2, (3, 4)))`, up to 200
            levels deep. A classifier's leaf starts as the class that it names. A regressor ignores the numbers.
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
        split_features: the indices of the features that the splits may use, or None for all.
        leaf_features: the same for linear or shared leaves. The other weights stay exactly 0, as after `sparsify`.
        device: that of the parameters, as in `nn.Linear`.
        dtype: that of the parameters. Under autocast and in half precision the tree still computes in float32, and
            α and the statistics are never rounded.

    Examples:
        >>> tree = HardObliqueTree(4, 3, depth=2, task="classification")
        >>> tree(torch.randn(10, 4)).shape
        torch.Size([10, 3])
        >>> HardObliqueTree(4, 3, shape=((0, 1), 2), task="classification").n_leaves
        3

    Note: Batch statistics
        With `normalize=True`, only `forward` and `expected_loss` in `train()` use or update them, and only while
        the splits require a gradient. A batch of fewer than 8 rows updates the running statistics and is standardised
        by those. Rows that are not finite, exceed 1e15, have weight 0 or are masked are left out. As with BatchNorm, an
        outlier disturbs the running statistics for some hundred batches.

    Note: A classifier's probabilities
        Training on the blend makes each constant leaf certain of one class. So in `eval()` such a leaf gives the mean
        of the soft tree's probabilities on its recent rows, which `forward` follows in `train()`, with
        `normalize=True` and unless the whole tree is frozen. `expected_loss` and `refit_leaves` fit the leaves
        themselves, and clear that record.

    Note: Values that are not finite
        Such a row gives NaN, and makes `expected_loss` NaN. It adds nothing to the tree's gradients, and does not
        affect other rows. Such a parameter makes every output in `train()` NaN, and `freeze` refuses the layer.
        `eval()` reads only the parameters on a row's path, and gives NaN where it meets a NaN.

    Note: On a GPU
        Up to depth 8 a step never waits for the device, so a CUDA graph can hold it, and sees later changes of α. To
        refuse a bad value would mean waiting. So there, and under `torch.compile`, a class index out of range, a
        negative probability, or a weight that is negative or not finite makes `expected_loss` NaN. A `mask` with a
        negative entry is read as an additive attention mask, in which the rows with 0 count. One of all zeros still
        counts no row, so pass `mask == 0` for an additive mask.

    Note: With the rest of torch
        - `torch.compile(fullgraph=True)` works, and on the CPU keeps the kernel, as a `torch.library` operator.
          Changing α does not recompile.
        - `torch.func`, `torch.export` and double backward work, on the dense path, so an export runs without this
          library. `torch.func` cannot update running statistics, so it needs `eval()` or another `normalize`.
        - In `eval()`, gradients reach the chosen leaf and, through a linear leaf, the input.
        - Activation checkpointing, reentrant or not, gives the same gradients and counts each batch once, in
          `DistributedDataParallel` too.
        - Parameters may be pruned or parametrised. `refit_leaves`, `adjust_margins` and `sparsify` write through a
          pruning mask or a `right_inverse`. If that would not give the fitted values, they raise and change nothing.
          Call `prune.remove` before you save, since a pruned tensor has other keys, which a new layer does not load.
        - The shape is part of the `state_dict`. If the stored tree or this one is not complete, loading makes this one
          take the stored shape, and resizes its parameters. So load an optimiser's state after the layer's.
        - After `to_empty` from the meta device the parameters are NaN, until `reset_parameters` or `load_state_dict`.
        - The compiled kernels use as many threads as `torch.get_num_threads()`, and survive a fork.
    """

    leaf_weight: nn.Parameter | None
    shared_weight: nn.Parameter
    shared_bias: nn.Parameter
    split_features: tuple[int, ...] | None = None
    leaf_features: tuple[int, ...] | None = None
    trained_with_custom_loss = False
    _leaf_classes: np.ndarray | None = None  # those that `shape` names

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        depth: int | None = None,
        *,
        shape: Any = None,
        leaves: str = "constant",
        task: str = "regression",
        alpha: float | None = None,
        normalize: bool | Literal["manual"] = True,
        backend: str = "auto",
        split_features: Sequence[int] | None = None,
        leaf_features: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        n_features = checks.integer("in_features", in_features, 1, checks.MAX_WIDTH)
        n_outputs = checks.integer("out_features", out_features, 1, checks.MAX_WIDTH)
        is_linear = checks.choice("leaves", leaves, KINDS) != "constant"
        has_classes = losses.for_task(task).has_classes
        numbers_per_leaf = n_features + 1 + n_outputs * (n_features + 1 if is_linear else 1)
        children, labels = _checked_shape(depth, shape, numbers_per_leaf * getattr(dtype, "itemsize", 4))
        first_alpha = DEFAULT_ALPHA if alpha is None else alpha
        super().__init__(n_features, children, first_alpha, normalize, backend, device, dtype)
        self.out_features, self.leaves, self.task = n_outputs, leaves, task
        self.split_features = _checked_features("split_features", split_features, n_features)
        self.leaf_features = _checked_features("leaf_features", leaf_features, n_features)
        if self.leaf_features and not is_linear:
            raise ValueError("leaf_features needs leaves='linear' or 'shared', got constant leaves, which use none")
        if alpha is None:
            self._initial_alpha = min(DEFAULT_ALPHA, initialization.alpha_range(self)[1])

        def parameter(*size: int) -> nn.Parameter:
            return nn.Parameter(self.split_weight.new_empty(size))

        self.leaf_bias = parameter(self.n_leaves, n_outputs)
        self.register_parameter("leaf_weight", parameter(self.n_leaves, n_outputs, n_features) if is_linear else None)
        if leaves == "shared":
            self.shared_weight, self.shared_bias = parameter(n_outputs, n_features), parameter(n_outputs)
        if has_classes and not is_linear and normalize:
            self.register_buffer("leaf_calibration", self.softmin_alpha.new_empty(self.leaf_bias.shape))
        if has_classes:
            self._check_classes(labels, warn=device != "meta")
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The blend of the leaves in `train()`, and each row's own leaf in `eval()`: (..., out_features).

        Args:
            x: the rows, (..., in_features).
            mask: (...,). Rows where it is False, such as padding, are left out of the batch statistics.
        """
        rows = self._rows(x)
        with full_precision(x):
            if self.training:
                batch = self._training_batch(rows, row_mask(mask, x.shape[:-1]))
                outputs = self._blend(batch)
                if self._calibrates and backward_pass() is None:
                    calibration.follow(self, self._leaf_for_calibration(batch.rows), outputs, batch.counted)
            else:
                parts = Batch(rows, self._statistics), Router.of(self), Leaves.of(self, hard=True)
                outputs = backends.choose(self._backend, *parts, soft=False).predict(*parts)
        return self._shaped_like(x, outputs)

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
        rows, is_custom = self._rows(x), loss is not None
        with full_precision(x):
            y, row_weight, counted = weighted_targets(self, x.shape[:-1], y, weights, ignore_index, is_custom)
            batch, router, leaves = self._training_batch(rows, counted), Router.of(self), Leaves.of(self)
            if torch.is_grad_enabled() and self._calibrates:  # under this loss a leaf learns its own rows' frequencies
                calibration.forget(self)
            finite_weight = row_weight if batch.finite is None else row_weight * batch.finite
            if is_custom:
                if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # a compiled checkpoint forbids it
                    self.trained_with_custom_loss = True
                total = backends.reference.expected_loss(batch, router, leaves, y, finite_weight, loss)
            else:
                backend = backends.choose(self._backend, batch, router, leaves, y, row_weight, soft=True)
                total = backend.expected_loss(batch, router, leaves, y, finite_weight)

        if len(row_weight) == 0:  # a mean needs a row, and every row that counts must be finite
            return total * math.nan
        if batch.finite is None:
            return total
        lost_weight = (finite_weight - row_weight).detach().sum()  # 0, or negative, whose root is NaN
        return total + lost_weight.sqrt().to(total.dtype)  # a sum keeps the other rows' gradients

    def soft_outputs(self, x: Tensor) -> Tensor:
        """The blend that `train()` gives for the rows `x`, in either mode, by the stored statistics, which stay."""
        batch = Batch(self._rows(x).to(self._dtype), self._statistics).screened()
        with full_precision(x):
            return self._shaped_like(x, self._blend(batch))

    def leaf_outputs(self, x: Tensor) -> Tensor:
        """What every leaf would give for the rows `x`, (..., leaves, out_features), in either mode."""
        return self._for_each_row(x, lambda rows: Leaves.of(self, hard=True).whole().outputs(rows))

    def freeze(self, x: ArrayLike | None = None) -> FrozenTree:
        """What `eval()` computes, as a `FrozenTree` on the layer's raw input.

        A layer holds no names. Give them to the result with `.replace(feature_names=..., output_names=...)`.

        Args:
            x: sample rows (..., in_features). The result then has only the leaves that they reach, and records each
                leaf's share of them. A new row that the layer sends to a removed leaf goes to another one.
        """
        return conversion.to_frozen(self, x)

    @classmethod
    def from_frozen(
        cls,
        frozen: FrozenTree,
        alpha: float = DEFAULT_ALPHA,
        dtype: torch.dtype | None = None,
        *,
        x: ArrayLike | None = None,
    ) -> Self:
        """A layer whose `eval()` predicts as `frozen` does, and has its shape.

        It takes every tree that the estimators make. An input clip stays as it is, and the bounds of a linear leaf move
        with its bias until a refit. An output map other than log-softmax is refused. Weights of zero can train, unless
        you call `sparsify` with the limits that the tree already keeps.

        Args:
            frozen: the tree. The layer takes its numeric features, and does not keep their names.
            alpha: the layer's α.
            dtype: that of the layer's parameters.
            x: sample rows, which you should give if you mean to fine-tune. The layer then has `normalize="manual"`
                with their statistics, so that α and learning rates have their usual meaning. Without them it has
                `normalize=False` and the arrays as they are, so that α depends on their units.
        """
        return conversion.from_frozen(cls, frozen, alpha, dtype, x)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        x: ArrayLike,
        leaves: str = "constant",
        max_leaf_nodes: int | None = None,
        *,
        shape: Any = None,
    ) -> Self:
        """A classifier to take the place of a trained linear head, whose shape says which classes that finds alike.

        Classes that the head confuses become neighbours, and the splits are fitted to tell them apart as the head does.
        That takes a second or so, needs no labels, and draws no random numbers. With constant leaves the tree starts
        a little less accurate than the head. If the encoder can adapt, train on with a new optimiser and a scheduler.

        Args:
            linear: the head, which gives a logit for each class. It stays as it is. The tree takes its device, dtype
                and mode.
            x: some thousand rows of the head's own input, (..., in_features), with all classes among them.
            leaves: "constant" gives each class one leaf. With "shared" or "linear" the tree starts equal to the head.
            max_leaf_nodes: with constant leaves, it allows more than one a class, for the rows that the tree most often
                gets wrong. With other leaves it cuts the hierarchy short, by default at 16 leaves.
            shape: in place of that, your own taxonomy: nested pairs of all classes, such as `((0, 2), (1, (3, 4)))`.

        Examples:
            >>> HardObliqueTree.from_linear(nn.Linear(8, 5), torch.randn(100, 8)).n_leaves
            5
        """
        return hierarchy.from_linear(cls, linear, x, leaves, max_leaf_nodes, shape)

    def reset_parameters(self) -> None:
        """Draw new parameters, and reset α, the input statistics and what `sparsify` did."""
        self._reset_state()
        fits = self._leaf_classes is not None and len(self._leaf_classes) == self.n_leaves  # unless it loaded a shape
        if not self.softmin_alpha.is_meta:  # where a draw gives nothing, and takes seconds to import torch's compiler
            initialization.draw_parameters(self, self._leaf_classes if fits else None)

    def extra_repr(self) -> str:
        alpha = "" if self.softmin_alpha.is_meta else f"alpha={self.alpha:.3g}, "
        size = f"depth={self.depth}" if self.nodes.is_complete else f"depth={self.depth}, n_leaves={self.n_leaves}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, {size}, "
            f"leaves={self.leaves!r}, task={self.task!r}, {alpha}normalize={self.normalize!r}"
        )

    # The steps of a call.

    @property
    def _calibrates(self) -> bool:
        """Whether a call changes the calibration. That must follow the leaves, also where the splits are frozen."""
        if not self.training or self.normalize is not True or calibration.of(self) is None or in_torch_func():
            return False
        return self.leaf_bias.requires_grad or self._adapts

    def _training_batch(self, rows: Tensor, counted: Tensor | None) -> Batch:
        """Screened, and to be standardised by its own `counted` rows if the statistics follow the batches."""
        batch = self._screened(rows, counted)
        if self.normalize is not True or not self._adapts or batch.statistics is None:
            return batch
        if in_torch_func():
            raise RuntimeError("torch.func cannot update running statistics: use eval(), or normalize='manual'")
        statistics, group, _ = calls.begin(self, batch.rows, batch.statistics)
        return Batch(batch.rows, Statistics(*statistics), batch.finite, batch.counted, True, group)

    def _blend(self, batch: Batch) -> Tensor:
        """The soft tree: every leaf, weighted by Softmin."""
        router, leaves = Router.of(self), Leaves.of(self)
        outputs = backends.choose(self._backend, batch, router, leaves, soft=True).blend(batch, router, leaves)
        return only_rows(batch.finite, outputs)

    def _leaf_for_calibration(self, rows: Tensor) -> Tensor:
        """Of finite rows. On a device the argmin of U takes far fewer operators than `_leaf_of`, but may round."""
        if rows.is_cpu or not backends.reference.is_one_chunk(len(rows), self.n_leaves):
            return self._leaf_of(rows)
        with torch.no_grad():
            router = Router.of(self)._replace(divides_by_norm=False)
            return router.violations(Batch(rows, self._statistics).standardized().rows).argmin(dim=1)

    # Starting, and changing the state.

    def _check_classes(self, labels: list[Any] | None, warn: bool) -> None:
        n_classes = self.out_features
        if n_classes == 1:
            raise ValueError(
                "task='classification' needs out_features of at least 2, got 1, whose log-softmax is always 0. Use "
                "out_features=2; or, for binary and multi-label targets, task='regression' to get logits for "
                "F.binary_cross_entropy_with_logits"
            )
        if labels is not None:
            name = f"each leaf of shape, which names one of {n_classes} classes,"
            self._leaf_classes = np.array([checks.integer(name, label, 0, n_classes - 1) for label in labels])
        if warn and self.leaves == "constant" and self.n_leaves < n_classes:
            given, more = f"depth={self.depth}", f"a depth above {(n_classes - 1).bit_length()}"
            if labels is not None:
                given, more = "shape", "a shape with a leaf for each"
            warnings.warn(
                f"{given} gives {self.n_leaves} constant leaves, so the hard tree cannot predict all "
                f"{n_classes} classes: use {more}, or leaves='linear'",
                stacklevel=3,
            )

    def _reset_state(self) -> None:
        super()._reset_state()
        calibration.forget(self)
        self.trained_with_custom_loss = False
        for name, features in (("split_weight", self.split_features), ("leaf_weight", self.leaf_features)):
            if features is not None:
                parameters.allow_features(self, name, np.isin(np.arange(self.in_features), features))

    def _follow_inputs(self, shift: Tensor, stretch: Tensor) -> None:
        super()._follow_inputs(shift, stretch)
        slopes = Leaves.of(self, in_use=False).slopes
        if slopes is None or self.leaf_weight is None:
            return
        moved = slopes @ shift
        if self.slope_limits is not None:
            self.slope_limits.sub_(moved)
        if self.leaves == "shared":
            moved = moved / SHARED_BIAS_SCALE
            parameters.write(self, shared_weight=self.shared_weight * stretch)
        parameters.write(self, leaf_bias=self.leaf_bias + moved, leaf_weight=self.leaf_weight * stretch)


def _checked_shape(depth: Any, shape: Any, bytes_per_leaf: int) -> tuple[np.ndarray, list[Any] | None]:
    """The tree's `children`, and what `shape` has at its leaves."""
    if shape is None:
        return topology.heap(checks.complete_depth(DEFAULT_DEPTH if depth is None else depth, bytes_per_leaf)), None
    if depth is not None:
        raise ValueError(f"give depth or shape and not both, got depth={depth!r} with a shape")
    if isinstance(shape, int) and shape != 0:  # 0 is a single leaf
        raise ValueError(f"shape must be nested pairs, such as ((0, 1), 2), got {shape}: did you mean depth={shape}?")
    children, labels = topology.from_pairs(shape, max_leaves=2**checks.MAX_COMPLETE_DEPTH)
    checks.fits_in_memory(f"a shape of {len(labels):,} leaves", len(labels) * bytes_per_leaf)
    return children, [checks.integer("each leaf of shape, which is nested pairs,", label, 0) for label in labels]


def _checked_features(name: str, features: Any, n_features: int) -> tuple[int, ...] | None:
    if features is None:
        return None
    indices = features.tolist() if isinstance(features, Tensor | np.ndarray) else features
    if not isinstance(indices, Sequence) or not indices:
        raise ValueError(f"{name} must be None or a list of feature indices, such as [0, 1], got {features!r}")
    return tuple(sorted({checks.integer(f"each of {name}", index, 0, n_features - 1) for index in indices}))
