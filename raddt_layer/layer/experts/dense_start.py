"""Starting a tree of small feed-forward blocks from one trained, wide block."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..tools.samples import Affine
from .router import TreeRouter

_LEAST_ROWS = 16  # for each leaf
_SPLIT_SIZE = 0.2  # of a typical weight. Only the direction counts, and a split that starts well should turn slowly
_GROUPING_ROUNDS = 6
_PRUNING_ROUNDS = 4  # of two neurons that say the same, one round would drop both
_CANDIDATES = 2  # times as many neurons as a leaf keeps
_PRIOR_ROWS = 0.5  # for each unknown of a ridge fit: the penalty weighs as much as so many rows


def start_from_dense(
    router: TreeRouter, first: Affine, activation: nn.Module, second: Affine, rows: Tensor, hidden: int
) -> list[Tensor]:
    """Set the splits of `router`, and return the leaves' first weights and biases and their second ones, stacked."""
    if len(rows) < _LEAST_ROWS * router.n_leaves:
        raise ValueError(
            f"x must have at least {_LEAST_ROWS} rows for each of the {router.n_leaves} leaves, got {len(rows)} in all"
        )
    neurons = _activate(activation, first(rows))
    outputs = second(neurons)
    if not outputs.isfinite().all():
        raise ValueError("the dense block must give finite outputs for x, got NaN or infinity")

    _place_splits(router, rows, (neurons * second.weight.norm(dim=0)).square_(), hidden)
    leaf = router.leaf_index(rows)
    leaves = []
    for index in range(router.n_leaves):
        own = leaf == index if (leaf == index).any() else slice(None)  # rows that are all alike leave a leaf empty
        kept, refitted = _prune(neurons[own], outputs[own], second.weight.T, hidden)
        leaves.append((first.weight[kept], first.bias[kept], *refitted))
    return [torch.stack(tensors) for tensors in zip(*leaves, strict=True)]


def _activate(activation: nn.Module, inputs: Tensor) -> Tensor:
    """Refuses an activation that would not give the same for a few of the neurons, as a leaf has them."""
    activation = deepcopy(activation).eval().to(inputs)
    problem = f"activation must act on each neuron alone, and on all alike, as nn.GELU does, got {activation}"
    sample = inputs[:_LEAST_ROWS]
    try:
        together, alone = activation(sample.clone()), activation(sample.reshape(-1, 1).clone())
    except (RuntimeError, ValueError) as error:
        raise ValueError(problem) from error
    if not torch.allclose(together.flatten(), alone.flatten(), rtol=1e-3, atol=1e-5, equal_nan=True):
        raise ValueError(problem)
    return activation(inputs)


def _place_splits(router: TreeRouter, rows: Tensor, use: Tensor, hidden: int) -> None:
    """Halve each node's rows by the neurons that they `use` (rows, neurons): the square of what each adds."""
    router.update_statistics(rows)
    mean, scale = router.input_statistics()
    rows = (rows - mean) / scale
    members = [torch.arange(len(rows), device=rows.device)]  # level by level, as the splits are
    for split, weight in enumerate(router.split_weight):
        own = members[split]
        if len(own) > 1:
            direction = _direction(rows[own], _two_groups(use[own], hidden))
            if direction.any():  # or else the rows are all alike, and the random one stays
                weight.copy_(_SPLIT_SIZE * math.sqrt(len(weight)) * direction)
        margins = rows[own] @ weight.to(rows)
        router.split_threshold[split] = threshold = _middle_cut(margins)
        members += [own[margins <= threshold], own[margins > threshold]]


def _two_groups(use: Tensor, hidden: int) -> Tensor:
    """(rows,), 0 or 1. In turn, each half takes its `hidden` most used neurons, and each row the half that suits it."""
    sizes = use.sqrt()
    preference = torch.pca_lowrank(sizes, q=min(4, *sizes.shape))[0][:, 0]
    for _ in range(_GROUPING_ROUNDS):
        side = (preference > preference.median()).to(use)
        totals = torch.stack([1 - side, side]) @ use
        left, right = torch.zeros_like(totals).scatter(1, totals.topk(hidden).indices, 1)
        if torch.equal(left, right):
            break
        preference = use @ (right - left)
    return side


def _direction(rows: Tensor, side: Tensor) -> Tensor:
    """The unit vector that tells the sides apart best, by ridge regression."""
    rows = rows - rows.mean(dim=0)
    gram, _ = _penalized_gram(rows, n_unknowns=rows.shape[1])
    return normalize(torch.linalg.solve(gram, (side - side.mean()) @ rows), dim=0)


def _middle_cut(margins: Tensor) -> float:
    """As near to the median as ties allow, and between two rows, so that rounding moves neither across."""
    values, counts = margins.unique(return_counts=True)
    if len(values) < 2:
        return float(values.sum())
    last_left = int((counts.cumsum(dim=0)[:-1] - len(margins) / 2).abs().argmin())
    return float(values[last_left : last_left + 2].mean())


def _prune(neurons: Tensor, outputs: Tensor, weight: Tensor, hidden: int) -> tuple[Tensor, Affine]:
    """The `hidden` neurons that give the `outputs` best, and the second layer with which they do.

    That layer is a ridge fit, drawn toward the dense `weight` (neurons, outputs). So the kept neurons take over what
    they can of the others' work, and the bias has the others' mean. Of the neurons that add most, those whose loss
    costs the fit least are dropped, as in Optimal Brain Surgeon (Hassibi and Stork, 1993).
    """
    mean, mean_output = neurons.mean(dim=0), outputs.mean(dim=0)
    neurons = neurons - mean
    n_candidates = min(_CANDIDATES * hidden, len(weight))
    kept = (neurons.norm(dim=0) * weight.norm(dim=1)).topk(n_candidates).indices
    gram, penalty = _penalized_gram(neurons[:, kept], n_unknowns=hidden)
    moments = neurons[:, kept].T @ (outputs - mean_output) + penalty * weight[kept]

    for rounds_left in reversed(range(_PRUNING_ROUNDS)):
        inverse = torch.linalg.inv(gram)
        saliency = (inverse @ moments).square().sum(dim=1) / inverse.diagonal()
        saliency -= penalty * weight[kept].square().sum(dim=1)  # a dropped neuron pays no penalty
        best = saliency.topk(hidden + math.ceil((n_candidates - hidden) * rounds_left / _PRUNING_ROUNDS)).indices
        kept, gram, moments = kept[best], gram[best][:, best], moments[best]
    fitted = torch.linalg.solve(gram, moments)
    return kept, Affine(fitted.T, mean_output - mean[kept] @ fitted)


def _penalized_gram(centered: Tensor, n_unknowns: int) -> tuple[Tensor, Tensor]:
    """The matrix of a ridge fit on these rows, and the penalty on its diagonal."""
    gram = centered.T @ centered
    share = max(_PRIOR_ROWS * n_unknowns / len(centered), 1e-4)  # less would drown in the rounding of float32
    penalty = (share * gram.diagonal().mean()).clamp(min=1e-12)
    gram.diagonal().add_(penalty)
    return gram, penalty
