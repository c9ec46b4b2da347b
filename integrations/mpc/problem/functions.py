"""The functions of a `ControlLaw`, called on batches: its plant and its cost, which are cheap, and its law.

The user's functions take absolute units. Here, as everywhere else, states are augmented and all rows are deviations.
"""

import copy
import math
import multiprocessing
import reprlib
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from raddt_layer import checks

from ..loop.design import LoopDesign, nearest
from .qp import Labels

_CHUNKS_PER_JOB = (
    4  # of one batch: some solves take far longer than others, so no process gets all of its share at once
)

_law_of_this_process: Callable[[np.ndarray], np.ndarray]  # in a worker


class BatchFunction:
    """The user's `step` or `cost`, on rows. A row that blows up gives NaN or infinity, and harms no other.

    Args:
        name: the argument that gave it.
        size: how many numbers it returns for each row.
        box: (2, plant states), absolute. Outside, an error such as `math.sqrt`'s only means that a run has blown up.
    """

    def __init__(self, name: str, function: Callable[..., Any], size: int, vectorized: bool, box: np.ndarray) -> None:
        self.name = name
        self._function = function
        self._size = size
        self._vectorized = vectorized
        self._box = box

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        """(rows, size). Each argument is (rows, entries), and the first holds the plant's states."""
        values = np.full((len(arguments[0]), self._size), np.nan)
        usable = np.isfinite(np.hstack(arguments)).all(axis=1)
        if usable.any():
            arguments = tuple(array[usable] for array in arguments)
            with np.errstate(all="ignore"):
                values[usable] = self._at_once(arguments) if self._vectorized else self._one_by_one(arguments)
        return values

    def _at_once(self, arguments: tuple[np.ndarray, ...]) -> np.ndarray:
        try:
            result = self._function(*(array.T.copy() for array in arguments))
        except (ArithmeticError, ValueError):
            if self._is_inside(arguments[0]):
                raise
            return self._one_by_one(arguments)
        return self._rows_of(result, len(arguments[0]))

    def _one_by_one(self, arguments: tuple[np.ndarray, ...]) -> np.ndarray:
        values = np.full((len(arguments[0]), self._size), np.nan)
        copies = [array[..., None].copy() if self._vectorized else array.copy() for array in arguments]
        for i, row in enumerate(zip(*copies, strict=True)):
            try:
                result = self._function(*row)
            except (ArithmeticError, ValueError) as error:
                if self._is_inside(arguments[0][i]) and not isinstance(error, OverflowError):
                    raise
            else:
                values[i] = self._row_of(_plain(result))
        return values

    def _is_inside(self, x: np.ndarray) -> bool:
        return bool(((x >= self._box[0]) & (x <= self._box[1])).all())

    def _row_of(self, result: Any) -> np.ndarray:
        if self.name == "cost" and np.size(np.asarray(result)) != 1:
            raise ValueError(f"cost must return one number, got {reprlib.repr(result)}")
        return checks.returned_vector(self.name, result, self._size)

    def _rows_of(self, result: Any, n_rows: int) -> np.ndarray:
        """(rows, size), from an array whose first axis is the entry, or from a list in which some may be constants."""
        if isinstance(result, list | tuple):
            entries = [np.asarray(entry, np.float64).ravel() for entry in result]
            if len(entries) == self._size and all(len(entry) in (1, n_rows) for entry in entries):
                return np.column_stack([np.broadcast_to(entry, n_rows) for entry in entries])
            found = f"entries of the lengths {reprlib.repr([len(entry) for entry in entries])}"
        else:
            array = np.asarray(result, np.float64)
            if array.shape == (self._size, n_rows) or (1 in (self._size, n_rows) and array.size == self._size * n_rows):
                return array.reshape(self._size, n_rows).T
            found = f"the shape {array.shape}"
        accepted = (n_rows,) if self._size == 1 else (self._size, n_rows)
        raise ValueError(
            f"{self.name} must return the shape {accepted} for {n_rows} states, got {found}: with vectorized=True, "
            "the first axis of its arguments and of its result is the entry, and the second is the state"
        )


