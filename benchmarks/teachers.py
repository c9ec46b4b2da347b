"""Trained actors as teachers. docs/benchmarks.md says where they come from, and what their files hold."""

from pathlib import Path

import numpy as np

HIDDEN = {"relu": lambda values: np.maximum(values, 0), "tanh": np.tanh}
OUTPUT = {"tanh": np.tanh, "clip": lambda values: values.clip(-1, 1), "argmax": lambda values: values.argmax(axis=-1)}
VARIANCE_FLOOR = 1e-8  # as in VecNormalize


def load(folder, env_id):
    """A function from a raw observation to the actor's deterministic action."""
    stored = dict(np.load(Path(folder, f"{env_id}.npz")))
    *hidden_layers, last_layer = [(stored[f"w{i}"], stored[f"b{i}"]) for i in range(int(stored["n_layers"]))]
    activation = HIDDEN[str(stored["activation"])]
    output = OUTPUT[str(stored["output"])]
    spread = np.sqrt(stored["obs_var"] + VARIANCE_FLOOR)
    limit = float(stored["obs_clip"])

    def act(observation):
        values = ((observation - stored["obs_mean"]) / spread).clip(-limit, limit).astype(np.float32)
        for weight, bias in hidden_layers:
            values = activation(weight @ values + bias)
        weight, bias = last_layer
        return output(weight @ values + bias)

    return act
