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


def slow_ranges(formulation: Formulation) -> dict[int, np.ndarray]:
    """By index, the range (2,) of each slow state that has no bound itself, but moves a state that has.

    A shield that steered such a state would disturb the controller. So it takes it as given, like a disturbance.
    """
    model, frame = formulation.model, formulation.frame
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
        states: their indices in the augmented state. No proof can rest on an estimated disturbance, so none is there.
        centre, units: (variables,), in the user's units.
        is_given: (states,), which are taken to lie within their ranges: measured disturbances and slow states.
        given_reach: (variables,), how far those ranges reach from the centre. It is 0 for the others.
        state_bounds, mixed_bounds: the constraints on states alone, and those on the present state and the input.
    """

    def __init__(self, formulation: Formulation) -> None:
        model, plant = formulation.model, formulation.plant
        assert plant is not None
        measured = list(range(model.n_errors, model.n_errors + plant.B_measured.shape[1]))
        estimated = [model.n_errors + len(measured) + i for i in range(plant.B_estimated.shape[1])]
        self.model = model
        self.states = tuple(i for i in constrained_states(model) if i not in estimated)
        self._index = list(self.states)
        self.n_states, self.n_inputs = len(self.states), formulation.n_inputs
        if not self.states:
            raise PolytopeError("the constraints depend on no state")

        at_rest = model.steady @ safest_references(model)
        self.centre = np.append(at_rest[self._index], model.lqr @ at_rest)
        self.units = np.append(formulation.half_width[self._index], formulation.input_range / 2)

        ranges = slow_ranges(formulation) | {i: model.sample_box[:, i] for i in measured}
        self.is_given = np.isin(self.states, list(ranges))
        places = np.flatnonzero(self.is_given)
        self._given_box = np.array([ranges[self.states[place]] for place in places]).reshape(-1, 2).T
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
        self.given_reach = np.zeros(len(self.units))
        self.given_reach[places] = np.abs(self._given_box - self.centre[places]).max(axis=0) / self.units[places]
        self._is_slow = self.is_given & ~is_measured
        self.pushes = np.unique(pushes + step @ self.centre - self.centre[: self.n_states], axis=0) / state_units
        self._operating_point = np.abs(np.append(formulation.operating_point[self._index], plant.u_op))

        on_states = model.rows.take(model.rows.on_states_alone)
        self.state_bounds = _ending_within(self.halfspaces(on_states._replace(now=on_states.after)), self.n_states)
        self.mixed_bounds = self.halfspaces(model.rows.take(~model.rows.on_states_alone))

    def between(self, rows: np.ndarray, bounds: np.ndarray, margin: np.ndarray | float = 0) -> Halfspaces:
        """The finite sides of the bounds (2, rows) on rows @ [states, inputs], widened. All is in the user's units."""
        at_centre = rows @ self.centre
        return Halfspaces.between(bounds[0] - margin - at_centre, rows * self.units, bounds[1] + margin - at_centre)

    def halfspaces(self, constraints: Constraints, widening: np.ndarray | None = None) -> Halfspaces:
        """Of constraints on the present state and the input, as if each variable could be off by `widening`."""
        if np.delete(constraints.now, self._index, axis=1).any():
            raise PolytopeError("a constraint depends on an estimated disturbance")
        rows = np.hstack([constraints.now[:, self._index], constraints.input])
        return self.between(rows, constraints.bounds.T, 0 if widening is None else np.abs(rows) @ widening)

    def premises(self, limited: Model, widening: np.ndarray) -> Halfspaces:
        """What is taken for granted: given states within their range, and previous inputs within bounds."""
        box = np.full((2, len(self.units)), [[-np.inf], [np.inf]])
        box[:, np.flatnonzero(self.is_given)] = self._given_box
        widening = widening.copy()
        for j in range(self.n_inputs):
            if limited.du_bounds is not None and limited.previous + j in self.states:
                previous = self.states.index(limited.previous + j)
                box[:, previous] = limited.u_bounds[:, j]
                widening[previous] += widening[self.n_states + j]
        return self.between(np.eye(len(self.units)), box, widening)

    def slow_drift(self, reach: np.ndarray) -> np.ndarray:
        """(variables,), in the user's units: how far a step moves each slow state, from variables within `reach`."""
        change = self.step - np.eye(*self.step.shape)
        largest = np.abs(change) @ reach + np.abs(self.pushes).max(axis=0)
        return np.pad(np.where(self._is_slow, largest, 0), (0, self.n_inputs)) * self.units

    def signal_errors(self, extent: np.ndarray) -> np.ndarray:
        """(variables,): how far each may be off, if `extent` is its largest size. Both are in the user's units."""
        return np.asarray(SIGNAL_ERROR * extent + _OPERATING_POINT_ERROR * self._operating_point)

    def row_errors(self, rows: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """(rows,): how far the C's value of each row may be from the true one. All is in the user's units."""
        return np.asarray(np.abs(rows) @ (rounding(len(extent)) * extent + self.signal_errors(extent)) + _UNDERFLOW)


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
        return _flaw_in_induction(shield, safeguards, Subplant(formulation))
    except PolytopeError as error:
        return f"its set cannot be checked: {error}"


def _flaw_in_induction(shield: Shield, safeguards: Safeguards, subplant: Subplant) -> str | None:
    model, n = subplant.model, subplant.n_states
    if shield.states != subplant.states:
        return "it does not read the states on which this plant's constraints depend"
    extent = _extent(shield, safeguards.u_bounds)
    if safeguards.du_bounds is not None and (model.du_bounds is None or safeguards.previous_input != model.previous):
        raise PolytopeError("the controller has rate limits that the problem lacks")
    error = subplant.row_errors(shield.rows, extent)
    if shield.slack < 2 * ROOM * error.max():
        return "its slack is less than float32 may round"

    limited = replace(model, u_bounds=safeguards.u_bounds, du_bounds=safeguards.du_bounds)
    signal_errors = subplant.signal_errors(extent)  # they also cover the rounding of a rate limit's sum
    accepted = subplant.between(shield.rows, shield.bounds, ROOM * shield.slack + error)
    accepted = accepted.join(subplant.halfspaces(limited.input_rows(), signal_errors))
    accepted = accepted.join(subplant.premises(limited, signal_errors))
    surely_found = subplant.between(shield.rows, shield.bounds, -error)
    surely_found = surely_found.join(subplant.halfspaces(limited.input_rows(), -signal_errors))

    def accepted_vertices(size: int) -> np.ndarray:
        """Of the rows in the first `size` variables, moved outward by more than qhull errs."""
        return _ending_within(accepted, size).vertices() * (1 + 2 * ACCURACY)

    pairs = accepted_vertices(n + subplant.n_inputs)
    if not _all_keep(pairs, subplant.mixed_bounds):
        return "it accepts a move that passes a constraint"
    for push in subplant.pushes:
        next_states = pairs @ subplant.step.T + push
        if not _all_keep(next_states, subplant.state_bounds):
            return "it accepts a move after which this plant passes a bound"
        if not (_all_keep(next_states, _ending_within(surely_found, n)) and _leave_a_value(surely_found, next_states)):
            return "it accepts a move after which this plant may leave its set"
    if not all(_leave_a_value(surely_found, accepted_vertices(size)) for size in range(n + 1, n + subplant.n_inputs)):
        return "an input may be left without a value that keeps its rows"
    return None


def _leave_a_value(rows: Halfspaces, points: np.ndarray) -> bool:
    """Whether at each of the points (points, size) the variable after them can keep the rows that end with it."""
    rows = _ending_within(rows, points.shape[1] + 1)
    normals, limits = rows.take(rows.normals[:, -1] != 0)
    is_ceiling = normals[:, -1] > 0
    for chunk in np.array_split(points, 1 + len(points) // _CHUNK):
        ends = (limits - chunk @ normals[:, :-1].T) / normals[:, -1]
        floor = ends[:, ~is_ceiling].max(axis=1, initial=-np.inf)
        if not (floor <= ends[:, is_ceiling].min(axis=1, initial=np.inf)).all():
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
