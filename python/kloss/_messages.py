"""Errors and warnings, in the names that a Python caller knows."""

from __future__ import annotations

import inspect
import re
import warnings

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
    "z_weight": "z_loss",
    "divergence": "kind",
    "shard_start": "Shard.start",
}


def name_of(key: str) -> str:
    key = key.removeprefix(HELD_OPTION)
    return _NAMES.get(key, key)


_PHRASES = {
    **{path: name_of(key) for path, key in _core.KEYS.items() if "." in path},
    "objective.divergence, which is none": "a divergence, which takes a teacher and a kind",
    "Reduction::sum or Reduction::mean": "reduction 'sum' or 'mean'",
    "the workspace budget": "workspace_budget",
    "shard.start": "Shard.start",
    "shard.width": "a width of",
    "shard.check_calls": "Shard.check_calls",
    "Context::check": "kloss.check",
}
_PATTERN = r"kloss::\w+|(?:{})\b".format("|".join(map(re.escape, sorted(_PHRASES, key=len)[::-1])))


def translated(message: str) -> str:
    """One of the library's messages, which name the members of its C++ structs."""
    return re.sub(_PATTERN, lambda match: _PHRASES.get(match[0], "kloss"), message)


def warn(message: str) -> None:
    """From the line that called kloss, so that Python shows it once for each such line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn("kloss: " + message, UsageWarning, stacklevel=level)


# torch.compiler.assume_constant_result, without importing the compiler: it warns while compiling.
warn._dynamo_marked_constant = True  # type: ignore[attr-defined]
