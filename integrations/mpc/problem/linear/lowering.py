"""From what the user states to a `Model`, in one step for each part of a problem.

The user's bounds are absolute, and the model's are deviations. To add a kind of constraint, join its `Constraints` in
`_constraints`. The solver, the guard, the closed-loop runs and the proofs all read those rows.

A row is linear and holds at every step of the horizon, so a terminal set would need work in `qp.py`.
The trees only learn to keep a row. A limit that the controller must keep exactly, as it does rate limits, also needs a
place in `Safeguards`, with its C, its JSON and its proof.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, null_space

from raddt_layer import checks

from ..arguments import Arguments, check_within, with_unit_diagonal
from ..lqr import solve_lqr, spectral_radius
from ..model import FAR, Constraints, Model
from ..plant import Plant
from .disturbances import check_detectable, with_disturbance_model

_STEADY_STATE_ERROR = 1e-7  # in units near 1: a larger residual means that the equations have no solution
_ROUNDING = 1e-12  # relative: an operating point that lies on a bound may pass it by this
_HELD_GROWTH = 1e10  # of an unstable plant while its input is held: beyond this, rounding decides the move
_DEFINITE = 1e-12  # of a weight with a diagonal of 1: a smaller eigenvalue cannot be told from 0


def lower(stated: Arguments, plant: Plant, horizon: int) -> tuple[Model, Plant]:
    """The model, and the plant with the parts that the augmented state has got."""
    n, m = plant.B.shape
    on_states = stated.weight("Q", n) + plant.C.T @ stated.weight("Q_y", len(plant.C)) @ plant.C
    u_bounds, rows = stated.bounds("u", m), _constraints(stated, plant)
    _check_operating_point(plant, u_bounds, rows)
    box = stated.sample_box(plant.x_op, plant.state_names)
    model = Model.blank(plant.state_names, u_bounds - plant.u_op, rows, box)
    model = replace(model, A=plant.A, B=plant.B, stage=block_diag(on_states, stated.weight("R", m)))
    check_detectable(plant, model.units)

    model = _with_changes_of_input(model, stated, plant.input_names)
    model = _with_lqr(model, stated)
    if stated.has("control_horizon"):
        model = _with_control_horizon(model, stated["control_horizon"], horizon)
    if checks.flag("offset_free", stated["offset_free"]):
        plant = with_disturbance_model(plant, model)
    model = _with_previous_input_in_reach(_with_references(model, plant))
    return model, replace(plant, has_previous_input=model.has_previous_input)


def _constraints(stated: Arguments, plant: Plant) -> Constraints:
    """The bounds on states and on outputs, and H_x x + H_u u ≤ h, whose rows without inputs go on the next state."""
    n, m = plant.B.shape
    bounded = np.vstack([np.eye(n), plant.C])
    bounds = np.hstack([stated.bounds("x", n) - plant.x_op, stated.bounds("y", len(plant.C)) - plant.C @ plant.x_op])
    rows = Constraints.on_states(bounded, m, bounds, [*plant.state_names, *plant.output_names])
    if stated.has("h") != stated.has("H_x", "H_u"):
        raise ValueError("h must come with H_x or H_u, and they with it, for the constraints H_x x + H_u u ≤ h")
    if not stated.has("h"):
        return rows

    limits = checks.numbers_in("h", stated["h"], np.inf)
    first, width = ("H_x", n) if stated.has("H_x") else ("H_u", m)
    count = limits.size if limits.ndim else len(stated.matrix(first, None, width))
    on_x = stated.matrix("H_x", count, n) if stated.has("H_x") else np.zeros((count, n))
    on_u = stated.matrix("H_u", count, m) if stated.has("H_u") else np.zeros((count, m))
    blank = ~(on_x.any(axis=1) | on_u.any(axis=1))
    if blank.any():
        raise ValueError(f"each row of H_x and H_u must have an entry that is not 0, got none in row {blank.argmax()}")

    has_inputs = on_u.any(axis=1, keepdims=True)
    bounds = checks.bounds("h", None, stated["h"], count) - on_x @ plant.x_op - on_u @ plant.u_op
    names = np.array([f"row {i} of h" for i in range(count)], object)
    return rows.join(Constraints(np.where(has_inputs, on_x, 0), on_u, np.where(has_inputs, 0, on_x), bounds.T, names))


def _check_operating_point(plant: Plant, u_bounds: np.ndarray, rows: Constraints) -> None:
    """One that is not 0 must keep the constraints."""
    if plant.x_op.any() or plant.u_op.any():
        check_within("u_op", plant.u_op, "u_min and u_max", u_bounds, plant.input_names)
        value = (rows.now + rows.after) @ plant.x_op + rows.input @ plant.u_op
        bounds = rows.bounds.T + value + np.outer([-_ROUNDING, _ROUNDING], np.abs(value))
        check_within("x_op with u_op", value, "its bounds", bounds, rows.names)


def _with_changes_of_input(model: Model, stated: Arguments, input_names: tuple[str, ...]) -> Model:
    """Append the previous input to the state, if Δu = u - previous u has rate limits or costs ΔuᵀR_duΔu."""
    n, m = model.B.shape
    du_bounds = _rate_limits(stated, model.u_bounds) if stated.has("du_min", "du_max") else None
    weight = stated.weight("R_du", m)
    if du_bounds is None and not weight.any():
        return model

    zeros = np.zeros((m, m))
    change = np.hstack([-np.eye(m, n + m, n), np.eye(m)])  # from [x, previous u, u] to Δu
    return replace(
        model,
        A=block_diag(model.A, zeros),
        B=np.vstack([model.B, np.eye(m)]),
        stage=block_diag(model.stage[:n, :n], zeros, model.stage[n:, n:]) + change.T @ weight @ change,
        rows=model.rows.widened(n + m),
        sample_box=np.hstack([model.sample_box, model.u_bounds]),
        state_names=(*model.state_names, *(f"previous {name}" for name in input_names)),
        steady=np.zeros((n + m, 0)),
        previous=n,
        du_bounds=du_bounds,
    )


def _rate_limits(stated: Arguments, u_bounds: np.ndarray) -> np.ndarray:
    du_bounds = stated.bounds("du", u_bounds.shape[1])
    if not stated.has("du_min"):
        du_bounds[0] = -du_bounds[1]
    if not np.isfinite(u_bounds).all():
        raise ValueError(f"du_min and du_max need finite u_min and u_max, got {u_bounds.tolist()}")
    if not ((du_bounds[0] < 0) & (du_bounds[1] > 0)).all():
        raise ValueError(f"du_min must be negative and du_max positive, got {du_bounds.tolist()}")
    return du_bounds


def _with_lqr(model: Model, stated: Arguments) -> Model:
    """The LQR of the costs so far, and the cost xᵀPx at the horizon. By default that is the LQR's from there on."""
    n, P = len(model.A), stated["P"]
    on_inputs = model.stage[n:, n:]
    if np.linalg.eigvalsh(with_unit_diagonal(on_inputs))[0] < _DEFINITE:
        raise ValueError(
            "the cost is ill posed: R must be positive definite, alone or together with R_du, got the eigenvalue "
            f"{np.linalg.eigvalsh(on_inputs)[0]:.3g}. Give every input a weight in one of them"
        )
    cost, gain = solve_lqr(model.A, model.B, model.stage)
    if P is None:
        return replace(model, terminal=cost, lqr=gain)

    own = model.n_plant_states
    if isinstance(P, str) and P != "stage":
        raise ValueError(f"P must be a weight, 'stage', or None for the solution of the Riccati equation, got {P!r}")
    weight = model.stage[:own, :own] if isinstance(P, str) else stated.weight("P", own)
    return replace(model, terminal=np.pad(weight, (0, n - own)), lqr=gain)


