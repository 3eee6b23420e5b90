"""`objective(gradient=...)`, which writes the logits' gradient into the caller's tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime import engine
from .._runtime.arrays import expect_device, expect_storage, matrix_view
from .._runtime.call import Tensors, output_names
from .._runtime.errors import ArgumentError
from .._runtime.results import empty_results
from .._runtime.torch_private import is_plain
from . import checks
from .request import Request

_KEY = "gradient.logits"


def evaluate_into(request: Request, gradient: Tensor, accumulate: bool) -> Tensors:
    tensors = request.tensors
    if "logits" not in tensors or "inplace" in request.given:
        raise ValueError("kloss: gradient needs stored logits, and inplace to be left out")
    logits = checks.constant("logits", tensors["logits"])
    checks.constant(_KEY, request.matrix(_KEY, gradient))
    expect_device(_KEY, gradient, logits.device)
    if torch.compiler.is_compiling() or not is_plain([*tensors.values(), gradient]):
        return _through_autograd(request, gradient, accumulate)
    expect_storage(_KEY, gradient)
    if matrix_view(gradient) is None or gradient.is_neg():
        raise ArgumentError(
            f"kloss: `{_KEY}` has the strides {gradient.stride()}; it must be contiguous"
        )
    options = request.options() | {"add_to.": int(accumulate)}
    found = empty_results(output_names(options), tensors, options)
    torch.autograd.graph.increment_version(gradient)
    engine.run("forward_backward", tensors, found | {_KEY: gradient}, options)
    return found


def _through_autograd(request: Request, total: Tensor, accumulate: bool) -> Tensors:
    """For subclasses, modes and the compiler, which must see the operators."""
    with torch.enable_grad():
        logits = request.tensors["logits"] = request.tensors["logits"].detach().requires_grad_()
        found = request.evaluate()
        (gradient,) = torch.autograd.grad(found["loss"].sum(), logits)
    (total.add_ if accumulate else total.copy_)(gradient)
    return {name: value.detach() for name, value in found.items()}
