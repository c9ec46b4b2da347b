"""The policies that `TreePolicy` and `TreeSACPolicy` turn into for the algorithms that demand a base of their own.

Only this module imports sb3-contrib, and it is imported only when one of those algorithms asks. It belongs to
policies/, and lies here because users and pickles name it by this path.
"""

from typing import Any

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.tqc.policies import TQCPolicy
from torch import Tensor

from .policies.off_policy import SquashedGaussianPolicy
from .policies.on_policy import MixturePolicy


class TreeMaskablePolicy(MixturePolicy, MaskableActorCriticPolicy):  # type: ignore[misc]  # another distribution
    """`TreePolicy` for MaskablePPO. Each leaf chooses among the actions that the mask allows."""

    takes_masks = True

    def forward(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        actions, values, log_probabilities = super().forward(*arguments, **options)
        return self._shaped(actions), values, log_probabilities

    def _predict(self, *arguments: Any, **options: Any) -> Tensor:
        return self._shaped(super()._predict(*arguments, **options))

    def _shaped(self, actions: Tensor) -> Tensor:
        """sb3-contrib 2.6 does not give actions the shape of their space itself, as SB3 does."""
        return actions.reshape(-1, *self.action_space.shape or ())


class TreeTQCPolicy(SquashedGaussianPolicy, TQCPolicy):
    """`TreeSACPolicy` for TQC, whose critics give quantiles."""
