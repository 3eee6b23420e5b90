"""Linear, which stands wherever logits do."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ._models.heads import layer_of


@dataclass(frozen=True, eq=False)
class Linear:
    """The logits `hidden @ weight.T + bias`, which kloss computes a block at a time.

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
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    round_logits: bool = False
    keep: bool | None = None
    weight_grad: Tensor | None = None
    float32_sums: bool = False

    @staticmethod
    def of(
        hidden: Tensor,
        module: nn.Module,
        *,
        round_logits: bool = False,
        keep: bool | None = None,
        weight_grad: Tensor | None = None,
        float32_sums: bool = False,
    ) -> "Linear":
        """The logits `module(hidden)`, for an `nn.Linear` or a PEFT wrapper of one.

        A module whose forward kloss cannot reproduce is refused. Under `torch.no_grad()` the result
        is detached, as the module's own would be. The keywords are Linear's.
        """
        layer = Linear(*layer_of(hidden, module), round_logits, keep, weight_grad, float32_sums)
        return layer if torch.is_grad_enabled() else layer.detach()

    def detach(self) -> "Linear":
        """The same logits without a gradient, as for a teacher."""
        bias = None if self.bias is None else self.bias.detach()
        return Linear(self.hidden.detach(), self.weight.detach(), bias, self.round_logits)
