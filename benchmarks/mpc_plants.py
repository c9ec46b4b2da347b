"""Published plants in their scenarios: the compiled loop beside exact MPC. All are simulated from their files."""

import ctypes
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import ROOT, markdown, parser, percent, publish, remembered, timed, use_one_thread
from raddt_integrations.mpc import LinearMPC, distill_mpc
from raddt_integrations.mpc.loop.loop import BatchLoop
from raddt_integrations.mpc.problem.formulation import formulation_of
from scipy.signal import cont2discrete

from raddt_layer import storage

FOLDER = ROOT / "benchmarks/mpc_problems"
COSTED_RUNS = 300
SETPOINTS = 10  # in a run, one each second
SETTLING_STEPS = 200  # after the last

MANY_LOOPS = """
size_t loop_size(void) { return sizeof(model_loop); }
void init_all(model_loop *loops, int runs) { for (int i = 0; i < runs; ++i) model_init(loops + i); }
void step_all(model_loop *loops, int runs, const float *y, const float *r, const float *v, float *u, int inputs)
{
    for (int i = 0; i < runs; ++i)
        model_step(loops + i, y + i * model_N_SENSORS, r + i * model_N_REFERENCES, v, u + i * inputs);
}
"""


class Scenario(NamedTuple):
    """All are deviations from the operating point. `references` is (steps, runs, tracked outputs)."""

    name: str
    references: np.ndarray
    measured: tuple = ()
    unmeasured: tuple = ()
    input_gain: float = 1.0


class Runs(NamedTuple):
    """Each has one entry for each run."""

    cost: np.ndarray
    overshoot: np.ndarray  # over the distance of the bound from the operating point
    offset: np.ndarray  # at the end, over the setpoint's range


class Plant:
    def __init__(self, name):
        self.data = storage.read_json(FOLDER / f"{name}.json")
        self.A, self.B = self.get("A"), self.get("B")
        n, m = self.B.shape
        self.C = self.get("C", np.eye(n))
        if self.data.get("continuous"):
            self.A, self.B, *_ = cont2discrete((self.A, self.B, self.C, 0), self.data["sample_time"])
        self.x_op = self.get("x_op", np.zeros(n))
        self.u_op = self.get("u_op", np.zeros(m))
        self.sensors = self.C[self.data.get("measured_outputs", slice(None))]
        self.tracked = self.C[self.data["tracked_outputs"]]
        self.reference_box = self.bounds("reference") - self.tracked @ self.x_op
        self.output_box = self.bounds("y" if "y_min" in self.data else "x") - self.C @ self.x_op

    def get(self, key, default=0.0):
        return np.array(self.data.get(key, default), float)

    def bounds(self, prefix):
        """(2, size), with NaN for no bound."""
        return np.stack([self.get(f"{prefix}_min"), self.get(f"{prefix}_max")])

    def run(self, start, scenario):
        """`start(runs)` gives a function from absolute measurements, setpoints and disturbances to the inputs."""
        n, n_runs = len(self.A), scenario.references.shape[1]
        B = scenario.input_gain * self.B
        drift = self.get("B_measured", np.zeros((n, 0))) @ scenario.measured
        drift += self.get("B_unmeasured", np.zeros((n, 0))) @ scenario.unmeasured
        at_rest = np.block([[np.eye(n) - self.A, -B], [self.tracked, np.zeros((len(self.tracked), B.shape[1]))]])
        measured = self.get("measured_op", []) + scenario.measured

        step = start(n_runs)
        x = np.zeros((n_runs, n))
        previous = np.zeros((n_runs, B.shape[1]))
        cost = np.zeros(n_runs)
        overshoot = np.zeros(n_runs)
        for reference in scenario.references:
            u = step((x + self.x_op) @ self.sensors.T, reference + self.tracked @ self.x_op, measured) - self.u_op
            steady = np.linalg.solve(at_rest, np.hstack([np.tile(drift, (n_runs, 1)), reference]).T).T
            error = x - steady[:, :n]
            terms = {"Q": error, "Q_y": error @ self.C.T, "R": u - steady[:, n:], "R_du": u - previous}
            cost += sum((self.get(weight) * value**2).sum(axis=1) for weight, value in terms.items())
            x = x @ self.A.T + u @ B.T + drift
            previous = u
            overshoot = np.fmax(overshoot, np.nanmax((x @ self.C.T)[:, None] / self.output_box - 1, axis=(1, 2)))
        offset = np.abs(x @ self.tracked.T - scenario.references[-1]) / np.ptp(self.reference_box, axis=0)
        return Runs(cost, overshoot, offset.max(axis=1))


def held(setpoints):
    """References that stay at the setpoints (runs, tracked outputs)."""
    return np.tile(setpoints, (SETTLING_STEPS, 1, 1))


def changing(plant, n_runs):
    setpoints = np.random.default_rng(1000).uniform(*plant.reference_box, (SETPOINTS, n_runs, len(plant.tracked)))
    each_second = setpoints.repeat(round(1 / plant.data["sample_time"]), axis=0)
    return Scenario(f"{n_runs:,} runs of new setpoints", np.vstack([each_second, held(setpoints[-1])]))


