"""Published plants, controllers for them that take no time to make, and a plant to run a loop on."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from mpc_cases import MASS, TWO_INPUTS
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController
from raddt_integrations.mpc.controller.loop_tables import loop_to_store
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.problem.formulation import formulation_of

from raddt_layer import FrozenTree

PLANTS = Path(__file__).parents[1] / "benchmarks/mpc_problems"
BOX = {"u_min": -1, "u_max": 1, "sample_min": -3, "sample_max": 3}
SMALL = {
    "plain": MASS | BOX,
    "rate limits": MASS | BOX | {"x_op": [5, 0], "u_op": 0.3, "u_min": -0.7, "u_max": 1.1, "du_max": 0.2},
    "mixed sensors": MASS | BOX | {"C": [[1, 1], [1, -2], [0, 3]]},
    "spare input": TWO_INPUTS | BOX | {"tracked_outputs": [0], "reference_min": -1, "reference_max": 1},
}
SMALL["rate limits"] |= {"sample_min": [2, -3], "sample_max": [8, 3]}
SMALL["dead time"] = {  # a level, whose outflow has no sensor
    **{"A": [[1, 0, 0.1], [0, 0, 0], [0, 1, 0]], "B": [0, 1, 0], "Q": [1, 0, 0], "R_du": 0.1, "horizon": 12},
    **{"x_op": [5, 0, 0], "u_op": 2, "u_min": 0, "u_max": 4, "du_max": 0.3},
    **{"sample_min": [3, -2, -2], "sample_max": [7, 2, 2], "measured_outputs": [0], "sensor_noise": 0.03},
    **{"tracked_outputs": [0], "reference_min": 4, "reference_max": 6, "offset_free": True},
    **{"B_measured": [0.05, 0, 0], "measured_op": 2, "measured_min": 1, "measured_max": 3},
    **{"B_unmeasured": [-0.1, 0, 0], "unmeasured_min": -0.5, "unmeasured_max": 0.5},
}
SMALL["unknown load"] = MASS | BOX | {"C": [[1, 0]], "reference_min": -1, "reference_max": 1, "offset_free": True}
SMALL["unknown load"] |= {"B_unmeasured": [0, 0.1], "unmeasured_min": -0.5, "unmeasured_max": 0.5}
RESTS = {  # the signals under which an offset-free plant is found at rest
    "cstr": {"reference": [0.8878, 0.709], "measured": [353], "unmeasured": [0.005]},
    "dead time": {"reference": [5.5], "measured": [2.2], "unmeasured": [0.4]},
    "unknown load": {"reference": [0.5], "measured": None, "unmeasured": [0.3]},
}


def stated(name):
    if name in SMALL:
        return SMALL[name]
    document = json.loads((PLANTS / f"{name}.json").read_text(encoding="utf-8"))
    return {key: value for key, value in document.items() if key not in ("name", "source")}


@cache
def problem(name):
    return LinearMPC(**stated(name))


@cache
def linear_controller(name):
    """The MPC's law without constraints, clipped, in the problem's loop."""
    formulation = formulation_of(problem(name))
    names = formulation.state_names
    trees = []
    for gain, input_name in zip(formulation.program.gain, formulation.input_names, strict=True):
        tree = FrozenTree.from_arrays(np.zeros((0, len(names))), np.zeros(0), np.zeros((1, 1)), gain[None, None])
        trees.append(tree.replace(feature_names=names, output_names=[input_name]))
    safeguards = Safeguards.around(formulation.model, None, formulation.model.sample_box)
    return PiecewiseAffineController(trees, safeguards, loop_to_store(formulation.loop_design, names, safeguards))


class Simulation:
    """The problem's own model as the plant, in absolute units. `gain` multiplies its B."""

    def __init__(self, mpc, x0=None, gain=1.0):
        self.plant = mpc._formulation.plant
        self.x = np.array(self.plant.x_op if x0 is None else x0, float)
        self.gain = gain

    @classmethod
    def at_rest(cls, mpc, reference, measured, unmeasured):
        """The plant, with a wrong gain, as it rests at the setpoint; and the input that keeps it there."""
        self = cls(mpc, gain=0.9)
        plant = self.plant
        n, m = plant.B.shape
        self.apply(plant.u_op, measured, unmeasured)
        equations = np.block([[np.eye(n) - plant.A, -self.gain * plant.B], [plant.tracked, np.zeros((m, m))]])
        rest = np.linalg.solve(equations, np.append(self.x - plant.x_op, reference - plant.tracked @ plant.x_op))
        self.x = plant.x_op + rest[:n]
        return self, plant.u_op + rest[n:]

    @property
    def y(self):
        return self.plant.sensors @ self.x

    @property
    def tracked(self):
        return self.plant.tracked @ self.x

    def apply(self, u, measured=None, unmeasured=None):
        plant = self.plant
        self.x = plant.x_op + plant.A @ (self.x - plant.x_op) + self.gain * plant.B @ (u - plant.u_op)
        if measured is not None:
            self.x += plant.B_measured @ (measured - plant.measured_op)
        if unmeasured is not None:
            self.x += plant.B_unmeasured @ unmeasured

    def run(self, loop, steps, reference=None, measured=None, unmeasured=None):
        inputs = []
        for _ in range(steps):
            inputs.append(loop.step(self.y, reference, measured))
            self.apply(inputs[-1], measured, unmeasured)
        return np.array(inputs)
