"""`to_c`, and the values that it gives to the templates tree.c and integer_tree.c, and to their headers."""

import re
from collections import Counter
from itertools import count
from typing import Any

import numpy as np

from ...frozen.columns import Column, feature_ranges, table_of
from ...frozen.output_map import option_groups
from ...frozen.tree import FrozenTree, check_frozen
from ..inputs import feature_of_code, inputs_of, sample_rows, typical
from ..names import choice_names, feature_names, kind_of, output_names
from ..precision import band_factor, in_band, narrow, numbers_of, real_type, warn_if_too_coarse
from . import fixed_point
from .fixed_point import Error
from .integer_tree import CURVE_BITS, CURVE_STEP_BITS, IntegerTree
from .tables import CCost, cost_of, tables_of
from .writer import Tables, check_name, quoted, render, self_test_tables

_MAX_UNROLLED = 8  # features; a dense row of up to so many is summed without a loop
# The stack of one call, without its arrays: up to 110 bytes of frames from avr-gcc -Os, and the float routines.
_CALL_BYTES = 160

_OTHER_CODE = -1  # of a category that has no constant
_DRAWN_ROWS = 64
_TEST_ROWS = 8
_TEST_GAP_SHARE = 0.25
_TEST_TOLERANCE = 1e-3  # of an output's largest size


def to_c(frozen: FrozenTree, name: str, *, dtype: Any = "float", x: Any = None, check_precision: bool = True) -> str:
    """One C99 file, also valid C++, that defines `int NAME_predict(const float *x, float *y)`.

    It uses no heap, recursion or global state. It returns 0, or 1 for an input that is not finite, or 2 if a sum or its
    exponential overflows; `y` then holds what leaf values of 0 would give. The file's first comment documents it.

    The file keeps its checks under `-Ofast`, and is clean under `-Wall -Wextra -Wconversion -Wdouble-promotion`. The
    output maps exp, log-softmax, sigmoid and tanh need `-lm`, and so does rounding. Tables use the narrowest index
    types, and sparse rows where those are smaller.

    A `masked` tree also gets `int NAME_predict_masked(const float *x, const unsigned char *mask, float *y)`. `mask` is
    non-zero for each allowed option of each output, and `y` gets the best of those, or after a failure the first. If an
    output has none, the status is 3, and its entry of `y` must not be used.

    A tree with `columns` also gets `int NAME_predict_columns(const float *columns, float *y)`, for a raw row. A
    column's position is `NAME_COLUMN_color`, a category is a constant like `NAME_CATEGORY_color_H`, and a gap is NAN,
    also under `-ffast-math`. Any number that is no category's code means the same as `NAME_OTHER_CATEGORY`. A constant
    keeps only the ASCII letters and digits of its text. Where two would then be alike, as for "A+" and "A-", they are
    numbered, and a comment gives each one's text.

    The stack holds one number for each value of a leaf, or two if it is masked, one for each feature if the tree clips
    its input, and one more for each feature in `NAME_predict_columns`. For the frames, the check on AVR allows 160
    bytes, or 256 for a controller. A build without optimisation needs more.

    On AVR the tables lie in flash. With more than 64 kB of flash they lie among the code and are read by far addresses,
    so your own `PROGMEM` data stays within reach of near reads. Code that you append to the file can treat its own
    tables alike, with these macros:

    | macro | use |
    |---|---|
    | `NAME_TABLE` | `static const float gain[2] NAME_TABLE = {1, 2};` |
    | `NAME_READ(kind, table, i)` | `NAME_READ(float, gain, 1)`. Unsigned integers are `byte`, `word` or `dword` |
    | `NAME_HAS_FLASH(bytes)`, `NAME_HAS_RAM(bytes)` | in an `#if`: whether the chip has so much; true if not known |

    With `dtype="int16"` the file has no float, and defines `int NAME_predict(const int16_t *x, int16_t *y)`. Each
    signal is `round((value - offset) * scale)`, with a scale and an offset that are chosen from the rows `x`. It
    returns 0, or 1 if an input lay outside its scale, or else 2 if an output did; such a signal saturates. No sum can
    overflow. A classifier gives the number of its class, and there is no `NAME_predict_columns`. The first comment
    states the error on `x`, and `-DNAME_SELF_TEST` adds a `NAME_self_test()` that is exact to the bit.

    Args:
        name: a C identifier, the prefix of every symbol.
        dtype: "float", "double" or "int16", for the arguments too.
        x: sample rows, to judge whether `dtype` is precise enough. If float is not, there is a warning. "int16" needs
            them, and is refused if over 1 % of them, and more than one, get another choice, or an output that is off by
            over 2 % of its standard deviation.
        check_precision: False leaves that judgement out, and with it the warning or the refusal.
    """
    if not isinstance(check_precision, bool | np.bool_):
        raise TypeError(f"check_precision must be True or False, got {check_precision!r}")
    return _file("tree.c", frozen, name, dtype, x, check_precision)


def to_c_header(frozen: FrozenTree, name: str, *, dtype: Any = "float", x: Any = None) -> str:
    """The header for `to_c`'s file, with `NAME_N_FEATURES`, `NAME_N_OUTPUTS` and the constants of any raw columns.

    Pass the same `frozen`, `name` and `dtype` as to `to_c`. For "int16" pass the same `x` too: the header then has the
    initialisers `NAME_X_SCALES`, `NAME_X_OFFSETS`, `NAME_Y_SCALES` and `NAME_Y_OFFSETS`, which depend on those rows.
    """
    return _file("tree.h", frozen, name, dtype, x, check_precision=False)


