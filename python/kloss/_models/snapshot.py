"""Notices that a head's weight or input has changed since the head was called.

Version counters show most changes in place. Fused optimizers and FSDP leave them as they are, so
one column of the weight is also copied, and compared.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._linear import Linear, parts_of
from .._runtime.torch_private import version_of

_CHANGED = "the head's weight or its input has changed since"
_optimizer_steps = 0


def _count_step(*_: Any) -> None:
    global _optimizer_steps
    if not torch.compiler.is_compiling():
        _optimizer_steps += 1


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(
        f"kloss.patch: these logits were not stored, and {cause}. Read them earlier, or keep "
        "logits.clone()"
    )


def _samples(layer: Linear) -> list[Tensor]:
    return [layer.weight.detach()[:, 0], *([] if layer.bias is None else [layer.bias.detach()])]


class Snapshot:
    def __init__(self, layer: Linear) -> None:
        _watch_optimizers()
        self.samples = [each.clone() for each in _samples(layer)]
        self.versions = [version_of(each) for each in parts_of(layer)]
        self.optimizer_steps = _optimizer_steps

    def expect_unchanged(self, layer: Linear, call_has_ended: bool, may_wait: bool) -> None:
        """Comparing waits for the GPU. Unless `may_wait`, it is done only after a step."""
        weight = layer.weight
        if weight.untyped_storage().nbytes() == 0:
            _refuse("the head's weight has been freed since, as FSDP does in backward")
        if self.versions != [version_of(each) for each in parts_of(layer)]:
            _refuse(_CHANGED)
        compares = may_wait or weight.is_cpu or self.optimizer_steps != _optimizer_steps
        is_captured = weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if call_has_ended and compares and not is_captured:
            for now, then in zip(_samples(layer), self.samples, strict=True):
                if not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True):
                    _refuse(_CHANGED)
            self.optimizer_steps = _optimizer_steps
