"""The part of a plant on which its constraints depend. A shield's polytope lies in its states.

Its *variables* are v = [states, inputs], counted from the equilibrium of the safest references, in units of the
half-widths. References are not among them, so what holds here holds for any sequence of setpoints.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..problem.formulation import Formulation
from ..problem.frame import safest_references
from ..problem.model import Constraints, Model
from .regions import rounding
from .vertices import PolytopeError

# The most by which a state that the controller is given, or an input that the plant is given, may be off: as a share
# of its largest size in the shield's set. It is 16 roundings, as an estimator's add up over some steps.
SIGNAL_ERROR = 2.0**-20
_OPERATING_POINT_ERROR = 2.0**-23  # and two roundings of the operating point, which the loop subtracts and adds
_UNDERFLOW = 1e-30  # far more than a sum loses if a chip flushes tiny products to 0
_MOST_DISTURBANCES = 6  # their box has two to this power corners


class Halfspaces(NamedTuple):
    """normals @ v ≤ limits."""

    normals: np.ndarray
    limits: np.ndarray

    def take(self, which: np.ndarray) -> "Halfspaces":
        return Halfspaces(self.normals[which], self.limits[which])

    def join(self, other: "Halfspaces") -> "Halfspaces":
        return Halfspaces(np.vstack([self.normals, other.normals]), np.append(self.limits, other.limits))


def constrained_states(model: Model) -> tuple[int, ...]:
    """The states that a constraint or a rate limit reads, and all that ever move those."""
    rows = model.all_rows()
    reached = rows.now.any(axis=0) | rows.after.any(axis=0)
    for _ in model.A:
        reached = reached | model.A[reached].any(axis=0)
    return tuple(np.flatnonzero(reached).tolist())


def known_states(formulation: Formulation) -> tuple[int, ...]:
    """The constrained states without the estimated disturbances, on whose truth a proof cannot rest."""
    estimated = _disturbance_states(formulation)[1]
    return tuple(i for i in constrained_states(formulation.model) if i not in estimated)


def slow_ranges(formulation: Formulation) -> dict[int, np.ndarray]:
    """By index, the range (2,) of each slow state that has no bound itself, but moves a state that has.

    A shield that steered such a state would disturb the controller. So it takes it as given, like a disturbance.
    """
    model = formulation.model
    frame = formulation.frame
    is_bounded = np.asarray(model.rows.after.any(axis=0))
    box = frame.with_slow_range(model.sample_box)
    slow = [i for i in frame.slow.tolist() if i < model.n_plant_states and not is_bounded[i]]
    return {i: box[:, i] for i in slow if i in constrained_states(model)}


class Subplant:
    """The next states are `step @ v + push`, for any push in the convex hull of `pushes`.

    The pushes are the unmeasured disturbances, or the estimated ones that stand for them in the model. They also give
    each measured disturbance a new value, anywhere within its range.

    Attributes:
        states: their indices in the longer state.
        centre, units: (variables,), in the user's units.
        is_given: (states,), which are taken to lie within their ranges: measured disturbances and slow states.
    """

    def __init__(self, formulation: Formulation) -> None:
        model = formulation.model
        plant = formulation.plant
        assert plant is not None
        self.states = known_states(formulation)
        self._model = model
        self._index = list(self.states)
        self.n_states = len(self.states)
        self.n_inputs = formulation.n_inputs
        if not self.states:
            raise PolytopeError("the constraints depend on no state")

        at_rest = model.steady @ safest_references(model)
        self.centre = np.append(at_rest[self._index], model.lqr @ at_rest)
        self.units = np.append(formulation.half_width[self._index], formulation.input_range / 2)

        measured, estimated = _disturbance_states(formulation)
        ranges = slow_ranges(formulation) | {i: model.sample_box[:, i] for i in measured}
        given = [i for i in self.states if i in ranges]
        self.is_given = np.isin(self.states, given)
        self._given_box = np.array([ranges[i] for i in given]).reshape(-1, 2).T
        step = np.hstack([model.A[np.ix_(self._index, self._index)], model.B[self._index]])
        is_measured = np.isin(self.states, measured)
        step[is_measured] = 0
        state_units = self.units[: self.n_states]
        self.step = step * self.units / state_units[:, None]

        unmeasured = np.pad(plant.B_unmeasured, ((0, len(model.A) - len(plant.A)), (0, 0)))
        unknown = [_corners(plant.unmeasured_box) @ unmeasured.T]
        if estimated:
            unknown.append(_corners(model.sample_box[:, estimated]) @ model.A[:, estimated].T)
        renewed = _corners(self._given_box[:, is_measured[self.is_given]]) @ np.eye(self.n_states)[is_measured]
        pushes = np.vstack([np.vstack(unknown)[:, self._index] + values for values in renewed])
        self._is_slow = self.is_given & ~is_measured
        self.pushes = np.unique(pushes + step @ self.centre - self.centre[: self.n_states], axis=0) / state_units

        self._operating_point = np.abs(np.append(plant.longer_operating_point[self._index], plant.u_op))

    def between(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> Halfspaces:
        """The finite sides of low ≤ rows @ [states, inputs] ≤ high, which is in the user's units."""
        at_centre = rows @ self.centre
        both = Halfspaces(np.vstack([rows, -rows]) * self.units, np.append(high - at_centre, at_centre - low))
        return both.take(np.isfinite(both.limits))

    def state_bounds(self) -> Halfspaces:
        """The constraints on states alone. Their normals have no columns for the inputs."""
        constraints = self._model.rows.take(self._model.rows.on_states_alone)
        rows = self._on_variables(constraints._replace(now=constraints.after))
        normals, limits = self.between(rows, *constraints.bounds.T)
        return Halfspaces(normals[:, : self.n_states], limits)

    def mixed_bounds(self) -> Halfspaces:
        """The constraints on the present state and the input."""
        constraints = self._model.rows.take(~self._model.rows.on_states_alone)
        return self.between(self._on_variables(constraints), *constraints.bounds.T)

    def input_limits(self, limited: Model, widening: np.ndarray) -> Halfspaces:
        """The input bounds and rate limits of `limited`, as if each variable could be off by `widening`."""
        constraints = limited.input_rows()
        return self._widened(self._on_variables(constraints), constraints.bounds.T, widening)

    def premises(self, limited: Model, widening: np.ndarray) -> Halfspaces:
        """What is taken for granted: given states within their range, and previous inputs within bounds."""
        box = np.full((2, len(self.units)), [[-np.inf], [np.inf]])
        box[:, np.flatnonzero(self.is_given)] = self._given_box
        widening = widening.copy()
        if limited.du_bounds is not None:
            for j in range(self.n_inputs):
                if limited.previous + j in self.states:
                    previous = self.states.index(limited.previous + j)
                    box[:, previous] = limited.u_bounds[:, j]
                    widening[previous] += widening[self.n_states + j]
        return self._widened(np.eye(len(self.units)), box, widening)

    def slow_drift(self, reach: np.ndarray) -> np.ndarray:
        """(variables,), in the user's units: how far a step moves each slow state, from variables within `reach`."""
        change = self.step - np.eye(*self.step.shape)
        largest = np.abs(change) @ reach + np.abs(self.pushes).max(axis=0)
        return np.pad(np.where(self._is_slow, largest, 0), (0, self.n_inputs)) * self.units

    def given_reach(self) -> np.ndarray:
        """(variables,): how far each given state's range reaches from the centre. It is 0 for the others."""
        given = np.flatnonzero(self.is_given)
        reach = np.zeros(len(self.units))
        reach[given] = np.abs(self._given_box - self.centre[given]).max(axis=0) / self.units[given]
        return reach

    def signal_errors(self, extent: np.ndarray) -> np.ndarray:
        """(variables,): how far each may be off, if `extent` is its largest size. Both are in the user's units."""
        return np.asarray(SIGNAL_ERROR * extent + _OPERATING_POINT_ERROR * self._operating_point)

    def row_errors(self, rows: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """(rows,): how far the C's value of each row may be from the true one. All is in the user's units."""
        return np.asarray(np.abs(rows) @ (rounding(len(extent)) * extent + self.signal_errors(extent)) + _UNDERFLOW)

    def _on_variables(self, constraints: Constraints) -> np.ndarray:
        if np.delete(constraints.now, self._index, axis=1).any():
            raise PolytopeError("a constraint depends on an estimated disturbance")
        return np.hstack([constraints.now[:, self._index], constraints.input])

    def _widened(self, rows: np.ndarray, bounds: np.ndarray, widening: np.ndarray) -> Halfspaces:
        margin = np.abs(rows) @ widening
        return self.between(rows, bounds[0] - margin, bounds[1] + margin)


def _disturbance_states(formulation: Formulation) -> tuple[list[int], list[int]]:
    """The indices of the measured disturbances in the longer state, and those of the estimated ones."""
    plant = formulation.plant
    assert plant is not None
    first = formulation.model.n_errors
    middle = first + plant.B_measured.shape[1]
    return list(range(first, middle)), list(range(middle, middle + plant.B_estimated.shape[1]))


def _corners(box: np.ndarray) -> np.ndarray:
    """(corners, size). A box of size 0 has one."""
    if box.shape[1] > _MOST_DISTURBANCES or not np.isfinite(box).all():
        raise PolytopeError("the disturbances are too many, or have no bounds")
    return np.array(list(product(*box.T)))
