"""Three ways to compute one tree. `choose` picks the fastest that is valid for a call.

| backend | is | serves |
|---|---|---|
| `reference` | the formulas of `functional` | every call; the only one under `torch.export` and `torch.func` |
| `kernel` | numba, with the rows' scaling fused in | the CPU: float32 in `train()`, and any dtype in `eval()` |
| `frontier` | torch, on the pairs of a row and a node that matter | a deep, sharp tree that the kernel cannot take |

Under `torch.compile` on the CPU, `operators` puts a soft call into the graph whole, and chooses when that runs.

A backend is a module with the `blend` and the `expected_loss` of `reference`, and for hard calls its `leaf_index` and
`predict`. Each standardises the batch's rows, once. A new one needs a case in `choose`, and its name in the contract
test, `tests/layer/test_contract.py`.
"""

import math
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.layout import LANES
from ...torch_state import is_being_compiled, is_ordinary
from ..batch import Batch
from ..leaves import Leaves
from ..router import Router
from . import frontier, kernel, operators, reference

NAMES = ("auto", "dense", "frontier")

_MIN_PROBED_LEAVES = 256  # a tree with fewer is cheap for the reference
_FEW_LIVE = 0.08  # the share of live leaves up to which skipping the others pays on a CPU
_PROBED_ROWS = 16  # on which that share is estimated
_MIN_PROBED_BATCH = 256  # the estimate slows a smaller batch noticeably, so it is made only where α promises a gain
_MIN_PROBED_ALPHA = 10


def choose(name: str, batch: Batch, router: Router, leaves: Leaves | None, *targets: Tensor, soft: bool) -> ModuleType:
    """The backend for a layer whose option `backend` is `name`.

    It goes by sizes, α and values, and times nothing, so that no result depends on the machine's load.
    """
    rows = batch.rows
    bias, slopes = (None, None) if leaves is None else (leaves.bias, leaves.slopes)
    is_plain = leaves is not None and leaves.bounds is None and not router.alpha.requires_grad
    if soft and name == "auto" and rows.is_cpu and is_plain and is_being_compiled():
        return reference if any(target.requires_grad for target in targets) else operators
    if name == "dense" or not is_ordinary(rows, router.weight, router.threshold, router.alpha, bias, slopes, *targets):
        return reference
    has_kernel = name == "auto" and rows.is_cpu and router.weight.is_cpu
    if not soft:
        return kernel if has_kernel else reference

    assert leaves is not None
    if rows.shape[0] == 0 or not is_plain:  # only the reference knows these
        return reference
    if name == "frontier":
        return frontier if router.shape.n_leaves > 1 else reference
    n_leaves = router.shape.n_leaves
    if not rows.is_cpu and (n_leaves <= _MIN_PROBED_LEAVES or reference.is_one_chunk(len(rows), n_leaves)):
        return reference  # to probe would mean waiting for the device, and the frontier waits at each level
    if not has_kernel or rows.dtype != torch.float32 or any(target.requires_grad for target in targets):
        return frontier if _has_few_live_leaves(batch, router) else reference
    if _kernel_beats_products(*rows.shape, *leaves.bias.shape, slopes is not None):
        return kernel
    is_worth_probing = len(rows) >= _MIN_PROBED_BATCH or float(router.alpha) >= _MIN_PROBED_ALPHA
    return kernel if is_worth_probing and _has_few_live_leaves(batch, router) else reference


@torch.no_grad()
def _has_few_live_leaves(batch: Batch, router: Router) -> bool:
    """Whether most leaves have a negligible weight, for a few rows and by the stored statistics."""
    if router.shape.n_leaves < _MIN_PROBED_LEAVES:
        return False
    probed = Batch(batch.rows[:: math.ceil(len(batch.rows) / _PROBED_ROWS)], batch.statistics).standardized()
    tau = frontier.cutoff(router.shape.n_leaves, float(router.alpha))
    return float((router.alpha * router.violations(probed.rows) <= tau).float().mean()) < _FEW_LIVE


class _Rates(NamedTuple):
    """Nanoseconds of a step, forward and backward, with most leaves live. Fitted to `benchmarks/layer_range.py`."""

    call: float
    per_output: float  # of a row
    per_leaf: float  # this and the next three are for each row
    per_product: float  # a multiply-add of a split or of a linear leaf
    per_constant_value: float
    per_linear_value: float
    per_parameter: float
    rows_at_once: int


_KERNEL_RATES = _Rates(3.4e5, 3.2, 2.2, 0.104, 0.58, 0.65, 0.8, rows_at_once=LANES)
_REFERENCE_RATES = _Rates(1e6, 2.6, 24.0, 0.083, 0.096, 7.9, 1.0, rows_at_once=1)
_CLEAR_GAIN = 0.8  # the rates are rough, so the kernel must promise this share of the time


@lru_cache(maxsize=256)
def _kernel_beats_products(n_rows: int, n_features: int, n_leaves: int, n_outputs: int, is_linear: bool) -> bool:
    """With many features or outputs, the reference's matrix products are faster than the kernel's loops."""
    products = n_features * (1 + n_outputs) if is_linear else n_features

    def nanoseconds(rates: _Rates) -> float:
        per_value = rates.per_linear_value if is_linear else rates.per_constant_value
        per_leaf = rates.per_leaf + rates.per_product * products + per_value * n_outputs
        per_row = rates.per_output * n_outputs + n_leaves * per_leaf
        computed_rows = math.ceil(n_rows / rates.rows_at_once) * rates.rows_at_once
        return rates.call + computed_rows * per_row + rates.per_parameter * n_leaves * (products + n_outputs)

    return nanoseconds(_KERNEL_RATES) < _CLEAR_GAIN * nanoseconds(_REFERENCE_RATES)
