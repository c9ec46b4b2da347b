"""The driver of every search for a better tree.

Given its ancestors, a subtree is a smaller problem of the same kind on its own rows. A *move* proposes other subtrees
for those rows, and `offer` keeps one only if the exact loss falls. So the loss never rises, whatever a move does.
`sweep` and `wander` are the two orders in which a move visits the nodes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .nodes import Node
from .problem import Problem

MIN_GAIN = 1e-7  # the share of the loss that a change must gain, so that rounding errors decide nothing
PERFECT_LOSS = 1e-12  # a mean loss below this is a rounding error

Check = Callable[[], None]  # long work calls it often, and it raises when that work is to stop


@dataclass(frozen=True)
class Subtree:
    """What a move gets: a node, and the limits that a subtree in its place must keep to."""

    node: Node
    depth: int  # the most levels of splits
    max_leaves: int  # `wander` shares the leaves out among the subtrees. In a `sweep`, it stays the whole tree's limit.
    rng: np.random.Generator
    negligible: float = 0.0  # a node whose summed loss could fall by less is left alone
    check: Check = lambda: None
    map_tasks: Callable[..., Iterable[Any]] = map  # perhaps on several threads

    @cached_property
    def rows(self) -> np.ndarray:
        """In rising order, so that a sample of them does not depend on the splits below."""
        return np.sort(self.node.rows)

    @cached_property
    def problem(self) -> Problem:
        """Its rows by themselves."""
        whole = self.node.data.problem
        return whole if len(self.rows) == len(whole) else whole.subset(self.rows)

    def children(self) -> list["Subtree"]:
        """Each has a generator of its own, so that results do not depend on the order of the threads."""
        pairs = zip(self.node.children, self.rng.spawn(len(self.node.children)), strict=True)
        return [replace(self, node=node, depth=self.depth - 1, rng=rng) for node, rng in pairs]

    def can_gain(self, node: Node) -> bool:
        """Whether a search of this node, which is the subtree's own or one under it, could be worth its time."""
        if node.has_one_target():
            return False
        problem, loss = node.data.problem, node.data.model.loss
        weight = problem.weight.take(node.rows)
        entropy = weight @ loss.least_value(problem.y.take(node.rows, axis=0))  # which soft class labels have
        return bool(node.loss - entropy > max(self.negligible, PERFECT_LOSS * weight.sum()))


Move = Callable[[Subtree], Iterable[Node]]


def offer(move: Move, subtree: Subtree) -> bool:
    """Replace the subtree by each proposal that is better, or as good with fewer leaves. Returns whether one was."""
    subtree.check()
    node = subtree.node
    least = node.loss
    is_changed = False
    for proposal in move(subtree):
        loss = proposal.loss
        if loss < least * (1 - MIN_GAIN) or (loss <= least and proposal.n_leaves < node.n_leaves):
            node.fork = proposal.fork
            least = loss
            is_changed = True
    return is_changed


def sweep(move: Move, top: Subtree, after_level: Callable[[], None] = lambda: None) -> None:
    """Offer the move to every subtree, level by level. Those of one level may run on several threads."""

    def visit(subtree: Subtree) -> list[Subtree]:
        """Returns the subtrees to go on with."""
        if not subtree.can_gain(subtree.node):
            return []
        offer(move, subtree)
        return subtree.children()

    level = [top]
    while level := [subtree for subtree in level if subtree.depth > 0 and len(subtree.node.rows) > 1]:
        level = [child for children in top.map_tasks(visit, level) for child in children]
        after_level()


def wander(move: Move, top: Subtree, budget: float) -> Iterator[None]:
    """Offer the move to random subtrees, until their splits add up to `budget`. Yields whenever the tree is better.

    Subtrees with more loss are likelier. Each may take all the leaves that the rest of the tree does not use.
    """
    root = top.node
    while budget > 0 and root.fork is not None and top.can_gain(root):
        forks = [(node, level) for node, level in root.walk() if node.fork is not None]
        losses = np.array([node.loss for node, _ in forks])
        node, level = forks[top.rng.choice(len(forks), p=losses / losses.sum())]
        budget -= node.n_leaves - 1
        max_leaves = top.max_leaves - root.n_leaves + node.n_leaves
        if offer(move, replace(top, node=node, depth=top.depth - level, max_leaves=max_leaves)):
            yield
