"""An exothermic stirred tank that follows a temperature setpoint below a limit. It is unstable near 350 K.

x = (concentration in mol/L, temperature in K), u = the coolant's temperature, r = the setpoint. Time is in minutes.
`step` and `cost` take vectors, arrays whose first axis is the entry, or CasADi's symbols.
"""

import casadi
import numpy as np
from raddt_integrations.mpc import ControlLaw

SAMPLE_TIME = 0.05
HORIZON = 10
LIMIT = 372.0  # soft in the MPC, at 1,000 for each kelvin
BOUNDS = {
    "u_min": [260.0],
    "u_max": [330.0],
    "x_max": [None, LIMIT],
    "sample_min": [0.15, 330.0],
    "sample_max": [0.8, 368.0],
    "reference_min": [335.0],
    "reference_max": [370.0],
}


def _rate_constant(temperature):
    exp = casadi.exp if isinstance(temperature, casadi.SX) else np.exp
    return 7.2e10 * exp(-8750 / temperature)


def _slopes(concentration, temperature, coolant):
    reaction = _rate_constant(temperature) * concentration
    return 1 - concentration - reaction, 350 - temperature + 5e4 / 239 * reaction + 5e4 / 23900 * (
        coolant - temperature
    )


def step(x, u):
    """Two Runge-Kutta steps."""
    x, h = [x[0], x[1]], SAMPLE_TIME / 2
    for _ in range(2):
        slopes = [_slopes(*x, u[0])]
        for share in (0.5, 0.5, 1):
            slopes.append(_slopes(*(x[i] + share * h * slopes[-1][i] for i in range(2)), u[0]))
        x = [
            x[i] + h / 6 * sum(weight * slope[i] for weight, slope in zip((1, 2, 2, 1), slopes, strict=True))
            for i in range(2)
        ]
    return x


def rest(setpoint):
    """The concentration and the coolant's temperature that hold a setpoint."""
    concentration = 1 / (1 + _rate_constant(setpoint))
    return concentration, setpoint - _slopes(concentration, setpoint, setpoint)[1] * 23900 / 5e4


def cost(x, u, r):
    concentration, coolant = rest(r[0])
    return 100 * (x[0] - concentration) ** 2 + (x[1] - r[0]) ** 2 + 0.02 * (u[0] - coolant) ** 2


def make_law():
    """law(x, r): the MPC's input, or None where IPOPT fails."""
    given, plan, slack = casadi.SX.sym("given", 3), casadi.SX.sym("plan", 3, HORIZON), casadi.SX.sym("slack")
    x, r, total, gaps, peaks = given[:2], given[2:], 0, [], []
    for k in range(HORIZON):
        u, reached = plan[:1, k], plan[1:, k]
        total += cost(x, u, r)
        predicted = step(x, u)
        gaps += [100 * (predicted[0] - reached[0]), predicted[1] - reached[1]]
        peaks.append(reached[1] - slack)
        x = reached
    total += 5 * cost(x, [rest(r[0])[1]], r) + 1000 * slack
    program = {
        "x": casadi.vertcat(casadi.vec(plan), slack),
        "p": given,
        "f": total / 100,
        "g": casadi.vertcat(*gaps, *peaks),
    }
    ipopt = {"print_level": 0, "sb": "yes", "tol": 1e-6, "max_iter": 60, "mu_init": 1e-2}
    solver = casadi.nlpsol("mpc", "ipopt", program, {"print_time": False, "show_eval_warnings": False, "ipopt": ipopt})
    limits = {
        "lbx": [260, 0, 280] * HORIZON + [0],
        "ubx": [330, 1, 400] * HORIZON + [30],
        "lbg": [0] * 2 * HORIZON + [-np.inf] * HORIZON,
        "ubg": [0] * 2 * HORIZON + [LIMIT] * HORIZON,
    }

    def law(x, r):
        solution = solver(x0=[290, x[0], min(x[1], LIMIT)] * HORIZON + [0], p=[*x, *r], **limits)
        return np.clip([float(solution["x"][0])], 260, 330) if solver.stats()["success"] else None

    return law


def problem(**changes):
    """The plant, its cost and its MPC. The `changes` replace arguments of `ControlLaw`, as `law=None` does."""
    names = {
        "state_names": ["concentration", "temperature"],
        "input_names": ["coolant"],
        "reference_names": ["setpoint"],
    }
    return ControlLaw(**{"law": make_law(), "step": step, "cost": cost, "vectorized": True} | BOUNDS | names | changes)
