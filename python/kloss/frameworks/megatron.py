"""Megatron Core's GPT and hybrid models, with tensor and sequence parallelism."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_sequence_parallel_region
from torch import Tensor, nn

from kloss import Linear, cross_entropy

from ..compat._conventions import equal_shards, without_negatives
from ._seams import find, with_forward

__all__ = ["output_processor", "patch", "unpatch", "vocab_parallel_cross_entropy"]

Model = TypeVar("Model", bound=nn.Module)


def vocab_parallel_cross_entropy(
    logits: Tensor, labels: Tensor, tp_group: dist.ProcessGroup | None
) -> Tensor:
    """Each token's loss, from this rank's logits, which it may overwrite."""
    options = equal_shards(logits.shape[-1], tp_group)
    return cross_entropy(
        logits, without_negatives(labels), reduction="none", inplace=True, **options
    )


class _AddedToMainGrad(torch.autograd.Function):
    """Megatron's DDP waits for a gradient of each parameter, and is told not to add this one."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Tensor | None:
        weight = ctx.weight
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        # A tied embedding's own gradient is added to it.
        make = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
        return make(weight)


def _expect_plain(layer: Any, weight: Tensor) -> None:
    obstacles = {
        f"its head is a {type(layer).__name__}": type(layer) is not ColumnParallelLinear,
        "defer_embedding_wgrad_compute is set": layer.config.defer_embedding_wgrad_compute,
        "its head's weight is split further than by vocabulary": tuple(weight.shape)
        != (layer.output_size_per_partition, layer.input_size),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"kloss cannot fuse this model's head: {obstacle}. Use linear=False")


def _head_loss(
    layer: Any, tied: Tensor | None, labels: Tensor, keep: bool, hidden: Tensor
) -> Tensor:
    weight = layer.weight if tied is None else tied
    _expect_plain(layer, weight)
    if layer.sequence_parallel:
        hidden = gather_from_sequence_parallel_region(hidden, group=layer.tp_group)
    options = equal_shards(len(weight), layer.tp_group, partial_hidden=layer.sequence_parallel)
    if layer.config.use_mup:
        options["scale"] = layer.config.mup_output_mult
    buffer = None
    # Megatron's FSDP makes `main_grad` only in backward.
    fuses = layer.gradient_accumulation_fusion and not hasattr(weight, "__fsdp_param__")
    if fuses and hasattr(weight, "main_grad") and weight.requires_grad:
        buffer, weight = weight.main_grad, _AddedToMainGrad.apply(weight)
    head = Linear(hidden, weight, layer.bias, keep=keep, weight_grad=buffer)
    return cross_entropy(
        head, without_negatives(labels).transpose(0, 1), reduction="none", **options
    )


def output_processor(
    *,
    hidden_states: Tensor,
    output_layer: nn.Module,
    output_weight: Tensor | None,
    labels: Tensor,
    keep: bool = True,
    **_: Any,
) -> Tensor:
    """Each token's loss, as [batch, sequence], for a model's argument of this name."""
    with with_forward(output_layer, partial(_head_loss, output_layer, output_weight, labels, keep)):
        loss: Tensor = output_layer(hidden_states)
    return loss.transpose(0, 1).contiguous()


def _add_processor(keep: bool, model: nn.Module, given: Any, named: dict[str, Any]) -> Any:
    bound = inspect.signature(model.forward).bind(*given, **named).arguments
    if bound.get("labels") is None or bound.get("output_processor") is not None:
        return None
    return given, named | {"output_processor": partial(output_processor, keep=keep)}


def _language_models(model: nn.Module) -> list[Any]:
    found = [each for each in model.modules() if isinstance(each, LanguageModule)]
    if not found:
        raise TypeError(f"kloss: this {type(model).__name__} holds no Megatron language model")
    return found


def patch(model: Model, *, linear: bool = True, keep: bool = True) -> Model:
    """Gives the model kloss's cross-entropy and, if `linear`, fuses its head into that.

    `keep` is that of `kloss.Linear`. It holds less than Megatron's own logits and softmax do.
    """
    models = _language_models(model)
    for each in models:
        kind = f"{type(each).__module__}:{type(each).__qualname__}"
        seam = ["self", "labels", "logits", "return_argmax"]
        find("megatron.core", f"{kind}.compute_language_model_loss", seam)
        if linear:
            find("megatron.core", f"{kind}.forward", ["labels", "output_processor"], exactly=False)
    for each in _language_models(unpatch(model)):
        add = partial(_add_processor, keep)
        hook = each.register_forward_pre_hook(add, with_kwargs=True) if linear else None
        each._kloss_patch = (each.vocab_parallel_cross_entropy, hook)
        # The former may be a module, which nn.Module would not let a function replace.
        del each.vocab_parallel_cross_entropy
        each.vocab_parallel_cross_entropy = vocab_parallel_cross_entropy
    return model


def unpatch(model: Model) -> Model:
    for each in _language_models(model):
        if "_kloss_patch" in vars(each):
            each.vocab_parallel_cross_entropy, hook = vars(each).pop("_kloss_patch")
            if hook is not None:
                hook.remove()
    return model
