"""A control-invariant polytope, and the rows with which a shield keeps the plant inside.

The set starts as the state bounds within a box. In each round, its vertices are asked for a move that leads back into
it. Where there is none, the set is cut, and the cut goes deeper than it must: to where a move leads into the set shrunk
by a *contraction*. That ends the search after finitely many rounds, and leaves few rows.

A *row* here is [normal, need, aim]. It stands for normal @ v ≤ need, and with the contraction for normal @ v ≤ aim.
The variables v are those of the `Subplant`.
"""

import numpy as np

from ..polytopes import Halfspaces, PolytopeError, TooLarge, check_size
from ..problem.model import Model
from ..verify.proofs.invariance import Subplant

# In units of a row's rounding error. The proof widens a row by slack + 1, and narrows it by 1. The rest of each margin
# is for storing the row in float32.
SLACK = 2.2
_STORED_MARGIN = 3.6
_FOUND_MARGIN = 5.0

_PRESENT_BOX = 1.25  # of the box that holds the set. A state beyond is outside, so the rounding errors have a bound
_ROUNDS = 150
_MOST_WORK = 400_000  # vertices and projected rows, over all rounds
_MOST_PAIRS = 20_000  # of rows, when one input is projected out into 5 dimensions. Each further one allows a quarter
_NEGLIGIBLE = 1e-10  # of a row's largest entry: what is left of a sum that should be 0


class PolytopeSearch:
    """Searches with several contractions share one budget of work.

    Attributes:
        extent: (variables,), the largest size of each in the user's units, wherever the rows hold.
    """

    def __init__(self, subplant: Subplant, model: Model, reach: np.ndarray) -> None:
        """`reach`, (variables,), is how far from the centre the set and its moves may go, in the subplant's units."""
        self.subplant = subplant
        n = subplant.n_states
        reach = np.append(reach[:n] * _PRESENT_BOX, reach[n:])
        self.extent = np.abs(subplant.centre) + reach * subplant.units
        self._work = 0

        errors = 1.5 * subplant.signal_errors(self.extent)  # also for the rounding of the controller's own limits
        self._premises = subplant.premises(model, errors + subplant.slow_drift(reach))
        self._wide_limits = _as_rows(subplant.input_limits(model, errors).join(self._premises))
        self._narrow_limits = _as_rows(subplant.input_limits(model, -errors))

        box = _box(reach)
        is_far = np.abs(model.u_bounds - subplant.centre[n:]).max(axis=0) >= (reach * subplant.units)[n:]
        self._box = box.take(np.tile(np.append(np.ones(n, bool), is_far), 2))
        set_box = _box(reach[:n] / _PRESENT_BOX).take(np.tile(~subplant.is_given, 2))
        self._start = subplant.state_bounds().join(set_box)

        pushes = Halfspaces(subplant.pushes, np.ones(len(subplant.pushes)))
        given = [self._start, subplant.mixed_bounds(), subplant.input_limits(model, errors), self._premises]
        self._is_symmetric = all(_is_symmetric(rows) for rows in [*given, pushes])

    def shield_rows(self, contraction: float) -> Halfspaces:
        """The rows to store. Raises PolytopeError if no set is found within the budget, which all calls share."""
        n = self.subplant.n_states
        premises = Halfspaces(self._premises.normals[:, :n], self._premises.limits)
        region = self._start
        for _ in range(_ROUNDS):
            region = region.take(region.join(premises).needed_rows()[: len(region.limits)])
            check_size(len(region.limits), len(self.subplant.units))  # or the proof would refuse it
            points = region.join(premises).vertices()
            self._spend(len(points))
            first_turn, later_turns = self._rows_in_turn(region, contraction)
            cuts = self._cuts(points, first_turn)
            if len(cuts) == 0:
                rows = self._tightened(np.vstack([first_turn, later_turns]), _STORED_MARGIN)
                return Halfspaces(rows[:, :-2], rows[:, -2])
            region = region.join(Halfspaces(cuts, np.ones(len(cuts))))
        raise PolytopeError(f"it has not settled in {_ROUNDS} rounds")

    def _rows_in_turn(self, region: Halfspaces, contraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows that lead into `region`: those with no input but the first, and the others.

        The inputs are projected out one by one, from the last. So the rows of each leave the later ones a value.
        """
        subplant = self.subplant
        pushed = (region.normals @ subplant.pushes.T).max(axis=1)
        into_region = np.column_stack(
            [region.normals @ subplant.step, region.limits - pushed, contraction * region.limits - pushed]
        )
        mixed = _as_rows(subplant.mixed_bounds())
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
        both /= np.abs(both[:, [column]])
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
        n = self.subplant.n_states
        has_input = rows[:, n] != 0
        plain = self._tightened(rows[~has_input], _FOUND_MARGIN)
        plain = plain[(points @ plain[:, :n].T > plain[:, -2]).any(axis=0)]

        both = self._with_limits(rows[has_input], n)
        both /= np.abs(both[:, [n]])
        ceilings = both[both[:, n] > 0]
        floors = both[both[:, n] < 0]
        lowest_ceiling = (ceilings[:, -2] - points @ ceilings[:, :n].T).argmin(axis=1)
        highest_floor = (floors[:, -2] - points @ floors[:, :n].T).argmin(axis=1)
        pairs = ceilings[lowest_ceiling] + floors[highest_floor]
        is_stuck = np.einsum("ij,ij->i", pairs[:, :n], points) > pairs[:, -2]

        broken = np.unique(np.vstack([plain, pairs[is_stuck]]), axis=0)
        if (broken[:, -2:] <= 0).any():
            raise PolytopeError("it shrinks to nothing")
        return self._deepest(broken, points)

    def _deepest(self, broken: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Of the broken rows, the one that is broken most, and so on for the points that its cut leaves."""
        n = self.subplant.n_states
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
        """The rows as the C surely finds them, and then the limits of the input in `column`."""
        limits = self._narrow_limits[self._narrow_limits[:, column] != 0]
        return np.vstack([self._tightened(rows, _FOUND_MARGIN), limits])

    def _tightened(self, rows: np.ndarray, margin: float) -> np.ndarray:
        errors = self.subplant.row_errors(rows[:, :-2] / self.subplant.units, self.extent)
        tightened = rows.copy()
        tightened[:, -2:] -= margin * errors[:, None]
        return tightened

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
