"""Distil a nonlinear MPC, solved by CasADi and IPOPT, for a Van der Pol oscillator. Needs `pip install casadi`."""

import casadi
import numpy as np
from raddt_integrations.mpc import ControlLaw, distill_mpc

HORIZON = 10  # samples
SAMPLE_TIME = 0.2


def step(x, u):
    """One midpoint step, for numbers, arrays or CasADi's symbols."""

    def slope(position, speed):
        return speed, (1 - position**2) * speed - position + u[0]

    middle = [x[i] + SAMPLE_TIME / 2 * rate for i, rate in enumerate(slope(x[0], x[1]))]
    return [x[i] + SAMPLE_TIME * rate for i, rate in enumerate(slope(*middle))]


def make_law():
    start = casadi.SX.sym("x", 2)
    moves = casadi.SX.sym("u", HORIZON)
    x = start
    cost = 0
    for k in range(HORIZON):
        x = step(x, [moves[k]])
        cost += x[0] ** 2 + x[1] ** 2 + 0.5 * moves[k] ** 2
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-6}}
    solver = casadi.nlpsol("mpc", "ipopt", {"x": moves, "p": start, "f": cost + 5 * (x[0] ** 2 + x[1] ** 2)}, options)

    def law(x):
        solution = solver(x0=np.zeros(HORIZON), p=x, lbx=-1, ubx=1)  # the same guess in every call
        return float(solution["x"][0]) if solver.stats()["success"] else None

    return law


def main(**options):
    """`options` go to `distill_mpc`."""
    bounds = {"sample_min": [-2, -2], "sample_max": [2, 2], "u_min": -1, "u_max": 1}
    problem = ControlLaw(make_law(), step, **bounds, Q=1, R=0.5, vectorized=True)
    result = distill_mpc(problem, seed=0, max_bytes=4000, **options)
    print(result.report)


if __name__ == "__main__":
    main()
