"""What holds for every state, not only for sampled ones. It is proved on the float32 tables, with their rounding.

Each claim has a function here, which gives the argument. The bounds that it uses come from `contraction.py`, or from a
search (`branch_and_bound.py`) through the cells of `regions.py`. The argument for a shield is in `invariance.py`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...controller.controller import PiecewiseAffineController, law_of
from ...controller.law import Law
from ...controller.safeguards import Safeguards, rate_error
from ...loop.design import LoopDesign
from ...problem.formulation import VIOLATION, Formulation
from ...problem.guard import Frame, plain_frame
from ...problem.lqr import spectral_radius
from ...problem.model import Model
from ...problem.plant import Plant
from ..starts import feasible_starts
from .branch_and_bound import Cell, search
from .contraction import contraction_of
from .invariance import SIGNAL_ERROR, flaw_of, slow_ranges
from .regions import Regions, rounding

# The rows of all the LPs of one claim. More finishes the proof for larger trees, and makes every unfinished one slower.
_STATE_BOUNDS_BUDGET = 500_000
_JUMP_BUDGET = 1_000_000
_NEGLIGIBLE = 1e-4  # a bound is printed in steps of 0.01 %, so a search need not go below that
_STORED = 2 * float(np.finfo(np.float32).eps)  # a table may differ from its source by this share
_SHARE_STATES = 2000  # feasible sample states, of which the share in the shield's set is counted

# An LP's optimum lies on the border of its cell. A counterexample must lie inside, even when rounded to float32.
_INSIDE_CELL = 1e-4  # of the half-widths
_TOWARD_ZERO = 1 - 1e-5  # draws a state off the border of the feasible set
_MAX_SOLVED_INSIDE = 10  # cells at a time: one counterexample is enough


class Claim(NamedTuple):
    """One statement of a report about all states.

    Attributes:
        proved: True means for all time and for the loop that ships, with its filter, under the conditions in `text`.
            A weaker claim says so in its name. False means that the claim is refuted if there is a `state`, and
            otherwise that it is not known. For the largest jump, True only means that its size was found.
        text: the claim, or why it is not proved.
        bound: the number in it, if it has one. For a counterexample that is its own excess, and not the worst.
        state: the counterexample, or the place of the largest jump. It is an augmented state in deviations, as
            `controller(x)` takes it. `text` gives it in absolute units.
    """

    proved: bool
    text: str
    bound: float | None = None
    state: np.ndarray | None = None


def prove(
    controller: PiecewiseAffineController, formulation: Formulation, obstacle: str | None = None
) -> dict[str, Claim]:
    """The claims of a report, by name. `obstacle` says why the controller got no shield that is proved."""
    law, plant = law_of(controller), formulation.plant
    safeguards = law.safeguards
    claims = {"input bounds": _input_bounds(safeguards, formulation.model)}
    if safeguards.u_values is not None:  # it jumps wherever it changes
        return claims | _only_sampled("a law that chooses from a finite set")
    regions = Regions(law, formulation)
    if plant is None:
        claims |= _only_sampled("a plant given as a function")
        return claims | {"largest jump": _largest_jump(regions)}

    bounds_slow_states = safeguards.guard is not None and len(safeguards.guard.shape) == formulation.model.n_errors
    frame = plain_frame(formulation.model) if bounds_slow_states else formulation.frame
    stability = _local_stability(safeguards, frame, formulation.operating_point)
    claims["local stability"] = _stability_in_loop(stability, law.loop_design, plant)
    if len(formulation.model.rows.names):
        guard_is_safe = safeguards.guard is None or (stability.proved and frame.covers(safeguards.domain))
        claims |= _state_bounds(regions, plant, guard_is_safe)
    if obstacle is not None:
        text = f"{claims['state bounds'].text} A proved shield was ruled out because {obstacle}."
        claims["state bounds"] = claims["state bounds"]._replace(text=text)
    claims["largest jump"] = _largest_jump(regions)
    return claims


def _only_sampled(what: str) -> dict[str, Claim]:
    return dict.fromkeys(["local stability", "state bounds"], Claim(False, f"{what} can only be sampled."))


def _input_bounds(safeguards: Safeguards, model: Model) -> Claim:
    """The controller clips, and so does its shield. So it is enough that its limits lie within the problem's."""
    if safeguards.u_values is not None or model.u_values is not None:
        return _input_set(safeguards.u_values, model)
    if not _lies_within(safeguards.u_bounds, model.u_bounds):
        return Claim(False, f"the controller clips to {safeguards.u_bounds.tolist()}, which is wider than the bounds.")
    if model.du_bounds is None:
        return Claim(True, "every input is clipped to its bounds, for any state.")

    not_limited = Claim(False, "the controller does not clip to the problem's rate limits.")
    if safeguards.du_bounds is None or safeguards.previous_input != model.previous:
        return not_limited
    # The C clips to the rounded sum of the previous input and a limit. `rate_error` is for two roundings.
    down, up = safeguards.du_bounds
    down_error, up_error = rate_error(model, safeguards.domain) / 2
    if not _lies_within(np.stack([down - down_error, up + up_error]), model.du_bounds):
        return not_limited
    text = "every input is clipped to its bounds, and to its rate limits if the previous one was in bounds and domain."
    return Claim(True, text)


