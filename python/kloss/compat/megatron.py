"""Replaces `megatron.core.tensor_parallel.vocab_parallel_cross_entropy`."""

from __future__ import annotations

import sys

import torch.distributed as dist
from torch import Tensor

from kloss import cross_entropy

from ._conventions import equal_shards, over_all_classes, without_negatives
from ._names import with_names

__all__ = ["vocab_parallel_cross_entropy"]


@with_names({"logits": "vocab_parallel_logits", "labels": "target"})
def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Each token's loss. The default group is Megatron's, if the program has imported it."""
    state = sys.modules.get("megatron.core.parallel_state")
    if tp_group is None and state is not None:
        tp_group = state.get_tensor_model_parallel_group()
    width = vocab_parallel_logits.shape[-1]
    shards = equal_shards(width, tp_group)
    size = shards.get("vocab_size") or width
    return cross_entropy(
        vocab_parallel_logits,
        without_negatives(target),
        label_smoothing=over_all_classes(label_smoothing, size),
        reduction="none",
        **shards,
    )
