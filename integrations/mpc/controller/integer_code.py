"""A law in 16-bit integers: its numbers, the steps of templates/integer_law.c in NumPy, and that file's values."""

from typing import Any

import numpy as np

from raddt_layer import FrozenTree, OutputMap, checks
from raddt_layer.export.c import fixed_point
from raddt_layer.export.c.fixed_point import LIMIT, Error, Scale
from raddt_layer.export.c.integer_tree import IntegerTree
from raddt_layer.export.c.tree import integer_file
from raddt_layer.export.c.writer import nbytes, quoted
from raddt_layer.export.inputs import sample_rows

from ..loop.loop import OUTSIDE_DOMAIN
from .law import Law

_RADIUS = 2**12  # the guard's, in counts. Its entries are clipped at twice that, so their squares cannot overflow


class IntegerLaw:
    """The law, scaled for the user's states `x`. A previous input is counted as the input is, so it can be fed back."""

    def __init__(self, law: Law, x: Any) -> None:
        _check_parts(law)
        self.law, safeguards = law, law.safeguards
        self.rows = rows = sample_rows(law.trees[0], checks.states(fixed_point.required(x), law.state_names))
        states, inputs, values = _scales(law, rows)
        self.states, self.inputs = states, inputs
        tables = self.tables = {"domain": states.encode(safeguards.domain)}
        if safeguards.u_values is None:
            tables["u_bounds"] = inputs.inward(safeguards.u_bounds).clip(-LIMIT, LIMIT)
        else:
            tables["u_values"] = inputs.encode(safeguards.u_values)
        if safeguards.du_bounds is not None:
            tables["du_bounds"] = inputs._replace(offset=np.zeros_like(inputs.offset)).inward(safeguards.du_bounds)

        self.trees = []  # they clip their values to the inputs' bounds, which changes no input
        for tree, own in zip(law.trees, law.value_slices, strict=True):
            clipped = tree if safeguards.u_values is not None else _clipped(tree, safeguards.u_bounds[:, own])
            self.trees.append(IntegerTree(clipped, rows, states, values.take(own)))
        self.guard = []  # its shape and its gain, each as a tree of one linear leaf
        if safeguards.guard is not None:
            gain, shape = safeguards.guard
            inside = np.vstack([np.zeros_like(rows[:1]), rows[safeguards.guard.holds(rows)]])  # they are exact there
            entries = _clipped(_product(shape), np.repeat([[-2], [2]], len(shape), axis=1))
            self.guard.append(IntegerTree(entries, inside, states, Scale.uniform(_RADIUS, len(shape))))
            self.guard.append(IntegerTree(_clipped(_product(gain), safeguards.u_bounds), inside, states, inputs))

    def __call__(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs (rows, inputs) and statuses (rows,), for any int16 (rows, states)."""
        x = counts.astype(np.int64)
        outputs, statuses = zip(*(tree(x) for tree in self.trees), strict=True)
        value, status = np.hstack(outputs), np.max(statuses, axis=0)
        if self.guard:
            shape, gain = self.guard
            is_inside = (shape(x)[0] ** 2).sum(axis=1) <= _RADIUS**2
            linear, linear_status = gain(x)
            value, status = np.where(is_inside[:, None], linear, value), np.where(is_inside, linear_status, status)
        low, high = self.tables["domain"]
        status = np.where(status == 0, OUTSIDE_DOMAIN * ((x < low) | (x > high)).any(axis=1), status)
        if "u_values" in self.tables:
            return self.tables["u_values"][value.argmax(axis=1)], status
        if (first := self.law.safeguards.previous_input) is not None:
            previous = x[:, first : first + value.shape[1]]
            value = value.clip(previous + self.tables["du_bounds"][0], previous + self.tables["du_bounds"][1])
        return value.clip(*self.tables["u_bounds"]), status

    def error(self) -> Error:
        u, _ = self(self.states.encode(self.rows))
        is_moved = np.any([tree.moved_rows() for tree in self.trees], axis=0)
        return Error.of(self.law(self.rows), u, self.inputs, is_moved, chooses="u_values" in self.tables)


def template_values(law: Law, name: str, x: Any, check_precision: bool) -> dict[str, Any]:
    integers = IntegerLaw(law, x)
    error = integers.error()
    if check_precision:
        is_off = error.is_off
        error.check(lambda: np.sum([t.blame(is_off) for t in integers.trees], axis=0), law.state_names, law.input_names)
    words = [f"tree{j}" for j in range(len(law.trees))] + ["shape", "gain"][: len(integers.guard)]
    parts = zip(words, integers.trees + integers.guard, strict=True)
    given = fixed_point.self_test_counts(integers.states.encode(integers.rows))
    return {
        "states": _deviations(law.state_names, law.loop_design.augmented_op),
        "inputs": _deviations(law.input_names, law.loop_design.u_op),
        "state_scale": integers.states,
        "input_scale": integers.inputs,
        "limit": LIMIT,
        "error": error,
        "first_previous": law.safeguards.previous_input,
        "nbytes": nbytes(integers.tables) + sum(nbytes(tree.tables()) for tree in integers.trees + integers.guard),
        "trees": [integer_file("integer_tree.c", tree, f"{name}_{word}") for word, tree in parts],
        "law": law,
        "n_values": law.safeguards.n_values,
        "n_entries": integers.guard[0].tree.n_outputs if integers.guard else 0,
        "radius": _RADIUS,
        "tables": integers.tables,
        "test_tables": fixed_point.exact_test_tables(given, *integers(given)),
    }


def _deviations(names: tuple[str, ...], operating_point: np.ndarray) -> list[str]:
    pairs = zip(names, operating_point.tolist(), strict=True)
    return [f"{quoted(name)}, less its operating point {point!r}" if point else quoted(name) for name, point in pairs]


def _check_parts(law: Law) -> None:
    if law.safeguards.shield is not None:
        raise ValueError(
            "dtype='int16' cannot hold a controller with a shield, whose promise rests on the precision of float: "
            "use dtype='float', or distil with shield=False"
        )
    if not law.loop_design.reads_state:
        raise ValueError(
            "dtype='int16' cannot hold a controller with an estimator, whose filter would pile up the rounding of "
            "each step: use dtype='float'"
        )


def _scales(law: Law, rows: np.ndarray) -> tuple[Scale, Scale, Scale]:
    """Of the states, the inputs and the trees' values. Scores share one, so that they can be compared."""
    safeguards = law.safeguards
    states = Scale.around(rows, safeguards.domain)
    values = law.values(rows)
    if safeguards.u_values is not None:
        scores = Scale.around(values.reshape(-1, 1)).take(np.zeros(safeguards.n_values, int))
        return states, Scale.around(safeguards.u_values), scores
    used = np.vstack([values.clip(*safeguards.u_bounds), law(rows)])
    if not law.loop_design.has_previous_input:
        inputs = Scale.around(used, safeguards.u_bounds)
        return states, inputs, inputs
    previous = len(law.loop_design.state_names) + np.arange(safeguards.n_values)
    inputs = Scale.around(np.vstack([used, rows[:, previous]]), safeguards.u_bounds)
    states.scale[previous], states.offset[previous] = inputs
    return states, inputs, inputs


def _clipped(tree: FrozenTree, bounds: np.ndarray) -> FrozenTree:
    return tree.replace(output_map=OutputMap("clip", *bounds))


def _product(matrix: np.ndarray) -> FrozenTree:
    """The tree that gives `matrix @ x`."""
    return FrozenTree.from_arrays(matrix[:0], np.zeros(0), np.zeros((1, len(matrix))), matrix[None])
