"""The C runs on an emulated Cortex-M0+, which has no floating point, no division and no unaligned reads.

Zig first builds its runtime for each chip, which takes seconds. So the Cortex-M4 is left to benchmarks/cortex_m.py.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import rows_for
from raddt_integrations.mpc import PiecewiseAffineController

from raddt_layer import FrozenTree
from raddt_layer.export import to_c

pytest.importorskip("unicorn")
pytest.importorskip("ziglang")

from cortex import Program, self_test_failures

SAMPLES = Path(__file__).parents[1] / "samples"
CHIP = "Cortex-M0+"


def test_a_tree_agrees_with_python():
    tree = FrozenTree.load(SAMPLES / "tree_v1.json")
    program = Program(to_c(tree, "m", check_precision=False), "m_predict", CHIP)
    x = rows_for(tree, 12)
    x[:2, -1] = np.nan, -np.inf
    calls = [program.predict(row, tree.n_outputs) for row in x]
    assert [call.status for call in calls] == [1] * 2 + [0] * 10
    assert_allclose([call.outputs for call in calls[2:]], tree.predict(x[2:]), atol=1e-5)


def test_a_tree_on_raw_columns_passes_its_self_test():
    tree = FrozenTree.load(SAMPLES / "tree_v3.json")
    assert self_test_failures(to_c(tree, "m", check_precision=False), CHIP) == 0


def test_a_controller_passes_its_self_test_and_fails_a_wrong_one():
    source = PiecewiseAffineController.load(SAMPLES / "controller_v1.json").to_c("m")
    assert self_test_failures(source, CHIP) == 0
    assert self_test_failures(source.replace("m_READ(float, m_test_low,", "1 + m_READ(float, m_test_high,"), CHIP) > 0


def test_a_tree_in_integers_passes_its_self_test():
    tree = FrozenTree.load(SAMPLES / "tree_v1.json")
    assert self_test_failures(to_c(tree, "m", dtype="int16", x=rows_for(tree)), CHIP) == 0


def test_the_emulator_refuses_an_instruction_of_a_larger_chip():
    divide = 'int f(void) { __asm__(".short 0xfb90, 0xf0f1"); return 0; }'  # sdiv r0, r0, r1
    with pytest.raises(Exception, match="UC_ERR"):
        Program(divide, "f", CHIP).run()
