"""Giving a call that activation checkpointing repeats the state that it had the first time.

A call in `train()` changes its tree's statistics, and by the backward pass later calls have changed them again. torch
does not say which call it repeats, so each call that it may repeat is noted, and recognised by the sums of its columns.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

from ...torch_state import backward_pass, data_parallel_group, is_readable, n_writes

_ALWAYS_KEPT = 64  # calls. Older ones go once the parameters have changed, since no backward pass can then use them
_MAX_CALLS = 2**14
_MAX_NUMBERS = 2**24  # in all the calls of one tree


class Call(NamedTuple):
    """What a call in `train()` works on."""

    state: Sequence[Tensor]  # the buffers that it may change; if it is repeated, a copy of what they were
    group: Any  # the ranks that share its batch, or None
    is_repeated: bool


@dataclass
class _Note:
    n_rows: int
    column_sums: Tensor
    state: list[Tensor]
    group: Any
    version: int  # of the tree's parameters
    repeated_in: int | None = None  # the last backward pass that asked for it


@dataclass
class _Log:
    notes: deque[_Note] = field(default_factory=deque)  # the latest first
    overflowed_at: int | None = None  # the version of the parameters at which a note was dropped for want of room


# Kept outside the modules, as a process group can be neither copied nor pickled.
_logs: WeakKeyDictionary[nn.Module, _Log] = WeakKeyDictionary()


def begin(tree: nn.Module, rows: Tensor, buffers: Sequence[Tensor]) -> Call:
    """Start a call of `tree` on `rows` (rows, features) that will change these `buffers`."""
    if not is_readable(rows):
        return Call(buffers, None, is_repeated=False)
    if not _may_be_checkpointed() and backward_pass() is None:
        return Call(buffers, data_parallel_group(), is_repeated=False)
    log = _logs.get(tree) or _logs.setdefault(tree, _Log())
    sums = rows.detach().sum(dim=0, dtype=torch.float32).nan_to_num()
    version = n_writes(tree.parameters(recurse=False))
    if backward_pass() is not None:
        note = _first_pass(log, len(rows), sums, version)
        if note is not None:
            return Call([tensor.clone() for tensor in note.state], note.group, is_repeated=True)

    group = data_parallel_group()
    log.notes.appendleft(_Note(len(rows), sums, [buffer.clone() for buffer in buffers], group, version))
    while len(log.notes) > _ALWAYS_KEPT and log.notes[-1].version != version:
        log.notes.pop()
    room = min(_MAX_CALLS, _MAX_NUMBERS // sum(buffer.numel() for buffer in buffers))
    if len(log.notes) > max(room, _ALWAYS_KEPT):
        log.notes.pop()
        log.overflowed_at = version
    return Call(buffers, group, is_repeated=False)


def _may_be_checkpointed() -> bool:
    """A reentrant checkpoint runs its first pass without gradients, and any other with hooks on the saved tensors."""
    try:
        with disable_saved_tensors_hooks("only to ask"):  # raises if there are such hooks
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def _first_pass(log: _Log, n_rows: int, sums: Tensor, version: int) -> _Note | None:
    """The call with these rows, or else the most similar ones, since an encoder may not give the same bits twice.

    Calls with equal rows are repeated from the last to the first.
    """
    this_pass = backward_pass()
    notes = [note for note in log.notes if note.n_rows == n_rows]
    notes.sort(key=lambda note: note.repeated_in == this_pass)
    found = next((note for note in notes if torch.equal(note.column_sums.to(sums), sums)), None)
    if found is None and log.overflowed_at == version:
        raise RuntimeError(
            f"activation checkpointing can repeat a tree's last {len(log.notes):,} calls, got an earlier one: "
            "call backward after fewer calls, or leave the tree out of the checkpoint"
        )
    if found is None and notes:
        distances = (torch.stack([note.column_sums.to(sums) for note in notes]) - sums).abs().sum(dim=1)
        found = notes[int(distances.nan_to_num(torch.inf).argmin())]
    if found is not None:
        found.repeated_in = this_pass
    return found
