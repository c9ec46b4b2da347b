"""From what the user states to a `Model`, in one step for each part of a problem.

A step takes the model so far and its part's arguments as the user gave them. It checks these, and returns the model
with the part added, or unchanged if the user does not ask for it.

To add a kind of constraint, write a step that joins its `Constraints` to `model.rows`, as `with_polytope` does, and
call it in the constructor of `LinearMPC`. The solver, the guard, the closed-loop runs and the proofs all read those
rows. A step that lengthens the state goes after those that constrain the plant's own states, and before
`with_tracking`, since the references come last.

A row is linear and holds at every step of the horizon, so a terminal set would need work in `least_distance.py`.
The trees only learn to keep a row. A limit that the controller must keep exactly, as it does rate limits, also needs a
place in `Safeguards`, with its C, its JSON and its proof.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, null_space

from . import arguments
from .lqr import solve_lqr
from .model import FAR, Constraints, Model

_STEADY_STATE_ERROR = 1e-7  # in units near 1: a larger residual means that the equations have no solution


def blank_model(state_names: tuple[str, ...], n_inputs: int) -> Model:
    """A model of this size that has no dynamics, costs or constraints yet."""
    n = len(state_names)
    return Model(
        A=np.zeros((n, n)),
        B=np.zeros((n, n_inputs)),
        stage=np.zeros((n + n_inputs, n + n_inputs)),
        terminal=np.zeros((n, n)),
        lqr=np.zeros((n_inputs, n)),
        u_bounds=_no_bounds(n_inputs),
        rows=Constraints.on_states(np.zeros((0, n)), n_inputs, _no_bounds(0), names=[]),
        sample_box=_no_bounds(n),
        state_names=state_names,
        steady=np.zeros((n, 0)),
    )


def with_plant_and_costs(model: Model, A: np.ndarray, B: np.ndarray, Q: Any, R: Any, P: Any) -> Model:
    """x⁺ = A x + B u costs xᵀQx + uᵀRu, and xᵀPx at the horizon. By default that is what the LQR costs from there."""
    n, m = B.shape
    Q = arguments.weight("Q", Q, n)
    R = arguments.weight("R", R, m, definite=True)
    lqr = solve_lqr(A, B, Q, R)
    terminal = lqr.cost if P is None else arguments.weight("P", P, n)
    return replace(model, A=A, B=B, stage=block_diag(Q, R), terminal=terminal, lqr=lqr.gain)


def with_input_bounds(model: Model, u_min: Any, u_max: Any) -> Model:
    """u_min ≤ u ≤ u_max."""
    return replace(model, u_bounds=arguments.bounds("u", u_min, u_max, model.B.shape[1]))


def with_state_bounds(model: Model, x_min: Any, x_max: Any) -> Model:
    """x_min ≤ x⁺ ≤ x_max. These bounds are the sample box too, until `with_sample_box` gives others."""
    n, m = model.B.shape
    bounds = arguments.bounds("x", x_min, x_max, n)
    rows = Constraints.on_states(np.eye(n), m, bounds, list(model.state_names))
    return replace(model, rows=model.rows.join(rows), sample_box=bounds)


def with_sample_box(model: Model, sample_min: Any, sample_max: Any) -> Model:
    """Each bound that is given replaces that of the model's sample box."""
    n = len(model.A)
    given = arguments.bounds("sample", sample_min, sample_max, n)
    low, high = np.where(np.isfinite(given), given, model.sample_box)
    return replace(model, sample_box=arguments.bounds("sample", low, high, n))


def with_polytope(model: Model, H_x: Any, H_u: Any, h: Any) -> Model:
    """H_x x + H_u u ≤ h. A row without inputs is put on the next state, as a state bound is."""
    if (h is None) != (H_x is None and H_u is None):
        raise ValueError("h must come with H_x or H_u, and they with it, for the constraints H_x x + H_u u ≤ h")
    if h is None:
        return model

    n, m = model.B.shape
    limits = arguments.numbers_in("h", h, np.inf)
    if limits.ndim > 0:
        count = limits.size
    elif H_x is not None:
        count = len(arguments.matrix("H_x", H_x, None, n))
    else:
        count = len(arguments.matrix("H_u", H_u, None, m))
    on_x = np.zeros((count, n)) if H_x is None else arguments.matrix("H_x", H_x, count, n)
    on_u = np.zeros((count, m)) if H_u is None else arguments.matrix("H_u", H_u, count, m)
    blank = ~(on_x.any(axis=1) | on_u.any(axis=1))
    if blank.any():
        raise ValueError(f"each row of H_x and H_u must have an entry that is not 0, got none in row {blank.argmax()}")

    has_inputs = on_u.any(axis=1, keepdims=True)
    rows = Constraints(
        now=np.where(has_inputs, on_x, 0),
        input=on_u,
        after=np.where(has_inputs, 0, on_x),
        bounds=arguments.bounds("h", None, h, count).T,
        names=np.array([f"row {i} of h" for i in range(count)], object),
    )
    return replace(model, rows=model.rows.join(rows))


