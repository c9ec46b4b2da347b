"""A two-level inverter with an RL load and a back-emf. Its three switches are each 0 or 1, and it never comes to rest.

x = (the current's error (2), the voltage that would hold the reference (2), the last switches (3)), u = the switches.
`step` and `cost` take vectors, or arrays whose first axis is the entry. The voltage's magnitude is 120 to 220 V.
"""

import itertools

import numpy as np
from raddt_integrations.mpc import ControlLaw

SAMPLE_TIME = 25e-6
HORIZON = 3
SWITCHING_COST = 0.15
SWITCHES = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
BOUNDS = {
    "u_values": SWITCHES,
    "sample_min": [-2, -2, -220, -220, 0, 0, 0],
    "sample_max": [2, 2, 220, 220, 1, 1, 1],
}

_VOLTS = 520 * 2 / 3 * np.array([[1, -0.5, -0.5], [0, 0.75**0.5, -(0.75**0.5)]])
_DECAY = np.exp(-10 * SAMPLE_TIME / 10e-3)  # 10 ohm, 10 mH
_TURN = 2 * np.pi * 50 * SAMPLE_TIME
_ROTATION = np.array([[np.cos(_TURN), -np.sin(_TURN)], [np.sin(_TURN), np.cos(_TURN)]])


def step(x, u):
    error = _DECAY * x[:2] + (1 - _DECAY) / 10 * (_VOLTS @ u - x[2:4])
    return np.concatenate([error, _ROTATION @ x[2:4], u])


def cost(x, u):
    return np.square(step(x, u)[:2]).sum(axis=0) + SWITCHING_COST * np.abs(u - x[4:]).sum(axis=0)


def make_law():
    """law(x): the first switches of the cheapest of all plans."""
    plans = SWITCHES[np.array(list(itertools.product(range(8), repeat=HORIZON)))].transpose(1, 2, 0)

    def law(x):
        x, total = np.repeat(np.reshape(x, (-1, 1)), plans.shape[-1], axis=1), 0
        for u in plans:
            total = total + cost(x, u)
            x = step(x, u)
        return plans[0, :, np.argmin(total)]

    return law


def problem(**changes):
    """The plant, its cost and its MPC. The `changes` replace arguments of `ControlLaw`, as `law=None` does."""
    names = {
        "state_names": ["error a", "error b", "voltage a", "voltage b", "last 0", "last 1", "last 2"],
        "input_names": ["switch 0", "switch 1", "switch 2"],
    }
    return ControlLaw(**{"law": make_law(), "step": step, "cost": cost, "vectorized": True} | BOUNDS | names | changes)
