"""The text of the loop's C, in pieces that `loop_code` fills in. It takes the steps of `problem/loop.py`.

The conventions are those of `c_templates`. A piece that a plant does not need is left out.
"""

DECLARATIONS = """\
/* The loop around @_predict, in the plant's own units. Call @_init once, and then @_step in each sample:
{signals}
 * A reference or measured that is NULL stays as it was, at first the operating point.
 * @_init_at starts from the plant's state x0 and its input u0. NULL stands for the operating point. Given u0, an
 * offset-free loop takes the plant to be at rest, and takes it over with no jolt.
 *
 * @_step returns the statuses of @_predict, and 3 also for a setpoint outside its stated range.
 * An unreachable setpoint is replaced by the nearest one that the plant can hold. In every case u is within its bounds.
 * A value that is NaN or infinite (1), or beyond {largest:g} (2), is missing, and so is all of a y that is NULL (1).
 * A missing reference or measured stays as it was.
 * {on_gap}
 * For such a value, @_init_at returns 1 or 2 and starts at the operating point.
 */
#ifndef @_LOOP_TYPE
#define @_LOOP_TYPE
typedef struct {{ /* all are deviations from the operating point */
    float state[{n_longer}]; /* what @_predict was last given */
    float input[{n_inputs}]; /* the last one */
{fields}    int has_failed; /* in the last step */
}} @_loop;
#endif

#ifdef __cplusplus
extern "C" {{
#endif
void @_init(@_loop *loop);
int @_init_at(@_loop *loop, const float *x0, const float *u0);
int @_step(@_loop *loop, const float *y, const float *reference, const float *measured, float *u);
#ifdef __cplusplus
}}
#endif
"""

GAP_IS_BRIDGED = "The filter predicts through a missing reading, and goes on using the other sensors."
GAP_FAILS = "Without a reading the last input is held for one step, and then goes back to the operating point."

SIZES = """\
#define @_N_PLANT_STATES {n_plant}
#define @_N_SENSORS {n_sensors}
#define @_N_REFERENCES {n_references}
#define @_N_MEASURED {n_measured}
"""

PREDICTION_FIELD = """\
    float prediction[{n_estimate}]; /* of the plant's states and the estimated disturbances */
"""

DOUBT_FIELDS = """\
    float doubt[{n_estimate}][{n_estimate}]; /* each row is a cause of error that missing readings have left */
    float variance[{n_estimate}]; /* of each cause */
"""

TAKE_OVER_FIELD = """\
    int is_taking_over; /* until the first step */
"""

GIVEN_FIELD = """\
    float given[{n_given}]; /* the measured disturbances, and then the setpoints */
"""

RAM_CHECK = """\
#if !@_tree0_HAS_RAM({ram_bytes})
#error "@: the loop, its signals and the stack need {ram_bytes} bytes of RAM, more than this chip has."
#endif
"""

ESTIMATOR_READERS = """\
#define @_SENSORS(k, i) @_READ(@_estimator_sensors, (k) * {n_plant}u + (i))
#define @_GAIN(i, k) @_READ(@_estimator_gain, (i) * {n_sensors}u + (k))
#define @_INNOVATIONS(k, c) @_READ(@_estimator_innovations, (k) * {n_sensors}u + (c))
#define @_SPREAD(k) @_INNOVATIONS(k, k)
"""

PREDICTOR_READERS = """\
#define @_SENSORS(k, i) ((k) == (i) ? 1.0f : 0.0f)
#define @_GAIN(i, k) @_SENSORS(k, i)
#define @_INNOVATIONS(k, c) ((k) == (c) ? @_SPREAD(k) : 0.0f)
#define @_SPREAD(k) @_READ(@_estimator_innovations, k)
"""

SIGNALS = """\
static float @_size_of(float value)
{{
    return value < 0 ? -value : value;
}}

/* The status so far, or that of these values if it is worse. NULL is fine. */
static int @_check_signals(int status, const float *values, uint32_t count)
{{
    for (uint32_t i = 0; values != NULL && i < count; ++i) {{
        if (!@_finite(values[i]))
            return 1;
        if (status == 0 && @_size_of(values[i]) > {largest:.1e}f)
            status = 2;
    }}
    return status;
}}
"""

