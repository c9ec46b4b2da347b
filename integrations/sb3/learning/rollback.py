"""Undoing the harm that fine-tuning does to a good tree. Only the returns of the training episodes show that harm.

An off-policy critic errs the same way for thousands of updates, and the tree follows it however small its steps are.
So it is rolled back during training. An on-policy algorithm often recovers from a dip by itself, but its noise and its
discount can lead a well-tuned tree slowly downhill. So it is judged only where training ends.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..policies.tuned_head import TunedHead

# Episodes are judged in windows. One that spanned few updates would only add false alarms.
_LEAST_EPISODES = 5
_LEAST_UPDATES = 200
_WORSE = -2.0  # standard errors of the difference from the trusted tree's mean return
_BETTER = 1.0
_JUDGED_EPISODES = 20  # at each end of an on-policy run


class OffPolicyRollback:
    """Keeps a *trusted* tree, at first the one that training starts with, and goes back to it when returns fall."""

    def __init__(self, head: TunedHead) -> None:
        self._head = head
        self._trusted = self._candidate = _snapshot(head)  # the recent episodes vouch for no tree after the candidate
        self._trusted_returns: list[float] = []
        self._recent: list[float] = []
        self._window_start = int(head.ticks)
        self.rollbacks = 0

    def add(self, _env_index: int, episode_return: float) -> None:
        is_first_tree = self._head.pace() == 0 and self.rollbacks == 0
        if is_first_tree or len(self._trusted_returns) < 2:  # a spread needs two
            self._trusted_returns.append(episode_return)
            if is_first_tree:
                self._trusted = self._candidate = _snapshot(self._head)  # its statistics may have moved
            return
        self._recent.append(episode_return)
        if len(self._recent) < _LEAST_EPISODES or self._head.ticks < self._window_start + _LEAST_UPDATES:
            return
        if _lead(self._recent, self._trusted_returns, _WORSE) < 0:
            self._roll_back()
        elif _lead(self._recent, self._trusted_returns, _BETTER) > 0:
            self._trusted, self._trusted_returns = self._candidate, self._recent
        self._candidate = _snapshot(self._head)
        self._recent = []
        self._window_start = int(self._head.ticks)

    def finish(self) -> None:
        """End on the trusted tree if the last episodes look worse, or if the critic has misled the tree before."""
        if self.rollbacks > 0 or (self._recent and _lead(self._recent, self._trusted_returns, -_BETTER) < 0):
            self._roll_back()

    def _roll_back(self) -> None:
        """The tree then gathers speed anew, from a standstill."""
        _restore(self._head, self._trusted)
        self._head.ticks.clamp_(max=self._head.warmup)
        self.rollbacks += 1


class OnPolicyRollback:
    """Goes back to the tree that training started with, if the last episodes are worse than the first.

    Each environment gives equally many episodes, since those that end first among several are the short ones.
    """

    def __init__(self, head: TunedHead, n_envs: int) -> None:
        self._head = head
        self._start = _snapshot(head)
        self._returns: list[list[float]] = [[] for _ in range(n_envs)]

    def add(self, env_index: int, episode_return: float) -> None:
        self._returns[env_index].append(episode_return)

    def finish(self) -> None:
        first: list[float] = []
        last: list[float] = []
        for returns in self._returns:
            count = min(math.ceil(_JUDGED_EPISODES / len(self._returns)), len(returns) // 2)
            first += returns[:count]
            last += returns[len(returns) - count :]
        has_moved = self._head.pace() > 0
        if has_moved and len(first) >= _LEAST_EPISODES and _lead(last, first, -_BETTER) < 0:
            _restore(self._head, self._start)
            warnings.warn(
                f"fine-tuning was undone, as the mean return in training fell from {np.mean(first):.4g} to "
                f"{np.mean(last):.4g}: a small fall may be chance, and a large one calls for a lower tree_lr_scale. "
                "AlphaCallback(guard=False) keeps the tree anyway",
                stacklevel=6,
            )


def _lead(returns: Sequence[float], others: Sequence[float], n_errors: float) -> float:
    """How far the mean of the returns lies above that of the others plus so many standard errors."""
    error = np.sqrt(sum(np.var(sample) / max(len(sample) - 1, 1) for sample in (returns, others)))
    return float(np.mean(returns) - np.mean(others) - n_errors * error)


def _snapshot(head: TunedHead) -> dict[str, Any]:
    return copy.deepcopy(head.tree.state_dict())


def _restore(tuned: TunedHead, snapshot: dict[str, Any]) -> None:
    """Target networks get the tree too, and α stays as it is."""
    alpha = tuned.tree.alpha
    for head in (tuned, *tuned.followers):
        head.load_state_dict(head.state_dict() | {f"tree.{name}": value for name, value in snapshot.items()})
        head.tree.alpha = alpha
