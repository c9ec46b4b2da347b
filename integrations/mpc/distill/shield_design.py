"""Which shield a problem gets: one around an invariant polytope if that is found and proved, or else a look-ahead."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..controller.safeguards import Safeguards, round_inward, round_to_float32
from ..controller.shield import Shield, guard_within
from ..polytopes import Halfspaces, PolytopeError, TooLarge
from ..problem.formulation import Formulation
from ..problem.guard import Guard
from ..problem.linear import LinearFormulation
from ..problem.model import Model
from ..verify.proofs.invariance import Subplant, constrained_states, flaw_of
from ..verify.runs import Simulation
from ..verify.starts import StateFeedback, feasible_starts
from .invariant_set import SLACK, PolytopeSearch

_CONTRACTIONS = (0.99, 0.997, 0.999)  # each gives a larger set than the one before, with more rows
_AMPLE_SHARE = 0.99  # of the feasible sample states: a set that holds so many ends the search
_LEAST_SHARE = 0.8  # and one that holds fewer would override the MPC too often
_LEAST_GUARD = 0.25  # of its radius: a guard that is shrunk further would leave offsets to the trees
_MOST_DIMENSIONS = 8  # of states and inputs together

_STARTS = 1000  # feasible sample states, on which a set's share is measured
_RUNS = 100  # of the exact controller, which show how far states and inputs go
_RUN_STEPS = 100
_REACH = 2  # times as far as that is left free

_SWEEPS_BEFORE_TURNS = 3
_LOOKAHEAD_SWEEPS = 8
_LOOKAHEAD_SLACK = 1e-3  # of a constraint's scale: what the sweeps may leave
_ROW_ERROR = 2.0**-20  # a polytope's rows are scaled so that each may be rounded by this, and one slack serves all
_SAME_ROW = 9  # decimals in which two sides of one row agree


# Why a problem gets no shield that is proved, and what its user can do about that.
_TOO_MANY_BYTES = "it would take too many bytes. Raise max_bytes"
_TOO_MANY_STATES = f"the inputs and the states that move a bounded one are more than {_MOST_DIMENSIONS} together"
_TOO_SMALL = "its set would hold only {:.0%} of the feasible sample states. Narrow the sample box or the disturbances"
_NO_ROOM = "it would leave the plant too little room to rest. Keep the setpoints further from the bounds"
_NO_SET = "the search for its set failed: {}"

_LOOKAHEAD_STEPS = 10  # further ahead the rows seldom bind, and they cost bytes and time


class Design(NamedTuple):
    """A problem's shield, and why that is no proved one. A problem without hard constraints has neither."""

    shield: Shield | None = None
    obstacle: str | None = None


def design_shield(formulation: Formulation, max_bytes: float = np.inf) -> Design:
    """There is none unless the problem is a linear MPC with hard constraints, and one fits into `max_bytes`."""
    if not isinstance(formulation, LinearFormulation) or formulation.soft_weight is not None:
        return Design()
    if len(formulation.model.rows.names) == 0:
        return Design()

    rng = np.random.default_rng(0)  # a problem has one shield, whatever the seed of its trees
    guard = formulation.guard(rng)
    starts = feasible_starts(formulation, _STARTS, rng)[0].x
    visited = _visited(formulation, starts[:_RUNS], guard)

    proved = _proved_design(formulation, guard, starts, visited, max_bytes)
    if proved.shield is not None:
        return proved
    shield = _lookahead_shield(formulation, visited)
    return Design(shield if shield.nbytes <= max_bytes else None, proved.obstacle)


