"""Four tanks whose lower levels follow setpoints, with pumps that may change by 1 V a step. From the MPC to C."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from raddt_integrations.mpc import LinearMPC, distill_mpc

# Johansson's quadruple tank (2000), sampled every 3 s. Levels in cm and pumps in V, from the operating point.
A = [[0.9533, 0, 0.1152, 0], [0, 0.9673, 0, 0.0936], [0, 0, 0.8820, 0], [0, 0, 0, 0.9048]]
B = [[0.2439, 0.0085], [0.0045, 0.1853], [0, 0.1349], [0.0891, 0]]


def main(folder=".", effort=1.0):
    problem = LinearMPC(
        A,
        B,
        Q=[1, 1, 0.1, 0.1],
        R=0.1,
        horizon=10,
        u_min=-3,
        u_max=7,
        x_min=[-12.4, -12.7, -1.6, -1.2],
        x_max=[7.6, 7.3, 3.2, 3.6],
        du_max=1,
        track=[[1, 0, 0, 0], [0, 1, 0, 0]],
        reference_min=-1.5,
        reference_max=1.5,
        sample_min=[-4, -4, -0.8, -0.6],
        sample_max=[4, 4, 1, 1],
        state_names=["level 1", "level 2", "level 3", "level 4"],
        input_names=["pump 1", "pump 2"],
    )
    result = distill_mpc(problem, seed=0, effort=effort)
    print(problem.state_names, result.report, sep="\n")
    Path(folder, "tank.c").write_text(result.controller.to_c("tank"))

    # The state is the levels, the previous pump voltages and the setpoints. `step` carries the last two along.
    setpoints = np.repeat([[1.5, 1.0], [-1.0, 0.5], [0.0, -1.5]], 60, axis=0)
    figure, (levels, pumps) = plt.subplots(2, sharex=True, figsize=(7, 4), layout="constrained")
    for law, style in ((result.controller, "-"), (lambda x: problem.solve(x).u, "k:")):
        x = np.zeros(problem.n_states)
        path = []
        for setpoint in setpoints:
            x[-2:] = setpoint
            x = problem.step(x, law(x))
            path.append(x.copy())
        levels.plot(np.array(path)[:, :2], style)
        pumps.plot(np.array(path)[:, 4:6], style)
    levels.plot(setpoints, color="0.7", zorder=0)
    levels.set(ylabel="lower levels, cm", title="the controller (solid) and exact MPC (dotted)")
    pumps.set(ylabel="pumps, V", xlabel="step")
    figure.savefig(Path(folder, "tank.png"), dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:2])
