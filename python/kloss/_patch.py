"""Puts kloss between a transformers model's head and its loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _checks as checks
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
    if workspace_budget is not None:
        workspace_budget = checks.number("workspace_budget", workspace_budget, False)
    options = {"skip_dropped_rows": skip_dropped_rows, "workspace_budget": workspace_budget}
    attributes = inner.__dict__
    attributes["_kloss_patch"] = _State(options)
    if not isinstance(attributes.get("forward"), _Forward):
        _Forward(inner, attributes.get("forward")).install()
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if that was done, and returns the model."""
    attributes = _language_model(model).__dict__
    attributes.pop("_kloss_patch", None)
    attributes.pop("_replicate_for_data_parallel", None)
    # If something has wrapped kloss's forward since, that stays, and only passes calls on.
    if isinstance(attributes.get("forward"), _Forward):
        former = attributes.pop("forward").former
        if former is not None:
            attributes["forward"] = former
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


@dataclasses.dataclass
class _State:
    options: dict[str, Any]
    warned: bool = False


class _Forward:
    """The model's forward, which acts as a bound method does but can be pickled.

    Hooks would not do, since PEFT calls `forward` itself.
    """

    def __init__(self, model: Any, former: Any) -> None:
        self.model = model
        self.former = former  # another library's replacement, or None
        names = list(self.__signature__.parameters)
        self.labels_place = names.index("labels") if "labels" in names else sys.maxsize
        if former is not None:
            self.__wrapped__ = former

    @property
    def __signature__(self) -> inspect.Signature:
        """Not stored, since annotations need not be fit for pickling."""
        own = types.MethodType(type(self.model).forward, self.model)
        return inspect.signature(own if self.former is None else self.former)

    def install(self) -> None:
        self.model.forward = self
        self.model._replicate_for_data_parallel = self.replicate

    def bound_to(self, model: Any) -> _Forward:
        former = self.former
        if hasattr(former, "__func__"):
            former = functools.partial(former.__func__, model)
        return _Forward(model, former)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it again, so that a copy of the model runs itself."""

        def forward(model: Any, *given: Any, **named: Any) -> Any:
            return (self if model is self.model else self.bound_to(model))(*given, **named)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.Signature([first, *self.__signature__.parameters.values()])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        return forward

    def replicate(self) -> nn.Module:
        """nn.DataParallel's copies would all call the first model's forward."""
        replica: nn.Module = type(self.model)._replicate_for_data_parallel(self.model)
        self.bound_to(replica).install()
        return replica

    def original(self, *given: Any, **named: Any) -> Any:
        if self.former is not None:
            return self.former(*given, **named)
        return type(self.model).forward(self.model, *given, **named)

    def __call__(self, *given: Any, **named: Any) -> Any:
        labels = given[self.labels_place] if len(given) > self.labels_place else named.get("labels")
        trains = self.model.training and torch.is_grad_enabled() and labels is not None
        state = self.model.__dict__.get("_kloss_patch")
        if state is None or not trains:
            return self.original(*given, **named)
        step = _Step(self.model, state.options)
        # The forward may have been wrapped and patched again.
        self.model.__dict__["_kloss_patch"] = None
        try:
            outputs = _without_stand_ins(self.original(*given, **named))
        finally:
            self.model.__dict__["_kloss_patch"] = state
            step.end()
        if (reason := step.reason_for_logits()) is not None and not state.warned:
            state.warned = True
            warn(f"patch lets {type(self.model).__name__} make its logits, because {reason}")
        return outputs


def _settled(logits: Deferred) -> Tensor | None:
    fused = logits.tape.gave_loss and logits.tape.cause is None
    return None if fused else logits.made("its outputs")


def _without_stand_ins(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        for key, value in list(outputs.items()):
            outputs[key] = replaced(value, _settled)
    elif dataclasses.is_dataclass(outputs) and not isinstance(outputs, Deferred):
        vars(outputs).update(replaced(vars(outputs), _settled))
    else:
        return replaced(outputs, _settled)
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
        if type(logits) is Tensor and logits.dtype in LOGIT_TYPES and torch.is_grad_enabled():
            logits = Deferred.of_stored(logits)
        return self.loss_function(logits, *more, **named)

    def reason_for_logits(self) -> str | None:
        for tape in self.tapes:
            if tape.cause is not None:
                return f"it uses them for {tape.cause}"
        return None if self.tapes else self.obstacle
