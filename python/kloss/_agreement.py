"""With `Shard.check_calls`, a mistake that Python finds on one rank is an error on all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist

from ._arguments import Shard

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def checks_calls(shard: object) -> bool:
    return isinstance(shard, Shard) and shard.check_calls and not torch.compiler.is_compiling()


def agree(shard: Shard, error: str | None = None) -> None:
    """Raises the first rank's error, if any has one."""
    shard._agreed = True
    errors: list[str | None] = [None] * shard.group.size()
    dist.all_gather_object(errors, error, group=shard.group)
    for rank, text in enumerate(errors):
        if text is not None:
            raise ValueError(f"{text} (on rank {rank})")


def sharing_mistakes(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A call that fails before it reaches `agree` joins the other ranks there."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        shard = options.get("shard")
        if not checks_calls(shard):
            return function(*arguments, **options)
        assert isinstance(shard, Shard)
        shard._agreed = False
        try:
            return function(*arguments, **options)
        except (TypeError, ValueError) as error:
            if not shard._agreed:
                agree(shard, str(error))
            raise

    return wrapper
