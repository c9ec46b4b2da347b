"""Tree heads beside `nn.Linear`: on images, on letters, on frozen sentence embeddings, and with 260 classes."""

import runpy
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from common import ROOT, load, markdown, parser, publish, remembered, split, use_one_thread
from docstrings import embeddings
from torch import nn
from torch.nn.functional import cross_entropy

from raddt_layer import AlphaScheduler, HardObliqueTree, parameter_groups, topology

RATES = (3e-3, 1e-2, 3e-2)
SEEDS = range(3)
VALIDATION_SEED = 3  # each head's rate is chosen on the training rows of another split, of which a part is held out
LINEAR_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the steps of `from_linear`, so many go to the linear head
SHOES = [5, 7, 9]
IMAGE_EXAMPLE = runpy.run_path(str(ROOT / "examples/image_head.py"))


class Task(NamedTuple):
    data: Callable  # from a seed to the rows and labels for training, and those for testing
    encoder: Callable
    sizes: tuple  # the head's features and classes
    steps: int
    depth: int  # of the complete tree with constant leaves


@cache
def images(part):
    return IMAGE_EXAMPLE["read"](IMAGE_EXAMPLE["DATA"], part)


def fashion(seed):
    x, y = images("train")
    train = np.random.default_rng(seed).permutation(len(x))[:20_000]
    return x[train], y[train], *images("t10k")


def letters(folder, seed):
    X, y, X_test, y_test = split(*load(folder, "letter"), seed)
    x, x_test = (torch.tensor((rows - X.mean(axis=0)) / X.std(axis=0)).float() for rows in (X, X_test))
    return x, torch.tensor(y).long(), x_test, torch.tensor(y_test).long()


def sentences(seed):
    x, y = map(torch.tensor, embeddings())
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [1500])
    return x[train], y[train], x[test], y[test]


def joined_rows(folder, seed):
    """A letter row beside a pendigits row, labelled by both. No part of a test row is in a training row."""
    rng, features, labels = np.random.default_rng(seed), [], []
    for name in ("letter", "pendigits"):
        X, y = load(folder, name)
        train, test = np.split(rng.permutation(len(X)), [len(X) * 3 // 4])
        rows = np.append(rng.choice(train, 20_000), rng.choice(test, 5000))
        features.append((X[rows] - X[train].mean(axis=0)) / X[train].std(axis=0))
        labels.append(y[rows])
    x, y = torch.tensor(np.hstack(features)).float(), torch.tensor(10 * labels[0] + labels[1]).long()
    return x[:20_000], y[:20_000], x[20_000:], y[20_000:]


def mlp(n_features, n_outputs):
    return nn.Sequential(nn.Linear(n_features, 128), nn.ReLU(), nn.Linear(128, n_outputs))


def train(model, x, y, steps, rate, groups=False):
    optimizer = torch.optim.AdamW(parameter_groups(model) if groups else model.parameters(), rate)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]
    if isinstance(model[-1], HardObliqueTree):
        schedulers.append(AlphaScheduler(model, steps))
    for _ in range(steps):
        batch = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return model


def linear(task, x, y, rate):
    return train(nn.Sequential(task.encoder(), nn.Linear(*task.sizes)), x, y, task.steps, rate)


def from_linear(task, x, y, rate, share):
    first_steps = round(share * task.steps)
    encoder, head = linear(task._replace(steps=first_steps), x, y, rate)
    with torch.no_grad():
        tree = HardObliqueTree.from_linear(head, encoder(x))
    model = nn.Sequential(encoder, tree)
    return model if share == 1 else train(model, x, y, task.steps - first_steps, rate)


def complete(task, x, y, rate):
    tree = HardObliqueTree(*task.sizes, task.depth, task="classification")
    return train(nn.Sequential(task.encoder(), tree), x, y, task.steps, rate)


def shared(task, x, y, rate):
    tree = HardObliqueTree(*task.sizes, 4, leaves="shared", task="classification")
    return train(nn.Sequential(task.encoder(), tree), x, y, task.steps, rate, groups=True)


def shoes_form_a_subtree(tree):
    classes = tree.freeze().leaf_bias.argmax(axis=1)
    ranges = zip(*topology.leaf_ranges(tree.nodes.children), strict=True)
    return any(sorted(classes[first:stop]) == SHOES for first, stop in ranges)


def scores(task, fit, data, setting, seed):
    """Accuracy in percent, log loss, the mean confidence in percent, and whether the classes `SHOES` stand together."""
    torch.manual_seed(seed)
    x, y, x_test, y_test = data
    model = fit(task, x, y, *setting).eval()
    with torch.no_grad():
        out = model(x_test).log_softmax(dim=1)
    confidence, predicted = out.exp().max(dim=1)
    return [
        100 * (predicted == y_test).float().mean().item(),
        cross_entropy(out, y_test).item(),
        100 * confidence.mean().item(),
        fit is from_linear and shoes_form_a_subtree(model[-1]),
    ]


def row(name, task, head, fit):
    x, y, *_ = task.data(VALIDATION_SEED)
    cut = len(x) * 3 // 4
    validation = x[:cut], y[:cut], x[cut:], y[cut:]

    def measured(data, setting, seed):
        return remembered(("heads", name, head, *setting, seed), partial(scores, task, fit, data, setting, seed))

    settings = product(RATES, LINEAR_SHARES) if fit is from_linear else product(RATES)
    setting = max(settings, key=lambda setting: measured(validation, setting, VALIDATION_SEED)[0])
    accuracy, loss, confidence, shoes = np.mean([measured(task.data(seed), setting, seed) for seed in SEEDS], axis=0)
    if fit is from_linear:
        head += f" after {setting[1]:.0%} of the steps"
    if task.data is fashion and fit is from_linear:
        head += f"; the shoes are one subtree on {shoes * len(SEEDS):.0f} of {len(SEEDS)} seeds"
    print(name, head, setting, accuracy, flush=True)
    return [name, head, setting[0], f"{accuracy:.1f}", f"{loss:.2f}", f"{confidence:.0f}"]


def main():
    folder = parser(__doc__).parse_args().data
    use_one_thread()
    tasks = {
        "sentences": Task(sentences, nn.Identity, (384, 15), 300, 6),
        "letter": Task(partial(letters, folder), partial(mlp, 16, 32), (32, 26), 3000, 7),
        "260 classes": Task(partial(joined_rows, folder), partial(mlp, 32, 64), (64, 260), 600, 10),
        "Fashion-MNIST": Task(fashion, IMAGE_EXAMPLE["new_encoder"], (32, 10), 1500, 4),
    }
    rows = []
    for name, task in tasks.items():
        heads = {"`nn.Linear`": linear, "`from_linear`": from_linear, f"{2**task.depth:,} leaves": complete}
        if name == "sentences":
            heads["16 shared leaves, `parameter_groups`"] = shared
        rows += [row(name, task, head, fit) for head, fit in heads.items()]
    publish("heads", markdown(["task", "head", "rate", "accuracy", "log loss", "mean confidence"], rows))


if __name__ == "__main__":
    main()
