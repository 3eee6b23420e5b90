import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import DEVICES

ON_GPUS = "cuda" in DEVICES


def run_ranks(script, backend, size, store):
    def start(rank):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if backend == "nccl" and torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            environment.update(
                NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
        path = Path(__file__).with_name(script)
        arguments = [sys.executable, path, backend, store, str(rank), str(size)]
        return subprocess.Popen(arguments, env=environment)

    ranks = [start(rank) for rank in range(size)]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("gloo", 3)] + [("nccl", 2)] * ON_GPUS)
def test_ranks_give_the_unsharded_values(tmp_path, backend, size):
    run_ranks("sharded_checks.py", backend, size, tmp_path / "store")


@pytest.mark.parametrize("backend", ["gloo"] + ["nccl"] * ON_GPUS)
def test_a_mesh_gives_the_undistributed_values(tmp_path, backend):
    run_ranks("mesh_checks.py", backend, 4, tmp_path / "store")
