"""Policies that PPO's `learn()` ends within limits on their size, beside the dense tree with the same steps."""

import warnings
from functools import partial

import numpy as np
from common import markdown, parser, publish, remembered, use_one_thread
from policies import TASKS, describe, train
from raddt_integrations import sb3

SEEDS = range(5)
NAMES = ("max_leaf_nodes", "max_features_per_split", "max_features_per_leaf")
CASES = {
    "cartpole": (100_000, (4, 1, None)),
    "lander": (1_000_000, (8, 2, None)),
    "lander-continuous": (1_500_000, (4, 2, 4)),
}


def run(task, options, seed):
    model, result = train(task, sb3.TreePolicy, seed, options, [sb3.AlphaCallback()])
    return {"seconds": result["seconds"]} | describe(sb3.freeze_policy(model), task)


def table_row(name):
    steps, limits = CASES[name]
    task, options = TASKS[name]._replace(steps=steps), dict(zip(NAMES, limits, strict=True))
    runs = [remembered(("limited", name, seed), partial(run, task, options, seed)) for seed in SEEDS]
    dense = remembered(("limited", name, "dense"), partial(run, task, {}, 0))
    returns, leaves, seconds = ([run[key] for run in runs] for key in ("return", "leaves", "seconds"))
    figures = np.median(returns), min(returns), np.median(leaves), np.median(seconds), dense["return"], dense["seconds"]
    return [task.env, f"{steps:,}", " / ".join(str(limit or "-") for limit in limits), *(f"{x:.0f}" for x in figures)]


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    use_one_thread()
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    rows = [table_row(name) for name in arguments.parse_args().only]
    header = ["task", "steps", "limits", "median of 5", "worst", "leaves", "seconds", "dense, seed 0", "its seconds"]
    publish("limited policies", markdown(header, rows))


if __name__ == "__main__":
    main()
