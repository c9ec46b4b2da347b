"""Trees by gradient training, for laws with too many pieces to part one by one, or with none."""

import numpy as np

from raddt_layer import fit_tree

from .fitting import Node, Sheet

_MAX_ROWS = 99_000  # for the splits: with more, fit_tree would stream, and search less
_FAR = 0.15  # of the input range: a row that saturates by so much counts half


def grow(sheet: Sheet, max_leaves: int, rng: np.random.Generator) -> list[Node]:
    """A saturated label only says that the law is beyond the limit. So it is replaced by the value of an earlier fit
    that passes the limit there, and counts the less the farther that is."""
    supported = len(sheet.u) / (2 * sheet.x.shape[1])
    depth, small = int(np.clip(np.ceil(np.log2(min(max_leaves, supported))), 1, 8)), len(sheet.u) < 10_000
    guess = sheet.leaf(np.zeros((1, sheet.x.shape[1]))).law
    sample = sheet.take(slice(_MAX_ROWS))
    values, x = sample.x @ guess, sample.x[:, :-1]
    for _ in range(2 if small else 1):
        target = np.where(sample.hidden(values), values.clip(sample.low - 1, sample.high + 1), sample.u)
        tree = fit_tree(
            x,
            target,
            depth=depth,
            leaves="linear",
            sample_weight=1 / (1 + ((target - sample.u) / _FAR) ** 2),
            effort=0.2,
            starts=2,
            seed=int(rng.integers(2**31)),
            distributed=False,
            progress=False,
        ).tree
        values = tree.predict(x)[:, 0]

    planes = np.column_stack([tree.split_weight, -tree.split_threshold])
    leaves = np.column_stack([np.asarray(tree.leaf_weight)[:, 0], tree.leaf_bias])
    rows, priors, nodes = {0: sheet}, {0: guess}, []
    for i in range(len(planes) + tree.n_leaves):
        own, is_split = rows.pop(i), i < len(planes)
        nodes.append(own.leaf(np.array([priors[i]] if is_split else [priors[i], leaves[i - len(planes)]])))
        if is_split:
            nodes[i].plane, nodes[i].children, right = planes[i], (tree.left[i], tree.right[i]), own.x @ planes[i] > 0
            for child, side in zip(nodes[i].children, (~right, right), strict=True):
                rows[child], priors[child] = own.take(side), nodes[i].law
    return nodes
