"""What is claimed for all states: a true claim is proved, and a false one is not."""

import numpy as np
import pytest
from mpc_cases import CASES, TWO_INPUTS, changed, distilled, problem, rough_controller
from raddt_integrations.mpc import LinearMPC, PiecewiseAffineController
from raddt_integrations.mpc.controller.controller import law_of
from raddt_integrations.mpc.controller.safeguards import Safeguards
from raddt_integrations.mpc.problem.formulation import formulation_of
from raddt_integrations.mpc.verify.proofs.branch_and_bound import Cell, Space, search
from raddt_integrations.mpc.verify.proofs.claims import prove
from scipy import optimize

from raddt_layer import FrozenTree


@pytest.mark.parametrize("name", ["bounded", "polytope", "tracking"])
def test_no_sampled_jump_exceeds_the_proved_one(name):
    trees, *around = law_of(rough_controller(name, shield=False))
    rng = np.random.default_rng(0)
    shaken = [tree.replace(leaf_bias=rng.normal(tree.leaf_bias, 0.1)) for tree in trees]  # so that there are jumps
    controller = PiecewiseAffineController(shaken, *around)
    formulation = formulation_of(problem(name))
    claim = prove(controller, formulation)["largest jump"]
    a, b = np.random.default_rng(1).uniform(*controller.domain, (2, 10_000, formulation.n_states))
    at_a, at_b = controller(a), controller(b)
    for _ in range(40):  # each segment is halved toward its larger change
        middle = (a + b) / 2
        at_middle = controller(middle)
        first = (np.abs(at_middle - at_a) > np.abs(at_middle - at_b))[:, :1]
        a, b = np.where(first, a, middle), np.where(first, middle, b)
        at_a, at_b = np.where(first, at_a, at_middle), np.where(first, at_middle, at_b)
    rows = formulation.model.rows
    inside = ((a @ rows.after.T >= rows.bounds[:, 0]) & (a @ rows.after.T <= rows.bounds[:, 1])).all(axis=1)
    jumps = np.abs(at_a - at_b)[inside & problem(name).solve(a).feasible] / formulation.input_range
    assert claim.proved
    assert claim.bound / 20 - 1e-4 < jumps.max() <= claim.bound


@pytest.mark.parametrize("fault", [0, 0.5])
def test_a_tree_of_two_inputs_has_the_claims_of_two_trees(fault):
    """Each leaf is the same gentle law, but for a fault in the second input of one."""
    mpc = LinearMPC(**TWO_INPUTS, u_min=-1, u_max=1, sample_min=-3, sample_max=3, H_x=[[0, 0]], H_u=[[1, 1]], h=[0.7])
    formulation = formulation_of(mpc)
    safeguards = Safeguards.around(formulation.model, None, formulation.model.sample_box)
    bias, slopes = np.array([[0, 0], [0, fault]]), np.tile(-0.1 * np.eye(2), (2, 1, 1))

    def tree(inputs):
        names = {"feature_names": mpc.state_names, "output_names": mpc.input_names[inputs]}
        return FrozenTree.from_arrays([[-1.0, 0]], [0.0], bias[:, inputs], slopes[:, inputs], **names)

    for trees in [tree(slice(2))], [tree(slice(1)), tree(slice(1, 2))]:
        claims = prove(PiecewiseAffineController(trees, safeguards), formulation)
        assert claims["largest jump"].bound == pytest.approx(fault / 2, abs=2e-4)
        assert ("state bounds, for one step" in claims) == (fault == 0)
        assert (claims["state bounds"].state is None) == (fault == 0)


def test_a_thin_fault_is_found_by_the_proof(tmp_path):
    """A slice of width 1e-3 pushes on at full speed. Sampling would hardly meet it."""

    def add_slice(document):
        tree = document["trees"][0]
        shift = [[node + 2 for node in tree[side]] for side in ("left", "right")]
        end = 2 * len(tree["left"]) + 3
        tree |= {"left": [1, end, *shift[0]], "right": [2, end + 1, *shift[1]]}
        tree["split_weight"][:0], tree["split_threshold"][:0] = [[1, 0], [1, 0]], [document["domain"][0][0] + 1e-3, -99]
        tree["leaf_bias"] += [[0], [0.7]]
        tree["leaf_weight"] += [[[0, 0]], [[0, 0]]]

    faulty = changed(distilled("bounded", shield=False).controller, tmp_path, add_slice)
    claims = prove(faulty, formulation_of(problem("bounded")))
    assert not claims["state bounds"].proved
    assert claims["state bounds"].state[0] < faulty.domain[0, 0] + 1.1e-3
    assert claims["largest jump"].bound == pytest.approx(0.7 / 1.7, abs=1e-3)


@pytest.mark.parametrize(
    ("key", "factor", "claim"),
    [
        ("guard_gain", -1, "local stability"),
        ("guard_shape", 0.9, "local stability"),
        ("u_bounds", 1.01, "input bounds"),
    ],
)
def test_a_changed_controller_loses_its_claim(key, factor, claim, tmp_path):
    other = changed(
        distilled("bounded").controller, tmp_path, lambda d: d.update({key: (factor * np.array(d[key])).tolist()})
    )
    assert not prove(other, formulation_of(problem("bounded")))[claim].proved


def test_one_step_is_a_claim_of_its_own():
    claims = distilled("bounded", shield=False).report.claims
    assert claims["state bounds, for one step"].proved
    assert not claims["state bounds"].proved


def test_a_failed_lp_proves_nothing(monkeypatch):
    controller = distilled("bounded", shield=False).controller
    monkeypatch.setattr(optimize, "linprog", lambda *_, **__: optimize.OptimizeResult(status=4))
    claims = prove(controller, formulation_of(problem("bounded")))
    assert [name for name, claim in claims.items() if not claim.proved] == ["state bounds", "largest jump"]


def test_an_offset_on_another_plant_is_not_called_rounding():
    leaky = LinearMPC(**CASES["tracking"] | {"A": [[0.99999, 0.5], [0, 1]]})
    claim = prove(distilled("tracking").controller, formulation_of(leaky))["local stability"]
    assert not claim.proved
    assert "there is an offset" in claim.text


@pytest.mark.parametrize(("budget", "expected", "is_tight"), [(0, 1.0, False), (100, 0.25, True)])
def test_a_search_that_stops_early_still_gives_a_bound(budget, expected, is_tight):
    """The largest v in [-1, 1], over the parts v ≤ -0.5, v ≤ 0.25 and the empty v ≥ 2."""
    objective = np.array([1.0, 0.0])
    parts = [Cell(objective, np.array([row]), None) for row in ([1.0, 0.5], [1.0, -0.25], [-1.0, 2.0])]
    root = Cell(objective, np.zeros((0, 2)), lambda: iter(parts))
    bound, point = search(Space(np.array([[-1.0], [1.0]]), np.zeros((0, 2))), [root], floor=0, budget=budget)
    assert expected <= bound < expected + 1e-5
    assert (point is not None) == is_tight
