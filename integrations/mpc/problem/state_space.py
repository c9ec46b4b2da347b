"""A plant from a state-space system of python-control or SciPy."""

from typing import Any

import numpy as np
from scipy.linalg import expm

from raddt_layer import checks

from . import arguments


def discrete_plant(system: Any, sample_time: float | None) -> tuple[np.ndarray, np.ndarray]:
    """A and B in discrete time."""
    if not all(hasattr(system, name) for name in ("A", "B", "dt")):
        raise TypeError(f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}")
    A, B = arguments.plant(system.A, system.B)

    # Both libraries give a continuous system the `dt` 0 or None, and a discrete one of unknown sample time True.
    if not system.dt:
        if sample_time is None:
            raise ValueError("sample_time must be given for a continuous system, got None")
        return zero_order_hold(A, B, checks.positive("sample_time", sample_time))
    if sample_time is not None and system.dt is not True and not np.isclose(sample_time, system.dt):
        raise ValueError(f"sample_time must be None or the discrete system's {system.dt}, got {sample_time}")
    return A, B


def zero_order_hold(A: np.ndarray, B: np.ndarray, sample_time: float) -> tuple[np.ndarray, np.ndarray]:
    """A and B of the plant dx/dt = A x + B u from one sample to the next, if u is held in between."""
    n, m = B.shape
    with_constant_input = np.block([[A, B], [np.zeros((m, n + m))]])  # the derivative of [x, u]
    transition = expm(with_constant_input * sample_time)
    return transition[:n, :n], transition[:n, n:]


def given_names(system: Any) -> dict[str, list[str]]:
    """The arguments `state_names` and `input_names`, where the system has labels that are not its library's default."""
    names = {}
    for kind, default in (("state", "x[0]"), ("input", "u[0]")):
        labels = getattr(system, f"{kind}_labels", None)
        if labels and labels[0] != default:
            names[f"{kind}_names"] = labels
    return names