def scenarios(name, plant):
    if name == "dc_servo":
        return [Scenario("a step of π", held([[np.pi]])), changing(plant, 10_000)]
    if name == "afti16":
        return [Scenario("a pitch step of 10°", held([[0.0, 10.0]])), changing(plant, 10_000)]
    corners = np.stack(np.meshgrid(*plant.reference_box.T), axis=-1).reshape(-1, 2)
    return [Scenario("corners, both disturbances, `B` × 0.9", held(corners), (3.0,), (0.01,), 0.9)]


def compiled(controller):
    with tempfile.TemporaryDirectory() as folder:
        source = controller.to_c_header("model") + controller.to_c("model") + MANY_LOOPS
        Path(folder, "model.c").write_text(source, encoding="utf-8")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/model.so")


def start_c(library, n_inputs, n_runs):
    loops = ctypes.create_string_buffer(n_runs * library.loop_size())
    library.init_all(loops, n_runs)

    def step(*signals):
        arrays = [np.ascontiguousarray(signal, np.float32) for signal in signals]
        u = np.empty((n_runs, n_inputs), np.float32)
        library.step_all(loops, n_runs, *(array.ctypes for array in [*arrays, u]), n_inputs)
        return u

    return step


def start_exact(problem, n_runs):
    formulation = formulation_of(problem)
    return BatchLoop(formulation.loop_design, formulation.exact_law(), n_runs).step


def difference_from_python(plant, controller, start, scenario):
    """The largest, over the input range, on the first run. Each of the two closes its own loop."""
    inputs = {"C": [], "Python": []}
    loop = controller.start()
    steps = {"C": start(1), "Python": lambda y, reference, measured: loop.step(y, reference, measured)[None]}

    def recorded(language, *signals):
        inputs[language].append(steps[language](*signals))
        return inputs[language][-1]

    first_run = scenario._replace(references=scenario.references[:, :1])
    for language in inputs:
        plant.run(lambda _, language=language: partial(recorded, language), first_run)
    return float(np.max(np.abs(np.subtract(*inputs.values())) / np.ptp(plant.bounds("u"), axis=0)))


def measure(name, seed):
    plant = Plant(name)
    problem = LinearMPC.from_json(FOLDER / f"{name}.json")
    result, seconds = timed(distill_mpc, problem, seed, progress=False)
    start = partial(start_c, compiled(result.controller), len(plant.u_op))
    figures = {}
    for scenario in scenarios(name, plant):
        runs = plant.run(start, scenario)
        costed = scenario._replace(references=scenario.references[:, :COSTED_RUNS])
        exact = plant.run(partial(start_exact, problem), costed)
        figures[scenario.name] = {
            "violating": float((runs.overshoot > 0).mean()),
            "overshoot": float(runs.overshoot.max()),
            "exact overshoot": float(exact.overshoot.max()),
            "cost": float(runs.cost[:COSTED_RUNS].sum() / exact.cost.sum() - 1),
            "offset": float(runs.offset.max()),
            "c_error": difference_from_python(plant, result.controller, start, scenario),
        }
    return {
        "scenarios": figures,
        "bytes": result.controller.nbytes,
        "seconds": seconds,
        "meets_tolerance": result.report.meets_tolerance,
        "proved": [name for name, claim in result.report.claims.items() if claim.proved],
        "report": str(result.report),
    }


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--seeds", type=int, default=2)
    seeds = range(arguments.parse_args().seeds)
    use_one_thread()
    warnings.simplefilter("ignore")
    controllers, rows = [], []
    shares = ["violating", "overshoot", "exact overshoot", "cost", "offset"]
    for name in ("dc_servo", "afti16", "cstr"):
        runs = [remembered(("mpc plants", name, seed), partial(measure, name, seed)) for seed in seeds]
        for scenario in runs[0]["scenarios"]:
            worst = {key: max(run["scenarios"][scenario][key] for run in runs) for key in [*shares, "c_error"]}
            rows.append([name, scenario, *(percent(worst[key]) for key in shares), f"{worst['c_error']:.0e}"])
        proved = [claim for claim in runs[0]["proved"] if all(claim in run["proved"] for run in runs)]
        controllers.append(
            [
                name,
                f"{max(run['bytes'] for run in runs):,}",
                f"{max(run['seconds'] for run in runs):.0f}",
                "meets it" if all(run["meets_tolerance"] for run in runs) else "misses it",
                "; ".join(claim for claim in proved if claim != "largest jump"),
            ]
        )
    measures = ["violating", "overshoot", "exact MPC's", "excess cost", "offset", "C − Python"]
    publish("mpc-scenarios", markdown(["plant", "scenario", *measures], rows))
    publish("mpc-plants", markdown(["plant", "bytes", "seconds", "tolerance", "proved"], controllers))


if __name__ == "__main__":
    main()
