"""Connects a call to autograd.

A call goes through the operator `kloss::forward`, whose autograd kernel applies `KlossCall`. For
plain tensors that is applied directly, which is faster, and may reuse the logits' memory. Under
torch.func, `TransformedKlossCall` takes its place.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from .._distributed.dtensor import evaluate_locally, has_dtensor
from .._runtime import engine
from .._runtime.call import (
    TENSOR_OPTION,
    Options,
    Tensors,
    gradient_bits,
    student_rows,
    trained_bits,
)
from .._runtime.deferred_weight import DeferredWeight
from .._runtime.results import empty_results
from .._runtime.torch_private import (
    below_autograd,
    has_tangents,
    is_plain,
    skip_version_check,
    under_torch_func,
    unwrapped,
)
from . import backward, operators, pending
from .forward_plan import ForwardPlan
from .overwriting import may_overwrite


class Runner(Protocol):
    """Runs a forward as `engine.run` does."""

    def __call__(
        self,
        verb: str,
        tensors: Tensors,
        results: Tensors,
        options: Options,
        deferred: DeferredWeight | None,
        /,
    ) -> int: ...


def _run_eagerly(
    ctx: Any, plan: ForwardPlan, tensors: Tensors, results: Tensors, runner: Runner
) -> Tensors:
    """Fills `results`, and returns what is saved."""
    options, deferred = plan.options, None
    if plan.may_run_backward:
        saved = empty_results(plan.saves, tensors, options)
    else:
        saved = backward.gradient_memory(tensors, options, ctx.overwrites)
        deferred = pending.deferred_weight(options, saved)
    if plan.differentiated == "rows.log_prob":
        tensors = tensors | {"upstream.rows.log_prob": torch.ones_like(results["rows.log_prob"])}
    ctx.capture = runner(plan.verb, tensors, results | saved, options, deferred)
    if "kept_rows" in options:
        pending.hold(saved["kept"])
    if deferred is not None and (workspace := deferred.take_workspace()) is not None:
        ctx.deferred, saved["gradient.weight"] = deferred, workspace
        pending.hold(workspace)
    return saved


class KlossCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[ForwardPlan, Tensors, Runner | None, bool], *_: Tensor
    ) -> tuple[Tensor, ...]:
        """Without a runner, this calls the operator, and also returns what that saves."""
        plan, tensors, runner, ctx.overwrites = call
        options, ctx.capture, ctx.deferred = plan.options, 0, None
        if runner is None:
            with below_autograd():
                outputs = tuple(operators.forward(tensors, options))
            saved = dict(zip(plan.saves, outputs[len(plan.outputs) :], strict=True))
            if "weight_grad" in tensors:
                skip_version_check(tensors["weight_grad"])
        else:
            results = empty_results(plan.outputs, tensors, options)
            outputs = tuple(results.values())
            saved = _run_eagerly(ctx, plan, tensors, results, runner)
        if len(outputs) > plan.differentiable:
            ctx.mark_non_differentiable(*outputs[plan.differentiable :])
        backward.save(ctx, plan, tensors, saved)
        return outputs

    backward = staticmethod(backward.differentiate)


class TransformedKlossCall(torch.autograd.Function):
    """The form that torch.func needs, and that the compiler can trace under it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(plan: ForwardPlan, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(operators.forward(dict(zip(plan.inputs, inputs, strict=True)), plan.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        plan = ctx.plan = inputs[0]
        ctx.mark_non_differentiable(*output[plan.differentiable :])
        ctx.save_for_backward(*inputs[1:], *output[len(plan.outputs) :])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
            ctx.shard = backward.shard_of(plan)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        return backward.differentiate_under_torch_func(ctx, *given)


# Function.apply takes microseconds to rule out torch.func, which the callers here have done.
_apply_call: Any = super(torch.autograd.Function, KlossCall).apply


def _forward_with_autograd(*packed: Any) -> list[Tensor]:
    tensors, options = operators.unpack(*packed)
    if has_dtensor(tensors):
        return evaluate_locally(tensors, options, evaluate)
    # The compiler would turn any float that an operator is given into a constant.
    for key in [key for key, value in options.items() if isinstance(value, torch.SymFloat)]:
        name, device = TENSOR_OPTION + key, torch.device("cpu")
        if key == "divisor":
            name, device = key, student_rows(tensors).device
        tensors[name] = torch.ones((), dtype=torch.float64, device=device) * options.pop(key)
    trained = trained_bits(tensors)
    # With tangents, an autograd function must see the call, in order to refuse it.
    if not trained and not has_tangents():
        with below_autograd():
            return operators.forward(tensors, options)
    if under_torch_func():
        # PyTorch 2.7's compiler gets here, and breaks its graph at this type of error.
        raise NotImplementedError("kloss: torch.func cannot differentiate a traced kloss call")
    # A graph may have been traced with other inputs trained than those that it is run with.
    traced = ForwardPlan(tensors, options)
    if trained:
        options = options | {"gradients": options.get("gradients", 0) | trained}
    plan = ForwardPlan(tensors, options)
    values = KlossCall.apply((plan, tensors, None, False), *tensors.values())
    results = dict(zip(plan.outputs + plan.saves, values, strict=True))
    return [results[name] for name in traced.outputs + traced.saves]


def _backward_with_autograd(values: list[Tensor], *rest: Any) -> list[Tensor]:
    with below_autograd():
        gradients: list[Tensor] = torch.ops.kloss.backward.default(values, *rest)
    if torch.is_grad_enabled() and any(value.requires_grad for value in values):
        return [backward.FirstOrder.apply(gradient, *values) for gradient in gradients]
    return gradients


operators.library.impl("forward", _forward_with_autograd, "Autograd")
operators.library.impl("backward", _backward_with_autograd, "Autograd")


def apply_plain(plan: ForwardPlan, tensors: Tensors, runner: Runner = engine.run) -> list[Tensor]:
    options = plan.options
    overwrites = (
        "inplace" in options and "shared" not in options and may_overwrite(tensors["logits"])
    )
    return list(_apply_call((plan, tensors, runner, overwrites), *tensors.values()))


def _evaluate_under_torch_func(tensors: Tensors, options: Options) -> list[Tensor]:
    if torch.compiler.is_compiling():
        trained = trained_bits(tensors)
        if not trained:
            return operators.forward(tensors, options)
        if "weight_grad" in tensors:
            raise RuntimeError(backward.NO_WEIGHT_GRAD)
    elif has_dtensor({name: unwrapped(tensor) for name, tensor in tensors.items()}):
        raise TypeError("kloss takes no DTensor under torch.func; use torch.autograd.grad")
    else:
        # Under vmap a tensor does not show whether it needs a gradient, so any may.
        trained = gradient_bits(tensors) if torch.is_grad_enabled() else 0
    if trained:
        options.update(gradients=trained, late=1)
    plan = ForwardPlan(tensors, options)
    return list(TransformedKlossCall.apply(plan, *tensors.values()))[: len(plan.outputs)]


def evaluate(tensors: Tensors, options: Options) -> list[Tensor]:
    """The outputs, in the order of `output_names`. This may change both arguments."""
    if not torch.compiler.is_compiling():
        if is_plain(tensors.values()):
            if trained := trained_bits(tensors):
                options["gradients"] = trained
            plan = ForwardPlan(tensors, options, eager=True)
            if trained or has_tangents():
                return apply_plain(plan, tensors)
            results = empty_results(plan.outputs, tensors, options)
            engine.run("forward", tensors, results, options)
            return list(results.values())
        if has_dtensor(tensors):
            return evaluate_locally(tensors, options, evaluate)
    if under_torch_func():
        return _evaluate_under_torch_func(tensors, options)
    return operators.forward(tensors, options)
