import io
import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from oracle import HOSTILE_NAMES, frozen_trees, random_layer, rows_for
from PIL import Image
from raw_cases import COLUMNS, random_tree, raw_rows

from raddt_layer import FrozenTree, OutputMap, fit_tree
from raddt_layer.export import explain, plot_history, plot_regions, plot_tree
from raddt_layer.export.plot.boxes import PATH_COLOUR
from raddt_layer.export.plot.regions import leaf_polygons

plt.switch_backend("agg")
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def is_answer(part):
    return isinstance(part, plt.Text) and part.get_bbox_patch() is not None


def contents(ax):
    """For each box, the root's first: its texts from the top, and its pictures."""
    found = []
    for box in (patch.get_window_extent() for patch in ax.patches):
        texts = [text.get_text() for text in ax.texts if box.contains(*text.get_window_extent().min)]
        found.append(
            (texts, [image.get_array() for image in ax.images if box.contains(*image.get_window_extent().min)])
        )
    return found


def path_notes(ax):
    return [text.get_text() for text in ax.texts if text.get_color() == PATH_COLOUR]


def assert_legible(ax):
    """Returns the number of nodes drawn. Each but the root must have its "yes" or "no"."""
    ax.apply_aspect()
    for answer in filter(is_answer, ax.texts):
        answer.update_bbox_position_size(ax.figure.canvas.get_renderer())
    boxes = [patch.get_window_extent() for patch in ax.patches]
    parts = [part.get_window_extent() for part in [*ax.images, *ax.texts] if not is_answer(part)]
    assert all(any(box.contains(*part.min) and box.contains(*part.max) for box in boxes) for part in parts)
    boxes += [text.get_bbox_patch().get_window_extent() for text in ax.texts if is_answer(text)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    plt.close(ax.figure)
    words = [text.get_text() for text in ax.texts]
    assert words.count("yes") == words.count("no") == len(boxes) // 4
    return len(boxes) - 2 * words.count("yes")


@settings(max_examples=12)
@given(frozen_trees())
def test_any_tree_is_drawn_without_overlap(tree):
    x = rows_for(tree, 3)
    ax = plot_tree(tree, max_depth=20, x=x, pictures=np.ones((len(x), 2, 5)), path_of=x[0])
    assert assert_legible(ax) == 2 * tree.n_leaves - 1


def test_deep_levels_fold_and_given_axes_are_used():
    tree, ax = random_layer(depth=12, leaves="linear").freeze(), plt.subplots(figsize=(9, 7))[1]
    assert plot_tree(tree, ax=ax) is ax
    assert sum(text.get_text() == "… 256 leaves" for text in ax.texts) == 16
    assert assert_legible(ax) == 31
    with pytest.raises(ValueError, match="max_depth=12 would draw more than"):
        plot_tree(tree, max_depth=12)


# Four classes along a line, with three rows each. A row's picture is as bright as its number.
LINE = FrozenTree.from_arrays(
    np.ones((3, 1)),
    [5.5, 2.5, 8.5],
    np.eye(4),
    class_names=["$a^{$", "b", "c", "d"],
    output_map=OutputMap("log_softmax"),
)
X = (np.arange(12) + np.tile([0, 0, 0.2], 4))[:, None]
GREYS = np.broadcast_to(np.arange(12, dtype=np.uint8)[:, None, None] * 20, (12, 5, 6)).copy()
GREYS[:, 0, :2] = 0, 255
COLOURED = np.stack([GREYS] * 3, axis=-1)


def test_a_notebook_shows_the_default_plot_and_leaves_no_figure_open():
    shown = np.asarray(Image.open(io.BytesIO(LINE._repr_png_())))
    assert not plt.get_fignums()
    canvas = plot_tree(LINE).figure.canvas
    canvas.draw()
    assert np.array_equal(shown, canvas.buffer_rgba())


def test_a_box_begins_with_its_classes():
    firsts = [texts[0] for texts, _ in contents(plot_tree(LINE))]
    assert firsts == ["x0 ≤ 5.5", '"$a^{$", b', "c, d", "$a^{$", "b", "c", "d"]
    assert contents(plot_tree(LINE, max_depth=1))[2][0] == ["c, d", "… 2 leaves"]


@pytest.mark.parametrize(
    "pictures",
    [
        GREYS,
        COLOURED / 255,
        torch.tensor(GREYS[:, None] / 255, requires_grad=True),
        (torch.tensor(COLOURED).permute(0, 3, 1, 2) - 70.0) / 50,
        [Image.fromarray(picture).convert("CMYK") for picture in COLOURED],
    ],
)
def test_pictures_are_central_and_cover_the_classes(pictures):
    boxes = contents(plot_tree(LINE, x=X, pictures=pictures, max_depth=1))
    rows = [[round(picture[4, 5, 2] * 255 / 20, 3) for picture in shown] for _, shown in boxes]
    assert rows == [[1, 4, 7, 10], [1, 4, 0, 3], [7, 10, 6, 9]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pictures": GREYS}, "pictures needs x"),
        ({"x": X, "pictures": GREYS[:5]}, "each of the 12 rows of x, got 5"),
        ({"x": X, "pictures": iter(GREYS)}, "each of the 12 rows of x, got a"),
        ({"x": X, "pictures": GREYS.reshape(12, 30)}, r"pictures must each have the shape .* got \(30,\)"),
        ({"x": X, "pictures": GREYS * np.nan}, "pictures must"),
        ({"x": GREYS, "pictures": GREYS}, "rows do not fit"),
        ({"path_of": X}, "path_of must be one row"),
        ({"path_of": [np.nan]}, "path_of must be one row"),
    ],
)
def test_bad_pictures_and_paths_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot_tree(LINE, **arguments)
    assert not plt.get_fignums()


def test_a_path_is_marked_past_the_depth_limit_in_the_spread_of_x():
    ax = plot_tree(LINE, x=[[0], [4]], path_of=[9], max_depth=0)
    assert path_notes(ax) == ["x0 = 9\n1.8 sd from the split", "x0 = 9\n0.25 sd from the split"]
    is_marked = [plt.matplotlib.colors.same_color(patch.get_edgecolor(), PATH_COLOUR) for patch in ax.patches]
    marked = [texts[0] for texts, _ in itertools.compress(contents(ax), is_marked)]
    assert marked == ["x0 ≤ 5.5", "c, d", "d"]
    assert sum(line.get_color() == PATH_COLOUR for line in ax.lines) == 2
    assert assert_legible(ax) == 5
    assert path_notes(plot_tree(LINE, path_of=[9]))[0] == "x0 = 9\n3.5 from the split"
    assert assert_legible(plot_tree(LINE.prune([0, 1, 2]), x=X, pictures=GREYS, path_of=[9])) == 1


def test_a_raw_rows_path_says_what_explain_says():
    tree, table = random_tree(COLUMNS, n_splits=6), raw_rows(COLUMNS, 3)
    for _, row in table.iterrows():
        notes = [line.split("  # ")[1] for line in str(explain(tree, row, digits=3)).splitlines() if "  # " in line]
        assert [note.replace("\n", ", ") for note in path_notes(plot_tree(tree, path_of=row))] == notes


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


@settings(max_examples=12)
@given(frozen_trees().filter(lambda tree: tree.n_features > 1))
def test_any_trees_regions_are_drawn(tree):
    x, out = rows_for(tree), tree.predict(rows_for(tree))
    y = out.argmax(axis=1) if tree.output_map == OutputMap("log_softmax") else out
    ax = plot_regions(tree, x, y, ax=plt.figure(dpi=20).add_subplot())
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
