"""Both ways to close a loop are scored as a literal loop over one run would score them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.mpc import LinearMPC
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.runs import ClosedLoop, Simulation
from raddt_integrations.mpc.verify.scenarios import Events, WholeLoop
from raddt_integrations.mpc.verify.true_plant import true_plant

X_OP, U_OP = 50, 10
FORMULATION = formulation_of(LinearMPC(1, 1, 2, 3, 2, x_op=X_OP, u_op=U_OP, x_min=X_OP - 1, x_max=X_OP + 1))
STARTS = np.array([[0.9], [-0.2], [0.5], [-0.8]])
STEPS = 30


def law(x):
    """From the four starts it runs away, rests beside the equilibrium, cycles, and passes a bound before it cycles."""
    return np.select([x > 0.8, x > 0.3, x > -0.3, x > -0.6, x > -1], [2 * x, -x, 0.1, -x, -1.1], 0.4) - x


def state_feedback():
    return ClosedLoop(FORMULATION, law, STARTS, guard=None)


def whole_loop():
    nothing = np.zeros((1, len(STARTS), 0))
    events = Events(X_OP + STARTS, U_OP + 0 * STARTS, nothing, nothing, nothing, noise=0 * STARTS[None])
    return WholeLoop(FORMULATION, law, events.as_cases(), true_plant(FORMULATION), pace=10)


@pytest.mark.parametrize("closed_loop", [state_feedback, whole_loop])
def test_scores(closed_loop):
    runs = Simulation(closed_loop(), record=True).advance(STEPS - 3).advance(3).result()
    assert runs.diverged.tolist() == [True, False, False, False]
    assert runs.unsettled.tolist() == [False, True, True, True]
    assert runs.at_rest[1:].tolist() == [True, False, False]
    assert runs.violated.tolist() == [True, False, False, True]
    assert runs.cost[0] == np.inf
    assert len(runs.path(0)) == 7  # it doubles until it is at 100 times its usual size

    for run in 1, 2, 3:
        x = [STARTS[run]]
        for _ in range(STEPS):
            x.append(x[-1] + law(x[-1]))
        x = np.ravel(x)
        assert_allclose(runs.path(run), np.column_stack([x[:-1], np.diff(x)]), atol=1e-9)
        assert_allclose(runs.cost[run], np.sum(2 * x[:-1] ** 2 + 3 * np.diff(x) ** 2))
        assert_allclose(runs.peaks[run], [-1 - x[1:].min(), x[1:].max() - 1])
        assert_allclose(runs.offset[run], np.abs(x[-10:]).max() / 2)
