"""A weight's gradient whose GEMM waits for the upstream gradient, and applies it."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from .. import _core
from .arrays import expect_storage, readable
from .contexts import pool_for
from .process import host_threads

# By the address of their workspace.
waiting: weakref.WeakValueDictionary[int, DeferredWeight] = weakref.WeakValueDictionary()


class DeferredWeight:
    """The library defers the GEMM if the call is one block, in up to `most_bytes`."""

    def __init__(self, gradient: Tensor, most_bytes: int) -> None:
        self.product = _core.Deferral(most_bytes)
        self.shape, self.dtype, self.device = gradient.shape, gradient.dtype, gradient.device
        self.workspace: Tensor | None = None

    def allocate(self, size: int) -> int:
        self.workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self.workspace.data_ptr()

    def take_workspace(self) -> Tensor | None:
        """After forward. It is None if the gradient has been computed after all."""
        workspace, self.workspace = self.workspace, None
        if workspace is None or not self.product.is_deferred:
            return None
        waiting[workspace.data_ptr()] = self
        return workspace

    def finish(self, workspace: Tensor, factor: Tensor) -> Tensor:
        """`factor` times the gradient. This may be called again."""
        expect_storage("saved", workspace)
        workspace, factor = workspace.contiguous(), readable("upstream.loss", factor, {})
        gradient = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        pool, address = pool_for(self.device, {}, 0), workspace.data_ptr()
        pool.use(
            _core.Context.finish_weight, self.product, address, gradient, factor, host_threads()
        )
        pool.start_spare_blas()
        return gradient
