"""CartPole, from stock PPO to printed rules, in under a minute. Needs the extra `rl`."""

import torch
from raddt_integrations.sb3 import AlphaCallback, TreePolicy, freeze_policy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from raddt_layer.export import to_rules


def main(steps=80_000):
    env = make_vec_env("CartPole-v1", 16, seed=0)
    model = PPO(TreePolicy, env, n_steps=128, batch_size=256, policy_kwargs={"depth": 2}, seed=0)
    model.learn(steps, callback=AlphaCallback())
    names = {"feature_names": ["position", "velocity", "angle", "spin"], "action_names": ["push left", "push right"]}
    policy = freeze_policy(model, prune_on=env, **names)
    print(to_rules(policy.tree, digits=3))
    print(f"\nMean return of the frozen tree: {evaluate_policy(policy, env, 100)[0]:.0f} of 500")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the networks are too small to gain from more
    main()
