"""What release 0.2.0 pickled of a problem with `track`: the problem, its distillation, and a running loop."""

import json
import pickle
from pathlib import Path

from numpy.testing import assert_allclose
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.proofs.claims import prove

FOLDER = Path(__file__).parents[2] / "samples/track_0.2.0"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


def stored():
    return pickle.loads((FOLDER / "problem_result_loop.pickle").read_bytes())


def test_each_loop_gives_its_answers():
    problem, result, running = stored()
    for name, loop in {"exact": problem.start(), "controller": result.controller.start(), "running": running}.items():
        assert_allclose([[*loop.step(*step), *loop.target, loop.status] for step in ANSWERS["steps"]], ANSWERS[name])
    assert list(problem.state_names) == ANSWERS["state_names"]


def test_the_report_prints_and_its_proofs_still_hold():
    problem, result, _ = stored()
    assert list(result.report.controller) == ANSWERS["measures"]
    assert "setpoint steps" in str(result.report)
    assert result.report.plot_trajectories().axes[0].get_title() == "setpoint steps"
    claims = prove(result.controller, formulation_of(problem))
    assert all(claims[name].proved for name in ("input bounds", "local stability", "state bounds"))
