"""DAgger: the student drives, the teacher labels the states that it reaches, and a tree is fitted to all of them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from raddt_layer import FrozenTree, OutputMap, checks, fit_tree
from raddt_layer.progress import Progress

from . import normalization, spaces
from .frozen_policy import FrozenPolicy, merge_equal_leaves, named
from .rollouts import raw_env, take
from .teachers import Run, Teacher

# A tree is fitted in every round, so these two keep a round short.
_STATES_PER_ROUND = 4000
_EFFORT = 0.15

# One round's return is noisy, so the best few students play again, for longer.
_FINALISTS = 3
_FINAL_LENGTH = 3  # times the episodes of a round

# A state's weight is its stakes: how much the teacher's choice matters there.
_STAKES_QUANTILE = 0.95  # higher stakes are cut to this, so that a few states cannot decide the fit
_LEAST_WEIGHT = 0.1  # times the mean stakes, so that no state is ignored
_TINY_WEIGHT = 1e-12  # for a teacher to which no choice matters

_LOGIT_SCALE = 6.0  # discrete choices are fitted as one-hot rows of this height, which can then serve as logits
_AT_BOUND = 0.01  # an action within this share of its range from a bound counts as saturated


class _Score(NamedTuple):
    """Keeping to the masks comes first, since the teacher steps in for a forbidden action and earns its reward."""

    allowed: float  # the share of actions, in whole per cent
    mean_return: float


_UNSCORED = _Score(-math.inf, -math.inf)


@dataclass
class _Student:
    policy: FrozenPolicy
    score: _Score = _UNSCORED  # the worst, until it has played


class _Examples(NamedTuple):
    """States that the teacher has labelled."""

    features: np.ndarray  # (rows, features)
    actions: np.ndarray  # (rows, entries of an action)
    stakes: np.ndarray  # (rows,)


@dataclass(frozen=True)
class _Fitter:
    """Fits the kind of tree that was asked for, and makes it a policy for the environment."""

    env: VecEnv
    depth: int
    leaves: str | None
    max_features_per_split: int | None
    feature_names: Sequence[str] | None
    action_names: Sequence[str] | None

    def check_options(self, rng: np.random.Generator) -> None:
        """Fit one row, so that a bad option fails before any episode is played."""
        n_values = spaces.n_values(spaces.output_map(self.env.action_space))
        n_features = len(spaces.feature_names(self.env.observation_space))
        self._fit(np.zeros((1, n_features)), np.zeros((1, n_values)), np.ones(1), rng)

    def imitate(self, examples: _Examples, previous: FrozenTree | None, rng: np.random.Generator) -> FrozenPolicy:
        """A policy that takes the examples' actions. `previous` is the tree of the round before."""
        mapping = spaces.output_map(self.env.action_space)
        if mapping.groups:
            targets = _logit_targets(mapping, examples.actions)
        else:
            targets = _continuous_targets(mapping, examples, previous)
        stakes = np.minimum(examples.stakes, np.quantile(examples.stakes, _STAKES_QUANTILE))
        weight = stakes + _LEAST_WEIGHT * stakes.mean() + _TINY_WEIGHT
        return self._fit(examples.features, targets, weight, rng)

    def _fit(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray, rng: np.random.Generator) -> FrozenPolicy:
        observation_space = self.env.observation_space
        action_space = self.env.action_space
        result = fit_tree(
            x,
            y,
            sample_weight=weight,
            depth=self.depth,
            leaves=spaces.default_leaves(action_space) if self.leaves is None else self.leaves,
            max_features_per_split=self.max_features_per_split,
            effort=_EFFORT,
            seed=_draw_seed(rng),
            progress=False,
            distributed=False,
        )
        tree = merge_equal_leaves(result.tree.replace(output_map=spaces.output_map(action_space)))
        tree = named(tree, observation_space, action_space, self.feature_names, self.action_names)
        if self.feature_names is None:
            tree = tree.replace(feature_levels=spaces.feature_levels(observation_space))
        return FrozenPolicy(tree, observation_space, action_space)


