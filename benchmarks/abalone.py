"""fit_tree at depth 2 on abalone, with the split and the coding of the paper's authors."""

import time

import numpy as np
from common import load, markdown, parser, publish, r2, use_one_thread

from raddt_layer import fit_tree


def main():
    folder = parser(__doc__).parse_args().data
    use_one_thread()
    X, y = load(folder, "abalone")
    X = np.column_stack([X[:, -3:] @ [0.5, 1, 0], X[:, :-3]])  # sex as one column: F, I, M
    row, part = np.loadtxt(folder / "published/abalone_authors_split.csv", str, delimiter=",", skiprows=1).T
    train, test = row[part != "test"].astype(int), row[part == "test"].astype(int)
    results = []
    for seed in range(5):
        start = time.process_time()
        tree = fit_tree(X[train], y[train], depth=2, seed=seed, progress=False).tree
        figures = (*(r2(y[rows], tree.predict(X[rows])) for rows in (train, test)), time.process_time() - start)
        results.append([seed, *(f"{figure:.2f}" for figure in figures)])
    publish("abalone", markdown(["seed", "train R²", "test R²", "seconds"], results))


if __name__ == "__main__":
    main()
