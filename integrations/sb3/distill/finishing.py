"""The last steps of distilling and of polishing: tidying the winner, and measuring it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..arena import Arena, Episode, Player, new_seeds, visited_states
from ..frozen_policy import FrozenPolicy, leaf_shares, merge_equal_leaves, with_tree
from .budget import Budget
from .racing import compare

JUDGING_SHARE = 0.06  # of the whole budget
_LEAST_JUDGED_EPISODES = 10
_MOST_JUDGED_EPISODES = 1000
_SURVEYED_STEPS = 1000
_LEAST_SURVEYED_EPISODES = 5


@contextmanager
def keeping(best: Callable[[], FrozenPolicy | None]) -> Iterator[None]:
    """Any exception, such as a simulator's or Ctrl-C, leaves with the best policy so far as its `result`."""
    try:
        yield
    except BaseException as error:
        vars(error)["result"] = policy = best()
        if policy is not None:
            error.add_note("The best policy so far is this exception's attribute `result`.")
        raise


def survey(policy: FrozenPolicy, arena: Arena, rng: np.random.Generator) -> np.ndarray:
    """(steps, features): the states of a few new episodes."""
    episodes: list[Episode] = []
    while sum(episode.length for episode in episodes) < _SURVEYED_STEPS:
        seeds = new_seeds(rng, max(arena.width, _LEAST_SURVEYED_EPISODES))
        episodes += arena.play([policy] * len(seeds), seeds, recorded=True)
    return visited_states(policy, episodes)


def finished(policy: FrozenPolicy, states: np.ndarray, masked: bool) -> FrozenPolicy:
    """The same actions, from a tree without needless splits. Its leaves get their shares of the states."""
    tree = merge_equal_leaves(policy.tree, masked=masked)
    return with_tree(policy, tree.replace(leaf_share=leaf_shares(tree, states)))


def judge(policy: FrozenPolicy, other: Player, budget: Budget, rng: np.random.Generator) -> np.ndarray:
    """(2, episodes): the returns of both in the same fresh episodes."""
    return compare([policy, other], budget, rng, _LEAST_JUDGED_EPISODES, _MOST_JUDGED_EPISODES)
