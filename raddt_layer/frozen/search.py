"""The best row in any of a tree's polytopes, by branch and bound.

An LP knows neither that a level is 0 or 1, nor that a strict row excludes its plane. So a box is divided where the LP's
point is no real row, and the last word is the tree's: a row counts only once its own prediction has been accepted.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import count, product
from typing import NamedTuple

import numpy as np

from .columns import feature_ranges
from .polytopes import Polytope, Space
from .regions import Tree, clip_of, leaf_functions, split_functions, statistics_of

_MOST_CELLS_A_ROUND = 64
_FRACTION = 1e-9  # a number nearer than this to a whole one is whole
_SATURATED = 40  # from here on, tanh, the sigmoid and exp(-value) are at their limits but for float64's rounding
_STEPS = np.append(0, 2.0 ** np.arange(-52, 1))  # shares of the way from a polytope's border to a point well inside
_SMALL_STEP = 2.0**-12  # a row may go so far to be accepted as float32 too
_MANY_ROUNDINGS = 2.0**-13  # or, if its output is then still the same, this share of its size: 1024 of float32's steps

Accepts = Callable[[np.ndarray, int], np.ndarray]  # for rows (rows, features) and a leaf: which of them will do


class Cell(NamedTuple):
    """A part of a leaf, and the affine function to maximise there. None stands for minus the distance to the origin."""

    polytope: Polytope
    leaf: int
    objective: np.ndarray | None


class Found(NamedTuple):
    """The objective's least upper bound, which may lie on a border that no row reaches; and a row at or next to it."""

    value: float
    row: np.ndarray


class Search:
    """Among the rows of `box` (2, features) that the tree's input stage can make. `origin` is a typical one by default.

    Attributes:
        boxes: together they hold all those rows. There is mostly just one.
    """

    def __init__(self, tree: Tree, box: np.ndarray, origin: np.ndarray | None = None) -> None:
        clip, (center, scale) = clip_of(tree), statistics_of(tree)
        center = center.clip(*clip)
        most, self._one_hot, self._gaps = _discrete_parts(tree)
        self._whole = most < np.inf
        self._distance_cost = 1 / scale

        box = np.where(self._whole, [np.ceil(box[0]).clip(min=0), np.minimum(np.floor(box[1]), most)], box) + 0.0
        self.boxes = [part for part in map(self._consistent, _along_clip(box, clip, self._whole)) if part is not None]
        if not self.boxes:
            raise ValueError(
                "low and high must hold a row, got an empty box: levels and flags are 0 or 1, ranks are whole numbers, "
                "a categorical column has exactly one level, and a gap has its column's fill"
            )
        functions = np.vstack([split_functions(tree), *leaf_functions(tree)])
        origin = np.where(self._whole, center.round(), center) if origin is None else origin
        self._space = Space(functions, box, clip, origin, self._whole, self._one_hot)

    def _consistent(self, box: np.ndarray) -> np.ndarray | None:
        """The box with each sure gap at its fill; None if it holds no row."""
        low, high = box = box.copy()
        for marker, feature, fill in self._gaps:
            if low[marker] == 1:
                box[:, feature] = max(low[feature], fill), min(high[feature], fill)
        has_one_level = all(low[group].sum() <= 1 <= high[group].sum() for group in self._one_hot)
        return box if has_one_level and (low <= high).all() else None

    def best(self, cells: list[Cell], accepts: Accepts) -> Found | None:
        """None if no cell holds an accepted row. Of equal bounds the newest leads, so that the search goes deep."""
        order = count()
        frontier: list[tuple[float, int, Cell, np.ndarray | None]]
        frontier = sorted((-self._ceiling(cell), -next(order), cell, None) for cell in reversed(cells))
        n_cells = 1  # a round solves few at first, since the first may settle it
        while frontier:
            unsolved: list[Cell] = []
            while frontier and len(unsolved) < n_cells:
                loss, _, cell, point = frontier[0]
                flawed = np.zeros(0, int) if point is None else self._flawed(cell, point)
                if point is not None and not len(flawed) and unsolved:
                    break  # those may be better
                heapq.heappop(frontier)
                if point is None:
                    unsolved.append(cell)
                    continue
                if not len(flawed):
                    point = np.where(self._whole, point.round() + 0.0, point)
                    if (row := self._witness(cell, point, accepts)) is not None:
                        return Found(-loss, row)
                    flawed = np.flatnonzero(self._undecided(cell) & cell.polytope.rows[:, :-1].any(axis=0))
                if len(flawed):
                    unsolved += self._divided(cell, point, flawed[0])
            for value, cell, point in self._solved(unsolved):
                heapq.heappush(frontier, (-value, -next(order), cell, point))
            n_cells = min(2 * n_cells, _MOST_CELLS_A_ROUND)
        return None

    def _ceiling(self, cell: Cell) -> float:
        """The objective's largest value in the box, whatever the rows."""
        if cell.objective is None:
            return 0.0
        low, high = cell.polytope.box
        weight = cell.objective[:-1]
        return float(cell.objective @ self._space.seen(np.where(weight > 0, high, np.where(weight < 0, low, 0))))

    def _solved(self, cells: list[Cell]) -> Iterator[tuple[float, Cell, np.ndarray]]:
        """Each that is not empty, with its LP's maximum and point."""
        space = self._space
        varying = []
        for cell, point in zip(cells, space.inner_points([cell.polytope for cell in cells]), strict=True):
            if point is not None and cell.objective is not None and not cell.objective[:-1].any():
                yield cell.objective[-1], cell, point
            elif point is not None:
                varying.append((cell, point))

        both_ways = np.tile(self._distance_cost, (2, 1))
        costs = [both_ways if cell.objective is None else -cell.objective for cell, _ in varying]
        optima = space.cheapest_points([cell.polytope for cell, _ in varying], costs)
        for (cell, inner), optimum in zip(varying, optima, strict=True):
            point = inner if optimum is None else optimum
            if cell.objective is None:
                nearest, start = self._starts(cell)
                distances = np.abs(nearest - space.origin) + np.abs(point - start)
                yield -self._distance_cost @ distances, cell, np.where(point == start, nearest, point)
            elif optimum is None and self._ceiling(cell) == np.inf:
                beyond = np.append(-cell.objective[:-1], _SATURATED - cell.objective[-1])
                (far,) = space.inner_points([cell.polytope.cut(beyond[None])])
                yield np.inf, cell, inner if far is None else far
            else:
                yield cell.objective @ space.seen(point), cell, point

    def _starts(self, cell: Cell) -> tuple[np.ndarray, np.ndarray]:
        """The point of the box that is nearest to the origin, and where the LP starts instead, within the clip."""
        nearest = self._space.origin.clip(*cell.polytope.box)
        return nearest, nearest.clip(*self._space.reach(cell.polytope.box))

    def _undecided(self, cell: Cell) -> np.ndarray:
        """(features,) which the LP sees too kindly: whole ones, and those that pay nothing to come back to the clip."""
        low, high = self._space.reach(cell.polytope.box)
        nearest, start = self._starts(cell)
        return np.asarray((low < high) & (self._whole | (nearest != start)))

    def _flawed(self, cell: Cell, point: np.ndarray) -> np.ndarray:
        """The features in which the LP's point makes use of that."""
        flawed = np.where(self._whole, np.abs(point - point.round()) > _FRACTION, point != self._starts(cell)[0])
        for marker, feature, fill in self._gaps:
            flawed[marker] |= point[marker] > _FRACTION and (cell.polytope.box[:, feature] != fill).any()
        return np.flatnonzero(flawed & self._undecided(cell))

    def _divided(self, cell: Cell, point: np.ndarray, feature: int) -> list[Cell]:
        """Between two whole numbers, or where the clip sets in."""
        below, above = cell.polytope.box.copy(), cell.polytope.box.copy()
        if self._whole[feature]:
            below[1, feature] = min(np.floor(point[feature]), below[1, feature] - 1)
            above[0, feature] = below[1, feature] + 1
        else:
            below[1, feature] = above[0, feature] = self._starts(cell)[1][feature]
        boxes = [box for box in map(self._consistent, (below, above)) if box is not None]
        return [cell._replace(polytope=cell.polytope._replace(box=box)) for box in boxes]

    def _witness(self, cell: Cell, point: np.ndarray, accepts: Accepts) -> np.ndarray | None:
        """The first accepted row on the way from `point` into the cell; a little later if float32 needs that.

        If possible, a feature that lies at the origin or on a side of the box stays there.
        """
        box = cell.polytope.box
        undecided = self._undecided(cell)
        at_rest = (point == self._space.origin) | (point == self._space.reach(box)).any(axis=0)
        narrowed = [cell.polytope._replace(box=np.where(held, point, box)) for held in (undecided | at_rest, undecided)]
        fallback = None
        for inner in self._space.inner_points(narrowed):
            if inner is None:
                continue
            rows = (point + _STEPS[:, None] * (inner - point)).clip(*box)
            accepted = accepts(rows, cell.leaf)
            near = _STEPS <= _SMALL_STEP
            if cell.objective is None or not cell.objective[:-1].any():
                near |= (np.abs(rows - point) - _MANY_ROUNDINGS * np.abs(point)) @ self._distance_cost <= 0
            with np.errstate(over="ignore"):
                robust = accepted & near & accepts(rows.astype(np.float32), cell.leaf)
            if robust.any():
                return np.asarray(rows[robust.argmax()])
            if accepted.any() and fallback is None:
                fallback = rows[accepted.argmax()]
        return fallback


