"""Exact answers about all rows of a box: each output's extremes, and the nearest row with some class or action.

Both cut each leaf's polytope into cells in which the question is linear, and leave the rest to `search.py`.
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from .columns import warn_user
from .output_map import option_groups
from .polytopes import Polytope
from .regions import Tree, bounds_of, leaf_functions, node_regions
from .search import Cell, Found, Search

_Rows = tuple[np.ndarray, np.ndarray]  # the rows of a polytope, and which are strict
_NO_LEAF = "no leaf was found in the box, whose numbers are too ill-conditioned: try another"


class OutputRange(NamedTuple):
    """The extremes of each output over a box.

    Attributes:
        low, high: (outputs,) no row of the box gets less, or more. They may be infinite.
        low_at, high_at: (outputs, features) for each output a row that gets its extreme. NaN where that is infinite.
    """

    low: np.ndarray
    high: np.ndarray
    low_at: np.ndarray
    high_at: np.ndarray


def output_range(tree: Tree, low: Any, high: Any) -> OutputRange:
    question = _Question(tree, _box(tree, low, high))
    if question.kind == "log_softmax" and tree.leaf_weight is not None and tree.n_outputs > 2:
        raise ValueError(
            f"output_range is not exact for the probabilities of {tree.n_outputs} classes with linear leaves, only for "
            "two classes or constant leaves. Ask counterfactual whether a class occurs in the box, or take the range "
            "of the scores with tree.replace(output_map=None)"
        )
    sides = [[question.extreme(output, sign) for output in range(tree.n_outputs)] for sign in (-1, 1)]
    values = np.array([[found.value for found in side] for side in sides]) + 0.0  # which turns -0 into 0
    rows = np.array([[found.row for found in side] for side in sides])
    rows[np.isinf(values)] = np.nan
    return OutputRange(*values, *rows)


def counterfactual(tree: Tree, row: Any, output: Any, low: Any, high: Any) -> np.ndarray | None:
    if tree.columns is None:
        row = _row_by_name(tree, row) if isinstance(row, Mapping) else row
        checks.floats("row", row)
    origin = np.array(tree.encode(row), float)
    checks.shape("row", origin.shape, (tree.n_features,))
    question = _Question(tree, _box(tree, low, high), checks.finite("row", origin))
    wanted = _wanted(tree, output)
    found = question.row_with(wanted, objective=None)
    if found is None:
        return None
    return origin if found.value == 0 and question.has(tree.predict(origin), wanted) else found.row


class _Question:
    """A *choice* is a class or a discrete action. A classifier makes one, and other trees one for each output."""

    def __init__(self, tree: Tree, box: np.ndarray, origin: np.ndarray | None = None) -> None:
        if tree.masked:
            warn_user("the answer holds where the mask allows every action: another mask may force any action")
        self.tree = tree
        self.map = tree.output_map
        self.kind = self.map and self.map.kind
        self.search = Search(tree, box, origin)
        leaves = [node_regions(tree, part)[len(tree.left) :] for part in self.search.boxes]
        self.regions = [(leaf, region) for regions in leaves for leaf, region in enumerate(regions)]
        self.functions = leaf_functions(tree)
        self.one = np.eye(1, tree.n_features + 1, tree.n_features)[0]  # as an affine function

        unbounded = np.multiply.outer([-np.inf, np.inf], np.ones_like(tree.leaf_bias))
        self.bounds = unbounded if tree.leaf_bounds is None else tree.leaf_bounds
        if self.kind == "clip":  # two clips in a row are one
            self.bounds = self.bounds.clip(self.map.low, self.map.high)
        self.constant_outputs = None if tree.leaf_weight is not None else self.mapped(tree.leaf_bias.clip(*self.bounds))

    def mapped(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return values if self.map is None else np.asarray(self.map(values))

    def extreme(self, output: int, sign: int) -> Found:
        """The highest value of an output if `sign` is 1, and the lowest if it is -1."""
        if self.constant_outputs is not None:
            heights = sign * self.constant_outputs[:, output]
            cells = [Cell(region, leaf, np.append(0 * self.one[1:], heights[leaf])) for leaf, region in self.regions]
            value, row = self._highest(cells)
            return Found(sign * value, row)
        if self.kind == "argmax":
            return self._first_reached(output, option_groups(self.map)[output][1][::-sign])
        if self.kind == "log_softmax":  # of two classes, it rises with the lead of this one's value over the other's
            lead, row = self._highest(list(self._linear_cells({output: sign, 1 - output: -sign})))
            return Found(-np.logaddexp(0, -sign * lead), row)

        value, row = self._highest(list(self._linear_cells({output: sign})))  # every other map rises with the value
        value = self.mapped(np.full(self.tree.n_outputs, sign * value))[output]
        if self.map is not None and self.map.rounded and np.isfinite(value):  # a bound of 2.5 may or may not be reached
            return self._first_reached(output, [value + sign, value, value - sign])
        return Found(value, row)

    def _highest(self, cells: list[Cell]) -> Found:
        found = self.search.best(cells, lambda rows, leaf: self.tree.leaf_index(rows) == leaf)
        if found is None:
            raise ArithmeticError(_NO_LEAF)
        return found

    def _first_reached(self, choice: int, options: Sequence[float]) -> Found:
        for option in options:
            if (found := self.row_with({choice: option}, objective=0 * self.one)) is not None:
                return Found(option, found.row)
        raise ArithmeticError(_NO_LEAF)

    def _linear_cells(self, signs: dict[int, int]) -> Iterator[Cell]:
        """The cells for a sum of some of a leaf's values, each with its sign, after they are clipped to the bounds."""
        for leaf, region in self.regions:
            for pieces in product(*(self._pieces(leaf, value, sign) for value, sign in signs.items())):
                functions, rows = zip(*pieces, strict=True)
                yield Cell(region.cut(np.vstack(rows)), leaf, np.sum(functions, axis=0))

    def _pieces(self, leaf: int, value: int, sign: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Affine functions, each with the rows within which it is at most sign * the clipped value. One is equal."""
        function = sign * self.functions[leaf, value]
        floor, ceiling = np.sort(sign * self.bounds[:, leaf, value])
        anywhere = np.zeros((0, len(function)))
        pieces = [(floor * self.one, anywhere)] if floor > -np.inf else []
        if ceiling == np.inf:
            return [*pieces, (function, anywhere)]
        excess = (function - ceiling * self.one)[None]
        return [*pieces, (function, excess), (ceiling * self.one, -excess)]

    def row_with(self, wanted: dict[int, float], objective: np.ndarray | None) -> Found | None:
        """The best row that gets the `wanted` option of each of these choices."""
        cells = [
            Cell(part, leaf, objective) for leaf, region in self.regions for part in self._parts(leaf, region, wanted)
        ]
        return self.search.best(cells, lambda rows, _: self.has(self.tree.predict(rows), wanted))

    def has(self, outputs: np.ndarray, wanted: dict[int, float]) -> np.ndarray:
        """(..., outputs) → (...,)"""
        choices = outputs
        if self.kind in ("log_softmax", "sigmoid"):
            choices = outputs >= 0.5 if self.kind == "sigmoid" else outputs.argmax(axis=-1, keepdims=True)
        is_wanted = (choices[..., list(wanted)] == list(wanted.values())).all(axis=-1)
        return np.asarray(is_wanted & ~np.isnan(outputs).any(axis=-1))

    def _parts(self, leaf: int, region: Polytope, wanted: dict[int, float]) -> list[Polytope]:
        """Together, they are where this leaf gives the wanted options."""
        if self.constant_outputs is not None:
            return [region] if self.has(self.constant_outputs[leaf], wanted) else []
        cases = self._wins if self.kind in ("argmax", "log_softmax") else self._rounds_to
        parts = [region]
        for choice, option in wanted.items():
            parts = [part.cut(*rows) for part in parts for rows in cases(leaf, choice, option)]
        return parts

    def _wins(self, leaf: int, choice: int, option: float) -> Iterator[_Rows]:
        """Where the option's clipped value is the first largest of its group."""
        values, options = _groups(self.tree)[choice]
        functions = self.functions[leaf, values]
        floors, ceilings = self.bounds[:, leaf, values]
        own = options.index(int(option))
        rivals = np.arange(len(options)) != own
        wins_ties = np.arange(len(options)) < own

        def beats(score: np.ndarray, by_ceiling: np.ndarray) -> _Rows:
            """A score beats a rival if it beats its floor, and either its ceiling or its unclipped value."""
            tops = np.where(by_ceiling[:, None], np.outer(np.where(by_ceiling, ceilings, 0), self.one), functions)
            has_floor = rivals & (floors > -np.inf)
            rows = np.vstack([tops[rivals], np.outer(floors[has_floor], self.one)]) - score
            return rows, np.append(wins_ties[rivals], wins_ties[has_floor])

        def bound_beats(bound: float) -> _Rows:
            return beats(bound * self.one, np.where(wins_ties, bound > ceilings, bound >= ceilings))

        # Its floor is enough to win; or else both its value and its ceiling must be. The value beats the n lowest
        # ceilings of the rivals, for some n.
        if floors[own] > -np.inf:
            yield bound_beats(floors[own])
        place = np.lexsort((wins_ties, ceilings, ~rivals)).argsort()
        for n in range(np.count_nonzero(rivals & (ceilings < np.inf) & (ceilings <= ceilings[own])) + 1):
            rows, strict = beats(functions[own], place < n)
            if ceilings[own] < np.inf:
                more_rows, more_strict = bound_beats(ceilings[own])
                rows, strict = np.vstack([rows, more_rows]), np.append(strict, more_strict)
            yield rows, strict

    def _rounds_to(self, leaf: int, output: int, option: float) -> Iterator[_Rows]:
        """Where the value lies from one edge up to, but not at, the next."""
        edges = option + np.array([-0.5, 0.5])
        if self.kind != "clip":
            low, high = (0, 1) if self.kind == "sigmoid" else (self.map.low[output], self.map.high[output])
            with np.errstate(divide="ignore"):  # the sigmoid has the same middle as tanh, and that is its only edge
                edges = np.arctanh(np.clip(2 * (edges - low) / (high - low) - 1, -1, 1))
        floor, ceiling = self.bounds[:, leaf, output]
        if edges[0] < edges[1] and edges[0] <= ceiling and floor < edges[1]:
            matters = np.array([floor < edges[0], edges[1] <= ceiling]) & np.isfinite(edges)
            rows = self.functions[leaf, output] - np.outer(edges[matters], self.one)
            yield rows * np.array([[-1], [1]])[matters], np.array([False, True])[matters]


def _groups(tree: Tree) -> list[tuple[slice, range]]:
    """For each choice of the largest value: which values compete, and the numbers of their options."""
    if tree.output_map is not None and tree.output_map.kind == "log_softmax":
        return [(slice(None), range(tree.n_outputs))]
    return [] if tree.output_map is None else option_groups(tree.output_map)


def _wanted(tree: Tree, output: Any) -> dict[int, float]:
    """The argument `output` as the number of an option, for each choice that it names."""
    n_choices = len(_groups(tree)) or tree.n_outputs
    entries = output.tolist() if hasattr(output, "tolist") else output
    if isinstance(entries, Mapping) and n_choices == tree.n_outputs:
        entries = _in_order("output", entries, tree.output_names or ())
    entries = entries if isinstance(entries, list | tuple) else [entries]
    if len(entries) != n_choices or all(entry is None for entry in entries):
        accepted = "a class or an action" if n_choices == 1 else f"{n_choices} entries, of which some may be None"
        raise ValueError(f"output must be {accepted}, got {reprlib.repr(output)}")
    return {choice: _option(tree, choice, entry) for choice, entry in enumerate(entries) if entry is not None}


def _option(tree: Tree, choice: int, entry: Any) -> float:
    mapping = tree.output_map
    if groups := _groups(tree):
        values, options = groups[choice]
        names = (tree.class_names or (mapping.kind == "log_softmax" and tree.output_names) or ())[values]
        if isinstance(entry, str) and names:
            return options[names.index(checks.choice("output", str(entry), names))]
        return checks.integer("output", checks.whole(entry), options[0], options[-1])
    if mapping is not None and mapping.kind == "sigmoid":
        return checks.integer("output", checks.whole(entry), 0, 1)
    if mapping is not None and mapping.rounded:
        return checks.integer("output", checks.whole(entry), mapping.low[choice], mapping.high[choice])
    if tree.leaf_weight is None:
        return float(checks.vector("output", entry, 1)[0])
    raise ValueError(
        f"output must be a class or a discrete action, got {reprlib.repr(entry)} for a tree whose outputs are "
        "continuous: ask output_range how far they go"
    )


def _names(tree: Tree) -> Sequence[str]:
    return tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]


