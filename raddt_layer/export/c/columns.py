"""What the C of a tree's input stage needs: names for its constants, each column's features, and rows to test it."""

import re
from collections import Counter
from itertools import count
from typing import Any

import numpy as np

from ...frozen.columns import Column, feature_ranges, table_of
from ...frozen.tree import FrozenTree
from ..inputs import feature_of_code, inputs_of
from ..precision import in_band, narrow
from ..samples import typical
from .writer import Tables, self_test_tables

OTHER_CODE = -1  # of a category that has no constant

_DRAWN_ROWS = 64
_TEST_ROWS = 8
_TEST_GAP_SHARE = 0.25
_TEST_TOLERANCE = 1e-3  # of an output's largest size


def template_values(tree: FrozenTree, real: Any) -> dict[str, Any]:
    """The tree's `columns` and `categories`, each after the word that ends the name of its constant."""
    if tree.columns is None:
        return {}
    columns = list(zip(_identifiers([column.name for column in tree.columns]), inputs_of(tree), strict=True))
    categories = [
        (f"{word}_{value}", column, code, value)
        for (word, _), column in zip(columns, tree.columns, strict=True)
        for code, value in enumerate(column.categories + column.pooled)
    ]
    return {
        "columns": columns,
        "categories": list(zip(_identifiers([text for text, *_ in categories]), categories, strict=True)),
        "has_categories": any(column.is_categorical for column in tree.columns),
        "fills": [float(narrow(f"the fill of column {own.name!r}", own.fill, real)) for _, own in columns],
        "feature_of_code": feature_of_code,
        "other_code": OTHER_CODE,
        "test_tables": _self_test(tree, tree.columns, real),
    }


def _identifiers(texts: list[str]) -> list[str]:
    """Distinct words of ASCII letters, digits and single underscores.

    Texts that would give the same word are all numbered, so that none passes for another. Only a text that is the
    word itself keeps it.
    """
    words = ["_".join(re.findall("[A-Za-z0-9]+", text)) or "X" for text in texts]
    word_counts, text_counts = Counter(words), Counter(texts)
    numbers = {word: count(1) for word in words}
    for place, (text, word) in enumerate(zip(texts, words, strict=True)):
        if word_counts[word] > 1 and (text != word or text_counts[text] > 1):
            words[place] = next(own for number in numbers[word] if (own := f"{word}_{number}") not in word_counts)
    return words


def _self_test(tree: FrozenTree, columns: tuple[Column, ...], real: Any) -> Tables:
    """Random raw rows, always the same, of which the first has only gaps.

    Those in the rounding band come last, so that they are left out if there are enough others.
    """
    rng = np.random.default_rng(0)
    center, scale = typical(tree)
    is_gap = rng.random((len(columns), _DRAWN_ROWS)) < _TEST_GAP_SHARE
    is_gap[:, 0] = True
    cells, features = [], []
    for column, own, gaps in zip(columns, feature_ranges(columns), is_gap, strict=True):
        if column.is_categorical:
            n_known = len(column.categories)
            codes = rng.integers(n_known + 1, size=_DRAWN_ROWS)
            cells.append(np.where(gaps, np.nan, np.where(codes < n_known, codes, OTHER_CODE)))
            features.append(table_of(column)[np.where(gaps, n_known + 1, codes)])
        else:
            numbers = rng.normal(center[own.start], scale[own.start], _DRAWN_ROWS)
            values = rng.integers(2, size=_DRAWN_ROWS) if column.kind == "flag" else numbers
            cells.append(np.where(gaps, np.nan, narrow("a cell", values, real, bounds=True)))
            features.append(column.encode(cells[-1]))
    chosen = np.argsort(in_band(tree, np.hstack(features), real), kind="stable")[:_TEST_ROWS]
    outputs = tree.predict(np.hstack(features)[chosen])
    slack = _TEST_TOLERANCE * np.abs(outputs).max(axis=0)
    return self_test_tables("test", np.column_stack(cells)[chosen], outputs - slack, outputs + slack, real)
