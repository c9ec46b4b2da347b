"""The soft tree, forward and backward. Start at `sweep.py`; `step.py` is what the layer calls."""
