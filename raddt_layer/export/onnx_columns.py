"""A tree's input stage in an ONNX graph: from one input per raw column to the features."""

import numpy as np

from ..frozen.columns import Column, table_of
from ..frozen.tree import FrozenTree
from .input_stage import codes_by_text, columns_of, feature_of_code
from .onnx_builder import Graph

# A tensor of strings has no gaps. These stand for one: the empty text, and what `str` makes of Python's gaps.
_GAP_TEXTS = ("", "nan", "None", "<NA>")


def features(graph: Graph, tree: FrozenTree) -> str:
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
