"""A trainable tree that keeps the shape and the zeros of a frozen one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree, checks, functional

_SET_MARGIN = 1e3  # a test of one-hot features has no near misses, so every row counts as this far from it
_TIE = 1e-5  # a margin below this is rounding, and a tie goes left


class ShapedTree(HardObliqueTree):
    """Has the splits and leaves of `init`, in its order, and no others. Its outputs come before `init`'s output map.

    The parameters act on standardised features, as any layer's do. What would make the rules longer gets no gradient:
    a weight of zero, the weight of a split on one feature, and a split's weights on one-hot features. A split on
    those alone is a test of a set, and does not move at all.

    The hard tree is `init` plus what training has changed, in float64. So it starts as `init` does, ties included.

    Args:
        init: its `feature_center` and `feature_scale` become the statistics.
        one_hot: (features,), which are one-hot.
    """

    goes_left: Tensor  # (splits, leaves): 1 where the path to the leaf takes that side of the split
    goes_right: Tensor
    weight_learns: Tensor  # (splits, features)
    tests_set: Tensor  # (splits,)
    input_range: Tensor | None  # (2, features)
    value_range: Tensor | None  # (2, leaves, values)

    def __init__(self, init: FrozenTree, one_hot: np.ndarray, alpha: float) -> None:
        leaves = "constant" if init.leaf_weight is None else "linear"
        super().__init__(init.n_features, init.leaf_bias.shape[1], 0, leaves=leaves, alpha=alpha, normalize="manual")
        self.depth = init.depth
        self.init = init.replace(output_map=None, output_names=None, class_names=None)
        self._last_frozen: tuple[bytes, FrozenTree] | None = None
        if init.feature_scale is not None:
            center = 0 if init.feature_center is None else init.feature_center
            self.update_statistics(torch.tensor(center + np.outer([-1, 1], init.feature_scale)))
        for name, value in self._as_parameters(init).items():
            setattr(self, name, nn.Parameter(value))

        used = init.split_weight != 0
        is_oblique = used.sum(axis=1, keepdims=True) > 1
        goes_left, goes_right = _paths(init)
        constants = {
            "goes_left": goes_left,
            "goes_right": goes_right,
            "input_range": init.input_clip,
            "value_range": init.leaf_bounds,
        }
        for name, array in constants.items():
            tensor = None if array is None else torch.tensor(array, dtype=self.leaf_bias.dtype)
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("weight_learns", torch.tensor(is_oblique & ~one_hot), persistent=False)
        self.register_buffer("tests_set", torch.tensor(~(used & ~one_hot).any(axis=1)), persistent=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.training:
            return functional.blend(self.routing_weights(x), self.leaf_outputs(x))
        return self.leaf_bias.new_tensor(self.freeze().predict(x.numpy(force=True)))

    def leaf_index(self, x: Tensor) -> Tensor:
        return torch.tensor(self.freeze().leaf_index(x.numpy(force=True)), device=x.device)

    def violations(self, x: Tensor) -> Tensor:
        return self._path_violations(self.standardize(x))

    def routing_weights(self, x: Tensor) -> Tensor:
        return functional.softmin(self.violations(x), self.alpha)

    def route_standardized(self, rows: Tensor) -> Tensor:
        return torch.log_softmax(-self.alpha * self._path_violations(rows), dim=-1)

    def leaf_outputs(self, x: Tensor) -> Tensor:
        return self.values_standardized(self.standardize(x))

    def standardize(self, x: Tensor) -> Tensor:
        """The rows that the parameters act on: within `init`'s input clip, and then standardised."""
        mean, scale = self.input_statistics()
        x = x.to(mean.dtype)
        return ((x if self.input_range is None else x.clamp(*self.input_range)) - mean) / scale

    def values_standardized(self, rows: Tensor) -> Tensor:
        """`leaf_outputs` for rows from `standardize`."""
        slopes = None if self.leaf_weight is None else _keeping_zeros(self.leaf_weight)
        values = functional.leaf_outputs(rows, self.leaf_bias, slopes)
        return values if self.value_range is None else values.clamp(*self.value_range)

    @torch.no_grad()
    def restandardize(self, features: Tensor) -> None:
        """Add rows to the statistics. A tree that has not moved stays `init` to the last bit."""
        before = self.freeze()
        self.update_statistics(features)
        for name, value in self._as_parameters(before).items():
            self.get_parameter(name).copy_(value)

    def freeze(self, x: ArrayLike | None = None) -> FrozenTree:
        self.train(self.training)  # clears the weights that `sparsify` has masked
        state = b"".join(
            tensor.numpy(force=True).tobytes() for tensor in (*self.parameters(), *self.input_statistics())
        )
        if self._last_frozen is None or self._last_frozen[0] != state:
            self._last_frozen = (state, self._moved_init())
        tree = self._last_frozen[1]
        if x is None:
            return tree
        visits = np.bincount(tree.leaf_index(x).ravel(), minlength=tree.n_leaves)
        return tree.replace(leaf_share=visits / visits.sum()).prune(np.flatnonzero(visits == 0))

    def _path_violations(self, rows: Tensor) -> Tensor:
        """As `functional.violations`, for any shape."""
        weight = torch.where(self.weight_learns, _keeping_zeros(self.split_weight), self.split_weight.detach())
        norm = torch.where(self.tests_set, 1, weight.square().sum(dim=1)).sqrt()
        margins = (rows @ weight.T - self.split_threshold) / norm
        margins = torch.where(self.tests_set, torch.where(margins > _TIE, _SET_MARGIN, -_SET_MARGIN), margins)
        return margins.relu() @ self.goes_left + (-margins).relu() @ self.goes_right

    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        mean, scale = self.input_statistics()
        return checks.floats("mean", mean).astype(np.float64), checks.floats("scale", scale).astype(np.float64)

    def _as_parameters(self, tree: FrozenTree) -> dict[str, Tensor]:
        """The arrays of a tree of this shape, for standardised features and with splits of unit norm."""
        mean, scale = self._units()
        standard = tree.fold_input_scaling(-mean / scale, 1 / scale)
        norm = _norms(standard.split_weight)
        arrays = {
            "split_weight": standard.split_weight / norm[:, None],
            "split_threshold": standard.split_threshold / norm,
            "leaf_bias": standard.leaf_bias,
            "leaf_weight": standard.leaf_weight,
        }
        return {name: self.leaf_bias.new_tensor(array) for name, array in arrays.items() if array is not None}

    def _moved_init(self) -> FrozenTree:
        """`init`, plus the parameters' changes in its units."""
        init = self.init
        mean, scale = self._units()
        change = {
            name: (self.get_parameter(name) - start).numpy(force=True).astype(np.float64)
            for name, start in self._as_parameters(init).items()
        }
        norm = _norms(init.split_weight * scale)
        turn = change["split_weight"] * norm[:, None] / scale
        fields: dict[str, Any] = {
            "split_weight": _zero_where(self.split_weight, init.split_weight + turn),
            "split_threshold": init.split_threshold + change["split_threshold"] * norm + turn @ mean,
            "leaf_bias": init.leaf_bias + change["leaf_bias"],
        }
        if self.leaf_weight is not None:
            tilt = change["leaf_weight"] / scale
            fields["leaf_weight"] = _zero_where(self.leaf_weight, init.leaf_weight + tilt)
            fields["leaf_bias"] -= tilt @ mean
        if turn.any() or change["split_threshold"].any():
            fields["leaf_share"] = None  # those were of other splits
        return init.replace(**fields)


def _keeping_zeros(weight: Tensor) -> Tensor:
    """The same numbers, but a zero gets no gradient."""
    return weight * (weight != 0)


def _zero_where(parameter: Tensor, array: np.ndarray) -> np.ndarray:
    """The array, with exact zeros where the parameter has them."""
    return np.where(parameter.numpy(force=True) == 0, 0, array)


def _norms(split_weight: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(split_weight, axis=1)
    return np.where(norm > 0, norm, 1)


def _paths(tree: FrozenTree) -> np.ndarray:
    """(2, splits, leaves): whether the path to each leaf goes left, or right, at each split."""
    n_splits = tree.n_leaves - 1
    turns = np.zeros((2, n_splits, n_splits + tree.n_leaves), bool)
    for split in range(n_splits):  # a parent comes before its children
        for side, child in enumerate((tree.left[split], tree.right[split])):
            turns[:, :, child] = turns[:, :, split]
            turns[side, split, child] = True
    return turns[:, :, n_splits:]
