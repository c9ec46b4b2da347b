"""CartPole, from stock PPO to short rules and their plot, in under a minute.

Run as `python examples/cartpole_rules.py [folder]`. Needs the extras `rl` and `plot`.
"""

import sys
from pathlib import Path

import torch
from raddt_integrations.sb3 import AlphaCallback, TreePolicy, freeze_policy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from raddt_layer.export import plot_tree, to_rules

NAMES = {"feature_names": ["position", "velocity", "angle", "spin"], "action_names": ["push left", "push right"]}


def main(folder, steps=100_000):
    env = make_vec_env("CartPole-v1", 16, seed=0)
    limits = {"max_leaf_nodes": 4, "max_features_per_split": 1}
    model = PPO(TreePolicy, env, n_steps=128, batch_size=256, policy_kwargs=limits, seed=0)
    model.learn(steps, callback=AlphaCallback())
    policy = freeze_policy(model, prune_on=env, **NAMES)
    print(to_rules(policy.tree, digits=3))
    print(f"\nMean return of the frozen tree: {evaluate_policy(policy, env, 100)[0]:.0f} of 500")
    folder.mkdir(parents=True, exist_ok=True)
    plot_tree(policy.tree).figure.savefig(folder / "cartpole.png")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the networks are too small to gain from more
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/cartpole_rules"))
