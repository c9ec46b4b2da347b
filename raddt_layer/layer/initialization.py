"""Starting values for the layer's parameters, for standardised inputs. docs/method.md says why they look like this.

All are written in place, and drawn from torch's global generator.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from .. import topology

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


def alpha_range(n_features: int, has_classes: bool, leaves: str) -> tuple[float, float]:
    """The first and the last α of training, for standardised inputs and splits of unit norm.

    A loss on the blend ignores how much a regressor's leaves disagree, so it needs sharp splits in the end. For a
    classifier, a low α is what keeps a split on many features from learning its rows by heart.
    """
    if not has_classes:
        return _REGRESSOR_ALPHAS
    narrowness = min(_NARROW / n_features, 1)
    end = max(_CLASSIFIER_END * narrowness**_WIDTH_EXPONENT, _LEAST_END)
    if leaves == "shared":  # neighbouring leaves then learn from the same rows, which keeps their corrections small
        end *= _SHARED_SOFTNESS
    return _CLASSIFIER_START * end, end


@torch.no_grad()
def start_splits(split_weight: Tensor, split_threshold: Tensor) -> None:
    """Random splits through the centre."""
    split_weight.copy_(_random_directions(split_weight))
    split_threshold.zero_()


def class_logits(leaf_classes: np.ndarray, like: Tensor) -> Tensor:
    """Logits with the shape (leaves, classes) and the device of `like`, by which each leaf gives its class."""
    lead = max(_CLASS_LOGIT, _LOGIT_PER_LOG_CLASSES * math.log(like.shape[1]))
    return lead * one_hot(torch.tensor(leaf_classes, device=like.device), like.shape[1])


@torch.no_grad()
def start_regressor(children: np.ndarray, split_weight: Tensor, split_threshold: Tensor, leaf_bias: Tensor) -> None:
    """Nearly parallel splits cut a normal input into equal slices, whose values rise from left to right.

    That suits a head. But it gives every output the same value, and a hidden layer should start at full rank. So the
    more outputs there are, the more of both splits and leaves is random.
    """
    n_leaves, n_outputs = leaf_bias.shape
    device = leaf_bias.device
    random_share = min((n_outputs - 1) / (_HIDDEN_OUTPUTS - 1), 1)
    ordered_share = 1 - random_share

    directions = _random_directions(split_weight)
    common = normalize(torch.randn(split_weight.shape[1], device=device), dim=0)
    split_weight.copy_(normalize(ordered_share * common + max(_FAN, random_share) * directions, dim=1))

    first_leaf, _ = topology.leaf_ranges(children)
    cuts, medians = (_normal_quantiles(at / n_leaves) for at in (first_leaf[children[:, 1]], np.arange(n_leaves) + 0.5))
    split_threshold.copy_((ordered_share * cuts).to(split_threshold.dtype))
    leaf_bias.copy_((ordered_share * medians).unsqueeze(1).to(leaf_bias.dtype))
    if random_share:
        leaf_bias.add_(random_share**0.5 * torch.randn(leaf_bias.shape, device=device))


@torch.no_grad()
def start_slopes(leaf_weight: Tensor) -> None:
    leaf_weight.normal_(std=_SLOPE / leaf_weight.shape[-1] ** 0.5)


def _normal_quantiles(shares: np.ndarray) -> Tensor:
    """In float64, as float32 would round the last share of a deep tree to 1."""
    return torch.special.ndtri(torch.from_numpy(shares))


def _random_directions(split_weight: Tensor) -> Tensor:
    return normalize(torch.randn(split_weight.shape, device=split_weight.device), dim=1)
