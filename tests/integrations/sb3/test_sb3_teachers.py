"""Teachers beyond plain SB3, and models that were loaded, copied, compiled or given another order of keys."""

import copy
import pickle
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import AlphaCallback, FrozenPolicy, distill_policy, freeze_policy
from raddt_integrations.sb3.distill import report
from raddt_integrations.sb3.distill.teachers import Teacher
from raddt_integrations.sb3.frozen.arena import Arena
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor
from test_sb3 import BOX, CHOICE, environment, model_for, observations

from raddt_layer import FrozenTree, OutputMap

QUICK = {"depth": 1, "seed": 0, "rounds": 1, "n_episodes": 4, "polish": False}
UNIT = Box(-1, 1, (1,))
SPEED_FIRST = Dict(speed=Box(-1, 1, (2,)), angle=UNIT)
ANGLE_FIRST = Dict(angle=UNIT, speed=Box(-1, 1, (2,)))


@pytest.fixture(autouse=True)
def _short_surveys(monkeypatch):
    monkeypatch.setattr(report, "_SURVEYED_STEPS", 50)


def test_the_statistics_are_those_that_the_model_last_learnt_with(tmp_path):
    path = tmp_path / "model"
    model = model_for(PPO, environment(normalize=True)).learn(256, AlphaCallback())
    model.save(path)
    env = environment(normalize=True)
    loaded = PPO.load(path, env)
    observations(env)
    env.reset()
    env.step(np.zeros(4, int))
    assert freeze_policy(loaded).tree == freeze_policy(model).tree

    with pytest.warns(UserWarning, match="AlphaCallback"):
        loaded.learn(128, reset_num_timesteps=False)
    live = freeze_policy(loaded, vec_normalize=env).tree
    assert freeze_policy(loaded).tree == live
    assert distill_policy(loaded, env, **QUICK).tree == distill_policy(loaded, env, vec_normalize=env, **QUICK).tree

    loaded.save(tmp_path / "later")
    with pytest.raises(ValueError, match="out of date"):
        freeze_policy(PPO.load(tmp_path / "later"))

    env.obs_rms.update(np.tile([950.0, 0.0], (1000, 1)))
    assert freeze_policy(PPO.load(path, env)).tree == freeze_policy(PPO.load(path), vec_normalize=env).tree


def test_only_wrappers_that_keep_the_observations_may_lie_outside_normalisation():
    inner = environment(normalize=True)
    with pytest.warns(UserWarning, match="Monitor"):
        model = model_for(PPO, VecMonitor(inner))
    assert freeze_policy(model).tree == freeze_policy(model, vec_normalize=inner).tree
    stacked = model_for(PPO, VecFrameStack(inner, 2))
    for call in (freeze_policy, lambda model: distill_policy(model, VecFrameStack(environment(), 2))):
        with pytest.raises(ValueError, match=r"VecNormalize.*outside VecFrameStack"):
            call(stacked)


def test_the_order_of_a_dicts_keys_changes_no_action(tmp_path):
    tree = FrozenTree.from_arrays(
        [[1, 0.2, -0.5]],
        [0],
        [[1, 0], [0, 1]],
        feature_names=["speed[0]", "speed[1]", "angle"],
        output_map=OutputMap("argmax", groups=(2,), offsets=(0,)),
    )
    first, other = environment(SPEED_FIRST), environment(ANGLE_FIRST)
    raw = observations(first)
    expected = FrozenPolicy(tree, SPEED_FIRST, CHOICE).predict(raw)[0]
    renamed = FrozenPolicy(tree.replace(feature_names=["u", "v", "a"]), SPEED_FIRST, CHOICE)
    model_for(PPO, first, init=tree).save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model", other)
    for policy in (
        FrozenPolicy(tree, ANGLE_FIRST, CHOICE),
        model_for(PPO, other, init=tree),
        model_for(PPO, other, init=renamed),
        freeze_policy(loaded, prune_on=other, n_episodes=4),
    ):
        assert_array_equal(policy.predict(raw, deterministic=True)[0], expected)
    assert freeze_policy(model_for(PPO, other, init=renamed)).tree.feature_names == ("a", "u", "v")
    student = distill_policy(loaded, other, **QUICK | {"n_episodes": 32})
    assert (student.predict(raw)[0] == expected).mean() > 0.9
    with pytest.raises(ValueError, match="in the order of the observation space"):
        freeze_policy(loaded, feature_names=["angle", "speed[0]", "speed[1]"])
    with pytest.raises(ValueError, match="features in order"):
        FrozenPolicy(tree.replace(feature_names=["speed[0]", "angle", "speed[1]"]), ANGLE_FIRST, CHOICE)


def test_a_distilled_rule_names_the_option_of_a_discrete_entry():
    env = environment(Dict(speed=UNIT, gear=Discrete(3)))
    student = distill_policy(lambda seen: int(seen["gear"] == 2), env, max_features_per_split=1, **QUICK)
    assert student.tree.feature_levels == (None, ("gear", "0"), ("gear", "1"), ("gear", "2"))
    model = model_for(PPO, environment(Dict(gear=Discrete(3), speed=UNIT)), init=student)
    raw = observations(env)
    assert_array_equal(model.predict(raw, deterministic=True)[0], raw["gear"] == 2)


class Gate(gym.Env):
    """Each entry of the action must be 1 where the observation is positive, and else 0."""

    observation_space = UNIT

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def action_masks(self):
        return np.tile([self.x[0] <= 0, self.x[0] > 0], int(np.prod(self.action_space.shape)))

    def step(self, action):
        assert np.all(action == (self.x[0] > 0))
        return self.x, 1.0, True, False, {}


