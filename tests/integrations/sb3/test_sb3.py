import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import (
    AlphaCallback,
    FrozenPolicy,
    TreeDQNPolicy,
    TreePolicy,
    TreeSACPolicy,
    TreeTD3Policy,
    distill_policy,
    freeze_policy,
)
from raddt_integrations.sb3.frozen.arena import raw_env
from raddt_integrations.sb3.spaces import stack
from release_samples import AGENTS, SAMPLES
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from raddt_layer import FrozenTree, HardObliqueTree
from raddt_layer.export import to_rules

OFF_POLICY = {"learning_starts": 32, "batch_size": 32, "buffer_size": 2000, "learning_rate": 1e-3}
ALGORITHMS = {
    PPO: (TreePolicy, {"n_steps": 32, "batch_size": 64, "n_epochs": 4}),
    A2C: (TreePolicy, {}),
    SAC: (TreeSACPolicy, OFF_POLICY),
    TD3: (TreeTD3Policy, OFF_POLICY),
    DQN: (TreeDQNPolicy, OFF_POLICY | {"target_update_interval": 50, "train_freq": 1}),
}
UNSCALED = spaces.Box(np.float32([900, -0.1]), np.float32([1100, 0.1]))
MIXED = spaces.Dict(
    {"b": UNSCALED, "a": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 2]), "d": spaces.MultiBinary(2)}
)
BOX, CHOICE = spaces.Box(np.float32([0, -5]), np.float32([2, 1])), spaces.Discrete(2)
CASES = [
    (PPO, UNSCALED, BOX),
    (PPO, MIXED, spaces.Discrete(3, start=-1)),
    (PPO, spaces.Discrete(4), spaces.MultiDiscrete([2, 3], start=[5, 0])),
    (A2C, UNSCALED, spaces.MultiBinary(3)),
    (SAC, MIXED, BOX),
    (TD3, UNSCALED, BOX),
    (DQN, UNSCALED, CHOICE),
]


