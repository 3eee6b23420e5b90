"""The library's contexts: one for each device, stream and shard in use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import _core
from ._ranks import Ranks, group_of
from ._settings import Settings, budget_of


class Family:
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

    def prepare_spare(self, linear_call: _core.Call, budget: int | None) -> None:
        if self.device.type == "cuda" and not self.spare_has_blas:
            self.spare.set_budget(budget)
            self.spare.workspace_bytes(linear_call)  # which starts cuBLAS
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


_families: dict[tuple[object, ...], Family] = {}
_forgotten: set[int] = set()
_lock = threading.RLock()


def forget_shard(number: int) -> None:
    """This may run at any moment, even during a capture, so it frees nothing yet."""
    if any(family.shard_number == number for family in list(_families.values())):
        _forgotten.add(number)


def _drop_forgotten() -> None:
    while _forgotten:
        number = _forgotten.pop()
        for key, family in list(_families.items()):
            if family.shard_number == number and not family.captured:
                del _families[key]


def family_for(device: torch.device, settings: Settings, width: int) -> Family:
    key: tuple[object, ...] = (device,)
    if settings.group_name:
        key += (settings.group_name, settings.shard_number, settings.shard_start, width)
        key += (settings.vocab_size, settings.check_calls, settings.workspace_budget)
    family = _families.get(key)
    # A new group may have the name of one that was destroyed.
    if family is not None and (family.ranks is None or family.ranks.group() is group_of(settings)):
        return family
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"kloss takes tensors on the CPU or on a CUDA device, not on {device}")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kloss: make the same call once before capturing it in a CUDA graph")
    with _lock:
        _drop_forgotten()
        family = _families[key] = Family(device, settings, width)
    return family


def check() -> None:
    """Waits for the GPU, and raises ValueError if a call there met a label outside the vocabulary.

    Such a call gives a NaN loss; this names the first row and label since the last check.
    """
    for family in list(_families.values()):
        if family.device.type == "cuda":
            torch.cuda.synchronize(family.device)
            with family.lock, torch.cuda.device(family.device):
                for context in [*family.by_stream.values(), family.spare]:
                    context.check()
