"""Read a `FrozenTree`, see it, and run it without Python.

Each format is a folder, whose functions take the tree first, as `frozen`: text/, plot/, python/, c/, sql/ and onnx/.
The files beside them are what they share:

    names.py        what features, outputs and classes are called
    inputs.py       the numbers and categories behind the features, and sample rows
    precision.py    the tree's numbers in float32, and whether that is enough

To add a format, add a folder with its `to_<format>(frozen, ...)`, and list that function below. A program must take
every step of a prediction that `FrozenTree`'s docstring lists, and answer a row that is not finite; `_predict` in
onnx/model.py is a short model. Load an optional package with `checks.import_extra`, and write files with
`storage.write_atomically`.
"""

from .. import migrations
from ..frozen.tree import DISPLAYS
from .c.tables import CCost
from .c.tree import c_cost, to_c, to_c_header
from .onnx.model import to_onnx
from .plot.history import plot_history
from .plot.regions import plot_regions
from .plot.tree import plot_tree, tree_png
from .python.reader import from_python
from .python.writer import to_python
from .sql.query import to_sql
from .text.explanation import Explanation, Step, explain
from .text.rules import summary, to_rules

__all__ = [
    "CCost",
    "Explanation",
    "Step",
    "c_cost",
    "explain",
    "from_python",
    "plot_history",
    "plot_regions",
    "plot_tree",
    "to_c",
    "to_c_header",
    "to_onnx",
    "to_python",
    "to_rules",
    "to_sql",
]

DISPLAYS.update(text=summary, png=tree_png)
migrations.name_for_pickles(__name__)
