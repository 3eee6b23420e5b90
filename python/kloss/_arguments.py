"""The public types that describe a loss's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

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
        Under `torch.no_grad()` the result is a constant, as the module's own would be.
        """
        layer = Linear(*layer_of(hidden, module), **options)
        return layer if torch.is_grad_enabled() else constant(layer)


def constant(layer: Linear) -> Linear:
    bias = layer.bias if layer.bias is None else layer.bias.detach()
    return Linear(layer.hidden.detach(), layer.weight.detach(), bias, layer.round_logits)


@dataclass(frozen=True, eq=False)
class Probabilities:
    """A teacher's distribution. Each row is divided by its sum, and a row of zeros adds 0."""

    values: Tensor


@dataclass(frozen=True, eq=False)
class TopK:
    """A teacher's log-probabilities at K `ids` of each token, which differ or are -1 as padding.

    The other columns are one more class ("bucket"), with at least `tail_floor` of the teacher's
    probability; or are left out ("drop"); or have none of the teacher's ("zero"), or of either
    model's ("renormalize"). A token without any id is dropped.

    It can be indexed by tokens, moved with `to`, saved, and batched by a DataLoader.
    """

    ids: Tensor
    log_probs: Tensor
    tail: Literal["bucket", "drop", "zero", "renormalize"] = "bucket"
    tail_floor: float = 1e-8

    def __getitem__(self, index: Any) -> TopK:
        """Indexes the tokens as it would their labels, and keeps all K ids of each."""
        rows = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        return replace(self, ids=self.ids[rows], log_probs=self.log_probs[rows])

    def __len__(self) -> int:
        return len(self.ids[..., 0])

    def to(self, *arguments: Any, **options: Any) -> TopK:
        """As `Tensor.to`. A dtype applies to `log_probs` alone."""
        log_probs = self.log_probs.to(*arguments, **options)
        ids = self.ids.to(log_probs.device, non_blocking=options.get("non_blocking", False))
        return replace(self, ids=ids, log_probs=log_probs)

    def pin_memory(self) -> TopK:
        return replace(self, ids=self.ids.pin_memory(), log_probs=self.log_probs.pin_memory())


def _collate(batch: Sequence[TopK], **_: Any) -> TopK:
    tails = {(each.tail, each.tail_floor) for each in batch}
    if len(tails) > 1:
        raise ValueError(f"kloss: a batch of TopK must have one tail, not {sorted(tails)}")
    ids, log_probs = default_collate([(each.ids, each.log_probs) for each in batch])
    return replace(batch[0], ids=ids, log_probs=log_probs)


default_collate_fn_map[TopK] = _collate
torch.serialization.add_safe_globals([TopK])


Teacher = Tensor | Linear | Probabilities | TopK


@dataclass(frozen=True)
class Transform:
    """`softcap * tanh(scale * x / softcap) / temperature`, or `scale * x / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float | Tensor = 1.0
