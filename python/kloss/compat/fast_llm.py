"""Replaces Fast-LLM's Triton losses, which return their gradient and bypass autograd.

`block_size` and `num_warps` tune Triton's kernels, and change nothing here.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kloss import Probabilities, Transform, objective

from ._conventions import equal_shards, expect_choice, without_negatives
from ._names import with_names

__all__ = ["triton_entropy_loss_forward_backward", "triton_z_loss_forward_backward"]

_NAMES = {
    "mask": "loss_mask",
    "scale": "logits_scale_factor",
    "gradient": "grad_logits",
    "the gradient of logits": "grad_logits",
    "teacher_transform.temperature": "temperature",
    "label_weight": "grad_output",
    "divergence_weight": "grad_output",
}


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _terms_and_gradient(
    logits: Tensor,
    mask: Tensor | None,
    gradient: Tensor | None,
    differentiates: bool,
    group: dist.ProcessGroup | None,
    divisor: float | Tensor | None,
    **options: Any,
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Each upstream gradient is its term's weight, and the terms are reported without it."""
    accumulate = differentiates and gradient is not None
    if differentiates and gradient is None:
        gradient = logits.new_empty(logits.shape)
    result = objective(
        logits.detach(),
        mask=None if mask is None else mask.reshape(logits.shape[:-1]),
        divisor=math.prod(logits.shape[:-1]) if divisor is None else divisor,
        gradient=gradient.detach() if differentiates and gradient is not None else None,
        accumulate=accumulate,
        **equal_shards(logits.shape[-1], group),
        **options,
    )
    return result.reduced, gradient


@with_names(_NAMES | {"labels": "target", "teacher": "target"})
def triton_entropy_loss_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_logits: Tensor | None = None,
    grad_output: float | None = None,
    group: dist.ProcessGroup | None = None,
    logits_scale_factor: float = 1.0,
    temperature: float = 1.0,
    target_format: str = "labels",
    entropy_loss_type: str = "cross_entropy",
    z: tuple[float | None] | None = None,
    block_size: int | None = None,
    num_warps: int | None = None,
    divisor: float | Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, the z-loss if `z` holds its upstream gradient, and the gradient."""
    kinds = ("cross_entropy", "forward_kl", "reverse_kl")
    expect_choice("entropy_loss_type", entropy_loss_type, kinds)
    expect_choice("target_format", target_format, ("labels", "logits", "probabilities"))
    options: dict[str, Any]
    if target_format == "labels":
        if entropy_loss_type == "reverse_kl":
            raise ValueError("the reverse KL needs a teacher, not labels")
        labels = without_negatives(target.reshape(logits.shape[:-1]))
        term, options = "cross_entropy", {"labels": labels, "label_weight": grad_output or 0.0}
    else:
        if target.shape[-1:] != logits.shape[-1:]:
            shapes = f"{tuple(logits.shape)} and {tuple(target.shape)}"
            raise ValueError(
                f"logits and target must have the same number of columns, not {shapes}"
            )
        term = "divergence"
        options = {"kind": entropy_loss_type, "divergence_weight": grad_output or 0.0}
        if target_format == "logits":
            transform = Transform(logits_scale_factor, temperature=temperature)
            options.update(teacher=target.detach(), teacher_transform=transform)
        else:
            options.update(teacher=Probabilities(target.detach()))
    z_output = None if z is None else z[0]
    options.update(scale=logits_scale_factor, z_loss=z_output or 0.0)
    options.update(reduced=[term] if z is None else [term, "z_loss"])
    differentiates = grad_output is not None or z_output is not None
    terms, gradient = _terms_and_gradient(
        logits, loss_mask, grad_logits, differentiates, group, divisor, **options
    )
    return terms[term], terms.get("z_loss"), gradient


@with_names(_NAMES)
def triton_z_loss_forward_backward(
    logits: Tensor,
    loss_mask: Tensor | None,
    grad_logits: Tensor | None = None,
    grad_output: float | None = None,
    group: dist.ProcessGroup | None = None,
    logits_scale_factor: float = 1.0,
    block_size: int | None = None,
    num_warps: int | None = None,
    divisor: float | Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The z-loss and its gradient."""
    options = {"scale": logits_scale_factor, "z_loss": grad_output or 0.0, "reduced": ["z_loss"]}
    terms, gradient = _terms_and_gradient(
        logits, loss_mask, grad_logits, grad_output is not None, group, divisor, **options
    )
    return terms["z_loss"], gradient
