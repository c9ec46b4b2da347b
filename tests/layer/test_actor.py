import copy
import math
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal
from torch.testing import assert_close

from raddt_layer import AlphaScheduler, TreeActor

KINDS = {
    "choice": {"n_actions": 3},
    "choices": {"n_actions": [2, 3], "leaves": "linear"},
    "continuous": {"n_actions": 2, "continuous": True},
    "constant": {"n_actions": 1, "continuous": True, "leaves": "constant"},
}


def observations(*shape):
    return torch.tensor([5.0, 0, -1]) + torch.tensor([10, 0.1, 1]) * torch.randn(*shape, 3)


@pytest.fixture(params=KINDS)
def actor(request):
    torch.manual_seed(0)
    actor = TreeActor(3, depth=2, **KINDS[request.param])
    actor.observe(observations(100))
    for parameter in actor.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    return actor


@pytest.mark.parametrize("shape", [(), (5,), (2, 5)])
def test_it_gives_a_torch_distribution_of_any_batch_shape(actor, shape):
    policy = actor(observations(*shape))
    assert isinstance(policy, Distribution)
    assert policy.mode.shape == policy.sample().shape == shape + policy.event_shape
    assert policy.entropy().shape == shape
    assert policy.log_prob(policy.sample((7,))).shape == (7, *shape)


def test_neither_the_mode_nor_other_rows_change_it(actor):
    x = observations(20)
    actions = actor(x).sample()
    assert_close(actor.train()(x).log_prob(actions)[:1], actor.eval()(x[:1]).log_prob(actions[:1]))


def test_observing_keeps_the_policy_and_its_state_loads(actor):
    x, fresh = observations(50), copy.deepcopy(actor)
    AlphaScheduler(actor, 1, start=1, end=4).step()
    actions = actor(x).sample()
    expected, mode = actor(x).log_prob(actions), actor(x).mode
    actor.observe(3 * observations(4, 100) + 2)
    assert not torch.allclose(actor.standardize(x), fresh.standardize(x), atol=0.1)
    fresh.load_state_dict(actor.state_dict())
    for each in (actor, fresh, pickle.loads(pickle.dumps(actor))):
        assert_close(each(x).log_prob(actions), expected, atol=1e-4, rtol=1e-4)
        assert_close(each(x).mode, mode, atol=1e-4, rtol=1e-4)
        frozen = torch.tensor(each.freeze().predict(x.numpy())).reshape(mode.shape)
        assert_close(frozen, mode, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_the_entropy_is_exact_for_one_choice_and_else_a_bound_that_a_hard_tree_reaches(actor):
    x = observations(3)
    for alpha in (1, 1e4):
        actor.tree.alpha = alpha
        policy = actor(x)
        gap = -policy.log_prob(policy.sample((20_000,))).mean(dim=0) - policy.entropy()
        assert gap.min() > -0.03
        assert gap.max() < 0.03 or (alpha == 1 and policy.event_shape)


@pytest.mark.parametrize("actor", ["continuous"], indirect=True)
def test_the_gaussian_mixture_is_torchs(actor):
    policy = actor(observations(9))
    leaves = Independent(Normal(policy.values, actor.log_std.exp()), 1)
    actions = policy.sample()
    assert_close(
        policy.log_prob(actions), MixtureSameFamily(Categorical(logits=policy.log_shares), leaves).log_prob(actions)
    )


@pytest.mark.parametrize("actor", ["choice"], indirect=True)
def test_a_masked_option_is_never_taken(actor):
    x = observations(200)
    best = actor(x).mode
    policy = actor(x, mask=(torch.arange(3) != best[:, None]).tolist())
    assert (policy.sample((10,)) != best).all()
    assert (policy.mode != best).all()
    assert (policy.entropy() <= math.log(2) + 1e-6).all()


def test_it_learns_at_a_networks_rate_from_observations_of_any_size():
    torch.manual_seed(0)
    actor = TreeActor(3, 2, depth=1)
    optimizer = torch.optim.Adam(actor.parameters(), 3e-4)
    x = observations(256)
    wanted = (x[:, 1] > 0.03).long()
    actor.observe(x)
    for _ in range(500):
        optimizer.zero_grad()
        (-actor(x).log_prob(wanted).exp().mean()).backward()
        optimizer.step()
    assert (actor(x).mode == wanted).float().mean() > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TreeActor(0, 2), "n_observations"),
        (lambda: TreeActor(3, [2, 2], continuous=True), "n_actions"),
        (lambda: TreeActor(3, []), "n_actions"),
        (lambda: TreeActor(3, 2, leaves="shared"), "leaves"),
        (lambda: TreeActor(3, 2)(torch.zeros(5, 4)), "observations"),
        (lambda: TreeActor(3, 2)(torch.zeros(5, 3), torch.ones(5, 3)), "mask"),
        (lambda: TreeActor(3, [2, 2])(torch.zeros(2, 3), [[1, 0, 0, 1], [1, 1, 0, 0]]), "mask must allow an option"),
        (lambda: TreeActor(3, 2).observe(torch.zeros(0, 3)), "at least one row"),
        (lambda: TreeActor(3, 1, True)(torch.zeros(5, 3)).log_prob(torch.zeros(5)), "actions must have the shape"),
        (lambda: TreeActor(3, 2)(torch.full((5, 3), math.nan)).sample(), "NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_single_file_ppo_learns(capsys):
    pytest.importorskip("gymnasium")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/single_file_ppo.py"))["main"]("CartPole-v1", steps=2048)
    assert float(capsys.readouterr().out.split()[-1]) > 30  # a constant action gets 9, and a random one 22
