"""A shield as a JSON object, whose keys are its fields."""

import reprlib
from dataclasses import fields
from typing import Any

from raddt_layer import checks

from ..problem import arguments
from .json_values import as_lists, check_keys, read_bounds
from .safeguards import round_inward, round_to_float32
from .shield import Shield

_KEYS = tuple(field.name for field in fields(Shield))
_MOST_SWEEPS = 1000  # far more than any shield needs


def to_dict(shield: Shield) -> dict[str, Any]:
    return {
        "states": list(shield.states),
        "rows": shield.rows.tolist(),
        "bounds": as_lists(shield.bounds),
        "slack": shield.slack,
        "weights": shield.weights.tolist(),
        "sweeps": shield.sweeps,
        "in_turn": shield.in_turn,
    }


def from_dict(stored: Any, n_states: int, n_inputs: int) -> Shield:
    """Raises ValueError, with the cause, if it is damaged."""
    check_keys("shield", stored, _KEYS)
    if not isinstance(stored["states"], list):
        raise ValueError(f"the shield's states must be a list of indices, got {reprlib.repr(stored['states'])}")
    if not isinstance(stored["in_turn"], bool):
        raise ValueError(f"the shield's in_turn must be true or false, got {reprlib.repr(stored['in_turn'])}")

    states = tuple(checks.integer("a shield's state", arguments.whole(i), 0, n_states - 1) for i in stored["states"])
    rows = arguments.matrix("the shield's rows", stored["rows"], None, len(states) + n_inputs)
    slack = arguments.vector("the shield's slack", stored["slack"], 1)
    weights = arguments.vector("the shield's weights", stored["weights"], n_inputs)
    if min(slack.min(), weights.min()) < 0:
        raise ValueError(f"the shield's slack and weights must not be negative, got {slack[0]} and {weights.tolist()}")
    return Shield(
        states=states,
        rows=round_to_float32(rows),
        bounds=round_inward(read_bounds("the shield's bounds", stored["bounds"], len(rows))),
        slack=float(round_to_float32(slack)[0]),
        weights=round_to_float32(weights),
        sweeps=checks.integer("the shield's sweeps", arguments.whole(stored["sweeps"]), 0, _MOST_SWEEPS),
        in_turn=stored["in_turn"],
    )
