"""The formulation of a `LinearMPC`, whose exact controller is a quadratic program."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...loop.design import LoopDesign
from ..formulation import Budget, Formulation, uniform
from ..guard import Frame, Guard, frame_of
from ..lqr import spectral_radius
from ..model import Model
from ..plant import Plant
from ..qp import Labels, Program
from .loop_design import design_loop

_RECOVERY = 1e3  # the cost of passing a bound by its scale, over that of a corner of the sample box
_PROBES = 200  # states at which the size of the moves is looked at


class LinearFormulation(Formulation):
    budget = Budget(labels=60_000, runs=10_000, exact_runs=1000, steps=2000)
    plant: Plant

    def __init__(self, model: Model, plant: Plant, horizon: int, soft_weight: float | None) -> None:
        super().__init__(model, plant.input_names)
        self.plant, self.horizon, self.soft_weight = plant, horizon, soft_weight
        self.has_hard_bounds = soft_weight is None and len(model.rows.names) > 0

    def step(self, x: Any, u: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x @ x.new_tensor(self.model.A.T) + u @ x.new_tensor(self.model.B.T)
        return x @ self.model.A.T + u @ self.model.B.T

    @cached_property
    def program(self) -> Program:
        """The MPC as the user stated it."""
        return Program(self.model, self.horizon, self.soft_weight)

    @cached_property
    def _recovery(self) -> Program:
        """The MPC that may pass its state bounds, at so high a price that it does so as little as it can."""
        state_weights = self.model.terminal.diagonal() + self.model.stage.diagonal()[: self.n_states]
        corner_cost = state_weights @ self.half_width**2 or 1
        return Program(self.model, self.horizon, peak_weights=_RECOVERY * corner_cost / self.scales**2)

    def solve(self, x: np.ndarray, laws: bool = False, recover: bool = False) -> Labels:
        labels = self.program.solve(x, laws)
        if recover and self.soft_weight is None and (unsolved := ~labels.solved).any():  # soft bounds need no recovery
            recovered = self._recovery.solve(x[unsolved], laws)
            labels.u[unsolved] = recovered.u
            if labels.law is not None:
                labels.law[unsolved] = recovered.law
        return labels

    def largest_moves(self) -> np.ndarray:
        """The LQR's, or the MPC's at some states if those are larger, since state bounds may call for more."""
        probes = uniform(self.model.sample_box, _PROBES, np.random.default_rng(0))
        of_mpc = np.nan_to_num(np.abs(self.solve(probes).u)).max(axis=0)
        of_lqr = np.abs(self.model.lqr) @ self.half_width
        return np.maximum(of_lqr, of_mpc)

    def guard(self, rng: np.random.Generator) -> Guard | None:
        """Where no constraint is active the MPC is a linear law: the LQR, unless P was given."""
        model = self.model
        gain = self.program.gain
        closed_loop = (model.A + model.B @ gain)[: model.n_errors, : model.n_errors]
        radius = spectral_radius(closed_loop)
        if radius >= 1:
            raise ValueError(
                f"P and horizon must let the MPC stabilise the plant, got the spectral radius {radius:.4g}: "
                "leave P out, or lengthen the horizon or the control horizon"
            )
        return self.frame.largest_guard(gain)

    @cached_property
    def frame(self) -> Frame:
        return frame_of(self.model, self.program.gain, self.plant.tracked)

    def settled(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """Anywhere in the guard, since for a linear plant the cost from there on is known exactly.

        Outside the guard's core a constraint may still be passed, so there a run must come close to its rest.
        """
        if guard is None:
            return super().settled(x, guard)
        arrived = guard.holds(x)
        beyond_core = arrived & ~self.frame.in_core(x)
        arrived[beyond_core] = super().settled(x[beyond_core], guard)
        return np.asarray(arrived)

    @cached_property
    def loop_design(self) -> LoopDesign:  # type: ignore[override]
        scaled = self.with_finite_box
        return design_loop(scaled.model, self.plant, scaled.input_range / 2)

    @property
    def with_finite_box(self) -> "LinearFormulation":
        """The loop takes its scales from the sample box, which a problem that is never distilled need not state.

        A missing bound is put as far out as costs the same as the dearest of those that are given.
        """
        box = self.model.sample_box
        is_given = np.isfinite(box)
        if is_given.all():
            return self
        unit = self.model.units.state
        size = unit * ((np.abs(box) / unit).max(where=is_given, initial=0) or 1)
        model = replace(self.model, sample_box=np.where(is_given, box, [-size, size]))
        return LinearFormulation(model, self.plant, self.horizon, self.soft_weight)
