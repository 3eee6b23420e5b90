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
from .._runtime.torch_private import hooks_saved_tensors
from . import pending

_OTHER_TERMS = ("z_weight", "log_sum_exp_weight", "log_prob_weight", "entropy_weight", "divergence")


class ForwardPlan:
    """The names of a forward's `inputs` and `outputs`, and of what it `saves` for backward.

    Forward may compute the gradient of one output, the `differentiated` one. Backward then only
    rescales that, unless another output has a gradient too.

    Only an `eager` call, on plain tensors, can decide what to keep from the memory that is in use.
    """

    __slots__ = (
        "differentiable",
        "differentiated",
        "inputs",
        "may_run_backward",
        "options",
        "outputs",
        "saves",
    )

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
        # Whether the library's `backward` may be needed, and so the inputs must be saved.
        self.may_run_backward = True
        if "gradients" not in options:
            return
        if self._can_differentiate(tensors) and self._has_one_factor():
            self.differentiated = "loss"
        elif eager and self._may_choose(tensors):
            self.differentiated = self._differentiated_by_row(tensors)
            if self.differentiated is None:
                pending.add_kept_rows(tensors, options)
        if self.differentiated is not None:
            self.saves = gradient_names(tensors, options)
            self.may_run_backward = self.differentiable > 1
        if self.may_run_backward:
            self.saves = self.saves + (["saved", "kept"] if "keep" in options else ["saved"])

    def _can_differentiate(self, tensors: Tensors) -> bool:
        """float16 waits for the loss scale, without which nearly all of its gradient underflows."""
        options = self.options
        if "logits" in tensors and "inplace" not in options:
            return False
        student = student_rows(tensors)
        dtype = student.dtype if "logits" in tensors else cast_dtype(student, options)
        return "late" not in options and "weight_grad" not in tensors and dtype != torch.float16

    def _has_one_factor(self) -> bool:
        return self.differentiable == 1 and not is_per_row("loss", self.options)

    def _may_choose(self, tensors: Tensors) -> bool:
        """Whether the caller has left it to kloss what a Linear holds for backward."""
        is_chosen = "keep" in self.options or "recompute" in self.options or "among" in tensors
        return "hidden" in tensors and not is_chosen and not hooks_saved_tensors()

    def _differentiated_by_row(self, tensors: Tensors) -> str | None:
        """A frozen head has only the hidden gradient, each of whose rows takes its own factor."""
        options = self.options
        if options["gradients"] != gradient_bits(["hidden"]) or not self._can_differentiate(
            tensors
        ):
            return None
        if self.differentiable == 1:
            return "loss"
        has_loss = options.get("label_weight") != 0 or any(key in options for key in _OTHER_TERMS)
        only_labels = "rows.log_prob" in self.outputs and "scores" not in options
        return "rows.log_prob" if only_labels and not has_loss else None

    @property
    def verb(self) -> str:
        return "forward" if self.differentiated is None else "forward_backward"
