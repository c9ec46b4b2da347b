"""A tree as one C99 file."""

import re
from typing import Any

import numpy as np

from ..frozen.tree import FrozenTree, check_frozen
from . import c_chips, c_columns, c_functions, c_self_test, c_tables
from .c_tables import CCost, c_type, quoted
from .names import choice_names, feature_names, kind_of, output_names
from .precision import band_factor, real_type, warn_if_too_coarse

_KEYWORDS = frozenset(
    "auto break case char const continue default do double else enum extern float for goto if inline int long register "  # noqa: SIM905
    "restrict return short signed sizeof static struct switch typedef union unsigned void volatile while".split()
)
_MAPS_THAT_NEED_MATH = ("exp", "log_softmax", "sigmoid", "tanh")


def to_c(frozen: FrozenTree, name: str, *, dtype: Any = "float", x: Any = None, check_precision: bool = True) -> str:
    """One C99 file, also valid C++, that defines `int NAME_predict(const float *x, float *y)`.

    It uses no heap, recursion or global state. It returns 0, or 1 for an input that is not finite, or 2 if a sum or its
    exponential overflows; `y` then holds what leaf values of 0 would give. The file's first comment documents it.

    The file keeps its checks under `-Ofast`, and is clean under `-Wall -Wextra -Wconversion -Wdouble-promotion`. The
    output maps exp, log-softmax, sigmoid and tanh need `-lm`, and so does rounding. Tables use the narrowest index
    types, and sparse rows where those are smaller.

    A tree with `columns` also gets `int NAME_predict_columns(const float *columns, float *y)`, for a raw row. A
    column's position is `NAME_COLUMN_color`, a category is a constant like `NAME_CATEGORY_color_H`, and a gap is NAN,
    also under `-ffast-math`. Any number that is no category's code means the same as `NAME_OTHER_CATEGORY`. A constant
    keeps only the ASCII letters and digits of its text. Where two would then be alike, as for "A+" and "A-", they are
    numbered, and a comment gives each one's text.

    The stack holds one number for each value of a leaf, one for each feature if the tree clips its input, and one more
    for each feature in `NAME_predict_columns`. For the frames, the check on AVR allows 160 bytes, or 256 for a
    controller. A build without optimisation needs more.

    On AVR the tables lie in flash. With more than 64 kB of flash they lie among the code and are read by far addresses,
    so your own `PROGMEM` data stays within reach of near reads. Code that you append to the file can treat its own
    tables alike, with these macros:

    | macro | use |
    |---|---|
    | `NAME_TABLE` | `static const float gain[2] NAME_TABLE = {1, 2};` |
    | `NAME_READ(kind, table, i)` | `NAME_READ(float, gain, 1)`. Unsigned integers are `byte`, `word` or `dword` |
    | `NAME_HAS_FLASH(bytes)`, `NAME_HAS_RAM(bytes)` | in an `#if`: whether the chip has so much; true if not known |

    Args:
        frozen: the tree.
        name: a C identifier, the prefix of every symbol.
        dtype: "float" or "double", for the arguments too.
        x: sample rows, to judge whether float is precise enough. If it is not, there is a warning.
        check_precision: False leaves that judgement out, and with it the warning.
    """
    real = real_type(dtype)
    arrays = c_tables.tables(check_frozen(frozen), real)
    _check_name(name)
    if not isinstance(check_precision, bool | np.bool_):
        raise TypeError(f"check_precision must be True or False, got {check_precision!r}")
    warning = warn_if_too_coarse(frozen, real, x) if check_precision else None

    headers = ["float.h", "stdint.h", "string.h"]
    if kind_of(frozen) in _MAPS_THAT_NEED_MATH or (frozen.output_map and frozen.output_map.rounded):
        headers.append("math.h")
    parts = [
        "\n".join(f"#include <{header}>" for header in sorted(headers)),
        c_chips.preamble(frozen, real, arrays),
        _prototypes(frozen, name, real),
        *(c_tables.definition(table, array) for table, array in arrays.items()),
        c_functions.functions(frozen, real, arrays),
    ]
    users_text = [_comment(frozen, name, real, arrays, warning)]  # in which @ stays as it is
    if frozen.columns is not None:
        users_text.append(c_columns.constants(frozen.columns, name))
        parts.append(c_columns.functions(frozen.columns, real))
        parts.append(c_self_test.self_test(frozen, frozen.columns, real))
    code = "\n\n".join(parts).replace("@", name)
    return "\n\n".join([*users_text, code]) + "\n"


