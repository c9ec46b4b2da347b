"""The action distribution of a soft tree: each leaf holds one, and the policy is Σ_t S_t · π_t."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN = -1e8  # the logit of a masked action, as in sb3-contrib: finite, so that its entropy is 0 and not NaN


class LeafMixture(Distribution):
    """An action is drawn by drawing a leaf, and then from that leaf's distribution. The mode is the hard tree's action.

    One choice has the event shape (), as in `Categorical`. Any other action is a vector.

    Args:
        log_shares: (..., leaves), log S.
        values: (..., leaves, values), where the leading axes may be 1. For continuous actions they are the means of a
            Gaussian. For discrete ones they are logits, in one group for each entry of the action.
        log_std: (values,), of the Gaussian; or None for discrete actions.
        groups: the size of each group.
        hard: gives the hard tree's values (..., values). Only the mode needs them.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        log_shares: Tensor,
        values: Tensor,
        log_std: Tensor | None,
        groups: Sequence[int],
        hard: Callable[[], Tensor],
    ) -> None:
        self.log_shares = log_shares
        self.values = values
        self.groups = list(groups)
        self.hard = hard
        self.log_std = log_std
        self.std = None if log_std is None else log_std.exp()  # now, since TRPO goes on to overwrite that parameter
        self.is_one_choice = len(groups) == 1
        event_shape = [] if self.is_one_choice else [len(groups) or values.shape[-1]]
        super().__init__(log_shares.shape[:-1], torch.Size(event_shape), validate_args=False)

    def apply_masking(self, masks: Any) -> None:
        """Let every leaf choose only among the options where `masks` (..., values) is true."""
        allowed = torch.as_tensor(masks, dtype=torch.bool, device=self.values.device).reshape(*self.batch_shape, -1)
        unmasked = self.hard
        self.values = torch.where(allowed.unsqueeze(-2), self.values, _FORBIDDEN)
        self.hard = lambda: torch.where(allowed, unmasked(), -math.inf)
        self.__dict__.pop("logits", None)

    @cached_property
    def logits(self) -> Tensor:
        """(..., options): the log-probabilities of an action that is one choice, whichever leaf gives it."""
        if not self.is_one_choice:
            raise AttributeError("only an action that is one choice has logits and probs: use log_prob")
        return torch.logsumexp(self.log_shares.unsqueeze(-1) + self.values.log_softmax(dim=-1), dim=-2)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def log_prob(self, value: Tensor) -> Tensor:
        if self.is_one_choice:
            return _pick(self.logits, value)
        if value.shape[-1:] != self.event_shape:
            raise ValueError(f"actions must have the shape (..., {self.event_shape[0]}), got {tuple(value.shape)}")
        actions = value.unsqueeze(-2)  # an axis for the leaves
        if self.log_std is None or self.std is None:
            within_leaves = sum(map(_pick, self._log_probs_by_group(), actions.unbind(-1)))
            return torch.logsumexp(self.log_shares + within_leaves, dim=-1)
        deviations = (actions - self.values) / self.std
        exponents = torch.sub(self.log_shares, (deviations * deviations).sum(dim=-1), alpha=0.5)
        return torch.logsumexp(exponents, dim=-1) - (self.log_std + _HALF_LOG_TWO_PI).sum()

    def entropy(self) -> Tensor:
        """Exact for one choice. Else it has no closed form, and this is the leaves' mean entropy.

        That is a lower bound, which is reached as the tree hardens. A reward for it does not keep the splits soft.
        """
        if self.is_one_choice:
            return _entropy(self.logits)
        if self.log_std is None:
            return (self.log_shares.exp() * sum(map(_entropy, self._log_probs_by_group()))).sum(dim=-1)
        return (self.log_std + _HALF_LOG_TWO_PI + 0.5).sum().expand(self.batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, -1)
        if self.is_one_choice:
            return _draw(self.logits.expand(shape))
        leaf = _draw(self.log_shares.expand(shape))
        values = self.values.expand(*shape, -1).take_along_dim(leaf[..., None, None], dim=-2).squeeze(-2)
        if self.std is None:
            return self._choose_in_each_group(_draw, values)
        return torch.addcmul(values, self.std, torch.randn_like(values))

    @property
    def mode(self) -> Tensor:
        if self.log_std is None:
            return self._choose_in_each_group(lambda logits: logits.argmax(dim=-1), self.hard())
        return self.hard()

    def _log_probs_by_group(self) -> list[Tensor]:
        """Each is (..., leaves, options)."""
        return [logits.log_softmax(dim=-1) for logits in self.values.split(self.groups, dim=-1)]

    def _choose_in_each_group(self, choose: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        options = [choose(logits) for logits in values.split(self.groups, dim=-1)]
        return options[0] if self.is_one_choice else torch.stack(options, dim=-1)


def _pick(log_probs: Tensor, option: Tensor) -> Tensor:
    """(...,): the entry `option` (...,) of `log_probs` (..., options). The leading axes broadcast."""
    log_probs, option = torch.broadcast_tensors(log_probs, option.long().unsqueeze(-1))
    return log_probs.gather(-1, option[..., :1]).squeeze(-1)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(dim=-1)


def _draw(logits: Tensor) -> Tensor:
    """(...,): one option for each row of the logits.

    It is the largest after Gumbel noise. `torch.multinomial` draws the same, but spends most of its time on checks.
    """
    noise = logits.new_empty(logits.shape).exponential_().log_()
    largest, option = (logits - noise).max(dim=-1)
    if math.isnan(sum(largest.flatten().tolist())):
        raise ValueError(f"the policy's logits must not be NaN, got {logits}: check the observations and the rewards")
    return option
