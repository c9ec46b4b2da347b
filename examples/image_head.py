"""Turn the head of a small CNN into a tree over the classes, and draw what it has learnt of Fashion-MNIST.

    python examples/image_head.py [FOLDER]

FOLDER holds the data set's four files. Debian's package dataset-fashion-mnist puts them where this looks by default.
The images are by Xiao, Rasul and Vollgraf (Zalando Research, MIT licence).
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from raddt_layer import AlphaScheduler, HardObliqueTree
from raddt_layer.export import plot_tree

DATA = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read(folder, part):
    """The images (n, 1, 28, 28) and the labels of the part "train" or "t10k"."""
    pixels = gzip.decompress(Path(folder, f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress(Path(folder, f"{part}-labels-idx1-ubyte.gz").read_bytes())
    images = torch.tensor(np.frombuffer(pixels, np.uint8, offset=16)).reshape(-1, 1, 28, 28) / 255
    return images, torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def new_encoder():
    convolutions = nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 7 * 7, 32), nn.ReLU())


def train(model, images, labels, steps, *schedulers):
    optimizer = torch.optim.Adam(model.train().parameters(), lr=5e-3)
    schedulers = (*schedulers, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps))
    for _ in range(steps):
        batch = torch.randint(len(images), (128,))
        optimizer.zero_grad()
        cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


@torch.no_grad()
def report(name, model, images, labels):
    confidence, predicted = model.eval()(images).softmax(dim=1).max(dim=1)
    print(f"{name}: {(predicted == labels).float().mean():.1%} right, and {confidence.mean():.1%} sure")


def main(folder=DATA, output=Path(), steps=1000):
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = read(folder, "train"), read(folder, "t10k")
    encoder, linear = new_encoder(), nn.Linear(32, len(CLASSES))
    train(nn.Sequential(encoder, linear), images, labels, steps)
    report("Linear head", nn.Sequential(encoder, linear), test_images, test_labels)

    with torch.no_grad():
        tree = HardObliqueTree.from_linear(linear, encoder(images[:10_000]))
    model = nn.Sequential(encoder, tree)
    train(model, images, labels, steps, AlphaScheduler(model, steps))
    report("Tree, after as many steps again", model, test_images, test_labels)

    with torch.no_grad():
        features = encoder(test_images)
    frozen = tree.freeze(features).replace(output_names=CLASSES)
    for name, row in (("fashion_tree.png", None), ("fashion_path.png", features[0])):
        axes = plot_tree(frozen, x=features, pictures=test_images, path_of=row)
        axes.figure.savefig(output / name, dpi=110, bbox_inches="tight")
        print(f"Wrote {output / name}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
