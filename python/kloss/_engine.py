"""Runs the library's verbs on tensors that have memory, with no thought of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._arrays import aligned_inputs, expect_storage, flattened, matrix_view, readable
from ._call import HELD_OPTION, Options, Tensors, leading, width_of
from ._contexts import pool_for
from ._messages import name_of
from ._process import host_threads
from ._ranks import Peers
from ._weight_grad import in_turn

_VERBS = {name: number for number, name in enumerate(_core.VERBS)}
_HAS_PRECISIONS = hasattr(torch.backends, "fp32_precision")


class SharedMistake(ValueError):
    """With `check_calls`, what the library raises on every rank."""


def _allows_tf32() -> bool:
    # PyTorch refuses to read the older setting once the newer one has been used.
    matmul: Any = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _HAS_PRECISIONS else matmul.allow_tf32)


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"kloss: {name_of(name)} is on {tensor.device}, but the logits are on {device}"
        )


def _is_number(name: str, tensor: Tensor, device: torch.device) -> bool:
    if name != "divisor":
        return name.startswith(HELD_OPTION)
    # To copy it from the CPU would wait for the GPU.
    return device.type == "cuda" and tensor.is_cpu and tensor.numel() == 1


def _made_usual(
    tensors: Tensors, results: Tensors, options: Options
) -> tuple[Tensors, Tensors, Options]:
    device = leading(tensors).device
    # What is kept in 16 bits was promised before any address was known.
    kept = results.get("kept", tensors.get("kept"))
    aligned = () if kept is None else aligned_inputs(kept.dtype)
    inputs, options = {}, dict(options)
    for name, tensor in tensors.items():
        usual = readable(name, tensor, options, name in aligned)
        if _is_number(name, usual, device):
            options[name.removeprefix(HELD_OPTION)] = usual.item()
        else:
            inputs[name] = usual.to(device) if name == "divisor" else usual
            expect_device(name, inputs[name], device)
    return inputs, {name: flattened(name, each) for name, each in results.items()}, options


def run(verb: str, tensors: Tensors, results: Tensors, options: Options) -> int:
    """Reads `tensors`, and writes `results`. Returns the number of the graph capture, or 0."""
    device = leading(tensors).device
    if "weight_grad" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if name != "weight_grad"}
    layers = [tensors[name].dtype for name in ("hidden", "teacher_hidden") if name in tensors]
    if torch.float32 in layers and device.type == "cuda" and _allows_tf32():
        options = options | {"allow_tf32": 1, "teacher_allow_tf32": 1}
    capture = None
    if "autocast" not in options and "keep" not in options:
        capture = _enter(verb, tensors, results, options, device, device)
    if capture is None:
        capture = _enter(verb, *_made_usual(tensors, results, options), device, None)
    return capture or 0


def _enter(
    verb: str,
    tensors: Tensors,
    results: Tensors,
    options: Options,
    device: torch.device,
    checked_device: torch.device | None,
) -> int | None:
    """With a `checked_device` this returns None, having done nothing, if a tensor is not usual."""
    peers = (
        Peers(options["peer_groups"]) if "peer_groups" in options and verb != "backward" else None
    )
    try:
        pool = pool_for(device, options, width_of(tensors) if "group_name" in options else 0)
        capture = pool.use(
            _core.Context.run,
            *(_VERBS[verb], tensors, results, options, checked_device),
            *(options.get("workspace_budget"), host_threads(), pool.allocate, peers),
        )
    except ValueError as error:
        if "check_calls" not in options:
            raise
        raise SharedMistake(*error.args) from None
    if not pool.spare_has_blas and ("hidden" in tensors or "teacher_hidden" in tensors):
        pool.start_spare_blas()
    return capture


def run_backward(tensors: Tensors, results: Tensors, options: Options, spends: bool) -> None:
    """Adds to `weight_grad` too. Unless it `spends` it, what was kept stays fit for another."""
    if "kept" in tensors and not spends and tensors["kept"].dtype == torch.bfloat16:
        expect_storage("kept", tensors["kept"])
        tensors = tensors | {"kept": tensors["kept"].clone()}
    if "weight_grad" not in tensors:
        run("backward", tensors, results, options)
        return
    buffer = tensors["weight_grad"]
    expect_storage("weight_grad", buffer)
    with in_turn(buffer):
        run(
            "backward",
            tensors,
            results | {"gradient.weight": buffer},
            options | {"add_to.weight": 1},
        )


def rescaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """As the library's `rescale`, in which 0 stays 0 even if the factor is infinite or NaN."""
    return torch.where(gradient == 0, gradient, (gradient.float() * factor).to(gradient.dtype))


def rescale(gradients: Tensors, factor: Tensor) -> None:
    """Multiplies in place, unless the factor turns out to be 1."""
    device, threads = factor.device, host_threads()
    pool = pool_for(device, {}, 0)
    if pool.use(_core.Context.rescale, list(gradients.values()), factor, device, threads) is None:
        factor = readable("upstream.loss", factor, {}, False)
        for name, gradient in gradients.items():
            expect_storage(name, gradient)
            # A hook on saved tensors may hand it back in any layout.
            if (matrix := matrix_view(gradient)) is None:
                gradient.copy_(rescaled(gradient, factor))
            else:
                pool.use(_core.Context.rescale, [matrix], factor, None, threads)


def refuse_if_mixed(mixed: Tensor) -> None:
    """If `mixed` is set, the library reports token_loss's function, as it would a bad label."""
    pool_for(mixed.device, {}, 0).use(
        _core.Context.refuse_if_mixed, mixed.data_ptr(), host_threads()
    )
