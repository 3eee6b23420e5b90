"""Replaces the losses of `liger_kernel.transformers.functional`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kloss import Linear, objective

from .._conventions import expect_tensors
from .._names import with_names
from ._distillation import liger_fused_linear_kl_div
from ._elementwise import liger_jsd, liger_kl_div, liger_tvd
from ._output import CrossEntropyOutput, output_type
from ._policy import liger_fused_linear_scaled_cross_entropy_tp
from ._shared import DISTILLATION_NAMES, head, linear_objective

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


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _cross_entropy(
    logits: Tensor | Linear,
    target: Tensor,
    dtypes: tuple[torch.dtype, torch.dtype],
    extras: tuple[bool, bool, bool],
    **options: Any,
) -> Tensor | CrossEntropyOutput:
    """`dtypes` are those of the loss and the z-loss; `extras` the three `return_` flags."""
    expect_tensors(target=target)
    with_z, with_accuracy, with_tokens = extras
    reduces = options["reduction"] != "none"
    options["reduced" if reduces else "rows"] = ["z_loss"] if with_z else []
    options.update(detach_rows=True, argmax=with_accuracy or with_tokens)
    if isinstance(logits, Linear):
        result = linear_objective(logits, target, **options)
    else:
        result = objective(logits, target, **options)
    loss, argmax = result.loss.to(dtypes[0]), result.argmax
    if not any(extras):
        return loss
    output = output_type()(loss, predicted_tokens=argmax if with_tokens else None)
    if with_z:
        z_loss = (result.reduced if reduces else result.rows)["z_loss"]
        if not reduces and options.get("row_weights") is not None:
            z_loss = z_loss * options["row_weights"]
        output.z_loss = (options["z_loss"] * z_loss).to(dtypes[1])
    if with_accuracy:
        assert argmax is not None
        if _is_dtensor(argmax) and not _is_dtensor(target):
            raise TypeError(
                "kloss: with DTensor logits, return_token_accuracy needs DTensor labels"
            )
        right = ((argmax == target) & (argmax >= 0)).float()
        output.token_accuracy = right.sum() / result.kept_rows.clamp(min=1) if reduces else right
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
    return _cross_entropy(
        input,
        target,
        (loss_dtype or input.dtype, loss_dtype or input.dtype),
        (return_z_loss, return_token_accuracy, return_predicted_tokens),
        class_weights=weight,
        label_smoothing=label_smoothing,
        z_loss=lse_square_scale,
        ignore_index=ignore_index,
        softcap=softcap,
        reduction=reduction,
        inplace=in_place,
    )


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
    student = head(input, weight, bias, accum_dtype)
    options: dict[str, Any] = {"ignore_index": ignore_index, "softcap": softcap}
    if use_token_scaling:
        # Each token weighs as much as its label is likely, which takes a pass of its own.
        with torch.no_grad():
            losses = linear_objective(student, target, reduction="none", **options).loss
        options["row_weights"] = (-losses).exp()
    return _cross_entropy(
        student,
        target,
        (torch.float32, input.dtype),
        (return_z_loss, return_token_accuracy, return_predicted_tokens),
        class_weights=ce_weight,
        label_smoothing=label_smoothing,
        z_loss=lse_square_scale,
        reduction=reduction,
        **options,
    )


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
    expect_tensors(teacher_input=teacher_input, teacher_weight=teacher_weight)
    mask = None if shift_labels is None else shift_labels != ignore_index
    # Here Liger does not round its logits.
    student = Linear(student_input, student_weight, float32_sums=accum_dtype == torch.float32)
    teacher = Linear(teacher_input, teacher_weight).detach()
    return linear_objective(
        student, teacher=teacher, kind="jsd", beta=jsd_beta, temperature=temperature, mask=mask
    ).loss
