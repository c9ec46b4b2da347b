"""A shield as a JSON object, whose keys are its fields."""

import reprlib
from dataclasses import fields
from typing import Any

import numpy as np

from raddt_layer import checks

from ..problem import arguments
from .safeguards import round_inward, round_to_float32
from .shield import Shield

_KEYS = tuple(field.name for field in fields(Shield))
_MOST_SWEEPS = 1000  # far more than any shield needs


def to_dict(shield: Shield) -> dict[str, Any]:
    bounds = shield.bounds.astype(object)
    bounds[np.isinf(shield.bounds)] = None  # JSON has no infinity
    return {
        "states": list(shield.states),
        "rows": shield.rows.tolist(),
        "bounds": bounds.tolist(),
        "slack": shield.slack,
        "weights": shield.weights.tolist(),
        "sweeps": shield.sweeps,
        "in_turn": shield.in_turn,
    }


def from_dict(stored: Any, n_states: int, n_inputs: int) -> Shield:
    """Raises ValueError, with the cause, if it is damaged."""
    if not isinstance(stored, dict) or set(stored) != set(_KEYS):
        raise ValueError(f"shield must be an object with the keys {', '.join(_KEYS)}, got {reprlib.repr(stored)}")
    if not isinstance(stored["states"], list):
        raise ValueError(f"the shield's states must be a list of indices, got {reprlib.repr(stored['states'])}")
    if not isinstance(stored["in_turn"], bool):
        raise ValueError(f"the shield's in_turn must be true or false, got {reprlib.repr(stored['in_turn'])}")
    if not (isinstance(stored["bounds"], list) and len(stored["bounds"]) == 2):
        raise ValueError(f"the shield's bounds must be [low, high], got {reprlib.repr(stored['bounds'])}")

    states = tuple(checks.integer("a shield's state", arguments.whole(i), 0, n_states - 1) for i in stored["states"])
    rows = arguments.matrix("the shield's rows", stored["rows"], None, len(states) + n_inputs)
    low, high = stored["bounds"]
    slack = arguments.vector("the shield's slack", stored["slack"], 1)
    weights = arguments.vector("the shield's weights", stored["weights"], n_inputs)
    if min(slack.min(), weights.min()) < 0:
        raise ValueError(f"the shield's slack and weights must not be negative, got {slack[0]} and {weights.tolist()}")
    return Shield(
        states=states,
        rows=round_to_float32(rows),
        bounds=round_inward(arguments.bounds("the shield's bounds", low, high, len(rows))),
        slack=float(round_to_float32(slack)[0]),
        weights=round_to_float32(weights),
        sweeps=checks.integer("the shield's sweeps", arguments.whole(stored["sweeps"]), 0, _MOST_SWEEPS),
        in_turn=stored["in_turn"],
    )
