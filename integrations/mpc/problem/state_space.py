"""The arguments of `LinearMPC` that a state-space system of python-control or SciPy stands for."""

from typing import Any

import numpy as np

from raddt_layer import checks

# A call that has no other options is about the states alone. It leaves the system's C and D aside, whatever they are.
_STATE_FEEDBACK_OPTIONS = {
    *("P", "u_min", "u_max", "x_min", "x_max", "H_x", "H_u", "h", "soft_weight", "du_min", "du_max"),
    *("track", "reference_min", "reference_max", "sample_min", "sample_max", "state_names", "input_names"),
}


def keywords_of(system: Any, sample_time: float | None, options: dict[str, Any]) -> dict[str, Any]:
    """The system's matrices, time and labels, together with the user's `options`. Names among these win."""
    if not all(hasattr(system, name) for name in ("A", "B", "dt")):
        raise TypeError(f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}")
    for name in ("A", "B", "C", "continuous"):
        if name in options:
            raise ValueError(f"{name} comes from the system, but was given too: leave it out, or call LinearMPC itself")

    keywords = {"A": system.A, "B": system.B} | _time(system, sample_time)
    keywords |= _names(system, "state", default="x[0]") | _names(system, "input", default="u[0]")
    tracks_outputs = options.get("reference_max") is not None and options.get("track") is None
    if tracks_outputs or options.keys() - _STATE_FEEDBACK_OPTIONS:
        if np.any(system.D):
            raise ValueError(
                f"the system's D must be 0, since outputs are C x, got {np.asarray(system.D).tolist()}: "
                "drop the outputs that an input reaches at once, and bound them by H_x, H_u and h"
            )
        keywords |= {"C": system.C} | _names(system, "output", default="y[0]")
    return keywords | options


def _time(system: Any, sample_time: float | None) -> dict[str, Any]:
    """Both libraries give a continuous system the `dt` 0 or None, and a discrete one of unknown sample time True."""
    if not system.dt or system.dt is True:
        return {"continuous": not system.dt, "sample_time": sample_time}
    if sample_time is not None and not np.isclose(checks.positive("sample_time", sample_time), system.dt):
        raise ValueError(f"sample_time must be None or the discrete system's {system.dt}, got {sample_time}")
    return {"sample_time": system.dt}


def _names(system: Any, kind: str, default: str) -> dict[str, Any]:
    """The argument for the names of this kind, if the system has labels that are not its library's default."""
    labels = getattr(system, f"{kind}_labels", None)
    return {f"{kind}_names": labels} if labels and labels[0] != default else {}
