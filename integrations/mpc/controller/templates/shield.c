/*# The steps that shield.py describes. #*/
//% set n_rows, width = shield.rows.shape
//% set n_read = shield.states|length
/* The shield keeps low <= row . v <= high for each of its rows.
 * v holds ${n_read} of the states, and then the inputs. */
#define NAME_LOW(r) NAME_SHIELD_BOUNDS(0, r)
#define NAME_HIGH(r) NAME_SHIELD_BOUNDS(1, r)
#define NAME_SLACK ${literal(shield.slack)}

/* The sum of the first `count` terms of row r. */
static float NAME_row_sum(uint32_t r, const float *v, uint32_t count)
{
    float sum = 0;
    for (uint32_t i = 0; i < count; ++i)
        sum += NAME_SHIELD_ROWS(r, i) * v[i];
    return sum;
}

static int NAME_keeps_rows(const float *v, float slack)
{
    for (uint32_t r = 0; r < ${n_rows}u; ++r) {
        const float sum = NAME_row_sum(r, v, ${width}u);
        if (!NAME_is_finite(sum) || sum - NAME_HIGH(r) > slack || NAME_LOW(r) - sum > slack)
            return 0;
    }
    return 1;
}

/* How much of the way from start to end leaves each row within its bounds, or no further out than at the start. */
static float NAME_harmless_share(const float *start, const float *end)
{
    float share = 1;
    for (uint32_t r = 0; r < ${n_rows}u; ++r) {
        const float sum = NAME_row_sum(r, start, ${width}u);
        float change = 0;
        for (uint32_t i = ${n_read}u; i < ${width}u; ++i)
            change += NAME_SHIELD_ROWS(r, i) * (end[i] - start[i]);
        if (!NAME_is_finite(sum) || !NAME_is_finite(change))
            return 0;
        const float size = change > 0 ? change : -change;
        const float gap = change > 0 ? NAME_HIGH(r) - sum : sum - NAME_LOW(r);
        const float space = (gap > 0 ? gap : 0) + NAME_SLACK;
        if (share * size > space)
            share = space / size;
    }
    return share;
}

/* Sets an input within its limits, unless the value has overflowed. */
static void NAME_move(float *input, float value, float low, float high)
{
    if (NAME_is_finite(value))
        *input = NAME_between(value, low, high);
}

//% if shield.sweeps
/* Projects the inputs onto the sum of the broken rows, each weighted by its excess. An input at a limit stays there. */
static void NAME_sweep(float *v, const float *low, const float *high)
{
    float *u = v + ${n_read};
    float direction[${n_inputs}] = {0}, squares = 0, descent = 0;
    for (uint32_t r = 0; r < ${n_rows}u; ++r) {
        const float sum = NAME_row_sum(r, v, ${width}u);
        const float beyond = sum - NAME_between(sum, NAME_LOW(r), NAME_HIGH(r));
        int has_input = 0;
        for (uint32_t j = 0; j < ${n_inputs}u && beyond != 0; ++j) {
            direction[j] += beyond * NAME_SHIELD_ROWS(r, ${n_read}u + j);
            has_input |= NAME_SHIELD_ROWS(r, ${n_read}u + j) != 0;
        }
        if (has_input)
            squares += beyond * beyond;
    }
    for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
        const float slope = direction[j];
        const int is_stuck = slope > 0 ? u[j] <= low[j] : u[j] >= high[j];
        direction[j] = is_stuck ? 0 : slope * NAME_SHIELD_WEIGHTS(j);
        descent += direction[j] * slope;
    }
    for (uint32_t j = 0; j < ${n_inputs}u && descent > 0; ++j)
        NAME_move(u + j, u[j] - squares / descent * direction[j], low[j], high[j]);
}

//% endif
//% if shield.in_turn
/* Clips v[i] by the rows in which it is the last term. If they conflict it goes between their two demands. */
static void NAME_clip_in_turn(float *v, uint32_t i, float low, float high)
{
    float least = -FLT_MAX, most = FLT_MAX;
    for (uint32_t r = 0; r < ${n_rows}u; ++r) {
        const float slope = NAME_SHIELD_ROWS(r, i);
        int is_last = slope != 0;
        for (uint32_t later = i + 1; later < ${width}u; ++later)
            is_last &= NAME_SHIELD_ROWS(r, later) == 0;
        if (is_last) {
            const float rest = NAME_row_sum(r, v, i);
            const float from = ((slope > 0 ? NAME_LOW(r) : NAME_HIGH(r)) - rest) / slope;
            const float to = ((slope > 0 ? NAME_HIGH(r) : NAME_LOW(r)) - rest) / slope;
            least = from > least ? from : least;
            most = to < most ? to : most;
        }
    }
    NAME_move(v + i, least <= most ? NAME_between(v[i], least, most) : NAME_between(v[i], most, least), low, high);
}

//% endif
/* Corrects u within its limits. Returns whether it then keeps all rows. */
static int NAME_shield(const float *x, float *u, const float *low, const float *high)
{
    float start[${width}], v[${width}];
    //% for state in shield.states
    start[${loop.index0}] = x[${state}];
    //% endfor
    memcpy(start + ${n_read}, u, ${n_inputs} * sizeof *u);
    if (NAME_keeps_rows(start, 0))
        return 1;
    memcpy(v, start, sizeof v);
    //% if shield.sweeps
    for (uint32_t k = 0; k < ${shield.sweeps}u; ++k)
        NAME_sweep(v, low, high);
    //% endif
    //% if shield.in_turn
    for (uint32_t j = 0; j < ${n_inputs}u; ++j)
        NAME_clip_in_turn(v, ${n_read}u + j, low[j], high[j]);
    //% endif
    int is_kept = NAME_keeps_rows(v, NAME_SLACK);
    if (!is_kept) {
        const float share = NAME_harmless_share(start, v);
        for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
            const float change = v[${n_read}u + j] - u[j];
            v[${n_read}u + j] = u[j];
            NAME_move(v + ${n_read}u + j, u[j] + share * change, low[j], high[j]);
        }
        is_kept = NAME_keeps_rows(v, NAME_SLACK);
    }
    memcpy(u, v + ${n_read}, ${n_inputs} * sizeof *u);
    return is_kept;
}
