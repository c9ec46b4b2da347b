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

    Its `parts` are the cells that replace it. Together they hold every case that matters in it, and its own maximum
    bounds all those cases. A cell without parts is *final*.
    """

    objective: np.ndarray
    rows: np.ndarray
    parts: Callable[[], Iterator["Cell"]] | None
    feasible_only: bool = False  # whether v must also be in the space's lifted polytope, which makes the LP much larger


Refuter = Callable[[list[Cell], np.ndarray], np.ndarray | None]


class Space(NamedTuple):
    """Where the variables of all cells lie. A v is in the `lifted` polytope if some w keeps all its rows."""

    box: np.ndarray  # (2, variables): the lowest and highest v
    lifted: np.ndarray  # rows in [v, w, 1], with further variables w

    def maximize(self, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray] | None:
        """For each cell, an upper bound on its objective and the point that gave it. None if HiGHS fails."""
        programs = [self._linear_program(cell) for cell in cells]
        _, solutions = solve_together(programs)
        if not solutions:
            return None
        costs = np.array([program.cost @ y for program, y in zip(programs, solutions, strict=True)])
        values = np.array([cell.objective[-1] for cell in cells]) - costs + _SOLVER_SLACK
        return values, np.array([y[: self.box.shape[1]] for y in solutions])

    def _linear_program(self, cell: Cell) -> LinearProgram:
        """In y = [v, w, t], where t ≥ 0 loosens every row, at a penalty.

        Without t, one empty cell would make the joint LP infeasible. As t = 0 is allowed, t can only raise a cell's
        maximum, and that of an empty cell comes out very low.
        """
        n_variables = self.box.shape[1]
        n_lifted = self.lifted.shape[1] - n_variables - 1 if cell.feasible_only else 0
        scaled = cell.rows / np.abs(cell.rows[:, :-1]).max(axis=1, keepdims=True, initial=1e-9)
        rows = np.hstack([scaled[:, :-1], np.zeros((len(scaled), n_lifted)), scaled[:, -1:]])
        if cell.feasible_only:
            rows = np.vstack([rows, self.lifted])

        limits = -rows[:, -1]
        rows[:, -1] = -1  # the constants have moved to the right side, and t takes their column
        cost = np.concatenate([-cell.objective[:-1], np.zeros(n_lifted), [_PENALTY]])
        box = np.vstack([self.box.T, np.tile([-np.inf, np.inf], (n_lifted, 1)), [0, np.inf]])
        return LinearProgram(cost, rows, limits, box)


def search(
    space: Space, roots: list[Cell], floor: float, budget: int, refute: Refuter | None = None
) -> tuple[float, np.ndarray | None]:
    """A bound on the largest objective of the final cells below `roots`, and the point if a final cell attains it.

    The *frontier* holds the solved cells that have not been split. After each round, every final cell that matters
    lies below one of them, so the leader's bound holds whenever the search stops. It is infinite if an LP fails.

    Args:
        floor: no bound below this is needed.
        budget: of rows, in all LPs together.
        refute: is shown the cells of each LP and their points. What it finds is returned, with an infinite bound.
    """
    frontier: list[tuple[float, int, Cell, np.ndarray]] = []
    order = count(step=-1)  # of equal bounds the newest leads, so that the search goes deep and soon ends a path
    unsolved = roots
    while True:
        for start in range(0, len(unsolved), _MAX_CELLS_PER_CALL):
            cells = unsolved[start : start + _MAX_CELLS_PER_CALL]
            if (maxima := space.maximize(cells)) is None:
                return np.inf, None
            if refute is not None and (counterexample := refute(cells, maxima[1])) is not None:
                return np.inf, counterexample
            for cell, value, point in zip(cells, *maxima, strict=True):
                budget -= len(cell.rows) + len(space.lifted) * cell.feasible_only
                if value > floor:
                    heapq.heappush(frontier, (-value, next(order), cell, point))
        if not frontier:
            return floor, None
        loss, _, leader, point = frontier[0]
        if leader.parts is None or budget <= 0:
            return -loss, point if leader.parts is None else None

        unsolved = []
        while frontier and len(unsolved) < _SPLIT_BATCH and (parts := frontier[0][2].parts) is not None:
            loss, _, whole, point = heapq.heappop(frontier)
            for part in parts():
                only_adds_rows = part.objective is whole.objective and part.feasible_only == whole.feasible_only
                if only_adds_rows and (part.rows @ np.append(point, 1) <= _ON_THE_ROW).all():  # it needs no LP
                    heapq.heappush(frontier, (loss, next(order), part, point))
                else:
                    unsolved.append(part)
