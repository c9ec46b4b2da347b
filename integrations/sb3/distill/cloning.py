"""`clone_policy`: a tree from a log of observations and actions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from raddt_layer import checks
from raddt_layer.progress import keeping

from .. import spaces
from ..frozen.names import ActionNames, FeatureNames, check_order_is_known
from ..frozen.policy import FrozenPolicy
from .imitation import Examples, Imitator, Limits
from .report import report_of

_FITS_WITH_BOUNDS = 6  # each learns from the one before how far past a bound to aim
_STRETCHES = 25  # into which the log is cut, since the next step is nearly a copy of this one
_HELD_OUT_EVERY = 5  # stretches
_ROUNDING = 1e-6  # relative: a bound that went through float32 or a text file still counts as that bound


def clone_policy(
    observations: Any,
    actions: Any,
    observation_space: Any,
    action_space: Any,
    depth: int | None = None,
    seed: int | None = None,
    *,
    max_leaf_nodes: int | None = None,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    effort: float = 1.0,
    leaves: str | None = None,
    feature_names: FeatureNames | None = None,
    action_names: ActionNames | None = None,
    n_jobs: int | None = None,
) -> FrozenPolicy:
    """Fit a tree to logged observations and actions. This needs no teacher and no environment.

    The tree's actions always lie within the bounds. A logged action at a bound counts as "this much or more".
    The seed, the names, `leaves` and the limits on the tree's size are as in `distill_policy`. As there, an exception
    has the best policy so far as its `result`.

    Args:
        observations: a list with one for each step, or a batch. For a Dict or Tuple space, a batch is a dict or tuple
            of arrays. For any other it is an array, or a DataFrame whose columns name the entries.
        actions: one for each observation, as the environment received it, after any clipping or scaling.
        observation_space: the gymnasium space of the observations.
        action_space: the gymnasium space of the actions.
        effort: more takes longer, and gives a closer fit.
        n_jobs: the number of threads of the fit, or -1 for one per core. By default there is one.

    Returns:
        A policy whose `report` says how well such a tree agrees with rows of the log that it has not seen, which
            takes a second fit. Its return is not measured.
    """
    policy = None
    with keeping("policy", lambda: policy):
        effort = checks.positive("effort", effort)
        check_order_is_known(observation_space, feature_names)
        features = _logged_features(observations, observation_space)
        taken = _logged_actions(actions, action_space)
        if len(features) != len(taken):
            raise ValueError(
                f"actions must have one row for each of the {len(features):,} observations, got {len(taken):,}"
            )
        limits = Limits(depth, leaves, max_leaf_nodes, max_features_per_split, max_features_per_leaf)
        names = checks.column_names(observations) if feature_names is None else feature_names
        imitator = Imitator(observation_space, action_space, limits, names, action_names, n_jobs)
        examples = Examples(features, taken, np.ones(len(taken)))
        rng = checks.generator(seed)
        for policy in _fits(imitator, examples, effort, rng):
            policy.report = report_of(policy)
        assert policy is not None
        policy.report = report_of(policy, agreement=_held_out_agreement(imitator, examples, effort, rng))
    return policy


def _fits(imitator: Imitator, examples: Examples, effort: float, rng: np.random.Generator) -> Iterator[FrozenPolicy]:
    """Policies, of which the last is the best."""
    n_fits = _FITS_WITH_BOUNDS if isinstance(imitator.action_space, Box) else 1
    fitted = None
    for _ in range(n_fits):
        fitted = imitator.imitate(examples, fitted, effort / n_fits, rng)
        yield imitator.tidy(fitted, examples.features)


def _held_out_agreement(
    imitator: Imitator, examples: Examples, effort: float, rng: np.random.Generator
) -> float | None:
    """The share of unseen actions that a clone takes too; for continuous ones, of their variance that it explains."""
    held_out = _are_held_out(examples.features)
    if not held_out.any():
        return None
    *_, clone = _fits(imitator, examples.rows(~held_out), effort, rng)
    errors = clone.tree.predict(examples.features[held_out]) - examples.actions[held_out]
    if not isinstance(clone.action_space, Box):
        return float(np.mean(~errors.any(axis=1)))
    is_constant = not np.ptp(examples.actions, axis=0).any()
    return 1.0 if is_constant else float(1 - np.square(errors).mean(axis=0).sum() / examples.actions.var(axis=0).sum())


def _are_held_out(features: np.ndarray) -> np.ndarray:
    """(rows,): a few stretches, spread over the log.

    Where states are measured finely, one that comes again is a copy, and stays with its original. Where they have few
    values, they will come again in use too.
    """
    place = np.arange(len(features))
    if any(len(np.unique(column)) > _STRETCHES for column in features.T):
        _, first_rows, state = np.unique(features, axis=0, return_index=True, return_inverse=True)
        place = first_rows.argsort().argsort()[state.ravel()]  # among the distinct states, as they first appear
    n_places = place.max() + 1
    stretch = place * min(_STRETCHES, n_places) // n_places
    return stretch % _HELD_OUT_EVERY == _HELD_OUT_EVERY // 2


def _logged_features(observations: Any, space: Any) -> np.ndarray:
    """(rows, features)."""
    parts = spaces.parts(space)
    if None in parts:
        return spaces.flatten(parts, _as_rows("observations", observations, space))[0]
    if isinstance(observations, list) and observations and isinstance(observations[0], Mapping | tuple):
        observations = spaces.stack(observations)
    spaces.check_container(parts, observations)
    arrays = {key: _as_rows(f"observations[{key!r}]", observations[key], part) for key, part in parts.items()}
    return spaces.flatten(parts, tuple(arrays.values()) if isinstance(observations, tuple) else arrays)[0]


def _logged_actions(actions: Any, space: Any) -> np.ndarray:
    """(rows, entries)."""
    mapping = spaces.output_map(space)
    rows = _as_rows("actions", actions, space)
    entries = rows.reshape(len(rows), -1)
    if mapping.groups:
        is_inside = spaces.are_options(space, entries)
    else:
        is_inside = np.isclose(mapping(entries), entries, rtol=_ROUNDING, atol=0).all(axis=1)
    if not is_inside.all():
        row = int(is_inside.argmin())
        raise ValueError(
            f"actions must lie in {space}, got {rows[row].tolist()} in row {row}, and {np.sum(~is_inside):,} such "
            "rows in all: log the actions that the environment received, after any clipping or scaling"
        )
    return entries if mapping.groups else mapping(entries)


def _as_rows(name: str, value: Any, space: Any) -> np.ndarray:
    """(rows, *space.shape) of finite numbers. A row may also come flattened, or as a bare number."""
    for index, row in enumerate(value if isinstance(value, list | tuple) else ()):
        if (size := np.size(row)) != (first := np.size(value[0])):
            raise ValueError(f"{name} must have rows of one length, got {first} in row 0 and {size} in row {index}")
    array = checks.floats(name, value)
    n_entries = int(np.prod(space.shape))
    if array.ndim == 0 or len(array) == 0 or array[0].size != n_entries:
        raise ValueError(f"{name} must have at least one row, each of shape {space.shape}, got shape {array.shape}")
    return checks.finite(name, array.reshape(len(array), n_entries)).reshape(len(array), *space.shape)
