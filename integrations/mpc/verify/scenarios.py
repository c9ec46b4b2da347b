"""What happens to a loop in its runs: where it starts, and its setpoints, disturbances and sensor noise.

A run has an eventful part, which is drawn here. After it the last values hold and the noise ends, so that the loop can
settle and show its offset.
"""

from typing import NamedTuple

import numpy as np

from ..problem.formulation import Formulation, uniform
from ..problem.plant import Plant

_NOISE = 0.001  # of a sensor's half-width in the sample box: its noise, unless the problem states that

_PACES = 4  # the length of the eventful part
_HOLDS = (0.2, 2)  # in paces: a value is held for a time between these, so some changes come in mid-motion
_BEYOND = 0.125  # of a range: values are drawn so far beyond each end and clipped, since the ends are the hardest
_START_SHARE = 0.5  # of a feasible state: on the edge of the feasible set, luck would decide what noise does


class _Kind(NamedTuple):
    """What changes in a scenario. A setpoint that does not keep changing makes one step at the start."""

    setpoints: bool = False
    measured: bool = False
    unmeasured: bool = False
    noise: bool = False


class Scenarios(NamedTuple):
    """The runs of all scenarios, side by side. Values are absolute, but for `unmeasured` and `noise`.

    Attributes:
        runs: by the name of each scenario, the indices of its runs.
        x0, u0: (runs, size), the plant's first state and the input before it.
        reference, measured, unmeasured, noise: (steps, runs, size).
    """

    runs: dict[str, np.ndarray]
    x0: np.ndarray
    u0: np.ndarray
    reference: np.ndarray
    measured: np.ndarray
    unmeasured: np.ndarray
    noise: np.ndarray

    def take(self, which: np.ndarray) -> "Scenarios":
        """These runs, without the names of their scenarios."""
        return Scenarios({}, *(values[..., which, :] for values in self[1:]))

    def toward(self, other: "Scenarios", shares: np.ndarray) -> "Scenarios":
        """Each run, moved by its share (runs,) of the way to the other's. So all values stay within their ranges."""
        pairs = zip(self[1:], other[1:], strict=True)
        return Scenarios({}, *(own + shares[:, None] * (theirs - own) for own, theirs in pairs))


def has_events(plant: Plant | None) -> bool:
    """Whether there are setpoints or disturbances. Without, a loop only returns from its initial state."""
    if plant is None:
        return False
    return bool(plant.reference_box.size or plant.measured_box.size or plant.unmeasured_box.size)


def sensor_noise(formulation: Formulation, plant: Plant) -> np.ndarray:
    """(sensors,): the standard deviations in the scenario with noise."""
    if plant.sensor_noise is not None:
        return plant.sensor_noise
    return _NOISE * np.abs(plant.sensors) @ formulation.half_width[: len(plant.A)]


def draw_scenarios(
    formulation: Formulation, feasible: np.ndarray, count: int, pace: int, rng: np.random.Generator
) -> Scenarios:
    """`count` runs of each scenario that the problem has.

    Args:
        feasible: (rows, states), longer states at which the MPC is feasible.
        pace: about the number of steps in which the loop answers a change.
    """
    plant = formulation.plant
    assert plant is not None
    kinds = _kinds(plant)
    changes = dict(zip(_Kind._fields, np.repeat(list(kinds.values()), count, axis=0).T, strict=True))  # each (runs,)
    n_runs = count * len(kinds)
    steps = _PACES * pace

    def while_changing(box: np.ndarray, which: np.ndarray) -> np.ndarray:
        return np.where(which[:, None], _held_values(box, steps, n_runs, pace, rng), 0)

    reference = _held_values(plant.reference_box, steps, n_runs, pace, rng)
    reference = np.where(changes["setpoints"][:, None], reference, reference[0])
    reference[:, 0] = plant.reference_box[1]  # the first run is the step response that a plot shows

    noise = sensor_noise(formulation, plant) * rng.normal(size=(steps, n_runs, len(plant.sensors)))
    x0, u0 = _starts(formulation, plant, feasible, n_runs, rng)
    return Scenarios(
        runs=dict(zip(kinds, np.arange(n_runs).reshape(-1, count), strict=True)),
        x0=plant.x_op + x0,
        u0=plant.u_op + u0,
        reference=plant.tracked @ plant.x_op + reference,
        measured=plant.measured_op + while_changing(plant.measured_box, changes["measured"]),
        unmeasured=while_changing(plant.unmeasured_box, changes["unmeasured"]),
        noise=np.where(changes["noise"][:, None], noise, 0),
    )


def _kinds(plant: Plant) -> dict[str, _Kind]:
    kinds = {}
    if plant.reference_box.size:
        kinds["setpoint steps"] = _Kind()
        kinds["changing setpoints"] = _Kind(setpoints=True)
    else:
        kinds["return to rest"] = _Kind()
    if plant.measured_box.size:
        kinds["measured disturbances"] = _Kind(measured=True)
    if plant.unmeasured_box.size:
        kinds["unmeasured disturbances"] = _Kind(unmeasured=True)
    kinds["sensor noise"] = _Kind(setpoints=True, measured=True, unmeasured=True, noise=True)
    return kinds


def _held_values(box: np.ndarray, steps: int, n_runs: int, pace: int, rng: np.random.Generator) -> np.ndarray:
    """(steps, runs, size): random values in the `box`. Each run changes them at a regular interval of its own."""
    shortest, longest = np.log(_HOLDS)
    holds = np.round(pace * np.exp(rng.uniform(shortest, longest, n_runs))).astype(int)
    change = np.arange(steps)[:, None] // holds  # (steps, runs): how many have come before
    n_values = change.max() + 1
    wider = box + _BEYOND * np.ptp(box, axis=0) * [[-1], [1]]
    values = uniform(wider, n_values * n_runs, rng).clip(*box).reshape(n_values, n_runs, box.shape[1])
    return values[change, np.arange(n_runs)]


def _starts(
    formulation: Formulation, plant: Plant, feasible: np.ndarray, n_runs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """States and previous inputs, as deviations.

    With setpoints, runs start at rest: every other one at the operating point, and the rest at some earlier setpoint.
    """
    model = formulation.model
    n_states, n_inputs = plant.B.shape
    n_references = len(plant.tracked)
    if n_references:
        earlier = uniform(plant.reference_box, n_runs, rng)
        earlier[::2] = 0
        at_rest = earlier @ model.steady[:, -n_references:].T
        return at_rest[:, :n_states], at_rest @ model.lqr.T

    starts = _START_SHARE * feasible[rng.integers(len(feasible), size=n_runs)]
    previous = starts[:, n_states : n_states + n_inputs] if plant.has_previous_input else np.zeros((n_runs, n_inputs))
    return starts[:, :n_states], previous
