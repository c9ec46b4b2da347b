"""How controllers are judged in closed loop, where they fail, and which of them wins."""

import math
from typing import NamedTuple

import numpy as np

from ..controller.controller import PiecewiseAffineController
from ..problem.formulation import VIOLATION, Feedback
from ..verify.scenarios import ScenarioTrial
from ..verify.starts import StartTrial
from ..verify.trial import Verdict
from ..verify.verdict import Faults, Tolerance
from .rollouts import Starts

SMALL_BYTES = 4096  # below this, bytes are not worth saving at the price of a worse controller

# Shares of the tolerance, which leave a margin, so that fresh states will be within it too.
_SAFE_MISS = 0.55
_SAFE_MISS_IF_LARGE = 0.92  # of the cost alone: past `SMALL_BYTES`, a wider margin is too dear
_NEARLY_LARGE = 0.9  # of `SMALL_BYTES`: no larger tree would be small

_NEGLIGIBLE = 1e-6  # a share of the cost, or of the input range, that is only rounding
_WORST_EXCESS = 1e4  # stands for the infinite cost of a run that diverges, so that misses can still be ranked
_LOST_RUNS_MISS = 1000  # for losing all runs: one lost run in 1,000 weighs as much as the whole tolerance
_WORTH_BYTES = 0.005  # of the cost: without a tolerance, twice the bytes must save this
_DEAREST_RUN = 30  # times the median: no run adds more to a candidate's own cost

# In each respect, a candidate within this factor of the best counts as about as good, and the next respect decides.
_SIMILAR_MISS = 1.1
_SIMILAR_RMSE = 1.3  # so a larger imitation must divide the RMSE by this to be worth its bytes

_MOST_HARD_RUNS = 300  # from one search
_LEAD = 15  # steps before a scenario's run passes a bound, from which it is tuned


class Candidate(NamedTuple):
    """A controller, and how it did in the trials."""

    controller: PiecewiseAffineController
    is_tuned: bool
    score: float  # the judge's own measure, which ranks candidates where their faults cannot
    faults: Faults  # the worst of the sampled runs and the scenarios
    is_searched: bool = False  # whether those include the failures that a search finds


class Judge:
    """Compares candidates on the same runs, and keeps them all. For a `LinearMPC`, whose solves are cheap."""

    def __init__(self, trial: StartTrial, scenario_trial: ScenarioTrial | None, tolerance: Tolerance) -> None:
        self.candidates: list[Candidate] = []
        self._trial, self._scenario_trial, self._tolerance = trial, scenario_trial, tolerance

    def add(self, controller: PiecewiseAffineController, is_tuned: bool) -> Candidate:
        faults: list[Faults] = []
        for trial in filter(None, (self._trial, self._scenario_trial)):
            faults += trial.faults(controller, trial.run(controller), self._tolerance).values()
        self.candidates.append(Candidate(controller, is_tuned, self._score(controller), Faults.worst(faults)))
        return self.candidates[-1]

    def search(self, candidate: Candidate) -> tuple[Candidate, Starts]:
        """The candidate with the rare faults that a report would find, and starts from which it passes bounds."""
        faults, hard = self._failures(candidate.controller)
        searched = candidate._replace(faults=Faults.worst([candidate.faults, *faults]), is_searched=True)
        self.candidates = [searched if other is candidate else other for other in self.candidates]
        return searched, hard

    def cost_miss(self, candidate: Candidate) -> float:
        """Its excess cost, as a multiple of what is safe."""
        share = self._in_tolerances(candidate.faults.excess_cost)
        is_large = candidate.controller.nbytes > _NEARLY_LARGE * SMALL_BYTES
        return share / (_SAFE_MISS_IF_LARGE if is_large and share <= _SAFE_MISS_IF_LARGE else _SAFE_MISS)

    def overshoot_miss(self, candidate: Candidate) -> float:
        """The same for its bounds."""
        faults, tolerance = candidate.faults, self._tolerance
        # The floors keep a tolerance of 0 from dividing by 0.
        violating = faults.violating / max(tolerance.violating, 0.5 / self._trial.budget.runs)  # half a run
        return max(violating, faults.overshoot / max(tolerance.overshoot, _NEGLIGIBLE)) / _SAFE_MISS

    def miss(self, candidate: Candidate) -> float:
        """How badly it behaves, as one number. Up to 1 it is safely within the tolerance, and loses no run."""
        miss, lost = max(self.cost_miss(candidate), self.overshoot_miss(candidate)), candidate.faults.lost
        return miss + 1 + _LOST_RUNS_MISS * lost if lost > 0 else miss

    def leaves_room(self, candidate: Candidate) -> bool:
        """For descent: its cost is not safely within the tolerance, or its bounds are not within it at all."""
        return self.cost_miss(candidate) > 1 or self.miss(candidate) > 1 / _SAFE_MISS

    def has_gained(self, candidate: Candidate, earlier: Candidate) -> bool:
        return self.miss(earlier) > _SIMILAR_MISS * self.miss(candidate)

    def best(self, candidates: list[Candidate] | None = None) -> Candidate:
        """The smallest that is surely within the tolerance. If none is, twice the bytes must save a whole tolerance."""
        candidates = candidates or self.candidates
        shortlist = [candidate for candidate in candidates if self.miss(candidate) <= 1]
        if not shortlist:
            within = [candidate for candidate in candidates if self.miss(candidate) <= 1 / _SAFE_MISS]
            return min(within or candidates, key=self._miss_and_size)

        imitations = [c for c in shortlist if c.controller.nbytes <= SMALL_BYTES and not c.is_tuned]
        if imitations:  # a larger one must imitate clearly better
            least_rmse = min(candidate.score for candidate in imitations)
            shortlist = [c for c in imitations if c.score <= _SIMILAR_RMSE * least_rmse + _NEGLIGIBLE]
        # Exact controllers tie. The last of them wins, since it has seen the most labels.
        return min(reversed(shortlist), key=lambda candidate: candidate.controller.nbytes)

    def _score(self, controller: Feedback) -> float:
        return float(np.nan_to_num(self._trial.rmse(controller)))

    def _failures(self, controller: Feedback) -> tuple[list[Faults], Starts]:
        verdict = self._trial.verdict(controller, self._tolerance)
        faults, starts = [*verdict.faults.values()], _violating(verdict, self._trial.rng)
        hard = Starts(starts, allowed=self._trial.exact_in(starts)[1].peaks.clip(0))
        if self._scenario_trial is not None:
            verdict = self._scenario_trial.verdict(controller, self._tolerance)
            faults += verdict.faults.values()
            hard = hard.join(_before_violations(self._scenario_trial, controller, verdict))
        return faults, hard

    def _in_tolerances(self, excess: float) -> float:
        return min(np.nan_to_num(excess, nan=np.inf), _WORST_EXCESS) / max(self._tolerance.excess_cost, _NEGLIGIBLE)

    def _miss_and_size(self, candidate: Candidate) -> float:
        """In tolerances. Each doubling of the bytes counts as one, and so does passing `SMALL_BYTES`."""
        n_bytes = candidate.controller.nbytes
        return _SAFE_MISS * self.miss(candidate) + math.log2(n_bytes) + (n_bytes > SMALL_BYTES)


