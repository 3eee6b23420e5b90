"""Replaces the losses of `liger_kernel.transformers.functional`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._arguments import Linear
from ..._call import NO_REDUCTION, has_placements
from ..._request import Request
from .._names import with_names
from ._distillation import liger_fused_linear_kl_div
from ._elementwise import liger_jsd, liger_kl_div, liger_tvd
from ._output import CrossEntropyOutput, output_type
from ._policy import liger_fused_linear_scaled_cross_entropy_tp
from ._shared import DISTILLATION_NAMES, head, linear_request

__all__ = [
    "CrossEntropyOutput",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_fused_linear_scaled_cross_entropy_tp",
    "liger_jsd",
    "liger_kl_div",
    "liger_tvd",
]

_LABEL_NAMES = {"labels": "target", "z_loss": "lse_square_scale"}
_LAYER_NAMES = {"Linear.hidden": "input", "Linear.weight": "weight", "Linear.bias": "bias"}


def _cross_entropy(
    request: Request,
    target: Tensor,
    smoothing: float,
    z_weight: float,
    dtypes: tuple[torch.dtype, torch.dtype],
    extras: tuple[bool, bool, bool],
) -> Tensor | CrossEntropyOutput:
    """`dtypes` are those of the loss and the z-loss; `extras` the three `return_` flags."""
    with_z, with_accuracy, with_tokens = extras
    reduces = request.fields["reduction"] != NO_REDUCTION
    terms = ["z_loss"] if with_z else []
    request.ask_for(rows=[] if reduces else terms, reduced=terms if reduces else [])
    request.fields.update(label_smoothing=smoothing, z_weight=z_weight, detached_rows=1)
    request.fields.update(argmax=int(with_accuracy or with_tokens), row_count=int(with_accuracy))
    found = request.evaluate()
    loss = found["loss"].to(dtypes[0])
    if not any(extras):
        return loss
    output = output_type()(loss, predicted_tokens=found["argmax"] if with_tokens else None)
    if with_z:
        z_loss = found["reduced.z_loss"] if reduces else found["rows.z_loss"]
        if not reduces and "row_weights" in request.tensors:
            z_loss = z_loss * request.tensors["row_weights"].view(z_loss.shape)
        output.z_loss = (z_weight * z_loss).to(dtypes[1])
    if with_accuracy:
        if has_placements(found["argmax"]) and not has_placements(target):
            raise TypeError(
                "kloss: with DTensor logits, return_token_accuracy needs DTensor labels"
            )
        right = ((found["argmax"] == target) & (found["argmax"] >= 0)).float()
        output.token_accuracy = right.sum() / found["count"].clamp(min=1) if reduces else right
    return output


@with_names(_LABEL_NAMES | {"logits": "input", "class_weights": "weight"})
def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    """With `in_place`, this writes the gradient over `input` if nothing else needs that."""
    if loss_dtype not in (None, torch.float32):
        raise ValueError(f"kloss: loss_dtype is {loss_dtype}; it must be None or torch.float32")
    if size_average is not None or reduce is not None:
        raise ValueError("size_average and reduce have no effect in Liger; use reduction")
    request = Request(input, softcap=softcap, reduction=reduction, inplace=in_place)
    request.add_labels(target, ignore_index, weight)
    extras = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    dtypes = (loss_dtype or input.dtype, loss_dtype or input.dtype)
    return _cross_entropy(request, target, label_smoothing, lse_square_scale, dtypes, extras)


@with_names(_LABEL_NAMES | _LAYER_NAMES | {"class_weights": "ce_weight"})
def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    student = head(input, weight, bias)
    scaling = None
    if use_token_scaling:
        # Each token weighs as much as its label is likely, which takes a pass of its own.
        with torch.no_grad():
            request = linear_request(student, None, softcap=softcap, reduction="none")
            request.add_labels(target, ignore_index)
            scaling = (-request.evaluate()["loss"]).exp()
    request = linear_request(
        student, accum_dtype, softcap=softcap, reduction=reduction, row_weights=scaling
    )
    request.add_labels(target, ignore_index, ce_weight)
    extras = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    dtypes = (torch.float32, input.dtype)
    return _cross_entropy(request, target, label_smoothing, lse_square_scale, dtypes, extras)


@with_names(DISTILLATION_NAMES | {"mask": "shift_labels", "beta": "jsd_beta"})
def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    mask = None if shift_labels is None else shift_labels != ignore_index
    # Here Liger does not round its logits.
    student = Linear(student_input, student_weight)
    request = linear_request(student, accum_dtype, temperature=temperature, mask=mask)
    request.add_teacher(Linear(teacher_input, teacher_weight), "jsd", None)
    request.fields["beta"] = jsd_beta
    return request.evaluate()["loss"]
