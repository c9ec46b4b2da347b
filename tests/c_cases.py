"""A controller's C, compiled and called, which the MPC tests share."""

import ctypes
import subprocess

import numpy as np
from oracle import STRICT_C


def table_bytes(controller, folder):
    """The size of the constants in the compiled file."""
    (folder / "tables.c").write_text(controller.to_c("law"), encoding="utf-8")
    subprocess.run(["gcc", "-c", "tables.c"], cwd=folder, check=True)
    symbols = map(str.split, subprocess.check_output(["nm", "-S", folder / "tables.o"], text=True).splitlines())
    return sum(int(s[1], 16) for s in symbols if len(s) == 4 and s[2] == "r")


def compiled(controller, folder, optimise="-O1", change=str):
    (folder / "c.h").write_text(controller.to_c_header("law"), encoding="utf-8")
    (folder / "c.c").write_text('#include "c.h"\n' + change(controller.to_c("law")), encoding="utf-8")
    for command in (
        ["gcc", "-std=c99", *STRICT_C, optimise, "-Dlaw_SELF_TEST", "-fPIC", "-c", "c.c"],
        ["gcc", "-shared", "c.o", "-o", "c.so"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(folder / "c.so")


def pointer(values):
    return None if values is None else np.array(values, np.float32, ndmin=1).ctypes


class CLoop:
    """The C's loop, called as Python's is."""

    def __init__(self, library, n_inputs, x0=None, u0=None):
        self.library = library
        self.n_inputs = n_inputs
        self.memory = np.full(100, np.nan, np.float32)  # more than any of these loops takes; its state comes first
        self.status = library.law_init_at(self.memory.ctypes, pointer(x0), pointer(u0))

    def step(self, y, reference=None, measured=None):
        u = np.full(self.n_inputs, np.nan, np.float32)
        self.status = self.library.law_step(self.memory.ctypes, *map(pointer, (y, reference, measured)), u.ctypes)
        return u.astype(np.float64)
