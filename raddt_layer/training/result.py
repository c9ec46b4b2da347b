"""What `fit_tree` returns, and the way there from the units of a fit, which sees a `Table`'s standardised rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree, summed_features
from ..trees.leaf_fits import TINY
from ..trees.problem import RowSource, ScaledTree
from .table import Table

_ROUNDING = 1e-11  # relative: the error of some sums and products


@dataclass(frozen=True)
class Candidate:
    """A whole tree that a fit considered. Losses are mean squared error or cross-entropy, in the target's units.

    Attributes:
        start: the number of the start that it comes from. Start 0 is the greedy one.
        alpha: α of the stage that it ends; NaN if it does not end a stage of gradient descent.
        soft_loss: the expected loss at that α, over the stage's last pass through the rows; NaN likewise.
        exact_loss: the loss of the hard tree, with leaves fitted to it.
        step: "start" before any training, "anneal" after a stage, "search" after a step of the structure search,
            "prune" after the cut to `max_leaf_nodes`.
    """

    start: int
    alpha: float
    soft_loss: float
    exact_loss: float
    step: str


@dataclass(frozen=True)
class FitResult:
    """A fitted tree, and how the fit went.

    Attributes:
        tree: the best tree.
        loss: its mean squared error or cross-entropy on the training rows.
        history: every candidate, in order. With `regularize`, their losses are on the rows that the teacher labelled
            as well as the real ones.
    """

    tree: FrozenTree
    loss: float
    history: tuple[Candidate, ...] = field(repr=False)


def make_result(table: Table, rows: RowSource, tree: ScaledTree, history: Sequence[Candidate]) -> FitResult:
    """All in the user's units. `rows` are the user's own; they and the tree have the columns that the table reads."""
    with np.errstate(over="ignore"):  # the loss on huge targets may be infinite, though the tree is sound
        leaf_mass, summed_loss = rows.leaf_scores(tree, table.y_scaling.scale)
        growth = _loss_growth(table)
    n_averaged = 1 if table.loss.has_classes else table.layout.n_outputs  # a regressor reports its outputs' mean
    factor = growth / n_averaged
    candidates = tuple(
        replace(candidate, soft_loss=candidate.soft_loss * factor, exact_loss=candidate.exact_loss * factor)
        for candidate in history
    )
    return FitResult(freeze(table, tree, leaf_mass), summed_loss / float(leaf_mass.sum()) / n_averaged, candidates)


def _loss_growth(table: Table) -> float:
    """By what factor the loss of a miss of 1 in every scaled output grows in the user's units.

    That holds for every miss if the outputs share one scale and the loss is a power of the miss.
    """
    if table.loss.link is not None:
        return 1.0
    scale = table.y_scaling.scale
    misses = np.stack([scale, np.ones_like(scale)])
    in_user_units, scaled = table.loss.value(misses, np.zeros_like(misses))
    return float(in_user_units / scaled)


def freeze(table: Table, tree: ScaledTree, leaf_mass: np.ndarray) -> FrozenTree:
    """The tree for raw rows. `leaf_mass` (leaves,) is the weight of the training rows in each leaf."""
    splits, leaves, bounds = tree
    layout = table.layout
    center, scale, *_ = table.y_scaling

    def on_all_features(weight: np.ndarray) -> np.ndarray:
        full = np.zeros((*weight.shape[:-1], layout.n_features))
        full[..., table.columns] = weight
        return full

    norm = np.linalg.norm(splits.weight, axis=1).clip(TINY)
    standardised = FrozenTree.from_nodes(
        splits.children[:, 0],
        splits.children[:, 1],
        on_all_features(splits.weight / norm[:, None]),
        splits.threshold / norm,
        leaves.bias * scale + center,
        None if leaves.weight is None else on_all_features(leaves.weight * scale[:, None]),
        feature_names=layout.feature_names,
        output_names=layout.output_names,
        class_names=layout.class_names,
        leaf_share=leaf_mass / leaf_mass.sum(),
        leaf_bounds=None if bounds is None else bounds * scale + center,
        output_map=None if table.loss.link is None else OutputMap(table.loss.link),
    )
    raw = standardised.fold_input_scaling(table.x_scaling.center, table.x_scaling.scale)
    if table.groups:
        weight, bias = _with_plain_levels(raw.split_weight, -raw.split_threshold, table)
        raw = raw.replace(split_weight=weight, split_threshold=0 - bias, leaf_share=raw.leaf_share)  # 0 - 0 is not -0
    if table.groups and raw.leaf_weight is not None:
        weight, bias = _with_plain_levels(raw.leaf_weight, raw.leaf_bias, table)
        raw = raw.replace(leaf_weight=weight, leaf_bias=bias)
    return raw.replace(feature_levels=table.levels, input_clip=_input_clip(table, standardised))


def _with_plain_levels(weight: np.ndarray, bias: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The same affine maps, with as few different weights as they can have on the features of each category."""
    weight = weight.copy()
    for group in table.groups:
        is_complete = abs(table.x_scaling.center[group].sum() - 1) < _ROUNDING  # every row has one of its levels
        weight[..., group], common = _plain_weights(weight[..., group], is_complete)
        bias = bias + common
    return weight, bias


