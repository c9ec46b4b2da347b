"""What holds for every state, not only for sampled ones. It is proved on the float32 tables, with their rounding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..controller.controller import PiecewiseAffineController
from ..controller.safeguards import Safeguards, rate_error, sum_error
from ..problem.formulation import VIOLATION, Problem
from ..problem.guard import room
from ..problem.linear import LinearMPC
from ..problem.model import Model
from .polytopes import Cell
from .regions import Regions, rounding

_BUDGET = 500_000  # rows of all the LPs of one claim
_NEGLIGIBLE = 1e-4
_FLOAT64_DRIFT = 1e-10  # of the guard's radius: what the proof's own arithmetic may leave


class Claim(NamedTuple):
    """One statement of a report about all states.

    Attributes:
        proved: False means that it is refuted, if there is a `state`, or else that it is not known.
        text: the claim, or why it is not proved.
        bound: the number in it, if it has one. For a counterexample that is its own excess, not the worst.
        state: the counterexample; for the jump, where the bound is reached.
    """

    proved: bool
    text: str
    bound: float | None = None
    state: np.ndarray | None = None


def prove(controller: PiecewiseAffineController, problem: Problem) -> dict[str, Claim]:
    claims = {"input bounds": _input_bounds(controller._envelope, problem._model)}
    if not isinstance(problem, LinearMPC):
        sampled = Claim(False, "a plant given as a function can only be sampled.")
        jump = _jump(Regions(controller, problem, None), "the domain")
        return claims | {"local stability": sampled, "state bounds": sampled, "largest jump": jump}
    regions = Regions(controller, problem, problem._tightened(0.0, None))
    claims["local stability"] = _stability(controller._envelope, problem._model)
    if len(problem._model.rows.names):
        guarded = claims["local stability"].proved or controller._envelope.guard is None
        claims["state bounds"] = _state_bounds(controller, problem, regions, guarded)
    return claims | {"largest jump": _jump(regions, "the feasible part of the domain")}


def _input_bounds(envelope: Safeguards, model: Model) -> Claim:
    def within(inner: np.ndarray, outer: np.ndarray, margin: np.ndarray | float = 0.0) -> bool:
        low, high = inner + np.array([[-1], [1]]) * margin
        return bool((low >= outer[0]).all() and (high <= outer[1]).all())

    if not within(envelope.u_bounds, model.u_bounds):
        return Claim(False, f"the controller clips to {envelope.u_bounds.tolist()}, which is wider than the bounds.")
    if model.du_bounds is None:
        return Claim(True, "every input is clipped to its bounds, for any state.")
    margin = rate_error(model, envelope.domain) / 2
    kept = envelope.du_bounds is not None and within(envelope.du_bounds, model.du_bounds, margin)
    if not kept or envelope.previous_input != model.previous:
        return Claim(False, "the controller does not clip to the problem's rate limits.")
    text = "every input is clipped to its bounds, and to its rate limits if the previous one was in bounds and domain."
    return Claim(True, text)


def _stability(envelope: Safeguards, model: Model) -> Claim:
    """In z = shape @ (distance from the equilibrium), the guard is |z| ≤ 1 ± doubt, and |z⁺| ≤ rate |z| + drift."""
    n, guard = model.n_errors, envelope.guard
    if guard is None or len(guard.shape) != n or np.linalg.matrix_rank(guard.shape[:, :n] * model.half_width[:n]) < n:
        return Claim(False, "there is no LQR guard, as the equilibrium lies on a constraint. An offset is possible.")
    (gain, shape), error = guard, rounding(len(model.A))
    square, references = shape[:, :n], np.abs(model.sample_box[:, n:]).max(axis=0)
    spread = np.vstack([np.linalg.inv(square), np.zeros((len(references), n))])  # from z to x
    at_rest = np.abs(model.steady) @ references
    extent = 2 * np.linalg.norm(spread, axis=1) + at_rest
    doubt = np.linalg.norm(np.abs(shape @ model.steady) @ references + error * np.abs(shape) @ extent) + error

    to_z = square @ model.error_map
    closed, noise = to_z @ (model.A + model.B @ gain), error * np.abs(to_z @ model.B) @ np.abs(gain)
    rate = float(np.linalg.norm(closed @ spread, 2) + np.linalg.norm(noise @ np.abs(spread), 2))
    rounding_drift = float(np.linalg.norm(noise @ at_rest))
    plant_drift = float(np.linalg.norm(np.abs(closed @ model.steady) @ references))
    if plant_drift > rounding_drift + _FLOAT64_DRIFT:  # more than the rounding of the stored gain explains
        return Claim(False, "the guard's law does not hold this plant at the references, so there is an offset.")
    drift = plant_drift + rounding_drift
    if not (doubt < 0.1 and rate * (1 + doubt) + drift < 1 - doubt):
        return Claim(False, f"the guard's law may not draw the state inward: its rate is {rate:.6g} a step.")
    both = np.stack(
        [np.maximum(model.u_bounds[0], envelope.u_bounds[0]), np.minimum(model.u_bounds[1], envelope.u_bounds[1])]
    )
    limited = replace(model, u_bounds=both, du_bounds=envelope.du_bounds)
    largest = np.abs(gain) @ extent
    moves = both.clip(-largest, largest)
    input_error = error * np.abs(gain) @ extent + (0 if envelope.du_bounds is None else sum_error(moves))
    if room(limited, gain, square, input_error) < 1 + doubt:
        return Claim(False, "the guard reaches states at which its law may pass a constraint.")
    offset = f"no offset but from rounding (at most {drift / (1 - rate):.1g} of its radius)" if drift else "no offset"
    text = f"a state in the guard stays there, keeps every constraint, and converges with {offset}."
    return Claim(True, f"{text} Each step leaves at most {rate:.4g} of the distance, in the guard's norm.", rate)


def _state_bounds(controller: PiecewiseAffineController, problem: LinearMPC, regions: Regions, guarded: bool) -> Claim:
    model, rows, program = problem._model, problem._model.rows, problem._tightened(0.0, None)
    (on_x, on_u), found = model.on_step(rows), list[Claim]()

    def refuted(cells: list[Cell], points: np.ndarray) -> bool:
        """An LP's optimum is a corner, which may belong to another leaf. So final cells are solved just inside too."""
        pairs = zip(cells, points, strict=True)
        inner = [cell.shrunk(1e-4) for cell, v in pairs if cell.parts is None and cell.value(v) > VIOLATION]
        if inner and (solved := regions.space.maximize(inner[:10])) is not None:
            points = np.vstack([points, solved[1]])
        x = (points[:, : regions.n] * regions.units[: regions.n] * (1 - 1e-5)).astype(np.float32).astype(np.float64)
        excess = problem._excess(x @ on_x.T + controller(x) @ on_u.T)
        kept, now = ~rows.on_states_alone, x @ rows.after.T
        kept = (kept | (now >= rows.bounds[:, 0]) & (now <= rows.bounds[:, 1])).all(axis=1)
        suspects = np.flatnonzero(kept & (excess.max(axis=1) > VIOLATION))
        if len(suspects := suspects[program.solve(x[suspects]).solved]):
            i = suspects[excess[suspects].max(axis=1).argmax()]
            row, worst = excess[i].argmax(), float(excess[i].max())
            text = (
                f"refuted. From {_listed(x[i])}, which is feasible, {rows.names[row]} passes a bound by "
                f"{worst * problem._scales[row]:.3g} ({worst:.1%}). Other states may be worse."
            )
            found.append(Claim(False, text, worst, x[i]))
        return bool(found)

    bound = regions.space.search(
        list(regions.next_step(rows, on_x, on_u, problem._scales)), _NEGLIGIBLE, _BUDGET, refuted
    ).value
    if found:
        return found[0]
    if bound > VIOLATION:
        reason = "an LP failed" if bound == np.inf else f"the LPs only show an excess below {bound:.1%}"
        return Claim(False, f"{reason}, and no counterexample was found.")
    if not guarded:
        return Claim(False, "they hold for the trees, but the guard may pass one.")
    text = f"from any feasible state within bounds and domain, one step passes no bound by more than {_up(bound)}."
    return Claim(True, text, bound)


def _jump(regions: Regions, where: str) -> Claim:
    bound, point = regions.space.search(list(regions.jumps()), _NEGLIGIBLE, 2 * _BUDGET)
    if point is None and bound > _NEGLIGIBLE:
        return Claim(False, "an LP failed." if bound == np.inf else "there are too many boundaries to check them all.")
    bound = min(bound, np.ptp(regions.space.box[:, regions.n :], axis=0).max())
    state = None if point is None else point[: regions.n] * regions.units[: regions.n]
    near = "" if state is None else f", near {_listed(state)}"
    return Claim(
        True, f"at a boundary within {where}, an input jumps by at most {_up(bound)} of its range{near}.", bound, state
    )


def _up(share: float) -> str:
    return f"{np.ceil(share * 1e4 - 1e-9) / 100:g} %"


def _listed(state: np.ndarray) -> str:
    return "[" + ", ".join(f"{value:.6g}" for value in state) + "]"