def distill_policy(
    teacher: Any,
    env: Any,
    depth: int = 3,
    seed: int | None = None,
    *,
    leaves: str | None = None,
    max_features_per_split: int | None = None,
    rounds: int = 12,
    n_episodes: int = 16,
    vec_normalize: VecNormalize | bool | None = None,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    progress: bool | None = None,
) -> FrozenPolicy:
    """A tree that imitates `teacher`, most closely where its choice matters most.

    Each round's tree plays `n_episodes` episodes. The three best then play three times as many, on shared seeds,
    and the highest mean return wins.

    Args:
        teacher: a trained SB3 model, or a function from one raw observation to an action.
        env: a gymnasium environment, its id, or a VecEnv. It is seeded and reset.
        leaves: "constant" or "linear". By default constant for discrete actions, and linear for continuous ones.
        vec_normalize: what the teacher was trained with. By default the model's own, or `env` if that is one.
        feature_names, action_names: as in `freeze_policy`.
        progress: whether to show a bar. By default only on a terminal or in a notebook.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FrozenPolicy` so far as `result`, or None before the first.
    """
    students: list[_Student] = []
    try:
        rounds = checks.integer("rounds", rounds, 1)
        n_episodes = checks.integer("n_episodes", n_episodes, 1)
        rng = np.random.default_rng(seed)
        expert = _as_teacher(teacher, env, vec_normalize)
        fitter = _Fitter(expert.env, depth, leaves, max_features_per_split, feature_names, action_names)
        fitter.check_options(rng)

        with Progress("distill_policy", progress) as bar:
            run = expert.run(None, n_episodes, _draw_seed(rng))
            teachers_return = run.mean_return
            batches = []
            for _ in range(rounds):
                batches.append(_label(expert, run, rng))
                previous = students[-1].policy.tree if students else None
                student = _Student(fitter.imitate(_concatenate(batches), previous, rng))
                students.append(student)  # before it plays, so that Ctrl-C does not lose it
                run = expert.run(student.policy, n_episodes, _draw_seed(rng))
                student.score = _score(run)
                best = _ranked(students)[0].score
                bar.advance(1 / rounds, note=f"best {best.mean_return:.1f}, teacher {teachers_return:.1f}")
            winner = _play_final(expert, students, _FINAL_LENGTH * n_episodes, _draw_seed(rng))

        if winner.score.allowed < 1:
            warnings.warn(
                f"the tree takes no masks, and {1 - winner.score.allowed:.0%} of its actions were forbidden: check "
                "each action before you take it, or try a deeper tree",
                stacklevel=2,
            )
        return winner.policy
    except KeyboardInterrupt as interrupt:
        interrupt.result = _ranked(students)[0].policy if students else None  # type: ignore[attr-defined]
        raise


def _as_teacher(source: Any, env: Any, vec_normalize: VecNormalize | bool | None) -> Teacher:
    """A teacher that plays in the raw environment, and normalises observations as the source was trained to."""
    raw = raw_env(env)
    if not isinstance(source, BaseAlgorithm):
        return Teacher(source, raw, None)
    if source.action_space != raw.action_space:
        raise ValueError(f"env must have the teacher's action space {source.action_space}, got {raw.action_space}")
    fallback = env if isinstance(env, VecNormalize) else None
    return Teacher(source, raw, normalization.find(source, vec_normalize, fallback))


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _label(teacher: Teacher, run: Run, rng: np.random.Generator) -> _Examples:
    """Ask the teacher about a sample of the states that a run reached."""
    features, _ = spaces.flatten(spaces.parts(teacher.env.observation_space), run.observations)
    rows = rng.permutation(len(features))[:_STATES_PER_ROUND]
    observations = take(run.observations, rows)
    context = take(run.context, rows)
    actions = teacher.act(observations, context)
    stakes = teacher.stakes(observations, context, actions)
    return _Examples(features[rows], actions.reshape(len(rows), -1), stakes)


def _concatenate(batches: list[_Examples]) -> _Examples:
    return _Examples._make(np.concatenate(arrays) for arrays in zip(*batches, strict=True))


def _score(run: Run) -> _Score:
    return _Score(round(1 - run.forbidden, 2), run.mean_return)


def _ranked(students: list[_Student]) -> list[_Student]:
    """The best first, and of equals the latest."""
    return sorted(students, key=lambda student: student.score)[::-1]


def _play_final(teacher: Teacher, students: list[_Student], n_episodes: int, seed: int) -> _Student:
    """The winner among the best students, all of which play the same episodes, with its score in those."""
    finalists = []
    for student in _ranked(students)[:_FINALISTS]:
        run = teacher.run(student.policy, n_episodes, seed)
        finalists.append(_Student(student.policy, _score(run)))
    return max(finalists, key=lambda finalist: finalist.score)


def _logit_targets(mapping: OutputMap, actions: np.ndarray) -> np.ndarray:
    """(rows, values): the leaf values that would give these discrete actions."""
    entries = zip(actions.T, spaces.options(mapping), strict=True)
    return _LOGIT_SCALE * np.hstack([chosen[:, None] == options for chosen, options in entries])


def _continuous_targets(mapping: OutputMap, examples: _Examples, previous: FrozenTree | None) -> np.ndarray:
    """(rows, values): the leaf values that would give the examples' actions after clipping.

    Where the teacher is at a bound, any value beyond it is right. Aiming at the last tree's makes the loss one-sided.
    """
    actions = examples.actions
    if previous is None:
        return actions
    values = previous.replace(output_map=None).predict(examples.features)
    low = np.array(mapping.low)
    high = np.array(mapping.high)
    span = np.where(np.isfinite(high - low), high - low, 0)
    both_low = (actions <= low + _AT_BOUND * span) & (values < low)
    both_high = (actions >= high - _AT_BOUND * span) & (values > high)
    return np.where(both_low | both_high, values.clip(low - span, high + span), actions)
