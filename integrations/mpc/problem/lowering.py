"""From what the user states to a `Model`, in one step for each part of a problem.

A step takes the model so far and its part's arguments as the user gave them. It checks these, and returns the model
with the part added, or unchanged if the user does not ask for it. The user's bounds are absolute and the model's are
deviations, so a step that takes bounds takes the operating point too.

To add a kind of constraint, write a step that joins its `Constraints` to `model.rows`, as `with_polytope` does, and
call it in the constructor of `LinearMPC`. The solver, the guard, the closed-loop runs and the proofs all read those
rows. A step that augments the state goes after those that constrain the plant's own states, and before
`with_lqr`. `with_references` follows that, since the references come last.

A row is linear and holds at every step of the horizon, so a terminal set would need work in `qp.py`.
The trees only learn to keep a row. A limit that the controller must keep exactly, as it does rate limits, also needs a
place in `Safeguards`, with its C, its JSON and its proof.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, null_space

from raddt_layer import checks

from .lqr import solve_lqr, spectral_radius
from .model import FAR, Constraints, Model
from .plant import Plant, check_within_bounds

_STEADY_STATE_ERROR = 1e-7  # in units near 1: a larger residual means that the equations have no solution
_ROUNDING = 1e-12  # relative: an operating point that lies on a bound may pass it by this
_HELD_GROWTH = 1e10  # of an unstable plant while its input is held: beyond this, rounding decides the move

# These three apply to a weight that is scaled to a diagonal of 1.
_ASYMMETRY = 1e-6  # allowed, since a matrix may have been printed with few digits
_DEFINITE = 1e-12  # an eigenvalue below this cannot be told from 0
_SEMIDEFINITE = -1e-9  # an eigenvalue of 0 may come out this far below it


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


def with_plant_and_costs(model: Model, plant: Plant, Q: Any, Q_y: Any, R: Any) -> Model:
    """x⁺ = A x + B u costs xᵀQx + yᵀQ_y y + uᵀRu, with y = C x."""
    n, m = plant.B.shape
    on_states = checked_weight("Q", Q, n)
    on_outputs = checked_weight("Q_y", Q_y, len(plant.C))
    on_inputs = checked_weight("R", R, m)
    stage = block_diag(on_states + plant.C.T @ on_outputs @ plant.C, on_inputs)
    return replace(model, A=plant.A, B=plant.B, stage=stage)


def with_input_bounds(model: Model, u_min: Any, u_max: Any, u_op: np.ndarray | float = 0.0) -> Model:
    """u_min ≤ u ≤ u_max."""
    return replace(model, u_bounds=checks.bounds("u", u_min, u_max, model.B.shape[1]) - u_op)


def with_state_bounds(model: Model, x_min: Any, x_max: Any, x_op: np.ndarray | float = 0.0) -> Model:
    """x_min ≤ x⁺ ≤ x_max. These bounds are the sample box too, until `with_sample_box` gives others."""
    n, m = model.B.shape
    bounds = checks.bounds("x", x_min, x_max, n) - x_op
    rows = Constraints.on_states(np.eye(n), m, bounds, list(model.state_names))
    return replace(model, rows=model.rows.join(rows), sample_box=bounds)


def with_output_bounds(model: Model, plant: Plant, y_min: Any, y_max: Any) -> Model:
    """y_min ≤ C x⁺ ≤ y_max."""
    bounds = checks.bounds("y", y_min, y_max, len(plant.C)) - plant.C @ plant.x_op
    rows = Constraints.on_states(plant.C, model.B.shape[1], bounds, list(plant.output_names))
    return replace(model, rows=model.rows.join(rows))


def with_sample_box(model: Model, sample_min: Any, sample_max: Any, x_op: np.ndarray | float = 0.0) -> Model:
    """Each bound that is given replaces that of the model's sample box."""
    n = len(model.A)
    given = checks.bounds("sample", sample_min, sample_max, n)
    low, high = np.where(np.isfinite(given), given, model.sample_box + x_op)
    box = checks.bounds("sample", low, high, n)
    misses_operating_point = (np.asarray(x_op) != 0) & ((x_op < box[0]) | (x_op > box[1]))
    if misses_operating_point.any():
        i = misses_operating_point.argmax()
        raise ValueError(
            f"sample_min and sample_max are absolute, and must hold x_op, got {box[:, i].tolist()} for "
            f"{model.state_names[i]!r}, whose operating point is {np.asarray(x_op)[i]}"
        )
    return replace(model, sample_box=box - x_op)


