"""The shield's C. It takes the steps that `shield.py` describes. As in `c_templates`, @ is the controller's name."""

from .shield import Shield

_ROWS = """\
/* The shield keeps low <= row . v <= high for each of its rows. v holds {n_read} of the states, and then the inputs. */
#define @_ROW(r, i) @_READ(@_shield_rows, (r) * {width}u + (i))
#define @_LOW(r) @_READ(@_shield_bounds, r)
#define @_HIGH(r) @_READ(@_shield_bounds, {n_rows}u + (r))
#define @_SLACK {slack:.8e}f

/* The sum of the first `count` terms of row r. */
static float @_row_sum(uint32_t r, const float *v, uint32_t count)
{{
    float sum = 0;
    for (uint32_t i = 0; i < count; ++i)
        sum += @_ROW(r, i) * v[i];
    return sum;
}}

static int @_keeps_rows(const float *v, float slack)
{{
    for (uint32_t r = 0; r < {n_rows}u; ++r) {{
        const float sum = @_row_sum(r, v, {width}u);
        if (!@_finite(sum) || sum - @_HIGH(r) > slack || @_LOW(r) - sum > slack)
            return 0;
    }}
    return 1;
}}

/* How much of the way from start to end leaves each row within its bounds, or no further out than at the start. */
static float @_harmless_share(const float *start, const float *end)
{{
    float share = 1;
    for (uint32_t r = 0; r < {n_rows}u; ++r) {{
        const float sum = @_row_sum(r, start, {width}u);
        float change = 0;
        for (uint32_t i = {n_read}u; i < {width}u; ++i)
            change += @_ROW(r, i) * (end[i] - start[i]);
        if (!@_finite(sum) || !@_finite(change))
            return 0;
        const float size = change > 0 ? change : -change;
        const float gap = change > 0 ? @_HIGH(r) - sum : sum - @_LOW(r);
        const float space = (gap > 0 ? gap : 0) + @_SLACK;
        if (share * size > space)
            share = space / size;
    }}
    return share;
}}

/* Sets an input within its limits, unless the value has overflowed. */
static void @_move(float *input, float value, float low, float high)
{{
    if (@_finite(value))
        *input = @_between(value, low, high);
}}
"""

_SWEEP = """
/* Projects the inputs onto the sum of the broken rows, each weighted by its excess. An input at a limit stays there. */
static void @_sweep(float *v, const float *low, const float *high)
{{
    float *u = v + {n_read};
    float direction[{n_inputs}] = {{0}}, squares = 0, descent = 0;
    for (uint32_t r = 0; r < {n_rows}u; ++r) {{
        const float sum = @_row_sum(r, v, {width}u);
        const float beyond = sum - @_between(sum, @_LOW(r), @_HIGH(r));
        int has_input = 0;
        for (uint32_t j = 0; j < {n_inputs}u && beyond != 0; ++j) {{
            direction[j] += beyond * @_ROW(r, {n_read}u + j);
            has_input |= @_ROW(r, {n_read}u + j) != 0;
        }}
        if (has_input)
            squares += beyond * beyond;
    }}
    for (uint32_t j = 0; j < {n_inputs}u; ++j) {{
        const float slope = direction[j];
        const int is_stuck = slope > 0 ? u[j] <= low[j] : u[j] >= high[j];
        direction[j] = is_stuck ? 0 : slope * @_READ(@_shield_weights, j);
        descent += direction[j] * slope;
    }}
    for (uint32_t j = 0; j < {n_inputs}u && descent > 0; ++j)
        @_move(u + j, u[j] - squares / descent * direction[j], low[j], high[j]);
}}
"""

_TURN = """
/* Clips v[i] by the rows in which it is the last term. If they conflict it goes between their two demands. */
static void @_clip_in_turn(float *v, uint32_t i, float low, float high)
{{
    float least = -3.40282347e+38f, most = 3.40282347e+38f;
    for (uint32_t r = 0; r < {n_rows}u; ++r) {{
        const float slope = @_ROW(r, i);
        int is_last = slope != 0;
        for (uint32_t later = i + 1; later < {width}u; ++later)
            is_last &= @_ROW(r, later) == 0;
        if (is_last) {{
            const float rest = @_row_sum(r, v, i);
            const float from = ((slope > 0 ? @_LOW(r) : @_HIGH(r)) - rest) / slope;
            const float to = ((slope > 0 ? @_HIGH(r) : @_LOW(r)) - rest) / slope;
            least = from > least ? from : least;
            most = to < most ? to : most;
        }}
    }}
    @_move(v + i, least <= most ? @_between(v[i], least, most) : @_between(v[i], most, least), low, high);
}}
"""

