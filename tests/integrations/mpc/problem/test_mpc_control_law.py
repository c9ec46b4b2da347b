"""`ControlLaw`: absolute units, references, batches, dear solves, and what it refuses."""

import math
import pickle

import casadi
import numpy as np
import pytest
from law_cases import OVEN, Counted, cost, law, oven, step
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.mpc import ControlLaw, LinearMPC, distill_mpc
from raddt_integrations.mpc.problem.formulation import formulation_of

X = np.array([[340.0, 355.0], [358.0, 345.0], [331.0, 360.0]])  # temperature and setpoint
U = np.array([[310.0], [390.0], [350.0]])
STATES, REFERENCES = X[:, :1], X[:, 1:]


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_functions_get_absolute_units_and_all_else_deviations(vectorized):
    problem = oven(x_op=350, u_op=340, vectorized=vectorized, log=(STATES, REFERENCES, U[:, 0]))
    formulation = formulation_of(problem)
    x, u = X - [350, 0], U - 340
    assert problem.state_names == ("temperature", "setpoint")
    assert_allclose(problem.step(x, u), np.column_stack([step(X.T, U.T)[0] - 350, REFERENCES]))
    assert_allclose(problem.step(x[0], u[0]), problem.step(x, u)[0])
    assert_allclose(formulation.stage_cost(x, u), cost(X.T, U.T, REFERENCES.T))
    assert_allclose(formulation.exact_law()(x), law(STATES, REFERENCES) - 340)
    assert_allclose(np.hstack(formulation.log[:2]), np.hstack([x, u]))
    assert_allclose(pickle.loads(pickle.dumps(problem)).start().step(340, 355), 385)


def test_without_a_cost_the_weights_count_from_the_operating_point():
    bounds = {"sample_min": 330, "sample_max": 365, "u_min": 300, "u_max": 400}
    problem = ControlLaw(lambda x: law(x, 350), step, x_op=350, u_op=350, Q=2, R=3, **bounds)
    formulation = formulation_of(problem)
    assert_allclose(formulation.stage_cost(np.array([[1.0]]), np.array([[2.0]])), 14)
    assert_allclose(formulation.guard(np.random.default_rng(0)).gain, -2)
    with pytest.raises(ValueError, match=r"law must hold the plant at x = \[340.0\], .* give a cost"):
        ControlLaw(lambda x: law(x, 350), step, x_op=340, u_op=350, **bounds)


def test_casadi_functions_serve_as_they_are():
    x, u, r = (casadi.SX.sym(name) for name in "xur")
    functions = {
        "step": casadi.Function("step", [x, u], step(x, u)),
        "cost": casadi.Function("cost", [x, u, r], [cost(x, u, r)]),
    }
    listed = {"step": lambda x, u: [casadi.DM(step(x, u)[0])]}
    expected = formulation_of(oven())
    for changes in functions, listed:
        for vectorized in False, True:
            formulation = formulation_of(oven(vectorized=vectorized, **changes))
            assert_allclose(formulation.step(X, U), expected.step(X, U))
            assert_allclose(formulation.stage_cost(X, U), expected.stage_cost(X, U))


@pytest.mark.parametrize(
    ("exp", "sqrt", "vectorized"),
    [(math.exp, math.sqrt, False), (np.exp, np.sqrt, True), (np.vectorize(math.exp), np.vectorize(math.sqrt), True)],
)
def test_a_row_that_blows_up_harms_no_other(exp, sqrt, vectorized):
    problem = oven(step=lambda x, u: [exp(x[0] / 100) + sqrt(x[0])], vectorized=vectorized)
    after = problem.step([[1e6, 350], [400, 350], [-1, 350], [np.nan, 350]], np.full((4, 1), 300))[:, 0]
    assert np.isfinite(after).tolist() == [False, True, False, False]
    assert after[1] == pytest.approx(math.exp(4) + 20)


def test_solves_are_counted_capped_and_never_repeated():
    counted = Counted(law)
    problem = oven(law=counted)
    in_constructor = len(counted.calls)
    job = formulation_of(problem).with_solves(in_constructor + 2)
    with job.spending(1):
        assert job.solve(X[[0, 0, 1]]).solved.tolist() == [True, True, False]
    assert job.solve(X[::-1]).solved.tolist() == [True, False, True]
    assert job.solves_left == 0
    assert len(set(counted.calls)) == len(counted.calls) == job.solves_made == in_constructor + 2
    assert_array_equal(job.solved.x, counted.calls)
    assert_allclose(job.solved.u, law(*np.hsplit(job.solved.x, 2)))
    assert formulation_of(problem).with_solves(in_constructor + 2).solves_left == 2