class Guess(gym.Env):
    """The first action should be 1 if the first of two UNSCALED features is over 1,030, and else 0."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.threshold = 1030 if observation_space == UNSCALED else 0.5

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps, self.state = 0, self.draw()
        return self.state, {}

    def draw(self):
        if self.observation_space is UNSCALED:  # the same numbers as `sample` gives, in a tenth of the time
            return UNSCALED.np_random.uniform(UNSCALED.low, UNSCALED.high).astype(np.float32)
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        wanted = spaces.flatten(self.observation_space, self.state)[0] > self.threshold
        self.steps, self.state = self.steps + 1, self.draw()
        return self.state, -float(abs(np.ravel(action)[0] - wanted)), False, self.steps == 10, {}


def environment(observation_space=UNSCALED, action_space=CHOICE, normalize=False):
    env = make_vec_env(lambda: Guess(observation_space, action_space), 4, seed=0)
    keys = ["b"] if observation_space == MIXED else None
    return VecNormalize(env, clip_obs=1.0, norm_obs_keys=keys) if normalize else env


def model_for(algorithm, env, settings=None, **policy_kwargs):
    policy, usual = ALGORITHMS[algorithm]
    return algorithm(policy, env, seed=0, policy_kwargs={"net_arch": [16]} | policy_kwargs, **usual | (settings or {}))


def observations(env):
    env = raw_env(env)
    env.seed(1)
    batches = [env.reset()]
    for _ in range(19):
        batches.append(env.step(np.array([env.action_space.sample() for _ in range(4)]))[0])
    return stack(batches, np.concatenate)


@pytest.mark.parametrize(("algorithm", "observation_space", "action_space"), CASES)
def test_the_frozen_policy_is_the_model_also_from_a_zip(algorithm, observation_space, action_space, tmp_path):
    normalize = not isinstance(observation_space, spaces.Discrete)
    env = environment(observation_space, action_space, normalize)
    model = model_for(algorithm, env, depth=2).learn(256, AlphaCallback())
    model.save(tmp_path / "model")
    raw = observations(env)
    expected = model.predict(env.normalize_obs(raw) if normalize else raw, deterministic=True)[0]
    for frozen in (freeze_policy(model), freeze_policy(algorithm.load(tmp_path / "model"))):
        assert_allclose(frozen.predict(raw)[0], expected, atol=1e-4)
        assert action_space.contains(frozen.predict(observation_space.sample())[0])
    model.policy.save(tmp_path / "policy")
    assert type(model.policy).load(tmp_path / "policy").tree.freeze() == model.policy.tree.freeze()


@pytest.mark.parametrize(
    ("algorithm", "action_space", "steps"),
    [(PPO, CHOICE, 3000), (A2C, CHOICE, 4000), (DQN, CHOICE, 2000), (SAC, BOX, 1200), (TD3, BOX, 1800)],
)
def test_each_algorithm_learns_from_unscaled_observations(algorithm, action_space, steps):
    env = environment(action_space=action_space)
    settings = {"gamma": 0.0} | ({"learning_rate": 3e-3, "batch_size": 128} if action_space == BOX else {})
    settings |= {"learning_rate": 5e-3, "ent_coef": 0.02} if algorithm is SAC else {}
    model = model_for(algorithm, env, settings, depth=2, net_arch=[32, 32]).learn(steps, AlphaCallback())
    least = -2.0 if action_space == BOX else -1.0  # the best constant gets -3.5
    assert evaluate_policy(freeze_policy(model), env, 20)[0] > least


@pytest.mark.parametrize(("observation_space", "action_space"), [case[1:] for case in CASES[:4]])
def test_the_ratio_is_one_before_each_update(observation_space, action_space):
    gaps = []

    class Checked(PPO):
        def train(self):
            self.policy.set_training_mode(True)
            batch = next(self.rollout_buffer.get())
            actions = batch.actions.long().flatten() if isinstance(action_space, spaces.Discrete) else batch.actions
            gaps.append(
                (self.policy.evaluate_actions(batch.observations, actions)[1] - batch.old_log_prob).abs().max().item()
            )
            super().train()

    Checked(TreePolicy, environment(observation_space, action_space), **ALGORITHMS[PPO][1]).learn(512, AlphaCallback())
    assert len(gaps) == 4
    assert max(gaps) < 1e-5


@pytest.mark.parametrize(("value", "factor"), [(0, 1), (-8, 8), (500, 30)])
def test_the_critics_last_layer_steps_in_units_of_its_values(value, factor):
    model = PPO(TreePolicy, environment(), n_steps=8, batch_size=8 * environment().num_envs, n_epochs=1, seed=0)
    layer = model.policy.value_net
    layer.weight.data.zero_()
    layer.bias.data.fill_(value)
    model.learn(1, AlphaCallback())  # Adam's first step is as long as its rate
    assert abs(layer.bias.item() - value) == pytest.approx(factor * model.learning_rate, rel=0.02)


def test_a_ragged_masked_tree_can_be_loaded_into_the_head():
    policy = model_for(PPO, environment()).policy
    tree = HardObliqueTree(2, 2, shape=((0, 1), 2), normalize="manual", split_features=[0], alpha=1e4).eval()
    x = torch.tensor(observations(environment()))
    tree.update_statistics(x)
    tree.leaf_bias.data = 20 * torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    policy.tree_head.load_state_dict({f"tree.{name}": value for name, value in tree.state_dict().items()})
    assert_array_equal(policy.get_distribution(x).sample(), tree(x).argmax(dim=1))


def test_the_mixture_samples_what_it_scores():
    policy = model_for(PPO, environment(spaces.Discrete(2), spaces.MultiDiscrete([2, 2])), depth=1).policy
    policy.tree.alpha, policy.tree.leaf_bias.data = 1, torch.tensor([[2.0, 0, 2, 0], [0, 3, 0, 1]])
    actions = torch.cartesian_prod(torch.arange(2), torch.arange(2))
    drawn = policy.get_distribution(torch.zeros(20_000)).sample()
    expected = policy.get_distribution(torch.zeros(4)).log_prob(actions).exp().detach()
    assert_allclose((drawn[:, None] == actions).all(dim=2).float().mean(dim=0), expected, atol=0.015)


def test_the_gaussian_mixture_is_torchs():
    policy = model_for(PPO, environment(spaces.Discrete(2), BOX), depth=1).policy
    policy.tree.alpha = 1
    policy.tree.leaf_bias.data = torch.tensor([[2.0, 0], [-1, 3]])
    policy.log_std.data = torch.tensor([-1.0, 0.5])
    mixture = policy.get_distribution(torch.zeros(20_000))
    leaves = torch.distributions.Independent(torch.distributions.Normal(mixture.values, policy.log_std.exp()), 1)
    expected = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(logits=mixture.log_shares), leaves)
    drawn = mixture.sample()
    torch.testing.assert_close(mixture.log_prob(drawn), expected.log_prob(drawn))
    torch.testing.assert_close(drawn.mean(dim=0), expected.mean[0], atol=0.06, rtol=0)
    torch.testing.assert_close(drawn.std(dim=0), expected.stddev[0], atol=0.06, rtol=0)


@pytest.mark.filterwarnings("ignore:no returns were reported")
@pytest.mark.parametrize("name", [path.stem for path in sorted(SAMPLES.glob("release_0.2.0/*.zip"))])
def test_stored_zips_and_pickles_learn_on_alike_with_torchs_adam(name):
    algorithm, _, env = AGENTS[name]
    path = SAMPLES / "release_0.2.0" / name
    unmasked = {"use_masking": False} if name == "maskable_ppo" else {}
    states = []
    for is_pickled in (False, True):
        model = algorithm.load(path, gym.make(env), buffer_size=100)
        if is_pickled:
            model.policy = pickle.loads(path.with_suffix(".pickle").read_bytes())
            getattr(model, "_create_aliases", lambda: None)()
        optimizer = getattr(model.policy, "actor", model.policy).optimizer
        bias = model.policy.tree.leaf_bias
        steps_before = int(optimizer.state[bias]["step"])
        model.set_random_seed(0)
        model.learn(20, AlphaCallback(), **unmasked)
        assert type(optimizer) is torch.optim.Adam
        assert optimizer.state[bias]["step"] > steps_before > 0
        states.append(optimizer.state[bias])
    torch.testing.assert_close(*states)


def test_predicting_puts_a_q_networks_extractor_into_evaluation():
    policy = model_for(DQN, environment()).policy
    policy.set_training_mode(False)
    policy.q_net.features_extractor.flatten.train()
    policy.predict(UNSCALED.sample())
    assert not any(module.training for module in policy.modules())


def test_new_statistics_do_not_change_the_hard_tree():
    head = model_for(TD3, environment(action_space=BOX)).learn(128, AlphaCallback()).actor.head
    x = torch.tensor(observations(environment()))
    before = head.hard(x)
    head.observe(3 * x - 2100)
    torch.testing.assert_close(head.hard(x), before, atol=1e-4, rtol=1e-4)


def test_alpha_continues_reaches_the_target_and_is_logged(tmp_path):
    model = model_for(TD3, environment(action_space=BOX)).learn(200, AlphaCallback(end=16, total_timesteps=500))
    assert model.policy.tree.alpha == model.actor_target.head.tree.alpha == pytest.approx(4)
    assert 1 / 8 < model.logger.name_to_value["tree/agreement"] <= 1
    model.save(tmp_path / "model")
    model, seen = TD3.load(tmp_path / "model", environment(action_space=BOX)), []

    class Watched(AlphaCallback):
        def _on_step(self):
            seen.append(self.model.policy.tree.alpha)
            return super()._on_step()

    model.learn(100, Watched(end=64), reset_num_timesteps=False)
    assert (seen[0], seen[-1]) == pytest.approx((4, 64))
    assert seen == sorted(seen)


def test_learning_without_the_callback_warns():
    with pytest.warns(UserWarning, match="AlphaCallback"):
        model = model_for(PPO, environment()).learn(128)
    assert model.policy.tree.leaf_bias.any()


def test_zips_load_in_a_fresh_process(tmp_path):
    for algorithm, action_space in ((PPO, BOX), (SAC, BOX), (TD3, BOX), (DQN, CHOICE)):
        model = model_for(
            algorithm, environment(action_space=action_space), depth=1, leaves="constant", tree_lr_scale=2
        )
        model.learn(128, AlphaCallback(end=7)).save(tmp_path / algorithm.__name__)
        freeze_policy(model).tree.save(tmp_path / f"{algorithm.__name__}.json")
    code = """
