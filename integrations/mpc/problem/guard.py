"""The guard: an ellipsoid around the equilibrium in which a controller is a linear law, such as the LQR.

It is a level set of a cost that falls with every step under that law, so the plant never leaves it. And it is small
enough for every constraint to hold inside.

The states that a guard does not bound are its *parameters*. They say where the plant rests. The references are
parameters, and so is a *slow state*: one that creeps to its steady value long after all that costs has settled, as an
aircraft's speed does under a pitch controller. The guard is then a cylinder along that slow mode.

The equilibrium may pass a constraint at some parameters. The guard is sized for a *core* of their range, at which it
does not. It is used beyond the core too, but nothing is proved there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr, schur, solve_discrete_lyapunov

from .model import Model

_MARGIN = 0.995  # of the largest admissible radius: room for float32
_FLOAT32_ERROR = 1e-5  # relative; well above the 6e-8 by which one number is rounded
_SUM_ERROR = 1e-6  # of the sizes of its terms: about the most by which float32 misses a sum of ten or so
_NEGLIGIBLE_OFFSET = 0.01  # of the radius
_SMALLEST_RADIUS = 1e-6  # of the radius that holds the whole sample box: less counts as no room at all

# A little weight on every state, also on those that cost nothing, makes the ellipsoid bounded. More of it makes the
# ellipsoid rounder. Which fits the constraints best depends on the problem, so each of these is tried.
_REGULARIZATIONS = (1e-3, 0.1, 10.0)

_SLOW = 0.99  # a mode that keeps more than this of itself in each step needs many hundred steps to settle
_SAME_RADIUS = 1e-6  # rounding splits a double eigenvalue by less
_NEARLY_FREE = 0.01  # of the plant states' mean cost in the sample box: the most that a slow state may cost
_HARDLY_MOVED = 0.1  # of a constraint's scale or a reference's half-width: the most that a slow state may add to it
_SLOW_MARGIN = 1.2  # times the range of a slow state, since it may swing past both its start and its steady value
_KEPT_SLACK = 0.05  # of a constraint's slack at the centre: so much is left for the guard at the edge of the core
_DOMAIN_ERROR = 1e-6  # relative, by which a stored domain may be wider than the range that it was made from


class Guard(NamedTuple):
    """u = gain @ x wherever |shape @ x| ≤ 1. Both are arrays, or both tensors."""

    gain: Any  # (inputs, states)
    shape: Any  # (states that are not parameters, states)

    def holds(self, x: Any) -> Any:
        """(...,): which of the states (..., states) are inside."""
        return ((x @ self.shape.T) ** 2).sum(-1) <= 1

    def is_close(self, other: "Guard | None", half_width: np.ndarray) -> bool:
        """Whether the two differ by no more than rounding to float32, on states of about this size."""
        if other is None or other.shape.shape != self.shape.shape:
            return False
        rows = np.vstack([self.gain, self.shape])
        other_rows = np.vstack([other.gain, other.shape])
        difference = np.abs(rows - other_rows) @ half_width
        return bool((difference <= _FLOAT32_ERROR * np.abs(rows) @ half_width).all())


def cost_to_go(model: Model, gain: np.ndarray, regularization: float = 0.0) -> np.ndarray:
    """(errors, errors): the matrix S for which u = gain @ x costs eᵀSe in all, from a state with the error e on.

    `regularization` adds this share of the states' mean weight to the weight of each.
    """
    n = model.n_errors
    state_and_input = np.vstack([np.eye(len(model.A)), gain])
    scale = model.extent[:n]  # the equation is solved in units in which the sample box has the size 1
    stage = (state_and_input.T @ model.stage @ state_and_input)[:n, :n] * scale * scale[:, None]
    closed_loop = (model.error_map @ (model.A + model.B @ gain))[:, :n] * scale / scale[:, None]
    mean_weight = np.trace(stage) / n or 1
    summed = solve_discrete_lyapunov(closed_loop.T, stage + regularization * mean_weight * np.eye(n))
    return (summed + summed.T) / 2 / scale / scale[:, None]


def room(model: Model, gain: np.ndarray, shape: np.ndarray, input_error: np.ndarray) -> float:
    """The largest |shape @ x| up to which u = gain @ x keeps every constraint.

    That holds for every reference in the sample box, and even if u is off by `input_error`, (inputs,).
    """
    n = model.n_errors
    rows = model.all_rows()
    on_states = rows.take(rows.on_states_alone)  # these must hold at x too, and not only at x⁺
    rows = rows.join(on_states._replace(now=on_states.after, after=np.zeros_like(on_states.after)))
    on_x, on_u = model.on_step(rows)
    slack = model.slack_at_rest(rows, gain, model.reference_box) - np.abs(on_u) @ input_error
    on_error = (on_x + on_u @ gain)[:, :n]
    change_per_radius = np.linalg.norm(on_error @ np.linalg.inv(shape[:, :n]), axis=1)
    return float((slack / change_per_radius.clip(1e-100)).min(initial=np.inf))


def _largest_shape(model: Model, gain: np.ndarray, regularization: float) -> np.ndarray | None:
    """The shape of the largest level set of this cost to go that keeps the constraints, up to the sample box."""
    shape = np.linalg.cholesky(cost_to_go(model, gain, regularization)).T @ model.error_map
    whole_box = np.linalg.norm(np.abs(shape) @ np.abs(model.sample_box).max(axis=0))
    admissible = room(model, gain, shape, input_error=np.zeros(len(gain)))
    radius = min(_MARGIN * admissible, whole_box)
    return shape / radius if radius > _SMALLEST_RADIUS * whole_box else None


def _rank(model: Model, gain: np.ndarray, shape: np.ndarray) -> tuple[float, float]:
    """The largest shape comes first, among those in which rounding leaves a negligible offset.

    That is about the share of the radius at which a step draws the state inward no more than float32 may push it out.
    """
    n = model.n_errors
    step = (shape @ (model.A + model.B @ gain))[:, :n] @ np.linalg.inv(shape[:, :n])
    inward = max(1 - float(np.linalg.norm(step, 2)), np.finfo(float).eps)
    input_error = _SUM_ERROR * np.abs(gain) @ np.abs(model.steady) @ model.extent[n:]
    offset = float(np.linalg.norm(np.abs(shape @ model.B) @ input_error)) / inward
    return max(offset, _NEGLIGIBLE_OFFSET), float(np.log(shape.diagonal()).sum())  # a shape is triangular


@dataclass(frozen=True)
class Frame:
    """Which states a guard bounds, and for which values of the others it keeps the constraints."""

    model: Model
    slow: np.ndarray  # the indices of the slow states
    rest: np.ndarray  # (states, parameters): where the plant rests for a unit of each. The slow states come first
    core: np.ndarray  # (2, parameters): the values for which the guard is sized
    share: float = 1.0  # the width of the core over that of the parameters' range
    slow_rate: float = 0.0  # the most of a slow mode that one step leaves

    @property
    def parameters(self) -> np.ndarray:
        """Their indices among the states."""
        return np.append(self.slow, np.arange(self.model.n_errors, len(self.model.A)))

    @property
    def bounded(self) -> np.ndarray:
        """The indices of the other states."""
        return np.setdiff1d(np.arange(self.model.n_errors), self.slow)

    @cached_property
    def order(self) -> np.ndarray:
        """The states' indices, with the parameters last."""
        return np.append(self.bounded, self.parameters)

    def reordered(self, model: Model) -> Model:
        """The model with its states in `order`, the parameters as its references, and the core as their range.

        `largest_guard`, `room` and the proof of stability take this one. Its rate limits are among its rows.
        """
        order = self.order
        with_inputs = np.append(order, np.arange(len(order), len(model.stage)))
        rows = model.all_rows()
        return replace(
            model,
            A=model.A[np.ix_(order, order)],
            B=model.B[order],
            stage=model.stage[np.ix_(with_inputs, with_inputs)],
            terminal=model.terminal[np.ix_(order, order)],
            lqr=model.lqr[:, order],
            rows=rows._replace(now=rows.now[:, order], after=rows.after[:, order]),
            sample_box=np.hstack([model.sample_box[:, self.bounded], self.core]),
            state_names=tuple(model.state_names[i] for i in order),
            steady=self.rest[order],
            du_bounds=None,
            previous=0,
        )

    def largest_guard(self, gain: np.ndarray) -> Guard | None:
        """The guard of a stabilising gain, as large as the constraints allow in the core; None if there is no room."""
        model, ordered = self.reordered(self.model), gain[:, self.order]
        candidates = (_largest_shape(model, ordered, regularization) for regularization in _REGULARIZATIONS)
        best = min((s for s in candidates if s is not None), key=partial(_rank, model, ordered), default=None)
        return None if best is None else Guard(gain, best[:, np.argsort(self.order)])

    def errors(self, x: np.ndarray) -> np.ndarray:
        """(rows, bounded states): how far the states (rows, states) are from where their parameters let them rest."""
        return (x - x[:, self.parameters] @ self.rest.T)[:, self.bounded]

    def in_core(self, x: np.ndarray) -> np.ndarray:
        """(rows,): which of the states (rows, states) have their parameters in the core, up to float32's rounding."""
        low, high = self.core
        error = _DOMAIN_ERROR * np.abs(self.core).max(axis=0)
        values = x[:, self.parameters]
        return np.asarray(((values >= low - error) & (values <= high + error)).all(axis=1))

    def covers(self, domain: np.ndarray) -> bool:
        """Whether the core holds all references of the sample box, and the slow states of `domain`, (2, states)."""
        box = self.model.sample_box.copy()
        box[:, self.slow] = domain[:, self.slow]
        return bool(self.in_core(box).all())

    def with_slow_range(self, box: np.ndarray) -> np.ndarray:
        """The box (2, states), widened to hold all values that the slow states take on their way to rest."""
        own = self.slow[self.slow < self.model.n_plant_states]  # a previous input never leaves its bounds
        low, high = _slow_range(self.model, own)
        widened = box.copy()
        widened[:, own] = np.minimum(box[0, own], low), np.maximum(box[1, own], high)
        return widened


