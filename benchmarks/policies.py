"""Tree policies in Stable-Baselines3, beside its MLP with the same settings and steps."""

import runpy
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from common import ROOT, markdown, median_seconds, parser, publish, remembered, timed, use_one_thread
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize


class Task(NamedTuple):
    env: str
    algorithm: type
    steps: int
    settings: dict
    tree: dict
    seeds: int = 3
    normalize: bool = False
    keep_best: bool = False  # by 10 validation episodes, 40 times in the run


QUICK_PPO = {"n_steps": 128, "batch_size": 256}
LANDER_PPO = {
    "n_steps": 256,
    "batch_size": 512,
    "gamma": 0.995,
    "gae_lambda": 0.98,
    "learning_rate": LinearSchedule(1e-3, 5e-5, 1),
}
CALM_PPO = LANDER_PPO | {"policy_kwargs": {"log_std_init": -1.2}}  # with more noise a lander never comes to rest
ZOO_DQN = {  # RL Baselines3 Zoo's for CartPole, with SB3's default network
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
TASKS = {
    "cartpole": Task("CartPole-v1", PPO, 100_000, QUICK_PPO, {"depth": 2}),
    "acrobot": Task("Acrobot-v1", PPO, 200_000, QUICK_PPO, {"depth": 2}),
    "pendulum": Task("Pendulum-v1", SAC, 20_000, {"learning_rate": 1e-3}, {"depth": 3}, seeds=1),
    "lander": Task(
        "LunarLander-v3",
        PPO,
        500_000,
        LANDER_PPO,
        {"depth": 3, "leaves": "linear"},
        normalize=True,
    ),
    "lander-continuous": Task(
        "LunarLanderContinuous-v3", PPO, 1_000_000, CALM_PPO, {"depth": 3}, seeds=1, normalize=True
    ),
    "a2c": Task("CartPole-v1", A2C, 100_000, {"gamma": 0.99}, {"depth": 2}, normalize=True),
    "dqn": Task("CartPole-v1", DQN, 50_000, ZOO_DQN, {"depth": 2}, keep_best=True),
    "td3": Task(
        "Pendulum-v1",
        TD3,
        15_000,
        {"learning_starts": 1000, "policy_kwargs": {"net_arch": [64, 64]}},
        {"depth": 3},
        seeds=1,
    ),
    "walker": Task(
        "BipedalWalker-v3",
        PPO,
        300_000,
        LANDER_PPO | {"gamma": 0.99, "gae_lambda": 0.95, "policy_kwargs": {"log_std_init": -0.7}},
        {"depth": 3},
        seeds=1,
        normalize=True,
    ),
}


def environments(task, count, seed, **options):
    return make_vec_env(lambda: gym.make(task.env), count, seed, **options)


def mean_return(policy, task, normalization=None):
    """Over 100 episodes that training has not seen."""
    env = environments(task, 20, 10_000)
    if normalization is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = normalization.obs_rms
    return float(evaluate_policy(policy, env, 100)[0])


def microseconds(policy, task):
    observation = gym.make(task.env).reset(seed=0)[0]
    return 1e6 * median_seconds(partial(policy.predict, observation, deterministic=True), budget=0.1)


def train(task, policy, seed, tree=None, callbacks=()):
    env = environments(task, 16 if task.algorithm in (PPO, A2C) else 1, seed)
    settings = task.settings | {"policy_kwargs": task.settings.get("policy_kwargs", {}) | (tree or {})}
    model = task.algorithm(
        policy, VecNormalize(env, gamma=settings["gamma"]) if task.normalize else env, seed=seed, **settings
    )
    with tempfile.TemporaryDirectory() as folder:
        if task.keep_best:
            options = {"n_eval_episodes": 10, "eval_freq": task.steps // 40, "best_model_save_path": folder}
            callbacks = [*callbacks, EvalCallback(environments(task, 10, 5_000), verbose=0, **options)]
        seconds = timed(model.learn, task.steps, callback=list(callbacks))[1]
        if task.keep_best:
            model = task.algorithm.load(f"{folder}/best_model")
    episodes = list(zip(env.env_method("get_episode_lengths"), env.env_method("get_episode_rewards"), strict=True))
    ends = np.concatenate([np.cumsum(lengths) for lengths, _ in episodes]) * env.num_envs
    returns, period = np.concatenate([returns for _, returns in episodes]), np.minimum(ends * 20 // task.steps, 19)
    curve = [float(returns[period == k].mean()) if (period == k).any() else np.nan for k in range(20)]
    return model, {"seconds": seconds, "curve": curve}


def describe(policy, task):
    tree = policy.tree
    weights = np.count_nonzero(tree.split_weight) + (
        0 if tree.leaf_weight is None else np.count_nonzero(tree.leaf_weight)
    )
    return {
        "return": mean_return(policy, task),
        "leaves": tree.n_leaves,
        "weights": int(weights),
        "us": microseconds(policy, task),
    }


def mlp(name, seed):
    task = TASKS[name]
    model, result = train(task, "MlpPolicy", seed)
    return result | {"return": mean_return(model, task, model.get_vec_normalize_env()), "us": microseconds(model, task)}


def direct(name, seed):
    from raddt_integrations import sb3

    task = TASKS[name]
    policy = {SAC: sb3.TreeSACPolicy, TD3: sb3.TreeTD3Policy, DQN: sb3.TreeDQNPolicy}.get(
        task.algorithm, sb3.TreePolicy
    )
    model, result = train(task, policy, seed, task.tree, [sb3.AlphaCallback()])
    return result | describe(sb3.freeze_policy(model), task)


def measure(name, how):
    return [
        remembered(("policy", name, how.__name__, seed), partial(how, name, seed)) for seed in range(TASKS[name].seeds)
    ]


def table_row(name):
    task = TASKS[name]
    options = task.tree
    theirs = measure(name, mlp)
    ours = measure(name, direct)

    def median(runs, key):
        return np.median([run[key] for run in runs])

    def returns(runs):
        return f"{median(runs, 'return'):.1f}" + f" ({min(run['return'] for run in runs):.1f})" * (len(runs) > 1)

    method = f"{task.algorithm.__name__}, {task.steps:,} steps"
    seconds = f"{median(ours, 'seconds'):.0f} ({median(theirs, 'seconds'):.0f})"
    sizes = (f"{median(ours, key):.0f}" for key in ("leaves", "weights"))
    depth = f"{options['depth']}" + ", linear" * (options.get("leaves") == "linear")
    return [
        task.env,
        method,
        depth,
        returns(ours),
        returns(theirs),
        *sizes,
        seconds,
        f"{median(ours, 'us'):.0f} ({median(theirs, 'us'):.0f})",
    ]


class NetworkActor(torch.nn.Module):
    """The single-file PPO's peer: a Gaussian around an MLP, started as is usual for PPO."""

    def __init__(self, network, n_observations, n_actions, _continuous):
        super().__init__()
        self.mean = network(n_observations, n_actions)
        self.log_std = torch.nn.Parameter(torch.zeros(n_actions))
        for layer, gain in zip(self.mean[::2], (2**0.5, 2**0.5, 0.01), strict=True):
            torch.nn.init.orthogonal_(layer.weight, gain)
            torch.nn.init.zeros_(layer.bias)

    def forward(self, observations):
        return torch.distributions.Independent(
            torch.distributions.Normal(self.mean(observations), self.log_std.exp()), 1
        )

    def observe(self, observations):
        """It keeps no statistics."""

    def predict(self, observations):
        return self.mean(torch.tensor(observations, dtype=torch.float32)).numpy(force=True)


def single_file_rows(env="InvertedPendulum-v5", steps=41_000):
    example = runpy.run_path(str(ROOT / "examples/single_file_ppo.py"))

    def run(make_actor, seed):
        actor, seconds = timed(example["train"], env, steps, seed, make_actor)
        policy = actor if isinstance(actor, NetworkActor) else actor.freeze()
        return [example["mean_return"](policy.predict, env, 100), seconds]

    for name, make_actor in ("TreeActor", example["TreeActor"]), ("MLP", partial(NetworkActor, example["network"])):
        runs = np.array([remembered(("single file", name, seed), partial(run, make_actor, seed)) for seed in range(5)])
        yield [name, *(f"{value:.0f}" for value in (*runs[:, 0], np.median(runs[:, 1])))]


def plot_curves(names):
    figure, panels = plt.subplots(1, len(names), figsize=(3.2 * len(names), 3), layout="constrained", squeeze=False)
    for axes, name in zip(panels.flat, names, strict=True):
        task = TASKS[name]
        for how, colour, label in ((mlp, "0.6", "MLP"), (direct, "tab:blue", "tree")):
            for seed, run in enumerate(measure(name, how)):
                steps = (np.arange(20) + 0.5) / 20 * task.steps / 1000
                axes.plot(steps, run["curve"], color=colour, label=None if seed else label)
        axes.set(title=task.env, xlabel="thousand steps")
    panels[0, 0].set_ylabel("return in training")
    panels[0, 0].legend()
    figure.savefig(ROOT / "docs/images/learning_curves.png", dpi=85)


def main():
    arguments = parser(__doc__, data=False)
    parts = [*TASKS, "seeds", "single-file"]
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = arguments.parse_args().only
    use_one_thread()
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    if "seeds" in chosen:
        returns = [direct("cartpole", seed)["return"] for seed in range(100, 116)]
        publish("policy-seeds", f"Mean {np.mean(returns):.1f}, worst {min(returns):.1f}.")
    if "single-file" in chosen:
        header = ["actor", *(f"seed {seed}" for seed in range(5)), "seconds"]
        publish("single-file", markdown(header, list(single_file_rows())))
    if not (chosen := [name for name in chosen if name in TASKS]):
        return
    header = ["task", "how", "depth", "frozen tree", "MLP", "leaves", "weights", "seconds (MLP)", "`predict`, µs (MLP)"]
    publish("policies", markdown(header, [table_row(name) for name in chosen]))
    if curves := [name for name in chosen if TASKS[name].seeds > 1 and name not in ("a2c", "dqn")]:
        plot_curves(curves)


if __name__ == "__main__":
    main()
