"""Other libraries' conventions for a sharded vocabulary, for labels and for options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kloss import Shard


def expect_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        allowed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"kloss: {name} is {value!r}; it must be one of {allowed}")


def expect_tensors(**arguments: object) -> None:
    """For arguments that kloss would take as optional, or that a drop-in touches first."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"kloss: {name} is a {type(value).__name__}; it must be a tensor")


def equal_shards(
    width: int, group: dist.ProcessGroup | None, partial_hidden: bool = False
) -> dict[str, Any]:
    """kloss's options for ranks that each have `width` columns, in rank order."""
    if group is None or group.size() == 1:
        return {}
    shard = Shard(group.rank() * width, group, partial_hidden=partial_hidden, reuse_check=True)
    return {"shard": shard, "vocab_size": group.size() * width}


def without_negatives(labels: Tensor, ignore_index: int = -100) -> Tensor:
    """Megatron and Fast-LLM ignore a row with any negative label; BERT's and T5's data have -1."""
    if labels.is_floating_point():
        return labels
    return labels.long().masked_fill(labels < 0, ignore_index)


def over_all_classes(label_smoothing: float, size: int) -> float:
    """Megatron's share of the V - 1 other classes is V / (V - 1) times that share of all."""
    smoothing = label_smoothing * size / max(size - 1, 1)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must lie in [0, 1 - 1/{size}]")
    return smoothing
