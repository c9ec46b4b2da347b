"""What a controller puts around its trees: the LQR guard, the limits of the input, and the trained domain."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..problem import arguments
from ..problem.guard import Guard
from ..problem.model import Model

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Safeguards:
    """All arrays hold values that float32 holds exactly. Bounds are (2, size): low and high."""

    u_bounds: np.ndarray
    domain: np.ndarray
    du_bounds: np.ndarray | None = None
    previous_input: int | None = None  # the first of the states that hold it
    guard_gain: np.ndarray | None = None
    guard_shape: np.ndarray | None = None

    @classmethod
    def around(cls, model: Model, guard: Guard | None, domain: np.ndarray) -> "Safeguards":
        du_bounds, previous = model.du_bounds, None
        if du_bounds is not None:  # previous + du is rounded too, so the limits give way by that much
            previous = model.previous
            du_bounds = _inward(du_bounds + np.array([[1], [-1]]) * rate_error(model, domain))
        gain, shape = (None, None) if guard is None else map(single, guard)
        outward = _inward(domain + np.array([[-1], [1]]) * sum_error(domain))
        return cls(_inward(model.u_bounds), outward, du_bounds, previous, gain, shape)

    @property
    def guard(self) -> Guard | None:
        return None if self.guard_gain is None or self.guard_shape is None else Guard(self.guard_gain, self.guard_shape)

    def limits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest inputs at these states. The bounds win over a rate limit."""
        low, high = x.new_tensor(self.u_bounds)
        if self.du_bounds is None or self.previous_input is None:
            return low.expand(*x.shape[:-1], -1), high.expand(*x.shape[:-1], -1)
        previous, (down, up) = x[..., self.previous_input :][..., : len(low)], x.new_tensor(self.du_bounds)
        return (previous + down).clamp(low, high), (previous + up).clamp(low, high)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """From the trees' values to the inputs."""
        if (guard := self.guard) is not None:
            gain, shape = map(x.new_tensor, guard)
            u = torch.where(Guard(gain, shape).holds(x).unsqueeze(-1), x @ gain.T, u)
        return u.clamp(*self.limits(x))

    def tables(self) -> dict[str, np.ndarray]:
        """As the C has them: float32, with its largest number for no bound."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name: array.clip(-_LARGEST, _LARGEST).astype(np.float32) for name, array in arrays.items()}

    def to_dict(self) -> dict[str, Any]:
        cells = {name: np.array(value, object) for name, value in vars(self).items() if value is not None}
        return {name: np.where(abs(array) == np.inf, None, array).tolist() for name, array in cells.items()}  # type: ignore[call-overload]

    @classmethod
    def from_dict(cls, document: dict[str, Any], n: int, m: int) -> "Safeguards":
        accepted = [field.name for field in fields(cls)]
        if unknown := [key for key in document if key not in accepted]:
            raise ValueError(f"it has the unknown key {unknown[0]!r}; accepted are trees, {', '.join(accepted)}")
        for group in (accepted[:2], accepted[2:4], accepted[4:]):
            missing = [key for key in group if document.get(key) is None]
            if missing and (len(missing) == 1 or group == accepted[:2]):
                raise ValueError(f"it lacks the key {missing[0]!r}")
        found: dict[str, Any] = {}
        for key, size in (("u_bounds", m), ("domain", n), ("du_bounds", m)):
            if (pair := document.get(key)) is not None:
                if not (isinstance(pair, list) and len(pair) == 2):
                    raise ValueError(f"{key} must be [low, high], got {pair!r}")
                found[key] = _inward(arguments.bounds(key, pair[0], pair[1], size))
        arguments.box("domain", found["domain"])
        if "du_bounds" in found:
            found["previous_input"] = arguments.integer("previous_input", document["previous_input"], 0, n - m)
        if document.get("guard_gain") is not None:
            found["guard_gain"] = single(arguments.matrix("guard_gain", document["guard_gain"], m, n))
            found["guard_shape"] = single(arguments.matrix("guard_shape", document["guard_shape"], None, n))
        return cls(**found)


def single(array: np.ndarray) -> np.ndarray:
    """Rounded to float32, with 0 for what is too small for it."""
    return np.where(np.abs(array) < 2.0**-126, 0, array).astype(np.float32).astype(np.float64)


def sum_error(bounds: np.ndarray) -> np.ndarray:
    """The most by which float32 rounds a result that lies within these bounds, twice."""
    return 2.0**-23 * np.abs(bounds).max(axis=0)


def rate_error(model: Model, domain: np.ndarray) -> np.ndarray:
    """(2, inputs): `sum_error` of each side of the rate limits, for a previous input within bounds and domain."""
    assert model.du_bounds is not None
    previous = domain[:, model.previous : model.previous + model.B.shape[1]]
    return np.stack([sum_error((previous + step).clip(*model.u_bounds)) for step in model.du_bounds])


def _inward(bounds: np.ndarray) -> np.ndarray:
    """Rounded to float32 without growing. Equal bounds that it cannot hold go to the nearest."""
    low, high = nearest = bounds.astype(np.float32)
    low = np.where(low < bounds[0], np.nextafter(low, np.float32(np.inf)), low)
    high = np.where(high > bounds[1], np.nextafter(high, np.float32(-np.inf)), high)
    return np.where(low <= high, [low, high], nearest).astype(np.float64)
