"""`distill_policy`: imitate a teacher, pick the best trees by their returns, and raise those by a search."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import checks
from raddt_layer.progress import Progress

from ..frozen.arena import MAX_EPISODE_STEPS, Arena, Player, new_seeds
from ..frozen.names import ActionNames, FeatureNames, action_names_of, check_order_is_known
from ..frozen.policy import FrozenPolicy, tree_for, with_tree
from ..policies import normalization
from ..spaces import stack
from .budget import Budget
from .imitation import Imitator
from .polishing import ReturnSearch, count_starts
from .racing import compare, race, standard_error
from .report import JUDGING_SHARE, finished, judge, keeping, report_of, survey, warn_of_endless_episodes
from .rounds import Rounds
from .teachers import Teacher

# At an effort of 1. They grow with its root, and so does the length of each. The search can change less about a tree
# of discrete actions, so that needs more students to choose from.
_ROUNDS_WITH_CONTINUOUS_ACTIONS = 18
_ROUNDS_WITH_DISCRETE_ACTIONS = 24
_LEAST_ROUNDS = 3
_STEPS_PER_SQUARED_ROUND = 3000  # in `learn()`
_QUICK_ROUNDS = 10  # after so many, the states are good enough to be worth a close fit
_ROUNDS_WHATEVER_THE_TIME = 12  # unless the user sets a time: a search cannot make up for a poor imitation

# Shares of what is left of the budget.
_IMITATION_SHARE = 0.1
_IMITATION_TIME_SHARE = 0.5  # it also fits trees
_RACE_SHARE = 0.1
_MOST_PRUNING_SHARE = 0.25
_CHECKS = ((0.01, 5), (0.05, 20))  # and the least episodes, of the looks at whether a student has reached its teacher

_ENTRANTS = 12  # the best students by their own rounds, which are too short to choose on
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
    with keeping(lambda: None if job is None else job.best):
        checks.choice("polish", polish, (True, False, None))
        rounds = None if rounds is None else checks.integer("rounds", rounds, 1)
        n_episodes = None if n_episodes is None else checks.integer("n_episodes", n_episodes, 1)
        arena = Arena(env, n_jobs, max_episode_steps)
        budget = Budget.for_effort(arena, effort, max_seconds)
        expert = _as_teacher(teacher, env, arena, vec_normalize)
        arena.masked = arena.has_masks
        check_order_is_known(arena.observation_space, feature_names)
        if isinstance(teacher, FrozenPolicy):
            feature_names, action_names = _inherited_names(teacher, arena, feature_names, action_names)
        imitator = Imitator(
            observation_space=arena.observation_space,
            action_space=arena.action_space,
            depth=depth,
            leaves=leaves,
            max_leaf_nodes=max_leaf_nodes,
            max_features_per_split=max_features_per_split,
            max_features_per_leaf=max_features_per_leaf,
            feature_names=feature_names,
            action_names=action_names,
            n_jobs=arena.n_jobs,
            masked=arena.masked,
        )
        schedule = _schedule(budget, effort, rounds, n_episodes, is_timed=max_seconds is not None)
        with Progress("distill_policy", progress) as bar:
            job = _Distillation(expert, imitator, budget, checks.generator(seed), bar)
            job.imitate(schedule)
            if rounds is not None or n_episodes is not None:
                job.shorten()
            job.choose(job.budget.part(1 - JUDGING_SHARE), polish)
            student, returns, teachers_returns = job.finish()
        if arena.masked:
            job.warn_if_masks_are_needed(student)
    warn_of_endless_episodes(arena)
    if _falls_short(returns, teachers_returns, _WELL_SHORT, benefit_of_doubt=True):
        warnings.warn(
            f"the tree falls well short of its teacher ({student.report}): allow more leaves or features, "
            "raise effort, or try another seed",
            stacklevel=2,
        )
    return student


def distill_within(
    n_steps: int,
    teacher: Teacher,
    imitator: Imitator,
    arena: Arena,
    rivals: Sequence[FrozenPolicy],
    rng: np.random.Generator,
    take: Callable[[FrozenPolicy], None],
) -> None:
    """For `learn()`: the same work in about `n_steps` steps, with a teacher that is not the goal, and with no report.

    `rivals` join the race. The best policy goes to `take`, however the work ends.
    """
    budget = Budget(arena, arena.steps, arena.steps + n_steps, math.inf)
    n_rounds = int(np.clip(math.sqrt(n_steps / _STEPS_PER_SQUARED_ROUND), _LEAST_ROUNDS, _ROUNDS_WITH_DISCRETE_ACTIONS))
    job = _Distillation(teacher, imitator, budget, rng, Progress("learn", False))
    try:
        job.imitate(_Schedule(n_rounds, n_rounds, None, _IMITATION_SHARE * n_steps / n_rounds, n_checks=0))
        for_pruning = min(_PRUNING_EPISODES * arena.steps_per_episode / n_steps, _MOST_PRUNING_SHARE)
        job.choose(budget.part(1 - for_pruning), polish=True, rivals=rivals, may_pass_teacher=True)
        job.drop_needless_leaves()
    finally:
        if job.best is not None:
            take(job.best)


class _Schedule(NamedTuple):
    """Of the imitation."""

    n_rounds: int
    least_rounds: int  # that are run even if time is short
    n_episodes: int | None  # of a round
    n_steps: float  # of a round, unless `n_episodes` is given
    n_checks: int  # how often a student may be compared with the teacher, to stop early


def _schedule(budget: Budget, effort: float, rounds: int | None, n_episodes: int | None, is_timed: bool) -> _Schedule:
    is_continuous = isinstance(budget.arena.action_space, Box)
    base = _ROUNDS_WITH_CONTINUOUS_ACTIONS if is_continuous else _ROUNDS_WITH_DISCRETE_ACTIONS
    usual_rounds = max(round(base * math.sqrt(effort)), _LEAST_ROUNDS)
    least_rounds = rounds or min(_ROUNDS_WHATEVER_THE_TIME, usual_rounds)
    return _Schedule(
        n_rounds=rounds or usual_rounds,
        least_rounds=1 if is_timed else least_rounds,
        n_episodes=n_episodes,
        n_steps=_IMITATION_SHARE * budget.n_steps / usual_rounds,
        n_checks=_MOST_CHECKS if rounds is None else 0,
    )


class _Distillation:
    """The steps of `distill_policy`, in the order of their calls. `best` is at all times the best policy so far."""

    def __init__(
        self, teacher: Teacher, imitator: Imitator, budget: Budget, rng: np.random.Generator, bar: Progress
    ) -> None:
        self.best: Any = None
        self._teacher = teacher
        self._imitator = imitator
        self._whole = budget
        self.budget = budget  # the whole, unless `shorten` is called
        self._arena = budget.arena
        self._rng = rng
        self._bar = bar
        self._entrants: list[FrozenPolicy] = []
        self._has_reached_teacher = False

    def imitate(self, schedule: _Schedule) -> None:
        """Run the rounds. The best students become the entrants of the race, or one that is as good as the teacher."""
        budget = self.budget.part(_IMITATION_TIME_SHARE)
        rounds = Rounds(self._teacher, self._imitator, self._arena, schedule.n_episodes, schedule.n_steps, self._rng)
        checks_left = schedule.n_checks
        while len(rounds.students) < (schedule.least_rounds if budget.is_late else schedule.n_rounds):
            try:
                student = rounds.add_student(closely=len(rounds.students) >= _QUICK_ROUNDS)
            finally:
                ranked = rounds.ranked()
                self.best = ranked[0].policy if ranked else None
            self._show(f"best {ranked[0].mean_return:.1f}, teacher {rounds.teachers_return:.1f}")
            is_promising = student.mean_return >= rounds.teachers_return - _AS_GOOD * abs(rounds.teachers_return)
            if is_promising and checks_left and len(ranked) >= _LEAST_ROUNDS:
                checks_left -= 1
                if self._reaches_teacher(student.policy):
                    self._has_reached_teacher = True
                    self._entrants = [student.policy]
                    return
        self._entrants = [student.policy for student in rounds.ranked()[:_ENTRANTS]]

    def shorten(self) -> None:
        """Keep the rest of the work in proportion to an imitation whose length the user has set."""
        self.budget = self.budget.at_most(_SEARCH_PER_IMITATION * self._arena.steps)

    def choose(
        self, budget: Budget, polish: bool | None, rivals: Sequence[FrozenPolicy] = (), may_pass_teacher: bool = False
    ) -> None:
        """Race the students, and search on from the winners if that is wanted."""
        n_starts = count_starts(self.best, budget.steps_left / self._arena.steps_per_episode)
        starts = race([*rivals, *self._entrants], n_starts, budget.part(_RACE_SHARE), self._rng)
        self.best = starts[0]
        if polish is None:
            polish = not (self._has_reached_teacher or self._reaches_teacher(self.best))
        if not polish:
            self.best = race(starts, 1, budget.part(_RACE_SHARE), self._rng)[0]
            return
        search = ReturnSearch(self.best, self._rng, lambda: self._show("searching on the return"))
        try:
            search.run(starts, budget, is_enough=lambda: not may_pass_teacher and self._reaches_teacher(search.best))
        finally:
            self.best = search.best

    def drop_needless_leaves(self) -> None:
        """From the rarest on, each leaf goes if the return is clearly as good without it."""
        states = survey(self.best, self._arena, self._rng)
        self.best = finished(self.best, states, self._arena.masked)
        n_needed = 0
        while self.best.tree.n_leaves > max(n_needed, 1) and not self._whole.is_spent:
            tree = self.best.tree
            leaf = tree.leaf_share.argsort(kind="stable")[n_needed]
            smaller = finished(with_tree(self.best, tree.prune([leaf])), states, self._arena.masked)
            budget = self._whole.part(1 / (tree.n_leaves - n_needed))
            returns, full_returns = compare([smaller, self.best], budget, self._rng, _LEAST_PRUNING_EPISODES)
            if _falls_short(returns, full_returns, _AS_GOOD, benefit_of_doubt=False):
                n_needed += 1
            else:
                self.best = smaller

    def finish(self) -> tuple[FrozenPolicy, np.ndarray, np.ndarray]:
        """The student with its report, its returns on fresh episodes, and the teacher's on the same."""
        states = survey(self.best, self._arena, self._rng)
        is_as_fitted = self.best in self._entrants  # after a search, even a small weight was chosen for its return
        student = self._imitator.tidy(self.best, states) if is_as_fitted else self.best
        student = finished(student, states, self._arena.masked)
        judging_steps = JUDGING_SHARE * self.budget.n_steps
        budget = self._whole.at_most(judging_steps)
        returns, teachers_returns = judge(student, self._teacher.new_actor, budget, self._rng)
        student.report = report_of(student, returns, teacher_return=float(teachers_returns.mean()))
        self.best = student
        return student, returns, teachers_returns

    def warn_if_masks_are_needed(self, student: FrozenPolicy) -> None:
        episodes = self._arena.play([student] * _MASK_EPISODES, new_seeds(self._rng, _MASK_EPISODES), recorded=True)
        observations = stack([observation for episode in episodes for observation in episode.observations])
        masks = np.array([mask for episode in episodes for mask in episode.masks])
        differs = student.predict(observations)[0] != student.predict(observations, action_masks=masks)[0]
        forbidden = differs.reshape(len(masks), -1).any(axis=1).mean()
        if forbidden >= _NOTABLY_FORBIDDEN:
            warnings.warn(
                f"{forbidden:.1%} of the tree's first choices were forbidden: pass action_masks to its predict. "
                "Its Python and C take the mask too, but SQL and ONNX know none",
                stacklevel=3,
            )

    def _reaches_teacher(self, policy: FrozenPolicy) -> bool:
        """A short look, and if that goes well a longer one, which can find a rare failure."""
        players: list[Player] = [policy, self._teacher.new_actor]
        for share, least_episodes in _CHECKS:
            returns, teachers_returns = compare(players, self.budget.part(share), self._rng, least_episodes)
            if _falls_short(returns, teachers_returns, _AS_GOOD, benefit_of_doubt=False):
                return False
        return True

    def _show(self, note: str) -> None:
        self._bar.advance(max(self.budget.used - self._bar.done, 0), note)


