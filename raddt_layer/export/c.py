"""A tree as one C99 file."""

import re
from textwrap import dedent, indent
from typing import Any

import numpy as np

from ..frozen import FrozenTree, check_frozen
from . import c_tables
from .c_tables import CCost
from .precision import band_factor, real_type, warn_if_too_coarse
from .wording import choice_names, feature_names, kind_of, output_names

_KEYWORDS = frozenset(
    "auto break case char const continue default do double else enum extern float for goto if inline int long register "  # noqa: SIM905
    "restrict return short signed sizeof static struct switch typedef union unsigned void volatile while".split()
)

# In the templates, @ stands for the model's name and REAL for float or double.
_IS_FINITE = """
    /* By its bits, through a volatile: -ffast-math lets a compiler delete any other test. */
    static int @_is_finite(REAL value)
    {{
        volatile REAL stored = value;
        REAL loaded = stored;
        {bits} bits;
        memcpy(&bits, &loaded, sizeof bits);
        return (bits & {mask}) != {mask};
    }}
"""
_CLIP = """
    static REAL @_clip(REAL value, REAL low, REAL high)
    {{
        return value < low ? low : value > high ? high : value;
    }}
"""
_SPARSE_DOT = """
    static REAL @_{table}_dot(uint32_t row, const REAL *x)
    {{
        REAL sum = 0;
        for (uint32_t i = @_{table}_start[row]; i < @_{table}_start[row + 1]; ++i)
            sum += @_{table}_weight[i] * x[@_{table}_column[i]];
        return sum;
    }}
"""
_DENSE_DOT = """
    static REAL @_{table}_dot(uint32_t row, const REAL *x)
    {{
        const REAL *weight = @_{table}_weight + row * {width}u;
        REAL sum = 0;
        for (uint32_t i = 0; i < {width}u; ++i)
            sum += weight[i] * x[i];
        return sum;
    }}
"""
_SHORT_DOT = """
    static REAL @_{table}_dot(uint32_t row, const REAL *x)
    {{
        const REAL *w = @_{table}_weight + row * {width}u;
        return {terms};
    }}
"""
_MAX_SHORT = 8
_WALK = """
    while (leaf < {n_splits}u) {{
        const uint32_t left = @_child[2 * leaf], right = @_child[2 * leaf + 1];
        const REAL sum = @_split_dot(leaf, x);
        if (!@_is_finite(sum))
            return @_fail(y, 2);
        leaf = left ^ ((left ^ right) & (sum > @_threshold[leaf] ? ~0u : 0u)); /* a branch would be mispredicted */
    }}
    leaf -= {n_splits}u;
"""
_LOG_SOFTMAX = """
    REAL top = value[0], norm = 0;
    for (uint32_t k = 1; k < {n_values}u; ++k)
        top = value[k] > top ? value[k] : top;
    for (uint32_t k = 0; k < {n_values}u; ++k) {{
        value[k] -= top;
        if (!@_is_finite(value[k]))
            return @_fail(y, 2);
        norm += exp{f}(value[k]);
    }}
    norm = log{f}(norm);
"""
_ARGMAX = """
    best = {start}u;
    for (uint32_t k = {start}u; k < {stop}u; ++k)
        best = value[k] > value[best] ? k : best;
    y[{group}] = (REAL)((int32_t)best + ({shift}));
"""
_EACH_OUTPUT = {
    None: "value[k]",
    "log_softmax": "value[k] - norm",
    "sigmoid": "1 / (1 + exp{f}(-@_clip(value[k], -80, 80)))",
    "clip": "@_clip(value[k], @_output_low[k], @_output_high[k])",
    "tanh": "@_clip(@_output_low[k] + (tanh{f}(value[k]) + 1) * (@_output_high[k] / 2 - @_output_low[k] / 2),\n"
    "                @_output_low[k], @_output_high[k])",
}


