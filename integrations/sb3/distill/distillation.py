"""`distill_policy`: imitate a teacher, pick the best trees by their returns, and raise those by a search."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import checks
from raddt_layer.progress import Progress, keeping

from ..frozen.arena import MAX_EPISODE_STEPS, Arena, observations_of, total_rewards
from ..frozen.names import ActionNames, FeatureNames, action_names_of, check_order_is_known
from ..frozen.policy import FrozenPolicy, tree_for, with_tree
from .budget import Budget, standard_error
from .imitation import Examples, Imitator, Limits
from .polishing import search
from .report import JUDGED_EPISODES, JUDGING_SHARE, count_weights, finished, report_of, survey
from .teachers import Teacher

# At an effort of 1. They grow with its root, and so does the length of each. The search can change less about a tree
# of discrete actions, so that needs more students to choose from.
_ROUNDS_WITH_CONTINUOUS_ACTIONS = 18
_ROUNDS_WITH_DISCRETE_ACTIONS = 24
_LEAST_ROUNDS = 3
_STEPS_PER_SQUARED_ROUND = 3000  # in `learn()`
_ROUNDS_WHATEVER_THE_TIME = 12  # unless the user sets a time: a search cannot make up for a poor imitation
_LEAST_EPISODES = 4  # of a round

# A tree is fitted in every round, so a low effort keeps a round short. Dense trees gain from a closer fit, once the
# first rounds have found good states.
QUICK_EFFORT = 0.15
_QUICK_ROUNDS = 10

# Shares of what is left of the budget.
_IMITATION_SHARE = 0.1
_IMITATION_TIME_SHARE = 0.5  # it also fits trees
_RACE_SHARE = 0.1
_MOST_PRUNING_SHARE = 0.25
_CHECKS = ((0.01, 5), (0.05, 20))  # and the least episodes, of the looks at whether a student has reached its teacher

_ENTRANTS = 12  # the best students by their own rounds, which are too short to choose on
_MOST_STARTS = 4  # where a search ends depends on the form of its tree, so several start
_EPISODES_PER_WEIGHT = 8  # that each start needs
_SEARCH_PER_IMITATION = 5  # steps: a user who shortens the imitation wants no long search either
_PRUNING_EPISODES = 100  # in all
_LEAST_PRUNING_EPISODES = 10  # of each tree in a comparison
_MOST_CHECKS = 3  # during the imitation. With more, luck would pass one.

# Shares of the size of the teacher's return.
_AS_GOOD = 0.01
_WELL_SHORT = 0.15

_NOTABLY_FORBIDDEN = 0.005  # of a student's actions
_MASK_EPISODES = 50


def distill_policy(
    teacher: Any,
    env: Any,
    depth: int | None = None,
    seed: int | None = None,
    *,
    max_leaf_nodes: int | None = None,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    effort: float = 1.0,
    leaves: str | None = None,
    polish: bool | None = None,
    rounds: int | None = None,
    n_episodes: int | None = None,
    max_seconds: float | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    n_jobs: int | None = None,
    vec_normalize: VecNormalize | bool | None = None,
    feature_names: FeatureNames | None = None,
    action_names: ActionNames | None = None,
    progress: bool | None = None,
) -> FrozenPolicy:
    """Find a tree of the given size with a high return, by imitating `teacher` and then searching on the return.

    Args:
        teacher: a trained model of SB3 or sb3-contrib, a `FrozenPolicy`, or a function from one raw observation to an
            action.
        env: a gymnasium environment, its id, a function that makes one, or a VecEnv. It is seeded and reset.
        depth: the most levels of splits. By default it is 3, or follows from `max_leaf_nodes`.
        seed: the same seed gives the same tree, unless `max_seconds` is reached.
        max_leaf_nodes: the most leaves.
        max_features_per_split: the most entries of the observation that one split may use. A discrete entry counts as
            one.
        max_features_per_leaf: the most entries that the formulas of one leaf may use.
        effort: multiplies the steps that may be played: 1.4 million, or 2.4 million with discrete actions.
        leaves: "constant" or "linear". By default they are constant for discrete actions, unless
            `max_features_per_leaf` is set, and linear for continuous ones.
        polish: whether to search on the return, as `polish_policy` does. By default that happens only if the tree
            falls short of the teacher.
        rounds: the number of rounds of imitation. By default it follows from `effort`. If you set this or
            `n_episodes`, the search plays at most five times as many steps as the rounds did.
        n_episodes: the number of episodes in each round. By default it follows from `effort`.
        max_seconds: cuts the work short in a slow environment. It may be `math.inf`. By default it is 270, times any
            `effort` above 1, and the first twelve rounds are played however long they take.
        max_episode_steps: an episode that has not ended by then is cut off, with a warning.
        n_jobs: the number of processes that play, or -1 for one per core. `env` must then be an id or a function.
        vec_normalize: the `VecNormalize` that the teacher was trained in, or False for none. By default it is found as
            in `freeze_policy`, or is `env` if that is one. The zip of an off-policy network may show no sign that it
            needs one.
        feature_names: as in `freeze_policy`. A `FrozenPolicy` passes its own on by default.
        action_names: likewise.
        progress: whether to show a bar. By default there is one only on a terminal or in a notebook.

    Returns:
        A policy whose `report` has its return on fresh episodes, beside the teacher's. You get a warning if it is
            clearly more than 15 % short of the teacher.

    Note:
        Some mistakes cost more than others. If the teacher has Q-values, or probabilities of discrete actions, each
        state counts by how much the teacher prefers its choice there. For TQC and QR-DQN, the Q-value is the mean of
        the quantiles.

        Where no limit on features applies, a fit gives a weight to every feature. Unless polishing has moved them, the
        smallest terms of each sum are dropped, as long as together they make up less than half a percent of its size.
        The report is measured after that.

    Raises:
        BaseException: whatever stops the work, such as Ctrl-C or an error of the environment or the teacher, has the
            best `FrozenPolicy` so far as its `result`, or None before the first.
    """
    job = None
    with keeping("policy", lambda: job and job.best):
        checks.choice("polish", polish, (True, False, None))
        rounds = None if rounds is None else checks.integer("rounds", rounds, 1)
        n_episodes = None if n_episodes is None else checks.integer("n_episodes", n_episodes, 1)
        arena = Arena(env, seed, n_jobs, max_episode_steps)
        budget = Budget.for_effort(arena, effort, max_seconds)
        expert = Teacher(teacher, arena, vec_normalize, env)
        check_order_is_known(arena.observation_space, feature_names)
        if isinstance(teacher, FrozenPolicy):
            if feature_names is None and teacher.observation_space == arena.observation_space:
                feature_names = tree_for(arena.observation_space, teacher).feature_names
            if action_names is None and teacher.action_space == arena.action_space:
                action_names = action_names_of(teacher.tree, teacher.action_space)
        limits = Limits(depth, leaves, max_leaf_nodes, max_features_per_split, max_features_per_leaf)
        imitator = Imitator(
            arena.observation_space, arena.action_space, limits, feature_names, action_names, arena.n_jobs, arena.masked
        )
        with Progress("distill_policy", progress) as bar:
            job = Distillation(expert, imitator, budget, bar)
            returns, teachers_returns = job.run(effort, rounds, n_episodes, polish, is_timed=max_seconds is not None)
        if arena.masked:
            _warn_if_masks_are_needed(job.best, arena)
    arena.warn_of_endless_episodes()
    if _falls_short(returns, teachers_returns, _WELL_SHORT, doubt=-2):
        warnings.warn(
            f"the tree falls well short of its teacher ({job.best.report}): allow more leaves or features, "
            "raise effort, or try another seed",
            stacklevel=2,
        )
    return job.best


class Distillation:
    """Imitates, races and searches. `best` is at all times the best policy so far."""

    def __init__(self, teacher: Teacher, imitator: Imitator, budget: Budget, bar: Progress) -> None:
        self._teacher, self._imitator, self._budget, self._bar = teacher, imitator, budget, bar
        self._arena = budget.arena
        self.best: Any = None
        self._has_reached_teacher = False

    def run(
        self, effort: float, rounds: int | None, n_episodes: int | None, polish: bool | None, is_timed: bool
    ) -> np.ndarray:
        """For `distill_policy`. Gives the returns (2, episodes) of `best` and of the teacher, in fresh episodes."""
        arena, whole = self._arena, self._budget
        base = _ROUNDS_WITH_CONTINUOUS_ACTIONS if arena.is_continuous else _ROUNDS_WITH_DISCRETE_ACTIONS
        usual_rounds = max(round(base * math.sqrt(effort)), _LEAST_ROUNDS)
        students = self._imitate(
            rounds or usual_rounds,
            n_steps=0 if n_episodes else _IMITATION_SHARE * whole.n_steps / usual_rounds,
            n_episodes=n_episodes,
            least_rounds=1 if is_timed else rounds or min(_ROUNDS_WHATEVER_THE_TIME, usual_rounds),
            n_checks=0 if rounds else _MOST_CHECKS,
        )
        if rounds or n_episodes:
            self._budget = whole.at_most(_SEARCH_PER_IMITATION * arena.steps)

        budget = self._budget.part(1 - JUDGING_SHARE)
        starts = self._starts(students, budget)
        if polish or (polish is None and not (self._has_reached_teacher or self._reaches_teacher(self.best))):
            self._search(starts, budget, may_pass_teacher=False)
        else:
            self.best = budget.part(_RACE_SHARE).race(starts)[0]

        states = survey(self.best, arena)
        if self.best in students:  # after a search, even a small weight was chosen for its return
            self.best = self._imitator.tidy(self.best, states)
        self.best = finished(self.best, states, arena.masked)
        for_judging = whole.at_most(JUDGING_SHARE * self._budget.n_steps)
        returns = for_judging.compare([self.best, self._teacher], *JUDGED_EPISODES)
        self.best.report = report_of(self.best, returns[0], teacher_return=float(returns[1].mean()))
        return returns

    def run_in_learn(self, rivals: Sequence[FrozenPolicy]) -> None:
        """For `learn()`, where the teacher is not the goal, and no report is needed. `rivals` join the race."""
        n_steps = self._budget.n_steps
        n_rounds = math.sqrt(n_steps / _STEPS_PER_SQUARED_ROUND)
        n_rounds = int(np.clip(n_rounds, _LEAST_ROUNDS, _ROUNDS_WITH_DISCRETE_ACTIONS))
        students = self._imitate(n_rounds, _IMITATION_SHARE * n_steps / n_rounds)
        for_pruning = min(_PRUNING_EPISODES * self._arena.steps_per_episode / n_steps, _MOST_PRUNING_SHARE)
        budget = self._budget.part(1 - for_pruning)
        self._search(self._starts([*rivals, *students], budget), budget, may_pass_teacher=True)
        self.drop_needless_leaves()

    def _imitate(
        self, n_rounds: int, n_steps: float, n_episodes: int | None = None, least_rounds: int = 1, n_checks: int = 0
    ) -> list[FrozenPolicy]:
        """DAgger: the teacher labels the states of the last driver, and a tree is fitted to all so far, and drives.

        A round plays `n_episodes` episodes, or about `n_steps` steps. `least_rounds` are run even if time is short.
        The result is the best students, or one that is as good as the teacher, which `n_checks` may try to show.
        """
        arena, budget = self._arena, self._budget.part(_IMITATION_TIME_SHARE)
        n_episodes = n_episodes or max(_LEAST_EPISODES, arena.width)
        episodes = arena.record(self._teacher, n_episodes, n_steps)
        goal = total_rewards(episodes).mean()
        batches: list[Examples] = []
        returns: dict[FrozenPolicy, float] = {}
        student = None
        while len(returns) < (least_rounds if budget.is_late else n_rounds):
            batches.append(self._teacher.examples(episodes, batches[0] if batches else None))
            effort = QUICK_EFFORT if len(returns) < _QUICK_ROUNDS or self._imitator.is_sparse else 1.0
            student = self._imitator.imitate(Examples.mostly_recent(batches, arena.rng), student, effort, arena.rng)
            self.best = self.best or student  # before it plays, so that an error does not lose it
            episodes = arena.record(student, n_episodes, n_steps)
            returns[student] = total_rewards(episodes).mean()
            ranked = sorted(returns, key=returns.__getitem__)[::-1]  # of equals, the latest is first
            self.best = ranked[0]
            self._show(f"best {returns[self.best]:.1f}, teacher {goal:.1f}")
            if n_checks and len(ranked) >= _LEAST_ROUNDS and returns[student] >= goal - _AS_GOOD * abs(goal):
                n_checks -= 1
                if self._reaches_teacher(student):
                    self._has_reached_teacher = True
                    return [student]
        return ranked[:_ENTRANTS]

    def _starts(self, entrants: Sequence[FrozenPolicy], budget: Budget) -> list[FrozenPolicy]:
        """The winners of a race: as many as a search within this budget can afford to start from."""
        n_episodes = budget.steps_left / self._arena.steps_per_episode
        n_starts = n_episodes / (_EPISODES_PER_WEIGHT * max(count_weights(self.best.tree), 1))
        starts = budget.part(_RACE_SHARE).race(entrants, int(np.clip(n_starts, 1, _MOST_STARTS)))
        self.best = starts[0]
        return starts

    def _search(self, starts: Sequence[FrozenPolicy], budget: Budget, may_pass_teacher: bool) -> None:
        for winner in search(starts, budget, lambda: self._show("searching on the return")):
            if winner is self.best and not may_pass_teacher and self._reaches_teacher(winner):
                return
            self.best = winner

    def drop_needless_leaves(self) -> None:
        """From the rarest on, each leaf goes if the return is clearly as good without it."""
        states = survey(self.best, self._arena)
        self.best = finished(self.best, states, self._arena.masked)
        n_needed = 0
        while self.best.tree.n_leaves > max(n_needed, 1) and not self._budget.is_spent:
            tree = self.best.tree
            leaf = tree.leaf_share.argsort(kind="stable")[n_needed]
            smaller = finished(with_tree(self.best, tree.prune([leaf])), states, self._arena.masked)
            if self._is_as_good(smaller, self.best, 1 / (tree.n_leaves - n_needed), _LEAST_PRUNING_EPISODES):
                self.best = smaller
            else:
                n_needed += 1

    def _reaches_teacher(self, policy: FrozenPolicy) -> bool:
        """A short look, and if that goes well a longer one, which can find a rare failure."""
        return all(self._is_as_good(policy, self._teacher, *look) for look in _CHECKS)

    def _is_as_good(
        self, policy: FrozenPolicy, other: FrozenPolicy | Teacher, budget_share: float, least_episodes: int
    ) -> bool:
        returns, others = self._budget.part(budget_share).compare([policy, other], least_episodes)
        return not _falls_short(returns, others, _AS_GOOD, doubt=1)

    def _show(self, note: str) -> None:
        self._bar.advance(max(self._budget.used - self._bar.done, 0), note)


def _falls_short(returns: np.ndarray, others: np.ndarray, share: float, doubt: float) -> bool:
    """Whether the gap to the others, plus `doubt` standard errors, exceeds this share of their return."""
    gaps = others - returns
    return bool(gaps.mean() + doubt * standard_error(gaps) > share * abs(others.mean()))


def _warn_if_masks_are_needed(student: FrozenPolicy, arena: Arena) -> None:
    episodes = arena.record(student, _MASK_EPISODES)
    observations = observations_of(episodes)
    masks = np.array([mask for episode in episodes for mask in episode.masks])
    differs = student.predict(observations)[0] != student.predict(observations, action_masks=masks)[0]
    forbidden = differs.reshape(len(masks), -1).any(axis=1).mean()
    if forbidden >= _NOTABLY_FORBIDDEN:
        warnings.warn(
            f"{forbidden:.1%} of the tree's first choices were forbidden: pass action_masks to its predict. "
            "Its Python and C take the mask too, but SQL and ONNX know none",
            stacklevel=3,
        )
