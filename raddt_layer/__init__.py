"""Hard oblique decision trees that train by gradient descent."""

from . import checks, functional, progress, storage
from .fine_tuning import Agreement, agreement, parameter_groups
from .frozen import FrozenTree
from .leaves import refit_leaves
from .margin import adjust_margins
from .normalization import Standardizer as _Standardizer
from .output_map import OutputMap
from .schedule import AlphaScheduler
from .training.fit import fit_tree
from .training.result import Candidate, FitResult
from .tree import HardObliqueTree

__all__ = [
    "Agreement",
    "AlphaScheduler",
    "Candidate",
    "FitResult",
    "FrozenTree",
    "HardObliqueTree",
    "OutputMap",
    "adjust_margins",
    "agreement",
    "checks",
    "fit_tree",
    "functional",
    "parameter_groups",
    "progress",
    "refit_leaves",
    "storage",
]

# Pickles name a class by its module. Naming the package leaves its files free to move.
_Standardizer.__name__ = _Standardizer.__qualname__ = "_Standardizer"
for _class in (Agreement, AlphaScheduler, Candidate, FitResult, FrozenTree, HardObliqueTree, OutputMap, _Standardizer):
    _class.__module__ = __name__
