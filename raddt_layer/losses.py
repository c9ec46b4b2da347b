"""What a tree is fitted to minimise.

A leaf gives raw *values*, and the loss's link turns them into the tree's outputs. Arrays are (rows, outputs).

To add a regression loss, subclass `Loss` with `value`, `newton_step` and `best_shift`, and name it in `for_regression`.
`training/teacher/targets.py` then fits it by way of squared error. Without a link, a loss sees standardised targets.

Squared error and cross-entropy are *direct*: the layer and the kernels descend on them, and leaves are fitted to them.
Such a loss needs the other methods too, and a branch for its objective number in `_costs` in
`kernels/softmin/leaves.py`. The trainer standardises its target again for each subtree, and a streamed fit can prune
only if it `fits_by_sums`.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from . import checks

# What the Softmin kernel computes for each row. All but the first are Σ_t S_t · cost(target, leaf_t).
BLEND = 0  # Σ_t S_t · leaf_t
INNER_PRODUCT = 1  # with the gradient of BLEND as the target, this is its backward pass
SQUARED_ERROR = 2
CROSS_ENTROPY = 3

_SMOOTHING = 0.1  # rows, spread evenly over the classes, so that no probability is 0
_FIT_TOLERANCE = 1e-5  # of L-BFGS
_TINY = 1e-300

# The density of the residuals around a quantile.
_ROWS_PER_DENSITY = 20  # on each side of it
_MOST_DENSITIES = 6
_LEAST_WIDTH = 0.2  # of a usual residual: equal targets, such as counts, would make it infinite


@dataclass(frozen=True)
class Loss(ABC):
    """The cost of a row, and how to lower it."""

    task: ClassVar[str] = "regression"  # the value of the argument `task` that stands for this kind of target
    link: ClassVar[str | None] = None  # the kind of `OutputMap` from values to outputs, or None if they are the same
    has_classes: ClassVar[bool] = False  # whether a target is a distribution over classes. Others are standardised
    is_direct: ClassVar[bool] = False  # whether descent runs on it. Only such a loss needs what follows `best_shift`
    leaf_rate: ClassVar[float] = 0.02  # the learning rate of a leaf's values in `fit_tree`
    curvature: ClassVar[float]  # a bound on the second derivative by a value

    @abstractmethod
    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(rows,): each row's loss, summed over the outputs."""

    @abstractmethod
    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's slope downhill, and its curvature, with any common factor. Both are (rows, outputs).

        For any set of rows, the sum of the first over the sum of the second is nearly the shift of least loss.
        """

    def check_targets(self, y: np.ndarray, names: Sequence[str] | None = None) -> None:  # noqa: B027
        """Raise if the loss is not defined for these, whose columns have these names. Most take any target."""

    def best_shift(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """(outputs,): what to add to the values of all rows, for the least loss. By default one Newton step."""
        slope, curvature = self.newton_step(values, y)
        return weight @ slope / (weight @ curvature)

    def total_and_gradient(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted sum of `value`, and its gradient by the values, which it may overwrite."""
        raise NotImplementedError

    def tensor_value(self, outputs: Tensor, y: Tensor) -> Tensor:
        """`value` in torch, for any leading axes. It takes the result of `tensor_link`."""
        raise NotImplementedError

    def objective(self, linear: bool, blended: bool = False) -> int:
        """The kernel's objective for linear or constant leaves, and for the expected loss or that of the blend."""
        raise NotImplementedError

    def tensor_link(self, values: Tensor) -> Tensor:
        """From values to outputs."""
        return values

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The target that these values predict."""
        return values

    def best_constant(self, mean: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """Leaves' values, from the mean (leaves, outputs) and the summed weight (leaves, 1) of their targets."""
        return mean

    def fits_by_sums(self, linear: bool) -> bool:
        """Whether `best_constant`, or least squares for a linear leaf, is the best leaf. Else `fit_leaf` finds it."""
        return False

    def is_settled(self, y: np.ndarray, weight: np.ndarray) -> bool:
        """Whether `fit_leaf` has nothing to add to `best_constant` on these rows."""
        return not weight.any()

    def value_of_constants(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`value` for results of `best_constant`, which may allow a shortcut."""
        return self.value(values, y)

    def least_value(self, y: np.ndarray) -> np.ndarray:
        """(rows,): the part of the loss that no prediction removes."""
        return np.zeros(len(y))

    def fit_leaf(
        self, design: np.ndarray, y: np.ndarray, weight: np.ndarray, start: np.ndarray, ridge: float
    ) -> np.ndarray:
        """The (columns, outputs) for which the values `start + design @ result` have the least loss plus
        ridge / 2 · |result|²."""
        from scipy.optimize import minimize

        # L-BFGS works in the basis in which a bound on the Hessian is the identity.
        curvatures, axes = np.linalg.eigh(design.T @ (design * weight[:, None]) * self.curvature)
        basis = axes / np.sqrt(curvatures.clip(0) + ridge)
        columns = np.ascontiguousarray((design @ basis).T)
        y = np.asfortranarray(y)  # sums over a few outputs are quick only if each output is contiguous

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = flat.reshape(len(basis), -1)
            result = basis @ coefficients
            total, gradient = self.total_and_gradient((coefficients.T @ columns).T + start, y, weight)
            penalty = ridge / 2 * np.sum(result**2)
            return total + penalty, (columns @ gradient + ridge * basis.T @ result).ravel()

        found = minimize(objective, np.zeros(len(basis) * len(start)), jac=True, method="L-BFGS-B", tol=_FIT_TOLERANCE)
        return basis @ found.x.reshape(len(basis), -1)


class SquaredError(Loss):
    is_direct = True
    curvature = 2.0

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        error = values - y
        return np.einsum("ik,ik->i", error, error)

    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y - values, np.ones_like(y)

    def total_and_gradient(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        return weight @ self.value(values, y), weight[:, None] * (2 * (values - y))

    def tensor_value(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square().sum(dim=-1)

    def objective(self, linear: bool, blended: bool = False) -> int:
        return SQUARED_ERROR

    def fits_by_sums(self, linear: bool) -> bool:
        return True


class CrossEntropy(Loss):
    """Values are logits, outputs log-probabilities, and targets probabilities."""

    task = "classification"
    link = "log_softmax"
    has_classes = True
    is_direct = True
    leaf_rate = 0.1  # logits have farther to go than standardised values
    curvature = 0.25

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.value_of_constants(log_softmax(values), y)

    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self.mean(np.asfortranarray(values))  # sums over outputs are quick in this order
        return y - probabilities, probabilities * (1 - probabilities)

    def tensor_value(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs * y).sum(dim=-1)

    def objective(self, linear: bool, blended: bool = False) -> int:
        """Constant leaves are kept as log-probabilities, and their loss is the inner product with minus the target.
        That takes one log-softmax for each leaf, in place of one for each leaf and row."""
        return CROSS_ENTROPY if linear or blended else INNER_PRODUCT

    def tensor_link(self, values: Tensor) -> Tensor:
        return values.log_softmax(dim=-1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(values))

    def best_constant(self, mean: np.ndarray, mass: np.ndarray) -> np.ndarray:
        rows = mass + 1
        return np.log((rows * mean.clip(0) + _SMOOTHING / mean.shape[1]) / (rows + _SMOOTHING))

    def fits_by_sums(self, linear: bool) -> bool:
        return not linear

    def is_settled(self, y: np.ndarray, weight: np.ndarray) -> bool:
        return bool(np.count_nonzero(weight @ y) < 2)  # one class at most

    def value_of_constants(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """They are log-probabilities already."""
        return -np.einsum("ik,ik->i", y, values)

    def least_value(self, y: np.ndarray) -> np.ndarray:
        """The entropy of soft labels."""
        return -(y * np.log(y + _TINY)).sum(axis=1)

    def total_and_gradient(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        """With one softmax for both."""
        values -= values.max(axis=1, keepdims=True)
        odds = np.exp(values)
        norm = odds.sum(axis=1)
        weighted_y = y * weight[:, None]
        total = weight @ np.log(norm) - np.vdot(weighted_y.T, values.T)
        return total, odds * (weight / norm)[:, None] - weighted_y


class Poisson(Loss):
    """Half the deviance of counts. A value is the logarithm of the mean."""

    link = "exp"

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        log_y = np.log(np.where(y > 0, y, 1))
        return (np.exp(values) - y + y * (log_y - values)).sum(axis=1)

    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.exp(values)
        return y - mean, mean

    def check_targets(self, y: np.ndarray, names: Sequence[str] | None = None) -> None:
        remedy = "correct or drop such rows, as a count is at least 0, or use loss='squared_error'"
        checks.refuse_targets(y, y < 0, names, "not be negative with loss='poisson', got", remedy)
        if not y.any(axis=0).all():
            raise ValueError("y must not be all 0 with loss='poisson', got such a column: use loss='squared_error'")

    def best_shift(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.log((weight @ y).clip(_TINY) / (weight @ np.exp(values)))


class Gamma(Loss):
    """Half the deviance of positive amounts, whose errors grow in proportion. A value is the logarithm of the mean."""

    link = "exp"

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        log_ratio = np.log(y) - values
        return (np.expm1(log_ratio) - log_ratio).sum(axis=1)

    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y * np.exp(-values) - 1, np.ones_like(y)  # the expected curvature, which is steadier than a row's own

    def check_targets(self, y: np.ndarray, names: Sequence[str] | None = None) -> None:
        remedy = "correct or drop such rows, or use loss='poisson', which allows 0"
        checks.refuse_targets(y, y <= 0, names, "be positive with loss='gamma', got", remedy)

    def best_shift(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.log(np.average(y * np.exp(-values), axis=0, weights=weight))


@dataclass(frozen=True)
class Quantile(Loss):
    """Twice the pinball loss, which for the `share` of a half is the absolute error."""

    share: float

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        residuals = y - values
        return (2 * residuals * (self.share - (residuals < 0))).sum(axis=1)

    def newton_step(self, values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row has no curvature of its own. That of many is the density of their residuals around the quantile.

        Errors often grow with the prediction, so the density is taken in groups of rows with like values.
        """
        residuals = y - values
        reach = min(self.share, 1 - self.share) / 2
        n_groups = int(np.clip(len(y) * reach / _ROWS_PER_DENSITY, 1, _MOST_DENSITIES))
        density = np.empty_like(y)
        for output, column in enumerate(residuals.T):
            least_width = _LEAST_WIDTH * (np.median(np.abs(column)) or np.abs(column).mean() or 1)
            for rows in np.array_split(np.argsort(values[:, output]), n_groups):
                low, high = np.quantile(column[rows], [self.share - reach, self.share + reach])
                density[rows, output] = 2 * reach / max(high - low, least_width)
        return (self.share - (residuals < 0)) * (residuals != 0), density

    def best_shift(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.quantile(y - values, self.share, axis=0, weights=weight, method="inverted_cdf")


_BY_TASK: dict[str, Loss] = {"regression": SquaredError(), "classification": CrossEntropy()}


def for_task(task: str) -> Loss:
    if not (isinstance(task, str) and task in _BY_TASK):  # the layer asks in every step, so this comes first
        checks.choice("task", task, list(_BY_TASK))
    return _BY_TASK[task]


def for_regression(name: str, quantile: float | None) -> Loss:
    """By the names of scikit-learn's `HistGradientBoostingRegressor`, with its use of `quantile`."""
    losses = {"squared_error": SquaredError(), "absolute_error": Quantile(0.5), "gamma": Gamma(), "poisson": Poisson()}
    if checks.choice("loss", name, [*losses, "quantile"]) in losses:
        return losses[name]
    if not (isinstance(quantile, numbers.Real) and 0 < quantile < 1):
        raise ValueError(f"quantile must be a number between 0 and 1 for loss='quantile', got {quantile!r}")
    return Quantile(float(quantile))


def for_link(link: str | None) -> Loss | None:
    """The loss of the trees that have this kind of output map, if there is one."""
    return next((loss for loss in _BY_TASK.values() if loss.link == link), None)


def log_softmax(values: np.ndarray) -> np.ndarray:
    shifted = values - values.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
