"""`polish_policy`: raising a return by random search, which needs no gradient and so trains the hard tree itself.

A *generation* tries some random steps, each forward and backward in the same episode, and moves toward the better side
of each (as in augmented random search, Mania et al., 2018). A *stage* runs generations from one or more policies, and
then a race on new episodes decides which go on. The best so far takes part in each race, so a bad stage loses nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import checks
from raddt_layer.frozen.output_map import option_groups
from raddt_layer.progress import Progress

from .. import spaces
from ..frozen.arena import MAX_EPISODE_STEPS, Arena, Episode, new_seeds, total_rewards, visited_states
from ..frozen.policy import FrozenPolicy, with_tree
from .budget import Budget
from .directions import FEW_DIRECTIONS, Directions, has_constant_choices
from .racing import race, standard_error
from .report import JUDGING_SHARE, count_weights, finished, judge, keeping, report_of, survey, warn_of_endless_episodes


class _Stage(NamedTuple):
    share: float  # of the whole budget
    n_winners: int
    size: float  # of the random steps, in the units of `Directions`
    rate: float  # 1 moves about as far along the better direction as a random step goes along any one


# Where a search ends depends on the form of its tree, so several start. Steps shrink, as noise comes to outweigh gains.
_MOST_STARTS = 4
_EPISODES_PER_WEIGHT = 8  # that each start needs
_STAGES = (
    _Stage(share=0.26, n_winners=2, size=0.14, rate=1.3),
    _Stage(share=0.36, n_winners=1, size=0.13, rate=1.1),
    _Stage(share=0.22, n_winners=1, size=0.10, rate=0.8),
    _Stage(share=0.16, n_winners=1, size=0.07, rate=0.5),
)
_RACE_SHARE = 0.15  # of a stage
_CHOICES_SHARE = 0.2  # of a search from one policy, for trying other discrete actions in its leaves
_EPISODES_PER_CHOICE = 6

_PAIRS = 10  # of episodes in a generation
_GENERATIONS_PER_SURVEY = 5  # after so many, the states are recorded again, and the directions scaled anew
_SURVEYED_EPISODES = 3  # before the first generation
_SURVEYED_STATES = 5000
_MOST_GROWTH = 16  # steps that change no return are doubled, up to this many times their size


def polish_policy(
    policy: FrozenPolicy,
    env: Any,
    seed: int | None = None,
    effort: float = 1.0,
    *,
    max_seconds: float | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> FrozenPolicy:
    """Raise a policy's return by a random search that moves its thresholds, constants and non-zero weights.

    The search also tries other discrete actions in constant leaves. Zeros stay zero, so the rules keep their form. If
    the environment has the method `action_masks()`, the policy plays with those masks.

    Args:
        policy: any `FrozenPolicy`, whether it was trained, distilled, cloned or written by hand.
        env: a gymnasium environment, its id, a function that makes one, or a VecEnv. It must have the policy's spaces.
        seed: the same seed gives the same result, unless `max_seconds` is reached.
        effort: multiplies the steps that may be played: 1.4 million, or 2.4 million with discrete actions.
        max_seconds: cuts the work short. By default it is 270, times any `effort` above 1. It may be `math.inf`.
        max_episode_steps: an episode that has not ended by then is cut off, with a warning.
        n_jobs: the number of processes that play, or -1 for one per core. `env` must then be an id or a function.
        progress: whether to show a bar. By default there is one only on a terminal or in a notebook.

    Returns:
        A new policy, whose `report` has the returns before and after. Both are measured on episodes that the search
            did not use. Unless the new policy wins those by more than a standard error, you get `policy` itself back.

    Raises:
        BaseException: whatever stops the work, such as Ctrl-C or an error of the environment, has the best
            `FrozenPolicy` so far as its `result`.
    """
    if not isinstance(policy, FrozenPolicy):
        raise ValueError(
            "policy must be a FrozenPolicy, such as freeze_policy(model) or "
            f"FrozenPolicy(tree, observation_space, action_space), got {type(policy).__name__}"
        )
    search = None
    with keeping(lambda: policy if search is None else search.best):
        arena = Arena(env, n_jobs, max_episode_steps)
        arena.masked = arena.has_masks
        _check_spaces(policy, arena)
        budget = Budget.for_effort(arena, effort, max_seconds)
        rng = checks.generator(seed)
        with Progress("polish_policy", progress) as bar:
            start = with_tree(policy, policy.tree)
            search = ReturnSearch(start, rng, lambda: bar.advance(budget.used - bar.done))
            search.run([start], budget.part(1 - JUDGING_SHARE), is_enough=lambda: False)
            result = policy
            if search.best is not start:
                polished = finished(search.best, survey(search.best, arena, rng), arena.masked)
                new, old = judge(polished, policy, budget, rng)
                if (new - old).mean() > standard_error(new - old):
                    polished.report = report_of(polished, new, original_return=float(old.mean()))
                    result = polished
    warn_of_endless_episodes(arena)
    return result


def _check_spaces(policy: FrozenPolicy, arena: Arena) -> None:
    """The bounds of observations may differ: a tree does not know them."""
    expected = sorted(spaces.feature_names(policy.observation_space))
    if sorted(spaces.feature_names(arena.observation_space)) != expected or arena.action_space != policy.action_space:
        raise ValueError(
            f"env must have the policy's spaces {policy.observation_space} and {policy.action_space}, "
            f"got {arena.observation_space} and {arena.action_space}"
        )


class ReturnSearch:
    """`best` is at all times the winner of the last race. `on_progress` is called after each generation."""

    def __init__(self, first: FrozenPolicy, rng: np.random.Generator, on_progress: Callable[[], None]) -> None:
        self.best = first
        self._rng = rng
        self._on_progress = on_progress

    def run(self, starts: Sequence[FrozenPolicy], budget: Budget, is_enough: Callable[[], bool]) -> None:
        """`is_enough` is asked after a stage that gained nothing, and says whether `best` will do."""
        field = list(starts)
        for index, stage in enumerate(_STAGES):
            if budget.is_spent:
                return
            for_stage = budget.part(stage.share / sum(later.share for later in _STAGES[index:]))
            for_climbs = for_stage.part(1 - _RACE_SHARE)
            climbed = []
            for n_left in range(len(field), 0, -1):
                climbed.append(self._climb(field[-n_left], stage, for_climbs.part(1 / n_left)))
            rivals = [policy for policy in climbed if policy is not self.best]
            field = race([self.best, *rivals], min(stage.n_winners, len(field)), for_stage, self._rng)
            has_gained = field[0] is not self.best
            self.best = field[0]
            if not has_gained and is_enough():
                return

    def _climb(self, policy: FrozenPolicy, stage: _Stage, budget: Budget) -> FrozenPolicy:
        """The policy after as many generations as the budget allows."""
        arena = budget.arena
        episodes = arena.play([policy] * _SURVEYED_EPISODES, new_seeds(self._rng, _SURVEYED_EPISODES), recorded=True)
        if has_constant_choices(policy.tree):
            for_choices = budget.part(_CHOICES_SHARE)
            n_episodes = for_choices.steps_left / np.mean([episode.cost for episode in episodes])
            variants = _other_actions(policy, int(n_episodes / _EPISODES_PER_CHOICE), self._rng)
            policy = race([policy, *variants], 1, for_choices, self._rng)[0]
        n_pairs = -(-_PAIRS // arena.width) * arena.width  # rounded up to fill the environments
        growth = 1
        while not budget.is_spent:
            directions = Directions(policy.tree, self._states(policy, episodes))
            if len(directions) == 0:
                break
            size = stage.size * min(FEW_DIRECTIONS / len(directions), 1) ** 0.25
            position = np.zeros(len(directions))
            for generation in range(_GENERATIONS_PER_SURVEY):
                steps = growth * size * self._rng.normal(size=(n_pairs, len(directions)))
                trials = [with_tree(policy, directions.moved(position + step)) for step in (*steps, *-steps)]
                is_last = generation == _GENERATIONS_PER_SURVEY - 1
                episodes = arena.play(trials, 2 * new_seeds(self._rng, n_pairs), recorded=is_last)
                forward, backward = total_rewards(episodes).reshape(2, n_pairs)
                is_flat = np.array_equal(forward, backward)
                if not is_flat:
                    position += stage.rate * _step_weights(forward, backward) @ steps
                growth = 2 * growth if is_flat else max(growth // 2, 1)
                self._on_progress()
                if budget.is_spent or growth > _MOST_GROWTH:
                    return with_tree(policy, directions.moved(position)) if position.any() else policy
            policy = with_tree(policy, directions.moved(position))
        return policy

    def _states(self, policy: FrozenPolicy, episodes: list[Episode]) -> np.ndarray:
        """(rows, features): a sample of the recorded states."""
        states = visited_states(policy, episodes)
        return states[self._rng.permutation(len(states))[:_SURVEYED_STATES]].astype(np.float64)


def count_starts(policy: FrozenPolicy, n_episodes: float) -> int:
    """From how many policies like this one a search of so many episodes can afford to start."""
    n_weights = max(count_weights(policy.tree), 1)
    return int(np.clip(n_episodes / (_EPISODES_PER_WEIGHT * n_weights), 1, _MOST_STARTS))


def _other_actions(policy: FrozenPolicy, count: int, rng: np.random.Generator) -> list[FrozenPolicy]:
    """Up to `count` policies, drawn at random, that each take another discrete action in one constant leaf."""
    tree = policy.tree
    groups = option_groups(spaces.output_map(policy.action_space))
    values_by_entry = [np.arange(group.start, group.stop) for group, _ in groups]
    changes = []
    for leaf, values in itertools.product(range(tree.n_leaves), values_by_entry):
        chosen = values[tree.leaf_bias[leaf, values].argmax()]
        changes += [(leaf, chosen, other) for other in values if other != chosen]
    variants = []
    for index in rng.permutation(len(changes))[:count]:
        leaf, chosen, other = changes[index]
        leaf_bias = tree.leaf_bias.copy()
        leaf_bias[leaf, other] = leaf_bias[leaf, chosen] + 1
        variants.append(with_tree(policy, tree.replace(leaf_bias=leaf_bias)))
    return variants


def _step_weights(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """(pairs,): how far to go along each random step, from the returns of its two sides, in whatever units."""
    gain = forward - backward
    return gain / np.sqrt(np.mean(gain**2)) / len(gain)
