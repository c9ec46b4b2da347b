"""A trained layer, limited to two features a split and trained on, beside the dense layer and CART: test accuracy."""

import pickle
from typing import NamedTuple

import numpy as np
import torch
from common import load, markdown, parser, publish, split, timed, use_one_thread
from sklearn.tree import DecisionTreeClassifier
from torch.nn.functional import nll_loss

from raddt_layer import AlphaScheduler, HardObliqueTree, sparsify

SETS = ("segment", "pendigits")
DEPTH = 4
FEATURES = 2
BATCH = 2048  # the statistics of a small batch are noisy, which blurs the thresholds


class Phase(NamedTuple):
    steps: int
    rate: float
    first_alpha: float
    last_alpha: float


# Chosen on a quarter of segment's training rows.
DENSE = Phase(steps=500, rate=0.1, first_alpha=3, last_alpha=30)
SPARSE = Phase(steps=200, rate=0.05, first_alpha=10, last_alpha=100)


def train(tree, x, y, phase):
    optimizer = torch.optim.Adam(tree.train().parameters(), lr=phase.rate)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, phase.steps)
    alphas = AlphaScheduler(tree, phase.steps, start=phase.first_alpha, end=phase.last_alpha)
    for _ in range(phase.steps):
        batch = torch.randperm(len(x))[:BATCH]
        optimizer.zero_grad()
        nll_loss(tree(x[batch]), y[batch]).backward()
        optimizer.step()
        rates.step()
        alphas.step()


def measure(X, y, seed):
    torch.manual_seed(seed)
    X_train, y_train, X_test, y_test = split(X, y, seed)
    x = torch.tensor(X_train, dtype=torch.float32)
    labels = torch.tensor(y_train).long()

    def accuracy(tree):
        return 100 * np.mean(tree.freeze().predict(X_test).argmax(axis=1) == y_test)

    def cart(**size):
        model = DecisionTreeClassifier(criterion="entropy", random_state=seed, **size)
        return 100 * model.fit(X_train, y_train).score(X_test, y_test)

    figures = {"CART, depth 4": cart(max_depth=DEPTH), "CART, 16 leaves": cart(max_leaf_nodes=2**DEPTH)}
    tree = HardObliqueTree(X.shape[1], int(y.max()) + 1, DEPTH, task="classification")
    train(tree, x, labels, DENSE)
    figures["dense"] = accuracy(tree)
    without_rows = pickle.loads(pickle.dumps(tree))

    _, seconds = timed(sparsify, tree, FEATURES)
    figures["sparsified"] = accuracy(tree)
    train(tree, x, labels, SPARSE)
    figures["and trained on"] = accuracy(tree)

    sparsify(without_rows, FEATURES)
    train(without_rows, x, labels, SPARSE)
    figures["largest weights, trained on"] = accuracy(without_rows)
    figures["seconds in `sparsify`"] = seconds
    return figures


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    options = arguments.parse_args()
    use_one_thread()
    rows = []
    for name in SETS:
        runs = [measure(*load(options.data, name), seed) for seed in range(options.seeds)]
        rows.append([name, *(f"{np.mean([run[column] for run in runs]):.1f}" for column in runs[0])])
    publish("sparse layer", markdown(["data", *runs[0]], rows))


if __name__ == "__main__":
    main()
