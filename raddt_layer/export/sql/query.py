"""A tree as one SQL query."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import checks
from ...frozen.output_map import OutputMap, option_groups
from ...frozen.tree import FrozenTree, check_frozen, leaf_outputs
from ..input_stage import columns_of
from ..names import kind_of, output_names
from . import syntax as sql
from .inputs import Inputs, read_inputs
from .routing import Routing, find_leaves

_OUTPUTS = ("predict", "probability", "label")
# With no more weights than this, it costs little if an engine converts a cell again for each use.
_FEW_WEIGHTS = 50
_LARGEST_EXPONENT = 700.0  # exp of a little more overflows a double


def to_sql(
    frozen: FrozenTree,
    table: str | tuple[str, ...],
    *,
    keep: str | Sequence[str] = (),
    output: str = "predict",
    column_names: Mapping[str, str] | None = None,
) -> str:
    """One SELECT, for SQLite and DuckDB, with a row for each row of `table` and a column for each output, in order.

    It reads by name the raw columns that the tree uses, and computes in double precision. A gap is NULL or NaN. A
    category is found whatever collation the table gives its column, and also as a number or a boolean: 7.0 matches
    "007", and true matches "yes". Where the type has lost the category, the row's results are NULL: for a 7 that could
    be "07" or "007"; for a number, date or time with no sure match, if some category, such as "08:00", has digits but
    is no plain number; and for DuckDB's BLOB and JSON. A column of text avoids all this.

    A tree without `columns` reads all its features, and there a gap gives NULL, as it gives NaN in Python.

    A row's results are also NULL if a column of numbers holds an infinity, or in SQLite a text that is no number.
    DuckDB raises an error for such a text.

    Linear leaves with an output map may need EXP, LN or TANH, which SQLite has had since version 3.35.

    Args:
        frozen: the tree.
        table: the name of a table or a view; or its parts, such as ("sales", "customers"). Names are never read as SQL.
        keep: columns of the table, such as an id, to put before the outputs.
        output: "predict" for what `predict` gives. For a classifier that is log-probabilities, and there are also
            "probability", and "label" for one column with the name of the most probable class.
        column_names: from a column's name in the tree to its name in the table, where they differ. You need it if two
            names differ only in case, since no table can hold both.

    >>> import sqlite3
    >>> stump = FrozenTree.from_arrays([[1.0]], [40.0], [[10.0], [20.0]], feature_names=["age"])
    >>> database = sqlite3.connect(":memory:")
    >>> _ = database.execute("CREATE TABLE customers AS SELECT 7 AS id, 52 AS age")
    >>> database.execute(to_sql(stump, "customers", keep="id")).fetchall()
    [(7, 20.0)]
    >>> database.close()
    """
    tree = check_frozen(frozen)
    checks.choice("output", output, _OUTPUTS)
    if output != "predict" and kind_of(tree) != "log_softmax":
        raise ValueError(f"output={output!r} is for a classifier, and this tree is none: use output='predict'")
    table_parts = _texts("table", table)
    if not table_parts:
        raise ValueError(f"table must be a name or a sequence of names, got {table!r}")
    query = sql.Query(table_parts, _texts("keep", keep))
    n_leaf_weights = 0 if tree.leaf_weight is None else np.count_nonzero(tree.leaf_weight)
    n_weights = np.count_nonzero(tree.split_weight) + n_leaf_weights
    inputs = read_inputs(query, tree, _names_in_table(tree, column_names), once=bool(n_weights > _FEW_WEIGHTS))
    if n_leaf_weights:
        results = _mapped_results(query, tree, _linear_values(query, tree, inputs), output)
    else:
        results = _constant_results(query, tree, inputs, output)
    names = ["label"] if output == "label" else output_names(tree)
    return query.finish(list(zip(names, results, strict=True)))


def _texts(name: str, value: Any) -> list[str]:
    texts = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{name} must be a name or a sequence of names, got {value!r}")
    return texts


def _names_in_table(tree: FrozenTree, column_names: Mapping[str, str] | None) -> list[str]:
    """For each of the tree's columns. No table can hold two names that differ only in case."""
    own_names = [column.name for column in columns_of(tree)]
    given = {} if column_names is None else column_names
    if not isinstance(given, Mapping):
        raise TypeError(f"column_names must be a dict from the tree's names to the table's, got {given!r}")
    for own, name in given.items():
        checks.choice("each key of column_names", own, own_names)
        if not isinstance(name, str):
            raise ValueError(f"each value of column_names must be a name, got {name!r}")
    names = [given.get(own, own) for own in own_names]
    seen: dict[bytes, str] = {}
    for name in names:
        key = sql.folded(name)
        if key in seen:
            raise ValueError(
                f"SQL takes the columns {seen[key]!r} and {name!r} for the same one: rename one in the table, "
                f"and pass column_names={{{name!r}: 'its new name'}}"
            )
        seen[key] = name
    return names


