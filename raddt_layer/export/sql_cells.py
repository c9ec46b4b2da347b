"""From a table's cell, in whatever type the database gave it, to a number or to the spelling of a category.

SQLite has a type for each cell, and DuckDB one for each column. TYPEOF tells it in both: in lower case in SQLite, and
in upper case in DuckDB.
"""

import re
from collections.abc import Container, Iterable

from ..frozen.columns import Column
from ..frozen.spellings import Form, are_numbers, number_forms, places_by_form, spelling
from . import sql_text as sql
from .input_stage import codes_by_text

# Types by their first four letters, as some have parameters.
_TEXT_TYPES = ("text", "blob", "VARC", "ENUM")
_FRACTION_TYPES = ("real", "FLOA", "DOUB", "DECI")
_ESCAPED_TYPES = ("BLOB", "JSON")  # DuckDB writes their text with escapes or quotes
_EXACT_IN_SINGLE = 2**24  # DuckDB's FLOAT merges whole numbers from here on
_AS_WRITTEN = re.compile(r"[0-9a-f]+[-:][0-9a-f]{2}")  # how DuckDB begins a date, a time or a UUID
_BY_BYTES = 'COLLATE "binary"'  # else the column's own collation may take "a" for "A"


def as_number(cell: str) -> str:
    """DuckDB's NaN becomes NULL. SQLite has no NaN, and there no number equals the text."""
    return f"NULLIF({_as_double(cell)}, 'NaN')"


def holds_text(cell: str) -> str:
    """SQLite casts a text that is no number, even an empty one, to some number, where DuckDB raises an error."""
    return f"TYPEOF({cell}) IN ('text', 'blob') AND {cell} <> {_as_double(cell)}"


def as_category(cell: str, column: Column) -> tuple[str, str]:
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
        branches.append((holds_text(cell), other))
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
