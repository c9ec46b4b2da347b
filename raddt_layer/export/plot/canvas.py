"""What the plots share: axes, colours, and text that is never read as markup."""

from typing import Any

import numpy as np

from ... import checks
from ...frozen.tree import FrozenTree

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes(**figure_options: Any) -> Any:
    _, axes = checks.import_extra("matplotlib.pyplot", "plot").subplots(**figure_options)
    return axes


def new_figure(**options: Any) -> Any:
    """A figure that pyplot does not know of, and so never shows."""
    return checks.import_extra("matplotlib.figure", "plot").Figure(**options)


def colour_map(name: str) -> Any:
    return checks.import_extra("matplotlib", "plot").colormaps[name]


def option_colours(count: int) -> np.ndarray:
    """(count, 4) distinct colours for classes or actions."""
    if count <= 10:
        return colour_map("tab10")(np.arange(count))
    if count <= 20:
        return colour_map("tab20")(np.arange(count))
    return colour_map("turbo")(np.linspace(0, 1, count))


def lighter(colours: np.ndarray, strength: Any = 0.4) -> np.ndarray:
    """Mixed with white: a strength of 1 leaves them as they are, and 0 gives white."""
    return 1 - (1 - colours) * strength


def shades(tree: FrozenTree, predictions: np.ndarray, output: int) -> np.ndarray:
    """(rows,) each prediction's *shade*, the number that picks its colour: its value, or its option's index."""
    output_map = tree.output_map
    if output_map is not None and output_map.kind == "log_softmax":
        return predictions.argmax(axis=1)
    if output_map is not None and output_map.offsets is not None:
        return predictions[:, output].astype(int) - output_map.offsets[output]
    return predictions[:, output]
