"""A control-invariant polytope, and the rows with which a shield keeps the plant inside.

The set starts as the state bounds within a box. In each round, its vertices are asked for a move that leads back into
it. Where there is none, the set is cut, and the cut goes deeper than it must: to where a move leads into the set shrunk
by a *contraction*. That ends the search after finitely many rounds, and leaves few rows.

A *row* here is [normal, need, aim]. It stands for normal @ v ≤ need, and with the contraction for normal @ v ≤ aim.
The variables v are those of the `Subplant`.
"""

import numpy as np

from ..polytopes import Halfspaces, PolytopeError, TooLarge, check_size
from ..verify.proofs.invariance import Subplant

REACH = 2  # times as far as exact runs go: so much a shield leaves free

# In units of a row's rounding error. The proof widens a row by slack + 1, and narrows it by 1. The rest of each margin
# is for storing the row in float32.
_SLACK = 2.2
_STORED_MARGIN = 3.6
_FOUND_MARGIN = 5.0

_ROW_ERROR = 2.0**-20  # stored rows are scaled so that each may be rounded by this, and one slack serves all
_SAME_ROW = 9  # decimals in which two sides of one row agree
_PRESENT_BOX = 1.25  # of the box that holds the set. A state beyond is outside, so the rounding errors have a bound
_ROUNDS = 150
_MOST_WORK = 400_000  # vertices and projected rows, over all rounds
_MOST_PAIRS = 20_000  # of rows, when one input is projected out into 5 dimensions. Each further one allows a quarter
_NEGLIGIBLE = 1e-10  # of a row's largest entry: what is left of a sum that should be 0


