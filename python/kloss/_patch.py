"""Puts kloss between a transformers model's head and its loss."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._deferred import LOGIT_TYPES, Deferred, Tape, replaced
from ._messages import warn
from ._modules import UnknownHead, has_hooks, layer_of

Model = TypeVar("Model", bound=nn.Module)

_OWN_CROSS_ENTROPY = F.cross_entropy


def patch(
    model: Model, *, skip_dropped_rows: bool = False, workspace_budget: int | None = None
) -> Model:
    """Makes a transformers language model train without its logits, and returns it.

    In training mode and with labels, `outputs.logits` is then None. Any other call is unchanged.
    If the model needs its logits for the loss, they are made, with one warning.
    """
    inner = _language_model(model)
    if "_kloss_patch" not in inner.__dict__:
        _Forward(inner, inner.__dict__.get("forward")).install()
    inner._kloss_patch.options = {
        "skip_dropped_rows": skip_dropped_rows,
        "workspace_budget": workspace_budget,
    }
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if that was done, and returns the model."""
    inner = _language_model(model)
    if "_kloss_patch" in inner.__dict__:
        inner._kloss_patch.remove()
    return model


def _language_model(model: nn.Module) -> Any:
    """Within PEFT's, DDP's or the compiler's wrappers."""
    each: Any
    for each in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(each), "can_generate"):
            if each.can_generate() or each.get_output_embeddings() is not None:
                return each
            break
    raise TypeError(
        f"kloss.patch takes a transformers model with a language-model head, not a "
        f"{type(model).__name__}. For any other, call kloss.cross_entropy with a kloss.Linear"
    )


class _Forward:
    """The model's forward. It is no closure, so that the model can be copied and pickled.

    Hooks would not do, since PEFT calls `forward` itself.
    """

    def __init__(self, model: Any, former: Callable[..., Any] | None) -> None:
        self.model = model
        self.former = former  # another library's replacement
        self.options: dict[str, Any] | None = None  # none once it has been removed
        self.warned: list[bool] = []
        self.__signature__ = inspect.signature(model.forward)
        names = list(self.__signature__.parameters)
        self.labels_place = names.index("labels") if "labels" in names else sys.maxsize

    def __getstate__(self) -> dict[str, Any]:
        """Annotations need not be fit for pickling."""
        parameters = self.__signature__.parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        return self.__dict__ | {"__signature__": bare}

    def install(self) -> None:
        self.model._kloss_patch = self.model.forward = self
        self.model._replicate_for_data_parallel = self.replicate

    def remove(self) -> None:
        self.options = None
        attributes = self.model.__dict__
        del attributes["_kloss_patch"], attributes["_replicate_for_data_parallel"]
        # If something has wrapped this since, it stays, and only passes calls on.
        if attributes.get("forward") is self:
            attributes["forward"] = self.former
            if self.former is None:
                del attributes["forward"]

    def replicate(self) -> nn.Module:
        """nn.DataParallel's copies would all call the first model's forward."""
        replica: nn.Module = type(self.model)._replicate_for_data_parallel(self.model)
        forward = object.__new__(_Forward)
        forward.__dict__.update(self.__dict__, model=replica)
        forward.install()
        return replica

    def original(self, *given: Any, **named: Any) -> Any:
        if self.former is not None:
            return self.former(*given, **named)
        return type(self.model).forward(self.model, *given, **named)

    def __call__(self, *given: Any, **named: Any) -> Any:
        labels = given[self.labels_place] if len(given) > self.labels_place else named.get("labels")
        trains = self.model.training and torch.is_grad_enabled() and labels is not None
        if self.options is None or not trains:
            return self.original(*given, **named)
        step = _Step(self.model, self.options)
        try:
            outputs = step.settled(self.original(*given, **named))
        finally:
            step.end()
        if (reason := step.reason_for_logits()) is not None and not self.warned:
            self.warned.append(True)
            warn(f"patch lets {type(self.model).__name__} make its logits, because {reason}")
        return outputs


class _Step:
    """One forward. It stands in for the head's own, within any hooks, and for the loss function."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.head = model.get_output_embeddings()
        self.tapes: list[Tape] = []  # one for each call of the head
        self.obstacle = "its forward does not call its head"
        self.has_head = False
        self.has_own_loss = "_loss_function" in model.__dict__
        self.loss_function = model.loss_function
        usual = getattr(self.loss_function, "__module__", "").startswith("transformers.")
        self.usual_loss = usual and F.cross_entropy is _OWN_CROSS_ENTROPY
        if not self.usual_loss:
            self.obstacle = "its loss function has been replaced"
            return
        # The compiler cannot replay an attribute that is set and deleted, but for this way.
        model.__dict__["_loss_function"] = self.loss
        if not isinstance(self.head, nn.Module):
            self.obstacle = "it has no single head"
        elif "forward" in self.head.__dict__:
            self.obstacle = "its head's forward has been replaced"
        else:
            self.has_head = True
            self.head.__dict__["forward"] = self.defer

    def end(self) -> None:
        if self.has_head:
            del self.head.__dict__["forward"]
        if self.has_own_loss:
            self.model.__dict__["_loss_function"] = self.loss_function
        elif self.usual_loss:
            del self.model.__dict__["_loss_function"]

    def defer(self, hidden: Tensor, *more: Any, **named: Any) -> Any:
        layer = None
        if more or named:
            self.obstacle = "its head takes further arguments"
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
        if has_hooks(self.head):
            # FSDP may free the parameters when this call ends, and wants no view from it.
            rows, weight, bias = (
                rows.clone(),
                weight.clone(),
                bias if bias is None else bias.clone(),
            )
        logits = Deferred.of_layer(rows, weight, bias, self.options)
        self.tapes.append(logits.tape)
        return logits

    def loss(self, logits: Any, *more: Any, **named: Any) -> Any:
        if isinstance(logits, Deferred) and logits.tape.cause is not None:
            logits = logits.made("")
        if type(logits) is Tensor and logits.dtype in LOGIT_TYPES:
            logits = Deferred.of_stored(logits)
        return self.loss_function(logits, *more, **named)

    def settled(self, outputs: Any) -> Any:
        """No stand-in may leave the model."""

        def settle(logits: Deferred) -> Tensor | None:
            fused = logits.tape.gave_loss and logits.tape.cause is None
            return None if fused else logits.made("its outputs")

        if type(outputs) is dict or not isinstance(outputs, dict):
            return replaced(outputs, settle)
        return type(outputs)(**replaced(dict(outputs.items()), settle))

    def reason_for_logits(self) -> str | None:
        for tape in self.tapes:
            if tape.cause is not None:
                return f"it uses them for {tape.cause}"
        return None if self.tapes else self.obstacle
