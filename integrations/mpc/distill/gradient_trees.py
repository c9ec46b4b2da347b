"""Trees by gradient training, for laws with too many pieces to part one by one, or with no pieces at all."""

import numpy as np

from raddt_layer import FrozenTree, fit_tree

from .fitting import Examples, Node, fit_leaf

_MAX_ROWS = 99_000  # for the splits: with more, fit_tree would stream, and search less
_MAX_DEPTH = 8  # each further level doubles the leaves that are trained
_ROWS_PER_NUMBER = 2  # a leaf should have this many rows for each number of its piece
_FEW_ROWS = 10_000  # below this a fit is quick enough to be made twice
_FAR = 0.15  # of the input range: a row that saturates by so much counts half
# fit_tree's search is kept short, since the leaves are fitted again, and each round of distillation grows new trees.
_EFFORT = 0.2
_STARTS = 2


def grow(examples: Examples, max_leaves: int, rng: np.random.Generator) -> list[Node]:
    """The nodes of a tree from `fit_tree`, each fitted as a leaf. The caller prunes them to `max_leaves`."""
    n_rows, piece_size = examples.x.shape
    useful_leaves = min(max_leaves, n_rows / (_ROWS_PER_NUMBER * piece_size))
    depth = int(np.clip(np.ceil(np.log2(useful_leaves)), 1, _MAX_DEPTH))
    root_piece = fit_leaf(examples, np.zeros((1, piece_size))).piece

    sample = examples.take(slice(_MAX_ROWS))
    tree = _train(sample, sample.x @ root_piece, depth, rng)
    if n_rows < _FEW_ROWS:
        tree = _train(sample, tree.predict(sample.x[:, :-1])[:, 0], depth, rng)
    return _fit_nodes(tree, examples, root_piece)


def _train(examples: Examples, earlier_values: np.ndarray, depth: int, rng: np.random.Generator) -> FrozenTree:
    """Run `fit_tree`, which knows nothing of clipping, given the values (rows,) of an earlier fit.

    A label at a limit only says that the law is beyond that limit. Where the earlier fit is beyond it too, its value
    replaces the label, up to one input range beyond. Such a row counts the less, the farther beyond it is.
    """
    beyond = earlier_values.clip(examples.low - 1, examples.high + 1)
    target = np.where(examples.saturated(earlier_values), beyond, examples.u)
    weight = 1 / (1 + ((target - examples.u) / _FAR) ** 2)
    result = fit_tree(
        examples.x[:, :-1],
        target,
        depth=depth,
        leaves="linear",
        sample_weight=weight,
        effort=_EFFORT,
        starts=_STARTS,
        seed=int(rng.integers(2**31)),
        distributed=False,
        progress=False,
    )
    return result.tree


def _fit_nodes(tree: FrozenTree, examples: Examples, root_piece: np.ndarray) -> list[Node]:
    """Keep the tree's splits, and fit each node to its rows, from its parent's piece or from the tree's own leaf."""
    planes = np.column_stack([tree.split_weight, -tree.split_threshold])
    leaf_pieces = np.column_stack([np.asarray(tree.leaf_weight)[:, 0], tree.leaf_bias])
    nodes = []
    waiting = {0: (examples, root_piece)}  # by node: its examples, and its parent's piece
    for split, plane in enumerate(planes):  # parents come before their children
        own, parent_piece = waiting.pop(split)
        node = fit_leaf(own, parent_piece[None])
        node.plane = plane
        node.children = (tree.left[split], tree.right[split])
        nodes.append(node)
        goes_right = own.x @ plane > 0
        waiting[tree.left[split]] = (own.take(~goes_right), node.piece)
        waiting[tree.right[split]] = (own.take(goes_right), node.piece)
    for leaf, piece in enumerate(leaf_pieces, start=len(planes)):
        own, parent_piece = waiting.pop(leaf)
        nodes.append(fit_leaf(own, np.array([parent_piece, piece])))
    return nodes
