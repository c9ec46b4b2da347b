"""First controllers: trees that imitate labelled states, at a given size.

A linear MPC tells the affine piece of its law at each state, from which `exact_pieces` grows a tree for each input. Any
other law is imitated by `fit_tree`. Without labels, trees start blank. A tuned tree grows by halving its leaves.
"""

import math

import numpy as np
import torch

from raddt_layer import FrozenTree, fit_tree
from raddt_layer.export.c.writer import nbytes
from raddt_layer.frozen.regions import leaf_functions
from raddt_layer.frozen.tree import with_scaled_values
from raddt_layer.trees.splits import Splits

from ..controller import loop_tables
from ..controller.controller import PiecewiseAffineController
from ..controller.law import value_names
from ..controller.safeguards import Safeguards
from ..loop.design import nearest
from ..problem.formulation import Formulation
from ..problem.qp import Labels
from . import exact_pieces
from .exact_pieces import Examples

_MAX_ROWS = 20_000  # for `fit_tree`, whose search is kept short too, since descent follows
_EFFORT = 0.2
_STARTS = 2
_FAINT = 0.01  # of an input's range: the slopes of a blank tree
_FAR = 0.15  # of the input range: a row that saturates by so much counts half

# The sizes of the numbers in the C's tables.
_FLOAT_BYTES = 4
_BYTE_INDEX_LEAVES = 128  # in a tree of up to so many, a child's number takes one byte, and else two
_MOST_LEAVES = 2**15


