"""From labelled states to controllers of several sizes, within a limit of bytes."""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np
import torch

from raddt_layer import FrozenTree

from ..controller import loop_tables
from ..controller.controller import PiecewiseAffineController
from ..controller.safeguards import Safeguards
from ..problem.formulation import Formulation
from ..problem.qp import Labels
from . import gradient_trees, law_trees
from .fitting import Examples, Node
from .pruning import pruned

_SIZE_DIVISORS = (16, 8, 4, 2, 1)  # a controller is pruned to the limit of bytes divided by each of these
_CRAMPED = 4  # where the safeguards take most of that, the trees still get their share of leaves divided by this
_SPARE_LEAVES = 8  # a tree of exact pieces grows one leaf more for every so many, which gives pruning a choice

# The sizes of the numbers in the C's tables.
_FLOAT_BYTES = 4
_SHORT_INDEX_BYTES = 2  # of a child's number, in a tree of up to
_SHORT_INDEX_LEAVES = 2**15
_LONG_INDEX_BYTES = 4


class Method(Enum):
    """How a tree's splits are found."""

    GRADIENT = auto()  # by `gradient_trees`
    EXACT_PIECES = auto()  # by `law_trees`


def methods_for(labels: Labels) -> list[Method]:
    """A controller that is given as a function does not tell its pieces."""
    return [Method.GRADIENT] if labels.law is None else [Method.GRADIENT, Method.EXACT_PIECES]


def least_bytes_for(formulation: Formulation, safeguards: Safeguards) -> int:
    """The size of a controller with one leaf for each input."""
    loop = loop_tables.loop_to_store(formulation.loop_design, formulation.state_names, safeguards)
    in_leaves = formulation.n_inputs * _FLOAT_BYTES * (formulation.n_states + 1)
    return safeguards.nbytes + loop_tables.nbytes(loop) + in_leaves


def leaves_within(max_bytes: int, formulation: Formulation, safeguards: Safeguards) -> int:
    """The most leaves that each input's tree may have. Raises ValueError if there is no room for one."""
    row_bytes = _FLOAT_BYTES * (formulation.n_states + 1)  # of a plane, or of a piece
    least_bytes = least_bytes_for(formulation, safeguards)
    if max_bytes < least_bytes:
        raise ValueError(
            f"max_bytes must be at least {least_bytes} for this problem, with one leaf per input, got {max_bytes}"
        )
    # After its first leaf, a tree pays for each further one with a piece, a plane and the numbers of two children.
    spare_bytes = (max_bytes - least_bytes) // formulation.n_inputs
    n_leaves = 1 + spare_bytes // (2 * row_bytes + 2 * _SHORT_INDEX_BYTES)
    if n_leaves <= _SHORT_INDEX_LEAVES:
        return n_leaves
    return 1 + spare_bytes // (2 * row_bytes + 2 * _LONG_INDEX_BYTES)


class Builder:
    """Makes controllers for one problem, all inside the same safeguards and within `max_bytes`."""

    def __init__(
        self, formulation: Formulation, safeguards: Safeguards, max_bytes: int, rng: np.random.Generator
    ) -> None:
        self.formulation = formulation
        self.safeguards = safeguards
        self.loop = loop_tables.loop_to_store(formulation.loop_design, formulation.state_names, safeguards)
        self.max_leaves = leaves_within(max_bytes, formulation, safeguards)
        self.leaf_limits = [self._leaf_limit(max_bytes, divisor) for divisor in _SIZE_DIVISORS]
        self.rng = rng

    def controllers(self, labels: Labels, method: Method) -> Iterator[PiecewiseAffineController]:
        """Grow one tree for each input, and prune them to sizes that double up to the limit. No size comes twice."""
        grown = [self._grow(labels, j, method) for j in range(self.formulation.n_inputs)]
        previous_sizes = None
        for limit in self.leaf_limits:
            trees = [pruned(nodes, limit) for nodes in grown]
            sizes = [tree.n_leaves for tree in trees]
            if sizes != previous_sizes:
                trees = [self._in_problem_units(tree, j) for j, tree in enumerate(trees)]
                yield PiecewiseAffineController(trees, self.safeguards, self.loop)
            previous_sizes = sizes

    def _leaf_limit(self, max_bytes: int, divisor: int) -> int:
        fewest = max(self.max_leaves // (_CRAMPED * divisor), 1)
        if max_bytes // divisor < least_bytes_for(self.formulation, self.safeguards):
            return fewest
        return max(leaves_within(max_bytes // divisor, self.formulation, self.safeguards), fewest)

    def _grow(self, labels: Labels, j: int, method: Method) -> list[Node]:
        """The tree for input j, in the units of `Examples`."""
        examples = self._examples(labels, j)
        if method is Method.GRADIENT:
            return gradient_trees.grow(examples, self.max_leaves, self.rng)
        assert labels.law is not None
        pieces = labels.law[:, j] * np.append(self.formulation.half_width, 1) / self.formulation.input_range[j]
        return law_trees.grow(examples, pieces, self.max_leaves + self.max_leaves // _SPARE_LEAVES)

    def _examples(self, labels: Labels, j: int) -> Examples:
        input_range = self.formulation.input_range[j]
        low, high = self._limits(labels.x)
        return Examples(
            x=np.column_stack([labels.x / self.formulation.half_width, np.ones(len(labels.x))]),
            u=labels.u.clip(low, high)[:, j] / input_range,
            low=low[:, j] / input_range,
            high=high[:, j] / input_range,
        )

    def _limits(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest inputs (rows, inputs) that the safeguards let through.

        With one input, the shield is a clip too, in its set. Where it acts, the tree need only be on the right side.
        """
        states = torch.from_numpy(x)
        low, high = self.safeguards.limits(states)
        shield = self.safeguards.shield
        if shield is not None and self.formulation.n_inputs == 1 and np.isfinite(self.safeguards.u_bounds).all():
            lowest = shield(states, low.clone(), low, high)
            highest = shield(states, high.clone(), low, high)
            in_set = torch.maximum(shield.excess(states, lowest), shield.excess(states, highest)) <= shield.slack
            low = torch.where(in_set[:, None], lowest, low)
            high = torch.where(in_set[:, None], highest, high)
        return low.numpy(), high.numpy()

    def _in_problem_units(self, tree: FrozenTree, j: int) -> FrozenTree:
        """Undo the scaling of `_examples`, and name the states and the input."""
        input_range = self.formulation.input_range[j]
        tree = tree.fold_input_scaling(0, self.formulation.half_width)
        return tree.replace(
            leaf_bias=tree.leaf_bias * input_range,
            leaf_weight=tree.leaf_weight * input_range,
            feature_names=self.formulation.state_names,
            output_names=[self.formulation.input_names[j]],
        )
