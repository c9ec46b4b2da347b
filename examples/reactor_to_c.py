"""An exothermic reactor from its equations and its nonlinear MPC to compiled C in closed loop.

The coolant must bring the tank to a temperature setpoint, and keep it below a limit. Near 350 K the tank is unstable.

Run as `python examples/reactor_to_c.py [folder]`. Needs the extras `mpc` and `plot`, CasADi, and a C compiler.
"""

import subprocess
import sys
from pathlib import Path

import casadi
import matplotlib.pyplot as plt
import numpy as np
from raddt_integrations.mpc import ControlLaw, distill_mpc

FEED_TEMPERATURE = 350.0  # K. The feed holds 1 mol/L, and replaces the tank's content once a minute
HEATING = 5e4 / 239  # K for each mol/L that reacts
COOLING = 5e4 / 23900  # 1/min
COLDEST, HOTTEST = 260.0, 330.0  # K, of the coolant
LIMIT = 372.0  # K, of the tank

SAMPLE_TIME = 0.05  # min
HORIZON = 10  # samples
SETPOINTS = np.repeat([340.0, 370.0, 350.0, 362.0, 335.0], [10, 40, 40, 40, 40])  # K, one for each sample

# The firmware. On a chip, x would come from two sensors and the coolant's temperature would go to a valve's loop.
FIRMWARE = r"""
#include <stdio.h>
#include "reactor.h"

int main(void)
{
    float x[2], setpoint, coolant;
    reactor_loop loop;
    reactor_init(&loop);
    while (scanf("%f %f %f", &x[0], &x[1], &setpoint) == 3) {
        int status = reactor_step(&loop, x, &setpoint, NULL, &coolant);
        printf("%.9g %d\n", coolant, status);
        fflush(stdout);
    }
    return 0;
}
"""


# The plant and its cost are written once. They take numbers, arrays of many states, and CasADi's symbols.
def rate_constant(temperature):
    exp = casadi.exp if isinstance(temperature, casadi.SX) else np.exp
    return 7.2e10 * exp(-8750 / temperature)


def slopes(concentration, temperature, coolant):
    """The balances of the reactant and of heat, for each minute."""
    reaction = rate_constant(temperature) * concentration
    warming = FEED_TEMPERATURE - temperature + HEATING * reaction + COOLING * (coolant - temperature)
    return 1 - concentration - reaction, warming


def step(x, u):
    """The concentration and the temperature one sample later, by two Runge-Kutta steps."""
    x, h = [x[0], x[1]], SAMPLE_TIME / 2
    for _ in range(2):
        k1 = slopes(*x, u[0])
        k2 = slopes(x[0] + h / 2 * k1[0], x[1] + h / 2 * k1[1], u[0])
        k3 = slopes(x[0] + h / 2 * k2[0], x[1] + h / 2 * k2[1], u[0])
        k4 = slopes(x[0] + h * k3[0], x[1] + h * k3[1], u[0])
        x = [x[i] + h / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]) for i in range(2)]
    return x


def rest(setpoint):
    """The concentration and the coolant's temperature that hold a setpoint."""
    concentration = 1 / (1 + rate_constant(setpoint))
    return concentration, setpoint - slopes(concentration, setpoint, setpoint)[1] / COOLING


def cost(x, u, r):
    concentration, coolant = rest(r[0])
    return 100 * (x[0] - concentration) ** 2 + (x[1] - r[0]) ** 2 + 0.02 * (u[0] - coolant) ** 2


def make_mpc():
    """mpc(x, r): the first input of the best plan, or None where IPOPT fails. Passing the limit is dear."""
    given, plan, slack = casadi.SX.sym("given", 3), casadi.SX.sym("plan", 3, HORIZON), casadi.SX.sym("slack")
    x, r = given[:2], given[2:]
    total, gaps, peaks = 0, [], []
    for k in range(HORIZON):
        u, reached = plan[:1, k], plan[1:, k]
        total += cost(x, u, r)
        predicted = step(x, u)
        gaps += [100 * (predicted[0] - reached[0]), predicted[1] - reached[1]]
        peaks.append(reached[1] - slack)
        x = reached
    total += 5 * cost(x, [rest(r[0])[1]], r) + 1000 * slack

    unknowns, constraints = casadi.vertcat(casadi.vec(plan), slack), casadi.vertcat(*gaps, *peaks)
    ipopt = {"print_level": 0, "sb": "yes", "tol": 1e-6, "max_iter": 60, "mu_init": 1e-2}
    options = {"print_time": False, "show_eval_warnings": False, "ipopt": ipopt}
    solver = casadi.nlpsol("mpc", "ipopt", {"x": unknowns, "p": given, "f": total / 100, "g": constraints}, options)
    bounds = {
        "lbx": [COLDEST, 0, 280] * HORIZON + [0],
        "ubx": [HOTTEST, 1, 400] * HORIZON + [30],
        "lbg": [0] * len(gaps) + [-np.inf] * HORIZON,
        "ubg": [0] * len(gaps) + [LIMIT] * HORIZON,
    }

    def mpc(x, r):
        guess = [290, x[0], min(x[1], LIMIT)] * HORIZON + [0]  # not the last plan: a law must not remember
        solution = solver(x0=guess, p=[*x, *r], **bounds)
        return np.clip([float(solution["x"][0])], COLDEST, HOTTEST) if solver.stats()["success"] else None

    return mpc


