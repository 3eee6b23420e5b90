"""Who else can see a tensor: whether it may bypass the operators, or be overwritten."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ._arrays import matrix_view

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether this runs under one of torch.func's transforms."""
    return torch._C._are_functorch_transforms_active()


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor within the wrappers of torch.func's transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether the operators would go straight to their kernels, with nothing looking on."""
    if torch._C._len_torch_dispatch_stack() or is_transformed() or torch._C._is_tracing():
        return False
    if torch._C._is_torch_function_mode_enabled() and (
        torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    ):
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would take twice as long)
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
            return False
    return True


def _storage_users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_SOLE_USER = _storage_users(torch.empty(1, device="cpu"))


def _holders(tensor: Tensor) -> int:
    """Those beyond Python and, for a leaf, the node that sums its gradient."""
    return tensor._use_count() - 1 - tensor.is_leaf


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def may_overwrite(logits: Tensor) -> bool:
    """Whether nothing but Python's references, for which the caller answers, can read them again.

    A node that has saved them holds their tensor, or another on their storage. A checkpoint may
    hold them anywhere, and shows only by its hooks.
    """
    base = logits._base
    if _holders(logits) > 0 or (base is not None and _holders(base) > 1):
        return False
    if _storage_users(logits) > _SOLE_USER + (base is not None) or _has_saved_tensor_hooks():
        return False
    if logits.is_neg() or logits.is_inference() or logits.data_ptr() % logits.element_size():
        return False
    # To autograd, overwriting a slice would change the rest of its tensor too.
    if base is not None and base.shape[:-1].numel() > logits.shape[:-1].numel():
        return False
    return logits.is_contiguous() or matrix_view(logits) is not None


def retains_graph() -> bool:
    """Whether the backward that is running leaves its graph for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
