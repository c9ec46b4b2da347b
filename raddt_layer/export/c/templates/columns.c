/*# A tree's input stage, which does what Column.encode does. Its self-test is there because a compiler's options may
    break the handling of gaps. #*/
//% import "parts.c" as parts with context
/* Whether it is NaN. By its bits, since -ffast-math lets a compiler delete isnan. */
static int NAME_is_gap(const REAL *cell)
{
    ${bits} bits;
    memcpy(&bits, cell, sizeof bits);
    return (bits & ((${bits})-1 >> 1)) > ${exponent};
}

//% if has_categories
/* A cell's place among n categories; n for any other value, and n + 1 for a gap. */
static uint32_t NAME_code(const REAL *cell, uint32_t n)
{
    if (NAME_is_gap(cell))
        return n + 1;
    if (!NAME_is_finite(*cell) || *cell < 0 || *cell >= (REAL)n || *cell > (REAL)(uint32_t)*cell)
        return n;
    return (uint32_t)*cell;
}

//% endif
int NAME_predict_columns(const REAL *columns, REAL *y)
{
    REAL x[${tree.n_features}] = {0};
    //% if has_categories
    uint32_t code;
    //% endif
    //% for _, input in columns
    //% set cell, first, n_known = "columns[%d]"|format(loop.index0), input.features[0], input.column.categories|length
    //% set is_ordered = input.kind == "ordered"

    //% if input.column.is_categorical
    code = NAME_code(&${cell}, ${n_known}u);
    //% endif
    //% if input.kind == "category"
    //% if n_known
    if (code < ${n_known}u)
        x[${first}u + code] = 1;
    //% endif
    //% for code in (n_known, n_known + 1) if feature_of_code(input.column)[code] >= 0
    if (code == ${code}u)
        x[${first + feature_of_code(input.column)[code]}] = 1;
    //% endfor
    //% else
    //% if is_ordered
    if (code >= ${n_known}u) {
    //% else
    if (NAME_is_gap(&${cell})) {
    //% endif
        x[${first}] = ${literal(fills[loop.index0])};
        //% if input.gap
        x[${input.gap}] = 1;
        //% endif
    } else {
        x[${first}] = ${"(%s)code"|format(real) if is_ordered else cell};
    }
    //% endif
    //% endfor

    return NAME_predict(x, y);
}

#ifdef NAME_SELF_TEST
//% call parts.self_test("test", test_tables)
wrong |= NAME_predict_columns(given, result) != 0;
//% endcall

int NAME_self_test(void)
{
    return NAME_test_failures();
}
#endif
