"""SB3 takes a GPU by default, so every policy and tool must work on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.sb3 import (
    AlphaCallback,
    TreeDQNPolicy,
    TreePolicy,
    TreeSACPolicy,
    TreeTD3Policy,
    distill_policy,
    freeze_policy,
)
from sb3_contrib import TQC, TRPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

ON_POLICY = {"n_steps": 8, "batch_size": 8}
OFF_POLICY = {"learning_starts": 12, "batch_size": 8, "buffer_size": 100}
CASES = {
    "PPO": (PPO, TreePolicy, "CartPole-v1", ON_POLICY | {"n_epochs": 1}),
    "A2C": (A2C, TreePolicy, "Pendulum-v1", {"n_steps": 8}),
    "TRPO": (TRPO, TreePolicy, "CartPole-v1", ON_POLICY | {"cg_max_steps": 2, "n_critic_updates": 1}),
    "SAC": (SAC, TreeSACPolicy, "Pendulum-v1", OFF_POLICY),
    "TQC": (TQC, TreeSACPolicy, "Pendulum-v1", OFF_POLICY),
    "TD3": (TD3, TreeTD3Policy, "Pendulum-v1", OFF_POLICY),
    "DQN": (DQN, TreeDQNPolicy, "CartPole-v1", OFF_POLICY),
}


def trained(name, device, **options):
    algorithm, policy, env, settings = CASES[name]
    model = algorithm(policy, env, seed=0, device=device, **settings, **options)
    return model.learn(16, callback=AlphaCallback(guard=False))


def observations_for(model):
    return np.random.default_rng(0).normal(size=(20, *model.observation_space.shape)).astype(np.float32)


def assert_same_actions(model, frozen):
    seen = observations_for(model)
    assert_allclose(model.predict(seen, deterministic=True)[0], frozen.predict(seen)[0], atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_policy_learns_and_loads_on_the_device(name, device, tmp_path):
    model = trained(name, device)
    assert model._n_updates > 0
    frozen = freeze_policy(model)
    assert_same_actions(model, frozen)

    model.save(tmp_path / "model")
    for place in (device, "cpu"):
        assert_same_actions(type(model).load(tmp_path / "model", device=place), frozen)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_frozen_policy_is_fine_tuned_on_the_device(name, device):
    start = freeze_policy(trained(name, device))
    model = trained(name, device, policy_kwargs={"init": start})
    assert freeze_policy(model).tree.n_leaves == start.tree.n_leaves
    assert_same_actions(model, freeze_policy(model))


@pytest.mark.filterwarnings("ignore:.*max_episode_steps")
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_teacher_on_the_device_is_distilled(algorithm, device):
    teacher = algorithm("MlpPolicy", "CartPole-v1", seed=0, device=device)
    student = distill_policy(teacher, "CartPole-v1", 1, 0, effort=0.001, max_episode_steps=8, polish=False)
    assert student.report.mean_return > 5
