"""Giving a call that activation checkpointing repeats the state that it had the first time."""

from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .standardizer import REMEMBERED_BATCHES, backward_pass_number


@dataclass
class _Call:
    n_rows: int
    column_sums: Tensor  # by which it is recognised
    state: Any
    repeated_in: int | None = None  # the number of the last backward pass that asked for it


# Kept outside the modules, so that it is neither copied nor pickled. The latest call comes first.
_recent_calls: WeakKeyDictionary[nn.Module, deque[_Call]] = WeakKeyDictionary()


def remember(module: nn.Module, rows: Tensor, state: Any) -> None:
    """Note that `module` used `state` for these `rows` (rows, features)."""
    calls = _recent_calls.setdefault(module, deque(maxlen=REMEMBERED_BATCHES))
    calls.appendleft(_Call(len(rows), rows.detach().sum(dim=0), state))


def recall(module: nn.Module, rows: Tensor) -> Any:
    """In a backward pass, the state of the call that this one repeats. None if there was no such call.

    That is the call with the most similar rows, since an encoder may not give the same bits twice. Calls with equal
    rows are repeated from the last to the first.
    """
    calls = [call for call in _recent_calls.get(module, ()) if call.n_rows == len(rows)]
    if not calls:
        return None
    this_pass = backward_pass_number()
    calls.sort(key=lambda call: call.repeated_in == this_pass)
    sums = rows.detach().sum(dim=0)
    earlier_sums = torch.stack([call.column_sums.to(sums) for call in calls])
    distances = (earlier_sums - sums).abs().sum(dim=1)
    call = calls[int(distances.nan_to_num(torch.inf).argmin())]
    call.repeated_in = this_pass
    return call.state
