"""Softmin against 1.5-Entmax and sparsemax: one start of the paper's algorithm at depth 4, in dense torch."""

from functools import partial

import numpy as np
import torch
from common import load, markdown, parser, publish, r2, remembered, set_names, split, use_one_thread
from entmax import entmax15, sparsemax

from raddt_layer import AlphaScheduler, HardObliqueTree, refit_leaves

STEPS = 1000
MAPS = {"Softmin": torch.softmax, "1.5-Entmax": entmax15, "sparsemax": sparsemax}


def scores(folder, name, mapping, first_alpha):
    X, y, X_test, y_test = split(*load(folder, name), 0)
    variances, directions = np.linalg.eigh(np.corrcoef(X[:, varies := np.ptp(X, axis=0) > 0].T))
    basis = directions[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9]) / X[:, varies].std(axis=0)[:, None]
    x, x_test = (torch.tensor((rows - X.mean(axis=0))[:, varies] @ basis).float() for rows in (X, X_test))
    target, target_test = ((values - y.mean()) / y.std() for values in (y, y_test))
    torch.manual_seed(0)
    tree, labels = HardObliqueTree(x.shape[1], depth=4, normalize="manual"), torch.tensor(target).float()
    optimizer = torch.optim.Adam(tree.parameters(), 0.05, fused=True)
    schedules = (
        AlphaScheduler(tree, STEPS, start=first_alpha, end=30 * first_alpha),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    )
    for batch in torch.randint(len(x), (STEPS, 512)):
        shares = mapping(-tree.alpha * tree.violations(x[batch]), dim=-1)
        optimizer.zero_grad()
        (shares * (tree.leaf_bias.T - labels[batch, None]) ** 2).sum(dim=1).mean().backward()
        for stepper in (optimizer, *schedules):
            stepper.step()
    refit_leaves(tree, x, target)
    return r2(target, tree.freeze().predict(x)), r2(target_test, tree.freeze().predict(x_test))


def main():
    folder = parser(__doc__).parse_args().data
    use_one_thread()
    rows, alphas = [], (0.5, 1.5, 4.5)
    for label, mapping in MAPS.items():
        means = [
            np.mean(
                [
                    remembered((label, alpha, name), partial(scores, folder, name, mapping, alpha))
                    for name in set_names(folder, "regression")
                ],
                axis=0,
            )
            for alpha in alphas
        ]
        rows.append([label, *(f"{train:.2f} / {test:.2f}" for train, test in means)])
    publish("entmax", markdown(["mean train / test R²", *(f"α from {a} to {30 * a:g}" for a in alphas)], rows))


if __name__ == "__main__":
    main()
