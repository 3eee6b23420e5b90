"""When the gradient is made, and where it goes.

Every call goes through `kloss::forward`, whose autograd kernel is `Loss`. Plain tensors with no
mode active take `PlainLoss`: the same steps without the dispatcher, which may reuse memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from . import _operators as operators
from ._arrays import expect_storage
from ._call import DIFFERENTIABLE, HELD_OPTION, Options, Schedule, Tensors, gradient_names, leading
from ._contexts import ShardIdentity, current_capture
from ._dtensor import evaluate_locally, has_dtensor
from ._engine import rescale, run, run_backward
from ._ownership import is_plain, is_transformed, may_overwrite, retains_graph
from ._results import empty_aligned_like, empty_results

_NO_SECOND_DERIVATIVES = "kloss has no second derivatives"


def _hold(ctx: Any, schedule: Schedule, tensors: Tensors, held: Tensors) -> None:
    ctx.schedule = schedule
    ctx.set_materialize_grads(False)
    if "shard_number" in schedule.options:
        ctx.shard = ShardIdentity.alive.get(schedule.options["shard_number"])
    # Not saved, because other calls may add to it before this one's backward.
    ctx.weight_grad = tensors.pop("weight_grad", None)
    if "late" in schedule.options:
        held = tensors | held
    elif not schedule.early:
        # An alias keeps the memory if `.data` is swapped. What was made in inference mode has no
        # version by which autograd could notice a change.
        for name, tensor in tensors.items():
            held[name] = tensor.clone() if tensor.is_inference() else tensor.detach()
    ctx.names = tuple(held)
    ctx.save_for_backward(*held.values())


def _spare_version_check(tensor: Tensor) -> None:
    """Tells the compiler that the tensor is held, but not saved. PyTorch 2.7 cannot be told."""
    from torch.fx.experimental import proxy_tensor

    for proxy in getattr(proxy_tensor, "_get_proxies", lambda _: [])(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def _plain_gradients(tensors: Tensors, options: Options, overwrites: bool) -> Tensors:
    if "logits" not in tensors:
        return empty_results(gradient_names(tensors, options), tensors, options)
    logits = tensors["logits"]
    if not overwrites:
        return {"gradient.logits": empty_aligned_like(logits)}
    increment_version(logits)
    return {"gradient.logits": logits.detach()}


def _copy(name: str, gradient: Tensor) -> Tensor:
    expect_storage(name, gradient)
    return gradient.clone(memory_format=torch.contiguous_format)


def _gradients(ctx: Any, held: Tensors, upstream: Tensors) -> Tensors:
    schedule: Schedule = ctx.schedule
    options, tensors = schedule.options, held | upstream
    if ctx.weight_grad is not None:
        tensors["weight_grad"] = ctx.weight_grad
    if torch.compiler.is_compiling() or not is_plain(tensors.values()):
        if not schedule.early:
            return operators.backward(tensors, options)
        factor = upstream["upstream.loss"]
        return {name: (each.float() * factor).to(each.dtype) for name, each in held.items()}

    # A backward that is captured apart from its forward may be replayed without it.
    replayed = current_capture(next(iter(held.values()))) not in (0, ctx.capture)
    if replayed:
        ctx.replayed = held
    last = not replayed and not retains_graph()
    if schedule.early:
        gradients = held if last else {name: _copy(name, each) for name, each in held.items()}
        rescale(gradients, upstream["upstream.loss"])
        return gradients
    gradients = _plain_gradients(tensors, options, last and ctx.overwrites)
    run_backward(tensors, gradients, options, spends=last)
    if ctx.weight_grad is not None:
        increment_version(ctx.weight_grad)
        ctx.weight_grad = None if last else ctx.weight_grad
    return gradients


def _backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
    schedule: Schedule = ctx.schedule
    held = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    upstream = {
        "upstream." + name: value
        for name, value in zip(schedule.outputs[: schedule.differentiable], given, strict=False)
        if value is not None
    }
    if not upstream:
        return (None,) * (1 + len(schedule.names))
    if "late" in schedule.options:
        gradients = _transformed_gradients(ctx, held | upstream)
    elif torch.is_grad_enabled():
        raise RuntimeError(_NO_SECOND_DERIVATIVES + ", so it refuses create_graph=True")
    else:
        gradients = _gradients(ctx, held, upstream)
    return (None, *[gradients.get("gradient." + name) for name in schedule.names])


def _transformed_gradients(ctx: Any, tensors: Tensors) -> Tensors:
    """torch.func always asks for a graph of the gradient, so that is refused only if it is used."""
    if ctx.weight_grad is not None:
        raise RuntimeError("kloss: torch.func returns its gradients, so it takes no weight_grad")
    needed = [
        name
        for name, needs in zip(ctx.schedule.names, ctx.needs_input_grad[1:], strict=True)
        if needs
    ]
    options = ctx.schedule.options | {"gradients": _bits(needed)}
    with torch.no_grad():
        gradients = operators.backward(tensors, options)
    return {name: FirstOrder.apply(each, *tensors.values()) for name, each in gradients.items()}


class FirstOrder(torch.autograd.Function):
    """Passes on a gradient that depends on `inputs`, but cannot be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *inputs: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        raise RuntimeError(_NO_SECOND_DERIVATIVES)


