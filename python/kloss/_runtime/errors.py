"""Errors that name their arguments as a Python caller knows them."""

from __future__ import annotations

from collections.abc import Mapping

from .. import _core
from .call import TENSOR_OPTION, TERMS

_LAYER = ("hidden", "weight", "bias", "round_logits")
# By a key of the table of fields, or by a phrase of the library that is meant for C++ callers.
_NAMES = {
    **{key: "Linear." + key for key in (*_LAYER, "weight_grad")},
    **{"teacher_" + key: "the teacher's Linear." + key for key in _LAYER},
    **{"teacher_" + key: "teacher_transform." + key for key in ("scale", "softcap", "temperature")},
    **{"gradient." + key: f"the gradient of Linear.{key}" for key in ("hidden", "bias")},
    **{"rows." + term: f"the term {term!r}" for term in TERMS},
    **{"reduced." + term: f"the reduced term {term!r}" for term in TERMS},
    **{"upstream.rows." + term: f"the gradient of the term {term!r}" for term in TERMS},
    "gradient.weight": "Linear.weight_grad",
    "gradient.logits": "the gradient of logits",
    "given_gradient": "gradient",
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


def name_of(key: str) -> str:
    """`key` may also be a field's name in C++, or that of a C++ function."""
    key = _core.KEYS.get(key, key).removeprefix(TENSOR_OPTION)
    return "kloss" if key.startswith("kloss::") else _NAMES.get(key, key)


class ArgumentError(ValueError):
    """An argument, or the data in it, that kloss cannot use. The message names the argument."""

    def __init__(self, message: str) -> None:
        """`message` has each argument's key between backticks."""
        # The message's pieces. Every second one is an argument's name.
        self._parts = message.split("`")
        self._parts[1::2] = map(name_of, self._parts[1::2])
        self.rename({})

    def rename(self, names: Mapping[str, str]) -> None:
        """For a wrapper of kloss: `names` maps the message's names to the wrapper's own."""
        self._parts[1::2] = [names.get(name, name) for name in self._parts[1::2]]
        self.args = ("".join(self._parts),)


class ArgumentTypeError(ArgumentError, TypeError):
    pass


class LibraryError(ArgumentError):
    """Raised by the compiled library. With `check_calls`, it has reached every rank already."""


class FreedStorage(RuntimeError):
    """FSDP, ZeRO and offloading free the memory of tensors that still exist."""


_core.raise_refusals_as(LibraryError)
