"""The checks that are particular to Python. The library makes all others."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.call import MOST_COLUMNS, MOST_ROWS
from .._runtime.errors import ArgumentError, ArgumentTypeError


def within_limits(name: str, matrix: Tensor) -> None:
    """The library checks these limits too, but by then a huge view may have been copied."""
    if torch.compiler.is_compiling():
        return
    size = matrix.numel()
    if type(size) is not int or size <= MOST_COLUMNS:
        return
    counts = {"rows": math.prod(matrix.shape[:-1]), "columns": matrix.shape[-1]}
    for unit, most in (("rows", MOST_ROWS), ("columns", MOST_COLUMNS)):
        if counts[unit] > most:
            raise ArgumentError(f"kloss: `{name}` has {counts[unit]} {unit}; the most is {most}")


def tensor(name: str, value: object, rank: int | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        remedy = ". For a module, use Linear.of" if isinstance(value, torch.nn.Module) else ""
        kind = type(value).__name__
        raise ArgumentTypeError(f"kloss: `{name}` is a {kind}; it must be a tensor{remedy}")
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentTypeError(f"kloss: `{name}` is sparse or nested; it must be a dense tensor")
    if rank is not None and value.dim() != rank:
        raise ArgumentError(f"kloss: `{name}` has rank {value.dim()}; it must have rank {rank}")
    return value


def index(name: str, value: object, choices: Sequence[object]) -> int:
    if value not in choices:
        allowed = ", ".join([repr(choice) for choice in choices])
        raise ArgumentError(f"kloss: `{name}` is {value!r}; it must be one of {allowed}")
    return choices.index(value)


def names(value: Iterable[str]) -> list[str]:
    """A single name counts as a list of one."""
    return [value] if isinstance(value, str) else list(value)


def constant(name: str, value: Tensor) -> Tensor:
    if value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"kloss: `{name}` requires a gradient, but gets none; detach it")
    return value


def number(name: str, value: Any, real: bool) -> Any:
    """Also takes NumPy's numbers, and tensors of one element."""
    if isinstance(value, (int, torch.SymInt)) or (real and isinstance(value, torch.SymFloat)):
        return value
    if isinstance(value, Tensor):
        value = constant(name, value).detach()
        if value.numel() != 1:
            raise ArgumentError(f"kloss: `{name}` has {value.numel()} elements; it must have 1")
        # The compiler does not know its value.
        if real and torch.compiler.is_compiling():
            return value
    if not hasattr(value, "__float__" if real else "__index__"):
        kind = "a number" if real else "an integer"
        raise ArgumentTypeError(f"kloss: `{name}` is {value!r}; it must be {kind}")
    return float(value) if real else operator.index(value)


def is_set(value: object, *neutral: float) -> bool:
    """A tensor counts as set, since reading it might wait for the GPU."""
    return isinstance(value, Tensor) or all(value != each for each in neutral)


def surely_equal(value: float, other: float) -> bool:
    """False for a traced number whose value depends on a tensor's."""
    if torch.compiler.is_compiling():
        # The compiler has imported this module. PyTorch 2.7 lacks the function.
        shapes: Any = torch.fx.experimental.symbolic_shapes
        if hasattr(shapes, "guard_or_false"):
            equal: bool = shapes.guard_or_false(value == other)
            return equal
    return value == other