class FrugalJudge(Judge):
    """Where solves are dear, the exact runs are too few to rank by. So the score is the mean cost from `starts`."""

    def __init__(self, trial: StartTrial, tolerance: Tolerance, starts: np.ndarray) -> None:
        needs_cost = tolerance.excess_cost == math.inf  # the verdict does not, but the choice does
        super().__init__(trial, None, tolerance._replace(excess_cost=_WORTH_BYTES) if needs_cost else tolerance)
        self._starts, self._dearest_run = starts, np.inf

    def cost_miss(self, candidate: Candidate) -> float:
        """The exact runs place only the cheapest candidate."""
        cheapest = min(self.candidates, key=lambda other: other.score)
        dearer = (candidate.score - cheapest.score) / abs(cheapest.score) if cheapest.score else 0.0
        return self._in_tolerances(max(cheapest.faults.excess_cost, 0) + dearer) / _SAFE_MISS

    def leaves_room(self, candidate: Candidate) -> bool:
        is_in_doubt = candidate.faults.cost_bound > _SAFE_MISS * self._tolerance.excess_cost
        return (is_in_doubt and self._trial.formulation.has_stated_cost) or super().leaves_room(candidate)

    def has_gained(self, candidate: Candidate, earlier: Candidate) -> bool:
        return self.miss(earlier) > self.miss(candidate) + 1 / _SAFE_MISS  # by a whole tolerance

    def best(self, candidates: list[Candidate] | None = None) -> Candidate:
        return min(candidates or self.candidates, key=self._miss_and_size)

    def _score(self, controller: Feedback) -> float:
        costs = self._trial.run(controller, self._starts).cost
        if self._dearest_run == np.inf:  # it is set once, so that all candidates are measured alike
            self._dearest_run = _DEAREST_RUN * float(np.median(np.abs(costs))) or np.inf
        return float(costs.clip(max=self._dearest_run).mean())

    def _failures(self, controller: Feedback) -> tuple[list[Faults], Starts]:
        """No solve is spent, so any passed bound counts. With a law, only the scenarios are searched."""
        formulation = self._trial.formulation
        faults, starts = [], self._starts[:0]
        if not formulation.has_law:
            verdict = self._trial.verdict(controller, self._tolerance)
            faults, starts = [*verdict.faults.values()], _violating(verdict, self._trial.rng)
        hard = Starts.unexcused(starts, formulation)
        if formulation.has_events:
            with formulation.spending(0):
                scenarios = ScenarioTrial(self._trial, controller=controller)
                verdict = scenarios.verdict(controller, self._tolerance)
            faults.append(Faults(overshoot=max(verdict.runs.overshoot.max(), verdict.searched.overshoot.max())))
            hard = hard.join(_before_violations(scenarios, controller, verdict))
        return faults, hard


def _violating(verdict: Verdict, rng: np.random.Generator) -> np.ndarray:
    """Some of its cases in which a bound is passed."""
    cases = np.vstack([runs.cases[runs.overshoot > VIOLATION / 2] for runs in (verdict.runs, verdict.searched)])
    return rng.permutation(cases)[:_MOST_HARD_RUNS]


def _before_violations(scenarios: ScenarioTrial, controller: Feedback, verdict: Verdict) -> Starts:
    visits = scenarios.run(controller, _violating(verdict, scenarios.rng), record=True).visits
    states = [visits.given[:0]]
    for run in np.unique(visits.run[visits.late]):
        early = visits.given[(visits.run == run) & ~visits.late][-_LEAD:]
        states.append(early[: len(early) // 2 + 1])  # the later ones may be past help
    return Starts.unexcused(np.vstack(states), scenarios.formulation)
