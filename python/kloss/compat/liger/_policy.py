"""Replaces the scaled cross-entropies of `liger_kernel.ops`, which policy losses are built on.

`m_tiles_per_cluster` and `tiles_per_reduce` tune Liger's kernels, and change nothing here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kloss import Linear

from .._conventions import equal_shards
from .._names import with_names
from .._token_terms import label_terms

_NAMES = {
    "Linear.hidden": "_input",
    "Linear.weight": "weight",
    "labels": "target",
    "ids": "selected_token_ids",
}


@with_names(_NAMES)
def _scaled(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    return_entropy: bool,
    accum_dtype: torch.dtype | None,
    ids: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, ...]:
    if ids is not None and ids.dim() == 1:
        ids = ids.expand(*target.shape, -1)
    layer = Linear(hidden, weight, float32_sums=accum_dtype == torch.float32)
    found = label_terms(layer, target, ["entropy"] * return_entropy, ids, **options)
    more = [found[name] for name in ("entropy", "log_probs") if name in found]
    return (-found["log_prob"], *more) if more else -found["log_prob"]


class LigerFusedLinearScaledCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        temperature: float = 1.0,
        ignore_index: int = -100,
        m_tiles_per_cluster: int = 1,
        return_entropy: bool = False,
        selected_token_ids: Tensor | None = None,
        accum_dtype: torch.dtype | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Each row's negative log-probability; then any entropy, and log q at the ids."""
        options = {"temperature": temperature, "ignore_index": ignore_index}
        return _scaled(
            _input, weight, target, return_entropy, accum_dtype, selected_token_ids, **options
        )


def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    tp_group: dist.ProcessGroup,
    temperature: float = 1.0,
    ignore_index: int = -100,
    tiles_per_reduce: int = 1,
    return_entropy: bool = False,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The same for equal shards of the weight. The hidden gradient is summed over the group."""
    options = equal_shards(len(weight), tp_group)
    options.update(temperature=temperature, ignore_index=ignore_index)
    return _scaled(input, weight, target, return_entropy, accum_dtype, **options)


class LigerFusedLinearScaledCrossEntropyTPFunction:
    apply = staticmethod(liger_fused_linear_scaled_cross_entropy_tp)
