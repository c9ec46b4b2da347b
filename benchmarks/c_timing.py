"""Compiling a model's C and timing it, and an MLP in C to compare with."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

MAIN = """
#include <stdio.h>
#include <time.h>
int model_predict(const float *x, float *y);
static float x[ROWS][FEATURES], y[ROWS][OUTPUTS];
int main(void) {
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
    long calls = 0;
    clock_t start = clock();
    for (; clock() - start < CLOCKS_PER_SEC / 2; calls += ROWS)
        for (int i = 0; i < ROWS; ++i) model_predict(x[i], y[i]);
    float nanoseconds = 1e9 * (clock() - start) / CLOCKS_PER_SEC / calls;
    fwrite(&nanoseconds, sizeof nanoseconds, 1, stdout);
    fwrite(y, sizeof y, 1, stdout);
}
"""


def run_c(source, x, n_outputs=1):
    """Nanoseconds a row of `model_predict`, and its outputs."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source, encoding="utf-8")
        Path(folder, "main.c").write_text(MAIN)
        sizes = [f"-DROWS={len(x)}", f"-DFEATURES={x.shape[1]}", f"-DOUTPUTS={n_outputs}"]
        subprocess.run(["gcc", "-O2", *sizes, "model.c", "main.c", "-o", "main", "-lm"], cwd=folder, check=True)
        out = np.frombuffer(subprocess.check_output([f"{folder}/main"], input=np.float32(x).tobytes()), np.float32)
    return float(out[0]), out[1:].reshape(len(x), n_outputs)


def table(name, values, kind="float"):
    return f"static const {kind} {name}[] = {{{', '.join(map(str, np.ravel(values).tolist()))}}};\n"


def mlp_c(mlp):
    """A scikit-learn MLP with ReLU, with loops that the compiler vectorises; and the bytes of its tables."""
    source, body, previous = "", "", "x"
    for k, (weight, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        (n, m), last = weight.shape, k == len(mlp.coefs_) - 1
        source += table(f"w{k}", weight) + table(f"b{k}", bias)
        body += f"float h{k}[{m}]; for (int j = 0; j < {m}; ++j) h{k}[j] = b{k}[j];\n"
        body += f"for (int i = 0; i < {n}; ++i)\n"
        body += f"for (int j = 0; j < {m}; ++j) h{k}[j] += w{k}[i * {m} + j] * {previous}[i];\n"
        body += f"for (int j = 0; j < {m}; ++j) " + (
            f"y[j] = h{k}[j];\n" if last else f"h{k}[j] = h{k}[j] > 0 ? h{k}[j] : 0;\n"
        )
        previous = f"h{k}"
    size = 4 * sum(array.size for array in mlp.coefs_ + mlp.intercepts_)
    return f"{source}int model_predict(const float *x, float *y) {{\n{body}return 0; }}\n", size
