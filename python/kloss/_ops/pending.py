"""What a forward holds for its backward by default, and the budget that such calls share.

Inside a checkpoint or an offloader, forward saves nothing extra. Those exist to save memory, and a
checkpoint's two runs must save the same tensors.
"""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor

from .. import _core
from .._runtime.arrays import has_aligned_rows
from .._runtime.call import Options, Tensors
from .._runtime.deferred_weight import DeferredWeight
from .._runtime.results import kept_dtype, kept_width
from .._runtime.torch_private import hooks_saved_tensors

# The share of the budget that kept logits may take. The rest is their call's workspace, of which
# exponentials need little, because backward works in their memory.
_SHARES = {torch.bfloat16: 11 / 12, torch.float32: 1 / 2}
# A GPU's GEMMs take rows in multiples of this.
_ROW_MULTIPLE = 256
# If only k rows are kept, backward works in groups of k rows. Each group costs about as much as
# recomputing this many rows, so keeping pays only if k * k > _GROUP_COST * rows.
_GROUP_COST = 400
# A smaller weight gradient is rescaled in less time than deferring it costs the CPU.
_LEAST_DEFERRED_BYTES = 16 << 20

# By the id of a storage: its device and its bytes.
_held: dict[int, tuple[torch.device, int]] = {}


def hold(tensor: Tensor) -> None:
    """Counts the tensor's memory against the budget for as long as it lives."""
    storage = tensor.untyped_storage()
    _held[id(storage)] = tensor.device, storage.nbytes()
    weakref.finalize(storage, _held.pop, id(storage))


def _room(device: torch.device, options: Options, share: float = 1) -> int:
    taken = sum(size for where, size in list(_held.values()) if where == device)
    budget: int = options.get("workspace_budget", _core.DEFAULT_BUDGET)
    return max(0, int(budget * share) - taken)


def add_kept_rows(tensors: Tensors, options: Options) -> None:
    """For a Linear whose gradient waits for backward: keeps as many rows as the budget holds.

    The ranks of a shard would have to agree on that number, so they keep none.
    """
    if "group_name" in options:
        return
    hidden, dtype = tensors["hidden"], kept_dtype(tensors, options)
    # Otherwise exponentials would need a copy of the layer.
    if dtype == torch.bfloat16 and not all(map(has_aligned_rows, (hidden, tensors["weight"]))):
        return
    rows, row_bytes = math.prod(hidden.shape[:-1]), kept_width(tensors) * dtype.itemsize
    kept = min(rows, _room(hidden.device, options, _SHARES[dtype]) // max(row_bytes, 1))
    if kept < rows:
        kept -= kept % _ROW_MULTIPLE
    if kept > 0 and (kept == rows or kept * kept > _GROUP_COST * rows):
        options.update(keep=1, kept_rows=kept)
        # The host's default workspace is small already, since that suits its cache.
        if hidden.is_cuda or "workspace_budget" in options:
            options["held_bytes"] = kept * row_bytes


def _is_worth_deferring(gradient: Tensor) -> bool:
    """On the CPU, rescaling costs next to nothing beside the GEMMs."""
    return gradient.is_cuda and gradient.nbytes >= _LEAST_DEFERRED_BYTES


def deferred_weight(options: Options, gradients: Tensors) -> DeferredWeight | None:
    """Lets the weight's GEMM wait for backward. Forward then holds its workspace in place of that
    gradient, if the workspace is no larger or fits the budget."""
    gradient = gradients.get("gradient.weight")
    if gradient is None or "recompute" in options or not _is_worth_deferring(gradient):
        return None
    if hooks_saved_tensors():
        return None
    return DeferredWeight(gradient, max(gradient.nbytes, _room(gradient.device, options)))
