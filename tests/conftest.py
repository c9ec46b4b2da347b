import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def closed_figures():
    """pyplot warns of more than 20, in whichever test then happens to draw."""
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
