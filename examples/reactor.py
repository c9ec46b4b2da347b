"""A stirred-tank reactor, controlled on a linear model and run on its nonlinear equations.

The setpoints change, and then the inlet flow rises by 10 %. No sensor sees that flow, yet no offset is left.
The plant is that of Pannocchia and Rawlings, AIChE Journal 49(2), 2003.

Run as `python examples/reactor.py [folder]`. Needs the extras `mpc` and `plot`.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from raddt_integrations.mpc import LinearMPC, distill_mpc
from scipy.integrate import solve_ivp

PROBLEM = Path(__file__).parents[1] / "benchmarks/mpc_problems/cstr.json"

INLET_FLOW = 0.1  # m³/min
FEED_TEMPERATURE = 350.0  # K
FEED_CONCENTRATION = 1.0  # kmol/m³
RADIUS = 0.219  # m
RATE_FACTOR = 7.2e10  # 1/min
ACTIVATION_TEMPERATURE = 8750.0  # K: the activation energy over the gas constant
HEAT_TRANSFER = 54.94  # kJ/(min m² K)
HEAT_CAPACITY = 1000 * 0.239  # kJ/(m³ K)
REACTION_HEAT = 5e4  # kJ/kmol, given off

START = [0.8778, 324.5, 0.659]  # concentration, temperature and level
SETPOINTS = np.repeat([[0.8778, 0.659], [0.885, 0.68]], [5, 65], axis=0)  # concentration and level, for each minute
INLET_FLOWS = INLET_FLOW * np.repeat([1.0, 1.1], [30, 40])
SETPOINT_RANGES = [0.02, 0.1]


def derivatives(_, state, inputs, feed_temperature, inlet_flow):
    """The balances of the reactant, of heat and of volume."""
    concentration, temperature, level = state
    coolant_temperature, outlet_flow = inputs
    area = np.pi * RADIUS**2
    dilution = inlet_flow / (area * level)
    reaction = RATE_FACTOR * np.exp(-ACTIVATION_TEMPERATURE / temperature) * concentration
    cooling = 2 * HEAT_TRANSFER / RADIUS * (temperature - coolant_temperature)
    return [
        dilution * (FEED_CONCENTRATION - concentration) - reaction,
        dilution * (feed_temperature - temperature) + (REACTION_HEAT * reaction - cooling) / HEAT_CAPACITY,
        (inlet_flow - outlet_flow) / area,
    ]


def after_one_minute(state, inputs, feed_temperature, inlet_flow):
    return solve_ivp(derivatives, (0, 1), state, args=(inputs, feed_temperature, inlet_flow), rtol=1e-8).y[:, -1]


def simulate(loop):
    """(minutes, 5): the three states and the two inputs."""
    state = START
    samples = []
    for setpoints, inlet_flow in zip(SETPOINTS, INLET_FLOWS, strict=True):
        inputs = loop.step(state, setpoints, measured=FEED_TEMPERATURE)
        samples.append([*state, *inputs])
        state = after_one_minute(state, inputs, FEED_TEMPERATURE, inlet_flow)
    return np.array(samples)


def plot(distilled, exact, path):
    figure, axes = plt.subplots(5, sharex=True, figsize=(7, 8), layout="constrained")
    axes[0].plot(SETPOINTS[:, 0], color="0.6", drawstyle="steps-post", label="setpoint")
    axes[2].plot(SETPOINTS[:, 1], color="0.6", drawstyle="steps-post")
    axes[4].plot(INLET_FLOWS, "C1", drawstyle="steps-post", label="inlet flow, not measured")
    axes[4].legend()
    labels = ["concentration,\nkmol/m³", "temperature, K", "level, m", "coolant, K", "outlet flow,\nm³/min"]
    for i, (ax, label) in enumerate(zip(axes, labels, strict=True)):
        drawstyle = "default" if i < len(START) else "steps-post"
        ax.plot(distilled[:, i], "C0", drawstyle=drawstyle, label="the controller")
        ax.plot(exact[:, i], "k:", drawstyle=drawstyle, label="exact MPC")
        ax.set(ylabel=label)
    axes[0].set(title="A nonlinear reactor: new setpoints, and then a step in the inlet flow")
    axes[0].legend(loc="lower right")
    axes[-1].set(xlabel="time, min")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def main(folder, **options):
    """`options` go to `distill_mpc`."""
    problem = LinearMPC.from_json(PROBLEM)
    result = distill_mpc(problem, seed=0, **options)
    controller = result.controller
    print(result.report)

    distilled = simulate(controller.start())
    folder.mkdir(parents=True, exist_ok=True)
    plot(distilled, simulate(problem.start()), folder / "reactor.png")
    offsets = np.abs(distilled[-1, [0, 2]] - SETPOINTS[-1]) / SETPOINT_RANGES
    print(f"\nAt the end, the larger offset is {100 * offsets.max():.1e} % of its setpoint's range")
    print(f"The plot is in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/reactor"))
