"""Replaces the scaled cross-entropies of `liger_kernel.ops`, which policy losses are built on.

`m_tiles_per_cluster` and `tiles_per_reduce` tune Liger's kernels, and change nothing here.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from ..._arguments import Linear
from ..._losses import Options
from ..._rows import label_terms
from ..._shards import equal_shards
from .._names import with_names

_NAMES = {
    "Linear.hidden": "_input",
    "Linear.weight": "weight",
    "labels": "target",
    "ids": "selected_token_ids",
}


@with_names(_NAMES)
def _scaled(
    layer: Linear,
    target: Tensor,
    options: Options,
    ignore_index: int,
    return_entropy: bool,
    accum_dtype: torch.dtype | None,
    ids: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    if ids is not None and ids.dim() == 1:
        ids = ids.expand(*target.shape, -1)
    extras, wide = ["entropy"] * return_entropy, accum_dtype == torch.float32
    found = label_terms(layer, target, extras, options, ids, ignore_index, wide)
    more = [found[name] for name in ("rows.entropy", "log_probs") if name in found]
    return (-found["rows.log_prob"], *more) if more else -found["rows.log_prob"]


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
        options = Options(temperature=temperature)
        layer = Linear(_input, weight)
        return _scaled(
            layer, target, options, ignore_index, return_entropy, accum_dtype, selected_token_ids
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
    options["temperature"] = temperature
    return _scaled(
        Linear(input, weight), target, options, ignore_index, return_entropy, accum_dtype
    )


class LigerFusedLinearScaledCrossEntropyTPFunction:
    apply = staticmethod(liger_fused_linear_scaled_cross_entropy_tp)
