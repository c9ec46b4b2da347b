"""Exports are compiled or loaded, and run."""

import ctypes
import itertools
import json
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, STRICT_C, frozen_trees, random_layer, rows_for

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import c_cost, to_c, to_c_header, to_onnx, to_sql

STUMP = FrozenTree.from_arrays([[1.0, 2.0]], [3.0], [[10.0], [20.0]])
SERIAL = itertools.count()

pytestmark = pytest.mark.filterwarnings("ignore:This tree needs dtype")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def run_c(folder, tree, x, dtype="float32", optimise="-O2"):
    source = folder / f"model{next(SERIAL)}.c"
    source.write_text(to_c(tree, "model", dtype=dtype), encoding="utf-8")
    subprocess.run(["g++", *STRICT_C, "-fsyntax-only", "-x", "c++", source], check=True)
    subprocess.run(["gcc", "-std=c99", *STRICT_C, optimise, "-fPIC", "-c", source, "-o", f"{source}.o"], check=True)
    # Linked apart, since -Ofast would add start-up code that changes this process's floating-point mode.
    subprocess.run(["gcc", "-shared", f"{source}.o", "-o", f"{source}.so", "-lm"], check=True)
    predict, rows = ctypes.CDLL(f"{source}.so").model_predict, np.ascontiguousarray(x, dtype)
    out = np.full((len(rows), tree.n_outputs), np.nan, dtype)
    return out, [predict(row.ctypes, result.ctypes) for row, result in zip(rows, out, strict=True)]


def run_onnx(folder, tree, x, dtype="float32"):
    to_onnx(tree, folder / "tree.onnx", dtype=dtype)
    onnx.checker.check_model(folder / "tree.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "tree.onnx").run(None, {"x": np.asarray(x, dtype)})


@given(frozen_trees(), st.sampled_from(["float32", "float64"]), st.sampled_from(["-O2", "-Ofast"]))
def test_c_agrees_with_python(folder, tree, dtype, optimise):
    x = rows_for(tree, 200)
    x[:3, -1] = np.nan, np.inf, -np.inf
    out, status = run_c(folder, tree, x, dtype, optimise)
    assert status == [1] * 3 + [0] * 197
    assert_allclose(out[3:], tree.predict(x[3:]), atol=1e-5 if dtype == "float32" else 1e-12)
    zeros = np.zeros((3, tree.leaf_bias.shape[1]))
    assert_allclose(out[:3], tree.output_map(zeros) if tree.output_map else zeros, atol=1e-6)


@settings(max_examples=50)
@given(frozen_trees(), st.sampled_from(["float32", "float64"]), st.sampled_from([0, 1, 200]))
def test_onnx_agrees_with_python(folder, tree, dtype, n_rows):
    x = rows_for(tree, n_rows)
    x[1:2, 0], x[2:3, -1] = np.nan, np.inf
    out, leaf = run_onnx(folder, tree, x, dtype)
    assert_array_equal(leaf, tree.leaf_index(x))
    assert_allclose(out, tree.predict(x), atol=1e-5 if dtype == "float32" else 1e-9)


def test_the_stated_band_holds_and_ties_go_left(folder):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=9), rng.normal(size=(2000, 9))
    tree = FrozenTree.from_arrays([weight], [0.7], [[0], [1]])
    x -= np.outer(x @ weight - 0.7 + rng.normal(0, 1e-5, 2000), weight) / (weight @ weight)
    band = float(to_c(tree, "m").split("|w.x - t| > ")[1].split()[0])
    outside = np.abs(x @ weight - 0.7) > band * (np.abs(x * weight).sum(axis=1) + 0.7)
    assert 200 < outside.sum() < 1800
    for run in (run_c, run_onnx):
        assert_array_equal(run(folder, tree, x)[0][outside], tree.predict(x[outside]))
        assert run(folder, STUMP, [[1, 1]])[0] == 10


@pytest.mark.parametrize("optimise", ["-O0", "-Ofast"])
def test_overflow_is_reported(folder, optimise):
    linear = FrozenTree.from_arrays(
        np.empty((0, 2)), [], [[0.0]], [[[9.0, 9.0]]], output_map=OutputMap("clip", [1], [2])
    )
    for tree, fallback in ((STUMP, 0), (linear, 1)):
        assert run_c(folder, tree, [[3e38, 3e38]], optimise=optimise) == ([[fallback]], [2])
        assert np.isnan(run_onnx(folder, tree, [[3e38, 3e38]])[0])


@pytest.mark.parametrize("run", [run_c, run_onnx])
def test_exp_is_applied_and_its_overflow_is_reported(folder, run):
    tree = FrozenTree.from_arrays([[1.0]], [0.0], [[1.0], [2.0]], [[[0.5]], [[1.0]]], output_map=OutputMap("exp"))
    x = [[-300.0], [-1.0], [3.0], [100.0]]
    out, status_or_leaf = run(folder, tree, x)
    assert_allclose(out[:3, 0], [0, np.exp(0.5), np.exp(5)], rtol=1e-6)
    assert list(status_or_leaf) == ([0, 0, 0, 2] if run is run_c else [0, 0, 1, -1])
    with pytest.warns(UserWarning, match="needs dtype='double'"):
        to_c(tree, "m", x=x)


@pytest.mark.parametrize("knows_its_features", [True, False])
def test_timestamps_need_double(folder, knows_its_features):
    tree = FrozenTree.from_arrays([[1.0, 0.5]], [0.1], [[0.0], [1.0]], [[[1.0, 0.0]], [[-1.0, 1.0]]])
    tree = tree.fold_input_scaling([1.7e9, 0], [3600, 1])
    tree = tree if knows_its_features else tree.replace(feature_center=None, feature_scale=None)
    x = rows_for(tree) * [3600, 1] + [1.7e9, 0]
    for run in (run_c, run_onnx):
        with pytest.warns(UserWarning, match="needs dtype='double'"):
            run(folder, tree, x)
        assert_allclose(run(folder, tree, x, "float64")[0], tree.predict(x), atol=1e-8)


