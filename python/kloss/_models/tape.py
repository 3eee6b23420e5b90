"""What is needed to materialize a head's logits, exactly as the unpatched model computes them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import Linear, parts_of, with_parts
from .._ops.pending import is_hooked
from .snapshot import Snapshot


class Step(NamedTuple):
    """A call of a Tensor's method, on the result of an earlier step."""

    parent: int
    method: str
    arguments: tuple[Any, ...]
    with_gradient: bool


def product(layer: Linear, dtype: torch.dtype) -> Tensor:
    """The logits before the scale and cap, with the operands cast as autocast would."""
    layer = with_parts(layer, lambda part: part.to(dtype))
    with torch.autocast(layer.hidden.device.type, enabled=False):
        return F.linear(layer.hidden, layer.weight, layer.bias)


class Tape:
    """One output of the head, and the steps that have been recorded on it.

    Index 0 is the head's output, and index i + 1 is the result of step i. Each index has a Linear,
    and after materializing a value too.
    """

    def __init__(self, layer: Linear, dtype: torch.dtype, settings: Any, has_labels: bool) -> None:
        self.dtype = dtype  # of the head's product
        self.settings = settings  # of the patch
        self.sources = parts_of(layer)  # all gradients pass through these
        self.has_labels = has_labels  # whether the model's call has them
        self.anchors: list[Tensor] = []  # what compiled code has in place of the logits
        self.layers = [layer]
        self.steps: list[Step] = []
        self.values: list[Tensor] = []
        self.snapshot = Snapshot(layer)
        self.gave_gradient = False  # whether a result's gradient bypasses the logits
        self.call_has_ended = False

    def record(self, step: Step, layer: Linear) -> int:
        self.steps.append(step)
        self.layers.append(layer)
        return len(self.steps)

    def change_layers(self, change: Callable[[Linear], Linear]) -> None:
        """For a change that leaves all values as they are."""
        with torch.enable_grad():
            self.layers = [change(layer) for layer in self.layers]

    def expect_unchanged(self, may_wait: bool) -> None:
        self.snapshot.expect_unchanged(self.layers[0], self.call_has_ended, may_wait)

    def replayed(self) -> list[Tensor]:
        """Runs all steps at once and in order, so that views and changes in place hold."""
        self.expect_unchanged(may_wait=True)
        with _as_when_recorded(self.layers[0].hidden):
            values = [product(self.layers[0], self.dtype)]
            for parent, method, arguments, with_gradient in self.steps:
                with torch.set_grad_enabled(with_gradient):
                    values.append(getattr(values[parent], method)(*arguments))
        return values


def _as_when_recorded(hidden: Tensor) -> Any:
    """Undoes the modes of the code that happens to read the logits first."""
    if torch.compiler.is_compiling():
        return torch.enable_grad()
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(hidden.is_inference()))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autocast(hidden.device.type, enabled=False))
    if is_hooked():
        # A checkpoint's second run finds the logits ready, so its first must not see them saved.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
    return stack
