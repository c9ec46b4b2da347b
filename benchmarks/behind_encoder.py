"""The default tree and scheduler behind a small encoder, beside a linear head: hard test scores."""

import time

import numpy as np
import torch
from common import load, markdown, parser, publish, r2, split, use_one_thread
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from raddt_layer import AlphaScheduler, HardObliqueTree

STEPS = 3000
CASES = [("digits", 5, "constant"), ("letter", 7, "constant"), ("kin8nm", 5, "constant"), ("kin8nm", 5, "linear")]
CLASSIFICATION = ("digits", "letter")


def score(X, y, classify, seed, **tree):
    """Test accuracy or R², in percent, of a tree head with these options, or of a linear head without any."""
    torch.manual_seed(seed)
    X_train, y_train, X_test, y_test = split(X, y, seed)
    center, scale = X_train.mean(axis=0), np.where(X_train.std(axis=0) > 0, X_train.std(axis=0), 1)
    x, x_test = (torch.tensor((rows - center) / scale, dtype=torch.float32) for rows in (X_train, X_test))
    standard = (y_train - y_train.mean()) / y_train.std()
    target = torch.tensor(y_train).long() if classify else torch.tensor(standard).float().unsqueeze(1)
    n_outputs, task = (int(y.max()) + 1, "classification") if classify else (1, "regression")
    encoder = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 16))
    model = nn.Sequential(
        encoder, HardObliqueTree(16, n_outputs, task=task, **tree) if tree else nn.Linear(16, n_outputs)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = AlphaScheduler(model, STEPS) if tree else None
    for _ in range(STEPS):
        batch = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        (cross_entropy if classify else mse_loss)(model(x[batch]), target[batch]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    out = model.eval()(x_test).numpy(force=True)
    return 100 * np.mean(out.argmax(axis=1) == y_test) if classify else r2(y_test, out * y_train.std() + y_train.mean())


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    options = arguments.parse_args()
    use_one_thread()
    rows = []
    for name, depth, leaves in CASES:
        X, y = load_digits(return_X_y=True) if name == "digits" else load(options.data, name)
        linear = np.array([score(X, y, name in CLASSIFICATION, seed) for seed in range(options.seeds)])
        start = time.process_time()
        tree = np.array(
            [score(X, y, name in CLASSIFICATION, s, depth=depth, leaves=leaves) for s in range(options.seeds)]
        )
        figures = (
            linear.mean(),
            tree.mean(),
            (linear - tree).mean(),
            (linear - tree).max(),
            (time.process_time() - start) / options.seeds,
        )
        rows.append([name, depth, leaves, *(f"{figure:.1f}" for figure in figures)])
    publish(
        "encoder",
        markdown(["data", "depth", "leaves", "`nn.Linear`", "hard tree", "mean gap", "worst gap", "seconds"], rows),
    )


if __name__ == "__main__":
    main()
