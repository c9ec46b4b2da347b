"""Hard oblique decision trees that train by gradient descent."""

from . import checks, export, functional, migrations, progress, storage
from .frozen.cells import read_columns
from .frozen.column_finding import find_column
from .frozen.columns import Column
from .frozen.output_map import OutputMap
from .frozen.questions import OutputRange
from .frozen.tree import FrozenTree, unpickle_tree
from .layer.actor import TreeActor
from .layer.batch import Standardizer
from .layer.experts.blocks import TreeExperts, TreeFeedForward
from .layer.experts.router import TreeRouter
from .layer.state.calls import RecentRows
from .layer.tools.refit import adjust_margins, refit_leaves
from .layer.tools.sparsify import sparsify
from .layer.tools.training_loop import Agreement, AlphaScheduler, agreement, parameter_groups
from .layer.tree import HardObliqueTree
from .training.fit import fit_tree
from .training.result import Candidate, FitResult

__all__ = [
    "Agreement",
    "AlphaScheduler",
    "Candidate",
    "Column",
    "FitResult",
    "FrozenTree",
    "HardObliqueTree",
    "OutputMap",
    "TreeActor",
    "TreeExperts",
    "TreeFeedForward",
    "TreeRouter",
    "adjust_margins",
    "agreement",
    "checks",
    "export",
    "find_column",
    "fit_tree",
    "functional",
    "parameter_groups",
    "progress",
    "read_columns",
    "refit_leaves",
    "sparsify",
    "storage",
]

migrations.name_for_pickles(
    __name__,
    OutputRange,
    RecentRows,
    Standardizer,
    unpickle_tree,
    former={"_Standardizer": Standardizer, "_unpickle": unpickle_tree},
)
