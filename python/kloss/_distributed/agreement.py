"""With `Shard.check_calls`, a mistake that Python finds on one rank is an error on all of them."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._runtime.contexts import pool_for
from .groups import Ranks


def share_error(group: dist.ProcessGroup, student: object, message: str) -> None:
    """Joins the collective in which the library compares the ranks' calls."""
    if isinstance(student, Tensor) and student.is_cuda:
        device = student.device
    elif dist.get_backend(group) == "nccl":
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        device = torch.device("cpu")
    ranks = Ranks({"group_name": group.group_name}, 0)
    pool_for(device, {}, 0).use(_core.Context.share_error, ranks, message)
