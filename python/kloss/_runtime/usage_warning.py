"""Warnings that point at the caller's line, also from compiled code."""

from __future__ import annotations

import os
import traceback
import warnings
from itertools import chain

from .torch_private import run_while_compiling, traced_places

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: set[tuple[str, int | None, str]] = set()


class UsageWarning(UserWarning):
    """A call that is allowed, but is nearly always a mistake."""


def _caller() -> tuple[str, int | None]:
    running = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next(
        each for each in chain(traced_places(), running) if not each[0].startswith(_PACKAGE)
    )


@run_while_compiling
def warn(message: str) -> None:
    """Warns once for each line. Python's own record of that is cleared by any change of filters."""
    file, line = _caller()
    actions = (
        each[0] for each in warnings.filters if issubclass(UsageWarning, each[2]) and not each[1]
    )
    repeats = next(actions, "default") in ("always", "all", "error", "ignore")
    if repeats or (file, line, message) not in _warned:
        if not repeats:
            _warned.add((file, line, message))
        warnings.warn_explicit("kloss: " + message, UsageWarning, file, line or 0)
