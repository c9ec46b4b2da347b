"""Descent on the closed-loop cost: its rollouts, its three gradients, and the trees that it starts from."""

import numpy as np
import pytest
import torch
from law_cases import SWITCHED, oven, step
from mpc_cases import MASS, problem
from numpy.testing import assert_allclose
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.distill.building import Builder
from raddt_integrations.mpc.distill.rollouts import Rollout, Starts
from raddt_integrations.mpc.distill.tuning import ByChoices, ByProbes, ThroughTime, Tuner
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.starts import StartTrial


def safeguards_of(formulation):
    return Safeguards.around(formulation.model, None, formulation.model.sample_box)


def test_finite_differences_give_the_gradient_of_autograd():
    formulation = formulation_of(problem("unconstrained"))
    starts = np.random.default_rng(0).uniform(-1, 1, (8, 2))
    gain = torch.tensor([[-0.4], [-0.9]], dtype=torch.float64, requires_grad=True)
    cost = Rollout(formulation, None).run(lambda x: x @ gain, Starts.unexcused(starts, formulation), 6).cost

    A, B, Q, R = (torch.tensor(MASS[name], dtype=torch.float64) for name in "ABQR")
    x, expected = torch.from_numpy(starts), 0
    for _ in range(6):
        u = x @ gain
        expected = expected + (x @ Q * x).sum(dim=1) + (u @ R * u).sum(dim=1)
        x = x @ A.T + u @ B.T
    assert_allclose(cost.detach(), expected.detach())
    slopes = [torch.autograd.grad(0.1 * total.mean(), gain)[0] for total in (cost, expected)]  # too small to be limited
    assert_allclose(*slopes, rtol=1e-3)


@pytest.mark.parametrize("blown_up", [np.nan, np.inf, 1e300])
def test_a_run_that_blows_up_harms_no_other(blown_up):
    def fragile(x, u):
        return [np.where(x[0] < 320, blown_up, step(x, u)[0])]

    formulation = formulation_of(oven(law=None, step=fragile))
    x = np.array([[335.0, 350], [335, 345], [360, 342]])

    def run(jackets):
        u = torch.tensor(jackets, dtype=torch.float64, requires_grad=True)
        scores = Rollout(formulation, None).run(lambda _: u[:, None], Starts.unexcused(x, formulation), 10)
        (scores.cost + scores.overshoot).sum().backward()
        return scores.has_lasted.tolist(), scores.cost.detach().numpy(), u.grad.numpy()

    lasted, cost, gradient = run([300, 340, 350])
    all_lasted, usual_cost, usual_gradient = run([340, 340, 350])
    assert (lasted, all_lasted) == ([False, True, True], [True, True, True])
    assert np.isfinite([cost, gradient]).all()
    assert_allclose(cost[1:], usual_cost[1:])
    assert_allclose(gradient[1:], usual_gradient[1:])


@pytest.mark.parametrize(("way", "changes"), [(ThroughTime, {}), (ByProbes, {}), (ByChoices, SWITCHED)])
def test_each_gradient_lowers_the_cost_of_a_blank_controller(way, changes):
    formulation, rng = formulation_of(oven(law=None, **changes)), np.random.default_rng(0)
    trial = StartTrial(formulation, None, formulation.budget.scaled(0.2), rng)
    safeguards, starts = safeguards_of(formulation), formulation.draw_starts(500, rng)
    builder = Builder(formulation, safeguards, rng)
    blank = builder.halved(builder.blank(), starts, 2)
    tuned = Tuner(trial, starts, starts, 0.08).tuned(blank, way)
    assert trial.run(tuned).cost.mean() < 0.7 * trial.run(blank).cost.mean()
    assert tuned.nbytes <= blank.nbytes


def test_halving_leaves_keeps_the_law():
    formulation, rng = formulation_of(oven(law=None)), np.random.default_rng(0)
    builder, x = Builder(formulation, safeguards_of(formulation), rng), formulation.draw_starts(400, rng)
    law = builder.halved(builder.blank(), x, 3).trainable(x)
    with torch.no_grad():  # so that the leaves differ
        law.trees[0].leaf_bias += torch.tensor([[-0.5], [0.1], [0.4]])
    small = law.freeze()
    large = builder.halved(small, x, 11)
    assert np.bincount(large.trees[0].leaf_index(x), minlength=11).min() > 0
    assert large.trees[0].n_leaves == 11
    assert_allclose(large(x), small(x))
