"""A teacher for distillation: what it would do in a state, and how much that choice matters."""

import copy
import inspect
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from raddt_layer import FrozenTree
from raddt_layer.frozen.output_map import option_groups

from .. import spaces
from ..frozen.arena import Actor, Arena, Episode
from ..frozen.policy import FrozenPolicy
from ..policies import normalization
from ..policies.base import uncompiled
from ..spaces import stack

_PROBE = 0.3  # of the half-range of a continuous action: how far from the teacher's the critic is asked


class Teacher:
    """An SB3 model, anything else with its `predict`, or a function from one raw observation to an action."""

    def __init__(self, source: Any, arena: Arena, statistics: normalization.Statistics | None) -> None:
        if isinstance(source, FrozenTree):
            raise ValueError(
                "teacher must be a policy, such as FrozenPolicy(tree, observation_space, action_space), "
                "got a FrozenTree"
            )
        if not (hasattr(source, "predict") or callable(source)):
            raise ValueError(f"teacher must be an SB3 model or a function of one observation, got {source!r}")
        self._source = source
        self._statistics = statistics
        self._action_space = arena.action_space
        self._memory_shape = getattr(getattr(source, "policy", source), "lstm_hidden_state_shape", None)
        self._takes_masks = _uses_masks(source, arena)

    def new_actor(self) -> Actor:
        """The teacher as the player of one episode."""
        memory = self._blank_memory()

        def act(observation: Any, mask: np.ndarray | None) -> Any:
            nonlocal memory
            actions, memory = self._ask([observation], [] if mask is None else [mask], memory)
            return actions[0]

        return act

    def label(self, episode: Episode, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these steps of anyone's episode: the teacher's actions (steps, entries), and its `q_value_gaps`."""
        observations = [episode.observations[step] for step in steps]
        masks = [episode.masks[step] for step in steps] if episode.masks else []
        memory = None if self._memory_shape is None else self._memories(episode)[:, :, steps]
        actions, _ = self._ask(observations, masks, memory)
        gaps = np.ones(len(steps))
        if isinstance(self._source, BaseAlgorithm):
            normalized = normalization.apply(self._statistics, stack(observations))
            gaps = q_value_gaps(uncompiled(self._source.policy), normalized, actions, memory)
        return actions.reshape(len(steps), -1), gaps

    def _blank_memory(self) -> np.ndarray | None:
        """An LSTM's memory is its hidden and its cell state: (2, layers, rows, width)."""
        if self._memory_shape is None:
            return None
        layers, _, width = self._memory_shape
        return np.zeros((2, layers, 1, width), np.float32)

    def _memories(self, episode: Episode) -> np.ndarray:
        """The memory before each step, had the teacher watched the episode."""
        memories: list[Any] = [self._blank_memory()]
        for observation in episode.observations[:-1]:
            memories.append(self._ask([observation], [], memories[-1])[1])
        return np.concatenate(memories, axis=2)

    def _ask(
        self, observations: list[Any], masks: list[np.ndarray], memory: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The action for each raw observation, and the memory after it."""
        if hasattr(self._source, "predict"):
            options: dict[str, Any] = {"deterministic": True}
            if masks and self._takes_masks:
                options["action_masks"] = np.array(masks)
            if memory is not None:
                options["state"] = tuple(np.ascontiguousarray(memory))
            batch = normalization.apply(self._statistics, stack(observations))
            actions, state = self._source.predict(batch, **options)
            memory = None if memory is None else np.stack(state)
        else:
            # A function may write into its argument, or return the same array each time.
            actions = [np.array(self._source(copy.deepcopy(observation))) for observation in observations]
        return _checked_actions(np.array(actions), len(observations), self._action_space), memory


def _uses_masks(source: Any, arena: Arena) -> bool:
    """Whether the source takes action masks and the environment has them. Raises if it may rely on missing ones."""
    if not hasattr(source, "predict") or "action_masks" not in inspect.signature(source.predict).parameters:
        return False
    if arena.has_masks or isinstance(source, FrozenPolicy):
        return arena.has_masks
    training_env = getattr(source, "env", None)
    if training_env is None or training_env.has_attr("action_masks"):
        raise ValueError(
            f"env must have the method action_masks for a {type(source).__name__}, got one without: wrap it "
            "in ActionMasker, or pass a function as the teacher if that was trained without masks"
        )
    return False


def _checked_actions(actions: np.ndarray, n_rows: int, space: Any) -> np.ndarray:
    """The actions in the space's shape and dtype. Continuous ones are clipped, and wrong discrete ones refused."""
    is_numeric = actions.dtype.kind in "biuf"
    if is_numeric and actions.size == n_rows * math.prod(space.shape) and np.isfinite(actions).all():
        actions = actions.reshape(n_rows, *space.shape)
        if isinstance(space, Box):
            return spaces.as_actions(space, actions.clip(space.low, space.high))
        if spaces.are_options(space, actions).all():
            return actions.astype(space.dtype)
    raise ValueError(f"teacher must give actions in {space}, got {actions[:3]!r}. Pass a model itself, not its predict")


@torch.no_grad()
def q_value_gaps(policy: Any, observations: Any, actions: np.ndarray, lstm_state: np.ndarray | None) -> np.ndarray:
    """(rows,): how far the best action's Q-value lies above the worst one's, for normalised observations.

    `actions` are the policy's own. Without Q-values, log-probabilities stand in for them. Without either, a gap is 1.
    """
    states, _ = policy.obs_to_tensor(observations)
    if hasattr(policy, "q_net"):  # DQN
        q_values = policy.q_net(states)
    elif hasattr(policy, "quantile_net"):  # QR-DQN
        q_values = policy.quantile_net(states).mean(dim=1)
    elif hasattr(policy, "critic") and not isinstance(policy, ActorCriticPolicy):  # SAC, TD3 and their like
        q_values = _q_values_nearby(policy, states, actions)
    elif isinstance(policy, ActorCriticPolicy) and not isinstance(policy.action_space, Box):
        q_values = _log_probabilities_nearby(policy, states, actions, lstm_state)
    else:
        return np.ones(len(actions))
    return (q_values.amax(dim=1) - q_values.amin(dim=1)).numpy(force=True)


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
    for entry, (_, options) in enumerate(option_groups(spaces.output_map(policy.action_space))):
        for option in options:
            probe = torch.tensor(actions.reshape(len(actions), -1), dtype=torch.float32, device=policy.device)
            probe[:, entry] = option
            log_probabilities.append(distribution.log_prob(probe.reshape(actions.shape)))
    return torch.stack(log_probabilities, dim=1)
