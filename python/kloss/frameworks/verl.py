"""verl's fused head, with any `impl_backend`, and in its FSDP and Megatron engines."""

from __future__ import annotations

import sys
from functools import partial, partialmethod
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..compat._conventions import equal_shards, expect_choice
from ..compat._token_terms import in_hidden_type, label_terms
from ._seams import find, parameters_of

__all__ = ["patch", "unpatch"]

_MODULE = "verl.utils.experimental.torch_functional"
_KERNEL = "verl.utils.kernel.linear_cross_entropy"
# These may have imported the kernel's function by name already.
_USERS = ("verl.models.mcore.model_forward_fused", "verl.models.mcore.model_forward_1f1b_overlap")

_originals: dict[str, Any] = {}


def _terms(
    hidden: Tensor, weight: Tensor, labels: Tensor, keep: bool | None, **options: Any
) -> tuple[Tensor, Tensor]:
    found = label_terms(in_hidden_type(hidden, weight, keep=keep), labels, ["entropy"], **options)
    return found["log_prob"], found["entropy"]


def _for_ppo(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
    *,
    keep: bool | None,
) -> tuple[Tensor, Tensor]:
    return _terms(hidden_states, vocab_weights, input_ids, keep, temperature=temperature)


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
    *,
    keep: bool | None,
) -> tuple[Tensor, Tensor]:
    """As verl's does, this leaves the hidden gradient for its caller to sum over the group."""
    kind = reduction.lower()
    expect_choice("reduction", kind, ("none", "sum", "mean"))
    options = equal_shards(len(weight), dist_process_group, partial_hidden=True)
    options["temperature"] = temperature
    log_probs, entropy = _terms(hidden.flatten(0, -2), weight, labels.flatten(), keep, **options)
    return log_probs if kind == "none" else getattr(log_probs, kind)(), entropy


def _install(forward: Any, function: Any) -> None:
    sys.modules[_MODULE].FusedLinearForPPO.forward = forward
    for name in (_KERNEL, *_USERS):
        if name in sys.modules:
            vars(sys.modules[name])["linear_cross_entropy"] = function


def patch(*, keep: bool | None = None) -> None:
    """Call it in each worker. `keep` is that of `kloss.Linear`."""
    if not _originals:
        forward = find("verl", f"{_MODULE}:FusedLinearForPPO.forward", parameters_of(_for_ppo)[:-1])
        kernel = ["ctx", *parameters_of(_linear_cross_entropy)[:-1]]
        find("verl", f"{_KERNEL}:LinearCrossEntropy.forward", kernel)
        function = find("verl", f"{_KERNEL}:linear_cross_entropy")
        _originals.update(forward=forward, function=function)
    _install(partialmethod(_for_ppo, keep=keep), partial(_linear_cross_entropy, keep=keep))


def unpatch() -> None:
    if _originals:
        _install(_originals.pop("forward"), _originals.pop("function"))
