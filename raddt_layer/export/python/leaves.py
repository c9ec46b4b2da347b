"""From what each path of a function returns to a tree's leaves, with their bounds and their output map."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from ...frozen.output_map import OutputMap
from .expressions import Linear, Mapped, number
from .frame import HELPERS, action_options
from .syntax import Refusal, refusing

_CHOSEN_SCORE = 6.0  # of the action that a leaf names, where the others have 0, so that they can serve as logits
_SATURATED = 750.0  # the value for an output at the very end of its range: beyond it, float64 shows no change


class Returned(NamedTuple):
    """A leaf: the line of its `return`, and a `Mapped`, or a `Linear` or a text for each output."""

    line: int
    outputs: list[Any]


def leaf_parts(leaves: list[Returned], n_features: int, given: dict[str, Any], action_names: Any) -> dict[str, Any]:
    """The fields of a tree for these leaves. `given` are those of the table, whose output map holds if it fits."""
    mapping = given.get("output_map")
    kinds = {type(output) for leaf in leaves for output in leaf.outputs}
    if action_names is not None or (str in kinds and not (mapping and mapping.groups)):
        given = given | _named_choices(leaves, action_names)
        mapping = given["output_map"]
    is_mapped = mapping is not None and (mapping.groups or Mapped in kinds)
    rows: list[list[Linear]] = []
    for line, outputs in leaves:
        with refusing(line):
            rows.append(_values(outputs, mapping, given.get("class_names")) if is_mapped else outputs)
            if given.get("masked") and is_mapped and not isinstance(outputs[0], Mapped):
                scores = ", ".join(f"{score.constant:g}" for score in rows[-1])
                raise ValueError(
                    "the mask may forbid this action, so give each option a score, of which the highest allowed one "
                    f"wins: return {HELPERS['argmax']}({scores})"
                )
    n_values = len(rows[np.argmin([leaf.line for leaf in leaves])])
    for (line, _), row in zip(leaves, rows, strict=True):
        if len(row) != n_values or not row:
            raise Refusal(line, f"each return must give {n_values or 'some'} values, got {len(row)}")
        if not all(np.isfinite([value.constant, *value.weights.values()]).all() for value in row):
            raise Refusal(line, "its numbers must be finite")

    checks.fits_in_memory("the tree of source", 8 * len(rows) * (len(rows[0]) + 1) * n_features)
    bias, *ends = np.array([[(own.constant, own.low, own.high) for own in row] for row in rows]).transpose(2, 0, 1)
    weight = np.zeros((*bias.shape, n_features))
    for leaf, index in np.ndindex(bias.shape):
        weight[leaf, index, list(rows[leaf][index].weights)] = list(rows[leaf][index].weights.values())
    bounds = np.array(ends)
    if not is_mapped:
        reach = np.where(weight.any(axis=2), bounds, bias)
        mapping, bounds = _clip_that_fits(mapping, reach, bounds)
    return given | {
        "leaf_bias": bias,
        "leaf_weight": weight if weight.any() else None,
        "leaf_bounds": bounds if np.isfinite(bounds).any() else None,
        "output_map": mapping,
    }


def _clip_that_fits(mapping: OutputMap | None, reach: np.ndarray, bounds: np.ndarray) -> tuple[Any, np.ndarray]:
    """The map, if it is a clip that changes no output within `reach`; and the bounds that it leaves to the leaves."""
    if mapping is None or mapping.kind != "clip" or mapping.rounded or len(mapping.low or ()) != reach.shape[2]:
        return None, bounds
    if (mapping(reach) != reach).any():
        return None, bounds
    is_the_maps = bounds == np.array([mapping.low, mapping.high])[:, None]
    return mapping, np.where(is_the_maps, [[[-np.inf]], [[np.inf]]], bounds)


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
        warnings.warn(
            f"the actions are numbered from 0 as source first names them, {action_names}: pass action_names in the "
            "environment's order",
            stacklevel=4,
        )
    is_nested = isinstance(action_names, Sequence) and all(isinstance(own, list | tuple) for own in action_names)
    groups = [
        checks.names("action_names", own, np.size(np.array(own, object)), different=True)
        for own in (action_names if is_nested else [action_names])
    ]
    return {"output_map": OutputMap("argmax", groups=tuple(map(len, groups))), "class_names": sum(groups, ())}


def _values(outputs: list[Any], mapping: Any, class_names: Sequence[str] | None) -> list[Linear]:
    """A leaf's values, from which the map makes these outputs."""
    if all(isinstance(output, Mapped) for output in outputs):
        values = [value for output in outputs for value in output.values]
        is_elementwise = mapping.kind in ("sigmoid", "exp")
        expected = len(outputs) if is_elementwise else sum(mapping.groups or ()) or len(mapping.low or values)
        if len(values) != expected or not (is_elementwise or len(outputs) == 1):
            raise ValueError(f"{HELPERS[mapping.kind]} must get {expected} values here, got {len(values)}")
        return values
    if mapping.groups:
        return _scores(outputs, mapping, class_names)
    if mapping.kind in ("sigmoid", "exp") and len(outputs) > 1:
        return [value for output in outputs for value in _values([output], mapping, class_names)]
    if mapping.kind == "log_softmax" or any(not isinstance(own, Linear) or own.weights for own in outputs):
        raise ValueError(f"it must go through {HELPERS[mapping.kind]}(...), as the other returns do")
    return [number(value) for value in _before_map(mapping, np.array([output.constant for output in outputs]))]


def _scores(outputs: list[Any], mapping: OutputMap, class_names: Sequence[str] | None) -> list[Linear]:
    """For a leaf that gives each action by its name or its number."""
    groups = action_options(mapping, class_names)
    if len(outputs) != len(groups):
        raise ValueError(f"each return must give {len(groups)} actions, got {len(outputs)}")
    scores = []
    for output, options, first in zip(outputs, groups, mapping.offsets or (), strict=True):
        chosen = [output in (option, number(first + place)) for place, option in enumerate(options)]
        if not any(chosen):
            raise ValueError(f"the action must be one of {options!r:.200}")
        scores += [number(_CHOSEN_SCORE * is_chosen) for is_chosen in chosen]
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