def _input_set(table: np.ndarray | None, model: Model) -> Claim:
    """The controller plays only rows of its table. So it is enough that the problem allows each."""
    if table is None:
        return Claim(False, "the controller may give inputs between those of the problem's finite set.")
    if model.du_bounds is not None:
        return Claim(False, "the controller does not clip to the problem's rate limits.")
    if model.u_values is None:
        is_allowed = (table == table.clip(*model.u_bounds)).all(axis=1)
    else:
        is_allowed = (table[:, None] == model.u_values).all(axis=2).any(axis=1)
    if not is_allowed.all():
        return Claim(False, f"the controller may play {table[~is_allowed][0].tolist()}, which is not allowed.")
    return Claim(True, f"every input is one of {len(table)} allowed ones, for any state. The C rounds them to float32.")


def _lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Both are (2, size): low and high."""
    return bool((inner[0] >= outer[0]).all() and (inner[1] <= outer[1]).all())


def _local_stability(safeguards: Safeguards, frame: Frame, operating_point: np.ndarray) -> Claim:
    """Of the law on the true state. The text says where the claim ends, if that is within the sample box."""
    step = contraction_of(safeguards, frame)
    if isinstance(step, str):
        return Claim(False, step)
    rate, offset = step
    rounded = f" but from rounding (at most {offset:.1g} of its radius)" if offset else ""
    text = (
        f"a state in the guard stays there, keeps every constraint, and converges with no offset{rounded}. "
        f"Each step leaves at most {rate:.4g} of the distance, in the guard's norm."
    )
    names = [frame.model.state_names[i] for i in frame.parameters]
    low, high = frame.core + operating_point[frame.parameters]
    ranges = [f"{name} is within [{a:.6g}, {b:.6g}]" for name, a, b in zip(names, low, high, strict=True)]
    n_slow = len(frame.slow)
    if limited := ranges if frame.share < 1 else ranges[:n_slow]:
        text += f" This holds while {', '.join(limited)}."
    if frame.share < 1:
        text += " Beyond that, the plant rests too near a bound or cannot rest, and the guard is used without a proof."
    if n_slow:
        text += (
            f" The distance leaves out {' and '.join(names[:n_slow])}, which hardly costs and takes about "
            f"{1 / (1 - frame.slow_rate):,.0f} steps to come two thirds of its way. Its arrival is not proved, and the "
            "rest of the plant follows it slightly until then."
        )
    return Claim(True, text, rate)


def _stability_in_loop(of_law: Claim, design: LoopDesign, plant: Plant) -> Claim:
    """By separation: in the guard the loop is linear, and the error of its filter dies away whatever the law does."""
    if not of_law.proved:
        return of_law
    if (mismatch := _mismatch_of(design, plant)) is not None:
        return Claim(False, f"it holds for the law on the true state, but {mismatch}.")
    text = of_law.text
    if plant.B_unmeasured.size:
        text += " No unmeasured disturbance may act."
    if _is_filtered(design):
        text += (
            " The filter is stable, so the loop converges from an estimate that is slightly off, too. The guard's size "
            "and the rate hold once the estimate is right."
        )
    return of_law._replace(text=text)


def _is_filtered(design: LoopDesign) -> bool:
    """Whether the estimate of the state rests on a prediction, and not on the readings alone.

    Its error is (I − gain @ sensors) times that of the prediction, plus gain @ noise. Without noise it stays 0 if the
    first factor is 0. Else the prediction must start at the true state, with the plant's model and no unknown push.
    """
    if design.estimator is None:
        return False
    gain = design.estimator.gain[: len(design.state_names)]
    sensors = design.estimator.sensors
    from_prediction = np.eye(len(gain)) - gain @ sensors
    rounded = np.abs(gain).sum(axis=1, keepdims=True) * np.abs(sensors).max(axis=0)
    return bool((np.abs(from_prediction) > _STORED * rounded).any())


def _mismatch_of(design: LoopDesign, plant: Plant) -> str | None:
    """How the loop does not fit this plant. None if it does."""
    sensors = np.eye(len(design.state_names)) if design.estimator is None else design.estimator.sensors
    if not _is_stored(sensors, plant.sensors):
        return "its loop reads other sensors than this plant has"
    points = [(design.x_op, plant.x_op), (design.u_op, plant.u_op), (design.measured_op, plant.measured_op)]
    if not all(_is_stored(*pair) for pair in points):
        return "its loop has another operating point than this plant"
    if design.estimator is not None and _is_filtered(design):
        if not _is_stored(design.estimator.transition, plant.transition):
            return "its filter has the model of another plant"
        if spectral_radius(design.estimator.unseen @ design.estimator.dynamics) >= 1:
            return "its filter is not stable"
    return None


def _is_stored(table: np.ndarray, source: np.ndarray) -> bool:
    return table.shape == source.shape and np.allclose(table, source, rtol=_STORED, atol=np.finfo(np.float32).tiny)


def _state_bounds(regions: Regions, plant: Plant, guard_is_safe: bool) -> dict[str, Claim]:
    """They hold if the shield's set is invariant, and the loop gives it the true state. Less is a claim of its own."""
    law, formulation, why_not = regions.law, regions.formulation, "There is no shield."
    if law.safeguards.shield is not None:
        flaw = flaw_of(law.safeguards, formulation)
        if flaw is None and _input_bounds(law.safeguards, formulation.model).proved:
            return _shielded_bounds(law, formulation, plant)
        why_not = "The shield is not proved: " + (flaw or "it may use inputs beyond the problem's limits") + "."

    one_step = _one_step(regions, guard_is_safe)
    if not one_step.proved:
        return {"state bounds": one_step._replace(text=f"{one_step.text} {why_not}")}
    only_one_step = Claim(False, f"only one step is proved, which may end where no move keeps them. {why_not}")
    return {"state bounds": only_one_step, "state bounds, for one step": one_step}