def to_c(frozen: FrozenTree, name: str, *, dtype: Any = "float", x: Any = None) -> str:
    """One C99 file, also valid C++, that defines `int NAME_predict(const float *x, float *y)`.

    It uses no heap, recursion or global state. It returns 0, or 1 for an input that is not finite, or 2 for an
    overflow; `y` then holds what leaf values of 0 would give. The file's first comment documents it.

    Args:
        name: a C identifier, the prefix of every symbol.
        dtype: "float" or "double", for the arguments too.
        x: sample rows, to judge whether float is precise enough. If it is not, there is a warning.
    """
    real, arrays = real_type(dtype), c_tables.tables(check_frozen(frozen), real_type(dtype))
    _check_name(name)
    warning = warn_if_too_coarse(frozen, real, x)
    includes = ["math.h"] * (kind_of(frozen) in ("log_softmax", "sigmoid", "tanh")) + ["stdint.h", "string.h"]
    parts = [
        _comment(frozen, name, real, arrays, warning),
        "\n".join(f"#include <{header}>" for header in includes),
        _prototype(name, real),
        *(c_tables.definition(f"{name}_{table}", array) for table, array in arrays.items()),
        _functions(frozen, real, arrays).replace("REAL", _c_type(real)).replace("@", name),
    ]
    return "\n\n".join(parts) + "\n"


def to_c_header(frozen: FrozenTree, name: str, *, dtype: Any = "float") -> str:
    """The header for `to_c`'s file, with `NAME_N_FEATURES` and `NAME_N_OUTPUTS`."""
    real = real_type(dtype)
    _check_name(name)
    comment = _comment(frozen, name, real, c_tables.tables(check_frozen(frozen), real), None)
    sizes = f"#define {name}_N_FEATURES {frozen.n_features}\n#define {name}_N_OUTPUTS {frozen.n_outputs}"
    return f"{comment}\n\n#ifndef {name}_H\n#define {name}_H\n\n{sizes}\n\n{_prototype(name, real)}\n\n#endif\n"


def c_cost(frozen: FrozenTree, *, dtype: Any = "float") -> CCost:
    """The table bytes and the worst-case operations of `to_c`'s file."""
    return c_tables.cost(frozen, c_tables.tables(check_frozen(frozen), real_type(dtype)))


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) or name in _KEYWORDS:
        raise ValueError(f"name must be a C identifier (ASCII letters, digits and _; no keyword), got {name!r}")


def _c_type(real: Any) -> str:
    return "float" if real is np.float32 else "double"


def _prototype(name: str, real: Any) -> str:
    return f'#ifdef __cplusplus\nextern "C"\n#endif\nint {name}_predict(const {_c_type(real)} *x, {_c_type(real)} *y);'


def _comment(tree: FrozenTree, name: str, real: Any, arrays: dict[str, np.ndarray], warning: str | None) -> str:
    def quoted(text: str) -> str:
        """Parts each pair that would end the comment, open another, or begin a trigraph."""
        return '"' + re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1\\", text) + '"'

    cost, outputs = c_tables.cost(tree, arrays), [quoted(output) for output in output_names(tree)]
    if kind_of(tree) == "log_softmax":
        outputs = [f"log-probability of {output}" for output in outputs]
    elif tree.class_names and (choices := choice_names(tree)):
        outputs = [
            f"{output}, in order: {', '.join(map(quoted, names))}"
            for output, names in zip(outputs, choices, strict=True)
        ]
    lines = [
        f"/* {name}: an oblique decision tree of depth {tree.depth} with {tree.n_leaves} leaves.",
        "Generated by raddt-layer.",
        *([f"WARNING: {warning}"] if warning else []),
        "",
        f"{name}_predict reads x and writes y:",
        *(f"  x[{j}]  {quoted(feature)}" for j, feature in enumerate(feature_names(tree))),
        *(f"  y[{k}]  {output}" for k, output in enumerate(outputs)),
        "It returns 0 on success, 1 if an input is NaN or infinite, and 2 if a sum overflows.",
        f"On failure y is {', '.join(f'{value:.9g}' for value in _fallback(tree))}.",
        "",
        f"Tables: {cost.table_bytes} bytes.",
        f"Worst case: {cost.multiply_adds} multiply-adds and {cost.comparisons} splits,",
        "after one check of each input and before the output map. No heap, recursion or global state.",
        f"It takes Python's side of a split if |w.x - t| > {band_factor(tree, real):.2g} * (sum |w_i x_i| + |t|).",
    ]
    return "\n * ".join(lines).replace(" * \n", " *\n") + "\n */"


