"""Converts any tensor to one that the library can read. Most tensors need no conversion."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import _core
from .call import AXES, DTYPES, MATRICES, VECTORS, Options, cast_dtype
from .errors import ArgumentError, ArgumentTypeError, FreedStorage, name_of
from .torch_private import unwrap_if_dead

_LAYER = frozenset(of + part for of in ("", "teacher_") for part in ("hidden", "weight", "bias"))
_TYPES = {key: {getattr(torch, name) for name in each[0]} for key, each in _core.ARRAYS.items()}
_PACKED = frozenset(key for key, (_, _, packed) in _core.ARRAYS.items() if packed)


def has_separate_rows(matrix: Tensor) -> bool:
    """Whether each row's elements are adjacent, and no two rows overlap."""
    return matrix.is_contiguous() or (
        matrix.dim() == 2 and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    )


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row of a 16-bit tensor starts on a 16-byte boundary."""
    return tensor.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in tensor.stride()[:-1])


def broadcast(tensor: Tensor, rows: torch.Size) -> Tensor:
    """Expands leading dimensions of 1 to `rows`. A tensor that cannot fit is returned as it is."""
    given = tensor.shape[: len(rows)]
    if given == rows or len(given) != len(rows):
        return tensor
    if any(size != 1 and size != wanted for size, wanted in zip(given, rows, strict=True)):
        return tensor
    return tensor.expand(*rows, *tensor.shape[len(rows) :])


def matrix_view(tensor: Tensor) -> Tensor | None:
    """The same memory as a matrix with separate rows, or None if its strides do not allow that."""
    try:
        matrix = tensor.detach().view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    except RuntimeError:
        return None
    return matrix if has_separate_rows(matrix) else None


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ArgumentError(
            f"kloss: `{name}` is on {tensor.device}, but the logits are on {device}"
        )


def expect_storage(name: str, tensor: Tensor) -> None:
    reach = tensor.numel()
    if reach == 0:
        return
    if not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + reach) * tensor.element_size()
    try:
        available = tensor.untyped_storage().nbytes()
    except NotImplementedError as error:
        raise ArgumentTypeError(
            f"kloss: `{name}` has no memory of its own. In place of is_grads_batched, use "
            "torch.func.jacrev"
        ) from error
    if available < needed:
        raise FreedStorage(
            f"kloss: {name_of(name)} needs {needed} bytes, but its storage has {available}: it has "
            "been freed or resized. If FSDP or ZeRO holds it, call kloss within the forward of "
            "the module that it belongs to"
        )


def _converted(name: str, tensor: Tensor, options: Options) -> Tensor:
    """In a type that the library takes, if one has the same meaning. The library refuses others."""
    dtype, types = tensor.dtype, _TYPES.get(name)
    if name in _LAYER:
        return tensor.to(cast_dtype(tensor, options))
    if types is None or dtype in types or dtype.is_complex or name in ("logits", "teacher"):
        return tensor
    if torch.float32 not in types:
        return tensor if dtype.is_floating_point or dtype == torch.bool else tensor.long()
    return tensor.float() if dtype.is_floating_point or name not in MATRICES else tensor


def flattened(name: str, tensor: Tensor) -> Tensor:
    """With one dimension for the rows, as a view if possible. A contiguous tensor needs none."""
    if tensor.is_contiguous():
        return tensor
    if name in MATRICES:
        return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return tensor.reshape(-1) if name in VECTORS or name == "upstream.loss" else tensor


def readable(name: str, tensor: Tensor, options: Options, aligned: bool = False) -> Tensor:
    """An input as it is, or a copy that the library can read. `aligned` asks for 16 bytes."""
    tensor = unwrap_if_dead(tensor)
    expect_storage(name, tensor)
    # Weights that are mapped from a file can start at an address that their type does not allow.
    address = tensor.data_ptr()
    if tensor.is_neg() or address % tensor.element_size() or (not address and tensor.numel()):
        tensor = torch.empty_like(tensor).copy_(tensor)
    tensor = _converted(name, tensor, options)
    if tensor.dtype not in DTYPES:
        raise ArgumentError(f"kloss: `{name}` is {tensor.dtype}, which no argument may be")
    tensor = flattened(name, tensor)
    if name in _PACKED or (len(AXES.get(name, ())) == 2 and not has_separate_rows(tensor)):
        tensor = tensor.contiguous()
    if aligned and not has_aligned_rows(tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
