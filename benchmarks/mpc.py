"""Distilled controllers beside exact MPC, a small MLP and PPOPT. They are measured here, and not by their reports."""

import multiprocessing
import time
import warnings
from functools import cached_property, partial

import daqp
import numpy as np
import torch
from c_timing import mlp_c, run_c
from common import ROOT, markdown, parser, percent, publish, remembered, timed, use_one_thread
from raddt_integrations.mpc import LinearMPC, distill_mpc
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.distill.sampling import Sampler
from raddt_integrations.mpc.distill.shield_design import design_shield
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.starts import StartTrial
from sklearn.neural_network import MLPRegressor

from raddt_layer import storage

FOLDER = ROOT / "benchmarks/mpc_problems"
NAMES = ["bemporad2002", "double_integrator", "cart_pendulum", "quadruple_tank", "oscillating_masses", "quadrotor"]
RUNS = 10_000
COSTED_RUNS = 1000
STEPS = 300
VIOLATION = 0.01  # of a state's half-width
PPOPT_SECONDS = 45
DAQP_REPEATS = 3  # its clock is the wall's, so the quickest counts
MLP_RATES = (5e-3, 3e-3, 2e-3, 1e-3, 5e-4, 2e-4)  # one for each round
DEAD_WEIGHT = 1e-12  # a dead unit's weights decay to subnormal numbers, which would make its C slow
MLP_EPOCHS = 10  # in a round


