"""TRL's log-probabilities and divergences, for SFT, DPO, KTO, GRPO, RLOO and distillation."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kloss import MOST_AMONG, Transform, objective, token_terms

from ..compat._token_terms import in_hidden_type, label_terms
from ._seams import find, parameters_of

__all__ = ["patch", "unpatch"]

_EXTRAS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_squares",
    "mean_logits": "mean_logit",
    "is_top1": "argmax",
}


def _over_support(target: Tensor, targets: Tensor, ids: Tensor, log_probs: Tensor) -> Tensor:
    """log of the support's probability over the target's. A repeated id counts once."""
    ids, order = ids.sort(-1)
    repeated = torch.nn.functional.pad(ids[:, 1:] == ids[:, :-1], (1, 0))
    others = (ids >= 0) & ~repeated & (ids != targets[:, None])
    ratios = (log_probs.gather(-1, order) - target[:, None]).masked_fill(~others, -torch.inf)
    # The target's own ratio is 1. Added apart, it leaves a result near 0 its relative accuracy.
    least = torch.finfo(ratios.dtype).min
    rest = torch.nn.functional.pad(ratios, (1, 0), value=least).logsumexp(-1)
    return torch.nn.functional.softplus(rest)


def _log_probs(
    keep: bool | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = tuple(_EXTRAS),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    layer = in_hidden_type(hidden, weight, bias, round_logits=True, keep=keep)
    options: dict[str, Any] = {
        "scale": logit_scale,
        "softcap": final_logit_softcapping,
        "temperature": temperature,
    }
    extras = [ours for theirs, ours in _EXTRAS.items() if theirs in outputs]
    if support_ids is not None and score_ids is None and 0 < support_ids.shape[-1] <= MOST_AMONG:
        log_probs, scores = token_terms(layer, targets, among=support_ids, **options).log_prob, None
        # The extras are over the whole vocabulary, and seldom get a gradient.
        whole = dataclasses.replace(layer, keep=bool(keep))
        found = label_terms(whole, targets, extras, **options) if extras else {}
    else:
        lists = [each for each in (support_ids, score_ids) if each is not None]
        found = label_terms(
            layer, targets, extras, torch.cat(lists, -1) if lists else None, **options
        )
        log_probs, scores = found["log_prob"], found.get("log_probs")
        if support_ids is not None:
            assert scores is not None
            count = support_ids.shape[-1]
            excess = _over_support(log_probs, targets, support_ids, scores[:, :count])
            log_probs, scores = -excess, scores[:, count:] - (log_probs + excess)[:, None]
    return (
        log_probs,
        found.get("entropy"),
        found.get("log_sum_squares"),
        found.get("mean_logit"),
        found["argmax"] == targets if "argmax" in found else None,
        None if score_ids is None or scores is None else scores.masked_fill(score_ids < 0, 0),
    )


def _divergence(
    keep: bool | None,
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
) -> tuple[Tensor, Tensor]:
    result = objective(
        in_hidden_type(student_hidden, student_weight, student_bias, keep=keep),
        teacher=in_hidden_type(teacher_hidden, teacher_weight, teacher_bias).detach(),
        kind="jsd",
        beta=beta,
        teacher_transform=Transform(
            teacher_logit_scale, teacher_final_logit_softcapping, temperature
        ),
        rows=["entropy"],
        detach_rows=True,
        scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        temperature=temperature,
        reduction="none",
    )
    return result.loss, result.rows["entropy"]


class _Replacement:
    """Stands for one of TRL's autograd functions."""

    def __init__(
        self, original: Any, ours: Any, keep: bool | None, is_wanted: Callable[[], bool]
    ) -> None:
        self.original, self.ours, self.keep, self.is_wanted = original, ours, keep, is_wanted
        self.forward = original.forward

    def apply(self, *given: Any) -> Any:
        # Under ZeRO-3, TRL's own gathers the weight again for backward.
        if not self.is_wanted() or any(hasattr(each, "ds_status") for each in given):
            return self.original.apply(*given)
        return self.ours(self.keep, *given)


_SEAMS: dict[tuple[str, str], Any] = {
    ("trl.trainer.utils", "_ChunkedLogProbFunction"): _log_probs,
    ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction"): _divergence,
}


def _checked(module: str, name: str) -> Any:
    """The module, once it is known to have that function with the expected parameters."""
    find("trl", f"{module}:{name}.forward", ["ctx", *parameters_of(_SEAMS[module, name])[1:]])
    return sys.modules[module]


def patch(*, keep: bool | None = None) -> None:
    """Makes all of TRL's trainers use kloss. `keep` is that of `kloss.Linear`."""
    owners = [_checked(*seam) for seam in _SEAMS]
    unpatch()
    for owner, ((_, name), ours) in zip(owners, _SEAMS.items(), strict=True):
        setattr(owner, name, _Replacement(getattr(owner, name), ours, keep, lambda: True))


def _patch_while(is_wanted: Callable[[], bool]) -> None:
    """For `kloss.patch`. It imports nothing of TRL, and leaves what `patch` has replaced."""
    for (module, name), ours in _SEAMS.items():
        found = getattr(sys.modules.get(module), name, None)
        if found is not None and not isinstance(found, _Replacement):
            setattr(_checked(module, name), name, _Replacement(found, ours, None, is_wanted))


def unpatch() -> None:
    for module, name in _SEAMS:
        found = getattr(sys.modules.get(module), name, None)
        if isinstance(found, _Replacement):
            setattr(sys.modules[module], name, found.original)