def _plain_weights(weight: np.ndarray, is_complete: bool) -> tuple[np.ndarray, np.ndarray]:
    """The weights (..., levels) of one category, and the constant (...,) that was taken out of them.

    The levels of a set have one weight, which their different scales have blurred in the last digits. If every row has
    a level, the commonest weight moves into the constant, and its levels need not be listed.
    """
    order = np.argsort(weight, axis=-1)
    ordered = np.take_along_axis(weight, order, axis=-1)
    is_new = np.diff(ordered, prepend=-np.inf) > _ROUNDING * np.abs(ordered)
    places = np.arange(weight.shape[-1])
    first_of_set = np.maximum.accumulate(np.where(is_new, places, 0), axis=-1)
    ordered = np.take_along_axis(ordered, first_of_set, axis=-1)
    common = np.zeros((*weight.shape[:-1], 1))
    if is_complete:
        size_so_far = places - first_of_set + (ordered == 0) / 2  # of equally large sets, that of 0 stays
        common = np.take_along_axis(ordered, size_so_far.argmax(axis=-1, keepdims=True), axis=-1)
    plain = np.empty_like(weight)
    np.put_along_axis(plain, order, ordered - common, axis=-1)
    return plain, common[..., 0]


def _input_clip(table: Table, standardised: FrozenTree) -> np.ndarray | None:
    """(2, features): the clip against outliers that the fit used, and with `regularize` also one against drift.

    Chance gives even an irrelevant column a small weight per standard deviation, and a drift of many of those
    multiplies it. So the tree follows a column past its training range only as far as it relies on it: at most by that
    range again. This concerns only the features that the tree adds to others.
    """
    outlier_clip = table.x_scaling.clip
    summed = summed_features(standardised)
    is_level = np.array([pair is not None for pair in table.levels or [None]])
    if not table.regularize or not (summed & ~is_level).any():
        return outlier_clip
    low, high = table.x_scaling.range  # it is clipped only in columns for which the outliers' clip holds anyway
    margin = np.where(summed, _reliance(standardised) * (high - low), np.inf)
    drift_clip = np.stack([low - margin, high + margin])
    return drift_clip if outlier_clip is None else np.where(np.isfinite(outlier_clip), outlier_clip, drift_clip)


def _reliance(standardised: FrozenTree) -> np.ndarray:
    """(features,) from 0 to 1: each feature's mean squared weight over the rows, relative to the largest feature's.

    It is taken in the splits, and in each output's leaves; the highest counts.
    """
    share = standardised.node_share
    assert share is not None
    n_splits = len(standardised.left)
    groups = [(share[:n_splits], standardised.split_weight)]
    if standardised.leaf_weight is not None:
        groups += [(share[n_splits:], weight) for weight in standardised.leaf_weight.swapaxes(0, 1)]
    reliance = np.zeros(standardised.n_features)
    for node_share, weight in groups:
        if weight.any():
            squares = node_share @ np.square(weight / np.abs(weight).max())
            reliance = np.maximum(reliance, squares / max(squares.max(), TINY))
    return reliance
