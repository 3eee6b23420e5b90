"""Runs the library's verbs on tensors that have memory. Nothing here knows of autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._distributed.groups import Peers
from .arrays import expect_device, expect_storage, flattened, matrix_view, readable
from .call import MEAN, TENSOR_OPTION, Options, Tensors, student_rows, width_of
from .contexts import pool_for
from .deferred_weight import DeferredWeight
from .process import host_threads

_VERBS = {name: number for number, name in enumerate(_core.VERBS)}
_HAS_PRECISIONS = hasattr(torch.backends, "fp32_precision")


def _uses_tf32(tensors: Tensors) -> bool:
    student = student_rows(tensors)
    types = (student.dtype, tensors.get("teacher_hidden", student).dtype)
    if torch.float32 not in types or not student.is_cuda:
        return False
    # PyTorch refuses to read the older setting once the newer one has been used.
    matmul: Any = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _HAS_PRECISIONS else matmul.allow_tf32)


def _goes_as_number(name: str, tensor: Tensor, device: torch.device) -> bool:
    if name != "divisor":
        return name.startswith(TENSOR_OPTION)
    # A copy from the CPU would wait for the GPU.
    return device.type == "cuda" and tensor.is_cpu and tensor.numel() == 1


def _converted(
    tensors: Tensors, results: Tensors, options: Options
) -> tuple[Tensors, Tensors, Options]:
    device = student_rows(tensors).device
    # Kept exponentials need an aligned layer. Their type was chosen before any address was known.
    kept = results.get("kept", tensors.get("kept"))
    aligned = ("hidden", "weight") if kept is not None and kept.dtype == torch.bfloat16 else ()
    inputs, options = {}, dict(options)
    for name, given in tensors.items():
        tensor = readable(name, given, options, name in aligned)
        if _goes_as_number(name, tensor, device):
            options[name.removeprefix(TENSOR_OPTION)] = tensor.item()
        else:
            inputs[name] = tensor.to(device) if name == "divisor" else tensor
            expect_device(name, inputs[name], device)
    return inputs, {name: flattened(name, each) for name, each in results.items()}, options


def _peers(verb: str, tensors: Tensors, options: Options) -> Peers | None:
    """Forward needs the peers to share bad data. Backward needs them only for a mean's count."""
    needs_count = (
        options["reduction"] == MEAN and "divisor" not in options and "divisor" not in tensors
    )
    return Peers(options) if verb != "backward" or needs_count else None


def run(
    verb: str,
    tensors: Tensors,
    results: Tensors,
    options: Options,
    deferred: DeferredWeight | None = None,
    function: Callable[[int, int], Tensors] | None = None,
) -> int:
    """Reads `tensors`, and writes `results`. Returns the number of the graph capture, or 0."""
    device = student_rows(tensors).device
    if "weight_grad" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if name != "weight_grad"}
    has_layer = "hidden" in tensors or "teacher_hidden" in tensors
    if has_layer and _uses_tf32(tensors):
        options = options | {"allow_tf32": 1, "teacher_allow_tf32": 1}
    peers = _peers(verb, tensors, options) if "peer_groups" in options else None
    pool = pool_for(device, options, width_of(tensors) if "group_name" in options else 0)
    budget, threads = options.get("workspace_budget"), host_threads()
    allocate, product = (
        (pool.allocate, None) if deferred is None else (deferred.allocate, deferred.product)
    )
    hooks = (function, allocate, peers, options.get("held_bytes", 0), product)
    call = (_core.Context.run, _VERBS[verb])
    capture = None
    # Given the device, the binding checks the tensors itself, which is faster. If one needs
    # converting, it does nothing.
    # Only `_converted` aligns a layer for kept logits. With `kept_rows`, the layer is aligned.
    may_need_aligning = "keep" in options and "kept_rows" not in options
    if "autocast" not in options and not may_need_aligning:
        capture = pool.use(*call, tensors, results, options, device, budget, threads, *hooks)
    if capture is None:
        converted = _converted(tensors, results, options)
        capture = pool.use(*call, *converted, None, budget, threads, *hooks)
    if has_layer:
        pool.start_spare_blas()
    return capture or 0


def rescaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """As the library's `rescale`, in which 0 stays 0 even if the factor is infinite or NaN."""
    factor = factor[..., None] if factor.dim() > 0 else factor
    return torch.where(gradient == 0, gradient, (gradient.float() * factor).to(gradient.dtype))


def rescale(gradients: Tensors, factor: Tensor) -> None:
    """Multiplies in place, by one factor for each row, or by one unless it turns out to be 1."""
    device, threads = factor.device, host_threads()
    pool = pool_for(device, {}, 0)
    if pool.use(_core.Context.rescale, list(gradients.values()), factor, device, threads) is None:
        given, factor = factor, readable("upstream.loss", factor, {})
        for name, gradient in gradients.items():
            expect_storage(name, gradient)
            # A hook on saved tensors may return the gradient in any layout.
            if (matrix := matrix_view(gradient)) is None:
                gradient.copy_(rescaled(gradient, given))
            else:
                pool.use(_core.Context.rescale, [matrix], factor, None, threads)


def refuse_if_mixed(mixed: Tensor) -> None:
    """If `mixed` is set, the library reports token_loss's function as it would a bad label."""
    pool = pool_for(mixed.device, {}, 0)
    pool.use(_core.Context.refuse_if_mixed, mixed.data_ptr(), host_threads())