def _constant_results(query: sql.Query, tree: FrozenTree, inputs: Inputs, output: str) -> list[str]:
    """One result column is the tree itself as a CASE. Several share a step that finds the leaf."""
    columns = _leaf_literals(tree, output)
    if len(columns) == 1 and Routing.fits_one_step(tree):
        return [Routing(tree, inputs, columns[0]).from_root()]
    leaf = find_leaves(query, tree, inputs, keep_inputs=False)
    return [_by_leaf(leaf, literals) for literals in columns]


def _linear_values(query: sql.Query, tree: FrozenTree, inputs: Inputs) -> list[str]:
    """Add the steps that give the values of each row's leaf, within `leaf_bounds`. Returns their aliases."""
    assert tree.leaf_weight is not None
    leaf = find_leaves(query, tree, inputs, keep_inputs=True)
    sums = {}
    bounded = {}
    for value in range(tree.leaf_bias.shape[1]):
        alias = query.names.new(f"value{value}")
        models = zip(tree.leaf_weight[:, value], tree.leaf_bias[:, value], strict=True)
        sums[alias] = _by_leaf(leaf, [inputs.total(weight, bias) for weight, bias in models])
        if tree.leaf_bounds is not None:
            bounds = tree.leaf_bounds[:, :, value].T
            bounded[alias] = _by_leaf(leaf, [sql.clipped(alias, low, high) for low, high in bounds])
    query.step("leaf_values", {leaf: leaf} | sums, once=True)
    if bounded:
        query.step("bounded", bounded, once=True)
    return list(sums)


def _by_leaf(leaf: str, results: list[str]) -> str:
    return sql.case([(str(index), result) for index, result in enumerate(results)], subject=leaf)


def _leaf_literals(tree: FrozenTree, output: str) -> list[list[str]]:
    """For each result column, the literal of each constant leaf. The query then needs no EXP or LN."""
    outputs = leaf_outputs(tree, tree.leaf_bias, np.arange(tree.n_leaves))
    if output == "label":
        labels = _labels(tree)
        return [[labels[best] for best in outputs.argmax(axis=1)]]
    if output == "probability":
        outputs = np.exp(outputs)
    return [[sql.number(value) if np.isfinite(value) else "NULL" for value in column] for column in outputs.T]


def _mapped_results(query: sql.Query, tree: FrozenTree, values: list[str], output: str) -> list[str]:
    """The result columns, from the columns `values` of the query's last step. NULL stays NULL."""
    mapping = tree.output_map
    if mapping is None:
        return values
    if output == "label":
        return [_at_largest(values, _labels(tree))]
    if mapping.kind == "log_softmax":
        logs = _log_softmax(query, values)
        return [f"EXP({log})" for log in logs] if output == "probability" else logs
    if mapping.kind == "exp":
        return [f"EXP({value})" for value in values]
    if mapping.kind == "sigmoid":
        return [f"1e0 / (1e0 + EXP(-{sql.clipped(value, -_LARGEST_EXPONENT, np.inf)}))" for value in values]
    if mapping.groups:
        return [_at_largest(values[group], list(map(sql.number, options))) for group, options in option_groups(mapping)]
    return _within_bounds(mapping, values)


def _labels(tree: FrozenTree) -> list[str]:
    return [sql.text(name) for name in tree.class_names or output_names(tree)]


def _at_largest(values: list[str], results: list[str]) -> str:
    """The result that belongs to the first largest value: the first one that no later value exceeds."""
    branches = []
    for position, (value, result) in enumerate(zip(values, results, strict=True)):
        comparisons = [f"{value} >= {later}" for later in values[position + 1 :]]
        branches.append((sql.chain("AND", comparisons or [f"{value} IS NOT NULL"]), result))
    return sql.case(branches)


def _log_softmax(query: sql.Query, values: list[str]) -> list[str]:
    """The largest value is taken off first, so that no EXP overflows."""
    largest = query.names.new("largest")
    query.step("with_largest", sql.unchanged(values) | {largest: _at_largest(values, values)}, once=True)
    log_total = query.names.new("log_total")
    total = sql.chain("+", [f"EXP({value} - {largest})" for value in values])
    query.step("with_total", sql.unchanged([*values, largest]) | {log_total: f"LN({total})"}, once=True)
    return [f"{value} - {largest} - {log_total}" for value in values]


def _within_bounds(mapping: OutputMap, values: list[str]) -> list[str]:
    """The maps clip and tanh."""
    results = []
    for value, low, high in zip(values, mapping.low or (), mapping.high or (), strict=True):
        if mapping.kind == "tanh":
            value = f"({sql.number(low)} + (TANH({value}) + 1e0) / 2e0 * {sql.number(high - low)})"
        if mapping.rounded:
            value = f"FLOOR({value} + 5e-1)"
        results.append(sql.clipped(value, low, high))
    return results
