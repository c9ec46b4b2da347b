/*# The search of loop/target.py, whose numbers are of a size near 1. #*/
//% set n_sides, n_limit = loop_tables.target_limits.shape
/*# Passing a side by less is float32's rounding. #*/
//% set tolerance = 1e-5
/*# The squared sine below which a normal lies in the span of others. #*/
//% set parallel = 1e-10
/*# Each turn takes or frees one side, and a side is seldom taken twice. #*/
//% set turns_per_side = 4
/* The reachable setpoints form a polytope. A point is a setpoint, divided by the table NAME_target_scale. */

/* How far the point lies beyond one side of the polytope, which moves with the disturbances in the state. */
static float NAME_beyond_side(uint32_t row, const float *point, const float *state)
{
    float sum = -NAME_TARGET_LIMITS(row, ${n_disturbances}u);
    for (uint32_t i = 0; i + 1 < ${n_limit}u; ++i)
        sum -= NAME_TARGET_LIMITS(row, i) * state[${first_measured}u + i];
    for (uint32_t i = 0; i < ${n_references}u; ++i)
        sum += NAME_TARGET_NORMALS(row, i) * point[i];
    return sum;
}

typedef struct { /* the sides on which the point lies, and last the one that it moves toward */
    uint32_t count; /* without that last one */
    uint32_t row[${n_references} + 1];
    float multiplier[${n_references} + 1];
} NAME_sides;

/* The most by which the point lies beyond a side that it is not on, or `least`. That side becomes the last one. */
static float NAME_find_worst_side(NAME_sides *sides, const float *point, const float *state, float least)
{
    for (uint32_t row = 0; row < ${n_sides}u; ++row) {
        float excess = NAME_beyond_side(row, point, state);
        for (uint32_t k = 0; k < sides->count; ++k)
            excess = sides->row[k] == row ? least : excess;
        if (excess > least) {
            least = excess;
            sides->row[sides->count] = row;
        }
    }
    sides->multiplier[sides->count] = 0;
    return least;
}

/* Splits the last side's normal, by Gram-Schmidt, into `across`, which is at right angles to the other sides' normals,
 * less the sum of `along` times those. Returns the squared length of `across`. */
static float NAME_split_normal(const NAME_sides *sides, float *across, float *along)
{
    float basis[${n_references} + 1][${n_references}], mix[${n_references} + 1][${n_references} + 1];
    float square[${n_references} + 1];
    memset(mix, 0, sizeof mix); /* basis = mix times the normals */
    for (uint32_t k = 0; k <= sides->count; ++k) {
        mix[k][k] = 1;
        for (uint32_t i = 0; i < ${n_references}u; ++i)
            basis[k][i] = NAME_TARGET_NORMALS(sides->row[k], i);
        for (uint32_t j = 0; j < k; ++j) {
            float share = 0;
            for (uint32_t i = 0; i < ${n_references}u; ++i)
                share += basis[k][i] * basis[j][i] / square[j];
            for (uint32_t i = 0; i < ${n_references}u; ++i) {
                basis[k][i] -= share * basis[j][i];
                mix[k][i] -= share * mix[j][i];
            }
        }
        square[k] = 0;
        for (uint32_t i = 0; i < ${n_references}u; ++i)
            square[k] += basis[k][i] * basis[k][i];
    }
    memcpy(across, basis[sides->count], sizeof basis[0]);
    memcpy(along, mix[sides->count], sizeof mix[0]);
    return square[sides->count];
}

/* Moves the point to the nearest one that is `margin` inside the polytope, by the dual method of Goldfarb and Idnani.
 * Returns 0 if there is none. */
NAME_SELDOM static int NAME_project(float *point, const float *state, float margin)
{
    const float enough = ${literal(tolerance)} - margin;
    NAME_sides sides = {0, {0}, {0}};
    int is_inside = !(NAME_find_worst_side(&sides, point, state, enough) > enough);
    for (uint32_t turn = 0; turn < ${turns_per_side * n_sides}u && !is_inside; ++turn) {
        const uint32_t last = sides.count;
        float across[${n_references}], along[${n_references} + 1];
        const float square = NAME_split_normal(&sides, across, along);
        const int can_reach = last < ${n_references}u && square > ${literal(parallel)};

        /* Go as far as the last side, or until another one no longer holds the point. */
        float step = can_reach ? (NAME_beyond_side(sides.row[last], point, state) + margin) / square : FLT_MAX;
        uint32_t freed = last;
        for (uint32_t k = 0; k < last; ++k) {
            if (along[k] < -${literal(tolerance)} && sides.multiplier[k] / -along[k] < step) {
                step = sides.multiplier[k] / -along[k];
                freed = k;
            }
        }
        if (freed == last && !can_reach)
            return 0;
        for (uint32_t i = 0; i < ${n_references}u && can_reach; ++i)
            point[i] -= step * across[i];
        for (uint32_t k = 0; k <= last; ++k)
            sides.multiplier[k] += step * along[k];

        if (freed == last) {
            sides.count += 1;
            is_inside = !(NAME_find_worst_side(&sides, point, state, enough) > enough);
        } else {
            sides.count -= 1;
            memmove(sides.row + freed, sides.row + freed + 1, (size_t)(last - freed) * sizeof *sides.row);
            memmove(sides.multiplier + freed, sides.multiplier + freed + 1, (size_t)(last - freed) * sizeof(float));
        }
    }
    return is_inside;
}

/* Replaces unreachable setpoints in the state by the nearest reachable ones, or if none is, by the nearest in range. */
static void NAME_select_target(float *state)
{
    float *const setpoint = state + ${first_reference};
    float point[${n_references}];
    NAME_sides none = {0, {0}, {0}};
    for (uint32_t i = 0; i < ${n_references}u; ++i)
        point[i] = setpoint[i] / NAME_TARGET_SCALE(i);
    const float excess = NAME_find_worst_side(&none, point, state, 0);
    if (!(excess > 0))
        return;
    for (uint32_t i = 0; i < ${n_references}u; ++i)
        point[i] = NAME_between(point[i], -${literal(farthest)}, ${literal(farthest)});
    const int found = NAME_project(point, state, NAME_between(excess, 0, ${literal(margin)}));
    for (uint32_t i = 0; i < ${n_references}u; ++i)
        setpoint[i] = found ? point[i] * NAME_TARGET_SCALE(i)
                            : NAME_between(setpoint[i], NAME_GIVEN_LOW(${n_measured}u + i), NAME_GIVEN_HIGH(${n_measured}u + i));
}
