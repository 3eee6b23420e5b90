"""Calls a kloss function whose student or teacher is a patched model's logits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._linear import Linear
from .deferred import Deferred, autocast_of
from .settings import memory_options

# A call's arguments, by position or keyword.
Arguments = dict[int | str, Any]


def _is_a_linear(logits: Deferred, given: Arguments) -> bool:
    """Whether a Linear can replace these logits. Not if both logits and call scale or cap."""
    layer, form, transform = logits.layer, logits.form, given.get("teacher_transform")
    if logits.tape.values or form.is_normalized or form.has_columns_second:
        return False
    if logits.tape.is_in_later_checkpoint():
        return False
    if given.get("gradient") is not None or given.get("shard") is not None:
        return False
    added = [(given.get("scale", 1), given.get("softcap"))]
    added += [] if transform is None else [(transform.scale, transform.softcap)]
    return (layer.scale, layer.softcap) == (1, None) or all(each == (1, None) for each in added)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_moved(each, device) for each in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_moved(vars(value), device))
    return value


def _called(function: Callable[..., Any], given: Arguments) -> Any:
    named = {key: each for key, each in given.items() if isinstance(key, str)}
    return function(*[each for key, each in given.items() if isinstance(key, int)], **named)


def call_with_linears(function: Callable[..., Any], given: Arguments) -> Any:
    """`given` holds a Deferred for the student, the teacher or both."""
    for key, each in list(given.items()):
        if isinstance(each, Deferred) and not _is_a_linear(each, given):
            given[key] = each.materialized("a kloss function")
    lazy = {key: each for key, each in given.items() if isinstance(each, Deferred)}
    if not lazy:
        return _called(function, given)
    first, *others = lazy.values()
    device = first.layer.hidden.device
    has_linear = any(isinstance(each, Linear) for each in given.values())
    given.update({key: each.taken() for key, each in lazy.items()})
    if 0 in lazy or "logits" in lazy:
        given.pop("inplace", None)
        for name, value in memory_options(first.tape.settings).items():
            given.setdefault(name, value)

    # One autocast mode serves a whole call. If none suits both models, their parts are cast here.
    if has_linear or any(each.tape.dtype != first.tape.dtype for each in others):
        for key, each in lazy.items():
            hidden, weight = (x.to(each.tape.dtype) for x in (given[key].hidden, given[key].weight))
            given[key] = dataclasses.replace(given[key], hidden=hidden, weight=weight)
        mode = (
            contextlib.nullcontext() if has_linear else torch.autocast(device.type, enabled=False)
        )
    else:
        mode = autocast_of([first, *others])
    with mode:
        if all(each.layer.hidden.device == each.form.device for each in lazy.values()):
            return _called(function, given)
        # A device_map has put a head on another device than the model's outputs.
        return _moved(_called(function, _moved(given, device)), first.form.device)
