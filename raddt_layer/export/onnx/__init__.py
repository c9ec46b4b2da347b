"""A tree as an ONNX model."""
