"""The exact steps after training, on hard routes: refitting the leaves, and widening the splits' margins."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import checks, losses, topology
from ...trees.leaf_fits import LeafFits, LeafModel, fit_toward_parents
from ...trees.leaf_meaning import other_than_means
from ...trees.problem import Problem
from ...trees.splits import widen
from ..state import parameters
from ..targets import IGNORE_INDEX, CustomLoss, leaf_losses
from ..tree import HardObliqueTree
from .samples import Sample, check_layer, checked_rows

_LEAST_SHRINKAGE = 0.01  # rows. A leaf of one class has no finite logit without it
_PRIOR_ROWS = 256  # of a parent's, which stand for all of them
_MAX_STEPS = 200  # of L-BFGS


@torch.no_grad()
def adjust_margins(tree: HardObliqueTree, x: Any, method: str = "midpoint") -> None:
    """Move each split of a trained tree away from its nearest rows, in place. No row of `x` changes its leaf.

    A split that passes close to a training row may put a similar new row on the wrong side. This suits a tree that was
    trained with any loss. A split stays as it is if it is zero, has rows on one side only, or would end within rounding
    of a row.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input on the training rows, (..., in_features).
        method: "midpoint" puts each threshold midway between the nearest row on each side. "svm" also turns the split,
            to the plane of maximum margin. It keeps the norm of the weights, and the zeros of `sparsify`.

    Raises:
        ValueError: if a pruned or parametrised tensor cannot take its new values, as pruned split weights cannot with
            "svm". Nothing is changed then.
    """
    checks.choice("method", method, ("midpoint", "svm"))
    check_layer(tree, HardObliqueTree)
    sample, precision = Sample(tree, checked_rows(tree, x)), torch.finfo(tree.split_weight.dtype).eps
    allowed = parameters.allowed_features(tree, "split_weight")
    _, weight, threshold = widen(sample.splits, sample.inputs, sample.leaf, method, precision, allowed)
    parameters.assign(tree, split_weight=weight if method == "svm" else None, split_threshold=threshold)


@torch.no_grad()
def refit_leaves(
    tree: HardObliqueTree,
    x: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    shrinkage: float = 0.0,
) -> None:
    """Fit each leaf of `tree`, in place, to the rows that `eval()` sends to it. The splits stay as they are.

    Without a `loss`, constant leaves get means, or smoothed class frequencies. Linear ones get penalised least squares,
    or penalised logistic regression. A leaf without rows takes the fit of its nearest ancestor that has some. The
    leaves of a sparsified tree are fitted within their features. This suits a tree on few features: on hundreds, as
    behind a pretrained encoder, a leaf's own rows are too few, and the refit costs accuracy.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input on the training rows, (..., in_features).
        y: (..., out_features), or (...,) for one output. For classification, class indices, of which -100
            is ignored, or probabilities. With a `loss`, any target that it takes.
        sample_weight: a weight for each row, (...,). Only the ratios matter.
        loss: the one that the tree was trained with, if that is not squared error or, for a classifier, cross-entropy.
            It is called as in `expected_loss`: `partial(F.binary_cross_entropy_with_logits, reduction="none")`.
        shrinkage: pulls each leaf's fit toward its parent's, with the weight of this many rows.

    Raises:
        ValueError: if no `loss` is given, and the tree was trained by `expected_loss(loss=...)`, or its outputs plainly
            are logits, logarithms or quantiles of `y`. Or if a pruned or parametrised tensor cannot take its new
            values. Nothing is changed then.
    """
    shrinkage = checks.positive("shrinkage", shrinkage, or_zero=True)
    check_layer(tree, HardObliqueTree)
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be None or a function of the outputs and the targets, got {loss!r}")
    rows, batch_shape = checked_rows(tree, x), checks.to_numpy("x", x).shape[:-1]
    y, weight = _flat("y", y, batch_shape), np.ones(len(rows))
    if sample_weight is not None:
        weight *= checks.sample_weight(_flat("sample_weight", sample_weight, batch_shape), len(rows))
    if losses.for_task(tree.task).has_classes and y.shape == weight.shape:
        weight[y == IGNORE_INDEX] = 0
        y = np.where(y == IGNORE_INDEX, 0, y)
    if not weight.any():
        raise ValueError("sample_weight must be positive for some row that is not ignored, got only zero weights")
    weight /= weight.max()  # so that the mean does not overflow
    weight /= weight[weight > 0].mean()  # `shrinkage` is measured in rows of this mean weight

    sample = Sample(tree, rows, weight)
    n_slopes = len(np.unique(sample.leaf)) * tree.in_features
    if tree.leaves != "constant" and tree.leaf_mask is None and shrinkage == 0 and np.count_nonzero(weight) < n_slopes:
        warnings.warn(
            f"refit_leaves has {np.count_nonzero(weight):,} rows for {n_slopes:,} slopes an output, so the leaves "
            "will learn them by heart: keep the trained leaves, or pass more rows or a shrinkage",
            stacklevel=3,
        )
    fit = _fit_by_own_loss if loss is None else partial(_fit_by_descent, loss)
    sample.assign_leaves(fit(sample, y, weight, shrinkage))


def _fit_by_own_loss(sample: Sample, y: np.ndarray, weight: np.ndarray, shrinkage: float) -> LeafFits:
    tree, x, children = sample.tree, sample.rows, sample.splits.children
    model = LeafModel(losses.for_task(tree.task), linear=tree.leaf_weight is not None)
    y, n_classes = checks.targets(y, len(x), model.loss.has_classes, tree.out_features)
    y = y.astype(np.float64) if n_classes is None else checks.one_hot(y[:, 0], n_classes)
    allowed = parameters.allowed_features(tree, "leaf_weight")
    problem = Problem(x, y, weight, model)
    sums = problem.leaf_sums(sample.leaf, tree.n_leaves)

    def fit(shrinkage: float) -> LeafFits:
        return fit_toward_parents(model, children, sums, shrinkage, allowed).take(slice(len(children), None))

    leaves = fit(shrinkage)
    _check_meaning(sample, problem, fit(0.0) if shrinkage else leaves)  # any trained leaves would beat shrunk ones
    if model.fits_by_sums:
        return leaves
    return problem.refined(leaves, sample.rows_by_node()[len(children) :], shrinkage, allowed)


def _check_meaning(sample: Sample, problem: Problem, means: LeafFits) -> None:
    """Refuse to put means in the place of what another loss has fitted."""
    has_classes = problem.model.loss.has_classes
    if sample.tree.trained_with_custom_loss:
        cause = "this tree was trained with expected_loss(loss=...)"
    elif not has_classes and (kind := other_than_means(problem, sample.leaf, sample.leaves(), means)):
        cause = f"this tree's outputs are {kind} of y"
    else:
        return
    fitted, function = ("class frequencies", "cross_entropy") if has_classes else ("means", "mse_loss")
    raise ValueError(
        f"refit_leaves fits {fitted} with loss=None, but {cause}: pass the loss that it was trained with, or "
        f"loss=partial(F.{function}, reduction='none') if you do want {fitted}"
    )


def _fit_by_descent(loss: CustomLoss, sample: Sample, y: np.ndarray, weight: np.ndarray, shrinkage: float) -> LeafFits:
    """Each leaf descends from its present fit. Its parent's rows join its own, with the weight of `shrinkage`."""
    if y.shape[:1] != weight.shape:
        raise ValueError(f"y must have a target for each of the {len(weight)} rows of x, got shape {y.shape}")
    tree, like, own_loss = sample.tree, sample.tree.softmin_alpha, losses.for_task(sample.tree.task)
    is_labels = y.dtype.kind in "iu" and (own_loss.has_classes or (y.ndim == 1 and tree.out_features > 1))
    y = y[:, None] if y.ndim == tree.out_features == 1 else y
    target = like.new_tensor(y.copy(), dtype=torch.int64 if is_labels else like.dtype)

    def row_losses(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And their gradients. The loss runs on the tree's device, and in its dtype."""
        with torch.enable_grad():
            inputs = like.new_tensor(values).requires_grad_()
            each = leaf_losses(loss, own_loss.tensor_link(inputs).unsqueeze(1), target[rows])[:, 0]
            return each.numpy(force=True), torch.autograd.grad(each.sum(), inputs)[0].numpy(force=True)

    bias, slopes = sample.leaves()
    fits = bias[..., None] if slopes is None else np.dstack([bias, slopes])
    design = np.ones((len(y), 1)) if slopes is None else np.column_stack([np.ones(len(y)), sample.rows])
    allowed = parameters.allowed_features(tree, "leaf_weight")
    parents = topology.parents(sample.splits.children).clip(0)
    node_rows = [rows[weight[rows] > 0] for rows in sample.rows_by_node()]
    for leaf, fit in enumerate(fits):
        node = tree.n_leaves - 1 + leaf
        while len(node_rows[node]) == 0:
            node = parents[node]
        own, prior = node_rows[node], node_rows[parents[node]]
        prior = prior[:: math.ceil(len(prior) / _PRIOR_ROWS)]
        rows = np.concatenate([own, prior])
        shares = np.concatenate([weight[own], weight[prior] * max(shrinkage, _LEAST_SHRINKAGE) / weight[prior].sum()])
        used = slice(None) if allowed is None else np.append(True, allowed[leaf])
        of_values = partial(row_losses, rows=rows)
        fit[:, used] = _descend(fit[:, used], design[rows][:, used], shares / shares.sum(), of_values)
    return LeafFits(fits[..., 0], None if slopes is None else fits[..., 1:])


def _descend(start: np.ndarray, design: np.ndarray, shares: np.ndarray, row_losses: Callable[..., Any]) -> np.ndarray:
    """The coefficients (outputs, columns) of least loss, by L-BFGS."""
    from scipy.optimize import minimize

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        each, slope = row_losses(design @ flat.reshape(start.shape).T)
        return shares @ each, ((slope.T * shares) @ design).ravel()

    first, _ = objective(start.ravel())
    if not math.isfinite(first):
        raise ValueError(f"loss must be finite on the tree's outputs and y, got {first}")
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", tol=1e-12, options={"maxiter": _MAX_STEPS})
    return found.x.reshape(start.shape) if found.fun <= first else start


def _flat(name: str, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """With the batch's axes joined into one. An array of another shape is left for the checks to name."""
    array = checks.to_numpy(name, value)
    if array.shape[: len(batch_shape)] != batch_shape:
        return array
    return array.reshape(math.prod(batch_shape), *array.shape[len(batch_shape) :])
