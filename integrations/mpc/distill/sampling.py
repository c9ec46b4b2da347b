"""The labelled states that trees are fitted to: a first sample, and then more where a controller does badly.

To *label* a state is to ask the exact controller, the *expert*, for its input there.
"""

from fractions import Fraction

import numpy as np

from ..controller.controller import PiecewiseAffineController, law_of
from ..loop.loop import NO_SAFE_MOVE
from ..problem.formulation import Feedback, uniform
from ..problem.qp import Labels
from ..verify.scenarios import ScenarioTrial
from ..verify.starts import StartTrial

_NOISE = 0.03  # of the input range, on the moves of sampled runs: an inexact controller strays from the exact runs
_SCATTER = 0.15  # of the feasible set's half-widths: how far a fresh state lies from a known feasible one
_JITTER = 0.02  # of the same: how far from a state its neighbours lie, give or take
_JITTER_DECADES = (-1, 0.5)  # so many powers of 10, since a law has pieces of many sizes
_BOX_VARIANCES = 3  # the square of a half-width holds so many variances of a uniform distribution
_MARGIN = 0.05  # of the domain, around the states that runs visit

# Shares of the budget of labels, which trade the time of solving against what the trees get to see.
# The first sample spends the whole budget:
_FROM_SAMPLE_BOX = Fraction(1, 2)
_FROM_NOISY_RUNS = Fraction(2, 5)
_FROM_DOMAIN = Fraction(1, 10)
# With setpoints or disturbances, it adds states that the whole loop visits in its scenarios:
_FROM_SCENARIOS = Fraction(1, 2)
# Each refinement spends at most:
_FAILED_STARTS = Fraction(1, 10)  # checked for feasibility, of which
_HARD_STARTS = Fraction(1, 100)  # are run again, on which
_HARD_VISITS = Fraction(1, 4)  # are compared with the expert
_FRESH_STATES = Fraction(1, 4)  # compared with the expert, with
_FRESH_VISITS = Fraction(1, 3)  # from runs that start at them
_SCENARIO_VISITS = Fraction(1, 2)  # compared with the expert
_WORST_WITH_NEIGHBOURS = Fraction(1, 6)  # added to the labels, after each of the comparisons

# After a search has found starts from which bounds are passed:
_NEAR_HARD_STARTS = Fraction(1, 30)
_UNSHIELDED_VISITS = Fraction(1, 6)
_HARD_STEPS = 25  # of each run from there

_FIRST_SOLVES = 0.4  # of the dear solves that it may make: the budget of labels is at most this
_FEWEST_STARTS = 4000  # for tuning, so that it cannot learn them by heart

_SEARCH_RUNS = 3  # for each run of a trial: failures too rare for the trial should still be found
_RUNS_PER_NEAR_RUN = 4  # of a trial, for each search near an earlier failure: most of those fail, which takes long
_LATE_VISITS = 0.1  # the share of states that are used after a run has passed a bound: the fault was made before

# Errors, as shares of the input range.
_LARGE_ERROR = 1e-3
_SMALL_ERROR = 1e-5  # still well above the rounding of float32
_WIDESPREAD = 0.3  # if more than this share of states have a large error, the faults are not rare
# A badly fitted state is added with this many neighbours, to show the extent of its piece.
_HARD_NEIGHBOURS = 6
_FRESH_NEIGHBOURS = 2


