"""The manual's snippets print what it shows, the examples do their jobs, and each controller meets its tolerance."""

import ast
import doctest
import gzip
import importlib
import json
import re
import runpy
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from manual import Snippet, snippets
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.linalg import expm

from raddt_layer import FrozenTree

pytestmark = pytest.mark.filterwarnings("error:The controller M.* ITS TOLERANCE")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {page.name: found for page in PAGES if (found := snippets(page.read_text(encoding="utf-8")))}
SOURCES = [*ROOT.glob("raddt_layer/**/*.py"), *ROOT.glob("integrations/**/*.py")]
WITH_EXAMPLES = sorted(path.relative_to(ROOT) for path in SOURCES if b">>> " in path.read_bytes())


@pytest.fixture
def saved(monkeypatch):
    """The axes of each figure that is saved, by the name of its file."""
    axes, savefig = {}, Figure.savefig

    def record(figure, path, **options):
        savefig(figure, path, **options)
        axes[Path(path).name] = figure.axes

    monkeypatch.setattr(Figure, "savefig", record)
    return axes


def curve(ax, label):
    return next(line.get_ydata() for line in ax.lines if line.get_label() == label)


def assert_draws_the_rules(ax, out):
    """The plot has a box for each node of the printed rules."""
    assert len(ax.patches) == 2 * out.count("ELSE") + 1 > 1


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for snippet in SNIPPETS[page]:
        exec(compile(snippet.code, page, "exec"), namespace)
        snippet.assert_shows(capsys.readouterr().out)


def test_a_wrong_output_is_noticed():
    shown = "IF h1 <= 0.5 THEN\n    a\nELSE\n    b\n3 leaves: 97.1%\n...\n1,200 bytes\n"
    exact, trained = Snippet("", "", shown), Snippet("", "10", shown)
    exact.assert_shows(shown.replace("97.1", "97.9").replace("...", "two\nlines"))
    trained.assert_shows(shown.replace("97.1", "90").replace("h1 <= 0.5", "h2 - h1 <= -3"))
    for snippet, right, wrong in [
        (exact, "97.1", "90"),
        (exact, "h1", "h2"),
        (exact, "3 leaves", "4 leaves"),
        (exact, "bytes", "bytes more"),
        (trained, "1,200", "1,400"),
        (trained, "IF h1 <= 0.5 THEN\n    a\nELSE\n    b\n", ""),
    ]:
        with pytest.raises(AssertionError, match="the manual shows"):
            snippet.assert_shows(shown.replace(right, wrong))


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=str)
def test_the_examples_in_docstrings(path):
    """doctest's own search would pass over the public classes, whose `__module__` is their package."""
    name = ".".join(path.with_suffix("").parts).replace("integrations", "raddt_integrations")
    names = vars(importlib.import_module(name.removesuffix(".__init__")))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            runner.run(doctest.DocTestParser().get_doctest(ast.get_docstring(node) or "", names, name, str(path), 0))
    assert runner.tries > 0
    assert runner.failures == 0


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert float(re.search(r"step 2000 .* ([\d.]+)%", out)[1]) > 93
    assert all(f"class {digit} " in out for digit in range(10))
    table, cart = map(float, re.search(r"accuracy ([\d.]+)%; .* ([\d.]+)%", out).groups())
    assert table > cart


def test_table_to_c(tmp_path, capsys, saved):
    runpy.run_path(str(ROOT / "examples/table_to_c.py"))["main"](tmp_path)
    out = capsys.readouterr().out
    assert float(re.search(r" 0 failures, at most (\S+)", out)[1]) < 1e-3
    assert_draws_the_rules(saved["tree.png"][0], out)


def test_csv_to_sql(tmp_path, capsys, saved):
    runpy.run_path(str(ROOT / "examples/csv_to_sql.py"))["main"](tmp_path, effort=0.1)
    out = capsys.readouterr().out
    assert "made up" in out
    assert "{monthly, trial}" in out or "{one year, two years}" in out
    assert float(re.search(r"375 rows, at most (\S+)", out)[1]) < 1e-12
    assert_draws_the_rules(saved["tree.png"][0], out)


