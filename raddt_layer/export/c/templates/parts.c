/*# What the C of a tree and that of a controller share. Import it with its context. #*/
//% macro array(key, table)
static const ${c_type(table.dtype).name} NAME_${key}[${table.size}] NAME_TABLE = {
    ${initializer(table)}
};
//% endmacro

/*# avr-libc reads only unsigned words, and AVR's compilers turn those back into the signed ones. #*/
//% macro read(key, table, place)
//% set reading = "%s_READ(%s, %s_%s, %s)"|format(name, c_type(table.dtype).kind, name, key, place)
${"((%s)%s)"|format(c_type(table.dtype).name, reading) if table.dtype.kind == "i" else reading}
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

/*# The product of x and one row of the splits' or the leaves' weights. `widen` is a cast. #*/
//% macro dot(matrix, sum_type, x_type, widen="")
//% set MATRIX = matrix|upper
static ${sum_type} NAME_${matrix}_dot(uint32_t row, const ${x_type} *x)
{
    //% if matrix ~ "_start" in tables
    const uint32_t stop = NAME_${MATRIX}_START(row + 1);
    ${sum_type} sum = 0;
    for (uint32_t i = NAME_${MATRIX}_START(row); i < stop; ++i)
        sum += ${widen}NAME_${MATRIX}_WEIGHT(i) * x[NAME_${MATRIX}_COLUMN(i)];
    return sum;
    //% elif brackets
    const size_t first = (size_t)(row * ${tree.n_features}u);
    //% for before, after in brackets
    //% set i = loop.index0
    ${"    +" if i else "return"} ${before}${widen}NAME_${MATRIX}_WEIGHT(first + ${i}) * x[${i}]${after}${";" if loop.last}
    //% endfor
    //% else
    const size_t first = (size_t)(row * ${tree.n_features}u);
    ${sum_type} sum = 0;
    for (size_t i = 0; i < ${tree.n_features}u; ++i)
        sum += ${widen}NAME_${MATRIX}_WEIGHT(first + i) * x[i];
    return sum;
    //% endif
}
//% endmacro

/*# y gets the best option of each group of `scores`, or under a mask the best allowed one. #*/
//% macro choose(scores, index_type, masked)
    ${index_type} best;
    //% for values, options in groups
    best = ${values.start}u;
    for (${index_type} k = ${values.start}u; k < ${values.stop}u; ++k)
    //% if masked
        best = (!mask || mask[k]) && (${scores}[k] > ${scores}[best] || (mask && !mask[best])) ? k : best;
    if (mask && !mask[best])
        status = 3;
    //% else
        best = ${scores}[k] > ${scores}[best] ? k : best;
    //% endif
    y[${loop.index0}] = (REAL)((int32_t)best + (${options.start - values.start}));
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
/* Returns the number of cases that fail.${" In a table, the largest number stands for NaN." if nan is defined} */
static int NAME_${test}_failures(void)
{
    //% if nan is defined
    const ${bits} not_a_number = ${nan};
    //% endif
    int failures = 0;
    for (uint32_t k = 0; k < ${n_cases}u; ++k) {
        REAL given[${n_given}], result[${n_results}] = {0};
        int wrong = 0;
        for (uint32_t i = 0; i < ${n_given}u; ++i) {
            given[i] = NAME_${test|upper}_GIVEN(k, i);
            //% if nan is defined
            if (given[i] >= ${limits}_MAX)
                memcpy(&given[i], &not_a_number, sizeof not_a_number);
            //% endif
        }
        ${caller()|trim|indent(8)}
        for (uint32_t i = 0; i < ${n_results}u; ++i)
            wrong |= !(result[i] >= NAME_${test|upper}_LOW(k, i) && result[i] <= NAME_${test|upper}_HIGH(k, i));
        failures += wrong;
    }
    return failures;
}
//% endmacro