def _with_control_horizon(model: Model, control_horizon: Any, horizon: int) -> Model:
    """The input is held after this many moves."""
    n_moves = checks.integer("control_horizon", checks.whole(control_horizon), 1, horizon)
    growth_per_step = max(spectral_radius(model.A), 1)
    if (horizon - n_moves) * np.log(growth_per_step) > np.log(_HELD_GROWTH):
        raise ValueError(
            f"control_horizon must be nearer to the horizon of {horizon}, got {n_moves}: under a held input this "
            "unstable plant runs away so far that rounding hides the best move. Raise it, or shorten the horizon"
        )
    return replace(model, control_horizon=n_moves)


def _with_references(model: Model, plant: Plant) -> Model:
    """Append the constants c: the measured disturbances, the estimated ones, and the setpoints of the tracked outputs.

    Costs are on the distance from the steady state x_c, u_c that meets the setpoints despite the disturbances.
    """
    n, m = model.B.shape
    added_states = n - len(plant.A)
    disturbances = np.pad(np.hstack([plant.B_measured, plant.B_estimated]), ((0, added_states), (0, 0)))
    n_setpoints = len(plant.tracked)
    p = disturbances.shape[1] + n_setpoints
    if p == 0:
        return model

    steady = _cheapest_steady_states(model, disturbances, plant.tracked)
    identity = np.eye(n + m)
    deviation = np.hstack([identity[:, :n], -steady, identity[:, n:]])  # from [x, c, u] to [x - x_c, u - u_c]
    state_error = deviation[:n, : n + p]  # from [x, c] to x - x_c
    steady_input = -deviation[n:, : n + p]  # from [x, c] to u_c
    pushes = np.pad(disturbances, ((0, 0), (0, n_setpoints)))

    estimated_names = [f"estimated disturbance {i}" for i in range(plant.B_estimated.shape[1])]
    setpoint_names = [f"reference {label}" for label in plant.tracked_names]
    return replace(
        model,
        A=np.block([[model.A, pushes], [np.zeros((p, n)), np.eye(p)]]),
        B=np.vstack([model.B, np.zeros((p, m))]),
        stage=deviation.T @ model.stage @ deviation,
        terminal=state_error.T @ model.terminal @ state_error,
        lqr=model.lqr @ state_error + steady_input,
        rows=model.rows.widened(n + p),
        sample_box=np.hstack([model.sample_box, plant.measured_box, plant.estimated_box, plant.reference_box]),
        state_names=(*model.state_names, *plant.measured_names, *estimated_names, *setpoint_names),
        steady=np.vstack([steady[:n], np.eye(p)]),
    )