def test_csv_to_sql_reads_files_as_spreadsheets_save_them(tmp_path):
    read_table = runpy.run_path(str(ROOT / "examples/csv_to_sql.py"))["read_table"]

    def read(text, saved_as="utf-8", target="y", decimal=".", encoding="utf-8-sig"):
        (tmp_path / "table.csv").write_bytes(text.encode(saved_as))
        return read_table(tmp_path / "table.csv", target, decimal, encoding).to_csv(index=False)

    plain = "net fee,town,y\n1.5,Köln,a\n,Bonn,b\n"
    semicolons = plain.replace(",", ";")
    commas = semicolons.replace(".", ",")
    assert read(plain).splitlines() == plain.splitlines()
    assert read(semicolons.replace("\n", "\r\n;;\r\n\r\n"), "utf-8-sig") == read(plain)
    assert read(plain.replace(",", "\t")) == read(plain)
    assert read(commas, "cp1252", decimal=",", encoding="cp1252") == read(plain)
    for arguments, message in [
        ((commas,), "--decimal"),
        ((plain, "cp1252"), "--encoding"),
        ((plain, "utf-8", "price"), "no column 'price'"),
        ((",,\n" + plain,), "Its first line names"),
        (("\n" + plain,), "first line"),
        (("",), "cannot read"),
    ]:
        with pytest.raises(SystemExit, match=message):
            read(*arguments)


def test_cartpole_rules(tmp_path, capsys, saved):
    runpy.run_path(str(ROOT / "examples/cartpole_rules.py"))["main"](tmp_path, steps=20_000)
    out = capsys.readouterr().out
    assert "action = push left" in out
    assert float(re.search(r"(\d+) of 500", out)[1]) > 50  # random play gets 22
    assert_draws_the_rules(saved["cartpole.png"][0], out)


def test_servo_to_c(tmp_path, capsys, saved):
    runpy.run_path(str(ROOT / "examples/servo_to_c.py"))["main"](
        tmp_path, effort=0.01, max_excess_cost=0.05, max_seconds=1e-9
    )
    out = capsys.readouterr().out
    assert float(re.search(r"Peak torque (\S+)", out)[1]) <= 78.54
    assert float(re.search(r"at most (\S+) V from Python", out)[1]) < 0.1
    angle = saved["servo.png"][0]
    assert_allclose(curve(angle, "compiled C"), curve(angle, "exact MPC"), atol=0.2 * max(curve(angle, "setpoint")))


def test_reactor(tmp_path, capsys, saved):
    example = runpy.run_path(str(ROOT / "examples/reactor.py"))
    stated = json.loads(example["PROBLEM"].read_text(encoding="utf-8"))
    point = np.concatenate([stated["x_op"], stated["u_op"], stated["measured_op"], [example["INLET_FLOW"]]])

    def derivatives(arguments):
        return np.array(example["derivatives"](0, arguments[:3], arguments[3:5], *arguments[5:]))

    slopes = [(derivatives(point + h) - derivatives(point - h)) / (2 * h.sum()) for h in np.diag(1e-6 * point)]
    after_one_minute = expm(np.pad(np.transpose(slopes), ((0, 4), (0, 0))))[:3]
    model = np.hstack([stated[key] for key in ("A", "B", "B_measured", "B_unmeasured")])
    assert_allclose(after_one_minute, model, rtol=1e-3, atol=1e-9)

    example["main"](tmp_path, effort=0.01)
    assert float(re.search(r"offset is (\S+) %", capsys.readouterr().out)[1]) < 0.1
    concentration = saved["reactor.png"][0]
    assert curve(concentration, "the controller")[-1] == pytest.approx(curve(concentration, "setpoint")[-1], rel=1e-2)


def test_reactor_to_c(tmp_path, capsys, saved):
    """So little work gives a poor controller, which is only asked for a step where the reactor is stable."""
    example = runpy.run_path(str(ROOT / "examples/reactor_to_c.py"))
    example["SETPOINTS"][:10], example["SETPOINTS"][10:] = 335, 338
    with pytest.warns(UserWarning, match="ITS TOLERANCE"):
        example["main"](tmp_path, effort=0.01, max_solves=500, max_seconds=0.01)
    out = capsys.readouterr().out
    assert int(re.search(r"solved (\d+) times", out)[1]) <= 500
    assert float(re.search(r"Peak temperature (\S+)", out)[1]) < 372
    assert float(re.search(r"at most (\S+) K from Python", out)[1]) < 0.01
    peak = max(curve(saved["reactor_to_c.png"][0], "compiled C"))
    assert peak == pytest.approx(float(re.search(r"Peak temperature (\S+)", out)[1]), abs=0.5)