def with_rate_limits(model: Model, du_min: Any, du_max: Any, input_names: tuple[str, ...]) -> Model:
    """du_min ≤ u - previous u ≤ du_max. The previous input is appended to the state, and costs nothing."""
    if du_min is None and du_max is None:
        return model

    n, m = model.B.shape
    if du_min is None:
        du_min = -arguments.vector("du_max", du_max, m, np.inf)
    du_bounds = arguments.bounds("du", du_min, du_max, m)
    if not np.isfinite(model.u_bounds).all():
        raise ValueError(f"du_min and du_max need finite u_min and u_max, got {model.u_bounds.tolist()}")
    if not ((du_bounds[0] < 0) & (du_bounds[1] > 0)).all():
        raise ValueError(f"du_min must be negative and du_max positive, got {du_bounds.tolist()}")

    zeros = np.zeros((m, m))
    return replace(
        model,
        A=block_diag(model.A, zeros),
        B=np.vstack([model.B, np.eye(m)]),
        stage=block_diag(model.stage[:n, :n], zeros, model.stage[n:, n:]),
        terminal=block_diag(model.terminal, zeros),
        lqr=np.hstack([model.lqr, np.zeros((m, m))]),
        rows=model.rows.widened(n + m),
        sample_box=np.hstack([model.sample_box, model.u_bounds]),
        state_names=(*model.state_names, *(f"previous {name}" for name in input_names)),
        steady=np.zeros((n + m, 0)),
        du_bounds=du_bounds,
        previous=n,
    )


def with_tracking(model: Model, track: Any, reference_min: Any, reference_max: Any, n_plant_states: int) -> Model:
    """The outputs `track @ x` of the plant's own states follow references r, which are appended to the state.

    The references stay constant. Costs are on the distance from the steady state x_r, u_r that they ask for.
    """
    if track is None:
        if reference_min is not None or reference_max is not None:
            raise ValueError("reference_min and reference_max need track, the outputs that follow them, got None")
        return model

    n, m = model.B.shape
    outputs = arguments.matrix("track", track, None, n_plant_states)
    p = len(outputs)
    reference_box = arguments.box("reference", arguments.bounds("reference", reference_min, reference_max, p))

    steady = _cheapest_steady_states(model, outputs)
    identity = np.eye(n + m)
    deviation = np.hstack([identity[:, :n], -steady, identity[:, n:]])  # from [x, r, u] to [x - x_r, u - u_r]
    state_error = deviation[:n, : n + p]  # from [x, r] to x - x_r
    steady_input = -deviation[n:, : n + p]  # from [x, r] to u_r
    return replace(
        model,
        A=block_diag(model.A, np.eye(p)),
        B=np.vstack([model.B, np.zeros((p, m))]),
        stage=deviation.T @ model.stage @ deviation,
        terminal=state_error.T @ model.terminal @ state_error,
        lqr=model.lqr @ state_error + steady_input,
        rows=model.rows.widened(n + p),
        sample_box=np.hstack([model.sample_box, reference_box]),
        state_names=(*model.state_names, *(f"reference {i}" for i in range(p))),
        steady=np.vstack([steady[:n], np.eye(p)]),
    )


def with_previous_input_in_reach(model: Model) -> Model:
    """Narrow the sample box of the previous input, where its bounds lie far beyond all that the LQR asks for.

    This is the last step, since what the LQR asks for depends on the references too.
    """
    if model.du_bounds is None or not np.isfinite(model.sample_box).all():
        return model
    reach = FAR * np.abs(model.lqr) @ model.extent
    reach[reach == 0] = np.inf  # the LQR says nothing about an input that it does not use
    box = model.sample_box.copy()
    previous_input = slice(model.previous, model.previous + len(reach))
    box[:, previous_input] = np.clip([-reach, reach], *model.u_bounds)
    return replace(model, sample_box=box)


def _no_bounds(size: int) -> np.ndarray:
    return np.full((2, size), [[-np.inf], [np.inf]])


def _cheapest_steady_states(model: Model, outputs: np.ndarray) -> np.ndarray:
    """(states + inputs, references): for each unit reference, the [x, u] of least cost that holds the outputs at it."""
    n, m = model.B.shape
    units = model.units
    unit = np.append(units.state, units.input)
    A, B = units.plant(model.A, model.B)
    on_outputs = np.pad(outputs, ((0, 0), (0, n + m - outputs.shape[1]))) * unit
    output_unit = np.abs(on_outputs).max(axis=1).clip(1e-300)

    # The first n equations say that x⁺ = x, and the others that the outputs equal the reference.
    equations = np.vstack([np.hstack([A - np.eye(n), B]), on_outputs / output_unit[:, None]])
    right_sides = np.eye(len(equations), len(outputs), -n)
    steady = np.linalg.lstsq(equations, right_sides)[0]
    if np.abs(equations @ steady - right_sides).max() > _STEADY_STATE_ERROR:
        raise ValueError(f"track must give outputs that the {m} inputs can hold at any value, got {outputs.tolist()}")

    # More inputs than outputs leave spare directions. Move along those until the cost has no slope in them.
    spare = null_space(equations)
    slope = spare.T @ (model.stage * np.outer(unit, unit))
    steady -= spare @ np.linalg.lstsq(slope @ spare, slope @ steady)[0]
    return steady * unit[:, None] / output_unit
