"""Distilled controllers beside exact MPC, a small MLP and PPOPT. They are measured here, and not by their reports."""

import multiprocessing
import time
import warnings
from functools import partial

import daqp
import numpy as np
from c_timing import mlp_c, run_c
from common import ROOT, markdown, parser, publish, remembered, timed, use_one_thread
from raddt_integrations.mpc import LinearMPC, distill_mpc
from sklearn.neural_network import MLPRegressor

from raddt_layer import storage

FOLDER = ROOT / "benchmarks/mpc_problems"
NAMES = ["bemporad2002", "double_integrator", "cart_pendulum", "quadruple_tank", "oscillating_masses", "quadrotor"]
RUNS, COSTED_RUNS, STEPS, PPOPT_SECONDS = 10_000, 1000, 300, 45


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
        """Each run's cost, whether it violates, and its final distance. Exact MPC has NaN where it gets infeasible."""
        cost, violated = np.zeros(len(x)), np.zeros(len(x), bool)
        for _ in range(STEPS):
            u, finite = np.full((len(x), len(self.span)), np.nan), np.isfinite(x).all(axis=1)
            u[finite] = law(x[finite])
            cost += (x @ self.Q * x).sum(axis=1) + (u @ self.R * u).sum(axis=1)
            x = (x @ self.A.T + u @ self.B.T).clip(-1e6, 1e6)
            violated |= (np.maximum(self.x_min - x, x - self.x_max) > 0.01 * self.half_width).any(axis=1)
        return cost, violated, np.abs(x / self.half_width).max(axis=1)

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
        infos = [daqp.solve(H, F @ x, G, high - S @ x, low - S @ x)[3] for x in states]
        return [1e6 * float(np.mean([info[key] for info in infos])) for key in ("setup_time", "solve_time")]


def judge(case, law, source):
    x, exact = case.feasible(RUNS, 1000)
    cost, violated, distance = case.run(law, x)
    best = case.run(lambda x: case.problem.solve(x).u, x[:COSTED_RUNS])[0]
    nanoseconds, compiled = run_c(source, x, len(case.span))
    return {
        "rmse": float(np.sqrt(np.mean(((law(x) - exact) / case.span) ** 2))),
        "cost": float(cost[:COSTED_RUNS][np.isfinite(best)].sum() / np.nansum(best) - 1),
        "violating": float(violated.mean()),
        "diverged": int((distance > 1).sum()),
        "offset": float(distance[distance <= 1].max(initial=0)),
        "ns": nanoseconds,
        "c_error": float(np.abs((compiled.clip(case.u_min, case.u_max) - law(np.float32(x))) / case.span).max()),
    }


def tree(name, seed):
    case = Case(name)
    result, seconds = timed(distill_mpc, case.problem, seed, progress=False)
    controller, report = result.controller, result.report
    if name == "double_integrator" and seed == 0:
        controller.plot_regions().figure.savefig(ROOT / "docs/images/mpc_regions.png", dpi=80)
    return judge(case, controller, controller.to_c("model")) | {
        "seconds": seconds,
        "bytes": controller.nbytes,
        "tightening": report.tightening,
        "proved": [name for name, claim in report.claims.items() if claim.proved],
        "jump": report.claims["largest jump"].bound,
        "daqp": case.daqp_microseconds(case.feasible(2000, 1000)[0]),
    }


def mlp(name):
    case, start = Case(name), time.perf_counter()
    x, u = case.feasible(20_000, 0)
    model = MLPRegressor(hidden_layer_sizes=(32, 32), max_iter=60, learning_rate_init=3e-3, tol=0, random_state=0)
    model.fit(x / case.half_width, (u / case.span).squeeze())
    model.coefs_[0] /= case.half_width[:, None]
    model.coefs_[-1] *= case.span
    model.intercepts_[-1] *= case.span
    seconds, (source, size) = time.perf_counter() - start, mlp_c(model)
    result = judge(case, lambda x: model.predict(x).reshape(len(x), -1).clip(case.u_min, case.u_max), source)
    return result | {"seconds": seconds, "bytes": size}


