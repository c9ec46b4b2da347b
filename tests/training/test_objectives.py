"""A loss is one class, and one branch of the kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from raddt_layer.losses import CrossEntropy, SquaredError
from raddt_layer.training.descent.descent import Coordinates, MemoryDescent
from raddt_layer.training.descent.streamed import Part
from raddt_layer.trees.leaf_fits import LeafModel
from raddt_layer.trees.problem import Problem
from raddt_layer.trees.splits import Splits


def small_descent(loss, n_outputs, linear, blended):
    rng = np.random.default_rng(0)
    y = rng.dirichlet([1, 1, 1], 48)[:, :n_outputs]
    problem = Problem(rng.normal(size=(48, 3)), y, np.ones(48), LeafModel(loss, linear))
    splits = Splits(np.array([[1, 2], [3, 4]]), rng.normal(size=(2, 3)), np.zeros(2))
    return MemoryDescent(Coordinates(problem), splits, rng, lambda: None, blended)


@pytest.mark.parametrize("blended", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_an_objective_without_a_branch_is_not_taken_for_another(linear, blended):
    class Unknown(SquaredError):
        def objective(self, linear, blended=False):
            return 99

    with pytest.raises(ValueError, match="no branch in _costs"):
        small_descent(Unknown(), 1, linear, blended).run(2.0, 1)


@pytest.mark.parametrize(("loss", "n_outputs"), [(SquaredError(), 1), (SquaredError(), 3), (CrossEntropy(), 3)])
def test_the_blended_objective_is_the_loss_of_the_blend(loss, n_outputs):
    descent = small_descent(loss, n_outputs, linear=False, blended=True)
    problem = descent.problem
    descent.run(2.0, 1)
    grads = descent.parameters.zeros()
    part = Part(problem, 1, descent, descent.settings(2.0), descent.rng, device=None)
    part.add_gradient(0, grads)

    blend = descent.blend(problem.x, 2.0).astype(float)
    assert_allclose(part.loss_and_mass()[0], loss.value(blend, problem.y).sum(), rtol=1e-5)
    # A row's shares sum to 1, so the leaves' gradients sum to the blend's.
    summed = grads.leaf_bias.reshape(-1, n_outputs).sum(axis=0)
    assert_allclose(summed, loss.total_and_gradient(blend, problem.y, np.ones(len(blend)))[1].sum(axis=0), atol=1e-4)