def _row_by_name(tree: Tree, row: Mapping[str, Any]) -> list[Any]:
    """From a dict with a number for each feature, or a categorical column's level in place of its features."""
    levels = tree.feature_levels or [None] * tree.n_features
    values = []
    for name, pair in zip(_names(tree), levels, strict=True):
        if name in row:
            values.append(row[name])
        elif pair and pair[0] in row:
            options = [other[1] for other in levels if other and other[0] == pair[0]]
            values.append(float(checks.choice(f"row[{pair[0]!r}]", str(row[pair[0]]), options) == pair[1]))
        else:
            raise ValueError(f"row must have the key {pair[0] if pair else name!r}, got {reprlib.repr(row)}")
    return values


def _box(tree: Tree, low: Any, high: Any) -> np.ndarray:
    """(2, features) from the arguments `low` and `high`, and from `feature_bounds` where they say nothing."""
    names = _names(tree)
    sides = []
    for name, side in [("low", low), ("high", high)]:
        if isinstance(side, Mapping) or (hasattr(side, "keys") and all(isinstance(key, str) for key in dict(side))):
            side = _in_order(name, dict(side), names)
        sides.append(checks.vector(name, side, tree.n_features, missing=np.nan))
    box = np.where(np.isnan(sides), bounds_of(tree), sides)
    hint = "" if tree.feature_bounds is None else ", whose omitted bounds are its feature_bounds,"
    for name, pair in zip(names, box.T, strict=True):
        checks.interval(f"the box's feature {name!r}{hint}", pair[:1], pair[1:])
    return box


def _in_order(argument: str, by_name: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """The entry of each of `names`, or None."""
    for key in by_name:
        if key not in names:
            raise ValueError(f"each key of {argument} must be one of {reprlib.repr(list(names))}, got {key!r}")
    return [by_name.get(name) for name in names]
