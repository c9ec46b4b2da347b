"""A tree for new data is taught by a `Teacher`, on many mixed rows."""

from dataclasses import replace

import numpy as np

from ..data.problem import Problem
from ..runner import Runner
from .mixing import mix_rows
from .screening import best_teacher

MIN_ROWS = 10  # fewer cannot be dealt into folds that say anything

_MAX_CELLS = 4_000_000  # of the mixed rows, per unit of effort


class TaughtRows:
    """The rows that a student tree is fitted to: the real ones, and mixed ones labelled by the teacher.

    Attributes:
        columns: the columns of the real problem that are relevant. `problem` and `held_out` have only these.
        tolerance: a rise in the mean loss that is too small to matter, given the teacher's own error.
    """

    def __init__(self, real: Problem, effort: float, runner: Runner, rng: np.random.Generator) -> None:
        teacher = best_teacher(real, runner, rng)
        self.columns = teacher.columns
        x = np.ascontiguousarray(real.x[:, self.columns])
        n_rows = min(max(30 * len(x), 3000), 60_000, _MAX_CELLS // (x.shape[1] + real.y.shape[1]) + 1000)
        # Passes over the rows cannot be cut short, and the rows must fit in memory: so they stop growing with effort.
        most_rows = 10 * min(60_000, _MAX_CELLS // (x.shape[1] + real.y.shape[1]) + 1000)
        n_rows = min(int(n_rows * max(effort, 0.1)), most_rows)
        mixed, source = mix_rows(x, n_rows + n_rows // 5, rng, runner.check)
        taught = replace(real, x=mixed, y=teacher(mixed), weight=real.weight[source])
        self.held_out = taught.subset(np.arange(n_rows, len(taught)))
        self.problem = replace(
            real,
            x=np.concatenate([x, mixed[:n_rows]]),
            y=np.concatenate([real.y, taught.y[:n_rows]]),
            weight=np.concatenate([real.weight, taught.weight[:n_rows]]),
        )
        self.tolerance = 0.02 * teacher.error + (
            4e-3 + 5 / len(real) if real.model.classify else 2e-4 * real.y.shape[1]
        )

    @property
    def depth(self) -> int:
        """As deep as the rows can support."""
        problem = self.problem
        if not problem.model.linear:
            return int(np.clip(np.log2(len(problem) / 15), 2, 12))
        return int(np.clip(np.log2(len(problem) / 5 / (problem.n_features + 1)), 1, 4 if problem.model.classify else 8))

    @property
    def negligible_loss(self) -> float:
        """A subtree whose summed loss is below this would only be pruned again."""
        return self.tolerance / 100 * float(self.problem.weight.sum())