def _fallback(tree: FrozenTree) -> np.ndarray:
    zeros = np.zeros(tree.leaf_bias.shape[1])
    return zeros if tree.output_map is None else tree.output_map(zeros)


def _pairwise(start: int, stop: int) -> str:
    """A sum whose additions do not wait for each other. A compiler may not reorder them itself."""
    middle = (start + stop) // 2
    return (
        f"w[{start}] * x[{start}]" if middle == start else f"({_pairwise(start, middle)} + {_pairwise(middle, stop)})"
    )


def _functions(tree: FrozenTree, real: Any, arrays: dict[str, np.ndarray]) -> str:
    single, kind, n_values = real is np.float32, kind_of(tree), tree.leaf_bias.shape[1]
    fields = {"width": tree.n_features, "n_splits": len(tree.left), "n_values": n_values, "f": "f" * single}
    fields |= (
        {"bits": "uint32_t", "mask": "0x7f800000u"} if single else {"bits": "uint64_t", "mask": "0x7ff0000000000000u"}
    )

    def fill(template: str, **more: Any) -> str:
        return dedent(template).strip("\n").format(**fields, **more)

    def function(signature: str, statements: list[str]) -> str:
        return f"{signature}\n{{\n" + indent("\n".join(statements), "    ") + "\n}"

    def each(index: str, count: int, *statements: str) -> str:
        return (
            f"for (uint32_t {index} = 0; {index} < {count}u; ++{index}) {{\n"
            + indent("\n".join(statements), "    ")
            + "\n}"
        )

    fallback = [f"y[{k}] = {c_tables.literal(value, real)};" for k, value in enumerate(_fallback(tree))]
    helpers = [fill(_IS_FINITE), function("static int @_fail(REAL *y, int status)", [*fallback, "return status;"])]
    if kind == "sigmoid" or any(table.endswith("_low") for table in arrays):
        helpers.append(fill(_CLIP))
    used = [table for table in ("split", "leaf") if f"{table}_weight" in arrays]
    dense, terms = (_SHORT_DOT, _pairwise(0, tree.n_features)) if tree.n_features <= _MAX_SHORT else (_DENSE_DOT, "")
    helpers += [fill(_SPARSE_DOT if f"{table}_start" in arrays else dense, table=table, terms=terms) for table in used]

    body = [f"REAL value[{n_values}];", "uint32_t leaf = 0;"]
    body.append(each("i", tree.n_features, "if (!@_is_finite(x[i]))", "    return @_fail(y, 1);"))
    if "input_low" in arrays:
        clip = each("i", tree.n_features, "clipped[i] = @_clip(x[i], @_input_low[i], @_input_high[i]);")
        body += [f"REAL clipped[{tree.n_features}];", clip, "x = clipped;"]
    if "child" in arrays:
        body.append(fill(_WALK))
    leaf = [
        f"const uint32_t row = leaf * {n_values}u + k;",
        "value[k] = @_bias[row]" + " + @_leaf_dot(row, x)" * ("leaf" in used) + ";",
    ]
    leaf += ["if (!@_is_finite(value[k]))", "    return @_fail(y, 2);"] * ("leaf" in used)
    leaf += ["value[k] = @_clip(value[k], @_leaf_low[row], @_leaf_high[row]);"] * ("leaf_low" in arrays)
    body.append(each("k", n_values, *leaf))
    if tree.output_map is not None and tree.output_map.groups and tree.output_map.offsets:
        body.append("uint32_t best;")
        stops = np.cumsum(tree.output_map.groups).tolist()
        for group, (start, stop, offset) in enumerate(zip([0, *stops], stops, tree.output_map.offsets, strict=False)):
            body.append(fill(_ARGMAX, group=group, start=start, stop=stop, shift=offset - start))
    else:
        body += [fill(_LOG_SOFTMAX)] * (kind == "log_softmax")
        body.append(each("k", n_values, f"y[k] = {_EACH_OUTPUT[kind].format(**fields)};"))
    return "\n\n".join([*helpers, function("int @_predict(const REAL *x, REAL *y)", [*body, "return 0;"])])
