"""The C of a tree's input stage: the constants of its columns and categories, and `NAME_predict_columns`.

In the templates, @ stands for the model's name and REAL for float or double, as in c_functions.py.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..frozen.columns import Column, feature_ranges
from . import c_tables
from .c_functions import PRECISIONS, function
from .input_stage import feature_of_code
from .names import printable
from .precision import narrow

OTHER_CODE = -1

_IS_GAP = """\
/* Whether it is NaN. By its bits, since -ffast-math lets a compiler delete isnan. */
static int @_is_gap(const REAL *cell)
{{
    {bits} bits;
    memcpy(&bits, cell, sizeof bits);
    return (bits & (({bits})-1 >> 1)) > {exponent};
}}"""
_CODE = """\
/* A cell's place among n categories; n for any other value, and n + 1 for a gap. */
static uint32_t @_code(const REAL *cell, uint32_t n)
{
    if (@_is_gap(cell))
        return n + 1;
    if (!@_is_finite(*cell) || *cell < 0 || *cell >= (REAL)n || *cell > (REAL)(uint32_t)*cell)
        return n;
    return (uint32_t)*cell;
}"""


def constants(columns: Sequence[Column], name: str) -> str:
    """Macros for each column's position and each category's code. A comment gives the text that each stands for."""
    column_words = _identifiers([column.name for column in columns])
    lines = [f"#define {name}_N_COLUMNS {len(columns)}"]
    for position, (column, word) in enumerate(zip(columns, column_words, strict=True)):
        lines.append(f"#define {name}_COLUMN_{word} {position} /* {_comment_text(column.name)}: {column.kind} */")

    other = f"{name}_OTHER_CATEGORY"
    categories: list[tuple[str, str, str]] = []
    for column, word in zip(columns, column_words, strict=True):
        codes = [*map(str, range(len(column.categories))), *[other] * len(column.pooled)]
        for value, code in zip(column.categories + column.pooled, codes, strict=True):
            comment = f"{_comment_text(column.name)} is {_comment_text(str(value))}"
            categories.append((f"{word}_{value}", code, comment))
    if any(column.is_categorical for column in columns):
        lines += ["", f"#define {other} ({OTHER_CODE}) /* in any column: a category that is rare or was never seen */"]
    for word, (_, code, comment) in zip(_identifiers([text for text, *_ in categories]), categories, strict=True):
        lines.append(f"#define {name}_CATEGORY_{word} {code} /* {comment} */")
    return "\n".join(lines)


def _comment_text(text: str) -> str:
    return c_tables.quoted(printable(text))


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


def functions(columns: Sequence[Column], real: Any) -> str:
    """`@_predict_columns`, which fills the features and calls `@_predict`, and the helpers that it uses."""
    real_name = c_tables.c_type(real)
    ranges = feature_ranges(columns)
    parts = [_IS_GAP.format(**PRECISIONS[real_name])]
    statements = [f"REAL x[{ranges[-1].stop}] = {{0}};"]
    if any(column.is_categorical for column in columns):
        parts.append(_CODE)
        statements.append("uint32_t code;")
    for position, (column, features) in enumerate(zip(columns, ranges, strict=True)):
        statements += ["", *_encode(column, f"columns[{position}]", features.start, real)]
    statements += ["", "return @_predict(x, y);"]
    parts.append(function("int @_predict_columns(const REAL *columns, REAL *y)", statements))
    return "\n\n".join(parts).replace("REAL", real_name)


def _encode(column: Column, cell: str, first: int, real: Any) -> list[str]:
    """The statements that set a column's features, from `x[first]` on. All are 0 before."""
    if not column.is_categorical:
        return _value_or_fill(column, cell, f"@_is_gap(&{cell})", first, real)
    n_known = len(column.categories)
    statements = [f"code = @_code(&{cell}, {n_known}u);"]
    if column.kind == "ordered":
        return statements + _value_or_fill(column, "(REAL)code", f"code >= {n_known}u", first, real)
    if n_known:
        statements.append(f"if (code < {n_known}u)\n    x[{first}u + code] = 1;")
    for code, feature in enumerate(feature_of_code(column)[n_known:], start=n_known):
        if feature >= 0:
            statements.append(f"if (code == {code}u)\n    x[{first + feature}] = 1;")
    return statements


def _value_or_fill(column: Column, value: str, is_gap: str, first: int, real: Any) -> list[str]:
    fill = c_tables.literal(float(narrow(f"the fill of column {column.name!r}", column.fill, real)), real)
    on_gap = [f"    x[{first}] = {fill};", *([f"    x[{first + 1}] = 1;"] if column.marks_gaps else [])]
    return [f"if ({is_gap}) {{", *on_gap, "} else {", f"    x[{first}] = {value};", "}"]
