"""Train a tree behind an encoder on handwritten digits and print its rules. Then do the same for a plain table."""

import time

import numpy as np
import torch
from raddt_integrations.sklearn import ObliqueTreeClassifier
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn.functional import cross_entropy

from raddt_layer import AlphaScheduler, HardObliqueTree, sparsify
from raddt_layer.export import to_rules

STEPS = 2000
SPARSIFY_AT = 1000
CODE_SIZE = 8  # the numbers that the encoder hands to the tree


def tree_behind_an_encoder():
    print("1. Digits: an encoder and a tree, trained together. The first run also compiles the kernels.\n")
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), digits, random_state=0)
    x, x_test, y, y_test = map(torch.tensor, parts)

    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CODE_SIZE))
    tree = HardObliqueTree(CODE_SIZE, 10, depth=4, task="classification")
    model = nn.Sequential(encoder, tree)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = AlphaScheduler(model, STEPS)

    start = time.perf_counter()
    for step in range(1, STEPS + 1):
        batch = torch.randint(len(x), (128,))
        loss = cross_entropy(model.train()(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step in (1, 50) or step % (STEPS // 4) == 0:
            accuracy = (model.eval()(x_test).argmax(dim=1) == y_test).float().mean()
            print(
                f"step {step:4}  test accuracy of the hard tree {accuracy:6.1%}  {time.perf_counter() - start:4.1f} s"
            )
        if step == SPARSIFY_AT:
            print("From here on, each split may use only two of the encoder's outputs.")
            sparsify(tree, max_features_per_split=2)

    with torch.no_grad():
        frozen = tree.freeze(encoder(x))
    named = frozen.replace(feature_names=[f"z{index}" for index in range(CODE_SIZE)])
    print(f"\nThe tree, on the encoder's outputs z0 to z{CODE_SIZE - 1}:\n\n{to_rules(named, digits=3)}\n")


def tree_on_a_table():
    print("2. Breast cancer: a tree of two leaves, on the table's own columns.\n")
    data = load_breast_cancer()
    diagnosis = data.target_names[data.target]
    X, X_test, y, y_test = train_test_split(data.data, diagnosis, random_state=0)
    ours = ObliqueTreeClassifier(max_leaf_nodes=2, max_features_per_split=3, random_state=0).fit(X, y)
    cart = DecisionTreeClassifier(max_leaf_nodes=2, random_state=0).fit(X, y)
    print(to_rules(ours.tree_.replace(feature_names=data.feature_names.tolist()), digits=3))
    print(f"\ntest accuracy {ours.score(X_test, y_test):.1%}; scikit-learn's tree has {cart.score(X_test, y_test):.1%}")


if __name__ == "__main__":
    tree_behind_an_encoder()
    tree_on_a_table()
