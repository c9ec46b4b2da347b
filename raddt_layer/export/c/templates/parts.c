/*# What the C of a tree and that of a controller share. Import it with its context. #*/
//% macro array(key, table)
static const ${c_type(table.dtype).name} NAME_${key}[${table.size}] NAME_TABLE = {
    ${initializer(table)}
};
//% endmacro

//% macro read(key, table, place)
NAME_READ(${c_type(table.dtype).kind}, NAME_${key}, ${place})
//% endmacro

/*# Each table, and a macro that reads it wherever and however it is kept: NAME_GAIN(i), or NAME_GAIN(row, i) in a
    matrix. #*/
//% macro define(tables)
//% for key, table in tables.items()
//% set is_matrix = table.shape|length == 2
//% set entry = name ~ "_" ~ key|upper ~ ("(row, i)" if is_matrix else "(i)")
//% set place = "(row) * " ~ table.shape[1] ~ "u + (i)" if is_matrix else "i"
//% if table.distinct is defined
/* Each distinct number is stored once, and the index says which one an entry holds. */
${array(key, table.distinct)|trim}
${array(key ~ "_index", table.index)|trim}
#define ${entry} \
    ${read(key, table.distinct, read(key ~ "_index", table.index, place)|trim)|trim}
//% else
${array(key, table)|trim}
#define ${entry} ${read(key, table, place)|trim}
//% endif
//% if not loop.last

//% endif
//% endfor
//% endmacro

//% macro is_finite()
/* By its bits, through a volatile: -ffast-math lets a compiler delete any other test. */
static int NAME_is_finite(REAL value)
{
    volatile REAL stored = value;
    REAL loaded = stored;
    ${bits} bits;
    memcpy(&bits, &loaded, sizeof bits);
    return (bits & ${exponent}) != ${exponent};
}
//% endmacro

/*# The function NAME_<test>_failures, on the tables of `self_test_tables`. The caller's block runs one case: it reads
    `given`, fills `result`, and may set `wrong`. #*/
//% macro self_test(test, tables)
//% set n_cases, n_given = tables[test ~ "_given"].shape
//% set n_results = tables[test ~ "_low"].shape[1]
${define(tables)}
/* Returns the number of cases that fail. In a table, the largest number stands for NaN. */
static int NAME_${test}_failures(void)
{
    const ${bits} not_a_number = ${nan};
    int failures = 0;
    for (uint32_t k = 0; k < ${n_cases}u; ++k) {
        REAL given[${n_given}], result[${n_results}] = {0};
        int wrong = 0;
        for (uint32_t i = 0; i < ${n_given}u; ++i) {
            given[i] = NAME_${test|upper}_GIVEN(k, i);
            if (given[i] >= ${limits}_MAX)
                memcpy(&given[i], &not_a_number, sizeof not_a_number);
        }
        ${caller()|trim|indent(8)}
        for (uint32_t i = 0; i < ${n_results}u; ++i)
            wrong |= !(result[i] >= NAME_${test|upper}_LOW(k, i) && result[i] <= NAME_${test|upper}_HIGH(k, i));
        failures += wrong;
    }
    return failures;
}
//% endmacro
