"""The weight and bias that reproduce a module's forward."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime.call import is_dtensor
from .._runtime.torch_private import global_hooks, hooks_of

Layer = tuple[Tensor, Tensor, Tensor | None]

# The fastest GEMMs need a hidden size that is a multiple of this.
_FEATURE_MULTIPLE = 8
_IF_ONLY_LAYOUT = "; or, if they only move data, pass kloss.Linear(hidden, module.weight)"


class UnknownHead(TypeError):
    reason = ""


def _refuse(module: object, reason: str, or_else: str = "") -> NoReturn:
    error = UnknownHead(
        f"kloss.Linear.of cannot reproduce this {type(module).__name__}: {reason}. Call the "
        f"module, and give kloss its logits{or_else}"
    )
    error.reason = reason
    raise error


def _all_from(package: str, hooks: list[object]) -> bool:
    return all(str(getattr(hook, "__module__", "")).startswith(package) for hook in hooks)


def runs_own_forward(module: nn.Module, forward: Any) -> bool:
    """Whether an instance's `forward`, or None for none, computes what its class's does."""
    if getattr(forward, "only_passes_on", False):  # as kloss.patch's does
        forward = forward.former
    return forward is None or (
        getattr(forward, "__self__", None) is module and forward.__func__ is type(module).forward
    )


def layer_of(hidden: Tensor, module: nn.Module, within_its_call: bool = False) -> Layer:
    """`within_its_call` says that the caller has replaced `forward`, and runs inside the hooks."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"kloss.Linear.of takes a module, not a {type(module).__name__}")
    hooks = hooks_of(module)
    if not _all_from("torch.distributed.fsdp", hooks):
        _refuse(module, "it has hooks, which would not run", _IF_ONLY_LAYOUT)
    # PyTorch's own hooks, such as those of its FLOP counter, change nothing.
    if not _all_from("torch.", global_hooks()):
        _refuse(module, "hooks are set for all modules, and would not run", _IF_ONLY_LAYOUT)
    replaced = not within_its_call and not runs_own_forward(module, module.__dict__.get("forward"))
    if replaced or type(module).__call__ is not nn.Module.__call__:
        _refuse(module, "its forward has been replaced")
    forward = type(module).forward
    if forward is nn.Linear.forward:
        linear: Any = module
        weight, bias = linear.weight, linear.bias
        kind = type(weight)
        is_subclass = kind not in (Tensor, nn.Parameter) and not is_dtensor(weight)
        if is_subclass and kind.__torch_function__ is not nn.Parameter.__torch_function__:
            _refuse(module, f"its weight is a {kind.__name__}, which may redefine F.linear")
        # FSDP's mixed precision casts as it gathers, and so does kloss for plain hidden states.
        gathered_later = is_dtensor(weight) and not (is_dtensor(hidden) or within_its_call)
        if (hooks or is_dtensor(weight)) and not gathered_later:
            weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        return hidden, weight, bias
    lora = sys.modules.get("peft.tuners.lora.layer")
    if lora is not None and forward is lora.Linear.forward and not hooks:
        return _lora(hidden, module)
    if _is_pefts(module, "ModulesToSaveWrapper"):
        return layer_of(hidden, saved_copy(module))
    if _is_pefts(module, "TrainableTokensWrapper"):
        return _trainable_tokens(hidden, module.token_adapter)
    if _is_pefts(module, "TrainableTokensLayer"):
        return _trainable_tokens(hidden, module)
    _refuse(
        module,
        "its forward is neither nn.Linear's nor that of PEFT's LoRA, modules_to_save or trainable "
        "tokens",
    )


def _is_pefts(module: Any, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("peft.")


def _trainable_tokens(hidden: Tensor, tokens: Any) -> Layer:
    """PEFT itself copies the weight at each call, to put the trained rows in."""
    _, weight, bias = layer_of(hidden, tokens.base_layer)
    if tokens.merged and tokens.disable_adapters:
        _refuse(tokens, "its adapters are merged and also disabled")
    if not (tokens.merged or tokens.disable_adapters):
        weight = tokens.get_merged_weights(tokens.active_adapters).to(weight.dtype)
    return hidden, weight, bias


def saved_copy(wrapper: Any) -> Any:
    """The module that PEFT's modules_to_save wrapper calls. Any other is returned as it is."""
    if not _is_pefts(wrapper, "ModulesToSaveWrapper"):
        return wrapper
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    trained = active and all(name in wrapper.modules_to_save for name in active)
    return wrapper.modules_to_save[active[0]] if trained else wrapper.original_module


def _lora(hidden: Tensor, lora: Any) -> Layer:
    """Each adapter's inner activations become further features, and its B further columns.

    Adding B A to a 16-bit weight would round a small update away, and could not drop out.
    """
    _, weight, bias = layer_of(hidden, lora.base_layer)
    if lora.merged and lora.disable_adapters:
        _refuse(lora, "its adapters are merged and also disabled")
    if lora.merged or lora.disable_adapters:
        return hidden, weight, bias
    features, columns = [hidden], [weight]
    for name in [name for name in lora.active_adapters if name in lora.lora_A]:
        if name in getattr(lora, "lora_variant", ()) or lora.use_dora.get(name):
            _refuse(lora, f"its adapter {name!r} is a variant of LoRA, such as DoRA")
        down, scaling = lora.lora_A[name], lora.scaling[name]
        inner = down(lora.lora_dropout[name](hidden.to(down.weight.dtype)))
        inner, up, up_bias = layer_of(inner, lora.lora_B[name])
        features.append((inner * scaling).to(hidden.dtype))
        columns.append(up.to(weight.dtype))
        if up_bias is not None:
            bias = (up_bias * scaling).float() + (0 if bias is None else bias)
    if len(features) == 1:
        return hidden, weight, bias
    padding = (0, -sum(part.shape[-1] for part in features) % _FEATURE_MULTIPLE)
    features[-1], columns[-1] = F.pad(features[-1], padding), F.pad(columns[-1], padding)
    return torch.cat(features, -1), torch.cat(columns, -1), bias
