"""The cases of a controller's self-test, which templates/self_test.c runs. The same law always gives the same cases.

A result passes within the span of Python's results for slightly moved copies of its case, so that rounding onto the
other side of a split is no failure.
"""

from functools import partial

import numpy as np

from raddt_layer.export.c.writer import Tables, self_test_tables

from ..loop.design import center_of
from ..loop.loop import NOT_FINITE, RANGE_SLACK, BatchLoop
from .law import Law

LOOP_STEPS = 3  # so that a missing reading can have a step before it and one after

_COPIES = 64
_MOVE = 2e-6  # of each number's size: some tens of float32 roundings

_LAW_CASES = 24  # more would try more leaves, and take more flash
_LAW_TOLERANCE = 1e-5  # of the spread of each input: room for the rounding of a leaf's sum

_LOOP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.01)  # of each case's signals, as a share of the domain
_LOOP_INNOVATION = 0.01  # of the domain: by so much the measured state differs from x0
_LOOP_FAR = 30  # times its range: the last case's setpoint, which is then likely to be unreachable
_LOOP_TOLERANCE = 1e-4  # of the spread of each result: room for the rounding of sums


def of_law(law: Law) -> Tables:
    """From a state to [input, status]. The last state has a NaN, and may give any input."""
    rng = np.random.default_rng(0)
    x = _law_states(law.safeguards.domain, rng)
    copies = _moved_copies(x, rng)
    u = law(copies)
    status = law.safeguards.status(copies, u)
    is_clear = (status == status[0]).all(axis=0)  # on the border of the shield's set, rounding decides the status
    spans = _spans(u[:, is_clear], _LAW_TOLERANCE)
    low, high = (np.column_stack([end, status[0, is_clear]]) for end in spans)

    any_input = np.full(u.shape[-1], np.inf)
    given = np.vstack([x[is_clear], [np.nan, *x[-1, 1:]]])
    low, high = np.vstack([low, [*-any_input, NOT_FINITE]]), np.vstack([high, [*any_input, NOT_FINITE]])
    return self_test_tables("test", given, low, high, np.float32)


def of_loop(law: Law) -> Tables:
    """From [x0, u0, y, reference, measured] to [augmented state, input] after some steps. One may lack a reading."""
    design = law.loop_design
    rng = np.random.default_rng(0)
    parts = _loop_signals(law, rng)
    signals = np.hstack(parts).astype(np.float32).astype(np.float64)
    copies = _moved_copies(signals, rng).reshape(-1, signals.shape[1])
    x0, u0, y, reference, measured = np.hsplit(copies, np.cumsum([part.shape[1] for part in parts[:-1]]))

    loop = BatchLoop(design, law.__call__, len(copies), x0, u0, at_rest=True)
    case = np.arange(len(copies))[:, None] % len(signals)
    is_failing_sensor = np.arange(y.shape[1]) == case % y.shape[1]
    for step in range(LOOP_STEPS):
        is_missing = is_failing_sensor & (step == case % (LOOP_STEPS + 1))
        u = loop.step(np.where(is_missing, np.nan, y), reference, measured)
    results = np.hstack([loop.state, u]).reshape(_COPIES, len(signals), -1)
    return self_test_tables("loop_test", signals, *_spans(results, _LOOP_TOLERANCE), np.float32)


def _spans(results: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Low and high of the results (copies, cases, numbers), widened by this share of their spread and by rounding."""
    tolerance = share * np.ptp(results, axis=(0, 1)) + RANGE_SLACK * np.abs(results).max(axis=0)
    return results.min(axis=0) - tolerance, results.max(axis=0) + tolerance


def _drawn(box: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(cases, size): each from a copy of the box that is shrunk to its share."""
    low, high = box
    center = center_of(box)
    return np.asarray(center + shares[:, None] * (rng.uniform(low, high, (len(shares), len(low))) - center))


def _moved_copies(cases: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(copies, cases, numbers)."""
    return cases + _MOVE * np.abs(cases) * rng.choice([-1, 1], (_COPIES, *cases.shape))


def _law_states(domain: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(cases, states), in float32's values: from the whole domain down to the guard, and last one beyond the domain."""
    low, high = domain
    scales = np.minimum(np.geomspace(100, 0.003, _LAW_CASES), 1)  # about half keep their size
    inside = _drawn(domain, scales, rng)
    beyond = 2 * high - low + 1
    return np.vstack([inside.clip(low, high), beyond]).astype(np.float32).astype(np.float64)


def _loop_signals(law: Law, rng: np.random.Generator) -> list[np.ndarray]:
    """x0, u0, y, reference and measured, each (cases, size) and absolute."""
    design = law.loop_design
    n_plant = len(design.state_names)
    draw = partial(_drawn, shares=np.array(_LOOP_SIZES), rng=rng)
    domain = law.safeguards.domain
    states = draw(domain)
    x0 = states[:, :n_plant]
    y = x0 + _LOOP_INNOVATION * draw((domain - domain.mean(axis=0))[:, :n_plant])
    if design.estimator is not None:
        y = y @ design.estimator.sensors.T
    reference = draw(design.reference_box)
    if design.target is not None:
        reference[-1] = _LOOP_FAR * rng.uniform(*design.reference_box)
    u0, measured = law(states) + design.u_op, draw(design.measured_box) + design.measured_op
    return [x0 + design.x_op, u0, y + design.y_op, reference + design.reference_op, measured]
