"""A tree as one SQL query."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.output_map import option_groups
from ...frozen.tree import FrozenTree, check_frozen, constant_outputs
from ..inputs import inputs_of, warn_if_masked, with_unclipped
from ..names import is_linear, kind_of, output_names
from . import syntax as sql
from .inputs import Columns

_OUTPUTS = ("predict", "probability", "label")
# Before version 3.46, SQLite's parser holds 100 symbols, and each open CASE takes six. This leaves room for a long sum
# inside, and for the user's own query around ours.
_MAX_NESTING = 7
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
    if not (table_parts := _texts("table", table)):
        raise ValueError(f"table must be a name or a sequence of names, got {table!r}")
    query = sql.Query(table_parts, _texts("keep", keep))
    warn_if_masked(tree, "SQL")
    tree = with_unclipped(tree, [own.gap for own in inputs_of(tree) if own.gap is not None and own.kind != "ordered"])
    columns = Columns(query, tree, _names_in_table(tree, column_names))
    if is_linear(tree):
        results = _mapped_results(query, tree, _linear_values(query, tree, columns), output)
    else:
        results = _constant_results(query, tree, columns, output)
    names = ["label"] if output == "label" else output_names(tree)
    return query.finish(list(zip(names, results, strict=True)))


def _texts(name: str, value: Any) -> list[str]:
    texts = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"{name} must be a name or a sequence of names, got {value!r}")
    return texts


def _names_in_table(tree: FrozenTree, column_names: Mapping[str, str] | None) -> list[str]:
    """For each of the tree's columns. No table can hold two names that differ only in case."""
    own_names = [own.name for own in inputs_of(tree, group_levels=False)]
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
        if (key := sql.folded(name)) in seen:
            raise ValueError(
                f"SQL takes the columns {seen[key]!r} and {name!r} for the same one: rename one in the table, "
                f"and pass column_names={{{name!r}: 'its new name'}}"
            )
        seen[key] = name
    return names


def _routing(query: sql.Query, tree: FrozenTree, columns: Columns, results: list[str], alias: str = "") -> str:
    """The tree as nested CASEs, which give each row its leaf's result, and an invalid one NULL.

    Only the smaller side of a split opens a CASE of its own, and the larger goes on as further WHENs. So a tree nests
    at most log2(leaves) deep, however lopsided it is. If that is still too deep, a step stops at a split and gives its
    number as `alias`, below zero so that it is no leaf's. The next step goes on from there.
    """
    n_splits = len(tree.left)
    n_leaves = topology.sum_up(tree.children, np.ones(tree.n_leaves))
    unfinished = []

    def below(node: int, nesting: int, *first: tuple[str, str]) -> str:
        if node < n_splits and nesting == _MAX_NESTING:
            unfinished.append(node)
            return str(-1 - node)
        branches = list(first)
        while node < n_splits:
            split, (smaller, larger) = (tree.split_weight[node], tree.split_threshold[node]), tree.children[node]
            test = columns.test(*split, left=True)
            if n_leaves[smaller] > n_leaves[larger] or (n_leaves[smaller] == n_leaves[larger] and " NOT IN " in test):
                test, smaller, larger = columns.test(*split, left=False), larger, smaller
            branches.append((test, below(smaller, nesting + 1)))
            node = larger
        return sql.case(branches, results[node - n_splits])

    expression = below(0, 0, (f"{columns.is_invalid} = 1", "NULL"))
    while unfinished:
        query.step("upper_splits", {alias: expression}, columns.aliases)
        splits, unfinished = unfinished, []
        expression = sql.case([(str(-1 - split), below(split, 1)) for split in splits], alias, subject=alias)
    return expression


def _find_leaves(query: sql.Query, tree: FrozenTree, columns: Columns, passed: list[str]) -> str:
    """Add the steps that find each row's leaf, as `leaf_index` counts them. Returns the alias of that column."""
    leaf = query.names.new("leaf")
    query.step("leaves", {leaf: _routing(query, tree, columns, list(map(str, range(tree.n_leaves))), leaf)}, passed)
    return leaf


