"""The Tensor that a patched head returns. Each use stays lazy, is fused, or gets real logits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._linear import parts_of
from .._ops.public_function import HoldsLinear
from .._runtime.torch_private import (
    compiler_is_inspecting,
    eager_before_2_16,
    eagerly,
    has_gradient_hooks,
    inside_autograd_function,
    inside_ddps_sink,
    traces_autograd_function,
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
    """It has the logits' shape, type and device, and none of their values."""

    deferred: Deferred

    def as_subclass(self, cls: Any) -> Any:
        """`Tensor.as_subclass` does not consult `__torch_function__`."""
        return _values(self, "as_subclass").as_subclass(cls)

    @eager_before_2_16
    def call_with_linears(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        given: Arguments = dict([*enumerate(arguments), *keywords.items()])
        for key, each in list(given.items()):
            if isinstance(each, LazyLogits):
                is_fused = key in (0, 1, 2, "logits", "teacher") and not _inside_function()
                given[key] = _deferred(each) if is_fused else _values(each, "a kloss function")
        return call_with_linears(function, given)

    @classmethod
    @eager_before_2_16
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        # The compiler would lose the gradient that an autograd function gives to these logits.
        is_traced = torch.compiler.is_compiling() and not torch.is_grad_enabled()
        use = _use_eagerly if is_traced and traces_autograd_function() else _use
        return use(function, given, options or {})


def _use(function: Any, given: Any, options: dict[str, Any]) -> Any:
    name = function.__name__
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__ + ("" if name == "__get__" else " =")
    if name in ("add", "__add__") and len(given) == 2 and isinstance(given[1], LazyLogits):
        given = given if isinstance(given[0], LazyLogits) else (given[1], given[0])
    if given and isinstance(given[0], LazyLogits):
        logits = given[0]
        # Autograd resets the hooks after a change in place. After a graph break, the
        # compiler's guards need this tensor's own strides and flags.
        is_own = name == "_backward_hooks =" or compiler_is_inspecting()
        if is_own or (name in _LAYOUT and not logits.deferred.tape.values):
            with without_subclasses():
                return function(*given, **options)
        more, options = _plain(tuple(given[1:]), name), _plain(options, name)
        result = _lazily(logits, function, name, more, options)
        if result is not NotImplemented:
            return result
    elif function is torch.autograd.grad or function is torch.autograd.backward:
        _replaced((given[1:], options.get("inputs")), _expect_whole_gradient)
    return function(*_plain(given, name), **_plain(options, name))


_use_eagerly = eagerly(_use)


class _Linked(LazyLogits):
    """Outside the compiler, autograd knows how the logits follow from the head. So even what gets
    past `__torch_function__` is right, such as an autograd function or `torch.tensor`."""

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
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        def values(logits: LazyLogits) -> Tensor:
            _expect_link_to_hold(logits)
            # No graph is recorded at this level, so these values would not serve a later use.
            return logits.deferred.materialized(str(function), keep=False).detach()

        if function._schema.is_mutable and isinstance(given[0], LazyLogits):
            raise RuntimeError(_changed_behind(f"by {function}"))
        return function(*_replaced(given, values), **_replaced(options or {}, values))


def _linked(logits: Deferred) -> _Linked:
    form = logits.form
    result: _Linked = without_storage(_Linked, logits.shape, dtype=form.dtype, device=form.device)
    result.deferred = logits
    return result


def _anchored(logits: Deferred) -> Tensor:
    """One NaN that requires a gradient if the logits do, so the compiler treats them as trained.

    Without a loss among the outputs, DDP must find all of the head's parameters from it. The tape
    holds it, so that a compiled backward takes one zero for the logits, and not one for each.
    """
    tape, form = logits.tape, logits.form
    value = torch.full((), math.nan, dtype=form.dtype, device=form.device)
    trained = [each for each in parts_of(logits.layer) if each.requires_grad]
    for each in trained[:1] if tape.has_labels else trained:
        value = value + each[..., :0].sum().to(form.device, form.dtype)
    tape.anchors.append(value)
    return value


def lazy(logits: Deferred) -> LazyLogits:
    result: LazyLogits
    if torch.compiler.is_compiling():
        result = _anchored(logits).expand(logits.shape).as_subclass(LazyLogits)
        result.deferred = logits
    elif torch.is_grad_enabled() and logits.requires_grad:
        layer = logits.layer
        described = (layer, logits.form, logits.tape.dtype)
        result = LinkToHead.apply(lambda: _linked(logits), described, *parts_of(layer))
    else:
        result = _linked(logits)
    return result


def _inside_function() -> bool:
    return not torch.compiler.is_compiling() and inside_autograd_function()


def _changed_behind(how: str) -> str:
    return (
        f"kloss.patch: these logits are changed in place {how}, which kloss cannot follow. Use "
        "logits.clone()"
    )


def _deferred(logits: LazyLogits) -> Deferred:
    if isinstance(logits, _Linked) and not _inside_function():
        with without_subclasses():
            if version_of(logits) != 0:
                raise RuntimeError(_changed_behind("by an autograd function"))
            if logits.has_passed_ddp and logits.requires_grad:
                logits.has_passed_ddp = False
                logits.deferred.tape.change_layers(
                    lambda layer: replace(layer, hidden=AlsoReaches.apply(layer.hidden, logits))
                )
    return logits.deferred


def _expect_link_to_hold(logits: LazyLogits) -> None:
    """The gradient of this use will take the link, and bypass the materialized logits."""
    values = logits.deferred.tape.values
    if not isinstance(logits, _Linked):
        holds = not logits.deferred.requires_grad
    else:
        holds = not values or values[logits.deferred.position].requires_grad == (
            logits.deferred.requires_grad
        )
    if not holds or any(version_of(each) != 0 or has_gradient_hooks(each) for each in values):
        raise RuntimeError(
            "kloss.patch: an autograd function would get a wrong gradient for these logits, since "
            "they come from compiled code, or were hooked or changed in place. Give it "
            "logits.clone()"
        )


def _values(logits: LazyLogits, use: str) -> Tensor:
    deferred = _deferred(logits)
    if _inside_function():
        _expect_link_to_hold(logits)
    return deferred.materialized(use)


def _expect_whole_gradient(logits: LazyLogits) -> None:
    if logits.deferred.tape.gave_gradient:
        raise RuntimeError(
            "kloss.patch: the gradient of these logits is hooked or asked for after their loss was "
            "taken, and that loss's gradient never passes through them. Call logits.retain_grad() "
            "before the loss, or kloss.unpatch(model)"
        )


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
    if _inside_function():
        if name == "clone" and not tape.values and inside_ddps_sink():
            copy = _linked(logits)
            copy.has_passed_ddp = True
            return copy
        return NotImplemented
    if name == "grad_fn" and not tape.values:
        with without_subclasses():
            return tensor.grad_fn
    result = without_values(logits, function, name, given, options)
    if result is logits:
        return tensor
    return lazy(result) if isinstance(result, Deferred) else result


def _is_from_fsdp(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _replaced(value: Any, change: Callable[[LazyLogits], Any]) -> Any:
    """`value`, with the lazy logits in its tuples, lists and dicts replaced."""
    if isinstance(value, LazyLogits):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, change) for each in value])
    if type(value) is dict:
        return {key: _replaced(each, change) for key, each in value.items()}
    return value


def _plain(value: Any, use: str) -> Any:
    return _replaced(value, lambda logits: _values(logits, use))
