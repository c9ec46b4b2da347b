import pytest
from torch import nn

from raddt_layer import AlphaScheduler, HardObliqueTree


def run(tree, scheduler, steps):
    alphas = []
    for _ in range(steps):
        alphas.append(tree.alpha)
        scheduler.step()
    return alphas


def test_smooth_schedule_reaches_every_tree():
    model = nn.Sequential(HardObliqueTree(2), nn.Sequential(HardObliqueTree(1)))
    assert run(model[0], AlphaScheduler(model, 3, start=1, end=8), 5) == pytest.approx([1, 2, 4, 8, 8])
    assert model[1][0].alpha == 8


def test_staircase():
    tree = HardObliqueTree(2)
    assert run(tree, AlphaScheduler(tree, 6, start=2, end=200, stages=3), 7) == [2, 2, 20, 20, 200, 200, 200]


def test_a_resumed_run_continues():
    first, second = HardObliqueTree(2), HardObliqueTree(2)
    scheduler, resumed = AlphaScheduler(first, 10, end=99), AlphaScheduler(second, 3)
    run(first, scheduler, 4)
    resumed.load_state_dict(scheduler.state_dict())
    assert run(second, resumed, 8) == run(first, scheduler, 8)


@pytest.mark.parametrize("options", [{"total_steps": 0}, {"start": 0}, {"end": -1}, {"stages": 1}, {"stages": 11}])
def test_bad_input(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        AlphaScheduler(HardObliqueTree(2), **{"total_steps": 10} | options)


def test_a_model_without_a_tree_is_refused():
    with pytest.raises(ValueError, match="contains a HardObliqueTree, got Linear"):
        AlphaScheduler(nn.Linear(1, 1), 10)