def _ppopt(name):
    from ppopt.mp_solvers.solve_mpqp import mpqp_algorithm, solve_mpqp
    from ppopt.mpqp_program import MPQP_Program
    from ppopt.solver import Solver

    case, start = Case(name), time.perf_counter()
    H, F, G, S, low, high = case.condensed()
    G, n, limits = np.vstack([np.eye(len(H)), G]), len(case.A), np.append(high, -low)
    A, b, shift = (array[limits < 1e20] for array in (np.vstack([G, -G]), limits[:, None], np.vstack([-S, S])))
    box = np.vstack([np.eye(n), -np.eye(n)]), np.append(case.sample_max, -case.sample_min)[:, None]
    solver = Solver({"lp": "glpk", "qp": "daqp"})
    regions = solve_mpqp(MPQP_Program(A, b, 0 * H[:, :1], F, H, *box, shift, solver=solver), mpqp_algorithm.geometric)
    floats = sum((len(region.E) + len(case.span)) * (n + 1) for region in regions.critical_regions)
    return f"{len(regions.critical_regions)} regions, {4 * floats:,} bytes, {time.perf_counter() - start:.0f} s"


def ppopt(name):
    with multiprocessing.Pool(1) as pool:
        try:
            return pool.apply_async(_ppopt, [name]).get(PPOPT_SECONDS)
        except multiprocessing.TimeoutError:
            return f"unfinished after {PPOPT_SECONDS} s"


def row(name, how, runs):
    worst = {key: max(run[key] for run in runs) for key in ("rmse", "cost", "violating", "diverged", "offset")}
    shares = (f"{100 * round(worst[key], 6) + 0:.3g} %" for key in ("rmse", "cost", "violating"))
    offset = "< 1e-6" if worst["offset"] < 1e-6 else f"{worst['offset']:.0e}"
    sizes = f"{max(run['bytes'] for run in runs):,}", f"{max(run['seconds'] for run in runs):.0f}"
    return [name, how, *shares, worst["diverged"], offset, *sizes, f"{np.median([run['ns'] for run in runs]):.0f}"]


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--seeds", type=int, default=2)
    seeds = range(arguments.parse_args().seeds)
    use_one_thread()
    warnings.simplefilter("ignore")
    rows, exact = [], []
    for name in NAMES:
        runs = [remembered(("mpc", name, seed), partial(tree, name, seed)) for seed in seeds]
        rows += [row(name, "trees", runs), row("", "MLP", [remembered(("mpc", name, "mlp"), partial(mlp, name))])]
        (setup, solve), ns = np.median([run["daqp"] for run in runs], axis=0), np.median([run["ns"] for run in runs])
        hopeless = exact and "regions" not in exact[-1][-1]  # each problem is larger than the one before
        exact.append(
            [
                name,
                f"{setup + solve:.1f} ({solve:.1f})",
                f"{1000 * (setup + solve) / ns:.0f} ({1000 * solve / ns:.0f})",
                f"{max(run['c_error'] for run in runs):.0e}",
                f"{max(run['tightening'] for run in runs):.0%}",
                "proved" if all("state bounds" in run["proved"] for run in runs) else "no",
                "not proved" if any(run["jump"] is None for run in runs) else f"{max(run['jump'] for run in runs):.2%}",
                "not tried" if hopeless else remembered(("mpc", name, "ppopt"), partial(ppopt, name)),
            ]
        )
        print(*rows[-2:], exact[-1], sep="\n", flush=True)
    measures = ["RMSE", "excess cost", "violating", "diverged", "offset", "bytes", "seconds", "C, ns"]
    publish("mpc", markdown(["problem", "", *measures], rows))
    header = ["problem", "DAQP, µs", "C is faster by", "C − Python", "tightened", "state bounds", "jump", "PPOPT"]
    publish("mpc-exact", markdown(header, exact))


if __name__ == "__main__":
    main()
