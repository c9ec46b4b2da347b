"""Read a `FrozenTree`, see it, and run it without Python."""

from .c import CCost, c_cost, to_c, to_c_header
from .explanation import Explanation, Step, explain
from .history_plot import plot_history
from .onnx_graph import to_onnx
from .region_plot import plot_regions
from .rules import to_rules
from .tree_plot import plot_tree

__all__ = [
    "CCost",
    "Explanation",
    "Step",
    "c_cost",
    "explain",
    "plot_history",
    "plot_regions",
    "plot_tree",
    "to_c",
    "to_c_header",
    "to_onnx",
    "to_rules",
]
