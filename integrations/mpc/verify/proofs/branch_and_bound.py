"""The largest value of a linear function over many polytopes, by branch and bound with HiGHS.

A *row* r stands for the inequality r @ [v, 1] ≤ 0 on the variables v. Every result here is an upper bound: each
shortcut may raise it, and none can lower it.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from raddt_layer.frozen.polytopes import LinearProgram, solve_together

_SOLVER_SLACK = 1e-6  # added to every bound: ten times HiGHS's own tolerances
_PENALTY = 1e4  # for loosening a cell's rows. Any value is sound; a lower one gives looser bounds on empty cells
_SPLIT_BATCH = 100  # cells to solve in a round. More saves calls of HiGHS, and solves more that were not needed
_MAX_CELLS_PER_CALL = 2 * _SPLIT_BATCH  # as a round overshoots its batch by the last cell's parts
_ON_THE_ROW = 1e-12  # a point that passes a row by less counts as keeping it


class Cell(NamedTuple):
    """Maximise objective @ [v, 1] subject to rows @ [v, 1] ≤ 0.

    Attributes:
        parts: gives the cells that replace this one. Together they hold every case that matters in it, and the
            maximum of this one bounds all those cases. A cell without parts is *final*.
        feasible_only: whether v must also be in the space's lifted polytope, which makes the LP much larger.
    """

    objective: np.ndarray
    rows: np.ndarray
    parts: Callable[[], Iterator["Cell"]] | None
    feasible_only: bool = False

    def value(self, point: np.ndarray) -> float:
        return float(self.objective @ np.append(point, 1))

    def shrunk(self, margin: float) -> "Cell":
        """With each row moved inward by `margin`, in units of its largest coefficient."""
        rows = self.rows.copy()
        rows[:, -1] += margin * np.abs(rows[:, :-1]).max(axis=1, initial=0)
        return self._replace(rows=rows)


class Maxima(NamedTuple):
    """For each of some cells, an upper bound on its objective, and the point (cells, variables) that gave it."""

    values: np.ndarray
    points: np.ndarray


class Bound(NamedTuple):
    """The result of a search."""

    value: float  # infinite if an LP failed
    point: np.ndarray | None  # where a final cell attains it; None if the search stopped before


class Space(NamedTuple):
    """Where the variables of all cells lie.

    Attributes:
        box: (2, variables), the lowest and highest v.
        lifted: the rows of a polytope in [v, w, 1], with further variables w. A v is in it if some w keeps all rows.
    """

    box: np.ndarray
    lifted: np.ndarray

    def maximize(self, cells: list[Cell]) -> Maxima | None:
        """None if HiGHS fails."""
        programs = [self._linear_program(cell) for cell in cells]
        _, solutions = solve_together(programs)
        if not solutions:
            return None

        values = []
        points = []
        for cell, program, solution in zip(cells, programs, solutions, strict=True):
            values.append(cell.objective[-1] - program.cost @ solution)
            points.append(solution[: self.box.shape[1]])
        return Maxima(np.array(values) + _SOLVER_SLACK, np.array(points))

    def size(self, cell: Cell) -> int:
        """The number of rows in its LP."""
        return len(cell.rows) + (len(self.lifted) if cell.feasible_only else 0)

    def _linear_program(self, cell: Cell) -> LinearProgram:
        """In y = [v, w, t], where t ≥ 0 loosens every row, at a penalty.

        Without t, one empty cell would make the joint LP infeasible. As t = 0 is allowed, t can only raise a cell's
        maximum, and that of an empty cell comes out very low.
        """
        n_variables = self.box.shape[1]
        n_lifted = self.lifted.shape[1] - n_variables - 1 if cell.feasible_only else 0
        scaled = cell.rows / np.abs(cell.rows[:, :-1]).max(axis=1, keepdims=True, initial=1e-9)
        rows = np.zeros((len(scaled), n_variables + n_lifted + 1))
        rows[:, :n_variables] = scaled[:, :-1]
        rows[:, -1] = scaled[:, -1]
        if cell.feasible_only:
            rows = np.vstack([rows, self.lifted])

        limits = -rows[:, -1]
        rows[:, -1] = -1  # the constants have moved to the right side, and t takes their column
        cost = np.concatenate([-cell.objective[:-1], np.zeros(n_lifted), [_PENALTY]])
        box = np.vstack([self.box.T, np.tile([-np.inf, np.inf], (n_lifted, 1)), [0, np.inf]])
        return LinearProgram(cost, rows, limits, box)


class _Solved(NamedTuple):
    cell: Cell
    value: float
    point: np.ndarray


class _Frontier:
    """The solved cells that have not been split, the highest bound first. Of equal bounds the newest leads, so that
    the search goes deep and soon comes to a final cell."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, _Solved]] = []
        self._order = count()

    def push(self, solved: _Solved) -> None:
        heapq.heappush(self._heap, (-solved.value, -next(self._order), solved))

    def leader(self, floor: float) -> _Solved | None:
        """The cell of highest bound, if that is above `floor`."""
        if not self._heap:
            return None
        *_, solved = self._heap[0]
        return None if solved.value <= floor else solved

    def split_leaders(self, floor: float) -> list[Cell]:
        """Replace leading cells by their parts, until a final one leads. Returns the parts that need an LP."""
        unsolved: list[Cell] = []
        while len(unsolved) < _SPLIT_BATCH:
            leader = self.leader(floor)
            if leader is None or leader.cell.parts is None:
                break
            heapq.heappop(self._heap)
            for part in leader.cell.parts():
                if _keeps_the_maximum(part, leader):
                    self.push(leader._replace(cell=part))
                else:
                    unsolved.append(part)
        return unsolved


def _keeps_the_maximum(part: Cell, whole: _Solved) -> bool:
    """Whether the part only adds rows, which the point of the whole's maximum keeps."""
    if part.objective is not whole.cell.objective or part.feasible_only != whole.cell.feasible_only:
        return False
    return bool((part.rows @ np.append(whole.point, 1) <= _ON_THE_ROW).all())


def search(
    space: Space,
    roots: list[Cell],
    floor: float,
    budget: int,
    refuted: Callable[[list[Cell], np.ndarray], bool] | None = None,
) -> Bound:
    """A bound on the largest objective of the final cells below `roots`.

    After each round, every final cell lies below some cell of the frontier, so the leader's bound holds for all of
    them whenever the search stops. It is tight if the leader is final.

    Args:
        floor: no bound below this is needed.
        budget: of rows, in all LPs together.
        refuted: is shown the cells of each LP and their points, and may end the search without a bound.
    """
    frontier = _Frontier()
    unsolved = roots
    while True:
        for start in range(0, len(unsolved), _MAX_CELLS_PER_CALL):
            cells = unsolved[start : start + _MAX_CELLS_PER_CALL]
            maxima = space.maximize(cells)
            if maxima is None or (refuted is not None and refuted(cells, maxima.points)):
                return Bound(np.inf, None)
            for cell, value, point in zip(cells, maxima.values, maxima.points, strict=True):
                frontier.push(_Solved(cell, value, point))
                budget -= space.size(cell)

        leader = frontier.leader(floor)
        if leader is None:
            return Bound(floor, None)
        if leader.cell.parts is None:
            return Bound(leader.value, leader.point)
        if budget <= 0:
            return Bound(leader.value, None)
        unsolved = frontier.split_leaders(floor)
