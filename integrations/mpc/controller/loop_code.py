"""The C of the loop around a law. `c_code` puts these pieces into the law's file and header."""

import json
import re

import numpy as np

from ..problem import target
from ..problem.estimator import LEAST_DOUBT
from ..problem.formulation import uniform
from ..problem.loop import LARGEST_SIGNAL, RANGE_SLACK, BatchLoop
from ..problem.loop_design import LoopDesign
from . import loop_tables
from . import loop_templates as templates
from .c_tables import FLOAT_BYTES, table_text
from .law import Law

# For the search of the nearest reachable setpoint, whose numbers are of a size near 1.
_TOLERANCE = 1e-5  # passing a side by less is float32's rounding
_PARALLEL = 1e-10  # the squared sine below which a normal lies in the span of others
_TURNS_PER_SIDE = 4  # each turn takes or frees one side, and a side is seldom taken twice

_TEST_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.01)  # of each test's signals, as a share of the domain
_TEST_STEPS = 3  # so that a missing reading can have a step before it and one after
_TEST_INNOVATION = 0.01  # of the domain: by so much the measured state differs from x0
_TEST_FAR = 30  # times its range: the last test's setpoint, which is then likely to be unreachable
_TEST_NEIGHBOURS = 64  # slightly moved copies of each test
_TEST_MOVE = 2e-6  # of each signal's size: some tens of float32 roundings
_TEST_TOLERANCE = 1e-4  # of the spread of each result: room for the rounding of sums


def declarations(law: Law) -> str:
    """The loop's type and prototypes, with their comment."""
    design = law.loop_design
    sizes = _sizes(design)
    fields = _needed(
        (templates.PREDICTION_FIELD, design.filter),
        (templates.DOUBT_FIELDS, design.bridges_gaps),
        (templates.GIVEN_FIELD, sizes["n_given"]),
        (templates.TAKE_OVER_FIELD, design.n_estimated),
    )
    return templates.DECLARATIONS.format(
        **sizes,
        fields="".join(fields).format(**sizes),
        signals=_signal_list(design),
        largest=LARGEST_SIGNAL,
        on_gap=templates.GAP_IS_BRIDGED if design.bridges_gaps else templates.GAP_FAILS,
    )


def size_macros(law: Law) -> str:
    return templates.SIZES.format(**_sizes(law.loop_design))


def functions(law: Law, predict_ram_bytes: int) -> str:
    """The loop's tables and code, which must follow `NAME_predict`."""
    design = law.loop_design
    sizes = _sizes(design)
    tables = loop_tables.tables(law.loop)
    pieces = []
    if tables:
        pieces.append(templates.RAM_CHECK.format(ram_bytes=predict_ram_bytes + _ram_bytes(design, sizes)))
        pieces.append(table_text(tables) + "\n")
    pieces.append(_table_readers(tables, sizes))
    helpers = _needed(
        (templates.SIGNALS, True),
        (templates.IS_MISSING, sizes["n_given"] or design.bridges_gaps or design.n_estimated),
        (templates.STORE, sizes["n_given"]),
        (templates.SENSE, design.filter),
        (templates.CORRECT, design.estimator),
        (templates.TAKE_OVER, design.n_estimated),
        (templates.BRIDGE, design.bridges_gaps),
        (templates.ADVANCE, design.filter),
    )
    pieces.append(
        "\n".join(helpers).format(**sizes, largest=LARGEST_SIGNAL, slack=RANGE_SLACK, least_doubt=LEAST_DOUBT)
    )
    if design.target is not None:
        pieces.append(_target_functions(design.target, sizes))
    starts = _needed((templates.FIRST_PREDICTION, design.filter), (templates.WILL_TAKE_OVER, design.n_estimated))
    pieces.append(templates.INIT.format(**sizes, first_estimate="".join(starts).format(**sizes)))
    pieces.append(_step_function(design, sizes, has_shield=law.safeguards.shield is not None))
    return "\n".join(pieces)


def self_test(law: Law) -> tuple[str, int]:
    """The function `NAME_loop_self_test`, and the bytes of its tables."""
    rng = np.random.default_rng(0)  # the same law always gives the same file
    signals = _test_signals(law, rng)
    low, high = _accepted_results(law, signals, rng)
    tables = {"loop_test_signals": signals, "loop_test_low": low, "loop_test_high": high}
    text = templates.SELF_TEST.format(
        **_sizes(law.loop_design),
        tables=table_text(tables),
        count=len(signals),
        n_steps=_TEST_STEPS,
        n_signals=signals.shape[1],
        n_results=low.shape[1],
    )
    return text, FLOAT_BYTES * sum(table.size for table in tables.values())


