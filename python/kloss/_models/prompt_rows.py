"""Leaves a batch's prompts out of a patched model's loss, on any GPU.

A vendor's GEMM needs its number of rows on the host. The labels are counted before the model's
layers are queued, so the GPU has those to work on while the host reads the count.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._linear import Linear
from .._runtime.torch_private import is_plain, version_of

_IGNORED = -100
# So that a few shapes recur, and each fills a GEMM's tiles.
_ROW_MULTIPLE = 256


class LabelCount:
    def __init__(self, labels: Tensor) -> None:
        self.labels, self.version = labels, version_of(labels)
        self.count = (labels != _IGNORED).sum().to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream(labels.device).record_event()

    @staticmethod
    def start(labels: Tensor) -> LabelCount | None:
        """None where the library skips by itself, or where the host cannot read a count."""
        if torch.compiler.is_compiling() or not labels.is_cuda or not is_plain([labels]):
            return None
        if labels.numel() <= _ROW_MULTIPLE or torch.cuda.is_current_stream_capturing():
            return None
        return LabelCount(labels)

    def covers(self, labels: object) -> bool:
        """Whether these are the counted labels or a part of them, with none repeated."""
        if not isinstance(labels, Tensor) or version_of(self.labels) != self.version:
            return False
        counted = self.labels
        if labels is counted:
            return True
        first = labels.storage_offset() - counted.storage_offset()
        return bool(
            labels.untyped_storage().data_ptr() == counted.untyped_storage().data_ptr()
            and labels.dtype == counted.dtype
            and labels.is_contiguous()
            and counted.is_contiguous()
            and 0 <= first <= counted.numel() - labels.numel()
        )

    def without_ignored_rows(self, layer: Linear, labels: Tensor) -> tuple[Linear, Tensor]:
        """A few ignored rows remain, to fill the last tile."""
        self.arrived.synchronize()
        rows = max(1, math.ceil(int(self.count) / _ROW_MULTIPLE)) * _ROW_MULTIPLE
        if rows >= labels.numel() or labels.shape != layer.shape[:-1] or labels.dim() != 1:
            return layer, labels
        order = (labels == _IGNORED).argsort(stable=True)[:rows]
        return layer[order], labels[order]
