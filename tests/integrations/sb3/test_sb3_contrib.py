import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sb3 import AlphaCallback, TreeDQNPolicy, TreePolicy, TreeSACPolicy, TreeTD3Policy, freeze_policy
from raddt_integrations.sb3.distill.teachers import q_value_gaps
from raddt_integrations.sb3.spaces import output_map
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DDPG, DQN, PPO, SAC
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from test_sb3 import BOX, CHOICE, OFF_POLICY, UNSCALED, Guess, environment, model_for, observations

from raddt_layer import FrozenTree

QUICK_TRPO = {"n_steps": 64, "batch_size": 256, "n_critic_updates": 2, "cg_max_steps": 5, "gamma": 0.0}


@pytest.mark.parametrize(
    ("algorithm", "policy", "action_space", "steps", "settings"),
    [
        (TRPO, TreePolicy, CHOICE, 2500, QUICK_TRPO | {"target_kl": 0.1}),
        (TRPO, TreePolicy, BOX, 5000, QUICK_TRPO | {"target_kl": 0.1}),
        (TQC, TreeSACPolicy, BOX, 1200, OFF_POLICY | {"gamma": 0.0, "learning_rate": 5e-3, "ent_coef": 0.02}),
    ],
)
def test_each_learns_saves_and_freezes(algorithm, policy, action_space, steps, settings, tmp_path):
    env = environment(action_space=action_space)
    model = algorithm(policy, env, seed=0, policy_kwargs={"depth": 2, "net_arch": [32]}, **settings)
    model.learn(steps, AlphaCallback()).save(tmp_path / "model")
    frozen = freeze_policy(algorithm.load(tmp_path / "model"))
    raw = observations(env)
    assert_allclose(frozen.predict(raw)[0], model.predict(raw, deterministic=True)[0], atol=1e-4)
    assert evaluate_policy(frozen, env, 20)[0] > -2.5  # the best constant gets -3.5


class Masked(Guess):
    """As `Guess`, but the third action is always the best, and is allowed half of the time."""

    def action_masks(self):
        return np.array([True, True, self.state[1] > 0])

    def step(self, action):
        assert self.action_masks()[action]
        observation, reward, *rest = super().step(action)
        return observation, 1.0 if action == 2 else reward, *rest


def test_maskable_ppo_learns_a_second_choice_and_never_breaks_the_mask(tmp_path):
    env = make_vec_env(lambda: Masked(UNSCALED, Discrete(3)), 4, seed=0)
    options = {"depth": 2, "net_arch": [16]}
    model = MaskablePPO(TreePolicy, env, n_steps=32, n_epochs=4, gamma=0, seed=0, policy_kwargs=options)
    model.learn(2500, AlphaCallback()).save(tmp_path / "model")
    frozen = freeze_policy(MaskablePPO.load(tmp_path / "model"))
    raw = np.float32([[920, 0.05], [1090, 0.05], [920, -0.05], [1090, -0.05]])
    masks = np.array([[1, 1, 1], [1, 1, 1], [1, 1, 0], [1, 1, 0]])
    assert_array_equal(frozen.predict(raw, action_masks=masks)[0], [2, 2, 0, 1])
    assert_array_equal(model.predict(raw, deterministic=True, action_masks=masks)[0], [2, 2, 0, 1])


def test_leaves_that_differ_in_their_second_choice_stay_apart():
    init = FrozenTree.from_arrays([[1, 0]], [1030], [[1, 0, 2], [0, 1, 2]], output_map=output_map(Discrete(3)))
    model = MaskablePPO(TreePolicy, Masked(UNSCALED, Discrete(3)), policy_kwargs={"init": init})
    assert_array_equal(freeze_policy(model).predict([[1000, 0], [1050, 0]], action_masks=[1, 1, 0])[0], [0, 1])


def test_trpo_holds_init_and_then_moves_it_a_little():
    init = FrozenTree.from_arrays([[1, 0]], [1030], [[0.4, 0], [1.5, 0]], output_map=output_map(BOX))
    options = {"init": init, "critic_warmup": 256, "net_arch": [8]}
    model = TRPO(TreePolicy, environment(action_space=BOX), seed=0, policy_kwargs=options, **QUICK_TRPO)
    assert_array_equal(freeze_policy(model.learn(256, AlphaCallback())).tree.leaf_bias, init.leaf_bias)
    model.learn(2560, AlphaCallback(guard=False))  # while the pace is tiny, its line search may fail
    assert 0 < np.abs(freeze_policy(model).tree.leaf_bias - init.leaf_bias).max() < 0.01


def test_the_divergence_is_that_of_leaf_and_action_and_bounds_the_mixtures():
    policy = model_for(PPO, environment(Discrete(2), MultiDiscrete([2, 2])), depth=1).policy
    actions = torch.cartesian_prod(torch.arange(2), torch.arange(2))
    mixtures, joints = [], []
    for _ in range(2):
        policy.tree.leaf_bias.data, policy.tree.split_threshold.data = torch.randn(2, 4), torch.randn(1)
        mixture = policy.get_distribution(torch.zeros(4))
        first, second = mixture.values[0].reshape(2, 2, 2).softmax(dim=2).unbind(dim=1)
        joints.append(mixture.log_shares[0].exp()[:, None, None] * first[:, :, None] * second[:, None, :])
        mixtures.append(mixture)
    divergence = kl_divergence(*mixtures)[0]
    torch.testing.assert_close(divergence, (joints[0] * (joints[0] / joints[1]).log()).sum())
    new, old = (mixture.log_prob(actions) for mixture in mixtures)
    assert divergence >= (new.exp() * (new - old)).sum()


def test_qrdqn_weighs_a_state_as_a_dqn_with_the_same_values_does():
    env = gym.make("CartPole-v1")
    plain = DQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": []}).policy
    spread = QRDQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [], "n_quantiles": 2}).policy
    layer, quantiles = plain.q_net.q_net[0], spread.quantile_net.quantile_net[0]
    quantiles.weight.data = layer.weight.repeat(2, 1)
    quantiles.bias.data = layer.bias.repeat(2) + torch.tensor([-5.0, -1, 5, 1])
    raw = np.random.default_rng(0).normal(size=(8, 4))
    actions = plain.predict(raw)[0]
    assert_allclose(q_value_gaps(spread, raw, actions, None), q_value_gaps(plain, raw, actions, None), atol=1e-5)


class OwnPolicy(TreePolicy):
    pass


@pytest.mark.parametrize(
    ("algorithm", "policy", "action_space", "message"),
    [
        (QRDQN, TreeDQNPolicy, CHOICE, "QRDQN cannot train.*use DQN"),
        (RecurrentPPO, TreePolicy, CHOICE, "no memory"),
        (CrossQ, TreeSACPolicy, BOX, "use SAC or TQC"),
        (ARS, TreePolicy, BOX, "ARS cannot train"),
        (PPO, TreeSACPolicy, BOX, "for PPO is TreePolicy, got TreeSACPolicy"),
        (SAC, TreePolicy, BOX, "for SAC is TreeSACPolicy"),
        (DDPG, TreeSACPolicy, BOX, "is TreeTD3Policy"),
        (TQC, TreeTD3Policy, BOX, "for TQC is TreeSACPolicy"),
        (MaskablePPO, OwnPolicy, CHOICE, "subclass of .*contrib.TreeMaskablePolicy"),
    ],
)
def test_an_algorithm_that_cannot_train_the_policy_is_told_why(algorithm, policy, action_space, message):
    with pytest.raises(ValueError, match=message):
        algorithm(policy, environment(action_space=action_space))
