"""A controller's law in 16-bit integers."""

import re
from pathlib import Path

import numpy as np
import pytest
from integer_c import IntegerC
from loop_cases import linear_controller
from mpc_cases import states_for
from numpy.testing import assert_array_equal
from raddt_integrations.mpc import PiecewiseAffineController
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.controller.integer_code import IntegerLaw
from test_mpc_laws import OPTIONS, made

SAMPLES = Path(__file__).parents[3] / "samples"
CONTROLLERS = {name: lambda options=options: made(**options) for name, options in OPTIONS.items()}
CONTROLLERS["guard"] = lambda: PiecewiseAffineController.load(SAMPLES / "controller_v1.json")
CONTROLLERS["rate limits"] = lambda: linear_controller("rate limits")


@pytest.mark.parametrize("name", CONTROLLERS)
def test_the_c_is_near_the_law_and_keeps_its_limits_for_any_input(name):
    controller = CONTROLLERS[name]()
    safeguards = law_of(controller).safeguards
    x = states_for(controller, 500)
    if name == "guard":
        x[:200] *= np.geomspace(1e-3, 1, 200)[:, None]
        assert 20 < safeguards.guard.holds(x).sum() < 200
    c = IntegerC(controller.to_c, controller.to_c_header, x)
    beyond = controller.domain[1] + 0.1 * np.ptp(controller.domain, axis=0)
    wild = np.random.default_rng(0).integers(-32768, 32768, (300, x.shape[1]))
    counts = np.vstack([c.counts(x), c.counts(beyond), wild, np.full((2, x.shape[1]), [[-32768], [32767]])])
    y, status = c.run_sanitized(counts)
    for got, wanted in zip((y, status), IntegerLaw(law_of(controller), x)(counts), strict=True):
        assert_array_equal(got, wanted)
    assert status[: len(x) + 1].tolist() == [0] * len(x) + [3]
    assert status[-2:].tolist() == [1, 1]

    u, wanted = c.values(y), controller(x)
    assert np.mean(np.abs(u[: len(x)] - wanted) > 0.01 * wanted.std(axis=0)) < 0.01
    if safeguards.u_values is None:
        assert_array_equal(u.clip(*safeguards.u_bounds), u)
    if safeguards.du_bounds is not None:
        previous = slice(safeguards.previous_input, safeguards.previous_input + u.shape[1])
        change = (u - c.values(counts[:, previous]))[: len(x)]
        assert_array_equal(change.clip(*safeguards.du_bounds), change)


def test_what_integers_cannot_do_is_refused_with_the_reason():
    shielded = PiecewiseAffineController.load(SAMPLES / "controller_v2.json")
    plain = CONTROLLERS["several inputs"]()
    far = states_for(plain, 200)
    far[0, 1] = 1e7
    for controller, options, message in [
        (shielded, {"x": states_for(shielded, 5)}, "with a shield"),
        (linear_controller("unknown load"), {"x": np.zeros(4)}, "with an estimator"),
        (plain, {}, "needs x"),
        (plain, {"x": np.zeros(7)}, "x must be numbers of shape"),
        (plain, {"x": far}, f"too coarse for the feature '{plain.state_names[1]}'"),
        (plain, {"dtype": "double"}, "dtype must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            controller.to_c("m", **{"dtype": "int16"} | options)


def test_the_check_of_the_flash_counts_the_integer_tables():
    controller = CONTROLLERS["guard"]()
    x = states_for(controller, 500)
    stated = re.search(r"Tables: (\d+) bytes", controller.to_c_header("m", dtype="int16", x=x))[1]
    assert int(stated) < controller.nbytes
    assert f"#if !m_tree0_HAS_FLASH({stated})" in controller.to_c("m", dtype="int16", x=x)
