"""Slow, literal versions of the maths, and random trees to compare on."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from raddt_layer import FrozenTree, HardObliqueTree, OutputMap

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
VARIANTS = [(leaves, task) for leaves in ("constant", "linear") for task in ("regression", "classification")]


shapes = st.recursive(st.just(0), lambda parts: st.tuples(parts, parts), max_leaves=30)


def random_layer(n_features=5, n_outputs=3, depth=None, **options):
    tree = HardObliqueTree(n_features, n_outputs, depth, **options)
    with torch.no_grad():
        for parameter in tree.parameters():
            parameter.normal_()
        tree.split_weight /= n_features**0.5
    return tree


def paths(tree):
    """For each leaf from the left: its row in the parameters, and the row and the side of each split above it."""
    state = tree.state_dict()
    n_splits = len(state["split_threshold"])

    def under(node):
        if node >= n_splits:
            return [(node - n_splits, [])] if "leaf_kept" not in state or state["leaf_kept"][node - n_splits] else []
        children = state["split_children"][node].tolist() if "split_children" in state else (2 * node + 1, 2 * node + 2)
        left, right = map(under, children)
        if not (left and right):
            return left + right
        return [(leaf, [(node, side), *path]) for side, below in enumerate((left, right)) for leaf, path in below]

    return under(0)


def standardized(tree, x):
    mean, scale = tree.input_statistics()
    return ((x if tree.input_clip is None else x.clamp(*tree.input_clip)) - mean) / scale


def margin(tree, split, rows):
    weight = tree.split_weight[split] * (1 if tree.split_mask is None else tree.split_mask[split])
    return (rows @ weight - tree.split_threshold[split]) / (weight.norm() if tree.normalize and weight.any() else 1)


def margins(tree, x):
    """(rows, splits), level by level and from the left."""
    splits = {
        split: (level, [side for _, side in path[:level]])
        for _, path in paths(tree)
        for level, (split, _) in enumerate(path)
    }
    columns = [margin(tree, split, standardized(tree, x))[:, None] for split in sorted(splits, key=splits.get)]
    return torch.cat([x[:, :0], *columns], dim=1)


def leaf_output(tree, leaf, rows):
    bias, slopes = tree.leaf_bias[leaf], None if tree.leaf_weight is None else tree.leaf_weight[leaf]
    if tree.leaves == "shared":
        bias, slopes = tree.shared_bias + 0.1 * bias, 0.3 * (tree.shared_weight + slopes)
    value = bias.expand(len(rows), -1)
    if slopes is not None:
        added = rows @ (slopes * (1 if tree.leaf_mask is None else tree.leaf_mask[leaf])).T
        value = value + (added if tree.slope_limits is None else added.clamp(*tree.slope_limits[:, leaf]))
    if tree.leaf_bounds is not None:
        value = value.clamp(*tree.leaf_bounds[:, leaf])
    return value.log_softmax(dim=1) if tree.task == "classification" else value


def violations(tree, x):
    rows = standardized(tree, x)
    totals = [
        sum((torch.relu((-1) ** side * margin(tree, split, rows)) for split, side in path), x.new_zeros(len(x)))
        for _, path in paths(tree)
    ]
    return torch.stack(totals, dim=1)


def per_leaf(tree, x):
    """Softmin weights (rows, leaves) and outputs (rows, leaves, outputs) by the stored statistics, a leaf at a time."""
    weights = torch.exp(-tree.alpha * violations(tree, x))
    outputs = [leaf_output(tree, leaf, standardized(tree, x)) for leaf, _ in paths(tree)]
    return weights / weights.sum(dim=1, keepdim=True), torch.stack(outputs, dim=1)


def hard(tree, x):
    return per_leaf(tree, x)[1][torch.arange(len(x)), violations(tree, x).argmin(dim=1)]


def blend(tree, x):
    shares, outputs = per_leaf(tree, x)
    if tree.task == "classification":
        return (shares[:, :, None] * outputs.exp()).sum(dim=1).log()
    return (shares[:, :, None] * outputs).sum(dim=1)


def expected_loss(tree, x, y, weights):
    shares, outputs = per_leaf(tree, x)
    if tree.task == "classification":
        losses = -outputs[torch.arange(len(x)), :, y]
    else:
        losses = ((outputs - y[:, None]) ** 2).mean(dim=2)
    return ((shares * losses).sum(dim=1) * weights).sum() / weights.sum()


def walk(tree, row):
    """The leaf and the prediction of a frozen tree for one row."""
    if tree.input_clip is not None:
        row = np.clip(row, *tree.input_clip)
    node, n_splits = 0, tree.n_leaves - 1
    while node < n_splits:
        node = tree.left[node] if tree.split_weight[node] @ row <= tree.split_threshold[node] else tree.right[node]
    leaf = node - n_splits
    value = tree.leaf_bias[leaf] + (0 if tree.leaf_weight is None else tree.leaf_weight[leaf] @ row)
    if tree.leaf_bounds is not None:
        value = np.clip(value, *tree.leaf_bounds[:, leaf])
    mapping = tree.output_map
    match mapping and mapping.kind:
        case "log_softmax":
            value = np.log(np.exp(value) / np.exp(value).sum())
        case "sigmoid":
            value = 1 / (1 + np.exp(-value))
        case "clip":
            value = np.clip(value, mapping.low, mapping.high)
        case "tanh":
            value = np.add(mapping.low, mapping.high) / 2 + np.tanh(value) * np.subtract(mapping.high, mapping.low) / 2
        case "argmax":
            value = np.add([part.argmax() for part in np.split(value, np.cumsum(mapping.groups)[:-1])], mapping.offsets)
    return leaf, np.floor(value + 0.5) if mapping and mapping.rounded else value


def random_children(n_splits, rng):
    """Any shape, with splits and leaves in a random order."""
    children, free = np.zeros((n_splits, 2), int), [(0, 0), (0, 1)] if n_splits else []
    for split in rng.permutation(np.arange(1, n_splits)):
        children[free.pop(rng.integers(len(free)))] = split
        free += [(split, 0), (split, 1)]
    for place, leaf in zip(free, rng.permutation(n_splits + 1), strict=False):
        children[place] = n_splits + leaf
    return children


@st.composite
def frozen_trees(draw, plain=False):
    """Trees of any shape and sparsity; unless `plain`, with any of the optional parts."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_splits, n_features, n_values = draw(st.integers(0, 12)), draw(st.integers(1, 11)), draw(st.integers(1, 4))
    density = draw(st.sampled_from([1.0, 0.2]))

    def weights(*shape):
        return rng.normal(size=shape) * (rng.random(shape) < density)

    def bounds(*shape):
        limits = np.stack([rng.uniform(-2, 0, shape), rng.uniform(0, 2, shape)])
        return np.where(rng.random(limits.shape) < 0.3, np.sign(limits) * np.inf, limits)

    maps = [OutputMap("sigmoid"), OutputMap("clip", *bounds(n_values)), OutputMap("argmax", groups=[n_values])]
    maps.append(OutputMap("tanh", -rng.random(n_values), 2 + rng.random(n_values)))
    maps += [OutputMap(kind, [-2] * n_values, [5] * n_values, rounded=True) for kind in ("clip", "tanh")]
    if n_values > 1:
        maps += [OutputMap("log_softmax"), OutputMap("argmax", groups=[1, n_values - 1], offsets=[3, -1])]
    parts = {
        "feature_names": [f"f{i}" for i in range(n_features)],
        "class_names": [f"c{i}" for i in range(n_values)],
        "leaf_share": rng.dirichlet(np.ones(n_splits + 1)),
        "feature_center": rng.normal(size=n_features),
        "feature_scale": rng.uniform(0.5, 2, n_features),
        "input_clip": bounds(n_features),
        "leaf_bounds": bounds(n_splits + 1, n_values),
        "output_map": maps[rng.integers(len(maps))],
    }
    return FrozenTree.from_nodes(
        *random_children(n_splits, rng).T,
        weights(n_splits, n_features),
        rng.normal(size=n_splits) / 2,
        rng.normal(size=(n_splits + 1, n_values)),
        weights(n_splits + 1, n_values, n_features) if draw(st.booleans()) else None,
        **{name: value for name, value in parts.items() if not plain and rng.random() < 0.5},
    )


def rows_for(tree, n_rows=50):
    return np.random.default_rng(0).normal(size=(n_rows, tree.n_features))


STRICT_C = ["-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-Werror", "-pedantic"]
HOSTILE_NAMES = [
    'say "hi"',
    "*/ int /* x",
    "two\nlines",
    "end\\",
    "what??/",
    "$a_1$",
    "$\\bad{$",
    "größe 高",
    "_low",
    "\u202eab",
    "REAL @",
]
