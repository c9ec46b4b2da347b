"""Ctrl-C, a full disk, a broken stderr and a broken kernel cache cost no work."""

import errno
import io
import itertools
import os
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

from raddt_layer import FrozenTree, fit_tree, progress
from raddt_layer.kernels.jit import kernel
from raddt_layer.progress import Progress
from raddt_layer.training import fit, runner
from raddt_layer.training import result as finishing
from raddt_layer.training.descent.descent import MemoryDescent
from raddt_layer.training.descent.streamed import StreamedDescent
from raddt_layer.training.memory_fit import MemoryFit
from raddt_layer.training.search.oblique_moves import ObliqueMoves
from raddt_layer.training.streamed_fit import StreamedFit
from raddt_layer.training.table import Table
from raddt_layer.training.teacher import taught_rows as teaching

X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.sin(X[:, 0] * X[:, 1])
QUICK = {"depth": 2, "seed": 0, "effort": 0.1, "starts": 2}


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A job in the background starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press_ctrl_c_in(monkeypatch, owner, name):
    """At every call, so that most fits get it several times."""
    original = getattr(owner, name)

    def pressed(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, pressed)


def interrupted_result(**options):
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_tree(X, Y, **QUICK | options)
    return caught.value.result


@pytest.mark.parametrize(("owner", "name"), [(fit, "_accelerator"), (fit, "Shard"), (Table, "_measure_scaling")])
def test_ctrl_c_before_the_first_tree(owner, name, monkeypatch, tmp_path):
    press_ctrl_c_in(monkeypatch, owner, name)
    assert interrupted_result(checkpoint=tmp_path / "tree.json") is None
    assert not list(tmp_path.iterdir())


def test_ctrl_c_while_the_teacher_learns(monkeypatch):
    press_ctrl_c_in(monkeypatch, teaching, "best_teacher")
    assert interrupted_result(regularize=True).tree.n_leaves > 1


@pytest.mark.parametrize(
    ("owner", "name", "options"),
    [
        (MemoryDescent, "run", {}),
        (MemoryDescent, "run", {"n_jobs": 2, "effort": 1000, "starts": 10_000}),
        (MemoryFit, "result", {}),
        (FrozenTree, "save", {}),
        (teaching, "mix_rows", {"regularize": True, "effort": 1000}),
        (StreamedDescent, "run", {"effort": 1000, "depth": 5}),
        (StreamedFit, "result", {}),
    ],
)
def test_ctrl_c_leaves_one_tree_in_the_result_and_the_checkpoint(owner, name, options, monkeypatch, tmp_path):
    if owner in (StreamedDescent, StreamedFit):
        monkeypatch.setattr(fit, "_LARGE_ROWS", 1)
    press_ctrl_c_in(monkeypatch, owner, name)
    result = interrupted_result(checkpoint=tmp_path / "tree.json", **options)
    assert result.tree.n_leaves > 1
    assert result.tree == FrozenTree.load(tmp_path / "tree.json")
    assert result.loss == pytest.approx(np.mean((result.tree.predict(X)[:, 0] - Y) ** 2))


def test_ctrl_c_twice_while_finishing_loses_nothing(monkeypatch):
    whole = fit_tree(X, Y, **QUICK)
    press_ctrl_c_in(monkeypatch, MemoryFit, "result")
    press_ctrl_c_in(monkeypatch, finishing, "freeze")
    assert interrupted_result().tree == whole.tree


def test_a_user_who_insists_gets_the_last_saved_tree(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_PATIENCE", -1.0)
    for _ in range(2):
        press_ctrl_c_in(monkeypatch, ObliqueMoves, "regrow")
    monkeypatch.setattr(MemoryFit, "result", mock.create_autospec(MemoryFit.result, side_effect=MemoryFit.result))
    assert interrupted_result(checkpoint=tmp_path / "tree.json").tree == FrozenTree.load(tmp_path / "tree.json")
    assert MemoryFit.result.call_count == 1


def test_a_fit_runs_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fit_tree, X, Y, **QUICK).result().tree == fit_tree(X, Y, **QUICK).tree


def test_a_full_disk_does_not_lose_the_fit(tmp_path):
    whole = fit_tree(X, Y, **QUICK)
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        with pytest.warns(RuntimeWarning, match="tree.json' could not be written"):
            assert fit_tree(X, Y, checkpoint=tmp_path / "tree.json", **QUICK).tree == whole.tree
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning) as caught:
            fit_tree(X, Y, checkpoint=tmp_path / "tree.json", **QUICK)
    assert caught.value.result.tree == whole.tree


def test_the_checkpoint_is_written_once_there_is_room_again(tmp_path):
    writes = itertools.chain([OSError(errno.ENOSPC, "No space left on device")], itertools.repeat(None))
    with mock.patch("os.fsync", side_effect=writes), pytest.warns(RuntimeWarning, match="could not be written"):
        result = fit_tree(X, Y, checkpoint=tmp_path / "tree.json", **QUICK)
    assert FrozenTree.load(tmp_path / "tree.json") == result.tree


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_no_checkpoint(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"checkpoint must be .* but a pipe"):
        fit_tree(X, Y, checkpoint=tmp_path / "pipe", **QUICK)


@pytest.mark.parametrize(
    "options", [{"effort": 1001}, {"starts": 10_001}, {"alphas": [1.0] * 1001}, {"alphas": itertools.count(1)}]
)
def test_limits(options):
    with pytest.raises(ValueError, match=rf"{next(iter(options))} must be .* 10?,000, got"):
        fit_tree(X, Y, **QUICK | options)


def test_no_further_start_is_grown_when_the_time_is_up():
    result = fit_tree(X, Y, depth=2, starts=100, n_jobs=10**6, max_seconds=1e-9)
    assert [candidate.start for candidate in result.history] == [0]


def test_mixing_rows_can_be_stopped():
    with pytest.raises(runner.TimeIsUp):
        teaching.mix_rows(X, 1000, 0.3, np.random.default_rng(0), mock.Mock(side_effect=[None, runner.TimeIsUp]))


@pytest.mark.parametrize(("show", "terminal"), list(itertools.product([True, False, None], [True, False])))
def test_a_log_gets_frames_only_if_asked(show, terminal, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", mock.Mock(wraps=io.StringIO(), isatty=lambda: terminal))
    with Progress("work", show) as bar:
        bar.advance(0.5, note="half")
    assert ("work:  50%" in sys.stderr.getvalue()) == (terminal if show is None else show)


@pytest.mark.parametrize("show", [True, None])
def test_a_bar_needs_no_stderr(show, monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (None, closed, mock.Mock(write=mock.Mock(side_effect=BrokenPipeError))):
        monkeypatch.setattr(sys, "stderr", stream)
        with Progress("work", show) as bar:
            bar.advance(0.25)
        assert bar.done == 0.25


def double(number):
    return 2 * number


def fresh_kernel():
    """As a new process would have it."""
    double.__qualname__ = "double"
    return kernel(double)


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-50], lambda data: data[:200] + bytes(100) + data[300:]],
    ids=["emptied", "cut short", "with a hole"],
)
def test_a_broken_kernel_cache_is_rebuilt(files, damage, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    fresh_kernel()(1)
    (path,) = tmp_path.rglob(files)
    path.write_bytes(damage(path.read_bytes()))
    for hits in (0, 1):
        compiled = fresh_kernel()
        assert compiled(21) == 42
        assert compiled.stats.cache_hits.total() == hits
