import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import DEVICES

RUNS = [("gloo", 2), ("gloo", 3)] + [("nccl", 2)] * ("cuda" in DEVICES)


@pytest.mark.parametrize(("backend", "size"), RUNS)
def test_ranks_give_the_unsharded_values(tmp_path, backend, size):
    def start(rank):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if backend == "nccl" and torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            environment.update(
                NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
        script = Path(__file__).with_name("sharded_checks.py")
        arguments = [sys.executable, script, backend, tmp_path / "store", str(rank), str(size)]
        return subprocess.Popen(arguments, env=environment)

    ranks = [start(rank) for rank in range(size)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
