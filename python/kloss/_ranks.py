"""A torch.distributed group as the library's communicator."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._call import Options

# Later versions of PyTorch rename it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def group_named(name: str) -> dist.ProcessGroup:
    registry: Any = dist.distributed_c10d
    group: dist.ProcessGroup = registry._resolve_process_group(name)
    return group


class Ranks:
    """This does not keep the group alive. An all-gather goes on the current stream."""

    def __init__(self, options: Options, width: int) -> None:
        group = group_named(options["group_name"])
        self.group = weakref.ref(group)
        self.rank = group.rank()
        self.size = group.size()
        self.start = options.get("shard_start", 0)
        self.width = width
        self.check_calls = "check_calls" in options

    def all_gather(self, parts: Tensor) -> None:
        own = parts.view(self.size, -1)[self.rank]
        # NCCL gathers in place; other back ends do not promise to.
        _all_gather(parts, own if parts.is_cuda else own.clone(), group=self.group())

    def all_reduce(self, values: Tensor, stream: int) -> None:
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream))
            if values.is_cuda
            else nullcontext()
        ):
            dist.all_reduce(values, group=self.group())
