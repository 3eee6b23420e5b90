"""A teacher that requires a gradient is refused, or gets one from a call with the roles swapped."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._linear import Linear
from .._runtime.call import DIVERGENCES, TERMS, Tensors, names_in
from .._runtime.torch_private import under_torch_func, unwrapped
from .._teachers import Probabilities, Teacher, TopK, Transform
from .request import TEACHER_TENSORS, Request

# The cross-entropy is the forward KL plus the teacher's entropy.
_SWAPPED = {"forward_kl": "reverse_kl", "cross_entropy": "reverse_kl", "reverse_kl": "forward_kl"}
# The tensors and options that both calls share, since they choose, weigh or split the rows.
_SHARED_TENSORS = ("labels", "mask", "row_weights", "divisor")
_SHARD_OPTIONS = ("group_name", "shard_start", "shard_number", "partial_hidden", "check_calls")
_ROW_OPTIONS = ("ignore_index", "reduction", "divisor", "skip_dropped_rows")
_SHARED_OPTIONS = (*_ROW_OPTIONS, *_SHARD_OPTIONS, "vocab_size", "workspace_budget")
# Stands in for a probability of 0, so that its logarithm is finite and passes a gradient.
_LEAST_PROBABILITY = 1e-20


class _AlsoThrough(torch.autograd.Function):
    """Returns `value`, and passes the gradient to `other` too."""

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


def detach_teacher(request: Request, teacher_gradient: bool) -> bool:
    """Detaches the request's teacher, and returns whether that teacher is to get a gradient."""
    tensors, is_trained = request.tensors, False
    # Under vmap, only the unwrapped tensor shows that it requires a gradient.
    unwraps = under_torch_func() and not torch.compiler.is_compiling()
    for name in TEACHER_TENSORS:
        if name in tensors:
            part = tensors[name]
            if part.requires_grad or (unwraps and unwrapped(part).requires_grad):
                tensors[name], is_trained = part.detach(), torch.is_grad_enabled()
    if is_trained and "teacher_log_probs" in tensors:
        raise ValueError("kloss: TopK.log_probs requires a gradient, but gets none. Detach it")
    if is_trained and not teacher_gradient:
        raise ValueError(
            "kloss: the teacher requires a gradient. Detach it, or compute it under "
            "torch.no_grad(); to train it too, pass teacher_gradient=True"
        )
    return is_trained


def _softened(request: Request, prefix: str) -> Transform:
    """One model's transform, with `distillation_temperature` folded into its temperature."""
    own = request.transform(prefix)
    temperature = own.temperature * request.given.get("distillation_temperature", 1.0)
    return Transform(own.scale, own.softcap, temperature)


def _logits_of(probabilities: Tensor) -> Tensor:
    """A row of zeros gets no gradient. Nor does one with a NaN, which may be an ignored row."""
    values = probabilities.float()
    values = torch.where(values.detach().sum(-1, keepdim=True) > 0, values, values.detach())
    return (values + (values == 0) * _LEAST_PROBABILITY).log()


def _untransformed(source: Tensor | Linear) -> Tensor | Linear:
    """Removes a Linear's own scale and cap, which `_softened` passes on as a Transform."""
    return replace(source, scale=1.0, softcap=None) if isinstance(source, Linear) else source


def _swapped(request: Request, student: Tensor | Linear, teacher: Teacher) -> Request:
    """The same divergence over the same rows, as a function of the teacher."""
    assert not isinstance(teacher, TopK)
    tensors, given = request.tensors, request.given
    if isinstance(teacher, Probabilities):
        if "group_name" in given:
            raise ValueError(
                "kloss: on a Shard, Probabilities get no gradient. Pass the teacher's logits, or "
                "make the probabilities a DTensor"
            )
        teacher = _logits_of(teacher.values)
    swapped = Request(_untransformed(teacher), None, None, None, None, None)
    swapped.tensors.update({key: tensors[key] for key in _SHARED_TENSORS if key in tensors})
    swapped.given.update({key: given[key] for key in _SHARED_OPTIONS if key in given})
    own = _softened(request, "teacher_")
    swapped.add_transform(own.scale, own.softcap, own.temperature)
    kind = DIVERGENCES[given["divergence"]]
    fixed = _untransformed(student).detach()
    swapped.add_teacher(fixed, _SWAPPED.get(kind, kind), _softened(request, ""))
    weight = given.get("divergence_weight", 1.0)
    swapped.given.update(label_weight=0.0, divergence_weight=weight, beta=1 - given["beta"])
    terms = ["divergence"]
    if kind == "cross_entropy":
        swapped.given["entropy_weight"] = weight
        terms.append("entropy")
    if "divergence" in names_in(given.get("row_terms", 0), TERMS) and "detached_rows" not in given:
        swapped.ask_for(terms)
    return swapped


def evaluate_with_teacher_gradient(
    request: Request, student: Tensor | Linear, teacher: Teacher
) -> Tensors:
    # The second call reads the student's logits.
    request.given.pop("inplace", None)
    swapped = _swapped(request, student, teacher)
    found, back = request.evaluate(), swapped.evaluate()
    if "class_weights" in request.tensors:
        # If the labels' class weights sum to 0, the loss is a constant.
        back["loss"] = back["loss"].masked_fill(found["count"] == 0, 0)
    found["loss"] = _AlsoThrough.apply(found["loss"], back["loss"])
    if "rows.divergence" in back:
        rows = back["rows.divergence"] + back.get("rows.entropy", 0)
        found["rows.divergence"] = _AlsoThrough.apply(found["rows.divergence"], rows)
    return found
