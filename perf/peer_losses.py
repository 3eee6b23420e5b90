"""Each library's ways to the loss and gradients of a problem, by the name of their setting."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import kloss
import torch
from peer_problem import Problem, Result, clipped
from torch import Tensor

Step = Callable[[], Result]
Settings = dict[str, Step]

# Without these options, PyTorch's linear_cross_entropy materializes all logits.
_CHUNKED = "LinearCrossEntropyOptions"


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _differentiating(problem: Problem, losses: dict[str, Callable[[], Tensor]]) -> Settings:
    def step(loss: Callable[[], Tensor]) -> Result:
        with torch.autocast(
            problem.student.device.type, torch.bfloat16, problem.batch == "autocast"
        ):
            value = loss()
        return problem.differentiate(value)

    return {setting: partial(step, loss) for setting, loss in losses.items()}


def _kloss(problem: Problem, **options: Any) -> Settings:
    def source(values: Tensor, weight: Tensor | None) -> Tensor | kloss.Linear:
        return values if weight is None else kloss.Linear(values, weight)

    def of_tokens(terms: kloss.TokenTerms, *policy: Tensor) -> Tensor:
        return clipped(terms.log_prob, *policy)

    def loss() -> Tensor:
        student = source(problem.student, problem.weight)
        if problem.kind == "labels":
            return kloss.cross_entropy(student, problem.labels, **options)
        if problem.batch in ("terms", "frozen", "among"):
            terms = kloss.token_terms(student, problem.labels, among=problem.among)
            return of_tokens(terms, *problem.policy).mean()
        if problem.kind == "policy":
            return kloss.token_loss(student, problem.labels, of_tokens, *problem.policy).loss
        teacher = source(problem.teacher, problem.teacher_weight)
        return kloss.divergence(student, teacher, problem.kind, **options)

    return _differentiating(problem, {"": loss})


def _kloss_in_place(problem: Problem) -> Settings:
    return _kloss(problem, inplace=True) if problem.weight is None else {}


def _pytorch(problem: Problem) -> Settings:
    torch.compiler.reset()
    losses = {"compiled": partial(torch.compile(Problem.plain_loss, dynamic=False), problem)}
    if problem.batch == "prompts":
        compiled = torch.compile(Problem.plain_loss, dynamic=False)

        def on_picked_rows() -> Tensor:
            rows = (problem.labels >= 0).nonzero()[:, 0]
            return compiled(
                replace(problem, student=problem.student[rows], labels=problem.labels[rows])
            )

        losses["compiled, rows picked"] = partial(on_picked_rows)
    eager: dict[str, Callable[[], Tensor]] = (
        {} if problem.student.is_cuda else {"eager": problem.plain_loss}
    )
    if problem.kind == "labels" and problem.weight is not None and hasattr(torch.nn, _CHUNKED):
        layer = (problem.student, problem.weight, problem.labels)
        options = _find("torch.nn", _CHUNKED)()
        fused = _find("torch.nn.functional", "linear_cross_entropy")
        eager["linear_cross_entropy"] = partial(fused, *layer, options=options)
    return _differentiating(problem, {**losses, **eager})


def _liger_stored(problem: Problem) -> Settings:
    logits, labels = problem.student, problem.labels
    functional = partial(_find, "liger_kernel.transformers.functional")
    if problem.kind == "jsd":
        jsd = functional("liger_jsd")
        return _differentiating(
            problem,
            {"Triton": lambda: jsd(logits.log_softmax(-1), problem.teacher.log_softmax(-1))},
        )
    if problem.kind != "labels":
        return {}

    def operator(module: str) -> Result:
        """It leaves the gradient in the logits. Its backward would only wait for the GPU."""
        forward = _find(f"liger_kernel.ops.{module}", "cross_entropy_forward")
        loss, *_, gradient = forward(logits, labels, None, -100, 0.0, 0.0, "mean", None, False)
        return loss, [gradient]

    return {
        "Triton": partial(operator, "cross_entropy"),
        "CuTe": partial(operator, "cutedsl.ops.cross_entropy"),
    }


def _liger_linear(problem: Problem) -> Settings:
    hidden, weight, labels = problem.student, problem.weight, problem.labels
    functional = partial(_find, "liger_kernel.transformers.functional")
    losses: dict[str, Callable[[], Tensor]] = {}
    if problem.kind == "labels":
        fused = partial(functional("liger_fused_linear_cross_entropy"), hidden, weight, labels)
        # Its chunk is the power of two above rows / ceil(V / (chunk_mem_const * hidden size)).
        for_4096_rows = -(-len(weight) * 3072 // hidden.numel())
        losses = {
            "Triton": fused,
            "Triton, chunks of 4096": partial(fused, chunk_mem_const=for_4096_rows),
            "Triton, one chunk": partial(fused, chunk_mem_const=len(weight)),
            "CuTe": lambda: _find(
                "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90",
                "liger_fused_linear_cross_entropy_sm90",
            )(hidden, weight, labels),
        }
    elif problem.kind == "policy" and problem.among is None:
        module = "liger_kernel.ops.fused_linear_scaled_cross_entropy"
        of_tokens = _find(module, "LigerFusedLinearScaledCrossEntropyFunction").apply
        losses = {
            "CuTe": lambda: clipped(-of_tokens(hidden, weight, labels), *problem.policy).mean()
        }
    elif problem.kind in ("jsd", "forward_kl"):
        beta = 0.5 if problem.kind == "jsd" else 0.0
        layers = (hidden, weight, problem.teacher, problem.teacher_weight)
        chunked = _find("liger_kernel.chunked_loss", "LigerFusedLinearJSDLoss")(0.0, 1.0, beta)
        losses = {
            "Triton": partial(functional("liger_fused_linear_jsd"), *layers, jsd_beta=beta),
            "compiled chunks": partial(chunked, *layers, labels),
        }
    return _differentiating(problem, losses)


def _liger(problem: Problem) -> Settings:
    return _liger_stored(problem) if problem.weight is None else _liger_linear(problem)


def _quack(problem: Problem) -> Settings:
    if problem.kind != "labels":
        return {}
    if problem.weight is None:
        stored = _find("quack.cross_entropy", "cross_entropy")
        loss = partial(stored, problem.student, problem.labels, inplace_backward=True)
        return _differentiating(problem, {"in place": loss})
    chunked = _find("quack.linear_cross_entropy", "chunked_linear_cross_entropy")
    loss = partial(chunked, problem.student, problem.weight, problem.labels, tuned=False)
    # It fails on a chunk that is as long as the hidden size, so 4096 rows will not do.
    return _differentiating(
        problem, {f"chunks of {rows}": partial(loss, chunk_size=rows) for rows in (4224, 8192)}
    )


def _quack_kernel(problem: Problem) -> Settings:
    """It gives each row's loss, and the gradient of their sum."""

    def step() -> Result:
        losses, gradient = _find("quack.cross_entropy", "cross_entropy_fwd")(
            problem.student.detach(), problem.labels, return_dx=True, inplace_backward=True
        )
        return losses, [gradient]

    return {"": step} if problem.kind == "labels" and problem.weight is None else {}