class Loss(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(schedule: Schedule, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(schedule.names, inputs, strict=True))
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(operators.forward(tensors, schedule.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        schedule: Schedule = inputs[0]
        ctx.capture, ctx.overwrites = 0, False
        ctx.mark_non_differentiable(*output[schedule.differentiable :])
        held = dict(zip(schedule.held, output[len(schedule.outputs) :], strict=True))
        _hold(ctx, schedule, dict(zip(schedule.names, inputs[1:], strict=True)), held)
        if ctx.weight_grad is not None:
            _spare_version_check(ctx.weight_grad)

    backward = staticmethod(_backward)


class PlainLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Schedule, Tensors, bool], *_: Tensor) -> tuple[Tensor, ...]:
        schedule, tensors, ctx.overwrites = call
        options = schedule.options
        results = empty_results(schedule.outputs, tensors, options)
        outputs = tuple(results.values())
        if schedule.early:
            held = _plain_gradients(tensors, options, ctx.overwrites)
        else:
            held = empty_results(schedule.held, tensors, options)
        ctx.capture = run(schedule.verb, tensors, results | held, options)
        if len(outputs) > schedule.differentiable:
            ctx.mark_non_differentiable(*outputs[schedule.differentiable :])
        _hold(ctx, schedule, tensors, held)
        return outputs

    backward = staticmethod(_backward)


# Function.apply itself takes microseconds to rule out torch.func, which `is_plain` has done.
_apply_plain: Any = super(torch.autograd.Function, PlainLoss).apply


def _bits(names: Any) -> int:
    return sum(1 << index for index, name in enumerate(DIFFERENTIABLE) if name in names)


def _trained(tensors: Tensors) -> int:
    bits = 0
    if torch.is_grad_enabled():
        for index, name in enumerate(DIFFERENTIABLE):
            if name in tensors and tensors[name].requires_grad:
                bits |= 1 << index
    return bits


def _has_tangents() -> bool:
    """Then an autograd function must see the call, to refuse it."""
    return bool(forward_ad._current_level >= 0)


def _forward_with_autograd(*packed: Any) -> list[Tensor]:
    tensors, options = operators.unpack(*packed)
    if has_dtensor(tensors):
        return evaluate_locally(tensors, options, evaluate)
    # The compiler makes a constant of any float that an operator is given.
    for key in [key for key, value in options.items() if isinstance(value, torch.SymFloat)]:
        name, device = (
            (key, leading(tensors).device) if key == "divisor" else (HELD_OPTION + key, "cpu")
        )
        tensors[name] = torch.ones((), dtype=torch.float64, device=device) * options.pop(key)
    trained = _trained(tensors)
    if not trained and not _has_tangents():
        with torch._C._AutoDispatchBelowAutograd():
            return operators.forward(tensors, options)
    # A graph may have been traced with other inputs trained than those that it is run with.
    asked = Schedule(tensors, options)
    if trained:
        options = options | {"gradients": options.get("gradients", 0) | trained}
    schedule = Schedule(tensors, options)
    values = Loss.apply(schedule, *tensors.values())
    results = dict(zip(schedule.outputs + schedule.held, values, strict=True))
    return [results[name] for name in asked.outputs + asked.held]


def _backward_with_autograd(values: list[Tensor], *rest: Any) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        gradients: list[Tensor] = torch.ops.kloss.backward.default(values, *rest)
    if torch.is_grad_enabled() and any(value.requires_grad for value in values):
        return [FirstOrder.apply(gradient, *values) for gradient in gradients]
    return gradients


operators.library.impl("forward", _forward_with_autograd, "Autograd")
operators.library.impl("backward", _backward_with_autograd, "Autograd")


def evaluate(tensors: Tensors, options: Options) -> list[Tensor]:
    """The outputs, in the order of `output_names`. This may change both arguments."""
    if torch.compiler.is_compiling():
        return operators.forward(tensors, options)
    if is_plain(tensors.values()):
        if trained := _trained(tensors):
            options["gradients"] = trained
        schedule = Schedule(tensors, options)
        if not trained and not _has_tangents():
            results = empty_results(schedule.outputs, tensors, options)
            run("forward", tensors, results, options)
            return list(results.values())
        overwrites = (
            "inplace" in options and "shared" not in options and may_overwrite(tensors["logits"])
        )
        return list(_apply_plain((schedule, tensors, overwrites), *tensors.values()))
    if has_dtensor(tensors):
        return evaluate_locally(tensors, options, evaluate)
    if not is_transformed():
        return operators.forward(tensors, options)
    # Under vmap a tensor does not show whether it needs a gradient, so any may.
    if torch.is_grad_enabled():
        options.update(gradients=_bits(tensors), late=1)
    schedule = Schedule(tensors, options)
    return list(Loss.apply(schedule, *tensors.values()))[: len(schedule.outputs)]
