/*# A tree's file. It takes the steps that FrozenTree's docstring lists. An unused function would be a compiler's
    warning, so each is written only for a tree that needs it. #*/
//% import "parts.c" as parts with context
//% set is_rounded = tree.output_map and tree.output_map.rounded
//% include "tree.h"

#include <float.h>
//% if map in ("exp", "log_softmax", "sigmoid", "tanh") or is_rounded
#include <math.h>
//% endif
#include <stdint.h>
#include <string.h>

//% include "chips.c"

${parts.define(tables)}
${parts.is_finite()}
static int NAME_fail(REAL *y, int status)
{
    //% for value in fallback
    y[${loop.index0}] = ${literal(value)};
    //% endfor
    return status;
}

//% if map == "sigmoid" or "input_low" in tables or "leaf_low" in tables or "output_low" in tables
static REAL NAME_clip(REAL value, REAL low, REAL high)
{
    return value < low ? low : value > high ? high : value;
}

//% endif
//% for matrix in ("split", "leaf") if matrix ~ "_weight" in tables
${parts.dot(matrix, real, real)}
//% endfor
//% if tree.masked
static int NAME_scores(const REAL *x, REAL *y)
//% else
int NAME_predict(const REAL *x, REAL *y)
//% endif
{
    REAL value[${n_values}];
    uint32_t leaf = 0;
    for (uint32_t i = 0; i < ${tree.n_features}u; ++i) {
        if (!NAME_is_finite(x[i]))
            return NAME_fail(y, 1);
    }

    //% if "input_low" in tables
    REAL clipped[${tree.n_features}];
    for (uint32_t i = 0; i < ${tree.n_features}u; ++i)
        clipped[i] = NAME_clip(x[i], NAME_INPUT_LOW(i), NAME_INPUT_HIGH(i));
    x = clipped;

    //% endif
    //% if tree.n_leaves > 1
    while (leaf < ${tree.n_leaves - 1}u) {
        const uint32_t left = NAME_CHILD(2 * leaf);
        const uint32_t right = NAME_CHILD(2 * leaf + 1);
        const REAL sum = NAME_split_dot(leaf, x);
        if (!NAME_is_finite(sum))
            return NAME_fail(y, 2);
        /* By a mask, since a branch would be mispredicted. */
        leaf = left ^ ((left ^ right) & (sum > NAME_THRESHOLD(leaf) ? 0xffffffffu : 0u));
    }
    leaf -= ${tree.n_leaves - 1}u;

    //% endif
    for (uint32_t k = 0; k < ${n_values}u; ++k) {
        const uint32_t row = leaf * ${n_values}u + k;
        //% if "leaf_weight" in tables
        value[k] = NAME_BIAS(row) + NAME_leaf_dot(row, x);
        if (!NAME_is_finite(value[k]))
            return NAME_fail(y, 2);
        //% else
        value[k] = NAME_BIAS(row);
        //% endif
        //% if "leaf_low" in tables
        value[k] = NAME_clip(value[k], NAME_LEAF_LOW(row), NAME_LEAF_HIGH(row));
        //% endif
    }

    //% if map == "log_softmax"
    REAL top = value[0], norm = 0;
    for (uint32_t k = 1; k < ${n_values}u; ++k)
        top = value[k] > top ? value[k] : top;
    for (uint32_t k = 0; k < ${n_values}u; ++k) {
        value[k] -= top;
        if (!NAME_is_finite(value[k]))
            return NAME_fail(y, 2);
        norm += (REAL)exp${f}(value[k]);
    }
    norm = (REAL)log${f}(norm);

    //% endif
    //% if map == "argmax"
    ${parts.choose("value", "uint32_t", false)|trim}
    //% else
    for (uint32_t k = 0; k < ${n_values}u; ++k) {
        //% if map is none
        y[k] = value[k];
        //% elif map == "log_softmax"
        y[k] = value[k] - norm;
        //% elif map == "sigmoid"
        y[k] = 1 / (1 + (REAL)exp${f}(-NAME_clip(value[k], -80, 80)));
        //% elif map == "exp"
        y[k] = (REAL)exp${f}(value[k]);
        if (!NAME_is_finite(y[k]))
            return NAME_fail(y, 2);
        //% elif map == "clip"
        y[k] = NAME_clip(value[k], NAME_OUTPUT_LOW(k), NAME_OUTPUT_HIGH(k));
        //% elif map == "tanh"
        const REAL low = NAME_OUTPUT_LOW(k);
        const REAL high = NAME_OUTPUT_HIGH(k);
        y[k] = NAME_clip(low + ((REAL)tanh${f}(value[k]) + 1) * (high / 2 - low / 2), low, high);
        //% endif
        //% if is_rounded
        y[k] = NAME_clip((REAL)floor${f}(y[k] + (REAL)0.5), NAME_OUTPUT_LOW(k), NAME_OUTPUT_HIGH(k));
        //% endif
    }
    //% endif
    return 0;
}
//% if tree.masked

int NAME_predict_masked(const REAL *x, const unsigned char *mask, REAL *y)
{
    REAL score[${n_values}];
    int status = NAME_scores(x, score); /* After a failure they are all 0, so the first allowed option wins. */
    ${parts.choose("score", "uint32_t", true)|trim}
    return status;
}

int NAME_predict(const REAL *x, REAL *y)
{
    return NAME_predict_masked(x, NULL, y);
}
//% endif
//% if tree.columns

//% include "columns.c"
//% endif
