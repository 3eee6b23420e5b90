"""Memory for what a call writes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _core
from ._arrays import matrix_view
from ._call import (
    DTYPES,
    HELD_OPTION,
    Options,
    Tensors,
    cast_dtype,
    has_dense_teacher,
    is_per_row,
    leading,
    width_of,
)


def _has_two_softmaxes(tensors: Tensors, options: Options) -> bool:
    """Or may have: a temperature that is held in a tensor could be 1."""
    if has_dense_teacher(options):
        return True
    key = "distillation_temperature"
    return "tail" in options and (key in options or HELD_OPTION + key in tensors)


def kept_dtype(tensors: Tensors, options: Options) -> torch.dtype:
    hidden = leading(tensors)
    dtype = cast_dtype(hidden, options)
    halves = (
        hidden.is_cuda
        and dtype in DTYPES
        and _core.keeps_exponentials(
            hidden.device.index,
            DTYPES.index(dtype),
            int(hidden.shape[-1]),
            _has_two_softmaxes(tensors, options),
        )
    )
    return torch.bfloat16 if halves else torch.float32


def empty_result(name: str, tensors: Tensors, options: Options) -> Tensor:
    """Packed memory for an output, a gradient, or what is held for backward."""
    first = leading(tensors)
    if name.startswith("gradient."):
        source = tensors[name[len("gradient.") :]]
        wide = name != "gradient.logits" and cast_dtype(source, options) != source.dtype
        wide |= name == "gradient.weight" and "wide_weight_gradient" in options
        dtype = torch.float32 if wide else source.dtype
        return torch.empty_like(source, dtype=dtype, memory_format=torch.contiguous_format)
    if name == "saved":
        rows = math.prod(first.shape[:-1])
        ids = tensors["ids"].shape[-1] if "ids" in tensors else 0
        return first.new_empty((rows, _core.SAVED_WIDTH + ids), dtype=torch.float32)
    if name == "kept":
        shape = (math.prod(first.shape[:-1]), (width_of(tensors) + 7) // 8 * 8)
        return first.new_empty(shape, dtype=kept_dtype(tensors, options))
    dtype = torch.int64 if name in ("argmax", "count", "top_ids") else torch.float32
    if name in ("log_probs", "top_ids", "top_log_probs"):
        count = tensors["ids"].shape[-1] if name == "log_probs" else options["top_count"]
        return first.new_empty((*first.shape[:-1], count), dtype=dtype)
    return first.new_empty(first.shape[:-1] if is_per_row(name, options) else (), dtype=dtype)


def empty_results(names: Sequence[str], tensors: Tensors, options: Options) -> Tensors:
    return {name: empty_result(name, tensors, options) for name in names}


def empty_aligned_like(logits: Tensor) -> Tensor:
    """A GPU stores 16 bytes at once only where a gradient's rows start as the logits' do."""
    usual = not logits.is_cuda or (logits.is_contiguous() and logits.data_ptr() % 16 == 0)
    matrix = None if usual else matrix_view(logits)
    if matrix is None:
        return torch.empty_like(logits, memory_format=torch.contiguous_format)
    rows, width = matrix.shape
    offset = matrix.data_ptr() % 16 // matrix.element_size()
    pitch = width + (matrix.stride(0) - width) % (16 // matrix.element_size())
    memory = logits.new_empty(offset + rows * pitch)
    return memory.as_strided((rows, width), (pitch, 1), offset).view(logits.shape)
