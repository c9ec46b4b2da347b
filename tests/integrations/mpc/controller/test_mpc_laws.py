"""Laws beyond one tree for each input: trees with several outputs, finite sets, and absolute units."""

import pickle
from dataclasses import replace
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from c_cases import CLoop, compiled, table_bytes
from mpc_cases import changed, states_for
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import ControlLaw, PiecewiseAffineController
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.controller.law import value_names
from raddt_integrations.mpc.controller.loop_tables import loop_to_store
from raddt_integrations.mpc.controller.safeguards import Safeguards, round_inward
from raddt_integrations.mpc.loop.design import LoopDesign
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.proofs.claims import prove

from raddt_layer import FrozenTree

NAMES = ("concentration", "temperature", "setpoint")
BOX = np.array([[0.15, 330, 335], [0.8, 372, 370]])
COOLANTS = np.array([[260.0] * 3, [330.0] * 3])
LEVELS = np.array(list(product([0.1, 0.7], [-1.3, 0.2, 5.0])))
OPTIONS = {
    "several inputs": {"sizes": (2, 1)},
    "operating point": {"sizes": (3,), "x_op": [0.5, 350], "u_op": [300, 290, 280]},
    "finite set": {"sizes": (6,), "u_values": LEVELS},
    "finite set, operating point": {"sizes": (4, 2), "u_values": LEVELS, "x_op": [0.5, 350], "u_op": [0.6, 0.3]},
}


def made(sizes, u_values=None, x_op=(0, 0), u_op=None):
    """Random trees with so many outputs each, on a domain that does not hold 0."""
    bounds = COOLANTS if u_values is None else np.stack([u_values.min(axis=0), u_values.max(axis=0)])
    u_op = np.zeros(bounds.shape[1]) if u_op is None else np.array(u_op, float)
    x_op = np.array(x_op, float)
    design = LoopDesign.plain(NAMES[:2], tuple("abc"[: len(u_op)]), bounds, None, BOX[:, 2:])
    design = replace(design, x_op=x_op, y_op=x_op, u_op=u_op, u_values=u_values)
    domain = BOX - [*x_op, 0]
    deviations = None if u_values is None else u_values - u_op
    safeguards = Safeguards(round_inward(bounds - u_op), round_inward(domain), u_values=deviations)

    rng = np.random.default_rng(0)
    middle, size = (295 - u_op, 15) if u_values is None else (0, 1)
    bias = middle + size * rng.normal(size=(4, sum(sizes)))
    trees = []
    for outputs in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        slopes = size * rng.normal(size=(4, len(outputs), 3))
        tree = FrozenTree.from_arrays(rng.normal(size=(3, 3)), rng.normal(size=3) / 4, bias[:, outputs], slopes)
        tree = tree.fold_input_scaling(domain.mean(axis=0), np.ptp(domain, axis=0) / 2)
        trees.append(tree.replace(feature_names=NAMES, output_names=[value_names(design)[k] for k in outputs]))
    return PiecewiseAffineController(trees, safeguards, loop_to_store(design, NAMES, safeguards))


def test_repeated_numbers_take_one_byte_but_in_the_domain():
    """The least size of a controller is computed before its domain is known."""
    dense = np.arange(9.0).reshape(3, 3)
    safeguards = Safeguards(COOLANTS, BOX, guard_gain=dense, guard_shape=dense)
    assert replace(safeguards, guard_shape=np.eye(3)).nbytes == safeguards.nbytes - 9 * 4 + (9 + 2 * 4)
    assert replace(safeguards, domain=np.array([[-1.0] * 3, [1.0] * 3])).nbytes == safeguards.nbytes


@pytest.mark.parametrize("name", OPTIONS)
def test_c_agrees_with_python_in_absolute_units(name, tmp_path):
    controller, u_values = made(**OPTIONS[name]), OPTIONS[name].get("u_values")
    library = compiled(controller, tmp_path, "-O0")
    assert library.law_self_test() == 0
    assert table_bytes(controller, tmp_path) == controller.nbytes

    signals = np.random.default_rng(0).uniform(*BOX, (60, 3))
    signals[[0, 10, 11, 12], 1] = np.nan
    signals[[20, 21], 0] = 1e30
    u0 = [270, 280, 400] if u_values is None else [0.5, 4]
    results = []
    for loop in controller.start(u0=u0), CLoop(library, len(u0), u0=u0):
        results.append(np.array([[*loop.step(row[:2], row[2:]), loop.status] for row in signals]))
    python, c = results
    assert_allclose(c, python, rtol=1e-5)
    assert set(python[:, -1]) == {0, 1, 2}
    assert_array_equal(python[10, :-1], python[9, :-1])
    if u_values is not None:
        assert set(map(tuple, python[:, :-1])) <= set(map(tuple, u_values))
        assert_array_equal(c, np.float32(python))
        assert python[0, :-1].tolist() == [0.7, 5]
    fallbacks = [[260] * 3, [300, 290, 280], [0.1, 0.2], [0.7, 0.2]]
    assert python[12, :-1].tolist() == dict(zip(OPTIONS, fallbacks, strict=True))[name]


