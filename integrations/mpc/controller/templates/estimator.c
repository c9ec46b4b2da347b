/*# The filter of loop/estimator.py. Where the readings are the state it only bridges gaps. #*/
//% if not design.reads_state
#define NAME_SENSORS(k, i) NAME_ESTIMATOR_SENSORS(k, i)
#define NAME_GAIN(i, k) NAME_ESTIMATOR_GAIN(i, k)
#define NAME_INNOVATIONS(k, c) NAME_ESTIMATOR_INNOVATIONS(k, c)
#define NAME_SPREAD(k) NAME_INNOVATIONS(k, k)

//% else
#define NAME_SENSORS(k, i) ((k) == (i) ? 1.0f : 0.0f)
#define NAME_GAIN(i, k) NAME_SENSORS(k, i)
#define NAME_INNOVATIONS(k, c) ((k) == (c) ? NAME_SPREAD(k) : 0.0f)
#define NAME_SPREAD(k) NAME_ESTIMATOR_INNOVATIONS(k)

//% endif
/* What sensor k reads at these states. */
static float NAME_sense(uint32_t k, const float *states)
{
    float sum = 0;
    for (uint32_t i = 0; i < ${n_plant}u; ++i)
        sum += NAME_SENSORS(k, i) * states[i];
    return sum;
}

//% if not design.reads_state
/* Turns the prediction into the estimate, by the steady Kalman gain. */
static void NAME_correct(float *estimate, const float *y)
{
    float innovation[${n_sensors}];
    for (uint32_t k = 0; k < ${n_sensors}u; ++k)
        innovation[k] = y[k] - NAME_Y_OP(k) - NAME_sense(k, estimate);
    for (uint32_t i = 0; i < ${n_estimate}u; ++i)
        for (uint32_t k = 0; k < ${n_sensors}u; ++k)
            estimate[i] += NAME_GAIN(i, k) * innovation[k];
}

//% endif
//% if n_estimated
/* Starts as if the filter had long watched the plant rest. The first state stands in for a missing reading. */
static void NAME_take_over(NAME_loop *loop, const float *y)
{
    float known[${n_rest}]; /* the readings, the measured disturbances and the input */
    for (uint32_t k = 0; k < ${n_sensors}u; ++k)
        known[k] = NAME_is_missing(y, k) ? NAME_sense(k, loop->prediction) : y[k] - NAME_Y_OP(k);
    memcpy(known + ${n_sensors}, loop->given, ${n_measured}u * sizeof *known);
    memcpy(known + ${n_sensors} + ${n_measured}, loop->input, sizeof loop->input);
    for (uint32_t i = 0; i < ${n_estimate}u; ++i) {
        loop->prediction[i] = 0;
        for (uint32_t k = 0; k < ${n_rest}u; ++k)
            loop->prediction[i] += NAME_ESTIMATOR_AT_REST(i, k) * known[k];
    }
    loop->is_taking_over = 0;
}

//% endif
//% if design.bridges_gaps
typedef struct { /* the unknowns are the prediction and then the innovations */
    float effect[${n_unknowns}][${n_unknowns}]; /* of each independent cause of error, on each unknown */
    float variance[${n_unknowns}];
} NAME_causes;

/* One step of Gram-Schmidt: the causes lose what they share with a sum of the unknowns, on which they have these
 * effects. Gives the unknowns' slopes on the sum, and returns its variance. */
static float NAME_take_out(NAME_causes *causes, const float *on_sum, float *slope)
{
    float variance = 0;
    memset(slope, 0, sizeof causes->effect[0]);
    for (uint32_t c = 0; c < ${n_unknowns}u; ++c)
        variance += causes->variance[c] * on_sum[c] * on_sum[c];
    if (!(variance > ${literal(least_doubt)}))
        return 0;
    for (uint32_t c = 0; c < ${n_unknowns}u; ++c) {
        const float share = causes->variance[c] * on_sum[c] / variance;
        for (uint32_t i = 0; i < ${n_unknowns}u; ++i)
            slope[i] += causes->effect[c][i] * share;
    }
    for (uint32_t c = 0; c < ${n_unknowns}u; ++c)
        for (uint32_t i = 0; i < ${n_unknowns}u; ++i)
            causes->effect[c][i] -= slope[i] * on_sum[c];
    return variance;
}

static void NAME_to_estimate(const float *unknowns, float *estimate)
{
    for (uint32_t i = 0; i < ${n_estimate}u; ++i) {
        estimate[i] = unknowns[i];
        for (uint32_t k = 0; k < ${n_sensors}u; ++k)
            estimate[i] += NAME_GAIN(i, k) * unknowns[${n_estimate}u + k];
    }
}