def _needed(*pieces: tuple[str, object]) -> list[str]:
    """Those of the pieces for which this loop has what stands beside them."""
    return [text for text, reason in pieces if reason]


def _sizes(design: LoopDesign) -> dict[str, int]:
    """The fields that the templates share."""
    n_plant = len(design.state_names)
    n_inputs = len(design.input_names)
    n_measured = len(design.measured_names)
    n_references = len(design.tracked_names)
    n_disturbances = n_measured + design.n_estimated
    return {
        "n_plant": n_plant,
        "n_inputs": n_inputs,
        "n_sensors": len(design.sensor_names),
        "n_measured": n_measured,
        "n_references": n_references,
        "n_given": n_measured + n_references,
        "n_disturbances": n_disturbances,
        "n_estimate": n_plant + design.n_estimated,
        "n_known": n_plant + n_disturbances + n_inputs,
        "n_unknowns": n_plant + design.n_estimated + len(design.sensor_names),
        "n_rest": len(design.sensor_names) + n_measured + n_inputs,
        "n_longer": design.n_longer_states,
        "first_measured": design.n_longer_states - n_references - n_disturbances,
        "first_reference": design.n_longer_states - n_references,
    }


def _ram_bytes(design: LoopDesign, sizes: dict[str, int]) -> int:
    """Beyond `NAME_predict`'s: the rest of the loop, the caller's signals, and the arrays of the deepest call."""
    in_loop = sizes["n_inputs"] + sizes["n_estimate"] + sizes["n_given"] + 2
    signals = sizes["n_sensors"] + sizes["n_given"] + sizes["n_inputs"]
    n_sides = sizes["n_references"] + 1
    in_target = 2 * n_sides**2 + 8 * n_sides
    in_filter = max(sizes["n_known"], sizes["n_rest"])
    if design.bridges_gaps:
        in_loop += sizes["n_estimate"] * (sizes["n_estimate"] + 1)
        in_filter += sizes["n_unknowns"] * (sizes["n_unknowns"] + 6)
    return FLOAT_BYTES * (in_loop + signals + max(in_target, in_filter))


def _signal_list(design: LoopDesign) -> str:
    arguments = {
        "y": design.sensor_names,
        "reference": design.tracked_names,
        "measured": design.measured_names,
        "u": design.input_names,
        "x0": design.state_names,
    }
    lines: list[str] = []
    for argument, names in arguments.items():
        lines.extend(f" *   {argument}[{i}]  {_quoted(name)}" for i, name in enumerate(names))
        if not names:
            lines.append(f" *   {argument}: the plant has none, so give NULL")
    return "\n".join(lines)


def _quoted(name: str) -> str:
    """As JSON, with an escape for what would end a comment, open one, begin a trigraph or stand for the C's name."""
    return re.sub(r"\*(?=/)|(?<=/)\*|\?(?=\?)|@", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(name))


def _table_readers(tables: dict[str, np.ndarray], sizes: dict[str, int]) -> str:
    """Macros for the tables that may be left out."""
    readers = {}
    for name in ("x_op", "y_op", "u_op", "given_op"):
        readers[name] = f"@_READ(@_{name}, i)" if name in tables else "0.0f"
    if "given_box" in tables:
        readers["given_low"] = "@_READ(@_given_box, i)"
        readers["given_high"] = f"@_READ(@_given_box, {sizes['n_given']}u + (i))"
    elif sizes["n_given"]:  # the references of a loop that is not stored
        readers["given_low"] = f"@_READ(@_domain, {sizes['first_reference']}u + (i))"
        readers["given_high"] = f"@_READ(@_domain, {sizes['n_longer'] + sizes['first_reference']}u + (i))"
    text = "".join(f"#define @_{name.upper()}(i) {reader}\n" for name, reader in readers.items())
    if "estimator_gain" in tables:
        return text + templates.ESTIMATOR_READERS.format(**sizes)
    return text + templates.PREDICTOR_READERS if "estimator_transition" in tables else text


def _target_functions(polytope: target.Target, sizes: dict[str, int]) -> str:
    n_sides, n_limit = polytope.limits.shape
    return templates.TARGET.format(
        **sizes,
        n_sides=n_sides,
        n_limit=n_limit,
        n_turns=_TURNS_PER_SIDE * n_sides,
        tolerance=_TOLERANCE,
        parallel=_PARALLEL,
        margin=target.MARGIN,
        farthest=target.FARTHEST,
    )