def test_the_first_best_score_is_played(tmp_path):
    stump = FrozenTree.from_arrays([[1.0, 0, 0]], [0.5], [[0, 0, 1, 0, 1, 0], [0] * 6])
    controller = made(**OPTIONS["finite set"])
    tree = stump.replace(feature_names=NAMES, output_names=controller.trees[0].output_names)
    controller = PiecewiseAffineController([tree], *law_of(controller)[1:])
    x = np.float32([[0.2, 350, 350], [0.7, 350, 350], [np.nan, 350, 350]])
    assert_array_equal(controller(np.float64(x)), [LEVELS[2], LEVELS[0], [np.nan] * 2])

    library, u = compiled(controller, tmp_path, "-Ofast"), np.zeros((3, 2), np.float32)
    assert [library.law_predict(state.ctypes, move.ctypes) for state, move in zip(x, u, strict=True)] == [0, 0, 1]
    assert_array_equal(u, np.float32(LEVELS[[2, 0, 1]]))


def stated(u_values=None, **changes):
    inputs = {"u_min": COOLANTS[0], "u_max": COOLANTS[1]} if u_values is None else {"u_values": u_values}
    box = {"sample_min": BOX[0, :2], "sample_max": BOX[1, :2], "reference_min": 335, "reference_max": 370}
    return formulation_of(ControlLaw(None, lambda x, u: x, cost=lambda x, u, r: u[0], **inputs, **box, **changes))


def test_a_setpoint_that_is_never_given_is_the_middle_of_its_range(tmp_path):
    trees, safeguards, _ = law_of(made(**OPTIONS["several inputs"]))
    loop = loop_to_store(stated().loop_design, NAMES, safeguards)
    controller = changed(PiecewiseAffineController(trees, safeguards, loop), tmp_path, dict)
    for loop in controller.start(), CLoop(compiled(controller, tmp_path, "-O0"), 3):
        assert_allclose(loop.step([0.5, 350]), controller([0.5, 350, 352.5]), rtol=1e-5)
        assert loop.status == 0


def test_the_table_proves_the_input_bounds_and_nothing_else():
    controller = made(**OPTIONS["finite set"])
    claims = prove(controller, stated(LEVELS[::-1]))
    assert [name for name, claim in claims.items() if claim.proved] == ["input bounds"]
    assert prove(controller, stated(LEVELS[1:]))["input bounds"][:2] == (
        False,
        "the controller may play [0.1, -1.3], which is not allowed.",
    )
    assert not prove(made(**OPTIONS["several inputs"]), stated(COOLANTS))["input bounds"].proved


def test_trees_must_give_every_value():
    trees, safeguards, loop = law_of(made(**OPTIONS["finite set, operating point"]))
    with pytest.raises(ValueError, match="trees must have 6 outputs in all, got 4"):
        PiecewiseAffineController(trees[:1], safeguards, loop)
    with pytest.raises(ValueError, match="needs a loop"):
        PiecewiseAffineController(trees, safeguards)


@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_stored_shown_and_made_trainable(name, tmp_path):
    controller = made(**OPTIONS[name])
    x = states_for(controller, 200)
    law = pickle.loads(pickle.dumps(controller.trainable(x)))
    assert_allclose(law(torch.tensor(x)).detach(), controller(x), atol=1e-9)
    assert law(torch.tensor(x)).requires_grad == ("u_values" not in OPTIONS[name])
    assert law.values(torch.tensor(x)).requires_grad
    for twin in changed(controller, tmp_path, dict), law.freeze():
        assert twin.input_names == controller.input_names == tuple("abc")[: controller(x).shape[1]]
        assert twin.nbytes == controller.nbytes
        assert_array_equal(twin.start().step([0.5, 360], 350), controller.start().step([0.5, 360], 350))

    assert ("score(a=0.7, b=-1.3) =" if "u_values" in OPTIONS[name] else "Clip c to") in controller.to_rules()
    figure = controller.plot_regions(input="b").figure
    assert figure.axes[1].get_ylabel() == "b"
    plt.close(figure)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("loop"), "lacks the key 'loop'"),
        (lambda document: document["u_values"].pop(), r"u_values must have shape \(6, inputs\)"),
        (lambda document: document.update(du_bounds=[[-1, -1], [1, 1]]), "cannot have du_bounds"),
        (lambda document: document["loop"]["input_names"].pop(), "input_names must name 2 inputs"),
        (lambda document: document["loop"]["u_values"].reverse(), "must be the controller's plus u_op"),
    ],
)
def test_damaged_files_of_a_finite_set(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(made(**OPTIONS["finite set, operating point"]), tmp_path, change)
