"""Read a `FrozenTree`, see it, and run it without Python.

Each format is a module whose public functions take a `FrozenTree` first:

    text      rules.py, explanation.py
    plots     tree_plot.py, region_plot.py; history_plot.py, which draws a fit and not a tree
    programs  c.py, sql.py and onnx_graph.py, with their parts c_*.py, sql_*.py and onnx_*.py

They share:

    names.py      what features, outputs and classes are called
    wording.py    splits and leaves as rounded text
    samples.py    the user's sample rows, or typical ones
    precision.py  the tree's numbers in float32, and whether that is enough
    canvas.py     axes and colours

The programs read the columns of a raw table through input_stage.py.

To add a format, write a module with its `to_<format>(frozen, ...)`, and list that function below. A program must take
every step of a prediction that `FrozenTree`'s docstring lists, and answer a row that is not finite;
`_predict` in onnx_graph.py is a short model. Load an
optional package with `checks.import_extra`, and write files with `storage.write_atomically`.
"""

from .. import migrations
from .c import CCost, c_cost, to_c, to_c_header
from .explanation import Explanation, Step, explain
from .history_plot import plot_history
from .onnx_graph import to_onnx
from .region_plot import plot_regions
from .rules import to_rules
from .sql import to_sql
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
    "to_sql",
]

migrations.name_for_pickles(__name__)
