"""Replaces Liger's JSD, KL and total variation on stored probabilities or their logarithms.

Liger takes these element by element, with no softmax, and differentiates them so. The library's
kernels normalise each row, so these are plain PyTorch, in float32, a few rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._shared import ModuleWithOptions, kept_and_divisor

Formula = Callable[[Tensor, Tensor], Tensor]

# The elements in one block. Its temporaries then take a few hundred MiB.
_ELEMENTS = 1 << 24


def _values(formula: Formula, student: Tensor, teacher: Tensor, kept: Tensor) -> Tensor:
    """An ignored row may hold anything."""
    inputs = [torch.where(kept[..., None], each.float(), 1) for each in (student, teacher.detach())]
    return formula(*inputs) * kept[..., None]


def summed(formula: Formula, student: Tensor, teacher: Tensor, kept: Tensor) -> Tensor:
    def block(*parts: Tensor) -> Tensor:
        return _values(formula, *parts).sum()

    rows = max(1, _ELEMENTS * len(student) // max(student.numel(), 1))
    blocks = zip(student.split(rows), teacher.split(rows), kept.split(rows), strict=True)
    sums = [
        checkpoint(block, *each, use_reentrant=False, preserve_rng_state=False) for each in blocks
    ]
    return torch.stack(sums).sum()


def _reduced(
    formula: Formula,
    student: Tensor,
    teacher: Tensor,
    reduction: str,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    if student.shape != teacher.shape:
        shapes = f"{tuple(student.shape)} and {tuple(teacher.shape)}"
        raise ValueError(f"kloss: input and target must have the same shape, not {shapes}")
    kept, divisor = kept_and_divisor(student, shift_labels, ignore_index, reduction)
    if reduction == "none":
        return _values(formula, student, teacher, kept)
    return summed(formula, student, teacher, kept) / divisor


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    """0 log 0 is 0."""
    return log_a.exp() * torch.where(log_a == -math.inf, 0, log_a - log_b)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    """From the student's log-probabilities, and the teacher's."""
    if not 0 <= beta <= 1:
        raise ValueError(f"kloss: beta is {beta}; it must lie in [0, 1]")

    def formula(log_q: Tensor, log_p: Tensor) -> Tensor:
        if beta in (0, 1):
            return _kl(log_p, log_q) if beta == 0 else _kl(log_q, log_p)
        # The mixture's own dependence on q cancels in the gradient, and so does that of the second
        # factor of q log(q / m).
        fixed = log_q.detach()
        log_m = torch.logaddexp(log_p + math.log(beta), fixed + math.log1p(-beta))
        ratio = torch.where(fixed == -math.inf, 0, fixed - log_m)
        return beta * _kl(log_p, log_m) + (1 - beta) * log_q.exp() * ratio

    return _reduced(formula, input, target, "batchmean", shift_labels, ignore_index).to(input.dtype)


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """From the student's log-probabilities. As in Liger, `size_average` and `reduce` do nothing."""

    def formula(log_q: Tensor, p: Tensor) -> Tensor:
        return (
            _kl(p, log_q)
            if log_target
            else p * torch.where(p == 0, 0, p.clamp(min=eps).log() - log_q)
        )

    return _reduced(formula, input, target, reduction)


def liger_tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """From both models' probabilities."""
    return _reduced(
        lambda q, p: (q - p).abs() / 2, input, target, reduction, shift_labels, ignore_index
    )


class LigerJSD(ModuleWithOptions):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.keep(locals())

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, **self.options())


class LigerKLDIVLoss(torch.nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[arg-type]
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return liger_kl_div(y_pred, y_true, True, True, self.reduction, self.log_target, self.eps)


class LigerTVDLoss(ModuleWithOptions):
    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__()
        self.keep(locals())

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_tvd(p, q, shift_labels, **self.options())
