"""Limits on the tree in `policy_kwargs`."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose
from raddt_integrations.sb3 import (
    AlphaCallback,
    FrozenPolicy,
    TreeDQNPolicy,
    TreePolicy,
    TreeSACPolicy,
    TreeTD3Policy,
    freeze_policy,
)
from raddt_integrations.sb3.distill import distillation
from raddt_integrations.sb3.distill.budget import Budget
from raddt_integrations.sb3.frozen.arena import Arena
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecCheckNan, VecNormalize

from raddt_layer import FrozenTree

LIMITS = {"max_leaf_nodes": 3, "max_features_per_split": 1}
ROWS = np.random.default_rng(0).uniform(0, 10, (200, 3)).astype(np.float32)
SMALL_BUFFER = {"buffer_size": 500, "batch_size": 16, "train_freq": 16, "learning_starts": 32}


@pytest.fixture(autouse=True)
def _quick_fits(monkeypatch):
    monkeypatch.setattr(distillation, "QUICK_EFFORT", 0.0)


class Thermostat(gym.Env):
    """The higher action is right where the second entry exceeds 5."""

    observation_space = Box(0, 10, (3,))

    def __init__(self, action_space):
        self.action_space, self.n_steps = action_space, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.state = 0, self.np_random.uniform(0, 10, 3).astype(np.float32)
        return self.state, {}

    def step(self, action):
        reward = float(np.sum(action)) * np.sign(self.state[1] - 5)
        self.age, self.n_steps = self.age + 1, self.n_steps + 1
        self.state = self.np_random.uniform(0, 10, 3).astype(np.float32)
        return self.state, reward, False, self.age == 10, {}


def make(action_space=Discrete(2), n_envs=2):  # noqa: B008
    return make_vec_env(lambda: Thermostat(action_space), n_envs, seed=0)


def steps_taken(env):
    return sum(env.get_attr("n_steps"))


def assert_within_limits(model, vec_normalize=None):
    policy = freeze_policy(model)
    for tree in (policy.tree, model.policy.tree.freeze()):
        assert tree.n_leaves <= 3
        assert (np.count_nonzero(tree.split_weight, axis=1) <= 1).all()
        assert tree.leaf_weight is None or (tree.leaf_weight.any(axis=1).sum(axis=1) <= 2).all()
    seen = ROWS if vec_normalize is None else vec_normalize.normalize_obs(ROWS)
    for predicted in model.predict(seen, deterministic=True), model.policy.predict(seen, deterministic=False):
        assert_allclose(predicted[0], policy.predict(ROWS)[0], atol=1e-4)
    return policy


def test_ppo_ends_on_the_one_split_that_matters_also_after_a_resume(tmp_path):
    env = VecNormalize(make())
    model = PPO(TreePolicy, env, n_steps=64, n_epochs=4, seed=0, policy_kwargs=LIMITS)
    checkpoints = CheckpointCallback(1000, tmp_path, "run", save_vecnormalize=True)
    model.learn(6000, [AlphaCallback(), checkpoints])
    assert steps_taken(env) == model.num_timesteps <= 6000

    resumed_env = VecNormalize.load(tmp_path / "run_vecnormalize_2000_steps.pkl", make())
    resumed = PPO.load(tmp_path / "run_2000_steps", resumed_env)
    assert resumed.policy.tree.n_leaves == 8
    with pytest.warns(UserWarning, match="dense tree, which ignores the limits"):
        freeze_policy(resumed)
    resumed.learn(4000, AlphaCallback(), reset_num_timesteps=False)
    assert steps_taken(resumed_env) <= 4000
    for policy in assert_within_limits(model, env), assert_within_limits(resumed, resumed_env):
        assert np.mean(policy.predict(ROWS)[0] == (ROWS[:, 1] > 5)) > 0.9

    model.save(tmp_path / "ended")
    loaded = PPO.load(tmp_path / "ended", env)
    assert_allclose(freeze_policy(loaded).tree.split_threshold, freeze_policy(model).tree.split_threshold)
    policy = assert_within_limits(loaded.learn(2000, AlphaCallback(), reset_num_timesteps=False), env)
    assert np.mean(policy.predict(ROWS)[0] == (ROWS[:, 1] > 5)) > 0.85


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (A2C, TreePolicy, {}),
        (SAC, TreeSACPolicy, SMALL_BUFFER),
        (TD3, TreeTD3Policy, SMALL_BUFFER),
        (DQN, TreeDQNPolicy, SMALL_BUFFER),
    ],
)
def test_other_algorithms(algorithm, policy, options, tmp_path):
    env = make() if algorithm is DQN else VecCheckNan(make(Box(-1, 3, (2,))))  # its environments step together
    limits = LIMITS | {"max_features_per_leaf": 2, "net_arch": [8]}
    model = algorithm(policy, env, seed=0, policy_kwargs=limits, **options).learn(600, AlphaCallback())
    assert steps_taken(env) == model.num_timesteps <= 600
    actions = assert_within_limits(model).predict(ROWS)[0]
    model.save(tmp_path / "model")
    assert_allclose(assert_within_limits(algorithm.load(tmp_path / "model")).predict(ROWS)[0], actions)
    assert copy.deepcopy(model.policy).tree.n_leaves == model.policy.tree.n_leaves


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"), [(A2C, TreePolicy, {}), (TD3, TreeTD3Policy, SMALL_BUFFER)]
)
def test_an_interrupted_second_run_keeps_the_small_tree(algorithm, policy, options, tmp_path):
    env = VecNormalize(make(Box(-1, 3, (2,))))
    limits = LIMITS | {"max_features_per_leaf": 2, "net_arch": [8]}
    model = algorithm(policy, env, seed=0, policy_kwargs=limits, **options).learn(400, AlphaCallback())
    actions = freeze_policy(model).predict(ROWS)[0]
    env.training = False  # or the statistics move under the tree

    def interrupt(*_):
        if model.num_timesteps < 500:
            return True
        model.save(tmp_path / "checkpoint")
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.learn(9000, [AlphaCallback(), ConvertCallback(interrupt)], reset_num_timesteps=False)
    assert_allclose(
        assert_within_limits(algorithm.load(tmp_path / "checkpoint"), env).predict(ROWS)[0], actions, atol=1e-4
    )
    assert_allclose(freeze_policy(model).predict(ROWS)[0], actions, atol=1e-4)
    assert_allclose(model.predict(env.normalize_obs(ROWS), deterministic=True)[0], actions, atol=1e-4)


def test_a_run_that_is_stopped_keeps_the_limits_and_plays_no_more():
    env = make()
    model = PPO(TreePolicy, env, n_steps=32, seed=0, policy_kwargs=LIMITS)
    with pytest.warns(UserWarning, match="with more steps"):
        model.learn(10_000, [AlphaCallback(), StopTrainingOnMaxEpisodes(10)])
    assert steps_taken(env) == 200
    assert_within_limits(model)


@pytest.mark.parametrize("steps", [10, 65, 70])
def test_a_run_with_no_steps_to_spare_keeps_the_limits(steps):
    model = PPO(TreePolicy, make(), n_steps=32, n_epochs=1, seed=0, policy_kwargs=LIMITS)
    with pytest.warns(UserWarning, match="with more steps"):
        assert_within_limits(model.learn(steps, AlphaCallback()))


def test_a_leaf_that_adds_nothing_to_the_return_goes():
    """The environment ignores the second entry of the action, by which two of the leaves differ."""
    actions = Box(-1, 1, (2,))
    arena = Arena(gym.wrappers.TransformAction(Thermostat(actions), lambda action: action[:1], actions), seed=0)
    tree = FrozenTree.from_nodes([2, 3], [1, 4], [[0, 1, 0], [1, 0, 0]], [5, 5], [[-1, 0], [1, 0], [1, 1]])
    job = distillation.Distillation(None, None, Budget(arena, 8000), None)
    job.best = FrozenPolicy(tree, arena.observation_space, actions)
    job.drop_needless_leaves()
    assert job.best.tree.split_weight.tolist() == [[0, 1, 0]]


def test_bad_limits():
    with pytest.raises(ValueError, match=r"max_leaf_nodes must be .* got 0"):
        PPO(TreePolicy, make(), policy_kwargs={"max_leaf_nodes": 0})
    model = PPO(TreePolicy, make(), n_steps=32, policy_kwargs=LIMITS)
    with pytest.raises(
        ValueError, match=r"need learn.*AlphaCallback.* drop max_leaf_nodes and max_features_per_split$"
    ):
        model.learn(100)
    with pytest.raises(ValueError, match="distill_policy"):
        PPO(TreePolicy, make(), policy_kwargs=LIMITS | {"init": FrozenTree.from_arrays([[0, 1, 0]], [5], [[0], [1]])})
