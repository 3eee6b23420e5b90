"""With `Shard.check_calls`, a mistake that Python finds on one rank is an error on all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import _core
from ._arguments import Linear
from ._arrays import FreedStorage
from ._contexts import pool_for
from ._engine import SharedMistake
from ._ranks import Ranks
from ._shard import Shard

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def _share(shard: Shard, logits: object, error: str) -> None:
    """Meets the other ranks where the library compares their calls, on the logits' device."""
    first = logits.hidden if isinstance(logits, Linear) else logits
    if isinstance(first, Tensor) and first.is_cuda:
        device = first.device
    elif dist.get_backend(shard.group) == "nccl":
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        device = torch.device("cpu")
    ranks = Ranks({"group_name": shard._group_name}, 0)
    pool_for(device, {}, 0).use(_core.Context.share_error, ranks, error)


def sharing_mistakes(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        shard = options.get("shard")
        if not isinstance(shard, Shard) or not shard.check_calls or torch.compiler.is_compiling():
            return function(*arguments, **options)
        try:
            return function(*arguments, **options)
        except (TypeError, ValueError, FreedStorage) as error:
            if not isinstance(error, SharedMistake):
                _share(shard, arguments[0] if arguments else options.get("logits"), str(error))
            raise

    return wrapper
