"""The warning that a categorical column is almost wholly pooled, so that the tree cannot tell its rows apart.

It guesses at no format. In training it names identifiers, and numbers or dates that are held as text. In a prediction
it names a batch that is spelt in another way.
"""

import inspect
import warnings

_LEAST_CELLS = 5  # fewer say nothing about their column
_ALMOST_ALL = 0.8


def is_almost_all(n_pooled: int, n_cells: int) -> bool:
    """Whether so many of a column's cells, gaps aside, are too many to be its rare values."""
    return n_pooled >= max(_LEAST_CELLS, _ALMOST_ALL * n_cells)


def warn_user(message: str) -> None:
    """Calls of many depths lead here, and the warning should point at the user's line."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("raddt_layer.", "raddt_integrations.")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
