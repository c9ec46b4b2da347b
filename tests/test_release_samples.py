"""What each release from 0.2.0 on stored still opens, and gives the answers that it gave then."""

import json
import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController
from release_samples import AGENTS, LAYERS, QUESTIONS, SAMPLES
from safetensors.torch import load_file

from raddt_layer import FrozenTree
from raddt_layer.export import from_python

JSON_READERS = {
    **dict.fromkeys(["frozen_tree", "rounded_tree", "masked_tree"], FrozenTree.load),
    **dict.fromkeys(["controller", "switched_controller"], PiecewiseAffineController.load),
    "problem": LinearMPC.from_json,
}
INTEGRATIONS = ("huggingface", "lightning", "mpc", "sb3", "sb3.contrib", "sklearn")
PACKAGES = {"raddt_layer", "raddt_layer.export", *(f"raddt_integrations.{name}" for name in INTEGRATIONS)}
FILES = [path for path in sorted(SAMPLES.glob("release_*/*")) if path.stem != "answers"]


def load(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.suffix == ".zip":
        return AGENTS[path.stem][0].load(path)
    if path.suffix == ".json":
        return JSON_READERS[path.stem](path)
    if path.suffix == ".txt":
        return from_python(path.read_text(encoding="utf-8"))
    layer = LAYERS[path.stem]()
    layer.load_state_dict(load_file(path))
    return layer


def test_there_is_a_sample_for_each_question():
    assert {path.stem for path in FILES} == set(QUESTIONS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_answers(path):
    recorded = json.loads((path.parent / "answers.json").read_text())[path.stem]
    assert_allclose(np.asarray(QUESTIONS[path.stem](load(path)), float), recorded, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*/*.pickle")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_new_pickle_names_public_packages_alone(path):
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(load(path))) if isinstance(word, str)]
    modules = {word for word in words if word.startswith(("raddt_layer", "raddt_integrations"))}
    assert modules
    assert modules <= PACKAGES