STORE = """\
/* Keeps usable values, as deviations. One that only rounding has put beyond its range goes back to the range's end. */
static void @_store(@_loop *loop, uint32_t first, const float *values, uint32_t count)
{{
    for (uint32_t i = first; i < first + count; ++i) {{
        if (@_is_missing(values, i - first))
            continue;
        const float deviation = values[i - first] - @_GIVEN_OP(i);
        const float in_range = @_between(deviation, @_GIVEN_LOW(i), @_GIVEN_HIGH(i));
        const float slack = {slack:.8e}f * (@_size_of(@_GIVEN_OP(i)) + @_size_of(in_range));
        loop->given[i] = @_size_of(deviation - in_range) <= slack ? in_range : deviation;
    }}
}}
"""

IS_MISSING = """\
static int @_is_missing(const float *values, uint32_t i)
{{
    return values == NULL || @_check_signals(0, values + i, 1) != 0;
}}
"""

SENSE = """\
/* What sensor k reads at these states. */
static float @_sense(uint32_t k, const float *states)
{{
    float sum = 0;
    for (uint32_t i = 0; i < {n_plant}u; ++i)
        sum += @_SENSORS(k, i) * states[i];
    return sum;
}}
"""

CORRECT = """\
/* Turns the prediction into the estimate, by the steady Kalman gain. */
static void @_correct(float *estimate, const float *y)
{{
    float innovation[{n_sensors}];
    for (uint32_t k = 0; k < {n_sensors}u; ++k)
        innovation[k] = y[k] - @_Y_OP(k) - @_sense(k, estimate);
    for (uint32_t i = 0; i < {n_estimate}u; ++i)
        for (uint32_t k = 0; k < {n_sensors}u; ++k)
            estimate[i] += @_GAIN(i, k) * innovation[k];
}}
"""

TAKE_OVER = """\
/* Starts as if the filter had long watched the plant rest. The first state stands in for a missing reading. */
static void @_take_over(@_loop *loop, const float *y)
{{
    float known[{n_rest}]; /* the readings, the measured disturbances and the input */
    for (uint32_t k = 0; k < {n_sensors}u; ++k)
        known[k] = @_is_missing(y, k) ? @_sense(k, loop->prediction) : y[k] - @_Y_OP(k);
    memcpy(known + {n_sensors}, loop->given, {n_measured}u * sizeof *known);
    memcpy(known + {n_sensors} + {n_measured}, loop->input, sizeof loop->input);
    for (uint32_t i = 0; i < {n_estimate}u; ++i) {{
        loop->prediction[i] = 0;
        for (uint32_t k = 0; k < {n_rest}u; ++k)
            loop->prediction[i] += @_READ(@_estimator_at_rest, i * {n_rest}u + k) * known[k];
    }}
    loop->is_taking_over = 0;
}}
"""

