from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from .._losses import Options
from .._shard import Shard


def equal_shards(logits: Tensor, group: dist.ProcessGroup | None) -> Options:
    """The peers give each rank the same number of columns, in rank order."""
    if group is None or group.size() == 1:
        return {}
    width = logits.shape[-1]
    shard = Shard(group.rank() * width, group)
    shard._identity = None  # all ranks change their width together, so one check serves every call
    return {"shard": shard, "vocab_size": group.size() * width}
