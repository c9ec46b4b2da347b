import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from oracle import HOSTILE_NAMES, frozen_trees, random_layer, rows_for

from raddt_layer import FrozenTree, OutputMap, fit_tree
from raddt_layer.export import plot_history, plot_regions, plot_tree
from raddt_layer.export.plot.regions import leaf_polygons

plt.switch_backend("agg")
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def assert_legible(ax):
    """Returns the number of nodes drawn. Each but the root must have its "yes" or "no"."""
    ax.figure.canvas.draw()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts if text.get_bbox_patch()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    plt.close(ax.figure)
    words = [text.get_text() for text in ax.texts]
    assert words.count("yes") == words.count("no") == len(boxes) // 4
    return len(boxes) - 2 * words.count("yes")


@settings(max_examples=15)
@given(frozen_trees())
def test_any_tree_is_drawn_without_overlap(tree):
    assert assert_legible(plot_tree(tree, max_depth=20)) == 2 * tree.n_leaves - 1


def test_deep_levels_fold_and_given_axes_are_used():
    tree, ax = random_layer(depth=12, leaves="linear").freeze(), plt.subplots(figsize=(9, 7))[1]
    assert plot_tree(tree, ax=ax) is ax
    assert sum(text.get_text() == "… 256 leaves" for text in ax.texts) == 16
    assert assert_legible(ax) == 31
    assert tree._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="max_depth=12 would draw more than"):
        plot_tree(tree, max_depth=12)


@given(frozen_trees().filter(lambda tree: tree.n_features > 1))
def test_regions_are_exact(tree):
    point, rng = rows_for(tree, 1)[0], np.random.default_rng(0)
    polygons, _ = leaf_polygons(tree, [1, 0], point, np.array([[-3.0, 3.0], [-1.0, 2.0]]))
    areas = [np.sum(p[:, 0] * np.roll(p[:, 1], -1) - p[:, 1] * np.roll(p[:, 0], -1)) / 2 for p in polygons]
    assert sum(areas) == pytest.approx(18)
    for polygon in polygons:
        rows = np.tile(point, (30, 1))
        rows[:, [1, 0]] = rng.dirichlet(np.full(len(polygon), 0.3), 30) @ (
            0.999 * polygon + 0.001 * polygon.mean(axis=0)
        )
        assert len(set(tree.leaf_index(rows))) == 1


@settings(max_examples=15)
@given(frozen_trees().filter(lambda tree: tree.n_features > 1))
def test_any_trees_regions_are_drawn(tree):
    x, out = rows_for(tree), tree.predict(rows_for(tree))
    ax = plot_regions(tree, x, out.argmax(axis=1) if tree.output_map == OutputMap("log_softmax") else out)
    ax.figure.canvas.draw()
    assert np.array_equal(ax.collections[-1].get_offsets(), x[:, :2])
    plt.close(ax.figure)


def test_names_are_never_markup():
    n = len(HOSTILE_NAMES)
    names = {"feature_names": HOSTILE_NAMES, "class_names": HOSTILE_NAMES, "output_map": OutputMap("log_softmax")}
    tree = FrozenTree.from_arrays(np.eye(n)[[6]], [0], np.eye(n)[[6, 8]], **names)
    assert assert_legible(plot_tree(tree)) == 3
    ax = plot_regions(tree, features=(HOSTILE_NAMES[6], 5))
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [HOSTILE_NAMES[6], "_low"]
    with pytest.raises(ValueError, match="features must be two different"):
        plot_regions(tree, features=("nope", 0))


def test_history():
    x = np.random.default_rng(0).normal(size=(100, 2))
    result = fit_tree(x, np.sin(x).sum(axis=1), depth=2, starts=1, alphas=[2, 20], seed=0)
    soft, hard, final = plot_history(result).lines
    assert soft.get_xydata().tolist() == [[c.alpha, c.soft_loss] for c in result.history[1:3]]
    assert hard.get_xydata().tolist() == [[c.alpha, c.exact_loss] for c in result.history[1:3]]
    assert final.get_ydata()[0] == pytest.approx(result.loss)


def test_history_of_limited_splits():
    x = np.random.default_rng(0).normal(size=(100, 2))
    result = fit_tree(x, x.sum(axis=1), depth=1, max_features_per_split=2, effort=0.1, seed=0)
    (line,) = plot_history(result).lines
    assert line.get_ydata()[0] > line.get_ydata()[-1] == pytest.approx(result.loss)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="extra 'plot'"):
        plot_tree(random_layer().freeze())
