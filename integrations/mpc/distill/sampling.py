"""The labelled states that trees are fitted to."""

import numpy as np

from ..problem.formulation import uniform
from ..problem.qp import Labels
from ..verify.closed_loop import Law, Runs, Trial, simulate

_NOISE = 0.03  # of the input range, on the moves of sampled runs
_JITTER = 0.02  # of the half-widths
_MARGIN = 0.05  # of the domain, around the states that runs visit


class Sampler:
    """Holds the labels so far, in random order. No state without an answer is among them."""

    def __init__(self, trial: Trial, rng: np.random.Generator) -> None:
        self.trial, self.problem, self.rng = trial, trial.problem, rng
        self.count, self.expert = trial.budget.labels, trial.problem._expert(recover=True)
        self.box, self._hard = self.problem._model.sample_box, trial.starts.x[:0]
        labels = self.expert(uniform(self.box, self.count // 2, self.rng), True)
        self.labels = labels.take(labels.solved)
        visited = self._visits(self._noisy(trial.exact_law), self.labels.x[: trial.budget.exact_runs], trial.steps // 2)
        self.domain = self._box_around(np.vstack([visited, trial.exact.visits.x]))
        self._add(
            self.expert(
                self._moved(np.resize(self.rng.permutation(visited), (self.count * 2 // 5, visited.shape[1]))), True
            )
        )
        self._add(self.expert(uniform(self.domain, self.count // 10, self.rng), True))

    def tighten(self, share: float) -> None:
        self.expert = self.problem._expert(share, recover=True)
        labels = self.expert(self.labels.x, True)
        self.labels = labels.take(labels.solved)

    def refine(self, law: Law) -> None:
        """Add the states at which `law` errs most, on runs that fail and among fresh ones, and their neighbours."""
        runs = self.trial.budget.runs
        again = (
            self._moved(self._hard[self.rng.integers(len(self._hard), size=runs)]) if len(self._hard) else self._hard
        )
        starts = np.vstack([uniform(self.box, 3 * runs, self.rng), again.clip(*self.box)])
        outcome = self._run(law, starts, record=False)
        failed = self.rng.permutation(np.flatnonzero(outcome.failed))[: self.count // 10]
        failed = failed[self.problem._expert()(starts[failed], False).solved]
        self._hard = starts[failed[np.argsort(~outcome.diverged[failed], kind="stable")][: self.count // 100]]
        visits = (hard := self._run(law, self._hard)).visits
        decisive = ~visits.late | hard.diverged[visits.run] | (self.rng.random(len(visits.late)) < 0.1)
        self._mine(law, self._inside(visits.x[decisive])[: self.count // 4], 1e-3, 6, only_worst=True)

        fresh = uniform(self.box, self.count // 4, self.rng)
        along = self.rng.permutation(self._inside(self._run(law, fresh[: runs // 2]).visits.x))[: self.count // 3]
        self._mine(law, np.vstack([fresh, along]), 1e-5, 2, only_worst=False)

    def _mine(self, law: Law, states: np.ndarray, least: float, neighbours: int, only_worst: bool) -> None:
        tried = self.expert(states, False)
        tried = tried.take(tried.solved)
        errors = np.abs((law(tried.x) - tried.u) / self.problem._input_range).max(axis=1)
        if not only_worst and np.count_nonzero(errors > 1e-3) > 0.3 * len(errors):  # no rare faults: all rows help
            self._add(tried if self.labels.law is None else self.expert(tried.x, True))
            return
        worst = tried.x[
            np.argsort(-errors)[: min(np.count_nonzero(errors > least), self.count // 6 // (1 + neighbours))]
        ]
        self._add(self.expert(np.vstack([worst, self._moved(worst.repeat(neighbours, axis=0))]), True))

    def _run(self, law: Law, starts: np.ndarray, record: bool = True) -> Runs:
        return simulate(self.problem, law, starts, self.trial.guard, self.trial.steps, record)

    def _inside(self, states: np.ndarray) -> np.ndarray:
        return states[((states >= self.domain[0]) & (states <= self.domain[1])).all(axis=1)]

    def _add(self, labels: Labels) -> None:
        labels = Labels.join([self.labels, labels.take(labels.solved)])
        self.labels = labels.take(self.rng.permutation(len(labels.x)))

    def _moved(self, states: np.ndarray) -> np.ndarray:
        """By distances of many sizes, as the pieces of a law have."""
        distance = _JITTER * 10 ** self.rng.uniform(-1, 0.5, (len(states), 1))
        return (states + distance * self.problem._half_width * self.rng.normal(size=states.shape)).clip(*self.domain)

    def _noisy(self, law: Law) -> Law:
        spread, bounds = _NOISE * self.problem._input_range, self.problem._model.u_bounds
        return lambda x: (law(x) + spread * self.rng.normal(size=(len(x), len(spread)))).clip(*bounds)

    def _visits(self, law: Law, starts: np.ndarray, steps: int) -> np.ndarray:
        """The states of the runs that stay near the constraints: noise can topple an unstable plant."""
        runs = simulate(self.problem, law, starts, self.trial.guard, steps, record=True)
        return runs.visits.x[~(runs.diverged[runs.visits.run] | runs.visits.late & ~self.trial.exact.violated.any())]

    def _box_around(self, states: np.ndarray) -> np.ndarray:
        model = self.problem._model
        states = np.vstack([states, model.sample_box, np.zeros(self.problem.n_states)])
        margin = _MARGIN * np.maximum(np.ptp(states, axis=0), self.problem._half_width)
        added = model.n_errors if model.du_bounds is None else model.previous
        margin[added:] = 0  # previous inputs and references have ranges of their own
        return np.stack([states.min(axis=0) - margin, states.max(axis=0) + margin])
