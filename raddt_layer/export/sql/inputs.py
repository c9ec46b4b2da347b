"""How a SQL query reads a table's columns, and each column's part in a sum or a split.

The query makes no features. A column gives one term of a sum, and a split on one column is a plain test of it.
"""

import math
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from ...frozen.columns import Column, table_of
from ...frozen.regions import clip_of
from ...frozen.spellings import Form, are_numbers, number_forms, places_by_form, spelling
from ...frozen.tree import FrozenTree
from ..inputs import codes_by_text, inputs_of
from . import syntax as sql

_LARGEST_NUMBER = "1.797e308"
# With no more weights than this, it costs little if an engine converts a cell again for each use.
_FEW_WEIGHTS = 50

# SQLite has a type for each cell, and DuckDB one for each column. TYPEOF tells it in both: in lower case in SQLite, and
# in upper case in DuckDB. Types go by their first four letters, as some have parameters.
_TEXT_TYPES = ("text", "blob", "VARC", "ENUM")
_FRACTION_TYPES = ("real", "FLOA", "DOUB", "DECI")
_ESCAPED_TYPES = ("BLOB", "JSON")  # DuckDB writes their text with escapes or quotes
_EXACT_IN_SINGLE = 2**24  # DuckDB's FLOAT merges whole numbers from here on
_AS_WRITTEN = re.compile(r"[0-9a-f]+[-:][0-9a-f]{2}")  # how DuckDB begins a date, a time or a UUID
_BY_BYTES = 'COLLATE "binary"'  # else the column's own collation may take "a" for "A"


class Numbers(NamedTuple):
    """A column of numbers or flags, already clipped. `gap` is its features for a gap, if the tree takes gaps."""

    alias: str
    gap: np.ndarray | None

    def term(self, weight: np.ndarray) -> str:
        """Its part of a sum, for the weights of its own features."""
        value = f"{sql.number(weight[0])} * {self.alias}"
        if self.gap is None:
            return value
        of_gap = sql.number(weight @ self.gap)
        if weight[0] == 0:
            return sql.inline_case([(f"{self.alias} IS NULL", of_gap)], sql.number(0))
        return f"COALESCE({value}, {of_gap})"

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> tuple[str | bool, bool]:
        """For a side of a split on this column alone: which values take it, or whether all do; and whether gaps do."""
        takes_gaps = self.gap is not None and (weight @ self.gap <= threshold) == left
        cut = _cut(abs(float(weight[0])), float(threshold))
        if math.isinf(cut):
            return (cut > 0) == left, takes_gaps
        if weight[0] > 0:
            return f"{self.alias} {'<=' if left else '>'} {sql.number(cut)}", takes_gaps
        return f"{self.alias} {'>=' if left else '<'} {sql.number(-cut)}", takes_gaps


class Levels(NamedTuple):
    """A column of categories. `table` (categories + 2, its features) is as from `table_of`, clipped."""

    alias: str
    literals: np.ndarray
    table: np.ndarray

    def term(self, weight: np.ndarray) -> str:
        *known, other, gap = self.table @ weight
        distinct = [value for value in dict.fromkeys(known) if value != other]
        branches = [(self._is_among(np.equal(known, value)), sql.number(value)) for value in distinct]
        branches += [(f"{self.alias} IS NULL", sql.number(gap))] if gap != other else []
        return sql.inline_case(branches, sql.number(other))

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> tuple[str | bool, bool]:
        *is_taken, takes_others, takes_gaps = ((self.table @ weight <= threshold) == left).tolist()
        is_listed = np.not_equal(is_taken, takes_others)
        return self._is_among(is_listed, negated=takes_others) if is_listed.any() else takes_others, takes_gaps

    def _is_among(self, is_listed: np.ndarray, negated: bool = False) -> str:
        return f"{self.alias} {'NOT IN' if negated else 'IN'} ({', '.join(self.literals[is_listed])})"


