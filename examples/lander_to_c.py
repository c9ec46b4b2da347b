"""Train an MLP to land, distil it into a tree, plot that, and fly with its compiled C. Takes a few minutes.

Run as `python examples/lander_to_c.py [folder]`. Needs the extras `rl` and `plot`, `gymnasium[box2d]`, and `cc`.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from raddt_integrations.sb3 import distill_policy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer.export import c_cost, plot_tree, to_c

ENV = "LunarLander-v3"
FEATURES = ["x", "height", "x speed", "climb", "tilt", "spin", "left leg", "right leg"]
ACTIONS = ["coast", "left engine", "main engine", "right engine"]


def train_teacher(steps):
    # Given the id alone, SB3 turns rendering on, and the lander then slows as its exhaust particles pile up.
    env = VecNormalize(make_vec_env(lambda: gym.make(ENV), 16, seed=0), gamma=0.995)
    settings = {"n_steps": 256, "batch_size": 512, "gamma": 0.995, "gae_lambda": 0.98}
    return PPO("MlpPolicy", env, learning_rate=lambda left: 1e-3 * left, seed=0, **settings).learn(steps)


def compile_tree(tree, folder):
    """The C function `int lander_predict(const float *x, float *y)`."""
    (folder / "lander.c").write_text(to_c(tree, "lander"), encoding="utf-8")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "lander.c", "-o", "lander.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder.resolve() / "lander.so")).lander_predict


def fly(predict, env, seed):
    """The return of one episode in which the C function chooses every action."""
    observation, _ = env.reset(seed=seed)
    action = np.empty(1, np.float32)
    total = 0.0
    while True:
        if predict(observation.ctypes, action.ctypes) != 0:
            raise RuntimeError(f"the controller refused the observation {observation}")
        observation, reward, terminated, truncated, _ = env.step(int(action[0]))
        total += reward
        if terminated or truncated:
            return total


def main(folder, steps=400_000, effort=1.0, episodes=20):
    teacher = train_teacher(steps)
    names = {"feature_names": FEATURES, "action_names": ACTIONS}
    tree = distill_policy(teacher, teacher.get_env(), depth=4, seed=0, leaves="linear", effort=effort, **names).tree

    folder.mkdir(parents=True, exist_ok=True)
    tree.save(folder / "lander.json")
    plot_tree(tree, max_depth=3).figure.savefig(folder / "lander.png")
    predict = compile_tree(tree, folder)
    env = gym.make(ENV)
    mean_return = np.mean([fly(predict, env, seed=1000 + episode) for episode in range(episodes)])
    print(f"C with {c_cost(tree).table_bytes} bytes of tables: mean return {mean_return:.0f}; 200 counts as solved")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/lander_to_c"))
