"""What the plots share: axes, colours, and text that is never read as markup."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import checks
from ...frozen.tree import FrozenTree
from ..names import kind_of

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def library(module: str = "pyplot") -> Any:
    """A module of matplotlib, which is imported only for a plot."""
    return checks.import_extra(f"matplotlib.{module}", "plot")


def new_axes(**figure_options: Any) -> Any:
    return library().subplots(**figure_options)[1]


def option_colours(count: int) -> np.ndarray:
    """(count, 4) distinct colours for classes or actions."""
    if count > 20:
        return library("cm").turbo(np.linspace(0, 1, count))
    return (library("cm").tab10 if count <= 10 else library("cm").tab20)(np.arange(count))


def lighter(colours: np.ndarray, strength: Any = 0.4) -> np.ndarray:
    """Mixed with white: a strength of 1 leaves them as they are, and 0 gives white."""
    return 1 - (1 - colours) * strength


def shades(tree: FrozenTree, predictions: np.ndarray, output: int) -> np.ndarray:
    """(rows,) each prediction's *shade*, the number that picks its colour: its value, or its option's index."""
    if kind_of(tree) == "log_softmax":
        return predictions.argmax(axis=1)
    offsets = tree.output_map and tree.output_map.offsets
    return predictions[:, output].astype(int) - offsets[output] if offsets else predictions[:, output]


def two_of(name: str, given: Sequence[int | str], names: Sequence[str]) -> list[int]:
    """The argument that chooses what lies on the two axes, as indices."""
    pair: list[Any] = [names.index(entry) if entry in names else entry for entry in given]
    if len(pair) != 2 or pair[0] == pair[1] or not all(index in range(len(names)) for index in pair):
        raise ValueError(f"{name} must be two different indices or names from {list(names)}, got {given!r}")
    return [int(index) for index in pair]
