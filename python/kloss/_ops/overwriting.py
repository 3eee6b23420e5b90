"""Whether `inplace=True` may overwrite the logits."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.arrays import matrix_view
from .._runtime.torch_private import (
    hooks_saved_tensors,
    storage_references,
    tensor_references,
    view_base,
)

_SOLE_REFERENCE = storage_references(torch.empty(1, device="cpu"))


def _other_holders(tensor: Tensor) -> int:
    """Its references other than Python's and, for a leaf, that of the node that sums `.grad`."""
    return tensor_references(tensor) - 1 - tensor.is_leaf


def may_overwrite(logits: Tensor) -> bool:
    """Whether only Python's references, for which the caller answers, can read the logits again.

    A node that has saved the logits holds their tensor, or another on their storage. A checkpoint
    may hold them anywhere, and can be detected only by its hooks.
    """
    base = view_base(logits)
    if _other_holders(logits) > 0 or (base is not None and _other_holders(base) > 1):
        return False
    shares_storage = storage_references(logits) > _SOLE_REFERENCE + (base is not None)
    if shares_storage or hooks_saved_tensors():
        return False
    if logits.is_neg() or logits.is_inference() or logits.data_ptr() % logits.element_size():
        return False
    # To autograd, overwriting a slice would change the rest of its tensor too.
    if base is not None and base.shape[:-1].numel() > logits.shape[:-1].numel():
        return False
    return logits.is_contiguous() or matrix_view(logits) is not None
