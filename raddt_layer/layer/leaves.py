"""What a `HardObliqueTree` keeps beside its splits: the leaves' parameters, their limits and their confidence."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import checks, losses
from ..losses import Loss
from . import confidence, constraints, dispatch, grouped, initialization, parameters
from .constraints import INPUT_CLIP, LEAF_MASK, SLOPE_LIMITS
from .router import Router, at_least_single
from .shared_leaves import SharedLeaves, bias_correction


class RouterWithLeaves(Router):
    """Stores the leaves and reads their values, whatever their kind. A subclass's constructor calls `_add_leaves`."""

    leaf_weight: nn.Parameter | None
    shared_weight: nn.Parameter
    shared_bias: nn.Parameter

    def _add_leaves(self, n_outputs: int, leaves: str, task: str) -> None:
        self.out_features = n_outputs
        self.leaves = leaves
        self.task = task
        n_features = self.in_features
        linear = leaves != "constant"

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(self.split_weight.new_empty(2**self.depth, *shape))

        self.leaf_bias = parameter(n_outputs)
        self.register_parameter("leaf_weight", parameter(n_outputs, n_features) if linear else None)
        if leaves == "shared":
            self.shared_weight = nn.Parameter(self.split_weight.new_empty(n_outputs, n_features))
            self.shared_bias = nn.Parameter(self.split_weight.new_empty(n_outputs))
        if self._loss.has_classes and not linear and self.normalize is True and n_features > confidence.WIDE:
            self.register_buffer("leaf_confidence", self.leaf_bias.new_empty(2**self.depth, dtype=self._dtype))

    @property
    def _loss(self) -> Loss:
        return losses.for_task(self.task)

    @property
    def _confidence(self) -> Tensor | None:
        """(leaves,): see `confidence.py`. Only a wide classifier with constant leaves has it."""
        return self._buffers.get("leaf_confidence")

    def _draw_parameters(self) -> None:
        if self.leaves == "shared":
            assert self.leaf_weight is not None
            initialization.start_shared(self.split_weight, self.split_threshold, self.shared_weight, self.shared_bias)
            nn.init.zeros_(self.leaf_bias)
            nn.init.zeros_(self.leaf_weight)
            return
        start = initialization.start_classifier if self._loss.has_classes else initialization.start_regressor
        start(self.split_weight, self.split_threshold, self.leaf_bias)
        if self.leaf_weight is not None:
            initialization.start_slopes(self.leaf_weight)

    def _reset_state(self) -> None:
        super()._reset_state()
        self._forget_leaves()

    def _forget_leaves(self) -> None:
        """Drop what held for the leaves' old values."""
        constraints.write(self, SLOPE_LIMITS, None)
        if self._confidence is not None:
            self._confidence.fill_(1)

    def _follow_inputs(self, shift: Tensor, stretch: Tensor) -> None:
        super()._follow_inputs(shift, stretch)
        _, slopes = self._leaves()
        if slopes is None:
            return
        moved = slopes @ shift
        bounds = self.slope_limits
        if bounds is not None:
            bounds.sub_(moved)
        assert self.leaf_weight is not None
        self.leaf_bias.add_(bias_correction(moved) if self.leaves == "shared" else moved)
        self.leaf_weight.mul_(stretch)
        if self.leaves == "shared":
            self.shared_weight.mul_(stretch)

    def _optional_shapes(self) -> constraints.Shapes:
        n_leaves = 2**self.depth
        shapes = super()._optional_shapes()
        shapes[INPUT_CLIP] = (2, self.in_features)
        if self.leaves != "constant":
            shapes[LEAF_MASK] = (n_leaves, 1, self.in_features)
            shapes[SLOPE_LIMITS] = (2, n_leaves, self.out_features)
        return shapes

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        threshold = state_dict.get(prefix + "split_threshold")
        if threshold is not None and self._confidence is not None:  # a state that has no record was trained without
            ones = torch.ones_like(self._confidence, device=threshold.device)
            state_dict.setdefault(prefix + "leaf_confidence", ones)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _rows(self, x: Tensor) -> Tensor:
        """Within the input clip, if there is one. Values that are not finite stay so."""
        rows = super()._rows(x)
        clip = self.input_clip
        if clip is None:
            return rows
        return torch.where(rows.isfinite(), rows.clamp(clip[0], clip[1]), rows)

    def _leaves(self) -> tuple[Tensor, Tensor | None]:
        """Each leaf's whole bias and slopes."""
        if self.leaf_weight is None:
            return at_least_single(self.leaf_bias), None
        if self.leaves == "shared":
            shared = self._shared_leaves()
            return shared.whole_bias(), parameters.masked(self, "leaf_weight", shared.whole_slopes())
        slopes = at_least_single(self.leaf_weight)
        return at_least_single(self.leaf_bias), parameters.masked(self, "leaf_weight", slopes)

    def _shared_leaves(self) -> SharedLeaves:
        assert self.leaf_weight is not None
        own = self.shared_bias, self.shared_weight, self.leaf_bias, self.leaf_weight
        return SharedLeaves(*(at_least_single(parameter) for parameter in own))

    def _hard_leaves(self) -> tuple[Tensor, Tensor | None]:
        """The same as `eval()` has them."""
        bias, slopes = self._leaves()
        return bias if self._confidence is None else confidence.limited(bias, self._confidence), slopes

    def _all_outputs(self, rows: Tensor) -> Tensor:
        """(rows, leaves, outputs), for standardised rows."""
        bias, slopes = self._hard_leaves()
        outputs = dispatch.leaf_outputs(rows, bias, slopes, self._loss)
        bounds = self.slope_limits
        return outputs if bounds is None else outputs.clamp(*(bias + bounds).to(outputs.dtype))

    def _own_values(self, rows: Tensor, leaf: Tensor) -> Tensor:
        """(rows, outputs): what each standardised row's leaf gives, before the link."""
        bounds = self.slope_limits
        if self.leaves == "shared" and bounds is None and parameters.mask(self, "leaf_weight") is None:
            return self._shared_leaves().own_values(rows, leaf)
        bias, slopes = self._leaves()
        values = grouped.own_leaf_values(rows, leaf, bias, slopes)
        if self._confidence is not None:
            values = confidence.limited(values, self._confidence.index_select(0, leaf))
        if bounds is not None:
            low, high = (bias + bounds).to(values.dtype).index_select(1, leaf)
            values = values.clamp(low, high)
        return values


@torch.no_grad()
def whole_leaves(tree: RouterWithLeaves) -> tuple[Tensor, Tensor | None]:
    """The bias and the slopes with which each leaf acts on standardised rows, whatever parameters they are made of."""
    parameters.refresh(tree)
    return tree._leaves()


def assign_leaves(tree: RouterWithLeaves, bias: Any, weight: Any) -> None:
    """Make `whole_leaves` give these. Shared leaves keep their common map. The old leaves' bounds are dropped."""
    bias = checks.floats("leaf_bias", bias)
    weight = None if weight is None else checks.floats("leaf_weight", weight)
    if tree.leaves == "shared":
        assert weight is not None
        bias, weight = tree._shared_leaves().corrections_for(bias, weight)
    parameters.assign(tree, leaf_bias=bias, leaf_weight=weight)
    tree._forget_leaves()
