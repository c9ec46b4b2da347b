"""fit_tree on data from random oblique trees, at the true depth."""

import itertools
import time

import numpy as np
from common import markdown, parser, publish, r2, split, use_one_thread

from raddt_layer import fit_tree


def planted(depth, n_features, seed, n_rows=5000):
    """Uniform rows, median splits in random directions, and shuffled leaf values."""
    rng = np.random.default_rng([depth, n_features, seed])
    X, leaf = rng.uniform(size=(n_rows, n_features)), np.zeros(n_rows, int)
    for level in range(depth):
        parent = leaf.copy()
        for node in range(2**level):
            values = X[parent == node] @ rng.normal(size=n_features)
            leaf[parent == node] = 2 * node + (values > np.median(values))
    return X, rng.permutation(2**depth)[leaf].astype(float)


def scores(depth, seeds, **options):
    for n_features, seed in itertools.product((2, 4, 8), seeds):
        X, y, X_test, y_test = split(*planted(depth, n_features, seed), seed)
        yield r2(y_test, fit_tree(X, y, depth=depth, seed=seed, progress=False, **options).tree.predict(X_test))


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    rows = []
    for name, options in {"default": {}, "`effort=0, starts=10`": {"effort": 0, "starts": 10}}.items():
        start = time.process_time()
        results = np.array([list(scores(depth, range(3), **options)) for depth in (2, 3, 4)])
        figures = (*results.mean(axis=1), results.mean(), results.min(), (time.process_time() - start) / results.size)
        rows.append([name, *(f"{figure:.1f}" for figure in figures)])
    publish("planted", markdown(["", "depth 2", "depth 3", "depth 4", "mean", "worst", "seconds"], rows))


if __name__ == "__main__":
    main()
