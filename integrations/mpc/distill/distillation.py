"""distill_mpc: from a control problem to a checked controller.

It works in rounds. Each builds controllers from the labelled states so far (`building`), runs them in closed loop and
chooses one (`selection`), and labels more states where that one fails (`sampling`).
"""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raddt_layer import checks
from raddt_layer.progress import Progress

from ..controller.controller import PiecewiseAffineController
from ..controller.safeguards import Safeguards
from ..controller.shield import Shield, guard_within
from ..problem.formulation import Formulation, Problem, formulation_of
from ..problem.guard import Guard
from ..verify.checking import make_report, with_obstacle
from ..verify.report import Report
from ..verify.scenarios import ScenarioTrial, has_events
from ..verify.starts import StartTrial
from ..verify.verdict import Faults, Tolerance, headline
from .building import Builder, least_bytes_for, leaves_within, methods_for
from .sampling import Sampler
from .selection import SAFE_MISS, Candidate, Judge, choose
from .shield_design import Design, design_shield

_DEFAULT_BYTES = 32_000
_SHIELD_SHARE = 0.6  # at most, of the bytes that one leaf for each input leaves
_ROUNDS = 6  # at most. They are numbered from 0
# If too many runs still violate, the labels' state bounds are tightened by these shares, one after the other. That
# costs optimality, so more labels are tried first.
_TIGHTENINGS = (0.01, 0.04)
_FIRST_TIGHTENING_ROUND = _ROUNDS - 1 - len(_TIGHTENINGS)  # the latest that leaves a round for each
# Stopping early saves time, and going on may find a better controller. So each round is content with less.
_VIOLATING_PER_ROUND = 1 / 8  # of the tolerance
_MISS_PER_ROUND = 1 / 2  # of the safe miss


@dataclass(frozen=True)
class Distillation:
    """What `distill_mpc` returns.

    Attributes:
        controller: runs the plant from Python, and writes the C.
        report: how it behaves in closed loop, and what is proved about it. Print it.
    """

    controller: PiecewiseAffineController
    report: Report


