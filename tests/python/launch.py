"""For the scripts that test_shards.py runs as: python SCRIPT BACKEND FILE RANK SIZE."""

import contextlib
import datetime
import sys

import torch
import torch.distributed as dist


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
