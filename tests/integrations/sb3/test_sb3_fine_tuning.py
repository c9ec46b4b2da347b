import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import AlphaCallback, FrozenPolicy, TreePolicy, TreeSACPolicy, freeze_policy, spaces
from raddt_integrations.sb3.learning.rollback import OffPolicyRollback, OnPolicyRollback
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
from test_sb3 import BOX, CHOICE, UNSCALED, environment, model_for, observations

from raddt_layer import FrozenTree, HardObliqueTree, sparsify

SAMPLES = Path(__file__).parents[2] / "samples"
GEARED = Dict(gear=Discrete(4), speed=Box(-1, 1, (3,)))
STATISTICS = {"feature_center": [0.25] * 4 + [0] * 3, "feature_scale": [0.4] * 4 + [0.6] * 3}


def lopsided(action_space, squashed=False, linear=True, **parts):
    """For GEARED: a test of a set, then a split on two features, then one on one feature."""
    rng = np.random.default_rng(0)
    mapping = spaces.output_map(action_space, squashed)
    n_values = spaces.n_values(mapping)
    slopes = rng.normal(size=(4, n_values, 7)) * (rng.random((4, n_values, 7)) < 0.4)
    splits = [[1, 0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 2, -1, 0], [0, 0, 0, 0, 0, 0, 1]]
    leaves = 0.3 * rng.normal(size=(4, n_values)), 0.3 * slopes if linear else None
    tree = FrozenTree.from_nodes([3, 4, 5], [1, 2, 6], splits, [0, 0.1, 0], *leaves, output_map=mapping, **parts)
    levels = [("cog", name) for name in "abcd"] + [None] * 3
    return tree.replace(feature_names=["cog=a", "cog=b", "cog=c", "cog=d", "u", "v", "w"], feature_levels=levels)


def chain(n_leaves, rng):
    """As deep as so many leaves allow."""
    n = n_leaves - 1
    arrays = rng.normal(size=(n, 2)), rng.normal(size=n), rng.normal(size=(n_leaves, 2))
    return FrozenTree.from_nodes(np.arange(n) + n, [*range(1, n), 2 * n][:n], *arrays)


def test_freezing_follows_the_layer_through_its_tools():
    env = environment(GEARED, BOX)
    model = model_for(PPO, env, init=lopsided(BOX, **STATISTICS))
    tree, raw = model.policy.tree, observations(env)
    x = model.policy.tree_features(model.policy.obs_to_tensor(raw)[0])
    assert type(tree) is HardObliqueTree
    with torch.no_grad():
        for parameter in tree.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for step in (
        lambda: model.policy.action_net.observe(2 * x),
        lambda: sparsify(tree, 2, 1, max_leaf_nodes=3, x=x),
    ):
        step()
        assert_allclose(freeze_policy(model).predict(raw)[0], model.predict(raw, deterministic=True)[0], atol=1e-4)
    tuned = freeze_policy(model.learn(128, AlphaCallback())).tree
    assert (tuned.n_leaves, np.count_nonzero(tuned.split_weight, axis=1).max()) == (3, 2)


LIMITS = {
    "input_clip": [[0] * 4 + [-0.7] * 3, [1] * 4 + [0.7] * 3],
    "leaf_bounds": np.full((2, 4, 2), 0.4) * [[[-1]], [[1]]],
}


@pytest.mark.parametrize(
    ("algorithm", "action_space", "init"),
    [
        (PPO, BOX, lopsided(BOX, **STATISTICS | LIMITS)),
        (PPO, BOX, lopsided(BOX, squashed=True)),
        (A2C, MultiDiscrete([2, 3]), lopsided(MultiDiscrete([2, 3]), **STATISTICS)),
        (SAC, BOX, lopsided(BOX, **LIMITS)),
        (TD3, BOX, lopsided(BOX, squashed=True, **STATISTICS)),
    ],
)
def test_init_is_held_exactly_and_then_moves_within_its_shape(algorithm, action_space, init, tmp_path):
    env = environment(GEARED, action_space)
    raw = observations(env)
    raw["speed"][:20, 2] = 0  # a tie
    expected = FrozenPolicy(init, GEARED, action_space).predict(raw)[0]
    warmup = {SAC: 24, TD3: 12}.get(algorithm, 140)
    scale = 30 if algorithm is PPO else 1  # its first steps would be lost in rounding
    model = model_for(algorithm, env, init=init, critic_warmup=warmup, tree_lr_scale=scale)
    critic = model.policy.critic if algorithm in (SAC, TD3) else model.policy.value_net
    untrained = copy.deepcopy(next(critic.parameters()))
    for steps in (0, 128):
        model.learn(steps, AlphaCallback())
        assert_array_equal(freeze_policy(model).predict(raw)[0], expected)
        assert_allclose(model.predict(raw, deterministic=True)[0], expected, atol=1e-5)
    assert not torch.equal(untrained, next(critic.parameters()))
    held = freeze_policy(model).tree

    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="AlphaCallback"):  # whose guard might undo the steps
        model = algorithm.load(tmp_path / "model", env).learn(128)
    tuned = freeze_policy(model).tree
    assert (tuned.left.tolist(), tuned.right.tolist()) == (init.left.tolist(), init.right.tolist())
    assert (tuned.feature_names, tuned.feature_levels) == (init.feature_names, init.feature_levels)
    assert tuned.output_map == init.output_map
    assert_array_equal(tuned.leaf_weight == 0, init.leaf_weight == 0)
    assert_array_equal(tuned.split_weight != init.split_weight, init.split_weight * [[0], [1], [0]] != 0)
    assert (tuned.split_threshold != init.split_threshold).tolist() == [False, True, True]
    assert 0 < np.abs(tuned.leaf_bias - held.leaf_bias).max() < 0.01

    model.policy.save(tmp_path / "policy")
    for twin in (type(model.policy).load(tmp_path / "policy"), pickle.loads(pickle.dumps(model.policy))):
        assert twin.tree.freeze() == model.policy.tree.freeze()


