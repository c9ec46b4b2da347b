"""Frozen policies: the names of observations, Tuple observations and action masks."""

import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from raddt_integrations.sb3 import FrozenPolicy, clone_policy, spaces
from raddt_integrations.sb3.frozen.names import check_order_is_known, named
from raddt_integrations.sb3.frozen.policy import merge_equal_leaves, tree_for

from raddt_layer import FrozenTree
from raddt_layer.frozen.output_map import option_groups

CAR = Dict({"gear": Discrete(3, start=-1), "speed": Box(0, 1, (1,))})
CARDS = Tuple([Discrete(4), Discrete(2, start=1), Box(0, 1, (2,))])
CHOICE = Discrete(2)


def random_policy(observation_space, action_space, linear=False):
    rng = np.random.default_rng(0)
    n_features = len(spaces.feature_names(observation_space))
    mapping = spaces.output_map(action_space)
    shape = (4, spaces.n_values(mapping))
    slopes = rng.normal(size=(*shape, n_features)) if linear else None
    weight = rng.normal(size=(3, n_features))
    tree = FrozenTree.from_arrays(weight, np.zeros(3), rng.normal(size=shape), slopes, output_map=mapping)
    return FrozenPolicy(named(tree, observation_space, action_space, None, None), observation_space, action_space)


@pytest.mark.parametrize("squashed", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_rescaled_actions_are_those_that_gymnasiums_wrapper_passes_on(squashed, linear):
    env = gym.Env()
    env.action_space = Box(np.float32([0.1, -300]), np.float32([20.3, 7]))
    wrapper = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    space = wrapper.action_space
    tree = random_policy(Box(-1, 1, (3,)), space, linear).tree
    bounds = np.broadcast_to([[[-np.inf]], [[1.2]]], (2, 4, 2))
    tree = tree.replace(output_map=spaces.output_map(space, squashed), leaf_bounds=bounds)
    policy = FrozenPolicy(tree, Box(-1, 1, (3,)), space)
    observations = np.random.default_rng(0).normal(size=(50, 3))

    rescaled = policy.rescale_action(env.action_space)
    expected = [wrapper.action(action) for action in policy.predict(observations)[0]]
    np.testing.assert_allclose(rescaled.predict(observations)[0], expected, atol=1e-4)
    assert rescaled.tree.output_map == spaces.output_map(env.action_space, squashed)


@pytest.mark.parametrize(
    ("given", "names", "column", "options"),
    [
        (None, "gear=-1 gear=0 gear=1 speed", "gear", "-1 0 1"),
        (["g", "v"], "g=-1 g=0 g=1 v", "g", "-1 0 1"),
        ({"g": ["R", "N", "D"], "v": None}, "g=R g=N g=D v", "g", "R N D"),
        (["g=R", "g=N", "g=D", "v"], "g=R g=N g=D v", "g", "R N D"),
        (["back", "idle", "drive", "v"], "back idle drive v", "gear", "back idle drive"),
    ],
)
def test_names_are_per_entry_or_per_feature(given, names, column, options):
    tree = named(random_policy(CAR, CHOICE).tree, CAR, CHOICE, given, None)
    assert tree.feature_names == tuple(names.split())
    assert tree.feature_levels == (*[(column, option) for option in options.split()], None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a", "b", "c"], "2 names, one per entry of the observation, or 4"),
        ("ab", "sequence of 2 names"),
        (["a", "a"], "2 different names"),
        ({"g": ["R", "D"], "v": None}, "map 'g' to 3 different names"),
        ({"g": None, "v": ["slow"]}, "map 'v' to None"),
        ({"v": None, "g": ["R", "N", "D"]}, r"in this order, to the entries \['gear', 'speed'\]"),
    ],
)
def test_bad_names_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        named(random_policy(CAR, CHOICE).tree, CAR, CHOICE, given, None)


@pytest.mark.parametrize(
    "given",
    [
        ["speed", "gear"],
        ["Speed", "Gear"],
        ["v", "gear"],
        ["v", "g"],
        {"v": None, "g": None},
    ],
)
def test_names_that_may_be_in_another_order_than_a_dicts_keys_are_refused(given):
    with pytest.raises(ValueError, match="order of the observation space"):
        check_order_is_known(CAR, given)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({"speed": "v", "gear": "g"}, "g=-1 g=0 g=1 v"),
        ({"speed": None, "gear": ["R", "N", "D"]}, "gear=R gear=N gear=D speed"),
        ({"gear": {"g": ["R", "N", "D"]}}, "g=R g=N g=D speed"),
        ({"g": ["R", "N", "D"], "v": None}, "g=R g=N g=D v"),
        (["g", "Road_Speed"], "g=-1 g=0 g=1 Road_Speed"),
    ],
)
def test_names_that_show_their_keys_go_to_those(given, names):
    check_order_is_known(CAR, given)
    assert named(random_policy(CAR, CHOICE).tree, CAR, CHOICE, given, None).feature_names == tuple(names.split())


def test_names_go_by_position_where_a_dict_has_kept_its_order():
    space = Dict([("speed", CAR["speed"]), ("gear", CAR["gear"])])
    clone = clone_policy([{"speed": [0.5], "gear": 0}], [1], space, CHOICE, feature_names=["v", "g"], effort=0.01)
    assert clone.tree.feature_names == ("v", "g=-1", "g=0", "g=1")


