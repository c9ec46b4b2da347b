/*# The tests whose cases c_self_test.py draws. #*/
//% import "parts.c" as parts with context
#ifdef NAME_SELF_TEST
#if !NAME_tree0_HAS_FLASH(${test_flash_bytes})
#error "NAME: with the self-test the tables need ${test_flash_bytes} bytes of flash, more than this chip has."
#endif

/* The law: from a state to the input and the status. */
//% call parts.self_test("test", law_test)
result[${n_inputs}] = (float)NAME_predict(given, result);
//% endcall

/* The loop: from x0, u0, y, reference and measured to the augmented state and the input after ${n_steps} steps. */
//% call parts.self_test("loop_test", loop_test)
NAME_loop loop;
float *const y = given + ${n_plant + n_inputs};
float *const failing = y + k % ${n_sensors}u; /* in most cases it is missing for one step */
const float reading = *failing;
wrong |= NAME_init_at(&loop, given, given + ${n_plant}) != 0;
for (uint32_t step = 0; step < ${n_steps}u; ++step) {
    const int has_gap = step == k % ${n_steps + 1}u;
    *failing = reading;
    if (has_gap)
        memcpy(failing, &not_a_number, sizeof not_a_number);
    const int status = NAME_step(&loop, y, y + ${n_sensors}, y + ${n_sensors + n_references}, result + ${n_states});
    wrong |= (status == 1) != has_gap;
}
memcpy(result, loop.state, sizeof loop.state);
//% endcall

int NAME_self_test(void)
{
    return NAME_test_failures() + NAME_loop_test_failures();
}
#endif
