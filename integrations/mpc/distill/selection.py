"""How controllers are judged in closed loop, and which of them wins."""

from typing import NamedTuple

from ..controller.controller import PiecewiseAffineController
from ..verify.closed_loop import Measures, Trial
from ..verify.report import Tolerance
from .building import Method

SAFE_MISS = 0.7  # of the tolerance: a margin, so that fresh states will be within it too

_NEGLIGIBLE = 1e-6  # a share of the cost, or of the input range, that is only rounding
_WORST_COST_MISS = 1e6  # stands for the infinite cost of a run that diverges, so that misses can still be ranked
_LOST_RUNS_MISS = 1000  # for losing all runs: one lost run in 1,000 weighs as much as the whole tolerance

# In each respect, a candidate within this factor of the best counts as about as good, and the next respect decides.
_SIMILAR_MISS = 1.1
_SIMILAR_VIOLATING = 2  # a count of rare runs is noisy
_SIMILAR_RMSE = 1.3  # so a larger controller must divide the RMSE by this to be worth its bytes
_SIMILAR_BYTES = 1.4  # less than the factor between two sizes of one tree


class Candidate(NamedTuple):
    """A controller, how it was made, and how it did on the trial's runs."""

    controller: PiecewiseAffineController
    method: Method
    tightening: float  # of the state bounds, for its labels
    measures: Measures
    violating: float  # the share of runs that pass a bound which the exact controller keeps
    lost: float  # the share that diverge or stall where the exact controller arrives


def evaluate(controller: PiecewiseAffineController, method: Method, tightening: float, trial: Trial) -> Candidate:
    runs = trial.run(controller)
    measures = trial.measures(runs, trial.rmse(controller, tightening))
    violating, lost = trial.avoidable(controller, runs)
    return Candidate(controller, method, tightening, measures, violating, lost)


def miss(candidate: Candidate, tolerance: Tolerance) -> float:
    """How badly a candidate behaves, as one number: 1 is just at the tolerance, and any lost run is beyond it."""
    # The floors keep a tolerance of 0 from dividing by 0.
    allowed_cost = max(tolerance.excess_cost, _NEGLIGIBLE)
    allowed_violating = max(tolerance.violating, 0.5 / candidate.measures.runs)  # half a run
    cost_miss = min(candidate.measures.excess_cost / allowed_cost, _WORST_COST_MISS)
    larger_miss = max(cost_miss, candidate.violating / allowed_violating)
    if candidate.lost > 0:
        return larger_miss + 1 + _LOST_RUNS_MISS * candidate.lost
    return larger_miss


def choose(candidates: list[Candidate], tolerance: Tolerance) -> Candidate:
    """Of those that behave about as well as the best in closed loop, and then imitate about as well, a small one."""
    least_miss = min(miss(c, tolerance) for c in candidates)
    shortlist = [c for c in candidates if miss(c, tolerance) <= max(_SIMILAR_MISS * least_miss, SAFE_MISS)]

    least_violating = min(c.violating for c in shortlist)
    shortlist = [c for c in shortlist if c.violating <= _SIMILAR_VIOLATING * least_violating]

    least_rmse = min(c.measures.rmse for c in shortlist)
    shortlist = [c for c in shortlist if c.measures.rmse <= _SIMILAR_RMSE * least_rmse + _NEGLIGIBLE]

    least_bytes = min(c.controller.nbytes for c in shortlist)
    shortlist = [c for c in shortlist if c.controller.nbytes <= _SIMILAR_BYTES * least_bytes]

    # Exact controllers tie. The last of them wins, since it has seen the most labels.
    return min(reversed(shortlist), key=lambda c: max(c.measures.rmse, _NEGLIGIBLE))
