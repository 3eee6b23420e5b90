"""What a call holds for its backward, and the gradients that follow from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _operators as operators
from ._arrays import expect_storage
from ._call import (
    Options,
    Schedule,
    Tensors,
    gradient_bits,
    gradient_names,
)
from ._contexts import current_capture
from ._engine import rescale, rescaled, run_backward
from ._ownership import is_plain, retains_graph
from ._results import empty_aligned_like, empty_results
from ._shard import ShardIdentity
from ._weight_grad import is_asked_for

NO_WEIGHT_GRAD = "kloss: torch.func returns its gradients, so it takes no weight_grad"
_NO_SECOND_DERIVATIVES = "kloss has no second derivatives"


def hold(ctx: Any, schedule: Schedule, tensors: Tensors, held: Tensors) -> None:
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


def spare_version_check(tensor: Tensor) -> None:
    """Tells the compiler that the tensor is held, but not saved. PyTorch 2.7 cannot be told."""
    from torch.fx.experimental import proxy_tensor

    for proxy in getattr(proxy_tensor, "_get_proxies", lambda _: [])(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def plain_gradients(tensors: Tensors, options: Options, overwrites: bool) -> Tensors:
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
    adds = ctx.weight_grad is not None and is_asked_for(
        ctx.next_functions[schedule.names.index("weight")][0]
    )
    if adds:
        tensors["weight_grad"] = ctx.weight_grad
    elif ctx.weight_grad is not None:
        options = options | {"gradients": options["gradients"] & ~gradient_bits(["weight"])}
    if torch.compiler.is_compiling() or not is_plain(tensors.values()):
        if not schedule.early:
            return operators.backward(tensors, options)
        factor = upstream["upstream.loss"]
        return {name: rescaled(each, factor) for name, each in held.items()}

    # A backward that is captured apart from its forward may be replayed without it.
    replayed = current_capture(next(iter(held.values()))) not in (0, ctx.capture)
    if replayed:
        ctx.replayed = held
    last = not replayed and not retains_graph()
    if schedule.early:
        gradients = held if last else {name: _copy(name, each) for name, each in held.items()}
        rescale(gradients, upstream["upstream.loss"])
        return gradients
    gradients = plain_gradients(tensors, options, last and ctx.overwrites)
    run_backward(tensors, gradients, options, spends=last)
    if adds:
        increment_version(ctx.weight_grad)
    if last:
        ctx.weight_grad = None
    return gradients


def differentiate(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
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
        raise RuntimeError(NO_WEIGHT_GRAD)
    needed = [
        name
        for name, needs in zip(ctx.schedule.names, ctx.needs_input_grad[1:], strict=True)
        if needs
    ]
    options = ctx.schedule.options | {"gradients": gradient_bits(needed)}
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
