"""Between a law and its JSON document, which docs/formats.md describes.

The keys are the fields of `Safeguards`, `Shield`, `Estimator` and `Target`, and most of those of `LoopDesign`.
"""

import reprlib
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from raddt_layer import FrozenTree, checks
from raddt_layer.storage import Format, JsonObject, as_json

from .. import migrations
from ..loop.design import LoopDesign
from ..loop.estimator import Estimator
from ..loop.loop import RANGE_SLACK
from ..loop.target import Target
from .law import Law
from .safeguards import Safeguards, round_inward, round_to_float32
from .shield import Shield

FORMAT = Format("raddt-controller", 3, migrations.controller_document)

_LOOP_NAMES = ("state_names", "sensor_names", "measured_names", "tracked_names")
_LOOP_ARRAYS = ("x_op", "u_op", "y_op", "measured_op", "reference_op", "measured_box", "reference_box", "u_bounds")
_LOOP_VALUES = (*_LOOP_NAMES, *_LOOP_ARRAYS, "has_previous_input")
_LOOP_OF_FINITE_SET = ("input_names", "u_values")
_MOST_SWEEPS = 1000  # far more than any shield needs


def encode(law: Law) -> dict[str, Any]:
    document = FORMAT.header | _without_none(asdict(law.safeguards))
    if law.loop is not None:
        keys = _LOOP_VALUES if law.safeguards.u_values is None else (*_LOOP_VALUES, *_LOOP_OF_FINITE_SET)
        document["loop"] = {key: getattr(law.loop, key) for key in keys}
        document["loop"] |= _without_none({"default_reference": law.loop.default_reference})
        for key, part in ("estimator", law.loop.estimator), ("target", law.loop.target):
            document["loop"][key] = None if part is None else _without_none(part._asdict())
    return as_json(document) | {"trees": [tree.to_dict() for tree in law.trees]}


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def decode(document: Any) -> Law:
    """Raises ValueError, with the cause, if the document is damaged or of a newer format."""
    stored = JsonObject("the controller", FORMAT.current(document))
    stored.check_keys([*FORMAT.header, "trees"], optional=[*(field.name for field in fields(Safeguards)), "loop"])
    trees = _read_trees(stored.entries("trees"))
    n_values = sum(tree.n_outputs for tree in trees)
    law = Law(trees, _read_safeguards(stored, trees[0].n_features, n_values))
    if stored.has("loop") or stored.has("u_values"):
        return law._replace(loop=_read_loop(JsonObject("the loop", stored["loop"]), law))
    return law


def _read_trees(documents: list[Any]) -> tuple[FrozenTree, ...]:
    if not documents:
        raise ValueError("trees must be a list of at least one tree, got []")
    trees = tuple(FrozenTree.from_dict(document) for document in documents)
    for tree in trees:
        is_named = tree.feature_names and tree.output_names and tree.feature_names == trees[0].feature_names
        is_plain = tree.input_clip is None and tree.leaf_bounds is None and tree.output_map is None
        if not (is_named and is_plain and tree.leaf_weight is not None):
            raise ValueError(f"trees must name outputs and the same states, with plain linear leaves, got {tree!r}")
    return trees


def _read_safeguards(stored: JsonObject, n_states: int, n_values: int) -> Safeguards:
    for key in "guard_gain", "du_bounds", "shield":
        if stored.has("u_values") and stored.has(key):
            raise ValueError(f"a controller with u_values plays only those, so it cannot have {key}")
    u_values = _array(stored, "u_values", n_values, "inputs") if stored.has("u_values") else None
    n_inputs = n_values if u_values is None else u_values.shape[1]
    values: dict[str, Any] = {
        "u_values": u_values,
        "u_bounds": round_inward(_bounds(stored, "u_bounds", n_inputs)),
        "domain": round_inward(_box(stored, "domain", n_states)),
    }
    if stored.has("du_bounds", "previous_input"):
        values["du_bounds"] = round_inward(_bounds(stored, "du_bounds", n_inputs))
        values["previous_input"] = stored.integer("previous_input", 0, n_states - n_inputs)
    if stored.has("guard_gain", "guard_shape"):
        values["guard_gain"] = _float32(stored, "guard_gain", n_inputs, n_states)
        values["guard_shape"] = _float32(stored, "guard_shape", "rows", n_states)
    if stored.has("shield"):
        values["shield"] = _read_shield(JsonObject("the shield", stored["shield"]), n_states, n_inputs)
    return Safeguards(**values)


def _read_shield(stored: JsonObject, n_states: int, n_inputs: int) -> Shield:
    stored.check_keys([field.name for field in fields(Shield)])
    states = stored.indices("states", n_states)
    rows = _float32(stored, "rows", "rows", len(states) + n_inputs)
    slack = _float32(stored, "slack")
    weights = _float32(stored, "weights", n_inputs)
    if min(slack, weights.min()) < 0:
        raise ValueError(f"the shield's slack and weights must not be negative, got {slack} and {weights.tolist()}")
    bounds, sweeps = round_inward(_bounds(stored, "bounds", len(rows))), stored.integer("sweeps", 0, _MOST_SWEEPS)
    return Shield(states, rows, bounds, float(slack), weights, sweeps, stored.flag("in_turn"))


