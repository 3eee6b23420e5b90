"""Replaces Liger's fused KL, and its cross-entropy with total variation."""

from __future__ import annotations

import torch
from torch import Tensor

from kloss import Probabilities, Transform, objective

from .._conventions import expect_tensors
from .._names import with_names
from ._elementwise import summed
from ._shared import DISTILLATION_NAMES, ModuleWithOptions, head, kept_and_divisor, linear_objective

_DEFAULT_EPS = 1e-10


@with_names(DISTILLATION_NAMES | {"teacher": "target", "mask": "shift_labels"})
def liger_fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = _DEFAULT_EPS,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """Liger does not divide a row of `target` by its sum a. Its KL is a KL(p / a, q) + a log a."""
    if reduction == "none":
        raise ValueError("kloss: reduction='none' is not supported here; use LigerKLDIVLoss")
    kept, divisor = kept_and_divisor(target, shift_labels, ignore_index, reduction)
    target = target.detach()
    mass = torch.where(kept, target.sum(-1, dtype=torch.float32), 0)
    result = linear_objective(
        head(student_input, student_weight, None, accum_dtype),
        teacher=Probabilities(target),
        kind="forward_kl",
        teacher_transform=Transform(),
        temperature=temperature,
        mask=mass != 0,
        row_weights=mass,
        divisor=divisor,
    )
    constant = torch.xlogy(mass, mass).sum()
    # Liger's default eps adds less than 4e-11 for each column, which is left out.
    if eps > _DEFAULT_EPS:
        constant += summed(
            lambda p, _: torch.xlogy(p, eps / p.clamp(1e-30, eps)), target, target, kept
        )
    return result.loss + constant / divisor


class LigerFusedLinearKLDivLoss(ModuleWithOptions):
    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = _DEFAULT_EPS,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.keep(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        tensors = (student_input, student_weight, target, shift_labels)
        return liger_fused_linear_kl_div(*tensors, **self.options())


class LigerFusedCETVDLoss(ModuleWithOptions):
    ignore_index: int

    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__()
        self.keep(locals())

    @with_names({"logits": "student_logits", "teacher": "teacher_logits", "labels": "target"})
    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's cross-entropy and total variation."""
        expect_tensors(student_logits=student_logits, teacher_logits=teacher_logits, target=target)
        if student_logits.shape != teacher_logits.shape:
            raise ValueError(
                f"kloss: student_logits and teacher_logits must have the same shape, not "
                f"{tuple(student_logits.shape)} and {tuple(teacher_logits.shape)}"
            )
        rows = objective(
            student_logits,
            target,
            teacher_logits.detach(),
            "tvd",
            rows=["cross_entropy", "divergence"],
            ignore_index=self.ignore_index,
            reduction="none",
        ).rows
        return rows["cross_entropy"], rows["divergence"]
