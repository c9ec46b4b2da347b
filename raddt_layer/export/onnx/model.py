"""A tree as an ONNX graph of standard operators."""

import json
import os
from typing import Any

import numpy as np

from ... import checks, storage
from ...frozen.columns import Column, table_of
from ...frozen.output_map import OutputMap, option_groups
from ...frozen.tree import FrozenTree, check_frozen
from ..input_stage import codes_by_text, columns_of, feature_of_code
from ..precision import inward, real_type, warn_if_too_coarse
from .graph import Graph

# A tensor of strings has no gaps. These stand for one: the empty text, and what `str` makes of Python's gaps.
_GAP_TEXTS = ("", "nan", "None", "<NA>")


def to_onnx(
    frozen: FrozenTree,
    path: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    x: Any = None,
    inputs: str = "features",
) -> None:
    """Write a model with the outputs `y`, as from `predict`, and `leaf`.

    It takes any number of rows, at a cost in proportion to the depth. A row that is not finite gives NaN and -1. The
    graph has standard operators of opset 17, and the tree's names are in the model's metadata.

    With `inputs="columns"`, a category is passed as `str` writes it: "H", "3" or "3.0", "True". The texts "", "nan",
    "None" and "<NA>" are gaps, unless training saw that text as a category. Strings are read by `LabelEncoder`, of the
    standard domain `ai.onnx.ml`.

    Args:
        frozen: the tree.
        path: the file to write.
        dtype: "float32" or "float64".
        x: sample rows, to judge whether float32 is precise enough. If it is not, there is a warning.
        inputs: "features" for the one input `x` (rows, features). "columns" for one input (rows,) per raw column, by
            its name: strings for categories, with "" for a gap, and else numbers of `dtype`, with NaN for a gap.
            If a column has the name of an output, that output gets a trailing underscore.
    """
    tree = check_frozen(frozen)
    by_column = checks.choice("inputs", inputs, ("features", "columns")) == "columns"
    input_names = [column.name for column in columns_of(tree)] if by_column else ["x"]
    graph = Graph(checks.import_extra("onnx", "onnx"), real_type(dtype), input_names)
    features = _input_stage(graph, tree) if by_column else graph.declare_input("x", ["rows", tree.n_features])
    y, leaf = _predict(graph, tree, features)
    warn_if_too_coarse(tree, graph.real, x)
    graph.declare_output(y, "y", graph.real, ["rows", tree.n_outputs])
    graph.declare_output(leaf, "leaf", np.int64, ["rows"])
    names = {key: getattr(tree, key) for key in ("feature_names", "output_names", "class_names")}
    model = graph.model(metadata={key: json.dumps(value) for key, value in names.items() if value})
    storage.write_atomically(path, model.SerializeToString())


def _input_stage(graph: Graph, tree: FrozenTree) -> str:
    """Declare an input (rows,) for each column, and return the features (rows, features)."""
    parts = []
    for column in columns_of(tree):
        if not column.name:
            raise ValueError("ONNX cannot name an input '': rename that column, or use inputs='features'")
        graph.declare_input(column.name, ["rows"], is_text=column.is_categorical)
        if column.is_categorical:
            parts.append(_of_categories(graph, column))
        elif tree.columns is None:
            parts.append(graph.with_second_axis(column.name))
        else:
            parts += _of_numbers(graph, column)
    return graph.op("Concat", *parts, axis=1)


def _of_numbers(graph: Graph, column: Column) -> list[str]:
    """Each of its features, as (rows, 1)."""
    values = graph.with_second_axis(column.name)
    is_gap = graph.op("IsNaN", values)
    filled = graph.op("Where", is_gap, graph.reals(column.fill, f"the fill of column {column.name!r}"), values)
    return [filled, graph.op("Cast", is_gap, to=graph.real_code)] if column.marks_gaps else [filled]


def _of_categories(graph: Graph, column: Column) -> str:
    """(rows, its features), by way of the codes of `Column.codes`."""
    other = len(column.categories)
    codes = dict.fromkeys(_GAP_TEXTS, other + 1) | codes_by_text(column)
    code = graph.look_up(column.name, codes, default=other)
    if column.kind == "ordered":
        return graph.op("Gather", graph.reals(table_of(column)), code)
    # By a comparison, since a table of these features would grow with the square of the categories.
    feature = graph.with_second_axis(graph.op("Gather", graph.integers(feature_of_code(column)), code))
    is_feature = graph.op("Equal", feature, graph.integers(np.arange(len(column.feature_names))))
    return graph.op("Cast", is_feature, to=graph.real_code)


