"""The autograd functions that tie lazy logits into the graph. A fused use needs neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._linear import parts_of, with_parts


class LinkToHead(torch.autograd.Function):
    """Takes a gradient of lazy logits to the head's parts, by computing the logits after all."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], described: Any, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.described = described
        return make()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        layer, form, dtype = ctx.described
        if given[0] is None:
            return (None,) * (2 + len(parts_of(layer)))
        layer = with_parts(layer, lambda part: part.detach().requires_grad_(part.requires_grad))
        with torch.enable_grad():
            form.of(layer, dtype).backward(given[0])
        return None, None, *[each.grad for each in parts_of(layer)]


class AlsoReaches(torch.autograd.Function):
    """Returns `value`. Its backward makes that of `other` run too, with no gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, other: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        return given[0], None