@pytest.mark.filterwarnings("error")
def test_the_check_of_precision_can_be_left_out():
    tree = STUMP.fold_input_scaling([1.7e9, 0], [3600, 1])
    with pytest.warns(UserWarning, match="needs dtype='double'"):
        assert "WARNING" in to_c(tree, "m")
    assert "WARNING" not in to_c(tree, "m", check_precision=False)
    with pytest.raises(TypeError, match="check_precision must be True or False, got 'no'"):
        to_c(tree, "m", check_precision="no")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("leaves", ["constant", "linear"])
def test_an_ordinary_tree_does_not_warn(leaves):
    assert "WARNING" not in to_c(random_layer(20, 2, 6, leaves=leaves).freeze(), "model")


def test_hostile_names_stay_text(folder):
    n = len(HOSTILE_NAMES)
    names = {
        "feature_names": HOSTILE_NAMES,
        "class_names": HOSTILE_NAMES,
        "output_map": OutputMap("argmax", groups=[n]),
    }
    tree = FrozenTree.from_arrays(np.ones((1, n)), [0], np.eye(2, n), **names)
    assert run_c(folder, tree, np.ones((1, n))) == ([[1]], [0])
    assert all(text in to_c(tree, "m") for text in ('"größe 高"', '"REAL @"', '"$a_1$"'))
    to_onnx(tree, folder / "names.onnx")
    assert json.loads(onnx.load(folder / "names.onnx").metadata_props[0].value) == HOSTILE_NAMES


def test_a_name_that_looks_like_a_template_stays_text():
    marks = ["NAME_REAL ${1 + 1}", "//% if {{ 1 }}"]
    source = to_c(STUMP.replace(feature_names=marks), "NAME_REAL")
    assert all(f'"{mark}"' in source for mark in marks)
    assert "int NAME_REAL_predict(const float *x, float *y)" in source


def test_two_models_link_into_a_cpp_program(tmp_path):
    for name, tree in (("first", STUMP), ("second", STUMP.replace(leaf_bias=[[1], [2]]))):
        (tmp_path / f"{name}.c").write_text(to_c(tree, name))
        (tmp_path / f"{name}.h").write_text(to_c_header(tree, name))
    (tmp_path / "main.cpp").write_text(
        '#include "first.h"\n#include "second.h"\n#include "first.h"\n'
        "int main() { float x[first_N_FEATURES] = {9, 9}, a[first_N_OUTPUTS], b[second_N_OUTPUTS];"
        "first_predict(x, a); second_predict(x, b); return int(a[0] + b[0]); }\n"
    )
    subprocess.run(["gcc", *STRICT_C, "first.c", "second.c", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 22


def test_tables_are_narrow_and_sparse(folder):
    assert c_cost(STUMP) == (2 + 4 + 8 + 8, 2, 1)
    weight = np.zeros((255, 300))  # past the range of a byte in nodes, columns and entries
    weight[np.arange(255), np.arange(255) + 45] = weight[:, 0] = 1
    tree = FrozenTree.from_arrays(weight, np.zeros(255), np.arange(256)[:, None])
    assert c_cost(tree) == (510 * 2 + 255 * 4 + 510 * (4 + 2) + 256 * 2 + 256 * 4, 16, 8)
    assert_array_equal(run_c(folder, tree, rows_for(tree))[0], tree.predict(rows_for(tree)))


@pytest.mark.parametrize("name", ["", "2x", "a-b", "a\n", "größe", "int", None])
def test_a_name_that_is_no_identifier_is_refused(name):
    for export in (to_c, to_c_header):
        with pytest.raises(ValueError, match="name must be a C identifier"):
            export(STUMP, name)


def test_an_export_that_takes_no_mask_says_so(folder):
    masked = STUMP.replace(leaf_bias=np.eye(2), output_map=OutputMap("argmax", groups=[2]), masked=True)
    for export, target in (to_onnx, folder / "masked.onnx"), (to_sql, "rows"):
        with pytest.warns(UserWarning, match="takes no mask") as caught:
            export(masked, target)
        assert caught[0].filename == __file__


def test_bad_input(folder):
    with pytest.raises(ValueError, match="dtype must be one of"):
        to_c(STUMP, "m", dtype="half")
    with pytest.raises(ValueError, match="split_threshold holds 1e"):
        to_onnx(STUMP.replace(split_threshold=[1e50]), folder / "x.onnx")
    with pytest.raises(TypeError, match="freeze"):
        to_c(random_layer(), "m")


class Both(torch.nn.Sequential):
    def forward(self, x):
        values = self[0](x)
        return torch.cat([values, self[1](values)], dim=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_torch_exports_a_whole_model(folder, dynamo):
    regressor = random_layer(5, 3, 2, leaves="linear")
    classifier = random_layer(3, 3, 2, task="classification")
    model, x = Both(torch.nn.Sequential(torch.nn.Linear(4, 5), regressor), classifier), torch.randn(50, 4)
    model(x)
    batch = {"dynamic_shapes": ({0: "rows"},)} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(model.eval(), (x[:3],), folder / "whole.onnx", input_names=["x"], dynamo=dynamo, **batch)
    (out,) = onnxruntime.InferenceSession(folder / "whole.onnx").run(None, {"x": x.numpy()})
    assert_allclose(out, model(x).detach(), atol=1e-5)
