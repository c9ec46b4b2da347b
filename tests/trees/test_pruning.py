"""Optimal pruning against a list of every pruning."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from oracle import random_children

from raddt_layer import topology
from raddt_layer.trees import stops_by_price
from raddt_layer.trees.pruning import best_pruning, leaves_after_pruning


def prunings(children, node=0):
    """The leaves of every tree that pruning can give."""
    yield [node]
    if node < len(children):
        for left, right in itertools.product(*(list(prunings(children, child)) for child in children[node])):
            yield left + right


def random_losses(children, rng):
    n_leaves = topology.sum_up(children, np.ones(len(children) + 1))
    return n_leaves**1.3 * rng.uniform(0.5, 1, len(n_leaves))


@given(st.integers(0, 999), st.integers(0, 8), st.integers(1, 9))
def test_pruning_to_a_count_is_optimal(seed, n_splits, max_leaves):
    rng = np.random.default_rng(seed)
    children = topology.renumber(random_children(n_splits, rng))[0]
    losses = random_losses(children, rng)
    allowed = [leaves for leaves in prunings(children) if len(leaves) <= max_leaves]
    found = best_pruning(children, losses, max_leaves)
    assert found.tolist() == min(allowed, key=lambda leaves: losses[leaves].sum())


@given(st.integers(0, 999), st.integers(0, 8))
def test_pruning_by_price_is_optimal_in_any_order_of_nodes(seed, n_splits):
    rng = np.random.default_rng(seed)
    children = random_children(n_splits, rng)
    losses = random_losses(children, rng)
    prices = np.array([0, 0.4, 100])
    for price, stops, n_leaves in zip(prices, *stops_by_price(children, losses, prices), strict=True):
        best = min(prunings(children), key=lambda leaves: (losses[leaves] + price).sum())
        assert leaves_after_pruning(children, stops).tolist() == best
        assert n_leaves == len(best)


def test_a_tie_stops():
    stops, n_leaves = stops_by_price(topology.heap(1), np.array([3, 1, 1]), np.array([0.5, 1]))
    assert stops.tolist() == [[False], [True]]
    assert n_leaves.tolist() == [2, 1]