def test_a_deep_tree_has_no_more_parameters_than_numbers():
    init = chain(64, np.random.default_rng(0)).replace(output_map=spaces.output_map(BOX))
    model = model_for(PPO, environment(action_space=BOX), init=init, critic_warmup=0).learn(128, AlphaCallback())
    assert sum(parameter.numel() for parameter in model.policy.tree.parameters()) == 63 * 3 + 64 * 2
    assert (freeze_policy(model).tree.n_leaves, freeze_policy(model).tree.depth) == (64, 63)


@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3])
@pytest.mark.parametrize(("options", "share"), [({}, 0.1), ({"log_std_init": np.log(0.02)}, 0.02)])
def test_the_noise_is_small_unless_it_is_set(algorithm, options, share):
    init = FrozenTree.from_arrays(np.zeros((0, 2)), [], [[1, -2]], output_map=spaces.output_map(BOX))
    model = model_for(algorithm, environment(action_space=BOX), init=init, **options)
    actions = model.predict(np.full((2000, 2), 1000))[0]
    half_range = 1 if options and algorithm is PPO else np.array([1, 3])
    assert_allclose(actions.mean(axis=0), [1, -2], atol=0.03)
    assert_allclose(actions.std(axis=0), share * half_range, rtol=0.1)


@pytest.mark.parametrize("linear", [False, True])
def test_a_discrete_policy_mostly_acts_as_its_tree_and_keeps_its_second_choices(linear):
    init = lopsided(Discrete(5), linear=linear, **STATISTICS)
    env = environment(GEARED, Discrete(5))
    raw = {key: np.concatenate([rows] * 10) for key, rows in observations(env).items()}
    model = model_for(PPO, env, init=init)
    policy = FrozenPolicy(init, GEARED, Discrete(5))
    assert 0.85 < np.mean(model.predict(raw)[0] == policy.predict(raw)[0]) < 0.995
    values = [
        tree.predict(policy.features(raw)) for tree in (init.replace(output_map=None), model.policy.tree.freeze())
    ]
    assert_array_equal(*np.argsort(values))


@pytest.mark.parametrize(("algorithm", "steps", "scale"), [(PPO, 1000, 900), (SAC, 900, 80), (TD3, 1100, 200)])
def test_a_mediocre_tree_improves(algorithm, steps, scale):
    leaves = [[0.5, 0], [0.5, 0]]  # 0 and 1 are best
    init = FrozenTree.from_arrays([[1, 0]], [1030], leaves, output_map=spaces.output_map(BOX))
    env = environment(action_space=BOX)
    options = {"gamma": 0.0, "learning_rate": 1e-2}
    model = model_for(algorithm, env, options, init=init, critic_warmup=50, tree_lr_scale=scale, net_arch=[32, 32])
    model.learn(steps, AlphaCallback())
    assert evaluate_policy(freeze_policy(model), env, 20)[0] > -3  # the best constant gets -3.5, and it starts from -5


@pytest.mark.parametrize(
    ("windows", "kept"),
    [([10], 1), ([10, 0], 0), ([0, 10], 0), ([20, 30, 0], 1), ([20, 20], 2)],
    ids=["level", "fall", "misled before", "gain and fall", "gain"],
)
def test_the_guard_ends_on_a_tree_that_the_returns_vouch_for(windows, kept):
    init = FrozenTree.from_arrays(np.zeros((0, 2)), [], [[0, 0]], output_map=spaces.output_map(BOX))
    model = model_for(TD3, environment(action_space=BOX), init=init, critic_warmup=0)
    head = model.actor.head
    guard = OffPolicyRollback(head)
    for episode_return in (9, 11):
        guard.add(0, episode_return)
    for number, mean in enumerate(windows, 1):
        head.ticks += 200
        head.tree.leaf_bias.data.fill_(number)
        for offset in range(-2, 3):
            guard.add(0, mean + offset)
    guard.finish()
    assert freeze_policy(model).tree.leaf_bias[0, 0] == kept
    if 0 in windows:
        assert (head.pace(), model.actor_target.head.tree.leaf_bias[0, 0]) == (0, kept)


