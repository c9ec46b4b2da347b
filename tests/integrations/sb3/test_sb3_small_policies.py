"""Distilling under limits, polishing, cloning, and the episodes that they play."""

import math
import pickle

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import FrozenPolicy, clone_policy, distill_policy, polish_policy
from raddt_integrations.sb3.distill.directions import Directions
from raddt_integrations.sb3.distill.imitation import without_negligible_terms
from raddt_integrations.sb3.frozen.arena import Arena, total_rewards
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import to_rules

SQUARE = Box(-1, 1, (3,), np.float64)
UNIT = Box(-1, 1, (1,), np.float64)
CLIP = OutputMap("clip", (-1,), (1,))


def best_push(observation):
    return np.array([0.5 * observation[1] if observation[0] <= 0.3 else -0.5])


class Aim(gym.Env):
    """Five random states, or `length`. The reward is minus the distance from `best_push`, or from its sign."""

    observation_space = SQUARE

    def __init__(self, action_space=UNIT, length=5):
        self.action_space = action_space
        self.length = length
        self.state = np.zeros(3)  # one array for all steps, as some simulators have

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.state[:] = self.np_random.uniform(-1, 1, 3)
        return self.state, {}

    def step(self, action):
        wanted = best_push(self.state)[0] if self.action_space is UNIT else self.state[0] > 0.3
        self.steps += 1
        self.state[:] = self.np_random.uniform(-1, 1, 3)
        return self.state, -float(np.abs(action - wanted).sum()), self.steps == self.length, False, {}


def pusher(threshold=0.3, slope=0.5, constant=-0.5):
    tree = FrozenTree.from_arrays(
        [[1, 0, 0]], [threshold], [[0], [constant]], [[[0, slope, 0]], [[0, 0, 0]]], output_map=CLIP
    )
    return FrozenPolicy(tree, SQUARE, UNIT)


def test_polishing_finds_the_threshold_and_the_weights_and_keeps_zeros():
    original = pusher(threshold=0, slope=0.2, constant=-0.2)
    polished = polish_policy(original, Aim(), seed=0, effort=0.05)
    tree = polished.tree
    assert tree.split_threshold / tree.split_weight[0, 0] == pytest.approx(0.3, abs=0.1)
    assert tree.leaf_weight[0, 0, 1] == pytest.approx(0.5, abs=0.1)
    assert np.count_nonzero(tree.split_weight) == np.count_nonzero(tree.leaf_weight) == 1
    report = polished.report
    assert report.original_return < report.interval[0] < report.mean_return < report.interval[1]
    assert pickle.loads(pickle.dumps(polished)).report == report
    assert original.report is None


def test_a_policy_that_cannot_be_beaten_is_returned_itself():
    best = pusher()
    assert polish_policy(best, Aim(), seed=0, effort=0.005) is best


def test_polishing_changes_the_action_of_a_constant_leaf():
    tree = FrozenTree.from_arrays([[1, 0, 0]], [0.3], [[0], [0]])  # the actions themselves, as one would write them
    polished = polish_policy(FrozenPolicy(tree, SQUARE, Discrete(2)), Aim(Discrete(2)), seed=0, effort=0.01)
    assert_array_equal(polished.tree.predict([[-0.5, 0, 0], [0.8, 0, 0]]), [[0], [1]])


