/*# The steps of loop/loop.py. The given signals are the measured disturbances, and then the setpoints. #*/
//% import "parts.c" as parts with context
//% if loop_tables
#if !NAME_tree0_HAS_RAM(${loop_ram_bytes})
#error "NAME: the loop, its signals and the stack need ${loop_ram_bytes} bytes of RAM, more than this chip has."
#endif

${parts.define(loop_tables)}
//% endif
//% for point in ("x_op", "y_op", "u_op", "given_op") if point not in loop_tables
#define NAME_${point|upper}(i) 0.0f
//% endfor
//% if "given_box" in loop_tables
#define NAME_GIVEN_LOW(i) NAME_GIVEN_BOX(0, i)
#define NAME_GIVEN_HIGH(i) NAME_GIVEN_BOX(1, i)
//% elif n_given
/*# The references of a loop that is not stored. #*/
#define NAME_GIVEN_LOW(i) NAME_DOMAIN(0, ${first_reference}u + (i))
#define NAME_GIVEN_HIGH(i) NAME_DOMAIN(1, ${first_reference}u + (i))
//% endif
//% if design.bridges_gaps or design.target
#ifdef __GNUC__ /* inlined, a function that is seldom called would add its arrays to the stack of every step */
#define NAME_SELDOM __attribute__((noinline))
#else
#define NAME_SELDOM
#endif
//% endif

static float NAME_size_of(float value)
{
    return value < 0 ? -value : value;
}

/* The status so far, or that of these values if it is worse. NULL is fine. */
static int NAME_check_signals(int status, const float *values, uint32_t count)
{
    for (uint32_t i = 0; values != NULL && i < count; ++i) {
        if (!NAME_is_finite(values[i]))
            return 1;
        if (status == 0 && NAME_size_of(values[i]) > ${literal(largest)})
            status = 2;
    }
    return status;
}

//% if n_given or design.bridges_gaps or n_estimated
static int NAME_is_missing(const float *values, uint32_t i)
{
    return values == NULL || NAME_check_signals(0, values + i, 1) != 0;
}

//% endif
//% if n_given
/* Keeps usable values, as deviations. One that only rounding has put beyond its range goes back to the range's end. */
static void NAME_store(NAME_loop *loop, uint32_t first, const float *values, uint32_t count)
{
    for (uint32_t i = first; i < first + count; ++i) {
        if (NAME_is_missing(values, i - first))
            continue;
        const float deviation = values[i - first] - NAME_GIVEN_OP(i);
        const float in_range = NAME_between(deviation, NAME_GIVEN_LOW(i), NAME_GIVEN_HIGH(i));
        const float slack = ${literal(slack)} * (NAME_size_of(NAME_GIVEN_OP(i)) + NAME_size_of(in_range));
        loop->given[i] = NAME_size_of(deviation - in_range) <= slack ? in_range : deviation;
    }
}

//% endif
//% if design.estimator
//% include "estimator.c"

//% endif
//% if design.target
//% include "target.c"

//% endif
//% if has_finite_set
/* The first row of NAME_u_values that is nearest to the input. */
static uint32_t NAME_nearest(const float *input)
{
    uint32_t best = 0;
    float least = FLT_MAX;
    for (uint32_t k = 0; k < ${n_values}u; ++k) {
        float distance = 0;
        for (uint32_t j = 0; j < ${n_inputs}u; ++j)
            distance += (input[j] - NAME_U_VALUES(k, j)) * (input[j] - NAME_U_VALUES(k, j));
        if (distance < least) {
            least = distance;
            best = k;
        }
    }
    return best;
}
//% else
static float NAME_within_bounds(float value, uint32_t j)
{
    return NAME_between(value, NAME_U_BOUNDS(0, j), NAME_U_BOUNDS(1, j));
}
//% endif

int NAME_init_at(NAME_loop *loop, const float *x0, const float *u0)
{
    const int status = NAME_check_signals(NAME_check_signals(0, x0, ${n_plant}u), u0, ${n_inputs}u);
    memset(loop, 0, sizeof *loop);
    //% for value in ([] if design.default_reference is none else design.default_reference)
    loop->given[${n_measured + loop.index0}] = ${literal(value)};
    //% endfor
    for (uint32_t j = 0; j < ${n_inputs}u; ++j)
        //% if has_finite_set
        loop->input[j] = u0 != NULL && status == 0 ? u0[j] - NAME_U_OP(j) : NAME_U_VALUES(NAME_FALLBACK, j);
        //% else
        loop->input[j] = NAME_within_bounds(u0 != NULL && status == 0 ? u0[j] - NAME_U_OP(j) : 0, j);
        //% endif
    //% if design.estimator
    for (uint32_t i = 0; i < ${n_plant}u && x0 != NULL && status == 0; ++i)
        loop->prediction[i] = x0[i] - NAME_X_OP(i);
    //% endif
    //% if n_estimated
    loop->is_taking_over = u0 != NULL && status == 0;
    //% endif
    return status;
}

