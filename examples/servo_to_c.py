"""A DC servo from its JSON to compiled C in closed loop. Only the load angle is measured, and the torque is bounded.

Run as `python examples/servo_to_c.py [folder]`. Needs the extras `mpc` and `plot`, and a C compiler.
"""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from raddt_integrations.mpc import LinearMPC, distill_mpc
from scipy.signal import cont2discrete

PROBLEM = Path(__file__).parents[1] / "benchmarks/mpc_problems/dc_servo.json"
SETPOINTS = np.repeat([np.pi, 1.0, -1.0, 0.0], [60, 40, 50, 40])  # radians, one for each sample

# The firmware. On a chip, the angle would come from an encoder and the voltage would go to an amplifier.
FIRMWARE = r"""
#include <stdio.h>
#include "servo.h"

int main(void)
{
    float angle, setpoint, voltage;
    servo_loop loop;
    servo_init(&loop);
    while (scanf("%f %f", &angle, &setpoint) == 2) {
        int status = servo_step(&loop, &angle, &setpoint, NULL, &voltage);
        printf("%.9g %d\n", voltage, status);
        fflush(stdout);
    }
    return 0;
}
"""


def simulate(servo, step):
    """(samples, 3): the angle, the torque and the voltage, under the controller `step(angle, setpoint)`."""
    A, B, C = (np.array(servo[key], float) for key in "ABC")
    A, B, *_ = cont2discrete((A, B, C, 0), servo["sample_time"])
    x = np.zeros(len(A))
    samples = []
    for setpoint in SETPOINTS:
        angle, torque = C @ x
        u = step(angle, setpoint)
        samples.append([angle, torque, *u])
        x = A @ x + B @ u
    return np.array(samples)


def simulate_in_c(servo, controller, folder):
    """The same run, with the compiled firmware as the controller. Also returns its statuses."""
    (folder / "servo.c").write_text(controller.to_c("servo"), encoding="utf-8")
    (folder / "servo.h").write_text(controller.to_c_header("servo"), encoding="utf-8")
    (folder / "main.c").write_text(FIRMWARE, encoding="utf-8")
    subprocess.run(["cc", "-O2", "main.c", "servo.c", "-o", "servo"], cwd=folder, check=True)
    statuses = set()

    with subprocess.Popen(folder.resolve() / "servo", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chip:

        def step(angle, setpoint):
            print(angle, setpoint, file=chip.stdin, flush=True)
            voltage, status = chip.stdout.readline().split()
            statuses.add(int(status))
            return [float(voltage)]

        return simulate(servo, step), sorted(statuses)


def plot(servo, in_c, exact, path):
    time = servo["sample_time"] * np.arange(len(SETPOINTS))
    figure, (angle, torque, voltage) = plt.subplots(3, sharex=True, figsize=(7, 5.5), layout="constrained")
    angle.step(time, SETPOINTS, where="post", color="0.6", label="setpoint")
    for samples, style, label in ((in_c, "C0-", "compiled C"), (exact, "k:", "exact MPC")):
        angle.plot(time, samples[:, 0], style, label=label)
        torque.plot(time, samples[:, 1], style)
        voltage.step(time, samples[:, 2], style, where="post")
    for side in ("min", "max"):
        torque.axhline(servo[f"y_{side}"][1], color="C3", linewidth=0.8)
        voltage.axhline(servo[f"u_{side}"][0], color="C3", linewidth=0.8)
    angle.set(ylabel="load angle, rad", title="A servo, from the load angle alone. Bounds are red.")
    angle.legend()
    torque.set(ylabel="shaft torque, N·m")
    voltage.set(ylabel="voltage, V", xlabel="time, s")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def main(folder, **options):
    """`options` go to `distill_mpc`."""
    problem = LinearMPC.from_json(PROBLEM)
    result = distill_mpc(problem, seed=0, **options)
    controller = result.controller
    print(result.report)

    folder.mkdir(parents=True, exist_ok=True)
    servo = json.loads(PROBLEM.read_text(encoding="utf-8"))
    in_c, statuses = simulate_in_c(servo, controller, folder)
    in_python = simulate(servo, controller.start().step)
    exact = simulate(servo, problem.start().step)
    plot(servo, in_c, exact, folder / "servo.png")

    print(f"\nPeak torque {np.abs(in_c[:, 1]).max():.2f} N·m, where {servo['y_max'][1]:.2f} are allowed")
    difference = np.abs(in_c - in_python)[:, 2].max()
    print(f"C: {controller.nbytes} bytes of tables, statuses {statuses}, at most {difference:.1e} V from Python")
    print(f"The plot and the C are in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/servo_to_c"))
