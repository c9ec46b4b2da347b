"""The two torch modules that users hold: a finished controller, and the same law with gradients.

Each leads to the other. Both only wrap a `Law`, and leave the work to the other modules of this folder.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree, checks, storage
from raddt_layer.frozen.tree import with_scaled_values
from raddt_layer.layer.state.parameters import allow_features

from .. import migrations
from ..loop.design import LoopDesign
from ..loop.loop import Loop
from ..problem.formulation import uniform
from . import c_code, display, document
from .law import Law
from .safeguards import Safeguards, round_to_float32

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHA = 100.0  # the splits' sharpness in train(): high, so that the soft law stays near the one that was checked
_PROBES = 1000  # states of the domain, at which a law shows the inputs that it uses
_NO_BOUND = 1000  # bounds that are so many times wider than what the law uses stand for none, as 1e6 often does
_CONSTANT = 1e-4  # of its spread in the domain: a state that varies less among the visited ones gives no scale


class PiecewiseAffineController(nn.Module):
    """From states (..., states) to inputs (..., inputs): trees with linear leaves, each of which gives some inputs.

    Get one from `distill_mpc` or `load`. To run a plant from its sensors, use `start`, or `to_c` for a chip.

    Called as `controller(x)`, it is a law without memory on the augmented state (see `LinearMPC`), in deviations from
    the operating point. Near the equilibrium the LQR takes the trees' place. The result is clipped to the rate limits
    and the bounds, and then corrected by the shield if there is one. If the inputs come from a finite set, the trees
    give a score for each member instead, and the first best one is played. It takes and gives tensors or arrays, in
    float32 or float64. A state that is not finite gives NaN. No gradient passes: see `trainable`.

    Attributes:
        trees: the `FrozenTree`s, whose outputs, joined, are the inputs before guard and clipping, or the scores. Their
            numbers are those of the C.
    """

    def __init__(self, trees: Sequence[FrozenTree], safeguards: Safeguards, loop: LoopDesign | None = None) -> None:
        super().__init__()
        self.trees = tuple(_with_float32_numbers(tree) for tree in trees)
        n_values = sum(tree.n_outputs for tree in self.trees)
        if n_values != safeguards.n_values:
            raise ValueError(f"trees must have {safeguards.n_values} outputs in all, got {n_values}")
        if safeguards.u_values is not None and (loop is None or loop.u_values is None):
            raise ValueError("a controller with u_values needs a loop that has them too, which names its inputs")
        self._safeguards = safeguards
        self._loop = loop

    def forward(self, x: Any) -> Any:
        law = law_of(self)
        u = law(checks.states(x, law.state_names))
        if isinstance(x, Tensor):
            dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
            return torch.from_numpy(u).to(x.device, dtype)
        return u.astype(np.float32) if getattr(x, "dtype", None) == np.float32 else u

    @property
    def state_names(self) -> tuple[str, ...]:
        """Of the augmented state, which `controller(x)` and the C's `NAME_predict` take."""
        return law_of(self).state_names

    @property
    def input_names(self) -> tuple[str, ...]:
        """Of what `controller(x)` and a loop's `step` give."""
        return law_of(self).input_names

    @property
    def domain(self) -> np.ndarray:
        """(2, states): the lowest and highest states that it was trained for. Outside, the C returns the status 3."""
        return self._safeguards.domain.copy()

    @property
    def nbytes(self) -> int:
        """The size of all the tables in `to_c`'s file: those of the trees, the guard, the shield and the loop."""
        return law_of(self).nbytes

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """A loop whose `step(y, reference, measured)` gives each sample's input, all in the plant's own units.

        Each call gives a loop of its own, and leaves the controller as it is.

        Args:
            x0: the plant's state, by default that of the operating point.
            u0: the input under which the plant rests, by default that of the operating point. If it is given, an
                offset-free loop takes over with no jolt: its first step finds the state and the disturbances that
                explain this rest. Leave it out for a plant that is moving through `x0`.
        """
        law = law_of(self)
        return Loop(law.loop_design, law.__call__, law.safeguards.status, x0, u0)

    def trainable(self, states: Any = None) -> "TrainableController":
        """The same law on `HardObliqueTree`s, through which gradients pass. Its `freeze()` leads back.

        Args:
            states: (..., states), augmented states that runs visit. The layers standardise by their mean and spread,
                and without them by those of the domain.
        """
        return TrainableController(self, states)

    def to_c(self, name: str, *, dtype: Any = "float", x: Any = None, check_precision: bool = True) -> str:
        """One C99 file, in which every public identifier starts with `name`. It uses no heap and no global state.

        The loop of `start` is the type `NAME_loop`, with `NAME_init(&loop)` or `NAME_init_at(&loop, x0, u0)`, and
        `int NAME_step(&loop, y, reference, measured, u)`. That returns the statuses of `Loop.status`.

        `int NAME_predict(const float *x, float *u)` is the law alone, as `controller(x)`. It returns 0 on success. It
        returns 1 for a state that is not finite and 2 for an overflow, and u is then the allowed input nearest to 0. It
        returns 3 for a state outside `domain`, where u is the law's, and 4 for one outside the shield's set. In every
        case u is within its bounds, or a member of its finite set, and a shield corrects it at any finite state.

        Compiled with `-DNAME_SELF_TEST`, it also has `NAME_self_test()`, which counts the test vectors that fail.

        Args:
            name: a C identifier.
            dtype: "float", or "int16" for a chip with no FPU. That gives the law alone, as
                `int NAME_predict(const int16_t *x, int16_t *u)`, with signals as in `raddt_layer.export.to_c`. The
                status 1 then says that a state saturated, and 2 that a value of the trees did. A controller with a
                shield or an estimator is refused, and the report's proofs do not cover integers.
            x: (..., states), augmented states that runs visit. "int16" needs them, for its scales and its error.
            check_precision: False accepts an error on `x` for which "int16" would be refused.
        """
        return c_code.file("c", law_of(self), name, dtype, x, check_precision)

    def to_c_header(self, name: str, *, dtype: Any = "float", x: Any = None) -> str:
        """The header for `to_c`'s file, with the sizes of its arrays as `NAME_N_STATES`, `NAME_N_SENSORS` and so on.

        Pass the same `dtype` and `x` as to `to_c`. For "int16" it has `NAME_X_SCALES`, `NAME_U_OFFSETS` and so on.
        """
        return c_code.file("h", law_of(self), name, dtype, x)

    def to_rules(self, digits: int = 4) -> str:
        """The whole law as text, with its numbers rounded to `digits` significant digits."""
        return display.rules(law_of(self), digits)

    def plot_regions(
        self, states: Sequence[int | str] = (0, 1), input: int | str = 0, *, at: Any = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw one input over two states, with the leaves' borders and the guard.

        Args:
            states: two entries of the augmented state, by name or index. The axes are in deviations.
            input: the input to draw, by name or index.
            at: an augmented state that gives the values of the other entries, by default 0, or the middle of the
                domain where that does not hold 0.
            ax: the matplotlib axes to draw on, by default those of a new figure.
        """
        return display.regions(law_of(self), states, input, at, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the controller and its loop as JSON. An existing file is replaced whole or not at all."""
        storage.write_json(path, self._to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PiecewiseAffineController":
        """Read a file written by `save`. Raises ValueError, with the cause, if it is damaged or of a newer format."""
        return storage.load(path, "a controller", cls._from_dict)

    def get_extra_state(self) -> Tensor:
        """`state_dict` holds the JSON, as bytes."""
        text = json.dumps(self._to_dict())
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        stored = json.loads(state.numpy(force=True).tobytes())
        self.trees, self._safeguards, self._loop = law_of(self._from_dict(stored))

    def extra_repr(self) -> str:
        is_scoring = self._safeguards.u_values is not None
        names = [f"scores {i}" if is_scoring else ", ".join(t.output_names or ()) for i, t in enumerate(self.trees)]
        leaves = {name: tree.n_leaves for name, tree in zip(names, self.trees, strict=True)}
        return f"states={list(self.state_names)}, leaves={leaves}, nbytes={self.nbytes}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_dict, (self._to_dict(),)

    def _to_dict(self) -> dict[str, Any]:
        return document.encode(law_of(self))

    @classmethod
    def _from_dict(cls, stored: Any) -> "PiecewiseAffineController":
        """Stored pickles call this by its name."""
        return cls(*document.decode(stored))


class TrainableController(nn.Module):
    """What `PiecewiseAffineController.trainable()` returns: the same law, for tensors.

    It starts in `eval()`, where the law is exact and gradients reach the states and the leaves. In `train()` the splits
    are soft, and learn too. Guard and limits stay as they are. It is in float64, unless its device has none.

    Its layers work in units of their own, so that one learning rate suits any problem: about 0.01 with Adam. The states
    are standardised, and an output of ±1 is an input's bound. A state that none of a tree's splits reads, or none of
    its leaves, stays unread there. If the inputs come from a finite set, only `values` has a gradient.

    Attributes:
        trees: a `HardObliqueTree` for each of the controller's trees.
        value_center, value_scale: (values,). `values` is the layers' joined outputs times the scale, plus the centre.
    """

    value_center: Tensor
    value_scale: Tensor

    def __init__(self, controller: PiecewiseAffineController, states: Any = None) -> None:
        super().__init__()
        self._original = law_of(controller)
        center, scale = _value_units(self._original)
        state_units = _state_units(self._original, states)
        trees = _rescaled(controller.trees, -center / scale, 1 / scale)
        self.trees: Any = nn.ModuleList(_layer_of(tree, *state_units) for tree in trees)
        self.register_buffer("value_center", torch.tensor(center, dtype=torch.float64))
        self.register_buffer("value_scale", torch.tensor(scale, dtype=torch.float64))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self._original.safeguards(x, self.values(x))

    def values(self, x: Tensor) -> Tensor:
        """(..., values): the trees' joined outputs at the states (..., states), before guard, clipping and shield.

        They are inputs in the problem's units, or for a finite set the scores of its members.
        """
        outputs = [tree(x) for tree in self.trees]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return torch.addcmul(self.value_center, joined, self.value_scale).to(x.dtype)

    def freeze(self) -> PiecewiseAffineController:
        """The tuned law, with trees of the shapes that they had."""
        trees = [
            layer.freeze().replace(feature_names=tree.feature_names, output_names=tree.output_names)
            for layer, tree in zip(self.trees, self._original.trees, strict=True)
        ]
        center, scale = (checks.floats(name, getattr(self, name)) for name in ("value_center", "value_scale"))
        return PiecewiseAffineController(*self._original._replace(trees=tuple(_rescaled(trees, center, scale))))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        migrations.add_value_units(state_dict, prefix, len(self.value_scale))
        for index, layer in enumerate(self.trees):
            migrations.pad_as_stored(layer, state_dict, f"{prefix}trees.{index}.")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's hook for `to`. A device that refuses float64, as Apple's MPS does, gets the law in float32."""
        try:
            fn(torch.zeros(1, dtype=torch.float64))
        except TypeError:
            self.float()
        return super()._apply(fn, recurse)

    def __reduce__(self) -> tuple[Any, ...]:
        """As the controller's file and the tensors, so that a pickle names no internal class."""
        controller = PiecewiseAffineController(*self._original)
        state = {"tensors": self.state_dict(keep_vars=True), "training": self.training}
        return type(self), (controller,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The stored parameters themselves are taken, so that an optimiser that was saved with them still has them."""
        learns = {name: tensor.requires_grad for name, tensor in state["tensors"].items()}
        self.load_state_dict(state["tensors"], assign=True)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(learns[name])
        self.to(next(self.parameters()).device)  # for the buffers that are not stored
        self.train(state["training"])


def law_of(controller: PiecewiseAffineController) -> Law:
    """The controller's plain data. Nothing is copied."""
    return Law(controller.trees, controller._safeguards, controller._loop)


def _state_units(law: Law, states: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each state's centre and spread, (states,)."""
    low, high = law.safeguards.domain
    spread = np.where(high > low, (high - low) / 4, np.where(low == 0, 1, np.abs(low)))
    if states is None:
        return (low + high) / 2, spread
    visited = checks.states(states, law.state_names).reshape(-1, len(low))
    visited = visited[np.isfinite(visited).all(axis=1)]
    if len(visited) == 0:
        raise ValueError("states must hold at least one finite state, got none")
    own_spread = visited.std(axis=0)
    return visited.mean(axis=0), np.where(own_spread > _CONSTANT * spread, own_spread, spread)


def _value_units(law: Law) -> tuple[np.ndarray, np.ndarray]:
    """Each value's middle and half-range, (values,): those of its input's bounds, or else of what the law uses."""
    safeguards = law.safeguards
    if safeguards.u_values is not None:
        return np.zeros(safeguards.n_values), np.ones(safeguards.n_values)
    probes = uniform(safeguards.domain, _PROBES, np.random.default_rng(0))
    u = law.values(probes).clip(*safeguards.u_bounds)
    used = np.stack([u.min(axis=0), u.max(axis=0)])
    width, used_width = np.ptp(safeguards.u_bounds, axis=0), np.ptp(used, axis=0)
    is_bounded = np.isfinite(width) & ((width <= _NO_BOUND * used_width) | (used_width == 0))
    low, high = np.where(is_bounded, safeguards.u_bounds, used)
    return (low + high) / 2, np.where(high > low, (high - low) / 2, 1)


def _layer_of(tree: FrozenTree, center: np.ndarray, spread: np.ndarray) -> HardObliqueTree:
    """A state that no split reads stays out of the splits, and likewise for the leaves, so the tables do not grow."""
    layer = HardObliqueTree.from_frozen(tree, _ALPHA, torch.float64, x=np.stack([center - spread, center + spread]))
    for name in "split_weight", "leaf_weight":
        rows = getattr(tree, name).reshape(-1, tree.n_features)
        is_read = rows.any(axis=0)
        if len(rows) and not is_read.all():
            allow_features(layer, name, is_read)
    return layer


def _rescaled(trees: Sequence[FrozenTree], center: np.ndarray, scale: np.ndarray) -> list[FrozenTree]:
    """The trees whose values are `center + scale * values`."""
    ends = np.cumsum([tree.n_outputs for tree in trees])[:-1]
    return list(map(with_scaled_values, trees, np.split(scale, ends), np.split(center, ends)))


def _with_float32_numbers(tree: FrozenTree) -> FrozenTree:
    if tree.leaf_weight is None:  # the C leaves out slopes that are all 0
        tree = tree.replace(leaf_weight=np.zeros((*tree.leaf_bias.shape, tree.n_features)))
    names = ("split_weight", "split_threshold", "leaf_weight", "leaf_bias")
    return tree.replace(**{name: round_to_float32(getattr(tree, name)) for name in names})
