"""What is needed to materialize a head's logits, exactly as the unpatched model computes them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import Linear, parts_of, with_parts
from .._runtime.torch_private import current_checkpoint, traced_assignments
from .snapshot import Snapshot


class Step(NamedTuple):
    """A call of a Tensor's method, on the result of an earlier step."""

    parent: int
    method: str
    arguments: tuple[Any, ...]
    with_gradient: bool

    def on(self, values: dict[int, Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.with_gradient):
            result: Tensor = getattr(values[self.parent], self.method)(*self.arguments)
        return result


def product(layer: Linear, dtype: torch.dtype) -> Tensor:
    """The logits before the scale and cap, with the operands cast as autocast would."""
    layer = with_parts(layer, lambda part: part.to(dtype))
    with torch.autocast(layer.hidden.device.type, enabled=False):
        return F.linear(layer.hidden, layer.weight, layer.bias)


class Tape:
    """One output of the head, and the steps that have been recorded on it.

    Position 0 is the head's output, and position i + 1 is the result of step i. Each has a Linear.
    Once the logits are materialized, each that is still in use has a value too.
    """

    def __init__(self, layer: Linear, dtype: torch.dtype, settings: Any) -> None:
        is_traced = torch.compiler.is_compiling()
        self.dtype = dtype  # of the head's product
        self.settings = settings  # of the patch
        self.sources = parts_of(layer)  # all gradients pass through these
        self.layers = [layer]
        self.steps: list[Step] = []
        self.values: dict[int, Tensor] = {}
        # Outside the compiler: what stands for each position that is still in use.
        self.users: Any = None if is_traced else weakref.WeakValueDictionary()
        # Under it: each position's value. The compiler drops those that nothing reads.
        self.traced = {0: product(layer, dtype)} if is_traced else {}
        self.assignments = traced_assignments() if is_traced else 0
        self.snapshot = None if is_traced else Snapshot(layer)
        self.checkpoint = None if is_traced else current_checkpoint()
        self.gave_gradient = False  # whether a result's gradient bypasses the logits
        self.call_has_ended = False

    def record(self, step: Step, layer: Linear) -> int:
        self.steps.append(step)
        self.layers.append(layer)
        if self.traced:
            self.traced[len(self.steps)] = step.on(self.traced)
        return len(self.steps)

    def change_layers(self, change: Callable[[Linear], Linear]) -> None:
        """For a change that leaves all values as they are."""
        with torch.enable_grad():
            self.layers = [change(layer) for layer in self.layers]

    def expect_unchanged(self, may_wait: bool) -> None:
        if self.snapshot is not None:
            self.snapshot.expect_unchanged(self.layers[0], self.call_has_ended, may_wait)

    def is_in_later_checkpoint(self) -> bool:
        """One that began after the head's call. Its two runs must save the same tensors, although
        the logits may be materialized between them. So it gets real logits from the start."""
        if torch.compiler.is_compiling():
            return False
        return current_checkpoint() not in (None, self.checkpoint)

    def notice_assignments(self) -> None:
        """The compiler writes `logits[index] = value` straight into the traced values."""
        if torch.compiler.is_compiling() and traced_assignments() != self.assignments:
            self.values = self.traced

    def replayed(self) -> dict[int, Tensor]:
        """Runs the steps at once and in order, so that views and changes in place hold."""
        if self.traced:
            return self.traced
        self.expect_unchanged(may_wait=True)
        needed = set(self.users)
        for position in range(len(self.steps), 0, -1):
            if position in needed:
                needed.add(self.steps[position - 1].parent)
        with _as_when_recorded(self.layers[0].hidden):
            values = {0: product(self.layers[0], self.dtype)}
            for position, step in enumerate(self.steps, 1):
                if position in needed:
                    values[position] = step.on(values)
        return values


def _as_when_recorded(hidden: Tensor) -> Any:
    """Undoes the modes of the code that happens to read the logits first."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(hidden.is_inference()))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autocast(hidden.device.type, enabled=False))
    if current_checkpoint() is not None:
        # A checkpoint's second run finds the logits ready, so its first must not see them saved.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
    return stack
