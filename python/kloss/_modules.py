"""The weight and bias that reproduce a module's forward."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ._call import has_placements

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


def _is_fsdps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _hooks(module: nn.Module) -> list[object]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def _has_global_hooks() -> bool:
    """PyTorch's own hooks, such as its FLOP counter's, change nothing and do not count."""
    hooks = [
        *all_modules._global_forward_pre_hooks.values(),
        *all_modules._global_forward_hooks.values(),
        *all_modules._global_backward_pre_hooks.values(),
        *all_modules._global_backward_hooks.values(),
    ]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def has_hooks(module: nn.Module) -> bool:
    return len(_hooks(module)) > 0


def _expect_no_layer_of_its_own(module: nn.Module, weight: Tensor) -> None:
    if type(weight).__torch_function__ is not nn.Parameter.__torch_function__:
        _refuse(module, f"its weight is a {type(weight).__name__}, which may redefine F.linear")


def layer_of(hidden: Tensor, module: nn.Module, within_its_call: bool = False) -> Layer:
    if not isinstance(module, nn.Module):
        raise TypeError(f"kloss.Linear.of takes a module, not a {type(module).__name__}")
    hooks = _hooks(module)
    if not all(_is_fsdps(hook) for hook in hooks):
        _refuse(module, "it has hooks, which would not run", _IF_ONLY_LAYOUT)
    if _has_global_hooks():
        _refuse(module, "hooks are set for all modules, and would not run", _IF_ONLY_LAYOUT)
    replaced = "forward" in module.__dict__ and not within_its_call
    if replaced or type(module).__call__ is not nn.Module.__call__:
        _refuse(module, "its forward has been replaced")
    forward = type(module).forward
    if forward is nn.Linear.forward:
        linear: Any = module
        weight, bias = linear.weight, linear.bias
        if type(weight) not in (Tensor, nn.Parameter) and not has_placements(weight):
            _expect_no_layer_of_its_own(module, weight)
        # FSDP's mixed precision casts as it gathers, and so does kloss for plain hidden states.
        gathered_later = has_placements(weight) and not (has_placements(hidden) or within_its_call)
        if (hooks or has_placements(weight)) and not gathered_later:
            weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        return hidden, weight, bias
    lora = sys.modules.get("peft.tuners.lora.layer")
    if lora is not None and forward is lora.Linear.forward and not hooks:
        return _lora(hidden, module)
    if type(module).__name__ == "ModulesToSaveWrapper" and forward.__module__.startswith("peft."):
        return layer_of(hidden, _saved_copy(module))
    _refuse(module, "its forward is neither nn.Linear's nor that of PEFT's LoRA or modules_to_save")


def _saved_copy(wrapper: Any) -> nn.Module:
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    trained = active and all(name in wrapper.modules_to_save for name in active)
    module: nn.Module = wrapper.modules_to_save[active[0]] if trained else wrapper.original_module
    return module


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
