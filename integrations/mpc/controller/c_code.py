"""A law as one C99 file: its trees' own C, and around that the guard, the limits, the shield and a self-test."""

import numpy as np

from raddt_layer.export import to_c, to_c_header

from . import c_templates as templates
from . import loop_code, shield_c
from .c_tables import FLOAT_BYTES, table_text
from .law import Law

# Return addresses, saved registers and float routines, from the self-test down to a tree, on an ATmega with -Os.
_CALL_BYTES = 256

_TEST_STATES = 24  # more would try more leaves, and take more flash
_TEST_NEIGHBOURS = 64  # slightly moved copies of each test state
_TEST_MOVE = 2e-6  # of each state's size: some tens of float32 roundings
_TEST_TOLERANCE = 1e-5  # of the spread of each input: room for the rounding of a leaf's sum


def source(law: Law, name: str) -> str:
    _check_name(law, name)
    sizes = _sizes(law)
    opening = [_comment(law), templates.PROTOTYPES.format(), loop_code.declarations(law)]
    # The trees hold float32 already, and the report's proofs allow for its rounding.
    trees = [to_c(tree, f"{name}_tree{j}", check_precision=False) for j, tree in enumerate(law.trees)]
    closing = [
        templates.CHIP_CHECKS.format(**sizes, ram_bytes=_ram_bytes(law)),
        table_text(law.safeguards.tables()) + "\n",
        _predict_function(law, sizes),
        loop_code.functions(law, _ram_bytes(law)),
        _self_test_function(law, sizes),
    ]
    # An @ in a tree's comment is the user's text, and stays.
    return "\n".join([_named(opening, name), *trees, _named(closing, name)])


def header(law: Law, name: str) -> str:
    _check_name(law, name)
    sizes = _sizes(law)
    comment = _comment(law)
    prototypes = [templates.PROTOTYPES.format(), loop_code.size_macros(law), loop_code.declarations(law)]
    text = templates.HEADER.format(**sizes, comment=comment, prototypes="\n".join(prototypes))
    return _named([text], name)


def _check_name(law: Law, name: str) -> None:
    """A controller may have the names that a tree may have, so a tree's export is left to refuse the others."""
    to_c_header(law.trees[0], name)


def _comment(law: Law) -> str:
    shield_comment = "" if law.safeguards.shield is None else shield_c.COMMENT
    return templates.COMMENT.format(**_sizes(law), shield_comment=shield_comment)


def _named(pieces: list[str], name: str) -> str:
    return "\n".join(pieces).replace("@", name)


def _sizes(law: Law) -> dict[str, int]:
    """The fields that the templates share."""
    return {
        "n_states": len(law.state_names),
        "n_inputs": len(law.trees),
        "nbytes": law.nbytes,
        "multiply_adds": law.multiply_adds,
    }


def _ram_bytes(law: Law) -> int:
    """The caller's x and u, the array `value`, the arrays of one tree and of the shield, and the calls."""
    n_states = len(law.state_names)
    n_inputs = len(law.trees)
    clips_states = any(tree.input_clip is not None for tree in law.trees)
    in_tree = 1 + n_states if clips_states else 1
    in_shield = 0 if law.safeguards.shield is None else shield_c.stack_floats(law.safeguards.shield)
    return (n_states + 2 * n_inputs + in_tree + in_shield) * FLOAT_BYTES + _CALL_BYTES


def _predict_function(law: Law, sizes: dict[str, int]) -> str:
    safeguards = law.safeguards
    trees = "".join(templates.TREE_CALL.format(j=j) for j in range(len(law.trees)))
    guard = ""
    if safeguards.guard is not None:
        guard = templates.GUARD.format(**sizes, n_errors=len(safeguards.guard.shape))
    rates = ""
    if safeguards.du_bounds is not None:
        rates = templates.RATE_LIMITS.format(**sizes, previous=safeguards.previous_input)
    shield = ""
    shield_functions = ""
    if safeguards.shield is not None:
        shield = shield_c.call(safeguards.shield, safeguards.previous_input)
        shield_functions = shield_c.functions(safeguards.shield)
    return templates.PREDICT.format(
        **sizes, trees=trees, guard=guard, rates=rates, shield=shield, shield_functions=shield_functions
    )


def _self_test_function(law: Law, sizes: dict[str, int]) -> str:
    rng = np.random.default_rng(0)  # the same law always gives the same file
    x = _test_states(law.safeguards.domain, rng)
    nearby = x + _TEST_MOVE * np.abs(x) * rng.choice([-1, 1], (_TEST_NEIGHBOURS, *x.shape))
    u = law(nearby)
    status = law.safeguards.status(nearby, u)
    is_clear = (status == status[0]).all(axis=0)  # on the border of the shield's set, rounding decides the status
    x = x[is_clear]
    status = status[:1, is_clear]
    low, high = _accepted_inputs(u[:, is_clear])
    loop_test, loop_test_bytes = loop_code.self_test(law)
    flash_bytes = sizes["nbytes"] + loop_test_bytes + FLOAT_BYTES * (x.size + low.size + high.size + status.size)
    tables = table_text({"test_x": x, "test_low": low, "test_high": high, "test_status": status})
    return templates.SELF_TEST.format(
        **sizes, tables=tables, count=len(x), flash_bytes=flash_bytes, loop_test=loop_test
    )


def _test_states(domain: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(tests, states), in float32's values: from the whole domain down to the guard, and last one beyond the domain."""
    low, high = domain
    scales = np.minimum(np.geomspace(100, 0.003, _TEST_STATES), 1)  # about half keep their size, the rest near 0
    inside = rng.uniform(low, high, (_TEST_STATES, len(low))) * scales[:, None]
    beyond = 2 * high - low + 1
    return np.vstack([inside.clip(low, high), beyond]).astype(np.float32).astype(np.float64)


def _accepted_inputs(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest inputs (tests, inputs) that pass the self-test.

    They span the inputs u (neighbours, tests, inputs) at slightly moved states, so that rounding onto the other side of
    a split is no failure.
    """
    tolerance = _TEST_TOLERANCE * np.ptp(u, axis=(0, 1))
    return u.min(axis=0) - tolerance, u.max(axis=0) + tolerance
