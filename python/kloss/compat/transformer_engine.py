"""Replaces `transformer_engine.pytorch.parallel_cross_entropy`."""

from __future__ import annotations

import math
import warnings

import torch.distributed as dist
from torch import Tensor

from kloss import objective

from ._conventions import equal_shards
from ._names import with_names

__all__ = ["parallel_cross_entropy"]


@with_names(
    {"logits": "inp", "labels": "target", "ignore_index": "ignore_idx", "z_loss": "z_loss_weight"}
)
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: dist.ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    z_loss_weight: float = 0.0,
    *,
    return_log_sum_exp: bool = False,
    overwrite_input: bool = False,
    _input: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Every call can be captured, whatever `is_cg_capturable` says."""
    if _input is not None:
        warnings.warn(
            "The '_input' parameter is deprecated; use 'inp'", FutureWarning, stacklevel=2
        )
        inp = _input
    if not 0 <= z_loss_weight < math.inf:
        raise ValueError(f"z_loss_weight is {z_loss_weight}; it must be finite and non-negative")
    if target.numel() == math.prod(inp.shape[:-1]):
        target = target.reshape(inp.shape[:-1])
    result = objective(
        inp,
        target,
        label_smoothing=label_smoothing,
        z_loss=z_loss_weight,
        rows=["log_sum_exp"] if return_log_sum_exp else [],
        detach_rows=True,
        ignore_index=ignore_idx,
        reduction="mean" if reduce_loss else "none",
        inplace=overwrite_input,
        **equal_shards(inp.shape[-1], dist_process_group),
    )
    return (result.loss, result.rows["log_sum_exp"]) if return_log_sum_exp else result.loss
