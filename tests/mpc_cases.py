"""Small problems, and their controllers, which the MPC tests share."""

import json
import warnings
from functools import cache
from unittest import mock

import numpy as np
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController, distill_mpc

MASS = {"A": [[1, 0.5], [0, 1]], "B": [[0.125], [0.5]], "Q": [[1, 0], [0, 0.1]], "R": [[0.1]], "horizon": 6}
BOUNDED = MASS | {"u_min": [-1], "u_max": [0.7], "x_min": [None, -2], "x_max": [6, 2], "sample_min": [-5, -2]}
TWO_INPUTS = {"A": [[0.9, 0.2], [0, 1.05]], "B": [[0.3, 0.1], [0, 0.4]], "Q": 1, "R": [0.1, 0.3], "horizon": 4}
CASES = {
    "bounded": BOUNDED,
    "polytope": TWO_INPUTS | {"u_min": -1, "u_max": 1, "x_min": -3, "x_max": 3, "H_x": [[1, 1], [0.2, 0]]},
    "tracking": BOUNDED | {"du_max": 0.4, "track": [1, 0], "reference_min": -1, "reference_max": 2},
    "soft": BOUNDED | {"soft_weight": 20, "sample_min": [-5, -2.5]},
    "unconstrained": MASS | {"sample_min": -1, "sample_max": 1},
}
CASES["polytope"] |= {"H_u": [[0, 0], [1, 1]], "h": [2, 1.2]}
ONE_ROUND = {"max_seconds": 1e-9, "progress": False}  # for a test to which the trees' quality does not matter


@cache
def problem(name):
    return LinearMPC(**CASES[name])


@cache
def distilled(name, shield=True):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The controller M.* ITS TOLERANCE")
        effort = 0.2 if name == "bounded" else 0.03
        return distill_mpc(problem(name), seed=0, effort=effort, max_bytes=4000, shield=shield, progress=False)


def without_report(problem, **options):
    """The controller alone. Its report would take longer."""
    with mock.patch(f"{distill_mpc.__module__}.make_report"):
        return distill_mpc(problem, 0, **options).controller


@cache
def rough_controller(name, shield=True):
    """A small one from one round, which is far from exact."""
    return without_report(problem(name), effort=0.03, max_bytes=700, shield=shield, **ONE_ROUND)


def states_for(controller, count=2000):
    return np.random.default_rng(1).uniform(*controller.domain, (count, len(controller.state_names)))


def changed(controller, tmp_path, change):
    controller.save(tmp_path / "c.json")
    document = json.loads((tmp_path / "c.json").read_text())
    change(document)
    (tmp_path / "c.json").write_text(json.dumps(document))
    return PiecewiseAffineController.load(tmp_path / "c.json")