BRIDGE = """\
typedef struct {{ /* the unknowns are the prediction and then the innovations */
    float effect[{n_unknowns}][{n_unknowns}]; /* of each independent cause of error, on each unknown */
    float variance[{n_unknowns}];
}} @_causes;

/* One step of Gram-Schmidt: the causes lose what they share with a sum of the unknowns, on which they have these
 * effects. Gives the unknowns' slopes on the sum, and returns its variance. */
static float @_take_out(@_causes *causes, const float *on_sum, float *slope)
{{
    float variance = 0;
    memset(slope, 0, sizeof causes->effect[0]);
    for (uint32_t c = 0; c < {n_unknowns}u; ++c)
        variance += causes->variance[c] * on_sum[c] * on_sum[c];
    if (!(variance > {least_doubt:.1e}f))
        return 0;
    for (uint32_t c = 0; c < {n_unknowns}u; ++c) {{
        const float share = causes->variance[c] * on_sum[c] / variance;
        for (uint32_t i = 0; i < {n_unknowns}u; ++i)
            slope[i] += causes->effect[c][i] * share;
    }}
    for (uint32_t c = 0; c < {n_unknowns}u; ++c)
        for (uint32_t i = 0; i < {n_unknowns}u; ++i)
            causes->effect[c][i] -= slope[i] * on_sum[c];
    return variance;
}}

static void @_to_estimate(const float *unknowns, float *estimate)
{{
    for (uint32_t i = 0; i < {n_estimate}u; ++i) {{
        estimate[i] = unknowns[i];
        for (uint32_t k = 0; k < {n_sensors}u; ++k)
            estimate[i] += @_GAIN(i, k) * unknowns[{n_estimate}u + k];
    }}
}}

/* Carries the causes one step on, and sums them up in the loop's doubt. None may span more than the range. */
static void @_carry_doubt(@_loop *loop, @_causes *causes)
{{
    float values[{n_unknowns}], slope[{n_unknowns}];
    for (uint32_t c = 0; c < {n_unknowns}u; ++c) {{
        float *const effect = causes->effect[c];
        @_to_estimate(effect, values);
        memcpy(effect, values, sizeof loop->prediction);
        for (uint32_t i = 0; i < {n_plant}u; ++i) {{
            effect[i] = 0;
            for (uint32_t k = 0; k < {n_estimate}u; ++k)
                effect[i] += @_READ(@_estimator_transition, i * {n_known}u + k) * values[k];
        }}
    }}
    for (uint32_t j = 0; j < {n_estimate}u; ++j) {{
        for (uint32_t c = 0; c < {n_unknowns}u; ++c)
            values[c] = causes->effect[c][j] / @_READ(@_estimator_scale, j);
        loop->variance[j] = @_take_out(causes, values, slope);
        memcpy(loop->doubt[j], slope, sizeof loop->prediction);
        for (uint32_t i = 0; i < {n_estimate}u; ++i) {{
            const float share = slope[i] / @_READ(@_estimator_scale, i);
            if (loop->variance[j] * share * share > 1)
                loop->variance[j] = 1 / (share * share);
        }}
    }}
}}

/* Turns the prediction into the estimate by a time-varying Kalman filter, one reading at a time. */
static void @_bridge(@_loop *loop, const float *y)
{{
    @_causes causes;
    float mean[{n_unknowns}] = {{0}}, on_reading[{n_unknowns}], slope[{n_unknowns}];
    memset(&causes, 0, sizeof causes);
    memcpy(mean, loop->prediction, sizeof loop->prediction);
    memcpy(causes.variance, loop->variance, sizeof loop->variance);
    for (uint32_t c = 0; c < {n_estimate}u; ++c)
        memcpy(causes.effect[c], loop->doubt[c], sizeof loop->prediction);
    for (uint32_t c = 0; c < {n_sensors}u; ++c) {{
        causes.variance[{n_estimate}u + c] = 1;
        for (uint32_t k = 0; k < {n_sensors}u; ++k)
            causes.effect[{n_estimate}u + c][{n_estimate}u + k] = @_INNOVATIONS(k, c);
    }}
    for (uint32_t k = 0; k < {n_sensors}u; ++k) {{
        if (@_is_missing(y, k))
            continue;
        const float spread = @_SPREAD(k);
        const float surprise = (y[k] - @_Y_OP(k) - @_sense(k, mean) - mean[{n_estimate}u + k]) / spread;
        for (uint32_t c = 0; c < {n_unknowns}u; ++c)
            on_reading[c] = (@_sense(k, causes.effect[c]) + causes.effect[c][{n_estimate}u + k]) / spread;
        (void)@_take_out(&causes, on_reading, slope);
        for (uint32_t i = 0; i < {n_unknowns}u; ++i)
            mean[i] += slope[i] * surprise;
    }}
    @_to_estimate(mean, loop->prediction);
    @_carry_doubt(loop, &causes);
}}

/* Whether the steady gain will not do: a reading is missing, or some doubt is left of one that was. */
static int @_is_in_doubt(const @_loop *loop, int has_gap)
{{
    for (uint32_t i = 0; i < {n_estimate}u; ++i)
        has_gap |= loop->variance[i] > 0;
    return has_gap;
}}
"""

