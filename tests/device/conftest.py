"""These tests run in a process of their own, `pytest tests/device`: on the stand-in, or on the real TEST_DEVICE."""

import pytest
import stand_in
import torch


@pytest.fixture(params=[stand_in.REAL] if stand_in.REAL else ["stand-in", "stand-in without float64"])
def device(request):
    if request.param == "stand-in without float64":
        with stand_in.without_float64():
            yield stand_in.DEVICE
    else:
        yield torch.empty(0, device=stand_in.REAL or stand_in.DEVICE).device


@pytest.fixture(autouse=True)
def only_on_its_device(request):
    if stand_in.REAL and "device" not in request.fixturenames:
        pytest.skip("needs the stand-in")
