"""A plant that is given as functions, in absolute units, which the tests of `ControlLaw` share."""

import numpy as np
from raddt_integrations.mpc import ControlLaw


def step(x, u):
    return [x[0] + 0.2 * (u[0] - x[0])]


def cost(x, u, r):
    return (x[0] - r[0]) ** 2 + 0.1 * (u[0] - r[0]) ** 2


def law(x, r):
    return np.clip(r + 2 * (r - x), 300, 400)


OVEN = {
    "law": law,
    "step": step,
    "cost": cost,
    "vectorized": True,
    "sample_min": 330,
    "sample_max": 365,
    "x_max": 370,
    "u_min": 300,
    "u_max": 400,
    "reference_min": 340,
    "reference_max": 360,
    "state_names": ["temperature"],
    "input_names": ["jacket"],
    "reference_names": ["setpoint"],
}
SWITCHED = {"u_min": None, "u_max": None, "u_values": [[330], [370]]}  # for an oven that is on or off


def oven(**changes):
    return ControlLaw(**OVEN | changes)


class Counted:
    """A law that keeps the arguments of its calls."""

    def __init__(self, function):
        self.function = function
        self.calls = []

    def __call__(self, *arguments):
        self.calls.append(tuple(np.concatenate(arguments)))
        return self.function(*arguments)
