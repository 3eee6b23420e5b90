"""Whether forward or backward computes a call's gradient."""

from __future__ import annotations

import torch

from .._runtime.call import (
    Options,
    Tensors,
    cast_dtype,
    gradient_bits,
    gradient_names,
    is_per_row,
    output_names,
    student_rows,
)
from . import pending

_OTHER_TERMS = ("z_weight", "log_sum_exp_weight", "log_prob_weight", "entropy_weight", "divergence")


class ForwardPlan:
    """The names of a forward's `inputs` and `outputs`, and of what it `saves` for backward.

    Forward may compute the gradient of one output, the `differentiated` one. Backward then only
    rescales that, unless another output has a gradient too.

    Only an `eager` call, on plain tensors, can decide what to keep from the memory that is in use.
    """

    __slots__ = ("differentiable", "differentiated", "inputs", "options", "outputs", "saves")

    def __init__(self, tensors: Tensors, options: Options, eager: bool = False) -> None:
        self.inputs = tuple(tensors)
        self.options = options
        self.outputs = output_names(options)
        # How many of the first outputs are differentiable.
        self.differentiable = 1
        if "detached_rows" not in options:
            self.differentiable += int(options.get("row_terms", 0)).bit_count()
            self.differentiable += "scores" in options
        self.differentiated: str | None = None
        self.saves: list[str] = []
        if "gradients" not in options:
            return
        is_free = (
            eager and "hidden" in tensors and not ("keep" in options or "recompute" in options)
        )
        self.differentiated = self._differentiated(tensors, is_free)
        if self.differentiated is not None:
            self.saves = gradient_names(tensors, options)
        elif is_free:
            pending.add_kept_rows(tensors, options)
        if self.may_run_backward:
            self.saves = (
                [*self.saves, "saved", "kept"] if "keep" in options else [*self.saves, "saved"]
            )

    def _differentiated(self, tensors: Tensors, is_free: bool) -> str | None:
        """float16 waits for the loss scale, without which nearly all of its gradient underflows."""
        options = self.options
        if "logits" in tensors and "inplace" not in options:
            return None
        student = student_rows(tensors)
        dtype = student.dtype if "logits" in tensors else cast_dtype(student, options)
        if "late" in options or "weight_grad" in tensors or dtype == torch.float16:
            return None
        if self.differentiable == 1 and not is_per_row("loss", options):
            return "loss"
        # A frozen head has only the hidden gradient, each of whose rows takes its own factor.
        if not is_free or options["gradients"] != gradient_bits(["hidden"]) or "among" in tensors:
            return None
        if self.differentiable == 1:
            return "loss"
        has_loss = options.get("label_weight") != 0 or any(key in options for key in _OTHER_TERMS)
        only_labels = "rows.log_prob" in self.outputs and "scores" not in options
        return "rows.log_prob" if only_labels and not has_loss else None

    @property
    def may_run_backward(self) -> bool:
        """Whether the library's `backward` may be needed, and so the inputs must be saved."""
        return self.differentiated is None or self.differentiable > 1

    @property
    def verb(self) -> str:
        return "forward" if self.differentiated is None else "forward_backward"
