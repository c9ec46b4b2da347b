"""Policies as Python: their names, their masks, and starting from one."""

import ctypes
import itertools
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose
from oracle import STRICT_C
from raddt_integrations.sb3 import AlphaCallback, FrozenPolicy, TreePolicy, TreeSACPolicy, freeze_policy
from raddt_integrations.sb3.frozen.names import action_names_of, named
from raddt_integrations.sb3.frozen.policy import merge_equal_leaves
from stable_baselines3 import PPO, SAC

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import from_python, to_c, to_c_header, to_python, to_rules

STATES = Box(-1, 1, (2,))
ACTIONS = MultiDiscrete([2, 3], start=[0, -1])
NAMES = {"steer": ("left", "right"), "pedal": ("brake", "coast", "gas")}
TREE = FrozenTree.from_arrays(
    [[1, 1]],
    [0],
    [[0, 1, 3, 1, 2], [1, 1, 0, 5, 5]],
    output_map=OutputMap("argmax", groups=[2, 3], offsets=[0, -1]),
)


@pytest.mark.parametrize(
    ("env_id", "source"),
    [
        ("CartPole-v1", "def f(x, v, angle, spin): return angle + spin > 0"),
        ("Pendulum-v1", "def f(cos, sin, spin): return max(-3, -9*sin - spin) if cos > 0.8 else 1"),
    ],
)
def test_a_written_policy_is_an_init(env_id, source):
    tree = from_python(source)
    model = PPO(TreePolicy, gym.make(env_id), policy_kwargs={"init": tree}, device="cpu")
    written = FrozenPolicy(tree, model.observation_space, model.action_space)
    rows = np.random.default_rng(0).normal(size=(50, tree.n_features))
    frozen = freeze_policy(model)
    assert_allclose(frozen.predict(rows)[0], written.predict(rows)[0])
    assert frozen.tree.feature_names == tree.feature_names


def test_arguments_that_are_named_as_a_dicts_keys_may_have_any_order():
    space = Dict([("gear", Discrete(2)), ("spin", Box(-8, 8))])
    pendulum = gym.make("Pendulum-v1")
    env = gym.wrappers.TransformObservation(pendulum, lambda x: {"gear": int(x[0] > 0), "spin": x[2:]}, space)
    tree = from_python('def f(spin, gear: ["low", "high"]): return spin if gear == "high" else -1')
    written = FrozenPolicy(tree, space, env.action_space)
    for init in tree, written:
        model = SAC(TreeSACPolicy, env, train_freq=4, buffer_size=9, policy_kwargs={"init": init, "net_arch": [4]})
        model.learn(8, AlphaCallback())  # its buffer reshapes the observations that the callback has seen
        for policy in written, freeze_policy(model):
            assert_allclose(policy.predict({"gear": [0, 1], "spin": [[0.5], [0.5]]})[0], [[-1], [0.5]])


def test_the_options_of_each_entry_have_names():
    tree = named(TREE, STATES, ACTIONS, ["a", "b"], NAMES)
    assert action_names_of(tree, ACTIONS) == NAMES
    assert "steer = right\n    pedal = brake" in to_rules(tree)
    edited = from_python(to_python(tree).replace('return "right", "brake"', 'return "left", "gas"'))
    assert FrozenPolicy(edited, STATES, ACTIONS).predict([-1, 0])[0].tolist() == [0, 1]
    assert edited.feature_bounds.tolist() == [[-1, -1], [1, 1]]
    with pytest.raises(ValueError, match="3 names, one per option"):
        named(TREE, STATES, ACTIONS, None, [["left", "right"], ["brake"]])


def test_exports_take_the_mask(tmp_path):
    tree = FrozenTree.from_dict(merge_equal_leaves(TREE, masked=True).to_dict())
    assert "predict_masked" not in to_c(TREE, "p")
    (tmp_path / "p.c").write_text(to_c_header(tree, "p") + to_c(tree, "p"))
    subprocess.run(["gcc", "-std=c99", *STRICT_C, "-shared", "-fPIC", "p.c", "-o", "p.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "p.so")
    namespace = {}
    exec(to_python(tree), namespace)
    policy = FrozenPolicy(from_python(to_python(tree)), STATES, ACTIONS)
    assert policy.tree.masked

    def in_c(row, mask):
        y = np.zeros(2, np.float32)
        return library.p_predict_masked(np.float32(row).ctypes, np.uint8(mask).ctypes, y.ctypes), y.tolist()

    for row, mask in itertools.product([[-1, 0], [1, 0]], itertools.product([0, 1], repeat=5)):
        if any(mask[:2]) and any(mask[2:]):
            action = policy.predict(row, action_masks=mask)[0].tolist()
            assert in_c(row, mask) == (0, action)
            assert list(namespace["predict"](*row, mask)) == action
            assert in_c([np.nan, 0], mask) == (1, [mask.index(1), mask[2:].index(1) - 1])
        else:
            assert in_c(row, mask)[0] == 3
            with pytest.raises(ValueError, match="must allow an option"):
                namespace["predict"](*row, mask)
