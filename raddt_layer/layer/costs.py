"""Whether the Softmin kernel or torch's matrix products take a training step sooner, judged by sizes alone.

No timing is taken at run time, so a layer's results do not depend on the machine's load or on a cache. The rates were
fitted to steps like those of `benchmarks/layer_range.py`, at an α that leaves most leaves live.
"""

from functools import lru_cache
from typing import NamedTuple

from ..kernels.layout import LANES


class _Rates(NamedTuple):
    """Nanoseconds of a step, forward and backward."""

    call: float
    per_output: float  # of a row
    per_leaf: float  # this and the next three are for each row
    per_product: float  # a multiply-add of a split or of a linear leaf
    per_constant_value: float
    per_linear_value: float
    per_parameter: float
    rows_at_once: int


_KERNEL = _Rates(7.4e5, 3.2, 2.2, 0.104, 0.58, 0.65, 0.8, rows_at_once=LANES)
_DENSE = _Rates(1e6, 2.6, 24.0, 0.083, 0.096, 7.9, 1.0, rows_at_once=1)
_SAVED_BY_FUSING = 4e5
_MARGIN = 0.8  # the rates are rough, so the kernel must promise a clear gain


@lru_cache(maxsize=256)
def suits_kernel(
    n_rows: int, n_features: int, n_leaves: int, n_outputs: int, is_linear: bool, *, is_fused: bool
) -> bool:
    """`is_fused` says that the call takes the short way of `fused.py`."""
    products = n_features * (1 + n_outputs) if is_linear else n_features

    def nanoseconds(rates: _Rates) -> float:
        per_value = rates.per_linear_value if is_linear else rates.per_constant_value
        per_leaf = rates.per_leaf + rates.per_product * products + per_value * n_outputs
        per_row = rates.per_output * n_outputs + n_leaves * per_leaf
        computed_rows = -(-n_rows // rates.rows_at_once) * rates.rows_at_once
        return rates.call + computed_rows * per_row + rates.per_parameter * n_leaves * (products + n_outputs)

    return nanoseconds(_KERNEL) - is_fused * _SAVED_BY_FUSING < _MARGIN * nanoseconds(_DENSE)
