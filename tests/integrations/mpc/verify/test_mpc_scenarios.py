"""The whole loop in its scenarios, on the model and on plants that differ from it."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.mpc import LinearMPC, check_controller, distill_mpc

# A heater around 50 degrees: a measured inlet temperature and an unmeasured loss disturb it.
HEATER = {
    "A": [[0.7]],
    "B": [[0.3]],
    "Q": 1,
    "R": 0.1,
    "horizon": 4,
    "sample_time": 2,
    "state_names": ["temperature"],
    "input_names": ["power"],
    "x_op": [50],
    "u_op": [10],
    "u_min": 0,
    "u_max": 20,
    "x_min": 44,
    "x_max": 56,
    "tracked_outputs": [0],
    "reference_min": 48,
    "reference_max": 52,
    "B_measured": [[0.1]],
    "measured_names": ["inlet"],
    "measured_op": [20],
    "measured_min": 18,
    "measured_max": 22,
    "B_unmeasured": [[0.2]],
    "unmeasured_min": -1,
    "unmeasured_max": 1,
}


@cache
def heater(offset_free=True, gain=0.3):
    return LinearMPC(**HEATER | {"offset_free": offset_free, "B": [[gain]]})


@cache
def distilled(offset_free=True):
    return distill_mpc(heater(offset_free), 0, effort=0.02, max_bytes=600, progress=False)


@cache
def on_weaker_plant():
    return check_controller(distilled().controller, heater(), 0, effort=0.01, plant=heater(gain=0.24))


def text_of(report):
    return " ".join(str(report).split())


def test_each_kind_of_change_has_a_scenario_and_leaves_no_offset():
    report = distilled().report
    assert list(report.scenarios) == [
        "setpoint steps",
        "changing setpoints",
        "measured disturbances",
        "unmeasured disturbances",
        "sensor noise",
    ]
    assert max(scenario.offset for scenario in report.scenarios.values()) < 1e-4
    assert str(report).startswith("Within tolerance. ")


def test_an_offset_that_exact_mpc_has_too_is_shown_and_not_blamed():
    """At rest x = 0.7 x + 0.3 u + 0.2 w with u = gain x, and some run ends with w at the end of its range."""
    report = distilled(offset_free=False).report
    gain = heater(False).solve([0.0, 0.0, 0.0]).gain[0, 0]
    offset = 0.2 / (0.3 - 0.3 * gain) / 4
    assert max(scenario.offset for scenario in report.scenarios.values()) == pytest.approx(offset, rel=1e-3)
    assert max(scenario.exact_offset for scenario in report.scenarios.values()) == pytest.approx(offset, rel=1e-3)
    assert "shares these faults with exact MPC" in text_of(report)
    assert report.meets_tolerance


def test_the_estimator_makes_up_for_another_plant():
    report = on_weaker_plant()
    assert report.meets_tolerance
    assert max(scenario.offset for scenario in report.scenarios.values()) < 1e-4
    assert "on the problem's model, not on the plant that was passed in" in text_of(report)


def test_a_function_gets_absolute_values_and_can_be_left_behind():
    def plant(x, u, measured, unmeasured):
        return 50 + 0.7 * (x - 50) + 0.24 * (u - 10) + 0.1 * (measured - 20) + 0.2 * unmeasured

    report = pickle.loads(pickle.dumps(check_controller(distilled().controller, heater(), 0, effort=0.01, plant=plant)))
    assert_allclose(list(report.scenarios.values()), list(on_weaker_plant().scenarios.values()), atol=1e-9)


def test_another_problem_is_run_with_the_controllers_own_estimator():
    report = check_controller(distilled().controller, heater(gain=0.24), 0, effort=0.01, max_excess_cost=1)
    assert report.meets_tolerance
    assert report.scenarios["setpoint steps"].excess_cost != pytest.approx(0, abs=1e-3)  # its model is wrong
    assert "the clipped LQR are designed for the problem that was passed in" in text_of(report)
    assert "on the model" not in text_of(report)


def test_an_offset_is_called_an_offset_and_does_not_hide_the_faults_of_exact_mpc():
    problem = heater(False, gain=0.24)
    report = check_controller(distilled(False).controller, problem, 0, effort=0.01, plant=problem)
    offset = max(scenario.exact_offset for scenario in report.scenarios.values())
    assert "offset of up to" in report.misses[0]
    assert "diverge" not in " ".join(report.misses)
    assert f"of its own, which only another design can mend: runs end up to {100 * offset:.3g} %" in text_of(report)
    assert "expect an excess cost" in text_of(report)
    assert "as plant=" not in text_of(report)  # that has been done


def test_the_step_response_is_in_the_plants_units():
    figure = distilled().report.plot_trajectories()
    temperature, power, inlet, _ = (axes for axes in figure.axes if axes.get_ylabel())
    assert [axes.get_ylabel() for axes in (temperature, power, inlet)] == ["temperature", "power", "inlet"]
    lines = {line.get_label(): line for line in temperature.lines}
    assert_allclose(lines["controller"].get_ydata()[[0, -1]], [50, 52], atol=0.05)
    assert_allclose(lines["setpoint"].get_ydata(), 52)
    assert_allclose(lines["bound"].get_ydata(), 56)
    assert lines["exact"].get_xdata()[1] == 2


@pytest.mark.parametrize(
    ("plant", "error", "message"),
    [
        (lambda x, u: x, TypeError, r"plant\(x, u, measured, unmeasured\)"),
        (lambda x, u, measured, unmeasured: np.zeros(2), ValueError, "plant must return 1 numbers"),
        ("plant.json", TypeError, "plant must be a LinearMPC or a function"),
        (LinearMPC([[0.7]], [[0.3]], 1, 1, 2), ValueError, r"B_measured must have the shape \(1, 1\)"),
    ],
)
def test_a_plant_that_does_not_fit_is_refused(plant, error, message):
    with pytest.raises(error, match=message):
        check_controller(distilled().controller, heater(), 0, effort=0.001, plant=plant)


def test_a_plant_that_neither_loop_controls_is_no_pass():
    report = check_controller(
        distilled().controller, heater(), 0, effort=0.001, plant=LinearMPC(**HEATER | {"A": [[9]]})
    )
    assert "exact MPC cannot control them either" in report.misses[0]
    temperature = {line.get_label(): line.get_ydata() for line in report.plot_trajectories().axes[0].lines}
    assert min(np.ptp(temperature["controller"]), np.ptp(temperature["exact"])) > 12  # wider than the bounds