@pytest.mark.filterwarnings("ignore:.*were forbidden")
@pytest.mark.parametrize("action_space", [Discrete(2), MultiDiscrete([2, 2]), MultiBinary(2)])
def test_a_masked_teacher_is_asked_with_masks_and_no_forbidden_action_is_taken(action_space):
    env = make_vec_env(lambda: Gate(action_space), 3)
    teacher = MaskablePPO("MlpPolicy", env, seed=0)
    actions = distill_policy(teacher, env, **QUICK | {"n_episodes": 200}).predict(np.array([[-0.5], [0.5]]))[0]
    assert not actions[0].any()
    assert actions[1].all()
    for source in (teacher, lambda seen: np.full(action_space.shape, int(seen[0] > 0))):
        with pytest.warns(UserWarning, match="were forbidden"):
            distill_policy(source, env, **QUICK | {"depth": 0})
    with pytest.raises(ValueError, match="action_masks"):
        distill_policy(teacher, environment(UNIT, action_space))


@pytest.mark.parametrize("action_space", [BOX, CHOICE])
def test_a_recurrent_teacher_remembers_each_episode_and_no_other(action_space):
    env = environment(Box(-1, 1, (2,)), action_space)
    model = RecurrentPPO("MlpLstmPolicy", env, seed=0, policy_kwargs={"lstm_hidden_size": 8, "n_lstm_layers": 2})
    arena = Arena(env)
    teacher = Teacher(model, arena)
    for episode in arena.play([distill_policy(model, env, **QUICK), teacher], [0, 1], recorded=True):
        state, expected = None, []
        for observation in episode.observations:
            action, state = model.predict(observation, state, deterministic=True)
            expected.append(np.ravel(action))
        steps = np.array([7, 0, 3])
        assert_allclose(teacher.label(episode, steps).actions, np.array(expected)[steps], atol=1e-7)


@pytest.mark.parametrize(
    ("algorithm", "action_space"), [(TQC, BOX), (CrossQ, BOX), (QRDQN, CHOICE), (TRPO, CHOICE), (ARS, BOX)]
)
def test_the_q_value_gap_of_a_state_is_its_own_also_when_compiled(algorithm, action_space):
    env = environment(Box(-1, 1, (2,)), action_space)
    settings = {} if algorithm in (TRPO, ARS) else {"buffer_size": 100}
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **settings)
    arena = Arena(env)
    teacher = Teacher(model, arena)
    (episode,) = arena.play([teacher], [0], recorded=True)
    gaps = teacher.label(episode, np.arange(10)).weight
    assert gaps.shape == (10,)
    assert (np.ptp(gaps) > 0) == (algorithm is not ARS)
    assert_allclose(teacher.label(episode, np.array([5])).weight, gaps[5:6], atol=1e-6)
    expected = distill_policy(model, env, **QUICK).tree
    model.policy = torch.compile(model.policy, backend="eager")
    assert distill_policy(model, env, **QUICK).tree == expected


def test_a_compiled_policy_anneals_freezes_and_loads_again(tmp_path):
    model = model_for(DQN, environment())
    model.policy = torch.compile(model.policy, backend="eager")
    model.learn(64, AlphaCallback(end=7))
    raw = observations(environment())
    assert model.policy.tree.alpha == 7
    assert_array_equal(freeze_policy(model).predict(raw)[0], model.predict(raw, deterministic=True)[0])
    model.save(tmp_path / "model")
    assert freeze_policy(DQN.load(tmp_path / "model")).tree == freeze_policy(model).tree


@pytest.mark.parametrize(("algorithm", "action_space"), [(PPO, CHOICE), (SAC, BOX)])
def test_numpy_numbers_serve_as_settings(algorithm, action_space, tmp_path):
    def trees(whole, real):
        env = environment(action_space=action_space)
        optimizer = {"eps": real(2**-20), "betas": (real(0.5), real(0.75))}
        model = model_for(algorithm, env, depth=whole(1), tree_lr_scale=real(0.5), optimizer_kwargs=optimizer)
        model.learn(64, AlphaCallback(whole(2), real(8), total_timesteps=whole(64))).save(tmp_path / "model")
        model = algorithm.load(tmp_path / "model")
        frozen = freeze_policy(model, prune_on=env, n_episodes=whole(2), seed=whole(1))
        counts = {name: whole(value) for name, value in QUICK.items() if name != "polish"}
        return frozen.tree, distill_policy(model, env, max_features_per_split=whole(1), polish=False, **counts).tree

    assert trees(np.int64, np.float32) == trees(int, float)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(("algorithm", "action_space"), [(PPO, BOX), (SAC, BOX), (TD3, BOX), (DQN, CHOICE)])
def test_a_copy_learns_on_as_the_original_does(algorithm, action_space, duplicate):
    model = model_for(algorithm, environment(action_space=action_space)).learn(64, AlphaCallback())
    model.env = None
    twin = duplicate(model)
    for each in (twin, model):
        each.set_env(environment(action_space=action_space))
        each.set_random_seed(1)
        each.learn(64, AlphaCallback())
    torch.testing.assert_close(twin.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


def test_a_shallow_copy_leaves_the_rates_as_they_are():
    model, twin = (model_for(PPO, environment()) for _ in range(2))
    copy.copy(twin.policy)
    for each in (twin, model):
        each.set_random_seed(1)
        each.learn(64, AlphaCallback())
    torch.testing.assert_close(twin.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_the_pickle_of_a_new_policy_names_no_file(algorithm):
    policy = model_for(algorithm, environment(action_space=BOX)).policy
    assert set(re.findall(rb"raddt_integrations[a-z_.0-9]*", pickle.dumps(policy))) == {b"raddt_integrations.sb3"}
