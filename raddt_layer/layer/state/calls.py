"""What a layer remembers of its calls in `train()`: a sample of their rows, and the state that each began with.

That state is for activation checkpointing, which repeats a call when later calls have changed the statistics again.
torch does not say which call it repeats, so each that it may repeat is noted, and recognised by its columns' sums.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

from ...torch_state import backward_pass, data_parallel_group, is_readable, n_writes

_MAX_ROWS = 4096  # in the sample
_MAX_SAMPLED_NUMBERS = 2**20  # 4 MB in float32, however wide the rows are
_MIN_BATCHES = 16  # a large batch fills only this part of the sample, which keeps a step's copy small
_EVERY = 3  # after those first batches only one in so many is sampled, so that the sample costs a step little

_ALWAYS_KEPT = 64  # notes. Older ones go once the parameters have changed, since no backward pass can then use them
_MAX_CALLS = 2**14
_MAX_NOTED_NUMBERS = 2**24  # for one tree


class RecentRows:
    """The sample. A deep copy has the rows too. A pickle does not, since they are the user's data."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Tensor, Tensor | None]] = deque()  # to apply a mask at once, a device would wait
        self._n_rows = self._n_calls = self._n_taken = 0
        self.is_of_one_rank = False  # whether other ranks train the same tree, and have other rows

    def add(self, rows: Tensor, counted: Tensor | None) -> None:
        """Keep evenly spaced `rows` (rows, features) in place of the oldest. No random number is drawn."""
        self.is_of_one_rank = self.is_of_one_rank or data_parallel_group() is not None
        self._n_calls += 1
        if (self._n_calls > _MIN_BATCHES and self._n_calls % _EVERY) or rows.shape[0] == 0:
            return
        capacity = max(min(_MAX_ROWS, _MAX_SAMPLED_NUMBERS // rows.shape[1]), _MIN_BATCHES)
        stride = -(-rows.shape[0] // (capacity // _MIN_BATCHES))
        taken = slice(self._n_taken % stride, None, stride)  # the start moves, for a batch that is always the same
        rows = rows.detach()[taken].clone()
        self._batches.append((rows, None if counted is None else counted[taken]))
        self._n_taken += 1
        self._n_rows += rows.shape[0]
        while self._n_rows > capacity:
            self._n_rows -= self._batches.popleft()[0].shape[0]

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


@dataclass
class _Note:
    n_rows: int
    column_sums: Tensor
    state: list[Tensor]
    group: Any
    version: int  # of the tree's parameters
    repeated_in: int | None = None  # the last backward pass that asked for it


# The latest first. They are kept outside the modules, as a process group can be neither copied nor pickled.
_notes: WeakKeyDictionary[nn.Module, deque[_Note]] = WeakKeyDictionary()


def begin(tree: nn.Module, rows: Tensor, buffers: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any, bool]:
    """Start a call of `tree` on `rows` (rows, features) that will change these `buffers`.

    Returns the buffers to work on, the ranks that share the batch or None, and whether the call is repeated. If it is,
    the buffers are a copy of what they were.
    """
    if not is_readable(rows):
        return buffers, None, False
    group, this_pass = data_parallel_group(), backward_pass()
    if this_pass is None and not _may_be_checkpointed():
        return buffers, group, False
    room = min(_MAX_CALLS, _MAX_NOTED_NUMBERS // sum(buffer.numel() for buffer in buffers))
    notes = _notes.setdefault(tree, deque(maxlen=max(room, _ALWAYS_KEPT + 1)))
    sums = rows.detach().sum(dim=0, dtype=torch.float32).nan_to_num()
    version = n_writes(tree.parameters(recurse=False))
    if this_pass is not None and (note := _first_pass(notes, len(rows), sums, version)):
        note.repeated_in = this_pass
        return [tensor.clone() for tensor in note.state], note.group, True

    notes.appendleft(_Note(len(rows), sums, [buffer.clone() for buffer in buffers], group, version))
    while len(notes) > _ALWAYS_KEPT and notes[-1].version != version:
        notes.pop()
    return buffers, group, False


def _may_be_checkpointed() -> bool:
    """A reentrant checkpoint runs its first pass without gradients, and any other with hooks on the saved tensors."""
    try:
        with disable_saved_tensors_hooks("only to ask"):  # raises if there are such hooks
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def _first_pass(notes: deque[_Note], n_rows: int, sums: Tensor, version: int) -> _Note | None:
    """The call with these rows, or else the most similar ones, since an encoder may not give the same bits twice.

    Calls with equal rows are repeated from the last to the first.
    """
    this_pass = backward_pass()
    alike = sorted((note for note in notes if note.n_rows == n_rows), key=lambda note: note.repeated_in == this_pass)
    found = next((note for note in alike if torch.equal(note.column_sums.to(sums), sums)), None)
    if found is None and len(notes) == notes.maxlen and notes[-1].version == version:
        raise RuntimeError(
            f"activation checkpointing can repeat a tree's last {len(notes):,} calls, got an earlier one: "
            "call backward after fewer calls, or leave the tree out of the checkpoint"
        )
    if found is None and alike:
        distances = (torch.stack([note.column_sums.to(sums) for note in alike]) - sums).abs().sum(dim=1)
        found = alike[int(distances.nan_to_num(torch.inf).argmin())]
    return found