import stable_baselines3 as sb3
for name in ("PPO", "SAC", "TD3", "DQN"):
    model = getattr(sb3, name).load(name)
    import raddt_layer, raddt_integrations.sb3
    assert model.policy.tree.alpha == 7
    assert raddt_integrations.sb3.freeze_policy(model).tree == raddt_layer.FrozenTree.load(name + ".json")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3, DQN])
def test_version_1_zips_open_whole(algorithm):
    path = Path(__file__).parents[2] / f"samples/{algorithm.__name__.lower()}_v1"
    tree, expected = freeze_policy(algorithm.load(path)).tree, FrozenTree.load(path.with_suffix(".json"))
    x = np.random.default_rng(0).normal(expected.feature_center, 2 * expected.feature_scale, (200, expected.n_features))
    assert_allclose(tree.predict(x), expected.predict(x), atol=1e-6)


def test_a_pickle_of_0_2_0_that_holds_its_tuning_rates_opens():
    policy = pickle.loads((SAMPLES / "ppo_continuous_v2.pickle").read_bytes())
    assert_allclose(policy.predict(np.float32([1, 0, 2]), deterministic=True)[0], [0.07297821], atol=1e-6)


def test_subprocess_environments():
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    frozen = freeze_policy(model_for(PPO, env).learn(128, AlphaCallback()), prune_on=env, n_episodes=2)
    env.close()
    assert frozen.tree.leaf_share.min() > 0
    assert frozen.tree.leaf_share.sum() == pytest.approx(1)
    assert frozen.tree.n_leaves < 8


