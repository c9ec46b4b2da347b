"""Which shield a problem gets: one around an invariant polytope if that is found and proved, or else a look-ahead."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raddt_layer.frozen.regions import span

from ..controller.safeguards import Safeguards, round_inward, round_to_float32
from ..controller.shield import Shield, guard_within
from ..polytopes import PolytopeError, TooLarge
from ..problem.formulation import Formulation
from ..problem.guard import Guard
from ..problem.linear.formulation import LinearFormulation
from ..problem.model import Model
from ..verify.proofs.invariance import Subplant, constrained_states, flaw_of
from ..verify.runs import ClosedLoop, Simulation
from ..verify.starts import feasible_starts
from .invariant_set import REACH, PolytopeSearch

_CONTRACTIONS = (0.99, 0.997, 0.999)  # each gives a larger set than the one before, with more rows
_AMPLE_SHARE = 0.99  # of the feasible sample states: a set that holds so many ends the search
_LEAST_SHARE = 0.8  # and one that holds fewer would override the MPC too often
_LEAST_GUARD = 0.25  # of its radius: a guard that is shrunk further would leave offsets to the trees
_MOST_DIMENSIONS = 8  # of states and inputs together

_STARTS = 1000  # feasible sample states, on which a set's share is measured
_RUNS = 100  # of the exact controller, which show how far states and inputs go
_RUN_STEPS = 100

_SWEEPS_BEFORE_TURNS = 3
_LOOKAHEAD_STEPS = 10  # further ahead the rows seldom bind, and they cost bytes and time
_LOOKAHEAD_SWEEPS = 8
_LOOKAHEAD_SLACK = 1e-3  # of a constraint's scale: what the sweeps may leave


class Design(NamedTuple):
    """A problem's shield, and why that is no proved one. A problem without hard constraints has neither."""

    shield: Shield | None = None
    obstacle: str | None = None


def design_shield(formulation: Formulation, max_bytes: float = np.inf) -> Design:
    """There is none unless the problem is a linear MPC with hard constraints, and one fits into `max_bytes`."""
    if not (isinstance(formulation, LinearFormulation) and formulation.has_hard_bounds):
        return Design()
    rng = np.random.default_rng(0)  # a problem has one shield, whatever the seed of its trees
    guard = formulation.guard(rng)
    starts = feasible_starts(formulation, _STARTS, rng)[0].x
    visited = _visited(formulation, starts[:_RUNS], guard)

    try:
        proved = _proved_design(formulation, guard, starts, visited, max_bytes)
    except PolytopeError as error:
        proved = Design(obstacle=f"the search for its set failed: {error}")
    if proved.shield is not None:
        return proved
    shield = _lookahead_shield(formulation, visited)
    return Design(shield if shield.nbytes <= max_bytes else None, proved.obstacle)


def _proved_design(
    formulation: Formulation, guard: Guard | None, starts: np.ndarray, visited: np.ndarray, max_bytes: float
) -> Design:
    """Of ever larger polytopes, the one that holds most of the `starts`. Or else what was wrong, and what to do."""
    subplant = Subplant(formulation)
    if len(subplant.units) > _MOST_DIMENSIONS:
        too_many = f"the inputs and the states that move a bounded one are more than {_MOST_DIMENSIONS} together"
        return Design(obstacle=too_many)
    search = PolytopeSearch(subplant, visited[:, _columns(formulation, subplant.states)])
    sweeps = _SWEEPS_BEFORE_TURNS if formulation.n_inputs > 1 else 0

    best, best_share, obstacle = None, _LEAST_SHARE, None
    for contraction in _CONTRACTIONS:
        try:
            shield = _stored(formulation, subplant.states, *search.shield_rows(contraction), sweeps)
        except PolytopeError as error:
            obstacle = obstacle or f"the search for its set failed: {error}"  # the fault of a found set says more
            if isinstance(error, TooLarge):
                break
            continue  # a slow plant may need a milder contraction
        if shield.nbytes > max_bytes:
            obstacle = obstacle or "it would take too many bytes. Raise max_bytes"
            break
        safeguards = Safeguards.around(formulation.model, None, formulation.model.sample_box, shield)
        share = safeguards.share_held(starts)
        if share <= best_share:
            advice = "Narrow the sample box or the disturbances"
            obstacle = f"its set would hold only {share:.0%} of the feasible sample states. {advice}"
        elif not _spares(shield, guard, formulation):
            obstacle = "it would leave the plant too little room to rest. Keep the setpoints further from the bounds"
        elif (obstacle := flaw_of(safeguards, formulation)) is None:
            best, best_share = shield, share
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
    exact = ClosedLoop(formulation, formulation.exact_law(), starts, guard)
    runs = Simulation(exact, record=True).advance(_RUN_STEPS).result()
    on_the_way = np.hstack([runs.visits.x, runs.visits.u])[~runs.diverged[runs.visits.run]]
    largest_moves = np.outer([-1, 1], formulation.input_range).clip(*formulation.model.u_bounds)
    return np.vstack([np.hstack([formulation.model.sample_box, largest_moves]), on_the_way])


