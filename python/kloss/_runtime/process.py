"""What the whole process shares, and what a fork or the exit does to it."""

from __future__ import annotations

import atexit
import os
import threading
import time
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .contexts import ContextPool

# How long a fork or the exit waits for another thread's call, whose collective may never end.
_SECONDS_FOR_A_CALL = 30
# How long the exit waits for a daemon thread that is still in PyTorch's dispatcher.
_SECONDS_TO_REACH_A_LOCK = 0.1


class _Process:
    def __init__(self) -> None:
        self.pools: dict[object, ContextPool] = {}
        self.lock = threading.RLock()
        self.lacks_threads = False
        self.exiting = False
        self.held = threading.local()

    def hold(self, pools: list[ContextPool]) -> list[threading.RLock]:
        """Waits for other threads' calls to end, and keeps new ones from starting."""
        locks = [self.lock, *[pool.lock for pool in pools]]
        return [lock for lock in locks if lock.acquire(timeout=_SECONDS_FOR_A_CALL)]

    def before_fork(self) -> None:
        """OpenBLAS hangs if a fork finds one of its products running."""
        self.held.locks = self.hold([pool for pool in list(self.pools.values()) if pool.index < 0])

    def after_fork_in_parent(self) -> None:
        for lock in self.held.locks:
            lock.release()

    def after_fork_in_child(self) -> None:
        """The child has neither OpenMP's threads, nor those that held the locks."""
        self.lacks_threads |= bool(self.pools)
        self.pools, self.lock = {}, threading.RLock()

    def before_exit(self) -> None:
        """Kokkos stops soon after this."""
        self.exiting = True
        self.hold(list(self.pools.values()))
        if self.pools and any(thread.daemon for thread in threading.enumerate()):
            time.sleep(_SECONDS_TO_REACH_A_LOCK)


process = _Process()
os.register_at_fork(
    before=process.before_fork,
    after_in_parent=process.after_fork_in_parent,
    after_in_child=process.after_fork_in_child,
)


class _AfterExitHandlers:
    """Python frees this after all exit handlers have run. A handler may still wait for a thread."""

    def __del__(self) -> None:
        process.before_exit()


atexit.register(id, _AfterExitHandlers())


def host_threads() -> int:
    # PyTorch's BLAS, which a Linear may use, follows only PyTorch's own setting.
    if process.lacks_threads and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    return torch.get_num_threads()
