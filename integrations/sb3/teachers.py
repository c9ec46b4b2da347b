"""What a teacher would do in a state, and how much that choice matters."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy

from . import normalization, spaces
from .rollouts import take

_PROBE = 0.3  # of the half-range of an action: how far from the teacher's the critic is asked


class Teacher:
    """An SB3 model, anything else with its `predict`, or a function from one raw observation to an action."""

    def __init__(self, source: Any, action_space: Any, statistics: normalization.Statistics | None) -> None:
        if not (hasattr(source, "predict") or callable(source)):
            raise ValueError(f"teacher must be an SB3 model or a function of one observation, got {source!r}")
        self.source, self.action_space, self.statistics = source, action_space, statistics

    def act(self, observations: Any) -> np.ndarray:
        count = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if hasattr(self.source, "predict"):
            actions = self.source.predict(normalization.apply(self.statistics, observations), deterministic=True)[0]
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
    def stakes(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        """How much worse another action would be: by Q-values or log-probabilities where there are any, else 1."""
        policy: Any = self.source.policy if isinstance(self.source, BaseAlgorithm) else None
        if policy is None or (isinstance(policy, ActorCriticPolicy) and isinstance(self.action_space, Box)):
            return np.ones(len(actions))
        states = policy.obs_to_tensor(normalization.apply(self.statistics, observations))[0]
        flat = actions.reshape(len(actions), -1)
        if hasattr(policy, "q_net"):
            values = policy.q_net(states)
            return (values.amax(dim=1) - values.amin(dim=1)).numpy(force=True)
        if isinstance(policy, ActorCriticPolicy):
            distribution, mapping = policy.get_distribution(states), spaces.output_map(self.action_space)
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
        values = torch.cat(
            [policy.critic(states, (scaled + step).clamp(-1, 1))[0] for step in (0, *steps, *-steps)], dim=1
        )
        return (values.amax(dim=1) - values.amin(dim=1)).numpy(force=True)
