"""Fine-tuning from `init`: good trees must keep their return, and mediocre ones must gain."""

from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from common import ROOT, markdown, parser, publish, remembered, timed, use_one_thread
from policies import QUICK_PPO
from raddt_integrations.sb3 import AlphaCallback, FrozenPolicy, TreePolicy, TreeSACPolicy, freeze_policy
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from raddt_layer import FrozenTree, OutputMap

EPISODES = 30
FIRST_SEED = 1000  # of the episodes that score a tree, which training does not use
SMALL_CRITICS = {"net_arch": [64, 64]}  # SAC's usual ones take several times as long

TREES = {
    "distilled, dense": FrozenTree.load(ROOT / "benchmarks/students/hopper_dense.json"),
    "distilled, sparse": FrozenTree.load(ROOT / "benchmarks/students/hopper_sparse.json"),
    "push as far as the pole leans": FrozenTree.from_arrays(
        np.zeros((0, 4)), [], [[0]], [[[0.01, 1, 0.01, 0.01]]], output_map=OutputMap("clip", (-3,), (3,))
    ),
    "push where the pole leans": FrozenTree.from_arrays(
        [[0, 0, 1, 0.01]], [0], [[1, 0], [0, 1]], output_map=OutputMap("argmax", groups=(2,))
    ),
}


class Task(NamedTuple):
    env: str
    tree: str
    algorithm: type
    steps: int
    seeds: int
    n_envs: int = 1
    settings: dict | None = None


TASKS = [
    Task("Hopper-v5", "distilled, dense", PPO, 20_000, 1),
    Task("Hopper-v5", "distilled, sparse", PPO, 20_000, 4),
    Task("Hopper-v5", "distilled, sparse", SAC, 8_000, 1),
    Task("CartPole-v1", "push where the pole leans", PPO, 100_000, 1, 16, QUICK_PPO),
    Task("InvertedPendulum-v5", "push as far as the pole leans", PPO, 100_000, 1, 16, QUICK_PPO),
]


def mean_return(tree, env_id):
    env = gym.make(env_id)
    policy = FrozenPolicy(tree, env.observation_space, env.action_space)
    total = 0.0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=FIRST_SEED + episode)
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy.predict(observation)[0])
            total += float(reward)
            ended = terminated or truncated
    return total / EPISODES


def n_weights(tree):
    arrays = [tree.split_weight] if tree.leaf_weight is None else [tree.split_weight, tree.leaf_weight]
    return int(sum(np.count_nonzero(array) for array in arrays))


def tune(task, seed):
    policy, options = (TreePolicy, {}) if task.algorithm is PPO else (TreeSACPolicy, SMALL_CRITICS)
    env = make_vec_env(task.env, task.n_envs)
    model = task.algorithm(
        policy, env, seed=seed, policy_kwargs={"init": TREES[task.tree]} | options, **task.settings or {}
    )
    _, seconds = timed(model.learn, task.steps, AlphaCallback())
    tree = freeze_policy(model).tree
    return {"return": mean_return(tree, task.env), "weights": n_weights(tree), "seconds": seconds}


def row(task):
    init = TREES[task.tree]
    key = ("fine-tuning", task.env, task.tree)
    how = f"{task.algorithm.__name__}, {task.steps:,} steps"
    before = remembered(key, partial(mean_return, init, task.env))
    runs = [remembered((*key, how, seed), partial(tune, task, seed)) for seed in range(task.seeds)]
    after = "; ".join(f"{run['return']:,.0f}" for run in runs)
    weights = f"{n_weights(init)} → {max(run['weights'] for run in runs)}"
    return (
        task.env,
        task.tree,
        how,
        f"{before:,.0f}",
        after,
        weights,
        f"{np.median([run['seconds'] for run in runs]):.0f}",
    )


if __name__ == "__main__":
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    header = ["task", "init", "how", "before", "after, by seed", "non-zero weights", "seconds"]
    publish("fine-tuning", markdown(header, [row(task) for task in TASKS]))
