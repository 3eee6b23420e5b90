"""When the gradient is made, and where it goes.

Every call goes through `kloss::forward`, whose autograd kernel is `Loss`. Plain tensors with no
mode active take `PlainLoss`: the same steps without the dispatcher, which may reuse memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _operators as operators
from ._backward import (
    NO_WEIGHT_GRAD,
    FirstOrder,
    differentiate,
    hold,
    plain_gradients,
    spare_version_check,
)
from ._call import (
    HELD_OPTION,
    Options,
    Schedule,
    Tensors,
    gradient_bits,
    leading,
    trained_bits,
)
from ._contexts import current_capture
from ._dtensor import evaluate_locally, has_dtensor
from ._engine import run
from ._ownership import is_plain, is_transformed, may_overwrite, unwrapped
from ._results import empty_results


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
        hold(ctx, schedule, dict(zip(schedule.names, inputs[1:], strict=True)), held)
        if ctx.weight_grad is not None:
            spare_version_check(ctx.weight_grad)

    backward = staticmethod(differentiate)


class PlainLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Schedule, Tensors, bool], *_: Tensor) -> tuple[Tensor, ...]:
        schedule, tensors, ctx.overwrites = call
        options = schedule.options
        results = empty_results(schedule.outputs, tensors, options)
        outputs = tuple(results.values())
        if schedule.early:
            held = plain_gradients(tensors, options, ctx.overwrites)
        else:
            held = empty_results(schedule.held, tensors, options)
        ctx.capture = run(schedule.verb, tensors, results | held, options)
        if len(outputs) > schedule.differentiable:
            ctx.mark_non_differentiable(*outputs[schedule.differentiable :])
        hold(ctx, schedule, tensors, held)
        return outputs

    backward = staticmethod(differentiate)


class TracedLoss(torch.autograd.Function):
    """For torch.func under the compiler, which takes no autograd kernel that is in Python."""

    @staticmethod
    def forward(ctx: Any, options: Options, names: tuple[str, ...], *inputs: Tensor) -> Any:
        tensors = dict(zip(names, inputs, strict=True))
        schedule = Schedule(tensors, options)
        results, count = operators.forward(tensors, options), len(schedule.outputs)
        ctx.options, ctx.inputs = options, names
        upstream = ["upstream." + name for name in schedule.outputs[: schedule.differentiable]]
        ctx.names = [*names, *schedule.held, *upstream]
        ctx.save_for_backward(*inputs, *results[count:])
        ctx.mark_non_differentiable(*results[schedule.differentiable : count])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        tensors = dict(zip(ctx.names, [*ctx.saved_tensors, *given], strict=False))
        gradients = operators.backward(tensors, ctx.options)
        return (None, None, *[gradients.get("gradient." + name) for name in ctx.inputs])


class Finished(torch.autograd.Function):
    """A reduced loss whose gradients have been made already."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Schedule, Tensor, Tensors], *_: Tensor) -> Tensor:
        schedule, loss, gradients = call
        ctx.capture = current_capture(loss)
        hold(ctx, schedule, {}, gradients)
        return loss.clone()

    backward = staticmethod(differentiate)


# Function.apply itself takes microseconds to rule out torch.func, which `is_plain` has done.
_apply_plain: Any = super(torch.autograd.Function, PlainLoss).apply


def has_tangents() -> bool:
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
    trained = trained_bits(tensors)
    if not trained and not has_tangents():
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
        if not is_transformed() or not (trained := trained_bits(tensors)):
            return operators.forward(tensors, options)
        if "weight_grad" in tensors:
            raise RuntimeError(NO_WEIGHT_GRAD)
        options.update(gradients=trained, late=1)
        return list(TracedLoss.apply(options, tuple(tensors), *tensors.values()))
    if is_plain(tensors.values()):
        if trained := trained_bits(tensors):
            options["gradients"] = trained
        schedule = Schedule(tensors, options)
        if not trained and not has_tangents():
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
    if has_dtensor({name: unwrapped(tensor) for name, tensor in tensors.items()}):
        raise TypeError("kloss takes no DTensor under torch.func; use torch.autograd.grad")
    # Under vmap a tensor does not show whether it needs a gradient, so any may.
    if torch.is_grad_enabled():
        options.update(gradients=gradient_bits(tensors), late=1)
    schedule = Schedule(tensors, options)
    return list(Loss.apply(schedule, *tensors.values()))[: len(schedule.outputs)]
