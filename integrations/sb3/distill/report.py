"""The last steps of distilling, polishing and cloning: tidying the winner, measuring it, and its `PolicyReport`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from raddt_layer import FrozenTree
from raddt_layer.frozen.tree import with_shares

from ..frozen.arena import Arena, Episode, observations_of
from ..frozen.policy import FrozenPolicy, merge_equal_leaves, with_tree
from .budget import standard_error

JUDGING_SHARE = 0.06  # of the whole budget
JUDGED_EPISODES = (10, 1000)  # the least and the most
_SURVEYED_STEPS = 1000
_LEAST_SURVEYED_EPISODES = 5
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class PolicyReport:
    """What `distill_policy`, `polish_policy` and `clone_policy` leave in a policy's `report`.

    Attributes:
        n_leaves: the number of the tree's leaves.
        n_weights: the non-zero weights of its splits and leaves. Thresholds and constants are not counted.
        n_episodes: the number of fresh episodes, which no fit or search has seen. After cloning it is 0, and the
            returns are None.
        mean_return: the policy's mean return in those episodes.
        interval: the 95 % confidence interval of that mean.
        teacher_return: the teacher's mean in the same episodes, after distilling.
        original_return: the given policy's mean in the same episodes, after polishing.
        agreement: after cloning, the share of the logged actions that a tree takes, or R² for continuous ones, on rows
            that it has not seen. That tree is fitted as the policy is, but without a fifth of the log. None if the log
            has fewer than three rows.
    """

    n_leaves: int
    n_weights: int
    n_episodes: int = 0
    mean_return: float | None = None
    interval: tuple[float, float] | None = None
    teacher_return: float | None = None
    original_return: float | None = None
    agreement: float | None = None

    def __str__(self) -> str:
        size = f"leaves: {self.n_leaves}; weights: {self.n_weights:,}"
        if self.interval is None:
            agreement = "not measured" if self.agreement is None else f"{self.agreement:.1%}"
            return f"return: not measured; agreement with the log: {agreement}; {size}"
        low, high = self.interval
        parts = [f"return: {self.mean_return:.5g} (95 %: {low:.5g} to {high:.5g}) in {self.n_episodes} fresh episodes"]
        if self.teacher_return is not None:
            parts.append(f"teacher: {self.teacher_return:.5g}")
        if self.original_return is not None:
            parts.append(f"before polishing: {self.original_return:.5g}")
        return "; ".join([*parts, size])


def survey(policy: FrozenPolicy, arena: Arena) -> np.ndarray:
    """(steps, features): the states of a few new episodes."""
    episodes: list[Episode] = []
    while sum(episode.length for episode in episodes) < _SURVEYED_STEPS:
        episodes += arena.record(policy, max(arena.width, _LEAST_SURVEYED_EPISODES))
    return policy.features(observations_of(episodes))


def finished(policy: FrozenPolicy, states: np.ndarray, masked: bool) -> FrozenPolicy:
    """The same actions, from a tree without needless splits. Its leaves get their shares of the states."""
    return with_tree(policy, with_shares(merge_equal_leaves(policy.tree, masked=masked), states))


def count_weights(tree: FrozenTree) -> int:
    return sum(int(np.count_nonzero(array)) for array in (tree.split_weight, tree.leaf_weight) if array is not None)


def report_of(policy: FrozenPolicy, returns: np.ndarray | None = None, **beside: Any) -> PolicyReport:
    """`returns` are those of fresh episodes, and `beside` has further fields."""
    if returns is not None:
        mean = float(returns.mean())
        margin = standard_error(returns) * float(stdtrit(len(returns) - 1, (1 + _CONFIDENCE) / 2))
        beside |= {"n_episodes": len(returns), "mean_return": mean, "interval": (mean - margin, mean + margin)}
    return PolicyReport(policy.tree.n_leaves, count_weights(policy.tree), **beside)
