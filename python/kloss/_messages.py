"""Errors and warnings, in the names that a Python caller knows."""

from __future__ import annotations

import os
import re
import traceback
import warnings
from itertools import chain

import torch

from . import _core
from ._call import HELD_OPTION


class UsageWarning(UserWarning):
    """A call that is allowed, but is nearly always a mistake."""


_LAYER = ("hidden", "weight", "bias", "round_logits")
_NAMES = {
    **{key: "Linear." + key for key in _LAYER},
    **{"teacher_" + key: "the teacher's Linear." + key for key in _LAYER},
    **{"teacher_" + key: "teacher_transform." + key for key in ("scale", "softcap", "temperature")},
    **{"gradient." + key: f"the gradient of Linear.{key}" for key in ("hidden", "bias")},
    **{"rows." + term: f"the term {term!r}" for term in _core.TERMS},
    **{"reduced." + term: f"the reduced term {term!r}" for term in _core.TERMS},
    **{"upstream.rows." + term: f"the gradient of the term {term!r}" for term in _core.TERMS},
    "gradient.weight": "Linear.weight_grad",
    "weight_grad": "Linear.weight_grad",
    "gradient.logits": "the gradient of logits",
    "kept": "what Linear.keep holds",
    "saved": "what forward saved",
    "loss": "the loss",
    "upstream.loss": "the gradient of the loss",
    "row_temperatures": "temperature",
    "teacher_row_temperatures": "teacher_transform.temperature",
    "teacher_log_probs": "TopK.log_probs",
    "tail": "TopK.tail",
    "tail_floor": "TopK.tail_floor",
    "upstream.log_probs": "the gradient of log_probs",
    "z_weight": "z_loss",
    "divergence": "kind",
}


def name_of(key: str) -> str:
    key = key.removeprefix(HELD_OPTION)
    return _NAMES.get(key, key)


_PHRASES = {
    **{path: name_of(key) for path, key in _core.KEYS.items() if "." in path},
    "objective.divergence, which is none": "a divergence, which takes a teacher and a kind",
    "Reduction::sum or Reduction::mean": "reduction 'sum' or 'mean'",
    "the workspace budget": "workspace_budget",
    "set objective.teacher_transform = {} (in C, teacher_transform_stated)": (
        "pass teacher_transform=kloss.Transform()"
    ),
    "shard.start": "Shard.start",
    "shard.width": "a width of",
    "shard.check_calls": "Shard.check_calls",
}
_PATTERN = r"kloss(?:::\w+)+|(?:{})(?!\w)".format(
    "|".join(map(re.escape, sorted(_PHRASES, key=len)[::-1]))
)


def translated(message: str) -> str:
    """One of the library's messages, which name the members of its C++ structs."""
    return re.sub(_PATTERN, lambda match: _PHRASES.get(match[0], "kloss"), message)


_FOLDER = os.path.dirname(__file__) + os.sep
_warned: set[tuple[str, int | None, str]] = set()


def _caller() -> tuple[str, int | None]:
    """The file and line that called kloss, in the code that runs or that is being compiled."""
    stack = (
        torch._guards.TracingContext.extract_stack()
        if torch._guards.TracingContext.try_get()
        else None
    )
    places = [(each.filename, each.lineno) for each in reversed(stack or ())]
    running = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next(place for place in chain(places, running) if not place[0].startswith(_FOLDER))


def warn(message: str) -> None:
    """Once for each line. Python forgets what it has shown whenever anything touches a filter."""
    file, line = _caller()
    actions = (
        each[0] for each in warnings.filters if issubclass(UsageWarning, each[2]) and not each[1]
    )
    repeats = next(actions, "default") in ("always", "all", "error", "ignore")
    if repeats or (file, line, message) not in _warned:
        if not repeats:
            _warned.add((file, line, message))
        warnings.warn_explicit("kloss: " + message, UsageWarning, file, line or 0)


# torch.compiler.assume_constant_result, without importing the compiler: it warns while compiling.
warn._dynamo_marked_constant = True  # type: ignore[attr-defined]
