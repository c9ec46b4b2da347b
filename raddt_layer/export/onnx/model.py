"""A tree as an ONNX graph of standard operators."""

import json
import os
from typing import Any

import numpy as np

from ... import checks, storage
from ...frozen.columns import table_of
from ...frozen.output_map import OutputMap, option_groups
from ...frozen.tree import FrozenTree, check_frozen
from ..inputs import Input, codes_by_text, feature_of_code, inputs_of, warn_if_masked
from ..precision import narrow, numbers_of, real_type, warn_if_too_coarse

# Old enough for any runtime since 2022. The domain ai.onnx.ml has the one operator that reads strings.
_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 17, _ML_DOMAIN: 2}
_IR_VERSION = 8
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
        path: the file to write.
        dtype: "float32" or "float64".
        x: sample rows, to judge whether float32 is precise enough. If it is not, there is a warning.
        inputs: "features" for the one input `x` (rows, features). "columns" for one input (rows,) per raw column, by
            its name: strings for categories, with "" for a gap, and else numbers of `dtype`, with NaN for a gap.
            If a column has the name of an output, that output gets a trailing underscore.
    """
    tree = check_frozen(frozen)
    by_column = checks.choice("inputs", inputs, ("features", "columns")) == "columns"
    onnx, real = checks.import_extra("onnx", "onnx"), real_type(dtype)
    columns = inputs_of(tree, group_levels=False) if by_column else []
    graph = _Graph(onnx, real, {own.name for own in columns})
    if by_column:
        given = [graph.declared(own.name, object if own.kind in ("category", "ordered") else real) for own in columns]
        features = graph.op("Concat", *(part for own in columns for part in _features_of(graph, own)), axis=1)
    else:
        given, features = [graph.declared("x", real, tree.n_features)], "x"
    y, leaf = _predict(graph, tree, features)
    warn_if_too_coarse(tree, real, x)
    warn_if_masked(tree, "ONNX")
    results = [graph.declared(y, real, tree.n_outputs), graph.declared(leaf, np.int64)]
    domains = sorted({node.domain for node in graph.nodes})
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "tree", given, results, graph.constants),
        opset_imports=[onnx.helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains],
        ir_version=_IR_VERSION,
        producer_name="raddt-layer",
    )
    names = {key: getattr(tree, key) for key in ("feature_names", "output_names", "class_names")}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    storage.write_atomically(path, model.SerializeToString())


class _Graph:
    """Collects operators and constants. A tensor is known by its name, which the method that adds it returns."""

    def __init__(self, onnx: Any, real: type[np.floating[Any]], input_names: set[str]) -> None:
        if "" in input_names:
            raise ValueError("ONNX cannot name an input '': rename that column, or use inputs='features'")
        self.onnx, self.real, self._input_names = onnx, real, input_names
        self.real_code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _unused(self, name: str) -> str:
        """The inputs bear the user's names, so all other tensors give way."""
        return self._unused(f"{name}_") if name in self._input_names else name

    def declared(self, name: str, dtype: Any, *shape: int) -> Any:
        """An input or an output, with this shape for each row."""
        code = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, code, ["rows", *shape])

    def constant(self, values: Any) -> str:
        """Integers become int64, and all other numbers the graph's reals."""
        is_whole = np.asarray(values).dtype.kind == "i"
        array = np.asarray(values, np.int64) if is_whole else narrow("a constant", values, self.real)
        self.constants.append(self.onnx.numpy_helper.from_array(array, self._unused(f"c{len(self.constants)}")))
        return self.constants[-1].name

    def op(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Each input is a tensor or a constant's numbers."""
        tensors = [own if isinstance(own, str) else self.constant(own) for own in inputs]
        name = self._unused(output or f"v{len(self.nodes)}")
        self.nodes.append(self.onnx.helper.make_node(operator, tensors, [name], **attributes))
        return name

    def total(self, values: str, axis: int) -> str:
        return self.op("ReduceSum", values, [axis], keepdims=0)

    def clip(self, values: str, low: Any, high: Any) -> str:
        return self.op("Min", self.op("Max", values, low), high)

    def nan_unless_finite(self, values: str) -> str:
        """(rows,) 0 for a row of finite values. Infinity minus itself is NaN."""
        return self.total(self.op("Sub", values, values), axis=1)


def _features_of(graph: _Graph, own: Input) -> list[str]:
    """Tensors (rows, some of its features), from the input (rows,) of its name."""
    op, column = graph.op, own.column
    if column is None:
        return [op("Unsqueeze", own.name, [1])]
    if not column.is_categorical:
        values = op("Unsqueeze", own.name, [1])
        is_gap = op("IsNaN", values)
        filled = op("Where", is_gap, narrow(f"the fill of column {own.name!r}", own.fill, graph.real), values)
        return [filled, op("Cast", is_gap, to=graph.real_code)] if column.marks_gaps else [filled]
    other = len(column.categories)
    codes = dict.fromkeys(_GAP_TEXTS, other + 1) | codes_by_text(column)
    table: Any = {"keys_strings": list(codes), "values_int64s": list(codes.values()), "default_int64": other}
    code = op("LabelEncoder", own.name, domain=_ML_DOMAIN, **table)
    if column.kind == "ordered":
        return [op("Gather", table_of(column), code)]
    # By a comparison, since a table of these features would grow with the square of the categories.
    feature = op("Unsqueeze", op("Gather", feature_of_code(column), code), [1])
    return [op("Cast", op("Equal", feature, np.arange(len(own.features))), to=graph.real_code)]


def _predict(graph: _Graph, tree: FrozenTree, x: str) -> tuple[str, str]:
    """The outputs (rows, outputs) and the leaves (rows,), by the steps of `FrozenTree.predict`.

    A graph cannot stop early for one row. So `invalid` (rows,) is carried along, and added to the outputs at the end:
    it is NaN for a row that is not finite or whose sums overflowed, and else 0.
    """
    op, numbers = graph.op, numbers_of(tree, graph.real)
    invalid = graph.nan_unless_finite(x)
    if "input_low" in numbers:
        x = graph.clip(x, numbers["input_low"], numbers["input_high"])

    # All rows go down one level at a time, and wait once they are at a leaf.
    leaf = node = op("Expand", 0, op("Shape", invalid))
    if tree.depth:
        parts = (numbers["split_weight"], numbers["threshold"], tree.left, tree.right, len(tree.left) - 1)
        weight, threshold, left, right, last_split = map(graph.constant, parts)
        for _ in range(tree.depth):
            at_leaf = op("Greater", node, last_split)
            split = op("Min", node, last_split)  # a waiting row needs some valid index; its result is ignored
            sums = graph.total(op("Mul", op("Gather", weight, split), x), axis=1)
            goes_right = op("Greater", sums, op("Gather", threshold, split))
            invalid = op("Where", at_leaf, invalid, op("Add", invalid, op("Sub", sums, sums)))
            child = op("Where", goes_right, op("Gather", right, split), op("Gather", left, split))
            node = op("Where", at_leaf, node, child)
        leaf = op("Sub", node, len(tree.left))

    values = op("Gather", numbers["bias"], leaf)
    if "leaf_weight" in numbers:
        terms = op("Mul", op("Gather", numbers["leaf_weight"], leaf), op("Unsqueeze", x, [1]))
        values = op("Add", values, graph.total(terms, axis=2))
        invalid = op("Add", invalid, graph.nan_unless_finite(values))
    if "leaf_low" in numbers:
        values = graph.clip(values, op("Gather", numbers["leaf_low"], leaf), op("Gather", numbers["leaf_high"], leaf))
    if tree.output_map is not None:
        values = _mapped(graph, tree.output_map, values)
        if tree.output_map.kind == "exp":  # the one map that can overflow
            invalid = op("Add", invalid, graph.nan_unless_finite(values))
    if "output_low" in numbers:
        values = graph.clip(values, numbers["output_low"], numbers["output_high"])
    y = op("Add", values, op("Unsqueeze", invalid, [1]), output="y")
    return y, op("Where", op("IsNaN", invalid), -1, leaf, output="leaf")


def _mapped(graph: _Graph, mapping: OutputMap, values: str) -> str:
    """All of the output map but its clip."""
    op = graph.op
    if mapping.groups:
        groups = [op("Slice", values, [own.start], [own.stop], [1]) for own, _ in option_groups(mapping)]
        picks = op("Concat", *(op("ArgMax", scores, axis=1, keepdims=1) for scores in groups), axis=1)
        return op("Cast", op("Add", picks, mapping.offsets), to=graph.real_code)
    if mapping.low is None:
        return op({"log_softmax": "LogSoftmax", "sigmoid": "Sigmoid", "exp": "Exp"}[mapping.kind], values)
    if mapping.kind == "tanh":
        low, high = np.array([mapping.low, mapping.high])
        values = op("Add", op("Mul", op("Tanh", values), (high - low) / 2), (high + low) / 2)
    return op("Floor", op("Add", values, 0.5)) if mapping.rounded else values
