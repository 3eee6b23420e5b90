"""The Tensor that a patched head returns. Each use goes to its `Deferred`, or to real logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import (
    compiler_is_inspecting,
    eager_before_2_11,
    without_storage,
    without_subclasses,
)
from .deferred import Deferred

# The methods and properties that need only the logits' shape, type and device.
_LAYOUT = (
    *("shape", "size", "ndim", "dim", "numel", "__len__", "layout", "is_sparse", "is_nested"),
    *("dtype", "is_floating_point", "is_complex", "device", "is_cuda"),
)
# For each PyTorch operation that can be recorded, the method of Deferred that records it.
_FOLLOWED = {
    **{name: name for name in ("tanh", "contiguous", "float", "view", "reshape", "flatten", "to")},
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "times"),
    **dict.fromkeys(("div", "__truediv__"), "over"),
    "__getitem__": "chosen",
}


class StandIn(Tensor):
    """It has the logits' shape, type and device, and none of their values."""

    deferred: Deferred

    def as_subclass(self, cls: Any) -> Any:
        """`Tensor.as_subclass` does not consult `__torch_function__`."""
        return self.deferred.materialized("as_subclass").as_subclass(cls)

    @classmethod
    @eager_before_2_11
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        options = options or {}
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__
        if given and isinstance(given[0], StandIn):
            is_known = name in _LAYOUT and given[0].deferred.tape.cause is None
            # After a graph break, the compiler's guards need the stand-in's own strides and flags.
            if is_known or compiler_is_inspecting():
                with without_subclasses():
                    return function(*given, **options)
            more, options = _plain(tuple(given[1:]), name), _plain(options, name)
            result = _without_values(given[0].deferred, function, name, more, options)
            if result is not NotImplemented:
                return stand_in(result) if isinstance(result, Deferred) else result
        return function(*_plain(given, name), **_plain(options, name))


class _Guarded(StandIn):
    """Refuses what gets past `__torch_function__`. Compiled code makes a plain StandIn."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"kloss.patch: this model reads its logits by {function} in a way that kloss cannot "
            "follow, as torch.tensor(logits) does. Use logits.clone(), or kloss.unpatch(model)"
        )


@eager_before_2_11
def stand_in(logits: Deferred) -> StandIn:
    kind: dict[str, Any] = {"dtype": logits.dtype, "device": logits.rows.device}
    result: StandIn
    if torch.compiler.is_compiling():
        result = torch.full((), math.nan, **kind).expand(logits.shape).as_subclass(StandIn)
    else:
        result = without_storage(_Guarded, logits.shape, **kind)
    result.deferred = logits
    return result


def _without_values(
    logits: Deferred, function: Any, name: str, given: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """The function's result, or NotImplemented if it needs the logits."""
    if function is F.cross_entropy:
        return logits.cross_entropy(*given, **options)
    if name == "register_hook" and _is_from_fsdp(given) and logits.tape.cause is None:
        # FSDP's hook only needs to run before the head's backward, so it goes on the head's inputs.
        return [each.register_hook(*given) for each in logits.tape.sources if each.requires_grad]
    if name in ("register_hook", "retain_grad") and logits.tape.gave_loss:
        raise RuntimeError(
            f"kloss.patch: this model calls {name} on its logits after it has taken their loss, "
            "whose gradient never passes through them. Call it earlier, or kloss.unpatch(model)"
        )
    if logits.tape.cause is not None:
        return NotImplemented
    if name == "requires_grad":
        return any(each.requires_grad for each in logits.tape.sources)
    if name == "new_zeros":
        options = {"dtype": logits.dtype} | options
        return logits.rows.new_zeros(*given, **options)
    if name == "_base":
        return None
    if name in _FOLLOWED and (not options or name in ("to", "flatten")):
        return getattr(logits, _FOLLOWED[name])(*given, **options)
    return NotImplemented


def _is_from_fsdp(hooks: tuple[Any, ...]) -> bool:
    return bool(hooks) and getattr(hooks[0], "__module__", "").startswith("torch.distributed.fsdp")


def replaced(value: Any, replace: Callable[[Deferred], Any]) -> Any:
    """`value`, with each stand-in in its tuples, lists and dicts replaced."""
    if isinstance(value, StandIn):
        return replace(value.deferred)
    if type(value) in (tuple, list):
        return type(value)([replaced(each, replace) for each in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*replaced(tuple(value), replace))
    if type(value) is dict:
        return {key: replaced(each, replace) for key, each in value.items()}
    return value


def _plain(value: Any, cause: str) -> Any:
    return replaced(value, lambda logits: logits.materialized(cause))
