"""ControlLaw: any controller and any plant, as Python functions."""

import reprlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from . import arguments, lowering
from .formulation import Problem
from .law_formulation import LawFormulation, returned_vector
from .loop import NO_SAFE_MOVE, Loop


class ControlLaw(Problem):
    """A controller to imitate, such as a nonlinear MPC from CasADi or do-mpc, and the plant that it steers.

    States and inputs are deviations from the operating point: `law` must hold the plant at x = 0.

    Args:
        law: from one state (states,) to its input (inputs,). It returns None or NaN where it fails. Its answer must
            depend on the state alone: a law that remembers earlier calls is refused. With do-mpc, set `mpc.x0`,
            `mpc.u0` and the initial guess in each call, and check `mpc.solver_stats["success"]`.
        step: from one state and one input to the next state.
        sample_min, sample_max: the initial states of interest. They give the number of states.
        u_min, u_max: finite input bounds. They give the number of inputs.
        x_min, x_max: the state bounds that runs are checked against.
        Q, R: the weights by which runs are costed. By default each state and input counts by its range.
        state_names, input_names: appear in the report, the plots and the C.

    Note:
        At `effort=1`, `distill_mpc` calls `law` some 10,000 to 20,000 times. A failed call never becomes a label. The
        report runs the controller 3,000 times, which calls only `step`. It runs `law` beside those runs that fail, and
        beside as many others as it takes to know the cost.
    """

    def __init__(
        self,
        law: Callable[[np.ndarray], Any],
        step: Callable[[np.ndarray, np.ndarray], Any],
        *,
        sample_min: Any,
        sample_max: Any,
        u_min: Any,
        u_max: Any,
        x_min: Any = None,
        x_max: Any = None,
        Q: Any = None,
        R: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
    ) -> None:
        for name, function in (("law", law), ("step", step)):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {reprlib.repr(function)}")
        self._law = law
        self._step = step
        n = max(np.size(sample_min), np.size(sample_max))
        m = max(np.size(u_min), np.size(u_max))
        self.input_names = arguments.names("input_names", input_names, m, "u")

        model = lowering.blank_model(arguments.names("state_names", state_names, n, "x"), m)
        model = lowering.with_input_bounds(model, u_min, u_max)
        arguments.box("u", model.u_bounds)
        model = lowering.with_state_bounds(model, x_min, x_max)
        self._model = lowering.with_sample_box(model, sample_min, sample_max)

        # The default costs and the linearisation come from calling the two functions, which the formulation does.
        formulation = self._formulation
        formulation.check_distillable()
        Q = arguments.weight("Q", formulation.half_width**-2 if Q is None else Q, n)
        R = arguments.weight("R", formulation.input_range**-2 if R is None else R, m)
        formulation.check_law_is_memoryless()
        formulation.check_law_holds_equilibrium()
        formulation.linearise(Q, R)
        self._model = formulation.model

    def step(self, x: Any, u: Any) -> np.ndarray:
        """The plant's next states, for arrays (..., states) and (..., inputs)."""
        states = arguments.states(x, self.state_names)
        moves = np.reshape(u, (-1, self.n_inputs))
        next_states = [
            returned_vector("step", self._step(state.copy(), move.copy()), self.n_states)
            for state, move in zip(states.reshape(-1, self.n_states), moves, strict=True)
        ]
        return np.reshape(next_states, states.shape)

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around the law itself. Its `y` is the whole state.

        Where the law fails, the status is 4 and the input is that for a failed sensor.
        """
        solve = self._formulation.expert()
        return Loop(
            self._formulation.loop_design,
            law=lambda x: solve(x, False).u,
            status_of=lambda x, u: np.where(np.isnan(u[:, 0]), NO_SAFE_MOVE, 0),
            x0=x0,
            u0=u0,
        )

    @cached_property
    def _formulation(self) -> LawFormulation:
        return LawFormulation(self._model, self.input_names, self.step, self._law)
