"""Linear, which stands wherever logits do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ._models.heads import layer_of


def row_index(index: Any, rank: int) -> tuple[Any, ...] | None:
    """Turns an index of logits into one of hidden states. None if it chooses among columns."""
    items = index if isinstance(index, tuple) else (index,)
    if items and items[-1] is ...:
        items = items[:-1]
    last = items[-1] if items else None
    if isinstance(last, slice) and (last.start, last.stop, last.step) == (None, None, None):
        return items
    used = 0
    for item in items:
        if item is ...:
            return None
        if item is not None:
            used += item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1
    return (*items, slice(None)) if used < rank else None


@dataclass(frozen=True, eq=False)
class Linear:
    """The logits `hidden @ weight.T + bias`, which kloss computes a block at a time.

    It has the logits' `shape`, and its rows can be chosen as theirs are, as by `layer[:, :-1]`.

    Args:
        hidden: [..., H].
        weight: [V, H], of the same type.
        bias: [V], or None.
        round_logits: rounds the float32 logits to the weight's type, as a separate layer would.
        keep: whether a forward whose gradient waits for backward saves the logits (2 or 4 bytes
            each), so that backward need not recompute them. By default it saves what the budget
            holds.
        weight_grad: [V, H]. Backward adds the weight's gradient here, and gives autograd none.
        float32_sums: sums a 16-bit weight's gradient in a float32 tensor, and rounds it once.
        scale, softcap: the model's own. A logit x becomes softcap * tanh(scale * x / softcap).
            A call then takes neither. In a divergence, they apply to this model alone.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    round_logits: bool = False
    keep: bool | None = None
    weight_grad: Tensor | None = None
    float32_sums: bool = False
    scale: float = 1.0
    softcap: float | None = None

    @staticmethod
    def of(
        hidden: Tensor,
        module: nn.Module,
        *,
        round_logits: bool = False,
        keep: bool | None = None,
        weight_grad: Tensor | None = None,
        float32_sums: bool = False,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> "Linear":
        """The logits `module(hidden)`, for an `nn.Linear` or a PEFT wrapper of one.

        A module whose forward kloss cannot reproduce is refused. Under `torch.no_grad()` the result
        is detached, as the module's own would be. The keywords are Linear's.
        """
        parts = layer_of(hidden, module)
        layer = Linear(*parts, round_logits, keep, weight_grad, float32_sums, scale, softcap)
        return layer if torch.is_grad_enabled() else layer.detach()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    def __getitem__(self, index: Any) -> "Linear":
        rows = row_index(index, self.hidden.dim())
        if rows is None:
            raise IndexError(
                "kloss: this index reaches the last dimension of a Linear, which is its columns. "
                "Choose rows, as by [:, :-1] or [..., :-1, :]; for fewer columns, pass vocab_size"
            )
        return replace(self, hidden=self.hidden[rows])

    def detach(self) -> "Linear":
        """The same logits without a gradient, as for a teacher."""
        bias = None if self.bias is None else self.bias.detach()
        parts = self.hidden.detach(), self.weight.detach(), bias
        return Linear(*parts, self.round_logits, scale=self.scale, softcap=self.softcap)


def parts_of(layer: Linear) -> list[Tensor]:
    return [each for each in (layer.hidden, layer.weight, layer.bias) if each is not None]


def with_parts(layer: Linear, change: Callable[[Tensor], Tensor]) -> Linear:
    bias = None if layer.bias is None else change(layer.bias)
    return replace(layer, hidden=change(layer.hidden), weight=change(layer.weight), bias=bias)
