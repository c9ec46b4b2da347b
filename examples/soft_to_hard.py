"""A picture of how a rising α turns the soft tree of `train()` into the hard tree of `eval()`. Needs `matplotlib`."""

from pathlib import Path

import torch
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from raddt_layer import FrozenTree, HardObliqueTree

ALPHAS = [1, 5, 30]
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
EDGE = 2  # the picture shows both features from -EDGE to EDGE
PIXELS = 240


def colouring_tree():
    """A tree of depth 2 on two features, whose three outputs are the red, green and blue of the leaf's colour."""
    split_weight = [[0.96, 0.28], [-0.6, 0.8], [0.28, 0.96]]
    split_threshold = [0.0, 0.6, -0.2]
    leaf_bias = [to_rgb(colour) for colour in COLOURS]
    return HardObliqueTree.from_frozen(FrozenTree.from_arrays(split_weight, split_threshold, leaf_bias))


@torch.no_grad()
def draw(axes, tree, title):
    ticks = torch.linspace(-EDGE, EDGE, PIXELS)
    grid = torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), dim=-1)
    axes.imshow(tree(grid).clamp(0, 1).numpy(), origin="lower", extent=(-EDGE, EDGE, -EDGE, EDGE))
    axes.set(title=title, xlabel="first feature", xticks=[-EDGE, 0, EDGE], yticks=[-EDGE, 0, EDGE])


def main(folder="."):
    tree = colouring_tree()
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    *soft_axes, hard_axes = figure.subplots(1, len(ALPHAS) + 1, sharey=True)
    for axes, alpha in zip(soft_axes, ALPHAS, strict=True):
        tree.alpha = alpha
        draw(axes, tree.train(), f"train(), α = {alpha}")
    draw(hard_axes, tree.eval(), "eval()")
    soft_axes[0].set_ylabel("second feature")
    figure.savefig(Path(folder, "soft_to_hard.png"), dpi=100)


if __name__ == "__main__":
    main()
