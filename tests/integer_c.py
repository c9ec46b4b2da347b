"""Integer C, compiled and called as a user would: by the scales of its header. benchmarks/integers.py uses this too."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from oracle import STRICT_C

# Answers each row of its input with the outputs and the status, and then returns what the self-test does.
MAIN = """
#include <stdio.h>
int main(void)
{{
    int16_t x[{n_in}], y[{n_out} + 1];
    while (fread(x, sizeof x, 1, stdin) == 1) {{
        y[{n_out}] = (int16_t)m_predict(x, y);
        fwrite(y, sizeof y, 1, stdout);
    }}
    return m_self_test();
}}
"""
SANITIZED = ["-fsanitize=undefined", "-fno-sanitize-recover=all"]


class IntegerC:
    """`to_c` and `to_c_header` take the name, `dtype` and `x`."""

    def __init__(self, to_c, to_c_header, x):
        self.header = to_c_header("m", dtype="int16", x=x)
        self.source = to_c("m", dtype="int16", x=x)
        lists = re.findall(r"#define m_\w_(?:SCALES|OFFSETS) \{(.*)\}", self.header)
        self.x_scale, self.x_offset, self.y_scale, self.y_offset = (np.array(text.split(","), float) for text in lists)

    def counts(self, rows):
        return np.rint((rows - self.x_offset) * self.x_scale).clip(-32768, 32767).astype(np.int16)

    def values(self, counts):
        return counts / self.y_scale + self.y_offset

    def build(self, folder, main, *options):
        path = Path(folder, "m")
        command = ["gcc", "-std=c99", *STRICT_C, "-Dm_SELF_TEST", *options, "-xc", "-", "-o", path]
        subprocess.run(command, input=self.header + self.source + main, encoding="utf-8", check=True)
        return path

    def run_sanitized(self, counts):
        """The outputs' counts and the statuses. Undefined behaviour fails, and so does a failed self-test."""
        n_out = len(self.y_scale)
        with tempfile.TemporaryDirectory() as folder:
            program = self.build(folder, MAIN.format(n_in=len(self.x_scale), n_out=n_out), *SANITIZED)
            answers = subprocess.check_output(program, input=np.asarray(counts, np.int16).tobytes())
        answers = np.frombuffer(answers, np.int16).reshape(-1, n_out + 1)
        return answers[:, :-1], answers[:, -1]

    def function(self):
        """From rows (..., features) to outputs, both in the user's units."""
        with tempfile.TemporaryDirectory() as folder:
            library = ctypes.CDLL(self.build(folder, "", "-O1", "-shared", "-fPIC"))

        def predict(row):
            y = np.empty(len(self.y_scale), np.int16)
            library.m_predict(self.counts(row).ctypes, y.ctypes)
            return self.values(y)

        return lambda rows: np.apply_along_axis(predict, -1, rows)
