"""Tree heads beside `nn.Linear` and an MLP: on frozen sentence embeddings, and with 260 classes."""

from functools import partial

import numpy as np
import torch
from common import load, markdown, parser, publish, remembered, use_one_thread
from docstrings import embeddings
from torch import nn
from torch.nn.functional import cross_entropy

from raddt_layer import AlphaScheduler, HardObliqueTree, parameter_groups

RATES = (1e-3, 3e-3, 1e-2)
SEEDS = range(3)
VALIDATION_SEED = 3  # each head's rate is chosen on the training rows of another split, of which a part is held out


def sentences(seed):
    """Rows and labels for training and for testing."""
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


def scores(make_model, data, steps, rate, seed):
    """Accuracy in percent, log loss, and the mean confidence in percent. The rate None means `parameter_groups`."""
    torch.manual_seed(seed)
    x, y, x_test, y_test = data
    model = make_model()
    optimizer = torch.optim.AdamW(parameter_groups(model) if rate is None else model.parameters(), rate or RATES[1])
    has_tree = isinstance(model[-1], HardObliqueTree)
    scheduler = AlphaScheduler(model, steps) if has_tree else None
    for _ in range(steps):
        batch = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    with torch.no_grad():
        out = model.eval()(x_test).log_softmax(dim=1)
    confidence, predicted = out.exp().max(dim=1)
    return [
        100 * (predicted == y_test).float().mean().item(),
        cross_entropy(out, y_test).item(),
        100 * confidence.mean().item(),
    ]


def best_rate(task, name, make_model, make_data, steps):
    x, y, *_ = make_data(VALIDATION_SEED)
    cut = len(x) * 3 // 4
    validation = x[:cut], y[:cut], x[cut:], y[cut:]
    rates = [*RATES, None if isinstance(make_model()[-1], HardObliqueTree) else 3e-2]
    accuracy = {
        rate: remembered(("heads", task, name, rate), partial(scores, make_model, validation, steps, rate, 0))[0]
        for rate in rates
    }
    return max(rates, key=accuracy.get)


def row(task, name, make_model, make_data, steps, rate):
    runs = [
        remembered(("heads", task, name, rate, seed), partial(scores, make_model, make_data(seed), steps, rate, seed))
        for seed in SEEDS
    ]
    accuracy, loss, confidence = np.mean(runs, axis=0)
    return [task, name, rate or "`parameter_groups`", f"{accuracy:.1f}", f"{loss:.2f}", f"{confidence:.0f}"]


def rows_of(task, heads, make_data, steps):
    """Each head at its best rate, and a tree on frozen embeddings also as the manual recommends."""
    for name, make_model in heads.items():
        case = task, name, make_model, make_data, steps
        rate = best_rate(*case)
        yield row(*case, rate)
        if rate is not None and isinstance(make_model()[0], HardObliqueTree):
            yield row(*case, None)


def main():
    folder = parser(__doc__).parse_args().data
    use_one_thread()
    tree = partial(HardObliqueTree, task="classification")

    def encoded(head):
        return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), head)

    on_sentences = {
        "`nn.Linear`": lambda: nn.Sequential(nn.Linear(384, 15)),
        "MLP of 256": lambda: nn.Sequential(nn.Linear(384, 256), nn.ReLU(), nn.Linear(256, 15)),
        "shared leaves, depth 4": lambda: nn.Sequential(tree(384, 15, 4, leaves="shared")),
        "constant leaves, depth 6": lambda: nn.Sequential(tree(384, 15, 6)),
    }
    on_joined_rows = {
        "`nn.Linear`": lambda: encoded(nn.Linear(64, 260)),
        "constant leaves, depth 10": lambda: encoded(tree(64, 260, 10)),
    }
    rows = list(rows_of("sentences", on_sentences, sentences, 300))
    rows += rows_of("260 classes", on_joined_rows, partial(joined_rows, folder), 600)
    publish("heads", markdown(["task", "head", "rate", "accuracy", "log loss", "mean confidence"], rows))


if __name__ == "__main__":
    main()
