"""A patched head's forward: lazy logits within its model's call, and real ones elsewhere."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._linear import Linear, with_parts
from .._runtime.torch_private import (
    eager_unless_one_graph,
    inside_autograd_function,
    is_under_fsdp,
    traces_or_transforms,
)
from .bound_forward import BoundForward
from .deferred import LOGIT_TYPES, Deferred, Form
from .heads import UnknownHead, layer_of, runs_own_forward
from .lazy_logits import lazy
from .model_call import ModelCall, running
from .operations import OWN_CROSS_ENTROPY
from .tape import Tape
from .under_fsdp import outlive_fsdp


class HeadForward(BoundForward):
    only_passes_on = True  # outside its model's call

    def __reduce__(self) -> Any:
        from .patched_forward import PatchedForward

        return PatchedForward.of_head, (), self.__getstate__()

    def __call__(self, *given: Any, **named: Any) -> Any:
        call, head = running.call, self.module
        if call is not None and call.head is head:
            if len(given) != 1 or named:
                call.obstacle = "its head takes further arguments"
            elif not runs_own_forward(head, self):
                call.obstacle = "its head's forward has been replaced"
            else:
                logits = _logits(call, head, given[0])
                if logits is not None:
                    return logits
        return self.original(*given, **named)


def _slot(head: nn.Module) -> str:
    """The attribute to replace. accelerate's hooks, as of a device_map, call `_old_forward`."""
    return "_old_forward" if "_hf_hook" in head.__dict__ else "forward"


def install(head: nn.Module) -> None:
    """Does nothing if that has been done."""
    former = head.__dict__.get(_slot(head))
    if not isinstance(former, HeadForward):
        HeadForward(head, former).install(_slot(head))
    elif former.reference() is not head:  # a shallow copy of the head
        former.bound_to(head).install(_slot(head))


def uninstall(module: nn.Module) -> None:
    if isinstance(forward := module.__dict__.get(_slot(module)), HeadForward):
        forward.uninstall(_slot(module))
        if "_hf_hook" in module.__dict__:
            module.__dict__.setdefault("_old_forward", module.__class__.forward.__get__(module))


def _as_it_is_now(part: Tensor) -> Tensor:
    """An alias, which stays trained or frozen if the parameter is frozen or thawed later. FSDP's
    hooks go on it too, and would pile up on the parameter itself."""
    return part[...] if torch.is_grad_enabled() and part.requires_grad else part.detach()


def _obstacle(call: ModelCall, hidden: Tensor) -> str | None:
    if hidden.is_floating_point() and hidden.dtype not in LOGIT_TYPES:
        return f"it is {hidden.dtype}"
    if type(hidden) is not Tensor or hidden.is_meta or traces_or_transforms():
        return "it is being traced or transformed, or its hidden states are no plain tensor"
    if F.cross_entropy is not OWN_CROSS_ENTROPY:
        return "F.cross_entropy has been replaced"
    if not torch.compiler.is_compiling() and (
        inside_autograd_function() or call.is_in_checkpoint()
    ):
        return "it calls its head inside a checkpoint or an autograd function"
    return None


@eager_unless_one_graph
def _logits(call: ModelCall, head: nn.Module, hidden: Tensor) -> Tensor | None:
    """None if the head must run, with the reason in `call`."""
    if (obstacle := _obstacle(call, hidden)) is not None:
        call.obstacle = obstacle
        return None
    try:
        layer = Linear(*layer_of(hidden, head, within_its_call=True))
    except UnknownHead as error:
        call.obstacle = f"kloss cannot reproduce its head: {error.reason}"
        return None
    device, dtype = layer.hidden.device, layer.weight.dtype
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    elif layer.hidden.dtype != dtype:
        return None  # the head raises PyTorch's error
    if not torch.compiler.is_compiling() and layer.hidden.is_inference():
        # It has no version by which a later change would show.
        layer = replace(layer, hidden=layer.hidden.clone())
    tape = Tape(with_parts(layer, _as_it_is_now), dtype, call.settings)
    call.tapes.append(tape)
    if is_under_fsdp(head):
        outlive_fsdp(call.model, tape, is_end=False)
    return lazy(Deferred(tape, 0, Form(dtype, device)))