_SHIELD = """
/* Corrects u within its limits. Returns whether it then keeps all rows. */
static int @_shield(const float *x, float *u, const float *low, const float *high)
{{
    float start[{width}], v[{width}];
{gather}
    memcpy(start + {n_read}, u, {n_inputs} * sizeof *u);
    if (@_keeps_rows(start, 0))
        return 1;
    memcpy(v, start, sizeof v);{sweep_loop}{turn_loop}
    int is_kept = @_keeps_rows(v, @_SLACK);
    if (!is_kept) {{
        const float share = @_harmless_share(start, v);
        for (uint32_t j = 0; j < {n_inputs}u; ++j) {{
            const float change = v[{n_read}u + j] - u[j];
            v[{n_read}u + j] = u[j];
            @_move(v + {n_read}u + j, u[j] + share * change, low[j], high[j]);
        }}
        is_kept = @_keeps_rows(v, @_SLACK);
    }}
    memcpy(u, v + {n_read}, {n_inputs} * sizeof *u);
    return is_kept;
}}

"""

_SWEEP_LOOP = """
    for (uint32_t k = 0; k < {sweeps}u; ++k)
        @_sweep(v, low, high);"""

_TURN_LOOP = """
    for (uint32_t j = 0; j < {n_inputs}u; ++j)
        @_clip_in_turn(v, {n_read}u + j, low[j], high[j]);"""

# Within @_predict, once `value` is within its limits.
_CALL = """
    if (status != 1) {{
        float low[{n_inputs}], high[{n_inputs}];
        for (uint32_t j = 0; j < {n_inputs}u; ++j) {{
            low[j] = @_READ(@_u_bounds, j);
            high[j] = @_READ(@_u_bounds, {n_inputs}u + j);{rates}
        }}
        if (!@_shield(x, value, low, high) && status == 0)
            status = 4;
    }}"""

_RATE_LIMITS = """
            const float least = @_between(x[{previous} + j] + @_READ(@_du_bounds, j), low[j], high[j]);
            high[j] = @_between(x[{previous} + j] + @_READ(@_du_bounds, {n_inputs}u + j), low[j], high[j]);
            low[j] = least;"""

COMMENT = """\
 * Its shield corrects u so that the plant keeps its bounds, also after an overflow. In place of 0 or 3 it returns
 *            4 if the state is outside the shield's set: u then breaks none of the shield's rows further than without.
"""


def functions(shield: Shield) -> str:
    """They end with `@_shield`."""
    sizes = {
        "n_read": len(shield.states),
        "n_inputs": len(shield.weights),
        "n_rows": len(shield.rows),
        "width": shield.rows.shape[1],
        "sweeps": shield.sweeps,
        "slack": shield.slack,
    }
    text = _ROWS
    sweep_loop = ""
    turn_loop = ""
    if shield.sweeps:
        text += _SWEEP
        sweep_loop = _SWEEP_LOOP.format(**sizes)
    if shield.in_turn:
        text += _TURN
        turn_loop = _TURN_LOOP.format(**sizes)
    gather = "\n".join(f"    start[{i}] = x[{state}];" for i, state in enumerate(shield.states))
    return (text + _SHIELD).format(**sizes, gather=gather, sweep_loop=sweep_loop, turn_loop=turn_loop)


def call(shield: Shield, previous_input: int | None) -> str:
    n_inputs = len(shield.weights)
    rates = "" if previous_input is None else _RATE_LIMITS.format(n_inputs=n_inputs, previous=previous_input)
    return _CALL.format(n_inputs=n_inputs, rates=rates)


def stack_floats(shield: Shield) -> int:
    """The arrays start and v, and low, high and direction."""
    return 2 * shield.rows.shape[1] + 3 * len(shield.weights)
