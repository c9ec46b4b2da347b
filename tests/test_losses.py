"""Each loss against finite differences, a general optimiser and its own torch form."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize

from raddt_layer.losses import CrossEntropy, SquaredError

pytestmark = pytest.mark.parametrize("loss", [SquaredError(), CrossEntropy()], ids=lambda loss: loss.task)

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(40, 3))
Y = RNG.dirichlet([1, 2, 3], 40)  # probabilities are targets for both losses
WEIGHT = RNG.uniform(0.5, 2, 40)
DESIGN = RNG.normal(size=(40, 2))


def total(loss, values):
    return WEIGHT @ loss.value(np.broadcast_to(values, Y.shape), Y)


def test_the_gradient_is_the_slope_of_the_value(loss):
    slope = approx_fprime(VALUES.ravel(), lambda flat: total(loss, flat.reshape(Y.shape))).reshape(Y.shape)
    found_total, found_gradient = loss.total_and_gradient(VALUES.copy(), Y, WEIGHT)
    assert found_total == pytest.approx(total(loss, VALUES))
    assert_allclose(found_gradient, slope, atol=1e-4)


def test_the_best_constant_of_many_rows_has_the_least_loss(loss):
    mean = np.average(Y, axis=0, weights=WEIGHT)
    constant = loss.best_constant(mean[None], np.array([[1e9]]))
    assert total(loss, constant) == pytest.approx(minimize(lambda values: total(loss, values), np.zeros(3)).fun)
    assert_allclose(loss.mean(constant)[0], mean)
    constants = np.tile(constant, (len(Y), 1))
    assert_allclose(loss.value_of_constants(constants, Y), loss.value(constants, Y))


def test_a_fitted_leaf_has_the_least_penalised_loss(loss):
    start = np.array([0.3, -0.2, 0.1])
    ridge = 2.0

    def penalised(flat):
        return total(loss, start + DESIGN @ flat.reshape(2, 3)) + ridge / 2 * flat @ flat

    found = loss.fit_leaf(DESIGN, Y, WEIGHT, start, ridge)
    assert_allclose(found.ravel(), minimize(penalised, np.zeros(6)).x, atol=3e-3)


def test_torch_gives_the_same_value(loss):
    outputs = loss.tensor_link(torch.tensor(VALUES))
    assert_allclose(loss.tensor_value(outputs, torch.tensor(Y)), loss.value(VALUES, Y))
