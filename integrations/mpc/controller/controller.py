"""PiecewiseAffineController: finished trees with linear leaves, inside their guard and limits."""

import json
import os
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from raddt_layer import FrozenTree, storage
from raddt_layer.export import c_cost

from ..problem import arguments
from . import c_code, display
from .safeguards import Safeguards, single

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .trainable import TrainableController

_FORMAT, _VERSION = "raddt-controller", 1


class PiecewiseAffineController(nn.Module):
    """From states (..., states) to inputs (..., inputs): one tree with linear leaves for each input.

    Near the equilibrium the LQR takes the trees' place, and the result is clipped to the rate limits and the bounds.
    It takes and gives tensors or arrays, float32 or float64, and passes no gradient: see `trainable`. A state that is
    not finite gives NaN. Get one from `distill_mpc` or `load`.

    Attributes:
        trees: one `FrozenTree` for each input, before guard and clipping. Their numbers are those of the C.
    """

    def __init__(self, trees: Sequence[FrozenTree], envelope: Safeguards) -> None:
        super().__init__()
        self.trees, self._envelope = tuple(map(_rounded, trees)), envelope

    def forward(self, x: Any) -> Any:
        states = arguments.states(x, self.state_names)
        values = np.concatenate([tree.predict(states) for tree in self.trees], axis=-1)
        u = self._envelope(torch.from_numpy(states.copy()), torch.from_numpy(values))
        if isinstance(x, Tensor):
            return u.to(x.device, torch.float64 if x.dtype == torch.float64 else torch.float32)
        return u.numpy().astype(np.float32 if getattr(x, "dtype", None) == np.float32 else np.float64, copy=False)

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self.trees[0].feature_names or ())

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for tree in self.trees for name in tree.output_names or ())

    @property
    def domain(self) -> np.ndarray:
        """(2, states): the lowest and highest states that it was trained for. Outside, the C returns the status 3."""
        return self._envelope.domain.copy()

    @property
    def nbytes(self) -> int:
        """Of all the tables in `to_c`'s file."""
        tables = self._envelope.tables().values()
        return sum(c_cost(tree).table_bytes for tree in self.trees) + sum(table.nbytes for table in tables)

    def trainable(self) -> "TrainableController":
        """The same law on `HardObliqueTree`s, through which gradients pass. Its `freeze()` leads back."""
        from .trainable import TrainableController

        return TrainableController(self)

    def to_c(self, name: str) -> str:
        """One C99 file that defines `int NAME_predict(const float *x, float *u)`, and test vectors.

        The status is 0; 1 for a state that is not finite and 2 for an overflow, where u is the allowed input nearest
        to 0; or 3 for a state outside `domain`, where u is the law's. In every case u is within its bounds.
        """
        return c_code.source(self, name)

    def to_c_header(self, name: str) -> str:
        """The header for `to_c`'s file, with `NAME_N_STATES` and `NAME_N_INPUTS`."""
        return c_code.header(self, name)

    def to_rules(self, digits: int = 4) -> str:
        """The whole law as text."""
        return display.rules(self, digits)

    def plot_regions(
        self, states: Sequence[int | str] = (0, 1), input: int | str = 0, *, at: Any = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw one input over two states, with the leaves' borders and the guard. `at` fixes the other states, at 0 by
        default."""
        return display.regions(self, states, input, at, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, atomically."""
        storage.write_json(path, self._to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PiecewiseAffineController":
        """Read a file written by `save`. Raises ValueError, with the cause, if it is damaged or of a newer format."""
        try:
            return cls._from_dict(storage.read_json(path))
        except ValueError as error:
            raise ValueError(f"cannot load a controller from {os.fspath(path)!r}: {error}") from None

    def get_extra_state(self) -> Tensor:
        """`state_dict` holds the JSON, as bytes."""
        return torch.frombuffer(bytearray(json.dumps(self._to_dict()).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        other = self._from_dict(json.loads(state.numpy(force=True).tobytes()))
        self.trees, self._envelope = other.trees, other._envelope

    def extra_repr(self) -> str:
        leaves = dict(zip(self.input_names, (tree.n_leaves for tree in self.trees), strict=True))
        return f"states={list(self.state_names)}, leaves={leaves}, nbytes={self.nbytes}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_dict, (self._to_dict(),)

    def _to_dict(self) -> dict[str, Any]:
        trees = [tree.to_dict() for tree in self.trees]
        return {"format": _FORMAT, "version": _VERSION, **self._envelope.to_dict(), "trees": trees}

    @classmethod
    def _from_dict(cls, document: Any) -> "PiecewiseAffineController":
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError(f'expected a JSON object with "format": "{_FORMAT}", got {reprlib.repr(document)}')
        if (version := arguments.integer("version", document.get("version"), 1)) > _VERSION:
            raise ValueError(
                f"its format version {version} is newer than this release's {_VERSION}: upgrade raddt-layer"
            )
        if not (isinstance(stored := document.get("trees"), list) and stored):
            raise ValueError(f"trees must be a list of one tree for each input, got {reprlib.repr(stored)}")
        trees = [FrozenTree.from_dict(tree) for tree in stored]
        for tree in trees:
            named = tree.feature_names == trees[0].feature_names and tree.feature_names and tree.output_names
            plain = tree.input_clip is None and tree.leaf_bounds is None and tree.output_map is None
            if not (named and plain and tree.n_outputs == 1 and tree.leaf_weight is not None):
                raise ValueError(
                    f"trees must name the same states and one input, with plain linear leaves, got {tree!r}"
                )
        rest = {key: value for key, value in document.items() if key not in ("format", "version", "trees")}
        return cls(trees, Safeguards.from_dict(rest, trees[0].n_features, len(trees)))


def _rounded(tree: FrozenTree) -> FrozenTree:
    names = ("split_weight", "split_threshold", "leaf_weight", "leaf_bias")
    return tree.replace(**{name: single(getattr(tree, name)) for name in names})
