"""Two real processes under torchrun."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    run = subprocess.run(
        [*command, Path(__file__).with_name("two_ranks.py")],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    assert all(words in run.stdout for words in ("rank 0 passed", "rank 1 passed", "outlived the other"))
