"""How a SQL query reads a table's columns, and each column's part in a sum or a split.

The query makes no features. A column gives one term of a sum, and a split on one column is a plain test of it.
"""

import math
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from ...frozen.columns import Column, feature_ranges, table_of
from ...frozen.spellings import Form, are_numbers, number_forms, places_by_form, spelling
from ...frozen.tree import FrozenTree
from ..input_stage import codes_by_text, columns_of
from . import syntax as sql

_LARGEST_NUMBER = "1.797e308"
_ALWAYS = "1 = 1"
_NEVER = "1 = 0"

# SQLite has a type for each cell, and DuckDB one for each column. TYPEOF tells it in both: in lower case in SQLite, and
# in upper case in DuckDB. Types go by their first four letters, as some have parameters.
_TEXT_TYPES = ("text", "blob", "VARC", "ENUM")
_FRACTION_TYPES = ("real", "FLOA", "DOUB", "DECI")
_ESCAPED_TYPES = ("BLOB", "JSON")  # DuckDB writes their text with escapes or quotes
_EXACT_IN_SINGLE = 2**24  # DuckDB's FLOAT merges whole numbers from here on
_AS_WRITTEN = re.compile(r"[0-9a-f]+[-:][0-9a-f]{2}")  # how DuckDB begins a date, a time or a UUID
_BY_BYTES = 'COLLATE "binary"'  # else the column's own collation may take "a" for "A"


class Numbers(NamedTuple):
    """A column of numbers or flags, already clipped.

    Attributes:
        features: the tree's features that it fills.
        gap: (its features,) for a gap; None if the tree takes no gaps.
        unmarked: (its features - 1,) the gap's feature where there is no gap: 0, unless `input_clip` moves that.
    """

    alias: str
    features: range
    gap: np.ndarray | None
    unmarked: np.ndarray

    def term(self, weight: np.ndarray) -> str:
        """Its part of a sum, for the weights of its own features."""
        value = f"{sql.number(weight[0])} * {self.alias}"
        if self.gap is None:
            return value
        of_gap = sql.number(weight @ self.gap)
        offset = weight[1:] @ self.unmarked
        if weight[0] == 0:
            return sql.inline_case([(f"{self.alias} IS NULL", of_gap)], sql.number(offset))
        if offset:
            value = sql.chain("+", [value, sql.number(offset)])
        return f"COALESCE({value}, {of_gap})"

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> str:
        """True for the rows that go to that side of a split on this column alone. Else false or NULL."""
        takes_gaps = self.gap is not None and (weight @ self.gap <= threshold) == left
        threshold -= weight[1:] @ self.unmarked
        cut = _cut(abs(float(weight[0])), float(threshold))
        if math.isinf(cut):
            return _all_or_none(self.alias, (cut > 0) == left, takes_gaps)
        if weight[0] > 0:
            test = f"{self.alias} {'<=' if left else '>'} {sql.number(cut)}"
        else:
            test = f"{self.alias} {'>=' if left else '<'} {sql.number(-cut)}"
        return f"{test} OR {self.alias} IS NULL" if takes_gaps else test


class Levels(NamedTuple):
    """A column of categories.

    Attributes:
        features: the tree's features that it fills.
        literals: (categories,) each in SQL.
        table: (categories + 2, its features) clipped: for each category, for any other value, and for a gap.
    """

    alias: str
    features: range
    literals: np.ndarray
    table: np.ndarray

    def term(self, weight: np.ndarray) -> str:
        values = self.table @ weight
        known = values[:-2]
        other, gap = values[-2:]
        distinct = dict.fromkeys(known[known != other])
        branches = [(self._is_among(known == value), sql.number(value)) for value in distinct]
        if gap != other:
            branches.append((f"{self.alias} IS NULL", sql.number(gap)))
        return sql.inline_case(branches, sql.number(other))

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> str:
        is_taken = (self.table @ weight <= threshold) == left
        takes_others, takes_gaps = is_taken[-2:]
        is_listed = is_taken[:-2] != takes_others
        if not is_listed.any():
            return _all_or_none(self.alias, takes_others, takes_gaps)
        test = self._is_among(is_listed, negated=takes_others)
        return f"{test} OR {self.alias} IS NULL" if takes_gaps else test

    def _is_among(self, is_listed: np.ndarray, negated: bool = False) -> str:
        return f"{self.alias} {'NOT IN' if negated else 'IN'} ({', '.join(self.literals[is_listed])})"


