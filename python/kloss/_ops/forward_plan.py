"""Whether forward or backward computes a call's gradient."""

from __future__ import annotations

import torch

from .._runtime.call import (
    Options,
    Tensors,
    cast_dtype,
    gradient_names,
    is_per_row,
    output_names,
    student_rows,
)


class ForwardPlan:
    """The names of a forward's `inputs` and `outputs`, and of what it `saves` for backward.

    If it `computes_gradient`, it saves that gradient, and backward only rescales it.
    """

    __slots__ = ("computes_gradient", "differentiable", "inputs", "options", "outputs", "saves")

    def __init__(self, tensors: Tensors, options: Options) -> None:
        self.inputs = tuple(tensors)
        self.options = options
        self.outputs = output_names(options)
        # How many of the first outputs are differentiable.
        self.differentiable = 1
        if "detached_rows" not in options:
            self.differentiable += int(options.get("row_terms", 0)).bit_count()
            self.differentiable += "scores" in options
        self.computes_gradient = "gradients" in options and self._can_compute_gradient(tensors)
        self.saves: list[str] = []
        if self.computes_gradient:
            self.saves = gradient_names(tensors, options)
        elif "gradients" in options:
            self.saves = ["saved", "kept"] if "keep" in options else ["saved"]

    def _can_compute_gradient(self, tensors: Tensors) -> bool:
        """Backward can only multiply such a gradient by one number.

        float16 waits for the loss scale, without which nearly all of its gradient underflows.
        """
        options = self.options
        if "logits" in tensors and "inplace" not in options:
            return False
        if "late" in options or "weight_grad" in tensors or self.differentiable > 1:
            return False
        student = student_rows(tensors)
        dtype = student.dtype if "logits" in tensors else cast_dtype(student, options)
        return dtype != torch.float16 and not is_per_row("loss", options)

    @property
    def verb(self) -> str:
        return "forward_backward" if self.computes_gradient else "forward"