@given(seed=st.integers(0, 1000), unit=st.sampled_from([1e-6, 1.0, 1e6]))
def test_a_step_keeps_zeros_and_sets_and_does_not_depend_on_units(seed, unit):
    rng = np.random.default_rng(seed)
    states = np.hstack([rng.normal(size=(400, 2)), np.eye(3)[rng.integers(3, size=400)]])
    tree = FrozenTree.from_arrays(
        [[1, 0, 2, 2, 0], [0, 0, 1, 0, 0], [1, -1, 0, 0, 0]],
        [1, 0.5, 0],
        rng.normal(size=(4, 1)),
        np.tile([[[0, 1, 0, 3, 3]]], (4, 1, 1)),
        feature_levels=[None, None, ("gear", "a"), ("gear", "b"), ("gear", "c")],
    )
    directions = Directions(tree, states)
    step = rng.normal(size=len(directions))
    moved = directions.moved(step)
    assert_array_equal(moved.split_weight != 0, tree.split_weight != 0)
    assert_array_equal(moved.leaf_weight != 0, tree.leaf_weight != 0)
    assert moved.split_weight[0, 2] == moved.split_weight[0, 3] != 2
    assert_array_equal(moved.leaf_weight[..., 3], moved.leaf_weight[..., 4])
    assert (moved.split_weight[1, 2], moved.split_threshold[1]) == (1, 0.5)

    scale = np.array([unit, 1, 1, 1, 1])
    rescaled = Directions(tree.fold_input_scaling(0, scale), states * scale).moved(step)
    assert_allclose(rescaled.predict(states * scale), moved.predict(states), atol=1e-6)


def test_a_large_tree_can_move_its_leaves_alike_in_the_numbers_that_all_of_them_use():
    rng = np.random.default_rng(0)
    states = np.column_stack([rng.normal(size=(400, 20)), rng.random(400) < 0.5])
    slopes = rng.normal(size=(2, 3, 21))
    slopes[0, :, 0] = 0
    levels = [None] * 20 + [("gear", "a")]
    tree = FrozenTree.from_arrays(np.eye(1, 21), [0], np.zeros((2, 3)), slopes, feature_levels=levels)
    directions = Directions(tree, states)
    n_shared = 3 * (1 + 19)
    step = np.append(np.zeros(len(directions) - n_shared), rng.normal(size=n_shared))
    moved = directions.moved(step)
    change = moved.leaf_weight - slopes
    assert_allclose(change[0], change[1], atol=1e-12)
    assert np.flatnonzero(change.any(axis=(0, 1))).tolist() == list(range(1, 20))
    assert_array_equal(*moved.leaf_bias)
    assert moved.leaf_bias.all()


def test_an_episode_depends_on_its_seed_alone():
    players = [pusher(threshold=threshold) for threshold in (0, 0.5, -0.5, 0.9, 0.1)]
    seeds = [3, 4, 5, 6, 3]
    alone = Arena(Aim()).play(players, seeds, recorded=True)
    assert len(set(total_rewards(alone))) > 3
    assert len(np.unique(alone[0].observations, axis=0)) == 5
    for env, n_jobs in [(DummyVecEnv([Aim] * 3), None), (VecCheckNan(DummyVecEnv([Aim] * 3)), None), (Aim, 2)]:
        with joblib.parallel_config("multiprocessing"):  # it starts faster than the default
            episodes = Arena(env, n_jobs=n_jobs).play(players, seeds, recorded=True)
        assert_allclose(total_rewards(episodes), total_rewards(alone), atol=1e-6)
        assert_array_equal([each.observations for each in episodes], [each.observations for each in alone])


def test_a_student_keeps_its_limits_and_reports_its_return():
    limits = {"max_leaf_nodes": 2, "max_features_per_split": 1, "max_features_per_leaf": 1}
    noisy_teacher = pusher(slope=0.1)
    student = distill_policy(noisy_teacher, Aim(), seed=0, effort=0.02, polish=True, **limits)
    assert student.tree == distill_policy(noisy_teacher, Aim, seed=0, effort=0.02, polish=True, **limits).tree
    report = student.report
    assert (report.n_leaves, student.tree.n_leaves) == (2, 2)
    assert report.n_weights <= 3
    assert report.interval[0] > report.teacher_return  # the search has passed the teacher
    assert f"teacher: {report.teacher_return:.5g}" in str(report)


