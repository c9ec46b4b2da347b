"""What holds for every state, not only for sampled ones. It is proved on the float32 tables, with their rounding.

Each claim has a function here, which gives the argument. The bounds that it uses come from `contraction.py`, or from a
search (`branch_and_bound.py`) through the cells of `regions.py`. The argument for a shield is in `invariance.py`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...controller.controller import PiecewiseAffineController, law_of
from ...controller.law import Law
from ...controller.safeguards import Safeguards, rate_error
from ...controller.shield import Shield
from ...loop.design import LoopDesign
from ...problem.formulation import VIOLATION, Feedback, Formulation
from ...problem.guard import Frame, Guard, plain_frame
from ...problem.model import Constraints, Model
from ...problem.plant import Plant
from ...problem.qp import Program
from ..starts import feasible_starts
from .branch_and_bound import Cell, search
from .contraction import contraction_of, is_ellipsoid, keeps_constraints
from .estimation import KNOWN_START, is_filtered, misleading_of, mismatch_of
from .invariance import SIGNAL_ERROR, flaw_of, slow_ranges
from .regions import Regions, excess_cells, jump_cells, rounding

# The rows of all the LPs of one claim. More finishes the proof for larger trees, and makes every unfinished one slower.
_STATE_BOUNDS_BUDGET = 500_000
_JUMP_BUDGET = 1_000_000
_NEGLIGIBLE = 1e-4  # a bound is printed in steps of 0.01 %, so a search need not go below that
_FLOAT64_DRIFT = 1e-10  # of the guard's radius: what the proof's own arithmetic may leave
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


def prove(controller: PiecewiseAffineController, formulation: Formulation) -> dict[str, Claim]:
    """The claims of a report, by name."""
    law = law_of(controller)
    model = formulation.model
    program = formulation.hard_program()

    claims = {"input bounds": _input_bounds(law.safeguards, model)}
    if law.safeguards.u_values is not None:  # it jumps wherever it changes
        return claims | _only_sampled("a law that chooses from a finite set")
    regions = Regions(law, formulation, program)
    if program is None:
        claims |= _only_sampled("a plant given as a function")
        claims["largest jump"] = _largest_jump(regions, formulation, "the domain", law.safeguards)
        return claims

    frame = _frame_of(law.safeguards, formulation)
    assert formulation.plant is not None  # a plant that is a function has no program
    stability = _local_stability(law.safeguards, frame, formulation.plant)
    claims["local stability"] = _stability_in_loop(stability, law.loop_design, formulation.plant)
    if len(model.rows.names):
        proved_everywhere = stability.proved and frame.covers(law.safeguards.domain)
        guard_is_safe = law.safeguards.guard is None or proved_everywhere
        refuter = _Refuter(controller, formulation, program, regions)
        claims |= _state_bounds(law, regions, formulation, refuter, guard_is_safe)
    claims["largest jump"] = _largest_jump(regions, formulation, "the feasible part of the domain", law.safeguards)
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


def _frame_of(safeguards: Safeguards, formulation: Formulation) -> Frame:
    """The problem's, unless the controller's guard bounds the slow states too."""
    guard = safeguards.guard
    bounds_all = guard is not None and len(guard.shape) == formulation.model.n_errors
    return plain_frame(formulation.model) if bounds_all else formulation.frame


def _local_stability(safeguards: Safeguards, frame: Frame, plant: Plant) -> Claim:
    """By induction: in the guard the input is the linear law's, unclipped, and that law leads into the guard again,
    nearer to the equilibrium. Each step of that needs the frame's parameters to lie in its core."""
    if safeguards.guard is None:
        return Claim(False, "there is no LQR guard, as the equilibrium lies on a constraint. An offset is possible.")
    model = frame.reordered(frame.model)
    guard = Guard(*(matrix[:, frame.order] for matrix in safeguards.guard))
    if not is_ellipsoid(guard, model):
        return Claim(False, "the guard does not bound every state that matters to this problem.")
    step = contraction_of(guard, model)
    if step.plant_drift > step.rounding_drift + _FLOAT64_DRIFT:  # more than the rounding of the stored gain explains
        return Claim(False, "the guard's law does not hold this plant at the references, so there is an offset.")
    if not step.stays_inside:
        return Claim(False, f"the guard's law may not draw the state inward: its rate is {step.rate:.6g} a step.")
    if not keeps_constraints(guard, step, safeguards, frame):
        return Claim(False, "the guard reaches states at which its law may pass a constraint.")
    if safeguards.shield is not None:
        rows = _surely_kept(safeguards.shield, safeguards.guard, step.extent[np.argsort(frame.order)])
        if not keeps_constraints(guard, step, safeguards, replace(frame, model=replace(frame.model, rows=rows))):
            return Claim(False, "the guard reaches states at which the shield may correct its law.")

    offset = "no offset"
    if step.drift:
        offset += f" but from rounding (at most {step.offset:.1g} of its radius)"
    text = (
        f"a state in the guard stays there, keeps every constraint, and converges with {offset}. "
        f"Each step leaves at most {step.rate:.4g} of the distance, in the guard's norm."
    )
    return Claim(True, text + _limits_of_stability(frame, plant), step.rate)


