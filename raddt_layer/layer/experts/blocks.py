"""`TreeExperts` and `TreeFeedForward`: blocks in which each row runs the expert in its own leaf."""

import math
import warnings
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from ... import checks, migrations
from ...torch_state import is_readable
from ..batch import MAX_MAGNITUDE, full_precision, only_rows
from ..grouped import Groups
from ..state import pretrained
from ..targets import row_mask
from ..tools.samples import Affine, rows_on_device
from .dense_start import start_from_dense
from .router import DEFAULT_ALPHA, TreeRouter, have_leaves

# Leaves that start alike add little noise while the routing is random. Were they equal, no split would get a gradient.
_OWN_SHARE = 0.1
_HIDDEN_SCALE = 0.5  # of nn.Linear's starting weights: a leaf has few rows with which to unlearn its random start


class _Mixture(nn.Module):
    """Gives each row the output of its own leaf. A subclass says what the leaves compute."""

    router: TreeRouter
    """The tree that chooses each row's leaf."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The output of each row's own leaf, in `train()` as in `eval()`. A row that is not finite gives NaN.

        Args:
            x: the rows, with any leading axes.
            mask: (...,). Rows where it is False, such as padding, get an output, but do not change the router's state.
        """
        router = self.router
        n_choices = 2 if self.training and router.depth > 0 else 1
        leaves, weights = router(x, k=n_choices, mask=mask)
        rows = x.reshape(-1, router.in_features)
        leaves = leaves.reshape(-1, n_choices)

        finite = have_leaves(leaves)
        if finite is not None:  # zeros stand in, so that no gradient is NaN
            finite = finite[:, 0]
            rows = only_rows(finite, rows, 0)
        if self.training and (counted := row_mask(mask, x.shape[:-1])) is not None:
            # Padding might overflow in a leaf, which would make its gradient NaN.
            rows = only_rows(counted | (rows.detach().abs().amax(dim=1) < MAX_MAGNITUDE), rows, 0)

        groups = self._grouped(leaves, all_finite=finite is None)
        outputs = self._run(rows, groups[0])
        if n_choices == 2:  # the outputs stay, and the runner-up's share gets the gradient of `outputs + share * gain`
            with torch.no_grad():
                gain = self._run(rows, groups[1]) - outputs
            share = weights.reshape(-1, 2)[:, 1].reshape(-1, *[1] * (outputs.ndim - 1))
            outputs = outputs + (share - share.detach()).to(outputs.dtype) * gain
        return only_rows(finite, outputs).reshape((*x.shape[:-1], *outputs.shape[1:]))

    def _grouped(self, leaves: Tensor, all_finite: bool) -> list[Groups]:
        """The rows' groups by each column of `leaves` (rows, choices), which may hold -1 unless `all_finite`."""
        leaves = leaves if all_finite else leaves.clamp(min=0)
        return [Groups(leaf, self.router.n_leaves) for leaf in leaves.unbind(1)]

    def _run(self, rows: Tensor, groups: Groups) -> Tensor:
        """What each row's leaf gives for it, (rows, ...). Any finite output will do for a row without a leaf."""
        raise NotImplementedError


