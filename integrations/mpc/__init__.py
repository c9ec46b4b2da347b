"""From an MPC problem to a checked piecewise-affine controller."""

from raddt_layer.migrations import name_for_pickles

from . import migrations
from .controller.controller import PiecewiseAffineController, TrainableController
from .controller.law import Law
from .controller.safeguards import Safeguards
from .controller.shield import Shield
from .distill.distillation import Distillation, distill_mpc
from .loop.design import LoopDesign
from .loop.estimator import Estimator
from .loop.loop import BatchLoop, Loop
from .loop.target import Target
from .polytopes import SolverError
from .problem.law.control_law import ControlLaw
from .problem.linear.mpc import LinearMPC, Solution
from .problem.model import Constraints, Model
from .problem.plant import Plant
from .problem.qp import Program
from .verify.checking import check_controller
from .verify.plots import Panel, Responses
from .verify.proofs.claims import Claim
from .verify.report import Report
from .verify.scenarios import ScenarioMeasures
from .verify.starts import Measures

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

_IN_PROBLEMS = (Constraints, Model, Plant, Program)
_IN_LOOPS = (BatchLoop, Estimator, Law, LoopDesign, Safeguards, Shield, Target)
_IN_REPORTS = (Panel, Responses)
name_for_pickles(__name__, *_IN_PROBLEMS, *_IN_LOOPS, *_IN_REPORTS, former=migrations.FORMER_NAMES)
