"""A control law as plain data. Its C, its text, its file and its proofs are all made from this record."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from raddt_layer import FrozenTree
from raddt_layer.export import c_cost
from raddt_layer.export.c.writer import nbytes

from ..loop.design import LoopDesign
from . import loop_tables
from .safeguards import Safeguards


class Law(NamedTuple):
    """Trees with linear leaves, and the safeguards that turn the trees' *values*, their joined outputs, into inputs.

    There is a value for each input or, if the inputs come from a finite set, a score for each member of that set.
    `loop` is what goes around the law. It is None where the law implies it: see `loop_design`.
    """

    trees: tuple[FrozenTree, ...]
    safeguards: Safeguards
    loop: LoopDesign | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The inputs (..., inputs) at the states (..., states), both in float64."""
        states = torch.from_numpy(x.copy())  # torch takes neither read-only nor reversed arrays
        return self.safeguards(states, torch.from_numpy(self.values(x))).numpy()

    def values(self, x: np.ndarray) -> np.ndarray:
        """(..., values), at the states (..., states)."""
        return np.concatenate([tree.predict(x) for tree in self.trees], axis=-1)

    @property
    def outputs(self) -> list[tuple[FrozenTree, int]]:
        """For each value, the tree that gives it, and its place among that tree's outputs."""
        return [(tree, k) for tree in self.trees for k in range(tree.n_outputs)]

    @property
    def value_slices(self) -> list[slice]:
        """For each tree, which of the values it gives."""
        ends = accumulate((tree.n_outputs for tree in self.trees), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def loop_design(self) -> LoopDesign:
        return self.loop or loop_tables.implied_loop(self.state_names, self.input_names, self.safeguards)

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self.trees[0].feature_names or ())

    @property
    def input_names(self) -> tuple[str, ...]:
        if self.loop is not None:
            return self.loop.input_names
        return tuple(name for tree in self.trees for name in tree.output_names or ())

    @property
    def nbytes(self) -> int:
        """The size of all the tables in the law's C."""
        in_trees = sum(c_cost(tree).table_bytes for tree in self.trees)
        return in_trees + self.safeguards.nbytes + nbytes(loop_tables.tables(self.loop))

    @property
    def multiply_adds(self) -> int:
        """The work of one call of the law's C, in the worst case."""
        work = sum(c_cost(tree).multiply_adds for tree in self.trees)
        if (shield := self.safeguards.shield) is not None:
            work += shield.multiply_adds
        if (guard := self.safeguards.guard) is not None:
            work += guard.shape.size + len(guard.shape) + guard.gain.size  # with a square for each entry of shape @ x
        return work


def value_names(design: LoopDesign) -> tuple[str, ...]:
    """What the trees' outputs are called: the inputs, or for a finite set its members, such as "score(a=0, b=1)"."""
    if design.u_values is None:
        return design.input_names
    names = design.input_names
    settings = ([f"{name}={value:.9g}" for name, value in zip(names, row, strict=True)] for row in design.u_values)
    return tuple(f"score({', '.join(setting)})" for setting in settings)