void NAME_init(NAME_loop *loop)
{
    (void)NAME_init_at(loop, NULL, NULL);
}

int NAME_step(NAME_loop *loop, const float *y, const float *reference, const float *measured, float *u)
{
    float move[${n_inputs}] = {0};
    const int of_readings = NAME_check_signals(y == NULL, y, ${n_sensors}u);
    int of_signals = NAME_check_signals(of_readings, reference, ${n_references}u);
    of_signals = NAME_check_signals(of_signals, measured, ${n_measured}u);

    //% if n_given
    NAME_store(loop, 0, measured, ${n_measured}u);
    NAME_store(loop, ${n_measured}u, reference, ${n_references}u);

    //% endif
    int status = 1;
    const int is_usable = ${1 if design.bridges_gaps else "of_readings == 0"};
    if (is_usable) {
        //% if n_estimated
        if (loop->is_taking_over)
            NAME_take_over(loop, y);
        //% endif
        //% if not design.reads_state and design.bridges_gaps
        if (NAME_is_in_doubt(loop, of_readings != 0))
            NAME_bridge(loop, y);
        else
            NAME_correct(loop->prediction, y);
        //% elif not design.reads_state
        NAME_correct(loop->prediction, y);
        //% elif design.estimator
        if (NAME_is_in_doubt(loop, of_readings != 0))
            NAME_bridge(loop, y);
        for (uint32_t i = 0; i < ${n_plant}u; ++i)
            if (of_readings == 0 || !NAME_is_missing(y, i))
                loop->prediction[i] = y[i] - NAME_Y_OP(i);
        //% endif
        //% if design.estimator
        memcpy(loop->state, loop->prediction, ${n_plant}u * sizeof(float));
        //% else
        for (uint32_t i = 0; i < ${n_plant}u; ++i)
            loop->state[i] = y[i] - NAME_Y_OP(i);
        //% endif
        //% if design.has_previous_input
        memcpy(loop->state + ${n_plant}, loop->input, ${n_inputs}u * sizeof(float));
        //% endif
        //% if n_measured
        memcpy(loop->state + ${first_measured}, loop->given, ${n_measured}u * sizeof(float));
        //% endif
        //% if n_estimated
        memcpy(loop->state + ${first_measured + n_measured}, loop->prediction + ${n_plant},
               ${n_estimated}u * sizeof(float));
        //% endif
        //% if n_references
        memcpy(loop->state + ${first_reference}, loop->given + ${n_measured}, ${n_references}u * sizeof(float));
        //% endif
        //% if design.target
        NAME_select_target(loop->state);
        //% endif
        status = NAME_predict(loop->state, move);
        //% if n_references
        for (uint32_t i = ${n_measured}u; i < ${n_given}u && status == 0; ++i)
            status = loop->given[i] < NAME_GIVEN_LOW(i) || loop->given[i] > NAME_GIVEN_HIGH(i) ? 3 : 0;
        //% endif
    }

    /*# A shield's move is safe even if the trees overflow, while the last input may not be. #*/
    const int has_failed = ${"status == 1" if shield else "status == 1 || status == 2"};
    //% if has_finite_set
    const uint32_t played =
        has_failed && loop->has_failed ? NAME_FALLBACK : NAME_nearest(has_failed ? loop->input : move);
    for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
        loop->input[j] = NAME_U_VALUES(played, j);
        u[j] = NAME_${"ABSOLUTE" if "absolute_values" in loop_tables else "U"}_VALUES(played, j);
    }
    //% else
    for (uint32_t j = 0; j < ${n_inputs}u; ++j) {
        if (!has_failed)
            loop->input[j] = move[j];
        else if (loop->has_failed)
            //% if has_rate_limits
            loop->input[j] = NAME_within_bounds(
                loop->input[j] + NAME_between(-loop->input[j], NAME_DU_BOUNDS(0, j), NAME_DU_BOUNDS(1, j)), j);
            //% else
            loop->input[j] = NAME_within_bounds(0, j);
            //% endif
        //% if "absolute_bounds" in loop_tables
        u[j] = NAME_between(loop->input[j] + NAME_U_OP(j), NAME_ABSOLUTE_BOUNDS(0, j), NAME_ABSOLUTE_BOUNDS(1, j));
        //% else
        u[j] = loop->input[j];
        //% endif
    }
    //% endif
    loop->has_failed = has_failed;
    //% if design.estimator
    if (is_usable)
        NAME_advance(loop);
    //% endif
    return of_signals != 0 ? of_signals : status;
}
