"""What the sensors can tell: the state, and the constant disturbances that make a loop offset-free.

A loop has no offset, whatever the true cause of an error, if it estimates as many constant disturbances as it has
sensors, and the plant together with them is detectable (Pannocchia and Rawlings, AIChE Journal 49(2), 2003).

At rest, a push e on the state cannot be told from a shift s of the state that no sensor sees, if e = (I - A) s. So the
directions of the disturbances must be independent of those *hidden pushes*, and of each other. Together they then span
all pushes, and each true one is explained by exactly one estimate.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space, orth

from ..lqr import Units, unreached_mode
from ..model import Model
from ..plant import Plant

_GAIN_ERROR = 0.15  # the range of the estimates allows for inputs that act by this share more or less than modelled
_STEP_ERROR = 0.05  # and for a push on a single state, of this share of the most by which a step changes it
_ESTIMATE_MARGIN = 1.05  # the estimate of a disturbance at the end of its range wavers about that end
# Sines of the angle between a direction and all that is spanned so far. A narrow angle makes the estimates large.
_INDEPENDENT = 1e-3  # is asked of the user's own disturbances
_WELL_APART = 0.02  # and this of the inputs' directions, which can be done without
_UNSEEN = 1e-7  # of a tracked output: more than this share of it is not rounding


def check_detectable(plant: Plant, units: Units) -> None:
    """An estimator needs every mode that does not die away by itself to show in some sensor."""
    A, _ = units.plant(plant.A, plant.B)
    mode = unreached_mode(A.T, (plant.sensors * units.state).T)
    if mode is not None:
        raise ValueError(
            f"the plant must be detectable from its measured_outputs {list(plant.sensor_names)}, but the mode with "
            f"the eigenvalue {mode:.4g} shows in none of them and does not die away: measure an output that it moves"
        )


def with_disturbance_model(plant: Plant, model: Model) -> Plant:
    """Choose the disturbances that the loop estimates, and their range. `model` has none, and no references yet."""
    n = len(plant.A)
    unit = model.units.state[:n]
    unseen = null_space(_with_length_1((plant.sensors * unit).T).T)  # (states, shifts), in these units
    _check_tracked_outputs_are_seen(plant, unit, unseen)
    hidden_pushes = (np.eye(n) - plant.A) @ (unseen * unit[:, None])
    stated, of_inputs, of_states = _independent_directions(plant, hidden_pushes, unit)
    directions = np.hstack([plant.B_unmeasured[:, stated], plant.B[:, of_inputs], np.eye(n)[:, of_states]])

    # (disturbances, states): the estimates that a constant push leads to.
    basis = np.hstack([directions, hidden_pushes]) / unit[:, None]
    lengths = np.linalg.norm(basis, axis=0)
    explain = (np.linalg.inv(basis / lengths) / lengths[:, None] / unit)[: directions.shape[1]]

    state_size, input_size = _sizes(model)
    from_stated = explain @ plant.B_unmeasured
    center = from_stated @ plant.unmeasured_box.mean(axis=0)
    half_width = np.abs(from_stated) @ np.ptp(plant.unmeasured_box, axis=0) / 2
    half_width += _GAIN_ERROR * np.abs(explain @ plant.B) @ input_size
    largest_step = np.abs(plant.A - np.eye(n)) @ state_size + np.abs(plant.B) @ input_size
    half_width[len(stated) + len(of_inputs) :] += _STEP_ERROR * largest_step[of_states]
    half_width *= _ESTIMATE_MARGIN
    box = np.stack([center - half_width, center + half_width])
    return replace(plant, offset_free=True, B_estimated=directions, estimated_box=box)


def _check_tracked_outputs_are_seen(plant: Plant, unit: np.ndarray, unseen: np.ndarray) -> None:
    if len(plant.tracked) == 0:
        raise ValueError("offset_free needs tracked_outputs, the outputs that are to have no offset, got None")
    unseen_share = np.linalg.norm(unseen.T @ _with_length_1((plant.tracked * unit).T), axis=0)
    if unseen_share.max() > _UNSEEN:
        name = plant.tracked_names[unseen_share.argmax()]
        raise ValueError(
            f"offset_free needs a sensor on every tracked output, since an offset that is not seen cannot be removed, "
            f"got none on {name!r}: add it to measured_outputs"
        )


def _independent_directions(plant: Plant, hidden_pushes: np.ndarray, unit: np.ndarray) -> tuple[list[int], ...]:
    """The columns of B_unmeasured, then of B, and then the states, that complete the hidden pushes to a basis."""
    n = len(unit)
    spanned = _with_length_1(hidden_pushes / unit[:, None])

    def take_from(candidates: np.ndarray, least_sine: float) -> list[int]:
        """The candidate farthest from what is spanned joins it, for as long as one is far enough."""
        nonlocal spanned
        candidates = _with_length_1(candidates / unit[:, None])
        taken = []
        while candidates.size and spanned.shape[1] < n:
            basis = orth(spanned)
            sines = np.linalg.norm(candidates - basis @ (basis.T @ candidates), axis=0)
            farthest = int(sines.round(9).argmax())  # rounding must not decide a tie
            if sines[farthest] < least_sine:
                break
            taken.append(farthest)
            spanned = np.column_stack([spanned, candidates[:, farthest]])
        return sorted(taken)

    return take_from(plant.B_unmeasured, _INDEPENDENT), take_from(plant.B, _WELL_APART), take_from(np.eye(n), 0)


def _sizes(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """How large the plant's states and inputs get. Where no box or bound says so, it is as much as costs 1."""
    n = model.n_plant_states
    units = model.units
    in_box = np.abs(model.sample_box[:, :n]).max(axis=0)
    state_size = np.where(np.isfinite(in_box) & (in_box > 0), in_box, units.state[:n])
    asked = model.lqr_peak(np.pad(state_size, (0, len(model.A) - n)))
    allowed = np.abs(model.u_bounds).max(axis=0)
    return state_size, np.minimum(np.where(asked > 0, asked, units.input), allowed)


def _with_length_1(columns: np.ndarray) -> np.ndarray:
    """A column of zeros stays as it is."""
    lengths = np.linalg.norm(columns, axis=0)
    return columns / np.where(lengths > 0, lengths, 1)
