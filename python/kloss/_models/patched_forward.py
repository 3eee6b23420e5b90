"""A patched model's forward, within which its head returns lazy logits."""

from __future__ import annotations

import copy
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private import (
    eager_unless_one_graph,
    is_replica,
    is_under_fsdp,
    traces_one_graph,
    traces_or_transforms,
)
from . import head_forward, under_trl
from .bound_forward import BoundForward
from .heads import saved_copy
from .lazy_logits import replaced
from .model_call import ModelCall, running
from .settings import SETTINGS, loss_terms, warn_once
from .stock_loss import stock_loss
from .under_fsdp import outlive_fsdp


def _is_generating(named: dict[str, Any]) -> bool:
    """A step of generation has no gradient, and is given a cache or asks for one row."""
    rows = named.get("logits_to_keep")
    has_cache = any(hasattr(type(each), "get_seq_length") for each in named.values())
    return not torch.is_grad_enabled() and (has_cache or (type(rows) is int and rows == 1))


class PatchedForward(BoundForward):
    """A patched model's `forward`. Only `patch` makes one.

    Hooks would not do, since PEFT calls `forward` directly.
    """

    def __init__(self, model: Any, former: Any) -> None:
        super().__init__(model, former)
        self.labels_place = self._find_labels()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.labels_place = self._find_labels()
        # Pickle stores accelerate's wrapper as `getattr(model, "forward")`, and runs that after
        # this. The model then has this forward, and not its class's.
        self.module.__dict__.setdefault("forward", self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PatchedForward:
        """`__setstate__` would put `forward` first in the copy, and so too early in its pickle."""
        return PatchedForward(*copy.deepcopy((self.module, self.former), memo))

    def _find_labels(self) -> int:
        names = list(inspect.signature(type(self.module).forward).parameters)[1:]
        return names.index("labels") if "labels" in names else sys.maxsize

    @classmethod
    def of_head(cls) -> Any:
        """The public name by which a pickle makes a head's forward."""
        return object.__new__(head_forward.HeadForward)

    @property
    def __signature__(self) -> inspect.Signature:
        """Not stored, since annotations need not be fit for pickling."""
        own = types.MethodType(type(self.module).forward, self.module)
        return inspect.signature(own if self.former is None else self.former)

    @property
    def __code__(self) -> Any:
        """torch.export reads this."""
        return type(self.module).forward.__code__

    @property
    def __wrapped__(self) -> Any:
        if self.former is None:
            raise AttributeError("__wrapped__")
        return self.former

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it again, so that a copy of the model runs itself."""

        def forward(model: Any, *given: Any, **named: Any) -> Any:
            return (self if model is self.reference() else self.bound_to(model))(*given, **named)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.Signature([first, *self.__signature__.parameters.values()])
        vars(forward).update(__signature__=signature, stands_for_patch=True)
        return forward

    def __eq__(self, other: object) -> bool:
        """accelerate unwraps a forward until it equals the one that was kept, and restores that."""
        if other is self or hasattr(other, "stands_for_patch"):
            return True
        return other is not None and other in (self.former, type(self.module).forward)

    __hash__ = BoundForward.__hash__

    def reach_head_and_loss(self) -> Any:
        """Returns the head. Each call checks this, since PEFT or a resize may replace the head."""
        model = self.module
        if "_loss_function" not in model.__dict__:
            model.__dict__["_loss_function"] = self.loss_function
        head = saved_copy(model.get_output_embeddings())
        if isinstance(head, nn.Module):
            head_forward.install(head)
        return head

    def loss_function(self, *given: Any, **named: Any) -> Any:
        return stock_loss(self.module, *given, **named)

    @staticmethod
    def before_trunk(trunk: nn.Module, _: Any) -> None:
        """TRL's trainers call the trunk themselves, and never this forward."""
        if running.call is None:
            under_trl.take_over(trunk)

    def __call__(self, *given: Any, **named: Any) -> Any:
        model = self.module
        labels = given[self.labels_place] if len(given) > self.labels_place else named.get("labels")
        labels = [each for each in (labels, named.get("shift_labels")) if isinstance(each, Tensor)]
        settings = model.__dict__.get(SETTINGS)
        trains = model.training and torch.is_grad_enabled() and bool(labels)
        in_one_graph = traces_one_graph()
        is_traced = in_one_graph or traces_or_transforms()
        if (
            settings is None
            or named.get("fused_lm_head")  # TRL's forward is inside this one
            or (not labels and _is_generating(named))
            or (is_traced and not trains and not (labels and loss_terms(settings)))
        ):
            return self.original(*given, **named)
        outer = running.call
        if outer is not None and outer.model is model:
            outer.is_handed_on, outer = True, None  # the forward was wrapped and patched again
        call = _start(model, self.reach_head_and_loss(), settings, labels)
        try:
            running.call = call
            outputs = self.original(*given, **named)
        finally:
            running.call = outer
        if not call.is_handed_on:
            _finish(call)
        # A graph's output would be real logits, and so would what nn.DataParallel gathers.
        drops_logits = trains and (in_one_graph or is_replica(model))
        return _without_logits(outputs) if drops_logits else outputs


PatchedForward.before_trunk.__module__ = "kloss"  # so that a pickle names public paths only


@eager_unless_one_graph
def _start(*given: Any) -> ModelCall:
    return ModelCall(*given)


def _without_logits(outputs: Any) -> Any:
    if not isinstance(outputs, dict):
        return replaced(outputs, lambda _: None)
    for key, value in list(outputs.items()):
        outputs[key] = replaced(value, lambda _: None)
    return outputs


@eager_unless_one_graph
def _finish(call: ModelCall) -> None:
    name, terms = type(call.model).__name__, loss_terms(call.settings)
    for tape in call.tapes:
        if is_under_fsdp(call.head):
            outlive_fsdp(call.model, tape, is_end=True)
        tape.call_has_ended = True
    if terms and call.has_labels and not call.took_loss:
        raise ValueError(
            f"kloss.patch cannot add {' or '.join(terms)} to the loss of {name}, which does not "
            "come from F.cross_entropy on its head's logits. Call kloss.cross_entropy on its logits"
        )
    if not call.tapes:
        warn_once(call.settings, f"patch lets {name} make its logits, because {call.obstacle}")
