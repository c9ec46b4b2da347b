"""`polish_policy`: raising a return by random search, which needs no gradient and so trains the hard tree itself.

A *generation* tries some random steps, each forward and backward in the same episode, and moves toward the better side
of each (as in augmented random search, Mania et al., 2018). A *stage* runs generations from one or more policies, and
then a race on new episodes decides which go on. The best so far takes part in each race, so a bad stage loses nothing.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raddt_layer.frozen.output_map import option_groups
from raddt_layer.progress import Progress, keeping

from .. import spaces
from ..frozen.arena import MAX_EPISODE_STEPS, Arena, observations_of, total_rewards
from ..frozen.policy import FrozenPolicy, with_tree
from .budget import Budget, standard_error
from .directions import FEW_DIRECTIONS, Directions, has_constant_choices
from .report import JUDGED_EPISODES, JUDGING_SHARE, finished, report_of, survey


class _Stage(NamedTuple):
    share: float  # of the whole budget
    n_winners: int
    size: float  # of the random steps, in the units of `Directions`
    rate: float  # 1 moves about as far along the better direction as a random step goes along any one


# Steps shrink, as noise comes to outweigh gains.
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

    `policy` is any `FrozenPolicy`, whether it was trained, distilled, cloned or written by hand, and `env` must have
    its spaces. The other arguments are those of `distill_policy`. As there, an exception has the best policy so far as
    its `result`.

    Returns:
        A new policy, whose `report` has the returns before and after. Both are measured on episodes that the search
            did not use. Unless the new policy wins those by more than a standard error, you get `policy` itself back.
    """
    if not isinstance(policy, FrozenPolicy):
        raise ValueError(
            "policy must be a FrozenPolicy, such as freeze_policy(model) or "
            f"FrozenPolicy(tree, observation_space, action_space), got {type(policy).__name__}"
        )
    best = result = policy
    with keeping("policy", lambda: best), Progress("polish_policy", progress) as bar:
        arena = Arena(env, seed, n_jobs, max_episode_steps)
        features = [sorted(spaces.feature_names(each.observation_space)) for each in (policy, arena)]
        if features[0] != features[1] or arena.action_space != policy.action_space:  # a tree needs no equal bounds
            raise ValueError(
                f"env must have the policy's spaces {policy.observation_space} and {policy.action_space}, "
                f"got {arena.observation_space} and {arena.action_space}"
            )
        budget = Budget.for_effort(arena, effort, max_seconds)
        for winner in search([policy], budget.part(1 - JUDGING_SHARE), lambda: bar.advance(budget.used - bar.done)):
            best = winner
        if best is not policy:
            polished = finished(best, survey(best, arena), arena.masked)
            new, old = budget.compare([polished, policy], *JUDGED_EPISODES)
            if (new - old).mean() > standard_error(new - old):
                polished.report = report_of(polished, new, original_return=float(old.mean()))
                result = polished
    arena.warn_of_endless_episodes()
    return result


def search(field: Sequence[FrozenPolicy], budget: Budget, on_generation: Callable[[], None]) -> Iterator[FrozenPolicy]:
    """The best policy after each stage. The `field` that starts has its best one first."""
    for index, stage in enumerate(_STAGES):
        if budget.is_spent:
            return
        for_stage = budget.part(stage.share / sum(later.share for later in _STAGES[index:]))
        for_climbs = for_stage.part(1 - _RACE_SHARE)
        rivals = [field[0]]
        for n_left in range(len(field), 0, -1):
            climbed = _climb(field[-n_left], stage, for_climbs.part(1 / n_left), on_generation)
            rivals += [] if climbed is field[0] else [climbed]
        field = for_stage.race(rivals, min(stage.n_winners, len(field)))
        yield field[0]


def _climb(policy: FrozenPolicy, stage: _Stage, budget: Budget, on_generation: Callable[[], None]) -> FrozenPolicy:
    """The policy after as many generations as the budget allows."""
    arena, rng = budget.arena, budget.arena.rng
    episodes = arena.record(policy, _SURVEYED_EPISODES)
    if has_constant_choices(policy.tree):
        for_choices = budget.part(_CHOICES_SHARE)
        n_episodes = for_choices.steps_left / np.mean([episode.cost for episode in episodes])
        policy = for_choices.race([policy, *_other_actions(policy, int(n_episodes / _EPISODES_PER_CHOICE), rng)])[0]
    n_pairs = -(-_PAIRS // arena.width) * arena.width  # rounded up to fill the environments
    growth = 1
    while not budget.is_spent:
        states = rng.permutation(policy.features(observations_of(episodes)))[:_SURVEYED_STATES]
        directions = Directions(policy.tree, states.astype(np.float64))
        if len(directions) == 0:
            break
        size = stage.size * min(FEW_DIRECTIONS / len(directions), 1) ** 0.25
        position = np.zeros(len(directions))
        for generation in range(_GENERATIONS_PER_SURVEY):
            steps = growth * size * rng.normal(size=(n_pairs, len(directions)))
            trials = [with_tree(policy, directions.moved(position + step)) for step in (*steps, *-steps)]
            is_last = generation == _GENERATIONS_PER_SURVEY - 1
            episodes = arena.play(trials, 2 * arena.new_seeds(n_pairs), recorded=is_last)
            gains = np.subtract(*total_rewards(episodes).reshape(2, n_pairs))  # of each step over its opposite
            if gains.any():
                position += stage.rate * (gains / np.sqrt(np.mean(gains**2)) / n_pairs) @ steps
            growth = max(growth // 2, 1) if gains.any() else 2 * growth
            on_generation()
            if budget.is_spent or growth > _MOST_GROWTH:
                return with_tree(policy, directions.moved(position)) if position.any() else policy
        policy = with_tree(policy, directions.moved(position))
    return policy


def _other_actions(policy: FrozenPolicy, count: int, rng: np.random.Generator) -> list[FrozenPolicy]:
    """Up to `count` policies, drawn at random, that each take another discrete action in one constant leaf."""
    tree = policy.tree
    groups = option_groups(spaces.output_map(policy.action_space))
    changes = []
    for leaf, (group, _) in itertools.product(range(tree.n_leaves), groups):
        chosen = group.start + tree.leaf_bias[leaf, group].argmax()
        changes += [(leaf, chosen, other) for other in range(group.start, group.stop) if other != chosen]
    variants = []
    for leaf, chosen, other in rng.permutation(changes)[:count]:
        leaf_bias = tree.leaf_bias.copy()
        leaf_bias[leaf, other] = leaf_bias[leaf, chosen] + 1
        variants.append(with_tree(policy, tree.replace(leaf_bias=leaf_bias)))
    return variants