class TreeExperts(_Mixture):
    """Sends each row to one of `experts`, which a `TreeRouter` chooses: the output is `experts[leaf](row)`.

    Maps (..., in_features) to (..., *the shape of an expert's output for a row*). A row that is not finite gives NaN.
    In `train()` the output is the same, but each row also runs its runner-up leaf, without gradient, so that the
    splits learn which of the two serves it better. `alpha`, `device` and `dtype` are the router's.

    Args:
        in_features: the width of a row.
        experts: 2**depth modules that map (rows, in_features) to one shape, (rows, ...). They must take a batch of one
            row or none, as torch's own layers do, except BatchNorm.

    Examples:
        >>> layer = TreeExperts(8, [nn.Linear(8, 3) for _ in range(4)])
        >>> layer(torch.randn(10, 8)).shape
        torch.Size([10, 3])
    """

    def __init__(
        self,
        in_features: int,
        experts: Iterable[nn.Module],
        *,
        alpha: float = DEFAULT_ALPHA,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        modules = _checked_experts(experts)
        depth = len(modules).bit_length() - 1
        self.router = TreeRouter(in_features, depth, alpha=alpha, device=device, dtype=dtype)
        self.experts = nn.ModuleList(modules)

    def _grouped(self, leaves: Tensor, all_finite: bool) -> list[Groups]:
        n_leaves = len(self.experts)  # one more group goes to no expert
        return Groups.to_split(leaves if all_finite else torch.where(leaves < 0, n_leaves, leaves), n_leaves + 1)

    def _run(self, rows: Tensor, groups: Groups) -> Tensor:
        # In training an expert without rows runs too: it gets a gradient of zero, for which other ranks may wait.
        parts = groups.split(rows, keeps_empty=self.training)
        left_out = parts.pop(groups.n_leaves - 1, None)
        parts = parts or {0: rows[:0].clone()}  # only an expert knows the shape of the output
        outputs = {index: self.experts[index](part) for index, part in parts.items()}
        _check_outputs(outputs, parts)

        results = list(outputs.values())
        if left_out is not None:
            results.append(results[0].new_zeros((left_out.shape[0], *results[0].shape[1:])))
        return groups.unsort(torch.cat(results))


class TreeFeedForward(_Mixture, pretrained.StartsItself):
    """In place of `Linear(width, hidden)`, `GELU`, `Linear(hidden, width)`: one such block in each leaf of a tree.

    It computes what `TreeExperts` would with those blocks, but holds their weights stacked, which is quicker. Maps
    (..., width) to (..., width). `alpha` is the `TreeRouter`'s, and `device` and `dtype` are those of all parameters.

    Args:
        width: the width of a row, and of its output.
        hidden: the number of hidden units in each leaf.
        depth: the tree has 2**depth leaves.
        activation: a module that acts on each hidden unit alone, and that all leaves share. None is `nn.GELU()`.

    Examples:
        >>> block = TreeFeedForward(32, 16, depth=3)
        >>> block(torch.randn(4, 10, 32)).shape
        torch.Size([4, 10, 32])
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        depth: int,
        *,
        activation: nn.Module | None = None,
        alpha: float = DEFAULT_ALPHA,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width = checks.integer("width", width, 1, checks.MAX_WIDTH)
        self.hidden = checks.integer("hidden", hidden, 1, checks.MAX_WIDTH)
        numbers_per_leaf = 2 * self.width * self.hidden + self.width + self.hidden
        self.depth = checks.complete_depth(depth, numbers_per_leaf * torch.float32.itemsize)
        self.router = TreeRouter(self.width, self.depth, alpha=alpha, device=device, dtype=dtype)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(self.router.split_weight.new_empty(2**self.depth, *shape))

        self.hidden_weight = parameter(self.hidden, self.width)
        self.hidden_bias = parameter(self.hidden)
        self.output_weight = parameter(self.width, self.hidden)
        self.output_bias = parameter(self.width)
        self.activation = nn.GELU() if activation is None else _checked_activation(activation)
        self._draw_leaves()

    @classmethod
    @torch.inference_mode(False)  # or a block that was made in that mode could not train
    @torch.no_grad()
    def from_dense(
        cls, first: nn.Module, activation: nn.Module, second: nn.Module, x: Tensor, *, hidden: int, depth: int
    ) -> Self:
        """A tree block that starts as close as it can to the trained block `second(activation(first(x)))`.

        The splits group the rows by the neurons that they use. Each leaf keeps the `hidden` neurons that its rows need
        most, and its second layer is refitted to the dense block's outputs. The result has the device, the dtype and
        the mode of `first`, and shares nothing with the dense block. To load its `state_dict`, build a
        `TreeFeedForward` with the same `activation`.

        Args:
            first: an `nn.Linear` from the width to the neurons, or a `Conv1D` of transformers, as in GPT-2.
            activation: the module between the two. It must act on each neuron alone, so a gated block will not do.
            second: the layer from the neurons back to the width, of either kind.
            x: typical inputs of the block, (..., width), without padding. Give several times `hidden` rows a leaf.
                Their neurons are held in memory about four times.
            hidden: the number of neurons that each leaf keeps.
            depth: the tree has 2**depth leaves.

        Examples:
            >>> dense = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
            >>> TreeFeedForward.from_dense(*dense, torch.randn(500, 8), hidden=16, depth=2).activation
            ReLU()
        """
        into, back = Affine.of("first", first), Affine.of("second", second)
        n_neurons, width = into.weight.shape
        if back.weight.shape != (width, n_neurons):
            raise ValueError(
                f"second must map the {n_neurons} outputs of first back to its {width} inputs, "
                f"got a layer from {back.weight.shape[1]} to {back.weight.shape[0]}"
            )
        hidden = checks.integer(f"hidden, for a block of {n_neurons} neurons,", hidden, 1, n_neurons)
        like: Any = first.weight
        activation = deepcopy(_checked_activation(activation))
        block = cls(width, hidden, depth, activation=activation, device=like.device, dtype=like.dtype)
        rows = rows_on_device(block.router, x).to(into.weight)
        with full_precision(rows):
            starts = start_from_dense(block.router, into, block.activation, back, rows, hidden)
        leaves = block.hidden_weight, block.hidden_bias, block.output_weight, block.output_bias
        for parameter, start in zip(leaves, starts, strict=True):
            parameter.copy_(start)
        return block.train(first.training)

    def reset_parameters(self) -> None:
        """Draw new parameters, and reset the router and the activation."""
        for module in self.router, *self.activation.modules():
            getattr(module, "reset_parameters", lambda: None)()
        self._draw_leaves()

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.add_activation(state["_modules"])
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return f"width={self.width}, hidden={self.hidden}, depth={self.depth}"

    @torch.no_grad()
    def _draw_leaves(self) -> None:
        """Give all leaves one uniform draw, as `nn.Linear`'s, and each a small one of its own on top."""
        for stacked, bound in (
            (self.hidden_weight, _HIDDEN_SCALE / math.sqrt(self.width)),
            (self.hidden_bias, 1 / math.sqrt(self.width)),
            (self.output_weight, 1 / math.sqrt(self.hidden)),
            (self.output_bias, 1 / math.sqrt(self.hidden)),
        ):
            common = torch.empty_like(stacked[0]).uniform_(-bound, bound)
            stacked.uniform_(-_OWN_SHARE * bound, _OWN_SHARE * bound).add_(common)

    def _run(self, rows: Tensor, groups: Groups) -> Tensor:
        hidden = self.activation(groups.linear(groups.sort(rows), self.hidden_weight, self.hidden_bias))
        return groups.unsort(groups.linear(hidden, self.output_weight, self.output_bias))


def _checked_activation(activation: nn.Module) -> nn.Module:
    return checks.instance("activation", activation, nn.Module, "a module, such as nn.ReLU()")


def _checked_experts(experts: Iterable[nn.Module]) -> list[nn.Module]:
    modules = list(checks.instance("experts", experts, Iterable, "a list of modules, one for each leaf"))
    for index, module in enumerate(modules):
        if not isinstance(module, nn.Module):
            raise TypeError(f"experts must all be modules, got {type(module).__name__} at index {index}")
    if len(modules).bit_count() != 1:
        raise ValueError(
            f"experts must have one module for each leaf, so a power of two (1, 2, 4, 8, …), got {len(modules)}"
        )
    if len(modules) > 1 and all(module is modules[0] for module in modules):
        warnings.warn(
            f"experts holds the same module {len(modules)} times, so all leaves give the same output and the splits "
            f"cannot learn: make one for each leaf, as in [make_expert() for _ in range({len(modules)})]",
            stacklevel=3,
        )
    return modules


def _check_outputs(outputs: dict[int, Tensor], parts: dict[int, Tensor]) -> None:
    """`outputs` has what the experts with those indices gave for their `parts` of the rows."""
    first = next(iter(outputs))
    for index, output in outputs.items():
        if not isinstance(output, Tensor):
            raise TypeError(f"experts must each return one tensor, got {type(output).__name__} from expert {index}")
        if is_readable(output) and output.shape[:1] != parts[index].shape[:1]:
            raise ValueError(
                f"experts must give one output for each row, got shape {tuple(output.shape)} "
                f"for the {len(parts[index])} rows of expert {index}"
            )
        if output.shape[1:] != outputs[first].shape[1:]:
            raise ValueError(
                f"experts must all have the same output shape, got {tuple(outputs[first].shape[1:])} for a row "
                f"from expert {first} and {tuple(output.shape[1:])} from expert {index}"
            )
