"""Replaces Liger's fused KL, and its cross-entropy with total variation."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._arguments import Probabilities, Transform
from ..._request import Request
from .._names import with_names
from ._elementwise import summed
from ._shared import DISTILLATION_NAMES, ModuleWithOptions, head, kept_and_divisor, linear_request

_USUAL_EPS = 1e-10


@with_names(DISTILLATION_NAMES | {"teacher": "target", "mask": "shift_labels"})
def liger_fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = _USUAL_EPS,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """Liger does not divide a row of `target` by its sum a. Its KL is a KL(p / a, q) + a log a."""
    if reduction == "none":
        raise ValueError("kloss: reduction='none' is not supported here; use LigerKLDIVLoss")
    kept, divisor = kept_and_divisor(target, shift_labels, ignore_index, reduction)
    target = target.detach()
    mass = torch.where(kept, target.sum(-1, dtype=torch.float32), 0)
    options = {"mask": mass != 0, "row_weights": mass, "divisor": divisor}
    request = linear_request(
        head(student_input, student_weight), accum_dtype, temperature=temperature, **options
    )
    request.add_teacher(Probabilities(target), "forward_kl", Transform())
    constant = torch.xlogy(mass, mass).sum()
    # The usual one adds less than 4e-11 for each column.
    if eps > _USUAL_EPS:
        constant += summed(
            lambda p, _: torch.xlogy(p, eps / p.clamp(1e-30, eps)), target, target, kept
        )
    return request.evaluate()["loss"] + constant / divisor


class LigerFusedLinearKLDivLoss(ModuleWithOptions):
    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = _USUAL_EPS,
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
        if student_logits.shape != teacher_logits.shape:
            raise ValueError(
                f"kloss: logits and teacher must have the same shape, not "
                f"{tuple(student_logits.shape)} and {tuple(teacher_logits.shape)}"
            )
        request = Request(student_logits, reduction="none")
        request.add_labels(target, self.ignore_index)
        request.add_teacher(teacher_logits, "tvd", None)
        request.ask_for(rows=["cross_entropy", "divergence"])
        found = request.evaluate()
        return found["rows.cross_entropy"], found["rows.divergence"]
