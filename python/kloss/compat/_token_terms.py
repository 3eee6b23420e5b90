"""What policy losses take from a head: each row's label, and perhaps further ids, in one call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kloss import MOST_IDS, Linear, objective


def in_hidden_type(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Linear:
    """Casts a float32 master weight, as other libraries do. Under autocast, kloss does that."""
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
    return Linear(hidden, weight, bias, **options)


def label_terms(
    layer: Linear, labels: Tensor, extras: Iterable[str], ids: Tensor | None = None, **options: Any
) -> dict[str, Tensor]:
    """By name: "log_prob", the `extras`, and "log_probs" at any number of `ids`."""

    def rows(names: list[str], ids: Tensor | None = None) -> dict[str, Tensor]:
        return objective(
            layer, labels, label_weight=0.0, rows=names, ids=ids, reduction="none", **options
        ).rows

    if ids is None or ids.shape[-1] == 0:
        found = rows(["log_prob", *extras])
        if ids is not None:
            found["log_probs"] = found["log_prob"][..., None][..., :0]
        return found
    first, *others = ids.split(MOST_IDS, -1)
    found = rows(["log_prob", "log_probs", *extras], first)
    if others:
        more = [rows(["log_probs"], each)["log_probs"] for each in others]
        found["log_probs"] = torch.cat([found["log_probs"], *more], -1)
    return found
