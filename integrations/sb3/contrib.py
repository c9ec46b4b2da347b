"""The policies that `TreePolicy` and `TreeSACPolicy` turn into for the algorithms that demand a base of their own.

Only this module imports sb3-contrib, and it is imported only when one of those algorithms asks. It belongs to
policies/, and lies here because users and pickles name it by this path.
"""

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.tqc.policies import TQCPolicy

from .policies.off_policy import PolicyWithCritics
from .policies.on_policy import MixturePolicy


class TreeMaskablePolicy(MixturePolicy, MaskableActorCriticPolicy):  # type: ignore[misc]  # another distribution
    """`TreePolicy` for MaskablePPO. Each leaf chooses among the actions that the mask allows."""

    takes_masks = True


class TreeTQCPolicy(PolicyWithCritics, TQCPolicy):
    """`TreeSACPolicy` for TQC, whose critics give quantiles."""
