"""The CPU time of `learn()` with a tree policy, beside SB3's MLP with the same settings."""

import copy
import time
from functools import partial

import numpy as np
from common import markdown, parser, publish, timed, use_one_thread
from policies import QUICK_PPO, ZOO_DQN
from raddt_integrations.sb3 import AlphaCallback, TreeDQNPolicy, TreePolicy, TreeSACPolicy, TreeTD3Policy
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

TURNS = 20
SMALL_CRITICS = {"policy_kwargs": {"net_arch": [64, 64]}}  # beside which the actor's time shows
RUNS = [  # the algorithm, its tree policy, the environment, how many of them, steps a turn, and the settings
    (PPO, TreePolicy, "CartPole-v1", 8, 1024, QUICK_PPO),
    (PPO, TreePolicy, "Pendulum-v1", 1, 256, {"n_steps": 256}),
    (A2C, TreePolicy, "CartPole-v1", 1, 200, {}),
    (DQN, TreeDQNPolicy, "CartPole-v1", 1, 200, {}),
    (DQN, TreeDQNPolicy, "CartPole-v1", 1, 256, ZOO_DQN | {"learning_starts": 100}),
    (SAC, TreeSACPolicy, "Pendulum-v1", 1, 16, {"learning_starts": 8}),
    (TD3, TreeTD3Policy, "Pendulum-v1", 1, 16, SMALL_CRITICS | {"learning_starts": 8}),
]


def learner(algorithm, policy, env, n_envs, steps, settings):
    """A function that trains one model on for `steps` more."""
    model = algorithm(policy, make_vec_env(env, n_envs, seed=0), seed=0, device="cpu", **copy.deepcopy(settings))
    callback = None if policy == "MlpPolicy" else AlphaCallback(total_timesteps=(TURNS + 1) * steps)
    return partial(model.learn, steps, callback=callback, reset_num_timesteps=False)


def row(algorithm, policy, env, n_envs, steps, settings):
    learners = [learner(algorithm, kind, env, n_envs, steps, settings) for kind in (policy, "MlpPolicy")]
    turns = [[timed(learn, clock=time.process_time)[1] for learn in learners] for _ in range(TURNS + 1)]
    seconds = np.array(turns[1:])  # the first turn loads the kernels
    tree, mlp = 1e3 * np.median(seconds, axis=0) / steps
    ratio = np.median(seconds[:, 0] / seconds[:, 1])
    name = algorithm.__name__ + (", the Zoo's settings" if "train_freq" in settings else "")
    return [name, env, n_envs, f"{tree:.2f}", f"{mlp:.2f}", f"{ratio:.2f}"]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    header = ["algorithm", "environment", "environments", "tree, ms a step", "MLP", "ratio"]
    publish("policy speed", markdown(header, [row(*run) for run in RUNS]))


if __name__ == "__main__":
    main()
