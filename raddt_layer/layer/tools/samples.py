"""What the tools are given: a layer, or a model around some, and sample rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import checks
from ..batch import Batch
from ..module import TreeModule
from ..router import Router
from ..standardizer import widest_float
from ..state import parameters


def check_layer(tree: object, *kinds: type) -> None:
    """Refuse anything but these `kinds`. The usual mistake is to pass the model, so say where its trees are."""
    if isinstance(tree, kinds):
        return
    accepted = " or ".join(f"a {kind.__name__}" for kind in kinds)
    modules = tree.named_modules() if isinstance(tree, nn.Module) else ()
    inside = [name for name, module in modules if isinstance(module, kinds)]
    hint = f": pass one of its submodules {inside}, with the rows that reach it" if inside else ""
    raise TypeError(f"tree must be {accepted} itself, got {type(tree).__name__}{hint}")


def trees_in(model: nn.Module) -> list[TreeModule]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    trees = [module for module in modules if isinstance(module, TreeModule)]
    if not trees:
        raise ValueError(f"model must be a module that contains a HardObliqueTree, got {type(model).__name__}")
    return trees


def checked_rows(tree: TreeModule, x: Any) -> np.ndarray:
    """(rows, features): finite, and at least one."""
    array = checks.floats("x", x)
    checks.width("x", array.shape, tree.in_features)
    if array.size == 0:
        raise ValueError(f"x must have at least one row, got shape {array.shape}")
    return np.ascontiguousarray(checks.finite("x", array.reshape(-1, tree.in_features)))


def rows_on_device(tree: TreeModule, x: Any) -> Tensor:
    device = tree.softmin_alpha.device
    return torch.tensor(checked_rows(tree, x), device=device, dtype=widest_float(device))


def split_arrays(tree: TreeModule) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the thresholds, finite and in float64."""
    parameters.refresh(tree)
    router = Router.of(tree)
    return finite_array("split_weight", router.weight), finite_array("split_threshold", router.threshold)


@torch.no_grad()
def routed_rows(tree: TreeModule, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The float64 rows that the parameters act on in `eval()`, and their leaves."""
    split_arrays(tree)  # refuses a split that is not finite
    rows = rows_on_device(tree, x)
    rows = rows if tree.input_clip is None else rows.clamp(*tree.input_clip.to(rows))
    inputs = Batch(rows, None if tree.standardizer is None else tree.standardizer.running).standardized().rows
    return inputs.numpy(force=True).astype(np.float64), tree.leaf_index(rows).numpy(force=True)


def finite_array(name: str, tensor: Tensor) -> np.ndarray:
    return checks.finite(name, checks.floats(name, tensor)).astype(np.float64)