/* Carries the causes one step on, and sums them up in the loop's doubt. None may span more than the range. */
static void NAME_carry_doubt(NAME_loop *loop, NAME_causes *causes)
{
    float values[${n_unknowns}], slope[${n_unknowns}];
    for (uint32_t c = 0; c < ${n_unknowns}u; ++c) {
        float *const effect = causes->effect[c];
        NAME_to_estimate(effect, values);
        memcpy(effect, values, sizeof loop->prediction);
        for (uint32_t i = 0; i < ${n_plant}u; ++i) {
            effect[i] = 0;
            for (uint32_t k = 0; k < ${n_estimate}u; ++k)
                effect[i] += NAME_ESTIMATOR_TRANSITION(i, k) * values[k];
        }
    }
    for (uint32_t j = 0; j < ${n_estimate}u; ++j) {
        for (uint32_t c = 0; c < ${n_unknowns}u; ++c)
            values[c] = causes->effect[c][j] / NAME_ESTIMATOR_SCALE(j);
        loop->variance[j] = NAME_take_out(causes, values, slope);
        memcpy(loop->doubt[j], slope, sizeof loop->prediction);
        for (uint32_t i = 0; i < ${n_estimate}u; ++i) {
            const float share = slope[i] / NAME_ESTIMATOR_SCALE(i);
            if (loop->variance[j] * share * share > 1)
                loop->variance[j] = 1 / (share * share);
        }
    }
}

/* Turns the prediction into the estimate by a time-varying Kalman filter, one reading at a time. */
NAME_SELDOM static void NAME_bridge(NAME_loop *loop, const float *y)
{
    NAME_causes causes;
    float mean[${n_unknowns}] = {0}, on_reading[${n_unknowns}], slope[${n_unknowns}];
    memset(&causes, 0, sizeof causes);
    memcpy(mean, loop->prediction, sizeof loop->prediction);
    memcpy(causes.variance, loop->variance, sizeof loop->variance);
    for (uint32_t c = 0; c < ${n_estimate}u; ++c)
        memcpy(causes.effect[c], loop->doubt[c], sizeof loop->prediction);
    for (uint32_t c = 0; c < ${n_sensors}u; ++c) {
        causes.variance[${n_estimate}u + c] = 1;
        for (uint32_t k = 0; k < ${n_sensors}u; ++k)
            causes.effect[${n_estimate}u + c][${n_estimate}u + k] = NAME_INNOVATIONS(k, c);
    }
    for (uint32_t k = 0; k < ${n_sensors}u; ++k) {
        if (NAME_is_missing(y, k))
            continue;
        const float spread = NAME_SPREAD(k);
        const float surprise = (y[k] - NAME_Y_OP(k) - NAME_sense(k, mean) - mean[${n_estimate}u + k]) / spread;
        for (uint32_t c = 0; c < ${n_unknowns}u; ++c)
            on_reading[c] = (NAME_sense(k, causes.effect[c]) + causes.effect[c][${n_estimate}u + k]) / spread;
        (void)NAME_take_out(&causes, on_reading, slope);
        for (uint32_t i = 0; i < ${n_unknowns}u; ++i)
            mean[i] += slope[i] * surprise;
    }
    NAME_to_estimate(mean, loop->prediction);
    NAME_carry_doubt(loop, &causes);
}

/* Whether the steady gain will not do: a reading is missing, or some doubt is left of one that was. */
static int NAME_is_in_doubt(const NAME_loop *loop, int has_gap)
{
    for (uint32_t i = 0; i < ${n_estimate}u; ++i)
        has_gap |= loop->variance[i] > 0;
    return has_gap;
}

//% endif
/* Turns the estimate into the next step's prediction, by the model and the input that is applied. */
static void NAME_advance(NAME_loop *loop)
{
    float known[${n_known}]; /* the estimate, the measured disturbances and the input */
    memcpy(known, loop->prediction, sizeof loop->prediction);
    memcpy(known + ${n_estimate}, loop->state + ${first_measured}, ${n_measured}u * sizeof *known);
    memcpy(known + ${n_estimate} + ${n_measured}, loop->input, sizeof loop->input);
    for (uint32_t i = 0; i < ${n_plant}u; ++i) {
        float sum = 0;
        for (uint32_t k = 0; k < ${n_known}u; ++k)
            sum += NAME_ESTIMATOR_TRANSITION(i, k) * known[k];
        loop->prediction[i] = NAME_between(sum, -${literal(largest)}, ${literal(largest)});
    }
}