def _predict(graph: Graph, tree: FrozenTree, x: str) -> tuple[str, str]:
    """The outputs (rows, outputs) and the leaves (rows,), by the steps of `FrozenTree.predict`.

    A graph cannot stop early for one row. So `invalid` (rows,) is carried along, and added to the outputs at the end:
    it is NaN for a row that is not finite or whose sums overflowed, and else 0.
    """
    invalid = graph.total(graph.nan_unless_finite(x), axis=1)
    if tree.input_clip is not None:
        x = graph.clip(x, graph.bounds(tree.input_clip[0]), graph.bounds(tree.input_clip[1]))
    leaf, invalid = _route(graph, tree, x, invalid)
    values = graph.op("Gather", graph.reals(tree.leaf_bias, "leaf_bias"), leaf)
    if tree.leaf_weight is not None:
        weight = graph.op("Gather", graph.reals(tree.leaf_weight, "leaf_weight"), leaf)
        terms = graph.op("Mul", weight, graph.with_second_axis(x))  # (rows, values, features)
        values = graph.op("Add", values, graph.total(terms, axis=2))
        invalid = graph.op("Add", invalid, graph.total(graph.nan_unless_finite(values), axis=1))
    if tree.leaf_bounds is not None:
        low = graph.op("Gather", graph.bounds(tree.leaf_bounds[0]), leaf)
        high = graph.op("Gather", graph.bounds(tree.leaf_bounds[1]), leaf)
        values = graph.clip(values, low, high)
    if tree.output_map is not None:
        values = _map_outputs(graph, tree.output_map, values)
        if tree.output_map.kind == "exp":  # the one map that can overflow
            invalid = graph.op("Add", invalid, graph.total(graph.nan_unless_finite(values), axis=1))
    outputs = graph.op("Add", values, graph.with_second_axis(invalid))
    leaf = graph.op("Where", graph.op("IsNaN", invalid), graph.integers(-1), leaf)
    return outputs, leaf


def _route(graph: Graph, tree: FrozenTree, x: str, invalid: str) -> tuple[str, str]:
    """Each row's leaf, and the updated `invalid`. All rows go down one level at a time, and wait once at a leaf."""
    n_splits = len(tree.left)
    node = graph.op("Expand", graph.integers(0), graph.op("Shape", invalid))
    if n_splits == 0:
        return node, invalid
    weight = graph.reals(tree.split_weight, "split_weight")
    threshold = graph.reals(tree.split_threshold, "split_threshold")
    left = graph.integers(tree.left)
    right = graph.integers(tree.right)
    last_split = graph.integers(n_splits - 1)
    for _ in range(tree.depth):
        at_leaf = graph.op("Greater", node, last_split)
        split = graph.op("Min", node, last_split)  # a waiting row needs some valid index; its result is ignored
        sums = graph.total(graph.op("Mul", graph.op("Gather", weight, split), x), axis=1)
        goes_right = graph.op("Greater", sums, graph.op("Gather", threshold, split))
        invalid = graph.op("Where", at_leaf, invalid, graph.op("Add", invalid, graph.nan_unless_finite(sums)))
        child = graph.op("Where", goes_right, graph.op("Gather", right, split), graph.op("Gather", left, split))
        node = graph.op("Where", at_leaf, node, child)
    return graph.op("Sub", node, graph.integers(n_splits)), invalid


def _map_outputs(graph: Graph, output_map: OutputMap, values: str) -> str:
    if output_map.kind == "log_softmax":
        return graph.op("LogSoftmax", values, axis=1)
    if output_map.kind == "sigmoid":
        return graph.op("Sigmoid", values)
    if output_map.kind == "exp":
        return graph.op("Exp", values)
    if output_map.groups:
        return _argmax_by_group(graph, output_map, values)
    low = np.array(output_map.low)
    high = np.array(output_map.high)
    if output_map.kind == "tanh":
        stretched = graph.op("Mul", graph.op("Tanh", values), graph.reals((high - low) / 2))
        values = graph.op("Add", stretched, graph.reals((high + low) / 2))
    if output_map.rounded:
        values = graph.op("Floor", graph.op("Add", values, graph.reals(0.5)))
    return graph.clip(values, *map(graph.bounds, inward(low, high, graph.real)))


def _argmax_by_group(graph: Graph, output_map: OutputMap, values: str) -> str:
    second_axis = graph.integers([1])
    picks = []
    for group, _ in option_groups(output_map):
        scores = graph.op("Slice", values, graph.integers([group.start]), graph.integers([group.stop]), second_axis)
        picks.append(graph.op("ArgMax", scores, axis=1, keepdims=1))
    actions = graph.op("Add", graph.op("Concat", *picks, axis=1), graph.integers(output_map.offsets))
    return graph.op("Cast", actions, to=graph.real_code)
