"""cross_entropy, divergence and objective. docs/losses.md has their formulas."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from ._linear import Linear
from ._ops.checks import is_set, names
from ._ops.given_gradient import evaluate_into
from ._ops.public_function import public_function
from ._ops.request import EXTRAS, Request
from ._ops.teacher_gradient import detach_teacher, evaluate_with_teacher_gradient
from ._runtime.usage_warning import warn
from ._shards import Shard
from ._teachers import Teacher, TopK, Transform

Kind = Literal["cross_entropy", "forward_kl", "reverse_kl", "jsd", "tvd"]
Reduction = Literal["none", "sum", "mean"]


class Result(NamedTuple):
    """`loss` and the terms in `rows` are differentiable. `kept_rows` counts those not ignored."""

    loss: Tensor
    rows: dict[str, Tensor]
    reduced: dict[str, Tensor]
    argmax: Tensor | None
    kept_rows: Tensor


def _add_divergence_options(
    request: Request, kind: Kind | None, beta: float, temperature: float | None
) -> None:
    request.given["beta"] = beta
    if temperature is not None:
        request.given["distillation_temperature"] = temperature
    if kind != "jsd" and is_set(beta, 0.5):
        warn("beta has no effect unless kind is 'jsd'. Leave it out")


def _warn_if_set(name: str, value: object, neutral: tuple[float, ...], absent: str) -> None:
    if is_set(value, *neutral):
        warn(f"{name} has no effect without the argument {absent}. Give that, or leave it out")


@public_function
def cross_entropy(
    logits: Tensor | Linear,
    labels: Tensor,
    *,
    among: Tensor | None = None,
    class_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    row_weights: Tensor | None = None,
    inplace: bool = False,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> Tensor:
    """The cross-entropy with the labels, in float32.

    Args:
        logits: [..., V], or a Linear.
        labels: [...], integers.
        class_weights: [V], as PyTorch's `weight`.
        label_smoothing: the share of each label that is spread over all classes.
        z_loss: the weight of the squared log-sum-exp, which is added to the loss.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_reduction(reduction, divisor, row_weights, inplace)
    request.add_labels(labels, ignore_index)
    request.add_among(among)
    request.add_class_weights(class_weights)
    request.given.update(label_smoothing=label_smoothing, z_weight=z_loss)
    return request.evaluate()["loss"]


@public_function
def divergence(
    logits: Tensor | Linear,
    teacher: Teacher,
    kind: Kind,
    *,
    beta: float = 0.5,
    teacher_transform: Transform | None = None,
    distillation_temperature: float | None = None,
    teacher_gradient: bool = False,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    row_weights: Tensor | None = None,
    inplace: bool = False,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> Tensor:
    """The student's divergence from the teacher, in float32.

    Args:
        logits: the student's, [..., V], or a Linear.
        teacher: logits [..., V], a Linear, Probabilities or a TopK.
        kind: "cross_entropy", "forward_kl", "reverse_kl", "jsd" or "tvd".
        beta: the teacher's share of the mixture in "jsd".
        teacher_transform: by default, a teacher's logits take the call's transform.
        distillation_temperature: softens both models.
        teacher_gradient: gives the teacher its gradient, by a second pass. Without this, a teacher
            that requires a gradient is refused.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_reduction(reduction, divisor, row_weights, inplace)
    request.add_teacher(teacher, kind, teacher_transform)
    _add_divergence_options(request, kind, beta, distillation_temperature)
    if detach_teacher(request, teacher_gradient):
        return evaluate_with_teacher_gradient(request, logits, teacher)["loss"]
    return request.evaluate()["loss"]


@public_function
def objective(
    logits: Tensor | Linear,
    labels: Tensor | None = None,
    teacher: Teacher | None = None,
    kind: Kind | None = None,
    *,
    label_weight: float = 1.0,
    class_weights: Tensor | None = None,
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
    ids: Tensor | None = None,
    detach_rows: bool = False,
    gradient: Tensor | None = None,
    accumulate: bool = False,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    row_weights: Tensor | None = None,
    inplace: bool = False,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> Result:
    """Any weighted sum of terms, in one pass over the logits.

    The terms are "cross_entropy", "z_loss", "log_sum_exp", "log_prob", "entropy" and "divergence".

    Args:
        logits: [..., V], or a Linear.
        labels: [...], integers.
        teacher, kind, beta, teacher_transform, teacher_gradient: as for `divergence`.
        distillation_temperature: softens both models, for the divergence alone.
        class_weights, label_smoothing: as for `cross_entropy`.
        label_weight: the weight of the cross-entropy.
        z_loss, log_sum_exp_weight, log_prob_weight, entropy_weight, divergence_weight: the weights
            of the other terms.
        rows: the terms to report for each row, [...], without their weights. It may also name
            "mean_logit", "log_sum_squares", and "log_probs", which is [..., K].
        reduced: the terms to report after the reduction, without their weights.
        argmax: whether to report each row's likeliest id, [...].
        ids: [..., K], the integers at which "log_probs" are taken. A TopK teacher brings its own.
        detach_rows: reports `rows` without a gradient, so that forward can compute the loss's.
        gradient: [..., V]. The loss's gradient by stored logits is written here, without autograd.
        accumulate: adds to `gradient`, in place of overwriting it.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_reduction(reduction, divisor, row_weights, inplace)
    request.add_class_weights(class_weights)
    if labels is not None:
        request.add_labels(labels, ignore_index)
    else:
        _warn_if_set("label_weight", label_weight, (1, 0), "labels")
        _warn_if_set("ignore_index", ignore_index, (-100,), "labels")
    if teacher is not None:
        request.add_teacher(teacher, kind, teacher_transform)
    elif kind is not None or teacher_transform is not None or teacher_gradient:
        raise ValueError("kloss: kind, teacher_transform and teacher_gradient need a teacher")
    else:
        _warn_if_set("divergence_weight", divergence_weight, (1, 0), "teacher")
    rows, reduced = names(rows), names(reduced)
    if "log_probs" in rows and ids is None and not isinstance(teacher, TopK):
        raise ValueError("kloss: the rows' log_probs need ids")
    if ids is not None:
        if teacher is not None:
            raise ValueError("kloss: ids cannot go with a teacher; use score for them")
        request.add_ids(ids)
    _add_divergence_options(request, kind, beta, distillation_temperature)
    request.ask_for(rows, reduced)
    request.set_flags(argmax=argmax, detached_rows=detach_rows, row_count=True)
    request.given.update(
        label_weight=label_weight,
        label_smoothing=label_smoothing,
        z_weight=z_loss,
        log_sum_exp_weight=log_sum_exp_weight,
        log_prob_weight=log_prob_weight,
        entropy_weight=entropy_weight,
        divergence_weight=divergence_weight,
    )
    if gradient is None and accumulate:
        raise ValueError("kloss: accumulate needs a gradient to add to")
    if gradient is not None and teacher_gradient:
        raise ValueError("kloss: gradient bypasses autograd, so it takes no teacher_gradient")
    if teacher is not None and detach_teacher(request, teacher_gradient):
        found = evaluate_with_teacher_gradient(request, logits, teacher)
    elif gradient is not None:
        found = evaluate_into(request, gradient, accumulate)
    else:
        found = request.evaluate()
    return Result(
        found["loss"],
        {name: found[name if name in EXTRAS else "rows." + name] for name in rows},
        {name: found["reduced." + name] for name in reduced},
        found.get("argmax"),
        found["count"],
    )
