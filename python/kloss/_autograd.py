"""When the gradient is made, and where it goes, in eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ._engine import empty_aligned_like, empty_result, layer_dtype, rescale, run
from ._settings import (
    INPUTS,
    Settings,
    Tensors,
    adds_weight_gradient,
    differentiable_outputs,
    gradient_names,
    leading,
    named,
    output_names,
    reduces,
    saved_names,
)


def makes_gradient_early(tensors: Tensors, settings: Settings) -> bool:
    """A gradient made in forward can only be multiplied by one number later.

    float16 waits for the loss scale, without which nearly all of its gradient underflows.
    """
    if not settings.gradients or not reduces(settings) or len(differentiable_outputs(settings)) > 1:
        return False
    if adds_weight_gradient(settings):
        return False
    linear = "hidden" in tensors
    dtype = layer_dtype(tensors, settings) if linear else leading(tensors).dtype
    return dtype != torch.float16 and (linear or bool(settings.inplace))


def _gradients(tensors: Tensors, settings: Settings) -> Tensors:
    if "logits" not in tensors:
        return {name: empty_result(name, tensors, settings) for name in gradient_names(settings)}
    logits = tensors["logits"]
    return {"gradient.logits": logits.detach() if settings.inplace else empty_aligned_like(logits)}


class EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        keep_alive: object,
        weight_grad: Tensor | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        tensors = named(inputs)
        outputs = {name: empty_result(name, tensors, settings) for name in output_names(settings)}
        ctx.early = makes_gradient_early(tensors, settings)
        ctx.gradients = _gradients(tensors, settings) if ctx.early else {}
        names = [] if ctx.early else saved_names(settings)
        saved = {name: empty_result(name, tensors, settings) for name in names}
        verb = "forward_backward" if ctx.early else "forward"
        run(verb, tensors | outputs | saved | ctx.gradients, settings)
        if ctx.early and settings.inplace:
            increment_version(tensors["logits"])

        ctx.settings, ctx.keep_alive, ctx.spent = settings, keep_alive, False
        # Not saved, because other calls may add to it before this one's backward.
        ctx.added = {} if weight_grad is None else {"gradient.weight": weight_grad}
        ctx.kept_is_spent = False
        # Overwritten logits are saved only so that autograd notices a later change to them.
        needed = (
            {"logits": tensors["logits"]} if ctx.early and settings.inplace else tensors | saved
        )
        # Autograd refuses to save what was made in inference mode, such as a teacher's logits.
        ctx.constants = {name: each for name, each in needed.items() if each.is_inference()}
        ctx.names = [name for name in needed if name not in ctx.constants]
        ctx.save_for_backward(*[needed[name] for name in ctx.names])
        ctx.set_materialize_grads(False)
        results = tuple(outputs.values())
        ctx.mark_non_differentiable(*results[len(differentiable_outputs(settings)) :])
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        settings: Settings = ctx.settings
        if ctx.spent:
            raise RuntimeError(
                "kloss: inplace=True has overwritten the logits, so there is no second backward"
            )
        if torch.is_grad_enabled():
            raise RuntimeError("kloss has no second derivatives, so it refuses create_graph=True")
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.constants
        given = {
            "upstream." + name: value
            for name, value in zip(differentiable_outputs(settings), upstream, strict=False)
            if value is not None
        } or {"upstream.loss": leading(tensors).new_zeros((), dtype=torch.float32)}

        # Autograd takes over a gradient without copying it only if nothing else refers to it.
        gradients, ctx.gradients = ctx.gradients, {}
        if gradients:
            rescale(list(gradients.values()), given["upstream.loss"])
        else:
            gradients = _gradients(tensors, settings)
            verb = "forward_backward" if ctx.early else "backward"
            if ctx.kept_is_spent:
                tensors.pop("kept", None)
            ctx.kept_is_spent = True
            run(verb, tensors | given | gradients | ctx.added, settings)
            for buffer in ctx.added.values():
                increment_version(buffer)
        if settings.inplace:
            ctx.spent = True
            increment_version(tensors["logits"])
        return (None, None, None, *(gradients.get("gradient." + name) for name in INPUTS))
