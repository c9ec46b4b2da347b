"""From an MPC problem to a checked piecewise-affine controller."""

from . import migrations
from .controller.controller import PiecewiseAffineController, TrainableController
from .distill.distillation import Distillation, distill_mpc
from .problem.linear import LinearMPC, Solution
from .problem.loop import Loop
from .problem.nonlinear import ControlLaw
from .problem.solvers import SolverError
from .verify.closed_loop import Measures
from .verify.loop_runs import ScenarioMeasures
from .verify.proofs import Claim
from .verify.report import Report, check_controller

__all__ = [
    "Claim",
    "ControlLaw",
    "Distillation",
    "LinearMPC",
    "Loop",
    "Measures",
    "PiecewiseAffineController",
    "Report",
    "ScenarioMeasures",
    "Solution",
    "SolverError",
    "TrainableController",
    "check_controller",
    "distill_mpc",
]

migrations.register()
