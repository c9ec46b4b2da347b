"""ControlLaw: any plant, its cost and its controller, as Python functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from raddt_layer import checks

from ...loop.design import LoopDesign, center_of, snapped
from ...loop.loop import NO_SAFE_MOVE, Loop
from ..arguments import Arguments
from ..formulation import Problem
from ..model import Constraints, Model
from .formulation import SAME, LawFormulation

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
        stated = Arguments(locals())
        self._law = checks.instance("law", law, Callable | None, "a function")
        self._step = checks.instance("step", step, Callable, "a function")
        self._cost = checks.instance("cost", cost, Callable | None, "a function")
        self._vectorized = checks.flag("vectorized", vectorized)
        _check_objective(stated)
        self._design = _loop_of(stated)
        self.input_names = self._design.input_names
        x_bounds = stated.bounds("x", len(self._design.x_op))
        self._log = None if log is None else _logged(log, self._design, x_bounds)
        self._model = _blank_model(self._design, x_bounds, stated)

        # The default costs and the linearisation come from calling the functions, which the formulation does.
        self._formulation.complete(stated)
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

        def status_of(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(u[:, 0]), NO_SAFE_MOVE, 0)

        return Loop(self._formulation.loop_design, self._formulation.uncounted_law, status_of, x0, u0)

    @cached_property
    def _formulation(self) -> LawFormulation:
        design = replace(self._design, input_names=self.input_names)
        return LawFormulation(self._model, design, self._law, self._step, self._cost, self._log, self._vectorized)


def _check_objective(stated: Arguments) -> None:
    """Something must say what a good controller is, and only one thing what a step costs."""
    if not stated.has("law", "log", "cost"):
        raise ValueError(
            "one of law, log and cost must be given, got None for all: a controller is learned from a law, from a log "
            "of one, or by lowering a cost"
        )
    if stated.has("cost") and stated.has("Q", "R"):
        raise ValueError("cost and the weights Q and R both say what a step costs, got both: leave Q and R out")
    if stated.has("reference_min", "reference_max") and not stated.has("cost"):
        raise ValueError(
            "reference_min and reference_max need a cost, got None: give cost(x, u, r), which says what the "
            "references ask for"
        )


def _loop_of(stated: Arguments) -> LoopDesign:
    u_values = _finite_set(stated) if stated.has("u_values") else None
    u_bounds = stated.box("u") if u_values is None else np.stack([u_values.min(axis=0), u_values.max(axis=0)])
    n, m = stated.size_of("sample"), u_bounds.shape[1]
    state_names, x_op = stated.names("state_names", n, "x"), stated.point("x_op", n)
    has_references = stated.has("reference_min", "reference_max")
    if not has_references:
        stated.refuse_without("reference_min and reference_max", "reference_names")
    box = stated.box("reference") if has_references else np.zeros((2, 0))
    return replace(
        LoopDesign.plain(state_names, stated.names("input_names", m, "u"), u_bounds, None, box),
        tracked_names=stated.names("reference_names", box.shape[1], "reference ", state_names),
        x_op=x_op,
        y_op=x_op,
        u_op=stated.point("u_op", m),
        u_values=u_values,
        default_reference=center_of(box) if center_of(box).any() else None,
    )


def _finite_set(stated: Arguments) -> np.ndarray:
    if stated.has("u_min", "u_max"):
        raise ValueError("u_values takes the place of u_min and u_max, got both: leave the bounds out")
    values = stated.matrix("u_values", None, None)
    if not 2 <= len(values) == len(np.unique(values, axis=0)):
        raise ValueError(f"u_values must have two or more different rows, one for each input, got {values.tolist()}")
    return values


def _blank_model(design: LoopDesign, x_bounds: np.ndarray, stated: Arguments) -> Model:
    """It has no dynamics and no costs, and only the user's functions make sense of its references."""
    names = (*design.state_names, *design.tracked_names)
    n, size = len(design.x_op), len(names)
    rows = Constraints.on_states(np.eye(n, size), len(design.u_op), x_bounds - design.x_op, list(design.state_names))
    box = np.hstack([stated.sample_box(design.x_op, design.state_names), design.reference_box])
    model = Model.blank(names, design.u_bounds - design.u_op, rows, box)
    u_values = None if design.u_values is None else design.u_values - design.u_op
    return replace(model, u_values=u_values, steady=np.eye(size, size - n, -n))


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
