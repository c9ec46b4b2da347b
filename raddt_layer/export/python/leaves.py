"""From what each path of a function returns to a tree's leaves, with their bounds and their output map."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from ...frozen.columns import warn_user
from ...frozen.output_map import OutputMap
from .expressions import Linear, Mapped, number
from .frame import HELPERS, OUTPUT_PARTS, action_options
from .syntax import refusing

_CHOSEN_SCORE = 6.0  # of the action that a leaf names, where the others have 0, so that they can serve as logits
_SATURATED = 750.0  # the value for an output at the very end of its range: beyond it, float64 shows no change


class Returned(NamedTuple):
    """A leaf: the line of its `return`, and a `Mapped`, or a `Linear` or a text for each output."""

    line: int
    outputs: list[Any]


def leaf_parts(leaves: list[Returned], n_features: int, given: dict[str, Any], action_names: Any) -> dict[str, Any]:
    """The fields of a tree for these leaves. `given` are those of the table, whose output map holds if it fits."""
    given = {key: given[key] for key in OUTPUT_PARTS if key in given}
    kinds = {type(output) for leaf in leaves for output in leaf.outputs}
    if action_names is not None or (str in kinds and not getattr(given.get("output_map"), "groups", None)):
        given |= _named_choices(leaves, action_names)
    mapping = given.get("output_map")
    is_mapped = mapping is not None and (mapping.groups or Mapped in kinds)
    first = min(leaves, key=lambda leaf: leaf.line)
    rows: list[list[Linear]] = []
    for line, outputs in [first, *leaves]:  # the others must agree with the first in the text
        with refusing(line):
            rows.append(row := _values(outputs, given) if is_mapped else outputs)
            if len(row) != len(rows[0]) or not row:
                raise ValueError(f"each return must give {len(rows[0]) or 'some'} values, got {len(row)}")
            if not all(np.isfinite([value.constant, *value.weights.values()]).all() for value in row):
                raise ValueError("its numbers must be finite")

    values = [value for row in rows[1:] for value in row]
    checks.fits_in_memory("the tree of source", 8 * (len(values) + len(leaves)) * n_features)
    numbers = np.transpose([(own.constant, own.low, own.high) for own in values]).reshape(3, len(leaves), -1)
    bias, bounds = numbers[0], numbers[1:]
    weight = matrix_of([value.weights for value in values], n_features).reshape(*bias.shape, n_features)
    if not is_mapped:
        mapping, bounds = _clip_that_fits(mapping, np.where(weight.any(axis=2), bounds, bias), bounds)
    return given | {
        "leaf_bias": bias,
        "leaf_weight": weight if weight.any() else None,
        "leaf_bounds": bounds if np.isfinite(bounds).any() else None,
        "output_map": mapping,
    }


def _clip_that_fits(mapping: Any, reach: np.ndarray, bounds: np.ndarray) -> tuple[Any, np.ndarray]:
    """The map, if it is a clip that changes no output within `reach`; and the bounds that it leaves to the leaves."""
    is_clip = mapping and mapping.kind == "clip" and not mapping.rounded and len(mapping.low) == reach.shape[2]
    if not is_clip or (mapping(reach) != reach).any():
        return None, bounds
    is_the_maps = bounds == np.array([mapping.low, mapping.high])[:, None]
    return mapping, np.where(is_the_maps, [[[-np.inf]], [[np.inf]]], bounds)


def matrix_of(rows: list[dict[int, float]], n_features: int) -> np.ndarray:
    matrix = np.zeros((len(rows), n_features))
    for row, weights in zip(matrix, rows, strict=True):
        row[list(weights)] = list(weights.values())
    return matrix


def _named_choices(leaves: list[Returned], action_names: Any) -> dict[str, Any]:
    """The output map and the names for a function that returns names, and has no table to say what they mean."""
    if isinstance(action_names, Mapping):
        parts = _named_choices(leaves, [np.array(own, object).tolist() for own in action_names.values()])
        return parts | {"output_names": tuple(action_names)}
    if action_names is None:
        returned = [leaf.outputs for leaf in sorted(leaves, key=lambda leaf: leaf.line)]
        action_names = [
            list(dict.fromkeys(output for output in outputs if isinstance(output, str)))
            for outputs in zip(*returned, strict=False)
        ]
        if not all(action_names):
            raise ValueError("source must return names for all entries of the action, or for none")
        remedy = "pass action_names in the environment's order"
        warn_user(f"the actions are numbered from 0 as source first names them, {action_names}: {remedy}")
    is_nested = isinstance(action_names, Sequence) and all(isinstance(own, list | tuple) for own in action_names)
    groups = [
        checks.names("action_names", own, np.size(np.array(own, object)), different=True)
        for own in (action_names if is_nested else [action_names])
    ]
    return {"output_map": OutputMap("argmax", groups=tuple(map(len, groups))), "class_names": sum(groups, ())}


def _values(outputs: list[Any], given: dict[str, Any]) -> list[Linear]:
    """A leaf's values, from which the map makes these outputs."""
    mapping = given["output_map"]
    if mapping.kind in ("sigmoid", "exp") and len(outputs) > 1:  # these take one value at a time
        return [value for output in outputs for value in _values([output], given)]
    if len(outputs) == 1 and isinstance(outputs[0], Mapped):
        values = outputs[0].values
        expected = sum(mapping.groups or ()) or len(mapping.low or [0])
        if len(values) != expected and mapping.kind != "log_softmax":
            raise ValueError(f"{HELPERS[mapping.kind]} must get {expected} values here, got {len(values)}")
        return values
    if mapping.groups:
        scores = _scores(outputs, mapping, given.get("class_names"))
        if given.get("masked"):
            raise ValueError(
                "the mask may forbid this action, so give each option a score, of which the highest allowed one wins: "
                f"return {HELPERS['argmax']}({', '.join(f'{score:g}' for score in scores)})"
            )
        return list(map(number, scores))
    if mapping.kind == "log_softmax" or any(not isinstance(own, Linear) or own.weights for own in outputs):
        raise ValueError(f"it must go through {HELPERS[mapping.kind]}(...), as the other returns do")
    return list(map(number, _before_map(mapping, np.array([output.constant for output in outputs]))))


