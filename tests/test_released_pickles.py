"""What release 0.1.0 pickled or saved still opens, and gives the answers that it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from raddt_integrations.mpc import LinearMPC, check_controller

from raddt_layer import FrozenTree, fit_tree
from raddt_layer.export import to_rules

SAMPLES = Path(__file__).parent / "samples"
ANSWERS = json.loads((SAMPLES / "pickles_v1/answers.json").read_text())
ROWS = np.array(ANSWERS["rows"])
STATES = np.array(ANSWERS["states"])
FRAME = pd.DataFrame(ANSWERS["frame"])
QUESTIONS = {
    "agreement": lambda found: [found.routing, found.outputs, found.leaves_in_use],
    "alpha_callback": lambda callback: [callback.start, callback.end],
    "c_cost": list,
    "classifier": lambda model: model.predict_proba(FRAME),
    "control_law": lambda law: law.step(ROWS[:, :1], ROWS[:, 1:2]),
    "controller": lambda controller: controller(STATES),
    "distillation": lambda result: result.controller(STATES),
    "fit_result": lambda result: result.tree.predict(ROWS),
    "frozen_policy": lambda policy: policy.predict(STATES)[0],
    "frozen_tree": lambda tree: tree.predict(ROWS),
    "layer": lambda layer: layer(torch.tensor(ROWS).float()).detach(),
    "linear_mpc": lambda problem: problem.solve(STATES).u,
    "output_map": lambda mapping: mapping(ROWS),
    "regressor": lambda model: model.predict(FRAME),
    "scheduler": lambda scheduler: scheduler.alpha,
    "solution": lambda solution: solution.u,
}


def load(name):
    return pickle.loads((SAMPLES / f"pickles_v1/{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", QUESTIONS)
def test_answers(name):
    assert_allclose(QUESTIONS[name](load(name)), ANSWERS[name], atol=1e-6)


@pytest.mark.parametrize("name", ["tree_policy", "sac_policy", "td3_policy", "dqn_policy"])
def test_policies(name):
    policy = load(name)
    observations = STATES[:, : policy.observation_space.shape[0]]
    assert_allclose(policy.predict(observations, deterministic=True)[0], ANSWERS[name], atol=1e-6)


def test_texts():
    assert str(load("explanation")) == ANSWERS["explanation"]
    assert to_rules(load("regressor").tree_) == ANSWERS["regressor_rules"]


def test_a_layer_trains_on():
    scheduler, layer = load("scheduler"), load("layer").train()
    scheduler.step()
    layer.expected_loss(torch.randn(20, 3), torch.randint(2, (20,))).backward()
    assert scheduler.alpha > ANSWERS["scheduler"]
    assert layer.split_weight.grad.any()
    assert_allclose(layer.freeze().predict(ROWS), layer.eval()(torch.tensor(ROWS).float()).detach(), atol=1e-5)


def test_a_report_prints_and_plots():
    report, recorded = load("report"), ANSWERS["report"]
    assert list(report.controller) == recorded["controller"]
    assert {name: claim.bound for name, claim in report.claims.items()} == recorded["bounds"]
    assert f"{recorded['nbytes']} bytes" in str(report)
    assert report.plot_trajectories().axes[0].get_title() == "position"


def test_a_controller_keeps_its_proofs():
    claims = check_controller(load("controller"), load("linear_mpc"), 0, effort=0.01).claims
    assert claims["input bounds"].proved
    assert claims["local stability"].proved


def test_a_problem_file():
    assert_allclose(LinearMPC.from_json(SAMPLES / "mpc_problem_v1.json").solve(STATES).u, ANSWERS["linear_mpc"])


def test_a_fit_goes_on_from_a_checkpoint(tmp_path):
    path = tmp_path / "best.json"
    path.write_bytes((SAMPLES / "checkpoint_v1.json").read_bytes())
    tree = FrozenTree.load(path)
    assert_allclose(tree.predict(ROWS), ANSWERS["frozen_tree"])
    X = np.random.default_rng(0).normal(size=(200, 3))
    result = fit_tree(X, tree.predict(X), depth=2, leaves="linear", effort=0, init=tree, checkpoint=path)
    assert result.loss < 1e-6