def _with_previous_input_in_reach(model: Model) -> Model:
    """Narrow the sample box of the previous input, where its bounds lie far beyond all that the LQR asks for.

    This is the last step, since what the LQR asks for depends on the references too.
    """
    previous_input = slice(model.previous, model.n_errors)
    box = model.sample_box.copy()
    box[:, previous_input] = 0
    if not model.has_previous_input or not np.isfinite(box).all():
        return model

    reach = FAR * model.lqr_peak(np.abs(box).max(axis=0))
    # The LQR says nothing about an input that it does not use.
    unused_reach = np.where(np.isfinite(model.u_bounds).all(axis=0), np.inf, model.units.input)
    reach = np.where(reach > 0, reach, unused_reach)
    box[:, previous_input] = np.clip([-reach, reach], *model.u_bounds)
    return replace(model, sample_box=box)


def _cheapest_steady_states(model: Model, disturbances: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """(states + inputs, disturbances + setpoints): for a unit of each, the cheapest [x, u] that rests under it."""
    n, m = model.B.shape
    units = model.units
    unit = np.append(units.state, units.input)
    A, B = units.plant(model.A, model.B)
    pushes = disturbances / units.state[:, None]
    push_unit = np.abs(pushes).max(axis=0).clip(1e-300)
    on_outputs = np.pad(outputs, ((0, 0), (0, n + m - outputs.shape[1]))) * unit
    output_unit = np.abs(on_outputs).max(axis=1).clip(1e-300)

    # The first n equations say that x⁺ = x, and the others that the outputs equal their setpoints.
    equations = np.vstack([np.hstack([A - np.eye(n), B]), on_outputs / output_unit[:, None]])
    right_sides = block_diag(-pushes / push_unit, np.eye(len(outputs)))
    steady = np.linalg.lstsq(equations, right_sides)[0]
    if np.abs(equations @ steady - right_sides).max() > _STEADY_STATE_ERROR:
        raise ValueError(
            f"track or tracked_outputs must give outputs that the {m} inputs can hold at any "
            f"value, got {outputs.tolist()}: track others, which are independent of each other at rest"
        )

    # More inputs than outputs leave spare directions. Move along those until the cost has no slope in them.
    spare = null_space(equations)
    slope = spare.T @ (model.stage * np.outer(unit, unit))
    steady -= spare @ np.linalg.lstsq(slope @ spare, slope @ steady)[0]
    return steady * unit[:, None] * np.append(push_unit, 1 / output_unit)
