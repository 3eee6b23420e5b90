"""Replaces the JSD of `liger_kernel.chunked_loss`.

`compiled` and `chunk_size` tune Liger's loop, and change nothing here.
"""

from __future__ import annotations

from torch import Tensor

from .._conventions import expect_tensors
from .._names import with_names
from ._shared import DISTILLATION_NAMES, ModuleWithOptions, head, linear_objective

__all__ = ["LigerFusedLinearJSDLoss", "liger_fused_linear_jsd"]


@with_names(
    DISTILLATION_NAMES
    | {
        "labels": "true_labels",
        "label_weight": "weight_hard_loss",
        "divergence_weight": "weight_soft_loss",
        "distillation_temperature": "temperature",
    }
)
def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    true_labels: Tensor,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    compiled: bool = True,
    chunk_size: int = 1024,
    return_soft_hard_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Hard labels at temperature 1, beside the JSD at `temperature`."""
    expect_tensors(
        true_labels=true_labels, teacher_input=teacher_input, teacher_weight=teacher_weight
    )
    result = linear_objective(
        head(student_input, student_weight, student_bias),
        true_labels,
        head(teacher_input, teacher_weight, teacher_bias).detach(),
        "jsd",
        label_weight=weight_hard_loss,
        divergence_weight=weight_soft_loss,
        distillation_temperature=temperature,
        beta=beta,
        ignore_index=ignore_index,
        reduced=["cross_entropy", "divergence"] if return_soft_hard_loss else [],
    )
    if return_soft_hard_loss:
        return result.loss, result.reduced["divergence"], result.reduced["cross_entropy"]
    return result.loss


class LigerFusedLinearJSDLoss(ModuleWithOptions):
    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
    ) -> None:
        super().__init__()
        self.keep(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        tensors = (student_input, student_weight, teacher_input, teacher_weight, true_labels)
        return liger_fused_linear_jsd(*tensors, student_bias, teacher_bias, **self.options())