def with_polytope(model: Model, plant: Plant, H_x: Any, H_u: Any, h: Any) -> Model:
    """H_x x + H_u u ≤ h. A row without inputs is put on the next state, as a state bound is."""
    if (h is None) != (H_x is None and H_u is None):
        raise ValueError("h must come with H_x or H_u, and they with it, for the constraints H_x x + H_u u ≤ h")
    if h is None:
        return model

    n, m = model.B.shape
    limits = checks.numbers_in("h", h, np.inf)
    if limits.ndim > 0:
        count = limits.size
    elif H_x is not None:
        count = len(checks.matrix("H_x", H_x, None, n))
    else:
        count = len(checks.matrix("H_u", H_u, None, m))
    on_x = np.zeros((count, n)) if H_x is None else checks.matrix("H_x", H_x, count, n)
    on_u = np.zeros((count, m)) if H_u is None else checks.matrix("H_u", H_u, count, m)
    blank = ~(on_x.any(axis=1) | on_u.any(axis=1))
    if blank.any():
        raise ValueError(f"each row of H_x and H_u must have an entry that is not 0, got none in row {blank.argmax()}")

    has_inputs = on_u.any(axis=1, keepdims=True)
    rows = Constraints(
        now=np.where(has_inputs, on_x, 0),
        input=on_u,
        after=np.where(has_inputs, 0, on_x),
        bounds=(checks.bounds("h", None, h, count) - on_x @ plant.x_op - on_u @ plant.u_op).T,
        names=np.array([f"row {i} of h" for i in range(count)], object),
    )
    return replace(model, rows=model.rows.join(rows))


def check_operating_point(model: Model, plant: Plant) -> None:
    """An operating point that is not 0 must keep the constraints so far, which are on the plant's own states."""
    if not plant.has_operating_point:
        return
    check_within_bounds("u_op", plant.u_op, "u", model.u_bounds + plant.u_op, plant.input_names)
    rows = model.rows
    value = (rows.now + rows.after) @ plant.x_op + rows.input @ plant.u_op
    low, high = rows.bounds.T
    outside = np.maximum(low, -high) > _ROUNDING * np.abs(value)
    if outside.any():
        i = outside.argmax()
        raise ValueError(
            f"the operating point must lie within its bounds, but x_op and u_op give {value[i]:g} for "
            f"{rows.names[i]!r}, outside [{low[i] + value[i]:g}, {high[i] + value[i]:g}]: "
            "give them and the bounds in absolute units, not as deviations"
        )


def with_rate_limits(model: Model, du_min: Any, du_max: Any, input_names: tuple[str, ...]) -> Model:
    """du_min ≤ u - previous u ≤ du_max."""
    if du_min is None and du_max is None:
        return model

    m = len(input_names)
    if du_min is None:
        du_min = -checks.vector("du_max", du_max, m, np.inf)
    du_bounds = checks.bounds("du", du_min, du_max, m)
    if not np.isfinite(model.u_bounds).all():
        raise ValueError(f"du_min and du_max need finite u_min and u_max, got {model.u_bounds.tolist()}")
    if not ((du_bounds[0] < 0) & (du_bounds[1] > 0)).all():
        raise ValueError(f"du_min must be negative and du_max positive, got {du_bounds.tolist()}")
    return replace(_with_previous_input(model, input_names), du_bounds=du_bounds)


def with_cost_of_changes(model: Model, R_du: Any, input_names: tuple[str, ...]) -> Model:
    """Δu = u - previous u costs ΔuᵀR_duΔu."""
    m = len(input_names)
    weight = checked_weight("R_du", R_du, m)
    if not weight.any():
        return model

    model = _with_previous_input(model, input_names)
    change = np.hstack([-np.eye(m, len(model.A), model.previous), np.eye(m)])  # from [x, u] to Δu
    return replace(model, stage=model.stage + change.T @ weight @ change)


def with_lqr(model: Model, P: Any) -> Model:
    """The LQR of the costs so far, and the cost xᵀPx at the horizon. By default that is the LQR's from there on."""
    n = len(model.A)
    on_inputs = model.stage[n:, n:]
    if np.linalg.eigvalsh(_with_unit_diagonal(on_inputs))[0] < _DEFINITE:
        raise ValueError(
            "the cost is ill posed: R must be positive definite, alone or together with R_du, got the eigenvalue "
            f"{np.linalg.eigvalsh(on_inputs)[0]:.3g}. Give every input a weight in one of them"
        )
    lqr = solve_lqr(model.A, model.B, model.stage)
    if P is None:
        return replace(model, terminal=lqr.cost, lqr=lqr.gain)

    own = model.n_plant_states
    if isinstance(P, str) and P != "stage":
        raise ValueError(f"P must be a weight, 'stage', or None for the solution of the Riccati equation, got {P!r}")
    weight = model.stage[:own, :own] if isinstance(P, str) else checked_weight("P", P, own)
    return replace(model, terminal=np.pad(weight, (0, n - own)), lqr=lqr.gain)


