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
    REAL x[${n_features}] = {0};
    //% if has_categories
    uint32_t code;
    //% endif
    //% for column in columns
    //% set cell = "columns[%d]"|format(loop.index0)
    //% set is_ordered = column.kind == "ordered"

    //% if is_ordered or column.kind == "category"
    code = NAME_code(&${cell}, ${column.n_known}u);
    //% endif
    //% if column.kind == "category"
    //% if column.n_known
    if (code < ${column.n_known}u)
        x[${column.first}u + code] = 1;
    //% endif
    //% for code, feature in column.further_codes.items()
    if (code == ${code}u)
        x[${feature}] = 1;
    //% endfor
    //% else
    //% if is_ordered
    if (code >= ${column.n_known}u) {
    //% else
    if (NAME_is_gap(&${cell})) {
    //% endif
        x[${column.first}] = ${literal(column.fill)};
        //% if column.marks_gaps
        x[${column.first + 1}] = 1;
        //% endif
    } else {
        x[${column.first}] = ${"(%s)code"|format(real) if is_ordered else cell};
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
