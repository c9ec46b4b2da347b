"""`distill_policy` with its defaults, under limits on the tree's size, beside its teacher."""

import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import teachers
from common import markdown, parser, publish, remembered, timed, use_one_thread
from gymnasium.spaces import MultiDiscrete
from gymnasium.wrappers import TransformObservation
from raddt_integrations.sb3 import distill_policy

SEEDS = range(3)
SLOW_TASKS = ("BipedalWalker-v3", "HalfCheetah-v5")  # which run with the first seed alone
TEST_SEEDS = range(10_000, 10_100)
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))
TAXI_DISCOUNT = 0.99
TAXI_SWEEPS = 100  # far more than the steps of any trip


class Limits(NamedTuple):
    max_leaf_nodes: int
    max_features_per_split: int | None = None
    max_features_per_leaf: int | None = None


TASKS = {
    "Hopper-v5": Limits(4, 2, 4),
    "Swimmer-v5": Limits(2, 1, 2),
    "BipedalWalker-v3": Limits(4, 2, 10),
    "LunarLander-v3": Limits(8, 2),
    "HalfCheetah-v5": Limits(16),
    TAXI: Limits(64, 1),
}


def make_env(name):
    """Taxi is observed as its four factors: row, column, passenger and destination."""
    env = gym.make(name)
    if name != TAXI:
        return env
    factors = MultiDiscrete([5, 5, 5, 4])
    return TransformObservation(env, lambda state: np.array(np.unravel_index(state, factors.nvec)), factors)


def taxi_teacher():
    """Optimal, by value iteration."""
    taxi = gym.make(TAXI).unwrapped
    outcomes = np.array([[options[0] for options in actions.values()] for actions in taxi.P.values()])
    _, following, reward, is_done = np.moveaxis(outcomes, -1, 0)
    worth = np.zeros_like(reward)
    for _ in range(TAXI_SWEEPS):
        worth = reward + TAXI_DISCOUNT * (1 - is_done) * worth.max(axis=1)[following.astype(int)]
    return lambda factors: worth[taxi.encode(*factors)].argmax()


def load_teacher(folder, name):
    return taxi_teacher() if name == TAXI else teachers.load(folder, name)


def mean_return(act, name):
    env = make_env(name)
    total = 0.0
    for seed in TEST_SEEDS:
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total += float(reward)
            is_over = terminated or truncated
    return total / len(TEST_SEEDS)


def distilled(folder, name, seed):
    arguments = (load_teacher(folder, name), make_env(name))
    with mock.patch("time.monotonic", time.process_time):  # its time limit, as on a core of its own
        student, seconds = timed(distill_policy, *arguments, seed=seed, **TASKS[name]._asdict())
    return {
        "return": mean_return(lambda observation: student.predict(observation)[0][()], name),
        "leaves": student.report.n_leaves,
        "weights": student.report.n_weights,
        "seconds": seconds,
    }


def table_row(folder, name):
    seeds = SEEDS[:1] if name in SLOW_TASKS else SEEDS
    runs = [remembered(("small policy", name, seed), partial(distilled, folder, name, seed)) for seed in seeds]
    teachers_return = remembered(("teacher", name), lambda: mean_return(load_teacher(folder, name), name))
    returns = [run["return"] for run in runs]
    return [
        name,
        " / ".join(str(limit or "-") for limit in TASKS[name]),
        f"{teachers_return:.4g}" if teachers_return < 1000 else f"{teachers_return:,.0f}",
        *(f"{value:.3g}" if value < 1000 else f"{value:,.0f}" for value in (np.median(returns), min(returns))),
        f"{np.median([run['leaves'] for run in runs]):.0f}",
        f"{np.median([run['weights'] for run in runs]):,.0f}",
        f"{max(run['seconds'] for run in runs):.0f}",
    ]


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("teachers", type=Path, help="the teachers' folder; docs/benchmarks.md gives its layout")
    arguments.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    given = arguments.parse_args()
    use_one_thread()
    warnings.filterwarnings("ignore", "the tree falls well short")
    header = ["task", "limits", "teacher", "tree", "worst seed", "leaves", "weights", "most seconds"]
    publish("small policies", markdown(header, [table_row(given.teachers, name) for name in given.only]))


if __name__ == "__main__":
    main()
