"""The Tensor that a patched head returns. Each use stays lazy, is fused, or gets real logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._linear import parts_of
from .._ops.public_function import HoldsLinear
from .._runtime.torch_private import (
    eagerly,
    has_gradient_hooks,
    inside_autograd_function,
    inside_ddps_sink,
    refuse_storage,
    traces_subgraph,
    version_of,
    without_storage,
    without_subclasses,
)
from .as_linear import Arguments, call_with_linears
from .deferred import Deferred
from .links import AlsoReaches, LinkToHead
from .operations import without_values

# The methods and properties that need only the logits' shape, type and device.
_LAYOUT = (
    *("shape", "size", "ndim", "dim", "numel", "__len__", "layout", "is_sparse", "is_nested"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes"),
    *("device", "is_cuda", "is_cpu", "is_meta", "get_device"),
)


class LazyLogits(HoldsLinear):
    """Outside the compiler it has no values, and is a `_Linked`.

    Under fullgraph=True it holds the logits, for the operations that the compiler does not show to
    a subclass. The compiler drops their product if none of those reads it.
    """

    deferred: Deferred

    def as_subclass(self, cls: Any) -> Any:
        """`Tensor.as_subclass` does not consult `__torch_function__`."""
        return _values(self, "as_subclass").as_subclass(cls)

    def call_with_linears(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        given: Arguments = dict([*enumerate(arguments), *keywords.items()])
        for key, each in list(given.items()):
            if isinstance(each, LazyLogits):
                is_fused = key in (0, 1, 2, "logits", "teacher") and not _needs_values(each)
                given[key] = _deferred(each) if is_fused else _values(each, "a kloss function")
        return call_with_linears(function, given)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        return _use(function, given, options or {})


class _Linked(LazyLogits):
    """Autograd knows how these follow from the head. So even what gets past `__torch_function__`
    is right, such as an autograd function or `torch.tensor`."""

    has_passed_ddp = False
    # The compiler cannot trace a Tensor without storage, and must not try.
    call_with_linears = eagerly(LazyLogits.call_with_linears)

    @classmethod
    @eagerly
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        return _use(function, given, options or {})

    @classmethod
    @eagerly
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        def values(logits: LazyLogits) -> Tensor:
            _expect_link_to_hold(logits)
            # No graph is recorded at this level, so these values would not serve a later use.
            return logits.deferred.materialized(str(function), keep=False).detach()

        if function._schema.is_mutable and isinstance(given[0], LazyLogits):
            raise RuntimeError(_cannot_follow(f"changed in place by {function}"))
        return function(*replaced(given, values), **replaced(options or {}, values))


def _linked(logits: Deferred) -> _Linked:
    form = logits.form
    result: _Linked = without_storage(_Linked, logits.shape, dtype=form.dtype, device=form.device)
    refuse_storage(result, _cannot_follow("read from their memory, or as a tensor's .data"))
    result.deferred = logits
    return result


def lazy(logits: Deferred) -> LazyLogits:
    layer, form, dtype = logits.layer, logits.form, logits.tape.dtype
    result: LazyLogits
    if torch.compiler.is_compiling():
        result = logits.tape.traced[logits.position].as_subclass(LazyLogits)
        result.deferred = logits
    elif torch.is_grad_enabled() and logits.requires_grad:
        result = LinkToHead.apply(lambda: _linked(logits), (layer, form, dtype), *parts_of(layer))
    else:
        result = _linked(logits)
    return result


def _use(function: Any, given: Any, options: dict[str, Any]) -> Any:
    name = function.__name__
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__ + ("" if name == "__get__" else " =")
    is_sum = name in ("add", "__add__") and len(given) == 2 and not options
    if is_sum and not isinstance(given[0], LazyLogits) and isinstance(given[0], Tensor):
        given = given[::-1]
    if given and isinstance(given[0], LazyLogits):
        logits = given[0]
        # Autograd itself sets `_backward_hooks`, after an autograd function has written in place.
        if name == "_backward_hooks =" or (name in _LAYOUT and not logits.deferred.tape.values):
            with without_subclasses():
                return function(*given, **options)
        more, options = _plain(tuple(given[1:]), name), _plain(options, name)
        result = _lazily(logits, function, name, more, options)
        if result is not NotImplemented:
            return result
    elif function is torch.autograd.grad or function is torch.autograd.backward:
        replaced((given[1:], options.get("inputs")), _expect_whole_gradient)
    return function(*_plain(given, name), **_plain(options, name))


def _lazily(
    tensor: LazyLogits, function: Any, name: str, given: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """The function's result, or NotImplemented if it needs the logits."""
    logits = _deferred(tensor)
    tape = logits.tape
    if name == "register_hook" and _is_from_fsdp(given[0]) and not tape.values:
        # FSDP's hook only needs to run before its unit's backward, by whichever way that comes.
        with without_subclasses():
            return [x.register_hook(*given) for x in (tensor, *tape.sources) if x.requires_grad]
    if name in ("register_hook", "retain_grad"):
        _expect_whole_gradient(tensor)
    if _needs_values(tensor):
        if (
            name == "clone"
            and isinstance(tensor, _Linked)
            and not tape.values
            and inside_ddps_sink()
        ):
            copy = _linked(logits)
            copy.has_passed_ddp = True
            return copy
        return NotImplemented
    if name == "grad_fn" and not tape.values:
        with without_subclasses():
            return tensor.grad_fn
    result = without_values(logits, function, name, given, options)
    if type(result) is tuple:
        return tuple([lazy(each) for each in result])
    if isinstance(result, Deferred):
        return tensor if result is logits else lazy(result)
    return result


