"""Which of PyTorch's operations deferred logits can take without their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from . import fused
from .deferred import Deferred

# Another library may put a function of its own in its place.
OWN_CROSS_ENTROPY = F.cross_entropy


def _as_method(operation: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda logits, *given, **named: operation(logits, name, *given, **named)


# Each of PyTorch's operations that may need no values: its function, and the keywords it takes.
_OPERATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), (Deferred.mul, ())),
    **dict.fromkeys(("div", "__truediv__"), (Deferred.div, ())),
    **dict.fromkeys(("add", "__add__", "__radd__"), (Deferred.add, ())),
    **dict.fromkeys(("sub", "__sub__"), (Deferred.sub, ())),
    **{
        name: (getattr(Deferred, name), ())
        for name in ("tanh", "float", "bfloat16", "half", "contiguous", "detach", "view", "reshape")
    },
    "to": (Deferred.to, ("device", "dtype", "non_blocking", "copy")),
    "flatten": (Deferred.flatten, ("start_dim", "end_dim")),
    **{
        name: (_as_method(Deferred.along, name), ("dim",) if name == "squeeze" else ())
        for name in ("squeeze", "narrow", "select", "index_select", "unflatten")
    },
    **{name: (_as_method(Deferred.parts, name), ("dim",)) for name in ("chunk", "split")},
    "unbind": (Deferred.unbind, ("dim",)),
    "permute": (Deferred.permute, ()),
    "unsqueeze": (Deferred.unsqueeze, ("dim",)),
    "transpose": (Deferred.transpose, ("dim0", "dim1")),
    "__getitem__": (Deferred.index, ()),
    "log_softmax": (Deferred.log_softmax, ("dim", "dtype", "_stacklevel")),
    "gather": (fused.gather, ("dim", "index", "sparse_grad")),
    "argmax": (fused.argmax, ("dim", "keepdim")),
}


def without_values(
    logits: Deferred, function: Any, name: str, given: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """The function's result, which may hold Deferreds, or NotImplemented if it needs the values."""
    if logits.tape.is_in_later_checkpoint():
        return NotImplemented
    if function is OWN_CROSS_ENTROPY:
        return fused.cross_entropy(logits, *given, **options)
    if function is F.nll_loss:
        return fused.nll_loss(logits, *given, **options)
    if logits.tape.values:
        return NotImplemented
    if name == "requires_grad":
        return logits.requires_grad
    if name == "_base":
        return None
    if name == "new_zeros":
        like = torch.empty(0, dtype=logits.form.dtype, device=logits.form.device)
        return like.new_zeros(*given, **options)
    operation, keywords = _OPERATIONS.get(name, (None, ()))
    if operation is None or any(key not in keywords for key in options):
        return NotImplemented
    if logits.form.has_columns_second and name not in ("to", "float", "contiguous", "detach"):
        return NotImplemented
    return operation(logits, *given, **options)
