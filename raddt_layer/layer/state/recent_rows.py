"""A small sample of the rows that a layer was last trained on, by which `sparsify` chooses features."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_state import data_parallel_group

_MAX_ROWS = 4096
_MAX_NUMBERS = 2**20  # 4 MB in float32, however wide the rows are
_MIN_BATCHES = 16  # a large batch fills only this part of the sample, which keeps a step's copy small
_EVERY = 3  # after those first batches only one in so many is sampled, so that the sample costs a step little


class _Batch(NamedTuple):
    rows: Tensor
    counted: Tensor | None  # (rows,), or None for all. Applying it at once would make an accelerator wait.


class RecentRows:
    """A deep copy has the rows too. A pickle does not, since they are the user's data."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._batches: deque[_Batch] = deque()
        self._n_rows = 0
        self._n_calls = 0
        self._n_taken = 0
        self.is_of_one_rank = False  # whether other ranks train the same tree, and have other rows

    def add(self, rows: Tensor, counted: Tensor | None) -> None:
        """Keep evenly spaced `rows` (rows, features) in place of the oldest. No random number is drawn."""
        self.is_of_one_rank = self.is_of_one_rank or data_parallel_group() is not None
        self._n_calls += 1
        if (self._n_calls > _MIN_BATCHES and self._n_calls % _EVERY) or rows.shape[0] == 0:
            return
        capacity = max(min(_MAX_ROWS, _MAX_NUMBERS // rows.shape[1]), _MIN_BATCHES)
        stride = -(-rows.shape[0] // (capacity // _MIN_BATCHES))
        taken = slice(self._n_taken % stride, None, stride)  # the start moves, for a batch that is always the same
        batch = _Batch(
            (rows if stride == 1 else rows[taken]).detach().clone(), None if counted is None else counted[taken]
        )
        self._n_taken += 1
        self._batches.append(batch)
        self._n_rows += batch.rows.shape[0]
        while self._n_rows > capacity:
            self._n_rows -= self._batches.popleft().rows.shape[0]

    def rows(self) -> Tensor | None:
        """Those that counted, on the CPU, or None if there are none."""
        parts = [(rows if counted is None else rows[counted]).cpu() for rows, counted in self._batches]
        return torch.cat(parts) if any(len(part) for part in parts) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "RecentRows":
        copy = RecentRows()
        vars(copy).update(vars(self), _batches=self._batches.copy())  # a batch is never written to
        return copy

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentRows, ()
