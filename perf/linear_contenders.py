"""The GPU libraries that fuse a linear head into its loss, each in its fast settings."""

from __future__ import annotations

import importlib.util
import sys
from functools import partial
from typing import Any

import torch
from contenders import Library, Losses, as_peer, find
from peer_problem import Problem, clipped
from torch import Tensor

_BETAS = {"forward_kl": 0.0, "jsd": 0.5}


def _find_alone(module: str, name: str) -> Any:
    """Runs no `__init__` of the module's packages, where unsloth-zoo patches other libraries."""
    parts = module.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            if (spec := importlib.util.find_spec(package)) is None:
                raise ModuleNotFoundError(f"No module named {package!r}")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return find(module, name)


def _of_labels(function: Any, **options: Any) -> Any:
    return lambda p: function(*p.head, p.labels, **options)


def _of_two_heads(function: Any, **options: Any) -> Any:
    return lambda p: function(*p.head, p.teacher, p.teacher_weight, **options)


def _liger(problem: Problem) -> Losses:
    functional = partial(find, "liger_kernel.transformers.functional")
    if problem.kind == "labels":
        fused = partial(_of_labels, functional("liger_fused_linear_cross_entropy"))
        vocab = len(problem.weight)
        module = "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90"
        # Its chunk is the power of two above rows / ceil(V / (chunk_mem_const * hidden size)).
        for_4096_rows = -(-vocab * 3072 // problem.student.numel())
        return {
            "Triton": fused(),
            "Triton, chunks of 4096": fused(chunk_mem_const=for_4096_rows),
            "Triton, one chunk": fused(chunk_mem_const=vocab),
            "CuTe": lambda p: find(module, "liger_fused_linear_cross_entropy_sm90")(
                *p.head, p.labels
            ),
        }
    if problem.kind == "policy":
        module = "liger_kernel.ops.fused_linear_scaled_cross_entropy"
        of_tokens = find(module, "LigerFusedLinearScaledCrossEntropyFunction").apply
        return {"CuTe": lambda p: clipped(-of_tokens(*p.head, p.labels), *p.policy).mean()}
    beta = _BETAS[problem.kind]
    chunked = find("liger_kernel.chunked_loss", "LigerFusedLinearJSDLoss")(0.0, 1.0, beta)
    return {
        "Triton": _of_two_heads(functional("liger_fused_linear_jsd"), jsd_beta=beta),
        "compiled chunks": lambda p: chunked(*p.head, p.teacher, p.teacher_weight, p.labels),
    }


def _quack(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    chunked = find("quack.linear_cross_entropy", "chunked_linear_cross_entropy")
    # It fails on a chunk that is as long as the hidden size, so 4096 rows will not do.
    return {
        f"chunks of {rows}": _of_labels(chunked, tuned=False, chunk_size=rows)
        for rows in (4224, 8192)
    }


def _unsloth(problem: Problem) -> Losses:
    fused = partial(_find_alone, "unsloth_zoo.fused_losses.fused_linear")
    grpo = _find_alone("unsloth_zoo.fused_losses.fused_grpo", "fused_linear_grpo_loss")

    def loss(p: Problem, **chunks: Any) -> Any:
        if p.kind == "labels":
            function, count = fused("fused_linear_cross_entropy"), (p.labels >= 0).sum()
            # unsloth-zoo adds into a leaf's `.grad`, and recomputes that sum to undo it under
            # `autograd.grad`. A view is no leaf, and so spares it that work.
            weight = p.weight if p.accumulates else p.weight.view_as(p.weight)
            return function(p.student, weight, None, p.labels, divisor=count, **chunks)
        if p.needs_log_probs:
            log_prob = fused("fused_linear_logprobs")(*p.head, p.labels, **chunks)
            return clipped(log_prob, *p.policy).mean()
        if p.kind == "policy":
            old, advantages = (each[None] for each in p.policy)
            rollout = {"mask": torch.ones_like(old), "advantages": advantages, "old_logps": old}
            options = {"return_entropy": False, "fp32_head_grad": False, **chunks}
            return grpo(p.student[None], p.weight, p.labels[None], **rollout, **options)[0]
        return _of_two_heads(fused("fused_linear_jsd"), beta=_BETAS[p.kind], **chunks)(p)

    chunks = {"default": None, "chunks of 4096": 4096, "one chunk": len(problem.labels)}
    return {setting: partial(loss, rows_per_chunk=rows) for setting, rows in chunks.items()}


def _fla(problem: Problem) -> Losses:
    options = {"accumulate_grad_in_fp32": False}
    if problem.kind == "forward_kl":
        kl = find("fla.modules.fused_kl_div", "fused_kl_div_loss")
        return {
            "default": lambda p: kl(p.student, p.teacher, p.weight, p.teacher_weight, **options)
        }
    if problem.kind != "labels":
        return {}
    fused = find("fla.modules.fused_linear_cross_entropy", "fused_linear_cross_entropy_loss")

    def loss(p: Problem, chunks: int) -> Any:
        return fused(p.student, p.labels, p.weight, num_chunks=chunks, **options)

    return {"8 chunks": partial(loss, chunks=8), "one chunk": partial(loss, chunks=1)}


def _coda(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    fused = find("coda.kernels.functional.cross_entropy", "linear_cross_entropy")
    return {
        "default": lambda p: fused(*p.head, p.labels.int()),
        "unfused": lambda p: fused(*p.head, p.labels.int(), fused_lse=False),
    }


def _orda(problem: Problem) -> Losses:
    if problem.kind not in _BETAS:
        return {}
    orda = partial(find, "orda_kernel")
    kind: dict[str, Any] = {"kl_divergence": "forward"}
    if problem.kind == "jsd":
        kind = {"kl_divergence": "skew_js", "kl_beta": _BETAS["jsd"]}

    def loss(p: Problem, chunks: int) -> Tensor:
        teacher = orda("SeparateTeacher")(hidden=p.teacher, weight=p.teacher_weight)
        config = orda("KernelConfig")(num_chunks=chunks, assume_valid_labels=True)
        options = {"student_ce_weight": 0.0, "kl_weight": 1.0, "config": config, **kind}
        value: Tensor = orda("distillation_loss")(*p.head, p.labels, teacher, **options).loss
        return value

    return {"4 chunks": partial(loss, chunks=4), "one chunk": partial(loss, chunks=1)}


def _cut_cross_entropy(problem: Problem) -> Losses:
    if problem.kind != "labels":
        return {}
    return {"default": _of_labels(find("cut_cross_entropy", "linear_cross_entropy"))}


FOR_A_LINEAR_HEAD: dict[str, Library] = {
    "Liger": as_peer(_liger),
    "quack": as_peer(_quack),
    "unsloth-zoo": as_peer(_unsloth),
    "fla-core": as_peer(_fla),
    "coda-kernels": as_peer(_coda),
    "orda-kernel": as_peer(_orda),
    "Cut Cross-Entropy": as_peer(_cut_cross_entropy),
}