def plain_frame(model: Model) -> Frame:
    """The frame in which only the references are parameters."""
    frame = Frame(model, slow=np.zeros(0, int), rest=model.steady, core=model.reference_box)
    return _narrowed_to_core(frame, model.lqr) if model.has_references else frame


def frame_of(model: Model, gain: np.ndarray, tracked: np.ndarray) -> Frame:
    """The frame for u = gain @ x, with as many slow states as hardly matter. `tracked` is as in `Plant`."""
    for frame in _frames_with_slow_states(model, gain):
        if _slow_states_hardly_matter(frame, gain, tracked):
            narrowed = _narrowed_to_core(frame, gain)
            if narrowed.share == 1 or model.has_references:
                return narrowed
    return plain_frame(model)


def safest_references(model: Model) -> np.ndarray:
    """(references,): the middle of their range, or its point nearest to 0 if the equilibrium there has more room."""
    candidates = [model.reference_box.mean(axis=0), np.clip(0, *model.reference_box)]
    return max(candidates, key=lambda references: relative_slack(model, references).min(initial=np.inf))


def relative_slack(model: Model, references: np.ndarray) -> np.ndarray:
    """`Model.slack_at_rest` of all rows at these references, over each row's scale."""
    rows = model.all_rows()
    return np.asarray(model.slack_at_rest(rows, model.lqr, references) / model.scales(rows))


