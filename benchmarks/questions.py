"""Seconds for `output_range` and `counterfactual` on trees of 256 leaves and 20 features."""

import numpy as np
from common import markdown, parser, publish, timed, use_one_thread

from raddt_layer import FrozenTree, OutputMap

LEAVES = 256
FEATURES = 20
VALUES = 4
LEVELS = 4  # of each of the three categorical columns, where there are any
HALF_WIDTH = 3
SEEDS = range(3)


def trees(seed):
    """By name: dense random trees, nearly all of whose leaves lie in the box."""
    rng = np.random.default_rng(seed)
    splits = rng.normal(size=(LEAVES - 1, FEATURES)), rng.normal(size=LEAVES - 1)
    constant = FrozenTree.from_arrays(*splits, rng.normal(size=(LEAVES, VALUES)))
    linear = constant.replace(leaf_weight=rng.normal(size=(LEAVES, VALUES, FEATURES)))
    bounds = np.sort(10 * rng.normal(size=(2, LEAVES, VALUES)), axis=0)
    levels = [(f"c{i // LEVELS}", str(i % LEVELS)) if i < 3 * LEVELS else None for i in range(FEATURES)]
    return {
        "constant": constant,
        "linear": linear,
        "linear, with bounds": linear.replace(leaf_bounds=bounds),
        "linear, 12 features one-hot": linear.replace(feature_levels=levels),
    }


def seconds(tree):
    """For the range in the box, the range over all rows, and a counterfactual."""
    policy = tree.replace(output_map=OutputMap("argmax", groups=[VALUES]))
    row = np.zeros(FEATURES)
    other_action = (policy.predict(row) + 1) % VALUES
    return [
        timed(tree.output_range, -HALF_WIDTH, HALF_WIDTH)[1],
        timed(tree.output_range)[1],
        timed(policy.counterfactual, row, other_action, -HALF_WIDTH, HALF_WIDTH)[1],
    ]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    seconds(trees(0)["constant"])  # loads SciPy and the kernels
    runs = [{name: seconds(tree) for name, tree in trees(seed).items()} for seed in SEEDS]
    rows = [[name, *(f"{worst:.2f}" for worst in np.max([run[name] for run in runs], axis=0))] for name in runs[0]]
    publish("questions", markdown(["leaves", "`output_range`", "the same, unbounded", "`counterfactual`"], rows))


if __name__ == "__main__":
    main()