def _lookahead_shield(formulation: LinearFormulation, visited: np.ndarray) -> Shield:
    """A shield that needs no polytope: its rows are each constraint some steps ahead, if later inputs do their best.

    A move that breaks such a row passes a bound whatever follows. So the rows never correct exact MPC, nor the guard.
    The converse is not true, since the later inputs cannot do their best for all rows at once: nothing is proved.
    """
    model, scales = formulation.model, formulation.scales
    states, reach = constrained_states(model), REACH * np.abs(visited).max(axis=0)
    rows, bounds = [], []
    for ahead, matrix, limits in _rows_by_step(model, min(formulation.horizon, _LOOKAHEAD_STEPS)):
        largest = np.abs(matrix) @ reach
        can_break = (limits[0] > -largest) | (limits[1] < largest)
        is_useful = (can_break & matrix[:, len(model.A) :].any(axis=1)) | (ahead == 0)  # the input must steer it
        rows.append((matrix / scales[:, None])[is_useful][:, _columns(formulation, states)])
        bounds.append((limits / scales)[:, is_useful])
    shield = _stored(formulation, states, np.vstack(rows), np.hstack(bounds), _LOOKAHEAD_SLACK, _LOOKAHEAD_SWEEPS)
    return replace(shield, in_turn=False)


def _columns(formulation: Formulation, states: tuple[int, ...]) -> list[int]:
    """The places of these states, and of all inputs, in [x, u]."""
    return [*states, *range(formulation.n_states, formulation.n_states + formulation.n_inputs)]


def _stored(
    formulation: Formulation, states: tuple[int, ...], rows: np.ndarray, bounds: np.ndarray, slack: float, sweeps: int
) -> Shield:
    """With its numbers rounded to float32."""
    rows, weights = round_to_float32(rows), round_to_float32(formulation.input_range**2)
    return Shield(states, rows, round_inward(bounds), float(np.float32(slack)), weights, sweeps, in_turn=True)


def _rows_by_step(model: Model, steps: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The steps after this one, and a row and its bounds for each constraint then."""
    on_states, on_input = model.on_step(model.rows)
    bounds = model.rows.bounds.T
    yield 0, np.hstack([on_states, on_input]), bounds

    by_inputs = bounds  # what is left of the bounds if each later input is anywhere within its own
    by_changes = bounds  # or if each differs from the one before by anything within its rate limits
    on_held_input = on_input
    for ahead in range(1, steps):
        by_inputs = by_inputs - span(on_input, model.u_bounds)[::-1]
        if model.du_bounds is not None:
            by_changes = by_changes - span(on_held_input, model.du_bounds)[::-1]
        on_input = on_states @ model.B
        on_states = on_states @ model.A
        on_held_input = on_held_input + on_input
        yield ahead, np.hstack([on_states, on_input]), by_inputs
        if model.du_bounds is not None:
            yield ahead, np.hstack([on_states, on_held_input]), by_changes
