"""Matrices as C tables. As in `c_templates`, @ stands for the controller's name."""

from textwrap import fill

import numpy as np

FLOAT_BYTES = 4
_LINE_LENGTH = 120


def table_text(matrices: dict[str, np.ndarray]) -> str:
    return "\n\n".join(_table(name, matrix) for name, matrix in matrices.items())


def _table(name: str, matrix: np.ndarray) -> str:
    """A flat array, in which each row of the matrix starts a line."""
    lines = []
    for row in matrix.astype(np.float32).tolist():
        text = ", ".join(f"{value:.8e}f" for value in row)  # nine digits give back any float32
        lines.append(
            fill(text, _LINE_LENGTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
        )
    body = ",\n".join(lines)
    return f"static const float @_{name}[{matrix.size}] @_TABLE = {{\n{body}\n}};"
