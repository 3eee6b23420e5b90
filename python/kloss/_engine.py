"""Runs the library's verbs on tensors that have memory, with no thought of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._arrays import VECTORS, Array, describe, expect_storage, readable
from ._call import HELD_OPTION, Options, Tensors, is_per_row, leading, width_of
from ._contexts import host_threads, pool_for
from ._messages import name_of, translated

_VERBS = {name: number for number, name in enumerate(_core.VERBS)}


class SharedMistake(ValueError):
    """With `check_calls`, what the library raises on every rank."""


def _allows_tf32() -> bool:
    # PyTorch refuses to read the older setting once the newer one has been used.
    matmul: Any = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _is_host_number(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() == 1 and tensor.dim() < 2 and not tensor.is_complex()


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"kloss: {name_of(name)} is on {tensor.device}, but the logits are on {device}"
        )


def run(verb: str, tensors: Tensors, results: Tensors, options: Options) -> int:
    """Reads `tensors`, and writes `results`. Returns the number of the graph capture, or 0."""
    first = leading(tensors)
    device = first.device
    # What is kept in 16 bits was promised before any address was known.
    kept = results["kept"] if "kept" in results else tensors.get("kept")
    halves = kept is not None and kept.dtype == torch.bfloat16
    arrays: dict[str, Array] = {}
    alive = []
    for name, tensor in tensors.items():
        if name == "weight_grad":
            continue
        # To copy a divisor from the CPU would wait for the GPU.
        if name.startswith(HELD_OPTION) or (
            name == "divisor" and first.is_cuda and _is_host_number(tensor)
        ):
            expect_storage(name, tensor)
            options = options | {name.removeprefix(HELD_OPTION): tensor.item()}
            continue
        if name == "divisor":
            tensor = tensor.to(device)
        expect_device(name, tensor, device)
        tensor = readable(name, tensor, options, halves and name in ("hidden", "weight"))
        alive.append(tensor)
        per_row = name in VECTORS or (
            name.startswith("upstream.") and is_per_row(name[len("upstream.") :], options)
        )
        arrays[name] = describe(name, tensor, per_row)
    for name, tensor in results.items():
        arrays[name] = describe(name, tensor, is_per_row(name, options))

    linear = "hidden" in tensors or "teacher_hidden" in tensors
    if linear and first.is_cuda and _allows_tf32():
        options = options | {"allow_tf32": 1, "teacher_allow_tf32": 1}

    def allocate(size: int) -> int:
        alive.append(first.new_empty(size, dtype=torch.uint8))
        return alive[-1].data_ptr()

    try:
        pool = pool_for(device, options, width_of(tensors) if "group_name" in options else 0)
        budget = options.get("workspace_budget")
        capture = pool.use(
            _core.Context.run, _VERBS[verb], arrays, options, budget, host_threads(), allocate
        )
        if linear and not pool.spare_has_blas:
            pool.start_spare_blas()
    except ValueError as error:
        kind = SharedMistake if "check_calls" in options else ValueError
        raise kind(translated(str(error))) from None
    return capture


def run_backward(tensors: Tensors, results: Tensors, options: Options, spends: bool) -> None:
    """Adds to `weight_grad` too. Unless it `spends` it, what was kept stays fit for another."""
    if "kept" in tensors and not spends and tensors["kept"].dtype == torch.bfloat16:
        expect_storage("kept", tensors["kept"])
        tensors = tensors | {"kept": tensors["kept"].clone()}
    if "weight_grad" in tensors:
        expect_storage("weight_grad", tensors["weight_grad"])
        results = results | {"gradient.weight": tensors["weight_grad"]}
        options = options | {"add_to.weight": 1}
    run("backward", tensors, results, options)


def rescale(gradients: Tensors, factor: Tensor) -> None:
    """Multiplies in place, unless the factor turns out to be 1."""
    factor = readable("upstream.loss", factor, {}, False)
    pool, number = pool_for(factor.device, {}, 0), describe("upstream.loss", factor)
    for name, gradient in gradients.items():
        pool.use(_core.Context.rescale, describe(name, gradient), number, host_threads())
