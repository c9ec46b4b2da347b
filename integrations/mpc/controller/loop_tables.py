"""What a controller stores of its loop, and what that costs in C.

A loop that has no model, and only joins the measured state, the previous input and the references, follows from the
law itself. It is not stored and has no tables.
"""

from dataclasses import replace

import numpy as np

from raddt_layer.export.c import writer
from raddt_layer.export.precision import narrow

from ..loop.design import LoopDesign
from .safeguards import Safeguards, round_inward


def implied_loop(state_names: tuple[str, ...], input_names: tuple[str, ...], safeguards: Safeguards) -> LoopDesign:
    """The loop of a controller that stores none.

    Its references follow the previous input. Without rate limits they are known by their names, "reference 0" and on.
    """
    if safeguards.previous_input is None:
        first_reference = len(state_names) - _count_references(state_names)
        n_plant_states = first_reference
    else:
        n_plant_states = safeguards.previous_input
        first_reference = n_plant_states + len(input_names)
    plant_names, reference_box = state_names[:n_plant_states], safeguards.domain[:, first_reference:]
    return LoopDesign.plain(plant_names, input_names, safeguards.u_bounds, safeguards.du_bounds, reference_box)


def loop_to_store(design: LoopDesign, state_names: tuple[str, ...], safeguards: Safeguards) -> LoopDesign | None:
    """None if the law on these augmented states implies the loop."""
    implied = implied_loop(state_names, design.input_names, safeguards)
    has_parts = any(part is not None for part in (design.estimator, design.u_values, design.default_reference))
    if not (has_parts or design.x_op.any() or design.u_op.any()) and design.state_names == implied.state_names:
        return None
    return replace(design, du_bounds=safeguards.du_bounds)  # these have room for float32's rounding


def tables(loop: LoopDesign | None) -> dict[str, np.ndarray | writer.Packed]:
    """The C's tables by name, in float32. An operating point of 0 needs none.

    The *given* signals are the measured disturbances and then the references.
    """
    if loop is None:
        return {}
    operating_points = {
        "y_op": loop.y_op,
        "u_op": loop.u_op,
        "given_op": np.append(loop.measured_op, loop.reference_op),
    }
    if loop.estimator is not None:  # nothing else reads the first state
        operating_points["x_op"] = loop.x_op
    arrays = {name: values for name, values in operating_points.items() if values.any()}
    if loop.u_op.any() and loop.u_values is not None:
        arrays["absolute_values"] = loop.u_values  # a sum would round
    elif loop.u_op.any():
        arrays["absolute_bounds"] = round_inward(loop.u_bounds)
    arrays["given_box"] = np.hstack([loop.measured_box, loop.reference_box])
    arrays |= {f"estimator_{name}": array for name, array in _estimator_arrays(loop).items()}
    if loop.target is not None:
        arrays |= {f"target_{name}": array for name, array in loop.target._asdict().items()}
    narrowed = {name: narrow(name, array, np.float32, bounds=True) for name, array in arrays.items() if array.size}
    return writer.packed(narrowed)


def _estimator_arrays(loop: LoopDesign) -> dict[str, np.ndarray]:
    if loop.estimator is None:
        return {}
    arrays = {name: array for name, array in loop.estimator._asdict().items() if array is not None}
    if loop.reads_state:  # its sensors and its gain are the identity, and its innovations are independent
        arrays = {name: array for name, array in arrays.items() if name not in ("sensors", "gain")}
        arrays["innovations"] = arrays["innovations"].diagonal()
    if loop.n_estimated:
        arrays["at_rest"] = loop.estimator.at_rest
    return arrays


def _count_references(state_names: tuple[str, ...]) -> int:
    endings = (tuple(f"reference {i}" for i in range(count)) for count in range(1, len(state_names)))
    return next((len(ending) for ending in endings if state_names[-len(ending) :] == ending), 0)
