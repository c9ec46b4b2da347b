"""How controllers are judged in closed loop, and which of them wins."""

from collections.abc import Iterable
from typing import NamedTuple

from ..controller.controller import PiecewiseAffineController
from ..verify.scenarios import ScenarioTrial
from ..verify.starts import StartTrial
from ..verify.verdict import Faults, Tolerance
from .building import Method

SAFE_MISS = 0.7  # of the tolerance: a margin, so that fresh states will be within it too

_SMALL_BYTES = 4096  # below this, bytes are not worth saving at the price of a worse imitation
_NEGLIGIBLE = 1e-6  # a share of the cost, or of the input range, that is only rounding
_WORST_COST_MISS = 1e6  # stands for the infinite cost of a run that diverges, so that misses can still be ranked
_LOST_RUNS_MISS = 1000  # for losing all runs: one lost run in 1,000 weighs as much as the whole tolerance

# In each respect, a candidate within this factor of the best counts as about as good, and the next respect decides.
_SIMILAR_MISS = 1.1
_SIMILAR_VIOLATING = 2  # a count of rare runs is noisy
_SIMILAR_RMSE = 1.3  # so a larger controller must divide the RMSE by this to be worth its bytes
_SIMILAR_BYTES = 1.2  # less than the factor between two sizes of one tree


class Candidate(NamedTuple):
    """A controller, how it was made, and how it did in the trials."""

    controller: PiecewiseAffineController
    method: Method
    tightening: float  # of the state bounds, for its labels
    rmse: float
    faults: Faults  # the worst of the sampled runs and the scenarios
    miss: float  # how badly it behaves, as one number: 1 is just at the tolerance, and any lost run is beyond it


class Judge(NamedTuple):
    """The runs on which candidates are compared. A `scenario_trial` needs setpoints or disturbances."""

    trial: StartTrial
    scenario_trial: ScenarioTrial | None
    tolerance: Tolerance

    def evaluate_by_size(
        self, controllers: Iterable[PiecewiseAffineController], method: Method, tightening: float
    ) -> list[Candidate]:
        """The `controllers` come smallest first. Those that `choose` could not prefer to an earlier one are not run."""
        candidates: list[Candidate] = []
        for controller in controllers:
            flawless = [c for c in candidates if c.miss <= SAFE_MISS and c.faults.violating == 0]
            if flawless and controller.nbytes > max(_SIMILAR_BYTES * flawless[0].controller.nbytes, _SMALL_BYTES):
                break
            candidates.append(self.evaluate(controller, method, tightening))
        return candidates

    def evaluate(self, controller: PiecewiseAffineController, method: Method, tightening: float) -> Candidate:
        by_group: dict[str, Faults] = {}
        for trial in filter(None, (self.trial, self.scenario_trial)):
            by_group |= trial.faults(controller, trial.run(controller), self.tolerance)
        faults = Faults.worst(list(by_group.values()))
        rmse = self.trial.rmse(controller)
        return Candidate(controller, method, tightening, rmse, faults, self._miss(faults))

    def _miss(self, faults: Faults) -> float:
        # The floors keep a tolerance of 0 from dividing by 0.
        allowed_cost = max(self.tolerance.excess_cost, _NEGLIGIBLE)
        allowed_violating = max(self.tolerance.violating, 0.5 / self.trial.budget.runs)  # half a run
        allowed_overshoot = max(self.tolerance.overshoot, _NEGLIGIBLE)
        largest_miss = max(
            min(faults.excess_cost / allowed_cost, _WORST_COST_MISS),
            faults.violating / allowed_violating,
            faults.overshoot / allowed_overshoot,
        )
        if faults.lost > 0:
            return largest_miss + 1 + _LOST_RUNS_MISS * faults.lost
        return largest_miss


def choose(candidates: list[Candidate]) -> Candidate:
    """Of those that are good enough in closed loop, or else about as good as the best, the smallest."""
    least_miss = min(c.miss for c in candidates)
    shortlist = [c for c in candidates if c.miss <= max(_SIMILAR_MISS * least_miss, SAFE_MISS)]

    least_violating = min(c.faults.violating for c in shortlist)
    shortlist = [c for c in shortlist if c.faults.violating <= _SIMILAR_VIOLATING * least_violating]

    least_bytes = min(c.controller.nbytes for c in shortlist)
    shortlist = [c for c in shortlist if c.controller.nbytes <= max(_SIMILAR_BYTES * least_bytes, _SMALL_BYTES)]

    # Among those that are small enough, a larger one must imitate clearly better.
    least_rmse = min(c.rmse for c in shortlist)
    shortlist = [c for c in shortlist if c.rmse <= _SIMILAR_RMSE * least_rmse + _NEGLIGIBLE]
    least_bytes = min(c.controller.nbytes for c in shortlist)
    shortlist = [c for c in shortlist if c.controller.nbytes <= _SIMILAR_BYTES * least_bytes]

    # Exact controllers tie. The last of them wins, since it has seen the most labels.
    return min(reversed(shortlist), key=lambda c: max(c.rmse, _NEGLIGIBLE))
