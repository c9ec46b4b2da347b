"""From an MPC problem to a checked piecewise-affine controller."""

from .closed_loop import Measures
from .controller import PiecewiseAffineController
from .distillation import Distillation, distill_mpc
from .linear import LinearMPC, Solution
from .nonlinear import ControlLaw
from .proofs import Claim
from .qp import SolverError
from .report import Report, check_controller
from .trainable import TrainableController

__all__ = [
    "Claim",
    "ControlLaw",
    "Distillation",
    "LinearMPC",
    "Measures",
    "PiecewiseAffineController",
    "Report",
    "Solution",
    "SolverError",
    "TrainableController",
    "check_controller",
    "distill_mpc",
]

# Pickles name a class by its module. Naming the package leaves its files free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
