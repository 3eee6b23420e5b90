"""Puts kloss between a transformers model's head and its loss."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._ops import checks
from .._runtime.torch_private import REPLICATE
from .._runtime.usage_warning import warn
from .patch_step import PatchStep, without_stand_ins

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, skip_dropped_rows: bool | None = None, workspace_budget: int | None = None
) -> Model:
    """Makes a transformers language model train without its logits, and returns it.

    In training mode and with labels, `outputs.logits` is then None. Any other call is unchanged.
    If the model needs its logits for the loss, they are materialized, with one warning.

    Args:
        model: the model, which may be inside PEFT's, DDP's or the compiler's wrappers.
        skip_dropped_rows, workspace_budget: as for `cross_entropy`.
    """
    inner = _language_model(model)
    if workspace_budget is not None:
        workspace_budget = checks.number("workspace_budget", workspace_budget, False)
    options = {"skip_dropped_rows": skip_dropped_rows, "workspace_budget": workspace_budget}
    attributes = inner.__dict__
    attributes["_kloss_patch"] = types.SimpleNamespace(options=options, warned=False)
    if not isinstance(attributes.get("forward"), PatchedForward):
        PatchedForward(inner, attributes.get("forward")).install()
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if that was done, and returns the model."""
    attributes = _language_model(model).__dict__
    attributes.pop("_kloss_patch", None)
    attributes.pop(REPLICATE, None)
    # If something has wrapped kloss's forward since, that stays, and only passes calls on.
    if isinstance(attributes.get("forward"), PatchedForward):
        former = attributes.pop("forward").former
        if former is not None:
            attributes["forward"] = former
    return model


def _language_model(model: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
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


class PatchedForward:
    """A patched model's `forward`. It acts as a bound method does, but can be pickled.

    Only `patch` makes one. Hooks would not do, since PEFT calls `forward` directly.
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
        setattr(self.model, REPLICATE, self.replicate)

    def bound_to(self, model: Any) -> PatchedForward:
        former = self.former
        if hasattr(former, "__func__"):
            former = functools.partial(former.__func__, model)
        return PatchedForward(model, former)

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
        replica: nn.Module = getattr(type(self.model), REPLICATE)(self.model)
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
        step = PatchStep(self.model, state.options)
        # The forward may have been wrapped and patched again.
        self.model.__dict__["_kloss_patch"] = None
        try:
            outputs = without_stand_ins(self.original(*given, **named))
        finally:
            self.model.__dict__["_kloss_patch"] = state
            step.end()
        if (reason := step.reason_for_logits()) is not None and not state.warned:
            state.warned = True
            warn(f"patch lets {type(self.model).__name__} make its logits, because {reason}")
        return outputs
