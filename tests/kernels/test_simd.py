"""The building blocks of the kernels, against NumPy and Python."""

import numba
import numpy as np

from raddt_layer.kernels.layout import LANES
from raddt_layer.kernels.simd import exp, load, pointer, store


@numba.njit
def exp_in_place(values):
    for at in range(0, len(values), LANES):
        store(pointer(values, 0), at, exp(load(pointer(values, 0), at)))


def test_exp_keeps_its_stated_error():
    x = -np.concatenate([[0], np.geomspace(1e-6, 86, 1000 * LANES - 1)]).astype(np.float32)
    result = x.copy()
    exp_in_place(result)
    assert result[0] == 1
    assert np.all(np.abs(result / np.exp(x.astype(np.float64)) - 1) <= 3e-7 + 1e-7 * np.abs(x))


def test_exp_gives_no_denormal_and_passes_nan_on():
    values = np.resize(np.float32([-1e3, -np.inf, np.nan]), LANES)
    exp_in_place(values)
    assert np.all((np.finfo(np.float32).tiny <= values[:2]) & (values[:2] < 1e-37))
    assert np.isnan(values[2])
