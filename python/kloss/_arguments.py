"""The public types that describe a loss's inputs."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ._contexts import forget_shard


@dataclass(frozen=True, eq=False)
class Linear:
    """Logits that are never stored whole: `hidden @ weight.T + bias`.

    They are float32, unless `round_logits` rounds them to the weight's type as a separate layer
    would. With `keep`, a forward that leaves the gradient to backward holds on to what spares that
    a GEMM. With `weight_grad`, backward adds the weight's gradient there, and returns none.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    round_logits: bool = False
    keep: bool = False
    weight_grad: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Probabilities:
    """A teacher's distribution. Each row is divided by its sum."""

    values: Tensor


@dataclass(frozen=True)
class Transform:
    """`softcap * tanh(scale * x / softcap) / temperature`, or `scale * x / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0


_shard_numbers = itertools.count(1)


class Shard:
    """This rank holds the columns from `start`, of a vocabulary that is split over `group`.

    Keep it from step to step: its first use at each width checks, collectively, that the ranks'
    columns cover the vocabulary. With `partial_hidden`, a Linear's hidden gradient is not summed
    over the ranks. With `check_calls`, every call first compares its arguments across the ranks.
    """

    def __init__(
        self,
        start: int,
        group: dist.ProcessGroup | None = None,
        *,
        partial_hidden: bool = False,
        check_calls: bool = False,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        if group is None:
            raise ValueError("kloss.Shard needs torch.distributed.init_process_group first")
        self.start = start
        self.group = group
        self.partial_hidden = partial_hidden
        self.check_calls = check_calls
        self._group_name: str = group.group_name
        # A rank cannot tell from its own columns whether another's have changed. So each new
        # Shard is checked anew; number 0 is known by its columns alone.
        self._number = 0
        if not torch.compiler.is_compiling():
            self._number = next(_shard_numbers)
            weakref.finalize(self, forget_shard, self._number)
