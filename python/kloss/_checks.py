"""The checks that are particular to Python. The library makes all others."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._engine import has_separate_rows


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"kloss: {name} is a {type(value).__name__}; it must be a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"kloss: {name} is sparse or nested; it must be a dense tensor")
    return value


def index(name: str, value: object, choices: Sequence[object]) -> int:
    if value not in choices:
        allowed = ", ".join([repr(choice) for choice in choices if choice is not None])
        raise ValueError(f"kloss: {name} is {value!r}; it must be one of {allowed}")
    return choices.index(value)


def constant(name: str, value: Tensor) -> Tensor:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"kloss: {name} requires a gradient, but gets none; detach it")
    return value


def number(name: str, value: Any, real: bool) -> Any:
    """Also takes NumPy's numbers, and tensors of one element."""
    if isinstance(value, int) or (real and isinstance(value, float)):
        return value
    if isinstance(value, Tensor):
        value = constant(name, value).detach()
    if not hasattr(value, "__float__" if real else "__index__"):
        raise TypeError(
            f"kloss: {name} is {value!r}; it must be {'a number' if real else 'an integer'}"
        )
    return float(value) if real else operator.index(value)


def can_overwrite(logits: Tensor) -> bool:
    """Whether the logits are a matrix with separate rows as they lie, with no copy."""
    if logits.is_contiguous():
        return True
    try:
        return has_separate_rows(
            logits.detach().view(math.prod(logits.shape[:-1]), logits.shape[-1])
        )
    except RuntimeError:
        return False
