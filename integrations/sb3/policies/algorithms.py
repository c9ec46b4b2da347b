"""Which tree policy goes with which algorithm. Both go by their names, since sb3-contrib need not be installed."""

import importlib
import inspect
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from .. import spaces
from . import normalization

_PACKAGES = ("stable_baselines3", "sb3_contrib")
_POLICY_FOR = {
    "PPO": "TreePolicy",
    "A2C": "TreePolicy",
    "TRPO": "TreePolicy",
    "MaskablePPO": "TreePolicy",
    "SAC": "TreeSACPolicy",
    "TQC": "TreeSACPolicy",
    "TD3": "TreeTD3Policy",
    "DQN": "TreeDQNPolicy",
}
_VARIANT_FOR = {"MaskablePPO": "TreeMaskablePolicy", "TQC": "TreeTQCPolicy"}  # in contrib.py
_REFUSALS = {
    "QRDQN": "it needs quantiles of the return, and a tree only ranks the actions: use DQN with TreeDQNPolicy",
    "RecurrentPPO": "a tree has no memory: use PPO with TreePolicy, and put the history into the observation",
    "CrossQ": "it needs batch normalisation in the actor, which a tree has not: use SAC or TQC with TreeSACPolicy",
    "ARS": "it has no gradients and no soft tree to anneal: use PPO with TreePolicy",
}
_CONTRIB = "raddt_integrations.sb3.contrib"


def adapt_to_calling_model(policy_class: type) -> type:
    """For a policy's `__new__`: prepare the model that is building it, and give the class that this model needs.

    SB3 does not tell a policy its algorithm, and fails obscurely on one of the wrong kind. It has no hook between
    making its buffers and using them either. So this function, and no other, reads a caller's frame. If it finds no
    model there, the policy is built as it was asked for.
    """
    frame = inspect.currentframe()
    for _ in ("this function", "__new__"):
        frame = frame and frame.f_back
    model = frame and frame.f_locals.get("self")
    normalization.note_start(model)
    buffer = getattr(model, "replay_buffer", getattr(model, "rollout_buffer", None))
    if buffer is not None and spaces.is_integer_box(buffer.action_space):  # it would cut off a draw, or an action in ±1
        buffer.action_space = Box(-np.inf, np.inf, buffer.action_space.shape)
        buffer.actions = buffer.actions.astype(np.float32)
    return _class_for(model, policy_class)


def _class_for(model: Any, policy_class: type) -> type:
    """That class, or its variant in contrib.py. Raises if the model can train neither."""
    ancestors = [base.__name__ for base in type(model).__mro__ if base.__module__.startswith(_PACKAGES)]
    algorithm = next((name for name in ancestors if name in _POLICY_FOR | _REFUSALS), None)
    if algorithm is None:
        return policy_class
    if algorithm in _REFUSALS:
        raise ValueError(
            f"{algorithm} cannot train a tree policy, since {_REFUSALS[algorithm]}. "
            f"Or train {algorithm} with its own policy, and give it to distill_policy"
        )

    wanted = _POLICY_FOR[algorithm]
    variant = _VARIANT_FOR.get(algorithm)
    if any(base.__name__ == (variant or wanted) for base in policy_class.__mro__):
        return policy_class
    given = policy_class.__name__
    if variant and given == wanted:
        return getattr(importlib.import_module(_CONTRIB), variant)
    accepted = wanted if variant is None else f"{wanted} itself, or a subclass of {_CONTRIB}.{variant}"
    raise ValueError(f"the tree policy for {algorithm} is {accepted}, got {given}")
