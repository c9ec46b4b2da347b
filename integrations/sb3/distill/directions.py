"""The directions in which a search may move a tree's numbers.

They are scaled on the states that the policy visits, so that a random step of size 1 changes a leaf's value by about
its usual spread, and a split's margin by about its spread, whatever the units and however the features correlate.
Zero weights stay zero, and levels that share a weight go on sharing it, so the rules keep their form.

A large tree has too many numbers for a few episodes to judge each. Its leaves often need the same correction, though,
so it also gets directions that move all of them alike.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import FrozenTree, topology
from raddt_layer.frozen.tree import without_output_map

FEW_DIRECTIONS = 100  # with more, little of a random step points the right way

_SCALE_WITH_SHARED = 0.5**0.5  # of a step: a leaf's own and shared directions add up, and so do their variances
_PRIOR_ROWS = 30  # a node's covariance is pulled toward the spread of all states, with the weight of so many
_RIDGE = 0.05  # added to the correlations' eigenvalues: a direction with hardly any spread gets no huge step
_LEAST_SPREAD = 0.1  # of a bounded action, as a share of half its range, so that a timid action can grow
_MOST_WIDENING = 2.0  # times the action's own spread: bounds that it never nears say nothing of its scale
_CONSTANT = 1e-9  # a spread below this share of a value's size is rounding


class _Terms(NamedTuple):
    """The terms of an affine map, on the states that reach it."""

    features: np.ndarray  # (terms, features): 1 for each feature of the term
    mean: np.ndarray  # (terms,)
    covariance: np.ndarray  # (terms, terms)
    whitening: np.ndarray  # (terms, terms): each column is a mix of the terms with a spread of about 1


class _Block:
    """The directions of one affine map, which is a split's margin or one value of some leaves.

    The first moves its bias alone. Each of `turns` (turns, terms) adds one that is 0 at the `pivot`.
    """

    def __init__(self, place: Any, terms: _Terms, size: float, turns: np.ndarray, pivot: np.ndarray) -> None:
        self.place = place  # the split, or (leaves, value)
        self.features = terms.features
        self.weights = size * np.vstack([np.zeros(turns.shape[1]), turns])  # (directions, terms)
        self.biases = size * np.append(1, -turns @ pivot)  # (directions,)


class Directions:
    """For a tree, and the `states` (rows, features) that it visits. Nodes that none of them reaches do not move."""

    def __init__(self, tree: FrozenTree, states: np.ndarray) -> None:
        self._tree = tree
        if tree.input_clip is not None:
            states = states.clip(*tree.input_clip)
        variance = states.var(axis=0)
        self._variance = np.where(variance > 0, variance, 1.0)
        self._columns = [level and level[0] for level in tree.feature_levels or [None] * tree.n_features]
        self._is_number = np.array([column is None for column in self._columns])

        n_splits = len(tree.left)
        states_at = states_by_node(tree, states)
        movable = np.flatnonzero(tree.split_weight[:, self._is_number].any(axis=1)).tolist()  # no test of a set
        self._splits = [self._of_split(split, states_at[split]) for split in movable if len(states_at[split])]
        self._leaves: list[_Block] = []
        self._scale = 1.0
        if has_constant_choices(tree):
            return
        spreads = _step_spreads(tree, states)
        reached = [leaf for leaf in range(tree.n_leaves) if len(states_at[n_splits + leaf])]
        for leaf in reached:
            self._leaves += self._of_leaves([leaf], states_at[n_splits + leaf], spreads)
        if len(self) > FEW_DIRECTIONS and len(reached) > 1:
            self._leaves += self._of_leaves(reached, states, spreads)
            self._scale = _SCALE_WITH_SHARED

    def __len__(self) -> int:
        return sum(len(block.biases) for block in self._splits + self._leaves)

    def moved(self, step: np.ndarray) -> FrozenTree:
        """The tree after a step of `len(self)` entries."""
        tree = self._tree
        names = "split_weight", "split_threshold", "leaf_bias", "leaf_weight"
        moved = {name: copy.copy(getattr(tree, name)) for name in names}
        ends = np.cumsum([len(block.biases) for block in self._splits + self._leaves])
        parts = iter(np.split(self._scale * step, ends[:-1]))
        for block, part in zip(self._splits, parts, strict=False):
            moved["split_weight"][block.place] += part @ block.weights @ block.features
            moved["split_threshold"][block.place] -= part @ block.biases
        for block, part in zip(self._leaves, parts, strict=False):
            moved["leaf_bias"][block.place] += part @ block.biases
            if tree.leaf_weight is not None:
                moved["leaf_weight"][block.place] += part @ block.weights @ block.features
        return tree.replace(**moved)

    def _of_split(self, split: int, states: np.ndarray) -> _Block:
        """One direction shifts the plane. The others turn it, about its point that is nearest to the states' mean."""
        weight = self._tree.split_weight[split]
        terms = self._terms(weight, states)
        normal = weight[terms.features.argmax(axis=1)]
        spread = np.sqrt(normal @ terms.covariance @ normal)
        distance = (self._tree.split_threshold[split] - normal @ terms.mean) / spread
        pivot = terms.mean + distance * (terms.covariance @ normal) / spread

        _, _, axes = np.linalg.svd(np.linalg.solve(terms.whitening, normal)[None])  # the first is along the normal
        turns = axes[1:] @ terms.whitening.T / np.sqrt(max(len(axes) - 1, 1))
        return _Block(split, terms, spread, turns, pivot)

    def _of_leaves(self, leaves: list[int], states: np.ndarray, spreads: np.ndarray) -> list[_Block]:
        """One block for each value, which moves these leaves alike."""
        blocks = []
        for value, spread in enumerate(spreads):
            terms = self._terms(self._common_weights(leaves, value), states)
            slopes = terms.whitening.T
            size = spread / np.sqrt(len(slopes) + 1)
            blocks.append(_Block((leaves, value), terms, size, slopes, terms.mean))
        return blocks

    def _common_weights(self, leaves: list[int], value: int) -> np.ndarray:
        """(features,): one leaf's weights; or for several, 1 for each number that all of them use.

        Each leaf groups the levels of a column in its own way, so several have no such term in common.
        """
        if self._tree.leaf_weight is None:
            return np.zeros(self._tree.n_features)
        weights = self._tree.leaf_weight[leaves, value]
        return weights[0] if len(leaves) == 1 else (weights.all(axis=0) & self._is_number).astype(float)

    def _terms(self, weight: np.ndarray, states: np.ndarray) -> _Terms:
        """A number is a term by itself. The levels of one column that have the same weight are one term together."""
        members: dict[object, list[int]] = {}
        for feature in np.flatnonzero(weight).tolist():
            column = self._columns[feature]
            members.setdefault(feature if column is None else (column, weight[feature]), []).append(feature)
        features = np.zeros((len(members), len(weight)))
        for term, indices in enumerate(members.values()):
            features[term, indices] = 1

        values = states @ features.T
        mean = values.mean(axis=0)
        prior = _PRIOR_ROWS * np.diag(features @ self._variance)
        covariance = ((values - mean).T @ (values - mean) + prior) / (len(values) + _PRIOR_ROWS)
        spread = np.sqrt(covariance.diagonal())
        eigenvalues, axes = np.linalg.eigh(covariance / np.outer(spread, spread))
        whitening = (axes / np.sqrt(eigenvalues + _RIDGE)) @ axes.T / spread[:, None]
        return _Terms(features, mean, covariance, whitening)


