"""Makes a transformers model's logits lazy."""

from __future__ import annotations

import types
from typing import Any, TypeVar

from torch import nn

from .._ops import checks
from .._runtime.torch_private import (
    REPLICATE,
    pre_hooks_of,
)
from . import head_forward
from .patched_forward import PatchedForward
from .settings import SETTINGS

Model = TypeVar("Model", bound=nn.Module)

# accelerate keeps here the forward that its mixed precision wraps, and restores it in unwrapping.
_UNWRAPPED = "_original_forward"


def patch(
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> Model:
    """Makes a transformers language model train and evaluate without its logits, and returns it.

    `outputs.logits` is then a lazy Tensor. The model's loss, kloss's functions, F.cross_entropy,
    argmax, and log_softmax with gather never store it. Any other use materializes it. Generation is
    unchanged.

    Args:
        model: the model, which may be inside PEFT's, DDP's or the compiler's wrappers.
        label_smoothing, z_loss: as for `cross_entropy`. They apply to the model's own loss.
        skip_dropped_rows, workspace_budget: as for `cross_entropy`.
    """
    inner = _language_model(model)
    if workspace_budget is not None:
        workspace_budget = checks.number("workspace_budget", workspace_budget, False)
    options = {"skip_dropped_rows": skip_dropped_rows, "workspace_budget": workspace_budget}
    for name, value in (("label_smoothing", label_smoothing), ("z_loss", z_loss)):
        options[name] = checks.number(name, value, True)
    unpatch(inner)
    attributes = inner.__dict__
    attributes[SETTINGS] = types.SimpleNamespace(options=options, warned=False)
    if _UNWRAPPED in attributes:
        attributes[_UNWRAPPED] = PatchedForward(inner, attributes[_UNWRAPPED])
    forward = PatchedForward(inner, attributes.get("forward"))
    forward.install()
    forward.reach_head_and_loss()
    if isinstance(trunk := getattr(inner, "base_model", None), nn.Module):
        trunk.__dict__[SETTINGS] = attributes[SETTINGS]
        trunk.register_forward_pre_hook(PatchedForward.before_trunk)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if that was done, and returns the model."""
    inner = _language_model(model)
    attributes = inner.__dict__
    attributes.pop(REPLICATE, None)
    # If something has wrapped kloss's forward since, that stays, and only passes calls on.
    if isinstance(attributes.get("forward"), PatchedForward):
        attributes["forward"].uninstall()
    if isinstance(getattr(attributes.get("_loss_function"), "__self__", None), PatchedForward):
        del attributes["_loss_function"]
    for module in inner.modules():
        head_forward.uninstall(module)
        module.__dict__.pop(SETTINGS, None)
        hooks = pre_hooks_of(module)
        for key in [key for key, hook in hooks.items() if hook is PatchedForward.before_trunk]:
            del hooks[key]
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
