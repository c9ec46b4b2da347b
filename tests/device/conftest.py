"""These tests run in a process of their own, `pytest tests/device`: on the stand-in, and on any real accelerator."""

import pytest
import stand_in
import torch

REAL = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]


@pytest.fixture(params=["stand-in", "stand-in without float64", *REAL])
def device(request):
    if request.param == "stand-in without float64":
        with stand_in.without_float64():
            yield stand_in.DEVICE
    else:
        yield stand_in.DEVICE if request.param == "stand-in" else torch.device(request.param, 0)
