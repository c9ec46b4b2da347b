"""The tree's distribution of actions, as SB3 and sb3-contrib ask for one."""

import math
from collections.abc import Callable

from torch import Tensor, distributions

from raddt_layer import OutputMap
from raddt_layer.layer.mixture import LeafMixture


class PolicyMixture(LeafMixture):
    """Its actions are (rows, entries), and have the environment's numbers.

    Args:
        mapping: gives each group's size, and the action of its first option.
        pace: the share of its usual step that TRPO may take.
    """

    def __init__(
        self,
        log_shares: Tensor,
        values: Tensor,
        log_std: Tensor | None,
        mapping: OutputMap,
        hard: Callable[[], Tensor],
        pace: float,
    ) -> None:
        super().__init__(log_shares, values, log_std, mapping.groups or (), hard)
        self.offsets = values.new_tensor(mapping.offsets).long() if any(mapping.offsets or ()) else None
        self.pace = pace

    @property
    def distribution(self) -> "PolicyMixture":
        """TRPO asks torch for the divergence between two of these."""
        return self

    def log_prob(self, value: Tensor) -> Tensor:
        actions = value.reshape(*self.batch_shape, -1)
        options = actions if self.offsets is None else actions - self.offsets
        return super().log_prob(options.squeeze(1) if self.is_one_choice else options)

    def entropy(self) -> Tensor | None:  # type: ignore[override]
        """None where there is no closed form; SB3 then estimates it from the log-probabilities."""
        return super().entropy() if self.is_one_choice else None

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    def sample(self) -> Tensor:  # type: ignore[override]
        return self._actions(super().sample())

    def mode(self) -> Tensor:  # type: ignore[override]
        return self._actions(super().mode)

    def in_each_leaf(self) -> list[distributions.Distribution]:
        """The independent parts of the action, each for (rows or 1, leaves)."""
        if self.std is None:
            groups = self.values.split(self.groups, dim=-1)
            return [distributions.Categorical(logits=logits, validate_args=False) for logits in groups]
        return [distributions.Independent(distributions.Normal(self.values, self.std, validate_args=False), 1)]

    def _actions(self, options: Tensor) -> Tensor:
        options = options.unsqueeze(1) if self.is_one_choice else options
        return options if self.offsets is None else options + self.offsets


@distributions.register_kl(PolicyMixture, PolicyMixture)
def _divergence(new: PolicyMixture, old: PolicyMixture) -> Tensor:
    """(rows,): that of leaf and action together. It has a closed form, and is never less than that of the action alone.

    It grows with the square of a step, so dividing it by the square of the pace shortens the step in proportion. At a
    pace of 0 no step is within the limit.
    """
    parts = zip(new.in_each_leaf(), old.in_each_leaf(), strict=True)
    within_leaves = sum(distributions.kl_divergence(*pair) for pair in parts)
    divergence = (new.log_shares.exp() * (new.log_shares - old.log_shares + within_leaves)).sum(dim=1)
    return divergence / new.pace**2 if new.pace > 0 else divergence + math.inf
