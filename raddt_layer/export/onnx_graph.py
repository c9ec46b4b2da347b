"""A tree as an ONNX graph of standard operators."""

import json
import os
from typing import Any

import numpy as np

from .. import checks, storage
from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree, check_frozen
from .precision import narrow, real_type, warn_if_too_coarse

_OPSET, _IR_VERSION = 17, 8  # old enough for any runtime since 2022


def to_onnx(frozen: FrozenTree, path: str | os.PathLike[str], *, dtype: Any = "float32", x: Any = None) -> None:
    """Write a model with the input `x` (rows, features) and the outputs `y`, as from `predict`, and `leaf`.

    It takes any number of rows, at a cost in proportion to the depth. A row that is not finite gives NaN and -1.

    Args:
        dtype: "float32" or "float64".
        x: sample rows, to judge whether float32 is precise enough. If it is not, there is a warning.
    """
    onnx, real = checks.import_extra("onnx", "onnx"), real_type(dtype)
    graph = _Graph(onnx, real)
    values, leaf = _predict(graph, check_frozen(frozen))
    warn_if_too_coarse(frozen, real, x)
    graph.nodes += [
        onnx.helper.make_node("Identity", [source], [name]) for source, name in ((values, "y"), (leaf, "leaf"))
    ]
    declare = onnx.helper.make_tensor_value_info
    inputs = [declare("x", graph.element, ["rows", frozen.n_features])]
    outputs = [
        declare("y", graph.element, ["rows", frozen.n_outputs]),
        declare("leaf", onnx.TensorProto.INT64, ["rows"]),
    ]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "tree", inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="raddt-layer",
    )
    names = {key: getattr(frozen, key) for key in ("feature_names", "output_names", "class_names")}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    storage.write_atomically(path, model.SerializeToString())


class _Graph:
    def __init__(self, onnx: Any, real: type[np.floating[Any]]) -> None:
        self.onnx, self.real, self.element = onnx, real, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [f"v{len(self.nodes)}"], **attributes))
        return f"v{len(self.nodes) - 1}"

    def constant(self, array: np.ndarray) -> str:
        self.constants.append(self.onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return f"c{len(self.constants) - 1}"

    def reals(self, values: Any, name: str = "a constant", bounds: bool = False) -> str:
        return self.constant(narrow(name, values, self.real, bounds))

    def integers(self, values: Any) -> str:
        return self.constant(np.asarray(values, np.int64))

    def total(self, values: str, axis: int) -> str:
        return self("ReduceSum", values, self.integers([axis]), keepdims=0)

    def clip(self, values: str, low: str, high: str) -> str:
        return self("Min", self("Max", values, low), high)


def _predict(op: _Graph, tree: FrozenTree) -> tuple[str, str]:
    x, n_splits = "x", len(tree.left)
    poison = op.total(op("Sub", x, x), 1)  # 0, or NaN for a row that is not finite
    if tree.input_clip is not None:
        x = op.clip(x, *(op.reals(side, bounds=True) for side in tree.input_clip))
    node = op("Expand", op.integers(0), op("Shape", poison))
    if n_splits:
        weight, threshold = (
            op.reals(tree.split_weight, "split_weight"),
            op.reals(tree.split_threshold, "split_threshold"),
        )
        left, right, last = op.integers(tree.left), op.integers(tree.right), op.integers(n_splits - 1)
        for _ in range(tree.depth):
            done, split = op("Greater", node, last), op("Min", node, last)
            sums = op.total(op("Mul", op("Gather", weight, split), x), 1)
            goes_right = op("Greater", sums, op("Gather", threshold, split))
            poison = op("Where", done, poison, op("Add", poison, op("Sub", sums, sums)))
            node = op(
                "Where", done, node, op("Where", goes_right, op("Gather", right, split), op("Gather", left, split))
            )
    leaf, second_axis = op("Sub", node, op.integers(n_splits)), op.integers([1])
    values = op("Gather", op.reals(tree.leaf_bias, "leaf_bias"), leaf)
    if tree.leaf_weight is not None:
        terms = op(
            "Mul", op("Gather", op.reals(tree.leaf_weight, "leaf_weight"), leaf), op("Unsqueeze", x, second_axis)
        )
        values = op("Add", values, op.total(terms, 2))
        poison = op("Add", poison, op.total(op("Sub", values, values), 1))
    if tree.leaf_bounds is not None:
        values = op.clip(values, *(op("Gather", op.reals(side, bounds=True), leaf) for side in tree.leaf_bounds))
    if tree.output_map is not None:
        values = _map(op, tree.output_map, values)
    return op("Add", values, op("Unsqueeze", poison, second_axis)), op(
        "Where", op("IsNaN", poison), op.integers(-1), leaf
    )


def _map(op: _Graph, mapping: OutputMap, values: str) -> str:
    if mapping.groups:
        stops, axis = np.cumsum(mapping.groups).tolist(), op.integers([1])
        parts = (
            op("Slice", values, op.integers([a]), op.integers([b]), axis)
            for a, b in zip([0, *stops], stops, strict=False)
        )
        picks = op("Concat", *(op("ArgMax", part, axis=1, keepdims=1) for part in parts), axis=1)
        return op("Cast", op("Add", picks, op.integers(mapping.offsets)), to=op.element)
    if mapping.low is None:
        return op("Sigmoid", values) if mapping.kind == "sigmoid" else op("LogSoftmax", values, axis=1)
    low, high = np.array(mapping.low), np.array(mapping.high)
    if mapping.kind == "tanh":
        values = op("Add", op("Mul", op("Tanh", values), op.reals((high - low) / 2)), op.reals((high + low) / 2))
    return op.clip(values, op.reals(low, bounds=True), op.reals(high, bounds=True))
