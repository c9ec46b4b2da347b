"""A pendulum whose motor is too weak to lift it directly, so that the best law jumps.

x = (angle from upright, speed), u = the torque. The physics are those of gymnasium's Pendulum-v1.
`step` and `cost` take vectors, or arrays whose first axis is the entry.
"""

import casadi
import numpy as np
from raddt_integrations.mpc import ControlLaw

SAMPLE_TIME = 0.1
HORIZON = 25
N_PLANS = 600
BOUNDS = {
    "u_min": [-2.0],
    "u_max": [2.0],
    "x_min": [None, -8.0],
    "x_max": [None, 8.0],
    "sample_min": [-np.pi, -6.0],
    "sample_max": [np.pi, 6.0],
}


def _wrapped(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def _moved(angle, speed, torque, sin=np.sin):
    for _ in range(2):
        speed = speed + SAMPLE_TIME / 2 * (15 * sin(angle) + 3 * torque)
        angle = angle + SAMPLE_TIME / 2 * speed
    return angle, speed


def step(x, u):
    angle, speed = _moved(x[0], x[1], u[0])
    return [_wrapped(angle), speed]


def cost(x, u, cos=np.cos):
    return 2 * (1 - cos(x[0])) + 0.05 * x[1] ** 2 + 0.02 * u[0] ** 2


def make_law():
    """law(x): IPOPT, started from the best of some fixed bang-bang plans; None where it fails."""
    start, plan = casadi.SX.sym("start", 2), casadi.SX.sym("plan", 3, HORIZON)
    x, total, gaps = start, 0, []
    for k in range(HORIZON):
        total += cost(x, plan[:1, k], casadi.cos)
        gaps.append(casadi.vertcat(*_moved(x[0], x[1], plan[0, k], casadi.sin)) - plan[1:, k])
        x = plan[1:, k]
    program = {
        "x": casadi.vec(plan),
        "p": start,
        "f": total + 10 * cost(x, [0], casadi.cos),
        "g": casadi.vertcat(*gaps),
    }
    ipopt = {"print_level": 0, "sb": "yes", "tol": 1e-5, "max_iter": 60, "mu_init": 1e-2}
    solver = casadi.nlpsol("mpc", "ipopt", program, {"print_time": False, "ipopt": ipopt})

    rng = np.random.default_rng(0)
    first = 2 * rng.choice([-1, 1], (N_PLANS, 1))
    switches = np.cumsum(rng.integers(1, 13, (N_PLANS, 1, 5)), axis=2)
    torques = first * (-1.0) ** (np.arange(HORIZON)[:, None] >= switches).sum(axis=2)

    def guess(x):
        angle, speed = np.full(N_PLANS, x[0]), np.full(N_PLANS, x[1])
        total, log = 0, []
        for k in range(HORIZON):
            balancing = np.clip(-10 * _wrapped(angle) - 2.3 * speed, -2, 2)
            torque = np.where(abs(_wrapped(angle)) < 0.6, balancing, torques[:, k])
            total = total + cost([angle, speed], [torque])
            angle, speed = _moved(angle, speed, torque)
            log.append((torque, angle, speed))
        return np.array(log)[:, :, np.argmin(total + 10 * cost([angle, speed], [0]))].ravel()

    def law(x):
        solution = solver(x0=guess(x), p=x, lbx=[-2, -99, -8] * HORIZON, ubx=[2, 99, 8] * HORIZON, lbg=0, ubg=0)
        return np.clip([float(solution["x"][0])], -2, 2) if solver.stats()["success"] else None

    return law


def problem(**changes):
    """The plant, its cost and its MPC. The `changes` replace arguments of `ControlLaw`, as `law=None` does."""
    names = {"state_names": ["angle", "speed"], "input_names": ["torque"]}
    return ControlLaw(**{"law": make_law(), "step": step, "cost": cost, "vectorized": True} | BOUNDS | names | changes)
