"""What the C of a tree's input stage needs: names for its constants, each column's features, and rows to test it."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ...frozen.columns import table_of
from ...frozen.tree import FrozenTree
from ..input_stage import columns_with_features, feature_of_code
from ..precision import in_band, narrow
from ..samples import typical
from .writer import Tables, self_test_tables

OTHER_CODE = -1  # of a category that has no constant

_TEST_ROWS = 8
_TEST_GAP_SHARE = 0.25
_TEST_TOLERANCE = 1e-3  # of an output's largest size


class _Column(NamedTuple):
    """A `Column`, as the templates read it."""

    name: str
    kind: str
    word: str  # ends the name of its constant
    first: int  # of its features
    fill: float | None
    marks_gaps: bool
    n_known: int  # categories
    further_codes: dict[int, int]  # the feature that is 1 for any other category, and for a gap, if there is one


class _Category(NamedTuple):
    word: str
    code: int | None  # None for one in the pool
    column: str
    value: object


def template_values(tree: FrozenTree, real: Any) -> dict[str, Any]:
    """Without an input stage, `columns` is empty."""
    stage = columns_with_features(tree)
    columns = []
    categories = []
    for (column, features), word in zip(stage, _identifiers([column.name for column, _ in stage]), strict=True):
        n_known = len(column.categories)
        fill = None if column.fill is None else float(narrow(f"the fill of column {column.name!r}", column.fill, real))
        further = enumerate(feature_of_code(column)[n_known:], n_known) if column.kind == "category" else ()
        codes = {code: features[feature] for code, feature in further if feature >= 0}
        columns.append(_Column(column.name, column.kind, word, features[0], fill, column.marks_gaps, n_known, codes))
        for code, value in enumerate(column.categories + column.pooled):
            categories.append(_Category(f"{word}_{value}", code if code < n_known else None, column.name, value))

    words = _identifiers([category.word for category in categories])
    return {
        "columns": columns,
        "categories": [category._replace(word=word) for category, word in zip(categories, words, strict=True)],
        "has_categories": any(column.is_categorical for column, _ in stage),
        "other_code": OTHER_CODE,
    }


def _identifiers(texts: list[str]) -> list[str]:
    """Distinct words of ASCII letters, digits and single underscores.

    Texts that would give the same word are all numbered, so that none passes for another. Only a text that is the
    word itself keeps it.
    """
    words = ["_".join(re.findall("[A-Za-z0-9]+", text)) or "X" for text in texts]
    word_counts = Counter(words)
    text_counts = Counter(texts)
    taken = set(words)
    last_number: Counter[str] = Counter()
    found = []
    for text, word in zip(texts, words, strict=True):
        result = word
        if word_counts[word] > 1 and (text != word or text_counts[text] > 1):
            while result in taken:
                last_number[word] += 1
                result = f"{word}_{last_number[word]}"
            taken.add(result)
        found.append(result)
    return found


def self_test(tree: FrozenTree, real: Any) -> Tables:
    """Random raw rows, always the same, of which the first has only gaps.

    Those in the rounding band come last, so that they are left out if there are enough others.
    """
    cells, features = _random_rows(tree, 8 * _TEST_ROWS, real)
    chosen = np.argsort(in_band(tree, features, real), kind="stable")[:_TEST_ROWS]
    outputs = tree.predict(features[chosen])
    slack = _TEST_TOLERANCE * np.abs(outputs).max(axis=0)
    return self_test_tables("test", cells[chosen], outputs - slack, outputs + slack, real)


def _random_rows(tree: FrozenTree, n_rows: int, real: Any) -> tuple[np.ndarray, np.ndarray]:
    """Cells (rows, columns), and their features (rows, features)."""
    stage = columns_with_features(tree)
    rng = np.random.default_rng(0)
    center, scale = typical(tree)
    is_gap = rng.random((len(stage), n_rows)) < _TEST_GAP_SHARE
    is_gap[:, 0] = True
    cells = []
    features = []
    for (column, own), gaps in zip(stage, is_gap, strict=True):
        if column.is_categorical:
            n_known = len(column.categories)
            codes = rng.integers(n_known + 1, size=n_rows)
            cells.append(np.where(gaps, np.nan, np.where(codes < n_known, codes, OTHER_CODE)))
            features.append(table_of(column)[np.where(gaps, n_known + 1, codes)])
        else:
            numbers = rng.normal(center[own.start], scale[own.start], n_rows)
            values = rng.integers(2, size=n_rows) if column.kind == "flag" else numbers
            cells.append(np.where(gaps, np.nan, narrow("a cell", values, real, bounds=True)))
            features.append(column.encode(cells[-1]))
    return np.column_stack(cells), np.hstack(features)