def _stability_in_loop(of_law: Claim, design: LoopDesign, plant: Plant) -> Claim:
    """By separation: in the guard the loop is linear, and the error of its filter dies away whatever the law does."""
    if not of_law.proved:
        return of_law
    if (mismatch := mismatch_of(design, plant)) is not None:
        return Claim(False, f"it holds for the law on the true state, but {mismatch}.")
    text = of_law.text
    if plant.B_unmeasured.size:
        text += " No unmeasured disturbance may act."
    if is_filtered(design):
        text += (
            " The filter is stable, so the loop converges from an estimate that is slightly off, too. The guard's size "
            "and the rate hold once the estimate is right."
        )
    return of_law._replace(text=text)


def _limits_of_stability(frame: Frame, plant: Plant) -> str:
    """The sentences that say where the claim of local stability ends, if it does within the sample box's references."""
    names = [frame.model.state_names[i] for i in frame.parameters]
    low, high = frame.core + plant.augmented_operating_point[frame.parameters]
    ranges = [f"{name} is within [{a:.6g}, {b:.6g}]" for name, a, b in zip(names, low, high, strict=True)]
    n_slow = len(frame.slow)
    limited = ranges if frame.share < 1 else ranges[:n_slow]

    text = ""
    if limited:
        text += f" This holds while {', '.join(limited)}."
    if frame.share < 1:
        text += " Beyond that, the plant rests too near a bound or cannot rest, and the guard is used without a proof."
    if n_slow:
        text += (
            f" The distance leaves out {' and '.join(names[:n_slow])}, which hardly costs and takes about "
            f"{1 / (1 - frame.slow_rate):,.0f} steps to come two thirds of its way. Its arrival is not proved, and the "
            "rest of the plant follows it slightly until then."
        )
    return text


def _surely_kept(shield: Shield, guard: Guard, extent: np.ndarray) -> Constraints:
    """The shield's rows, narrowed by all that the C may round within a guard whose largest |x| is `extent`."""
    rows = shield.constraints(len(extent))
    sizes = (np.abs(rows.now) + np.abs(rows.input) @ np.abs(guard.gain)) @ extent
    error = rounding(shield.rows.shape[1]) * sizes
    return rows._replace(bounds=rows.bounds + np.outer(error, [1, -1]))


