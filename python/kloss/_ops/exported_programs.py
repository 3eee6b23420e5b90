"""Brings the calls in a program that an earlier release exported up to date."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._runtime.call import TENSOR_OPTION, Options, Tensors


def migrate(tensors: Tensors, options: Options) -> None:
    """Replaces 0.2's `divergence_temperature`, which softened the student alone."""

    def take(key: str, absent: float | None) -> Any:
        return tensors.pop(TENSOR_OPTION + key, options.pop(key, absent))

    def give(key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            tensors[TENSOR_OPTION + key] = value
        else:
            options[key] = value

    if (softening := take("divergence_temperature", None)) is None:
        return
    give("distillation_temperature", softening)
    if "teacher_row_temperatures" in tensors:
        tensors["teacher_row_temperatures"] = tensors["teacher_row_temperatures"] / softening
    else:
        give("teacher_temperature", take("teacher_temperature", 1.0) / softening)
