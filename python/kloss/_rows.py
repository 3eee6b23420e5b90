"""What policy losses take from a head: each row's label, and perhaps further ids, in one call."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ._arguments import Linear
from ._call import MOST_IDS, Tensors
from ._chosen import ask_for_extras
from ._losses import Options, request_for_rows


def in_hidden_type(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, **options: bool
) -> Linear:
    """The peers cast a float32 master weight, which autocast does with a wider gradient."""
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
    return Linear(hidden, weight, bias, **options)  # type: ignore[arg-type]


def _log_probs(
    logits: Tensor | Linear, ids: Tensor, options: Options, wide_weight_gradient: bool
) -> Tensor:
    """Those of `score`, which has no option for the weight gradient's type."""
    request = request_for_rows("score", logits, options)
    request.add_ids(ids)
    request.fields.update(scores=1, wide_weight_gradient=int(wide_weight_gradient))
    ask_for_extras(request, "log_sum_exp", ())
    return request.evaluate()["log_probs"]


def label_terms(
    logits: Tensor | Linear,
    labels: Tensor,
    extras: Iterable[str],
    options: Options,
    ids: Tensor | None = None,
    ignore_index: int = -100,
    wide_weight_gradient: bool = False,
) -> Tensors:
    """By name: "rows.log_prob", the `extras` of `score`, and "log_probs" at any `ids`."""
    request = request_for_rows("token_terms", logits, options)
    request.add_labels(labels, ignore_index)
    request.fields.update(label_weight=0.0, wide_weight_gradient=int(wide_weight_gradient))
    ask_for_extras(request, "log_prob", extras)
    if ids is None or ids.shape[-1] == 0:
        found = request.evaluate()
        return (
            found
            if ids is None
            else found | {"log_probs": found["rows.log_prob"][..., None][..., :0]}
        )
    first, *others = ids.split(MOST_IDS, -1)
    request.add_ids(first)
    request.fields["scores"] = 1
    found = request.evaluate()
    if others:
        kept: Options = {**options, "mask": labels != ignore_index}
        more = [_log_probs(logits, each, kept, wide_weight_gradient) for each in others]
        found["log_probs"] = torch.cat([found["log_probs"], *more], -1)
    return found
