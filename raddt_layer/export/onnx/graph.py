"""Builds an ONNX model, one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..precision import narrow

# Old enough for any runtime since 2022. The domain ai.onnx.ml has the one operator that reads strings.
_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 17, _ML_DOMAIN: 2}
_IR_VERSION = 8


class Graph:
    """Collects operators and constants. A tensor is known by its name, which the method that adds it returns."""

    def __init__(self, onnx: Any, real: type[np.floating[Any]], input_names: Sequence[str]) -> None:
        self.onnx = onnx
        self.real = real
        self.real_code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._input_names = set(input_names)

    def _unused(self, name: str) -> str:
        """The inputs bear the user's names, so all other tensors give way."""
        while name in self._input_names:
            name += "_"
        return name

    def declare_input(self, name: str, shape: list[str | int], is_text: bool = False) -> str:
        code = self.onnx.TensorProto.STRING if is_text else self.real_code
        self.inputs.append(self.onnx.helper.make_tensor_value_info(name, code, shape))
        return name

    def declare_output(self, tensor: str, name: str, dtype: Any, shape: list[str | int]) -> None:
        helper = self.onnx.helper
        name = self._unused(name)
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        self.outputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )

    def model(self, metadata: dict[str, str]) -> Any:
        helper = self.onnx.helper
        domains = sorted({node.domain for node in self.nodes})
        model = helper.make_model(
            helper.make_graph(self.nodes, "tree", self.inputs, self.outputs, self.constants),
            opset_imports=[helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains],
            ir_version=_IR_VERSION,
            producer_name="raddt-layer",
        )
        helper.set_model_props(model, metadata)
        return model

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._unused(f"v{len(self.nodes)}")
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def look_up(self, texts: str, codes: dict[str, int], default: int) -> str:
        """An int64 for each string."""
        table = {"keys_strings": list(codes), "values_int64s": list(codes.values()), "default_int64": default}
        return self.op("LabelEncoder", texts, domain=_ML_DOMAIN, **table)

    def reals(self, values: Any, name: str = "a constant") -> str:
        """`name` is for the error if they overflow."""
        return self._constant(narrow(name, values, self.real))

    def bounds(self, values: Any) -> str:
        return self._constant(narrow("a bound", values, self.real, bounds=True))

    def integers(self, values: Any) -> str:
        return self._constant(np.asarray(values, np.int64))

    def _constant(self, array: np.ndarray) -> str:
        name = self._unused(f"c{len(self.constants)}")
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
