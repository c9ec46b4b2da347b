"""Which tree policy goes with which algorithm.

An algorithm does not tell a policy who is building it, and fails obscurely on one of the wrong kind. So the policy
looks at its caller. Algorithms go by their names, since sb3-contrib need not be installed.
"""

from importlib import import_module
from typing import Any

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


def class_for(policy_class: type, caller: Any) -> Any:
    """The class to build when `caller` asks for a `policy_class`. Raises for an algorithm that cannot train that."""
    ancestors = [base.__name__ for base in type(caller).__mro__ if base.__module__.startswith(_PACKAGES)]
    algorithm = next((name for name in ancestors if name in _POLICY_FOR | _REFUSALS), None)
    if algorithm is None:
        return policy_class
    if algorithm in _REFUSALS:
        raise ValueError(
            f"{algorithm} cannot train a tree policy, since {_REFUSALS[algorithm]}. "
            f"Or train {algorithm} with its own policy, and give it to distill_policy"
        )

    wanted = _POLICY_FOR[algorithm]
    given = policy_class.__name__
    if algorithm not in _VARIANT_FOR:
        if any(base.__name__ == wanted for base in policy_class.__mro__):
            return policy_class
        raise ValueError(f"the tree policy for {algorithm} is {wanted}, got {given}")
    variant = getattr(import_module(".contrib", __package__), _VARIANT_FOR[algorithm])
    if issubclass(policy_class, variant):
        return policy_class
    if given == wanted:
        return variant
    raise ValueError(
        f"the tree policy for {algorithm} is {wanted} itself, "
        f"or a subclass of {variant.__module__}.{variant.__name__}, got {given}"
    )
