"""How all C is written, that of a tree and that of a controller: its templates, names, numbers, tables and self-tests.

A template is a C file in a package's folder `templates`. Jinja fills it in, with marks that leave it C to an editor:

    NAME, REAL    the prefix that the user chose, and float, double or int16_t
    ${n_inputs}   a value
    //% if …      a line that is a statement of Jinja's
    /*# … #*/     a comment that stays out of the result

Values are never searched for marks, so a user's text stays text. `templates/parts.c` has what all files share.
An int may have 16 bits, so whatever counts or masks in a template is a uint32_t or a size_t.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ..names import printable
from ..precision import narrow

Tables = dict[str, np.ndarray]  # constant arrays by name, each with one axis or two

_KEYWORDS = frozenset(
    "auto break case char const continue default do double else enum extern float for goto if inline int long register "  # noqa: SIM905
    "restrict return short signed sizeof static struct switch typedef union unsigned void volatile while".split()
)
_NUMBERS_PER_LINE = 8
_BYTE_VALUES = 256


@dataclass(frozen=True)
class Packed:
    """A table that is stored as `distinct[index]`, with one byte for each entry. The same macro reads it."""

    distinct: np.ndarray
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def nbytes(self) -> int:
        return self.distinct.nbytes + self.index.nbytes


class CType(NamedTuple):
    name: str
    kind: str  # as avr-libc's pgm_read_* and `NAME_READ` call it


# The "least" types, since a chip whose char has 16 bits has no uint8_t.
_C_TYPES = {
    "float32": CType("float", "float"),
    "float64": CType("double", "double"),
    "int16": CType("int16_t", "word"),
    "int32": CType("int32_t", "dword"),
    "uint8": CType("uint_least8_t", "byte"),
    "uint16": CType("uint_least16_t", "word"),
    "uint32": CType("uint_least32_t", "dword"),
}
# How IEEE 754 lays out each type of REAL. `f` ends the names of math.h's functions, and `limits` begins float.h's.
_REALS = {
    "float": {"f": "f", "limits": "FLT", "bits": "uint32_t", "exponent": "0x7f800000u", "nan": "0x7fc00000u"},
    "double": {
        "f": "",
        "limits": "DBL",
        "bits": "uint64_t",
        "exponent": "0x7ff0000000000000u",
        "nan": "0x7ff8000000000000u",
    },
}


def render(package: str, template: str, name: str, dtype: Any, **values: Any) -> str:
    """The text of one of `package`'s templates, with `name` for NAME and the C type of `dtype` for REAL."""
    real = c_type(dtype).name
    shared = {"name": name, "real": real, "literal": lambda value: literal(value, dtype), **_REALS.get(real, {})}
    return _environment(package).get_template(template).render(**shared, **values)


@cache
def _environment(package: str) -> jinja2.Environment:
    def source(template: str) -> str:
        own, shared = (resources.files(owner) / "templates" / template for owner in (package, __package__))
        text = (own if own.is_file() else shared).read_text(encoding="utf-8")
        text = text.replace("\n\n", '\n${""}\n')  # or Jinja would drop a blank line that follows a statement
        return text.replace("NAME", "${name}").replace("REAL", "${real}")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        variable_start_string="${",
        variable_end_string="}",
        line_statement_prefix="//%",
        comment_start_string="/*#",
        comment_end_string="#*/",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(c_type=c_type, initializer=_initializer, quoted=quoted)
    environment.filters.update(quoted=quoted, number=_number)
    return environment


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) or name in _KEYWORDS:
        raise ValueError(f"name must be a C identifier (ASCII letters, digits and _; no keyword), got {name!r}")


def c_type(dtype: Any) -> CType:
    return _C_TYPES[np.dtype(dtype).name]


def literal(value: float, dtype: Any) -> str:
    """Digits that read back to the same bits."""
    if np.dtype(dtype).kind != "f":
        return str(value)
    digits = f"{value:.9g}" if dtype == np.float32 else repr(float(value))
    if "." not in digits and "e" not in digits:
        digits += ".0"
    return f"{digits}f" if dtype == np.float32 else digits


def _number(value: float) -> str:
    """For the user's own code: a whole number is an integer there, if a long holds it."""
    return str(int(value)) if value == int(value) and abs(value) < 2**31 else repr(float(value))


def quoted(text: object) -> str:
    """For a comment: on one line, with each pair parted that would end the comment, open one or begin a trigraph."""
    return '"' + re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1\\", printable(str(text))) + '"'


def _initializer(table: np.ndarray) -> str:
    """The table's numbers. Each row of a matrix starts a line."""
    lines = []
    for row in np.atleast_2d(table).tolist():
        numbers = [literal(value, table.dtype) for value in row]
        lines += [", ".join(numbers[i : i + _NUMBERS_PER_LINE]) for i in range(0, len(numbers), _NUMBERS_PER_LINE)]
    return ",\n    ".join(lines)


def packed(tables: Tables) -> dict[str, np.ndarray | Packed]:
    """Each table in the smaller of its two forms. A physical plant's matrices are mostly zeros and repeated numbers."""

    def smaller(table: np.ndarray) -> np.ndarray | Packed:
        distinct, index = np.unique(table, return_inverse=True)
        if len(distinct) > _BYTE_VALUES:
            return table
        candidate = Packed(distinct, index.reshape(table.shape).astype(np.uint8))
        return candidate if candidate.nbytes < table.nbytes else table

    return {name: smaller(table) for name, table in tables.items()}


def nbytes(tables: Mapping[str, np.ndarray | Packed]) -> int:
    return sum(table.nbytes for table in tables.values())


def self_test_tables(test: str, given: np.ndarray, low: np.ndarray, high: np.ndarray, dtype: Any) -> Tables:
    """What the macro `self_test` of parts.c reads.

    Args:
        test: the beginning of the names of its tables and of its function.
        given: (cases, inputs). NaN is stored as the largest number, since -ffast-math knows no constant for it.
        low, high: (cases, results) the results that pass. They may be infinite.
    """
    largest = np.finfo(dtype).max
    numbers = np.minimum(narrow("a test", given, dtype, bounds=True), np.nextafter(largest, 0, dtype=dtype))
    return {
        f"{test}_given": np.where(np.isnan(given), largest, numbers),
        f"{test}_low": narrow("a result", low, dtype, bounds=True),
        f"{test}_high": narrow("a result", high, dtype, bounds=True),
    }
