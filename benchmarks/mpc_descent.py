"""Controllers that descend on their closed-loop cost, beside an MLP of as many bytes that is imitated and tuned alike.

They are measured here, on other starts, and not by their reports.
"""

import warnings
from functools import partial
from unittest.mock import patch

import mpc
import numpy as np
import torch
from common import markdown, parser, percent, publish, remembered, timed, use_one_thread
from mpc_problems import inverter, reactor, swing_up
from raddt_integrations.mpc import distill_mpc
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.distill.distillation import Distiller
from torch import nn

from raddt_layer.export import c_cost

LINEAR = ["oscillating_masses", "quadrotor", "cart_pendulum"]
NONLINEAR = {"reactor": reactor, "swing_up": swing_up, "inverter": inverter}
COSTED = {"reactor": (80, 30), "swing_up": (100, 45), "inverter": (60, 300)}  # runs, and the steps of each
RUNS = 20_000
IMITATION_STEPS = 3000


def starts(name, count):
    """The reactor rests at one setpoint and gets another. The inverter's voltage has 120 to 220 V."""
    rng = np.random.default_rng(1000)
    if name == "reactor":
        earlier, setpoint = rng.uniform(335, 370, (count, 2)).T
        return np.column_stack([reactor.rest(earlier)[0], earlier, setpoint])
    bounds = NONLINEAR[name].BOUNDS
    x = rng.uniform(bounds["sample_min"], bounds["sample_max"], (count, len(bounds["sample_min"])))
    if name == "inverter":
        volts = rng.uniform(120, 220, count) * np.exp(2j * np.pi * rng.random(count))
        x[:, 2], x[:, 3], x[:, 4:] = volts.real, volts.imag, x[:, 4:].round()
    return x


def run(name, law, x, steps):
    """Each run's cost, and its states (steps, runs, states)."""
    plant, cost, states = NONLINEAR[name], 0, []
    for _ in range(steps):
        u = law(np.nan_to_num(x).clip(-1e6, 1e6)).T
        own, *references = [part for part in np.vsplit(x.T, [len(plant.BOUNDS["sample_min"])]) if len(part)]
        with np.errstate(all="ignore"):
            cost = cost + plant.cost(own, u, *references)
            x = np.vstack([plant.step(own, u), *references]).T
        states.append(x)
    return cost, np.array(states)


def exact_costs(name):
    """NaN for a run in which the solver fails."""
    law, (count, steps) = NONLINEAR[name].make_law(), COSTED[name]
    n_states = len(NONLINEAR[name].BOUNDS["sample_min"])

    def move(x):
        u = law(*filter(len, np.split(x, [n_states])))
        return [np.nan] if u is None else u

    return run(name, lambda x: np.array([move(row) for row in x]), starts(name, count), steps)[0].tolist()


def judge(name, law):
    """The excess cost, and the runs that fail by the plant's own test."""
    if name in LINEAR:
        figures = mpc.judge(mpc.Case(name), law)
        return {"cost": figures["cost"], "failed": figures["violating"]}
    count, steps = COSTED[name]
    exact = np.array(remembered(("descent", name, "exact"), partial(exact_costs, name)))
    cost = run(name, law, starts(name, count), steps)[0][np.isfinite(exact)].sum() / np.nansum(exact) - 1
    failed = np.zeros(1)
    if name == "reactor":
        failed = ~(run(name, law, starts(name, RUNS), 60)[1][..., 1] <= reactor.LIMIT + 1).all(axis=0)
    elif name == "swing_up":
        failed = np.abs(run(name, law, starts(name, RUNS), 100)[1][-1, :, 0]) > 0.1
    return {"cost": float(cost), "failed": float(failed.mean())}


class MLP(nn.Module):
    """Two hidden layers, as wide as `n_bytes` allow, in the units that the trees are tuned in."""

    def __init__(self, n_bytes, states, units):
        super().__init__()
        n_in, n_out = states.shape[1], len(units.value_scale)
        width = max(w for w in range(1, 200) if w == 1 or 4 * (w * (n_in + w + n_out + 2) + n_out) <= n_bytes)
        self.layers = nn.Sequential(
            nn.Linear(n_in, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, n_out)
        )
        self.mean, self.spread = torch.tensor(states.mean(axis=0)), torch.tensor(states.std(axis=0))
        self.center, self.scale = units.value_center, units.value_scale

    def forward(self, x):
        return self.center + self.scale * self.layers(((x - self.mean) / self.spread).float())


