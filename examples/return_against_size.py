"""Distil one teacher at several sizes, and plot the returns to choose from. Takes about three minutes.

Run as `python examples/return_against_size.py [picture]`. Needs the extras `rl` and `plot`, and `gymnasium[box2d]`.
"""

import sys
import warnings
from functools import partial

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from raddt_integrations.sb3 import distill_policy

ENV = "LunarLander-v3"
SIZES = [(4, 1), (4, 2), (8, 2), (8, 4), (8, 8)]  # leaves, and features a split
LABEL_STYLE = {"xytext": (7, -4), "textcoords": "offset points", "bbox": {"color": "white", "pad": 1}}


def main(picture, sizes=SIZES, effort=0.15):
    warnings.filterwarnings("ignore", "the tree falls well short")  # the smallest are expected to
    teacher = partial(heuristic, gym.make(ENV))
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    teachers_returns = []
    for n_leaves, n_features in sizes:
        limits = {"max_leaf_nodes": n_leaves, "max_features_per_split": n_features}
        report = distill_policy(teacher, ENV, seed=0, effort=effort, **limits).report
        print(limits, report)
        point = (report.n_weights, report.mean_return)
        axes.errorbar(*point, yerr=report.interval[1] - report.mean_return, fmt="o", color="tab:blue", capsize=3)
        axes.annotate(f"{n_leaves} / {n_features}", point, **LABEL_STYLE)
        teachers_returns.append(report.teacher_return)
    axes.axhline(np.mean(teachers_returns), color="0.5", linestyle="--", label="teacher")
    axes.set_title(f"{ENV}, by leaves / features a split")
    axes.set_xlabel("weights to read")
    axes.set_ylabel("return, with its 95 % interval")
    axes.margins(x=0.1)
    axes.legend(loc="lower right")
    figure.savefig(picture)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "return_against_size.png")
