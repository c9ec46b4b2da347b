"""distill_mpc: from a control problem to a checked controller.

It imitates, then descends. Small trees are fitted to labelled states (`sampling`, `building`). Unless those are good
enough, they are tuned on the closed-loop cost (`tuning`), at ever larger sizes, until one passes (`selection`).
"""

import math
import time
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from raddt_layer import checks
from raddt_layer.progress import Progress, keeping

from ..controller.controller import PiecewiseAffineController, law_of
from ..controller.safeguards import Safeguards
from ..controller.shield import Shield, guard_within
from ..problem.formulation import Formulation, Problem, formulation_of
from ..problem.guard import Guard
from ..verify.checking import make_report
from ..verify.report import Report
from ..verify.scenarios import ScenarioTrial
from ..verify.starts import StartTrial
from ..verify.verdict import Tolerance, headline
from .building import Builder
from .sampling import Sampler
from .selection import SMALL_BYTES, Candidate, FrugalJudge, Judge
from .shield_design import Design, design_shield
from .tuning import Tuner, gradients_for

_DEFAULT_BYTES = 32_000
_SHIELD_SHARE = 0.6  # at most, of the bytes that one leaf for each input leaves
_TRAINING_SOLVES = 0.58  # of the dear ones. The others are the report's
_TRIAL_SOLVES = 0.35  # of those, for the runs on which candidates are compared
_STEPPED_RUNS = 8
_FEWEST_COSTED_STARTS = 200  # however low the effort, for a candidate's own cost

