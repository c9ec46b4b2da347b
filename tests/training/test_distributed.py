"""Two real processes under torchrun, and the choice of the device on which they sum."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from raddt_layer.ranks import Ranks


@pytest.mark.parametrize(
    ("config", "accelerator", "expected"),
    [
        ("cuda:nccl", None, "cuda"),  # a bare init_process_group() on a CUDA machine
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("xpu:xccl", None, "xpu"),
        ("cpu:gloo,cuda:nccl", None, "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
    ],
)
def test_sums_are_taken_on_a_device_that_the_group_serves(monkeypatch, config, accelerator, expected):
    answers = {"is_initialized": True, "get_world_size": 2, "get_rank": 0, "get_backend_config": config}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    assert Ranks.of_job(True, accelerator and torch.device(accelerator)).device == torch.device(expected)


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
