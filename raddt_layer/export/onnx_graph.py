"""A tree as an ONNX graph of standard operators."""

import json
import os
from typing import Any

import numpy as np

from .. import checks, storage
from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree, check_frozen
from .precision import narrow, real_type, warn_if_too_coarse

# Old enough for any runtime since 2022.
_OPSET = 17
_IR_VERSION = 8


def to_onnx(frozen: FrozenTree, path: str | os.PathLike[str], *, dtype: Any = "float32", x: Any = None) -> None:
    """Write a model with the input `x` (rows, features) and the outputs `y`, as from `predict`, and `leaf`.

    It takes any number of rows, at a cost in proportion to the depth. A row that is not finite gives NaN and -1.

    Args:
        dtype: "float32" or "float64".
        x: sample rows, to judge whether float32 is precise enough. If it is not, there is a warning.
    """
    graph = _Graph(checks.import_extra("onnx", "onnx"), real_type(dtype))
    y, leaf = _predict(graph, check_frozen(frozen))
    warn_if_too_coarse(frozen, graph.real, x)
    graph.name_output(y, "y")
    graph.name_output(leaf, "leaf")
    storage.write_atomically(path, _model(graph, frozen).SerializeToString())


class _Graph:
    """Collects operators and constants. A tensor is known by its name, which the method that adds it returns."""

    def __init__(self, onnx: Any, real: type[np.floating[Any]]) -> None:
        self.onnx = onnx
        self.real = real
        self.real_code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def name_output(self, tensor: str, name: str) -> None:
        self.nodes.append(self.onnx.helper.make_node("Identity", [tensor], [name]))

    def reals(self, values: Any, name: str = "a constant") -> str:
        """`name` is for the error if they overflow."""
        return self._constant(narrow(name, values, self.real))

    def bounds(self, values: Any) -> str:
        return self._constant(narrow("a bound", values, self.real, bounds=True))

    def integers(self, values: Any) -> str:
        return self._constant(np.asarray(values, np.int64))

    def _constant(self, array: np.ndarray) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def total(self, values: str, axis: int) -> str:
        return self.op("ReduceSum", values, self.integers([axis]), keepdims=0)

    def clip(self, values: str, low: str, high: str) -> str:
        return self.op("Min", self.op("Max", values, low), high)

    def with_second_axis(self, values: str) -> str:
        return self.op("Unsqueeze", values, self.integers([1]))

    def nan_unless_finite(self, values: str) -> str:
        """0 for a finite value. Infinity minus itself is NaN."""
        return self.op("Sub", values, values)


def _model(graph: _Graph, tree: FrozenTree) -> Any:
    helper = graph.onnx.helper
    inputs = [helper.make_tensor_value_info("x", graph.real_code, ["rows", tree.n_features])]
    outputs = [
        helper.make_tensor_value_info("y", graph.real_code, ["rows", tree.n_outputs]),
        helper.make_tensor_value_info("leaf", graph.onnx.TensorProto.INT64, ["rows"]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "tree", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="raddt-layer",
    )
    names = {key: getattr(tree, key) for key in ("feature_names", "output_names", "class_names")}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    return model


def _predict(graph: _Graph, tree: FrozenTree) -> tuple[str, str]:
    """The outputs (rows, outputs) and the leaves (rows,), by the steps of `FrozenTree.predict`.

    A graph cannot stop early for one row. So `invalid` (rows,) is carried along, and added to the outputs at the end:
    it is NaN for a row that is not finite or whose sums overflowed, and else 0.
    """
    x = "x"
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


def _route(graph: _Graph, tree: FrozenTree, x: str, invalid: str) -> tuple[str, str]:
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


def _map_outputs(graph: _Graph, output_map: OutputMap, values: str) -> str:
    if output_map.kind == "log_softmax":
        return graph.op("LogSoftmax", values, axis=1)
    if output_map.kind == "sigmoid":
        return graph.op("Sigmoid", values)
    if output_map.kind == "exp":
        return graph.op("Exp", values)
    if output_map.groups and output_map.offsets:
        return _argmax_by_group(graph, values, output_map.groups, output_map.offsets)
    low = np.array(output_map.low)
    high = np.array(output_map.high)
    if output_map.kind == "tanh":
        stretched = graph.op("Mul", graph.op("Tanh", values), graph.reals((high - low) / 2))
        values = graph.op("Add", stretched, graph.reals((high + low) / 2))
    return graph.clip(values, graph.bounds(low), graph.bounds(high))


def _argmax_by_group(graph: _Graph, values: str, groups: tuple[int, ...], offsets: tuple[int, ...]) -> str:
    second_axis = graph.integers([1])
    picks = []
    start = 0
    for size in groups:
        scores = graph.op("Slice", values, graph.integers([start]), graph.integers([start + size]), second_axis)
        picks.append(graph.op("ArgMax", scores, axis=1, keepdims=1))
        start += size
    actions = graph.op("Add", graph.op("Concat", *picks, axis=1), graph.integers(offsets))
    return graph.op("Cast", actions, to=graph.real_code)