def imitate(mlp, labels, safeguards):
    x, u = torch.tensor(labels.x), torch.tensor(labels.u)
    low, high = torch.tensor(safeguards.u_bounds)
    optimizer = torch.optim.Adam(mlp.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, IMITATION_STEPS)
    for rows in torch.randint(len(x), (IMITATION_STEPS, 512)):
        values, label = mlp(x[rows]), u[rows]
        if safeguards.u_values is None:
            is_clipped = ((label >= high - 1e-5) & (values > high)) | ((label <= low + 1e-5) & (values < low))
            loss = torch.where(is_clipped, 0, (values - label) / mlp.scale).square().mean()
        else:
            loss = nn.functional.cross_entropy(values, torch.cdist(label, torch.tensor(safeguards.u_values)).argmin(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def peer(name, distiller, controller):
    """On the trees' labels and hard starts, in their safeguards. It takes the gradient that served the trees best."""
    torch.manual_seed(0)
    safeguards, labels = law_of(controller).safeguards, distiller._sampler.labels
    mlp = MLP(sum(c_cost(tree).table_bytes for tree in controller.trees), labels.x, controller.trainable())
    imitate(mlp, labels, safeguards)

    def law(x):
        return safeguards(torch.tensor(x), mlp(torch.tensor(x))).numpy(force=True)

    imitated = judge(name, law)

    class Slower(distiller.gradients[0]):
        rate = 0.003  # an MLP takes smaller steps than a tree

    for _ in distiller.tuner.descend(mlp, mlp.parameters(), safeguards, Slower, caution=1.0):
        pass
    return {"imitated": imitated, "tuned": judge(name, law)}


def measure(name, seed):
    problem = mpc.Case(name).problem if name in LINEAR else NONLINEAR[name].problem()
    with patch.object(Distiller, "steps", autospec=True, side_effect=Distiller.steps) as steps:
        result, seconds = timed(distill_mpc, problem, seed, progress=False)
    if name in LINEAR:  # which spares mpc.py the same distillation
        remembered(("mpc", name, seed), partial(mpc.figures_of, name, seed, result, seconds))
    controller, report = result.controller, result.report
    figures = judge(name, controller) | {"bytes": controller.nbytes, "seconds": seconds, "misses": report.misses}
    figures["solves"] = None if name in LINEAR else report.solves
    figures["mlp"] = peer(name, steps.call_args.args[0], controller) if seed == 0 else None
    return figures


def row(name, runs):
    def each(show):
        return " / ".join(map(show, runs))

    def both(figures):
        return f"{percent(figures['cost'])}; {percent(figures['failed'])}"

    solves = "" if name in LINEAR else f"{max(run['solves'] for run in runs):,}"
    return [
        name,
        each(lambda run: f"{run['bytes']:,}"),
        each(lambda run: f"{100 * run['cost']:.2f}") + " %",
        percent(max(run["failed"] for run in runs)),
        f"{sum(not run['misses'] for run in runs)} of {len(runs)}",
        f"{max(run['seconds'] for run in runs):.0f}",
        solves,
        *map(both, runs[0]["mlp"].values()),
    ]


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments.add_argument("--only", nargs="+", help="measure these plants, and publish nothing")
    options = arguments.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore")
    runs = {}
    for name in options.only or [*LINEAR, *NONLINEAR]:
        for seed in options.seeds:
            runs.setdefault(name, []).append(remembered(("descent", name, seed), partial(measure, name, seed)))
            print(name, seed, runs[name][-1], flush=True)
    if not options.only:
        header = ["plant", "bytes", "excess cost", "failing runs", "within tolerance", "seconds", "solves"]
        rows = [row(*item) for item in runs.items()]
        publish("mpc-descent", markdown([*header, "MLP, imitated", "MLP, tuned"], rows))


if __name__ == "__main__":
    main()