def _shielded_bounds(law: Law, formulation: Formulation, plant: Plant) -> dict[str, Claim]:
    """The words for what `invariance.flaw_of` has found no flaw in."""
    starts = feasible_starts(formulation, _SHARE_STATES, np.random.default_rng(0))[0].x
    share = np.floor(1000 * law.safeguards.share_held(starts)) / 10
    given = "setpoints"
    if plant.B_measured.size or plant.B_unmeasured.size:
        given += " and of the stated disturbances within their ranges"
    text = (
        f"from the shield's set no bound is ever passed, for any sequence of {given}, whatever the trees "
        f"say. The set holds {share:g} % of {_SHARE_STATES:,} feasible sample states; outside it the status is 4. "
    )
    names = formulation.state_names
    for i, (low, high) in slow_ranges(formulation).items():
        text += f"It holds while {names[i]} is within [{low + plant.x_op[i]:.6g}, {high + plant.x_op[i]:.6g}]. "
    if law.safeguards.du_bounds is not None:
        text += "The first previous input must be within its bounds. "

    is_filtered, obstacle = _is_filtered(law.loop_design), _mismatch_of(law.loop_design, plant)
    if plant.sensor_noise is not None:
        obstacle = obstacle or "sensor noise misleads the loop"
    if is_filtered and plant.unmeasured_box.any():
        obstacle = obstacle or "an unmeasured disturbance misleads the filter"
    name, premise = "state bounds", "Every reading must arrive, and be exact."
    if obstacle is not None:
        name += ", given the true state"
        premise = "The law must be given the true state, which its loop does not do."
    elif is_filtered:
        name += ", from a known start"
        obstacle = "the filter's first estimate may be wrong"
        premise = (
            "The loop must be started with the plant's true state as x0, and if it is offset-free, with a u0 only "
            "where the plant rests under it. No noise and no disturbance that the loop is not given may mislead its "
            "filter."
        )
    text += f"{premise} Rounding may put the state off by at most {SIGNAL_ERROR:.0e} of its size in the set."
    unproved = {"state bounds": Claim(False, f"the shield needs the true state, but {obstacle}.")} if obstacle else {}
    return unproved | {name: Claim(True, text, 0.0)}


