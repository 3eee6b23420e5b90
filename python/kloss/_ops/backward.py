"""What a call saves for its backward, and the gradients that follow from that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._distributed.groups import ShardIdentity
from .._runtime.arrays import expect_storage
from .._runtime.call import Options, Tensors, gradient_bits, gradient_names
from .._runtime.contexts import current_capture
from .._runtime.engine import rescale, rescaled
from .._runtime.results import empty_aligned_like, empty_results
from .._runtime.torch_private import backward_reaches, is_plain, retains_graph
from . import operators
from .forward_plan import ForwardPlan

NO_WEIGHT_GRAD = "kloss: torch.func returns its gradients, so it takes no weight_grad"
_NO_SECOND_DERIVATIVES = "kloss has no second derivatives"


def shard_of(plan: ForwardPlan) -> ShardIdentity | None:
    """Holding this keeps a Shard's contexts until backward."""
    number = plan.options.get("shard_number")
    return None if number is None else ShardIdentity.alive.get(number)


def save(ctx: Any, plan: ForwardPlan, tensors: Tensors, saved: Tensors) -> None:
    ctx.plan, ctx.shard = plan, shard_of(plan)
    ctx.set_materialize_grads(False)
    # Autograd must not check its version: other calls may add to it before this one's backward.
    ctx.weight_grad = tensors.pop("weight_grad", None)
    if plan.may_run_backward:
        # An alias keeps the memory if `.data` is swapped. A tensor from inference mode has no
        # version by which autograd could notice a change, so it is copied.
        for name, tensor in tensors.items():
            saved[name] = tensor.clone() if tensor.is_inference() else tensor.detach()
    ctx.names = tuple(saved)
    ctx.save_for_backward(*saved.values())


def gradient_memory(tensors: Tensors, options: Options, overwrites: bool) -> Tensors:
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


def _upstream(plan: ForwardPlan, given: tuple[Tensor | None, ...]) -> Tensors:
    pairs = zip(plan.outputs[: plan.differentiable], given, strict=False)
    return {"upstream." + name: value for name, value in pairs if value is not None}


def _is_last(ctx: Any, saved: Tensors) -> bool:
    """Whether what was saved may be overwritten."""
    # A backward that is captured apart from its forward may be replayed without that forward.
    replayed = current_capture(next(iter(saved.values()))) not in (0, ctx.capture)
    if replayed:
        ctx.replayed = saved
    return not replayed and not retains_graph()


def _scaled_gradients(ctx: Any, saved: Tensors, factor: Tensor) -> Tensors:
    """The gradients that forward has computed, times one factor, or one for each row."""
    only_hidden = ctx.plan.may_run_backward
    gradients = {"gradient.hidden": saved["gradient.hidden"]} if only_hidden else dict(saved)
    if torch.compiler.is_compiling() or not is_plain([*gradients.values(), factor]):
        if ctx.deferred is not None:
            gradients["gradient.weight"] = torch.ops.kloss.deferred_weight.default(
                saved["gradient.weight"], ctx.deferred.shape, ctx.deferred.dtype
            )
        return {name: rescaled(each, factor) for name, each in gradients.items()}
    workspace = None if ctx.deferred is None else gradients.pop("gradient.weight")
    if not _is_last(ctx, saved):
        gradients = {name: _copy(name, each) for name, each in gradients.items()}
    rescale(gradients, factor)
    if workspace is not None:
        gradients["gradient.weight"] = ctx.deferred.finish(workspace, factor)
    return gradients


def _gradients(ctx: Any, saved: Tensors, upstream: Tensors) -> Tensors:
    plan: ForwardPlan = ctx.plan
    if plan.differentiated and list(upstream) == ["upstream." + plan.differentiated]:
        return _scaled_gradients(ctx, saved, *upstream.values())
    options, tensors = plan.options, saved | upstream
    tensors.pop("gradient.hidden", None)
    if ctx.weight_grad is not None:
        if backward_reaches(ctx.next_functions[plan.inputs.index("weight")][0]):
            tensors["weight_grad"] = ctx.weight_grad
        else:
            options = options | {"gradients": options["gradients"] & ~gradient_bits(["weight"])}
    if torch.compiler.is_compiling() or not is_plain(tensors.values()):
        return operators.backward(tensors, options)

    is_last = _is_last(ctx, saved)
    gradients = gradient_memory(tensors, options, is_last and ctx.overwrites)
    operators.run_backward(tensors, gradients, options, is_last)
    if "weight_grad" in tensors:
        increment_version(ctx.weight_grad)
    if is_last:
        ctx.weight_grad = None
    return gradients


def differentiate(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    upstream = _upstream(ctx.plan, given)
    if upstream and torch.is_grad_enabled():
        raise RuntimeError(_NO_SECOND_DERIVATIVES + ", so it refuses create_graph=True")
    gradients = _gradients(ctx, saved, upstream) if upstream else {}
    return (None, *[gradients.get("gradient." + name) for name in ctx.plan.inputs])


def differentiate_under_torch_func(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
    """torch.func always asks for a graph of the gradient, so that is refused only if it is used."""
    plan: ForwardPlan = ctx.plan
    if "weight_grad" in plan.inputs:
        raise RuntimeError(NO_WEIGHT_GRAD)
    upstream = _upstream(plan, given)
    tensors = dict(zip([*plan.inputs, *plan.saves], ctx.saved_tensors, strict=True)) | upstream
    gradients: Tensors = {}
    if torch.compiler.is_compiling():
        gradients = operators.backward(tensors, plan.options)
    elif upstream:
        pairs = zip(plan.inputs, ctx.needs_input_grad[1:], strict=True)
        needed = gradient_bits([name for name, needs in pairs if needs])
        with torch.no_grad():
            found = operators.backward(tensors, plan.options | {"gradients": needed})
        gradients = {name: FirstOrder.apply(found[name], *tensors.values()) for name in found}
    return (None, *[gradients.get("gradient." + name) for name in plan.inputs])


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
