"""From a trained linear head to a tree over its classes. docs/method.md says why it is done in this way."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from ... import checks, topology
from ..leaves import KINDS, SHARED_SLOPE_SCALE
from ..module import Layer, blank_layer
from ..router import norms
from ..state import calibration, parameters
from .samples import Affine, checked_rows, finite_array

_MAX_ROWS = 2**15  # of more rows, so many are drawn. Every n-th could miss classes that come in turn
_USUAL_LEAD = 3.0  # to find what the head confuses, its logits are scaled so that the best class leads by this much
_FEW_LEAVES = 16  # the default where each leaf holds a whole head
_MAX_LOPSIDEDNESS = 4  # times the depth of a balanced tree
_LEAF_ODDS = 20  # of a leaf's class. The doubt is to lie in the splits, and a short run hardly moves the leaves
_FAINT = 1e-5  # of the largest spread of a feature, and of the largest sway that one has over the logits
_STEPS = 200
_BATCH = 512
_RATE = 0.05
_MAX_MIX = 0.5  # each row of a batch moves by up to this share toward another: new rows are less clear than those seen


@torch.inference_mode(False)
@torch.no_grad()
def from_linear(
    make: Callable[..., Layer], linear: nn.Linear, x: Any, leaves: str, max_leaf_nodes: int | None, shape: Any
) -> Layer:
    head, rows = _checked_head(linear, x)
    n_classes, n_features = head.weight.shape
    is_constant = checks.choice("leaves", leaves, KINDS) == "constant"
    n_leaves = None if is_constant or shape is not None else _FEW_LEAVES
    if max_leaf_nodes is not None:
        if shape is not None:
            raise ValueError(f"give shape or max_leaf_nodes and not both, got a shape and {max_leaf_nodes=}")
        name = "max_leaf_nodes, with a constant leaf for each class," if is_constant else "max_leaf_nodes"
        n_leaves = checks.integer(name, max_leaf_nodes, n_classes if is_constant else 1)

    # A pretrained encoder may have all but switched a feature off. Standardised, its noise would decide the splits.
    spread = rows.std(dim=0)
    sway = spread * head.weight.std(dim=0)
    is_faint = (rows != rows[0]).any(dim=0) & (spread < _FAINT * spread.max()) & (sway < _FAINT * sway.max())

    def new_tree(shape: Any, leaves: str = "constant") -> Layer:
        options: dict[str, Any] = {"leaves": leaves, "task": "classification", "dtype": head.weight.dtype}
        tree = blank_layer(make, head.weight.device, n_features, n_classes, shape=shape, **options)
        tree.update_statistics(rows)
        tree.split_mask = (~is_faint).repeat(tree.n_leaves - 1, 1) if is_faint.any() else None
        return tree

    shape = _hierarchy(head(rows)) if shape is None else shape
    tree = new_tree(shape)
    classes = np.array(topology.from_pairs(shape, 2 * tree.n_leaves)[1])
    if is_constant and (missing := sorted(set(range(n_classes)) - set(classes))):
        raise ValueError(f"shape must name each of the {n_classes} classes, got none of {reprlib.repr(missing)}")
    _fit_splits(tree, head, rows, classes, np.ones(len(classes)))

    if not is_constant:
        children, splits = _top_of(tree.nodes.children, n_leaves or tree.n_leaves)
        weight, threshold = tree.split_weight[splits], tree.split_threshold[splits]
        tree = new_tree(topology.to_pairs(children), leaves)
        mean, scale = tree.input_statistics()
        slopes, bias = head.weight * scale, head(mean)
        if leaves == "shared":
            parameters.write(tree, shared_weight=slopes / SHARED_SLOPE_SCALE, shared_bias=bias)
            slopes, bias = torch.zeros_like(slopes), torch.zeros_like(bias)
        parameters.write(tree, split_weight=weight, split_threshold=threshold, leaf_weight=slopes, leaf_bias=bias)
    else:
        if n_leaves is not None and n_leaves > n_classes:
            shape, classes, shares = _with_exceptions(tree, head, rows, classes, n_leaves - n_classes)
            tree = new_tree(shape)
            _fit_splits(tree, head, rows, classes, shares)
        calibration.measure(tree, rows, head(rows).log_softmax(dim=1))
    return tree.to(linear.weight.dtype).train(linear.training)


def _checked_head(linear: Any, x: Any) -> tuple[Affine, Tensor]:
    head = Affine.of("linear", checks.instance("linear", linear, nn.Linear, "a trained nn.Linear that gives logits"))
    if linear.out_features < 2:
        raise ValueError(
            f"linear.out_features must be the number of classes, at least 2, got {linear.out_features}: for a head "
            "with one logit, pass an nn.Linear with two, of which the first is always 0"
        )
    finite_array("linear's weight and bias", torch.column_stack(head))
    width, shape = linear.in_features, checks.to_numpy("x", x).shape
    if shape[-1:] != (width,) or math.prod(shape) < 2 * width:
        raise ValueError(f"x must be at least 2 rows of the head's own input, (..., {width}), got shape {shape}")
    rows = checked_rows(linear, x)
    if len(rows) > _MAX_ROWS:
        rows = np.random.default_rng(0).choice(rows, _MAX_ROWS, replace=False)
    return head, head.weight.new_tensor(rows)


def _hierarchy(logits: Tensor) -> Any:
    """Nested pairs of the classes. Two are alike if the head finds them likely for the same rows."""
    from scipy.cluster.hierarchy import linkage

    logits, n_classes = logits.cpu().double(), logits.shape[1]
    lead = -logits.topk(2).values.diff().mean()
    log_probabilities = (logits * _USUAL_LEAD / lead.clamp(min=1e-12)).log_softmax(dim=1)
    profiles = normalize(log_probabilities.softmax(dim=0), dim=0)  # a class that no row belongs to has one too
    distances = (1 - profiles.T @ profiles).clamp(min=0).numpy()
    distances = distances[np.triu_indices(len(distances), 1)]
    # Classes that are all far apart join an average one by one. Ward's method, on Euclidean lengths, keeps sizes even.
    for method, lengths in (("average", distances), ("ward", np.sqrt(distances))):
        nodes: list[Any] = list(range(n_classes))
        depths = [0] * len(nodes)
        for left, right in linkage(lengths, method)[:, :2].astype(int):
            nodes.append((nodes[left], nodes[right]))
            depths.append(1 + max(depths[left], depths[right]))
        if depths[-1] <= (_MAX_LOPSIDEDNESS * math.log2(n_classes) if method == "average" else topology.MAX_DEPTH):
            return nodes[-1]
    raise ValueError(f"linear finds all its {n_classes} classes equally alike on x: train it first, or give shape")


def _fit_splits(tree: Any, head: Affine, rows: Tensor, classes: np.ndarray, shares: np.ndarray) -> None:
    """Give each leaf its class, and descend on the splits until the tree tells the classes apart as the head does.

    A split starts as the difference between the mean logits of its two sides, in which the leaves count by `shares`.
    """
    mean, scale = tree.input_statistics()
    logit_maps = torch.column_stack([head.weight * scale, head(mean)]).numpy(force=True)[classes]
    children = tree.nodes.children
    sides = topology.sum_up(children, shares[:, None] * logit_maps) / topology.sum_up(children, shares)[:, None]
    start = mean.new_tensor(sides[children[:, 1]] - sides[children[:, 0]])
    start /= norms(start[:, :-1]).unsqueeze(1)
    leaf_logits = math.log(_LEAF_ODDS * (len(head.bias) - 1)) * one_hot(torch.from_numpy(classes), len(head.bias))
    parameters.write(tree, split_weight=start[:, :-1], split_threshold=-start[:, -1], leaf_bias=leaf_logits)
    # On a dead feature any weight fits, and its tiny scale would make that weight huge.
    lasting_mask, varies = tree.split_mask, (rows != rows[0]).any(dim=0).expand_as(tree.split_weight)
    tree.split_mask = varies if lasting_mask is None else varies & lasting_mask

    splits, root_of_width = (tree.split_weight, tree.split_threshold), tree.in_features**0.5
    optimizer = torch.optim.Adam([{"params": splits[0], "lr": _RATE / root_of_width}, {"params": splits[1]}], _RATE)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        own, other = rows[torch.randint(len(rows), (2, _BATCH), generator=generator, device="cpu")]
        mixed = own.lerp(other, _MAX_MIX * torch.rand(_BATCH, 1, generator=generator, device="cpu").to(own))
        with torch.enable_grad():
            cross_entropy(tree.soft_outputs(mixed), head(mixed).softmax(dim=1)).backward(inputs=splits)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()

    parameters.clear_masked(tree)
    tree.split_mask = lasting_mask
    # Only a direction counts, so the size says how fast an optimiser turns it. At a norm of 1 it would forget the fit.
    factor = root_of_width / norms(tree.split_weight)
    tree.split_weight.mul_(factor.unsqueeze(1))
    tree.split_threshold.mul_(factor)


def _with_exceptions(
    tree: Any, head: Affine, rows: Tensor, classes: np.ndarray, n_more: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The shape with up to `n_more` leaves added, each for a class of which many rows end in another's leaf.

    Returns it, and for each of its leaves the class and about how many rows it has.
    """
    counts = np.zeros((len(classes), len(head.bias)))
    reached, likeliest = tree.leaf_index(rows), head(rows).argmax(dim=1)
    np.add.at(counts, (reached.numpy(force=True), likeliest.numpy(force=True)), 1)
    own = np.arange(len(classes)), classes
    strays = counts.copy()
    strays[own] = 0

    subtrees: list[Any] = classes.tolist()
    cells: list[list[Any]] = [[cell] for cell in zip(*own, strict=True)]
    for flat in np.argsort(-strays, axis=None, kind="stable")[: min(n_more, np.count_nonzero(strays))]:
        leaf, stray_class = divmod(int(flat), strays.shape[1])
        subtrees[leaf] = subtrees[leaf], stray_class
        cells[leaf].append((leaf, stray_class))
    old_leaves, classes = np.concatenate(cells).T
    return topology.to_pairs(tree.nodes.children, subtrees), classes, counts[old_leaves, classes] + 1


def _top_of(children: np.ndarray, n_leaves: int) -> tuple[np.ndarray, list[int]]:
    """The `children` of a tree's first splits, level by level, and those splits' old numbers."""
    first_leaf, _ = topology.leaf_ranges(children)
    keep = np.isin(np.arange(len(children) + 1), [0, *first_leaf[children[: n_leaves - 1, 1]]])
    top, old_nodes = topology.renumber(children, keep)
    return top, old_nodes[: len(top)].tolist()
