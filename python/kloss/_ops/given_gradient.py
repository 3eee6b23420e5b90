"""`objective(gradient=...)`, which writes the logits' gradient into the caller's tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime import engine
from .._runtime.arrays import expect_device, expect_storage, matrix_view
from .._runtime.call import Options, Tensors, gradient_bits, is_dtensor, output_names
from .._runtime.errors import ArgumentError
from .._runtime.results import empty_results
from .._runtime.torch_private import is_plain
from . import checks, operators
from .forward_plan import ForwardPlan
from .request import Request

_ARGUMENT, _KEY = "given_gradient", "gradient.logits"
# The option that adds to the gradient of stored logits. A Linear's would be "add_to.weight".
_ACCUMULATE = "add_to."


def evaluate_into(request: Request, gradient: Tensor, accumulate: bool) -> Tensors:
    tensors = request.tensors
    if "logits" not in tensors or "inplace" in request.given or is_dtensor(tensors["logits"]):
        raise ValueError("kloss: gradient needs stored logits, no DTensor, and no inplace=True")
    logits = checks.constant("logits", tensors["logits"])
    checks.constant(_ARGUMENT, checks.tensor(_ARGUMENT, gradient))
    expect_device(_ARGUMENT, gradient, logits.device)
    if gradient.shape != logits.shape or gradient.dtype != logits.dtype:
        raise ArgumentError(
            f"kloss: `{_ARGUMENT}` is {gradient.dtype} of shape {tuple(gradient.shape)}; it must "
            f"be {logits.dtype} of shape {tuple(logits.shape)}, as `logits` is"
        )
    options = request.options()
    if torch.compiler.is_compiling() or not is_plain([*tensors.values(), gradient]):
        found, values = _through_operators(tensors, options)
        (gradient.add_ if accumulate else gradient.copy_)(values)
        return found
    expect_storage(_ARGUMENT, gradient)
    if matrix_view(gradient) is None or gradient.is_neg():
        raise ArgumentError(
            f"kloss: `{_ARGUMENT}` has the strides {gradient.stride()}; it must be contiguous"
        )
    options[_ACCUMULATE] = int(accumulate)
    found = empty_results(output_names(options), tensors, options)
    torch.autograd.graph.increment_version(gradient)
    engine.run("forward_backward", tensors, found | {_KEY: gradient}, options)
    return found


def _through_operators(tensors: Tensors, options: Options) -> tuple[Tensors, Tensor]:
    """For subclasses, modes and the compiler, which must see the operators."""
    options = options | {"gradients": gradient_bits(["logits"])}
    plan = ForwardPlan(tensors, options)
    found = dict(zip(plan.outputs + plan.saves, operators.forward(tensors, options), strict=True))
    given = {"saved": found.pop("saved"), "upstream.loss": torch.ones_like(found["loss"])}
    return found, operators.backward(tensors | given, options)[_KEY]