def _step_function(design: LoopDesign, sizes: dict[str, int], has_shield: bool) -> str:
    """A shield's move is safe even if the trees overflow, while the last input may not be."""
    return templates.STEP.format(
        **sizes,
        is_usable="1" if design.bridges_gaps else "of_readings == 0",
        overflow_fails="" if has_shield else " || status == 2",
        store=templates.STORE_CALLS.format(**sizes) if sizes["n_given"] else "",
        longer_state=_longer_state(design, sizes),
        range_check=templates.RANGE_CHECK.format(**sizes) if design.tracked_names else "",
        way_back="0" if design.du_bounds is None else templates.WAY_BACK_AT_RATE.format(**sizes),
        absolute_input=templates.ABSOLUTE_INPUT.format(**sizes) if design.u_op.any() else "loop->input[j]",
        advance="" if design.filter is None else templates.ADVANCE_CALL,
    )


def _longer_state(design: LoopDesign, sizes: dict[str, int]) -> str:
    """The statements that fill `loop->state`."""
    if design.estimator is None:
        statements = templates.MEASURED_STATE if design.predictor is None else templates.MEASURED_OR_PREDICTED_STATE
    else:
        statements = templates.BRIDGED_STATE if design.bridges_gaps else templates.CORRECTED_STATE
    if design.n_estimated:
        statements = templates.TAKE_OVER_CALL + statements
    statements = statements.format(**sizes)
    further_parts = [
        ("loop->input", sizes["n_inputs"] if design.has_previous_input else 0),
        ("loop->given", sizes["n_measured"]),
        (f"loop->prediction + {sizes['n_plant']}", design.n_estimated),
        (f"loop->given + {sizes['n_measured']}", sizes["n_references"]),
    ]
    first = sizes["n_plant"]
    for source, count in further_parts:
        if count:
            statements += templates.STATE_PART.format(first=first, source=source, count=count)
        first += count
    return statements if design.target is None else statements + templates.TARGET_CALL


def _test_signals(law: Law, rng: np.random.Generator) -> np.ndarray:
    """(tests, signals): x0, u0, y, reference and measured, absolute and in float32's values."""
    design = law.loop_design
    n = len(design.state_names)
    shares = np.array(_TEST_SIZES)[:, None]

    def draw(box: np.ndarray) -> np.ndarray:
        return np.asarray(shares * uniform(box, len(shares), rng))

    domain = law.safeguards.domain
    longer_states = draw(domain)
    x0 = longer_states[:, :n]
    u0 = law(longer_states)
    y = x0 + _TEST_INNOVATION * draw(domain[:, :n])
    if design.estimator is not None:
        y = y @ design.estimator.sensors.T
    reference = draw(design.reference_box)
    if design.target is not None:
        reference[-1] = _TEST_FAR * rng.uniform(*design.reference_box)
    deviations = np.hstack([x0, u0, y, reference, draw(design.measured_box)])
    return np.asarray(deviations + np.concatenate(_operating_points(design)), np.float32).astype(np.float64)


def _accepted_results(law: Law, signals: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest [longer state, input] (tests, results) that pass the self-test.

    They span the results for slightly moved signals, so that rounding onto the other side of a split is no failure.
    """
    design = law.loop_design
    signs = rng.choice([-1, 1], (_TEST_NEIGHBOURS, *signals.shape))
    moved = (signals + _TEST_MOVE * np.abs(signals) * signs).reshape(-1, signals.shape[1])
    ends = np.cumsum([len(point) for point in _operating_points(design)])
    x0, u0, y, reference, measured = np.hsplit(moved, ends[:-1])
    loop = BatchLoop(design, law.__call__, len(moved), x0, u0, at_rest=True)
    test = np.arange(len(moved))[:, None] % len(signals)
    is_failing_sensor = np.arange(y.shape[1]) == test % y.shape[1]
    for step in range(_TEST_STEPS):
        is_missing = is_failing_sensor & (step == test % (_TEST_STEPS + 1))
        u = loop.step(np.where(is_missing, np.nan, y), reference, measured)
    results = np.hstack([loop.state, u]).reshape(_TEST_NEIGHBOURS, len(signals), -1)
    tolerance = _TEST_TOLERANCE * np.ptp(results, axis=(0, 1)) + RANGE_SLACK * np.abs(results).max(axis=0)
    return results.min(axis=0) - tolerance, results.max(axis=0) + tolerance


def _operating_points(design: LoopDesign) -> list[np.ndarray]:
    """In the order of the test's signals."""
    return [design.x_op, design.u_op, design.y_op, design.reference_op, design.measured_op]
