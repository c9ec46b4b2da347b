"""Distilled controllers: in C, on disk, as text and pictures, and with gradients."""

import copy
import ctypes
import json
import pickle
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from c_cases import table_bytes
from mpc_cases import BOUNDED, CASES, ONE_ROUND, changed, distilled, rough_controller, states_for
from numpy.testing import assert_allclose
from oracle import HOSTILE_NAMES, STRICT_C
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController, distill_mpc
from raddt_integrations.mpc.controller.controller import law_of

SAMPLES = Path(__file__).parents[3] / "samples"


@pytest.mark.parametrize(
    ("name", "optimise"),
    [("polytope", "-O2"), ("polytope", "-Ofast"), ("tracking", "-Ofast"), ("unconstrained", "-O2")],
)
def test_c(name, optimise, tmp_path):
    case = CASES[name]
    needs_room_for_shield = name == "tracking"
    controller = distilled(name).controller if needs_room_for_shield else rough_controller(name)
    (tmp_path / "c.h").write_text(controller.to_c_header("law"))
    (tmp_path / "c.c").write_text('#include "c.h"\n' + controller.to_c("law"))
    for command in (
        ["g++", *STRICT_C, "-Dlaw_SELF_TEST", "-fsyntax-only", "-x", "c++", "c.c"],
        ["gcc", "-std=c99", *STRICT_C, optimise, "-Dlaw_SELF_TEST", "-fPIC", "-c", "c.c"],
        ["gcc", "-shared", "c.o", "-o", "c.so"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    library, x = ctypes.CDLL(tmp_path / "c.so"), np.float32(states_for(controller))
    x[::2] *= 0.1
    x[0], x[1, 0], x[2, 0], x[3] = np.nan, np.inf, 100, 3e38
    u = np.full((len(x), len(controller.input_names)), np.nan, np.float32)
    status = [library.law_predict(state.ctypes, move.ctypes) for state, move in zip(x, u, strict=True)]
    assert (law_of(controller).safeguards.shield is None) == (name == "unconstrained")
    outside = 3 if name == "unconstrained" else 4
    assert status[:3] == [1, 1, outside]
    assert status[3] in (2, outside)
    assert status[4:] == law_of(controller).safeguards.status(x[4:]).tolist()
    assert_allclose(u[4:], controller(x[4:]), atol=1e-5)
    assert ((np.float64(u) >= case.get("u_min", -np.inf)) & (np.float64(u) <= case.get("u_max", np.inf))).all()
    assert "du_max" not in case or np.abs(np.float64(u[4:, 0]) - x[4:, 2]).max() <= case["du_max"]
    assert library.law_self_test() == 0


def test_nbytes_counts_the_tables(tmp_path):
    controller = distilled("tracking").controller
    assert table_bytes(controller, tmp_path) == controller.nbytes


def test_shapes_and_dtypes():
    controller = rough_controller("polytope")
    for dtype in (torch.float32, torch.float64):
        u = controller(torch.zeros(3, 0, 2, dtype=dtype))
        assert (u.shape, u.dtype) == ((3, 0, 2), dtype)
    assert controller([0, 0]).tolist() == [0, 0]
    assert np.isnan(controller([np.nan, 0])).all()
    with pytest.raises(ValueError, match=r"x must be numbers of shape \(..., 2\)"):
        controller([1.0, 2.0, 3.0])


@pytest.mark.parametrize("name", ["tracking", "unconstrained"])
def test_copies_are_exact(name, tmp_path):
    controller = distilled(name).controller if name == "tracking" else rough_controller(name)
    other = copy.deepcopy(rough_controller("polytope"))
    other.load_state_dict(controller.state_dict())
    for twin in (changed(controller, tmp_path, dict), pickle.loads(pickle.dumps(controller)), other):
        assert twin.to_c("law") == controller.to_c("law")


def test_saved_sample_still_opens():
    controller, expected = (
        PiecewiseAffineController.load(SAMPLES / "controller_v1.json"),
        json.loads((SAMPLES / "controller_v1_moves.json").read_text()),
    )
    assert_allclose(controller(expected["x"]), expected["u"], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "newer than this release"),
        ({"guard_gain": None}, "lacks the key 'guard_gain'"),
        ({"du_bound": 1}, "unknown key 'du_bound'"),
        ({"u_bounds": [[1], [0]]}, "crossed bounds"),
        ({"previous_input": 4}, "previous_input must be an integer from 0 to 3"),
        ({"guard_gain": [[1e60, 0, 0, 0]]}, "guard_gain must hold numbers that float32 holds"),
        ({"trees": []}, "trees must be a list"),
    ],
)
def test_damaged_files(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(distilled("tracking").controller, tmp_path, lambda document: document.update(change))


def test_trainable_is_the_same_law_with_the_gradient_of_its_shield():
    controller = rough_controller("polytope")
    trainable, x = controller.trainable(), torch.tensor(states_for(controller, 60))
    with torch.inference_mode():  # what it keeps from this call must serve the later ones
        assert_allclose(trainable(x), controller(x), atol=1e-9)
    assert_allclose(trainable.freeze()(x), controller(x), atol=1e-5)
    assert not torch.allclose(trainable(x), trainable.values(x).clamp(-1, 1))
    assert torch.autograd.gradcheck(trainable, x.requires_grad_(), fast_mode=True)


def test_names_stay_text(tmp_path):
    mpc = LinearMPC(**BOUNDED, state_names=HOSTILE_NAMES[:2], input_names=["*/ @ $x^{$"])
    result = distill_mpc(mpc, 0, effort=0.02, max_violating=1, max_excess_cost=1, **ONE_ROUND)
    (tmp_path / "c.c").write_text(result.controller.to_c("law"), encoding="utf-8")
    subprocess.run(["gcc", *STRICT_C, "-fsyntax-only", tmp_path / "c.c"], check=True)
    assert "Clip */ @ $x^{$ to [-1, 0.7]" in result.controller.to_rules()
    for figure in result.controller.plot_regions().figure, result.report.plot_trajectories():
        figure.draw_without_rendering()  # which fails on a name that is taken for a formula
        assert any("x^{" in ax.get_ylabel() + ax.get_title() for ax in figure.axes)
        plt.close(figure)


def test_the_plot_outlines_the_guard():
    controller = PiecewiseAffineController.load(SAMPLES / "controller_v1.json")
    ax = controller.plot_regions()
    outline = ax.collections[-1].get_paths()[0].vertices
    plt.close(ax.figure)
    assert ax.get_legend().get_texts()[0].get_text() == "LQR guard"
    assert_allclose(np.linalg.norm(outline @ law_of(controller).safeguards.guard.shape[:, :2].T, axis=1), 1, atol=0.02)


def test_trainable_is_saved_with_its_optimiser(tmp_path):
    law, x = rough_controller("polytope").trainable(), torch.ones(1, 2)
    torch.save((law, torch.optim.SGD(law.parameters(), 0.1)), tmp_path / "law.pt")
    twin, optimizer = torch.load(tmp_path / "law.pt", weights_only=False)
    assert torch.equal(twin(x), law(x))
    assert set(optimizer.param_groups[0]["params"]) == set(twin.parameters())
    assert not set(copy.deepcopy(law).parameters()) & set(law.parameters())
