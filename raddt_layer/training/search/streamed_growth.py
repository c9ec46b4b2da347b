"""Growing a tree on a stream: each leaf is cut through its centre, across the way in which its target changes most."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...trees.leaf_fits import center_sums
from ...trees.problem import Problem
from ...trees.splits import Splits
from ..data.stream import Stream
from ..descent.streamed import can_whiten
from .oblique_moves import JOINT_LEVELS

_MAX_TARGETS = 8  # more outputs are mixed at random into so many, which bounds the size of each leaf's sums
_SAMPLE_ROWS_PER_LEAF = 200  # a rough direction will do, since annealing follows
_MIN_SAMPLE_ROWS = 20_000
_LEAVES_PER_TASK = 512  # whose directions one thread solves for at a time

# Noise is added to each unit direction, to part the rows where the target has no slope. More is added at the top of the
# tree, where annealing has time to correct it, and for linear leaves, which take the slope out by themselves.
_MUCH_NOISE = 0.3
_LITTLE_NOISE = 1e-3

# The ridge on a leaf's covariance is _RIDGE + _RIDGE_ROWS / its weight, so that few rows give no wild direction.
_RIDGE = 1e-3
_RIDGE_ROWS = 3

_NEGLIGIBLE = 1e-9  # as a weight of rows, and as a variance of scaled targets
_TINY = 1e-300  # in place of a divisor of 0


class _LeafSurvey(NamedTuple):
    mass: np.ndarray  # (leaves,)
    center: np.ndarray  # (leaves, features)
    direction: np.ndarray  # (leaves, features), of unit norm
    varies: np.ndarray  # (leaves,): whether the targets differ


def grow(
    stream: Stream, splits: Splits, depth: int, shared_rng: np.random.Generator, own_rng: np.random.Generator
) -> Splits:
    """Cut leaves, level by level, down to `depth`. `shared_rng` is the same on all ranks, and so is the result."""
    n_features = stream.blank.n_features
    n_outputs = stream.blank.y.shape[1]
    mix = np.eye(n_outputs) if n_outputs <= _MAX_TARGETS else shared_rng.normal(size=(n_outputs, _MAX_TARGETS))
    noise_size = _MUCH_NOISE if stream.leaf_model.linear or depth <= JOINT_LEVELS else _LITTLE_NOISE
    for _ in range(depth):
        shallow = np.flatnonzero(splits.leaf_depths() < depth)
        if len(shallow) == 0:
            break
        sample = stream.sample(max(_SAMPLE_ROWS_PER_LEAF * splits.n_leaves, _MIN_SAMPLE_ROWS), own_rng)
        survey = _survey_leaves(sample, splits, shallow, mix)
        can_be_cut = survey.varies & (survey.mass > 1)
        if not can_be_cut.any():
            break
        noise = shared_rng.normal(size=(splits.n_leaves, n_features))[shallow] / n_features**0.5
        weight = survey.direction + noise_size * noise
        threshold = np.einsum("ij,ij->i", weight, survey.center)
        to_cut = np.isin(np.arange(splits.n_leaves), shallow[can_be_cut])
        splits = splits.cut(to_cut, weight[can_be_cut], threshold[can_be_cut])
    return splits


def _survey_leaves(rows: Stream, splits: Splits, leaves: np.ndarray, mix: np.ndarray) -> _LeafSurvey:
    """Of the listed leaves, in one pass over the rows. The targets are y @ mix."""
    from ...kernels.fitting.sums import leaf_sums

    n_targets = mix.shape[1]
    whiten = can_whiten(rows, splits.n_leaves)
    place_in_list = np.full(splits.n_leaves, -1)
    place_in_list[leaves] = np.arange(len(leaves))

    def block_sums(block: Problem) -> np.ndarray:
        """Products of the targets with [targets, x]; for whitening, also those of x with itself."""
        place = place_in_list[splits.route(block.x)]
        listed = np.flatnonzero(place >= 0)
        columns = np.hstack([block.y[listed] @ mix, block.x.take(listed, axis=0)])
        n_squared = columns.shape[1] if whiten else n_targets
        return leaf_sums(columns, n_squared, columns[:, n_squared:], block.weight[listed], place[listed], len(leaves))

    sums = rows.total(block_sums)
    pieces = np.split(sums, range(_LEAVES_PER_TASK, len(sums), _LEAVES_PER_TASK))
    surveys = rows.table.runner.map(partial(_survey_sums, n_targets=n_targets, whiten=whiten), pieces)
    return _LeafSurvey(*map(np.concatenate, zip(*surveys, strict=True)))


def _survey_sums(sums: np.ndarray, n_targets: int, whiten: bool) -> _LeafSurvey:
    mass, mean, centered = center_sums(sums)
    mass = mass + _NEGLIGIBLE
    covariance = centered / mass
    target_variance = np.trace(covariance[:, :n_targets, :n_targets], axis1=1, axis2=2)
    cross = covariance[:, :n_targets, n_targets:].mT  # (leaves, features, targets)

    slopes = cross  # the least-squares slopes, if the features were uncorrelated
    if whiten:
        ridge = (_RIDGE + _RIDGE_ROWS / mass) * np.eye(cross.shape[1])
        slopes = np.linalg.solve(covariance[:, n_targets:, n_targets:] + ridge, cross)
    direction = _main_direction(slopes, cross)
    return _LeafSurvey(mass[:, 0, 0], mean[:, 0, n_targets:], direction, target_variance > _NEGLIGIBLE)


def _main_direction(slopes: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """(leaves, features): the unit slope of that combination of the targets of which the slopes explain most."""
    explained = cross.mT @ slopes  # (leaves, targets, targets)
    combination = np.linalg.eigh(explained).eigenvectors[:, :, -1:]
    direction = (slopes @ combination)[..., 0]
    return direction / np.linalg.norm(direction, axis=1, keepdims=True).clip(_TINY)
