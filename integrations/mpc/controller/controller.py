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

from .. import migrations
from ..loop.design import LoopDesign
from ..loop.loop import Loop
from . import c_code, display, document
from .law import Law
from .safeguards import Safeguards, round_to_float32

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHA = 100.0  # the splits' sharpness in train(): high, so that the soft law stays near the one that was checked


class PiecewiseAffineController(nn.Module):
    """From states (..., states) to inputs (..., inputs): one tree with linear leaves for each input.

    Get one from `distill_mpc` or `load`. To run a plant from its sensors, use `start`, or `to_c` for a chip.

    Called as `controller(x)`, it is a law without memory on the augmented state (see `LinearMPC`), in deviations from
    the operating point. Near the equilibrium the LQR takes the trees' place. The result is clipped to the rate limits
    and the bounds, and then corrected by the shield if there is one. It takes and gives tensors or arrays, in float32
    or float64. A state that is not finite gives NaN. No gradient passes: see `trainable`.

    Attributes:
        trees: one `FrozenTree` for each input, before guard and clipping. Their numbers are those of the C.
    """

    def __init__(self, trees: Sequence[FrozenTree], safeguards: Safeguards, loop: LoopDesign | None = None) -> None:
        super().__init__()
        self.trees = tuple(_with_float32_numbers(tree) for tree in trees)
        self._safeguards = safeguards
        self._loop = loop

    def forward(self, x: Any) -> Any:
        law = law_of(self)
        u = law(checks.states(x, law.state_names))
        if isinstance(x, Tensor):
            dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
            return torch.from_numpy(u).to(x.device, dtype)
        if getattr(x, "dtype", None) == np.float32:
            return u.astype(np.float32)
        return u

    @property
    def state_names(self) -> tuple[str, ...]:
        """Of the augmented state, which `controller(x)` and the C's `NAME_predict` take."""
        return law_of(self).state_names

    @property
    def input_names(self) -> tuple[str, ...]:
        """One for each tree."""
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

    def trainable(self) -> "TrainableController":
        """The same law on `HardObliqueTree`s, through which gradients pass. Its `freeze()` leads back."""
        return TrainableController(self)

    def to_c(self, name: str) -> str:
        """One C99 file, in which every public identifier starts with `name`. It uses no heap and no global state.

        The loop of `start` is the type `NAME_loop`, with `NAME_init(&loop)` or `NAME_init_at(&loop, x0, u0)`, and
        `int NAME_step(&loop, y, reference, measured, u)`. That returns the statuses of `Loop.status`.

        `int NAME_predict(const float *x, float *u)` is the law alone, as `controller(x)`. It returns 0 on success. It
        returns 1 for a state that is not finite and 2 for an overflow, and u is then the allowed input nearest to 0. It
        returns 3 for a state outside `domain`, where u is the law's, and 4 for one outside the shield's set. In every
        case u is within its bounds, and a shield corrects it at any finite state.

        Compiled with `-DNAME_SELF_TEST`, it also has `NAME_self_test()`, which counts the test vectors that fail.
        """
        return c_code.source(law_of(self), name)

    def to_c_header(self, name: str) -> str:
        """The header for `to_c`'s file, with the sizes of its arrays as `NAME_N_STATES`, `NAME_N_SENSORS` and so on."""
        return c_code.header(law_of(self), name)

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
            at: an augmented state that gives the values of the other entries, by default 0.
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
        leaves = {name: tree.n_leaves for name, tree in zip(self.input_names, self.trees, strict=True)}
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

    Attributes:
        trees: one `HardObliqueTree` for each input, on states that are standardised over the domain.
    """

    def __init__(self, controller: PiecewiseAffineController) -> None:
        super().__init__()
        self._original = law_of(controller)
        low, high = self._original.safeguards.domain
        quartiles = np.stack([0.75 * low + 0.25 * high, 0.25 * low + 0.75 * high])
        layers = (HardObliqueTree.from_frozen(tree, _ALPHA, torch.float64, x=quartiles) for tree in controller.trees)
        self.trees: Any = nn.ModuleList(layers)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        values = torch.cat([tree(x) for tree in self.trees], dim=-1)
        return self._original.safeguards(x, values.to(x.dtype))

    def freeze(self) -> PiecewiseAffineController:
        """The tuned law, with trees of the shapes that they had."""
        trees = [
            layer.freeze().replace(feature_names=tree.feature_names, output_names=tree.output_names)
            for layer, tree in zip(self.trees, self._original.trees, strict=True)
        ]
        return PiecewiseAffineController(*self._original._replace(trees=tuple(trees)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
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


def _with_float32_numbers(tree: FrozenTree) -> FrozenTree:
    names = ("split_weight", "split_threshold", "leaf_weight", "leaf_bias")
    return tree.replace(**{name: round_to_float32(getattr(tree, name)) for name in names})
