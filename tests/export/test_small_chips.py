"""The C on chips with a 16-bit int and little memory: it agrees with Python on a simulated AVR, or does not compile."""

import json
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_cases import linear_controller
from mpc_cases import states_for
from numpy.testing import assert_allclose
from oracle import STRICT_C, frozen_trees, rows_for
from raddt_integrations.mpc import PiecewiseAffineController

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import to_c

NEEDS_AVR = pytest.mark.skipif(
    not all(map(shutil.which, ["avr-gcc", "avr-g++", "simavr"])), reason="needs gcc-avr, avr-libc and simavr"
)
CONTROLLER = Path(__file__).parents[1] / "samples/controller_v1.json"
UNO = "atmega328p"  # 32 kB of flash and 2 kB of RAM
MEGA = "atmega2560"  # 256 kB of flash, most of it beyond near reads
C = ["avr-gcc", "-xc", "-std=c99"]
ARDUINO = ["avr-g++", "-xc++", "-std=gnu++11", "-flto", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]

# Sends, for each row, the status and the bits of y to the serial port, which simavr prints.
MAIN = """
#include <avr/interrupt.h>
#include <avr/sleep.h>

static const uint32_t rows[] PROGMEM = {{{rows}}};

static void send(char character)
{{
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = (uint8_t)character;
}}

static void report(uint32_t word)
{{
    send('=');
    for (int shift = 28; shift >= 0; shift -= 4)
        send("0123456789abcdef"[word >> shift & 15]);
    send('\\n');
}}

int main(void)
{{
    float x[{n_in}], y[{n_out}];
    UCSR0B = 1 << TXEN0;
    for (size_t first = 0; first < sizeof rows / sizeof *rows; first += {n_in}) {{
        memcpy_P(x, rows + first, sizeof x);
        report((uint32_t)m_predict(x, y));
        for (int k = 0; k < {n_out}; ++k) {{
            uint32_t bits;
            memcpy(&bits, y + k, sizeof bits);
            report(bits);
        }}
    }}
#ifdef m_SELF_TEST
    report((uint32_t)m_self_test());
#endif
    cli();
    sleep_mode(); /* ends the simulation */
}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chips")


def full_tree(depth, n_features, n_values=1, **parts):
    draw = np.random.default_rng(0).normal
    n_leaves = 2**depth
    splits = draw(size=(n_leaves - 1, n_features)), draw(size=n_leaves - 1)
    leaves = draw(size=(n_leaves, n_values)), draw(size=(n_leaves, n_values, n_features))
    return FrozenTree.from_arrays(*splits, *leaves, **parts)


def tree_source(tree, **options):
    return to_c(tree, "m", check_precision=False, **options)


def simulate(folder, source, x, n_out, chip, compiler):
    """The statuses, the outputs, and what the self-test returned, if there is one."""
    rows = ", ".join(f"{bits:#x}u" for bits in np.float32(x).view(np.uint32).ravel())
    program = source + MAIN.format(rows=rows, n_in=x.shape[1], n_out=n_out)
    command = [*compiler, *STRICT_C, "-Os", f"-mmcu={chip}", "-", "-o", folder / "m.elf", "-lm"]
    subprocess.run(command, input=program, text=True, check=True)
    done = subprocess.run(["simavr", "-m", chip, folder / "m.elf"], capture_output=True, text=True, timeout=60)
    words = np.uint32([int(word, 16) for word in re.findall("=([0-9a-f]{8})", done.stdout + done.stderr)])
    answers, rest = np.split(words, [len(x) * (1 + n_out)])
    answers = answers.reshape(len(x), 1 + n_out)
    return answers[:, 0].tolist(), answers[:, 1:].view(np.float32), rest.tolist()


def assert_agrees(folder, tree, chip, compiler):
    x = rows_for(tree, 12)
    x[:2, -1] = np.nan, -np.inf
    status, y, _ = simulate(folder, tree_source(tree), x, tree.n_outputs, chip, compiler)
    assert status == [1] * 2 + [0] * 10
    assert_allclose(y[2:], tree.predict(x[2:]), atol=1e-5)


def errors(source, *command):
    done = subprocess.run([*command, "-fsyntax-only", "-xc", "-"], input=source, text=True, capture_output=True)
    assert done.returncode != 0
    return done.stderr


@NEEDS_AVR
@settings(max_examples=12)
@given(frozen_trees(), st.sampled_from([UNO, MEGA]), st.sampled_from([C, ARDUINO]))
def test_any_tree_agrees_with_python(folder, tree, chip, compiler):
    assert_agrees(folder, tree, chip, compiler)


@NEEDS_AVR
@pytest.mark.parametrize("compiler", [C, ARDUINO])
def test_tables_larger_than_the_ram(folder, compiler):
    assert_agrees(folder, full_tree(8, 4), UNO, compiler)


@NEEDS_AVR
@pytest.mark.parametrize("compiler", [C, ARDUINO])
def test_tables_beyond_64_kb_leave_the_near_flash_to_the_program(folder, compiler):
    tree = full_tree(10, 7)
    bounds = np.stack([tree.leaf_bias - 1, tree.leaf_bias + 1])
    assert_agrees(folder, tree.replace(leaf_bounds=bounds), MEGA, compiler)


@NEEDS_AVR
@pytest.mark.parametrize(("chip", "compiler"), [(UNO, C), (UNO, ARDUINO), (MEGA, ARDUINO)])
def test_a_controller_agrees_with_python_and_passes_its_self_test(folder, chip, compiler):
    controller = PiecewiseAffineController.load(CONTROLLER)
    x = np.random.default_rng(0).uniform(*controller.domain, (20, 4))
    x[10:] *= 0.02  # within the guard
    x[:2, 0] = np.nan, 100
    status, u, failures = simulate(folder, controller.to_c("m"), x, 1, chip, [*compiler, "-Dm_SELF_TEST"])
    assert status == [1, 3] + [0] * 18
    assert_allclose(u[1:], controller(x[1:]), atol=1e-5)
    assert failures == [0]


@NEEDS_AVR
@pytest.mark.parametrize(("chip", "compiler"), [(UNO, C), (MEGA, ARDUINO)])
def test_a_loop_with_an_estimator_and_a_target_passes_its_self_test(folder, chip, compiler):
    source = linear_controller("cstr").to_c("m")
    assert "m_estimator_sensors_index" in source  # so packed tables are read too
    *_, failures = simulate(folder, source, np.zeros((1, 9)), 2, chip, [*compiler, "-Dm_SELF_TEST"])
    assert failures == [0]


@NEEDS_AVR
@pytest.mark.parametrize(("chip", "compiler"), [(UNO, C), (MEGA, ARDUINO)])
def test_integers_are_exact_to_the_bit(folder, chip, compiler):
    trees = {
        "clipped": full_tree(
            3, 9, 2, input_clip=[[-1] * 9, [np.inf] * 9], leaf_bounds=np.ones((8, 2)) * [[[-3]], [[2]]]
        ),
        "squashed": full_tree(2, 3, output_map=OutputMap("tanh", [-2], [5])),
        "masked": full_tree(2, 3, 4, output_map=OutputMap("argmax", groups=[4], offsets=[-2]), masked=True),
    }
    sources = {name: to_c(tree, name, dtype="int16", x=rows_for(tree)) for name, tree in trees.items()}
    for name, law in {
        "guarded": PiecewiseAffineController.load(CONTROLLER),
        "slow": linear_controller("rate limits"),
    }.items():
        sources[name] = law.to_c(name, dtype="int16", x=states_for(law, 200))
    failures = " + ".join(f"{name}_self_test()" for name in sources)
    source = "".join(sources.values()) + "#include <string.h>\n"
    source += f"int m_predict(const float *x, float *y) {{ *y = *x; return {failures}; }}"
    options = [f"-D{name}_SELF_TEST" for name in sources]
    status, *_ = simulate(folder, source, np.zeros((1, 1)), 1, chip, [*compiler, *options])
    assert status == [0]


@NEEDS_AVR
def test_no_table_of_a_controller_is_in_ram(folder):
    source = PiecewiseAffineController.load(CONTROLLER).to_c("m") + linear_controller("cstr").to_c("reactor")
    command = [*C, f"-mmcu={UNO}", "-Os", "-Dm_SELF_TEST", "-S", "-", "-o", "-"]
    sections = re.findall(r"\.section\s+\.(\w+)", subprocess.check_output(command, input=source, text=True))
    assert set(sections) == {"progmem"}


@NEEDS_AVR
@pytest.mark.parametrize(
    ("tree", "dtype", "chip", "message"),
    [
        (full_tree(1, 2), "double", UNO, "double must be IEEE 754's 64-bit type"),
        (full_tree(1, 2), "float", "avr6", "-mmcu must name a chip"),
        (full_tree(10, 4), "float", UNO, "the tables need 45032 bytes of flash"),
        (full_tree(10, 9), "float", MEGA, "the table m_leaf_weight has 36864 bytes"),
        (full_tree(1, 1, 250), "float", UNO, "bytes of RAM"),
        (full_tree(1, 250, input_clip=[[-1] * 250, [1] * 250]), "float", UNO, "bytes of RAM"),
    ],
)
def test_a_tree_that_cannot_work_does_not_compile(tree, dtype, chip, message):
    assert message in errors(tree_source(tree, dtype=dtype), "avr-gcc", f"-mmcu={chip}")


@NEEDS_AVR
def test_a_controller_that_cannot_work_does_not_compile(tmp_path):
    document = json.loads(CONTROLLER.read_text())
    document["guard_shape"] *= 2800
    (tmp_path / "large.json").write_text(json.dumps(document))
    large = PiecewiseAffineController.load(tmp_path / "large.json")
    assert f"m: the tables need {large.nbytes} bytes of flash" in errors(large.to_c("m"), "avr-gcc", f"-mmcu={UNO}")
    assert re.search("m_guard_shape.* too large", errors(large.to_c("m"), "avr-gcc", f"-mmcu={MEGA}"))
    source = PiecewiseAffineController.load(CONTROLLER).to_c("m")
    assert "m: x, u and the stack need" in errors(source, "avr-gcc", "-mmcu=attiny25")


def test_a_float_of_another_size_does_not_compile():
    assert "float_must_have_32_bits" in errors(tree_source(full_tree(1, 2)), "gcc", "-Dfloat=double")


def test_a_chip_may_lack_uint8_t():
    lacking = "#include <stdint.h>\n#include <string.h>\n#pragma GCC poison uint8_t int8_t\n"
    source = lacking + PiecewiseAffineController.load(CONTROLLER).to_c("m")
    command = ["gcc", *STRICT_C, "-Dm_SELF_TEST", "-fsyntax-only", "-xc", "-"]
    assert subprocess.run(command, input=source, text=True).returncode == 0


def test_a_controller_leaves_the_warning_filters_alone():
    controller = PiecewiseAffineController.load(CONTROLLER)
    controller.to_c("m")  # whatever it imports is imported
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("shown once, unless the filters are touched", stacklevel=1)
            controller.to_c("m")
    assert len(shown) == 1
