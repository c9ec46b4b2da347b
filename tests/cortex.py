"""Building exported C for an Arm Cortex-M with Zig's clang, and running it in the Unicorn emulator.

benchmarks/cortex_m.py uses this too.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import unicorn
import ziglang
from unicorn import arm_const as arm


class Chip(NamedTuple):
    target: str
    cpu: str
    model: int  # Unicorn's. The M0 has the M0+'s instructions.


CHIPS = {
    "Cortex-M0+": Chip("thumb-freestanding-eabi", "cortex_m0plus", arm.UC_CPU_ARM_CORTEX_M0),
    "Cortex-M4": Chip("thumb-freestanding-eabihf", "cortex_m4+vfp4d16sp", arm.UC_CPU_ARM_CORTEX_M4),
}

FLASH_BYTES = 2**20  # from address 0, where nothing may be written
RETURN_ADDRESS = FLASH_BYTES - 2
RAM_START = 0x20000000
RAM_BYTES = 2**14
INPUT_ADDRESS = RAM_START
OUTPUT_ADDRESS = RAM_START + RAM_BYTES // 4
STACK_TOP = RAM_START + RAM_BYTES
THUMB = 1  # set in the address of code
MAX_INSTRUCTIONS = 10**8

# Only the declarations of a C library are needed. Zig's own runtime has the software floats and memcpy.
HEADERS = [Path(ziglang.__file__).parent / "lib/libc/include" / name for name in ("arm-linux-musl", "generic-musl")]


class Call(NamedTuple):
    status: int
    outputs: np.ndarray
    instructions: int
    stack_bytes: int


def link(source, function, chip, options):
    """An ELF file of one function and of what it uses."""
    command = [sys.executable, "-m", "ziglang", "cc", "-target", chip.target, f"-mcpu={chip.cpu}", "-Os", "-fbuiltin"]
    command += [f"-isystem{folder}" for folder in HEADERS]
    command += ["-std=c99", "-ffunction-sections", "-fdata-sections", "-fno-unwind-tables", *options]
    command += ["-Wl,--gc-sections", f"-Wl,-e,{function}", "model.c", "-o", "model.elf"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source, encoding="utf-8")
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "model.elf").read_bytes()


def entry_and_sections(elf):
    """The entry point of a 32-bit ELF file, and the contents of its loaded sections by their addresses."""
    entry, _, table = struct.unpack_from("<III", elf, 24)
    header_bytes, count = struct.unpack_from("<HH", elf, 46)
    writable, loaded = 1, 2
    sections = {}
    for index in range(count):
        _, _, flags, address, offset, size = struct.unpack_from("<6I", elf, table + index * header_bytes)
        if flags & loaded and size:
            assert not flags & writable, "the program needs static RAM"
            sections[address] = elf[offset : offset + size]
    return entry, sections


class Program:
    """One function of a C file, in the flash of an emulated chip."""

    def __init__(self, source, function, chip, *options):
        self.entry, sections = entry_and_sections(link(source, function, CHIPS[chip], options))
        self.flash_bytes = sum(map(len, sections.values()))
        self.cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        self.cpu.ctl_set_cpu_model(CHIPS[chip].model)
        self.cpu.mem_map(0, FLASH_BYTES, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        self.cpu.mem_map(RAM_START, RAM_BYTES, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        for address, contents in sections.items():
            self.cpu.mem_write(address, contents)

    def run(self):
        """Call the function with the addresses of the input and of the output, and return its int."""
        self.cpu.reg_write(arm.UC_ARM_REG_R0, INPUT_ADDRESS)
        self.cpu.reg_write(arm.UC_ARM_REG_R1, OUTPUT_ADDRESS)
        self.cpu.reg_write(arm.UC_ARM_REG_SP, STACK_TOP)
        self.cpu.reg_write(arm.UC_ARM_REG_LR, RETURN_ADDRESS | THUMB)
        self.cpu.emu_start(self.entry | THUMB, RETURN_ADDRESS, count=MAX_INSTRUCTIONS)
        assert self.cpu.reg_read(arm.UC_ARM_REG_PC) == RETURN_ADDRESS, "the function did not return"
        return self.cpu.reg_read(arm.UC_ARM_REG_R0)

    def predict(self, row, n_outputs, dtype=np.float32):
        """Call `int f(const float *x, float *y)`, or the same for another type, and watch each instruction."""
        stack_pointers = []
        self.cpu.mem_write(INPUT_ADDRESS, np.asarray(row, dtype).tobytes())
        hook = self.cpu.hook_add(
            unicorn.UC_HOOK_CODE, lambda cpu, *_: stack_pointers.append(cpu.reg_read(arm.UC_ARM_REG_SP))
        )
        status = self.run()
        self.cpu.hook_del(hook)
        outputs = np.frombuffer(self.cpu.mem_read(OUTPUT_ADDRESS, np.dtype(dtype).itemsize * n_outputs), dtype)
        return Call(status, outputs, len(stack_pointers), STACK_TOP - min(stack_pointers))


def self_test_failures(source, chip):
    """What the self-test of a model named m returns."""
    return Program(source, "m_self_test", chip, "-Dm_SELF_TEST").run()
