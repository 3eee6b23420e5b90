"""The public functions. docs/losses.md has their formulas, and docs/pytorch.md their options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from torch import Tensor

from . import _doubts as doubts
from ._agreement import sharing_mistakes
from ._arguments import Linear, Teacher, Transform
from ._request import Request
from ._shard import Shard
from ._teacher import evaluate_with_teacher

if TYPE_CHECKING:
    from typing_extensions import Unpack

Kind = Literal["cross_entropy", "forward_kl", "reverse_kl", "jsd", "tvd"]


class Options(TypedDict, total=False):
    """What every function takes."""

    scale: float
    softcap: float | None
    temperature: float | Tensor
    vocab_size: int | None
    shard: Shard | None
    mask: Tensor | None
    skip_dropped_rows: bool
    workspace_budget: int | None


class LossOptions(Options, total=False):
    """What every function that returns a loss takes."""

    reduction: Literal["none", "sum", "mean"]
    divisor: float | Tensor | None
    row_weights: Tensor | None
    inplace: bool


class TokenTerms(NamedTuple):
    log_prob: Tensor
    log_sum_exp: Tensor
    entropy: Tensor
    argmax: Tensor


_ROW_TERMS = TokenTerms._fields[:-1]
# The outputs that fill a TokenTerms, in its order.
TOKEN_OUTPUTS = (*["rows." + term for term in _ROW_TERMS], "argmax")


class Result(NamedTuple):
    """`loss` and `rows` are differentiable."""

    loss: Tensor
    rows: dict[str, Tensor]
    reduced: dict[str, Tensor]
    argmax: Tensor | None
    kept_rows: Tensor


@sharing_mistakes
def cross_entropy(
    logits: Tensor | Linear,
    labels: Tensor,
    *,
    class_weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    **options: Unpack[LossOptions],
) -> Tensor:
    """Cross-entropy with the labels, plus `z_loss` times the squared log-sum-exp."""
    request = Request(logits, **options)
    request.add_labels(labels, ignore_index, class_weights)
    request.fields.update(label_smoothing=label_smoothing, z_weight=z_loss)
    return request.evaluate()["loss"]


@sharing_mistakes
def divergence(
    logits: Tensor | Linear,
    teacher: Teacher,
    kind: Kind,
    *,
    beta: float = 0.5,
    teacher_transform: Transform | None = None,
    distillation_temperature: float | None = None,
    teacher_gradient: bool = False,
    **options: Unpack[LossOptions],
) -> Tensor:
    """How far the student is from the teacher, whose logits by default have its transform.

    `distillation_temperature` softens both models. A teacher that requires a gradient is refused,
    unless `teacher_gradient` asks for that gradient, which takes a second pass.
    """
    request = Request(logits, **options)
    request.add_teacher(teacher, kind, teacher_transform)
    request.fields["beta"] = beta
    if distillation_temperature is not None:
        request.fields["distillation_temperature"] = distillation_temperature
    doubts.about_beta(beta, kind)
    return evaluate_with_teacher(request, logits, teacher, teacher_gradient, options)["loss"]


@sharing_mistakes
def token_terms(
    logits: Tensor | Linear, labels: Tensor, *, ignore_index: int = -100, **options: Unpack[Options]
) -> TokenTerms:
    """Each token's terms, of which all but the argmax are differentiable."""
    request = request_for_rows("token_terms", logits, options)
    request.add_labels(labels, ignore_index)
    return terms_of(request)


def request_for_rows(function: str, logits: Tensor | Linear, options: Options) -> Request:
    for name in ("reduction", "divisor", "row_weights", "inplace"):
        if name in options:
            raise TypeError(f"kloss.{function} returns no loss, so it takes no {name}")
    return Request(logits, reduction="none", **options)


def terms_of(request: Request) -> TokenTerms:
    request.ask_for(rows=_ROW_TERMS)
    request.fields.update(label_weight=0.0, argmax=1)
    found = request.evaluate()
    return TokenTerms(*[found[name] for name in TOKEN_OUTPUTS])


@sharing_mistakes
def objective(
    logits: Tensor | Linear,
    labels: Tensor | None = None,
    teacher: Teacher | None = None,
    kind: Kind | None = None,
    *,
    label_weight: float = 1.0,
    class_weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    log_sum_exp_weight: float = 0.0,
    log_prob_weight: float = 0.0,
    entropy_weight: float = 0.0,
    divergence_weight: float = 1.0,
    beta: float = 0.5,
    teacher_transform: Transform | None = None,
    distillation_temperature: float | None = None,
    teacher_gradient: bool = False,
    rows: Sequence[str] = (),
    reduced: Sequence[str] = (),
    argmax: bool = False,
    **options: Unpack[LossOptions],
) -> Result:
    """Any weighted sum of terms, in one sweep.

    `rows` and `reduced` name the terms to report, without their weights, out of "cross_entropy",
    "z_loss", "log_sum_exp", "log_prob", "entropy" and "divergence". The teacher's options are those
    of `divergence`; `distillation_temperature` leaves the other terms alone.
    """
    request = Request(logits, **options)
    request.add_class_weights(class_weights)
    if labels is not None:
        request.add_labels(labels, ignore_index)
    if teacher is not None:
        request.add_teacher(teacher, kind, teacher_transform)
    elif kind is not None or teacher_transform is not None or teacher_gradient:
        raise ValueError("kloss: kind, teacher_transform and teacher_gradient need a teacher")
    request.ask_for(rows, reduced)
    request.fields.update(
        label_weight=label_weight,
        label_smoothing=label_smoothing,
        z_weight=z_loss,
        log_sum_exp_weight=log_sum_exp_weight,
        log_prob_weight=log_prob_weight,
        entropy_weight=entropy_weight,
        divergence_weight=divergence_weight,
        beta=beta,
        argmax=int(argmax),
        row_count=1,
    )
    if distillation_temperature is not None:
        request.fields["distillation_temperature"] = distillation_temperature
    doubts.about_beta(beta, kind)
    if labels is None:
        doubts.about_absent("labels", label_weight=label_weight, ignore_index=ignore_index)
    if teacher is None:
        doubts.about_absent("teacher", divergence_weight=divergence_weight)
        found = request.evaluate()
    else:
        found = evaluate_with_teacher(request, logits, teacher, teacher_gradient, options)
    return Result(
        found["loss"],
        {term: found["rows." + term] for term in rows},
        {term: found["reduced." + term] for term in reduced},
        found.get("argmax"),
        found["count"],
    )
