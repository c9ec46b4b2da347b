"""Trees as compiled 16-bit C beside the same trees in floats: scores on test rows, a return, and a closed-loop cost."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import mpc_descent
import numpy as np
import small_policies
import teachers
from common import ROOT, load, markdown, parser, percent, publish, r2, remembered, split, use_one_thread
from mpc_problems import swing_up
from raddt_integrations.mpc import PiecewiseAffineController, distill_mpc
from raddt_integrations.sb3 import distill_policy

from raddt_layer import FrozenTree, fit_tree
from raddt_layer.export import to_c, to_c_header

sys.path.append(str(ROOT / "tests"))
from integer_c import IntegerC

TABLES = {"kin8nm": "regression", "puma8NH": "regression", "concrete": "regression", "pendigits": "classification"}
LANDER = "LunarLander-v3"
SCALING_RUNS = 20  # their states give the scales; the measured runs are others
SWING_RUNS = 1000
SWING_STEPS = 45


def compiled(tree, x):
    return IntegerC(partial(to_c, tree), partial(to_c_header, tree), x).function()


def table_row(folder, name, leaves):
    X, y, X_test, y_test = split(*load(folder, name), seed=0)
    fit = partial(fit_tree, X, y, depth=6, task=TABLES[name], leaves=leaves, effort=0.1, seed=0)
    tree = FrozenTree.from_dict(remembered(("integers", name, leaves), lambda: fit().tree.to_dict()))
    in_floats, in_integers = tree.predict(X_test), compiled(tree, X)(X_test)
    if TABLES[name] == "regression":
        measure, scores = "R²", [r2(y_test, in_floats), r2(y_test, in_integers)]
    else:
        choices = in_floats.argmax(axis=1), in_integers[:, 0].astype(int)
        measure, scores = "accuracy", [100 * np.mean(np.unique(y)[choice] == y_test) for choice in choices]
    label = f"{name}, {leaves} leaves"
    return [label, tree.n_leaves, measure, *(f"{s:.2f}" for s in scores), f"{scores[1] - scores[0]:+.2f} points"]


def control_row(label, n_leaves, measure, in_floats, in_integers):
    return [label, n_leaves, measure, f"{in_floats:.2f}", f"{in_integers:.2f}", percent(in_integers / in_floats - 1)]


def lander_row(folder):
    def distilled():
        teacher = teachers.load(folder, LANDER)
        return distill_policy(teacher, gym.make(LANDER), seed=0, max_leaf_nodes=8, effort=0.1).tree.to_dict()

    tree = FrozenTree.from_dict(remembered(("integers", LANDER), distilled))
    env = gym.make(LANDER)
    visited = []
    for seed in range(SCALING_RUNS):
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            visited.append(observation)
            observation, _, terminated, truncated, _ = env.step(int(tree.predict(observation)[0]))
            is_over = terminated or truncated
    laws = tree.predict, compiled(tree, visited)
    returns = [small_policies.mean_return(lambda row, law=law: int(law(row)[0]), LANDER) for law in laws]
    return control_row(LANDER, tree.n_leaves, "return", *returns)


def swing_up_row(folder):
    path = Path(folder, "swing_up.json")

    def distilled():
        distill_mpc(swing_up.problem(), 0, effort=0.25, max_solves=1500, progress=False).controller.save(path)
        return path.read_text(encoding="utf-8")

    path.write_text(remembered(("integers", "swing-up"), distilled), encoding="utf-8")
    controller = PiecewiseAffineController.load(path)
    scaling, measured = np.split(mpc_descent.starts("swing_up", SCALING_RUNS + SWING_RUNS), [SCALING_RUNS])
    _, visited = mpc_descent.run("swing_up", controller, scaling, SWING_STEPS)
    laws = controller, IntegerC(controller.to_c, controller.to_c_header, visited).function()
    costs = [mpc_descent.run("swing_up", law, measured, SWING_STEPS)[0].mean() for law in laws]
    return control_row("swing-up", controller.trees[0].n_leaves, "cost", *costs)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("teachers", type=Path, help="the teachers' folder; docs/benchmarks.md gives its layout")
    given = arguments.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore")  # a quick distillation may miss its own tolerance
    rows = [table_row(given.data, name, leaves) for name in TABLES for leaves in ("constant", "linear")]
    with tempfile.TemporaryDirectory() as folder:
        rows += [lander_row(given.teachers), swing_up_row(folder)]
    publish("integers", markdown(["tree", "leaves", "measure", "floats", "int16", "change"], rows))


if __name__ == "__main__":
    main()
