"""Allocates what a call writes, in the shapes and types that the library's table gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _core
from .arrays import matrix_view
from .call import (
    DTYPES,
    MATRICES,
    TENSOR_OPTION,
    Options,
    Tensors,
    cast_dtype,
    has_dense_teacher,
    is_per_row,
    student_rows,
    width_of,
)

_DTYPES = {
    key: torch.int64 if "int64" in types else torch.float32
    for key, (types, _, _) in _core.ARRAYS.items()
}


def kept_dtype(tensors: Tensors, options: Options) -> torch.dtype:
    """bfloat16 if the library will keep exponentials, and float32 if it will keep logits."""
    hidden = student_rows(tensors)
    dtype = cast_dtype(hidden, options)
    if not hidden.is_cuda or dtype not in DTYPES:
        return torch.float32
    key = "distillation_temperature"
    two_softmaxes = has_dense_teacher(tensors) or key in options or TENSOR_OPTION + key in tensors
    serves = _core.producer_serves(DTYPES.index(dtype), int(hidden.shape[-1]))
    return torch.bfloat16 if serves and not two_softmaxes else torch.float32


def kept_width(tensors: Tensors) -> int:
    return _columns("kept", tensors, {})


def _empty_gradient(of: str, tensors: Tensors, options: Options) -> Tensor:
    source = tensors[of]
    is_cast = of != "logits" and cast_dtype(source, options) != source.dtype
    wide = is_cast or (of == "weight" and "wide_weight_gradient" in options)
    dtype = torch.float32 if wide else source.dtype
    return torch.empty_like(source, dtype=dtype, memory_format=torch.contiguous_format)


def _size(axis: str, tensors: Tensors, options: Options) -> int:
    if axis == "ids" and "among" in tensors:
        return tensors["among"].shape[-1] + 1  # the label's place
    if axis == "ids":
        return tensors["ids"].shape[-1] if "ids" in tensors else 0
    return options["top_count"] if axis == "top" else width_of(tensors)


def _columns(name: str, tensors: Tensors, options: Options) -> int:
    axis, plus, multiple = _core.ARRAYS[name][1][1]
    return (_size(axis, tensors, options) + plus + multiple - 1) // multiple * multiple


def _empty_result(name: str, tensors: Tensors, options: Options) -> Tensor:
    if name.startswith("gradient."):
        return _empty_gradient(name.removeprefix("gradient."), tensors, options)
    student = student_rows(tensors)
    shape: tuple[int, ...] = student.shape[:-1] if is_per_row(name, options) else ()
    if name == "kept":
        rows = options.get("kept_rows", math.prod(shape))
        return student.new_empty((rows, kept_width(tensors)), dtype=kept_dtype(tensors, options))
    if name in MATRICES:
        shape = (
            *((math.prod(shape),) if name == "saved" else shape),
            _columns(name, tensors, options),
        )
    return student.new_empty(shape, dtype=_DTYPES[name])


def empty_results(names: Sequence[str], tensors: Tensors, options: Options) -> Tensors:
    return {name: _empty_result(name, tensors, options) for name in names}


def empty_aligned_like(logits: Tensor) -> Tensor:
    """A GPU stores 16 bytes at once only where a gradient's rows are aligned as the logits' are."""
    is_simple = not logits.is_cuda or (logits.is_contiguous() and logits.data_ptr() % 16 == 0)
    matrix = None if is_simple else matrix_view(logits)
    if matrix is None:
        return torch.empty_like(logits, memory_format=torch.contiguous_format)
    rows, width = matrix.shape
    offset = matrix.data_ptr() % 16 // matrix.element_size()
    pitch = width + (matrix.stride(0) - width) % (16 // matrix.element_size())
    memory = logits.new_empty(offset + rows * pitch)
    return memory.as_strided((rows, width), (pitch, 1), offset).view(logits.shape)
