"""Tree policies for Stable-Baselines3."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ImportError("raddt_integrations.sb3 needs Stable-Baselines3: install raddt-layer with the extra 'rl'")

from raddt_layer.migrations import name_for_pickles

from . import migrations
from .distill.cloning import clone_policy
from .distill.distillation import distill_policy
from .distill.polishing import polish_policy
from .distill.report import PolicyReport
from .frozen.policy import FrozenPolicy
from .learning.callback import AlphaCallback
from .learning.rollback import OffPolicyRollback, OnPolicyRollback
from .policies.freezing import freeze_policy
from .policies.head import Head
from .policies.off_policy import (
    SACActor,
    TD3Actor,
    TreeDQNPolicy,
    TreeQNetwork,
    TreeSACPolicy,
    TreeTD3Policy,
    TunedActor,
)
from .policies.on_policy import TreePolicy
from .policies.tuned_head import TunedHead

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

name_for_pickles(
    __name__,
    Head,
    OffPolicyRollback,
    OnPolicyRollback,
    SACActor,
    TD3Actor,
    TreeQNetwork,
    TunedActor,
    TunedHead,
    former=migrations.FORMER_NAMES
    | {"_QNetwork": TreeQNetwork, "_SACActor": SACActor, "_TD3Actor": TD3Actor, "_TunedActor": TunedActor},
)
