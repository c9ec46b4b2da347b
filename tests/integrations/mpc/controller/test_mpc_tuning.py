"""The manual's recipe for `trainable()`, on a mass whose signals have any units."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from raddt_integrations.mpc import PiecewiseAffineController
from raddt_integrations.mpc.controller.safeguards import Safeguards

from raddt_layer import FrozenTree

MANUAL = Path(__file__).parents[4] / "docs/mpc.md"
BOX = np.array([[-2.0] * 3, [2.0] * 3])  # position, speed, and a state that the law does not read
STARTS = np.random.default_rng(0).uniform(*BOX, (500, 3))


def sluggish(bound=1.0, x_unit=1.0, x_zero=0.0, u_unit=1.0, u_zero=0.0):
    """The same poor law, on the states x_zero + x_unit * x, with the input u_zero + u_unit * u."""
    slopes = u_unit * np.array([[[-0.1, -0.15, 0]], [[-0.15, -0.1, 0]]])
    tree = FrozenTree.from_arrays([[1.0, 0, 0]], [0.1], np.full((2, 1), u_zero), slopes)
    tree = tree.fold_input_scaling(x_zero, x_unit).replace(feature_names=["p", "v", "other"], output_names=["u"])
    safeguards = Safeguards(u_zero + u_unit * np.array([[-bound], [bound]]), x_zero + x_unit * BOX)
    return PiecewiseAffineController([tree], safeguards)


@cache
def share_left(bound, x_unit=(1.0,), x_zero=0.0, u_unit=1.0, u_zero=0.0, cost_unit=1.0):
    """Of the cost, after the recipe."""
    unit = torch.tensor(x_unit, dtype=torch.float64).expand(3)

    def run_costs(law, x):
        (position, speed, other), costs = ((x - x_zero) / unit).T, 0
        for _ in range(5):
            u = (law(x_zero + unit * torch.stack([position, speed, other], dim=1))[:, 0] - u_zero) / u_unit
            position, speed = position + 0.5 * speed, speed + 0.5 * u
            costs = costs + position**2 + speed**2 + 0.1 * u**2
        return cost_unit * costs

    (block,) = (
        code for code in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S) if "def tune(" in code
    )
    recipe = {}
    exec(block, recipe)
    controller = sluggish(bound, unit.numpy(), x_zero, u_unit, u_zero)
    starts = x_zero + unit * torch.tensor(STARTS)
    torch.manual_seed(0)
    tuned = recipe["tune"](controller, run_costs, starts, steps=30)
    assert tuned.nbytes == controller.nbytes
    return float(run_costs(tuned, starts).mean() / run_costs(controller, starts).mean())


@pytest.mark.parametrize(
    "units",
    [
        {"x_unit": (1e-5, 1e4, 1.0), "u_unit": 1e5, "cost_unit": 1e-9},
        {"x_unit": (20.0,), "x_zero": 350.0, "u_unit": 35.0, "u_zero": 295.0, "cost_unit": 1e7},
    ],
)
def test_the_recipe_gains_the_same_in_any_units(units):
    assert share_left(1.0) < 0.85
    assert share_left(1.0, **units) == pytest.approx(share_left(1.0), rel=1e-3)


def test_an_input_without_bounds_counts_by_what_the_law_uses():
    assert share_left(np.inf) < 0.9
    assert share_left(1e6, u_unit=1e-4) == pytest.approx(share_left(np.inf), rel=1e-3)


def test_in_float32_it_keeps_its_values_and_its_zeros():
    controller = sluggish(x_unit=20.0, x_zero=350.0, u_unit=35.0, u_zero=295.0)
    x = torch.tensor(350 + 20 * STARTS, dtype=torch.float32)
    law = controller.trainable(x).float()
    assert law.values(x).dtype == torch.float32
    assert_allclose(law.values(x).detach(), controller.trees[0].predict(x), rtol=1e-6)

    law.train().trees[0].alpha = 5
    optimizer = torch.optim.Adam(law.parameters(), 0.1)
    (law(x)[:, 0] - x.sum(dim=1)).square().mean().backward()
    optimizer.step()
    (tree,) = law.freeze().trees
    assert tree.split_weight.any(axis=0).tolist() == [True, False, False]
    assert tree.leaf_weight.any(axis=(0, 1)).tolist() == [True, True, False]
    assert_allclose(law.eval().values(x).detach(), tree.predict(x), rtol=1e-5)


def test_visited_states_give_the_statistics_where_they_vary():
    visited = [[0.4, 1, 0], [0.6, 1, 0], [np.inf, 0, 0]]
    mean, scale = sluggish().trainable(visited).trees[0].input_statistics()
    assert_allclose([mean, scale], [[0.5, 1, 0], [0.1, 1, 1]], rtol=1e-4)
    with pytest.raises(ValueError, match="states must hold at least one finite state"):
        sluggish().trainable(visited[2:])
