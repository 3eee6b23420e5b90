"""The library's contexts: one for each device, stream and shard in use."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _core
from .._distributed.groups import Ranks, ShardIdentity
from . import torch_private
from .call import Options
from .process import host_threads, process


class ContextPool:
    """The contexts that differ only in their stream.

    A context cannot be made while a CUDA graph is captured, and PyTorch captures on a stream of its
    own. So there is a spare one, whose stream joins such a capture for the length of a call.
    """

    def __init__(self, device: torch.device, options: Options, width: int) -> None:
        self.index = device.index if device.type == "cuda" else -1
        self.budget = options.get("workspace_budget")
        self.ranks = Ranks(options, width) if "group_name" in options else None
        self.shard_number = options.get("shard_number", 0)
        self.lock = threading.RLock()
        self.by_stream: dict[int, _core.Context] = {}
        # By the number of a CUDA context other than the primary one.
        self.secondary_streams: dict[int, torch.cuda.Stream] = {}
        self.captured = False
        # These belong to the call in progress.
        self.thread = self.stream = self.address = 0
        self.workspace: torch.Tensor | None = None
        self.spare_has_blas = self.index < 0
        if self.index >= 0:
            self.spare_stream = torch.cuda.Stream(device)
            with torch.cuda.stream(self.spare_stream):
                self.spare = self.make(self.spare_stream.cuda_stream)

    def make(self, stream: int) -> _core.Context:
        return _core.Context(self.index, stream, self.budget, host_threads(), self.ranks)

    def add(self, stream: int) -> _core.Context:
        self.by_stream[stream] = self.make(stream)
        return self.by_stream[stream]

    def start_spare_blas(self) -> None:
        if not self.spare_has_blas:
            self.use(lambda _: self.spare.start_blas())
            self.spare_has_blas = True

    def is_abandoned(self) -> bool:
        """Whether its group has been destroyed, or its Shard deleted."""
        if self.ranks is not None and self.ranks.group() is None:
            return True
        return self.shard_number > 0 and self.shard_number not in ShardIdentity.alive

    def allocate(self, size: int) -> int:
        """The address of memory from PyTorch's allocator, which lasts until `use` returns."""
        if self.index < 0:
            self.workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
            return self.workspace.data_ptr()
        # A tensor would cost several times as much.
        self.address = torch_private.allocate(size, self.stream)
        return self.address

    def use(self, action: Callable[..., bool | None], *arguments: Any) -> int | None:
        """Calls `action` with a context whose work follows that on PyTorch's current stream.

        Returns the number of that stream's graph capture, or 0; or None if `action` returns False.
        """
        stream = capture = 0
        if self.index >= 0:
            if torch_private.current_device() != self.index:
                with torch.cuda.device(self.index):
                    return self.use(action, *arguments)
            stream = torch_private.current_stream(self.index)
            if not stream and (number := _core.secondary_context(self.index)):
                with _running_on(self.secondary_stream(number)):
                    return self.use(action, *arguments)
            capture = _core.capture_of(stream)
        with self.lock:
            self.thread, self.stream = threading.get_ident(), stream
            try:
                if capture:
                    self.captured = True
                    with _running_on(self.spare_stream):
                        done = action(self.spare, *arguments)
                else:
                    done = action(self.by_stream.get(stream) or self.add(stream), *arguments)
            finally:
                if self.address:
                    torch_private.free(self.address)
                self.thread, self.address, self.workspace = 0, 0, None
        # PyTorch aborts the process if Python ends a daemon thread inside an operator.
        if process.exiting and threading.current_thread().daemon:
            threading.Event().wait()
        return None if done is False else capture

    def secondary_stream(self, context: int) -> torch.cuda.Stream:
        """Kokkos cannot use the default stream of a green context, so kloss makes another in it."""
        with self.lock:
            if context not in self.secondary_streams:
                handle = _core.make_stream()
                self.by_stream.pop(handle, None)  # a destroyed stream may have had that handle
                self.secondary_streams[context] = torch.cuda.ExternalStream(handle)
            return self.secondary_streams[context]


@contextlib.contextmanager
def _running_on(other: torch.cuda.Stream) -> Iterator[None]:
    """Runs the enclosed work on `other`, in order with the current stream's other work."""
    stream = torch.cuda.current_stream()
    other.wait_stream(stream)
    try:
        with torch.cuda.stream(other):
            yield
    finally:
        stream.wait_stream(other)


def current_capture(tensor: torch.Tensor) -> int:
    """The number of the graph capture that the current stream of its device is in, or 0."""
    if not tensor.is_cuda:
        return 0
    return _core.capture_of(torch_private.current_stream(tensor.get_device()))


_SHARD_KEYS = ("group_name", "shard_number", "shard_start", "vocab_size", "check_calls")


def pool_for(device: torch.device, options: Options, width: int) -> ContextPool:
    name = options.get("group_name")
    key: object = device if name is None else (device, width, *map(options.get, _SHARD_KEYS))
    pool = process.pools.get(key)
    # The function of token_loss may call kloss while its own context is in use.
    while pool is not None and pool.thread == threading.get_ident():
        key = ("nested", key)
        pool = process.pools.get(key)
    if pool is not None and (pool.ranks is None or pool.ranks.is_current(str(name))):
        return pool
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"kloss takes tensors on the CPU or on a CUDA device, not on {device}")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kloss: make the same call once before capturing it in a CUDA graph")
    with process.lock:
        pools = process.pools
        if pools.get(key) is not pool:
            return pools[key]
        for other, old in list(pools.items()):
            if old.is_abandoned() and not old.captured:
                del pools[other]
        pool = pools[key] = ContextPool(device, {} if name is None else options, width)
    return pool


def kernels_for(device: torch.device) -> str:
    """The code and the schedules that calls on this device get."""
    found: list[str] = []
    pool_for(device, {}, 0).use(lambda context: found.append(context.description()))
    return found[0]


def check() -> None:
    """Waits for the GPU, and raises ValueError if a call there met data that it cannot use.

    That is, for example, a label outside the vocabulary. Such a call gives a NaN loss. Without this
    function, the first call that starts after the GPU has found the error raises it.
    """
    for index in {pool.index for pool in list(process.pools.values()) if pool.index >= 0}:
        torch.cuda.synchronize(index)
    _core.raise_errors()
