"""The proof that a shield keeps the plant within its bounds for ever, from its stored tables and the problem alone.

Call a state and an input *accepted* if the input is within its limits and the C finds that they keep all rows. The
shield's set holds the states at which the C ends with an accepted input. The proof is an induction:

1. An accepted pair keeps the constraints, and so does each next state that it can lead to.
2. At each of those next states the rows without inputs hold, and the rows of the first input leave it a value.
3. Wherever the rows of the inputs up to one hold, the rows of the next input leave that one a value.

By 2 and 3, clipping in turn ends with an accepted input again, whatever move it starts from. So the trees, the guard
and the sweeps play no part. Each statement is about all points of a polytope and is convex, so it is checked at the
vertices.

Rounding: the C's value of a row is within `error` of the true one. So accepted pairs truly keep the rows widened by
slack + error, and a value that keeps them narrowed by `error` lies in the interval that the C computes. The clipped
input is then truly within `error` of its rows, and the C sees it within twice that, which the slack must cover.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from ...controller.safeguards import Safeguards
from ...controller.shield import Shield
from ...polytopes import ACCURACY, Halfspaces, PolytopeError
from ...problem.formulation import Formulation
from ...problem.guard import safest_references
from ...problem.model import Constraints, Model
from .regions import ROOM, rounding

# The most by which a state that the controller is given, or an input that the plant is given, may be off: as a share
# of its largest size in the shield's set. It is 16 roundings, as an estimator's add up over some steps.
SIGNAL_ERROR = 2.0**-20
_OPERATING_POINT_ERROR = 2.0**-23  # and two roundings of the operating point, which the loop subtracts and adds
_UNDERFLOW = 1e-30  # far more than a sum loses if a chip flushes tiny products to 0
_MOST_DISTURBANCES = 6  # their box has two to this power corners

_CHUNK = 512  # points that are checked at a time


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
    """The part of a plant on which its constraints depend. A shield's polytope lies in its states.

    Its *variables* are v = [states, inputs], counted from the equilibrium of the safest references, in units of the
    half-widths. References are not among them, so what holds here holds for any sequence of setpoints.

    The next states are `step @ v + push`, for any push in the convex hull of `pushes`.
    The pushes are the unmeasured disturbances, or the estimated ones that stand for them in the model. They also give
    each measured disturbance a new value, anywhere within its range.

    Attributes:
        states: their indices in the augmented state.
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

        self._operating_point = np.abs(np.append(plant.augmented_operating_point[self._index], plant.u_op))

    def between(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> Halfspaces:
        """The finite sides of low ≤ rows @ [states, inputs] ≤ high, which is in the user's units."""
        at_centre = rows @ self.centre
        return Halfspaces.between(low - at_centre, rows * self.units, high - at_centre)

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
    """The indices of the measured disturbances in the augmented state, and those of the estimated ones."""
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


def flaw_of(safeguards: Safeguards, formulation: Formulation) -> str | None:
    """Why the shield's set is not proved to be invariant and within the constraints. None if it is proved."""
    shield = safeguards.shield
    assert shield is not None
    if not shield.in_turn:
        return "it only looks some steps ahead"
    try:
        subplant = Subplant(formulation)
        if shield.states != subplant.states:
            return "it does not read the states on which this plant's constraints depend"
        return _Induction(shield, safeguards, subplant, formulation).flaw()
    except PolytopeError as error:
        return f"its set cannot be checked: {error}"


class _Induction:
    def __init__(self, shield: Shield, safeguards: Safeguards, subplant: Subplant, formulation: Formulation) -> None:
        self.shield = shield
        self.subplant = subplant
        extent = _extent(shield, safeguards.u_bounds)
        self.error = subplant.row_errors(shield.rows, extent)

        model = formulation.model
        if safeguards.du_bounds is not None and (
            model.du_bounds is None or safeguards.previous_input != model.previous
        ):
            raise PolytopeError("the controller has rate limits that the problem lacks")
        limited = replace(model, u_bounds=safeguards.u_bounds, du_bounds=safeguards.du_bounds)
        signal_errors = subplant.signal_errors(extent)  # they also cover the rounding of a rate limit's sum
        low, high = shield.bounds

        widening = ROOM * shield.slack + self.error
        self.accepted = subplant.between(shield.rows, low - widening, high + widening)
        self.accepted = self.accepted.join(subplant.input_limits(limited, signal_errors))
        self.accepted = self.accepted.join(subplant.premises(limited, signal_errors))
        self.surely_found = subplant.between(shield.rows, low + self.error, high - self.error)
        self.surely_found = self.surely_found.join(subplant.input_limits(limited, -signal_errors))

    def flaw(self) -> str | None:
        subplant = self.subplant
        n = subplant.n_states
        if self.shield.slack < 2 * ROOM * self.error.max():
            return "its slack is less than float32 may round"

        pairs = self._accepted_vertices(n + subplant.n_inputs)
        if not _all_keep(pairs, subplant.mixed_bounds()):
            return "it accepts a move that passes a constraint"
        for push in subplant.pushes:
            next_states = pairs @ subplant.step.T + push
            if not _all_keep(next_states, subplant.state_bounds()):
                return "it accepts a move after which this plant passes a bound"
            if not (_all_keep(next_states, _ending_within(self.surely_found, n)) and self._leaves_a_value(next_states)):
                return "it accepts a move after which this plant may leave its set"
        for size in range(n + 1, n + subplant.n_inputs):
            if not self._leaves_a_value(self._accepted_vertices(size)):
                return "an input may be left without a value that keeps its rows"
        return None

    def _accepted_vertices(self, size: int) -> np.ndarray:
        """Of the rows in the first `size` variables, moved outward by more than qhull errs."""
        return _ending_within(self.accepted, size).vertices() * (1 + 2 * ACCURACY)

    def _leaves_a_value(self, points: np.ndarray) -> bool:
        """Whether at each of the points (points, size) the variable after them can keep the rows that end with it."""
        normals, limits = _ending_within(self.surely_found, points.shape[1] + 1)
        rows = Halfspaces(normals, limits).take(normals[:, -1] != 0)
        is_ceiling = rows.normals[:, -1] > 0
        for chunk in np.array_split(points, 1 + len(points) // _CHUNK):
            ends = (rows.limits - chunk @ rows.normals[:, :-1].T) / rows.normals[:, -1]
            floor = ends[:, ~is_ceiling].max(axis=1, initial=-np.inf)
            ceiling = ends[:, is_ceiling].min(axis=1, initial=np.inf)
            if not (floor <= ceiling).all():
                return False
        return True


def _extent(shield: Shield, u_bounds: np.ndarray) -> np.ndarray:
    """(variables,): the largest size of each in an accepted pair, from input bounds and from rows with one term."""
    low = np.append(np.full(len(shield.states), -np.inf), u_bounds[0])
    high = np.append(np.full(len(shield.states), np.inf), u_bounds[1])
    for row, bounds in zip(shield.rows, shield.bounds.T, strict=True):
        if np.count_nonzero(row) == 1:
            i = np.flatnonzero(row)[0]
            ends = (bounds + np.array([-shield.slack, shield.slack])) / row[i]
            low[i] = max(low[i], ends.min())
            high[i] = min(high[i], ends.max())
    extent = ROOM * np.maximum(np.abs(low), np.abs(high))
    if not np.isfinite(extent).all():
        raise PolytopeError("it is unbounded")
    return extent


def _ending_within(rows: Halfspaces, size: int) -> Halfspaces:
    """The rows that have only the first `size` variables, with those columns alone."""
    normals, limits = rows.take(np.count_nonzero(rows.normals[:, size:], axis=1) == 0)
    return Halfspaces(normals[:, :size], limits)


def _all_keep(points: np.ndarray, rows: Halfspaces) -> bool:
    return bool((points @ rows.normals.T <= rows.limits).all())
