"""Replaces Fast-LLM's Triton losses, which return their gradient and bypass autograd.

`block_size` and `num_warps` tune Triton's kernels, and change nothing here.
"""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import Probabilities, Transform
from .._arrays import expect_storage, matrix_view
from .._call import Tensors, output_names
from .._engine import run
from .._ownership import is_plain
from .._request import Request
from .._results import empty_results
from .._shards import equal_shards, without_negatives
from ._names import with_names

__all__ = ["triton_entropy_loss_forward_backward", "triton_z_loss_forward_backward"]

_NAMES = {"mask": "loss_mask", "scale": "logits_scale_factor"}


def _request(
    logits: Tensor,
    mask: Tensor | None,
    group: dist.ProcessGroup | None,
    scale: float,
    divisor: float | Tensor | None,
) -> Request:
    options = equal_shards(logits.shape[-1], group)
    options["mask"] = None if mask is None else mask.reshape(logits.shape[:-1])
    options["scale"] = scale
    divisor = math.prod(logits.shape[:-1]) if divisor is None else divisor
    return Request(logits.detach(), divisor=divisor, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _run(
    request: Request, logits: Tensor, gradient: Tensor | None, differentiates: bool
) -> tuple[Tensors, Tensor | None]:
    if not differentiates:
        return request.evaluate(), gradient
    tensors = request.tensors
    if gradient is not None:
        request.matrix("grad_logits", gradient)
    if not is_plain([*tensors.values(), *([] if gradient is None else [gradient])]):
        return _run_through_autograd(request, gradient)
    options = request.options()
    found = empty_results(output_names(options), tensors, options)
    if gradient is None:
        gradient = logits.new_empty(logits.shape)
    else:
        options["add_to."] = 1
        expect_storage("grad_logits", gradient)
        if matrix_view(gradient) is None or gradient.is_neg() or gradient.device != logits.device:
            raise ValueError(
                f"grad_logits has the strides {gradient.stride()} on {gradient.device}; it must "
                f"be contiguous, on {logits.device}"
            )
    run("forward_backward", tensors, found | {"gradient.logits": gradient}, options)
    return found, gradient


def _run_through_autograd(request: Request, total: Tensor | None) -> tuple[Tensors, Tensor]:
    """For subclasses and modes, which must see the operators."""
    with torch.enable_grad():
        logits = request.tensors["logits"].requires_grad_()
        found = request.evaluate()
        (gradient,) = torch.autograd.grad(found["loss"], logits)
    detached = {name: value.detach() for name, value in found.items()}
    return detached, gradient if total is None else total.add_(gradient)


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
    if entropy_loss_type not in ("cross_entropy", "forward_kl", "reverse_kl"):
        raise ValueError(f"entropy_loss_type is {entropy_loss_type!r}, which Fast-LLM has not")
    term = "cross_entropy" if target_format == "labels" else "divergence"
    if target_format == "labels":
        if entropy_loss_type == "reverse_kl":
            raise ValueError("the reverse KL needs a teacher, not labels")
        target = without_negatives(target.reshape(logits.shape[:-1]))
    elif target.shape[-1:] != logits.shape[-1:]:
        shapes = f"{tuple(logits.shape)} and {tuple(target.shape)}"
        raise ValueError(f"logits and target must have the same number of columns, not {shapes}")
    request = _request(logits, loss_mask, group, logits_scale_factor, divisor)
    if target_format == "labels":
        request.add_labels(target, -100)
    elif target_format == "logits":
        transform = Transform(logits_scale_factor, temperature=temperature)
        request.add_teacher(target, entropy_loss_type, transform)
    elif target_format == "probabilities":
        request.add_teacher(Probabilities(target), entropy_loss_type, None)
    else:
        raise ValueError(f"target_format is {target_format!r}, not labels, logits or probabilities")

    # Each upstream gradient is its term's weight, and the terms are reported without it.
    z_output = None if z is None else z[0]
    weight = grad_output or 0.0
    request.fields.update(label_weight=weight, divergence_weight=weight, z_weight=z_output or 0.0)
    request.ask_for(reduced=[term] if z is None else [term, "z_loss"])
    found, gradient = _run(request, logits, grad_logits, (grad_output, z_output) != (None, None))
    return found["reduced." + term], found.get("reduced.z_loss"), gradient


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
    request = _request(logits, loss_mask, group, logits_scale_factor, divisor)
    request.fields["z_weight"] = grad_output or 0.0
    request.ask_for(reduced=["z_loss"])
    found, gradient = _run(request, logits, grad_logits, grad_output is not None)
    return found["reduced.z_loss"], gradient
