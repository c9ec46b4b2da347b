"""`distill_mpc` for a `ControlLaw`: with a solver, with a log, and with neither."""

from unittest import mock

import numpy as np
import pytest
import torch
from law_cases import SWITCHED, Counted, cost, law, oven, step
from numpy.testing import assert_array_equal
from raddt_integrations.mpc import PiecewiseAffineController, distill_mpc

pytestmark = pytest.mark.filterwarnings("ignore:The controller:UserWarning")  # so few runs cannot show a tolerance

X, R = np.random.default_rng(0).uniform([330, 340], [365, 360], (200, 2)).T[..., None]


def distilled(problem, **options):
    return distill_mpc(problem, 0, **{"effort": 0.002, "max_bytes": 100, "progress": False} | options)


def unreported(problem, **options):
    """For a test that judges the controller itself."""
    with mock.patch(f"{distill_mpc.__module__}.make_report"):
        return distilled(problem, **options)


def closed_loop_cost(feedback):
    x, total = X, 0
    for _ in range(20):
        u = feedback(x, R)
        total += cost(x.T, u.T, R.T).mean()
        x = np.transpose(step(x.T, u.T))
    return total


def cost_of(result):
    return closed_loop_cost(lambda x, r: result.controller(np.hstack([x, r])))


def test_a_log_needs_no_solver():
    assert cost_of(unreported(oven(law=None, log=(X, R, law(X, R))))) < 1.02 * closed_loop_cost(law)


def test_a_cost_needs_neither_solver_nor_log():
    idle = closed_loop_cost(lambda x, r: np.full_like(x, 350))  # as the blank trees are
    assert cost_of(unreported(oven(law=None), effort=0.08, max_seconds=1e-9)) < idle / 2


def test_the_cheaper_controller_wins_though_no_cost_is_too_high():
    problem = oven(law=None, x_max=None)
    first, chosen = (unreported(problem, max_bytes=150, max_excess_cost=np.inf, max_seconds=s) for s in (1e-9, None))
    assert cost_of(chosen) < 0.9 * cost_of(first)


def test_inputs_from_a_finite_set():
    def thermostat(x, r):
        return np.where(x < r, 370, 330)

    result = distilled(oven(law=thermostat, **SWITCHED), max_solves=500)
    assert set(result.controller(np.hstack([X, R])).flat) == {330, 370}
    assert cost_of(result) < 1.05 * closed_loop_cost(thermostat)


@pytest.mark.parametrize(("max_solves", "max_seconds"), [(48, 1e-9), (600, None)])
def test_max_solves_is_kept_and_no_state_is_solved_twice(max_solves, max_seconds):
    counted = Counted(law)
    distilled(oven(law=counted), max_solves=max_solves, max_bytes=50, max_seconds=max_seconds)
    assert max_solves / 2 < len(counted.calls) == len(set(counted.calls)) <= max_solves


def test_an_error_of_the_solver_carries_the_best_controller():
    sound = Counted(law)
    distilled(oven(law=sound), max_seconds=1e-9)

    def fails_last(x, r):
        if len(counted.calls) == len(sound.calls):
            raise RuntimeError("no licence")
        return law(x, r)

    counted = Counted(fails_last)
    with pytest.raises(RuntimeError, match="no licence") as stop:
        distilled(oven(law=counted), max_seconds=1e-9)
    assert isinstance(stop.value.result, PiecewiseAffineController)


def test_only_the_seed_decides_and_not_the_state_of_torch():
    state = torch.get_rng_state()
    usual = unreported(oven(law=None), max_seconds=1e-9).controller
    assert_array_equal(torch.get_rng_state(), state)
    torch.rand(1)
    with torch.inference_mode():
        again = unreported(oven(law=None), max_seconds=1e-9).controller
    assert again.to_c("law") == usual.to_c("law")


def test_the_largest_step_of_the_setpoint_stays_in_the_domain():
    """No sampled start is far from any setpoint, so none of their runs gets as fast as that step does."""
    cart = oven(
        law=lambda x, r: [r[0] - x[0] - 2 * x[1]],
        step=lambda x, u: [x[0] + 0.3 * x[1], x[1] + 0.3 * u[0]],
        cost=lambda x, u, r: (x[0] - r[0]) ** 2 + 2 * x[1] ** 2 + u[0] ** 2,
        **{"sample_min": [-0.1, -0.01], "sample_max": [0.1, 0.01], "reference_min": -1, "reference_max": 1},
        **{"x_max": None, "u_min": -5, "u_max": 5, "state_names": ["position", "speed"]},
    )
    loop, x = unreported(cart, max_bytes=200, max_seconds=1e-9).controller.start(), np.array([-0.95, 0])
    for _ in range(20):
        x += 0.3 * np.append(x[1], loop.step(x, [0.95]))
        assert loop.status == 0


def test_rules_and_plots_name_the_operating_point():
    controller = unreported(oven(x_op=350, u_op=355), max_seconds=1e-9).controller
    sentence = "Deviations from temperature = 350, jacket = 355"
    assert controller.to_rules().startswith(sentence)
    assert controller.plot_regions().get_title("left") == sentence


def test_a_cost_without_its_references_is_named():
    with pytest.raises(TypeError, match=r"called cost\(x, u, r\)"):
        oven(cost=lambda x, u: x[0] ** 2)
