"""The pictures that are typical of a tree's nodes."""

from collections.abc import Sized
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.tree import FrozenTree
from ..text.classes import commonest

_MIN_PICTURES = 4  # of a node with only one or two classes
_MAX_PICTURES = 12
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def typical_pictures(
    tree: FrozenTree, shares: np.ndarray, rows: np.ndarray, pictures: Any, nodes: list[int]
) -> dict[int, list[np.ndarray]]:
    """By node, some of the rows' `pictures`, each (height, width, 3 or 4) from 0 to 1. `shares` are of the classes."""
    count = len(pictures) if isinstance(pictures, Sized) else f"a {type(pictures).__name__}"
    if count != len(rows):
        raise ValueError(f"pictures must hold one picture for each of the {len(rows)} rows of x, got {count}")
    chosen = _typical_rows(tree, shares, rows, nodes)
    by_position = getattr(pictures, "iloc", pictures)
    pixels = {row: _pixels(by_position[row]) for row in set(chain(*chosen.values()))}
    # One scale for all keeps dark pictures dark. It leaves 0 to 1 as it is, and takes in bytes and standardised values.
    low = min([0, *(picture.min() for picture in pixels.values())])
    high = max([1, *(picture.max() for picture in pixels.values())])
    return {node: [(pixels[row] - low) / (high - low) for row in own] for node, own in chosen.items()}


def _typical_rows(tree: FrozenTree, shares: np.ndarray, rows: np.ndarray, nodes: list[int]) -> dict[int, list[int]]:
    """The most central row of each class below a node, or else of each leaf; and of few, the next most central too.

    The centre of all a node's rows would lie between its classes, where the rows are the least typical.
    """
    leaves = tree.leaf_index(rows)
    reaching = topology.rows_by_node(tree.children, leaves)
    group_of = tree.predict(rows).argmax(axis=1) if shares.any() else leaves
    spread = rows.std(axis=0)
    standardised = rows / np.where(spread > 0, spread, 1)
    chosen = {}
    for node in nodes:
        own = reaching[node]
        counts = np.bincount(group_of[own])
        groups = [group for group in commonest(shares[node]) if group in group_of[own]] or commonest(counts)
        rankings = []
        for group in groups[:_MAX_PICTURES]:
            members = own[group_of[own] == group]
            distances = np.linalg.norm(standardised[members] - standardised[members].mean(axis=0), axis=1)
            rankings.append(members[np.argsort(distances, kind="stable")[:_MIN_PICTURES]].tolist())
        in_turns = [row for row in chain(*zip_longest(*rankings)) if row is not None]
        chosen[node] = in_turns[: len(rankings) if len(rankings) > 2 else _MIN_PICTURES]
    return chosen


def _pixels(picture: Any) -> np.ndarray:
    """(height, width, 3 or 4), on the picture's own scale."""
    if hasattr(picture, "getbands") and picture.getbands() not in (("I",), ("F",)):  # of PIL: a palette, CMYK and so on
        picture = picture.convert("RGBA" if "A" in picture.getbands() else "RGB")
    given = checks.floats("pictures", picture)
    array = given[..., None] if given.ndim == 2 else given
    if array.ndim == 3 and len(array) in _CHANNELS and (array.shape[2] not in _CHANNELS or len(array) < array.shape[2]):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS or array.size == 0:
        raise ValueError(
            "pictures must each have the shape (height, width), (channels, height, width) or (height, width, channels)"
            f" with 1, 3 or 4 channels, got {given.shape}"
        )
    checks.finite("pictures", array)
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array
