"""How controllers are judged in closed loop, where they fail, and which of them wins."""

import math
from typing import NamedTuple

import numpy as np

from ..controller.controller import PiecewiseAffineController
from ..problem.formulation import VIOLATION, Feedback
from ..verify.scenarios import ScenarioTrial, has_events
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
    rmse: float
    cost: float  # the mean of many runs, from the same starts for all candidates
    faults: Faults  # the worst of the sampled runs and the scenarios
    is_searched: bool = False  # whether those include the failures that a search finds


class Judge:
    """Compares candidates on the same runs, and keeps them all.

    Args:
        scenario_trial: for a `LinearMPC` with setpoints or disturbances.
        starts: (rows, states), for each candidate's `cost`, where the exact controller's runs are too few to rank by.
    """

    def __init__(
        self, trial: StartTrial, scenario_trial: ScenarioTrial | None, tolerance: Tolerance, starts: np.ndarray
    ) -> None:
        self.candidates: list[Candidate] = []
        self._trial, self._scenario_trial, self._tolerance, self._starts = trial, scenario_trial, tolerance, starts
        self.is_sure = trial.formulation.solves_left == math.inf
        self._dearest_run = np.inf
        if not self.is_sure and tolerance.excess_cost == math.inf:  # the verdict needs no cost, but the choice does
            self._tolerance = tolerance._replace(excess_cost=_WORTH_BYTES)

    def add(self, controller: PiecewiseAffineController, is_tuned: bool) -> Candidate:
        runs = self._trial.run(controller)
        by_group = self._trial.faults(controller, runs, self._tolerance)
        if self._scenario_trial is not None:
            by_group |= self._scenario_trial.faults(controller, self._scenario_trial.run(controller), self._tolerance)
        costs = (runs if self.is_sure else self._trial.run(controller, self._starts)).cost
        if self._dearest_run == np.inf:  # it is set once, so that all candidates are measured alike
            self._dearest_run = _DEAREST_RUN * float(np.median(np.abs(costs))) or np.inf
        cost = float(costs.clip(max=self._dearest_run).mean())
        rmse = np.nan_to_num(self._trial.rmse(controller))
        self.candidates.append(Candidate(controller, is_tuned, rmse, cost, Faults.worst(list(by_group.values()))))
        return self.candidates[-1]

    def search(self, candidate: Candidate, rng: np.random.Generator) -> tuple[Candidate, Starts]:
        """The candidate with the rare faults that a report would find, and starts from which it passes bounds.

        Where solves are dear, only the scenarios are searched. There, and without a law, any passed bound counts.
        """
        controller, trial, formulation = candidate.controller, self._trial, self._trial.formulation
        faults = [candidate.faults]
        hard = Starts.unexcused(self._starts[:0], formulation)
        if self.is_sure or not formulation.has_law:
            verdict = trial.verdict(controller, self._tolerance, rng)
            faults += verdict.faults.values()
            hard = Starts.unexcused(_violating(verdict, rng)[0], formulation)
        if self.is_sure:
            hard = hard._replace(allowed=trial.run(trial.exact_law, hard.x).peaks.clip(0))
        if has_events(formulation):
            with formulation.spending(0):
                scenarios = self._scenario_trial or ScenarioTrial(trial, rng, controller=controller)
                verdict = scenarios.verdict(controller, self._tolerance, rng)
            cases, overshoot = _violating(verdict, rng)
            faults += verdict.faults.values() if self.is_sure else [Faults(overshoot=overshoot)]
            hard = hard.join(Starts.unexcused(_states_before_violations(scenarios, controller, cases), formulation))
        searched = candidate._replace(faults=Faults.worst(faults), is_searched=True)
        self.candidates = [searched if other is candidate else other for other in self.candidates]
        return searched, hard

    def cost_miss(self, candidate: Candidate) -> float:
        """Its excess cost, as a multiple of what is safe. A few dear exact runs place only the cheapest candidate."""
        excess = candidate.faults.excess_cost
        if not self.is_sure:
            cheapest = min(self.candidates, key=lambda other: other.cost)
            excess = max(cheapest.faults.excess_cost, 0) + _relative(candidate.cost, cheapest.cost)
        share = min(np.nan_to_num(excess, nan=np.inf), _WORST_EXCESS) / max(self._tolerance.excess_cost, _NEGLIGIBLE)
        if self.is_sure and candidate.controller.nbytes > _NEARLY_LARGE * SMALL_BYTES and share <= _SAFE_MISS_IF_LARGE:
            return share / _SAFE_MISS_IF_LARGE
        return share / _SAFE_MISS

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
        may_doubt = not self.is_sure and self._trial.formulation.has_stated_cost
        is_in_doubt = may_doubt and candidate.faults.cost_bound > _SAFE_MISS * self._tolerance.excess_cost
        return is_in_doubt or self.cost_miss(candidate) > 1 or self.miss(candidate) > 1 / _SAFE_MISS

    def has_gained(self, candidate: Candidate, earlier: Candidate) -> bool:
        """Whether it is clearly better than an `earlier` one."""
        if self.is_sure:
            return self.miss(earlier) > _SIMILAR_MISS * self.miss(candidate)
        return self.miss(earlier) > self.miss(candidate) + 1 / _SAFE_MISS  # by a whole tolerance

    def best(self, candidates: list[Candidate] | None = None) -> Candidate:
        """The smallest that is surely within the tolerance. If none is, twice the bytes must save a whole tolerance."""
        candidates = candidates or self.candidates
        shortlist = [candidate for candidate in candidates if self.miss(candidate) <= 1]
        if not (shortlist and self.is_sure):
            within = [c for c in candidates if self.is_sure and self.miss(c) <= 1 / _SAFE_MISS]
            return min(within or candidates, key=self._miss_and_size)

        imitations = [c for c in shortlist if c.controller.nbytes <= SMALL_BYTES and not c.is_tuned]
        if imitations:  # a larger one must imitate clearly better
            least_rmse = min(candidate.rmse for candidate in imitations)
            shortlist = [c for c in imitations if c.rmse <= _SIMILAR_RMSE * least_rmse + _NEGLIGIBLE]
        # Exact controllers tie. The last of them wins, since it has seen the most labels.
        return min(reversed(shortlist), key=lambda candidate: candidate.controller.nbytes)

    def _miss_and_size(self, candidate: Candidate) -> float:
        """In tolerances. Each doubling of the bytes counts as one, and so does passing `SMALL_BYTES`."""
        n_bytes = candidate.controller.nbytes
        return _SAFE_MISS * self.miss(candidate) + math.log2(n_bytes) + (n_bytes > SMALL_BYTES)


def _violating(verdict: Verdict, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Some of its cases in which a bound is passed, and the largest overshoot."""
    cases = np.vstack([verdict.cases, verdict.searched_cases])
    overshoot = np.append(verdict.runs.overshoot, verdict.searched_runs.overshoot)
    return cases[rng.permutation(np.flatnonzero(overshoot > VIOLATION / 2))[:_MOST_HARD_RUNS]], overshoot.max()


def _states_before_violations(scenarios: ScenarioTrial, controller: Feedback, cases: np.ndarray) -> np.ndarray:
    states = [np.empty((0, scenarios.formulation.n_states))]
    if len(cases):
        visits = scenarios.run(controller, cases, record=True).visits
        for run in np.unique(visits.run[visits.late]):
            early = visits.given[(visits.run == run) & ~visits.late][-_LEAD:]
            states.append(early[: len(early) // 2 + 1])  # the later ones may be past help
    return np.vstack(states)


def _relative(cost: float, other: float) -> float:
    return (cost - other) / abs(other) if other else 0.0
