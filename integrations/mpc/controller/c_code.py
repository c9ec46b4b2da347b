"""A law as one C99 file. The C is in `templates/`, from controller.c on, and this file gives it its values."""

from typing import Any

import numpy as np

from raddt_layer import checks
from raddt_layer.export import to_c
from raddt_layer.export.c import fixed_point
from raddt_layer.export.c.writer import check_name, nbytes, render

from ..loop import target
from ..loop.design import LoopDesign, nearest
from ..loop.estimator import LEAST_DOUBT
from ..loop.loop import LARGEST_SIGNAL, RANGE_SLACK
from . import c_self_test, integer_code, loop_tables
from .law import Law

_FLOAT_BYTES = 4
# Return addresses, saved registers and float routines, from the self-test down to a tree, on an ATmega with -Os.
_CALL_BYTES = 256


def file(ending: str, law: Law, name: str, dtype: Any, x: Any, check_precision: Any = False) -> str:
    """The source if `ending` is "c", or its header if it is "h". The others are the arguments of `to_c`."""
    check_name(name)
    if fixed_point.is_integer(dtype):
        values = integer_code.template_values(law, name, x, checks.flag("check_precision", check_precision))
        return render(__package__, f"integer_law.{ending}", name, np.int16, **values, is_header=ending == "h")
    checks.choice("dtype", dtype, ("float", "float32", "int16"))
    values = _values(law, name) | (_self_test_values(law) if ending == "c" else {})
    return render(__package__, f"controller.{ending}", name, np.float32, **values, is_header=ending == "h")


def _values(law: Law, name: str) -> dict[str, Any]:
    """The controller's parts and sizes, and the constants that the loop in C shares with the loop in Python."""
    design, u_values = law.loop_design, law.safeguards.u_values
    return _sizes(design) | {
        "largest": LARGEST_SIGNAL,
        "slack": RANGE_SLACK,
        "least_doubt": LEAST_DOUBT,
        "margin": target.MARGIN,
        "farthest": target.FARTHEST,
        "law": law,
        "nbytes": law.nbytes,
        "n_values": law.safeguards.n_values,
        "has_finite_set": u_values is not None,
        "shield": law.safeguards.shield,
        "has_rate_limits": law.safeguards.du_bounds is not None,
        "first_previous": law.safeguards.previous_input,
        "design": design,
        # The trees hold float32 already, and the report's proofs allow for its rounding.
        "trees": [to_c(tree, f"{name}_tree{j}", check_precision=False) for j, tree in enumerate(law.trees)],
        "fallback": None if u_values is None else int(nearest(u_values, np.zeros(u_values.shape[1]))),
        "law_tables": law.safeguards.tables(),
        "loop_tables": loop_tables.tables(law.loop),
        "law_ram_bytes": _law_ram_bytes(law),
        "loop_ram_bytes": _law_ram_bytes(law) + _loop_ram_bytes(design),
    }


def _self_test_values(law: Law) -> dict[str, Any]:
    """They take runs of the law and the loop, which a header does not need."""
    law_test, loop_test = c_self_test.of_law(law), c_self_test.of_loop(law)
    return {
        "law_test": law_test,
        "loop_test": loop_test,
        "n_steps": c_self_test.LOOP_STEPS,
        "test_flash_bytes": law.nbytes + nbytes(law_test) + nbytes(loop_test),
    }


def _sizes(design: LoopDesign) -> dict[str, int]:
    n_states, n_plant, n_inputs = len(design.augmented_op), len(design.state_names), len(design.input_names)
    n_sensors, n_measured, n_references = len(design.y_op), len(design.measured_op), len(design.reference_op)
    n_disturbances = n_measured + design.n_estimated
    n_estimate = n_plant + design.n_estimated
    return {
        "n_states": n_states,
        "n_plant": n_plant,
        "n_inputs": n_inputs,
        "n_sensors": n_sensors,
        "n_measured": n_measured,
        "n_estimated": design.n_estimated,
        "n_references": n_references,
        "n_given": n_measured + n_references,
        "n_disturbances": n_disturbances,
        "n_estimate": n_estimate,
        "n_known": n_estimate + n_measured + n_inputs,  # what a prediction is made from
        "n_unknowns": n_estimate + n_sensors,  # of the filter that bridges gaps
        "n_rest": n_sensors + n_measured + n_inputs,  # what the estimate of a resting plant is made from
        "first_measured": n_states - n_references - n_disturbances,
        "first_reference": n_states - n_references,
    }


def _law_ram_bytes(law: Law) -> int:
    """The caller's x and u, the array `value`, the arrays of one tree and of the shield, and the calls."""
    n_states, n_inputs = len(law.state_names), len(law.input_names)
    in_tree = max(tree.n_outputs + (0 if tree.input_clip is None else n_states) for tree in law.trees)
    shield = law.safeguards.shield
    in_shield = 0 if shield is None else 2 * shield.rows.shape[1] + 3 * n_inputs  # start, v; low, high, direction
    return (n_states + n_inputs + law.safeguards.n_values + in_tree + in_shield) * _FLOAT_BYTES + _CALL_BYTES


def _loop_ram_bytes(design: LoopDesign) -> int:
    """Beyond the law's: the rest of the loop, the caller's signals, and the arrays of the deepest call."""
    sizes = _sizes(design)
    in_loop = sizes["n_inputs"] + sizes["n_estimate"] + sizes["n_given"] + 2
    signals = sizes["n_sensors"] + sizes["n_given"] + sizes["n_inputs"]
    n_sides = sizes["n_references"] + 1
    in_target = 2 * n_sides**2 + 8 * n_sides
    in_filter = max(sizes["n_known"], sizes["n_rest"])
    if design.bridges_gaps:
        in_loop += sizes["n_estimate"] * (sizes["n_estimate"] + 1)
        in_filter += sizes["n_unknowns"] * (sizes["n_unknowns"] + 6)
    return _FLOAT_BYTES * (in_loop + signals + max(in_target, in_filter))
