"""ControlLaw: any plant, its cost and its controller, as Python functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from raddt_layer import checks

from ..loop.design import LoopDesign, center_of
from ..loop.loop import NO_SAFE_MOVE, Loop
from . import lowering
from .formulation import Problem
from .functions import snapped
from .law_formulation import SAME, LawFormulation
from .plant import signal_names

_ROUNDING = 1e-6  # relative: a log in float32 may pass a bound by this


class ControlLaw(Problem):
    """Any plant, as a Python function, with a controller to imitate, a cost to lower, or both.

    The controller may be a nonlinear MPC from CasADi or do-mpc, or the log of one. At least one of `law`, `log` and
    `cost` must be given. All functions, bounds and logs are in the plant's own, absolute units.

    Args:
        law: `law(x)`, or with references `law(x, r)`, gives the input (inputs,) for one state. It returns None or NaN
            where it fails. Its answer must depend on its arguments alone: a law that remembers earlier calls is
            refused. With do-mpc, set `mpc.x0`, `mpc.u0` and the initial guess in each call, and check
            `mpc.solver_stats["success"]`. It may be None.
        step: `step(x, u)` gives the next state.
        sample_min, sample_max: the initial states of interest. They give the number of states. With a `cost` they are
            each state's scale too, so let them span most of what runs visit.
        u_min, u_max: finite input bounds. They give the number of inputs.
        u_values: in their place, the only inputs that exist, one in each row, such as the positions of switches.
        x_min, x_max: the state bounds that runs must keep.
        cost: `cost(x, u)`, or with references `cost(x, u, r)`, is what one step costs. The plant then need not rest
            anywhere.
        Q, R: without `cost`, the weights on the distances from the operating point. By default each state and input
            counts by its range.
        x_op, u_op: the operating point, by default 0. Without `cost` or `u_values`, the law must hold the plant there.
            A loop whose sensors fail goes back to `u_op`, as far as the bounds allow.
        reference_min, reference_max: the range of the *references* r, which are setpoints or any other parameters of
            law and cost. They need `cost`.
        log: `(states, inputs)`, or `(states, references, inputs)`, of an existing controller, with a row for each
            sample. The rows may come in any order.
        vectorized: whether `step` and `cost` also take arrays whose first axis is the entry and whose second is the
            state, as in `scipy.integrate.solve_ivp`. That is far quicker, and the report then makes many more runs.
        state_names, input_names, reference_names: appear in the report, the plots and the C.

    Attributes:
        state_names: of the *augmented state* [x - x_op, r], on which the method `step` and a controller work.
        input_names: of the inputs.
        n_states, n_inputs: the numbers of those names.

    Note:
        The constructor calls `law` about 50 times, to check it. `distill_mpc` and `check_controller` count those calls
        in their `max_solves`, and ask for no state twice. A failed call never becomes a label.
    """

    def __init__(
        self,
        law: Callable[..., Any] | None,
        step: Callable[[np.ndarray, np.ndarray], Any],
        *,
        sample_min: Any,
        sample_max: Any,
        u_min: Any = None,
        u_max: Any = None,
        x_min: Any = None,
        x_max: Any = None,
        Q: Any = None,
        R: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        cost: Callable[..., Any] | None = None,
        reference_min: Any = None,
        reference_max: Any = None,
        reference_names: Sequence[str] | None = None,
        x_op: Any = None,
        u_op: Any = None,
        u_values: Any = None,
        log: Sequence[Any] | None = None,
        vectorized: bool = False,
    ) -> None:
        self._law = checks.instance("law", law, Callable | None, "a function")
        self._step = checks.instance("step", step, Callable, "a function")
        self._cost = checks.instance("cost", cost, Callable | None, "a function")
        self._vectorized = checks.flag("vectorized", vectorized)
        _check_objective(law, log, cost, Q, R, has_references=reference_min is not None or reference_max is not None)

        values, u_bounds = _inputs(u_min, u_max, u_values)
        n = max(np.size(sample_min), np.size(sample_max))
        m = u_bounds.shape[1]
        names = signal_names("state_names", state_names, n, "x")
        self.input_names = signal_names("input_names", input_names, m, "u")
        reference_box, reference_names = _references(reference_min, reference_max, reference_names, names)
        x_op = checks.vector("x_op", 0 if x_op is None else x_op, n)
        u_op = checks.vector("u_op", 0 if u_op is None else u_op, m)
        plain = LoopDesign.plain(names, self.input_names, u_bounds, None, reference_box)
        self._design = replace(plain, x_op=x_op, y_op=x_op, u_op=u_op, tracked_names=reference_names, u_values=values)
        if center_of(reference_box).any():
            self._design = replace(self._design, default_reference=center_of(reference_box))
        self._log = None if log is None else _logged(log, self._design, checks.bounds("x", x_min, x_max, n))

        model = lowering.blank_model(names, m)
        model = replace(model, u_bounds=u_bounds - u_op, u_values=None if values is None else values - u_op)
        model = lowering.with_state_bounds(model, x_min, x_max, x_op)
        model = lowering.with_sample_box(model, sample_min, sample_max, x_op)
        self._model = lowering.with_parameters(model, reference_box, reference_names)

        # The default costs and the linearisation come from calling the functions, which the formulation does.
        self._formulation.complete(Q, R)
        self._model = self._formulation.model

    def step(self, x: Any, u: Any) -> np.ndarray:
        """The next augmented states, for arrays (..., states) and (..., inputs), as deviations."""
        return np.asarray(self._formulation.step(checks.states(x, self.state_names), u))

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around the law itself. Its `y` is the whole state.

        Where the law fails, the status is 4 and the input is that for a failed sensor.
        """
        if self._law is None:
            raise ValueError("start runs the law, but law is None: start the controller from distill_mpc instead")
        return Loop(
            self._formulation.loop_design,
            law=self._formulation.uncounted_law,
            status_of=lambda x, u: np.where(np.isnan(u[:, 0]), NO_SAFE_MOVE, 0),
            x0=x0,
            u0=u0,
        )

    @cached_property
    def _formulation(self) -> LawFormulation:
        design = replace(self._design, input_names=self.input_names)
        return LawFormulation(self._model, design, self._law, self._step, self._cost, self._log, self._vectorized)


