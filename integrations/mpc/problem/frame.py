"""The frame of a guard: which states it bounds, and for which values of the others it keeps the constraints.

The states that a guard does not bound are its *parameters*. They say where the plant rests. The references are
parameters, and so is a *slow state*: one that creeps to its steady value long after all that costs has settled, as an
aircraft's speed does under a pitch controller. The guard is then a cylinder along that slow mode.

The equilibrium may pass a constraint at some parameters. The guard is sized for a *core* of their range, at which it
does not. It is used beyond the core too, but nothing is proved there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import qr, schur

from .guard import Guard, largest_guard
from .model import Model

_SLOW = 0.99  # a mode that keeps more than this of itself in each step needs many hundred steps to settle
_SAME_RADIUS = 1e-6  # rounding splits a double eigenvalue by less
_NEARLY_FREE = 0.01  # of the plant states' mean cost in the sample box: the most that a slow state may cost
_HARDLY_MOVED = 0.1  # of a constraint's scale or a reference's half-width: the most that a slow state may add to it
_SLOW_MARGIN = 1.2  # times the range of a slow state, since it may swing past both its start and its steady value
_KEPT_SLACK = 0.05  # of a constraint's slack at the centre: so much is left for the guard at the edge of the core
_FLOAT32_ERROR = 1e-6  # relative, by which a stored domain may be wider than the range that it was made from


@dataclass(frozen=True)
class Frame:
    """
    Attributes:
        model: the problem's.
        slow: the indices of the slow states.
        rest: (states, parameters): where the plant rests for a unit of each. The slow states come first.
        core: (2, parameters): the values for which the guard is sized.
        share: the width of the core over that of the parameters' range.
        slow_rate: the most of a slow mode that one step leaves; 0 if there is none.
    """

    model: Model
    slow: np.ndarray
    rest: np.ndarray
    core: np.ndarray
    share: float = 1.0
    slow_rate: float = 0.0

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

        The functions of `guard.py` and `contraction.py` take this one. Its rate limits are among its rows.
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
        """The guard of this gain, as large as the constraints allow in the core; None if they leave no room."""
        guard = largest_guard(self.reordered(self.model), gain[:, self.order])
        return None if guard is None else Guard(gain, guard.shape[:, np.argsort(self.order)])

    def errors(self, x: np.ndarray) -> np.ndarray:
        """(rows, bounded states): how far the states (rows, states) are from where their parameters let them rest."""
        return (x - x[:, self.parameters] @ self.rest.T)[:, self.bounded]

    def in_core(self, x: np.ndarray) -> np.ndarray:
        """(rows,): which of the states (rows, states) have their parameters in the core, up to float32's rounding."""
        low, high = self.core
        error = _FLOAT32_ERROR * np.abs(self.core).max(axis=0)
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
    frame = Frame(model, slow=np.zeros(0, int), rest=model.steady, core=model.sample_box[:, model.n_errors :])
    return frame if model.rests_at_every_reference else _narrowed_to_core(frame, model.lqr)


def frame_of(model: Model, gain: np.ndarray, tracked: np.ndarray) -> Frame:
    """The frame for u = gain @ x, with as many slow states as hardly matter. `tracked` is as in `Plant`."""
    for frame in _frames_with_slow_states(model, gain):
        if _slow_states_hardly_matter(frame, gain, tracked):
            narrowed = _narrowed_to_core(frame, gain)
            if narrowed.share == 1 or not model.rests_at_every_reference:
                return narrowed
    return plain_frame(model)


def safest_references(model: Model) -> np.ndarray:
    """(references,): the middle of their range, or its point nearest to 0 if the equilibrium there has more room."""
    box = model.sample_box[:, model.n_errors :]
    candidates = np.stack([box.mean(axis=0), np.clip(0, *box)])
    least_slack = [relative_slack(model, np.stack([point, point])).min(initial=np.inf) for point in candidates]
    return np.asarray(candidates[np.argmax(least_slack)])


def relative_slack(model: Model, reference_box: np.ndarray) -> np.ndarray:
    """`Model.slack_at_rest` of all rows, for the references in this box, over each row's scale."""
    rows = model.all_rows()
    scales = rows.scales(model.extent, model.half_width, model.units.input)
    return np.asarray(_with_references_in(model, reference_box).slack_at_rest(rows, model.lqr) / scales)


def _with_references_in(model: Model, box: np.ndarray) -> Model:
    return replace(model, sample_box=np.hstack([model.sample_box[:, : model.n_errors], box]))


def _narrowed_to_core(frame: Frame, gain: np.ndarray) -> Frame:
    """Shrink the parameters' range toward the safest references, until every constraint keeps some slack."""
    center = (frame.model.steady @ safest_references(frame.model))[frame.parameters]
    model = frame.reordered(frame.model)
    gain = gain[:, frame.order]
    at_worst = model.slack_at_rest(model.rows, gain)
    at_center = _with_references_in(model, np.stack([center, center])).slack_at_rest(model.rows, gain)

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
            core=np.hstack([_slow_range(model, slow), model.sample_box[:, n:]]),
            slow_rate=float(radii[-1]),
        )


def _slow_range(model: Model, slow: np.ndarray) -> np.ndarray:
    """(2, slow states): around their starts in the sample box, and their steady values at all references."""
    references = model.sample_box[:, model.n_errors :]
    steady_center = model.steady[slow] @ references.mean(axis=0)
    steady_spread = np.abs(model.steady[slow]) @ np.ptp(references, axis=0) / 2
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
    row_scales = model.rows.scales(model.extent, model.half_width, model.units.input)
    on_tracked = np.abs(tracked @ states[:own]).sum(axis=1)
    reference_scales = model.half_width[len(model.A) - len(tracked) :]
    return bool(
        cost < _NEARLY_FREE * mean_cost
        and (on_rows < _HARDLY_MOVED * row_scales).all()
        and (on_tracked < _HARDLY_MOVED * reference_scales).all()
    )