def test_a_student_has_no_noise_weights_and_takes_its_teachers_names():
    tree = pusher(threshold=2).tree.replace(feature_names=["a", "b", "c"], output_names=["push"])
    student = distill_policy(FrozenPolicy(tree, SQUARE, UNIT), Aim(), 0, 0, effort=0.005, polish=False)
    assert "push = 0.5*b  #" in to_rules(student.tree, digits=3)
    assert student.report.n_weights == 1


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_noise_is_judged_by_its_effect_and_a_rare_flag_is_none(unit):
    rng = np.random.default_rng(0)
    states = np.column_stack([unit * rng.normal(size=500), rng.normal(1000, 1, 500), np.zeros(500)])
    weight = [1 / unit, 1e-4, 0.5]
    tree = FrozenTree.from_arrays([weight], [0.1], [[-0.1], [0.2]], [[weight], [weight]])
    tidy = without_negligible_terms(tree, states, in_splits=True, in_leaves=True)
    assert_array_equal(tidy.split_weight, [[1 / unit, 0, 0.5]])
    assert_array_equal(tidy.leaf_weight[:, 0], [[1 / unit, 0, 0.5]] * 2)
    assert_allclose(tidy.predict(states), tree.predict(states), atol=1e-3)
    assert without_negligible_terms(tree, states, in_splits=False, in_leaves=False) == tree


@pytest.mark.parametrize("share_of_faults", [0.01, 0.9])
def test_a_huge_weight_does_not_make_noise_of_one_that_decides(share_of_faults):
    rng = np.random.default_rng(0)
    states = np.column_stack([rng.normal(size=500), rng.random(500) < share_of_faults])
    tree = FrozenTree.from_arrays([[1, 1e4]], [0], [[0], [1]])
    assert without_negligible_terms(tree, states, in_splits=True, in_leaves=True) == tree


def test_a_student_that_falls_well_short_warns():
    with pytest.warns(UserWarning, match="well short of its teacher"):
        distill_policy(best_push, Aim(), 0, 0, leaves="constant", effort=0.005)


def test_tuple_observations_give_rules_on_sets():
    def teacher(hand):
        return int(hand[0] in (12, 14, 19))

    names = {"feature_names": ["total", "dealer", "ace"], "action_names": ["stick", "hit"]}
    student = distill_policy(
        teacher, "Blackjack-v1", 1, 0, max_features_per_split=1, effort=0.05, polish=False, **names
    )
    assert "in {12, 14, 19}" in to_rules(student.tree)


@pytest.mark.filterwarnings("ignore:the tree falls")
def test_an_endless_episode_is_cut_off():
    with pytest.warns(UserWarning, match="cut off after 20 steps"):
        distill_policy(best_push, Aim(length=math.inf), 1, 0, effort=0.001, max_episode_steps=20)
    with pytest.warns(UserWarning, match="cut off after 20 steps"):
        polish_policy(pusher(), Aim(length=math.inf), 0, 0.001, max_episode_steps=20)


@pytest.mark.parametrize("n_resets", [1, 30, 150])
def test_ctrl_c_leaves_the_best_policy_so_far(n_resets):
    class Interrupted(Aim):
        left = n_resets

        def reset(self, **options):
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt
            return super().reset(**options)

    with pytest.raises(KeyboardInterrupt) as caught:
        distill_policy(best_push, Interrupted(), 1, 0, n_episodes=20, polish=True)
    assert (caught.value.result is None) if n_resets == 1 else (caught.value.result.tree.n_leaves == 2)
    with pytest.raises(KeyboardInterrupt) as caught:
        polish_policy(pusher(), Interrupted(), 0)
    assert caught.value.result.tree == pusher().tree


