"""The forms of a teacher other than logits, and the transform of a teacher's logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ._linear import Linear
from ._runtime.torch_private import default_collate_fn_map


@dataclass(frozen=True, eq=False)
class Probabilities:
    """A teacher's distribution, [..., V]. Each row is divided by its sum; a row of zeros adds 0."""

    values: Tensor


@dataclass(frozen=True, eq=False)
class TopK:
    """A teacher's log-probabilities at K ids of each token.

    It can be indexed by tokens, moved with `to`, saved, and batched by a DataLoader.

    Args:
        ids: [..., K], integers that differ, or -1 as padding. A token without any id is ignored.
        log_probs: [..., K].
        tail: what becomes of the other columns. They are one more class ("bucket"), or are left
            out ("drop"), or have none of the teacher's probability ("zero"), or none of either
            model's ("renormalize").
        tail_floor: the least probability that the teacher gives to the bucket.
    """

    ids: Tensor
    log_probs: Tensor
    tail: Literal["bucket", "drop", "zero", "renormalize"] = "bucket"
    tail_floor: float = 1e-8

    def __getitem__(self, index: Any) -> "TopK":
        """Indexes the tokens as it would their labels, and keeps all K ids of each."""
        rows = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        return replace(self, ids=self.ids[rows], log_probs=self.log_probs[rows])

    def __len__(self) -> int:
        return len(self.ids[..., 0])

    def to(self, *arguments: Any, **options: Any) -> "TopK":
        """As `Tensor.to`. A dtype applies to `log_probs` alone."""
        log_probs = self.log_probs.to(*arguments, **options)
        ids = self.ids.to(log_probs.device, non_blocking=options.get("non_blocking", False))
        return replace(self, ids=ids, log_probs=log_probs)

    def pin_memory(self) -> "TopK":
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
    """`softcap * tanh(scale * x / softcap) / temperature`, or `scale * x / temperature`.

    `temperature` is a number, or a tensor with the logits' leading shape.
    """

    scale: float = 1.0
    softcap: float | None = None
    temperature: float | Tensor = 1.0
