"""What is needed to make a head's logits after all, and whether that still gives their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import inside_autograd_function, version_of

Step = Callable[[Tensor], Tensor]


class Tape:
    """The steps that lead from one output of the head to each stand-in that stems from it."""

    def __init__(
        self, first: Callable[[], Tensor], sources: Sequence[Tensor], options: dict[str, Any]
    ) -> None:
        self.first = first
        self.sources = sources  # the tensors that `first` reads
        self.options = options  # of the loss
        self.steps: list[tuple[int, Step]] = []
        self.values: list[Tensor] = []
        self.cause: str | None = None  # the use for which the logits were materialized
        self.gave_loss = False
        self.call_has_ended = False
        self.versions = None if torch.compiler.is_compiling() else self._versions()

    def _versions(self) -> list[int]:
        return [version_of(each) for each in self.sources]

    def expect_unchanged(self) -> None:
        """Compiled code cannot read versions, so there the logits expire with the model's call."""
        if self.versions is None or torch.compiler.is_compiling():
            if self.call_has_ended:
                raise RuntimeError(
                    "kloss.patch: these logits were not stored, and under torch.compile they "
                    "cannot be made after the model's call. Call kloss.unpatch(model)"
                )
        elif self.versions != self._versions():
            raise RuntimeError(
                "kloss.patch: these logits were not stored, and the head's weight or its input has "
                "changed since. Read them earlier, or call kloss.unpatch(model)"
            )

    def value(self, index: int, cause: str) -> Tensor:
        """Replays all steps at once and in order, so that views and changes in place hold."""
        if not torch.compiler.is_compiling() and inside_autograd_function():
            raise RuntimeError(
                "kloss.patch: this model gives its logits to an autograd function of its own, "
                "which would get no gradient for them. Call kloss.unpatch(model)"
            )
        if self.cause is None:
            self.expect_unchanged()
            self.cause = cause
            with torch.enable_grad():
                self.values = [self.first()]
                for parent, step in self.steps:
                    self.values.append(step(self.values[parent]))
        return self.values[index]