class Case:
    def __init__(self, name):
        self.problem, data = LinearMPC.from_json(FOLDER / f"{name}.json"), storage.read_json(FOLDER / f"{name}.json")
        for key in ("A", "B", "Q", "R", "P", "u_min", "u_max", "sample_min", "sample_max"):
            setattr(self, key, np.array(data[key]))
        self.x_min = np.nan_to_num(np.array(data["x_min"], float), nan=-np.inf)
        self.x_max = np.nan_to_num(np.array(data["x_max"], float), nan=np.inf)
        self.half_width, self.span = (self.sample_max - self.sample_min) / 2, self.u_max - self.u_min

    def feasible(self, count, seed):
        x = np.random.default_rng(seed).uniform(self.sample_min, self.sample_max, (count * 5 // 4, len(self.A)))
        solution = self.problem.solve(x)
        return x[solution.feasible][:count], solution.u[solution.feasible][:count]

    def run(self, law, x):
        """Each run's cost, its overshoot, and its final distance. Exact MPC has NaN where it gets infeasible."""
        cost = np.zeros(len(x))
        overshoot = np.zeros(len(x))
        for _ in range(STEPS):
            u, finite = np.full((len(x), len(self.span)), np.nan), np.isfinite(x).all(axis=1)
            u[finite] = law(x[finite])
            cost += (x @ self.Q * x).sum(axis=1) + (u @ self.R * u).sum(axis=1)
            x = (x @ self.A.T + u @ self.B.T).clip(-1e6, 1e6)
            beyond = np.maximum(self.x_min - x, x - self.x_max) / self.half_width
            overshoot = np.fmax(overshoot, beyond.max(axis=1))
        return cost, overshoot, np.abs(x / self.half_width).max(axis=1)

    @cached_property
    def exact_costs(self):
        x, _ = self.feasible(RUNS, 1000)
        return self.run(lambda x: self.problem.solve(x).u, x[:COSTED_RUNS])[0]

    def condensed(self):
        """The textbook QP: minimise UᵀHU / 2 + (F x)ᵀU with low ≤ [U; G U + S x] ≤ high."""
        (n, m), horizon = self.B.shape, self.problem.horizon
        states = [np.eye(n, n + m * horizon)]
        for k in range(horizon):
            states.append(self.A @ states[-1] + self.B @ np.eye(m, n + m * horizon, n + k * m))
        cost = sum(s.T @ self.Q @ s for s in states[:-1]) + states[-1].T @ self.P @ states[-1]
        bounded = np.isfinite(self.x_min) | np.isfinite(self.x_max)
        rows = np.vstack([s[bounded] for s in states[1:]])
        low, high = (
            np.append(np.tile(u, horizon), np.tile(x[bounded], horizon)).clip(-1e30, 1e30)
            for u, x in ((self.u_min, self.x_min), (self.u_max, self.x_max))
        )
        S = np.vstack([np.zeros((m * horizon, n)), rows[:, :n]])
        return cost[n:, n:] + np.kron(np.eye(horizon), self.R), cost[n:, :n], rows[:, n:].copy(), S, low, high

    def daqp_microseconds(self, states):
        """By DAQP's own clock: its setup and its solve."""
        H, F, G, S, low, high = self.condensed()
        infos = [daqp.solve(H, F @ x, G, high - S @ x, low - S @ x)[3] for _ in range(DAQP_REPEATS) for x in states]
        seconds = np.reshape([[info["setup_time"], info["solve_time"]] for info in infos], (DAQP_REPEATS, -1, 2))
        return (1e6 * seconds.min(axis=0).mean(axis=0)).tolist()


def judge(case, law):
    x, exact = case.feasible(RUNS, 1000)
    cost, overshoot, distance = case.run(law, x)
    best = case.exact_costs
    return {
        "rmse": float(np.sqrt(np.mean(((law(x) - exact) / case.span) ** 2))),
        "cost": float(cost[:COSTED_RUNS][np.isfinite(best)].sum() / np.nansum(best) - 1),
        "violating": float((overshoot > VIOLATION).mean()),
        "overshoot": float(overshoot.max()),
        "diverged": int((distance > 1).sum()),
        "offset": float(distance[distance <= 1].max(initial=0)),
    }


def time_c(case, law, source):
    x, _ = case.feasible(RUNS, 1000)
    nanoseconds, compiled = run_c(source, x, len(case.span))
    difference = compiled.clip(case.u_min, case.u_max) - law(np.float32(x))
    return {"ns": nanoseconds, "c_error": float(np.abs(difference / case.span).max())}


def tree(name, seed):
    return figures_of(name, seed, *timed(distill_mpc, Case(name).problem, seed, progress=False))


def figures_of(name, seed, result, seconds):
    case = Case(name)
    controller, report = result.controller, result.report
    if name == "double_integrator" and seed == 0:
        controller.plot_regions().figure.savefig(ROOT / "docs/images/mpc_regions.png", dpi=80)
    figures = judge(case, controller) | time_c(case, controller, controller.to_c("model"))
    return figures | {
        "report": str(report),
        "seconds": seconds,
        "bytes": controller.nbytes,
        "meets_tolerance": report.meets_tolerance,
        "proved": [name for name, claim in report.claims.items() if claim.proved],
        "jump": report.claims["largest jump"].bound,
        "daqp": case.daqp_microseconds(case.feasible(2000, 1000)[0]),
    }


def forward(model, x):
    """`model.predict`, for any number of rows and outputs."""
    *hidden, (last_weight, last_bias) = zip(model.coefs_, model.intercepts_, strict=True)
    for weight, bias in hidden:
        x = np.maximum(x @ weight + bias, 0)
    return x @ last_weight + last_bias


def train_mlp(case, formulation, rng):
    """On the states that the trees start from, and in each later round also on those at which it fails."""
    trial = StartTrial(formulation, formulation.guard(rng), formulation.budget, rng)
    sampler = Sampler(trial, None)
    model = MLPRegressor(hidden_layer_sizes=(32, 32), batch_size=512, random_state=0)

    def law(x):
        return (case.span * forward(model, x / case.half_width)).clip(case.u_min, case.u_max)

    for round_number, rate in enumerate(MLP_RATES):
        if round_number > 0:
            sampler.refine(law)
        model.set_params(learning_rate_init=rate, max_iter=MLP_EPOCHS, tol=0, warm_start=True, n_iter_no_change=np.inf)
        labels = sampler.labels
        model.fit(np.float32(labels.x / case.half_width), np.float32(labels.u / case.span).squeeze())
    for weight in model.coefs_:
        weight[np.abs(weight) < DEAD_WEIGHT] = 0
    model.coefs_[0] /= case.half_width[:, None]
    model.coefs_[-1] *= case.span
    model.intercepts_[-1] *= case.span
    return model, trial.guard, sampler.domain


def mlps(name):
    """The figures of the clipped MLP, and of the same one within the trees' guard and shield."""
    torch.set_flush_denormal(True)  # for NumPy too
    case = Case(name)
    formulation = formulation_of(case.problem)
    rng = np.random.default_rng(0)
    (model, guard, domain), seconds = timed(train_mlp, case, formulation, rng)
    (shield, _), shield_seconds = timed(design_shield, formulation)
    safeguards = Safeguards.around(formulation.model, guard, domain, shield)
    torch.set_flush_denormal(False)
    source, size = mlp_c(model)

    def clipped(x):
        return forward(model, x).clip(case.u_min, case.u_max)

    plain = judge(case, clipped) | time_c(case, clipped, source) | {"seconds": seconds, "bytes": size}
    shielded = judge(case, safeguards.wrap(clipped))
    return plain, shielded | {"seconds": seconds + shield_seconds, "bytes": size + safeguards.nbytes}


def _ppopt(name):
    from ppopt.mp_solvers.solve_mpqp import mpqp_algorithm, solve_mpqp
    from ppopt.mpqp_program import MPQP_Program
    from ppopt.solver import Solver

    case, start = Case(name), time.process_time()
    H, F, G, S, low, high = case.condensed()
    G, n, limits = np.vstack([np.eye(len(H)), G]), len(case.A), np.append(high, -low)
    A, b, shift = (array[limits < 1e20] for array in (np.vstack([G, -G]), limits[:, None], np.vstack([-S, S])))
    box = np.vstack([np.eye(n), -np.eye(n)]), np.append(case.sample_max, -case.sample_min)[:, None]
    solver = Solver({"lp": "glpk", "qp": "daqp"})
    regions = solve_mpqp(MPQP_Program(A, b, 0 * H[:, :1], F, H, *box, shift, solver=solver), mpqp_algorithm.geometric)
    floats = sum((len(region.E) + len(case.span)) * (n + 1) for region in regions.critical_regions)
    return f"{len(regions.critical_regions)} regions, {4 * floats:,} bytes, {time.process_time() - start:.0f} s"


def ppopt(name):
    with multiprocessing.Pool(1) as pool:
        try:
            return pool.apply_async(_ppopt, [name]).get(PPOPT_SECONDS)
        except multiprocessing.TimeoutError:
            return f"unfinished after {PPOPT_SECONDS} s"


def row(name, how, runs):
    shares = ("rmse", "cost", "violating", "overshoot")
    worst = {key: max(run[key] for run in runs) for key in (*shares, "diverged", "offset", "bytes", "seconds")}
    percents = (percent(worst[key]) for key in shares)
    offset = "< 1e-6" if worst["offset"] < 1e-6 else f"{worst['offset']:.0e}"
    nanoseconds = f"{np.median([run['ns'] for run in runs]):.0f}" if "ns" in runs[0] else ""
    sizes = f"{worst['bytes']:,}", f"{worst['seconds']:.0f}"
    return [name, how, *percents, worst["diverged"], offset, *sizes, nanoseconds]


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--seeds", type=int, default=2)
    seeds = range(arguments.parse_args().seeds)
    use_one_thread()
    warnings.simplefilter("ignore")
    rows, exact = [], []
    for name in NAMES:
        runs = [remembered(("mpc", name, seed), partial(tree, name, seed)) for seed in seeds]
        plain, shielded = remembered(("mpc", name, "mlps"), partial(mlps, name))
        rows += [row(name, "trees", runs), row("", "MLP", [plain]), row("", "MLP, shielded", [shielded])]
        (setup, solve), ns = np.median([run["daqp"] for run in runs], axis=0), np.median([run["ns"] for run in runs])
        hopeless = exact and "regions" not in exact[-1][-1]  # each problem is larger than the one before
        exact.append(
            [
                name,
                f"{setup + solve:.1f} ({solve:.1f})",
                f"{1000 * (setup + solve) / ns:.0f} ({1000 * solve / ns:.0f})",
                f"{max(run['c_error'] for run in runs):.0e}",
                "meets it" if all(run["meets_tolerance"] for run in runs) else "misses it",
                "proved" if all("state bounds" in run["proved"] for run in runs) else "no",
                "not proved" if any(run["jump"] is None for run in runs) else f"{max(run['jump'] for run in runs):.2%}",
                "not tried" if hopeless else remembered(("mpc", name, "ppopt"), partial(ppopt, name)),
            ]
        )
        print(*rows[-3:], exact[-1], sep="\n", flush=True)
    measures = ["RMSE", "excess cost", "violating", "overshoot", "diverged", "offset", "bytes", "seconds", "C, ns"]
    publish("mpc", markdown(["problem", "", *measures], rows))
    of_report = ["tolerance", "state bounds", "jump"]
    header = ["problem", "DAQP, µs", "C is faster by", "C − Python", *of_report, "PPOPT"]
    publish("mpc-exact", markdown(header, exact))


if __name__ == "__main__":
    main()
