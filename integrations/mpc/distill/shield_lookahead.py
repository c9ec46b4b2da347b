"""The rows of a shield that needs no polytope: each constraint some steps ahead, if the later inputs do their best.

A move that breaks such a row passes a bound whatever follows. So the rows never correct the exact MPC, nor the guard.
The converse is not true, since the later inputs cannot do their best for all rows at once: nothing is proved.
"""

from collections.abc import Iterator

import numpy as np

from ..problem.model import Model

_MOST_STEPS = 10  # further ahead the rows seldom bind, and they cost bytes and time


def lookahead_rows(model: Model, scales: np.ndarray, horizon: int, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows (rows, states + inputs) and their bounds (2, rows), in units of the constraints' `scales`.

    Only the first step's rows are kept if no state and input within `reach`, (states + inputs,), can break them.
    """
    rows = []
    bounds = []
    for ahead, matrix, limits in _rows_by_step(model, min(horizon, _MOST_STEPS)):
        largest = np.abs(matrix) @ reach
        can_break = (limits[0] > -largest) | (limits[1] < largest)
        is_steered = matrix[:, len(model.A) :].any(axis=1)
        is_useful = (can_break & is_steered) | (ahead == 0)
        rows.append((matrix / scales[:, None])[is_useful])
        bounds.append((limits / scales)[:, is_useful])
    return np.vstack(rows), np.hstack(bounds)


def _rows_by_step(model: Model, steps: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The steps after this one, and a row and its bounds for each constraint then."""
    on_states, on_input = model.on_step(model.rows)
    bounds = model.rows.bounds.T
    yield 0, np.hstack([on_states, on_input]), bounds

    by_inputs = bounds  # what is left of the bounds if each later input is anywhere within its own
    by_changes = bounds  # or if each differs from the one before by anything within its rate limits
    on_held_input = on_input
    for ahead in range(1, steps):
        by_inputs = by_inputs - _range(on_input, model.u_bounds)[::-1]
        if model.du_bounds is not None:
            by_changes = by_changes - _range(on_held_input, model.du_bounds)[::-1]
        on_input = on_states @ model.B
        on_states = on_states @ model.A
        on_held_input = on_held_input + on_input
        yield ahead, np.hstack([on_states, on_input]), by_inputs
        if model.du_bounds is not None:
            yield ahead, np.hstack([on_states, on_held_input]), by_changes


def _range(matrix: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(2, rows): the lowest and highest matrix @ u for u in the box, which may be infinite."""
    ends = matrix * np.where(matrix == 0, 0, box[:, None])
    return np.stack([ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)])