def test_nonlinear_mpc(capsys):
    runpy.run_path(str(ROOT / "examples/nonlinear_mpc.py"))["main"](
        effort=0.1, max_seconds=1e-9, max_solves=1000, max_excess_cost=0.02
    )
    assert re.search(r"diverged +0 %", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:the tree falls well short")
def test_lander_to_c(tmp_path, capsys, saved):
    """So short a run does not land, but the C must fly as the tree does."""
    runpy.run_path(str(ROOT / "examples/lander_to_c.py"))["main"](tmp_path, steps=1, effort=0.001, episodes=1)
    tree, env = FrozenTree.load(tmp_path / "lander.json"), gym.make("LunarLander-v3")
    observation, _ = env.reset(seed=1000)
    actions, total, ends = [], 0, [False]
    while not any(ends):
        actions.append(int(tree.predict(observation)[0]))
        observation, reward, *ends, _ = env.step(actions[-1])
        total += reward
    assert len(set(actions)) > 1
    assert float(re.search(r"mean return (-?\d+)", capsys.readouterr().out)[1]) == pytest.approx(total, abs=0.5)
    assert any("climb" in text.get_text() for text in saved["lander.png"][0].texts)


@pytest.mark.filterwarnings("ignore:the tree falls well short")
def test_small_landers(tmp_path, capsys, saved):
    def report_in(out):
        return map(float, re.search(r"return: (\S+) .* teacher: (\S+); leaves: (\d+); weights: (\d+)", out).groups())

    runpy.run_path(str(ROOT / "examples/lander_rules.py"))["main"](effort=0.02)
    out = capsys.readouterr().out
    student, teacher, n_leaves, n_weights = report_in(out)
    assert teacher > 150
    assert student > -50  # random actions get about -180
    assert "action = main engine" in out
    assert out.count("action = ") == n_leaves <= 8
    assert n_weights <= 2 * (n_leaves - 1)

    example = runpy.run_path(str(ROOT / "examples/return_against_size.py"))
    example["main"](tmp_path / "sizes.png", sizes=[(2, 1)], effort=0.002)
    student, teacher, _, n_weights = report_in(capsys.readouterr().out)
    (axes,) = saved["sizes.png"]
    assert [(text.get_text(), text.xy) for text in axes.texts] == [("2 / 1", pytest.approx((n_weights, student), 1e-4))]
    assert_allclose(curve(axes, "teacher"), teacher, rtol=1e-4)


def test_text_head(tmp_path, capsys):
    """With a tiny encoder of random weights, so that nothing is downloaded."""
    import transformers

    example = runpy.run_path(str(ROOT / "examples/text_head.py"))
    words = Counter(word for text, _ in example["docstrings"]() for word in re.findall("[a-z]+", text.lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict(words.most_common(500))]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path / "encoder"
    )
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "encoder")
    results = []
    for _ in range(2):  # the second run finds the first one's checkpoint
        example["main"](str(tmp_path / "run"), tmp_path / "encoder", steps=20)
        results.append(re.search(r"Hard test accuracy.*\nAgreement.*", capsys.readouterr().out)[0])
    assert results[0] == results[1]


def test_convert_block(tmp_path, capsys):
    """With a tiny model of random weights, so that nothing is downloaded."""
    import transformers

    sizes = {"vocab_size": 128, "n_embd": 8, "n_layer": 4, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    transformers.GPT2Tokenizer(vocab={chr(code): code for code in range(128)}, merges=[]).save_pretrained(tmp_path)
    runpy.run_path(str(ROOT / "examples/convert_block.py"))["main"](tmp_path, steps=5, n_passages=4)
    dense, *trees = map(float, re.findall(r": (\S+)\n", capsys.readouterr().out))
    assert trees == pytest.approx([dense, dense], rel=0.01)


def test_image_head(tmp_path, capsys, saved):
    """On made-up images, in which class k is a bright stripe in the k-th place."""
    labels = np.arange(200, dtype=np.uint8) % 10
    images = np.random.default_rng(0).integers(0, 50, (200, 28, 28), np.uint8)
    images[np.arange(200), 2 * labels + 4] = 255
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    runpy.run_path(str(ROOT / "examples/image_head.py"))["main"](tmp_path, tmp_path, steps=30)
    assert float(re.search(r"again: (\S+)% right", capsys.readouterr().out)[1]) > 90
    assert any("sneaker" in text.get_text() for text in saved["fashion_tree.png"][0].texts)


def test_soft_to_hard(tmp_path, saved):
    runpy.run_path(str(ROOT / "examples/soft_to_hard.py"))["main"](tmp_path)
    *soft, hard = (np.unique(ax.images[0].get_array().reshape(-1, 3), axis=0) for ax in saved["soft_to_hard.png"])
    assert len(hard) == 4 < min(map(len, soft))  # one colour for each leaf, and blends of them


def test_language_model(tmp_path, capsys, saved):
    runpy.run_path(str(ROOT / "examples/language_model.py"))["main"](tmp_path, steps=30)
    assert float(re.search(r"Test loss: (\S+)", capsys.readouterr().out)[1]) < 3.5  # a uniform guess has 4.85
    assert all(np.ptp(ax.images[0].get_array()) > 0 for ax in saved["experts.png"][:2])
