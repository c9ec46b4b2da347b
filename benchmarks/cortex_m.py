"""Exported C on an emulated Cortex-M0+ and M4: its self-tests, its agreement with Python, and the cost of a call."""

import sys
from functools import partial

import numpy as np
from common import ROOT, markdown, parser, publish, use_one_thread
from raddt_integrations.mpc import PiecewiseAffineController

from raddt_layer import FrozenTree
from raddt_layer.export import to_c, to_c_header

sys.path.append(str(ROOT / "tests"))
from cortex import CHIPS, Program, self_test_failures
from integer_c import IntegerC

SAMPLES = ROOT / "tests/samples"
N_ROWS = 40
N_SCALING_ROWS = 2000
FEATURES = 8
DEPTH = 6
FIRST_STEP = """
int first_step(const float *x, float *u)
{
    m_loop loop;
    m_init(&loop);
    return m_step(&loop, x, x + 3, 0, u);
}
"""
# The reactor's three measurements and two setpoints.
REACTOR_SIGNALS = np.array([0.8778, 324.5, 0.659, 0.8778, 0.659])
REACTOR_RANGES = np.array([0.01, 2, 0.05, 0.01, 0.05])


def random_tree(rng, linear):
    n_leaves = 2**DEPTH
    splits = rng.normal(size=(n_leaves - 1, FEATURES)), rng.normal(size=n_leaves - 1)
    slopes = rng.normal(size=(n_leaves, 1, FEATURES)) if linear else None
    return FrozenTree.from_arrays(*splits, rng.normal(size=(n_leaves, 1)), slopes)


def integer_case(label, c, x):
    """The chip must give the very counts that this computer does."""
    counts = c.counts(x)
    return f"{label}, int16", c.source, "m_predict", counts, c.run_sanitized(counts)[0]


def cases():
    """For each model: its label, its C, the function to call, some rows, and the outputs that it must give."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N_ROWS, FEATURES))
    scaling = np.random.default_rng(1)
    for leaves in ("constant", "linear"):
        tree = random_tree(rng, leaves == "linear")
        yield f"tree, {leaves} leaves", to_c(tree, "m", x=x), "m_predict", x, tree.predict(x)
        c = IntegerC(partial(to_c, tree), partial(to_c_header, tree), scaling.normal(size=(N_SCALING_ROWS, FEATURES)))
        yield integer_case(f"tree, {leaves} leaves", c, x)
    controller = PiecewiseAffineController.load(SAMPLES / "controller_v1.json")
    states = rng.uniform(*controller.domain, (N_ROWS, len(controller.domain[0])))
    yield "controller, the law alone", controller.to_c("m"), "m_predict", states, controller(states)
    visited = scaling.uniform(*controller.domain, (N_SCALING_ROWS, states.shape[1]))
    yield integer_case("controller, the law alone", IntegerC(controller.to_c, controller.to_c_header, visited), states)

    reactor = PiecewiseAffineController.load(SAMPLES / "controller_v2.json")
    signals = np.float32(REACTOR_SIGNALS + REACTOR_RANGES * rng.uniform(-1, 1, (N_ROWS, len(REACTOR_SIGNALS))))
    moves = np.array([reactor.start().step(row[:3], row[3:]) for row in signals])
    yield "controller, the whole loop", reactor.to_c("m") + FIRST_STEP, "first_step", signals, moves


def check_self_tests(chip):
    sources = {path.name: PiecewiseAffineController.load(path).to_c("m") for path in SAMPLES.glob("controller_v?.json")}
    sources["tree_v3.json"] = to_c(FrozenTree.load(SAMPLES / "tree_v3.json"), "m", check_precision=False)
    for name, source in sources.items():
        if failures := self_test_failures(source, chip):
            raise SystemExit(f"{name} fails {failures} cases of its self-test on the {chip}")
    print(f"On the {chip} these pass their self-tests: {', '.join(sorted(sources))}")


def cost_row(chip, label, source, function, x, expected):
    program = Program(source, function, chip)
    dtype = np.int16 if x.dtype == np.int16 else np.float32
    calls = [program.predict(row, expected.shape[1], dtype) for row in x]
    np.testing.assert_allclose([call.outputs for call in calls], expected, rtol=1e-5, atol=1e-5)
    instructions = [call.instructions for call in calls]
    stack = max(call.stack_bytes for call in calls)
    return [label, chip, *(f"{n:,.0f}" for n in (np.mean(instructions), max(instructions), program.flash_bytes, stack))]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    for chip in CHIPS:
        check_self_tests(chip)
    header = ["model", "chip", "instructions a call, mean", "most", "flash, bytes", "stack, bytes"]
    publish("cortex", markdown(header, [cost_row(chip, *case) for case in cases() for chip in CHIPS]))


if __name__ == "__main__":
    main()
