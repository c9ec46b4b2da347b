"""Small samples of all that users can store, and the question that each must answer alike in every later release.

`python tests/release_samples.py 1.2.3` stores them for that release, in `samples/release_1.2.3/`. Never write one anew.
"""

import json
import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gymnasium.spaces import Box, Discrete
from raddt_integrations import huggingface, lightning, mpc, sb3
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from safetensors.torch import save_file
from sb3_contrib import TQC, MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, TD3

from raddt_layer import (
    AlphaScheduler,
    HardObliqueTree,
    TreeActor,
    TreeExperts,
    TreeFeedForward,
    TreeRouter,
    fit_tree,
    sparsify,
)
from raddt_layer.export import explain, to_python

SAMPLES = Path(__file__).parent / "samples"
ROWS = np.sin(np.arange(24.0) ** 2).reshape(6, 4)
FRAME = pd.DataFrame({"size": [0.3, np.nan, -1.2, 2.0], "town": ["Ayr", "Ely", None, "Rye"]})
OVEN = {
    "A": [[-0.1]],
    "B": [[0.02]],
    "continuous": True,
    "sample_time": 1,
    "x_op": [180],
    "u_op": [500],
    "Q_y": 1,
    "R_du": 1e-3,
    "horizon": 10,
    "control_horizon": 3,
    "u_min": 0,
    "u_max": 1000,
    "y_min": 140,
    "y_max": 220,
    "sample_min": 140,
    "sample_max": 220,
    "tracked_outputs": [0],
    "reference_min": 160,
    "reference_max": 200,
    "offset_free": True,
}
LAYERS = {
    "shared_head": lambda: HardObliqueTree(4, 3, depth=2, leaves="shared", task="classification"),
    "sparse_layer": lambda: HardObliqueTree(4, 2, depth=2, leaves="linear"),
    "wide_head": lambda: HardObliqueTree(36, 3, depth=2, task="classification"),
    "router": lambda: TreeRouter(4, depth=2),
    "experts": lambda: TreeExperts(4, [torch.nn.Linear(4, 2) for _ in range(2)]),
    "feed_forward": lambda: TreeFeedForward(4, 3, depth=2),
    "tanh_feed_forward": lambda: TreeFeedForward(4, 3, depth=2, activation=torch.nn.Tanh()),
    "shaped_head": lambda: HardObliqueTree(4, 3, shape=((0, 1), 2), task="classification"),
    "pruned_layer": lambda: HardObliqueTree(4, 2, depth=3),
    "regimes": lambda: HardObliqueTree(4, depth=2, leaves="linear", split_features=[0, 1], leaf_features=[2, 3]),
    "actor": lambda: TreeActor(4, 2, continuous=True, depth=2),
}
AGENTS = {  # the algorithm, its policy and its environment
    "ppo": (PPO, sb3.TreePolicy, "CartPole-v1"),
    "ppo_init": (PPO, sb3.TreePolicy, "Pendulum-v1"),
    "ppo_limited": (PPO, sb3.TreePolicy, "CartPole-v1"),
    "maskable_ppo": (MaskablePPO, sb3.TreePolicy, "CartPole-v1"),
    "sac_init": (SAC, sb3.TreeSACPolicy, "Pendulum-v1"),
    "tqc": (TQC, sb3.TreeSACPolicy, "Pendulum-v1"),
    "td3": (TD3, sb3.TreeTD3Policy, "Pendulum-v1"),
    "dqn": (DQN, sb3.TreeDQNPolicy, "CartPole-v1"),
}


