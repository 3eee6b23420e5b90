"""torch.distributed groups as the library's communicators."""

from __future__ import annotations

import itertools
import math
import weakref
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._runtime.call import Options
from .._runtime.errors import LibraryError
from .._runtime.torch_private import group_named

# Later versions of PyTorch rename it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class ShardIdentity:
    """Gives a Shard contexts of its own, which are kept for as long as this object is.

    A rank cannot tell from its own columns whether another rank's have changed. So the columns of
    each new Shard are checked, as its first context is made.
    """

    numbers = itertools.count(1)
    alive: ClassVar[weakref.WeakValueDictionary[int, ShardIdentity]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.number = next(self.numbers)
        self.alive[self.number] = self


def _gather_in_place(parts: Tensor, group: Any) -> None:
    own = parts.view(group.size(), -1)[group.rank()]
    # NCCL gathers in place; other back ends do not promise to.
    _all_gather(parts, own if parts.is_cuda else own.clone(), group=group)


class Peers:
    """All ranks of a mesh, through the group of each of its dimensions."""

    def __init__(self, options: Options) -> None:
        self.groups = [group_named(name) for name in options["peer_groups"]]
        self.replicas = options["peer_replicas"]
        self.size = math.prod(group.size() for group in self.groups)
        self.rank = 0
        for group in self.groups:
            self.rank = self.rank * group.size() + group.rank()

    def all_gather(self, parts: Tensor) -> None:
        known = 1
        for group in reversed(self.groups):
            known *= group.size()
            _gather_in_place(parts.view(self.size // known, -1)[self.rank // known], group)


class Ranks:
    """The ranks of a Shard. It does not keep their group alive."""

    def __init__(self, options: Options, width: int) -> None:
        group = group_named(options["group_name"])
        self.group = weakref.ref(group)
        self.rank = group.rank()
        self.size = group.size()
        self.start = options.get("shard_start", 0)
        self.width = width
        self.check_calls = "check_calls" in options

    def is_current(self, name: str) -> bool:
        """A new group may have the name of one that was destroyed."""
        return self.group() is group_named(name)

    def all_gather(self, parts: Tensor) -> None:
        if not parts.is_cuda:
            self.expect_same_size(len(parts))
        _gather_in_place(parts, self.group())

    def expect_same_size(self, size: int) -> None:
        """gloo ends the process if the sizes differ. On a GPU, this check would have to wait."""
        sizes = torch.full((self.size,), size, device="cpu")
        _gather_in_place(sizes, self.group())
        if len(set(sizes.tolist())) > 1:
            raise LibraryError(_core.OTHER_SIZES)

    def all_reduce(self, values: Tensor, stream: int) -> None:
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream))
            if values.is_cuda
            else nullcontext()
        ):
            dist.all_reduce(values, group=self.group())