def distill_mpc(
    problem: Problem,
    seed: int | None = None,
    *,
    max_bytes: int | None = None,
    max_excess_cost: float = 0.005,
    max_violating: float = 0.01,
    max_overshoot: float = 0.02,
    shield: bool = True,
    effort: float = 1.0,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Distillation:
    """A small piecewise-affine controller that behaves like the exact one in closed loop, and a report on it.

    The *exact* controller is the one that `problem` states. If the result misses its tolerance there is a warning, and
    `report.meets_tolerance` is False. It also misses if any run diverges, never comes to rest or ends with an offset,
    where the exact controller's run does not, and if the runs are too few to tell.

    Args:
        problem: a `LinearMPC`, or a `ControlLaw` for any other controller.
        seed: the same seed gives the same controller. None draws a new one.
        max_bytes: the limit for all tables in the C, by default 32,000. The result is often much smaller.
        max_excess_cost: the share by which the closed-loop cost may be above the exact controller's. 0.005 is 0.5 %.
        max_violating: the share of runs that may pass a bound farther than the exact controller's. See `Report`.
        max_overshoot: the share of a bound's scale by which any run may pass it further than the exact controller's
            does. `Measures` defines the scale.
        shield: whether a `LinearMPC` with hard bounds on states or outputs gets a shield, which corrects the trees'
            moves so that they keep those bounds. It counts in `max_bytes`, and is left out if it would take more than
            about 60 % of them.
        effort: multiplies the numbers of labelled states and of runs. It may be at most 100.
        max_seconds: start no further round after this time, and take the best controller so far. The first round,
            the round that is under way and the report are always finished, so the call takes longer than this.
        max_solves: the most calls of a `ControlLaw`'s law, with those of its constructor and of the report. By default
            it is 10,000 times `effort`, and at least 4,000. A `LinearMPC` takes none.
        n_jobs: the number of processes that call a `ControlLaw`'s law. None means one, and -1 one for each core. The
            result does not depend on it.
        progress: whether to show a bar. By default it appears after three seconds, on a terminal or in a notebook.

    Note:
        It works in up to six rounds. States are drawn from the feasible part of the sample box, from noisy closed-loop
        runs and from the scenarios, and the exact controller labels each with its move. Each input then gets two
        trees. One is trained by `fit_tree`. The other looks for the borders between the MPC's affine pieces, which lie
        where two neighbouring pieces give the same move. The leaves are fitted with the clipping in mind, so a label
        on an input bound only asks for a value at or beyond that bound.

        Each tree is pruned to several sizes, and each size is run in closed loop, with the guard and the shield. Of
        those that are well within the tolerance and pass bounds least often, the smallest wins. Below 4 kB, a larger
        one wins if its RMSE is much lower. The next round adds the states from failing runs, and those with the
        largest errors. If runs still pass a bound too often or too far, the labels come from an MPC whose state bounds
        are tightened by 1 %, and then by 4 %. The report says if such a controller won.

    Raises:
        BaseException: whatever stops the work, such as Ctrl-C or an error of a `ControlLaw`'s functions, has the best
            controller so far as its `result`, or None before the first. It has no report yet: see `check_controller`.
    """
    best: Candidate | None = None
    try:
        formulation = formulation_of(problem)
        tolerance = Tolerance.checked(max_excess_cost, max_violating, max_overshoot)
        budget = formulation.budget.scaled(effort)
        formulation = formulation.with_solves(max_solves, n_jobs, effort)
        max_bytes = _DEFAULT_BYTES if max_bytes is None else checks.integer("max_bytes", checks.whole(max_bytes), 1)
        shield = checks.flag("shield", shield)
        deadline = time.monotonic() + checks.time_limit(max_seconds)
        rng = checks.generator(checks.whole(seed))
        guard = formulation.guard(rng)
        spare_bytes = _spare_bytes(max_bytes, formulation, guard)
        design = design_shield(formulation, _SHIELD_SHARE * spare_bytes) if shield else Design()
        guard = guard_within(design.shield, guard, formulation.frame)

        with Progress("distill_mpc", progress) as bar:
            trial = StartTrial(formulation, guard, budget, rng)
            for best in _best_after_each_round(trial, design.shield, tolerance, max_bytes, rng):
                note = f"RMSE {best.rmse:.2%}, violating {best.faults.violating:.2%}"
                bar.advance(1 / (_ROUNDS + 1), note=note)  # the report counts as one more round
                if time.monotonic() > deadline:
                    break
            assert best is not None
            fresh_trial = StartTrial(formulation, guard, budget, rng)  # the winner was chosen on the other's states
            report = make_report(best.controller, problem, fresh_trial, tolerance, rng)
            report = with_obstacle(report, design.obstacle)
    except BaseException as error:
        vars(error)["result"] = None if best is None else best.controller
        raise
    if not report.meets_tolerance:
        warnings.warn(f"The controller {headline(report.misses)}", UserWarning, stacklevel=2)
    return Distillation(best.controller, report)


def _spare_bytes(max_bytes: int, formulation: Formulation, guard: Guard | None) -> int:
    """Refuse too few bytes before any state is labelled. The sample box takes the same bytes as the domain will."""
    model = formulation.model
    safeguards = Safeguards.around(model, guard, model.sample_box)
    leaves_within(max_bytes, formulation, safeguards)
    return max_bytes - least_bytes_for(formulation, safeguards)


def _best_after_each_round(
    trial: StartTrial, shield: Shield | None, tolerance: Tolerance, max_bytes: int, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Fit trees to the labels so far, and label the states at which they fail, until they are good enough."""
    formulation = trial.formulation
    scenario_trial = _scenario_trial(trial, rng)
    sampler = Sampler(trial, scenario_trial, rng)
    safeguards = Safeguards.around(formulation.model, trial.guard, sampler.domain, shield)
    judge = Judge(trial, scenario_trial, tolerance)
    builder = Builder(formulation, safeguards, max_bytes, rng)
    methods = methods_for(sampler.labels)
    tightenings = iter(_TIGHTENINGS)
    tightening = 0.0
    candidates: list[Candidate] = []
    for round_number in range(_ROUNDS):
        new_candidates = [
            candidate
            for method in methods
            for candidate in judge.evaluate_by_size(builder.controllers(sampler.labels, method), method, tightening)
        ]
        candidates += new_candidates
        best = choose(candidates)
        yield best
        if round_number == _ROUNDS - 1 or _is_good_enough(best, tolerance, round_number):
            return

        latest = choose(new_candidates)
        methods = [latest.method]  # only the first round tries them all
        may_tighten = formulation.has_hard_bounds and round_number >= _FIRST_TIGHTENING_ROUND
        if may_tighten and _passes_bounds(latest.faults, tolerance):
            tightening = next(tightenings)
            sampler.tighten(tightening)
        sampler.refine(latest.controller)


def _scenario_trial(trial: StartTrial, rng: np.random.Generator) -> ScenarioTrial | None:
    """The scenarios on which candidates are compared, if there are setpoints or disturbances.

    The sampled runs show whether a candidate arrives. Only a disturbance that is not estimated moves the place of rest.
    """
    plant = trial.formulation.plant
    if plant is None or not has_events(trial.formulation):
        return None
    return ScenarioTrial(trial, rng, to_rest=plant.B_unmeasured.size > 0 and not plant.offset_free)


def _passes_bounds(faults: Faults, tolerance: Tolerance) -> bool:
    return faults.violating > tolerance.violating or faults.overshoot > tolerance.overshoot


def _is_good_enough(candidate: Candidate, tolerance: Tolerance, round_number: int) -> bool:
    if round_number == 0:  # no state has been labelled yet where a controller fails
        return False
    accepted_violating = round_number * tolerance.violating * _VIOLATING_PER_ROUND
    accepted_miss = SAFE_MISS * min(round_number * _MISS_PER_ROUND, 1)
    return candidate.faults.violating <= accepted_violating and candidate.miss <= accepted_miss
