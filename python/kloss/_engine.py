"""Runs the library's verbs on flat tensors, with no thought of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._contexts import pool_for
from ._settings import DTYPES, INPUTS, LOGIT_DTYPES, Settings, Tensors, budget_of, leading, reduces

_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}
_LAYER_PARTS = frozenset(p + n for p in ("", "teacher_") for n in ("hidden", "weight", "bias"))
_ADJACENT = _LAYER_PARTS | {"logits", "teacher", "class_weights"}


class SharedMistake(ValueError):
    """With `check_calls`, what the library raises on every rank."""


def check_tensors(tensors: Tensors) -> None:
    device = leading(tensors).device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"kloss: {name} is on {tensor.device}, but the logits are on {device}")
        if tensor.dtype not in _TYPE_NUMBERS:
            raise ValueError(f"kloss: {name} is {tensor.dtype}, which no argument may be")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"kloss takes tensors on the CPU or on a CUDA device, not on {device}")


def describe(tensor: Tensor) -> tuple[int, ...]:
    extents = (*tensor.shape, 1, 1)[:2]
    strides = (*tensor.stride(), 0, 0)[:2]
    return (tensor.data_ptr(), _TYPE_NUMBERS[tensor.dtype], tensor.dim(), *extents, *strides)


def has_separate_rows(matrix: Tensor) -> bool:
    """Whether each row's elements are adjacent, and no two rows overlap."""
    return matrix.is_contiguous() or (
        matrix.dim() == 2 and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    )


def _allows_tf32() -> bool:
    # PyTorch refuses to read the older setting once the newer one has been used.
    matmul: Any = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32")


def _readable(name: str, tensor: Tensor, settings: Settings, keeps_halves: bool) -> Tensor:
    if settings.autocast >= 0 and name in _LAYER_PARTS and tensor.dtype in LOGIT_DTYPES:
        tensor = tensor.to(DTYPES[settings.autocast])
    # Weights that are mapped from a file can start in the middle of an element's size.
    if name in INPUTS and tensor.data_ptr() % tensor.element_size():
        tensor = tensor.clone()
    if name in _ADJACENT and not has_separate_rows(tensor):
        return tensor.contiguous()
    # What is kept in 16 bits was promised before any address was known.
    if (
        name in ("hidden", "weight")
        and keeps_halves
        and (tensor.data_ptr() % 16 or tensor.stride(0) % 8)
    ):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def layer_dtype(tensors: Tensors, settings: Settings) -> torch.dtype:
    return DTYPES[settings.autocast] if settings.autocast >= 0 else tensors["hidden"].dtype


def _kept_dtype(tensors: Tensors, settings: Settings) -> torch.dtype:
    """Exponentials where the epilogue GEMM serves the layer, and else logits."""
    hidden = tensors["hidden"]
    serves = (
        hidden.is_cuda
        and layer_dtype(tensors, settings) == torch.bfloat16
        and hidden.shape[1] % 8 == 0
        and "divergence" not in settings.options
        and _core.has_epilogue(hidden.device.index)
    )
    return torch.bfloat16 if serves else torch.float32


def empty_result(name: str, tensors: Tensors, settings: Settings) -> Tensor:
    """Packed memory for an output, a gradient or the saved statistics."""
    first = leading(tensors)
    rows = first.shape[0]
    if name.startswith("gradient."):
        source = tensors[name.removeprefix("gradient.")]
        dtype = source.dtype
        if name != "gradient.logits" and settings.autocast >= 0:
            dtype = dtype if dtype == DTYPES[settings.autocast] else torch.float32
        if name == "gradient.weight" and settings.wide_weight_gradient:
            dtype = torch.float32
        return first.new_empty(source.shape, dtype=dtype)
    if name == "kept":
        return first.new_empty(
            (rows, (_width(tensors) + 7) // 8 * 8), dtype=_kept_dtype(tensors, settings)
        )
    if name == "saved":
        return first.new_empty((rows, _core.SAVED_WIDTH), dtype=torch.float32)
    scalar = (
        name == "count" or name.startswith("reduced.") or (name == "loss" and reduces(settings))
    )
    dtype = torch.int64 if name in ("argmax", "count") else torch.float32
    return first.new_empty(() if scalar else (rows,), dtype=dtype)


def empty_aligned_like(logits: Tensor) -> Tensor:
    """A GPU stores 16 bytes at once only where a gradient's rows start as the logits' do."""
    rows, width = logits.shape
    step = 16 // logits.element_size()
    offset = logits.data_ptr() % 16 // logits.element_size()
    pitch = width + (logits.stride(0) - width) % step
    if not logits.is_cuda or not has_separate_rows(logits) or (offset == 0 and pitch == width):
        return logits.new_empty(logits.shape)
    return logits.new_empty(offset + rows * pitch).as_strided((rows, width), (pitch, 1), offset)


def _width(tensors: Tensors) -> int:
    return tensors["logits"].shape[1] if "logits" in tensors else tensors["weight"].shape[0]


def run(verb: str, tensors: Tensors, settings: Settings) -> None:
    """`tensors` holds the inputs, and what is to be written."""
    device = leading(tensors).device
    check_tensors(tensors)
    halves = "kept" in tensors and tensors["kept"].dtype == torch.bfloat16
    options = settings.options
    linear = "hidden" in tensors or "teacher_hidden" in tensors
    if linear and device.type == "cuda" and _allows_tf32():
        options = options | {"allow_tf32": 1, "teacher_allow_tf32": 1}
    readable = {name: _readable(name, tensor, settings, halves) for name, tensor in tensors.items()}
    arrays = {name: describe(tensor) for name, tensor in readable.items()}
    workspace: list[Tensor] = []

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspace[0].data_ptr()

    try:
        pool = pool_for(device, settings, _width(tensors))
        with pool.current() as context:
            context.run(_core.VERBS.index(verb), arrays, options, budget_of(settings), allocate)
            if linear:
                pool.prepare_spare_for_linear()
    except ValueError as error:
        if settings.check_calls:
            raise SharedMistake(str(error)) from None
        raise


def rescale(gradients: list[Tensor], factor: Tensor) -> None:
    """Multiplies in place, unless the factor turns out to be 1."""
    with pool_for(factor.device, Settings({}), 0).current() as context:
        for gradient in gradients:
            context.rescale(describe(gradient), describe(factor))
