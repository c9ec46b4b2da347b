"""`to_c(dtype="int16")`: near the tree in floats, exact against its model in Python, and defined for any input."""

import itertools
import re
import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from integer_c import IntegerC
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, frozen_trees, rows_for

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import c_cost, to_c, to_c_header
from raddt_layer.export.c.fixed_point import LIMIT
from raddt_layer.export.c.integer_tree import IntegerTree

RNG = np.random.default_rng


def in_integers(tree, x, **options):
    return IntegerC(partial(to_c, tree, **options), partial(to_c_header, tree), x)


def stump(weight, threshold, leaves=((0.0,), (1.0,)), **parts):
    return FrozenTree.from_arrays([weight], [threshold], leaves, **parts)


def worst_inputs(integers):
    """For each sum of the tree, the two inputs at which it is largest."""
    sums = integers.sums
    weights = [np.ones((1, sums.n_features)), sums.split_weight]
    weights += [] if sums.leaf_weight is None else [sums.leaf_weight.reshape(-1, sums.n_features)]
    is_positive = np.vstack(weights) > 0
    return np.where(np.vstack([is_positive, ~is_positive]), 32767, -32768)


@settings(max_examples=12)
@given(frozen_trees())
def test_the_c_is_its_model_to_the_bit_for_any_input(tree):
    tree = tree.replace(masked=True) if tree.output_map and tree.output_map.groups and tree.n_leaves % 2 else tree
    x = rows_for(tree, 200)
    c, integers = in_integers(tree, x, check_precision=False), IntegerTree(tree, x)
    counts = np.vstack([c.counts(x), worst_inputs(integers), RNG(0).integers(-32768, 32768, (200, tree.n_features))])
    for got, wanted in zip(c.run_sanitized(counts), integers(counts), strict=True):
        assert_array_equal(got, wanted)
    code = re.sub(r"/\*.*?\*/", "", c.source, flags=re.S)
    assert not re.search(r"float|double|math\.h", code)


@settings(max_examples=40)
@given(frozen_trees())
def test_the_model_is_near_the_tree_and_no_sum_can_overflow(tree):
    tree = tree.fold_input_scaling(RNG(0).choice([0, 1000], tree.n_features), 10.0 ** (np.arange(tree.n_features) - 3))
    x = rows_for(tree, 300) * tree.feature_scale + tree.feature_center
    integers = IntegerTree(tree, x)
    y, status = integers(integers.inputs.encode(x))
    wanted = tree.predict(x)
    if tree.output_map is not None and tree.output_map.kind == "log_softmax":
        wanted = wanted.argmax(axis=1, keepdims=True)
    assert not status.any()
    assert np.mean(np.abs(integers.outputs.decode(y) - wanted).max(axis=1) > 0.02) <= 0.02

    sums = integers.sums
    for weight, constant in (sums.split_weight, sums.split_threshold), (sums.leaf_weight, sums.leaf_bias):
        if weight is not None:
            assert np.abs(weight).max(initial=0) <= 32767
            assert (np.abs(weight).sum(axis=-1) * LIMIT + np.abs(constant)).max(initial=0) < 2**31


def test_sums_far_beyond_the_scale_saturate_on_their_side():
    slopes = [[[1.0, 1.0]], [[1e12, -1e12]]]
    tree = stump([1.0, 0.0], 1.2, [[0.0], [1e9]], leaf_weight=slopes)
    c = in_integers(tree, RNG(0).uniform(-1, 1, (100, 2)))
    y, status = c.run_sanitized(c.counts(np.array([[1.5, 0], [1.5, 1.9], [0.5, 0.25]])))
    assert status.tolist() == [2, 2, 0]
    assert y[:2, 0].tolist() == [LIMIT, -LIMIT]


def test_an_input_outside_its_scale_saturates_unless_the_tree_clips_it():
    clip = [[-np.inf, -1], [np.inf, 1]]
    tree = FrozenTree.from_arrays(np.zeros((0, 2)), [], [[0.0]], [[[0.1, 1.0]]], input_clip=clip)
    c = in_integers(tree, RNG(0).uniform(-1, 1, (100, 2)))
    y, status = c.run_sanitized([[LIMIT, 0], [LIMIT + 1, 0], [32767, 0], [-32768, 0], [0, 32767]])
    assert status.tolist() == [0, 1, 1, 1, 0]
    assert y[0] == y[1] == y[2] == -y[3]
    assert_allclose(c.values(y[4]), 1, atol=1e-3)


@pytest.mark.parametrize("weight", [[1, 0], [1, 0.5]])
def test_a_branch_that_no_row_takes_still_works(weight):
    """Far beyond the rows, the heater is to be switched off."""
    tree = FrozenTree.from_arrays([weight], [120], [[1000], [0]], [[[1, 0]], [[0, 0]]])
    integers = IntegerTree(tree, np.random.default_rng(0).uniform(20, 30, (200, 2)))
    y, _ = integers(integers.inputs.encode(np.array([[130, 25], [100, 25]])))
    assert integers.outputs.decode(y)[:, 0] == pytest.approx([0, 1100], abs=0.2)