class _Refuter:
    """Looks among the LPs' points for a counterexample to the state bounds.

    The cells are wider than the truth, so a point proves nothing by itself. It counts only once the controller itself
    has passed a bound from there, and the MPC's own solver has found the state feasible.
    """

    def __init__(self, controller: Feedback, formulation: Formulation, program: Program, regions: Regions) -> None:
        self.refutation: Claim | None = None
        self._controller = controller
        self._formulation = formulation
        self._program = program
        self._regions = regions

    def examine(self, cells: list[Cell], points: np.ndarray) -> bool:
        """Whether the claim is refuted."""
        constraints = self._formulation.model.rows
        on_states, on_inputs = self._formulation.model.on_step(constraints)
        x = self._states_to_try(cells, points)
        excess = self._formulation.excess(x @ on_states.T + self._controller(x) @ on_inputs.T)  # (states, constraints)
        worst = excess.max(axis=1)

        suspects = np.flatnonzero(self._within_bounds(x) & (worst > VIOLATION))
        confirmed = suspects[self._program.solve(x[suspects]).solved]
        if len(confirmed):
            i = confirmed[worst[confirmed].argmax()]
            self.refutation = self._claim(x[i], excess[i])
        return self.refutation is not None

    def _states_to_try(self, cells: list[Cell], points: np.ndarray) -> np.ndarray:
        """An LP's optimum is a corner, which may belong to another leaf. So final cells are solved just inside too."""
        promising = [
            cell.shrunk(_INSIDE_CELL)
            for cell, point in zip(cells, points, strict=True)
            if cell.parts is None and cell.value(point) > VIOLATION
        ]
        if promising:
            inside = self._regions.space.maximize(promising[:_MAX_SOLVED_INSIDE])
            if inside is not None:
                points = np.vstack([points, inside.points])
        states = self._regions.states(points) * _TOWARD_ZERO
        return states.astype(np.float32).astype(np.float64)

    def _within_bounds(self, x: np.ndarray) -> np.ndarray:
        constraints = self._formulation.model.rows
        low, high = constraints.bounds.T
        values = x @ constraints.after.T
        holds = (values >= low) & (values <= high)
        return np.asarray(holds[:, constraints.on_states_alone].all(axis=1))

    def _claim(self, state: np.ndarray, excess: np.ndarray) -> Claim:
        worst = excess.argmax()
        share = float(excess[worst])
        name = self._formulation.model.rows.names[worst]
        text = (
            f"refuted. From {_listed(state, self._formulation)}, which is feasible, {name} passes a bound by "
            f"{share * self._formulation.scales[worst]:.3g} ({share:.1%}). Other states may be worse."
        )
        return Claim(False, text, share, state)


def _state_bounds(
    law: Law, regions: Regions, formulation: Formulation, refuter: _Refuter, guard_is_safe: bool
) -> dict[str, Claim]:
    """They hold if the shield's set is invariant, and the loop gives it the true state. Less is a claim of its own."""
    safeguards = law.safeguards
    harm = 0.0
    why_not = "There is no shield."
    if safeguards.shield is not None:
        flaw = flaw_of(safeguards, formulation)
        if flaw is None and not _input_bounds(safeguards, formulation.model).proved:
            flaw = "it may use inputs beyond the problem's limits"
        if flaw is None:
            return _shielded_bounds(law, formulation)
        harm = _harm(safeguards.shield, safeguards, formulation)
        why_not = f"The shield is not proved: {flaw}."

    one_step = _one_step(regions, formulation, refuter, guard_is_safe, harm)
    if not one_step.proved:
        return {"state bounds": one_step._replace(text=f"{one_step.text} {why_not}")}
    only_one_step = Claim(False, f"only one step is proved, which may end where no move keeps them. {why_not}")
    return {"state bounds": only_one_step, "state bounds, for one step": one_step}


