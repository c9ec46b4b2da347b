"""What the plots share: axes, colours, and text that is never read as markup."""

from typing import Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree
from .wording import choice_names

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes(**figure_options: Any) -> Any:
    return checks.import_extra("matplotlib.pyplot", "plot").subplots(**figure_options)[1]


def option_colours(count: int) -> np.ndarray:
    """(count, 4) distinct colours for classes or actions."""
    maps = checks.import_extra("matplotlib", "plot").colormaps
    return (
        maps["tab10" if count <= 10 else "tab20"](np.arange(count))
        if count <= 20
        else maps["turbo"](np.linspace(0, 1, count))
    )


def lighter(colours: np.ndarray, strength: Any = 0.4) -> np.ndarray:
    return 1 - (1 - colours) * strength


def shade(tree: FrozenTree, predictions: np.ndarray, output: int) -> np.ndarray:
    """What colours a row of predictions: the index of its class or action, or its value."""
    if tree.output_map is None or choice_names(tree) is None:
        return predictions[:, output]
    if tree.output_map.offsets is None:
        return predictions.argmax(axis=1)
    return predictions[:, output].astype(int) - tree.output_map.offsets[output]
