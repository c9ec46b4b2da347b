"""The largest value of a linear function over many polytopes, by branch and bound with HiGHS."""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

SLACK = 1e-6  # added to every bound, for HiGHS's own tolerances

_PENALTY = 1e4
_BATCH = 100


class Cell(NamedTuple):
    """Maximise objective @ [v, 1] subject to rows @ [v, 1] ≤ 0. Each of its `parts` has no larger maximum, and the
    largest of theirs is what is sought; a cell without parts is final."""

    objective: np.ndarray
    rows: np.ndarray
    parts: Callable[[], Iterator["Cell"]] | None
    feasible_only: bool = False  # v must also be in the lifted set

    def value(self, point: np.ndarray) -> float:
        return float(self.objective @ np.append(point, 1))

    def shrunk(self, margin: float) -> "Cell":
        rows = self.rows.copy()
        rows[:, -1] += margin * np.abs(rows[:, :-1]).max(axis=1, initial=0)
        return self._replace(rows=rows)


class Bound(NamedTuple):
    value: float  # infinite if an LP failed
    point: np.ndarray | None  # where a final cell attains it; None if the search stopped before


class Space(NamedTuple):
    """
    Attributes:
        box: (2, variables), for v.
        lifted: the rows of a polytope in [v, w, 1].
    """

    box: np.ndarray
    lifted: np.ndarray

    def maximize(self, cells: list[Cell]) -> tuple[np.ndarray, np.ndarray] | None:
        """Upper bounds and their points, or None if HiGHS fails.

        Calling it costs more than a small LP, so all go into one. That needs each to be feasible: a penalised variable
        loosens all rows of a cell. This can only raise its maximum, and makes that of an empty cell very low.
        """
        n, blocks, limits, costs, boxes = self.box.shape[1], [], [], [], list[np.ndarray]()
        for cell in cells:
            rows = cell.rows / np.abs(cell.rows[:, :-1]).max(axis=1, keepdims=True, initial=1e-9)
            extra = self.lifted.shape[1] - n - 1 if cell.feasible_only else 0
            block = np.zeros((len(rows), n + extra + 1))
            block[:, :n], block[:, -1] = rows[:, :-1], rows[:, -1]
            block = np.vstack([block, self.lifted]) if cell.feasible_only else block
            limits.append(-block[:, -1])
            block[:, -1] = -1
            blocks.append(block)
            costs.append(np.concatenate([-cell.objective[:-1], np.zeros(extra), [_PENALTY]]))
            boxes += [self.box.T, np.tile([-np.inf, np.inf], (extra, 1)), np.array([0, np.inf])]
        matrix = sparse.csc_array(sparse.block_diag(blocks))
        matrix.eliminate_zeros()
        result = optimize.linprog(
            np.concatenate(costs),
            matrix,
            np.concatenate(limits),
            bounds=np.vstack(boxes),
            method="highs-ds",
            options={"presolve": False},
        )
        if result.status != 0:
            return None
        solutions = np.split(result.x, np.cumsum([len(cost) for cost in costs])[:-1])
        values = [cell.objective[-1] - cost @ v for cell, cost, v in zip(cells, costs, solutions, strict=True)]
        return np.array(values) + SLACK, np.array([v[:n] for v in solutions])

    def search(
        self,
        roots: list[Cell],
        floor: float,
        budget: float,
        refuted: Callable[[list[Cell], np.ndarray], bool] | None = None,
    ) -> Bound:
        """Split the cells of highest bound until a final one leads, none is above `floor`, `refuted` says so of newly
        solved ones, or the `budget` of LP rows is spent. The bound holds in every case."""
        heap: list[tuple[float, int, Cell, np.ndarray]] = []
        order, pending = count(), roots
        while True:
            for start in range(0, len(pending), 2 * _BATCH):
                cells = pending[start : start + 2 * _BATCH]
                if (solved := self.maximize(cells)) is None:
                    return Bound(np.inf, None)
                budget -= sum(len(cell.rows) + cell.feasible_only * len(self.lifted) for cell in cells)
                for cell, value, point in zip(cells, *solved, strict=True):
                    heapq.heappush(heap, (-value, -next(order), cell, point))
                if refuted is not None and refuted(cells, solved[1]):
                    return Bound(np.inf, None)
            if not heap or -heap[0][0] <= floor:
                return Bound(floor, None)
            if heap[0][2].parts is None or budget <= 0:
                return Bound(-heap[0][0], heap[0][3] if heap[0][2].parts is None else None)
            pending = []
            while heap and len(pending) < _BATCH and -heap[0][0] > floor and (parts := heap[0][2].parts) is not None:
                key, _, cell, point = heapq.heappop(heap)
                for part in parts():
                    same = part.objective is cell.objective and part.feasible_only == cell.feasible_only
                    if same and (part.rows @ np.append(point, 1) <= 1e-12).all():  # the maximum stays where it is
                        heapq.heappush(heap, (key, -next(order), part, point))
                    else:
                        pending.append(part)
