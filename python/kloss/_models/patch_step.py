"""What is changed in a patched model for one call of its forward."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime.torch_private import hooks_of
from .deferred import LOGIT_TYPES, Deferred
from .heads import UnknownHead, layer_of
from .stand_in import StandIn, replaced, stand_in
from .tape import Tape

_OWN_CROSS_ENTROPY = F.cross_entropy


def _settled(logits: Deferred) -> Tensor | None:
    """What the model returns for a stand-in: None if only the loss used it, or real logits."""
    fused = logits.tape.gave_loss and logits.tape.cause is None
    return None if fused else logits.materialized("its outputs")


def without_stand_ins(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        for key, value in list(outputs.items()):
            outputs[key] = replaced(value, _settled)
    elif dataclasses.is_dataclass(outputs):
        vars(outputs).update(replaced(vars(outputs), _settled))
    else:
        return replaced(outputs, _settled)
    return outputs


class PatchStep:
    """Replaces the head's forward, inside any hooks, and the model's loss function."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.head = model.get_output_embeddings()
        self.tapes: list[Tape] = []  # one for each call of the head
        self.obstacle = "its forward does not call its head"
        self.has_head = False
        self.has_own_loss = "_loss_function" in model.__dict__
        self.loss_function = model.loss_function
        is_stock = getattr(self.loss_function, "__module__", "").startswith("transformers.")
        self.has_stock_loss = is_stock and F.cross_entropy is _OWN_CROSS_ENTROPY
        if not self.has_stock_loss:
            self.obstacle = "its loss function has been replaced"
            return
        # The compiler can replay setting and deleting an attribute only through `__dict__`.
        model.__dict__["_loss_function"] = self.loss
        if not isinstance(self.head, nn.Module):
            self.obstacle = "it has no single head"
        elif "forward" in self.head.__dict__:
            self.obstacle = "its head's forward has been replaced"
        else:
            self.has_head = True
            self.head.__dict__["forward"] = self.defer

    def end(self) -> None:
        for tape in self.tapes:
            tape.call_has_ended = True
        if self.has_head:
            del self.head.__dict__["forward"]
        if self.has_own_loss:
            self.model.__dict__["_loss_function"] = self.loss_function
        elif self.has_stock_loss:
            del self.model.__dict__["_loss_function"]

    def defer(self, hidden: Tensor, *more: Any, **named: Any) -> Any:
        layer = None
        if more or named:
            self.obstacle = "its head takes further arguments"
        elif not torch.is_grad_enabled():
            self.obstacle = "it calls its head without gradients, as a checkpoint does"
        elif hidden.dtype not in LOGIT_TYPES:
            self.obstacle = f"it is {hidden.dtype}"
        else:
            try:
                layer = layer_of(hidden, self.head, within_its_call=True)
            except UnknownHead as error:
                self.obstacle = f"kloss cannot reproduce its head: {error.reason}"
        if layer is None:
            return type(self.head).forward(self.head, hidden, *more, **named)
        rows, weight, bias = layer
        if hooks_of(self.head):
            # FSDP may free the parameters when this call ends, and wants no view from it.
            rows, weight, bias = (
                rows.clone(),
                weight.clone(),
                bias if bias is None else bias.clone(),
            )
        logits = Deferred.of_layer(rows, weight, bias, self.options)
        self.tapes.append(logits.tape)
        return stand_in(logits)

    def loss(self, logits: Any, *more: Any, **named: Any) -> Any:
        if isinstance(logits, StandIn) and logits.deferred.tape.cause is not None:
            logits = logits.deferred.materialized("")
        if type(logits) is Tensor and logits.dtype in LOGIT_TYPES and torch.is_grad_enabled():
            logits = stand_in(Deferred.of_stored(logits))
        return self.loss_function(logits, *more, **named)

    def reason_for_logits(self) -> str | None:
        for tape in self.tapes:
            if tape.cause is not None:
                return f"it uses them for {tape.cause}"
        return None if self.tapes else self.obstacle
