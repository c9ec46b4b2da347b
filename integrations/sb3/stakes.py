"""A state's *stakes*: how far the best action's worth lies above the worst one's, as an SB3 policy sees it.

The worth is a Q-value where the policy has one, and else a log-probability.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from . import spaces

_PROBE = 0.3  # of the half-range of a continuous action: how far from the teacher's the critic is asked


@torch.no_grad()
def stakes_of(policy: Any, observations: Any, actions: np.ndarray, lstm_state: np.ndarray | None) -> np.ndarray:
    """(rows,), for normalised observations and the policy's own actions. They are 1 if the policy cannot tell."""
    states, _ = policy.obs_to_tensor(observations)
    if hasattr(policy, "q_net"):  # DQN
        worth = policy.q_net(states)
    elif hasattr(policy, "quantile_net"):  # QR-DQN
        worth = policy.quantile_net(states).mean(dim=1)
    elif hasattr(policy, "critic") and not isinstance(policy, ActorCriticPolicy):  # SAC, TD3 and their like
        worth = _q_values_nearby(policy, states, actions)
    elif isinstance(policy, ActorCriticPolicy) and not isinstance(policy.action_space, Box):
        worth = _log_probabilities_nearby(policy, states, actions, lstm_state)
    else:
        return np.ones(len(actions))
    return (worth.amax(dim=1) - worth.amin(dim=1)).numpy(force=True)


def _q_values_nearby(policy: Any, states: Any, actions: np.ndarray) -> Tensor:
    """(rows, probes): the Q-values of the action, and of a step up and a step down in each of its entries."""
    scaled = torch.tensor(spaces.scaled(policy.action_space, actions), dtype=torch.float32, device=policy.device)
    scaled = scaled.reshape(len(actions), -1)
    steps = _PROBE * torch.eye(scaled.shape[1], device=policy.device)
    probes = [scaled, *(scaled + step for step in steps), *(scaled - step for step in steps)]
    return torch.stack([_first_critics_value(policy.critic(states, probe.clamp(-1, 1))) for probe in probes], dim=1)


def _first_critics_value(critics: Any) -> Tensor:
    """(rows,). SB3 gives one (rows, 1) for each critic; TQC gives (rows, critics, quantiles)."""
    first = critics[:, 0] if isinstance(critics, Tensor) else critics[0]
    return first.mean(dim=1)


def _log_probabilities_nearby(policy: Any, states: Any, actions: np.ndarray, lstm_state: np.ndarray | None) -> Tensor:
    """(rows, probes): the log-probabilities of the discrete actions that differ from these in at most one entry."""
    if lstm_state is None:
        distribution = policy.get_distribution(states)
    else:
        memory = tuple(torch.tensor(lstm_state, device=policy.device))
        starts = torch.zeros(len(actions), device=policy.device)  # the memory of a start is already blank
        distribution, _ = policy.get_distribution(states, memory, starts)

    log_probabilities = []
    for entry, options in enumerate(spaces.options(spaces.output_map(policy.action_space))):
        for option in options:
            probe = torch.tensor(actions.reshape(len(actions), -1), dtype=torch.float32, device=policy.device)
            probe[:, entry] = int(option)
            log_probabilities.append(distribution.log_prob(probe.reshape(actions.shape)))
    return torch.stack(log_probabilities, dim=1)
