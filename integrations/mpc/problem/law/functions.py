"""The calls of a `ControlLaw`'s functions, in absolute units: its plant and its cost, which are cheap, and its law."""

import math
import multiprocessing
import reprlib
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...loop.design import LoopDesign

_CHUNKS_PER_JOB = 4  # some solves take far longer than others, so no process gets all its share of a batch at once

Solve = Callable[[np.ndarray], np.ndarray]
_solve_of_this_process: Solve  # in a worker


@dataclass(frozen=True)
class BatchFunction:
    """The user's `step` or `cost`, on rows. A row that blows up gives NaN or infinity, and harms no other."""

    name: str  # of the argument that gave it
    function: Callable[..., Any]
    size: int  # how many numbers it returns for each row
    vectorized: bool
    box: np.ndarray  # (2, plant states). Outside, an error such as `math.sqrt`'s only means that a run has blown up

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        """(rows, size). Each argument is (rows, entries), and the first holds the plant's states."""
        values = np.full((len(arguments[0]), self.size), np.nan)
        usable = np.isfinite(np.hstack(arguments)).all(axis=1)
        if usable.any():
            arguments = tuple(array[usable] for array in arguments)
            with np.errstate(all="ignore"):
                values[usable] = self._at_once(arguments) if self.vectorized else self._one_by_one(arguments)
        return values

    def _at_once(self, arguments: tuple[np.ndarray, ...]) -> np.ndarray:
        try:
            result = self.function(*(array.T.copy() for array in arguments))
        except (ArithmeticError, ValueError):
            if self._is_inside(arguments[0]):
                raise
            return self._one_by_one(arguments)
        return self._rows_of(result, len(arguments[0]))

    def _one_by_one(self, arguments: tuple[np.ndarray, ...]) -> np.ndarray:
        values = np.full((len(arguments[0]), self.size), np.nan)
        copies = [array[..., None].copy() if self.vectorized else array.copy() for array in arguments]
        for i, row in enumerate(zip(*copies, strict=True)):
            try:
                result = self.function(*row)
            except (ArithmeticError, ValueError) as error:
                if self._is_inside(arguments[0][i]) and not isinstance(error, OverflowError):
                    raise
            else:
                values[i] = returned(self.name, result, self.size)
        return values

    def _is_inside(self, x: np.ndarray) -> bool:
        return np.array_equal(x.clip(*self.box), x)

    def _rows_of(self, result: Any, n_rows: int) -> np.ndarray:
        """(rows, size), from an array whose first axis is the entry, or from a list in which some may be constants."""
        if isinstance(result, list | tuple):
            entries = [np.asarray(entry, np.float64).ravel() for entry in result]
            if len(entries) == self.size and all(len(entry) in (1, n_rows) for entry in entries):
                return np.column_stack([np.broadcast_to(entry, n_rows) for entry in entries])
            found = f"entries of the lengths {reprlib.repr([len(entry) for entry in entries])}"
        else:
            array = np.asarray(result, np.float64)
            if array.shape == (self.size, n_rows) or (1 in (self.size, n_rows) and array.size == self.size * n_rows):
                return array.reshape(self.size, n_rows).T
            found = f"the shape {array.shape}"
        accepted = (n_rows,) if self.size == 1 else (self.size, n_rows)
        raise ValueError(
            f"{self.name} must return the shape {accepted} for {n_rows} states, got {found}: with vectorized=True, "
            "the first axis of its arguments and of its result is the entry, and the second is the state"
        )


def solve_once(law: Any, design: LoopDesign, state: np.ndarray) -> np.ndarray:
    """(inputs,): the user's law at one augmented state, within the bounds, or NaN if it fails."""
    x, reference = np.split(state.copy(), [len(design.x_op)])
    try:
        answer = law(x, reference) if reference.size else law(x)
    except TypeError as error:
        error.add_note(f"ControlLaw called law({'x, r' if reference.size else 'x'}) for one state.")
        raise
    u = returned("law", answer, len(design.u_op))
    return u.clip(*design.u_bounds) if np.isfinite(u).all() else np.full_like(u, np.nan)


def spread(solve: Solve, n_jobs: int) -> Callable[[np.ndarray], Iterator[np.ndarray]]:
    """The function that maps `solve` over states, in so many processes. They start at its first call, and end with it.

    Forked ones inherit the law, whose solver often cannot be pickled.
    """
    context = multiprocessing.get_context("fork" if "fork" in multiprocessing.get_all_start_methods() else None)
    pool = ProcessPoolExecutor(n_jobs, context, _start_worker, (solve,)) if n_jobs > 1 else None

    def solve_all(states: np.ndarray) -> Iterator[np.ndarray]:
        if pool is None or len(states) < 2:
            return map(solve, states)
        return pool.map(_solve_in_worker, states, chunksize=math.ceil(len(states) / (_CHUNKS_PER_JOB * n_jobs)))

    return solve_all


def returned(name: str, result: Any, size: int) -> np.ndarray:
    """(size,): a copy of what the user's function `name` gave, since it may fill the same array in every call.

    None, which says that it failed, becomes NaN.
    """
    if isinstance(result, list | tuple) and not all(isinstance(entry, float) for entry in result):
        result = np.concatenate([np.asarray(entry, np.float64).ravel() for entry in result])  # such as CasADi's arrays
    array = np.full(size, np.nan) if result is None else np.asarray(result, np.float64).flatten()
    if array.size != size:
        accepted = "one number" if name == "cost" else f"{size} numbers, as many as its bounds have"
        raise ValueError(f"{name} must return {accepted}, got {reprlib.repr(result)}")
    return array


def _start_worker(solve: Solve) -> None:
    global _solve_of_this_process
    _solve_of_this_process = solve
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process, which keeps the best result
    torch.set_num_threads(1)  # torch's threads do not survive a fork


def _solve_in_worker(state: np.ndarray) -> np.ndarray:
    return _solve_of_this_process(state)
