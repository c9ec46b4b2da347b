"""From an MPC problem to a checked piecewise-affine controller."""

from raddt_layer.migrations import name_for_pickles

from . import migrations
from .controller.controller import PiecewiseAffineController, TrainableController
from .distill.distillation import Distillation, distill_mpc
from .problem.linear import LinearMPC, Solution
from .problem.loop import Loop
from .problem.model import Constraints, Model
from .problem.nonlinear import ControlLaw
from .problem.plant import Plant
from .problem.qp import Program
from .problem.solvers import SolverError
from .verify.closed_loop import Measures
from .verify.loop_runs import ScenarioMeasures
from .verify.proofs import Claim
from .verify.report import Report, check_controller
from .verify.responses import Panel, Responses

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

name_for_pickles(__name__, Constraints, Model, Panel, Plant, Program, Responses, former=migrations.FORMER_NAMES)