def test_a_narrow_feature_far_from_zero_gets_an_offset():
    x = RNG(0).uniform([995, 0], [1005, 1], (500, 2))
    tree = stump([1.0, 3.0], 1001.0, [[2e6], [2e6 + 1]], feature_names=HOSTILE_NAMES[1:3])
    c = in_integers(tree, x)
    assert c.x_offset.tolist() == [1000, 0]
    assert_array_equal(c.function()(x), tree.predict(x))
    assert "0 reach another leaf" in c.header
    assert f"Tables: {c_cost(tree, dtype='int16', x=x).table_bytes} bytes" in c.header


@pytest.mark.parametrize(
    ("weight", "threshold"),
    [
        ([1, -3, 0], 0),
        ([0.1, 0.2, 0], 0.5),
        ([0.37, 0, 0], 0.74),
        ([-1, 0, 0], np.nextafter(-2, -3)),
        ([0.3, 0.3, 0], 0.3),
        ([0, 0, 0.7], 0.7 * 24_001),
        ([0, 1, 1], 24_001),
    ],
)
def test_whole_features_route_exactly_even_on_a_split(weight, threshold):
    x = np.array(list(itertools.product(range(7), (0, 1), (1, 23_999, 24_000, 24_001, 24_002, 30_000))), float)
    assert not IntegerTree(stump(weight, threshold), x).moved_rows().any()


def test_a_whole_value_that_no_row_has_routes_exactly():
    tree = stump([0.37], 0.37 * 4)
    integers = IntegerTree(tree, np.array([[0.0], [9.0]]))
    x = np.arange(10.0)[:, None]
    assert_array_equal(integers.outputs.decode(integers(integers.inputs.encode(x))[0]), tree.predict(x))


def test_a_mask_chooses_among_scores_that_16_bits_could_not_tell_apart(tmp_path):
    choice = OutputMap("argmax", groups=[3], offsets=[-1])
    tree = stump([1.0], 0.0, [[1e9, 0, 1e-9], [0, 1, 2]], output_map=choice, masked=True)
    main = """int main(void) {
        const unsigned char some[] = {0, 1, 1}, none[] = {0, 0, 0};
        int16_t x = -5, y;
        return m_predict_masked(&x, none, &y) != 3 || m_predict_masked(&x, some, &y) != 0 || y != 1 || m_self_test();
    }"""
    assert subprocess.run(in_integers(tree, [[-1.0], [1.0]]).build(tmp_path, main)).returncode == 0


def test_the_self_test_sees_an_error_of_one_count():
    tree = stump([1.0, 1.0], 0.0, leaf_weight=[[[1.0, 2.0]], [[3.0, 4.0]]])
    c = in_integers(tree, rows_for(tree))
    c.source = c.source.replace("? -1 - ((", "? 0 - ((")
    with pytest.raises(subprocess.CalledProcessError):
        c.run_sanitized(np.zeros((0, 2)))


def test_what_16_bits_cannot_hold_is_refused_by_name():
    x = RNG(0).normal(size=(500, 3))
    x[0, 1] = 1e6
    tree = stump([1.0, 1.0, 1.0], 0.0, feature_names=["age", "income", "height"])
    with pytest.raises(ValueError, match="too coarse for the feature 'income'"):
        to_c(tree, "m", dtype="int16", x=x)
    assert re.search(r" \d\d+ reach another leaf", to_c(tree, "m", dtype="int16", x=x, check_precision=False))
    assert re.search(r" \d reach another leaf", to_c(tree, "m", dtype=np.int16, x=x[1:]))

    far_leaf = FrozenTree.from_arrays([[1.0], [1.0], [1.0]], [0, -9, 9], [[1e9], [1], [2], [3]], output_names=["cost"])
    with pytest.raises(ValueError, match="too coarse for the output 'cost'"):
        to_c(far_leaf, "m", dtype="int16", x=x[:, :1])


@pytest.mark.parametrize("export", [partial(to_c, name="m"), partial(to_c_header, name="m"), c_cost])
@pytest.mark.parametrize(
    ("parts", "x", "message"),
    [
        ({}, None, "needs x"),
        ({}, [[np.nan]], "x must"),
        ({}, [[1, 2]], "do not fit"),
        ({"output_map": OutputMap("exp"), "leaf_weight": [[[1]], [[1]]]}, [[1]], "no exponential"),
        ({"output_map": OutputMap("clip", [2e4], [3e4], rounded=True)}, [[1]], "whole outputs up to"),
    ],
)
def test_bad_input(export, parts, x, message):
    with pytest.raises(ValueError, match=message):
        export(stump([1.0], 0.0, **parts), dtype="int16", x=x)
