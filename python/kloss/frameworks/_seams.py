"""Replacing a part of another package, which may change without notice."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def find(package: str, path: str, wanted: list[str] | None = None, *, exactly: bool = True) -> Any:
    """What `path`, as "module:name.name", leads to, if it has the `wanted` parameters.

    Unless `exactly`, it may have others too.
    """
    version = getattr(importlib.import_module(package), "__version__", "of unknown version")
    module, names = path.split(":")
    try:
        found: Any = importlib.import_module(module)
        for name in names.split("."):
            found = getattr(found, name)
    except (AttributeError, ModuleNotFoundError) as error:
        if isinstance(error, ModuleNotFoundError) and not module.startswith(error.name or ""):
            raise
        problem = "is missing"
    else:
        if wanted is None:
            return found
        actual = parameters_of(found)
        if [name for name in actual if exactly or name in wanted] == wanted:
            return found
        problem = f"takes ({', '.join(actual)}), and not ({', '.join(wanted)})"
    raise RuntimeError(
        f"kloss does not know {package} {version}: its {module}.{names} {problem}. Nothing was "
        "patched; docs/frameworks.md names the versions that have been tested"
    )


@contextlib.contextmanager
def with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """A call of the module then runs `forward` within its hooks, which may gather its weight."""
    former = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        module.__dict__["forward"] = former
        if former is None:
            del module.__dict__["forward"]
