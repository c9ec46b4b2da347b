"""The C functions that walk a tree's tables.

In the templates, @ stands for the model's name, REAL for float or double, and `@_table[i]` for an entry of a table,
wherever the chip keeps it. An int may have 16 bits, so whatever counts or masks is a uint32_t or a size_t.
"""

from textwrap import indent
from typing import Any

import numpy as np

from ..frozen.tree import FrozenTree
from . import c_tables
from .names import kind_of
from .precision import inward

_MAX_UNROLLED = 8  # features; a dense row of up to so many is summed without a loop

# The fields of the templates that depend on the precision. `f` ends the names of math.h's functions.
PRECISIONS = {
    "float": {"f": "f", "bits": "uint32_t", "exponent": "0x7f800000u"},
    "double": {"f": "", "bits": "uint64_t", "exponent": "0x7ff0000000000000u"},
}

_IS_FINITE = """\
/* By its bits, through a volatile: -ffast-math lets a compiler delete any other test. */
static int @_is_finite(REAL value)
{{
    volatile REAL stored = value;
    REAL loaded = stored;
    {bits} bits;
    memcpy(&bits, &loaded, sizeof bits);
    return (bits & {exponent}) != {exponent};
}}"""
_CLIP = """\
static REAL @_clip(REAL value, REAL low, REAL high)
{
    return value < low ? low : value > high ? high : value;
}"""
_SPARSE_DOT = """\
const uint32_t stop = @_{matrix}_start[row + 1];
REAL sum = 0;
for (uint32_t i = @_{matrix}_start[row]; i < stop; ++i)
    sum += @_{matrix}_weight[i] * x[@_{matrix}_column[i]];
return sum;"""
_DENSE_DOT = """\
const size_t first = (size_t)(row * {n_features}u);
REAL sum = 0;
for (size_t i = 0; i < {n_features}u; ++i)
    sum += @_{matrix}_weight[first + i] * x[i];
return sum;"""
_UNROLLED_DOT = """\
const size_t first = (size_t)(row * {n_features}u);
return {total};"""

_CHECK_INPUT = """\
for (uint32_t i = 0; i < {n_features}u; ++i) {{
    if (!@_is_finite(x[i]))
        return @_fail(y, 1);
}}"""
_CLIP_INPUT = """\
REAL clipped[{n_features}];
for (uint32_t i = 0; i < {n_features}u; ++i)
    clipped[i] = @_clip(x[i], @_input_low[i], @_input_high[i]);
x = clipped;"""
_WALK = """\
while (leaf < {n_splits}u) {{
    const uint32_t left = @_child[2 * leaf];
    const uint32_t right = @_child[2 * leaf + 1];
    const REAL sum = @_split_dot(leaf, x);
    if (!@_is_finite(sum))
        return @_fail(y, 2);
    /* By a mask, since a branch would be mispredicted. */
    leaf = left ^ ((left ^ right) & (sum > @_threshold[leaf] ? 0xffffffffu : 0u));
}}
leaf -= {n_splits}u;"""
_CONSTANT_VALUE = "value[k] = @_bias[row];"
_LINEAR_VALUE = """\
value[k] = @_bias[row] + @_leaf_dot(row, x);
if (!@_is_finite(value[k]))
    return @_fail(y, 2);"""
_CLIP_VALUE = "value[k] = @_clip(value[k], @_leaf_low[row], @_leaf_high[row]);"

_LOG_SOFTMAX_NORM = """\
REAL top = value[0], norm = 0;
for (uint32_t k = 1; k < {n_values}u; ++k)
    top = value[k] > top ? value[k] : top;
for (uint32_t k = 0; k < {n_values}u; ++k) {{
    value[k] -= top;
    if (!@_is_finite(value[k]))
        return @_fail(y, 2);
    norm += (REAL)exp{f}(value[k]);
}}
norm = (REAL)log{f}(norm);"""
_ARGMAX = """\
best = {start}u;
for (uint32_t k = {start}u; k < {stop}u; ++k)
    best = value[k] > value[best] ? k : best;
y[{group}] = (REAL)((int32_t)best + ({shift}));"""
_EACH_OUTPUT = {
    None: "y[k] = value[k];",
    "log_softmax": "y[k] = value[k] - norm;",
    "sigmoid": "y[k] = 1 / (1 + (REAL)exp{f}(-@_clip(value[k], -80, 80)));",
    "exp": """\
y[k] = (REAL)exp{f}(value[k]);
if (!@_is_finite(y[k]))
    return @_fail(y, 2);""",
    "clip": "y[k] = @_clip(value[k], @_output_low[k], @_output_high[k]);",
    "tanh": """\
const REAL low = @_output_low[k];
const REAL high = @_output_high[k];
y[k] = @_clip(low + ((REAL)tanh{f}(value[k]) + 1) * (high / 2 - low / 2), low, high);""",
}
_ROUND = "y[k] = @_clip((REAL)floor{f}(y[k] + (REAL)0.5), @_output_low[k], @_output_high[k]);"


