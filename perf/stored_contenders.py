"""The contenders for stored logits: through autograd, or told their upstream gradient."""

from __future__ import annotations

from functools import partial
from typing import Any

from contenders import (
    Library,
    Losses,
    Settings,
    as_peer,
    differentiating,
    find,
    kloss_loss,
)
from peer_problem import Problem, Result


def _liger(problem: Problem) -> Settings:
    if problem.kind == "jsd":
        jsd = find("liger_kernel.transformers.functional", "liger_jsd")
        return differentiating(
            problem, {"Triton": lambda p: jsd(p.student.log_softmax(-1), p.teacher.log_softmax(-1))}
        )

    def operator(module: str) -> Result:
        """It leaves the gradient in the logits. Its backward would only wait for the GPU."""
        forward = find(f"liger_kernel.ops.{module}", "cross_entropy_forward")
        options = (None, -100, 0.0, 0.0, "mean", None, False)
        loss, *_, gradient = forward(problem.student, problem.labels, *options)
        return loss, [gradient]

    modules = {"Triton": "cross_entropy", "CuTe": "cutedsl.ops.cross_entropy"}
    settings: Settings = {name: partial(operator, module) for name, module in modules.items()}
    return settings if problem.kind == "labels" else {}


def _quack(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    function = find("quack.cross_entropy", "cross_entropy")
    return {"in place": lambda p: function(p.student, p.labels, inplace_backward=True)}


def _fla(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    module = find("fla.modules.fused_cross_entropy", "FusedCrossEntropyLoss")(inplace_backward=True)
    return {"in place": lambda p: module(p.student, p.labels)}


def _transformer_engine(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    function = find("transformer_engine.pytorch", "parallel_cross_entropy")

    def loss(p: Problem, overwrite: bool) -> Any:
        logits, labels = p.student[None], p.labels[None]
        return function(logits, labels, reduce_loss=True, overwrite_input=overwrite)

    return {"default": partial(loss, overwrite=False), "in place": partial(loss, overwrite=True)}


def _as_fast_llm(module: str, problem: Problem, **options: Any) -> Result:
    """Fast-LLM's function, or kloss's drop-in for it. Both write a new tensor."""
    target = problem.labels
    if problem.kind != "labels":
        target = problem.teacher
        options.update(target_format="logits", entropy_loss_type=problem.kind)
    function = find(module, "triton_entropy_loss_forward_backward")
    loss, _, gradient = function(problem.student.detach(), target, None, grad_output=1.0, **options)
    return loss, [gradient]


def _fast_llm(problem: Problem) -> Settings:
    step = partial(_as_fast_llm, "fast_llm.functional.triton.entropy_loss", problem)
    return {f"blocks of {size}": partial(step, block_size=size) for size in (8192, 16384, 32768)}


def _quack_kernel(problem: Problem) -> Settings:
    """It gives each row's loss, and the gradient of their sum."""

    def step() -> Result:
        losses, gradient = find("quack.cross_entropy", "cross_entropy_fwd")(
            problem.student.detach(), problem.labels, return_dx=True, inplace_backward=True
        )
        return losses, [gradient]

    return {"": step} if problem.kind == "labels" else {}


IN_PLACE: dict[str, Library] = {
    "kloss, inplace=True": lambda p: differentiating(p, {"": partial(kloss_loss, inplace=True)})
}
FOR_STORED_LOGITS: dict[str, Library] = {
    "Liger": _liger,
    "quack": as_peer(_quack),
    "fla-core": as_peer(_fla),
    "TransformerEngine": as_peer(_transformer_engine),
}
WITHOUT_AUTOGRAD: dict[str, Library] = {
    "kloss's drop-in": lambda p: {"": partial(_as_fast_llm, "kloss.compat.fast_llm", p)},
    "Fast-LLM": _fast_llm,
    "quack's bare kernel": _quack_kernel,
}
