/*# A law's file in integers: the files of its trees and of its guard, and then the steps of IntegerLaw.__call__. #*/
//% import "parts.c" as parts with context
//% import "integer_parts.c" as integers with context
//% include "integer_law.h"

//% include "trees.c"

${parts.define(tables)}
//% if "u_bounds" in tables
${integers.clip()}
//% endif
//% if n_entries
static int NAME_is_in_guard(const int16_t *x)
{
    int16_t entry[${n_entries}];
    int32_t level = 0;
    (void)NAME_shape_predict(x, entry);
    for (size_t k = 0; k < ${n_entries}u && level <= ${radius**2}; ++k)
        level += (int32_t)entry[k] * entry[k];
    return level <= ${radius**2};
}

//% endif
/* All trees saturate the same states, so the largest status is that of the first failure. */
static int NAME_values(const int16_t *x, int16_t *value)
{
    int status = 0, own;
    //% if n_entries
    if (NAME_is_in_guard(x))
        return NAME_gain_predict(x, value);
    //% endif
    //% for values in law.value_slices
    own = NAME_tree${loop.index0}_predict(x, value + ${values.start});
    status = own > status ? own : status;
    //% endfor
    return status;
}

int NAME_predict(const int16_t *x, int16_t *u)
{
    int16_t value[${n_values}];
    int status = NAME_values(x, value);
    for (size_t i = 0; i < ${states|length}u && status == 0; ++i)
        status = x[i] < NAME_DOMAIN(0, i) || x[i] > NAME_DOMAIN(1, i) ? 3 : 0;
    //% if "u_values" in tables
    size_t best = 0;
    for (size_t k = 1; k < ${n_values}u; ++k)
        best = value[k] > value[best] ? k : best;
    for (size_t j = 0; j < ${inputs|length}u; ++j)
        u[j] = NAME_U_VALUES(best, j);
    //% else
    for (size_t j = 0; j < ${inputs|length}u; ++j) {
        int32_t input = value[j];
        //% if first_previous is not none
        const int32_t previous = x[${first_previous} + j];
        input = NAME_clip(input, previous + NAME_DU_BOUNDS(0, j), previous + NAME_DU_BOUNDS(1, j));
        //% endif
        u[j] = (int16_t)NAME_clip(input, NAME_U_BOUNDS(0, j), NAME_U_BOUNDS(1, j));
    }
    //% endif
    return status;
}

#ifdef NAME_SELF_TEST
//% call parts.self_test("test", test_tables)
result[${inputs|length}] = (int16_t)NAME_predict(given, result);
//% endcall

int NAME_self_test(void)
{
    return NAME_test_failures();
}
#endif