ADVANCE = """\
/* Turns the estimate into the next step's prediction, by the model and the input that is applied. */
static void @_advance(@_loop *loop)
{{
    float known[{n_known}]; /* the estimate, the measured disturbances and the input */
    memcpy(known, loop->prediction, sizeof loop->prediction);
    memcpy(known + {n_estimate}, loop->state + {first_measured}, {n_measured}u * sizeof *known);
    memcpy(known + {n_estimate} + {n_measured}, loop->input, sizeof loop->input);
    for (uint32_t i = 0; i < {n_plant}u; ++i) {{
        float sum = 0;
        for (uint32_t k = 0; k < {n_known}u; ++k)
            sum += @_READ(@_estimator_transition, i * {n_known}u + k) * known[k];
        loop->prediction[i] = @_between(sum, -{largest:.1e}f, {largest:.1e}f);
    }}
}}
"""

TARGET = """\
/* The reachable setpoints form a polytope. A point is a setpoint, divided by the table @_target_scale. */
#define @_NORMAL(row, i) @_READ(@_target_normals, (row) * {n_references}u + (i))

/* How far the point lies beyond one side of the polytope, which moves with the disturbances in the state. */
static float @_beyond_side(uint32_t row, const float *point, const float *state)
{{
    float sum = -@_READ(@_target_limits, row * {n_limit}u + {n_disturbances}u);
    for (uint32_t i = 0; i + 1 < {n_limit}u; ++i)
        sum -= @_READ(@_target_limits, row * {n_limit}u + i) * state[{first_measured}u + i];
    for (uint32_t i = 0; i < {n_references}u; ++i)
        sum += @_NORMAL(row, i) * point[i];
    return sum;
}}

typedef struct {{ /* the sides on which the point lies, and last the one that it moves toward */
    uint32_t count; /* without that last one */
    uint32_t row[{n_references} + 1];
    float multiplier[{n_references} + 1];
}} @_sides;

/* The most by which the point lies beyond a side that it is not on, or `least`. That side becomes the last one. */
static float @_find_worst_side(@_sides *sides, const float *point, const float *state, float least)
{{
    for (uint32_t row = 0; row < {n_sides}u; ++row) {{
        float excess = @_beyond_side(row, point, state);
        for (uint32_t k = 0; k < sides->count; ++k)
            excess = sides->row[k] == row ? least : excess;
        if (excess > least) {{
            least = excess;
            sides->row[sides->count] = row;
        }}
    }}
    sides->multiplier[sides->count] = 0;
    return least;
}}

/* Splits the last side's normal, by Gram-Schmidt, into `across`, which is at right angles to the other sides' normals,
 * less the sum of `along` times those. Returns the squared length of `across`. */
static float @_split_normal(const @_sides *sides, float *across, float *along)
{{
    float basis[{n_references} + 1][{n_references}], mix[{n_references} + 1][{n_references} + 1];
    float square[{n_references} + 1];
    memset(mix, 0, sizeof mix); /* basis = mix times the normals */
    for (uint32_t k = 0; k <= sides->count; ++k) {{
        mix[k][k] = 1;
        for (uint32_t i = 0; i < {n_references}u; ++i)
            basis[k][i] = @_NORMAL(sides->row[k], i);
        for (uint32_t j = 0; j < k; ++j) {{
            float share = 0;
            for (uint32_t i = 0; i < {n_references}u; ++i)
                share += basis[k][i] * basis[j][i] / square[j];
            for (uint32_t i = 0; i < {n_references}u; ++i) {{
                basis[k][i] -= share * basis[j][i];
                mix[k][i] -= share * mix[j][i];
            }}
        }}
        square[k] = 0;
        for (uint32_t i = 0; i < {n_references}u; ++i)
            square[k] += basis[k][i] * basis[k][i];
    }}
    memcpy(across, basis[sides->count], sizeof basis[0]);
    memcpy(along, mix[sides->count], sizeof mix[0]);
    return square[sides->count];
}}

/* Moves the point to the nearest one that is `margin` inside the polytope, by the dual method of Goldfarb and Idnani.
 * Returns 0 if there is none. */
static int @_project(float *point, const float *state, float margin)
{{
    const float enough = {tolerance:.1e}f - margin;
    @_sides sides = {{0, {{0}}, {{0}}}};
    int is_inside = !(@_find_worst_side(&sides, point, state, enough) > enough);
    for (uint32_t turn = 0; turn < {n_turns}u && !is_inside; ++turn) {{
        const uint32_t last = sides.count;
        float across[{n_references}], along[{n_references} + 1];
        const float square = @_split_normal(&sides, across, along);
        const int can_reach = last < {n_references}u && square > {parallel:.1e}f;

        /* Go as far as the last side, or until another one no longer holds the point. */
        float step = can_reach ? (@_beyond_side(sides.row[last], point, state) + margin) / square : FLT_MAX;
        uint32_t freed = last;
        for (uint32_t k = 0; k < last; ++k) {{
            if (along[k] < -{tolerance:.1e}f && sides.multiplier[k] / -along[k] < step) {{
                step = sides.multiplier[k] / -along[k];
                freed = k;
            }}
        }}
        if (freed == last && !can_reach)
            return 0;
        for (uint32_t i = 0; i < {n_references}u && can_reach; ++i)
            point[i] -= step * across[i];
        for (uint32_t k = 0; k <= last; ++k)
            sides.multiplier[k] += step * along[k];

        if (freed == last) {{
            sides.count += 1;
            is_inside = !(@_find_worst_side(&sides, point, state, enough) > enough);
        }} else {{
            sides.count -= 1;
            memmove(sides.row + freed, sides.row + freed + 1, (size_t)(last - freed) * sizeof *sides.row);
            memmove(sides.multiplier + freed, sides.multiplier + freed + 1, (size_t)(last - freed) * sizeof(float));
        }}
    }}
    return is_inside;
}}

/* Replaces unreachable setpoints in the state by the nearest reachable ones, or if none is, by the nearest in range. */
static void @_select_target(float *state)
{{
    float *const setpoint = state + {first_reference};
    float point[{n_references}];
    @_sides none = {{0, {{0}}, {{0}}}};
    for (uint32_t i = 0; i < {n_references}u; ++i)
        point[i] = setpoint[i] / @_READ(@_target_scale, i);
    const float excess = @_find_worst_side(&none, point, state, 0);
    if (!(excess > 0))
        return;
    for (uint32_t i = 0; i < {n_references}u; ++i)
        point[i] = @_between(point[i], -{farthest:.1f}f, {farthest:.1f}f);
    const int found = @_project(point, state, @_between(excess, 0, {margin}f));
    for (uint32_t i = 0; i < {n_references}u; ++i)
        setpoint[i] = found ? point[i] * @_READ(@_target_scale, i)
                            : @_between(setpoint[i], @_GIVEN_LOW({n_measured}u + i), @_GIVEN_HIGH({n_measured}u + i));
}}
"""

