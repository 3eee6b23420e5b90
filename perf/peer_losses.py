"""Each library's way to the loss and gradients of a case, for those that can be imported."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kloss
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Data:
    """With a `weight`, `student` and `teacher` are hidden states; without, they are logits."""

    kind: Any  # "labels", "policy", or a divergence
    student: Tensor
    labels: Tensor
    teacher: Any = None
    weight: Any = None
    teacher_weight: Any = None
    advantages: Any = None

    def differentiate(self, loss: Tensor) -> Result:
        inputs = [self.student] if self.weight is None else [self.student, self.weight]
        return loss.detach(), list(torch.autograd.grad(loss, inputs))


Result = tuple[Tensor, list[Tensor]]
Step = Callable[[], Result]


def _module(name: str) -> Any:
    return importlib.import_module(name)


def _clipped(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """The old policy gave each token a log-probability of -16."""
    ratio = (log_prob + 16).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def _kloss(data: Data, inplace: bool) -> Step:
    options: Any = {"inplace": inplace}

    def source(values: Tensor, weight: Tensor | None) -> Tensor | kloss.Linear:
        return values if weight is None else kloss.Linear(values, weight)

    def step() -> Result:
        student = source(data.student, data.weight)
        if data.kind == "labels":
            return data.differentiate(kloss.cross_entropy(student, data.labels, **options))
        if data.kind == "policy":
            result = kloss.token_loss(
                student,
                data.labels,
                lambda terms, own: _clipped(terms.log_prob, own),
                data.advantages,
                **options,
            )
            return data.differentiate(result.loss)
        teacher = source(data.teacher, data.teacher_weight)
        return data.differentiate(kloss.divergence(student, teacher, data.kind, **options))

    return step


def _plain_loss(data: Data) -> Tensor:
    def logits(values: Tensor, weight: Tensor | None) -> Tensor:
        return (values if weight is None else F.linear(values, weight)).float()

    if data.kind == "labels":
        return F.cross_entropy(logits(data.student, data.weight), data.labels)
    if data.kind == "policy":
        losses = F.cross_entropy(logits(data.student, data.weight), data.labels, reduction="none")
        return _clipped(-losses, data.advantages).mean()
    log_q = logits(data.student, data.weight).log_softmax(-1)
    log_p = logits(data.teacher, data.teacher_weight).log_softmax(-1)

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return F.kl_div(second, first, reduction="batchmean", log_target=True)

    if data.kind == "jsd":
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return (kl(log_p, log_m) + kl(log_q, log_m)) / 2
    return kl(log_p, log_q) if data.kind == "forward_kl" else kl(log_q, log_p)


def _eager(data: Data) -> Step | None:
    """On a GPU, torch.compile stands for PyTorch."""
    return None if data.student.is_cuda else lambda: data.differentiate(_plain_loss(data))


def _compiled(data: Data) -> Step:
    torch.compiler.reset()
    loss = torch.compile(_plain_loss, dynamic=False)
    return lambda: data.differentiate(loss(data))


def _liger(data: Data) -> Step | None:
    liger = _module("liger_kernel.transformers.functional")
    linear = data.weight is not None

    def loss() -> Any:
        if data.kind == "labels" and linear:
            return liger.liger_fused_linear_cross_entropy(data.student, data.weight, data.labels)
        if data.kind == "labels":
            return liger.liger_cross_entropy(data.student, data.labels)
        if linear:
            layers = (data.student, data.weight, data.teacher, data.teacher_weight)
            return liger.liger_fused_linear_jsd(*layers)
        return liger.liger_jsd(data.student.log_softmax(-1), data.teacher.log_softmax(-1))

    return (lambda: data.differentiate(loss())) if data.kind in ("labels", "jsd") else None


def _liger_cute(data: Data) -> Step | None:
    if data.kind == "policy":
        ops = _module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
        losses = ops.LigerFusedLinearScaledCrossEntropyFunction.apply
        return lambda: data.differentiate(
            _clipped(-losses(data.student, data.weight, data.labels), data.advantages).mean()
        )
    if data.weight is None or data.kind != "labels":
        return None
    module = _module("liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90")
    function = module.liger_fused_linear_cross_entropy_sm90
    return lambda: data.differentiate(function(data.student, data.weight, data.labels))


def _quack(data: Data, chunk: int) -> Step | None:
    if data.weight is None or data.kind != "labels":
        return None
    function = _module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    return lambda: data.differentiate(
        function(data.student, data.weight, data.labels, chunk, tuned=False)
    )


def _fast_llm(data: Data) -> Step | None:
    function = _module(
        "fast_llm.functional.triton.entropy_loss"
    ).triton_entropy_loss_forward_backward
    labels = data.kind == "labels"
    options = {} if labels else {"target_format": "logits", "entropy_loss_type": data.kind}

    def step() -> Result:
        target = data.labels if labels else data.teacher
        loss, _, gradient = function(
            data.student.detach(), target, None, grad_output=1.0, **options
        )
        return loss, [gradient]

    return step if data.weight is None and data.kind != "jsd" else None


def _transformer_engine(data: Data) -> Step | None:
    function = _module("transformer_engine.pytorch").parallel_cross_entropy
    if data.weight is not None or data.kind != "labels":
        return None
    return lambda: data.differentiate(function(data.student[None], data.labels[None], 0.0, True))


def _cut_cross_entropy(data: Data) -> Step | None:
    function = _module("cut_cross_entropy").linear_cross_entropy
    if data.weight is None or data.kind != "labels":
        return None
    return lambda: data.differentiate(function(data.student, data.weight, data.labels))


ANYWHERE: dict[str, Callable[[Data], Step | None]] = {
    "kloss": lambda data: _kloss(data, inplace=data.weight is None),
    "kloss, default mode": lambda data: (
        _kloss(data, inplace=False) if data.weight is None else None
    ),
    "PyTorch": _eager,
    "torch.compile": _compiled,
}
ON_A_GPU: dict[str, Callable[[Data], Step | None]] = {
    "Liger": _liger,
    "Liger CuTe": _liger_cute,
    # quack fails on a chunk of rows that is as long as the hidden size.
    "quack, 4224 rows": lambda data: _quack(data, 4224),
    "quack, 8192 rows": lambda data: _quack(data, 8192),
    "Fast-LLM": _fast_llm,
    "TransformerEngine": _transformer_engine,
    "Cut Cross-Entropy": _cut_cross_entropy,
}
