"""The library's contexts: one for each device, stream and shard in use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import _core
from ._ranks import Ranks, group_of
from ._settings import Settings, budget_of


class ContextPool:
    """The contexts that differ only in their stream.

    A context cannot be made while a CUDA graph is captured, and PyTorch captures on a stream of its
    own. So there is a spare one, whose stream joins such a capture for the length of a call.
    """

    def __init__(self, device: torch.device, settings: Settings, width: int) -> None:
        self.device = device
        self.budget = budget_of(settings)
        self.ranks = Ranks(settings, width) if settings.group_name else None
        self.shard_number = settings.shard_number
        self.lock = threading.RLock()
        self.by_stream: dict[int, _core.Context] = {}
        self.captured = False
        self.spare_has_blas = False
        if device.type == "cuda":
            self.spare_stream = torch.cuda.Stream(device)
            with torch.cuda.stream(self.spare_stream):
                self.spare = self.make(self.spare_stream.cuda_stream)

    def make(self, stream: int) -> _core.Context:
        index = self.device.index if self.device.type == "cuda" else -1
        return _core.Context(index, stream, self.budget, self.ranks)

    def on(self, stream: int) -> _core.Context:
        if stream not in self.by_stream:
            self.by_stream[stream] = self.make(stream)
        return self.by_stream[stream]

    def prepare_spare_for_linear(self) -> None:
        if self.device.type == "cuda" and not self.spare_has_blas:
            self.spare.start_blas()
            self.spare_has_blas = True

    @contextmanager
    def current(self) -> Iterator[_core.Context]:
        """A context whose calls follow the work on PyTorch's current stream."""
        with self.lock:
            if self.device.type != "cuda":
                yield self.on(0)
                return
            with torch.cuda.device(self.device):
                stream = torch.cuda.current_stream()
                if not torch.cuda.is_current_stream_capturing():
                    yield self.on(stream.cuda_stream)
                    return
                self.captured = True
                self.spare_stream.wait_stream(stream)
                try:
                    with torch.cuda.stream(self.spare_stream):
                        yield self.spare
                finally:
                    stream.wait_stream(self.spare_stream)


_pools: dict[tuple[object, ...], ContextPool] = {}
_forgotten: set[int] = set()
_lock = threading.RLock()


def forget_shard(number: int) -> None:
    """This may run at any moment, even during a capture, so it frees nothing yet."""
    if any(pool.shard_number == number for pool in list(_pools.values())):
        _forgotten.add(number)


def _drop_forgotten() -> None:
    while _forgotten:
        number = _forgotten.pop()
        for key, pool in list(_pools.items()):
            if pool.shard_number == number and not pool.captured:
                del _pools[key]


def pool_for(device: torch.device, settings: Settings, width: int) -> ContextPool:
    key: tuple[object, ...] = (device,)
    if settings.group_name:
        key += (settings.group_name, settings.shard_number, settings.shard_start, width)
        key += (settings.options["vocab_size"], settings.check_calls, settings.workspace_budget)
    pool = _pools.get(key)
    # A new group may have the name of one that was destroyed.
    if pool is not None and (pool.ranks is None or pool.ranks.group() is group_of(settings)):
        return pool
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kloss: make the same call once before capturing it in a CUDA graph")
    with _lock:
        _drop_forgotten()
        pool = _pools[key] = ContextPool(device, settings, width)
    return pool


def check() -> None:
    """Waits for the GPU, and raises ValueError if a call there met a label outside the vocabulary.

    Such a call gives a NaN loss; this names the first row and label since the last check.
    """
    for pool in list(_pools.values()):
        if pool.device.type == "cuda":
            torch.cuda.synchronize(pool.device)
            with pool.lock, torch.cuda.device(pool.device):
                for context in [*pool.by_stream.values(), pool.spare]:
                    context.check()
