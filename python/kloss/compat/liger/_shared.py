"""What several of the Liger drop-ins have in common."""

from typing import Any

import torch
from torch import Tensor

from kloss import Linear, Result, objective

from .._conventions import expect_choice

# The arguments of both distillation losses.
DISTILLATION_NAMES = {
    "the teacher's Linear.hidden": "teacher_input",
    "the teacher's Linear.weight": "teacher_weight",
    "the teacher's Linear.bias": "teacher_bias",
    "Linear.hidden": "student_input",
    "Linear.weight": "student_weight",
    "Linear.bias": "student_bias",
}


def head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, accum_dtype: torch.dtype | None = None
) -> Linear:
    """Liger rounds its logits to the weight's type."""
    wide = accum_dtype == torch.float32
    return Linear(hidden, weight, bias, round_logits=True, float32_sums=wide)


def linear_objective(student: Linear, *arguments: Any, **options: Any) -> Result:
    """Liger waits for the GPU to count its rows, so skipping the ignored ones adds no wait."""
    recorded = torch.compiler.is_compiling() or (
        student.weight.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    return objective(student, *arguments, skip_dropped_rows=None if recorded else True, **options)


def kept_and_divisor(
    values: Tensor, shift_labels: Tensor | None, ignore_index: int, reduction: str
) -> tuple[Tensor, Tensor]:
    """For the losses whose "mean" is over elements, and whose "batchmean" is over rows."""
    expect_choice("reduction", reduction, ("none", "sum", "mean", "batchmean"))
    kept = values.new_ones(values.shape[:-1], dtype=torch.bool)
    if shift_labels is not None:
        if shift_labels.shape != kept.shape:
            shapes = f"{tuple(shift_labels.shape)}; it must have {tuple(kept.shape)}"
            raise ValueError(f"kloss: shift_labels has the shape {shapes}")
        kept = shift_labels != ignore_index
    count = kept.sum().clamp(min=1)
    return kept, {"batchmean": count, "mean": count * values.shape[-1]}.get(reduction, count**0)


class ModuleWithOptions(torch.nn.Module):
    """Keeps its constructor's arguments as attributes, which a program may change later."""

    def keep(self, arguments: dict[str, Any]) -> None:
        self._option_names = [name for name in arguments if name not in ("self", "__class__")]
        for name in self._option_names:
            setattr(self, name, arguments[name])

    def extra_repr(self) -> str:
        shown = {key: each for key, each in self.options().items() if not isinstance(each, Tensor)}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}
