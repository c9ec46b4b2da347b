"""A tree as an ONNX model: `model.py` has the steps of a prediction, and `graph.py` collects their operators."""
