"""A law as a JSON object: the format's name and version, the fields of `Safeguards`, the loop and the trees."""

import reprlib
from dataclasses import fields
from typing import Any

import numpy as np

from raddt_layer import FrozenTree, checks

from ..problem import arguments
from . import loop_json, shield_json
from .json_values import as_lists, read_bounds
from .law import Law
from .safeguards import Safeguards, round_inward, round_to_float32

_FORMAT = "raddt-controller"
_VERSION = 3

_SAFEGUARD_KEYS = tuple(field.name for field in fields(Safeguards))
_ALL_KEYS = ("format", "version", "trees", "loop", *_SAFEGUARD_KEYS)
_REQUIRED_KEYS = ("u_bounds", "domain")
_OPTIONAL_PAIRS = (("du_bounds", "previous_input"), ("guard_gain", "guard_shape"))  # both keys, or neither


def to_dict(law: Law) -> dict[str, Any]:
    document: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
    for key in _SAFEGUARD_KEYS:
        value = getattr(law.safeguards, key)
        if value is not None:
            document[key] = shield_json.to_dict(value) if key == "shield" else as_lists(value)
    if law.loop is not None:
        document["loop"] = loop_json.to_dict(law.loop)
    document["trees"] = [tree.to_dict() for tree in law.trees]
    return document


def from_dict(document: Any) -> Law:
    """Raises ValueError, with the cause, if the document is damaged or of a newer format."""
    _check_format(document)
    trees = _read_trees(document.get("trees"))
    _check_keys(document)
    n_states = trees[0].n_features
    law = Law(trees, _read_safeguards(document, n_states, n_inputs=len(trees)))
    if document.get("loop") is None:
        return law
    return law._replace(loop=loop_json.from_dict(document["loop"], law.input_names, law.safeguards))


def _check_format(document: Any) -> None:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'expected a JSON object with "format": "{_FORMAT}", got {reprlib.repr(document)}')
    version = checks.integer("version", arguments.whole(document.get("version")), 1)
    if version > _VERSION:
        raise ValueError(f"its format version {version} is newer than this release's {_VERSION}: upgrade raddt-layer")


def _check_keys(document: dict[str, Any]) -> None:
    for key in document:
        if key not in _ALL_KEYS:
            raise ValueError(f"it has the unknown key {key!r}; accepted are trees, loop, {', '.join(_SAFEGUARD_KEYS)}")
    needed = list(_REQUIRED_KEYS)
    for pair in _OPTIONAL_PAIRS:
        if any(document.get(key) is not None for key in pair):
            needed.extend(pair)
    for key in needed:
        if document.get(key) is None:
            raise ValueError(f"it lacks the key {key!r}")


def _read_trees(stored: Any) -> tuple[FrozenTree, ...]:
    if not (isinstance(stored, list) and stored):
        raise ValueError(f"trees must be a list of one tree for each input, got {reprlib.repr(stored)}")
    trees = tuple(FrozenTree.from_dict(tree) for tree in stored)
    for tree in trees:
        is_named = tree.feature_names and tree.output_names and tree.feature_names == trees[0].feature_names
        is_plain = tree.input_clip is None and tree.leaf_bounds is None and tree.output_map is None
        if not (is_named and is_plain and tree.n_outputs == 1 and tree.leaf_weight is not None):
            raise ValueError(f"trees must name the same states and one input, with plain linear leaves, got {tree!r}")
    return trees


def _read_safeguards(document: dict[str, Any], n_states: int, n_inputs: int) -> Safeguards:
    def bounds(key: str, size: int) -> np.ndarray:
        return round_inward(read_bounds(key, document[key], size))

    values: dict[str, Any] = {
        "u_bounds": bounds("u_bounds", n_inputs),
        "domain": arguments.box("domain", bounds("domain", n_states)),
    }
    if document.get("du_bounds") is not None:
        values["du_bounds"] = bounds("du_bounds", n_inputs)
        index = arguments.whole(document["previous_input"])
        values["previous_input"] = checks.integer("previous_input", index, 0, n_states - n_inputs)
    if document.get("guard_gain") is not None:
        gain = arguments.matrix("guard_gain", document["guard_gain"], n_inputs, n_states)
        shape = arguments.matrix("guard_shape", document["guard_shape"], None, n_states)
        values["guard_gain"] = round_to_float32(gain)
        values["guard_shape"] = round_to_float32(shape)
    if document.get("shield") is not None:
        values["shield"] = shield_json.from_dict(document["shield"], n_states, n_inputs)
    return Safeguards(**values)
