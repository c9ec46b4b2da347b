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
from ..frozen.arena import Arena, Episode
from ..frozen.policy import FrozenPolicy
from ..policies import normalization
from ..policies.base import uncompiled
from ..spaces import stack
from .imitation import Examples

_PROBE = 0.3  # of the half-range of a continuous action: how far from the teacher's the critic is asked
_MOST_STATES = 6000  # that are labelled in one round
_LONGEST_EPISODE = 2  # times a round's median: one that is stuck in a loop gives no more states than this

# A state's weight is its Q-value gap: how much the teacher's choice matters there.
_GAP_QUANTILE = 0.95  # larger gaps are cut to this, so that a few states cannot decide the fit
_LEAST_WEIGHT = 0.1  # times the mean gap, so that no state is ignored
_TINY_WEIGHT = 1e-12  # for a teacher to which no choice matters

# A state is far off, as when a robot lies on its back, if a feature is outside the range of the teacher's own episodes
# by more than that range's width. The teacher's answers mean little there, and would use up the tree's leaves.
_FAR_OFF_WEIGHT = 0.02


class Teacher:
    """An SB3 model, anything else with its `predict`, or a function from one raw observation to an action.

    It plays in the raw environment, and normalises observations as a model was trained to. For that, `vec_normalize`
    and `env` are the user's arguments.
    """

    def __init__(self, source: Any, arena: Arena, vec_normalize: Any = None, env: Any = None) -> None:
        if isinstance(source, FrozenTree):
            raise ValueError(
                "teacher must be a policy, such as FrozenPolicy(tree, observation_space, action_space), "
                "got a FrozenTree"
            )
        if not (hasattr(source, "predict") or callable(source)):
            raise ValueError(f"teacher must be an SB3 model or a function of one observation, got {source!r}")
        self._source, self._arena, self._statistics = source, arena, None
        if isinstance(source, BaseAlgorithm):
            if source.action_space != arena.action_space:
                raise ValueError(
                    f"env must have the teacher's action space {source.action_space}, got {arena.action_space}"
                )
            self._statistics = normalization.find(source, vec_normalize, env, arena.env)
        self._takes_masks = _uses_masks(source, arena)
        # An LSTM's memory is its hidden and its cell state: (2, layers, rows, width).
        shape = getattr(getattr(source, "policy", source), "lstm_hidden_state_shape", None)
        self._blank_memory = None if shape is None else np.zeros((2, shape[0], 1, shape[2]), np.float32)

    def predict(self, observation: Any, memory: Any, action_masks: np.ndarray | None) -> tuple[Any, Any]:
        """The action for one raw observation, and the memory after it. At an episode's start, that is None."""
        actions, memory = self._ask([observation], [action_masks], self._blank_memory if memory is None else memory)
        return actions[0], memory

    def examples(self, episodes: list[Episode], own: Examples | None) -> Examples:
        """Its answers in some states of these episodes. `own` are those where it drove itself, once there are any."""
        lengths = np.array([episode.length for episode in episodes])
        counts = np.minimum(lengths, _LONGEST_EPISODE * np.median(lengths))
        counts = np.ceil(counts * min(_MOST_STATES / counts.sum(), 1)).astype(int)
        steps = [self._arena.rng.permutation(length)[:count] for length, count in zip(lengths, counts, strict=True)]
        features, actions, gaps = stack(list(map(self.label, episodes, steps)), np.concatenate)
        gaps = np.minimum(gaps, np.quantile(gaps, _GAP_QUANTILE))
        weight = gaps + _LEAST_WEIGHT * gaps.mean() + _TINY_WEIGHT
        trust = 1 if own is None else np.where(_are_far_off(features, own.features), _FAR_OFF_WEIGHT, 1)
        return Examples(features, actions, trust * (weight / weight.mean()))

    def label(self, episode: Episode, steps: np.ndarray) -> Examples:
        """Its answers at these steps of anyone's episode, with its `q_value_gaps` as their weights."""
        observations = [episode.observations[step] for step in steps]
        memory = None if self._blank_memory is None else self._memories(episode)[:, :, steps]
        actions, _ = self._ask(observations, [episode.masks[step] for step in steps], memory)
        batch, gaps = stack(observations), np.ones(len(steps))
        if isinstance(self._source, BaseAlgorithm):
            normalized = normalization.apply(self._statistics, batch)
            gaps = q_value_gaps(uncompiled(self._source.policy), normalized, actions, memory)
        features, _ = spaces.flatten(spaces.parts(self._arena.observation_space), batch)
        return Examples(features, actions.reshape(len(steps), -1), gaps)

    def _memories(self, episode: Episode) -> np.ndarray:
        """The memory before each step, had the teacher watched the episode."""
        memories: list[Any] = [self._blank_memory]
        for observation, mask in zip(episode.observations[:-1], episode.masks, strict=False):
            memories.append(self.predict(observation, memories[-1], mask)[1])
        return np.concatenate(memories, axis=2)

    def _ask(self, observations: list[Any], masks: list[Any], memory: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The action for each raw observation, and the memory after it."""
        if hasattr(self._source, "predict"):
            options: dict[str, Any] = {"action_masks": np.array(masks)} if self._takes_masks else {}
            if memory is not None:
                options["state"] = tuple(np.ascontiguousarray(memory))
            batch = normalization.apply(self._statistics, stack(observations))
            actions, state = self._source.predict(batch, deterministic=True, **options)
            memory = None if memory is None else np.stack(state)
        else:
            # A function may write into its argument, or return the same array each time.
            actions = [np.array(self._source(copy.deepcopy(observation))) for observation in observations]
        return _checked_actions(np.array(actions), len(observations), self._arena.action_space), memory


def _uses_masks(source: Any, arena: Arena) -> bool:
    """Whether the source takes action masks and the environment has them. Raises if it may rely on missing ones."""
    if not hasattr(source, "predict") or "action_masks" not in inspect.signature(source.predict).parameters:
        return False
    if arena.masked or isinstance(source, FrozenPolicy):
        return arena.masked
    training_env = getattr(source, "env", None)
    if training_env is None or training_env.has_attr("action_masks"):
        raise ValueError(
            f"env must have the method action_masks for a {type(source).__name__}, got one without: wrap it "
            "in ActionMasker, or pass a function as the teacher if that was trained without masks"
        )
    return False


def _are_far_off(states: np.ndarray, teachers_states: np.ndarray) -> np.ndarray:
    """(rows,). A feature that the teacher's states never vary says nothing."""
    low, high = np.array([teachers_states.min(axis=0), teachers_states.max(axis=0)], np.float64)
    width = np.where(high > low, high - low, np.inf)
    return ((states < low - width) | (states > high + width)).any(axis=1)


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
    values = [policy.critic(states, probe.clamp(-1, 1)) for probe in probes]
    # The first critic's. SB3 gives one (rows, 1) for each critic, and TQC (rows, critics, quantiles).
    return torch.stack([(each[:, 0] if isinstance(each, Tensor) else each[0]).mean(dim=1) for each in values], dim=1)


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
