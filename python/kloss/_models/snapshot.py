"""Notices that a head's weight or input has changed since the head was called.

Version counters show most changes in place. Fused optimizers and FSDP leave them as they are, and
compiled code cannot read them. So one column of the weight is also copied, and compared.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._linear import Linear, parts_of
from .._runtime.torch_private import assert_on_device, version_of

_CHANGED = "the head's weight or its input has changed since"
_optimizer_steps = 0


def _count_step(*_: Any) -> None:
    global _optimizer_steps
    if not torch.compiler.is_compiling():
        _optimizer_steps += 1


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _message(cause: str) -> str:
    return (
        f"kloss.patch: these logits were not stored, and {cause}. Read them earlier, or keep "
        "logits.clone()"
    )


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(_message(cause))


def _sample(layer: Linear) -> Tensor:
    column = layer.weight.detach()[:, 0]
    return torch.cat([column] if layer.bias is None else [column, layer.bias.detach()])


def _state(layer: Linear) -> list[Any]:
    return [(version_of(each), each.dtype, each.device) for each in parts_of(layer)]


class Snapshot:
    def __init__(self, layer: Linear) -> None:
        self.sample = _sample(layer)
        self.state: list[Any] | None = None
        self.optimizer_steps: int | None = None
        if not torch.compiler.is_compiling():
            _watch_optimizers()
            self.state, self.optimizer_steps = _state(layer), _optimizer_steps

    def _has_same_sample(self, layer: Linear) -> Tensor:
        now = _sample(layer)
        return ((now == self.sample) | (now.isnan() & self.sample.isnan())).all()

    def expect_unchanged(self, layer: Linear, call_has_ended: bool, may_wait: bool) -> None:
        """Comparing waits for the GPU. Unless `may_wait`, that needs a reason to doubt."""
        if torch.compiler.is_compiling():
            if call_has_ended:
                assert_on_device(self._has_same_sample(layer), _message(_CHANGED))
            return
        if layer.weight.untyped_storage().nbytes() == 0:
            _refuse("the head's weight has been freed since, as FSDP does in backward")
        if self.state not in (None, _state(layer)) or layer.weight.device != self.sample.device:
            _refuse(_CHANGED)
        is_in_doubt = may_wait or self.sample.is_cpu or self.optimizer_steps != _optimizer_steps
        is_captured = self.sample.is_cuda and torch.cuda.is_current_stream_capturing()
        if call_has_ended and is_in_doubt and not is_captured:
            if not self._has_same_sample(layer):
                _refuse(_CHANGED)
            _watch_optimizers()
            self.state, self.optimizer_steps = _state(layer), _optimizer_steps
