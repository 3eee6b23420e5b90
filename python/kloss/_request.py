"""From a caller's arguments, of any leading shape, to flat tensors and settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks as checks
from ._arguments import Linear, Probabilities, Shard, Transform
from ._autograd import EagerLoss
from ._engine import has_separate_rows
from ._settings import (
    DIFFERENTIABLE,
    DIVERGENCES,
    DIVISOR_DTYPES,
    DTYPES,
    INPUTS,
    MASK_DTYPES,
    OPTIONS,
    REAL_OPTIONS,
    REDUCTIONS,
    TERMS,
    Settings,
    Tensors,
    leading,
    output_names,
)
from ._traced import TracedLoss


class Request:
    """Gathers one call's arguments. The library checks all that is not particular to PyTorch."""

    def __init__(
        self,
        logits: Tensor | Linear,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
        shard: Shard | None = None,
        mask: Tensor | None = None,
        skip_dropped_rows: bool = False,
        workspace_budget: int | None = None,
        reduction: str = "mean",
        divisor: float | Tensor | None = None,
        row_weights: Tensor | None = None,
        inplace: bool = False,
    ) -> None:
        first = checks.tensor("logits", logits.hidden if isinstance(logits, Linear) else logits)
        self.shape = first.shape[:-1]
        self.tensors: Tensors = {}
        self.fields: dict[str, Any] = {"skip_dropped_rows": int(skip_dropped_rows)}
        self.shard = shard
        self.transform = Transform(scale, softcap, temperature)
        self.add_source("", "logits", logits)
        self.weight_grad: Tensor | None = None
        if isinstance(logits, Linear):
            self.add_layer_options(logits)
        self.add_transform("", self.transform)
        self.add_reduction(reduction, divisor)
        if vocab_size is not None:
            self.fields["vocab_size"] = vocab_size
        if shard is not None:
            self.add_shard(shard)
        if mask is not None:
            mask = self.per_row("mask", mask)
            self.tensors["mask"] = mask if mask.dtype in MASK_DTYPES else mask != 0
        if row_weights is not None:
            row_weights = self.per_row("row_weights", row_weights)
            self.tensors["row_weights"] = checks.constant("row_weights", row_weights).float()
        if workspace_budget is not None:
            if workspace_budget < 0:
                raise ValueError(f"kloss: workspace_budget is {workspace_budget}; it counts bytes")
            self.fields["workspace_budget"] = int(workspace_budget)
        if inplace:
            self.allow_overwriting(logits)

    def expect_leading(self, name: str, shape: Sequence[int]) -> None:
        if tuple(shape) != tuple(self.shape):
            raise ValueError(
                f"kloss: {name} has the leading shape {tuple(shape)}; it must have that of the "
                f"logits, {tuple(self.shape)}"
            )

    def per_row(self, name: str, value: object) -> Tensor:
        tensor = checks.tensor(name, value)
        self.expect_leading(name, tensor.shape)
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)

    def matrix(self, name: str, value: object) -> Tensor:
        tensor = checks.tensor(name, value)
        if tensor.dim() == 0:
            raise ValueError(f"kloss: {name} is a scalar; it needs at least one dimension")
        self.expect_leading(name, tensor.shape[:-1])
        if tensor.dim() == 2:
            return tensor
        return tensor.reshape(math.prod(self.shape), tensor.shape[-1])

    def add_source(self, prefix: str, name: str, source: Tensor | Linear) -> None:
        if not isinstance(source, Linear):
            self.tensors[name] = self.matrix(name, source)
            return
        weight = checks.tensor(name + ".weight", source.weight)
        if weight.dim() != 2:
            raise ValueError(f"kloss: {name}.weight has rank {weight.dim()}; it must have rank 2")
        self.tensors[prefix + "hidden"] = self.matrix(name + ".hidden", source.hidden)
        self.tensors[prefix + "weight"] = weight
        if source.bias is not None:
            self.tensors[prefix + "bias"] = checks.tensor(name + ".bias", source.bias)
        self.fields[prefix + "round_logits"] = int(source.round_logits)
        if weight.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(weight.device.type):
            self.fields["autocast"] = DTYPES.index(torch.get_autocast_dtype(weight.device.type))

    def add_layer_options(self, layer: Linear) -> None:
        self.fields["keep"] = int(layer.keep)
        if layer.weight_grad is None or not torch.is_grad_enabled():
            return
        buffer = checks.constant("weight_grad", checks.tensor("weight_grad", layer.weight_grad))
        weight = layer.weight
        if not weight.requires_grad:
            raise ValueError("kloss: weight_grad is given, but the weight requires no gradient")
        # Here, so that a mistake does not wait for backward to show.
        dtype = DTYPES[self.fields["autocast"]] if "autocast" in self.fields else weight.dtype
        if (
            buffer.shape != weight.shape
            or buffer.device != weight.device
            or buffer.dtype not in (torch.float32, dtype)
            or not has_separate_rows(buffer)
        ):
            raise ValueError(
                f"kloss: weight_grad is {buffer.dtype} of shape {tuple(buffer.shape)} and strides "
                f"{buffer.stride()} on {buffer.device}; it must be float32 or {dtype}, and "
                f"contiguous with the weight's shape {tuple(weight.shape)} on {weight.device}"
            )
        self.weight_grad = buffer
        self.fields["add_to.weight"] = 1

    def add_transform(self, prefix: str, transform: Transform) -> None:
        self.fields[prefix + "scale"] = transform.scale
        self.fields[prefix + "temperature"] = transform.temperature
        if transform.softcap is not None and transform.softcap != math.inf:
            self.fields[prefix + "softcap"] = transform.softcap

    def add_reduction(self, reduction: str, divisor: float | Tensor | None) -> None:
        self.fields["reduction"] = checks.index("reduction", reduction, REDUCTIONS)
        if divisor is None:
            return
        device = leading(self.tensors).device
        if isinstance(divisor, Tensor):
            divisor = checks.constant("divisor", divisor).to(device)
            self.tensors["divisor"] = (
                divisor if divisor.dtype in DIVISOR_DTYPES else divisor.float()
            )
        elif torch.compiler.is_compiling():
            # As a constant, each new value would be compiled anew.
            self.tensors["divisor"] = torch.ones((), dtype=torch.float64, device=device) * divisor
        else:
            self.fields["divisor"] = divisor

    def add_shard(self, shard: Shard) -> None:
        if "vocab_size" not in self.fields:
            raise ValueError("kloss: a shard needs vocab_size, the size over all ranks")
        self.fields.update(
            group_name=shard._group_name,
            shard_number=0 if torch.compiler.is_compiling() else shard._number,
            shard_start=shard.start,
            partial_hidden=int(shard.partial_hidden),
            check_calls=int(shard.check_calls),
        )

    def allow_overwriting(self, logits: Tensor | Linear) -> None:
        if isinstance(logits, Linear):
            raise ValueError("kloss: inplace=True needs stored logits; a Linear has none")
        if not torch.compiler.is_compiling() and not checks.can_overwrite(logits):
            raise ValueError(
                f"kloss: inplace=True cannot overwrite logits of shape {tuple(logits.shape)} and "
                f"strides {logits.stride()}; make them contiguous, or leave inplace out"
            )
        self.fields["inplace"] = 1

    def add_labels(
        self, labels: Tensor, ignore_index: int, class_weights: Tensor | None = None
    ) -> None:
        self.tensors["labels"] = self.per_row("labels", labels)
        self.fields["ignore_index"] = ignore_index
        self.add_class_weights(class_weights)

    def add_class_weights(self, weights: Tensor | None) -> None:
        if weights is not None:
            weights = checks.tensor("class_weights", weights)
            self.tensors["class_weights"] = checks.constant("class_weights", weights).float()

    def add_teacher(
        self,
        teacher: Tensor | Linear | Probabilities,
        kind: str | None,
        transform: Transform | None,
    ) -> None:
        self.fields["divergence"] = checks.index("kind", kind, DIVERGENCES)
        if isinstance(teacher, Linear) and (teacher.keep or teacher.weight_grad is not None):
            raise ValueError("kloss: keep and weight_grad are for the student, not the teacher")
        if isinstance(teacher, Probabilities):
            self.fields["teacher_probabilities"] = 1
            self.add_source("teacher_", "teacher", teacher.values)
            self.add_transform("teacher_", Transform() if transform is None else transform)
        else:
            self.add_source("teacher_", "teacher", teacher)
            self.add_transform("teacher_", self.transform if transform is None else transform)
        for name in INPUTS:
            if name.startswith("teacher") and name in self.tensors:
                self.tensors[name] = self.tensors[name].detach()

    def ask_for(self, rows: Sequence[str] = (), reduced: Sequence[str] = ()) -> None:
        for field, terms in (("row_terms", rows), ("reduced_terms", reduced)):
            self.fields[field] = 0
            for term in terms:
                self.fields[field] |= 1 << checks.index("a term", term, TERMS)

    def settings(self, **more: Any) -> Settings:
        fields = {
            name: value
            if name == "group_name"
            else checks.number(name, value, name in REAL_OPTIONS)
            for name, value in {**self.fields, **more}.items()
        }
        own = {name: value for name, value in fields.items() if name not in OPTIONS}
        return Settings({name: value for name, value in fields.items() if name not in own}, **own)

    def evaluate(self) -> Tensors:
        """The outputs by name, with the caller's leading shape."""
        gradients = 0
        for index, name in enumerate(DIFFERENTIABLE):
            if (
                torch.is_grad_enabled()
                and name in self.tensors
                and self.tensors[name].requires_grad
            ):
                gradients |= 1 << index
        settings = self.settings(gradients=gradients)
        inputs = [self.tensors.get(name) for name in INPUTS]
        if torch.compiler.is_compiling():
            values = TracedLoss.apply(settings, self.weight_grad, *inputs)
        else:
            values = EagerLoss.apply(settings, self.shard, self.weight_grad, *inputs)
        return {
            name: value.view(self.shape) if value.dim() == 1 and len(self.shape) != 1 else value
            for name, value in zip(output_names(settings), values, strict=True)
        }
