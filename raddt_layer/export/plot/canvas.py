"""What the plots share: axes, colours, and text that is never read as markup."""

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