class PolytopeSearch:
    """Searches with several contractions share one budget of work."""

    def __init__(self, subplant: Subplant, visited: np.ndarray) -> None:
        """The set and its moves may go `REACH` times as far as the `visited` points, (points, variables)."""
        self._subplant, self._work = subplant, 0
        model, n = subplant.model, subplant.n_states
        farthest = (np.abs(visited - subplant.centre) / subplant.units).max(axis=0)
        reach = REACH * np.maximum(farthest, subplant.given_reach).clip(min=1)
        reach[:n] *= _PRESENT_BOX
        self._extent = np.abs(subplant.centre) + reach * subplant.units  # of each variable, wherever the rows hold

        errors = 1.5 * subplant.signal_errors(self._extent)  # also for the rounding of the controller's own limits
        self._premises = subplant.premises(model, errors + subplant.slow_drift(reach))
        wide_limits = subplant.halfspaces(model.input_rows(), errors)
        self._wide_limits = _as_rows(wide_limits.join(self._premises))
        self._narrow_limits = _as_rows(subplant.halfspaces(model.input_rows(), -errors))

        box = _box(reach)
        is_far = np.abs(model.u_bounds - subplant.centre[n:]).max(axis=0) >= (reach * subplant.units)[n:]
        self._box = box.take(np.tile(np.append(np.ones(n, bool), is_far), 2))
        set_box = _box(reach[:n] / _PRESENT_BOX).take(np.tile(~subplant.is_given, 2))
        self._start = subplant.state_bounds.join(set_box)

        pushes = Halfspaces(subplant.pushes, np.ones(len(subplant.pushes)))
        given = [self._start, subplant.mixed_bounds, wide_limits, self._premises]
        self._is_symmetric = all(_is_symmetric(rows) for rows in [*given, pushes])

    def shield_rows(self, contraction: float) -> tuple[np.ndarray, np.ndarray, float]:
        """A shield's rows, bounds and slack. Raises PolytopeError if no set is found within the budget."""
        n = self._subplant.n_states
        premises = Halfspaces(self._premises.normals[:, :n], self._premises.limits)
        region = self._start
        for _ in range(_ROUNDS):
            region = region.take(region.join(premises).needed_rows()[: len(region.limits)])
            check_size(len(region.limits), len(self._subplant.units))  # or the proof would refuse it
            points = region.join(premises).vertices()
            self._spend(len(points))
            first_turn, later_turns = self._rows_in_turn(region, contraction)
            cuts = self._cuts(points, first_turn)
            if len(cuts) == 0:
                return self._two_sided(self._tightened(np.vstack([first_turn, later_turns]), _STORED_MARGIN))
            region = region.join(Halfspaces(cuts, np.ones(len(cuts))))
        raise PolytopeError(f"it has not settled in {_ROUNDS} rounds")

    def _two_sided(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """In the user's units, where opposite half-spaces share a row."""
        scales = self._errors(rows) / _ROW_ERROR
        normals, limits = rows[:, :-2] / scales[:, None], rows[:, -2] / scales
        signs = np.sign(normals[np.arange(len(normals)), (normals != 0).argmax(axis=1)])
        normals *= signs[:, None]
        _, first, row_of = np.unique(normals.round(_SAME_ROW), axis=0, return_index=True, return_inverse=True)
        bounds = np.full((2, len(first)), [[-np.inf], [np.inf]])
        np.maximum.at(bounds[0], row_of[signs < 0], -limits[signs < 0])
        np.minimum.at(bounds[1], row_of[signs > 0], limits[signs > 0])
        stored = normals[first] / self._subplant.units
        return stored, bounds + stored @ self._subplant.centre, _SLACK * _ROW_ERROR

    def _rows_in_turn(self, region: Halfspaces, contraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows that lead into `region`: those with no input but the first, and the others.

        The inputs are projected out one by one, from the last. So the rows of each leave the later ones a value.
        """
        subplant = self._subplant
        pushed = (region.normals @ subplant.pushes.T).max(axis=1)
        into_region = np.column_stack(
            [region.normals @ subplant.step, region.limits - pushed, contraction * region.limits - pushed]
        )
        mixed = _as_rows(subplant.mixed_bounds)
        mixed[:, -1] *= contraction
        rows = _cleaned(np.vstack([into_region, mixed, _as_rows(self._box)]))

        later_turns = [rows[:0]]
        for column in range(len(subplant.units) - 1, subplant.n_states, -1):
            has_input = rows[:, column] != 0
            later_turns.append(rows[has_input])
            rows = self._pruned(np.vstack([rows[~has_input], self._projected(rows[has_input], column)]), column)
        return rows, np.vstack(later_turns)

    def _projected(self, rows: np.ndarray, column: int) -> np.ndarray:
        """Fourier and Motzkin's rows, under which the input in `column` has a value: no floor is above a ceiling."""
        both = self._with_limits(rows, column)
        ceilings = np.flatnonzero(both[:, column] > 0)[:, None]
        floors = np.flatnonzero(both[:, column] < 0)
        if ceilings.size * floors.size > _MOST_PAIRS / 4 ** max(column - 5, 0):
            raise TooLarge("it has too many rows")
        self._spend(ceilings.size * floors.size)
        are_limits = (ceilings >= len(rows)) & (floors >= len(rows))  # by themselves they always leave a value
        return _cleaned((both[ceilings] + both[floors])[~are_limits])

    def _pruned(self, rows: np.ndarray, size: int) -> np.ndarray:
        """Without those that follow from the others. The box stays, since the proof reads the extent from it."""
        limits = self._wide_limits[~self._wide_limits[:, size:-2].any(axis=1)]
        both = np.vstack([rows, limits])
        is_needed = Halfspaces(both[:, :size], both[:, -2]).needed_rows()[: len(rows)]
        box = _cleaned(_as_rows(self._box))
        return np.unique(np.vstack([rows[is_needed], box[~box[:, size:-2].any(axis=1)]]), axis=0)

    def _cuts(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(cuts, states): a few rows cut @ states ≤ 1 that take off all points at which `rows` leave no move."""
        n = self._subplant.n_states
        has_input = rows[:, n] != 0
        plain = self._tightened(rows[~has_input], _FOUND_MARGIN)
        plain = plain[(points @ plain[:, :n].T > plain[:, -2]).any(axis=0)]

        both = self._with_limits(rows[has_input], n)
        ceilings, floors = both[both[:, n] > 0], both[both[:, n] < 0]
        lowest_ceiling = (ceilings[:, -2] - points @ ceilings[:, :n].T).argmin(axis=1)
        highest_floor = (floors[:, -2] - points @ floors[:, :n].T).argmin(axis=1)
        pairs = ceilings[lowest_ceiling] + floors[highest_floor]
        is_stuck = np.einsum("ij,ij->i", pairs[:, :n], points) > pairs[:, -2]

        broken = np.unique(np.vstack([plain, pairs[is_stuck]]), axis=0)
        if (broken[:, -2:] <= 0).any():
            raise PolytopeError("it shrinks to nothing")

        # The row that is broken most makes a cut, and so on for the points that this leaves.
        levels = points @ (broken[:, :n] / broken[:, [-2]]).T
        worst_row = levels.argmax(axis=1) if len(broken) else np.zeros(len(points), int)
        depth = levels.max(axis=1, initial=0)
        cuts = []
        while depth.max() > 1:
            row = broken[worst_row[depth.argmax()]]
            cut = row[:n] / row[-2:].min()
            for side in [cut, -cut] if self._is_symmetric else [cut]:
                cuts.append(side)
                depth[points @ side > 1 - _NEGLIGIBLE] = 0
        return np.array(cuts)

    def _with_limits(self, rows: np.ndarray, column: int) -> np.ndarray:
        """The rows as the C surely finds them, and then the limits of the input in `column`, which gets the size 1."""
        limits = self._narrow_limits[self._narrow_limits[:, column] != 0]
        both = np.vstack([self._tightened(rows, _FOUND_MARGIN), limits])
        return np.asarray(both / np.abs(both[:, [column]]))

    def _tightened(self, rows: np.ndarray, margin: float) -> np.ndarray:
        return np.hstack([rows[:, :-2], rows[:, -2:] - margin * self._errors(rows)[:, None]])

    def _errors(self, rows: np.ndarray) -> np.ndarray:
        return self._subplant.row_errors(rows[:, :-2] / self._subplant.units, self._extent)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise TooLarge("the search takes too long")


def _as_rows(halfspaces: Halfspaces) -> np.ndarray:
    """With no contraction."""
    return np.column_stack([halfspaces.normals, halfspaces.limits, halfspaces.limits])


def _box(reach: np.ndarray) -> Halfspaces:
    return Halfspaces.between(-reach, np.eye(len(reach)), reach)


def _cleaned(rows: np.ndarray) -> np.ndarray:
    """Scaled to a need of 1, with exact zeros in place of rounding errors, and without rows that are all 0."""
    if (rows[:, -2] <= 0).any():
        raise PolytopeError("it shrinks to nothing")
    rows = rows / rows[:, [-2]]
    rows[np.abs(rows) < _NEGLIGIBLE] = 0
    return rows[rows[:, :-2].any(axis=1)]


def _is_symmetric(halfspaces: Halfspaces) -> bool:
    """Whether each row has its mirror image among them."""
    normals, limits = halfspaces
    opposite = np.isclose(normals[:, None], -normals).all(axis=2)
    return bool((opposite & np.isclose(limits[:, None], limits)).any(axis=1).all())