class Columns:
    """The columns that a tree needs, after two steps: one gives each its type, and one checks and clips the numbers.

    Args:
        table_names: for each of the tree's columns, its name in the table.

    Attributes:
        aliases: theirs.
        is_invalid: the alias of one that is 1 for a row without a prediction.
    """

    def __init__(self, query: sql.Query, tree: FrozenTree, table_names: list[str]) -> None:
        n_uses = np.count_nonzero(tree.split_weight, axis=0)
        if tree.leaf_weight is not None:
            n_uses += np.count_nonzero(tree.leaf_weight, axis=(0, 1))
        self._read: list[tuple[Numbers | Levels, list[int]]] = []
        typed, clipped, text_tests, value_tests = {}, {}, [], []
        clip = clip_of(tree)
        for own, name in zip(inputs_of(tree, group_levels=False), table_names, strict=True):
            if own.column and not n_uses[own.features].any():  # without a stage, a gap in any leaves no result
                continue
            cell, alias, bounds = query.table_column(name), query.names.new(own.name), clip[:, own.features]
            if own.column and own.column.is_categorical:
                typed[alias], unreadable = _as_category(cell, own.column)
                literals = np.array([sql.text(spelling(category)) for category in own.column.categories], object)
                value_tests.append(f"{alias} = {unreadable}")
                clipped[alias] = alias
                self._read.append((Levels(alias, literals, table_of(own.column).clip(*bounds)), own.features))
            else:
                typed[alias] = f"NULLIF({_as_double(cell)}, 'NaN')"  # for DuckDB. SQLite has no NaN to equal that text
                clipped[alias] = sql.clipped(alias, *bounds[:, 0])
                gap = own.column.encode([None])[0].clip(*bounds) if own.column else None
                self._read.append((Numbers(alias, gap), own.features))
                text_tests.append((_holds_text(cell), "1"))
                is_infinite = f"ABS({alias}) > {_LARGEST_NUMBER}"
                value_tests.append(is_infinite if own.column else f"{alias} IS NULL OR {is_infinite}")

        self.aliases = list(typed)
        has_text, self.is_invalid = query.names.new("has_text"), query.names.new("is_invalid")
        query.step("typed", typed | {has_text: sql.case(text_tests, "0")}, once=len(text_tests) < len(typed))
        is_invalid = sql.case([(test, "1") for test in [f"{has_text} = 1", *value_tests]], "0")
        query.step("checked", clipped | {self.is_invalid: is_invalid}, once=n_uses.sum() > _FEW_WEIGHTS)

    def total(self, weight: np.ndarray, constant: float = 0.0) -> str:
        """constant + weight @ features."""
        terms = [column.term(weight[features]) for column, features in self._read if weight[features].any()]
        return sql.chain("+", [sql.number(constant), *terms] if constant or not terms else terms)

    def test(self, weight: np.ndarray, threshold: float, left: bool) -> str:
        """True for the rows that go to that side of a split. Else false or NULL."""
        used = [(column, weight[features]) for column, features in self._read if weight[features].any()]
        if len(used) != 1:
            return f"{self.total(weight)} {'<=' if left else '>'} {sql.number(threshold)}"
        ((column, own),) = used
        test, takes_gaps = column.test(own, threshold, left)
        if isinstance(test, str):
            return f"{test} OR {column.alias} IS NULL" if takes_gaps else test
        return f"1 = {int(test)}" if test == takes_gaps else f"{column.alias} IS {'NULL' if takes_gaps else 'NOT NULL'}"


def _cut(weight: float, threshold: float) -> float:
    """The largest x with weight * x <= threshold as Python rounds it, so that a row on the threshold keeps its side."""
    if weight == 0:
        return math.inf if threshold >= 0 else -math.inf
    quotient = threshold / weight
    if quotient == 0 or math.isinf(quotient):
        return quotient
    neighbours = [quotient + steps * math.ulp(quotient) for steps in (1, 0, -1)]
    return next((x for x in neighbours if weight * x <= threshold), quotient)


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
        branches.append((_has_type(cell, _TEXT_TYPES + _FRACTION_TYPES), sql.case(doubles, unmatched, double)))
    else:
        branches.append((_has_type(cell, _TEXT_TYPES), sql.case(respelt, text, text)))
        branches.append((_has_type(cell, _FRACTION_TYPES), sql.case(doubles, unmatched, double)))
    return f"{sql.case(branches, sql.case(written, unmatched, text))} {_BY_BYTES}", unreadable


def _has_unknown_notation(text: str) -> bool:
    """Whether a database might read it as a number, a date or a time, although it is no plain number."""
    return bool(re.search(r"\d|^[-+]?inf(inity)?$", text, re.IGNORECASE)) and not number_forms(text)


def _as_double(cell: str) -> str:
    return f"CAST({cell} AS DOUBLE PRECISION)"


def _has_type(cell: str, types: Iterable[str]) -> str:
    return f"SUBSTR(TYPEOF({cell}), 1, 4) IN ({', '.join(map(sql.text, types))})"


def _unused(text: str, taken: Container[str]) -> str:
    """A literal that is no category's."""
    while text in taken:
        text = f"({text})"
    return sql.text(text)