class Inputs(NamedTuple):
    """The columns that a query has read, and the alias of one that is 1 for a row without a prediction."""

    columns: list[Numbers | Levels]
    is_invalid: str

    @property
    def aliases(self) -> list[str]:
        return [column.alias for column in self.columns]

    def total(self, weight: np.ndarray, constant: float = 0.0) -> str:
        """constant + weight @ features."""
        terms = [column.term(weight[column.features]) for column in self._used_by(weight)]
        return sql.chain("+", [sql.number(constant), *terms] if constant or not terms else terms)

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> str:
        """True for the rows that go to that side of a split."""
        used = self._used_by(weight)
        if len(used) == 1:
            return used[0].test(weight[used[0].features], threshold, left)
        return f"{self.total(weight)} {'<=' if left else '>'} {sql.number(threshold)}"

    def _used_by(self, weight: np.ndarray) -> list[Numbers | Levels]:
        return [column for column in self.columns if weight[column.features.start : column.features.stop].any()]


def read_inputs(query: sql.Query, tree: FrozenTree, table_names: list[str], *, once: bool) -> Inputs:
    """Add two steps: one gives each column its type, and one checks and clips the numbers.

    Args:
        table_names: for each of the tree's columns, its name in the table.
        once: whether the columns are used so often that they should be computed once.
    """
    infinite = np.full(tree.n_features, np.inf)
    low, high = (-infinite, infinite) if tree.input_clip is None else tree.input_clip
    is_needed = _needed_features(tree)
    columns = columns_of(tree)

    found: list[Numbers | Levels] = []
    typed = {}
    clipped = {}
    text_tests = []
    value_tests = []
    for column, features, name in zip(columns, feature_ranges(columns), table_names, strict=True):
        if not is_needed[features].any():
            continue
        cell = query.table_column(name)
        alias = query.names.new(column.name)
        bounds = (low[features], high[features])
        if column.is_categorical:
            typed[alias], unreadable = _as_category(cell, column)
            literals = [sql.text(spelling(category)) for category in column.categories]
            value_tests.append(f"{alias} = {unreadable}")
            clipped[alias] = alias
            found.append(Levels(alias, features, np.array(literals, object), table_of(column).clip(*bounds)))
        else:
            typed[alias] = _as_number(cell)
            clipped[alias] = sql.clipped(alias, low[features.start], high[features.start])
            gap = None if tree.columns is None else column.encode([None])[0].clip(*bounds)
            found.append(Numbers(alias, features, gap, np.zeros(len(features)).clip(*bounds)[1:]))
            text_tests.append(_holds_text(cell))
            is_infinite = f"ABS({alias}) > {_LARGEST_NUMBER}"
            value_tests.append(f"{alias} IS NULL OR {is_infinite}" if gap is None else is_infinite)

    has_text = query.names.new("has_text")
    is_invalid = query.names.new("is_invalid")
    query.step("typed", typed | {has_text: _one_if_any(text_tests)}, once=any(isinstance(c, Levels) for c in found))
    query.step("checked", clipped | {is_invalid: _one_if_any([f"{has_text} = 1", *value_tests])}, once=once)
    return Inputs(found, is_invalid)


def _needed_features(tree: FrozenTree) -> np.ndarray:
    """(features,) those with a weight. Without an input stage all, since a gap in any leaves a row without a result."""
    is_needed = np.full(tree.n_features, tree.columns is None)
    is_needed |= tree.split_weight.any(axis=0)
    if tree.leaf_weight is not None:
        is_needed |= tree.leaf_weight.any(axis=(0, 1))
    return is_needed


def _one_if_any(tests: list[str]) -> str:
    return sql.case([(test, "1") for test in tests], "0") if tests else "0"


def _all_or_none(alias: str, takes_values: bool, takes_gaps: bool) -> str:
    """The test of a side that takes all values or none."""
    if takes_values == takes_gaps:
        return _ALWAYS if takes_values else _NEVER
    return f"{alias} IS NULL" if takes_gaps else f"{alias} IS NOT NULL"


def _cut(weight: float, threshold: float) -> float:
    """The largest x with weight * x <= threshold as Python rounds it, so that a row on the threshold keeps its side."""
    if weight == 0:
        return math.inf if threshold >= 0 else -math.inf
    quotient = threshold / weight
    if quotient == 0 or math.isinf(quotient):
        return quotient
    neighbours = [quotient + steps * math.ulp(quotient) for steps in (1, 0, -1)]
    return next((x for x in neighbours if weight * x <= threshold), quotient)


