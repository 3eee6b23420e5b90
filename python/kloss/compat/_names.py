"""Gives kloss's errors other libraries' names for their arguments."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from kloss import ArgumentError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def with_names(
    names: dict[str, str],
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """`names` maps kloss's names to those of the decorated function."""

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        @functools.wraps(function)
        def wrapper(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
            if torch.compiler.is_compiling():
                return function(*arguments, **options)
            try:
                return function(*arguments, **options)
            except ArgumentError as error:
                error.rename(names)
                raise

        return wrapper

    return decorate
