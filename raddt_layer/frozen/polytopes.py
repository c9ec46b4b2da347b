"""Linear programs (LPs) over many small polytopes, solved with HiGHS.

An *affine function* f, (features + 1,), stands for f @ [x, 1]. As a *row* it is the inequality f @ [x, 1] ≤ 0.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-10  # the least that HiGHS accepts, in a `Space`'s units

_SOLVED, _INFEASIBLE, _UNBOUNDED = 0, 2, 3  # SciPy's statuses
_PROGRAMS_PER_CALL = 64
_ROOM_IF_FLAT = 1e-4  # so little that one row's room hardly ever comes out of another's
_STRICT_WEIGHT = 1e3  # and if it does, a strict row has it first
_CANCELLED = 1e-6  # a sum below this share of its terms says nothing about their scale
_WIDEST = 1e12  # units across a finite box. HiGHS takes 1e20 for infinite
_FARTHEST = 1e15  # units to a row's side. Beyond it, a unit is lost in rounding, and the solver cannot be trusted
_ILL_CONDITIONED = "a linear program of this tree is too ill-conditioned to solve: try a smaller box"
_ROUNDING = 16 * np.finfo(float).eps
_MAGNIFICATION = 1e6  # brings float64's rounding up to the tolerance


class LinearProgram(NamedTuple):
    """Minimise cost @ y subject to matrix @ y ≤ limits, with each entry of y within its row of `box`."""

    cost: np.ndarray
    matrix: np.ndarray
    limits: np.ndarray
    box: np.ndarray


def solve_together(programs: Sequence[LinearProgram], **options: float) -> tuple[int, list[np.ndarray]]:
    """SciPy's status, and each program's solution if that is 0.

    Calling HiGHS costs more than solving a small LP, so all go into one. They share no variable, so the optimum of
    their sum is the optimum of each.
    """
    from scipy import optimize, sparse

    costs, matrices, limits, boxes = zip(*programs, strict=True)
    matrix = sparse.csc_array(sparse.block_diag(matrices))
    matrix.eliminate_zeros()
    result = optimize.linprog(
        np.concatenate(costs),
        matrix,
        np.concatenate(limits),
        bounds=np.vstack(boxes),
        method="highs-ds",
        options={"presolve": False, **options},
    )
    ends = np.cumsum([len(cost) for cost in costs])
    return result.status, np.split(result.x, ends[:-1]) if result.status == _SOLVED else []


def _solve_each(programs: Sequence[LinearProgram]) -> list[np.ndarray | None]:
    """None for one that is infeasible or unbounded. As that spoils the joint LP, the halves are then solved apart."""
    if not programs:
        return []
    if len(programs) <= _PROGRAMS_PER_CALL:
        tight = dict.fromkeys(["primal_feasibility_tolerance", "dual_feasibility_tolerance"], TOLERANCE)
        status, solutions = solve_together(programs, **tight)
        if len(programs) == 1 and status not in (_SOLVED, _INFEASIBLE, _UNBOUNDED):
            status, solutions = solve_together(programs, presolve=True)
        if status == _SOLVED:
            return [*solutions]
    if len(programs) > 1:
        half = len(programs) // 2
        return _solve_each(programs[:half]) + _solve_each(programs[half:])
    if status not in (_INFEASIBLE, _UNBOUNDED):
        raise ArithmeticError(_ILL_CONDITIONED)
    return [None]


class Polytope(NamedTuple):
    """The points of `box` (2, features) that keep `rows` once they are clipped, and the `strict` ones with < 0."""

    rows: np.ndarray
    strict: np.ndarray
    box: np.ndarray

    def cut(self, rows: np.ndarray, strict: np.ndarray | bool = False) -> "Polytope":
        """With further rows."""
        strict = np.broadcast_to(strict, len(rows))
        return Polytope(np.vstack([self.rows, rows]), np.append(self.strict, strict), self.box)


class Space:
    """Solves LPs over polytopes, in units in which the solver's tolerance means the same for every feature.

    The variables are how far each feature moves up, and how far down, from the origin. So a feature that does not
    matter stays there, and a distance from it is linear.

    Args:
        functions: a sample of the affine functions that will be met.
        box: (2, features) holds all the polytopes.
        clip: (2, features) the input clip.
        whole: (features,) which are whole numbers. The LPs let them take fractions. Within a polytope's box, the clip
            must be affine on their whole values.
        one_hot: (groups, features) of bool: the features of each group add up to 1.
    """

    def __init__(
        self,
        functions: np.ndarray,
        box: np.ndarray,
        clip: np.ndarray,
        origin: np.ndarray,
        whole: np.ndarray | None = None,
        one_hot: np.ndarray | None = None,
    ) -> None:
        self.clip = clip
        self.origin = origin
        self.whole = np.zeros(len(origin), bool) if whole is None else whole
        groups = np.zeros((0, len(origin))) if one_hot is None else one_hot.astype(float)
        self._sums = np.vstack([groups, -groups])
        self._totals = np.repeat([1, -1], len(groups))
        self._unit = np.where(self.whole, 1, _units(functions, self.seen(origin.clip(*box)), box.clip(*clip)))

    def seen(self, point: np.ndarray) -> np.ndarray:
        """What an affine function is multiplied with: the point, clipped, and a 1."""
        return np.append(point.clip(*self.clip), 1)

    def reach(self, box: np.ndarray) -> np.ndarray:
        """The part of a box in which the LPs move. It makes no difference how far a point lies beyond the clip."""
        return np.where(self.whole, box, box.clip(*self.clip).clip(*box))

    def may_hold(self, polytopes: Sequence[Polytope]) -> list[bool]:
        """False for each that is surely empty."""
        is_near = [not _Local(self, polytope).is_far for polytope in polytopes]
        try:
            points = iter(self.inner_points(list(compress(polytopes, is_near))))
        except ArithmeticError:
            return [True] * len(polytopes)
        return [not near or next(points) is not None for near in is_near]

    def inner_points(self, polytopes: Sequence[Polytope]) -> list[np.ndarray | None]:
        """A point well inside each polytope; None if it is empty, as is one that only touches a strict row."""
        programs = {i: _Local(self, polytope) for i, polytope in enumerate(polytopes)}
        programs = {i: local for i, local in programs.items() if local.may_hold}
        if any(local.is_far for local in programs.values()):
            raise ArithmeticError(_ILL_CONDITIONED)
        points: list[np.ndarray | None] = [None] * len(polytopes)
        flat = {}
        for i, solution in zip(programs, _solve_each([local.deepest() for local in programs.values()]), strict=True):
            if solution is not None and solution[-1] > TOLERANCE:
                points[i] = programs[i].point(solution)
            elif solution is not None and solution[-1] >= -TOLERANCE:
                flat[i] = solution
        closer = _solve_each([programs[i].deepest_around(solution) for i, solution in flat.items()])
        for i, step in zip(list(flat), closer, strict=True):  # some are thin, and only seemed flat
            if step is not None and programs[i].has_room(point := programs[i].point(flat[i] + step / _MAGNIFICATION)):
                points[i] = point
                del flat[i]
        for i, solution in zip(flat, _solve_each([programs[i].deepest_if_flat() for i in flat]), strict=True):
            if solution is not None and solution[-1] > TOLERANCE:
                points[i] = programs[i].point(solution)
        return points

    def cheapest_points(self, polytopes: Sequence[Polytope], costs: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """The best point in or on each polytope, which must not be empty; None if the cost falls without end.

        A cost is an affine function, or (2, features): that of moving each feature up by 1, and down.
        """
        programs = [_Local(self, polytope) for polytope in polytopes]
        solutions = _solve_each([local.cheapest(cost) for local, cost in zip(programs, costs, strict=True)])
        return [None if y is None else local.point(y) for local, y in zip(programs, solutions, strict=True)]


class _Local:
    """One polytope in the variables of its `Space`, with each row scaled to a largest coefficient of 1."""

    def __init__(self, space: Space, polytope: Polytope) -> None:
        rows, strict, box = polytope
        self._unit, self._seen = space._unit, space.seen
        self._reach = low, high = space.reach(box)
        self._start = space.origin.clip(low, high)
        self._slope = (high > low).astype(float)  # of the clip
        np.divide(np.ptp(box.clip(*space.clip), axis=0), high - low, out=self._slope, where=space.whole & (high > low))
        self._most = np.append((high - self._start) / self._unit, (self._start - low) / self._unit)

        start = space.seen(self._start)
        matrix = rows[:, :-1] * self._slope * self._unit
        limits = -rows @ start
        size = np.abs(matrix).max(axis=1)
        varies = size > 0
        # A row that is constant in the box is decided here. Within rounding, it is left to the tree to decide.
        lenient = limits + np.finfo(float).eps * np.abs(rows[:, :-1]) @ np.abs(start[:-1] * ~space.whole)
        self.may_hold = (varies | np.where(strict, lenient > 0, lenient >= 0)).all()

        matrix = np.vstack([matrix[varies] / size[varies, None], space._sums])
        self._matrix = np.hstack([matrix, -matrix])
        self._limits = np.append(limits[varies] / size[varies], space._totals - space._sums @ self._start)
        self._rows, self._strict = rows[varies], strict[varies]
        far = self._limits < -_FARTHEST  # only an open side of the box leads so far
        self.is_far = far.any() and ((self._matrix[far] < 0) & (self._most == np.inf)).any(axis=1).all()

    def cheapest(self, cost: np.ndarray) -> LinearProgram:
        if cost.ndim == 1:
            cost = np.outer([1, -1], cost[:-1] * self._slope)
        cost = (cost * self._unit).ravel() * (self._most > 0)
        box = np.column_stack([np.zeros_like(self._most), self._most])
        return LinearProgram(cost / (np.abs(cost).max() or 1), self._matrix, self._limits, box)

    def deepest(self) -> LinearProgram:
        """The last variable is the room that all rows have. It is negative if the polytope is empty."""
        return self._with_room(np.ones((len(self._strict), 1)), np.ones(1), [-np.inf, 1])

    def deepest_around(self, solution: np.ndarray) -> LinearProgram:
        """`deepest`, magnified. Its variables are small steps from this solution."""
        cost, matrix, limits, box = self.deepest()
        box = np.clip(_MAGNIFICATION * (box - solution[:, None]), -1, 1)
        return LinearProgram(cost, matrix, _MAGNIFICATION * (limits - matrix @ solution), box)

    def has_room(self, point: np.ndarray) -> bool:
        """Whether it keeps every row by more than rounding."""
        seen = self._seen(point)
        return bool((self._rows @ seen < -_ROUNDING * np.abs(self._rows) @ np.abs(seen)).all())

    def deepest_if_flat(self) -> LinearProgram:
        """Some rows have no room. So each has its own, but for the strict ones, which share the last variable."""
        columns = np.column_stack([np.eye(len(self._strict))[:, ~self._strict], self._strict])
        return self._with_room(columns, np.append(np.ones(columns.shape[1] - 1), _STRICT_WEIGHT), [0, _ROOM_IF_FLAT])

    def _with_room(self, columns: np.ndarray, worth: np.ndarray, bounds: list[float]) -> LinearProgram:
        n_moves = len(self._most)
        matrix = np.zeros((len(self._limits), n_moves + len(worth)))
        matrix[:, :n_moves] = self._matrix
        matrix[: len(columns), n_moves:] = columns
        box = np.vstack([np.column_stack([np.zeros(n_moves), self._most]), [bounds] * len(worth)])
        return LinearProgram(np.append(np.zeros(n_moves), -worth), matrix, self._limits, box)

    def point(self, solution: np.ndarray) -> np.ndarray:
        """In the user's units. What is within rounding of a side of the box is put on it."""
        up, down = solution[: len(self._most)].reshape(2, -1)
        move = (up - down) * self._unit
        point = self._start + move
        for side in self._reach:
            point = np.where(np.abs(point - side) <= _ROUNDING * np.abs(move), side, point)
        return np.asarray(point.clip(*self._reach))


def _units(functions: np.ndarray, start: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(features,) how far each must move from `start` to bring a typical function to 0, or at most across the box."""
    values = np.maximum(np.abs(functions @ start), _CANCELLED * np.abs(functions) @ np.abs(start))
    values[values == 0] = 1
    typical = [np.median(values[w != 0] / np.abs(w[w != 0])) if w.any() else np.inf for w in functions.T[:-1]]
    width = box[1] - box[0]
    units = np.clip(typical, np.where(width < np.inf, width / _WIDEST, 0), width)
    return np.where((units > 0) & (units < np.inf), units, 1)