def functions(tree: FrozenTree, real: Any, arrays: dict[str, np.ndarray]) -> str:
    """`@_predict` and the helpers that it uses: an unused one would be a compiler's warning."""
    real_name = c_tables.c_type(real)
    precision = PRECISIONS[real_name]
    parts = [_IS_FINITE.format(**precision), _fail(tree, real)]
    if kind_of(tree) == "sigmoid" or any(table.endswith("_low") for table in arrays):
        parts.append(_CLIP)
    for matrix in ("split", "leaf"):
        if f"{matrix}_weight" in arrays:
            parts.append(_dot(matrix, tree.n_features, sparse=f"{matrix}_start" in arrays))
    statements = [*_leaf_values(tree, arrays), *_outputs(tree, precision), "return 0;"]
    parts.append(function("int @_predict(const REAL *x, REAL *y)", statements))
    return c_tables.with_reads("\n\n".join(parts), arrays).replace("REAL", real_name)


def fallback(tree: FrozenTree) -> np.ndarray:
    """What y holds after a failure."""
    zeros = np.zeros(tree.leaf_bias.shape[1])
    return zeros if tree.output_map is None else tree.output_map(zeros)


def _fail(tree: FrozenTree, real: Any) -> str:
    values = fallback(tree)
    if tree.output_map is not None and tree.output_map.low:
        values = values.clip(*inward(tree.output_map.low, tree.output_map.high, real))
    assignments = [f"y[{k}] = {c_tables.literal(value, real)};" for k, value in enumerate(values)]
    return function("static int @_fail(REAL *y, int status)", [*assignments, "return status;"])


def _dot(matrix: str, n_features: int, sparse: bool) -> str:
    """The product of x and one row of the splits' or the leaves' weights."""
    if sparse:
        body = _SPARSE_DOT.format(matrix=matrix)
    elif n_features > _MAX_UNROLLED:
        body = _DENSE_DOT.format(matrix=matrix, n_features=n_features)
    else:
        terms = [f"@_{matrix}_weight[first + {i}] * x[{i}]" for i in range(n_features)]
        body = _UNROLLED_DOT.format(n_features=n_features, total=_pairwise_sum(terms))
    return function(f"static REAL @_{matrix}_dot(uint32_t row, const REAL *x)", [body])


def _pairwise_sum(terms: list[str]) -> str:
    """A sum whose additions do not wait for each other. A compiler may not reorder them itself."""
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return f"({_pairwise_sum(terms[:middle])}\n    + {_pairwise_sum(terms[middle:])})"


def _leaf_values(tree: FrozenTree, arrays: dict[str, np.ndarray]) -> list[str]:
    """The statements that lead from x to the array `value` of its leaf."""
    n_values = tree.leaf_bias.shape[1]
    statements = [f"REAL value[{n_values}];", "uint32_t leaf = 0;", _CHECK_INPUT.format(n_features=tree.n_features)]
    if "input_low" in arrays:
        statements.append(_CLIP_INPUT.format(n_features=tree.n_features))
    if "child" in arrays:
        statements.append(_WALK.format(n_splits=len(tree.left)))

    each_value = [f"const uint32_t row = leaf * {n_values}u + k;"]
    each_value.append(_LINEAR_VALUE if "leaf_weight" in arrays else _CONSTANT_VALUE)
    if "leaf_low" in arrays:
        each_value.append(_CLIP_VALUE)
    return [*statements, _for_each_value(n_values, each_value)]


def _outputs(tree: FrozenTree, precision: dict[str, str]) -> list[str]:
    """The statements that lead from `value` to y."""
    mapping = tree.output_map
    if mapping is not None and mapping.groups and mapping.offsets:
        statements = ["uint32_t best;"]
        start = 0
        for group, (size, offset) in enumerate(zip(mapping.groups, mapping.offsets, strict=True)):
            statements.append(_ARGMAX.format(group=group, start=start, stop=start + size, shift=offset - start))
            start += size
        return statements

    n_values = tree.leaf_bias.shape[1]
    steps = [_EACH_OUTPUT[kind_of(tree)], *([_ROUND] if mapping is not None and mapping.rounded else [])]
    loop = _for_each_value(n_values, [step.format(**precision) for step in steps])
    if kind_of(tree) == "log_softmax":
        return [_LOG_SOFTMAX_NORM.format(n_values=n_values, **precision), loop]
    return [loop]


def function(signature: str, statements: list[str]) -> str:
    return f"{signature}\n{_block(statements)}"


def _for_each_value(n_values: int, statements: list[str]) -> str:
    return f"for (uint32_t k = 0; k < {n_values}u; ++k) {_block(statements)}"


def _block(statements: list[str]) -> str:
    return "{\n" + indent("\n".join(statements), "    ") + "\n}"
