"""What the contenders of the comparison share, and the two that take every case."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import kloss
import torch
from peer_problem import Problem, Result, clipped
from torch import Tensor

Step = Callable[[], Result]
# Each of a library's ways to solve a problem, by the name of its setting.
Settings = dict[str, Step]
Losses = dict[str, Callable[[Problem], Tensor]]
Library = Callable[[Problem], Settings]


def find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def differentiating(problem: Problem, losses: Losses) -> Settings:
    def step(loss: Callable[[Problem], Tensor]) -> Result:
        device = problem.student.device.type
        with torch.autocast(device, torch.bfloat16, problem.batch == "autocast"):
            value = loss(problem)
        return problem.differentiate(value)

    return {setting: partial(step, loss) for setting, loss in losses.items()}


def as_peer(losses_of: Callable[[Problem], Losses]) -> Library:
    """On a batch with prompts, a peer may also get only the rows that have labels."""

    def on_picked_rows(loss: Callable[[Problem], Tensor], problem: Problem) -> Tensor:
        return loss(problem.with_labelled_rows())

    def settings(problem: Problem) -> Settings:
        losses = losses_of(problem)
        if problem.has_prompts:
            losses |= {
                f"{setting}, rows picked": partial(on_picked_rows, loss)
                for setting, loss in losses.items()
            }
        return differentiating(problem, losses)

    return settings


def kloss_loss(problem: Problem, **options: Any) -> Tensor:
    def source(values: Tensor, weight: Tensor | None) -> Tensor | kloss.Linear:
        return values if weight is None else kloss.Linear(values, weight)

    def of_tokens(terms: kloss.TokenTerms, *policy: Tensor) -> Tensor:
        return clipped(terms.log_prob, *policy)

    if problem.adapted_head is None:
        student = source(problem.student, problem.weight)
    else:
        student = kloss.Linear.of(problem.student, problem.adapted_head)
    if problem.kind == "labels":
        return kloss.cross_entropy(student, problem.labels, **options)
    if problem.needs_log_probs:
        terms = kloss.token_terms(student, problem.labels, among=problem.among)
        return of_tokens(terms, *problem.policy).mean()
    if problem.kind == "policy":
        return kloss.token_loss(student, problem.labels, of_tokens, *problem.policy).loss
    teacher = source(problem.teacher, problem.teacher_weight)
    return kloss.divergence(student, teacher, problem.kind, **options)


def _pytorch(problem: Problem) -> Losses:
    torch.compiler.reset()
    losses: Losses = {"compiled": torch.compile(Problem.plain_loss, dynamic=False)}
    if not problem.student.is_cuda:
        losses["eager"] = Problem.plain_loss
    # Without these options, PyTorch's linear_cross_entropy materializes all logits.
    chunked = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if chunked and problem.kind == "labels" and problem.weight is not None and not problem.adapter:
        fused = find("torch.nn.functional", "linear_cross_entropy")
        losses["linear_cross_entropy"] = lambda p: fused(*p.head, p.labels, options=chunked())
    return losses


FOR_EVERY_CASE: dict[str, Library] = {
    "kloss": lambda problem: differentiating(problem, {"": kloss_loss}),
    "PyTorch": as_peer(_pytorch),
}
