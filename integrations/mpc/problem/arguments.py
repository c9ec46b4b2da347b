"""The arguments of a problem's constructor, each of which is read and checked by name."""

from typing import Any

import numpy as np

from raddt_layer import checks

# These apply to a weight that is scaled to a diagonal of 1.
_ASYMMETRY = 1e-6  # allowed, since a matrix may have been printed with few digits
_SEMIDEFINITE = -1e-9  # an eigenvalue of 0 may come out this far below it


class Arguments(dict[str, Any]):
    """One that is left out is None. A *stem* stands for the two arguments `stem`_min and `stem`_max."""

    def __missing__(self, name: str) -> None:
        return None

    def has(self, *names: str) -> bool:
        """Whether any of them is given."""
        return any(self[name] is not None for name in names)

    def refuse_without(self, missing: str, *names: str) -> None:
        """These arguments mean nothing without another, which is `missing`."""
        for name in filter(self.has, names):
            raise ValueError(f"{name} needs {missing}, got None")

    def matrix(self, name: str, rows: int | None, columns: int | None) -> np.ndarray:
        return checks.matrix(name, self[name], rows, columns)

    def point(self, name: str, size: int) -> np.ndarray:
        """(size,), by default 0."""
        return checks.vector(name, self[name] if self.has(name) else 0, size)

    def bounds(self, stem: str, size: int) -> np.ndarray:
        """(2, size): low and high, which may be infinite."""
        return checks.bounds(stem, self[f"{stem}_min"], self[f"{stem}_max"], size)

    def box(self, stem: str, size: int | None = None) -> np.ndarray:
        """Finite bounds, by default as many as are given."""
        return checks.box(stem, self.bounds(stem, self.size_of(stem) if size is None else size))

    def size_of(self, stem: str) -> int:
        return max(np.size(self[f"{stem}_min"]), np.size(self[f"{stem}_max"]))

    def names(self, name: str, size: int, letter: str, state_names: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Different names, by default `letter` and a number. None may be among `state_names`."""
        value = self[name] if self.has(name) else [f"{letter}{i}" for i in range(size)]
        names = checks.names(name, [value] if isinstance(value, str) and size == 1 else value, size, different=True)
        if set(names) & set(state_names):
            raise ValueError(f"{name} must differ from state_names, got {list(names)}")
        return names

    def sample_box(self, x_op: np.ndarray, state_names: tuple[str, ...]) -> np.ndarray:
        """(2, states), as deviations. Where it is not given, it ends at the state bounds."""
        n = len(x_op)
        given = self.bounds("sample", n)
        low, high = np.where(np.isfinite(given), given, self.bounds("x", n))
        box = checks.bounds("sample", low, high, n)
        check_within("x_op", x_op, "sample_min and sample_max", np.where(x_op == 0, 0, box), state_names)
        return box - x_op

    def weight(self, name: str, size: int, default: Any = 0) -> np.ndarray:
        """A symmetric, positive semidefinite matrix (size, size), from a number, a diagonal or the whole."""
        array = checks.numbers_in(name, self[name] if self.has(name) else default)
        if array.shape not in ((), (size,), (size, size)):
            raise ValueError(f"{name} must be a number, a diagonal of {size} or {size} × {size}, got {array.shape}")
        if array.ndim < 2:
            array = np.eye(size) * array

        balanced = with_unit_diagonal(array)
        asymmetry = np.abs(balanced - balanced.T)
        if asymmetry.max() > _ASYMMETRY:
            i, j = np.unravel_index(asymmetry.argmax(), array.shape)
            raise ValueError(f"{name} must be symmetric, got {array[i, j]} at [{i}, {j}], {array[j, i]} at [{j}, {i}]")
        if np.linalg.eigvalsh(balanced)[0] < _SEMIDEFINITE:
            least = np.linalg.eigvalsh(array)[0]
            raise ValueError(f"{name} must be positive semidefinite, got the eigenvalue {least:.3g}")
        return (array + array.T) / 2


def with_unit_diagonal(weight: np.ndarray) -> np.ndarray:
    """The weight in units that make its diagonal ±1 or 0, so that the user's units do not decide a check."""
    diagonal = np.abs(weight.diagonal())
    scale = np.sqrt(np.where(diagonal != 0, diagonal, np.abs(weight).max() or 1))
    return weight / scale / scale[:, None]


def check_within(name: str, point: np.ndarray, bounds_name: str, bounds: np.ndarray, labels: Any) -> None:
    """The operating `point`, whose entries have these labels, must lie within the absolute `bounds`, (2, size)."""
    for label, value, (low, high) in zip(labels, point, bounds.T, strict=True):
        if not low <= value <= high:
            raise ValueError(
                f"the operating point must lie within its bounds, but {name} has {value:g} for {label!r}, outside "
                f"{bounds_name}, [{low:g}, {high:g}]: give both in absolute units, not as deviations"
            )
