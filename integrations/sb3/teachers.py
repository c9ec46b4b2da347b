"""What a teacher would do in a state, and how much that choice matters."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from . import normalization, spaces
from .base import uncompiled
from .frozen_policy import FrozenPolicy
from .rollouts import join, play, take

_PROBE = 0.3  # of the half-range of an action: how far from the teacher's the critic is asked


Context = dict[str, np.ndarray]  # what a teacher needs beside each observation: its masks, or its LSTM's state


class Run(NamedTuple):
    mean_return: float
    forbidden: float  # the share of the student's actions that the masks forbade
    observations: Any
    context: Context


class Teacher:
    """An SB3 model, anything else with its `predict`, or a function from one raw observation to an action."""

    def __init__(self, source: Any, env: VecEnv, statistics: normalization.Statistics | None) -> None:
        if not (hasattr(source, "predict") or callable(source)):
            raise ValueError(f"teacher must be an SB3 model or a function of one observation, got {source!r}")
        self.source, self.env, self.statistics = source, env, statistics
        self.action_space: Any = env.action_space
        self._memory_shape = getattr(getattr(source, "policy", source), "lstm_hidden_state_shape", None)
        self._masked = hasattr(source, "predict") and "action_masks" in inspect.signature(source.predict).parameters
        if self._masked and not env.has_attr("action_masks"):
            own_env = getattr(source, "env", None)
            if own_env is None or own_env.has_attr("action_masks"):
                raise ValueError(
                    f"env must have the method action_masks for a {type(source).__name__}, got one without: wrap it "
                    "in ActionMasker, or pass a function as the teacher if that was trained without masks"
                )
            self._masked = False

    def run(self, student: FrozenPolicy | None, n_episodes: int, seed: int) -> Run:
        """Let the student drive, or else the teacher, which also takes each step that the masks forbid the student."""
        now: Context = {}
        if self._memory_shape is not None:
            layers, _, width = self._memory_shape
            now["memory"] = np.zeros((self.env.num_envs, 2, layers, width), np.float32)
        contexts: list[Context] = []
        forbidden: list[np.ndarray] = []

        def drive(observation: Any) -> np.ndarray:
            if self._masked:
                now["masks"] = np.array(self.env.env_method("action_masks"), bool).reshape(self.env.num_envs, -1)
            contexts.append(dict(now))
            if "memory" in now:
                state = self._predict(observation, now)[1]
                now["memory"] = np.moveaxis(np.stack(state), 2, 0)
            if student is None:
                return self.act(observation, contexts[-1])
            actions = student.predict(observation)[0]
            if self._masked:
                forbidden.append(self._forbids(now["masks"], actions))
                if forbidden[-1].any():
                    actions[forbidden[-1]] = self.act(observation, contexts[-1])[forbidden[-1]]
            return actions

        def after_step(kept: np.ndarray, ended: np.ndarray) -> None:
            contexts[-1] = take(contexts[-1], kept)
            if "memory" in now:
                now["memory"][ended] = 0

        returns, observations = play(drive, self.env, n_episodes, seed, after_step)
        return Run(float(returns.mean()), float(np.mean(forbidden or 0)), observations, join(contexts))

    def _forbids(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each row. A mask lists the options of one entry of the action after another."""
        mapping = spaces.output_map(self.action_space)
        sizes = np.array(mapping.groups)
        columns = actions.reshape(len(masks), -1) - np.array(mapping.offsets) + sizes.cumsum() - sizes
        return np.logical_not(np.take_along_axis(masks, columns, axis=1).all(axis=1))

    def _predict(self, observations: Any, context: Context) -> tuple[np.ndarray, Any]:
        options: dict[str, Any] = {"deterministic": True}
        if "masks" in context:
            options["action_masks"] = context["masks"]
        if "memory" in context:
            options["state"] = tuple(_lstm_state(context))
        return self.source.predict(normalization.apply(self.statistics, observations), **options)

    def act(self, observations: Any, context: Context) -> np.ndarray:
        count = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if hasattr(self.source, "predict"):
            actions = self._predict(observations, context)[0]
        else:
            actions = np.array([self.source(take(observations, row)) for row in range(count)])
        space = self.action_space
        if actions.size == count * np.prod(space.shape) and np.isfinite(actions).all():
            actions = actions.reshape(count, *space.shape)
            if isinstance(space, Box):
                return actions.clip(space.low, space.high).astype(space.dtype)
            if all(space.contains(action.astype(space.dtype)) for action in np.unique(actions, axis=0)):
                return actions.astype(space.dtype)
        raise ValueError(f"teacher must give actions in {space}, got {actions[:3]!r}")

    @torch.no_grad()
    def stakes(self, observations: Any, context: Context, actions: np.ndarray) -> np.ndarray:
        """How much worse another action would be: by Q-values or log-probabilities where there are any, else 1."""
        policy: Any = uncompiled(self.source.policy) if isinstance(self.source, BaseAlgorithm) else None
        if policy is None or (isinstance(policy, ActorCriticPolicy) and isinstance(self.action_space, Box)):
            return np.ones(len(actions))
        states = policy.obs_to_tensor(normalization.apply(self.statistics, observations))[0]
        flat = actions.reshape(len(actions), -1)
        if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
            values = policy.q_net(states) if hasattr(policy, "q_net") else policy.quantile_net(states).mean(dim=1)
            return (values.amax(dim=1) - values.amin(dim=1)).numpy(force=True)
        if isinstance(policy, ActorCriticPolicy):
            if "memory" in context:
                memory = tuple(torch.tensor(_lstm_state(context), device=policy.device))
                starts = torch.zeros(len(actions), device=policy.device)  # the memory of a start is already blank
                distribution = policy.get_distribution(states, memory, starts)[0]  # type: ignore[call-arg,index]
            else:
                distribution = policy.get_distribution(states)
            mapping = spaces.output_map(self.action_space)
            groups = enumerate(zip(mapping.groups or (), mapping.offsets or (), strict=True))
            others = [
                np.where(np.arange(flat.shape[1]) == g, offset + k, flat)
                for g, (size, offset) in groups
                for k in range(size)
            ]
            shaped = (torch.tensor(other.reshape(actions.shape), device=policy.device).float() for other in others)
            values = torch.stack([distribution.log_prob(other) for other in shaped])
            return (values.amax(dim=0) - values.amin(dim=0)).numpy(force=True)
        if not hasattr(policy, "critic"):
            return np.ones(len(actions))
        scaled = torch.tensor(policy.scale_action(actions).reshape(flat.shape), device=policy.device)
        steps = _PROBE * torch.eye(flat.shape[1], device=policy.device)
        values = torch.stack(
            [_first_value(policy.critic(states, (scaled + step).clamp(-1, 1))) for step in (0, *steps, *-steps)], dim=1
        )
        return (values.amax(dim=1) - values.amin(dim=1)).numpy(force=True)


def _lstm_state(context: Context) -> np.ndarray:
    """(hidden and cell, layers, rows, width), from a memory that has its rows first."""
    return np.ascontiguousarray(np.moveaxis(context["memory"], 0, 2))


def _first_value(critics: Any) -> torch.Tensor:
    """(rows,) by the first critic. SB3 gives one (rows, 1) for each; TQC gives (rows, critics, quantiles)."""
    first = critics[:, 0] if isinstance(critics, torch.Tensor) else critics[0]
    return first.mean(dim=1)
