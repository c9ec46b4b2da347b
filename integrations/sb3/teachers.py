"""A teacher for distillation: what it would do in a state, and how much that choice matters."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from . import normalization, spaces
from .base import uncompiled
from .frozen_policy import FrozenPolicy
from .rollouts import join, play, take
from .stakes import stakes_of

# What a teacher needs beside each observation. It may hold "masks" (rows, options), true for the allowed ones, and
# "memory" (rows, 2, layers, width), the hidden and the cell state of an LSTM.
Context = dict[str, np.ndarray]


class Run(NamedTuple):
    """Some episodes. `observations` and `context` have a row for each step."""

    mean_return: float
    forbidden: float  # the share of the student's actions that the masks forbade
    observations: Any
    context: Context


class Teacher:
    """An SB3 model, anything else with its `predict`, or a function from one raw observation to an action."""

    def __init__(self, source: Any, env: VecEnv, statistics: normalization.Statistics | None) -> None:
        if not (hasattr(source, "predict") or callable(source)):
            raise ValueError(f"teacher must be an SB3 model or a function of one observation, got {source!r}")
        self.source = source
        self.env = env
        self.statistics = statistics
        self.action_space: Any = env.action_space
        self.memory_shape = getattr(getattr(source, "policy", source), "lstm_hidden_state_shape", None)
        self.masked = _uses_masks(source, env)

    def run(self, student: FrozenPolicy | None, n_episodes: int, seed: int) -> Run:
        """Let the student drive, or else the teacher, which also takes each step that the masks forbid the student."""
        driver = _Driver(self, student)
        returns, observations = play(driver.act, self.env, n_episodes, seed, driver.after_step)
        forbidden = float(np.mean(driver.forbidden)) if driver.forbidden else 0.0
        return Run(float(returns.mean()), forbidden, observations, join(driver.contexts))

    def act(self, observations: Any, context: Context) -> np.ndarray:
        """The teacher's action for each row of raw observations."""
        n_rows = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if hasattr(self.source, "predict"):
            actions, _ = self._predict(observations, context)
        else:
            actions = np.array([self.source(take(observations, row)) for row in range(n_rows)])
        return _checked_actions(actions, n_rows, self.action_space)

    def next_memory(self, observations: Any, context: Context) -> np.ndarray:
        """The memory of a recurrent teacher once it has seen these observations."""
        _, state = self._predict(observations, context)
        return np.moveaxis(np.stack(state), 2, 0)

    def stakes(self, observations: Any, context: Context, actions: np.ndarray) -> np.ndarray:
        """(rows,): how much worse another action would be. It is 1 everywhere if the teacher cannot tell."""
        if not isinstance(self.source, BaseAlgorithm):
            return np.ones(len(actions))
        normalized = normalization.apply(self.statistics, observations)
        state = _lstm_state(context) if "memory" in context else None
        return stakes_of(uncompiled(self.source.policy), normalized, actions, state)

    def _predict(self, observations: Any, context: Context) -> tuple[np.ndarray, Any]:
        options: dict[str, Any] = {"deterministic": True}
        if "masks" in context:
            options["action_masks"] = context["masks"]
        if "memory" in context:
            options["state"] = tuple(_lstm_state(context))
        return self.source.predict(normalization.apply(self.statistics, observations), **options)


class _Driver:
    """Chooses the actions of one run. A recurrent teacher watches every step, whoever drives.

    Attributes:
        contexts: for each step, the teacher's context.
        forbidden: for each step of a student under masks, in which environments its action was forbidden.
    """

    def __init__(self, teacher: Teacher, student: FrozenPolicy | None) -> None:
        self._teacher = teacher
        self._student = student
        self.contexts: list[Context] = []
        self.forbidden: list[np.ndarray] = []
        self._memory: np.ndarray | None = None
        if teacher.memory_shape is not None:
            layers, _, width = teacher.memory_shape
            self._memory = np.zeros((teacher.env.num_envs, 2, layers, width), np.float32)

    def act(self, observations: Any) -> np.ndarray:
        teacher = self._teacher
        context: Context = {}
        if teacher.masked:
            masks = teacher.env.env_method("action_masks")
            context["masks"] = np.array(masks, bool).reshape(teacher.env.num_envs, -1)
        if self._memory is not None:
            context["memory"] = self._memory
            self._memory = teacher.next_memory(observations, context)
        self.contexts.append(context)

        if self._student is None:
            return teacher.act(observations, context)
        actions, _ = self._student.predict(observations)
        if teacher.masked:
            forbidden = _are_forbidden(actions, context["masks"], teacher.action_space)
            self.forbidden.append(forbidden)
            if forbidden.any():
                actions[forbidden] = teacher.act(observations, context)[forbidden]
        return actions

    def after_step(self, playing: np.ndarray, ended: np.ndarray) -> None:
        """Keep the context of the same rows as `play` keeps, and clear the memory where an episode has ended."""
        self.contexts[-1] = take(self.contexts[-1], playing)
        if self._memory is not None:
            self._memory[ended] = 0


def _uses_masks(source: Any, env: VecEnv) -> bool:
    """Whether the source takes action masks and `env` has them. Raises if the source may rely on missing ones."""
    if not hasattr(source, "predict") or "action_masks" not in inspect.signature(source.predict).parameters:
        return False
    if env.has_attr("action_masks"):
        return True
    training_env = getattr(source, "env", None)
    if training_env is None or training_env.has_attr("action_masks"):
        raise ValueError(
            f"env must have the method action_masks for a {type(source).__name__}, got one without: wrap it "
            "in ActionMasker, or pass a function as the teacher if that was trained without masks"
        )
    return False


def _are_forbidden(actions: np.ndarray, masks: np.ndarray, action_space: Any) -> np.ndarray:
    """(rows,). A mask lists the options of one entry of the action after another."""
    mapping = spaces.output_map(action_space)
    sizes = np.array(mapping.groups)
    first_columns = sizes.cumsum() - sizes
    columns = first_columns + actions.reshape(len(masks), -1) - np.array(mapping.offsets)
    allowed = np.take_along_axis(masks, columns, axis=1)
    return np.logical_not(allowed.all(axis=1))


def _checked_actions(actions: np.ndarray, n_rows: int, space: Any) -> np.ndarray:
    """The actions in the space's shape and dtype. Continuous ones are clipped, and wrong discrete ones refused."""
    if actions.size == n_rows * np.prod(space.shape) and np.isfinite(actions).all():
        actions = actions.reshape(n_rows, *space.shape)
        if isinstance(space, Box):
            return actions.clip(space.low, space.high).astype(space.dtype)
        if all(space.contains(action.astype(space.dtype)) for action in np.unique(actions, axis=0)):
            return actions.astype(space.dtype)
    raise ValueError(f"teacher must give actions in {space}, got {actions[:3]!r}")


def _lstm_state(context: Context) -> np.ndarray:
    """The memory as sb3-contrib orders it: (2, layers, rows, width)."""
    return np.ascontiguousarray(np.moveaxis(context["memory"], 0, 2))