INIT = """\
static float @_within_bounds(float value, uint32_t j)
{{
    return @_between(value, @_READ(@_u_bounds, j), @_READ(@_u_bounds, {n_inputs}u + j));
}}

int @_init_at(@_loop *loop, const float *x0, const float *u0)
{{
    const int status = @_check_signals(@_check_signals(0, x0, {n_plant}u), u0, {n_inputs}u);
    memset(loop, 0, sizeof *loop);
    for (uint32_t j = 0; j < {n_inputs}u; ++j)
        loop->input[j] = @_within_bounds(u0 != NULL && status == 0 ? u0[j] - @_U_OP(j) : 0, j);
{first_estimate}    return status;
}}

void @_init(@_loop *loop)
{{
    (void)@_init_at(loop, NULL, NULL);
}}
"""

FIRST_PREDICTION = """\
    for (uint32_t i = 0; i < {n_plant}u && x0 != NULL && status == 0; ++i)
        loop->prediction[i] = x0[i] - @_X_OP(i);
"""

WILL_TAKE_OVER = """\
    loop->is_taking_over = u0 != NULL && status == 0;
"""

STEP = """\
int @_step(@_loop *loop, const float *y, const float *reference, const float *measured, float *u)
{{
    float move[{n_inputs}] = {{0}};
    const int of_readings = @_check_signals(y == NULL, y, {n_sensors}u);
    int of_signals = @_check_signals(of_readings, reference, {n_references}u);
    of_signals = @_check_signals(of_signals, measured, {n_measured}u);
{store}
    int status = 1;
    const int is_usable = {is_usable};
    if (is_usable) {{
{longer_state}        status = @_predict(loop->state, move);
{range_check}    }}

    const int has_failed = status == 1{overflow_fails};
    for (uint32_t j = 0; j < {n_inputs}u; ++j) {{
        if (!has_failed)
            loop->input[j] = move[j];
        else if (loop->has_failed)
            loop->input[j] = @_within_bounds({way_back}, j);
        u[j] = {absolute_input};
    }}
    loop->has_failed = has_failed;
{advance}    return of_signals != 0 ? of_signals : status;
}}
"""

