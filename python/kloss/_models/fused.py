"""The uses of deferred logits that kloss computes from their Linear.

Each returns its result, or NotImplemented if it needs the logits' values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._linear import Linear
from .._losses import cross_entropy as kloss_cross_entropy
from .._runtime.call import MOST_IDS
from .._scores import score, token_terms
from .deferred import Deferred, autocast_of
from .model_call import running
from .settings import memory_options

# An ignore_index that no caller uses, so that a negative id is an error, as in PyTorch's gather.
_NO_ID = -(1 << 31)


def _run(logits: Deferred, function: Callable[..., Any], ids: Tensor, **options: Any) -> Any:
    layer = logits.taken()
    with autocast_of([logits]):
        ids = ids.to(layer.hidden.device)
        return function(layer, ids, **options, **memory_options(logits.tape.settings))


def _loss(source: Tensor | Linear, labels: Tensor, **options: Any) -> Tensor:
    call = running.call
    return (kloss_cross_entropy if call is None else call.own_loss)(source, labels, **options)


def cross_entropy(
    logits: Deferred,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """F.cross_entropy. If the logits are materialized, kloss still takes the model's own loss."""
    rank, tape = len(logits.shape), logits.tape
    if target.is_floating_point() or size_average is not None or reduce is not None:
        return NotImplemented
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
    options["label_smoothing"] = label_smoothing
    if not tape.values and rank == (3 if logits.form.has_columns_second else 2):
        weight = None if weight is None else weight.to(logits.layer.hidden.device)
        loss = _run(logits, _loss, target, class_weights=weight, **options)
    elif tape.values and rank == 2 and not tape.call_has_ended:
        loss = _loss(logits.materialized(""), target, class_weights=weight, **options)
    else:
        return NotImplemented
    form = logits.form
    is_float = torch.is_autocast_enabled(form.device.type)
    return loss.to(form.device, torch.float32 if is_float else form.dtype)


def nll_loss(logits: Deferred, *given: Any, **named: Any) -> Any:
    return cross_entropy(logits, *given, **named) if logits.form.is_normalized else NotImplemented


def gather(logits: Deferred, dim: Any, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """As in PyTorch, `index` may cover only the first rows."""
    shape, form = logits.shape, logits.form
    if (
        not form.is_normalized
        or not logits.is_last(dim)
        or index.dim() != len(shape)
        or index.dtype not in (torch.int32, torch.int64)
        or not 1 <= index.shape[-1] <= MOST_IDS
    ):
        return NotImplemented
    if index.shape[:-1] != shape[:-1]:
        logits = logits.index(tuple([slice(size) for size in index.shape[:-1]]))
    if index.shape[-1] == 1:
        found = _run(logits, token_terms, index[..., 0], ignore_index=_NO_ID).log_prob[..., None]
    else:
        found = _run(logits, score, index.masked_fill(index == -1, _NO_ID)).log_probs
    # A copy, since callers mask the result in place.
    return found.to(form.device, form.dtype, copy=True)


def argmax(logits: Deferred, dim: Any = None, keepdim: bool = False) -> Any:
    """Rounds the logits as the head would, so that ties break as in the unpatched model. It cannot
    imitate the rounding of a bias, scale or cap that the model applies after the head."""
    if not logits.is_last(dim):
        return NotImplemented

    rounds = not any(step.method == "add" for step in logits.tape.steps)

    def rounded(layer: Linear, labels: Tensor, **options: Any) -> Tensor:
        return token_terms(replace(layer, round_logits=rounds), labels, **options).argmax

    with torch.no_grad():
        labels = logits.layer.hidden.new_zeros(logits.shape[:-1], dtype=torch.int64)
        found = _run(logits, rounded, labels).to(logits.form.device, torch.int64)
    return found[..., None] if keepdim else found
