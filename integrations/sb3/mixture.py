"""The action distribution of a soft tree: each leaf holds one, and the policy is Σ_t S_t · π_t."""

import math
from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor

from raddt_layer import OutputMap


class LeafMixture(Distribution):
    """Leaves give the means of a Gaussian with `log_std`, or logits for each group of `mapping`.

    Its mode is the action of the hard tree, whose values `hard()` gives.
    """

    def __init__(
        self, log_shares: Tensor, values: Tensor, log_std: Tensor | None, mapping: OutputMap, hard: Callable[[], Tensor]
    ) -> None:
        super().__init__()
        self.log_shares, self.values, self.log_std, self.hard = log_shares, values, log_std, hard
        self.groups, self.offsets = (
            list(mapping.groups or ()),
            values.new_tensor(mapping.offsets or (), dtype=torch.int64),
        )

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(len(self.log_shares), 1, -1)
        if self.log_std is not None:
            standard = (actions - self.values) * (-self.log_std).exp()
            per_leaf = -0.5 * standard.square().sum(dim=-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
            return torch.logsumexp(self.log_shares + per_leaf, dim=1)
        total, picks = self.log_shares, (actions.long() - self.offsets).expand(-1, self.log_shares.shape[1], -1)
        for group, logits in enumerate(self.values.split(self.groups, dim=-1)):
            log_p = logits.log_softmax(dim=-1).expand(len(total), -1, -1)
            total = total + log_p.gather(-1, picks[..., group : group + 1]).squeeze(-1)
        return torch.logsumexp(total, dim=1)

    def entropy(self) -> Tensor | None:
        """None where there is no closed form; SB3 then estimates it from the log-probabilities."""
        if len(self.groups) != 1:
            return None
        log_p = torch.logsumexp(self.log_shares.unsqueeze(-1) + self.values.log_softmax(dim=-1), dim=1)
        return -(log_p.exp() * log_p).sum(dim=-1)

    def sample(self) -> Tensor:
        leaf = _draw(self.log_shares)
        values = self.values.expand(len(leaf), -1, -1)[torch.arange(len(leaf)), leaf]
        if self.log_std is not None:
            return values + self.log_std.exp() * torch.randn_like(values)
        return self._per_group(_draw, values)

    def mode(self) -> Tensor:
        return (
            self.hard()
            if self.log_std is not None
            else self._per_group(lambda logits: logits.argmax(dim=-1), self.hard())
        )

    def _per_group(self, pick: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return torch.stack([pick(logits) for logits in values.split(self.groups, dim=-1)], dim=1) + self.offsets

    def _has_its_parameters(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a LeafMixture is made by its policy, with all of its parameters")

    proba_distribution_net = proba_distribution = actions_from_params = log_prob_from_params = _has_its_parameters


def _draw(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.softmax(dim=-1), 1).squeeze(-1)