def to_c_header(frozen: FrozenTree, name: str, *, dtype: Any = "float") -> str:
    """The header for `to_c`'s file, with `NAME_N_FEATURES`, `NAME_N_OUTPUTS` and the constants of any raw columns.

    Pass the same `frozen`, `name` and `dtype` as to `to_c`.
    """
    real = real_type(dtype)
    _check_name(name)
    comment = _comment(frozen, name, real, c_tables.tables(check_frozen(frozen), real), None)
    sizes = f"#define {name}_N_FEATURES {frozen.n_features}\n#define {name}_N_OUTPUTS {frozen.n_outputs}"
    constants = [] if frozen.columns is None else [c_columns.constants(frozen.columns, name)]
    guard = f"#ifndef {name}_H\n#define {name}_H"
    return "\n\n".join([comment, guard, sizes, *constants, _prototypes(frozen, name, real), "#endif\n"])


def c_cost(frozen: FrozenTree, *, dtype: Any = "float") -> CCost:
    """The table bytes and the worst-case operations of the file that `to_c` writes for this tree and `dtype`.

    Where a `char` has 16 bits, as on the C2000, a table of 8-bit indices takes twice the bytes that are counted here.
    """
    return c_tables.cost(frozen, c_tables.tables(check_frozen(frozen), real_type(dtype)))


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) or name in _KEYWORDS:
        raise ValueError(f"name must be a C identifier (ASCII letters, digits and _; no keyword), got {name!r}")


def _prototypes(tree: FrozenTree, name: str, real: Any) -> str:
    number = c_type(real)
    signatures = [f"predict(const {number} *x, {number} *y)"]
    if tree.columns is not None:
        signatures += [f"predict_columns(const {number} *columns, {number} *y)", "self_test(void)"]
    return "\n".join(f'#ifdef __cplusplus\nextern "C"\n#endif\nint {name}_{signature};' for signature in signatures)


def _columns_description(name: str) -> list[str]:
    return [
        f"{name}_predict_columns reads a raw row, and writes y and returns as {name}_predict does.",
        f"The positions are the constants {name}_COLUMN_... below. A gap is NAN, and a flag 0 or 1.",
        f"A category is its constant {name}_CATEGORY_...; any other number counts as one that was never seen.",
        f"With -D{name}_SELF_TEST there is also {name}_self_test, which returns the number of test rows that fail.",
        "",
    ]


def _output_descriptions(tree: FrozenTree) -> list[str]:
    outputs = [quoted(output) for output in output_names(tree)]
    if kind_of(tree) == "log_softmax":
        return [f"log-probability of {output}" for output in outputs]
    if tree.class_names and (choices := choice_names(tree)):
        return [
            f"{output}, as its number from 0 among: {', '.join(map(quoted, names))}"
            for output, names in zip(outputs, choices, strict=True)
        ]
    return outputs


def _comment(tree: FrozenTree, name: str, real: Any, arrays: dict[str, np.ndarray], warning: str | None) -> str:
    cost = c_tables.cost(tree, arrays)
    lines = [
        f"/* {name}: an oblique decision tree of depth {tree.depth} with {tree.n_leaves} leaves.",
        "Generated by raddt-layer.",
        *([f"WARNING: {warning}"] if warning else []),
        "",
        *([] if tree.columns is None else _columns_description(name)),
        f"{name}_predict reads x and writes y:",
        *(f"  x[{j}]  {quoted(feature)}" for j, feature in enumerate(feature_names(tree))),
        *(f"  y[{k}]  {output}" for k, output in enumerate(_output_descriptions(tree))),
        "It returns 0 on success, 1 if an input is NaN or infinite, and 2 if a sum overflows.",
        f"On failure y is {', '.join(f'{value:.9g}' for value in c_functions.fallback(tree))}.",
        "",
        f"Tables: {cost.table_bytes} bytes.",
        f"Worst case: {cost.multiply_adds} multiply-adds and {cost.comparisons} splits,",
        "after one check of each input and before the output map. No heap, recursion or global state.",
        f"It takes Python's side of a split if |w.x - t| > {band_factor(tree, real):.2g} * (sum |w_i x_i| + |t|).",
    ]
    return "\n * ".join(lines).replace(" * \n", " *\n") + "\n */"