def _narrowed_to_core(frame: Frame, gain: np.ndarray) -> Frame:
    """Shrink the parameters' range toward the safest references, until every constraint keeps some slack."""
    center = (frame.model.steady @ safest_references(frame.model))[frame.parameters]
    model = frame.reordered(frame.model)
    at_worst, at_center = (model.slack_at_rest(model.rows, gain[:, frame.order], at) for at in (frame.core, center))

    # The worst slack is concave in the share, so it is at least what the straight line between these two says.
    too_tight = (at_center > 0) & (at_worst < _KEPT_SLACK * at_center)
    if not too_tight.any():
        return frame
    share = float(((1 - _KEPT_SLACK) * at_center[too_tight] / (at_center - at_worst)[too_tight]).min())
    return replace(frame, core=center + share * (frame.core - center), share=share)


def _frames_with_slow_states(model: Model, gain: np.ndarray) -> Iterator[Frame]:
    """First with all slow modes of the closed loop, and then with ever fewer of the slowest."""
    n = model.n_errors
    scale = model.half_width[:n]
    closed_loop = (model.A + model.B @ gain)[:n, :n] * scale / scale[:, None]
    radii = np.sort(np.abs(np.linalg.eigvals(closed_loop)))
    if radii[-1] >= 1:  # no state ever arrives
        return
    for radius in radii[radii > _SLOW]:
        # Scaled so, the modes that are at least this slow lie outside the unit circle, which "ouc" sorts first.
        _, vectors, n_slow = schur(closed_loop / (radius - _SAME_RADIUS), sort="ouc")
        if n_slow == n:  # the guard would bound nothing
            continue

        # The first Schur vectors span the slow modes. The states that they move most serve as their coordinates.
        modes = vectors[:, :n_slow]
        slow = np.sort(qr(modes.T, pivoting=True)[2][:n_slow]).astype(int)
        along = np.zeros((len(model.A), n_slow))
        along[:n] = modes @ np.linalg.inv(modes[slow]) * scale[:, None] / scale[slow]
        along[slow] = np.eye(n_slow)  # exactly
        yield Frame(
            model,
            slow,
            rest=np.hstack([along, model.steady - along @ model.steady[slow]]),
            core=np.hstack([_slow_range(model, slow), model.reference_box]),
            slow_rate=float(radii[-1]),
        )


