"""A loop's design as a JSON object. Its numbers are float64, and its rate limits are the controller's."""

import reprlib
from typing import Any

import numpy as np

from ..problem import arguments
from ..problem.estimator import Estimator, plain_innovations
from ..problem.loop_design import LoopDesign
from ..problem.target import Target
from .json_values import as_lists, check_keys, read_bounds
from .safeguards import Safeguards

_NAME_KEYS = ("state_names", "sensor_names", "measured_names", "tracked_names")
_ARRAY_KEYS = ("x_op", "u_op", "y_op", "measured_op", "reference_op", "measured_box", "reference_box")
_KEYS = (*_NAME_KEYS, *_ARRAY_KEYS, "u_bounds", "has_previous_input", "estimator", "target")


def to_dict(loop: LoopDesign) -> dict[str, Any]:
    document: dict[str, Any] = {key: list(getattr(loop, key)) for key in _NAME_KEYS}
    document |= {key: getattr(loop, key).tolist() for key in _ARRAY_KEYS}
    document["u_bounds"] = as_lists(loop.u_bounds)
    document["has_previous_input"] = bool(loop.has_previous_input)
    for key, part in ("estimator", loop.filter), ("target", loop.target):
        document[key] = part and {name: array.tolist() for name, array in part._asdict().items() if array is not None}
    return document


def from_dict(document: Any, input_names: tuple[str, ...], safeguards: Safeguards) -> LoopDesign:
    """Raises ValueError, with the cause, if the document is damaged or does not fit the law."""
    check_keys("loop", document, _KEYS)
    names = {key: _read_names(document, key) for key in _NAME_KEYS}
    n, n_sensors, n_measured, n_references = map(len, names.values())
    m = len(input_names)
    n_longer_states = safeguards.domain.shape[1]
    has_previous_input = document["has_previous_input"]
    if not isinstance(has_previous_input, bool):
        raise ValueError(f"has_previous_input must be true or false, got {reprlib.repr(has_previous_input)}")

    n_estimated = n_longer_states - n - (m if has_previous_input else 0) - n_measured - n_references
    needs_estimator = n_estimated > 0 or n_sensors != n
    if n_estimated < 0 or (needs_estimator and document["estimator"] is None):
        raise ValueError(f"the loop's signals must make up the {n_longer_states} states of the trees, got {names}")
    n_disturbances = n_measured + n_estimated

    estimator = None
    is_state_measured = False
    if document["estimator"] is not None:
        last_estimated = n_longer_states - n_references
        domain = safeguards.domain[:, np.r_[:n, last_estimated - n_estimated : last_estimated]]
        estimator = _read_estimator(document["estimator"], n, n_sensors, n_measured + m, domain)
        is_identity = all(np.array_equal(part, np.eye(n)) for part in (estimator.sensors, estimator.gain))
        is_state_measured = is_identity and estimator.innovations is not None

    return LoopDesign(
        **names,
        input_names=input_names,
        x_op=_read_array(document, "x_op", (n,)),
        u_op=_read_array(document, "u_op", (m,)),
        y_op=_read_array(document, "y_op", (n_sensors,)),
        measured_op=_read_array(document, "measured_op", (n_measured,)),
        reference_op=_read_array(document, "reference_op", (n_references,)),
        u_bounds=read_bounds("the loop's u_bounds", document["u_bounds"], m),
        du_bounds=safeguards.du_bounds,
        has_previous_input=has_previous_input,
        measured_box=_read_box(document, "measured_box", n_measured),
        reference_box=_read_box(document, "reference_box", n_references),
        estimator=None if is_state_measured else estimator,
        predictor=estimator if is_state_measured else None,
        target=_read_target(document["target"], n_references, n_disturbances),
    )


def _read_estimator(document: Any, n_states: int, n_sensors: int, n_drives: int, domain: np.ndarray) -> Estimator:
    """`domain`, that of the estimate, makes up for the keys that version 2 lacks."""
    size = domain.shape[1]
    shapes: dict[str, tuple[int, ...]] = {
        "sensors": (n_sensors, n_states),
        "gain": (size, n_sensors),
        "transition": (n_states, size + n_drives),
    }
    if isinstance(document, dict) and "innovations" in document:
        shapes |= {"scale": (size,), "innovations": (n_sensors, n_sensors)}
    check_keys("estimator", document, list(shapes))
    estimator = Estimator(**{key: _read_array(document, key, shape) for key, shape in shapes.items()})

    if estimator.scale is not None and estimator.innovations is not None:
        spreads = np.append(estimator.scale, estimator.innovations.diagonal())
        if not (spreads > 0).all():
            raise ValueError(f"scale and the diagonal of innovations must be positive, got {spreads.tolist()}")
    elif estimator.transition.any():  # version 2 has no model where the readings give the state at once
        half_width = np.ptp(domain, axis=0) / 2
        scale = np.where(half_width > 0, half_width, 1)
        return estimator._replace(scale=scale, innovations=plain_innovations(estimator.sensors, scale))
    return estimator


def _read_target(document: Any, n_references: int, n_disturbances: int) -> Target | None:
    if document is None:
        return None
    check_keys("target", document, Target._fields)
    scale = _read_array(document, "scale", (n_references,))
    if not (scale.size and (scale > 0).all()):
        raise ValueError(f"the target's scale must be positive, got {scale.tolist()}")
    normals = arguments.matrix("normals", document["normals"], None, n_references)
    if not np.allclose(np.linalg.norm(normals, axis=1), 1):
        raise ValueError(f"the target's normals must have the length 1, got {reprlib.repr(normals.tolist())}")
    return Target(scale, normals, _read_array(document, "limits", (len(normals), n_disturbances + 1)))


def _read_names(document: dict[str, Any], key: str) -> tuple[str, ...]:
    names = document[key]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key} must be a list of names, got {reprlib.repr(names)}")
    return tuple(names)


def _read_array(document: dict[str, Any], key: str, shape: tuple[int, ...]) -> np.ndarray:
    array = arguments.numbers_in(key, document[key])
    if array.shape != shape:
        raise ValueError(f"the loop's {key} must have shape {shape}, got {array.shape}")
    return array


def _read_box(document: dict[str, Any], key: str, size: int) -> np.ndarray:
    return arguments.box(key, read_bounds(key, document[key], size))