def _harm(safeguards: Safeguards, formulation: Formulation) -> float:
    """The most, as a share of its scale, that the shield's correction adds to a constraint's excess in the domain.

    It leaves each of its rows within its bounds or no further out than before, but for the slack. That carries over to
    a constraint as far as one of those rows equals it.
    """
    model, shield = formulation.model, safeguards.shield
    if shield is None:
        return 0.0
    extent = np.abs(np.hstack([safeguards.domain, safeguards.u_bounds])).max(axis=0)
    if not np.isfinite(extent).all():
        return np.inf
    stored = shield.constraints(formulation.n_states)
    rows = np.hstack([stored.now, stored.input])
    constraints = np.hstack(model.on_step(model.rows)) / formulation.scales[:, None]
    bounds = model.rows.bounds / formulation.scales[:, None]

    # (constraints, rows). A row's value counts twice: before the correction and after it.
    difference = np.abs(constraints[:, None] - rows) @ extent
    is_bounded = np.isfinite(bounds)[:, None]
    outward = (stored.bounds - np.where(is_bounded, bounds[:, None], 0)) * [-1, 1]
    wider = np.where(is_bounded, outward, 0).max(axis=2).clip(min=0)
    error = 2 * rounding(shield.rows.shape[1]) * np.abs(rows) @ extent
    return shield.slack + float((2 * (difference + error) + wider).min(axis=1).max())


def _one_step(regions: Regions, guard_is_safe: bool) -> Claim:
    """An input comes from the trees or from the guard. The search covers the trees, and local stability the guard."""
    formulation, refute = regions.formulation, partial(_counterexample, regions)
    bound, state = search(regions.space, list(regions.excess_cells()), _NEGLIGIBLE, _STATE_BOUNDS_BUDGET, refute)
    if bound == np.inf and state is not None:
        excess = _excess(regions, state[None])[0]
        worst, share = excess.argmax(), float(excess.max())
        text = (
            f"refuted. From {_listed(state, formulation)}, which is feasible, {formulation.model.rows.names[worst]} "
            f"passes a bound by {share * formulation.scales[worst]:.3g} ({share:.1%}). Other states may be worse."
        )
        return Claim(False, text, share, state)
    if bound > VIOLATION:
        reason = "an LP failed" if bound == np.inf else f"the LPs only show an excess below {bound:.1%}"
        return Claim(False, f"{reason}, and no counterexample was found.")
    bound += _harm(regions.law.safeguards, formulation)
    if bound > VIOLATION:
        return Claim(False, "they hold for the trees, but perhaps not after the shield's correction.")
    if not guard_is_safe:
        return Claim(False, "they hold for the trees, but the guard may pass one.")
    text = (
        "from any feasible state within bounds and domain, one step of the law on the true state, with no unmeasured "
        f"disturbance, passes no bound by more than {_percent_rounded_up(bound)}."
    )
    return Claim(True, text, bound)


