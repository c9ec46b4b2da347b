"""distill_mpc: from a control problem to a checked controller."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from raddt_layer.progress import Progress

from ..controller.controller import PiecewiseAffineController
from ..controller.safeguards import Safeguards
from ..problem import arguments
from ..problem.formulation import Problem, check_problem
from ..verify.closed_loop import Measures, Trial
from ..verify.report import Report, Tolerance, make_report
from . import gradient_trees, law_trees
from .fitting import Node, Sheet, pruned
from .sampling import Sampler

_DEFAULT_BYTES = 32_000
_ROUNDS = 6
_TIGHTENINGS = (0.0, 0.01, 0.04)
_SAFE = 0.7  # of the tolerance, so that fresh states will be within it too
_WORTH_THE_BYTES = 1.3  # a larger controller must divide the RMSE by this


@dataclass(frozen=True)
class Distillation:
    """What `distill_mpc` returns."""

    controller: PiecewiseAffineController
    report: Report


class _Candidate(NamedTuple):
    controller: PiecewiseAffineController
    method: str
    tightening: float
    measures: Measures
    violating: float  # these two count only the failures that the exact controller avoids
    lost: float


def distill_mpc(
    problem: Problem,
    seed: int | None = None,
    *,
    max_bytes: int | None = None,
    max_excess_cost: float = 0.005,
    max_violating: float = 0.01,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Distillation:
    """A small piecewise-affine controller that behaves like the exact one in closed loop, and a report on it.

    If it misses the tolerance there is a warning, and `report.meets_tolerance` is False.

    Args:
        problem: a `LinearMPC`, or a `ControlLaw` for any other controller.
        seed: the same seed gives the same controller.
        max_bytes: of the C's tables; by default 32,000. A smaller controller wins if it is nearly as good.
        max_excess_cost, max_violating: the tolerance, as shares of 1: of the exact controller's cost, and of the runs
            that pass a constraint which it keeps. No run may diverge or stall where its run arrives.
        effort: multiplies the numbers of labelled states and of runs. At most 100.
        progress: whether to show a bar. By default it appears after three seconds, on a terminal or in a notebook.

    Raises:
        KeyboardInterrupt: on Ctrl-C. Its attribute `result` is the best controller so far, which has no report yet
            (see `check_controller`), or None before the first.
    """
    best: _Candidate | None = None
    try:
        check_problem(problem)
        tolerance = Tolerance.checked(max_excess_cost, max_violating)
        budget = problem._budget.scaled(effort)
        limit = _DEFAULT_BYTES if max_bytes is None else arguments.integer("max_bytes", max_bytes, 1)
        rng = arguments.generator(seed)
        guard = problem._guard(rng)
        _max_leaves(
            problem, Safeguards.around(problem._model, guard, problem._model.sample_box), limit
        )  # fails at once
        with Progress("distill_mpc", progress) as bar:
            for best in _best_of_each_round(Trial(problem, guard, budget, rng), tolerance, limit, rng):
                bar.advance(1 / (_ROUNDS + 1), note=f"RMSE {best.measures.rmse:.2%}, violating {best.violating:.2%}")
            assert best is not None
            report = make_report(best.controller, Trial(problem, guard, budget, rng), tolerance, best.tightening)
    except KeyboardInterrupt as interrupt:
        interrupt.result = None if best is None else best.controller  # type: ignore[attr-defined]
        raise
    if not report.meets_tolerance:
        warnings.warn(f"The controller MISSES ITS TOLERANCE: {'; '.join(report.misses)}", UserWarning, stacklevel=2)
    return Distillation(best.controller, report)


def _best_of_each_round(
    trial: Trial, tolerance: Tolerance, limit: int, rng: np.random.Generator
) -> Iterator[_Candidate]:
    """Fit trees to the labels so far, and label the states at which they fail, until they are good enough."""
    problem = trial.problem
    sampler = Sampler(trial, rng)
    envelope = Safeguards.around(problem._model, trial.guard, sampler.domain)
    methods = ["gradient"] if sampler.labels.law is None else ["gradient", "laws"]
    tightenings = iter(_TIGHTENINGS)
    tightening = next(tightenings)
    candidates: list[_Candidate] = []
    for number in range(_ROUNDS):
        new = [
            _validated(controller, method, tightening, trial)
            for method in methods
            for controller in _controllers(sampler, envelope, method, limit, rng)
        ]
        candidates += new
        best = _choose(candidates, tolerance)
        yield best
        few_violate = best.violating <= number * tolerance.violating / 8  # each round is content with less
        good_enough = number > 0 and few_violate and _miss(best, tolerance) <= _SAFE * min(number / 2, 1)
        if good_enough or number == _ROUNDS - 1:
            return
        latest = _choose(new, tolerance)
        methods = [latest.method]
        if number >= _ROUNDS - 3 and latest.violating > tolerance.violating and problem._can_tighten:
            tightening = next(tightenings, tightening)
            sampler.tighten(tightening)
        sampler.refine(latest.controller)


def _max_leaves(problem: Problem, envelope: Safeguards, limit: int) -> int:
    """For each tree."""
    row, fixed = 4 * (problem.n_states + 1), sum(table.nbytes for table in envelope.tables().values())
    if (per_tree := (limit - fixed) // problem.n_inputs) < row:
        least = fixed + row * problem.n_inputs
        raise ValueError(f"max_bytes must be at least {least} for this problem, with one leaf per input, got {limit}")
    leaves = (per_tree - row) // (2 * row + 4) + 1
    return leaves if leaves <= 2**15 else (per_tree - row) // (2 * row + 8) + 1  # wider child numbers


def _controllers(
    sampler: Sampler, envelope: Safeguards, method: str, limit: int, rng: np.random.Generator
) -> Iterator[PiecewiseAffineController]:
    """Trees for the labels so far, pruned to the limit, to half of it, and so on."""
    problem, labels, most = sampler.problem, sampler.labels, _max_leaves(sampler.problem, envelope, limit)
    half_width, spans = problem._half_width, problem._input_range
    x = np.column_stack([labels.x / half_width, np.ones(len(labels.x))])
    low, high = (side.numpy() / spans for side in envelope.limits(torch.from_numpy(labels.x)))
    grown: list[list[Node]] = []
    for j, span in enumerate(spans):
        sheet = Sheet(x, labels.u[:, j] / span, low[:, j].copy(), high[:, j].copy())
        if method == "laws" and labels.law is not None:
            grown.append(law_trees.grow(sheet, labels.law[:, j] * np.append(half_width, 1) / span, most + most // 8))
        else:
            grown.append(gradient_trees.grow(sheet, most, rng))
    sizes = None
    for share in (1, 2, 4, 16):
        trees = [pruned(nodes, max(most // share, 1)) for nodes in grown]
        if sizes != (sizes := [tree.n_leaves for tree in trees]):
            scaled = [
                tree.fold_input_scaling(0, half_width).replace(feature_names=problem.state_names, output_names=[name])
                for tree, name in zip(trees, problem.input_names, strict=True)
            ]
            yield PiecewiseAffineController(
                [
                    tree.replace(leaf_bias=tree.leaf_bias * span, leaf_weight=tree.leaf_weight * span)
                    for tree, span in zip(scaled, spans, strict=True)
                ],
                envelope,
            )


def _validated(controller: PiecewiseAffineController, method: str, tightening: float, trial: Trial) -> _Candidate:
    runs = trial.run(controller)
    measures = trial.measures(runs, trial.rmse(controller, tightening))
    return _Candidate(controller, method, tightening, measures, *trial.avoidable(controller, runs))


def _miss(candidate: _Candidate, tolerance: Tolerance) -> float:
    """1 is just at the tolerance. Any lost run is beyond it."""
    cost = min(candidate.measures.excess_cost / max(tolerance.excess_cost, 1e-6), 1e6)
    violating = candidate.violating / max(tolerance.violating, 0.5 / candidate.measures.runs)
    return max(cost, violating) + (candidate.lost > 0) + 1000 * candidate.lost


def _choose(candidates: list[_Candidate], tolerance: Tolerance) -> _Candidate:
    """Of those that behave about as well as the best in closed loop, and then imitate about as well, the smallest."""
    least = min(_miss(candidate, tolerance) for candidate in candidates)
    good = [c for c in candidates if _miss(c, tolerance) <= max(1.1 * least, _SAFE)]
    fewest = min(candidate.violating for candidate in good)
    good = [c for c in good if c.violating <= 2 * fewest]
    closest = min(candidate.measures.rmse for candidate in good)
    good = [c for c in good if c.measures.rmse <= _WORTH_THE_BYTES * closest + 1e-6]
    smallest = min(candidate.controller.nbytes for candidate in good)
    good = [c for c in good if c.controller.nbytes <= 1.4 * smallest]
    return min(good[::-1], key=lambda c: max(c.measures.rmse, 1e-6))  # of exact ones, the last has seen the most
