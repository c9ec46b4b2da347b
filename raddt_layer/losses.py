"""What a tree is fitted to minimise.

A leaf gives raw *values*, and the loss's link turns them into the tree's outputs. Arrays are (rows, outputs).

To add a loss:

1. Subclass `Loss`, with a new objective number, and add that number's branch to `_costs` in `kernels/softmin.py`.
2. Let users choose it. Today they choose a `task`, which `for_task` turns into a loss, so a second loss for one task
   needs an argument of `fit_tree` and a field of `FitOptions`, whose `loss` the whole trainer reads.

Three things to know:

- The trainer standardises the target, and does so again for each subtree. A parameter such as Huber's δ is therefore in
  standard deviations of the rows at hand, and the kernel has it only as a constant.
- Unless `fits_by_sums`, leaves are fitted iteratively. A streamed fit cannot do that: it keeps the leaves of gradient
  descent, and does not prune.
- The teacher's booster has its own Newton steps, for squared error and cross-entropy.
"""

from abc import ABC, abstractmethod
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


@dataclass(frozen=True)
class Loss(ABC):
    """
    Attributes:
        task: the value of the argument `task` that stands for this kind of target.
        link: the kind of `OutputMap` that turns values into outputs, or None if they are the same.
        has_classes: whether a row's target is a distribution over classes. Other targets are standardised for a fit.
        leaf_rate: the learning rate of a leaf's values in `fit_tree`.
        curvature: a bound on the second derivative by a value.
    """

    task: ClassVar[str] = "regression"
    link: ClassVar[str | None] = None
    has_classes: ClassVar[bool] = False
    leaf_rate: ClassVar[float] = 0.02
    curvature: ClassVar[float]

    @abstractmethod
    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(rows,): each row's loss, summed over the outputs."""

    @abstractmethod
    def gradient(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of `value`, by the values."""

    @abstractmethod
    def tensor_value(self, outputs: Tensor, y: Tensor) -> Tensor:
        """`value` in torch, for any leading axes. It takes the result of `tensor_link`."""

    @abstractmethod
    def objective(self, linear: bool, blended: bool = False) -> int:
        """The kernel's objective for linear or constant leaves, and for the expected loss or that of the blend."""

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

    def total_and_gradient(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted sum of `value`, and its gradient. It may overwrite `values`."""
        return weight @ self.value(values, y), weight[:, None] * self.gradient(values, y)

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
    curvature = 2.0

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        error = values - y
        return np.einsum("ik,ik->i", error, error)

    def gradient(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (values - y)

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
    leaf_rate = 0.1  # logits have farther to go than standardised values
    curvature = 0.25

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.value_of_constants(log_softmax(values), y)

    def gradient(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.mean(values) - y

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
        return -(y * np.log(y + 1e-300)).sum(axis=1)

    def total_and_gradient(self, values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        """With one softmax for both."""
        values -= values.max(axis=1, keepdims=True)
        odds = np.exp(values)
        norm = odds.sum(axis=1)
        weighted_y = y * weight[:, None]
        total = weight @ np.log(norm) - np.vdot(weighted_y.T, values.T)
        return total, odds * (weight / norm)[:, None] - weighted_y


_BY_TASK: dict[str, Loss] = {"regression": SquaredError(), "classification": CrossEntropy()}


def for_task(task: str) -> Loss:
    if not (isinstance(task, str) and task in _BY_TASK):  # the layer asks in every step, so this comes first
        checks.choice("task", task, list(_BY_TASK))
    return _BY_TASK[task]


def for_link(link: str | None) -> Loss | None:
    """The loss of the trees that have this kind of output map, if there is one."""
    return next((loss for loss in _BY_TASK.values() if loss.link == link), None)


def log_softmax(values: np.ndarray) -> np.ndarray:
    shifted = values - values.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
