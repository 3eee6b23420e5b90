"""The peers' conventions for a vocabulary that is split over ranks, and for its labels."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from ._losses import Options
from ._shard import shard_at


def equal_shards(
    width: int, group: dist.ProcessGroup | None, partial_hidden: bool = False
) -> Options:
    """The peers give each rank the same number of columns, in rank order."""
    if group is None or group.size() == 1:
        return {}
    shard = shard_at(group.rank() * width, group, partial_hidden)
    return {"shard": shard, "vocab_size": group.size() * width}


def without_negatives(labels: Tensor, ignore_index: int = -100) -> Tensor:
    """To Megatron and Fast-LLM a negative label drops its row; BERT's and T5's data have -1."""
    if labels.is_floating_point():
        return labels
    return labels.long().masked_fill(labels < 0, ignore_index)


def over_all_classes(label_smoothing: float, size: int) -> float:
    """Megatron's share of the V - 1 other classes is V / (V - 1) times that share of all."""
    smoothing = label_smoothing * size / max(size - 1, 1)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must lie in [0, 1 - 1/{size}]")
    return smoothing
