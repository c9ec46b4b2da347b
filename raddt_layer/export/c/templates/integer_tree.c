/*# A tree's file in integers. It takes the steps of IntegerTree.__call__. Counts are kept as int, which is a chip's
    fastest type of at least 16 bits, and each product is widened to 32 bits first. #*/
//% import "parts.c" as parts with context
//% import "integer_parts.c" as integers with context
//% include "integer_tree.h"

#include <stddef.h>

//% include "chips.c"

${parts.define(tables)}
${integers.clip()}
//% for matrix in ("split", "leaf") if matrix ~ "_weight" in tables
${parts.dot(matrix, "int32_t", "int", "(int32_t)")}
//% endfor
//% if "shift" in tables
/* Rounds down. C leaves the shift of a negative number to the compiler, so there is none. */
static int32_t NAME_shifted(int32_t sum, unsigned bits)
{
    return sum < 0 ? -1 - ((-1 - sum) >> bits) : sum >> bits;
}

//% endif
//% if "curve" in tables
/* From low to high along (tanh + 1) / 2, which is interpolated in a table. Nothing here is negative but low. */
static int32_t NAME_along_curve(int32_t value, int32_t low, int32_t high)
{
    const int32_t place = NAME_clip(value, -${limit}, ${limit}) + ${limit + 1};
    const size_t entry = (size_t)(place >> ${step_bits});
    const int32_t below = NAME_CURVE(entry), above = NAME_CURVE(entry + 1);
    const int32_t share = below + (((above - below) * (place & ${2**step_bits - 1})) >> ${step_bits});
    return low + (((high - low) * share + ${2**(curve_bits - 1)}) >> ${curve_bits});
}

//% endif
//% if tree.masked
int NAME_predict_masked(const int16_t *x, const unsigned char *mask, int16_t *y)
//% else
int NAME_predict(const int16_t *x, int16_t *y)
//% endif
{
    int count[${tree.n_features}];
    int32_t value[${n_values}];
    uint32_t leaf = 0;
    int status = 0;
    for (size_t i = 0; i < ${tree.n_features}u; ++i) {
        //% if "input_low" in tables
        count[i] = (int16_t)NAME_clip(x[i], NAME_INPUT_LOW(i), NAME_INPUT_HIGH(i));
        //% else
        count[i] = x[i];
        //% endif
        if (count[i] < -${limit} || count[i] > ${limit})
            status = 1;
    }
    /* In a loop of its own, which nearly every call skips. */
    for (size_t i = 0; status != 0 && i < ${tree.n_features}u; ++i)
        count[i] = (int16_t)NAME_clip(count[i], -${limit}, ${limit});

    //% if tree.n_leaves > 1
    while (leaf < ${tree.n_leaves - 1}u)
        leaf = NAME_CHILD(2 * leaf + (NAME_split_dot(leaf, count) > NAME_THRESHOLD(leaf) ? 1u : 0u));
    leaf -= ${tree.n_leaves - 1}u;

    //% endif
    for (size_t k = 0; k < ${n_values}u; ++k) {
        const uint32_t row = leaf * ${n_values}u + (uint32_t)k;
        //% if "shift" in tables
        value[k] = NAME_shifted(NAME_BIAS(row) + NAME_leaf_dot(row, count), NAME_SHIFT(row));
        //% else
        value[k] = NAME_BIAS(row);
        //% endif
        //% if "leaf_low" in tables
        value[k] = NAME_clip(value[k], NAME_LEAF_LOW(row), NAME_LEAF_HIGH(row));
        //% endif
    }

    //% if groups
    ${parts.choose("value", "size_t", tree.masked)|trim}
    //% else
    for (size_t k = 0; k < ${n_values}u; ++k) {
        //% if "output_low" in tables
        value[k] = NAME_${"along_curve" if "curve" in tables else "clip"}(value[k], NAME_OUTPUT_LOW(k), NAME_OUTPUT_HIGH(k));
        //% endif
        y[k] = (int16_t)NAME_clip(value[k], -${limit}, ${limit});
        if (y[k] != value[k] && status == 0)
            status = 2;
    }
    //% endif
    return status;
}
//% if tree.masked

int NAME_predict(const int16_t *x, int16_t *y)
{
    return NAME_predict_masked(x, NULL, y);
}
//% endif
//% if test_tables

#ifdef NAME_SELF_TEST
//% call parts.self_test("test", test_tables)
//% if tree.masked
unsigned char mask[${n_values}];
for (size_t i = 0; i < ${n_values}u; ++i)
    mask[i] = given[${tree.n_features}u + i] != 0;
result[${tree.n_outputs}] = (int16_t)NAME_predict_masked(given, mask, result);
//% else
result[${tree.n_outputs}] = (int16_t)NAME_predict(given, result);
//% endif
//% endcall

int NAME_self_test(void)
{
    return NAME_test_failures();
}
#endif
//% endif
