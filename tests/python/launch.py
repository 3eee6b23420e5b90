"""Runs a script on several ranks, each as: python SCRIPT BACKEND FILE RANK SIZE."""

import contextlib
import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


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

    started = [start(rank) for rank in range(size)]
    try:
        assert [rank.wait(timeout=400) for rank in started] == [0] * size
    finally:
        for rank in started:
            rank.kill()


@contextlib.contextmanager
def ranks():
    """Gives the type of device. Every rank draws the same random numbers."""
    backend, store, rank, size = sys.argv[1:]
    if backend == "nccl":
        torch.cuda.set_device(int(rank) % torch.cuda.device_count())
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{store}", timeout, int(size), int(rank))
    torch.manual_seed(0)
    yield "cuda" if backend == "nccl" else "cpu"
    dist.barrier()
    dist.destroy_process_group()