def _needs_values(logits: LazyLogits) -> bool:
    """Whether this is in an autograd function, or outside the graph that made the logits."""
    if isinstance(logits, _Linked):
        return inside_autograd_function()
    return not torch.compiler.is_compiling() or traces_subgraph()


def _deferred(logits: LazyLogits) -> Deferred:
    if not isinstance(logits, _Linked):
        logits.deferred.tape.notice_assignments()
    if isinstance(logits, _Linked) and not inside_autograd_function():
        with without_subclasses():
            if version_of(logits) != 0:
                raise RuntimeError(_cannot_follow("changed in place by an autograd function"))
            if logits.has_passed_ddp and logits.requires_grad:
                logits.has_passed_ddp = False
                logits.deferred.tape.change_layers(
                    lambda layer: replace(layer, hidden=AlsoReaches.apply(layer.hidden, logits))
                )
    return logits.deferred


def _values(logits: LazyLogits, use: str) -> Tensor:
    deferred = _deferred(logits)
    if _needs_values(logits):
        if not isinstance(logits, _Linked):
            with without_subclasses():
                return logits.view_as(logits)
        _expect_link_to_hold(logits)
    return deferred.materialized(use)


def _cannot_follow(what: str) -> str:
    return f"kloss.patch: these logits are {what}, which kloss cannot follow. Use logits.clone()"


def _expect_link_to_hold(logits: LazyLogits) -> None:
    """Refuses logits that were hooked or changed after they were materialized. This use's gradient
    goes straight to the head, and would miss the hook or the change."""
    deferred, values = logits.deferred, logits.deferred.tape.values
    if not values or not (deferred.requires_grad or values[deferred.position].requires_grad):
        return
    is_changed = any(version_of(x) != 0 or has_gradient_hooks(x) for x in values.values())
    if is_changed or not deferred.requires_grad:
        raise RuntimeError(
            _cannot_follow("hooked or changed in place before an autograd function reads them")
        )


def _expect_whole_gradient(logits: LazyLogits) -> None:
    if logits.deferred.tape.gave_gradient:
        raise RuntimeError(
            "kloss.patch: the gradient of these logits is hooked or asked for after their loss was "
            "taken, and that loss's gradient never passes through them. Call logits.retain_grad() "
            "before the loss, or kloss.unpatch(model)"
        )


def _is_from_fsdp(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def replaced(value: Any, change: Callable[[LazyLogits], Any]) -> Any:
    """`value`, with the lazy logits in its tuples, lists and dicts replaced."""
    if isinstance(value, LazyLogits):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(each, change) for each in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*replaced(tuple(value), change))
    if type(value) is dict:
        return {key: replaced(each, change) for key, each in value.items()}
    return value


def _plain(value: Any, use: str) -> Any:
    return replaced(value, lambda logits: _values(logits, use))