def c_cost(frozen: FrozenTree, *, dtype: Any = "float", x: Any = None) -> CCost:
    """The table bytes and the worst-case operations of the file that `to_c` writes for these arguments.

    Where a `char` has 16 bits, as on the C2000, a table of 8-bit indices takes twice the bytes that are counted here.
    """
    if fixed_point.is_integer(dtype):
        integers = _in_integers(frozen, x)
        return cost_of(integers.sums, integers.tables())
    return cost_of(frozen, tables_of(check_frozen(frozen), numbers_of(frozen, real_type(dtype, also="int16"))))


def _in_integers(frozen: FrozenTree, x: Any) -> IntegerTree:
    return IntegerTree(frozen, sample_rows(check_frozen(frozen), fixed_point.required(x)))


def _file(template: str, tree: FrozenTree, name: str, dtype: Any, x: Any, check_precision: bool) -> str:
    check_name(name)
    if fixed_point.is_integer(dtype):
        integers = _in_integers(tree, x)
        error = integers.error()
        if check_precision:
            error.check(lambda: integers.blame(error.is_off), feature_names(tree), output_names(integers.tree))
        return integer_file(f"integer_{template}", integers, name, error)
    real = real_type(dtype, also="int16")
    tables = tables_of(check_frozen(tree), numbers_of(tree, real))
    mapping = tree.output_map
    n_values = tree.leaf_bias.shape[1]
    on_failure = np.zeros(n_values) if mapping is None else mapping(np.zeros(n_values))
    fallback = np.zeros(n_values) if tree.masked else on_failure  # a masked tree finds its scores, and then chooses
    # In RAM are the caller's x or columns, and y; and on the stack the values or scores, x, and x after its clip.
    n_numbers = len(tree.columns or ()) + tree.n_outputs + n_values * (2 if tree.masked else 1)
    n_numbers += tree.n_features * (1 if tree.input_clip is None else 2)
    values = _shared_values(template, tree, tree, tables) | {
        "ram_bytes": n_numbers * np.dtype(real).itemsize + _CALL_BYTES,
        "groups": mapping and option_groups(mapping),
        "map": None if tree.masked else kind_of(tree),
        "on_failure": ", ".join(f"{value:.9g}" for value in on_failure),
        "fallback": fallback.clip(tables["output_low"], tables["output_high"]) if "output_low" in tables else fallback,
        "band": band_factor(tree, real),
        "warning": check_precision and warn_if_too_coarse(tree, real, x),
    }
    return render(__package__, template, name, real, **values, **_column_values(tree, real))


def integer_file(template: str, integers: IntegerTree, name: str, error: Error | None = None) -> str:
    """Without its `error` the tree is a part of a larger file, which has the self-test too."""
    tree, sums = integers.tree, integers.sums
    n_counts = 2 * tree.n_features + tree.n_outputs  # in RAM: x, its copy and y, beside the values
    values = _shared_values(template, tree, sums, integers.tables()) | {
        "ram_bytes": 2 * n_counts + 4 * sums.leaf_bias.shape[1] + _CALL_BYTES,
        "groups": integers.groups,
        "input_scale": integers.inputs,
        "output_scale": integers.outputs,
        "limit": fixed_point.LIMIT,
        "step_bits": CURVE_STEP_BITS,
        "curve_bits": CURVE_BITS,
        "error": error,
        "test_tables": error and integers.self_test(),
    }
    return render(__package__, template, name, np.int16, **values)


def _shared_values(template: str, tree: FrozenTree, stored: FrozenTree, tables: Tables) -> dict[str, Any]:
    """`stored` is the tree as its `tables` hold it."""
    return {
        "is_header": template.endswith(".h"),
        "tree": tree,
        "n_values": stored.leaf_bias.shape[1],
        "features": feature_names(tree),
        "outputs": _output_descriptions(tree),
        "tables": tables,
        "cost": cost_of(stored, tables),
        "brackets": _brackets(tree.n_features) if tree.n_features <= _MAX_UNROLLED else None,
    }


def _output_descriptions(tree: FrozenTree) -> list[str]:
    outputs = [quoted(output) for output in output_names(tree)]
    if kind_of(tree) == "log_softmax":
        return [f"log-probability of {output}" for output in outputs]
    if not (tree.class_names and (choices := choice_names(tree))):
        return outputs
    lists = [", ".join(map(quoted, names)) for names in choices]
    return [f"{output}, as its number from 0 among: {names}" for output, names in zip(outputs, lists, strict=True)]


def _brackets(n_terms: int) -> list[tuple[str, str]]:
    """Before and after each term of a sum, so that its additions do not wait for each other: no compiler may do it."""
    if n_terms == 1:
        return [("", "")]
    first, *middle, last = _brackets(n_terms // 2) + _brackets(n_terms - n_terms // 2)
    return [("(" + first[0], first[1]), *middle, (last[0], last[1] + ")")]


def _column_values(tree: FrozenTree, real: Any) -> dict[str, Any]:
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
        "other_code": _OTHER_CODE,
        "test_tables": _test_of_columns(tree, tree.columns, real),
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


def _test_of_columns(tree: FrozenTree, columns: tuple[Column, ...], real: Any) -> Tables:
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
            cells.append(np.where(gaps, np.nan, np.where(codes < n_known, codes, _OTHER_CODE)))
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
