"""A control law as plain data. Its C, its text, its file and its proofs are all made from this record."""

from typing import NamedTuple

import numpy as np
import torch

from raddt_layer import FrozenTree
from raddt_layer.export import c_cost

from .safeguards import Safeguards


class Law(NamedTuple):
    """One tree with linear leaves for each input, and the safeguards that turn the trees' values into inputs."""

    trees: tuple[FrozenTree, ...]
    safeguards: Safeguards

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The inputs (..., inputs) at the states (..., states), both in float64."""
        values = np.concatenate([tree.predict(x) for tree in self.trees], axis=-1)
        states = torch.from_numpy(x.copy())  # torch takes neither read-only nor reversed arrays
        return self.safeguards(states, torch.from_numpy(values)).numpy()

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self.trees[0].feature_names or ())

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for tree in self.trees for name in tree.output_names or ())

    @property
    def nbytes(self) -> int:
        """The size of all the tables in the law's C."""
        return self.safeguards.nbytes + sum(c_cost(tree).table_bytes for tree in self.trees)

    @property
    def multiply_adds(self) -> int:
        """The work of one call of the law's C, in the worst case."""
        in_trees = sum(c_cost(tree).multiply_adds for tree in self.trees)
        guard = self.safeguards.guard
        if guard is None:
            return in_trees
        squares = len(guard.shape)  # one for each entry of shape @ x
        return in_trees + guard.shape.size + squares + guard.gain.size