class Solves:
    """The user's law, for one distillation or check. Its calls are counted and capped, and no state comes twice.

    Attributes:
        count: the calls so far.
    """

    def __init__(self, law: Callable[..., Any] | None, design: LoopDesign) -> None:
        self.count = 0
        self._has_law = law is not None
        self._solve = OneSolve(law, design)
        self._design = design
        self._operating_point = np.append(design.x_op, design.reference_op)
        self._limit = math.inf
        self._n_jobs = 1
        self._answers: dict[bytes, np.ndarray] = {}  # by the absolute state. They are absolute, and NaN if it failed

    def continued(self, limit: float, n_jobs: int) -> Self:
        """One that knows and counts the calls so far, and whose own are kept apart."""
        other = copy.copy(self)
        vars(other).pop("_pool", None)
        other._answers = dict(self._answers)
        other._limit = limit
        other._n_jobs = n_jobs
        return other

    @property
    def left(self) -> float:
        """How many more calls may be made."""
        return max(self._limit - self.count, 0) if self._has_law else 0

    @contextmanager
    def spending(self, count: float) -> Iterator[None]:
        """Inside, at most so many more calls are made."""
        outer = self._limit
        if count < self.left:
            self._limit = self.count + max(math.floor(count), 0)
        try:
            yield
        finally:
            self._limit = outer

    @property
    def successful(self) -> Labels:
        """All answers so far, in their order."""
        x = np.frombuffer(b"".join(self._answers)).reshape(-1, len(self._operating_point))
        u = np.reshape(list(self._answers.values()), (-1, len(self._design.u_op)))
        labels = Labels(x - self._operating_point, u - self._design.u_op, None)
        return labels.take(labels.solved)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(rows, inputs): NaN where the law fails, and at the later rows if there are not enough calls left."""
        absolute = x + self._operating_point  # which also turns −0 into 0
        keys = [state.tobytes() for state in absolute]
        is_finite = np.isfinite(absolute).all(axis=1)
        row_of = {key: row for row, key in enumerate(keys) if is_finite[row] and key not in self._answers}
        new = list(row_of)[: int(min(self.left, len(row_of)))]
        for key, answer in zip(new, self._solve_all(absolute[[row_of[key] for key in new]]), strict=True):
            self._answers[key] = answer
            self.count += 1
        unknown = np.full(len(self._design.u_op), np.nan)
        return np.reshape([self._answers.get(key, unknown) for key in keys], (-1, len(unknown))) - self._design.u_op

    def _solve_all(self, absolute: np.ndarray) -> Iterator[np.ndarray]:
        if self._n_jobs == 1 or len(absolute) < 2:
            return map(self._solve, absolute)
        chunk = math.ceil(len(absolute) / (_CHUNKS_PER_JOB * self._n_jobs))
        return self._pool.map(_solve_in_worker, absolute, chunksize=chunk)

    @cached_property
    def _pool(self) -> ProcessPoolExecutor:
        """Its processes end with it. Forked ones inherit the law, whose solver often cannot be pickled."""
        method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
        return ProcessPoolExecutor(self._n_jobs, multiprocessing.get_context(method), _start_worker, (self._solve,))


class OneSolve:
    """The user's law at one augmented state. Both that and the input are absolute."""

    def __init__(self, law: Any, design: LoopDesign) -> None:
        self._law = law
        self._design = design

    def __call__(self, state: np.ndarray) -> np.ndarray:
        """(inputs,): within the bounds, or NaN if the law fails."""
        design = self._design
        x, reference = np.split(state.copy(), [len(design.x_op)])
        try:
            answer = self._law(x, reference) if reference.size else self._law(x)
        except TypeError as error:
            error.add_note(f"ControlLaw called law({'x, r' if reference.size else 'x'}) for one state.")
            raise
        u = checks.returned_vector("law", _plain(answer), len(design.u_op))
        return u.clip(*design.u_bounds) if np.isfinite(u).all() else np.full_like(u, np.nan)


def snapped(u: np.ndarray, u_values: np.ndarray | None) -> np.ndarray:
    """For each of the inputs (rows, inputs), the nearest of `u_values`, if there is such a set. NaN stays."""
    return u if u_values is None else np.where(np.isnan(u), np.nan, u_values[nearest(u_values, u)])


def _plain(result: Any) -> Any:
    """A list may mix numbers with arrays of one entry, such as CasADi's, which NumPy would refuse."""
    if isinstance(result, list | tuple) and not all(isinstance(entry, float) for entry in result):
        return np.concatenate([np.asarray(entry, np.float64).ravel() for entry in result])
    return result


def _start_worker(solve: OneSolve) -> None:
    global _law_of_this_process
    _law_of_this_process = solve
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process, which keeps the best result
    torch.set_num_threads(1)  # torch's threads do not survive a fork


def _solve_in_worker(state: np.ndarray) -> np.ndarray:
    return _law_of_this_process(state)