def make_problem():
    return ControlLaw(
        make_mpc(),
        step,
        cost=cost,
        vectorized=True,
        u_min=COLDEST,
        u_max=HOTTEST,
        x_max=[None, LIMIT],
        sample_min=[0.15, 330],
        sample_max=[0.8, 368],
        reference_min=335,
        reference_max=370,
        state_names=["concentration", "temperature"],
        input_names=["coolant"],
        reference_names=["setpoint"],
    )


def simulate(control):
    """(samples, 3): the concentration, the temperature and the coolant's, under `control(x, setpoint)`."""
    x = [rest(SETPOINTS[0])[0], SETPOINTS[0]]
    samples = []
    for setpoint in SETPOINTS:
        u = control(x, setpoint)
        samples.append([*x, *u])
        x = step(x, u)
    return np.array(samples)


def simulate_in_c(controller, folder):
    """The same run, with the compiled firmware as the controller. Also returns its statuses."""
    (folder / "reactor.c").write_text(controller.to_c("reactor"), encoding="utf-8")
    (folder / "reactor.h").write_text(controller.to_c_header("reactor"), encoding="utf-8")
    (folder / "main.c").write_text(FIRMWARE, encoding="utf-8")
    subprocess.run(["cc", "-O2", "main.c", "reactor.c", "-o", "reactor"], cwd=folder, check=True)
    firmware, statuses = folder.resolve() / "reactor", set()

    with subprocess.Popen(firmware, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chip:

        def control(x, setpoint):
            print(*x, setpoint, file=chip.stdin, flush=True)
            coolant, status = chip.stdout.readline().split()
            statuses.add(int(status))
            return [float(coolant)]

        return simulate(control), sorted(statuses)


def plot(in_c, exact, n_bytes, path):
    time = SAMPLE_TIME * np.arange(len(SETPOINTS))
    figure, (temperature, concentration, coolant) = plt.subplots(
        3, sharex=True, figsize=(7, 6), height_ratios=[2, 1, 1], layout="constrained"
    )
    temperature.step(time, SETPOINTS, where="post", color="0.6", label="setpoint")
    for samples, style, label in ((in_c, "C0-", "compiled C"), (exact, "k:", "nonlinear MPC")):
        concentration.plot(time, samples[:, 0], style)
        temperature.plot(time, samples[:, 1], style, label=label)
        coolant.step(time, samples[:, 2], style, where="post")
    for ax, bound in ((temperature, LIMIT), (coolant, COLDEST), (coolant, HOTTEST)):
        ax.axhline(bound, color="C3", linewidth=0.8)
    temperature.set(ylabel="temperature, K", title=f"A reactor, run by {n_bytes:,} bytes of tables. Bounds are red.")
    temperature.legend(loc="lower center")
    concentration.set(ylabel="concentration,\nmol/L")
    coolant.set(ylabel="coolant, K", xlabel="time, min")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def total_cost(samples):
    return cost(samples.T[:2], samples.T[2:], [SETPOINTS]).sum()


def main(folder, **options):
    """`options` go to `distill_mpc`."""
    problem = make_problem()
    result = distill_mpc(problem, seed=0, **{"max_bytes": 2000, "max_excess_cost": 0.02} | options)
    controller = result.controller
    print(result.report)

    folder.mkdir(parents=True, exist_ok=True)
    in_c, statuses = simulate_in_c(controller, folder)
    exact = simulate(problem.start().step)
    plot(in_c, exact, controller.nbytes, folder / "reactor_to_c.png")

    print(f"\nPeak temperature {in_c[:, 1].max():.2f} K, where {LIMIT:.0f} are allowed")
    print(f"This run costs {total_cost(in_c) / total_cost(exact):.1%} of the MPC's")
    loop = controller.start()
    in_python = np.concatenate([loop.step(x, setpoint) for x, setpoint in zip(in_c[:, :2], SETPOINTS, strict=True)])
    difference = np.abs(in_c[:, 2] - in_python).max()
    print(f"C: {controller.nbytes} bytes of tables, statuses {statuses}, at most {difference:.1e} K from Python")
    print(f"The plot and the C are in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/reactor_to_c"))
