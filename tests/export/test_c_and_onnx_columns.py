"""The C and the ONNX graph that take a raw row."""

import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, STRICT_C
from raw_cases import COLUMNS, compile_columns, random_tree, raw_rows, run_c_columns, run_onnx_columns

from raddt_layer import Column, FrozenTree
from raddt_layer.export import to_c, to_c_header, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:This tree needs dtype")


@pytest.mark.parametrize(("dtype", "optimise"), [("float32", "-Ofast"), ("float64", "-O0")])
def test_both_agree_with_python(tmp_path, dtype, optimise):
    tree = random_tree(COLUMNS, n_values=2, linear=True, clipped=dtype == "float64")
    frame = raw_rows(COLUMNS)
    frame.loc[0, "age"] = np.inf
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    out, status = run_c_columns(tmp_path, tree, frame, dtype, optimise)
    assert status == [1] + [0] * (len(frame) - 1)
    assert_allclose(out[1:], tree.predict(frame)[1:], atol=tolerance)
    out, leaf = run_onnx_columns(tmp_path, tree, frame, dtype)
    assert_array_equal(leaf, tree.leaf_index(frame))
    assert_allclose(out, tree.predict(frame), atol=tolerance)


@pytest.mark.parametrize("column", [COLUMNS[1], Column("id", "category", has_pool=True, pooled=("a",))])
def test_a_stage_of_one_kind_leaves_no_unused_code(tmp_path, column):
    tree = random_tree([column], 0, linear=True)
    frame = raw_rows([column], 20)
    for run in (run_c_columns, run_onnx_columns):
        assert_allclose(run(tmp_path, tree, frame)[0], tree.predict(frame), atol=1e-6)


def test_the_self_test_notices_a_lost_test_for_gaps(tmp_path):
    source = to_c(random_tree(COLUMNS, linear=True), "model")
    broken = source.replace("> 0x7f800000u;", "> 0x7fffff00u;")
    assert compile_columns(tmp_path, broken).model_self_test() > 0


def test_constants_are_distinct_and_names_stay_text(tmp_path):
    levels = ("A+", "A", "A-", "A_1", "b_c", "", "高", *HOSTILE_NAMES)
    columns = [Column("a", "category", levels, has_pool=True, pooled=("rare",)), Column("a b", "category", ("c",))]
    columns += [Column(name, "number", fill=0) for name in ("a_b", "predict", "低", *HOSTILE_NAMES)]
    tree = random_tree(columns, 0, linear=True)
    header = to_c_header(tree, "m")
    macros = re.findall(r"^#define (m_(?:COLUMN|CATEGORY)\w+) ", header, re.MULTILINE)
    assert len(set(macros)) == len(columns) + len(levels) + 2
    assert '#define m_CATEGORY_a_A 1 /* "a" is "A" */' in header
    assert '"REAL @"' in to_c(tree, "m").split("#define m_N_COLUMNS")[1]

    (tmp_path / "m.h").write_text(header, encoding="utf-8")
    (tmp_path / "m.c").write_text(to_c(tree, "m"), encoding="utf-8")
    (tmp_path / "main.c").write_text(
        '#include <math.h>\n#include <stdio.h>\n#include "m.h"\n'
        "int main(void) { float row[m_N_COLUMNS], y[m_N_OUTPUTS];"
        "for (int i = 0; i < m_N_COLUMNS; ++i) row[i] = NAN;"
        "row[m_COLUMN_a] = m_CATEGORY_a_rare; row[m_COLUMN_a_b] = 2;"
        'return m_predict_columns(row, y) || printf("%f", (double)y[0]) < 0; }\n'
    )
    subprocess.run(["gcc", "-std=c99", *STRICT_C, "m.c", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    row = dict.fromkeys(column.name for column in columns) | {"a": "rare", "a_b": 2}
    assert_allclose(float(subprocess.check_output([tmp_path / "main"])), tree.predict(row), atol=1e-5)


def test_a_text_that_stands_for_a_gap_in_onnx_yields_to_a_real_category(tmp_path):
    tree = random_tree([Column("porch", "category", ("None", "big"), marks_gaps=True)], 0, linear=True)
    given = pd.DataFrame({"porch": ["None", "", "nan", "<NA>"]})
    meant = pd.DataFrame({"porch": ["None", None, None, None]})
    assert_allclose(run_onnx_columns(tmp_path, tree, given)[0], tree.predict(meant), atol=1e-6)


def test_without_a_stage_onnx_has_an_input_for_each_feature(tmp_path):
    tree = FrozenTree.from_arrays([[1.0, -1.0]], [0.0], [[10.0], [20.0]], feature_names=["y", "c0"])
    frame = pd.DataFrame({"y": [1, 2, np.nan], "c0": [2, 1, 0]})
    assert_array_equal(run_onnx_columns(tmp_path, tree, frame)[0], tree.predict(frame))
    with pytest.raises(ValueError, match="inputs must be one of"):
        to_onnx(tree, tmp_path / "tree.onnx", inputs="raw")