def _counterexample(regions: Regions, cells: list[Cell], points: np.ndarray) -> np.ndarray | None:
    """A state near the LPs' points from which the law itself passes a bound, and which the MPC's solver finds feasible.

    The cells are wider than the truth, so a point proves nothing by itself. And it is a corner, which may belong to
    another leaf, so final cells are solved just inside too.
    """
    inside = []
    for cell, point in zip(cells, points, strict=True):
        if cell.parts is None and cell.objective @ np.append(point, 1) > VIOLATION:
            inside.append(cell._replace(rows=cell.rows.copy()))
            inside[-1].rows[:, -1] += _INSIDE_CELL * np.abs(cell.rows[:, :-1]).max(axis=1, initial=0)
    if inside and (maxima := regions.space.maximize(inside[:_MAX_SOLVED_INSIDE])) is not None:
        points = np.vstack([points, maxima[1]])
    x = (regions.states(points) * _TOWARD_ZERO).astype(np.float32).astype(np.float64)

    rows = regions.formulation.model.rows
    is_within = (regions.formulation.excess(x @ rows.after.T)[:, rows.on_states_alone] <= 0).all(axis=1)
    worst = _excess(regions, x).max(axis=1)
    suspects = np.flatnonzero(is_within & (worst > VIOLATION))
    assert regions.program is not None
    confirmed = suspects[regions.program.solve(x[suspects]).solved]
    return x[confirmed[worst[confirmed].argmax()]] if len(confirmed) else None


def _excess(regions: Regions, x: np.ndarray) -> np.ndarray:
    """(rows, constraints): by how much of its scale one step of the law passes each, from the states `x`."""
    on_states, on_inputs = regions.formulation.model.on_step(regions.formulation.model.rows)
    return regions.formulation.excess(x @ on_states.T + regions.law(x) @ on_inputs.T)


def _largest_jump(regions: Regions) -> Claim:
    """The size counts as found only if the search came to its end: a bound from before is often the whole range."""
    bound, point = search(regions.space, list(regions.jump_cells()), _NEGLIGIBLE, _JUMP_BUDGET)
    if bound == np.inf:
        return Claim(False, "an LP failed.")
    if point is None and bound > _NEGLIGIBLE:
        return Claim(False, "there are too many boundaries to check them all.")

    whole_range = np.ptp(regions.space.box[:, regions.formulation.n_states :], axis=0).max()
    bound = min(bound, whole_range)  # the solver's slack must not make it more than that
    where = "the domain" if regions.program is None else "the feasible part of the domain"
    text = f"at a boundary within {where}, an input jumps by at most {_percent_rounded_up(bound)} of its range"
    if regions.law.safeguards.shield is not None:
        text = f"before the shield corrects it, {text}"
    if point is None:
        return Claim(True, f"{text}.", bound)
    state = regions.states(point)
    return Claim(True, f"{text}, near {_listed(state, regions.formulation)}.", bound, state)


def _percent_rounded_up(share: float) -> str:
    """To the next 0.01 %, so that the printed bound holds too."""
    hundredths = np.ceil(share * 1e4 - 1e-9)  # a whole number stays, whatever float64 adds to it
    return f"{hundredths / 100:g} %"


def _listed(state: np.ndarray, formulation: Formulation) -> str:
    """An augmented state by its names, in the plant's absolute units."""
    state = state + formulation.operating_point[: len(state)]
    values = [f"{name} = {value:.6g}" for name, value in zip(formulation.state_names, state, strict=True)]
    return f"({', '.join(values)})"