def _proved_design(
    formulation: Formulation, guard: Guard | None, starts: np.ndarray, visited: np.ndarray, max_bytes: float
) -> Design:
    """The polytope that holds most of the `starts`, or else what was wrong with the last that was tried."""
    best = None
    best_share = _LEAST_SHARE
    obstacle = None
    for shield, failure in _polytope_designs(formulation, visited):
        if shield is None:
            obstacle = obstacle or failure  # the fault of a set that was found says more
            continue
        if shield.nbytes > max_bytes:
            obstacle = obstacle or _TOO_MANY_BYTES
            break
        safeguards = Safeguards.around(formulation.model, None, formulation.model.sample_box, shield)
        share = safeguards.share_held(starts)
        if share <= best_share:
            obstacle = _TOO_SMALL.format(share)
        elif not _spares(shield, guard, formulation):
            obstacle = _NO_ROOM
        elif (flaw := flaw_of(safeguards, formulation)) is not None:
            obstacle = flaw
        else:
            best = shield
            best_share = share
        if best_share >= _AMPLE_SHARE:
            break
    return Design(obstacle=obstacle) if best is None else Design(best)


def _spares(shield: Shield, guard: Guard | None, formulation: Formulation) -> bool:
    """Whether the shield leaves the plant room to come to rest, at all setpoints for which the guard is sized."""
    if guard is None:
        return False  # the plant rests on a bound, from which a polytope would keep it off
    shrunk = guard_within(shield, guard, formulation.frame)
    return shrunk is not None and _LEAST_GUARD * np.abs(shrunk.shape).max() <= np.abs(guard.shape).max()


def _visited(formulation: Formulation, starts: np.ndarray, guard: Guard | None) -> np.ndarray:
    """(points, states + inputs): two corners of the sample box, and where the exact controller goes."""
    exact = StateFeedback(formulation, formulation.exact_law(), starts, guard)
    runs = Simulation(exact, record=True).advance(_RUN_STEPS).result()
    on_the_way = np.hstack([runs.visits.x, runs.visits.u])[~runs.diverged[runs.visits.run]]
    largest_moves = np.outer([-1, 1], formulation.input_range).clip(*formulation.model.u_bounds)
    return np.vstack([np.hstack([formulation.model.sample_box, largest_moves]), on_the_way])


def _polytope_designs(formulation: Formulation, visited: np.ndarray) -> Iterator[Design]:
    """Ever larger polytopes, not yet proved, while the budget lasts. A search that fails gives its cause instead."""
    try:
        subplant = Subplant(formulation)
        if len(subplant.units) > _MOST_DIMENSIONS:
            yield Design(obstacle=_TOO_MANY_STATES)
            return
        variables = visited[:, _columns(formulation, subplant.states)]
        farthest = (np.abs(variables - subplant.centre) / subplant.units).max(axis=0)
        reach = _REACH * np.maximum(farthest, subplant.given_reach()).clip(min=1)
        search = PolytopeSearch(subplant, formulation.model, reach)
    except PolytopeError as error:
        yield Design(obstacle=_NO_SET.format(error))
        return
    for contraction in _CONTRACTIONS:
        try:
            halfspaces = search.shield_rows(contraction)
        except PolytopeError as error:
            yield Design(obstacle=_NO_SET.format(error))
            if isinstance(error, TooLarge):
                return
            continue  # a slow plant may need a milder contraction
        rows, bounds = _two_sided(halfspaces, subplant, search.extent)
        sweeps = _SWEEPS_BEFORE_TURNS if formulation.n_inputs > 1 else 0
        yield Design(_stored(formulation, subplant.states, rows, bounds, SLACK * _ROW_ERROR, sweeps, in_turn=True))