def test_a_cnn_in_front_of_the_tree():
    env = environment(spaces.Box(0, 255, (1, 36, 36), np.uint8))
    model = model_for(PPO, env, features_extractor_kwargs={"features_dim": 8}).learn(128, AlphaCallback())
    with pytest.raises(ValueError, match=r"NatureCNN.*policy\.tree\.freeze"):
        freeze_policy(model)
    policy, raw = model.policy, observations(env)
    tree = policy.tree.freeze().replace(output_map=policy.output_map)
    assert_array_equal(
        tree.predict(policy.tree_features(policy.obs_to_tensor(raw)[0]))[:, 0],
        model.predict(raw, deterministic=True)[0],
    )


def test_equal_siblings_merge_and_names_reach_the_rules():
    model = model_for(PPO, environment(), depth=2)
    model.policy.tree.leaf_bias.data = torch.tensor([[1.0, 0], [2, 0], [0, 1], [0, 5]])
    model.policy.tree.split_weight.data[0] = torch.tensor([0.0, 1])  # so that observations reach both sides
    frozen = freeze_policy(model, feature_names=["p", "q"], action_names=["stay", "go"])
    assert frozen.tree.n_leaves == 2
    assert to_rules(frozen.tree).splitlines()[1:4] == ["    action = stay", "ELSE", "    action = go"]