def _check_objective(law: Any, log: Any, cost: Any, Q: Any, R: Any, has_references: bool) -> None:
    """Something must say what a good controller is, and only one thing what a step costs."""
    if law is None and log is None and cost is None:
        raise ValueError(
            "one of law, log and cost must be given, got None for all: a controller is learned from a law, from a log "
            "of one, or by lowering a cost"
        )
    if cost is not None and (Q is not None or R is not None):
        raise ValueError("cost and the weights Q and R both say what a step costs, got both: leave Q and R out")
    if cost is None and has_references:
        raise ValueError(
            "reference_min and reference_max need a cost, got None: give cost(x, u, r), which says what the "
            "references ask for"
        )


def _inputs(u_min: Any, u_max: Any, u_values: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """The allowed values (values, inputs), if the user states them, and the bounds (2, inputs)."""
    if u_values is None:
        return None, checks.range_of("u", u_min, u_max, max(np.size(u_min), np.size(u_max)))
    if u_min is not None or u_max is not None:
        raise ValueError("u_values takes the place of u_min and u_max, got both: leave the bounds out")
    values = checks.matrix("u_values", u_values, None, None)
    if not 2 <= len(values) == len(np.unique(values, axis=0)):
        raise ValueError(f"u_values must have two or more different rows, one for each input, got {values.tolist()}")
    return values, np.stack([values.min(axis=0), values.max(axis=0)])


def _references(low: Any, high: Any, names: Any, state_names: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Their range (2, references), and their names."""
    if low is None and high is None:
        checks.refuse_without("reference_min and reference_max", reference_names=names)
        return np.zeros((2, 0)), ()
    box = checks.range_of("reference", low, high, max(np.size(low), np.size(high)))
    names = signal_names("reference_names", names, box.shape[1], "reference ")
    if set(names) & set(state_names):
        raise ValueError(f"reference_names must differ from state_names, got {list(names)}")
    return box, names


def _logged(log: Any, design: LoopDesign, x_bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The augmented states and the inputs of the user's `log`, as deviations.

    Its states may pass their bounds, as a plant does at times, but not in all rows. Its inputs and references may not.
    """
    parts = {"states": design.state_names, "references": design.tracked_names, "inputs": design.input_names}
    parts = {part: names for part, names in parts.items() if names}
    if not isinstance(log, tuple | list) or len(log) != len(parts):
        found = f"{len(log)} parts" if isinstance(log, tuple | list) else type(log).__name__
        raise ValueError(f"log must be the tuple ({', '.join(parts)}), got {found}")

    arrays = {}
    for (part, names), value in zip(parts.items(), log, strict=True):
        array = checks.floats(f"log's {part}", value).astype(np.float64)
        array = array[:, None] if array.ndim == 1 and len(names) == 1 else array
        checks.shape(f"log's {part}", array.shape, ("rows", len(names)))
        arrays[part] = checks.finite(f"log's {part}", array, names)
    lengths = {part: len(array) for part, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not lengths["states"]:
        raise ValueError(f"log's parts must have equal lengths, with at least one row, got {lengths}")

    for name, column, bounds in zip(parts["states"], arrays["states"].T, x_bounds.T, strict=True):
        if (column != column.clip(*bounds)).all():
            raise ValueError(
                f"log's states must lie within x_min and x_max in some rows, got {column.min():g} to {column.max():g} "
                f"for {name!r}, all outside {bounds.tolist()}: check the units and the order of the columns"
            )
    for part, stem, box in (("inputs", "u", design.u_bounds), ("references", "reference", design.reference_box)):
        array = arrays.get(part, np.zeros((lengths["states"], 0)))
        arrays[part] = array.clip(*box)
        outside = np.abs(array - arrays[part]) > _ROUNDING * np.abs(box).max(axis=0)
        if outside.any():
            row, j = np.argwhere(outside)[0]
            raise ValueError(
                f"log's {part} must lie within their bounds, {stem}_min and {stem}_max, got {array[row, j]:g} for "
                f"{parts[part][j]!r} in row {row}, outside {box[:, j].tolist()}"
            )
    u = arrays["inputs"]
    is_foreign = (np.abs(u - snapped(u, design.u_values)) > SAME * np.ptp(design.u_bounds, axis=0)).any(axis=1)
    if is_foreign.any():
        row = is_foreign.argmax()
        raise ValueError(f"log's inputs must be rows of u_values, got {u[row].tolist()} in row {row}")
    return np.hstack([arrays["states"] - design.x_op, arrays["references"]]), u - design.u_op
