"""A call in the form that the library reads: plain numbers, and flat tensors by name."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

TERMS = ("cross_entropy", "z_loss", "log_sum_exp", "log_prob", "entropy", "divergence")
DIVERGENCES = (None, "cross_entropy", "forward_kl", "reverse_kl", "jsd")
REDUCTIONS = ("none", "sum", "mean")
# In the order of kloss::Type.
DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.bool,
)
# What the library takes as it is.
LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MASK_DTYPES = (torch.bool, torch.int32, torch.int64)
DIVISOR_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)

DIFFERENTIABLE = ("logits", "hidden", "weight", "bias")
INPUTS = (
    *DIFFERENTIABLE,
    *("teacher", "teacher_hidden", "teacher_weight", "teacher_bias"),
    *("labels", "mask", "row_weights", "class_weights", "divisor"),
)

Tensors = dict[str, Tensor]


class Settings(NamedTuple):
    """Reals, then integers, then a string: an operator that torch.compile sees takes them so."""

    label_weight: float = 1.0
    label_smoothing: float = 0.0
    z_weight: float = 0.0
    log_sum_exp_weight: float = 0.0
    log_prob_weight: float = 0.0
    entropy_weight: float = 0.0
    divergence_weight: float = 1.0
    beta: float = 0.5
    divergence_temperature: float = 1.0
    scale: float = 1.0
    softcap: float = math.inf
    temperature: float = 1.0
    teacher_scale: float = 1.0
    teacher_softcap: float = math.inf
    teacher_temperature: float = 1.0
    divisor: float = 1.0

    has_divisor: int = 0
    has_vocab_size: int = 0
    vocab_size: int = 0
    ignore_index: int = -100
    divergence: int = 0
    reduction: int = 2
    probabilities: int = 0
    round_logits: int = 0
    teacher_round_logits: int = 0
    skip_dropped_rows: int = 0
    workspace_budget: int = -1
    autocast: int = -1  # the index in DTYPES that a Linear is cast to
    wide_weight_gradient: int = 0
    accumulate: int = 0
    # The outputs beside the loss. These two, and `gradients`, are sets of bits.
    row_terms: int = 0
    reduced_terms: int = 0
    detached_rows: int = 0  # the row terms are not differentiable
    argmax: int = 0
    row_count: int = 0
    gradients: int = 0
    inplace: int = 0
    shard_number: int = 0
    shard_start: int = 0
    partial_hidden: int = 0
    check_calls: int = 0

    group_name: str = ""


REAL_COUNT = Settings._fields.index("has_divisor")
REAL_FIELDS = frozenset(Settings._fields[:REAL_COUNT])


def chosen(names: tuple[str, ...], bits: int) -> list[str]:
    return [name for index, name in enumerate(names) if bits >> index & 1]


def differentiable_outputs(settings: Settings) -> list[str]:
    """These come first among the outputs."""
    count = 0 if settings.detached_rows else len(chosen(TERMS, settings.row_terms))
    return output_names(settings)[: 1 + count]


def output_names(settings: Settings) -> list[str]:
    return (
        ["loss"]
        + ["rows." + term for term in chosen(TERMS, settings.row_terms)]
        + ["reduced." + term for term in chosen(TERMS, settings.reduced_terms)]
        + (["argmax"] if settings.argmax else [])
        + (["count"] if settings.row_count else [])
    )


def gradient_names(settings: Settings) -> list[str]:
    return ["gradient." + name for name in chosen(DIFFERENTIABLE, settings.gradients)]


def named(values: tuple[Tensor | None, ...] | list[Tensor | None]) -> Tensors:
    return {name: value for name, value in zip(INPUTS, values, strict=True) if value is not None}


def leading(tensors: Tensors) -> Tensor:
    """The student's tensor that has one row for each token."""
    return tensors["logits"] if "logits" in tensors else tensors["hidden"]


def budget_of(settings: Settings) -> int | None:
    return None if settings.workspace_budget < 0 else settings.workspace_budget