def test_a_solver_in_a_closure_is_spread_over_processes():
    u, given = casadi.SX.sym("u"), casadi.SX.sym("given", 2)
    program = {"x": u, "p": given, "f": cost(step(given[:1], u), u, given[1:])}
    solver = casadi.qpsol("mpc", "qrqp", program, {"print_iter": False, "print_header": False, "print_info": False})

    def solve(x, r):
        if x[0] > 1000:
            raise OSError("no licence")
        return solver(p=[*x, *r], lbx=300, ubx=400)["x"]

    formulation = formulation_of(oven(law=solve))
    one, two = (formulation.with_solves(n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_array_equal(one.exact_law()(X), two.exact_law()(X))
    assert one.solves_made == two.solves_made
    with pytest.raises(OSError, match="no licence"):
        two.exact_law()(10 * X)


def test_a_finite_set_takes_the_place_of_the_bounds():
    problem = oven(law=lambda x, r: 300 + 100 * (x < r) + 1e-7, u_min=None, u_max=None, u_values=[300, 400])
    assert formulation_of(problem).exact_law()(X).tolist() == [[400], [300], [400]]
    assert problem.start().step(340, 355).tolist() == [400]


def test_a_control_law_of_an_earlier_release_opens():
    problem = ControlLaw(np.negative, np.add, sample_min=-1, sample_max=1, u_min=-2, u_max=2)
    stored = ControlLaw.__new__(ControlLaw)
    stored.__setstate__({name: vars(problem)[name] for name in ("_law", "_step", "_model", "input_names")})
    assert stored.start().step(0.5).tolist() == [-0.5]
    assert stored.step([0.5], [1]).tolist() == [1.5]


NO_BOUNDS = {"u_min": None, "u_max": None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"law": None, "cost": None}, "one of law, log and cost must be given"),
        ({"cost": None}, r"reference_min and reference_max need a cost, .* cost\(x, u, r\)"),
        ({"Q": 1}, "leave Q and R out"),
        ({"reference_max": None}, "reference_min and reference_max must be given and finite"),
        ({"reference_names": ["temperature"]}, "reference_names must differ from state_names"),
        (NO_BOUNDS, "u_min and u_max must be given"),
        ({"u_values": [300, 400]}, "leave the bounds out"),
        (NO_BOUNDS | {"u_values": [300, 300]}, "u_values must have two or more different rows"),
        (NO_BOUNDS | {"u_values": [300, 400]}, "law must return a row of u_values"),
        ({"law": lambda x, r: [1, 2]}, "law must return 1 numbers"),
        ({"step": lambda x, u: [x[0], u[0]], "vectorized": False}, "step must return 1 numbers"),
        ({"step": lambda x, u: [x[0], u[0]]}, r"step must return the shape \(501,\) .* lengths \[501, 501\]"),
        ({"step": lambda x, u: np.log(360 - x)}, r"step must return finite numbers in the sample box, got \[nan\]"),
        ({"step": lambda x, u: x - x.mean()}, "step must treat each state by itself"),
        ({"cost": lambda x, u, r: np.sqrt(x - r)}, r"cost must return finite numbers .* r = \["),
        ({"cost": lambda x, u, r: np.sum(x)}, r"cost must return the shape \(501,\) .* got the shape \(\)"),
        ({"cost": lambda x, u, r: [x[0], u[0]], "vectorized": False}, "cost must return one number"),
        ({"log": (STATES, U)}, r"log must be the tuple \(states, references, inputs\), got 2 parts"),
        ({"log": (X, REFERENCES, U)}, r"log's states must have shape \(rows, 1\)"),
        ({"log": (STATES, REFERENCES, U[:2])}, "equal lengths.* 'inputs': 2"),
        ({"log": (STATES, REFERENCES, U * np.nan)}, "log's inputs must be finite"),
        (
            {"log": (STATES, REFERENCES, U + 20)},
            "log's inputs must lie within their bounds.* 410 for 'jacket' in row 1",
        ),
        ({"x_max": 365, "log": (STATES + 273, REFERENCES, U)}, "604 to 631 for 'temperature', all outside"),
        ({"log": (STATES, REFERENCES + 20, U)}, "log's references must lie within their bounds"),
        (NO_BOUNDS | {"u_values": [300, 400], "log": (STATES, REFERENCES, U)}, "log's inputs must be rows of u_values"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        oven(**changes)


def test_an_error_of_a_function_says_how_it_was_called():
    with pytest.raises(TypeError) as error:
        oven(step=lambda x, u: [math.sqrt(x[0])])
    assert "step(x, u) on arrays (entries, 501), since vectorized is True" in error.value.__notes__[0]
    with pytest.raises(TypeError) as error:
        oven(law=lambda x: 350)
    assert "law(x, r) for one state" in error.value.__notes__[0]


def test_a_log_may_pass_a_state_bound_at_times():
    problem = oven(x_max=365, log=(STATES + 20, REFERENCES, U))
    assert_allclose(formulation_of(problem).log.x[:, :1], STATES + 20)


def test_a_law_that_always_fails_is_named():
    with pytest.raises(ValueError, match="law fails and returns None or NaN"):
        distill_mpc(oven(law=lambda x, r: None), seed=0, effort=0.01)


def test_solves_that_make_no_sense_are_refused():
    for problem, options, message in (
        (oven(), {"max_solves": 10}, "max_solves must be at least 48"),
        (oven(), {"max_solves": 1e3 + 0.5}, "max_solves must be an integer"),
        (oven(), {"n_jobs": 0}, "n_jobs"),
        (LinearMPC(1, 1, 1, 1, 2, x_min=-1, x_max=1), {"max_solves": 1000}, "max_solves must be None for a LinearMPC"),
    ):
        with pytest.raises(ValueError, match=message):
            distill_mpc(problem, **options)
    with pytest.raises(ValueError, match="law is None"):
        ControlLaw(**OVEN | {"law": None}).start()