def _as_number(cell: str) -> str:
    """DuckDB's NaN becomes NULL. SQLite has no NaN, and there no number equals the text."""
    return f"NULLIF({_as_double(cell)}, 'NaN')"


def _holds_text(cell: str) -> str:
    """SQLite casts a text that is no number, even an empty one, to some number, where DuckDB raises an error."""
    return f"TYPEOF({cell}) IN ('text', 'blob') AND {cell} <> {_as_double(cell)}"


def _as_category(cell: str, column: Column) -> tuple[str, str]:
    """The cell as its category's `spelling`, as a text that is no category's, or as NULL for a gap.

    Also returns the literal that it equals where the cell's type has lost which category it was.
    """
    codes = codes_by_text(column)
    other = _unused("(other)", codes)
    unreadable = _unused("(unreadable)", codes)
    spellings = [spelling(category) for category in column.categories]
    literals = [*map(sql.text, spellings), other]
    of_text = {text: literals[code] for text, code in codes.items()}

    # Dates, times and "1,5" have too many notations to follow. A cell that is not text is matched with one of them only
    # if the database writes it as training did. Else nothing shows that it is a new value. Nor may training have had
    # two notations, since "08:00" would be taken for "08:00:00".
    unmatched = unreadable if any(map(_has_unknown_notation, spellings)) else other
    known = column.categories + column.pooled
    notations = {re.sub("[0-9a-f]", "0", text) for text in map(spelling, known) if _has_unknown_notation(text)}
    of_form: dict[Form, str] = {}
    if len(notations) == 1:
        of_form |= {text: literal for text, literal in of_text.items() if _AS_WRITTEN.match(text)}
    for form, places in places_by_form(known).items():
        candidates = {literals[min(place, len(spellings))] for place in places}
        of_form[form] = candidates.pop() if len(candidates) == 1 else unreadable
    of_form = {form: literal for form, literal in of_form.items() if literal != unmatched}
    of_double = {form: literal for form, literal in of_form.items() if isinstance(form, float)}

    text = f"CAST({cell} AS TEXT) {_BY_BYTES}"
    double = _as_double(cell)
    respelt = [(sql.text(given), own) for given, own in of_text.items() if own not in (other, sql.text(given))]
    of_nan = unreadable if "nan" in map(str.lower, codes) else "NULL"  # it may be a gap, or that category
    doubles = [("'NaN'", of_nan), *((sql.number(form), own) for form, own in of_double.items())]
    written = [(sql.text(form), own) for form, own in of_form.items() if isinstance(form, str)]

    branches = [(f"{cell} IS NULL", "NULL"), (_has_type(cell, _ESCAPED_TYPES), unreadable)]
    if any(abs(number) >= _EXACT_IN_SINGLE for number in of_double):
        branches.append((f"TYPEOF({cell}) = 'FLOAT'", unreadable))
    if spellings and are_numbers(known):  # then a text is read as a number
        branches.append((_holds_text(cell), other))
        branches.append((_has_type(cell, _TEXT_TYPES + _FRACTION_TYPES), _looked_up(double, doubles, unmatched)))
    else:
        branches.append((_has_type(cell, _TEXT_TYPES), _looked_up(text, respelt, text)))
        branches.append((_has_type(cell, _FRACTION_TYPES), _looked_up(double, doubles, unmatched)))
    return f"{sql.case(branches, _looked_up(text, written, unmatched))} {_BY_BYTES}", unreadable


def _has_unknown_notation(text: str) -> bool:
    """Whether a database might read it as a number, a date or a time, although it is no plain number."""
    return bool(re.search(r"\d|^[-+]?inf(inity)?$", text, re.IGNORECASE)) and not number_forms(text)


def _as_double(cell: str) -> str:
    return f"CAST({cell} AS DOUBLE PRECISION)"


def _has_type(cell: str, types: Iterable[str]) -> str:
    return f"SUBSTR(TYPEOF({cell}), 1, 4) IN ({', '.join(map(sql.text, types))})"


def _looked_up(subject: str, results: list[tuple[str, str]], otherwise: str) -> str:
    return sql.case(results, otherwise, subject=subject) if results else otherwise


def _unused(text: str, taken: Container[str]) -> str:
    """A literal that is no category's."""
    while text in taken:
        text = f"({text})"
    return sql.text(text)