_LEAST_TREE_BYTES = 512  # for the first trees, where the safeguards alone are not small
_MOST_IMITATIONS = 10  # rounds of labelling and fitting
_SMALL_IMITATIONS = 3  # after so many, a cost that is too high is left to descent
_IMITATION_GROWTH = 3  # the factor on the leaves, after an imitation has passed bounds
_MORE_SEARCHES = 3  # where one finds a small overshoot, another may find a large one
_NEGLIGIBLE_OVERSHOOT = 1e-4
_NEARLY_IMITATED = 2  # times the safe miss: then more labels may be enough
_SIZES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)  # the leaves of each tree
_FIRST_SIZE = 8
_FIRST_BLANK_SIZE = 4  # a larger tree that starts blank gets stuck more often
_BEYOND_SMALL = 1.15  # the first size that is not small is only so much larger
_FITTED_SIZE = 16  # of the first trees for a function's labels, or for a log
_BLANK_STARTS = 2  # without labels, descent may end in a poor optimum
_FAR_MISS = 1.8  # times the safe cost: then a size is skipped
_NEAR_MISS = 1.25  # and up to this, more tuning may be enough
_TUNINGS_PER_SIZE = 3
_MOST_TUNINGS = 9
_PATIENCE = 2  # sizes in a row that gain nothing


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
        effort: multiplies the numbers of labelled states, of runs and of the steps of descent. It may be at most 100.
        max_seconds: start no further fit or tuning after this time, and take the best controller so far. The first one,
            the one that is under way and the report are always finished, so the call takes longer than this.
        max_solves: the most calls of a `ControlLaw`'s law, with those of its constructor and of the report. By default
            it is 10,000 times `effort`, and at least 4,000. A `LinearMPC` takes none.
        n_jobs: the number of processes that call a `ControlLaw`'s law. None means one, and -1 one for each core. The
            result does not depend on it.
        progress: whether to show a bar. By default it appears after three seconds, on a terminal or in a notebook.

    Note:
        It imitates, then descends. States are drawn from the feasible part of the sample box and from closed-loop runs,
        and the exact controller labels each with its move. Small trees are fitted to those labels: for a `LinearMPC`
        along the borders between its affine pieces, and else by `fit_tree`. A `LinearMPC` that they imitate well
        within the tolerance, in 4 kB, is then done. So is a `law` with neither a `cost` nor `u_values`.

        Otherwise the trees become `HardObliqueTree`s, and descend on the cost of closed-loop runs through the guard,
        the limits and the shield, with a penalty for passing bounds. Starts at which a search finds the hard trees to
        fail join those runs. The trees grow until they are within the tolerance, or until more leaves gain nothing.

    Raises:
        BaseException: whatever stops the work, such as Ctrl-C or an error of a `ControlLaw`'s functions, has the best
            controller so far as its `result`, or None before the first. It has no report yet: see `check_controller`.
    """
    best: PiecewiseAffineController | None = None
    with keeping("controller", lambda: best):
        formulation = formulation_of(problem)
        tolerance = Tolerance.checked(max_excess_cost, max_violating, max_overshoot)
        budget = formulation.budget.scaled(effort)
        formulation = formulation.with_solves(max_solves, n_jobs, effort)
        max_bytes = _DEFAULT_BYTES if max_bytes is None else checks.integer("max_bytes", checks.whole(max_bytes), 1)
        shield = checks.flag("shield", shield)
        deadline = time.monotonic() + checks.time_limit(max_seconds)
        rng = checks.generator(checks.whole(seed))
        guard = formulation.guard(rng)
        spare_bytes = _spare_bytes(max_bytes, formulation, guard, rng)
        design = design_shield(formulation, _SHIELD_SHARE * spare_bytes) if shield else Design()
        guard = guard_within(design.shield, guard, formulation.frame)

        with Progress("distill_mpc", progress) as bar:
            with formulation.spending(_TRAINING_SOLVES * formulation.solves_left):
                with formulation.spending(_TRIAL_SOLVES * formulation.solves_left):
                    trial = StartTrial(formulation, guard, budget, rng)
                distiller = Distiller(trial, design.shield, tolerance, max_bytes, effort)
                for _ in distiller.steps():
                    best = distiller.judge.best().controller
                    bar.advance(1 / (_MOST_IMITATIONS + _MOST_TUNINGS), note=f"{best.nbytes:,} bytes")
                    if time.monotonic() > deadline:
                        break
            assert best is not None
            best = distiller.with_own_domain(best)
            fresh_trial = StartTrial(formulation, guard, budget, rng)  # the winner was chosen on the other's states
            report = make_report(best, problem, fresh_trial, tolerance, obstacle=design.obstacle)
    if not report.meets_tolerance:
        warnings.warn(f"The controller {headline(report.misses)}", UserWarning, stacklevel=2)
    return Distillation(best, report)


def _spare_bytes(max_bytes: int, formulation: Formulation, guard: Guard | None, rng: np.random.Generator) -> int:
    """Refuse too few bytes before any state is labelled. The sample box takes the same bytes as the domain will."""
    model = formulation.model
    least_bytes = Builder(formulation, Safeguards.around(model, guard, model.sample_box), rng).least_bytes
    if max_bytes < least_bytes:
        raise ValueError(
            f"max_bytes must be at least {least_bytes} for this problem, with one leaf per input, got {max_bytes}"
        )
    return max_bytes - least_bytes


class Distiller:
    """The order of the work. Each of its generators yields whenever the `judge` may have a new best candidate."""

    def __init__(
        self, trial: StartTrial, shield: Shield | None, tolerance: Tolerance, max_bytes: int, effort: float
    ) -> None:
        self._trial, formulation, plant = trial, trial.formulation, trial.formulation.plant
        self._is_linear = plant is not None  # then solves are cheap, and come with their pieces
        scenarios = None
        if plant is not None and formulation.has_events:
            # Sampled runs show whether a candidate arrives. Only a disturbance that is not estimated moves its rest.
            scenarios = ScenarioTrial(trial, to_rest=plant.B_unmeasured.size > 0 and not plant.offset_free)
        self._sampler = Sampler(trial, scenarios)
        safeguards = Safeguards.around(formulation.model, trial.guard, self._sampler.domain, shield)
        starts = self._sampler.starts
        self._states = np.vstack([starts, self._sampler.labels.x[: len(starts)]])
        self._builder = Builder(formulation, safeguards, trial.rng)
        self._most_leaves = self._builder.leaves_within(max_bytes)
        small_bytes = max(SMALL_BYTES, self._builder.least_bytes + _LEAST_TREE_BYTES)
        self._small_leaves = self._builder.leaves_within(min(small_bytes, max_bytes))
        self.tuner, self.gradients = Tuner(trial, starts, self._states, effort), gradients_for(formulation)
        costed = starts[: max(round(effort * len(starts)), _FEWEST_COSTED_STARTS)]
        self.judge = Judge(trial, scenarios, tolerance) if self._is_linear else FrugalJudge(trial, tolerance, costed)
        self._tunings_left = _MOST_TUNINGS

    def steps(self) -> Iterator[None]:
        labels, judge, formulation = self._sampler.labels, self.judge, self._trial.formulation
        may_only_imitate = formulation.rests and formulation.has_law  # a cost of the user's is always descended on
        if self._is_linear:
            yield from self._imitate_pieces()
        elif len(labels.x):
            self._sampler.refine((yield from self._imitate_labels()))
            if may_only_imitate:
                yield from self._imitate_labels()
        if not (may_only_imitate and judge.candidates) or judge.leaves_room(judge.best()):
            yield from self._descend()
        while not judge.best().is_searched:
            self._searched(judge.best())
        yield

    def with_own_domain(self, controller: PiecewiseAffineController) -> PiecewiseAffineController:
        """Dear exact runs are too few to show where the plant goes, so the controller's own runs widen its domain."""
        trial, law = self._trial, law_of(controller)
        if trial.formulation.rests:
            return controller
        runs = trial.run(controller, self._sampler.starts[: trial.budget.runs * 3], record=True)
        model = trial.formulation.model
        for corner in model.reference_box[[0, 1, 0]] if model.has_references else ():  # the largest steps of setpoints
            ends = runs.last[~runs.diverged][-_STEPPED_RUNS:, : model.n_errors]
            runs = runs.join(trial.run(controller, np.hstack([ends, np.tile(corner, (len(ends), 1))]), record=True))
        box = self._sampler.box_around(runs.visits.x[~runs.failed[runs.visits.run]])
        domain = np.stack([np.minimum(box[0], self._sampler.domain[0]), np.maximum(box[1], self._sampler.domain[1])])
        return PiecewiseAffineController(law.trees, Safeguards.around(model, None, domain), law.loop)

    def _imitate_labels(self) -> Generator[None, None, PiecewiseAffineController]:
        """Those of a function or a log, which come without pieces."""
        (controller,) = self._builder.imitating(self._sampler.labels, [min(_FITTED_SIZE, self._small_leaves)])
        self.judge.add(controller, is_tuned=False)
        yield
        return controller

    def _imitate_pieces(self) -> Iterator[None]:
        """Label again where small trees err. If only their bounds are at fault, go on with larger ones."""
        judge, size = self.judge, self._small_leaves
        smaller = [min(self._builder.leaves_within(SMALL_BYTES // 2), size)]
        for round_number in range(_MOST_IMITATIONS):
            controllers = self._builder.imitating(self._sampler.labels, sorted({*smaller, size}))
            latest = judge.best([judge.add(controller, is_tuned=False) for controller in controllers])
            yield
            least_cost_miss = min(map(judge.cost_miss, judge.candidates))
            if round_number > 0:  # before, no state was labelled where a controller fails
                if least_cost_miss > (_NEARLY_IMITATED if round_number < _SMALL_IMITATIONS - 1 else 1):
                    return
                latest = self._searched(latest)
                for _ in range(_MORE_SEARCHES):
                    if judge.miss(latest) <= 1 and latest.faults.overshoot > _NEGLIGIBLE_OVERSHOOT:
                        latest = self._searched(latest)
                if judge.miss(latest) <= 1:
                    return
            self._sampler.refine(latest.controller)
            if round_number > 0 and judge.overshoot_miss(latest) > 1:
                smaller, size = [], min(_IMITATION_GROWTH * size, self._most_leaves)

    def _descend(self) -> Iterator[None]:
        """Tune at one size after another."""
        judge, stalls = self.judge, 0
        last = judge.best() if self._is_linear else None  # an imitation may already be as good as the shield allows
        size = _FIRST_SIZE if self._is_linear else _FITTED_SIZE if len(self._sampler.labels.x) else _FIRST_BLANK_SIZE
        size = min(size, self._small_leaves)
        while True:
            tuned = yield from self._tune(self._first_controllers(size, last))
            stalls = 0 if last is None or judge.has_gained(tuned, last) else stalls + 1
            is_done = judge.miss(tuned) <= 1 if self._is_linear else stalls > 0 and judge.overshoot_miss(tuned) <= 1
            if is_done or stalls == _PATIENCE or size == self._most_leaves or self._tunings_left <= 0:
                return
            size = self._next_size(size, skips=judge.cost_miss(tuned) > _FAR_MISS or not self._is_linear)
            last = tuned

    def _first_controllers(self, size: int, last: Candidate | None) -> list[PiecewiseAffineController]:
        """A function's tuned trees are split further, since its few labels would give larger trees a worse start."""
        labels, builder = self._sampler.labels, self._builder
        if last is not None and not self._is_linear:
            return [builder.halved(last.controller, self._states, size)]
        if len(labels.x):
            return builder.imitating(labels, [size])
        return [builder.halved(builder.blank(), self._states, size) for _ in range(_BLANK_STARTS)]

    def _tune(self, controllers: list[PiecewiseAffineController]) -> Generator[None, None, Candidate]:
        """Tune the best of them again, while it misses by little, or only where a search finds it to fail."""
        judge, tuned = self.judge, []
        for controller, gradient in product(controllers, self.gradients):
            tuned.append((judge.add(self.tuner.tuned(controller, gradient), is_tuned=True), gradient))
            yield
        latest, gradient = min(tuned, key=lambda pair: pair[0].score)
        self.gradients = [gradient]  # only the first size tries them all
        self._tunings_left -= len(tuned)
        n_failures = 0
        for tunings_left in reversed(range(_TUNINGS_PER_SIZE)):
            if self._is_linear and judge.cost_miss(latest) > _NEAR_MISS:
                break
            latest = self._searched(latest)
            yield
            n_failures += judge.overshoot_miss(latest) > 1
            may_improve = judge.overshoot_miss(latest) > 1 or (self._is_linear and judge.cost_miss(latest) > 1)
            if not (may_improve and tunings_left and self._tunings_left > 0):
                break
            latest = judge.add(self.tuner.tuned(latest.controller, gradient, n_failures), is_tuned=True)
            self._tunings_left -= 1
            yield
        return latest

    def _searched(self, candidate: Candidate) -> Candidate:
        """With its rare failures, whose starts join the tuning and the labels."""
        candidate, hard_starts = self.judge.search(candidate)
        self.tuner.hard = self.tuner.hard.join(hard_starts)
        if self._is_linear and self.judge.overshoot_miss(candidate) > 1:
            self._sampler.refine_near(candidate.controller, hard_starts.x)
        return candidate

    def _next_size(self, size: int, skips: bool) -> int:
        """The largest that is small, the first that is not, and the largest of all are never skipped."""
        larger = [other for other in _SIZES if other > size][int(skips) :] or [2 * size]
        stops = self._small_leaves, math.ceil(_BEYOND_SMALL * self._small_leaves), self._most_leaves
        return min(other for other in (larger[0], *stops) if other > size)
