"""Actions of every type and range, and teachers and simulators that misbehave."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import (
    AlphaCallback,
    FrozenPolicy,
    TreeDQNPolicy,
    TreePolicy,
    TreeSACPolicy,
    TreeTD3Policy,
    clone_policy,
    distill_policy,
    freeze_policy,
    polish_policy,
)
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecNormalize

from raddt_layer import FrozenTree, OutputMap

PLANE = Box(-np.inf, np.inf, (2,))
PUSH = Box(-1, 1, (2,))
ROWS = np.random.default_rng(0).normal(size=(200, 2))
QUICK = {"seed": 0, "max_leaf_nodes": 1, "effort": 0.002}
OFF_POLICY = {"learning_starts": 12, "batch_size": 8, "buffer_size": 100}
ALGORITHMS = {
    PPO: (TreePolicy, {"n_steps": 16, "batch_size": 16, "n_epochs": 1}),
    SAC: (TreeSACPolicy, OFF_POLICY),
    TD3: (TreeTD3Policy, OFF_POLICY),
    DQN: (TreeDQNPolicy, OFF_POLICY),
}


class Tank(gym.Env):
    """Two levels, which the action should bring to `rest`. After `n_good_steps`, the reward is what `fail` gives."""

    observation_space = PLANE

    def __init__(self, action_space=PUSH, rest=0, n_good_steps=np.inf, fail=None):
        self.action_space = action_space
        self.rest = rest
        self.steps_left = n_good_steps
        self.fail = fail
        self.actions = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.error = self.np_random.uniform(-1, 1, 2)
        self.time = 0
        return np.float32(self.rest + self.error), {}

    def step(self, action):
        self.actions.append(np.array(action))
        self.error = self.error + 0.5 * np.clip(action, -1, 1)
        self.time += 1
        self.steps_left -= 1
        reward = self.fail() if self.steps_left < 0 else -np.square(self.error).sum()
        return np.float32(self.rest + self.error), reward, False, self.time == 8, {}


def drain(observation):
    return -0.8 * observation


def new_model(algorithm, env, **policy_kwargs):
    policy, options = ALGORITHMS[algorithm]
    return algorithm(policy, env, policy_kwargs={"depth": 1, "net_arch": [4]} | policy_kwargs, seed=0, **options)


def reloaded(model, **options):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return type(model).load(file, **options)


def written(left, right, action_space, **fields):
    return FrozenPolicy(FrozenTree.from_arrays([[1, 0]], [0], [left, right], **fields), PLANE, action_space)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_clone_plays_the_logged_integers(dtype):
    logged = np.where(ROWS[:, :1] > 0, 7, -3)
    space = Box(-10, 10, (1,), dtype)
    clone = clone_policy(ROWS, logged, PLANE, space, seed=0, effort=0.05, max_leaf_nodes=2, leaves="constant")
    clear = np.abs(ROWS[:, 0]) > 0.2
    assert clone.predict(ROWS)[0].dtype == dtype
    assert_array_equal(clone.predict(ROWS[clear])[0], logged[clear])
    assert_array_equal(clone.tree.predict(ROWS[clear]), logged[clear])


@pytest.mark.parametrize(("algorithm", "bound"), [(PPO, 3), (SAC, 100), (TD3, 100)])
def test_training_rounds_integer_actions_and_learns_from_the_unrounded_ones(algorithm, bound):
    env = Tank(Box(-bound, bound, (2,), np.int8))
    with pytest.warns(UserWarning, match="AlphaCallback"):
        model = new_model(algorithm, env).learn(16)
    played = np.array(env.actions)
    assert all(env.action_space.contains(action) for action in played)
    if algorithm is PPO:
        drawn = model.rollout_buffer.actions.reshape(played.shape)
        assert (drawn % 1).all()
    else:
        drawn = bound * model.replay_buffer.actions[:16, 0]
    assert_array_equal(played, drawn.round().clip(-bound, bound))
    assert_array_equal(freeze_policy(model).tree.predict(ROWS), model.predict(ROWS, deterministic=True)[0])


@pytest.mark.parametrize("bound", [3000, 1e30, np.inf])
def test_wide_bounds_keep_a_clones_weights(bound):
    clone = clone_policy(ROWS, 3 + ROWS[:, :1], PLANE, Box(-bound, bound, (1,)), seed=0, max_leaf_nodes=1, effort=0.3)
    assert_allclose(clone.tree.leaf_weight.ravel(), [1, 0], atol=0.02)


def test_wide_bounds_do_not_widen_the_steps_of_polishing_or_the_noise_of_fine_tuning():
    space = Box(-1e6, 1e6, (2,))
    timid = clone_policy(ROWS / 2, -0.1 * ROWS, PLANE, space, seed=0, max_leaf_nodes=1, effort=0.1)
    report = polish_policy(timid, Tank(space), seed=0, effort=0.005).report
    assert report.mean_return > report.original_return
    assert new_model(PPO, Tank(space), init=timid).policy.log_std.exp().max() < 0.1


@pytest.mark.parametrize(
    ("space", "leaves", "actions"),
    [
        (Box(-1, 2, (1,)), ([-5], [7]), [[-1], [2]]),
        (Box(-9, 9, (1,), np.int64), ([-2.9], [6.99]), [[-3], [7]]),
        (Discrete(3, start=5), ([7], [5]), [[7], [5]]),
        (MultiDiscrete([2, 4]), ([1, 0], [0, 3]), [[1, 0], [0, 3]]),
    ],
)
def test_a_written_policy_and_its_tree_act_within_the_space(space, leaves, actions):
    policy = written(*leaves, space)
    rows = np.array([[-1.0, 0], [1, 0]])
    assert policy.predict(rows)[0].reshape(2, -1).tolist() == policy.tree.predict(rows).tolist() == actions


@pytest.mark.parametrize(
    ("space", "value", "fields"),
    [
        (Discrete(3), 7, {}),
        (Discrete(3), 1.5, {}),
        (MultiBinary(1), 2, {}),
        (Discrete(3), 1, {"leaf_weight": np.ones((2, 1, 2))}),
        (Discrete(2), 1, {"output_map": OutputMap("sigmoid")}),
        (Box(0, 1, (1,)), 1, {"output_map": OutputMap("exp")}),
        (Box(0, 1, (1,)), 1, {"output_map": OutputMap("tanh", [0], [2])}),
    ],
)
def test_a_written_policy_that_could_leave_the_space_is_refused(space, value, fields):
    with pytest.raises(ValueError, match=r"must have an action of|must hold the tree's actions"):
        written([0], [value], space, **fields)


@pytest.mark.parametrize("n_copies", [1, 3])
def test_a_clone_that_has_memorised_noise_reports_no_agreement(n_copies):
    rng = np.random.default_rng(0)
    rows = np.tile(rng.normal(size=(100, 30)), (n_copies, 1))
    flips = np.tile(rng.integers(2, size=100), n_copies)
    clone = clone_policy(rows, flips, Box(-9, 9, (30,)), Discrete(2), seed=0, effort=0.2)
    assert clone.report.agreement < 0.75 < np.mean(clone.predict(rows)[0] == flips)


def test_a_teacher_may_reuse_its_array_and_write_into_its_argument():
    action = np.zeros(2, np.float32)

    def teacher(observation):
        observation *= -0.8
        action[:] = observation
        return action

    student = distill_policy(teacher, Tank, polish=False, **QUICK)
    assert_allclose(student.tree.leaf_weight[0], -0.8 * np.eye(2), atol=0.02)


def test_a_vec_env_may_reuse_its_array():
    class Reusing(VecCheckNan):
        def reset(self):
            self.observations = super().reset()
            return self.observations

        def step_wait(self):
            self.observations[:], *rest = super().step_wait()
            return self.observations, *rest

    trees = [
        distill_policy(drain, wrapper(DummyVecEnv([Tank] * 2)), polish=False, **QUICK).tree
        for wrapper in (Reusing, VecCheckNan)
    ]
    assert_array_equal(trees[0].leaf_weight, trees[1].leaf_weight)


@pytest.mark.filterwarnings("ignore:the tree falls well short")
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_teacher_with_a_critic_may_have_actions_of_any_dtype(dtype):
    env = Tank(Box(-2, 2, (2,), dtype))
    teacher = SAC("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [4]}, seed=0)
    student = distill_policy(teacher, env, rounds=1, n_episodes=2, polish=False, **QUICK)
    assert env.action_space.contains(student.predict(ROWS[0])[0])


@pytest.mark.parametrize("reward", [np.nan, -np.inf])
def test_a_reward_that_is_not_finite_is_named(reward):
    def glitchy():
        return Tank(n_good_steps=10, fail=lambda: reward)

    with pytest.raises(ValueError, match=r"reward of env must be finite.* step 3 after reset\(seed="):
        distill_policy(drain, glitchy, **QUICK)
    with pytest.raises(ValueError, match=r"reward of env must be finite.* step 11"):
        new_model(PPO, glitchy()).learn(16, callback=AlphaCallback())


def test_a_simulators_exception_carries_the_best_policy_so_far():
    def disconnect():
        raise ConnectionError

    with pytest.raises(ConnectionError) as caught:
        distill_policy(drain, Tank(n_good_steps=300, fail=disconnect), **QUICK | {"effort": 0.01}, polish=True)
    student = caught.value.result
    assert_allclose(student.tree.leaf_weight[0], -0.8 * np.eye(2), atol=0.05)
    with pytest.raises(ConnectionError) as caught:
        polish_policy(student, Tank(n_good_steps=50, fail=disconnect), seed=0)
    assert_array_equal(caught.value.result.tree.leaf_weight, student.tree.leaf_weight)


@pytest.mark.filterwarnings("ignore:α stays")
@pytest.mark.parametrize(("algorithm", "space"), [(SAC, PUSH), (TD3, PUSH), (DQN, Discrete(2))])
def test_an_off_policy_zip_is_refused_only_if_it_lacks_its_statistics(algorithm, space):
    normalized = VecNormalize(DummyVecEnv([lambda: Tank(space, rest=0.5)]))
    model = new_model(algorithm, normalized).learn(16)
    for env in (None, Tank(space), VecNormalize(DummyVecEnv([lambda: Tank(space)]))):
        with pytest.raises(ValueError, match="vec_normalize="):
            freeze_policy(reloaded(model, env=env))
    policy = freeze_policy(reloaded(model), vec_normalize=normalized)
    assert_array_equal(policy.predict(ROWS)[0], freeze_policy(model).predict(ROWS)[0])

    raw = new_model(algorithm, Tank(space, rest=300)).learn(16)
    assert_array_equal(freeze_policy(reloaded(raw)).predict(ROWS)[0], freeze_policy(raw).predict(ROWS)[0])


def test_a_networks_zip_that_shows_normalised_observations_is_refused_as_a_teacher():
    env = VecNormalize(DummyVecEnv([lambda: Tank(rest=300)]))
    teacher = SAC("MlpPolicy", env, buffer_size=20, policy_kwargs={"net_arch": [4]}, seed=0).learn(12)
    with pytest.raises(ValueError, match="vec_normalize="):
        distill_policy(reloaded(teacher), Tank(rest=300), **QUICK)


def alphas_in_learn(model, steps, callback, **options):
    alphas = []
    recorder = ConvertCallback(lambda *_: alphas.append(model.policy.tree.alpha) or True)
    model.learn(steps, callback=[callback, recorder], **options)
    return alphas


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_later_learn_keeps_alpha_unless_a_start_is_given(algorithm):
    model = new_model(algorithm, Tank()).learn(16, callback=AlphaCallback(end=50))
    for resumed in (reloaded(model, env=Tank()), model):
        assert alphas_in_learn(resumed, 16, AlphaCallback()) == pytest.approx([50] * 16)
    assert alphas_in_learn(model, 16, AlphaCallback(start=2))[0] == pytest.approx(2)


@pytest.mark.parametrize("reset", [False, True])
def test_alpha_rises_in_parts_as_in_one_run(reset):
    whole = alphas_in_learn(new_model(PPO, Tank()), 80, AlphaCallback())
    model = new_model(PPO, Tank())
    parts = [
        alphas_in_learn(model, steps, AlphaCallback(total_timesteps=80), reset_num_timesteps=reset)
        for steps in (32, 48)
    ]
    assert_allclose(np.concatenate(parts), whole, rtol=1e-5)
