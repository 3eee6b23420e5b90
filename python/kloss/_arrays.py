"""Makes any tensor one that the library can read. The binding takes the usual ones as they are."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._call import DTYPES, Options, cast_dtype
from ._messages import name_of

_LAYER_PARTS = frozenset(p + n for p in ("", "teacher_") for n in ("hidden", "weight", "bias"))
_PER_ID = frozenset(("ids", "teacher_log_probs", "upstream.log_probs"))
# These have the caller's leading shape, and then their columns.
MATRICES = _PER_ID | frozenset(
    ("logits", "hidden", "teacher", "teacher_hidden", "gradient.logits", "gradient.hidden")
)
# These have that shape alone, as do some outputs.
_FACTORS = ("row_weights", "row_temperatures", "teacher_row_temperatures")
VECTORS = frozenset(("labels", "mask", *_FACTORS))
_ADJACENT = _LAYER_PARTS | _PER_ID | {"logits", "teacher", "class_weights", "kept"}
_INDICES = (torch.int32, torch.int64)


class FreedStorage(RuntimeError):
    """FSDP, ZeRO and offloading free the memory of tensors that live on."""


def has_separate_rows(matrix: Tensor) -> bool:
    """Whether each row's elements are adjacent, and no two rows overlap."""
    return matrix.is_contiguous() or (
        matrix.dim() == 2 and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    )


def broadcast(tensor: Tensor, rows: torch.Size) -> Tensor:
    """Expands leading dimensions of 1 to `rows`. A tensor that cannot fit is returned as it is."""
    given = tensor.shape[: len(rows)]
    if given == rows or len(given) != len(rows):
        return tensor
    if any(size != 1 and size != wanted for size, wanted in zip(given, rows, strict=True)):
        return tensor
    return tensor.expand(*rows, *tensor.shape[len(rows) :])


def matrix_view(tensor: Tensor) -> Tensor | None:
    """The same memory as a matrix with separate rows, if it is one."""
    try:
        matrix = tensor.detach().view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    except RuntimeError:
        return None
    return matrix if has_separate_rows(matrix) else None


def expect_storage(name: str, tensor: Tensor) -> None:
    reach = tensor.numel()
    if reach == 0:
        return
    if not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + reach) * tensor.element_size()
    try:
        held = tensor.untyped_storage().nbytes()
    except NotImplementedError as error:
        raise TypeError(
            f"kloss: {name_of(name)} has no memory of its own. In place of is_grads_batched, use "
            "torch.func.jacrev"
        ) from error
    if held < needed:
        raise FreedStorage(
            f"kloss: {name_of(name)} needs {needed} bytes, but its storage has {held}: it has "
            "been freed or resized. If FSDP or ZeRO holds it, call kloss within the forward of "
            "the module that it belongs to"
        )


def _converted(name: str, tensor: Tensor, options: Options) -> Tensor:
    """In a type that the library takes, if there is one with the same meaning."""
    dtype = tensor.dtype
    if name in ("labels", "ids"):
        exact = dtype in _INDICES or dtype.is_floating_point or dtype.is_complex
        return tensor if exact or dtype == torch.bool else tensor.long()
    if name == "mask":
        exact = dtype == torch.bool or dtype in _INDICES or dtype.is_complex
        return tensor if exact else tensor.float()
    if name == "divisor" and (dtype == torch.float64 or dtype in _INDICES):
        return tensor
    if name in (*_FACTORS, "class_weights", "divisor") and not dtype.is_complex:
        return tensor.float()
    if name == "teacher_log_probs" and dtype == torch.float64:
        return tensor.float()
    if "autocast" in options and name in _LAYER_PARTS:
        return tensor.to(cast_dtype(tensor, options))
    return tensor


def flattened(name: str, tensor: Tensor) -> Tensor:
    """With one leading dimension, unless it is contiguous. A view, if that can be."""
    if tensor.is_contiguous():
        return tensor
    if name in MATRICES:
        return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return (
        tensor if name in _ADJACENT or name in ("gradient.weight", "saved") else tensor.reshape(-1)
    )


def aligned_inputs(kept: torch.dtype) -> tuple[str, ...]:
    """Only exponentials, which are kept in bfloat16, need rows on 16-byte boundaries."""
    return ("hidden", "weight") if kept == torch.bfloat16 else ()


def readable(name: str, tensor: Tensor, options: Options, aligned: bool) -> Tensor:
    """An input as it is, or a copy that the library can read. `aligned` asks for 16 bytes."""
    tensor = torch._C._functorch.unwrap_if_dead(tensor)
    expect_storage(name, tensor)
    # Weights that are mapped from a file can start in the middle of an element's size.
    address = tensor.data_ptr()
    if tensor.is_neg() or address % tensor.element_size() or (not address and tensor.numel()):
        tensor = torch.empty_like(tensor).copy_(tensor)
    tensor = _converted(name, tensor, options)
    if tensor.dtype not in DTYPES:
        raise ValueError(f"kloss: {name_of(name)} is {tensor.dtype}, which no argument may be")
    tensor = flattened(name, tensor)
    if name == "saved" or (name in _ADJACENT and not has_separate_rows(tensor)):
        tensor = tensor.contiguous()
    if aligned and (tensor.data_ptr() % 16 or (tensor.dim() == 2 and tensor.stride(0) % 8)):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
