"""The steps of a SQL query that lead from a leaf's values to the result columns."""

import numpy as np

from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree, leaf_outputs
from . import sql_text as sql
from .names import output_names

_LARGEST_EXPONENT = 700.0  # exp of a little more overflows a double


def result_names(tree: FrozenTree, output: str) -> list[str]:
    return ["label"] if output == "label" else output_names(tree)


def constant_results(tree: FrozenTree, output: str) -> list[list[str]]:
    """For each result column, the literal of each constant leaf. The query then needs no EXP or LN."""
    outputs = leaf_outputs(tree, tree.leaf_bias, np.arange(tree.n_leaves))
    if output == "label":
        labels = _labels(tree)
        return [[labels[best] for best in outputs.argmax(axis=1)]]
    if output == "probability":
        outputs = np.exp(outputs)
    return [[sql.number(value) if np.isfinite(value) else "NULL" for value in column] for column in outputs.T]


def mapped_results(query: sql.Query, tree: FrozenTree, values: list[str], output: str) -> list[str]:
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
    if mapping.groups and mapping.offsets:
        return _argmax_by_group(values, mapping.groups, mapping.offsets)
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


def _argmax_by_group(values: list[str], groups: tuple[int, ...], offsets: tuple[int, ...]) -> list[str]:
    results = []
    start = 0
    for size, offset in zip(groups, offsets, strict=True):
        actions = [sql.number(offset + option) for option in range(size)]
        results.append(_at_largest(values[start : start + size], actions))
        start += size
    return results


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