def outputs_of(layer, rows):
    outputs = layer(rows.repeat(1, getattr(layer, "in_features", 4) // 4))
    if isinstance(layer, TreeActor):
        return outputs.log_prob(rows[:, :2])
    return outputs[1] if isinstance(layer, TreeRouter) else outputs


def layer_outputs(layer):
    return outputs_of(layer.eval(), torch.tensor(ROWS).float()).detach()


def actions(policy):
    return policy.predict(ROWS[:, : policy.observation_space.shape[0]], deterministic=True)[0]


def moves(loop):
    return [loop.step([temperature], reference=[190]) for temperature in (181, 183, 186)]


def switchings(controller):
    return [controller.start().step([temperature], reference=[190]) for temperature in range(170, 210, 5)]


def report_figures(report):
    return [*report.controller, *report.scenarios["setpoint steps"]]


QUESTIONS = {
    **dict.fromkeys(LAYERS, layer_outputs),
    **dict.fromkeys([*AGENTS, "frozen_policy"], actions),
    "scheduler": lambda scheduler: scheduler.alpha,
    **dict.fromkeys(["trainer_callback", "lightning_callback"], lambda callback: [callback.start, callback.end]),
    **dict.fromkeys(["rounded_tree", "written_tree"], lambda tree: tree.predict(ROWS[:, :3])),
    "masked_tree": lambda tree: [*tree.predict(ROWS[:, :3]).ravel(), tree.masked],
    "output_range": lambda extremes: [*extremes.low, *extremes.high],
    "switched_controller": switchings,
    "regressor": lambda model: model.predict(FRAME),
    "classifier": lambda model: model.predict_proba(FRAME),
    "frozen_tree": lambda tree: tree.predict(FRAME),
    "explanation": lambda explanation: explanation.leaf,
    "fit_result": lambda result: result.tree.predict(ROWS),
    "policy_report": lambda report: [report.n_leaves, report.n_weights, report.agreement],
    "problem": lambda problem: moves(problem.start()),
    "controller": lambda controller: moves(controller.start()),
    "trainable_controller": lambda law: moves(law.freeze().start()),
    "distillation": lambda result: report_figures(result.report),
}


def trained_layers():
    layers = {name: make() for name, make in LAYERS.items()}
    for layer in layers.values():
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
        for x in torch.randn(5, 32, 4) + 0.3:
            optimizer.zero_grad()
            outputs_of(layer, x).square().mean().backward()
            optimizer.step()
    sparsify(layers["sparse_layer"], max_features_per_split=2, max_features_per_leaf=1)
    sparsify(layers["pruned_layer"], max_leaf_nodes=3, x=x)
    layers["actor"].observe(x)
    return layers


def table_models(rng):
    frame = pd.DataFrame({"size": rng.normal(size=200), "town": rng.choice(["Ayr", "Ely", "Rye"], 200)})
    counts = rng.poisson(np.exp(frame["size"].abs() + (frame["town"] == "Ely")))
    frame.loc[::9, "size"] = np.nan
    options = {"effort": 0.1, "random_state": 0}
    regressor = ObliqueTreeRegressor(loss="poisson", max_leaf_nodes=3, **options).fit(frame, counts)
    X = rng.normal(size=(100, 4))
    return {
        "regressor": regressor,
        "classifier": ObliqueTreeClassifier(max_depth=1, **options).fit(frame, np.where(counts > 2, "many", "few")),
        "frozen_tree": regressor.tree_,
        "explanation": explain(regressor.tree_, FRAME.iloc[0]),
        "fit_result": fit_tree(X, np.abs(X[:, 0]), depth=2, effort=0, seed=0),
    }


def controllers():
    problem = mpc.LinearMPC(**OVEN)
    result = mpc.distill_mpc(problem, seed=0, effort=0.02)
    laws = {"controller": result.controller, "trainable_controller": result.controller.trainable()}
    switched = mpc.ControlLaw(
        lambda x, r: [500.0 * (x[0] < r[0] + 5) + 500.0 * (x[0] < r[0] - 5)],
        lambda x, u: [0.9 * x[0] + 0.036 * u[0]],
        cost=lambda x, u, r: (x[0] - r[0]) ** 2,
        u_values=[[0], [500], [1000]],
        vectorized=True,
        **{key: OVEN[key] for key in ("sample_min", "sample_max", "reference_min", "reference_max")},
    )
    laws["switched_controller"] = mpc.distill_mpc(switched, seed=0, effort=0.02, max_excess_cost=math.inf).controller
    return {"problem": problem, "distillation": result, **laws}


def policy_trees(seen, observation_space):
    """The trees of a whole-number action and of masked ones."""
    options = {"seed": 0, "max_leaf_nodes": 2, "effort": 0.1}
    gears = np.round(3 * np.abs(seen[:, :1] + seen[:, 1:2])).astype(int)
    rounded = sb3.clone_policy(seen, gears, observation_space, Box(0, 6, (1,), int), **options).tree
    choice = sb3.clone_policy(seen, (seen[:, 0] > 0).astype(int), observation_space, Discrete(2), **options).tree
    return {
        "rounded_tree": rounded,
        "written_tree": rounded,
        "masked_tree": choice.replace(masked=True),
        "output_range": rounded.output_range(-1, 1),
    }


def trained_agent(name, init):
    algorithm, policy, env = AGENTS[name]
    options = {"init": init} if name.endswith("_init") else {"depth": 2}
    if name.endswith("_limited"):
        options |= {"max_leaf_nodes": 3, "max_features_per_split": 1}
    on_policy = algorithm in (PPO, MaskablePPO)
    settings = {"n_steps": 32, "batch_size": 32} if on_policy else {"learning_starts": 16, "batch_size": 8}
    agent = algorithm(policy, env, seed=0, policy_kwargs=options | {"net_arch": [2]}, **settings)
    unmasked = {"use_masking": False} if algorithm is MaskablePPO else {}
    return agent.learn(3000 if name.endswith("_limited") else 32, callback=sb3.AlphaCallback(), **unmasked)


def store(folder):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    layers = trained_layers()
    seen = rng.uniform(-1, 1, size=(200, 3))
    spaces = Box(-np.float32([1, 1, 8]), np.float32([1, 1, 8])), Box(-2, 2, (1,))
    clone = sb3.clone_policy(seen, np.abs(seen[:, 1]) - seen[:, 2], *spaces, seed=0, max_leaf_nodes=2, effort=0.1)
    agents = {name: trained_agent(name, clone) for name in AGENTS}
    objects = {
        **layers,
        **table_models(rng),
        **controllers(),
        **policy_trees(seen, spaces[0]),
        **{name: agent.policy for name, agent in agents.items()},
        "scheduler": AlphaScheduler(HardObliqueTree(4, depth=1), total_steps=10, start=2),
        "trainer_callback": huggingface.AlphaCallback(start=2, end=20),
        "lightning_callback": lightning.AlphaCallback(start=2, end=20),
        "frozen_policy": clone,
        "policy_report": clone.report,
    }

    folder.mkdir()
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    for name, layer in layers.items():
        save_file(layer.state_dict(), folder / f"{name}.safetensors")
    for name, agent in agents.items():
        agent.save(folder / f"{name}.zip")
    for name in ("frozen_tree", "rounded_tree", "masked_tree", "controller", "switched_controller"):
        objects[name].save(folder / f"{name}.json")
    (folder / "written_tree.txt").write_text(to_python(objects["written_tree"]), encoding="utf-8")
    (folder / "problem.json").write_text(json.dumps(OVEN))
    answers = {name: np.asarray(QUESTIONS[name](value), float).tolist() for name, value in objects.items()}
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    store(SAMPLES / f"release_{sys.argv[1]}")
