"""torchtitan's loss with the head fused in: set a job's `loss` to `FusedLoss.Config()`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX, ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.spmd_types import current_spmd_mesh, spmd_mesh_size

from kloss import Linear, Shard, cross_entropy

from ._seams import find, parameters_of, with_forward

__all__ = ["FusedLoss"]

# The classes whose `forward` and `_linear` are a product, and then a multiplier and a cap.
_KNOWN_HEADS = ("Linear", "HiMidLoLinear", "SoftCappedLinear", "MuseSparkLMHead")


def _expect_known(head: nn.Module) -> None:
    for name in ("forward", "_linear"):
        method = getattr(type(head), name, nn.Linear.forward)
        owner = method.__qualname__.split(".")[0]
        if owner not in _KNOWN_HEADS or not method.__module__.startswith(("torch.", "torchtitan.")):
            raise TypeError(
                f"kloss cannot reproduce the {name} of this {type(head).__name__}. Use "
                "torchtitan's own ChunkedLossWrapper"
            )


def _expect_gradient_precision(head: Any, hidden: Tensor) -> None:
    """kloss rounds the logits' gradient to the layer's type, for the tensor cores."""
    promises_float32 = any(each.__name__ == "HiMidLoLinear" for each in type(head).__mro__)
    narrow = (hidden.dtype, head.weight.dtype) != (torch.float32, torch.float32)
    narrow = narrow or torch.is_autocast_enabled(hidden.device.type)
    if promises_float32 and narrow and torch.is_grad_enabled():
        raise TypeError(
            "kloss cannot give a 16-bit HiMidLoLinear the float32 gradient that it promises. Use "
            "torchtitan's own ChunkedLossWrapper, or make the head a plain Linear"
        )


class _HeadOutput(NamedTuple):
    """Stands for the logits. FSDP finds the tensors in it, and may cast them to its output type."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # the weight's, before any such cast
    scale: float
    softcap: float | None

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        """torchtitan's multi-token loss starts its sum from this."""
        return self.hidden.new_zeros(*size, **options)


def _cross_entropy(
    pred: _HeadOutput,
    labels: Tensor,
    *,
    global_vocab_size: int | None = None,
    reduction: str = "sum",
) -> Tensor:
    options: dict[str, Any] = {"scale": pred.scale, "softcap": pred.softcap}
    if spmd_mesh_size("tp") > 1:
        if global_vocab_size is None:
            raise ValueError("kloss: with tensor parallelism, the loss_fn needs global_vocab_size")
        group = current_spmd_mesh().get_group("tp")
        start = min(-(-global_vocab_size // group.size()) * group.rank(), global_vocab_size)
        # The decoder sums the gradient of its replicated output.
        shard = Shard(start, group, partial_hidden=True, reuse_check=True)
        options.update(shard=shard, vocab_size=global_vocab_size)
    bias = None if pred.bias is None else pred.bias.to(pred.dtype)
    layer = Linear(pred.hidden.to(pred.dtype), pred.weight.to(pred.dtype), bias)
    options.update(ignore_index=IGNORE_INDEX, reduction=reduction)
    return cross_entropy(layer, labels, **options)


class FusedLoss(ChunkedLossWrapper):  # type: ignore[misc]
    """The wrapper still handles FSDP and backward, but the logits are never materialized."""

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):  # type: ignore[misc]
        num_chunks: int = 1

    def __init__(self, config: Config) -> None:
        module = ChunkedLossWrapper.__module__
        call = ["self", "pred", "labels", "global_loss_token_counts", "loss_inputs"]
        find("torchtitan", f"{module}:ChunkedLossWrapper.__call__", call)
        find("torchtitan", f"{module}:cross_entropy_loss", parameters_of(_cross_entropy))
        super().__init__(config)
        if not isinstance(self.loss_fn, CrossEntropyLoss):
            raise TypeError(
                f"kloss's FusedLoss takes a CrossEntropyLoss as its loss_fn, not a "
                f"{type(self.loss_fn).__name__}"
            )
        self.loss_fn.fn = _cross_entropy

    def set_lm_head(self, lm_head: nn.Module) -> None:
        _expect_known(lm_head)
        super().set_lm_head(lm_head)

    def _logits(self, hidden: Tensor) -> _HeadOutput:
        head = self.lm_head
        _expect_gradient_precision(head, hidden)
        scale = getattr(head, "output_multiplier", 1)
        cap = getattr(head, "output_soft_cap_temp", None)
        # FSDP wants no view as an output.
        return _HeadOutput(hidden.clone(), head.weight, head.bias, head.weight.dtype, scale, cap)

    def __call__(self, *given: Any, **named: Any) -> Any:
        if self.lm_head is None:
            raise ValueError("kloss: FusedLoss has no head yet; call set_lm_head")
        with with_forward(self.lm_head, self._logits):
            return super().__call__(*given, **named)
