"""How to open the controllers and problems that earlier releases stored."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raddt_layer import HardObliqueTree, topology
from raddt_layer.storage import JsonObject

from .loop.design import LoopDesign
from .loop.estimator import plain_innovations
from .problem.model import Constraints, Model
from .problem.plant import Plant

FORMER_NAMES = {"Rows": Constraints}


def controller_document(document: dict[str, Any], _version: int) -> dict[str, Any]:
    """A controller's JSON of version 1 or 2, in the current one.

    Version 2 only added keys. Version 3 added the estimator's `scale` and `innovations`, which are made here from the
    domain. Where the readings gave the state at once, `transition` was 0: such a loop has no model, and gets neither.
    """
    stored = JsonObject("the controller", document)
    if not stored.has("loop"):
        return document
    loop = JsonObject("the loop", stored["loop"])
    if not loop.has("estimator"):
        return document
    estimator = JsonObject("the estimator", loop["estimator"]).check_keys(["sensors", "gain", "transition"])
    n_plant = len(loop.names("state_names"))
    half_width = np.ptp(stored.numbers("domain", (2, "states")), axis=0) / 2
    if not estimator.numbers("transition").any() or len(half_width) < n_plant:  # the reader refuses the latter
        return document

    sensors = estimator.numbers("sensors", ("sensors", n_plant))
    n_estimated = len(estimator.entries("gain")) - n_plant
    first_reference = len(half_width) - len(loop.names("tracked_names"))
    scale = np.append(half_width[:n_plant], half_width[first_reference - n_estimated : first_reference])
    scale[scale == 0] = 1
    added = {"scale": scale.tolist(), "innovations": plain_innovations(sensors, scale).tolist()}
    return document | {"loop": loop.values | {"estimator": estimator.values | added}}


def problem_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled problem. 0.1.0 stored what is derived from them too, but no plant."""
    derived = {"_formulation", "_half_width", "_input_range", "_scales", "_program", "_can_tighten", "_rest"}
    state = {name: value for name, value in state.items() if name not in derived}
    if "horizon" in state and "_plant" not in state:  # a LinearMPC
        state["_plant"] = _plant_of(state["_model"], state["input_names"])
    if "_law" in state and "_design" not in state:  # up to 0.2.0, a ControlLaw had only a law and a step, in deviations
        model = state["_model"]
        design = LoopDesign.plain(model.state_names, state["input_names"], model.u_bounds, None, np.zeros((2, 0)))
        state |= {"_design": design, "_cost": None, "_log": None, "_vectorized": False}
    return state


def _plant_of(model: Model, input_names: tuple[str, ...]) -> Plant:
    """All its states are measured. Its tracked outputs are the shortest that meet each reference at rest."""
    n = model.n_plant_states
    tracked = np.linalg.pinv(model.steady[:n])
    return replace(
        Plant.bare(model.A[:n, :n], model.B[:n], model.state_names[:n], input_names),
        tracked=tracked,
        tracked_names=tuple(f"output {i}" for i in range(len(tracked))),
        reference_box=model.sample_box[:, model.n_errors :],
        has_previous_input=model.has_previous_input,
    )


def report_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled report. That of 0.1.0 has no scenarios, and takes the class's other defaults."""
    return {"scenarios": {}} | state


def add_value_units(state_dict: dict[str, Any], prefix: str, n_values: int) -> None:
    """Up to 0.2.0, the layers of a `TrainableController` gave their values in the problem's own units."""
    stored = state_dict.get(f"{prefix}trees.0.split_threshold")
    if stored is not None and f"{prefix}value_scale" not in state_dict:
        state_dict[f"{prefix}value_center"] = stored.new_zeros(n_values)
        state_dict[f"{prefix}value_scale"] = stored.new_ones(n_values)


class _Copies(nn.Module):
    """A parametrisation: from one row for each leaf to one for each of its copies in the complete tree."""

    def __init__(self, source: np.ndarray) -> None:
        super().__init__()
        self.source = source.tolist()

    def forward(self, rows: Tensor) -> Tensor:
        return rows[self.source]


def pad_as_stored(layer: HardObliqueTree, state_dict: dict[str, Any], prefix: str) -> None:
    """Up to 0.2.0, a `TrainableController` padded its trees with copies of their leaves, which shared their parameters.

    The layer takes the stored parameters as they are, for an optimiser that was stored with them, but drops the copies.
    """
    if f"{prefix}parametrizations.leaf_bias.original" not in state_dict:
        return
    if not parametrize.is_parametrized(layer):
        source = np.arange(layer.n_leaves).repeat(2 ** (layer.depth - topology.leaf_depths(layer.nodes.children)))
        for name in ("leaf_bias", "leaf_weight"):
            parametrize.register_parametrization(layer, name, _Copies(source), unsafe=True)
    copies: Any = layer.get_submodule("parametrizations.leaf_bias.0")
    state_dict.setdefault(f"{prefix}leaf_kept", torch.from_numpy(np.diff(copies.source, prepend=-1) > 0))