def test_names_that_are_the_keys_in_another_order_are_refused():
    space = Dict({"speed": CAR["speed"], "angle": CAR["speed"]})
    with pytest.raises(ValueError, match="order of the observation space"):
        check_order_is_known(space, {"speed": "angle", "angle": "speed"})
    tree = FrozenTree.from_arrays([[1, 0]], [0], [[0], [1]], feature_names=["Speed", "Angle"])
    with pytest.raises(ValueError, match="order of the tree's features"):
        FrozenPolicy(tree, space, CHOICE)


def test_a_tree_with_own_names_refuses_another_order_of_keys():
    tree = named(random_policy(CAR, CHOICE).tree, CAR, CHOICE, ["g", "v"], None)
    reordered = Dict([("speed", CAR["speed"]), ("gear", CAR["gear"])])
    with pytest.raises(ValueError, match=r"have \[0, 3\] options, and the tree's have \[3, 0\]"):
        FrozenPolicy(tree, reordered, CHOICE)
    with pytest.raises(ValueError, match="order of the tree's features"):
        tree_for(reordered, tree)
    assert tree_for(reordered, FrozenPolicy(tree, CAR, CHOICE)).feature_names == ("v", "g=-1", "g=0", "g=1")


def test_tuples_and_shifted_options_are_encoded():
    policy = random_policy(CARDS, CHOICE)
    assert policy.tree.feature_names[3:] == ("obs[0]=3", "obs[1]=1", "obs[1]=2", "obs[2][0]", "obs[2][1]")
    batch = (np.array([3, 0]), np.array([1, 2]), np.array([[0.5, 0.25], [0, 1]]))
    assert policy.features(batch).tolist() == [[0, 0, 0, 1, 1, 0, 0.5, 0.25], [1, 0, 0, 0, 0, 1, 0, 1]]
    assert policy.predict(batch)[0].tolist() == [policy.predict(row)[0].item() for row in zip(*batch, strict=True)]
    assert pickle.loads(pickle.dumps(policy)).report is None


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ((3, 1), "tuple of 3 parts"),
        ((3, 0, [0, 0]), "must lie in Discrete"),
        (("ace", 1, [0, 0]), "by its number"),
        ((1.5, 1, [0, 0]), "must lie in Discrete"),
        (([3, 3], 1, [0, 0]), "as many rows"),
        (((3, 1, [0, 0]), {}), "pair"),
    ],
)
def test_bad_tuples_are_refused(observation, message):
    with pytest.raises(ValueError, match=message):
        random_policy(CARDS, CHOICE).predict(observation)


@pytest.mark.parametrize("space", [CAR, Tuple([CHOICE, CHOICE])])
def test_what_sb3_cannot_encode_is_not_trainable(space):
    with pytest.raises(ValueError, match="SB3 cannot encode"):
        spaces.check_trainable(space)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("action_space", [Discrete(4, start=2), MultiDiscrete([2, 3]), MultiBinary(2)])
def test_a_mask_gives_the_best_allowed_option(action_space, linear):
    policy = random_policy(Box(-9, 9, (2,)), action_space, linear)
    tree = policy.tree
    options = [own for _, own in option_groups(tree.output_map)]
    entry_masks = [[mask for mask in itertools.product([0, 1], repeat=len(own)) if any(mask)] for own in options]
    masks = np.array([sum(parts, ()) for parts in itertools.product(*entry_masks)], bool)
    rows = np.random.default_rng(1).normal(size=(len(masks), 2))
    actions = policy.predict(rows, action_masks=masks)[0]
    for row, mask, action, leaf in zip(rows, masks, actions, tree.leaf_index(rows), strict=True):
        values = tree.leaf_bias[leaf] + (tree.leaf_weight[leaf] @ row if linear else 0)
        scored = zip(mask, values, strict=True)
        expected = [max((next(scored), option) for option in own)[1] for own in options]
        assert np.ravel(action).tolist() == expected
        assert np.array_equal(policy.predict(row, action_masks=mask.astype(np.int8))[0], action)


@pytest.mark.parametrize(
    ("action_space", "masks", "message"),
    [
        (CHOICE, [1, 1, 1], r"shape \(2,\) or \(1, 2\)"),
        (CHOICE, [0.5, 1], "only True and False"),
        (MultiDiscrete([2, 2]), [1, 0, 0, 0], "none for entry 1 of the action in row 0"),
        (Box(0, 1, (2,)), [1, 1], "must be None unless"),
    ],
)
def test_bad_masks_are_refused(action_space, masks, message):
    with pytest.raises(ValueError, match=message):
        random_policy(CHOICE, action_space).predict(0, action_masks=masks)


def test_leaves_with_another_second_choice_stay_under_masks():
    values = [[3, 2, 1], [9, 1, 0], [3, 2, 1], [3, 1, 2]]
    tree = FrozenTree.from_arrays([[1]] * 3, [0, -1, 1], values, output_map=spaces.output_map(Discrete(3)))
    assert merge_equal_leaves(tree).n_leaves == 1
    assert merge_equal_leaves(tree, masked=True).n_leaves == 3
