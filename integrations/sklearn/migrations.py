"""All that knows an earlier release: how to open an estimator that it pickled."""

from typing import Any

from raddt_layer import Column
from raddt_layer.frozen.spellings import is_value

from .inputs import column_names


def estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator of 0.1.0 kept of its columns only their names and `categories_`. A gap counts as the mean."""
    if "tree_" not in state or "_columns" in state:
        return state
    has_names = "feature_names_in_" in state
    labels = list(state["feature_names_in_"]) if has_names else state.get("_labels")
    names = column_names(labels, state["n_features_in_"], has_names)
    center = state["tree_"].feature_center
    columns = []
    feature = 0
    for name, values in zip(names, state["categories_"], strict=True):
        if values is None:
            columns.append(Column(name, "number", fill=0 if center is None else center[feature]))
        else:
            columns.append(Column(name, "category", tuple(own if is_value(own) else str(own) for own in values)))
        feature += len(columns[-1].feature_names)
    return state | {"_labels": labels, "_columns": tuple(columns)}