STORE_CALLS = """\
    @_store(loop, 0, measured, {n_measured}u);
    @_store(loop, {n_measured}u, reference, {n_references}u);
"""

MEASURED_STATE = """\
        for (uint32_t i = 0; i < {n_plant}u; ++i)
            loop->state[i] = y[i] - @_Y_OP(i);
"""

TAKE_OVER_CALL = """\
        if (loop->is_taking_over)
            @_take_over(loop, y);
"""

MEASURED_OR_PREDICTED_STATE = """\
        if (@_is_in_doubt(loop, of_readings != 0))
            @_bridge(loop, y);
        for (uint32_t i = 0; i < {n_plant}u; ++i)
            if (of_readings == 0 || !@_is_missing(y, i))
                loop->prediction[i] = y[i] - @_Y_OP(i);
        memcpy(loop->state, loop->prediction, {n_plant}u * sizeof(float));
"""

BRIDGED_STATE = """\
        if (@_is_in_doubt(loop, of_readings != 0))
            @_bridge(loop, y);
        else
            @_correct(loop->prediction, y);
        memcpy(loop->state, loop->prediction, {n_plant}u * sizeof(float));
"""

CORRECTED_STATE = """\
        @_correct(loop->prediction, y);
        memcpy(loop->state, loop->prediction, {n_plant}u * sizeof(float));
"""

# A part of the longer state that is copied there.
STATE_PART = """\
        memcpy(loop->state + {first}, {source}, {count}u * sizeof(float));
"""

TARGET_CALL = """\
        @_select_target(loop->state);
"""

RANGE_CHECK = """\
        for (uint32_t i = {n_measured}u; i < {n_given}u && status == 0; ++i)
            status = loop->given[i] < @_GIVEN_LOW(i) || loop->given[i] > @_GIVEN_HIGH(i) ? 3 : 0;
"""

WAY_BACK_AT_RATE = """loop->input[j] + @_between(-loop->input[j], @_READ(@_du_bounds, j),
                @_READ(@_du_bounds, {n_inputs}u + j))"""

ABSOLUTE_INPUT = """@_between(loop->input[j] + @_U_OP(j), @_READ(@_absolute_bounds, j),
            @_READ(@_absolute_bounds, {n_inputs}u + j))"""

ADVANCE_CALL = """\
    if (is_usable)
        @_advance(loop);
"""

SELF_TEST = """\
{tables}

/* Each test starts the loop, takes {n_steps} steps and checks the longer state and the input. Some lack a reading. */
static int @_loop_self_test(void)
{{
    const uint32_t not_a_number = 0x7fc00000u;
    int failures = 0;
    for (uint32_t k = 0; k < {count}u; ++k) {{
        @_loop loop;
        float signals[{n_signals}], u[{n_inputs}] = {{0}};
        float *const y = signals + {n_plant} + {n_inputs}; /* after x0 and u0, and before reference and measured */
        int wrong = 0;
        for (uint32_t step = 0; step < {n_steps}u; ++step) {{
            for (uint32_t i = 0; i < {n_signals}u; ++i)
                signals[i] = @_READ(@_loop_test_signals, k * {n_signals}u + i);
            if (step == 0)
                wrong |= @_init_at(&loop, signals, signals + {n_plant}) != 0;
            const int has_gap = step == k % ({n_steps}u + 1);
            if (has_gap)
                memcpy(y + k % {n_sensors}u, &not_a_number, sizeof not_a_number);
            wrong |= (@_step(&loop, y, y + {n_sensors}, y + {n_sensors} + {n_references}, u) == 1) != has_gap;
        }}
        for (uint32_t i = 0; i < {n_results}u; ++i) {{
            const float result = i < {n_longer}u ? loop.state[i] : u[i - {n_longer}u];
            wrong |= !(result >= @_READ(@_loop_test_low, k * {n_results}u + i));
            wrong |= !(result <= @_READ(@_loop_test_high, k * {n_results}u + i));
        }}
        failures += wrong;
    }}
    return failures;
}}
"""
