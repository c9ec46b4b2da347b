import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")

# Files that touch every area, and that together take about a minute once the kernels are compiled.
QUICK = """
    layer contract actor heads schedule sparsify margins_and_leaves losses
    frozen columns storage rules python integer_c fit objectives pruning raw_tables release_samples
    sb3_frozen_policy sb3_written mpc_control_law mpc_controller mpc_loop mpc_tuning mpc_verdict
"""


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK.split():
            item.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def closed_figures():
    """pyplot warns of more than 20, in whichever test then happens to draw."""
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
