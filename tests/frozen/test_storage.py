import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import frozen_trees, rows_for, walk

from raddt_layer import FrozenTree, HardObliqueTree, storage
from raddt_layer.export import to_rules

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT = (SAMPLES / "tree_v1.json").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "tree.json"


@given(frozen_trees())
def test_round_trip_is_exact(path, tree):
    tree.save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = FrozenTree.load(path)
    for name, value in vars(loaded).items():
        assert np.array_equal(value, getattr(tree, name))


def test_a_version_1_tree_opens_whole():
    tree = FrozenTree.load(SAMPLES / "tree_v1.json")
    assert tree.to_dict() | {"version": 1} == json.loads(TEXT)
    assert_allclose(tree.predict([[0, 0], [4, 0], [40, 2]]), [[1, -1], [2.5, 0], [5, 3]])


def test_a_version_2_tree_opens_whole(path):
    tree = FrozenTree.load(SAMPLES / "tree_v2.json")
    assert "IF income is not <=50K\nAND [sex!=male] is true\nTHEN y = 2" in to_rules(tree, style="flat")
    tree.save(path)
    assert json.loads(path.read_text()) | {"version": 2} == json.loads((SAMPLES / "tree_v2.json").read_text())


@pytest.mark.parametrize(
    ("name", "levels", "read_as_version_1"),
    [
        ("zone=city", [("zone", "city")], "zone is city"),
        ("zone=city", None, "zone is city"),
        ("a=b=c", [("a=b", "c")], "[a=b=c] is true"),
        ("paid", None, "paid is true"),
    ],
)
def test_levels_are_stored_and_version_1_implies_them(name, levels, read_as_version_1):
    parts = {"feature_names": [name], "feature_levels": levels, "feature_center": [0.5], "feature_scale": [0.5]}
    tree = FrozenTree.from_arrays([[1]], [0.5], [[0], [1]], **parts)
    document = tree.to_dict()
    assert document["version"] == 4
    assert pickle.loads(pickle.dumps(tree)).feature_levels == tree.feature_levels
    document.pop("feature_levels", None)
    assert f"IF {read_as_version_1}\n" in to_rules(FrozenTree.from_dict(document | {"version": 1}), style="flat")


def test_a_version_1_state_dict_opens_whole():
    tree = HardObliqueTree(2, 2, 2, leaves="linear", task="classification")
    saved = safetensors.torch.load_file(SAMPLES / "layer_v1.safetensors")
    x, hard, soft = (saved.pop(name) for name in ("x", "hard", "soft"))
    tree.load_state_dict(saved)
    torch.testing.assert_close((tree.eval()(x), tree.routing_weights(x)), (hard, soft))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(path, encoding):
    document = json.loads(TEXT, parse_float=lambda text: int(float(text)) if text.endswith(".0") else float(text))
    text = json.dumps(document, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert FrozenTree.load(path) == FrozenTree.from_dict(json.loads(TEXT))


def changed(**changes):
    return json.dumps(json.loads(TEXT) | changes)


DAMAGED = [
    (TEXT[:100], "not valid JSON"),
    ("", "not valid JSON"),
    ("[1]", "raddt-tree"),
    ("[" * 100_000, "nested too deeply"),
    (TEXT.replace('"version": 1', '"version": 1, "version": 1'), "appears twice"),
    (TEXT.replace('"left"', '"lift"'), "unknown key 'lift'"),
    (changed(version=5), "version 5 is newer"),
    (changed(version=3, masked=True), "unknown key 'masked'"),
    (changed(version=4, masked=1), "masked must be true or false"),
    (changed(feature_levels=[None, None]), "unknown key 'feature_levels'"),
    (changed(version=2, columns=[]), "unknown key 'columns'"),
    (changed(feature_center=[0]), "feature_center must have shape"),
    (changed(version=2, feature_levels=["ab", None]), "feature_levels must be a list of 2 entries"),
    (changed(n_features=10**12), "n_features must be"),
    (changed(n_features=3), "split_weight must have shape"),
    (changed(left=[2, 1], right=[3, 4]), "cycle"),
    (changed(left=[2, 10**30]), "node numbers from 1 to 4"),
    (changed(left=[2, 10**400]), "left must hold real numbers"),
    (changed(left=[2, 2.5]), "node numbers"),
    (changed(left=None), "left must be .* real numbers, got the entry None"),
    (changed(split_threshold=[1, "2"]), "real numbers, got the entry '2'"),
    (changed(split_threshold=[True, 2]), "real numbers, got the entry True"),
    (changed(split_threshold=[0, float("nan")]), "must be finite"),
    (changed(split_weight=[[1], [1, 2]]), "rectangular"),
    (changed(feature_names=[1, 2]), "list of strings"),
    (changed(output_map={"kind": "cube"}), "kind must be one of"),
]


@pytest.mark.parametrize(("text", "message"), DAMAGED, ids=[message for _, message in DAMAGED])
def test_a_damaged_file_names_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=f"tree.json.*{message}"):
        FrozenTree.load(path)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 30) | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["low", "high", "kind"]), inner),
    max_leaves=5,
)


@settings(max_examples=40)
@given(frozen_trees(), st.data())
def test_a_mutated_document_is_refused_or_sound(tree, data):
    for key in tree.to_dict():
        document = tree.to_dict()
        holder, place = data.draw(st.sampled_from([(document, key), *places(document[key])]))
        if data.draw(st.booleans()):
            holder[place] = data.draw(JSON_VALUES)
        else:
            del holder[place]
        try:
            loaded = FrozenTree.from_dict(document)
        except ValueError:
            continue
        x = rows_for(loaded, 5)
        with np.errstate(all="ignore"):
            assert loaded.leaf_index(x).tolist() == [walk(loaded, row)[0] for row in x]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "tree.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*tree\.json"):
        FrozenTree.from_dict(json.loads(TEXT)).save(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_a_write_protected_file_is_not_replaced(tmp_path):
    path = tmp_path / "tree.json"
    path.write_text("old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"write-protected.*tree\.json"):
        FrozenTree.from_dict(json.loads(TEXT)).save(path)
    assert path.read_text() == "old"


def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    link = tmp_path / "link"
    link.symlink_to(pipe)
    for path in (pipe, link):
        with pytest.raises(OSError, match="Not a plain file"):
            FrozenTree.from_dict(json.loads(TEXT)).save(path)
        with pytest.raises(ValueError, match="must be a plain file"):
            FrozenTree.load(path)
        assert path.is_fifo()


def test_saving_and_loading_have_the_same_size_limit(path, monkeypatch):
    tree = FrozenTree.from_dict(json.loads(TEXT))
    tree.save(path)
    monkeypatch.setattr(storage, "MAX_BYTES", path.stat().st_size)
    tree.save(path)
    assert FrozenTree.load(path) == tree
    monkeypatch.setattr(storage, "MAX_BYTES", path.stat().st_size - 1)
    for call in (tree.save, FrozenTree.load):
        with pytest.raises(ValueError, match=r"at most \d+ bytes"):
            call(path)