def _falls_short(returns: np.ndarray, teachers_returns: np.ndarray, share: float, benefit_of_doubt: bool) -> bool:
    """Whether the gap to the teacher exceeds this share of its return. The benefit is two standard errors."""
    gaps = teachers_returns - returns
    doubt = standard_error(gaps)
    gap = gaps.mean() - 2 * doubt if benefit_of_doubt else gaps.mean() + doubt
    return bool(gap > share * abs(teachers_returns.mean()))


def _inherited_names(
    teacher: FrozenPolicy, arena: Arena, feature_names: FeatureNames | None, action_names: ActionNames | None
) -> tuple[FeatureNames | None, ActionNames | None]:
    """The user's names, and the teacher's where the user gave none and the spaces are the same."""
    if feature_names is None and teacher.observation_space == arena.observation_space:
        feature_names = tree_for(arena.observation_space, teacher).feature_names
    if action_names is None and teacher.action_space == arena.action_space:
        action_names = action_names_of(teacher.tree, teacher.action_space)
    return feature_names, action_names


def _as_teacher(source: Any, env: Any, arena: Arena, vec_normalize: VecNormalize | bool | None) -> Teacher:
    """A teacher that plays in the raw environment, and normalises observations as the source was trained to."""
    if not isinstance(source, BaseAlgorithm):
        return Teacher(source, arena, None)
    if source.action_space != arena.action_space:
        raise ValueError(f"env must have the teacher's action space {source.action_space}, got {arena.action_space}")
    fallback = env if isinstance(env, VecNormalize) else None
    return Teacher(source, arena, normalization.find(source, vec_normalize, fallback, arena.env))