def _read_loop(stored: JsonObject, law: Law) -> LoopDesign:
    """Its numbers stay float64, and its rate limits are the law's."""
    u_values = law.safeguards.u_values
    required = [*_LOOP_VALUES, "estimator", "target", *(() if u_values is None else _LOOP_OF_FINITE_SET)]
    stored.check_keys(required, optional=["default_reference"])
    names: dict[str, Any] = {key: stored.names(key) for key in _LOOP_NAMES}
    n_plant, n_sensors, n_measured, n_references = map(len, names.values())
    input_names = law.input_names if u_values is None else stored.names("input_names")
    n_inputs = law.safeguards.u_bounds.shape[1]
    if len(input_names) != n_inputs:
        raise ValueError(f"the loop's input_names must name {n_inputs} inputs, got {list(input_names)}")
    n_states = len(law.state_names)
    has_previous_input = stored.flag("has_previous_input")

    n_estimated = n_states - n_plant - (n_inputs if has_previous_input else 0) - n_measured - n_references
    needs_estimator = n_estimated > 0 or n_sensors != n_plant
    if n_estimated < 0 or (needs_estimator and not stored.has("estimator")):
        raise ValueError(f"the loop's signals must make up the {n_states} states of the trees, got {names}")

    values: dict[str, Any] = {
        "u_bounds": _bounds(stored, "u_bounds", n_inputs),
        "du_bounds": law.safeguards.du_bounds,
        "measured_box": _box(stored, "measured_box", n_measured),
        "reference_box": _box(stored, "reference_box", n_references),
    }
    sizes = {"x": n_plant, "u": n_inputs, "y": n_sensors, "measured": n_measured, "reference": n_references}
    values |= {f"{signal}_op": _array(stored, f"{signal}_op", size) for signal, size in sizes.items()}
    if stored.has("estimator"):
        part = JsonObject("the estimator", stored["estimator"])
        values["estimator"] = _read_estimator(part, n_plant, n_sensors, n_plant + n_estimated, n_measured + n_inputs)
    if stored.has("target"):
        values["target"] = _read_target(stored.part("target"), n_references, n_measured + n_estimated)
    if stored.has("default_reference"):
        values["default_reference"] = _array(stored, "default_reference", n_references)
    if u_values is not None:
        values["u_values"] = absolute = _array(stored, "u_values", *u_values.shape)
        if not np.allclose(absolute - values["u_op"], u_values, RANGE_SLACK, RANGE_SLACK * np.abs(values["u_op"])):
            found = reprlib.repr(absolute.tolist())
            raise ValueError(f"the loop's u_values must be the controller's plus u_op, got {found}")
    return LoopDesign(**names, **values, input_names=input_names, has_previous_input=has_previous_input)


def _read_estimator(stored: JsonObject, n_plant: int, n_sensors: int, n_estimate: int, n_drives: int) -> Estimator:
    """The drives are the measured disturbances and the inputs."""
    stored.check_keys(["sensors", "gain", "transition"], optional=["scale", "innovations"])
    estimator = Estimator(
        sensors=_array(stored, "sensors", n_sensors, n_plant),
        gain=_array(stored, "gain", n_estimate, n_sensors),
        transition=_array(stored, "transition", n_plant, n_estimate + n_drives),
    )
    if not stored.has("scale", "innovations"):
        return estimator
    scale = _array(stored, "scale", n_estimate)
    innovations = _array(stored, "innovations", n_sensors, n_sensors)
    spreads = np.append(scale, innovations.diagonal())
    if not (spreads > 0).all():
        raise ValueError(f"scale and the diagonal of innovations must be positive, got {spreads.tolist()}")
    return estimator._replace(scale=scale, innovations=innovations)


def _read_target(stored: JsonObject, n_references: int, n_disturbances: int) -> Target:
    stored.check_keys(Target._fields)
    scale = _array(stored, "scale", n_references)
    if not (scale.size and (scale > 0).all()):
        raise ValueError(f"the target's scale must be positive, got {scale.tolist()}")
    normals = _array(stored, "normals", "sides", n_references)
    if not np.allclose(np.linalg.norm(normals, axis=1), 1):
        raise ValueError(f"the target's normals must have the length 1, got {reprlib.repr(normals.tolist())}")
    return Target(scale, normals, _array(stored, "limits", len(normals), n_disturbances + 1))


# The numbers of a file must pass the same checks as those of a problem: none is huge, and no bounds cross.


def _array(stored: JsonObject, key: str, *shape: int | str) -> np.ndarray:
    return checks.numbers_in(stored.label(key), stored.numbers(key, shape))


def _float32(stored: JsonObject, key: str, *shape: int | str) -> np.ndarray:
    array = stored.numbers(key, shape)
    if np.abs(array).max() > np.finfo(np.float32).max:
        raise ValueError(f"{stored.label(key)} must hold numbers that float32 holds, got {np.abs(array).max():g}")
    return round_to_float32(array)


def _bounds(stored: JsonObject, key: str, size: int) -> np.ndarray:
    low, high = stored.bounds(key, size)
    return checks.bounds(stored.label(key), low, high, size)


def _box(stored: JsonObject, key: str, size: int) -> np.ndarray:
    return checks.box(stored.label(key), _bounds(stored, key, size))
