"""Lets lazy logits outlive FSDP2's hold on the head's weight, with no copy of that."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from .._linear import Linear
from .._runtime.torch_private import eagerly, fsdp_modules_that_free, shared_until_written
from .snapshot import Snapshot
from .tape import Tape


@eagerly
def outlive_fsdp(model: nn.Module, tape: Tape, is_end: bool) -> None:
    """Takes over the gathered memory, just before FSDP frees it.

    If the head's FSDP unit is inside the model, FSDP frees the weight when the head returns. If the
    unit is the model or holds it, that happens when the model returns, and `is_end` is then true.
    The clone shares the memory until FSDP lets go of it. A use before that would copy it.
    """

    def is_due(part: Tensor) -> bool:
        unit = fsdp_modules_that_free(part)
        return bool(unit) and any(model in each.modules() for each in unit) == is_end

    def held(layer: Linear) -> Linear:
        if weight is not None:
            columns = weight if len(weight) == len(layer.weight) else weight[: len(layer.weight)]
            layer = replace(
                layer, weight=columns if layer.weight.requires_grad else columns.detach()
            )
        return layer if layer.bias is None else replace(layer, bias=layer.bias.clone())

    tape.expect_unchanged(may_wait=False)
    whole = tape.layers[0].weight
    with torch.enable_grad():
        weight = shared_until_written(whole) if is_due(whole) else None
    tape.change_layers(held)
    tape.snapshot = Snapshot(tape.layers[0])
