"""Warnings about calls that are allowed, but are nearly always mistakes."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import Linear, Probabilities, Teacher, TopK
from ._call import width_of
from ._messages import warn
from ._request import Request

_IDLE_VALUES = {"label_weight": (1, 0), "divergence_weight": (1, 0), "ignore_index": (-100,)}


def _differs(value: object, *usual: float) -> bool:
    """To read a tensor might wait for the GPU."""
    return isinstance(value, Tensor) or all(value != each for each in usual)


def about_teacher(request: Request, teacher: Teacher) -> None:
    if isinstance(teacher, Linear):
        parts = [teacher.hidden, teacher.weight, teacher.bias]
    elif isinstance(teacher, TopK):
        parts = [teacher.log_probs]
    else:
        parts = [teacher.values if isinstance(teacher, Probabilities) else teacher]
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in parts):
        warn(
            "the teacher requires a gradient, but gets none. Detach it, or freeze it with "
            "requires_grad_(False)"
        )
    if isinstance(teacher, TopK) or "vocab_size" in request.fields:
        return
    if width_of(request.tensors, "teacher_") > width_of(request.tensors):
        warn(
            "the teacher is wider than the student, so its last columns are left out. If they are "
            "padding, say so with vocab_size"
        )


def about_cold_teacher(divergence_temperature: float) -> None:
    if _differs(divergence_temperature, 1):
        warn(
            "divergence_temperature softens the student but not the teacher. To soften both, use "
            "distillation_temperature; otherwise give a teacher_transform"
        )


def about_beta(beta: float, kind: str | None) -> None:
    if kind != "jsd" and _differs(beta, 0.5):
        warn("beta has no effect unless kind is 'jsd'. Leave it out")


def about_absent(target: str, **options: float) -> None:
    for name, value in options.items():
        if _differs(value, *_IDLE_VALUES[name]):
            warn(f"{name} has no effect without the argument {target}. Give that, or leave it out")