def _discrete_parts(tree: Tree) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, float]]]:
    """Each feature's highest whole value, or infinity; the one-hot groups; and each gap's marker, feature and fill."""
    column_of = np.array([pair and pair[0] for pair in tree.feature_levels or [None] * tree.n_features], object)
    most = np.array([np.inf if name is None else 1 for name in column_of], float)
    groups = [column_of == name for name in dict.fromkeys(column_of) if name is not None]
    one_hot = np.array([group for group in groups if group.sum() > 1], bool).reshape(-1, tree.n_features)
    gaps = []
    for column, features in zip(tree.columns or (), feature_ranges(tree.columns or ()), strict=True):
        if column.kind in ("flag", "ordered"):
            most[features[0]] = 1 if column.kind == "flag" else len(column.categories) - 1
        if column.kind != "category" and column.marks_gaps:
            gaps.append((features[1], features[0], column.fill))
    return most, one_hot, gaps


def _along_clip(box: np.ndarray, clip: np.ndarray, whole: np.ndarray) -> Iterator[np.ndarray]:
    """The box, divided so that the clip is affine on the whole values of each part. On just two values it always is."""
    ranges = []
    for (low, high), (least, most), is_whole in zip(box.T, clip.T, whole, strict=True):
        parts = [(low, high)]
        if is_whole and high > low + 1:
            first, last = max(low, np.ceil(least)), min(high, np.floor(most))
            parts = [(low, min(high, first - 1)), (first, last), (max(low, last + 1), high)]
            parts = [(start, stop) for start, stop in parts if start <= stop]
        ranges.append(parts)
    return (np.array(parts).T for parts in product(*ranges))