def test_an_off_policy_update_that_ruins_the_tree_is_undone():
    class Misled(SAC):
        def train(self, **_):
            self.actor.head.ticks += 5
            self.policy.tree.leaf_bias.data += 0.1 * (self.actor.head.pace() > 0)

    init = FrozenTree.from_arrays([[1, 0]], [1030], [[0, 0], [1, 0]], output_map=spaces.output_map(BOX))
    options = {"init": init, "critic_warmup": 125, "net_arch": [4]}
    model = Misled(TreeSACPolicy, environment(action_space=BOX), buffer_size=500, seed=0, policy_kwargs=options)
    model.learn(400, AlphaCallback())
    assert model.logger.name_to_value["tree/rollbacks"] > 0
    assert_array_equal(freeze_policy(model).tree.leaf_bias, init.leaf_bias)


def test_an_on_policy_run_that_ruins_the_tree_is_undone_unless_the_guard_is_off():
    class Misled(PPO):
        def train(self):
            self.policy.tree.leaf_bias.data += 0.1

    def tuned(callback, has_monitor=True):
        env = environment(action_space=BOX)
        if not has_monitor:
            env = DummyVecEnv([lambda inner=inner: inner.unwrapped for inner in env.envs])
        model = Misled(TreePolicy, env, n_steps=64, seed=0, policy_kwargs={"init": init, "critic_warmup": 0})
        return freeze_policy(model.learn(400, callback)).tree

    init = FrozenTree.from_arrays([[1, 0]], [1030], [[0, 0], [1, 0]], output_map=spaces.output_map(BOX))
    with pytest.warns(UserWarning, match="fine-tuning was undone.* fell from") as caught:
        assert_array_equal(tuned(AlphaCallback()).leaf_bias, init.leaf_bias)
    assert caught[0].filename == __file__
    assert_allclose(tuned(AlphaCallback(guard=False)).leaf_bias, init.leaf_bias + 0.2, atol=1e-6)  # two updates
    with pytest.warns(UserWarning, match="nothing guarded the tree") as caught:
        tuned(AlphaCallback(), has_monitor=False)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "returns_by_env",
    [
        [[10] * 20 + [0] * 40 + [11] * 20],
        [[9, 11] * 10 + [8.9, 10.9] * 10],
        [[10] * 4 + [0] * 4],
        [[10] * 80, [0] * 10 + [1] * 10],
    ],
    ids=["a dip", "within the noise", "too few episodes", "an environment with short episodes"],
)
def test_the_final_guard_keeps_a_tree_that_is_not_shown_to_be_worse(returns_by_env):
    init = FrozenTree.from_arrays(np.zeros((0, 2)), [], [[0, 0]], output_map=spaces.output_map(BOX))
    head = model_for(PPO, environment(action_space=BOX), init=init, critic_warmup=0).policy.action_net
    guard = OnPolicyRollback(head, len(returns_by_env))
    head.ticks += 1
    head.tree.leaf_bias.data.fill_(1)
    for env_index, returns in enumerate(returns_by_env):
        for episode_return in returns:
            guard.add(env_index, episode_return)
    guard.finish()
    assert head.tree.leaf_bias[0, 0] == 1


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the zip holds bytecode of Python 3.11")
def test_a_version_1_zip_with_init_opens_whole_and_learns_on(tmp_path):
    env = environment(action_space=BOX)
    model = PPO.load(SAMPLES / "ppo_init_v1", env)
    expected = FrozenTree.load(SAMPLES / "ppo_init_v1.json")
    raw = observations(env)
    assert_allclose(freeze_policy(model).predict(raw)[0], expected.predict(raw), atol=1e-5)
    model.learn(128, AlphaCallback()).save(tmp_path / "model")
    assert freeze_policy(PPO.load(tmp_path / "model")).tree == freeze_policy(model).tree
    assert np.abs(freeze_policy(model).predict(raw)[0] - expected.predict(raw)).max() > 1e-3


@pytest.mark.parametrize(
    ("algorithm", "action_space", "options", "message"),
    [
        (DQN, CHOICE, {"init": lopsided(CHOICE)}, "DQN cannot fine-tune.*Use PPO"),
        (SAC, BOX, {"init": lopsided(Box(-1, 1, (2,)))}, "init must be"),
        (TD3, BOX, {"init": "tree.json"}, "init must be"),
        (PPO, BOX, {"init": lopsided(BOX), "critic_warmup": -1}, "critic_warmup must be"),
        (PPO, BOX, {"critic_warmup": 10}, "without one"),
    ],
)
def test_bad_input(algorithm, action_space, options, message):
    with pytest.raises(ValueError, match=message):
        model_for(algorithm, environment(GEARED, action_space), **options)


def test_normalised_observations_are_refused():
    init = chain(2, np.random.default_rng(0)).replace(output_map=spaces.output_map(BOX))
    with pytest.raises(ValueError, match="raw observations"):
        model_for(SAC, environment(UNSCALED, BOX, normalize=True), init=init).learn(1, AlphaCallback())
