"""Tree policies for Stable-Baselines3."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ImportError("raddt_integrations.sb3 needs Stable-Baselines3: install raddt-layer with the extra 'rl'")

from . import migrations  # noqa: F401
from .callback import AlphaCallback
from .distill.cloning import clone_policy
from .distill.distillation import distill_policy
from .distill.polishing import polish_policy
from .distill.report import PolicyReport
from .freezing import freeze_policy
from .frozen_policy import FrozenPolicy
from .off_policy import TreeDQNPolicy, TreeSACPolicy, TreeTD3Policy
from .on_policy import TreePolicy

__all__ = [
    "AlphaCallback",
    "FrozenPolicy",
    "PolicyReport",
    "TreeDQNPolicy",
    "TreePolicy",
    "TreeSACPolicy",
    "TreeTD3Policy",
    "clone_policy",
    "distill_policy",
    "freeze_policy",
    "polish_policy",
]
