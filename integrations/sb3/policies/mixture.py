"""The action distribution of a soft tree: each leaf holds one, and the policy is Σ_t S_t · π_t."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributions

from raddt_layer import OutputMap

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN = -1e8  # the logit of a masked action, as in sb3-contrib: finite, so that its entropy is 0 and not NaN


class LeafMixture:
    """An action is drawn by drawing a leaf, and then from that leaf's distribution. The mode is the hard tree's action.

    It has the methods that SB3 asks of a distribution.

    Args:
        log_shares: (rows, leaves), log S.
        values: (rows or 1, leaves, values). For continuous actions they are the means of a Gaussian. For discrete ones
            they are logits, in one group for each entry of the action.
        log_std: (values,), of the Gaussian; or None for discrete actions.
        mapping: gives each group's size, and the action of its first option.
        hard: gives the hard tree's values (rows, values). Only the mode needs them.
        pace: the share of its usual step that TRPO may take.
    """

    def __init__(
        self,
        log_shares: Tensor,
        values: Tensor,
        log_std: Tensor | None,
        mapping: OutputMap,
        hard: Callable[[], Tensor],
        pace: float = 1.0,
    ) -> None:
        self.log_shares = log_shares
        self.values = values
        self.log_std = log_std
        self.hard = hard
        self.groups = list(mapping.groups or ())
        self.offsets = values.new_tensor(mapping.offsets, dtype=torch.int64) if any(mapping.offsets or ()) else None
        self.std = None if log_std is None else log_std.exp()  # now, since TRPO goes on to overwrite that parameter
        self.distribution = _LeafAndAction(log_shares, values, self.std, self.groups, pace)

    def apply_masking(self, masks: Any) -> None:
        """For MaskablePPO: every leaf chooses among the options where `masks` (rows, values) is true."""
        allowed = torch.as_tensor(masks, dtype=torch.bool, device=self.values.device).reshape(len(self.log_shares), -1)
        unmasked = self.hard
        self.values = torch.where(allowed.unsqueeze(1), self.values, _FORBIDDEN)
        self.hard = lambda: torch.where(allowed, unmasked(), -math.inf)
        self.__dict__.pop("_log_marginal", None)

    @cached_property
    def _log_marginal(self) -> Tensor:
        """(rows, options): the log-probabilities of an action that is one choice, whichever leaf gives it."""
        return torch.logsumexp(self.log_shares.unsqueeze(-1) + self.values.log_softmax(dim=-1), dim=1)

    def log_prob(self, actions: Tensor) -> Tensor:
        if len(self.groups) == 1:
            return self._log_marginal.gather(1, self._options(actions.reshape(-1, 1))).squeeze(1)
        actions = actions.reshape(len(self.log_shares), 1, -1)  # the middle axis is for the leaves
        if self.log_std is None or self.std is None:
            return torch.logsumexp(self._discrete_log_joint(actions), dim=1)
        deviations = (actions - self.values) / self.std
        exponents = torch.sub(self.log_shares, (deviations * deviations).sum(dim=-1), alpha=0.5)
        return torch.logsumexp(exponents, dim=1) - (self.log_std + _HALF_LOG_TWO_PI).sum()

    def _discrete_log_joint(self, actions: Tensor) -> Tensor:
        """(rows, leaves): the log-probability of drawing a leaf and then these actions."""
        n_rows, n_leaves = self.log_shares.shape
        chosen = self._options(actions).expand(-1, n_leaves, -1)
        log_joint = self.log_shares
        for group, logits in enumerate(self.values.split(self.groups, dim=-1)):
            log_p = logits.log_softmax(dim=-1).expand(n_rows, -1, -1)
            log_joint = log_joint + log_p.gather(-1, chosen[..., group : group + 1]).squeeze(-1)
        return log_joint

    def entropy(self) -> Tensor | None:
        """None where there is no closed form; SB3 then estimates it from the log-probabilities."""
        if len(self.groups) != 1:
            return None
        log_p = self._log_marginal
        return -(log_p.exp() * log_p).sum(dim=-1)

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    def sample(self) -> Tensor:
        if len(self.groups) == 1:
            return self._actions(_draw(self._log_marginal).unsqueeze(1))
        leaf = _draw(self.log_shares)
        values = self.values.take_along_dim(leaf.view(-1, 1, 1), dim=1).squeeze(1)
        if self.std is None:
            return self._choose_in_each_group(_draw, values)
        return torch.addcmul(values, self.std, torch.randn_like(values))

    def mode(self) -> Tensor:
        if self.log_std is None:
            return self._choose_in_each_group(lambda logits: logits.argmax(dim=-1), self.hard())
        return self.hard()

    def _choose_in_each_group(self, choose: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Actions (rows, groups) from logits (rows, values)."""
        options = [choose(logits) for logits in values.split(self.groups, dim=-1)]
        return self._actions(torch.stack(options, dim=1))

    def _actions(self, options: Tensor) -> Tensor:
        """From each group's option, counted from 0, to the environment's number for it."""
        return options if self.offsets is None else options + self.offsets

    def _options(self, actions: Tensor) -> Tensor:
        return actions.long() if self.offsets is None else actions.long() - self.offsets


class _LeafAndAction(distributions.Distribution):
    """The joint distribution of the leaf and the action. TRPO asks torch for the divergence between two of these."""

    def __init__(self, log_shares: Tensor, values: Tensor, std: Tensor | None, groups: list[int], pace: float) -> None:
        super().__init__(log_shares.shape[:1], validate_args=False)
        self.log_shares = log_shares
        self.groups = groups
        self.pace = pace
        self.values = values
        self.std = std

    def in_each_leaf(self) -> list[distributions.Distribution]:
        """The independent parts of the action, each for (rows or 1, leaves)."""
        if self.std is None:
            groups = self.values.split(self.groups, dim=-1)
            return [distributions.Categorical(logits=logits, validate_args=False) for logits in groups]
        return [distributions.Independent(distributions.Normal(self.values, self.std, validate_args=False), 1)]


@distributions.register_kl(_LeafAndAction, _LeafAndAction)
def _divergence(new: _LeafAndAction, old: _LeafAndAction) -> Tensor:
    """(rows,). That of two mixtures has no closed form. This one has, and is never smaller, so it is a safe limit.

    It grows with the square of a step, so dividing it by the square of the pace shortens the step in proportion. At a
    pace of 0 no step is within the limit.
    """
    parts = zip(new.in_each_leaf(), old.in_each_leaf(), strict=True)
    within_leaves = sum(distributions.kl_divergence(*pair) for pair in parts)
    divergence = (new.log_shares.exp() * (new.log_shares - old.log_shares + within_leaves)).sum(dim=1)
    return divergence / new.pace**2 if new.pace > 0 else divergence + math.inf


def _draw(logits: Tensor) -> Tensor:
    """(rows,): one option for each row of the logits.

    It is the largest after Gumbel noise. `torch.multinomial` draws the same, but spends most of its time on checks.
    """
    noise = torch.empty_like(logits).exponential_().log_()
    largest, option = (logits - noise).max(dim=-1)
    if math.isnan(sum(largest.tolist())):
        raise ValueError(f"the policy's logits must not be NaN, got {logits}: check the observations and the rewards")
    return option
