/*# A controller's file: its trees' own files, then the law, the loop around it and the self-test. NAME_predict takes
    the steps of safeguards.py. An unused function would be a compiler's warning, so each is written only where it is
    needed. raddt_layer/export/c/writer.py explains the marks. #*/
//% import "parts.c" as parts with context
//% include "controller.h"

//% include "trees.c"
#if !NAME_tree0_HAS_RAM(${law_ram_bytes})
#error "NAME: x, u and the stack need ${law_ram_bytes} bytes of RAM, more than this chip has."
#endif

${parts.define(law_tables)}
//% if has_finite_set
#define NAME_FALLBACK ${fallback}u /* the row of NAME_u_values that is nearest to 0 */

//% endif
${parts.is_finite()}
//% if n_given or design.estimator or not has_finite_set
/*# Unlike a tree's clip it makes both comparisons, and so needs no branch. #*/
static float NAME_between(float value, float low, float high)
{
    value = value < low ? low : value;
    return value > high ? high : value;
}

//% endif
//% if shield
//% include "shield.c"

//% endif
int NAME_predict(const float *x, float *u)
{
    float value[${n_values}];
    int status = 0, outside = 0;
    //% for values in law.value_slices
    if (status == 0)
        status = NAME_tree${loop.index0}_predict(x, value + ${values.start});
    //% endfor
    //% if "guard_shape" in law_tables
    float level = 0;
    for (uint32_t k = 0; k < ${law_tables.guard_shape.shape[0]}u && level <= 1; ++k) {
        float sum = 0;
        for (uint32_t i = 0; i < ${n_states}u; ++i)
            sum += NAME_GUARD_SHAPE(k, i) * x[i];
        level += sum * sum;
    }
    for (uint32_t j = 0; j < ${n_inputs}u && level <= 1; ++j) {
        value[j] = 0;
        for (uint32_t i = 0; i < ${n_states}u; ++i)
            value[j] += NAME_GUARD_GAIN(j, i) * x[i];
    }
    //% endif
    for (uint32_t i = 0; i < ${n_states}u; ++i)
        outside |= (x[i] < NAME_DOMAIN(0, i)) | (x[i] > NAME_DOMAIN(1, i));
    //% if has_finite_set
    uint32_t best = status == 0 ? 0 : NAME_FALLBACK;
    for (uint32_t k = 1; k < ${n_values}u && status == 0; ++k)
        best = value[k] > value[best] ? k : best;
    for (uint32_t j = 0; j < ${n_inputs}u; ++j)
        u[j] = NAME_U_VALUES(best, j);
    //% else
    for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
        if (status != 0 || !NAME_is_finite(value[j]))
            value[j] = 0;
        //% if has_rate_limits
        const float previous = x[${first_previous} + j];
        if (NAME_is_finite(previous))
            value[j] = NAME_between(value[j], previous + NAME_DU_BOUNDS(0, j), previous + NAME_DU_BOUNDS(1, j));
        //% endif
        value[j] = NAME_between(value[j], NAME_U_BOUNDS(0, j), NAME_U_BOUNDS(1, j));
    }
    //% if shield
    if (status != 1) {
        float low[${n_inputs}], high[${n_inputs}];
        for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
            low[j] = NAME_U_BOUNDS(0, j);
            high[j] = NAME_U_BOUNDS(1, j);
            //% if has_rate_limits
            const float least = NAME_between(x[${first_previous} + j] + NAME_DU_BOUNDS(0, j), low[j], high[j]);
            high[j] = NAME_between(x[${first_previous} + j] + NAME_DU_BOUNDS(1, j), low[j], high[j]);
            low[j] = least;
            //% endif
        }
        if (!NAME_shield(x, value, low, high) && status == 0)
            status = 4;
    }
    //% endif
    memcpy(u, value, sizeof value);
    //% endif
    return status != 0 ? status : 3 * outside;
}

//% include "loop.c"

//% include "self_test.c"