def with_control_horizon(model: Model, control_horizon: Any, horizon: int) -> Model:
    """The input is held after this many moves."""
    if control_horizon is None:
        return model
    n_moves = checks.integer("control_horizon", checks.whole(control_horizon), 1, horizon)
    growth_per_step = max(spectral_radius(model.A), 1)
    if (horizon - n_moves) * np.log(growth_per_step) > np.log(_HELD_GROWTH):
        raise ValueError(
            f"control_horizon must be nearer to the horizon of {horizon}, got {n_moves}: under a held input this "
            "unstable plant runs away so far that rounding hides the best move. Raise it, or shorten the horizon"
        )
    return replace(model, control_horizon=n_moves)


def with_references(model: Model, plant: Plant) -> Model:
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
    if steady is None:
        raise ValueError(
            f"track or tracked_outputs must give outputs that the {m} inputs can hold at any "
            f"value, got {plant.tracked.tolist()}: track others, which are independent of each other at rest"
        )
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


def with_parameters(model: Model, box: np.ndarray, names: tuple[str, ...]) -> Model:
    """Append references that only a `ControlLaw`'s functions make sense of, to a model without dynamics and costs."""
    n, m = model.B.shape
    return replace(
        blank_model((*model.state_names, *names), m),
        u_bounds=model.u_bounds,
        u_values=model.u_values,
        rows=model.rows.widened(n + len(names)),
        sample_box=np.hstack([model.sample_box, box]),
        steady=np.eye(n + len(names), len(names), -n),
    )


def with_previous_input_in_reach(model: Model) -> Model:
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


def checked_weight(name: str, value: Any, size: int) -> np.ndarray:
    """A symmetric, positive semidefinite matrix (size, size), from a number, a diagonal, the whole or None for 0."""
    array = checks.numbers_in(name, 0 if value is None else value)
    if array.shape not in ((), (size,), (size, size)):
        raise ValueError(f"{name} must be a number, a diagonal of {size} or {size} × {size}, got shape {array.shape}")
    if array.ndim < 2:
        array = np.eye(size) * array

    balanced = _with_unit_diagonal(array)
    asymmetry = np.abs(balanced - balanced.T)
    if asymmetry.max() > _ASYMMETRY:
        i, j = np.unravel_index(asymmetry.argmax(), array.shape)
        raise ValueError(f"{name} must be symmetric, got {array[i, j]} at [{i}, {j}] and {array[j, i]} at [{j}, {i}]")
    if np.linalg.eigvalsh(balanced)[0] < _SEMIDEFINITE:
        raise ValueError(f"{name} must be positive semidefinite, got the eigenvalue {np.linalg.eigvalsh(array)[0]:.3g}")
    return (array + array.T) / 2


def _with_unit_diagonal(weight: np.ndarray) -> np.ndarray:
    """The weight in units that make its diagonal ±1 or 0, so that the user's units do not decide a check."""
    diagonal = np.abs(weight.diagonal())
    largest = np.abs(weight).max() or 1
    scale = np.sqrt(np.where(diagonal != 0, diagonal, largest))
    return weight / scale / scale[:, None]


def _no_bounds(size: int) -> np.ndarray:
    return np.full((2, size), [[-np.inf], [np.inf]])


def _with_previous_input(model: Model, input_names: tuple[str, ...]) -> Model:
    """Append the previous input to the state, at no cost, unless it is there already."""
    if model.has_previous_input:
        return model
    n, m = model.B.shape
    zeros = np.zeros((m, m))
    return replace(
        model,
        A=block_diag(model.A, zeros),
        B=np.vstack([model.B, np.eye(m)]),
        stage=block_diag(model.stage[:n, :n], zeros, model.stage[n:, n:]),
        rows=model.rows.widened(n + m),
        sample_box=np.hstack([model.sample_box, model.u_bounds]),
        state_names=(*model.state_names, *(f"previous {name}" for name in input_names)),
        steady=np.zeros((n + m, 0)),
        previous=n,
    )


def _cheapest_steady_states(model: Model, disturbances: np.ndarray, outputs: np.ndarray) -> np.ndarray | None:
    """(states + inputs, disturbances + setpoints): for a unit of each, the [x, u] of least cost that rests under it.

    None if the outputs cannot be held at every setpoint.
    """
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
    right_sides = np.zeros((len(equations), len(push_unit) + len(outputs)))
    right_sides[:n, : len(push_unit)] = -pushes / push_unit
    right_sides[n:, len(push_unit) :] = np.eye(len(outputs))
    steady = np.linalg.lstsq(equations, right_sides)[0]
    if np.abs(equations @ steady - right_sides).max() > _STEADY_STATE_ERROR:
        return None

    # More inputs than outputs leave spare directions. Move along those until the cost has no slope in them.
    spare = null_space(equations)
    slope = spare.T @ (model.stage * np.outer(unit, unit))
    steady -= spare @ np.linalg.lstsq(slope @ spare, slope @ steady)[0]
    return steady * unit[:, None] * np.append(push_unit, 1 / output_unit)
