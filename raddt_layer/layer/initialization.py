"""A layer's starting parameters and its default α, for standardised inputs. docs/method.md gives the reasons."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from .. import losses, topology
from .leaves import SHARED_BIAS_SCALE
from .router import norms
from .state import parameters

_CLASS_LOGIT = 3.0  # a leaf's least lead for its class: clear, and yet soft enough to be changed
_LOGIT_PER_LOG_CLASSES = 1.6  # the lead must outweigh all other classes together, which takes more than their logarithm
_HIDDEN_OUTPUTS = 32  # a regressor with so many outputs is taken for a hidden layer
_FAN = 0.1  # how far a regressor's splits differ from their common direction
_SLOPE = 0.1  # the spread that a linear leaf's slopes add to its value

_REGRESSOR_ALPHAS = (1.0, 30.0)
_CLASSIFIER_END = 10.0  # on up to _NARROW features
_NARROW = 16
_WIDTH_EXPONENT = 0.8  # found by trial on 16 to 384 features
_LEAST_END = 1.6  # below this the hard tree parts from the soft one
_SHARED_SOFTNESS = 0.5
_CLASSIFIER_START = 0.3  # of the end


def alpha_range(tree: Any) -> tuple[float, float]:
    """The first and the last α in the training of a `HardObliqueTree`.

    A loss on the blend ignores how much a regressor's leaves disagree, so it needs sharp splits in the end. For a
    classifier, a low α is what keeps a split on many features from learning its rows by heart.
    """
    if not losses.for_task(tree.task).has_classes:
        return _REGRESSOR_ALPHAS
    width = len(tree.split_features or range(tree.in_features)) if tree.normalize else 1
    end = max(_CLASSIFIER_END * min(_NARROW / width, 1) ** _WIDTH_EXPONENT, _LEAST_END)
    if tree.leaves == "shared":  # neighbouring leaves then learn from the same rows, which keeps corrections small
        end *= _SHARED_SOFTNESS
    return _CLASSIFIER_START * end, end


@torch.no_grad()
def draw_parameters(tree: Any, leaf_classes: np.ndarray | None) -> None:
    """In place, and from torch's global generator. The `leaf_classes` are those that a `shape` names."""
    has_classes, is_shared = losses.for_task(tree.task).has_classes, tree.leaves == "shared"
    weight, bias = tree.split_weight, tree.leaf_bias
    directions = normalize(torch.randn(weight.shape, device=weight.device), dim=1)
    if has_classes or is_shared:  # random splits through the centre
        weight.copy_(directions)
        tree.split_threshold.zero_()
        bias.zero_()
    else:
        _start_regressor(tree, directions)
    if tree.split_mask is not None:
        weight.mul_(tree.split_mask).div_(norms(weight).unsqueeze(1))

    if has_classes and not is_shared and leaf_classes is None:
        leaf_classes = np.arange(tree.n_leaves) % tree.out_features
    if leaf_classes is not None:
        lead = max(_CLASS_LOGIT, _LOGIT_PER_LOG_CLASSES * math.log(tree.out_features))
        logits = lead * one_hot(torch.tensor(leaf_classes, device=bias.device), tree.out_features)
        bias.copy_(logits / SHARED_BIAS_SCALE if is_shared else logits)

    if is_shared:  # one small linear map, which no leaf corrects yet
        tree.shared_bias.zero_()
        tree.leaf_weight.zero_()
    if tree.leaves != "constant":
        (tree.shared_weight if is_shared else tree.leaf_weight).normal_(std=_SLOPE / tree.in_features**0.5)
        parameters.clear_masked(tree)


def _start_regressor(tree: Any, directions: Tensor) -> None:
    """Nearly parallel splits cut a normal input into equal slices, whose values rise from left to right.

    That suits a head. But it gives every output the same value, and a hidden layer should start at full rank. So the
    more outputs there are, the more of both splits and leaves is random.
    """
    random_share = min((tree.out_features - 1) / (_HIDDEN_OUTPUTS - 1), 1)
    ordered_share = 1 - random_share
    common = normalize(torch.randn(tree.in_features, device=directions.device), dim=0)
    tree.split_weight.copy_(normalize(ordered_share * common + max(_FAN, random_share) * directions, dim=1))

    def quantiles(positions: np.ndarray) -> Tensor:
        """Found in float64, as float32 would round the last share of a deep tree to 1."""
        exact = ordered_share * torch.special.ndtri(torch.from_numpy(positions / tree.n_leaves))
        return exact.to(tree.leaf_bias.dtype)

    first_leaf, _ = topology.leaf_ranges(tree.nodes.children)
    tree.split_threshold.copy_(quantiles(first_leaf[tree.nodes.children[:, 1]]))
    tree.leaf_bias.copy_(quantiles(np.arange(tree.n_leaves) + 0.5).unsqueeze(1))
    if random_share:
        tree.leaf_bias.add_(random_share**0.5 * torch.randn(tree.leaf_bias.shape, device=directions.device))