def _fast_llm(problem: Problem) -> Settings:
    if problem.weight is not None or problem.kind == "jsd":
        return {}
    module = "fast_llm.functional.triton.entropy_loss"
    function = _find(module, "triton_entropy_loss_forward_backward")

    def step(target: Tensor, **options: Any) -> Result:
        loss, _, gradient = function(
            problem.student.detach(), target, None, grad_output=1.0, **options
        )
        return loss, [gradient]

    if problem.kind == "labels":
        usual = partial(step, problem.labels)
    else:
        usual = partial(
            step, problem.teacher, target_format="logits", entropy_loss_type=problem.kind
        )
    return {f"blocks of {size}": partial(usual, block_size=size) for size in (8192, 16384, 32768)}


def _transformer_engine(problem: Problem) -> Settings:
    if problem.weight is not None or problem.kind != "labels":
        return {}
    function = _find("transformer_engine.pytorch", "parallel_cross_entropy")

    def loss(overwrite: bool) -> Any:
        logits, labels = problem.student[None], problem.labels[None]
        return function(logits, labels, reduce_loss=True, overwrite_input=overwrite)

    return _differentiating(
        problem, {"default": partial(loss, False), "in place": partial(loss, True)}
    )


def _cut_cross_entropy(problem: Problem) -> Settings:
    if problem.weight is None or problem.kind != "labels":
        return {}
    function = _find("cut_cross_entropy", "linear_cross_entropy")
    loss = partial(function, problem.student, problem.weight, problem.labels)
    return _differentiating(problem, {"default": loss})


ANYWHERE: dict[str, Callable[[Problem], Settings]] = {
    "kloss": _kloss,
    "kloss, inplace=True": _kloss_in_place,
    "PyTorch": _pytorch,
}
ON_A_GPU: dict[str, Callable[[Problem], Settings]] = {
    "Liger": _liger,
    "quack": _quack,
    "Fast-LLM": _fast_llm,
    "TransformerEngine": _transformer_engine,
    "Cut Cross-Entropy": _cut_cross_entropy,
    "quack's bare kernel": _quack_kernel,
}