def has_constant_choices(tree: FrozenTree) -> bool:
    """Whether each leaf stands for a fixed discrete action, which no small step changes."""
    return tree.leaf_weight is None and tree.output_map is not None and tree.output_map.groups is not None


def states_by_node(tree: FrozenTree, states: np.ndarray) -> list[np.ndarray]:
    """The states that reach each node. With S splits, node S + t is leaf t."""
    return [states[np.sort(rows)] for rows in topology.rows_by_node(tree.children, tree.leaf_index(states))]


def value_spreads(tree: FrozenTree, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(values,) each: how much the leaves' values vary, as far as that changes the action, and their mean size."""
    values = without_output_map(tree).predict(states).clip(*_value_bounds(tree))
    spreads = values.std(axis=0)
    if tree.output_map is not None and tree.output_map.groups:  # only the differences between the options' values count
        spreads[:] = (values - values.mean(axis=1, keepdims=True)).std()
    return spreads, np.abs(values).mean(axis=0)


def _value_bounds(tree: FrozenTree) -> np.ndarray:
    """(2, values or 1): beyond these, a leaf's value changes the action little or not at all."""
    mapping = tree.output_map
    if mapping is None or not mapping.low:
        return np.array([[-np.inf], [np.inf]])
    return np.array([[-1.0], [1.0]] if mapping.kind == "tanh" else [mapping.low, mapping.high])


def _step_spreads(tree: FrozenTree, states: np.ndarray) -> np.ndarray:
    """(values,): how far a step of size 1 moves each of the leaves' values."""
    spreads, sizes = value_spreads(tree, states)
    low, high = _value_bounds(tree)
    room = _LEAST_SPREAD * (high / 2 - low / 2)
    widened = np.where(np.isfinite(room), room.clip(spreads, _MOST_WIDENING * spreads), spreads)
    of_constants = np.minimum(room, np.where(sizes > 0, sizes, 1.0))
    return np.where(spreads > _CONSTANT * sizes, widened, of_constants)
