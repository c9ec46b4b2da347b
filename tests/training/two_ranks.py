"""Run by test_distributed.py as each of two processes. An assertion that fails ends it with an error."""

import copy
import os
import tempfile
import threading
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from raddt_layer import HardObliqueTree, fit_tree

RANK, QUICK = int(os.environ["RANK"]), {"effort": 0.1, "starts": 1, "progress": False}
X = np.random.default_rng(0).normal(size=(2000, 3)) * [1, 100, 1]
X = X[np.argsort(X[:, 0])]  # so that no shard is like the whole
Y = np.abs(X[:, 0] + X[:, 1] / 100)


def own(array, cut):
    return array[cut:] if RANK else array[:cut]


def fitted_together(y, cut, **options):
    result, trees = fit_tree(own(X, cut), own(y, cut), **QUICK | options), [None, None]
    dist.all_gather_object(trees, result.tree)
    assert trees[0] == trees[1]
    return result


def fits():
    for cut in (300, 2000):  # uneven, and empty. Rank 0 has no rows further down
        result = fitted_together(Y, cut, depth=5)
        leaf = result.tree.leaf_index(X)
        assert np.allclose(result.tree.leaf_bias[:, 0], np.bincount(leaf, Y) / np.bincount(leaf))
        assert np.allclose(result.tree.feature_scale, X.std(axis=0))
        assert result.loss == pytest.approx(np.mean((result.tree.predict(X)[:, 0] - Y) ** 2))
        assert result.loss < 0.02
    labels = np.array(["low", "middle", "high"])[np.digitize(X[:, 0], [-1, 1])]  # rank 0 sees one class
    tree = fitted_together(labels, 100, depth=2, task="classification").tree
    assert np.mean(np.array(tree.class_names)[tree.predict(X).argmax(axis=1)] == labels) > 0.98
    assert fitted_together(Y, 0, depth="auto", leaves="linear", regularize=True).loss < 0.01
    fitted_together(Y, 300, depth=8, effort=1000, max_seconds=0.5 if RANK else None)
    with pytest.raises(ValueError, match="X must be finite"):
        fit_tree(own(X, 300) * (np.nan if RANK else 1), own(Y, 300), depth=1)
    with pytest.raises(ValueError, match="depth must be the same on all ranks, but rank 0 has 1"):
        fit_tree(own(X, 300), own(Y, 300), depth=1 + RANK)
    with pytest.raises(ValueError, match="text labels on all ranks or on none"):
        fit_tree(own(X, 300), own(labels if RANK else Y > 1, 300), depth=1, task="classification")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(b"an earlier tree")
        with pytest.raises(FileExistsError):  # only rank 0 looks
            fit_tree(own(X, 300), own(Y, 300), depth=1, checkpoint=file.name)
    with pytest.raises(ValueError, match="same columns on all ranks"):
        fit_tree(own(X, 300)[:, RANK:], own(Y, 300), depth=1)


def layer():
    """Two ranks act as one process does on both batches."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(3, 4), HardObliqueTree(4, 2, 3, leaves="linear"))
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for cut in (16, 3, 0):
        x = torch.randn(32, 3) + torch.arange(32)[:, None] / 8
        alone(x).square().sum().backward()
        (2 * shared(own(x, cut)).square().sum()).backward()
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(shared.module.state_dict(), alone.state_dict())
    with shared.join():  # rank 0 runs out of batches
        for _ in range(1 + RANK):
            shared(x).sum().backward()


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.encoder, self.tree = reentrant, nn.Linear(3, 4), HardObliqueTree(4, 2, 3)

    def forward(self, x):
        if self.reentrant is None:
            return self.tree(self.encoder(x))
        return checkpoint(self.tree, self.encoder(x), use_reentrant=self.reentrant)


def checkpointed_layer():
    """Recomputing changes neither gradients nor statistics, though the tree was since called outside the wrapper."""
    for reentrant, (rows, cut) in product((True, False), [(32, 16), (32, 0), (5, 2)]):
        plain, recomputed = (nn.parallel.DistributedDataParallel(Checkpointed(kind)) for kind in (None, reentrant))
        x = torch.randn(rows, 3) + torch.arange(rows)[:, None] / 8
        for model in (plain, recomputed):
            loss = model(own(x, cut)).square().sum()
            model.module.tree(torch.arange(40.0).reshape(10, 4))
            loss.backward()
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, recomputed)))
        torch.testing.assert_close(plain.state_dict(), recomputed.state_dict())
        copy.deepcopy(recomputed.module)  # holds no process group


def death():
    if RANK:
        threading.Timer(0.5, os._exit, [0]).start()
    with pytest.raises(RuntimeError, match="another rank has died"):
        fit_tree(own(X, 300), own(Y, 300), depth=8, **QUICK | {"effort": 1000})


if __name__ == "__main__":
    fits()  # the first fit starts the process group
    layer()
    checkpointed_layer()
    dist.barrier()
    print(f"rank {RANK} passed", flush=True)
    death()
    print("and outlived the other", flush=True)
