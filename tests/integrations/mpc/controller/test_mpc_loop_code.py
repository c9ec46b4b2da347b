"""A controller's loop, in C and on disk."""

import copy
import json
import pickle
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from c_cases import CLoop, compiled
from cortex import Program
from loop_cases import RESTS, Simulation, linear_controller, problem, stated
from mpc_cases import changed
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, STRICT_C
from raddt_integrations.mpc import PiecewiseAffineController
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.loop.design import LoopDesign
from raddt_integrations.mpc.loop.target import Target

from raddt_layer import FrozenTree

SAMPLES = Path(__file__).parents[3] / "samples"
SENSOR_FAULTS = {5: np.nan, 6: np.inf, 7: np.nan, 40: 1e30}  # by step, of all sensors
FLAKY_STEPS = range(50, 80)  # in most of these one sensor is missing


@pytest.mark.parametrize(
    ("name", "optimise", "x0", "references", "disturbances"),
    [
        ("cstr", "-O1", None, [[0.8878, 0.709], [0.99, 0.6], [0.8678, 0.609]], ([353], [0.005])),
        ("cstr", "-Ofast", [0.86, 327, 0.6], [[0.5, 2], None, [np.nan, 0]], ([347], [-0.005])),
        ("dc_servo", "-O0", [1, 0, 20, 0], [3.1416, -5, None], (None, None)),
        ("afti16", "-O1", None, [[0, 0.5], [0.05, 0], None], (None, None)),
        ("rate limits", "-O0", [7, 0], [None] * 3, (None, None)),
        ("mixed sensors", "-O0", [2, 1], [None] * 3, (None, None)),
        ("dead time", "-O1", None, [[5.5], [4], None], ([2.2], [0.4])),
        ("plain", "-O0", [2, 1], [None] * 3, (None, None)),
    ],
)
def test_c_agrees_with_python_in_closed_loop(name, optimise, x0, references, disturbances, tmp_path):
    controller = linear_controller(name)
    library = compiled(controller, tmp_path, optimise)
    assert library.law_self_test() == 0
    low, high = stated(name)["u_min"], stated(name)["u_max"]
    measured, unmeasured = disturbances

    results = []
    for loop in controller.start(x0), CLoop(library, len(controller.input_names), x0):
        plant = Simulation(problem(name), x0, gain=0.9)
        inputs = []
        statuses = []
        for step in range(90):
            y = plant.y + SENSOR_FAULTS.get(step, 0)
            if step in FLAKY_STEPS and step % 4:
                y[step // 8 % len(y)] = np.nan
            inputs.append(loop.step(y, references[step // 30], measured))
            statuses.append(loop.status)
            plant.apply(inputs[-1], measured, unmeasured)
        assert (np.clip(inputs, low, high) == inputs).all()
        results.append((np.array(inputs) / np.subtract(high, low), statuses))
    (python_inputs, python_statuses), (c_inputs, c_statuses) = results
    assert_allclose(c_inputs, python_inputs, rtol=0, atol=2e-4)
    assert c_statuses == python_statuses
    assert {1, 2} <= set(c_statuses)


@pytest.mark.parametrize("name", RESTS)
def test_c_takes_over_a_plant_at_rest_with_no_jolt(name, tmp_path):
    library = compiled(linear_controller(name), tmp_path, "-O0")
    plant, u0 = Simulation.at_rest(problem(name), **RESTS[name])
    loop = CLoop(library, len(u0), plant.x, u0)
    assert_allclose(loop.step(None, RESTS[name]["reference"], RESTS[name]["measured"]), u0, rtol=1e-4)
    assert loop.status == 1
    for resting in loop, CLoop(library, len(u0), None, u0):
        assert_allclose(plant.run(resting, 10, **RESTS[name]), np.tile(u0, (10, 1)), rtol=1e-4)
        assert resting.status == 0


@pytest.mark.parametrize("n_references", [1, 2, 4])
def test_c_finds_the_same_target_in_any_polytope(n_references, tmp_path):
    """The sides move with a measured disturbance, so that the polytope is sometimes empty."""
    rng = np.random.default_rng(n_references)
    normals = np.vstack([np.eye(n_references), -np.eye(n_references), rng.normal(size=(8, n_references))])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    limits = np.column_stack([rng.normal(size=len(normals)), rng.uniform(1, 3, len(normals))])
    box = np.tile([[-1.0], [1.0]], n_references + 2)
    bounds = box[:, :1]
    design = replace(
        LoopDesign.plain(("x",), ("u",), bounds, None, box[:, 2:]),
        measured_names=("v",),
        measured_op=np.zeros(1),
        measured_box=bounds,
        target=Target(rng.uniform(0.5, 2, n_references), normals, limits),
    )
    names = [f"x{i}" for i in range(n_references + 2)]
    tree = FrozenTree.from_arrays(np.zeros((0, len(names))), [], np.zeros((1, 1)), np.ones((1, 1, len(names))))
    safeguards = replace(law_of(linear_controller("plain")).safeguards, domain=box)
    controller = PiecewiseAffineController([tree.replace(feature_names=names, output_names=["u"])], safeguards, design)

    python, c = controller.start(), CLoop(compiled(controller, tmp_path, "-O0"), 1)
    for size in np.geomspace(0.3, 1e5, 120):
        signals = 0, size * rng.normal(size=n_references), rng.normal()
        python.step(*signals)
        c.step(*signals)
        assert_allclose(c.memory[2 : len(names)], python.target, atol=1e-4 + 3e-6 * min(size, 1e3))


@pytest.mark.parametrize(
    "table", ["estimator_gain", "estimator_transition", "estimator_at_rest", "target_limits", "u_op"]
)
def test_the_self_test_finds_a_wrong_table(table, tmp_path):
    def halve(source):
        assert f"law_READ(float, law_{table}," in source
        return source.replace(f"law_READ(float, law_{table},", f"0.5f * law_READ(float, law_{table},")

    assert compiled(linear_controller("cstr"), tmp_path, "-O0", halve).law_self_test() > 0


def test_nbytes_counts_the_loop_and_its_names_stay_text(tmp_path):
    def rename(document):
        document["loop"] |= {"sensor_names": HOSTILE_NAMES[:3], "tracked_names": ["NAME_${n_inputs} ??/", "/*/"]}

    controller = changed(linear_controller("cstr"), tmp_path, rename)
    (tmp_path / "c.c").write_text(controller.to_c("law"), encoding="utf-8")
    subprocess.run(["g++", *STRICT_C, "-trigraphs", "-c", "-x", "c++", "c.c"], cwd=tmp_path, check=True)
    symbols = [line.split() for line in subprocess.check_output(["nm", "-S", tmp_path / "c.o"], text=True).splitlines()]
    assert sum(int(s[1], 16) for s in symbols if len(s) == 4 and s[2] == "r") == controller.nbytes
    assert "NAME_${n_inputs}" in controller.to_c_header("law")


@pytest.mark.parametrize("name", ["cstr", "dc_servo", "rate limits"])
def test_copies_keep_the_loop(name, tmp_path):
    controller = linear_controller(name)
    other = copy.deepcopy(linear_controller("plain"))
    other.load_state_dict(controller.state_dict())
    tuned = pickle.loads(pickle.dumps(controller.trainable())).freeze()
    twins = [changed(controller, tmp_path, dict), pickle.loads(pickle.dumps(controller)), other, tuned]
    x0 = problem(name)._formulation.plant.x_op + 0.01
    expected = Simulation(problem(name), x0).run(controller.start(), 5)
    for twin in twins:
        assert_allclose(Simulation(problem(name), x0).run(twin.start(), 5), expected, rtol=1e-5)
        assert twin.nbytes == controller.nbytes


@pytest.mark.parametrize("name", ["cstr", "mixed sensors"])
def test_a_filter_of_version_2_predicts_through_gaps_if_it_has_a_model(name, tmp_path):
    has_model = name == "cstr"

    def as_version_2(document):
        document["version"] = 2
        estimator = document["loop"]["estimator"]
        del estimator["scale"], estimator["innovations"]
        estimator["transition"] = np.multiply(estimator["transition"], has_model).tolist()

    controller = changed(linear_controller(name), tmp_path, as_version_2)
    library = compiled(controller, tmp_path, "-O0")
    assert library.law_self_test() == 0
    x0 = Simulation(problem(name)).x + 0.01
    expected = Simulation(problem(name), x0).run(linear_controller(name).start(x0), 4)
    for loop in controller.start(x0), CLoop(library, len(controller.input_names), x0):
        plant = Simulation(problem(name), x0)
        assert_allclose(plant.run(loop, 3), expected[:3], rtol=1e-4)
        assert_allclose(loop.step([np.nan, *plant.y[1:]]), expected[3 if has_model else 2], rtol=1e-4)


def test_the_saved_sample_of_version_2_still_opens():
    loop = PiecewiseAffineController.load(SAMPLES / "controller_v2.json").start()
    for step in json.loads((SAMPLES / "controller_v2_steps.json").read_text()):
        assert_allclose(loop.step(step["y"], step["reference"], step["measured"]), step["u"], rtol=1e-6)
        assert loop.status == step["status"]


@pytest.mark.parametrize("part", [(), ("loop",), ("loop", "estimator"), ("loop", "target")])
def test_any_damaged_key_of_version_2_is_refused_or_harmless(part, tmp_path):
    """The upgrade reads the document before the reader has checked it."""
    document = json.loads((SAMPLES / "controller_v2.json").read_text())
    document["trees"] = [tree.to_dict() for tree in linear_controller("cstr").trees]  # which are quicker to read
    holder, moves = reduce(getitem, part, document), []
    for key, sound in list(holder.items()):
        for holder[key] in (True, "1", [], [[1.0]], {}):
            (tmp_path / "c.json").write_text(json.dumps(document))
            with suppress(ValueError):
                moves.append(PiecewiseAffineController.load(tmp_path / "c.json").start().step(stated("cstr")["x_op"]))
        holder[key] = sound
    for u in moves:
        assert_allclose(u, stated("cstr")["u_op"])


def test_only_a_missing_reading_takes_the_stack_for_bridging_it():
    step = "int first(const float *y, float *u) { m_loop loop; m_init(&loop); return m_step(&loop, y, 0, 0, u); }"
    source = PiecewiseAffineController.load(SAMPLES / "controller_v2.json").to_c("m")
    program = Program(source + step, "first", "Cortex-M0+")
    usual, missing = (program.predict([0.8778, reading, 0.659], 2, np.float32) for reading in (324.5, np.nan))
    assert (usual.status, missing.status) == (0, 1)
    assert usual.stack_bytes < 800 < missing.stack_bytes < 1250


def test_a_released_controller_runs_in_a_loop(tmp_path):
    controller = PiecewiseAffineController.load(SAMPLES / "controller_v1.json")
    python, c = controller.start(u0=0.1), CLoop(compiled(controller, tmp_path), 1, u0=0.1)
    u = [0.1]
    for y in ([1, 0], [0.9, -0.2], [0.7, -0.3]):
        u = controller([*y, *u, 0.5])
        assert_array_equal(python.step(y, 0.5), u)
        assert_allclose(c.step(y, 0.5), u, atol=1e-6)

    # It has no model: the input is held once, and then returns to the operating point within the rate limits.
    for loop in python, c:
        inputs = np.ravel([loop.step([np.nan, 0]) for _ in range(8)])
        assert_allclose(inputs[[0, -1]], [u[0], 0], atol=1e-6)
        assert np.abs(np.diff(inputs)).max() <= np.abs(law_of(controller).safeguards.du_bounds).max() + 1e-6
        assert loop.status == 1


SHAPES = {"sensors": (3, 3), "gain": (6, 3), "transition": (3, 9), "scale": 6, "innovations": (3, 3)}
NO_SCALE = {key: np.zeros(shape).tolist() for key, shape in SHAPES.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_op": [1]}, r"x_op must have shape \(3,\)"),
        ({"estimator": None}, "signals must make up the 9 states"),
        ({"estimator": {"gain": 1}}, "the estimator lacks the key 'sensors'"),
        ({"estimator": NO_SCALE}, "scale and the diagonal of innovations must be positive"),
        ({"target": {"scale": [0, 1], "normals": [], "limits": []}}, "scale must be positive"),
        ({"has_previous_input": 1}, "true or false"),
        ({"sensor_names": "cTh"}, "sensor_names must be a list of strings"),
        ({"u_bounds": [[1, 1], [0, 0]]}, "crossed bounds"),
        ({"extra": 1}, "the loop has the unknown key 'extra'"),
    ],
)
def test_damaged_loops(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(linear_controller("cstr"), tmp_path, lambda document: document["loop"].update(change))