def _two_sided(halfspaces: Halfspaces, subplant: Subplant, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their bounds (2, rows) in the user's units, where opposite half-spaces share a row."""
    scales = subplant.row_errors(halfspaces.normals / subplant.units, extent) / _ROW_ERROR
    normals = halfspaces.normals / scales[:, None]
    limits = halfspaces.limits / scales
    signs = np.sign(normals[np.arange(len(normals)), (normals != 0).argmax(axis=1)])
    normals = normals * signs[:, None]
    _, first, row_of = np.unique(normals.round(_SAME_ROW), axis=0, return_index=True, return_inverse=True)

    bounds = np.full((2, len(first)), [[-np.inf], [np.inf]])
    np.maximum.at(bounds[0], row_of[signs < 0], -limits[signs < 0])
    np.minimum.at(bounds[1], row_of[signs > 0], limits[signs > 0])
    rows = normals[first] / subplant.units
    return rows, bounds + rows @ subplant.centre


def _lookahead_shield(formulation: LinearFormulation, visited: np.ndarray) -> Shield:
    """A shield that needs no polytope: its rows are each constraint some steps ahead, if later inputs do their best.

    A move that breaks such a row passes a bound whatever follows. So the rows never correct exact MPC, nor the guard.
    The converse is not true, since the later inputs cannot do their best for all rows at once: nothing is proved.
    """
    reach = _REACH * np.abs(visited).max(axis=0)
    rows, bounds = _lookahead_rows(formulation.model, formulation.scales, formulation.horizon, reach)
    states = constrained_states(formulation.model)
    rows = rows[:, _columns(formulation, states)]
    return _stored(formulation, states, rows, bounds, _LOOKAHEAD_SLACK, _LOOKAHEAD_SWEEPS, in_turn=False)


def _columns(formulation: Formulation, states: tuple[int, ...]) -> list[int]:
    """The places of these states, and of all inputs, in [x, u]."""
    return [*states, *range(formulation.n_states, formulation.n_states + formulation.n_inputs)]


def _stored(
    formulation: Formulation,
    states: tuple[int, ...],
    rows: np.ndarray,
    bounds: np.ndarray,
    slack: float,
    sweeps: int,
    in_turn: bool,
) -> Shield:
    """With its numbers rounded to float32."""
    return Shield(
        states=states,
        rows=round_to_float32(rows),
        bounds=round_inward(bounds),
        slack=float(np.float32(slack)),
        weights=round_to_float32(formulation.input_range**2),
        sweeps=sweeps,
        in_turn=in_turn,
    )


def _lookahead_rows(model: Model, scales: np.ndarray, horizon: int, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows (rows, states + inputs) and their bounds (2, rows), in units of the constraints' `scales`.

    Only the first step's rows are kept if no state and input within `reach`, (states + inputs,), can break them.
    """
    rows = []
    bounds = []
    for ahead, matrix, limits in _rows_by_step(model, min(horizon, _LOOKAHEAD_STEPS)):
        largest = np.abs(matrix) @ reach
        can_break = (limits[0] > -largest) | (limits[1] < largest)
        is_steered = matrix[:, len(model.A) :].any(axis=1)
        is_useful = (can_break & is_steered) | (ahead == 0)
        rows.append((matrix / scales[:, None])[is_useful])
        bounds.append((limits / scales)[:, is_useful])
    return np.vstack(rows), np.hstack(bounds)


def _rows_by_step(model: Model, steps: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The steps after this one, and a row and its bounds for each constraint then."""
    on_states, on_input = model.on_step(model.rows)
    bounds = model.rows.bounds.T
    yield 0, np.hstack([on_states, on_input]), bounds

    by_inputs = bounds  # what is left of the bounds if each later input is anywhere within its own
    by_changes = bounds  # or if each differs from the one before by anything within its rate limits
    on_held_input = on_input
    for ahead in range(1, steps):
        by_inputs = by_inputs - _range(on_input, model.u_bounds)[::-1]
        if model.du_bounds is not None:
            by_changes = by_changes - _range(on_held_input, model.du_bounds)[::-1]
        on_input = on_states @ model.B
        on_states = on_states @ model.A
        on_held_input = on_held_input + on_input
        yield ahead, np.hstack([on_states, on_input]), by_inputs
        if model.du_bounds is not None:
            yield ahead, np.hstack([on_states, on_held_input]), by_changes


def _range(matrix: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(2, rows): the lowest and highest matrix @ u for u in the box, which may be infinite."""
    ends = matrix * np.where(matrix == 0, 0, box[:, None])
    return np.stack([ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)])
