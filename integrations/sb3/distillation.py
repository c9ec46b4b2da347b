"""DAgger: the student drives, the teacher labels the states that it reaches, and a tree is fitted to all of them."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import FrozenTree, OutputMap, checks, fit_tree
from raddt_layer.progress import Progress

from . import normalization, spaces
from .frozen_policy import FrozenPolicy, merge_equal_leaves, named
from .rollouts import raw_env, take
from .teachers import Run, Teacher

_STATES_PER_ROUND = 4000
_FINALISTS = 3
_LOGIT_SCALE = 6.0  # discrete choices are fitted as one-hot rows of this height, which can then serve as logits


class _Score(NamedTuple):
    """Keeping to the masks comes first, since the teacher steps in for a forbidden action and earns its reward."""

    allowed: float  # the share of actions, in whole per cent
    mean_return: float


_UNSCORED = _Score(-math.inf, -math.inf)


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
    students: list[tuple[_Score, FrozenPolicy]] = []
    try:
        rounds = checks.integer("rounds", rounds, 1)
        n_episodes = checks.integer("n_episodes", n_episodes, 1)
        games, rng = raw_env(env), np.random.default_rng(seed)
        observation_space, action_space, statistics = games.observation_space, games.action_space, None
        if isinstance(teacher, BaseAlgorithm):
            if teacher.action_space != action_space:
                raise ValueError(f"env must have the teacher's action space {teacher.action_space}, got {action_space}")
            statistics = normalization.find(teacher, vec_normalize, env if isinstance(env, VecNormalize) else None)
        expert, mapping, parts = (
            Teacher(teacher, games, statistics),
            spaces.output_map(action_space),
            spaces.parts(observation_space),
        )
        options: dict[str, Any] = {
            "depth": depth,
            "max_features_per_split": max_features_per_split,
            "effort": 0.15,
            "progress": False,
            "distributed": False,
        }
        options["leaves"] = spaces.default_leaves(action_space) if leaves is None else leaves

        def fit(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> FrozenPolicy:
            tree = fit_tree(x, y, sample_weight=weight, seed=int(rng.integers(2**31)), **options).tree.replace(
                output_map=mapping
            )
            tree = named(merge_equal_leaves(tree), observation_space, action_space, feature_names, action_names)
            if feature_names is None:
                tree = tree.replace(feature_levels=spaces.feature_levels(observation_space))
            return FrozenPolicy(tree, observation_space, action_space)

        n_features = len(spaces.feature_names(observation_space))
        fit(np.zeros((1, n_features)), np.zeros((1, spaces.n_values(mapping))), np.ones(1))  # bad options fail at once
        with Progress("distill_policy", progress) as bar:
            run = expert.run(None, n_episodes, int(rng.integers(2**31)))
            teachers_return = run.mean_return
            data = []
            for _ in range(rounds):
                features = spaces.flatten(parts, run.observations)[0]
                rows = rng.permutation(len(features))[:_STATES_PER_ROUND]
                asked = take(run.observations, rows), take(run.context, rows)
                actions = expert.act(*asked)
                data.append((features[rows], actions.reshape(len(rows), -1), expert.stakes(*asked, actions)))
                x, actions, stakes = map(np.concatenate, zip(*data, strict=True))
                stakes = np.minimum(stakes, np.quantile(stakes, 0.95))
                student = fit(
                    x,
                    _targets(mapping, actions, x, students[-1][1].tree if students else None),
                    stakes + 0.1 * stakes.mean() + 1e-12,
                )
                students.append((_UNSCORED, student))
                run = expert.run(student, n_episodes, int(rng.integers(2**31)))
                students[-1] = (_score(run), student)
                best = max(score for score, _ in students)
                bar.advance(1 / rounds, note=f"best {best.mean_return:.1f}, teacher {teachers_return:.1f}")
            final_seed = int(rng.integers(2**31))
            finals = [
                (_score(expert.run(student, 3 * n_episodes, final_seed)), student)
                for student in _ranked(students)[:_FINALISTS]
            ]
        score, winner = max(finals, key=lambda pair: pair[0])
        if score.allowed < 1:
            warnings.warn(
                f"the tree takes no masks, and {1 - score.allowed:.0%} of its actions were forbidden: check each "
                "action before you take it, or try a deeper tree",
                stacklevel=2,
            )
        return winner
    except KeyboardInterrupt as interrupt:
        interrupt.result = _ranked(students)[0] if students else None  # type: ignore[attr-defined]
        raise


def _score(run: Run) -> _Score:
    return _Score(round(1 - run.forbidden, 2), run.mean_return)


def _ranked(students: list[tuple[_Score, FrozenPolicy]]) -> list[FrozenPolicy]:
    """The best first, and of equals the latest."""
    return [student for _, student in sorted(students, key=lambda pair: pair[0])[::-1]]


def _targets(mapping: OutputMap, actions: np.ndarray, x: np.ndarray, previous: FrozenTree | None) -> np.ndarray:
    """The leaf values that would give these actions."""
    if mapping.groups and mapping.offsets:
        groups = zip(actions.T, mapping.groups, mapping.offsets, strict=True)
        return _LOGIT_SCALE * np.hstack([picks[:, None] == offset + np.arange(size) for picks, size, offset in groups])
    if previous is None:
        return actions
    # Where the teacher is at a bound, any value beyond it is right. Aiming at the last tree's makes the loss one-sided.
    values, low, high = previous.replace(output_map=None).predict(x), np.array(mapping.low), np.array(mapping.high)
    span = np.where(np.isfinite(high - low), high - low, 0)
    saturated = (actions <= low + 0.01 * span) & (values < low) | (actions >= high - 0.01 * span) & (values > high)
    return np.where(saturated, values.clip(low - span, high + span), actions)
