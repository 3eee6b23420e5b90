"""One call of a patched model's forward. Only its own thread sees it."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from .._linear import Linear
from .._losses import cross_entropy
from .._runtime.torch_private import current_checkpoint
from .prompt_rows import LabelCount
from .settings import loss_terms
from .tape import Tape


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None


running = _Running()


class ModelCall:
    def __init__(self, model: Any, head: Any, settings: Any, labels: list[Tensor]) -> None:
        """`labels` are the call's `labels` and `shift_labels`, as far as it has them."""
        self.model, self.head, self.settings = model, head, settings
        self.has_labels = bool(labels)
        self.tapes: list[Tape] = []  # one for each call of the head
        self.obstacle = "its forward does not call its head"  # if there is no tape
        self.took_loss = False
        self.is_handed_on = False  # to another call of the same model, within this one
        self.checkpoint = None if torch.compiler.is_compiling() else current_checkpoint()
        may_skip = settings.options["skip_dropped_rows"] is None
        self.count = LabelCount.start(labels[-1]) if labels and may_skip else None
        self.is_in_counted_loss = False  # transformers' loss function is running on those labels

    def is_in_checkpoint(self) -> bool:
        """One that began within this call. Its second run, in backward, would not see the call."""
        return current_checkpoint() not in (None, self.checkpoint)

    def own_loss(self, source: Tensor | Linear, labels: Tensor, **options: Any) -> Tensor:
        """The model's F.cross_entropy, with the patch's terms and without the prompts' rows."""
        self.took_loss = True
        count = self.count
        if (
            count is not None
            and isinstance(source, Linear)
            and (options["ignore_index"], options["reduction"]) in ((-100, "mean"), (-100, "sum"))
            and (self.is_in_counted_loss or count.covers(labels))
        ):
            source, labels = count.without_ignored_rows(source, labels)
        return cross_entropy(source, labels, **options | loss_terms(self.settings))
