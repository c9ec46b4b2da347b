"""Undoing what an off-policy critic's bad advice does to a tree that is being fine-tuned.

PPO's steps rest on fresh returns, so their errors average out. An off-policy critic errs the same way for thousands of
updates, and the tree follows it however small its steps are. Only the returns of the training episodes show that.
"""

import copy
from typing import Any

import numpy as np

from .fine_tuning import TunedHead

# Episodes are judged in windows. One that spanned few updates would only add false alarms.
_LEAST_EPISODES = 5
_LEAST_UPDATES = 200
_WORSE = -2.0  # standard errors of the difference from the trusted tree's mean return
_BETTER = 1.0


class ReturnGuard:
    """Keeps a *trusted* tree, at first the one that training starts with, and goes back to it when returns fall."""

    def __init__(self, head: TunedHead) -> None:
        self._head = head
        self._trusted = self._snapshot()
        self._trusted_returns: list[float] = []
        self._candidate = self._trusted  # the tree before the recent episodes. They do not vouch for any later one
        self._recent: list[float] = []
        self._window_start = int(head.ticks)
        self.rollbacks = 0

    def add(self, episode_return: float) -> None:
        is_first_tree = self._head.pace() == 0 and self.rollbacks == 0
        if is_first_tree or len(self._trusted_returns) < 2:  # a spread needs two
            self._trusted_returns.append(episode_return)
            if is_first_tree:
                self._trusted = self._candidate = self._snapshot()  # its statistics may have moved
            return
        self._recent.append(episode_return)
        if len(self._recent) < _LEAST_EPISODES or self._head.ticks < self._window_start + _LEAST_UPDATES:
            return
        if self._recent_lead_over(_WORSE) < 0:
            self._roll_back()
        elif self._recent_lead_over(_BETTER) > 0:
            self._trusted = self._candidate
            self._trusted_returns = self._recent
        self._candidate = self._snapshot()
        self._recent = []
        self._window_start = int(self._head.ticks)

    def finish(self) -> None:
        """End on the trusted tree if the last episodes look worse, or if the critic has misled the tree before."""
        if self.rollbacks > 0 or (self._recent and self._recent_lead_over(-_BETTER) < 0):
            self._roll_back()

    def _recent_lead_over(self, n_errors: float) -> float:
        """How far the recent mean return lies above the trusted one plus so many standard errors."""
        samples = (self._recent, self._trusted_returns)
        error = np.sqrt(sum(np.var(returns) / max(len(returns) - 1, 1) for returns in samples))
        return float(np.mean(self._recent) - np.mean(self._trusted_returns) - n_errors * error)

    def _snapshot(self) -> dict[str, Any]:
        return copy.deepcopy(self._head.tree.state_dict())

    def _roll_back(self) -> None:
        """The tree then gathers speed anew, from a standstill."""
        alpha = self._head.tree.alpha
        for head in (self._head, *self._head.followers):
            head.load_state_dict(head.state_dict() | {f"tree.{name}": value for name, value in self._trusted.items()})
            head.tree.alpha = alpha
        self._head.ticks.clamp_(max=self._head.warmup)
        self.rollbacks += 1
