"""Tree policies for Stable-Baselines3."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ImportError("raddt_integrations.sb3 needs Stable-Baselines3: install raddt-layer with the extra 'rl'")

from raddt_layer.migrations import name_for_pickles

from . import migrations
from .callback import AlphaCallback
from .distill.cloning import clone_policy
from .distill.distillation import distill_policy
from .distill.polishing import polish_policy
from .distill.report import PolicyReport
from .fine_tuning import TunedHead
from .freezing import freeze_policy
from .frozen_policy import FrozenPolicy
from .head import Head, TreeRates
from .off_policy import ACTORS, TreeDQNPolicy, TreeSACPolicy, TreeTD3Policy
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

name_for_pickles(__name__, Head, TreeRates, TunedHead, *ACTORS, former=migrations.FORMER_NAMES)
