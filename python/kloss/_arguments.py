"""The public types that describe a loss's inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from ._modules import layer_of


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

    @staticmethod
    def of(hidden: Tensor, module: nn.Module, **options: Any) -> Linear:
        """The logits `module(hidden)`, for an `nn.Linear` or a PEFT wrapper of one.

        A module whose forward cannot be reproduced is refused. `options` are the other fields.
        """
        return Linear(*layer_of(hidden, module), **options)


@dataclass(frozen=True, eq=False)
class Probabilities:
    """A teacher's distribution. Each row is divided by its sum."""

    values: Tensor


@dataclass(frozen=True, eq=False)
class TopK:
    """A teacher's log-probabilities at K `ids` of each token, which differ or are -1 as padding.

    The other columns are one more class ("bucket"), with at least `tail_floor` of the teacher's
    probability; or are left out ("drop"); or have none of the teacher's ("zero"), or of either
    model's ("renormalize").
    """

    ids: Tensor
    log_probs: Tensor
    tail: Literal["bucket", "drop", "zero", "renormalize"] = "bucket"
    tail_floor: float = 1e-8


Teacher = Tensor | Linear | Probabilities | TopK


@dataclass(frozen=True)
class Transform:
    """`softcap * tanh(scale * x / softcap) / temperature`, or `scale * x / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float | Tensor = 1.0