def _by_leaf(leaf: str, results: list[str]) -> str:
    return sql.case([(str(index), result) for index, result in enumerate(results)], subject=leaf)


def _constant_results(query: sql.Query, tree: FrozenTree, columns: Columns, output: str) -> list[str]:
    """Literals, so the query needs no EXP or LN. One result is the tree itself; several share the step of the leaf."""
    outputs = constant_outputs(tree)
    numbers = np.exp(outputs) if output == "probability" else outputs
    results = [[sql.number(value) if np.isfinite(value) else "NULL" for value in own] for own in numbers.T]
    if output == "label":
        results = [np.array(_labels(tree), object)[outputs.argmax(axis=1)].tolist()]
    if len(results) == 1 and tree.n_leaves <= 2**_MAX_NESTING:
        return [_routing(query, tree, columns, results[0])]
    leaf = _find_leaves(query, tree, columns, passed=[])
    return [_by_leaf(leaf, literals) for literals in results]


def _linear_values(query: sql.Query, tree: FrozenTree, columns: Columns) -> list[str]:
    """Add the steps that give the values of each row's leaf, within `leaf_bounds`. Returns their aliases."""
    assert tree.leaf_weight is not None
    leaf = _find_leaves(query, tree, columns, passed=columns.aliases)
    sums, bounded = {}, {}
    for value in range(tree.leaf_bias.shape[1]):
        alias = query.names.new(f"value{value}")
        sums[alias] = _by_leaf(leaf, list(map(columns.total, tree.leaf_weight[:, value], tree.leaf_bias[:, value])))
        if tree.leaf_bounds is not None:
            bounded[alias] = _by_leaf(leaf, [sql.clipped(alias, *ends) for ends in tree.leaf_bounds[:, :, value].T])
    query.step("leaf_values", sums, [leaf])
    if bounded:
        query.step("bounded", bounded)
    return list(sums)


def _mapped_results(query: sql.Query, tree: FrozenTree, values: list[str], output: str) -> list[str]:
    """The result columns, from the columns `values` of the query's last step. NULL stays NULL."""
    mapping = tree.output_map
    if mapping is None:
        return values
    if output == "label":
        return [_at_largest(values, _labels(tree))]
    if mapping.kind == "log_softmax":  # the largest value is taken off first, so that no EXP overflows
        largest, log_total = query.names.new("largest"), query.names.new("log_total")
        query.step("with_largest", {largest: _at_largest(values, values)}, values)
        total = sql.chain("+", [f"EXP({value} - {largest})" for value in values])
        query.step("with_total", {log_total: f"LN({total})"}, [*values, largest])
        logs = [f"{value} - {largest} - {log_total}" for value in values]
        return [f"EXP({log})" for log in logs] if output == "probability" else logs
    if mapping.kind == "exp":
        return [f"EXP({value})" for value in values]
    if mapping.kind == "sigmoid":
        return [f"1e0 / (1e0 + EXP(-{sql.clipped(value, -_LARGEST_EXPONENT, np.inf)}))" for value in values]
    if mapping.groups:
        return [_at_largest(values[group], list(map(sql.number, options))) for group, options in option_groups(mapping)]
    results = []
    for value, low, high in zip(values, mapping.low or (), mapping.high or (), strict=True):
        if mapping.kind == "tanh":
            value = f"({sql.number(low)} + (TANH({value}) + 1e0) / 2e0 * {sql.number(high - low)})"
        if mapping.rounded:
            value = f"FLOOR({value} + 5e-1)"
        results.append(sql.clipped(value, low, high))
    return results


def _labels(tree: FrozenTree) -> list[str]:
    return [sql.text(name) for name in tree.class_names or output_names(tree)]


def _at_largest(values: list[str], results: list[str]) -> str:
    """The result that belongs to the first largest value: the first one that no later value exceeds."""
    branches = []
    for position, (value, result) in enumerate(zip(values, results, strict=True)):
        comparisons = [f"{value} >= {later}" for later in values[position + 1 :]]
        branches.append((sql.chain("AND", comparisons or [f"{value} IS NOT NULL"]), result))
    return sql.case(branches)