def _slow_range(model: Model, slow: np.ndarray) -> np.ndarray:
    """(2, slow states): around their starts in the sample box, and their steady values at all references."""
    steady_center = model.steady[slow] @ model.reference_box.mean(axis=0)
    steady_spread = np.abs(model.steady[slow]) @ np.ptp(model.reference_box, axis=0) / 2
    values = np.vstack([model.sample_box[:, slow], steady_center - steady_spread, steady_center + steady_spread])
    center = (values.min(axis=0) + values.max(axis=0)) / 2
    half_width = _SLOW_MARGIN * np.ptp(values, axis=0) / 2
    return np.stack([center - half_width, center + half_width])


def _slow_states_hardly_matter(frame: Frame, gain: np.ndarray, tracked: np.ndarray) -> bool:
    """Whether, over their whole range, they cost next to nothing and hardly move what is bounded or tracked."""
    model = frame.model
    n_slow = len(frame.slow)
    own = model.n_plant_states
    states = frame.rest[:, :n_slow] * np.ptp(frame.core[:, :n_slow], axis=0) / 2  # (states, slow states)
    with_inputs = np.vstack([states, gain @ states])

    # The inputs that make up for a slow state may cost. They are no reason to wait for it.
    cost = np.trace(states[:own].T @ model.stage[:own, :own] @ states[:own])
    mean_cost = model.stage.diagonal()[:own] @ model.half_width[:own] ** 2 / 3  # of a uniform draw
    on_rows = np.abs(np.hstack(model.on_step(model.rows)) @ with_inputs).sum(axis=1)
    on_tracked = np.abs(tracked @ states[:own]).sum(axis=1)
    reference_scales = model.half_width[len(model.A) - len(tracked) :]
    return bool(
        cost < _NEARLY_FREE * mean_cost
        and (on_rows < _HARDLY_MOVED * model.scales(model.rows)).all()
        and (on_tracked < _HARDLY_MOVED * reference_scales).all()
    )
