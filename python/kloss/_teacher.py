"""A teacher that requires a gradient is refused, or gets one from a call with the roles swapped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._arguments import Linear, Probabilities, Teacher, TopK, Transform, constant
from ._call import DIVERGENCES, Tensors
from ._ownership import is_transformed, unwrapped
from ._request import Request

# The cross-entropy is the forward KL plus the teacher's entropy.
_SWAPPED = {"forward_kl": "reverse_kl", "cross_entropy": "reverse_kl", "reverse_kl": "forward_kl"}
# Stands in for a probability of 0, so that its logarithm is finite and passes a gradient.
_LEAST_PROBABILITY = 1e-20


class _AlsoThrough(torch.autograd.Function):
    """`value`, whose gradient goes to `other` too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, other: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        return given[0], given[0]


def _is_trained(teacher: Teacher) -> bool:
    if not torch.is_grad_enabled():
        return False
    if isinstance(teacher, Linear):
        parts = [teacher.hidden, teacher.weight, *([] if teacher.bias is None else [teacher.bias])]
    elif isinstance(teacher, TopK):
        parts = [teacher.log_probs]
    else:
        parts = [teacher.values if isinstance(teacher, Probabilities) else teacher]
    # Under vmap, only the unwrapped tensor shows that it requires a gradient.
    if is_transformed() and not torch.compiler.is_compiling():
        parts += [unwrapped(part) for part in parts]
    return any(part.requires_grad for part in parts)


def _transform(request: Request, prefix: str) -> Transform:
    """One model's transform, with `distillation_temperature` folded into its temperature."""
    fields = request.fields
    own = request.tensors.get(prefix + "row_temperatures", fields.get(prefix + "temperature", 1.0))
    temperature = own * fields.get("distillation_temperature", 1.0)
    return Transform(fields.get(prefix + "scale", 1.0), fields.get(prefix + "softcap"), temperature)


def _logits_of(probabilities: Tensor) -> Tensor:
    """A row of zeros gets no gradient. Nor does one with a NaN, which may be a dropped row."""
    values = probabilities.float()
    values = torch.where(values.detach().sum(-1, keepdim=True) > 0, values, values.detach())
    return (values + (values == 0) * _LEAST_PROBABILITY).log()


def _swapped(
    request: Request,
    logits: Tensor | Linear,
    teacher: Tensor | Linear | Probabilities,
    options: Any,
) -> Request:
    """The same divergence over the same rows, as a function of the teacher."""
    own = _transform(request, "teacher_")
    options = {**options, "scale": own.scale, "softcap": own.softcap}
    options.update(temperature=own.temperature, inplace=False)
    if isinstance(teacher, Probabilities):
        if "group_name" in request.fields:
            raise ValueError(
                "kloss: on a Shard, Probabilities get no gradient. Pass the teacher's logits, or "
                "make the probabilities a DTensor"
            )
        teacher = _logits_of(teacher.values)
    swapped, fields = Request(teacher, **options), request.fields
    if "labels" in request.tensors:
        swapped.add_labels(request.tensors["labels"], fields["ignore_index"])
    kind = str(DIVERGENCES[fields["divergence"]])
    student = constant(logits) if isinstance(logits, Linear) else logits
    swapped.add_teacher(student, _SWAPPED.get(kind, kind), _transform(request, ""))
    weight = fields.get("divergence_weight", 1.0)
    swapped.fields.update(label_weight=0.0, divergence_weight=weight, beta=1 - fields["beta"])
    terms = ["divergence"]
    if kind == "cross_entropy":
        swapped.fields["entropy_weight"] = weight
        terms.append("entropy")
    if request.asks_for_rows_of("divergence"):
        swapped.ask_for(rows=terms)
    return swapped


def evaluate_with_teacher(
    request: Request,
    logits: Tensor | Linear,
    teacher: Teacher,
    teacher_gradient: bool,
    options: Any,
) -> Tensors:
    """`request` has been made from the other arguments."""
    if not _is_trained(teacher):
        return request.evaluate()
    if isinstance(teacher, TopK):
        raise ValueError("kloss: TopK.log_probs requires a gradient, but gets none. Detach it")
    if not teacher_gradient:
        raise ValueError(
            "kloss: the teacher requires a gradient. Detach it, or make it under torch.no_grad(); "
            "to train it too, pass teacher_gradient=True"
        )
    # The second call reads the student's logits.
    request.fields.pop("inplace", None)
    swapped = _swapped(request, logits, teacher, options)
    found, back = request.evaluate(), swapped.evaluate()
    if "class_weights" in request.tensors:
        # If the labels' class weights sum to 0, the loss is a constant.
        back["loss"] = back["loss"].masked_fill(found["count"] == 0, 0)
    found["loss"] = _AlsoThrough.apply(found["loss"], back["loss"])
    if "rows.divergence" in found:
        rows = back["rows.divergence"] + back.get("rows.entropy", 0)
        found["rows.divergence"] = _AlsoThrough.apply(found["rows.divergence"], rows)
    return found