def test_a_clone_learns_the_law_behind_saturated_actions():
    observations = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (500, 3)), columns=["a", "b", "c"])
    actions = (2 * observations["b"]).clip(-1, 1)
    clone = clone_policy(observations, actions, SQUARE, UNIT, seed=0, max_leaf_nodes=1, max_features_per_leaf=1)
    assert clone.tree.feature_names == ("a", "b", "c")
    assert_allclose(clone.tree.leaf_weight[0, 0], [0, 2, 0], atol=0.05)
    assert clone.predict(np.array([0, 5.0, 0]))[0] == 1
    assert (clone.report.n_weights, clone.report.mean_return) == (1, None)
    assert clone.report.agreement > 0.99
    with pytest.raises(ValueError, match="order"):
        clone.predict(observations[["b", "a", "c"]])


@pytest.mark.parametrize("space", [Dict(gear=Discrete(4), speed=UNIT), Tuple([Discrete(4), UNIT])])
def test_a_log_may_be_a_list_of_steps_or_a_batch(space):
    space.seed(0)
    steps = [space.sample() for _ in range(100)]
    keys = list(space.keys()) if isinstance(space, Dict) else [0, 1]
    parts = [np.array([step[key] for step in steps]) for key in keys]
    batch = dict(zip(keys, parts, strict=True)) if isinstance(space, Dict) else tuple(parts)
    actions = np.column_stack([parts[0] % 2 + 5, parts[0] % 2])
    action_space = MultiDiscrete([2, 2], start=[5, 0])
    clone = clone_policy(steps, actions, space, action_space, seed=0, max_features_per_split=1)
    assert clone.tree == clone_policy(batch, actions, space, action_space, seed=0, max_features_per_split=1).tree
    assert clone.tree.n_leaves == 2
    assert_array_equal(clone.predict(batch)[0], actions)


ROWS = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: clone_policy(ROWS, [0.5, 1.5], SQUARE, UNIT), r"actions must lie in .* \[1.5\] in row 1"),
        (lambda: clone_policy(ROWS, [0, 0.5], SQUARE, Discrete(2)), "actions must lie in Discrete"),
        (lambda: clone_policy(ROWS, [0, np.nan], SQUARE, UNIT), "actions.*finite"),
        (lambda: clone_policy(ROWS, [0], SQUARE, UNIT), "each of the 2 observations, got 1"),
        (lambda: clone_policy([[0, 0, 0], [0, 0]], [0, 0], SQUARE, UNIT), "3 in row 0 and 2 in row 1"),
        (lambda: clone_policy([], [], SQUARE, UNIT), "at least one row"),
        (lambda: clone_policy(ROWS, [0, 0], SQUARE, UNIT, max_leaf_nodes=0), "max_leaf_nodes"),
        (lambda: distill_policy(best_push, Aim(), max_features_per_split=0), "max_features_per_split"),
        (lambda: distill_policy(lambda _: 0, Aim(Discrete(2)), max_features_per_leaf=0), "max_features_per_leaf"),
        (lambda: distill_policy(best_push, Aim(), effort=0), "effort"),
        (lambda: distill_policy(best_push, Aim(), seed=-1), "seed must be an integer"),
        (lambda: polish_policy(pusher(), Aim(), seed=0.5), "seed must be an integer"),
        (lambda: clone_policy(ROWS, [0, 0], SQUARE, UNIT, seed="a"), "seed must be an integer"),
        (lambda: pusher().rescale_action(SQUARE), "Boxes of one shape"),
        (lambda: pusher().rescale_action(Box(0, np.inf, (1,))), "finite bounds"),
        (lambda: distill_policy(best_push, Aim(), n_jobs=2), "an id or a function"),
        (lambda: distill_policy(lambda _: None, Aim()), "teacher must give actions"),
        (lambda: FrozenPolicy(pusher().tree, SQUARE, Box(0, 1, (1,))), "must hold the tree's actions"),
        (lambda: FrozenPolicy(pusher().tree, SQUARE, None), "action_space must be a Box"),
        (lambda: distill_policy(pusher().tree, Aim()), "such as FrozenPolicy"),
        (lambda: polish_policy(pusher().tree, Aim()), "must be a FrozenPolicy"),
        (lambda: polish_policy(pusher(), "CartPole-v1"), "the policy's spaces"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