def _shielded_bounds(law: Law, formulation: Formulation) -> dict[str, Claim]:
    """The words for what `invariance.flaw_of` has found no flaw in."""
    plant = formulation.plant
    assert plant is not None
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

    design = law.loop_design
    obstacle = mismatch_of(design, plant) or misleading_of(design, plant)
    if obstacle is not None:
        name = "state bounds, given the true state"
        premise = "The law must be given the true state, which its loop does not do."
    elif is_filtered(design):
        obstacle = "the filter's first estimate may be wrong"
        name = "state bounds, from a known start"
        premise = KNOWN_START
    else:
        name = "state bounds"
        premise = "Every reading must arrive, and be exact."
    text += f"{premise} Rounding may put the state off by at most {SIGNAL_ERROR:.0e} of its size in the set."
    proved = {name: Claim(True, text, 0.0)}
    if obstacle is None:
        return proved
    return {"state bounds": Claim(False, f"the shield needs the true state, but {obstacle}.")} | proved


def _harm(shield: Shield, safeguards: Safeguards, formulation: Formulation) -> float:
    """The most, as a share of its scale, that the shield's correction adds to a constraint's excess in the domain.

    It leaves each of its rows within its bounds or no further out than before, but for the slack. That carries over to
    a constraint as far as one of those rows equals it.
    """
    model = formulation.model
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


def _one_step(regions: Regions, formulation: Formulation, refuter: _Refuter, guard_is_safe: bool, harm: float) -> Claim:
    """An input comes from the trees or from the guard. The search covers the trees, and local stability the guard.

    A shield may then add `harm`.
    """
    cells = list(excess_cells(regions, formulation))
    bound = search(regions.space, cells, _NEGLIGIBLE, _STATE_BOUNDS_BUDGET, refuter.examine).value
    if refuter.refutation is not None:
        return refuter.refutation
    if bound > VIOLATION:
        reason = "an LP failed" if bound == np.inf else f"the LPs only show an excess below {bound:.1%}"
        return Claim(False, f"{reason}, and no counterexample was found.")
    bound += harm
    if bound > VIOLATION:
        return Claim(False, "they hold for the trees, but perhaps not after the shield's correction.")
    if not guard_is_safe:
        return Claim(False, "they hold for the trees, but the guard may pass one.")
    most = _percent_rounded_up(bound)
    text = (
        "from any feasible state within bounds and domain, one step of the law on the true state, with no unmeasured "
        f"disturbance, passes no bound by more than {most}."
    )
    return Claim(True, text, bound)


def _largest_jump(regions: Regions, formulation: Formulation, where: str, safeguards: Safeguards) -> Claim:
    """The size counts as found only if the search came to its end: a bound from before is often the whole range."""
    bound, point = search(regions.space, list(jump_cells(regions)), _NEGLIGIBLE, _JUMP_BUDGET)
    if bound == np.inf:
        return Claim(False, "an LP failed.")
    if point is None and bound > _NEGLIGIBLE:
        return Claim(False, "there are too many boundaries to check them all.")

    whole_range = np.ptp(regions.space.box[:, regions.n_states :], axis=0).max()
    bound = min(bound, whole_range)  # the solver's slack must not make it more than that
    text = f"at a boundary within {where}, an input jumps by at most {_percent_rounded_up(bound)} of its range"
    if safeguards.shield is not None:
        text = f"before the shield corrects it, {text}"
    if point is None:
        return Claim(True, f"{text}.", bound)
    state = regions.states(point)
    return Claim(True, f"{text}, near {_listed(state, formulation)}.", bound, state)


def _percent_rounded_up(share: float) -> str:
    """To the next 0.01 %, so that the printed bound holds too."""
    hundredths = np.ceil(share * 1e4 - 1e-9)  # a whole number stays, whatever float64 adds to it
    return f"{hundredths / 100:g} %"


def _listed(state: np.ndarray, formulation: Formulation) -> str:
    """An augmented state by its names, in the plant's absolute units."""
    state = state + formulation.operating_point[: len(state)]
    values = [f"{name} = {value:.6g}" for name, value in zip(formulation.state_names, state, strict=True)]
    return f"({', '.join(values)})"
