"""The formulation of a `LinearMPC`, whose exact controller is a quadratic program."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .formulation import Budget, Expert, Formulation, Step, uniform
from .frame import Frame, frame_of
from .guard import Guard
from .loop import NO_SAFE_MOVE, Loop
from .loop_design import LoopDesign, design_loop
from .model import Model
from .plant import Plant
from .qp import Labels, Program
from .units import spectral_radius

_RECOVERY = 1e3  # the cost of passing a bound by its scale, over that of a corner of the sample box
_PROBES = 200  # states at which the size of the moves is looked at


class LinearFormulation(Formulation):
    budget = Budget(labels=60_000, runs=10_000, exact_runs=1000, steps=2000)

    plant: Plant

    def __init__(self, model: Model, plant: Plant, step: Step, horizon: int, soft_weight: float | None) -> None:
        super().__init__(model, plant.input_names, step)
        self.plant = plant
        self.horizon = horizon
        self.soft_weight = soft_weight
        self.can_tighten = soft_weight is None and len(model.rows.names) > 0

    @cached_property
    def program(self) -> Program:
        """The MPC as the user stated it."""
        return Program(self.model, self.horizon, self.soft_weight)

    def hard_program(self) -> Program:
        return Program(self.model, self.horizon)

    def expert(self, tightening: float = 0.0, recover: bool = False) -> Expert:
        rows = self.model.rows
        inward = np.sign(rows.bounds) * [1, -1]  # 1 where a bound gets tighter by growing in size
        model = replace(self.model, rows=rows._replace(bounds=rows.bounds * (1 + inward * tightening)))
        program = Program(model, self.horizon, self.soft_weight)
        if not recover or self.soft_weight is not None:  # soft bounds need no recovery
            return program.solve
        return _with_fallback(program, Program(model, self.horizon, peak_weights=self._recovery_weights()))

    def largest_moves(self) -> np.ndarray:
        """The LQR's, or the MPC's at some states if those are larger, since state bounds may call for more."""
        probes = uniform(self.model.sample_box, _PROBES, np.random.default_rng(0))
        of_mpc = np.nan_to_num(np.abs(self.program.solve(probes).u)).max(axis=0)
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
    def loop_design(self) -> LoopDesign:
        scaled = self._with_finite_box
        return design_loop(scaled.model, self.plant, scaled.input_range / 2)

    def start(self, x0: Any, u0: Any) -> Loop:
        """The loop around exact MPC, which recovers where it is not feasible."""
        solve = self._with_finite_box.expert(recover=True)
        return Loop(
            self.loop_design,
            law=lambda x: solve(x, False).u,
            status_of=lambda x, u: np.where(self.program.solve(x).solved, 0, NO_SAFE_MOVE),
            x0=x0,
            u0=u0,
        )

    @property
    def _with_finite_box(self) -> "LinearFormulation":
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
        return LinearFormulation(model, self.plant, self.step, self.horizon, self.soft_weight)

    def _recovery_weights(self) -> np.ndarray:
        """(constraints,): costs of squared violations, so high that keeping close to the bounds comes first."""
        state_weights = self.model.terminal.diagonal() + self.model.stage.diagonal()[: self.n_states]
        corner_cost = state_weights @ self.half_width**2 or 1
        return _RECOVERY * corner_cost / self.scales**2


def _with_fallback(program: Program, fallback: Program) -> Expert:
    """The expert that asks `fallback` at the states where `program` has no solution."""

    def solve(x: np.ndarray, laws: bool) -> Labels:
        labels = program.solve(x, laws)
        unsolved = ~labels.solved
        recovered = fallback.solve(x[unsolved], laws)
        labels.u[unsolved] = recovered.u
        if labels.law is not None:
            labels.law[unsolved] = recovered.law
        return labels

    return solve