class Builder:
    """Makes controllers for one problem, all inside the same safeguards.

    Each input has a tree of its own: at equal bytes, one tree for all was no better on the benchmarks, and often worse.
    A finite set has one tree, which scores all its members.
    """

    def __init__(self, formulation: Formulation, safeguards: Safeguards, rng: np.random.Generator) -> None:
        self._formulation, self._safeguards, self._rng = formulation, safeguards, rng
        self._loop = loop_tables.loop_to_store(formulation.loop_design, formulation.state_names, safeguards)
        names = value_names(formulation.loop_design)
        self._outputs = [(name,) for name in names] if safeguards.u_values is None else [names]
        in_leaves = safeguards.n_values * _FLOAT_BYTES * (formulation.n_states + 1)
        self.least_bytes = safeguards.nbytes + nbytes(loop_tables.tables(self._loop)) + in_leaves  # at one leaf each

    def leaves_within(self, n_bytes: int) -> int:
        """The most leaves that each tree may have, and at least 1."""
        spare_bytes = (n_bytes - self.least_bytes) // len(self._outputs)
        # After its first leaf, a tree pays for each further one with its pieces, a plane and two children's numbers.
        in_rows = (len(self._outputs[0]) + 1) * _FLOAT_BYTES * (self._formulation.n_states + 1)
        few, many = (1 + spare_bytes // (in_rows + 2 * index_bytes) for index_bytes in (1, 2))
        return int(np.clip(max(min(few, _BYTE_INDEX_LEAVES), many), 1, _MOST_LEAVES))

    def imitating(self, labels: Labels, sizes: list[int]) -> list[PiecewiseAffineController]:
        """A controller for each of the `sizes`, which are the most leaves of a tree."""
        if (moves := self._safeguards.u_values) is not None:
            x, u = labels.x[:_MAX_ROWS], labels.u[:_MAX_ROWS]
            played = np.eye(len(moves))[nearest(moves, u)]
            return [self._controller([self._fit(x, played, size, task="classification")]) for size in sizes]
        by_input = [self._trees_for_input(labels, j, sizes) for j in range(self._formulation.n_inputs)]
        return [self._controller(list(trees)) for trees in zip(*by_input, strict=True)]

    def blank(self) -> PiecewiseAffineController:
        """With one leaf, which gives the middle of the inputs' bounds, or no member of a set a lead."""
        n_states, safeguards = self._formulation.n_states, self._safeguards
        values = safeguards.u_bounds.mean(axis=0) if safeguards.u_values is None else np.zeros(safeguards.n_values)
        unit = self._formulation.input_range.min() if safeguards.u_values is None else 1
        biases = np.split(values[None], len(self._outputs), axis=1)
        no_splits = np.zeros((0, n_states)), np.zeros(0)
        trees = []
        for bias in biases:  # a slope of exactly 0 would not learn
            slopes = _FAINT * self._rng.normal(size=(*bias.shape, n_states)) * unit / self._formulation.half_width
            trees.append(FrozenTree.from_arrays(*no_splits, bias - slopes @ self._formulation.center, slopes))
        return self._controller(trees)

    def halved(self, controller: PiecewiseAffineController, states: np.ndarray, size: int) -> PiecewiseAffineController:
        """The same law by trees of `size` leaves. The leaf with most of the `states` is halved, again and again."""
        trees = []
        for tree in controller.trees:
            while tree.n_leaves < size:
                leaf = tree.leaf_index(states)
                fullest = int(np.bincount(leaf).argmax())
                normal = self._rng.normal(size=tree.n_features) / self._formulation.half_width
                tree = _with_leaf_split(tree, fullest, normal, np.median(states[leaf == fullest] @ normal))
            trees.append(tree)
        return self._controller(trees)

    def _controller(self, trees: list[FrozenTree]) -> PiecewiseAffineController:
        named = [
            tree.replace(feature_names=self._formulation.state_names, output_names=names)
            for tree, names in zip(trees, self._outputs, strict=True)
        ]
        return PiecewiseAffineController(named, self._safeguards, self._loop)

    def _trees_for_input(self, labels: Labels, j: int, sizes: list[int]) -> list[FrozenTree]:
        """They are fitted in the units of `Examples`, and returned in the problem's."""
        center, half_width = self._formulation.center, self._formulation.half_width
        input_range = self._formulation.input_range[j]
        low, high = (limit[:, j] / input_range for limit in self._limits(labels.x))
        x = np.column_stack([(labels.x - center) / half_width, np.ones(len(labels.x))])
        examples = Examples(x, (labels.u[:, j] / input_range).clip(low, high), low, high)
        if labels.law is None:
            trees = [self._clipped_tree(examples.take(slice(_MAX_ROWS)), size) for size in sizes]
        else:
            trees = exact_pieces.trees(examples, labels.law[:, j] * np.append(half_width, 1) / input_range, sizes)
        return [with_scaled_values(tree.fold_input_scaling(center, half_width), input_range) for tree in trees]

    def _clipped_tree(self, examples: Examples, size: int) -> FrozenTree:
        """`fit_tree` knows nothing of clipping, and a label at a limit only says that the law is beyond that limit.

        Where an earlier fit is beyond it too, its value replaces the label, and the row counts the less, the farther
        beyond it is. The first such fit is one affine piece.
        """
        x = examples.x[:, :-1]
        constant = np.append(np.zeros(x.shape[1]), examples.u.mean())
        values = examples.x @ examples.fit(constant[None])[1][0]
        for _ in range(2):
            target = np.where(examples.saturated(values), values.clip(examples.low - 1, examples.high + 1), examples.u)
            tree = self._fit(x, target, size, weight=1 / (1 + ((target - examples.u) / _FAR) ** 2))
            values = tree.predict(x)[:, 0]
        return tree

    def _fit(
        self, x: np.ndarray, y: np.ndarray, size: int, task: str = "regression", weight: np.ndarray | None = None
    ) -> FrozenTree:
        """Without the bounds and the statistics that a fit adds."""
        tree = fit_tree(
            x,
            y,
            depth=math.ceil(math.log2(size)) + 1,
            max_leaf_nodes=size,
            leaves="linear",
            task=task,
            sample_weight=weight,
            effort=_EFFORT,
            starts=_STARTS,
            seed=int(self._rng.integers(2**31)),
            distributed=False,
            progress=False,
        ).tree
        splits = tree.left, tree.right, tree.split_weight, tree.split_threshold
        return FrozenTree.from_nodes(*splits, tree.leaf_bias, tree.leaf_weight)

    def _limits(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest inputs (rows, inputs) that the safeguards let through.

        With one input, the shield is a clip too, in its set. Where it acts, the tree need only be on the right side.
        """
        states = torch.from_numpy(x)
        low, high = self._safeguards.limits(states)
        shield = self._safeguards.shield
        if shield is not None and self._formulation.n_inputs == 1 and np.isfinite(self._safeguards.u_bounds).all():
            lowest, highest = (shield(states, limit.clone(), low, high) for limit in (low, high))
            in_set = torch.maximum(shield.excess(states, lowest), shield.excess(states, highest)) <= shield.slack
            low = torch.where(in_set[:, None], lowest, low)
            high = torch.where(in_set[:, None], highest, high)
        return low.numpy(), high.numpy()


def _with_leaf_split(tree: FrozenTree, leaf: int, normal: np.ndarray, threshold: float) -> FrozenTree:
    """Both sides of the new split are copies of the `leaf`."""
    splits = Splits(tree.children, tree.split_weight, tree.split_threshold)
    children, weight, thresholds = splits.cut(np.arange(tree.n_leaves) == leaf, normal[None], np.array([threshold]))
    leaves = leaf_functions(tree)[sorted([*range(tree.n_leaves), leaf])]
    left, right = children.T
    return FrozenTree.from_nodes(left, right, weight, thresholds, leaves[..., -1], leaves[..., :-1])