class Sampler:
    """Collects labels. All lie in its `domain`, (2, states): the box around the states that closed-loop runs visit."""

    def __init__(self, trial: StartTrial, scenario_trial: ScenarioTrial | None) -> None:
        self._trial, self._scenario_trial = trial, scenario_trial
        self._formulation, self._rng = trial.formulation, trial.rng
        self._sample_box = self._formulation.model.sample_box
        self._hard_starts = np.empty((0, self._formulation.n_states))  # from which the last controller failed
        self._spread = self._spread_of_feasible_states()
        self._n_labels = min(trial.budget.labels, _FIRST_SOLVES * self._formulation.solves_left)

        self._labels = self._label(self._fresh_states(self._count(_FROM_SAMPLE_BOX)))
        known = self._labels.x if len(self._labels.x) else trial.cases
        self.starts = self._feasible_starts(known)  # (rows, states): many, from the feasible part of the sample box
        visited = np.vstack([trial.cases[:1], self._noisy_visits(known[: trial.budget.exact_runs])])
        in_scenarios = self._scenario_visits(trial.exact_law)
        self.domain = self.box_around(np.vstack([visited, trial.exact.visits.x, in_scenarios, self.labels.x]))
        repeated = np.resize(self._rng.permutation(visited), (self._count(_FROM_NOISY_RUNS), visited.shape[1]))
        self._add(self._neighbours(repeated))
        self._add(uniform(self.domain, self._count(_FROM_DOMAIN), self._rng))
        shown = self._outside_guard(in_scenarios)[: self._count(_FROM_SCENARIOS) // 2]
        self._add(np.vstack([shown, self._neighbours(shown)]))

    @property
    def labels(self) -> Labels:
        """Those so far, in random order. If solves are dear they are all that were made, and the log."""
        formulation = self._formulation
        if formulation.solves_left == np.inf:
            return self._labels
        labels = Labels.join([formulation.solved, *filter(None, [formulation.log])])
        return labels.take(np.random.default_rng(0).permutation(len(labels.x)))

    def refine(self, controller: Feedback) -> None:
        """Add the states at which `controller` errs most, on runs that fail, among fresh states and in scenarios."""
        if self._formulation.solves_left == 0:
            return
        self._hard_starts = self._find_hard_starts(controller)
        runs = self._trial.run(controller, self._hard_starts, record=True)
        visits = runs.visits
        is_decisive = ~visits.late | runs.diverged[visits.run] | (self._rng.random(len(visits.late)) < _LATE_VISITS)
        decisive = self._within_domain(visits.x[is_decisive])[: self._count(_HARD_VISITS)]
        self._add_worst(*self._errors(controller, decisive), _LARGE_ERROR, _HARD_NEIGHBOURS)

        fresh = self._fresh_states(self._count(_FRESH_STATES))
        runs = self._trial.run(controller, fresh[: self._trial.budget.runs // 2], record=True)
        visited = self._rng.permutation(self._within_domain(runs.visits.x))[: self._count(_FRESH_VISITS)]
        self._refine_on(controller, np.vstack([fresh, visited]))
        if self._scenario_trial is not None:
            visited = self._outside_guard(self._within_domain(self._scenario_visits(controller)))
            self._refine_on(controller, visited[: self._count(_SCENARIO_VISITS)])

    def refine_near(self, controller: PiecewiseAffineController, hard_starts: np.ndarray) -> None:
        """Add the states outside the shield's set, on the controller's and the expert's runs from near those starts.

        Only there can a tree's error pass a bound, and there the exact moves may be the only ones that keep it.
        """
        if len(hard_starts) == 0:
            return
        near = self._neighbours(self._rng.choice(hard_starts, self._count(_NEAR_HARD_STARTS))).clip(*self._sample_box)
        starts = np.vstack([hard_starts, near[self._formulation.solve(near).solved]])
        laws = (controller, self._trial.exact_law)
        visited = np.vstack([self._trial.run(law, starts, record=True, steps=_HARD_STEPS).visits.x for law in laws])
        safeguards = law_of(controller).safeguards
        if safeguards.shield is not None:
            visited = visited[safeguards.status(visited) == NO_SAFE_MOVE]
        self._add(self._rng.permutation(self._within_domain(visited))[: self._count(_UNSHIELDED_VISITS)])

    def _feasible_starts(self, known: np.ndarray) -> np.ndarray:
        """Too few `known` ones are multiplied: by fresh draws if all are feasible, and else by their neighbours."""
        if len(known) >= _FEWEST_STARTS:
            return known
        if self._trial.feasible_share == 1:
            return self._formulation.draw_starts(_FEWEST_STARTS, self._rng)
        near = self._rng.choice(np.vstack([known, self._trial.cases]), _FEWEST_STARTS)
        moves = _JITTER * self._rng.normal(size=near.shape) @ self._spread
        return (near + moves).clip(*self._sample_box)

    def _spread_of_feasible_states(self) -> np.ndarray:
        """(states, states): turns standard normal rows into moves as large as the feasible set's half-widths.

        A bound on an output that mixes states, such as a torque, can make that set a thin slab across the sample box.
        Moves that are as large as the box in every direction would hardly ever stay in it.
        """
        half_width = self._formulation.half_width
        covariance = np.atleast_2d(np.cov(self._trial.cases / half_width, rowvar=False))
        never_varies = np.ptp(self._sample_box, axis=0) == 0  # at the start; it does in a run
        variances, axes = np.linalg.eigh(_BOX_VARIANCES * covariance + np.diag(never_varies))
        return (axes * np.sqrt(variances.clip(0))) @ axes.T * half_width

    def _fresh_states(self, count: int) -> np.ndarray:
        """Random states of the sample box. The less of it is feasible, the more of them lie near feasible ones."""
        n_uniform = round(count * self._trial.feasible_share)
        feasible = self._rng.choice(self._trial.cases, count - n_uniform)
        scattered = feasible + _SCATTER * self._rng.normal(size=feasible.shape) @ self._spread
        n_errors = self._formulation.model.n_errors
        scattered[:, n_errors:] = feasible[:, n_errors:]  # other references might be out of reach
        states = np.vstack([self._formulation.draw_starts(n_uniform, self._rng), scattered.clip(*self._sample_box)])
        return self._rng.permutation(states)

    def _scenario_visits(self, law: Feedback) -> np.ndarray:
        """The augmented states (rows, states) that the whole loop gives to this law in fresh scenarios, shuffled."""
        if self._scenario_trial is None:
            return np.empty((0, self._formulation.n_states))
        return self._scenario_trial.visits(law)

    def _outside_guard(self, states: np.ndarray) -> np.ndarray:
        """A loop spends much of its time at rest, where the trees have no say."""
        guard = self._trial.guard
        return states if guard is None else states[~guard.holds(states)]

    def _noisy_visits(self, starts: np.ndarray) -> np.ndarray:
        """The states (rows, states) that the expert visits from these starts if its moves are disturbed."""
        trial = self._trial
        spread = _NOISE * self._formulation.input_range
        low, high = self._formulation.model.u_bounds

        def noisy_expert(x: np.ndarray) -> np.ndarray:
            u = trial.exact_law(x)
            return (u + spread * self._rng.normal(size=u.shape)).clip(low, high)

        # Noise may keep a run from ever settling. Half of a trial's steps are about what an exact run takes.
        runs = trial.run(noisy_expert, starts, record=True, steps=trial.steps // 2)
        strayed = runs.diverged[runs.visits.run]  # noise can topple an unstable plant
        if not trial.exact.violated.any():  # then states beyond the bounds are the noise's doing too
            strayed |= runs.visits.late
        return runs.visits.x[~strayed]

    def box_around(self, states: np.ndarray) -> np.ndarray:
        """(2, states): holds these states, the sample box and any equilibrium, with a margin."""
        states = np.vstack([states, self._sample_box, self._formulation.center])
        margin = _MARGIN * np.maximum(np.ptp(states, axis=0), self._formulation.half_width)
        # Previous inputs, measured disturbances and references have ranges that are stated. Estimates have none.
        model, plant = self._formulation.model, self._formulation.plant
        is_stated = np.arange(len(margin)) >= model.n_plant_states
        if plant is not None:
            is_stated[model.n_errors + plant.B_measured.shape[1] + np.arange(plant.B_estimated.shape[1])] = False
        margin[is_stated] = 0
        box = np.stack([states.min(axis=0) - margin, states.max(axis=0) + margin])
        return self._formulation.frame.with_slow_range(box)  # runs end long before a slow state arrives

    def _find_hard_starts(self, controller: Feedback) -> np.ndarray:
        """Feasible states from which the controller fails, sought at random and near the last controller's."""
        n_runs = self._trial.budget.runs
        near_earlier = self._hard_starts
        if len(self._hard_starts):
            drawn = self._rng.choice(self._hard_starts, n_runs // _RUNS_PER_NEAR_RUN)
            near_earlier = self._neighbours(drawn).clip(*self._sample_box)
        starts = np.vstack([self._fresh_states(_SEARCH_RUNS * n_runs), near_earlier])

        runs = self._trial.run(controller, starts)
        failed = self._rng.permutation(np.flatnonzero(runs.failed))[: self._count(_FAILED_STARTS)]
        feasible = failed[self._formulation.solve(starts[failed]).solved]
        diverged_first = feasible[np.argsort(~runs.diverged[feasible], kind="stable")]
        return starts[diverged_first[: self._count(_HARD_STARTS)]]

    def _refine_on(self, controller: Feedback, states: np.ndarray) -> None:
        states, errors = self._errors(controller, states)
        if np.count_nonzero(errors > _LARGE_ERROR) <= _WIDESPREAD * len(errors):
            self._add_worst(states, errors, _SMALL_ERROR, _FRESH_NEIGHBOURS)
        else:  # every state helps
            self._add(states)

    def _errors(self, controller: Feedback, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states at which the expert has an answer, and the controller's largest error (rows,) at each.

        What the shield would change of the expert's own move is no error: no tree could mend it.
        """
        labels = self._label(states, with_pieces=False)
        best_possible = labels.u
        if isinstance(controller, PiecewiseAffineController):  # and not a bare function, such as a benchmark's peer
            best_possible = law_of(controller).safeguards.wrap(lambda _: labels.u)(labels.x)
        return labels.x, np.abs((controller(labels.x) - best_possible) / self._formulation.input_range).max(axis=1)

    def _add_worst(self, states: np.ndarray, errors: np.ndarray, least_error: float, n_neighbours: int) -> None:
        """Add the states of largest error, each with neighbours."""
        affordable = self._count(_WORST_WITH_NEIGHBOURS) // (1 + n_neighbours)
        worst = states[np.argsort(-errors)[: min(np.count_nonzero(errors > least_error), affordable)]]
        self._add(np.vstack([worst, self._neighbours(worst.repeat(n_neighbours, axis=0))]))

    def _label(self, states: np.ndarray, with_pieces: bool = True) -> Labels:
        """The expert's answers, at those of the states where it has one."""
        labels = self._formulation.solve(states, with_pieces, recover=True)
        return labels.take(labels.solved)

    def _add(self, states: np.ndarray) -> None:
        joined = Labels.join([self._labels, self._label(states)])
        self._labels = joined.take(self._rng.permutation(len(joined.x)))

    def _neighbours(self, states: np.ndarray) -> np.ndarray:
        """One random state near each of these, within the domain."""
        distance = _JITTER * 10 ** self._rng.uniform(*_JITTER_DECADES, (len(states), 1))
        moves = distance * self._rng.normal(size=states.shape) @ self._spread
        return (states + moves).clip(*self.domain)

    def _within_domain(self, states: np.ndarray) -> np.ndarray:
        low, high = self.domain
        return states[((states >= low) & (states <= high)).all(axis=1)]

    def _count(self, share: Fraction) -> int:
        return int(share * self._n_labels)
