from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def with_names(
    names: dict[str, str],
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Gives kloss's errors the peer's names for its arguments."""
    # After "the", a word is prose.
    pattern = r"(?<![\w.])(?<!the )({})\b".format("|".join(map(re.escape, names)))

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        @functools.wraps(function)
        def wrapper(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
            if torch.compiler.is_compiling():
                return function(*arguments, **options)
            try:
                return function(*arguments, **options)
            except (TypeError, ValueError) as error:
                if str(error).startswith("kloss:"):
                    error.args = (re.sub(pattern, lambda match: names[match[0]], str(error)),)
                raise

        return wrapper

    return decorate