def test_distilling_a_function_and_fine_tuning_it():
    env = environment()
    frozen = distill_policy(
        lambda o: int(o[0] > 1030),
        env,
        2,
        0,
        rounds=3,
        n_episodes=16,
        max_features_per_split=1,
        progress=False,
        feature_names=["p", "q"],
    )
    assert evaluate_policy(frozen, env, 20)[0] > -0.2
    assert np.count_nonzero(frozen.tree.split_weight) == 1
    model, raw = model_for(PPO, env, init=frozen), observations(env)
    assert_array_equal(model.predict(raw, deterministic=True)[0], frozen.predict(raw)[0])
    assert evaluate_policy(model.learn(256, AlphaCallback()), env, 20)[0] > -1
    assert freeze_policy(model).tree.feature_names == ("p", "q")


def test_training_on_without_the_normalisation_is_refused(tmp_path):
    model_for(PPO, environment(normalize=True)).learn(64, AlphaCallback()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="now gives raw ones"):
        PPO.load(tmp_path / "model", environment()).learn(64, AlphaCallback(), reset_num_timesteps=False)


def test_wide_action_bounds_warn():
    with pytest.warns(UserWarning, match="RescaleAction"):
        model_for(PPO, environment(action_space=spaces.Box(0, 4000, (1,))))


@pytest.mark.parametrize(
    ("algorithm", "action_space"), [(PPO, spaces.MultiDiscrete([2, 2])), (PPO, BOX), (SAC, BOX), (DQN, CHOICE)]
)
def test_distilling_a_normalised_mlp(algorithm, action_space):
    env = environment(action_space=action_space, normalize=True)
    teacher = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **ALGORITHMS[algorithm][1]).learn(
        128
    )
    frozen, raw = distill_policy(teacher, env, 4, 0, rounds=1, n_episodes=40, polish=False), observations(env)
    expected = teacher.predict(env.normalize_obs(raw), deterministic=True)[0]
    assert np.abs(frozen.predict(raw)[0] - expected).mean() < 0.15 * expected.std(axis=0).max() + 1e-6


def test_a_zip_without_its_statistics_is_refused(tmp_path):
    PPO("MlpPolicy", environment(normalize=True), n_steps=16).learn(64).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        distill_policy(PPO.load(tmp_path / "model"), environment())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_for(PPO, environment(action_space=BOX), {"use_sde": True}), "use_sde"),
        (lambda: model_for(SAC, environment(action_space=BOX), {"use_sde": True}), "use_sde"),
        (lambda: model_for(DQN, environment(action_space=spaces.Discrete(2, start=1))), "starts at 0"),
        (lambda: model_for(PPO, environment(spaces.Discrete(2, start=1))), "observation space must be"),
        (lambda: model_for(PPO, environment(), leaves="flat"), "leaves must be"),
        (lambda: model_for(PPO, environment(), init="tree.json"), "init must be"),
        (lambda: AlphaCallback(60_000), "steps go in total_timesteps"),
        (lambda: freeze_policy(model_for(PPO, environment()), action_names=[["a", "b"], ["c", "d"]]), "1 entries"),
        (lambda: model_for(PPO, environment()).learn(1, AlphaCallback), "got the class itself"),
        (lambda: AlphaCallback(end=0), "end must be a positive"),
        (lambda: PPO("MlpPolicy", environment()).learn(1, AlphaCallback()), "needs a tree policy"),
        (lambda: freeze_policy(PPO("MlpPolicy", environment())), "distill_policy"),
        (lambda: freeze_policy(model_for(PPO, environment())).predict([1, 2, 3]), "must have shape"),
        (lambda: freeze_policy(model_for(PPO, environment())).predict([1, np.nan]), "must be finite"),
        (lambda: model_for(PPO, environment()).predict(np.array([1, np.nan])), "must not be NaN"),
        (lambda: FrozenPolicy(FrozenTree.from_arrays([[1]], [0], [[0], [1]]), UNSCALED, CHOICE), "with 2 features"),
        (lambda: distill_policy(lambda _: 7, environment()), "teacher must give actions in"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
