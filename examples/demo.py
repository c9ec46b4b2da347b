"""Train a tree behind an encoder on handwritten digits, then fit one tree to a table."""

import time

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn.functional import cross_entropy

from raddt_layer import AlphaScheduler, HardObliqueTree, fit_tree


def tree_behind_an_encoder(steps=2000):
    print("Digits: an encoder and a depth-5 tree, trained together (the first run also compiles the kernels)")
    X, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = map(torch.tensor, train_test_split(np.float32(X / 16), y, random_state=0))

    torch.manual_seed(0)
    tree = HardObliqueTree(16, 10, depth=5, task="classification")
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16), tree)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = AlphaScheduler(model, steps)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        batch = torch.randint(len(x), (128,))
        loss = cross_entropy(model.train()(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step in (1, 50) or step % (steps // 4) == 0:
            accuracy = (model.eval()(x_test).argmax(dim=1) == y_test).float().mean()
            seconds = time.perf_counter() - start
            print(f"  step {step:4}  alpha {tree.alpha:4.1f}  hard test accuracy {accuracy:6.1%}  {seconds:4.1f} s")


def tree_on_a_table():
    print("Breast cancer: a single split, by fit_tree and by CART")
    X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    start = time.perf_counter()
    tree = fit_tree(X, y, depth=1, task="classification", l1=0.01, seed=0).tree
    accuracy = np.mean(tree.predict(X_test).argmax(axis=1) == y_test)
    print(f"  fit_tree  hard test accuracy {accuracy:6.1%}  {time.perf_counter() - start:4.1f} s")
    cart = DecisionTreeClassifier(max_depth=1, random_state=0).fit(X, y)
    print(f"  CART      hard test accuracy {cart.score(X_test, y_test):6.1%}")


if __name__ == "__main__":
    tree_behind_an_encoder()
    tree_on_a_table()