def _scores(outputs: list[Any], mapping: OutputMap, class_names: Sequence[str] | None) -> list[float]:
    """For a leaf that gives each action by its name or its number."""
    groups = action_options(mapping, class_names)
    if len(outputs) != len(groups):
        raise ValueError(f"each return must give {len(groups)} actions, got {len(outputs)}")
    scores = []
    for output, options, first in zip(outputs, groups, mapping.offsets or (), strict=True):
        chosen = [output in (option, number(first + place)) for place, option in enumerate(options)]
        if not any(chosen):
            raise ValueError(f"the action must be one of {options!r:.200}")
        scores += [_CHOSEN_SCORE * is_chosen for is_chosen in chosen]
    return scores


def _before_map(mapping: OutputMap, outputs: np.ndarray) -> np.ndarray:
    """The values that give these constant outputs."""
    if len(outputs) != len(mapping.low or outputs):
        raise ValueError(f"each return must give {len(mapping.low or ())} values, got {len(outputs)}")
    values = outputs
    with np.errstate(all="ignore"):
        if mapping.kind == "tanh":
            low, high = np.array([mapping.low, mapping.high])
            values = np.arctanh(2 * (outputs - low) / (high - low) - 1)
        elif mapping.kind != "clip":
            values = np.log(outputs) - (np.log1p(-outputs) if mapping.kind == "sigmoid" else 0)
    values = np.nan_to_num(values, posinf=_SATURATED, neginf=-_SATURATED)
    if not np.allclose(mapping(values), outputs):
        raise ValueError(f"{HELPERS[mapping.kind]}(...) cannot give this output, and the other returns go through it")
    return values
