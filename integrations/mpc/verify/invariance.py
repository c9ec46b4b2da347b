"""The proof that a shield keeps the plant within its bounds for ever, from its stored tables and the problem alone.

Call a state and an input *accepted* if the input is within its limits and the C finds that they keep all rows. The
shield's set holds the states at which the C ends with an accepted input. The proof is an induction:

1. An accepted pair keeps the constraints, and so does each next state that it can lead to.
2. At each of those next states the rows without inputs hold, and the rows of the first input leave it a value.
3. Wherever the rows of the inputs up to one hold, the rows of the next input leave that one a value.

By 2 and 3, clipping in turn ends with an accepted input again, whatever move it starts from. So the trees, the guard
and the sweeps play no part. Each statement is about all points of a polytope and is convex, so it is checked at the
vertices.

Rounding: the C's value of a row is within `error` of the true one. So accepted pairs truly keep the rows widened by
slack + error, and a value that keeps them narrowed by `error` lies in the interval that the C computes. The clipped
input is then truly within `error` of its rows, and the C sees it within twice that, which the slack must cover.
"""

from dataclasses import replace

import numpy as np

from ..controller.safeguards import Safeguards
from ..controller.shield import Shield
from ..problem.formulation import Formulation
from .subplant import Halfspaces, Subplant
from .vertices import ACCURACY, PolytopeError, vertices

_ROOM = 1.001  # widens a small number by far more than float32 rounds it
_CHUNK = 512  # points that are checked at a time


def flaw_of(safeguards: Safeguards, formulation: Formulation) -> str | None:
    """Why the shield's set is not proved to be invariant and within the constraints. None if it is proved."""
    shield = safeguards.shield
    assert shield is not None
    if not shield.in_turn:
        return "it only looks some steps ahead"
    try:
        subplant = Subplant(formulation)
        if shield.states != subplant.states:
            return "it does not read the states on which this plant's constraints depend"
        return _Induction(shield, safeguards, subplant, formulation).flaw()
    except PolytopeError as error:
        return f"its set cannot be checked: {error}"


class _Induction:
    def __init__(self, shield: Shield, safeguards: Safeguards, subplant: Subplant, formulation: Formulation) -> None:
        self.shield = shield
        self.subplant = subplant
        extent = _extent(shield, safeguards.u_bounds)
        self.error = subplant.row_errors(shield.rows, extent)

        model = formulation.model
        if safeguards.du_bounds is not None and (
            model.du_bounds is None or safeguards.previous_input != model.previous
        ):
            raise PolytopeError("the controller has rate limits that the problem lacks")
        limited = replace(model, u_bounds=safeguards.u_bounds, du_bounds=safeguards.du_bounds)
        signal_errors = subplant.signal_errors(extent)  # they also cover the rounding of a rate limit's sum
        low, high = shield.bounds

        widening = _ROOM * shield.slack + self.error
        self.accepted = subplant.between(shield.rows, low - widening, high + widening)
        self.accepted = self.accepted.join(subplant.input_limits(limited, signal_errors))
        self.accepted = self.accepted.join(subplant.premises(limited, signal_errors))
        self.surely_found = subplant.between(shield.rows, low + self.error, high - self.error)
        self.surely_found = self.surely_found.join(subplant.input_limits(limited, -signal_errors))

    def flaw(self) -> str | None:
        subplant = self.subplant
        n = subplant.n_states
        if self.shield.slack < 2 * _ROOM * self.error.max():
            return "its slack is less than float32 may round"

        pairs = self._accepted_vertices(n + subplant.n_inputs)
        if not _all_keep(pairs, subplant.mixed_bounds()):
            return "it accepts a move that passes a constraint"
        for push in subplant.pushes:
            next_states = pairs @ subplant.step.T + push
            if not _all_keep(next_states, subplant.state_bounds()):
                return "it accepts a move after which this plant passes a bound"
            if not (_all_keep(next_states, _ending_within(self.surely_found, n)) and self._leaves_a_value(next_states)):
                return "it accepts a move after which this plant may leave its set"
        for size in range(n + 1, n + subplant.n_inputs):
            if not self._leaves_a_value(self._accepted_vertices(size)):
                return "an input may be left without a value that keeps its rows"
        return None

    def _accepted_vertices(self, size: int) -> np.ndarray:
        """Of the rows in the first `size` variables, moved outward by more than qhull errs."""
        return vertices(*_ending_within(self.accepted, size)) * (1 + 2 * ACCURACY)

    def _leaves_a_value(self, points: np.ndarray) -> bool:
        """Whether at each of the points (points, size) the variable after them can keep the rows that end with it."""
        normals, limits = _ending_within(self.surely_found, points.shape[1] + 1)
        rows = Halfspaces(normals, limits).take(normals[:, -1] != 0)
        is_ceiling = rows.normals[:, -1] > 0
        for chunk in np.array_split(points, 1 + len(points) // _CHUNK):
            ends = (rows.limits - chunk @ rows.normals[:, :-1].T) / rows.normals[:, -1]
            floor = ends[:, ~is_ceiling].max(axis=1, initial=-np.inf)
            ceiling = ends[:, is_ceiling].min(axis=1, initial=np.inf)
            if not (floor <= ceiling).all():
                return False
        return True


def _extent(shield: Shield, u_bounds: np.ndarray) -> np.ndarray:
    """(variables,): the largest size of each in an accepted pair, from input bounds and from rows with one term."""
    low = np.append(np.full(len(shield.states), -np.inf), u_bounds[0])
    high = np.append(np.full(len(shield.states), np.inf), u_bounds[1])
    for row, bounds in zip(shield.rows, shield.bounds.T, strict=True):
        if np.count_nonzero(row) == 1:
            i = np.flatnonzero(row)[0]
            ends = (bounds + np.array([-shield.slack, shield.slack])) / row[i]
            low[i] = max(low[i], ends.min())
            high[i] = min(high[i], ends.max())
    extent = _ROOM * np.maximum(np.abs(low), np.abs(high))
    if not np.isfinite(extent).all():
        raise PolytopeError("it is unbounded")
    return extent


def _ending_within(rows: Halfspaces, size: int) -> Halfspaces:
    """The rows that have only the first `size` variables, with those columns alone."""
    normals, limits = rows.take(np.count_nonzero(rows.normals[:, size:], axis=1) == 0)
    return Halfspaces(normals[:, :size], limits)


def _all_keep(points: np.ndarray, rows: Halfspaces) -> bool:
    return bool((points @ rows.normals.T <= rows.limits).all())
