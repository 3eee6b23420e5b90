"""A call in the form that the library reads: plain numbers, and flat tensors by name."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import _core

TERMS = _core.TERMS
DIVERGENCES = (None, *_core.DIVERGENCES[1:])
REDUCTIONS = _core.REDUCTIONS
OPTIONS = frozenset(_core.OPTIONS)
REAL_OPTIONS = frozenset(_core.REAL_OPTIONS)
DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in _core.TYPES)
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
    """The library's options, and then what only Python needs: integers, and a string."""

    options: dict[str, float]  # by the keys of the library's table; the rest keep their defaults

    workspace_budget: int = -1
    autocast: int = -1  # the index in DTYPES that a Linear is cast to
    wide_weight_gradient: int = 0
    keep: int = 0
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
    check_calls: int = 0

    group_name: str = ""


OWN_INTEGERS = len(Settings._fields) - 2


def adds_weight_gradient(settings: Settings) -> bool:
    return "add_to.weight" in settings.options


def reduces(settings: Settings) -> bool:
    return settings.options["reduction"] != REDUCTIONS.index("none")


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


def saved_names(settings: Settings) -> list[str]:
    """What a forward that leaves the gradient to backward makes for it."""
    return ["saved", "kept"][: 2 if settings.keep else 1] if settings.gradients else []


def gradient_names(settings: Settings) -> list[str]:
    """Those that backward returns."""
    names = chosen(DIFFERENTIABLE, settings.gradients)
    return ["gradient." + name for name in names if "add_to." + name not in settings.options]


def named(values: tuple[Tensor | None, ...] | list[Tensor | None]) -> Tensors:
    return {name: value for name, value in zip(INPUTS, values, strict=True) if value is not None}


def leading(tensors: Tensors) -> Tensor:
    """The student's tensor that has one row for each token."""
    return tensors["logits"] if "logits" in tensors else tensors["hidden"]


def budget_of(settings: Settings) -> int | None:
    return None if settings.workspace_budget < 0 else settings.workspace_budget
