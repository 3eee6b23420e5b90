"""From a caller's arguments to tensors and options by name."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _checks as checks
from ._arguments import Linear, Probabilities, Teacher, TopK, Transform
from ._arrays import broadcast, has_separate_rows
from ._autograd import evaluate
from ._call import (
    DIVERGENCES,
    DTYPES,
    HELD_OPTION,
    REAL_OPTIONS,
    REDUCTIONS,
    TAILS,
    TERMS,
    Options,
    Tensors,
    cast_dtype,
    has_placements,
    leading,
    output_names,
)
from ._fsdp import expect_reduced_gradient
from ._messages import name_of
from ._shard import Shard

# An option with its default value is left out of the call. So a flag is set if it is there.
_DEFAULTS = {
    **dict.fromkeys(("scale", "temperature", "teacher_scale", "teacher_temperature"), 1),
    **dict.fromkeys(("label_weight", "divergence_weight"), 1),
    **dict.fromkeys(("label_smoothing", "z_weight", "log_sum_exp_weight"), 0),
    **dict.fromkeys(("log_prob_weight", "entropy_weight", "wide_weight_gradient"), 0),
    **dict.fromkeys(("argmax", "row_count", "row_terms", "reduced_terms", "check_calls"), 0),
    **dict.fromkeys(("softcap", "teacher_softcap"), math.inf),
    "ignore_index": -100,
    "tail_floor": TopK.tail_floor,
}


class Request:
    """Gathers one call's arguments. The library checks all that is not particular to PyTorch."""

    def __init__(
        self,
        logits: Tensor | Linear,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        vocab_size: int | None = None,
        shard: Shard | None = None,
        mask: Tensor | None = None,
        skip_dropped_rows: bool = False,
        workspace_budget: int | None = None,
        reduction: str = "mean",
        divisor: float | Tensor | None = None,
        row_weights: Tensor | None = None,
        inplace: bool = False,
        **unknown: object,
    ) -> None:
        for name in unknown:
            checks.refuse_option(name)
        self.tensors: Tensors = {}
        self.fields: Options = {"reduction": checks.index("reduction", reduction, REDUCTIONS)}
        self.shape: torch.Size | None = None  # the leading one
        self.transform = (scale, softcap, temperature)
        self.add_source("", "logits", logits)
        if isinstance(logits, Linear):
            self.add_layer_options(logits)
        self.add_transform("", scale, softcap, temperature)
        if isinstance(divisor, Tensor):
            self.tensors["divisor"] = checks.constant("divisor", divisor)
        elif divisor is not None:
            self.fields["divisor"] = divisor
        if vocab_size is not None:
            self.fields["vocab_size"] = vocab_size
        if shard is not None:
            self.add_shard(shard)
        if mask is not None:
            self.tensors["mask"] = self.per_row("mask", mask).detach()
        if row_weights is not None:
            row_weights = self.per_row("row_weights", row_weights)
            self.tensors["row_weights"] = checks.constant("row_weights", row_weights)
        if skip_dropped_rows:
            self.fields["skip_dropped_rows"] = 1
        if workspace_budget is not None:
            if not 0 <= workspace_budget < 1 << 64:
                raise ValueError(f"kloss: workspace_budget is {workspace_budget}; it counts bytes")
            self.fields["workspace_budget"] = min(int(workspace_budget), 1 << 62)
        if inplace and isinstance(logits, Linear):
            raise ValueError("kloss: inplace=True needs stored logits; a Linear has none")
        if inplace:
            self.fields["inplace"] = 1

    def expect_leading(self, name: str, shape: torch.Size) -> None:
        if self.shape is None:
            self.shape = shape
        # Beside a DTensor, a plain tensor may have this rank's rows alone.
        elif shape != self.shape and not has_placements(leading(self.tensors)):
            raise ValueError(
                f"kloss: {name_of(name)} has the leading shape {tuple(shape)}; it must have "
                f"that of the logits, {tuple(self.shape)}"
            )

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Beside a DTensor, a plain tensor waits until this rank's rows are known."""
        assert self.shape is not None
        waits = has_placements(leading(self.tensors)) and not has_placements(tensor)
        return tensor if waits else broadcast(tensor, self.shape)

    def per_row(self, name: str, value: object) -> Tensor:
        tensor = self.broadcast(checks.tensor(name, value))
        self.expect_leading(name, tensor.shape)
        return tensor

    def matrix(self, name: str, value: object) -> Tensor:
        tensor = checks.tensor(name, value)
        if tensor.dim() == 0:
            raise ValueError(f"kloss: {name_of(name)} is a scalar; it needs at least one dimension")
        self.expect_leading(name, tensor.shape[:-1])
        checks.within_limits(name, tensor)
        return tensor

    def add_source(self, prefix: str, name: str, source: Tensor | Linear) -> None:
        if not isinstance(source, Linear):
            self.tensors[name] = self.matrix(name, source)
            return
        hidden, weight = prefix + "hidden", prefix + "weight"
        self.tensors[hidden] = self.matrix(hidden, source.hidden)
        self.tensors[weight] = checks.tensor(weight, source.weight, rank=2)
        checks.within_limits(weight, source.weight)
        if not prefix and not torch.compiler.is_compiling() and source.weight.grad_fn is not None:
            expect_reduced_gradient("Linear.weight", source.weight)
        if source.bias is not None:
            self.tensors[prefix + "bias"] = checks.tensor(prefix + "bias", source.bias, rank=1)
        if source.round_logits:
            self.fields[prefix + "round_logits"] = 1
        device = "cuda" if source.hidden.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            self.fields["autocast"] = DTYPES.index(torch.get_autocast_dtype(device))

    def add_layer_options(self, layer: Linear) -> None:
        if layer.keep:
            self.fields["keep"] = 1
        if layer.weight_grad is None or not torch.is_grad_enabled():
            return
        buffer = checks.constant("weight_grad", checks.tensor("weight_grad", layer.weight_grad))
        weight = layer.weight
        if not weight.requires_grad:
            raise ValueError("kloss: weight_grad is given, but the weight requires no gradient")
        # Here, so that a mistake does not wait for backward to show.
        dtype = cast_dtype(weight, self.fields)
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
        self.tensors["weight_grad"] = buffer

    def is_for_each_row(self, values: Tensor) -> bool:
        """A tensor of one element is a number, unless it may be that of a rank's only row."""
        if values.numel() != 1:
            return True
        first = leading(self.tensors)
        fits = values.shape == self.shape or (
            has_placements(first) and values.dim() == first.dim() - 1
        )
        return values.dim() > 0 and fits and values.device == first.device

    def add_transform(
        self, prefix: str, scale: float, softcap: float | None, temperature: float | Tensor
    ) -> None:
        self.fields[prefix + "scale"] = scale
        if isinstance(temperature, Tensor) and self.is_for_each_row(temperature):
            key = prefix + "row_temperatures"
            self.tensors[key] = checks.constant(name_of(key), self.per_row(key, temperature))
        else:
            self.fields[prefix + "temperature"] = temperature
        if softcap is not None:
            self.fields[prefix + "softcap"] = softcap

    def add_shard(self, shard: Shard) -> None:
        if "vocab_size" not in self.fields:
            raise ValueError("kloss: a shard needs vocab_size, the size over all ranks")
        self.fields.update(
            group_name=shard._group_name,
            shard_start=shard.start,
            partial_hidden=int(shard.partial_hidden),
            check_calls=int(shard.check_calls),
        )
        if not torch.compiler.is_compiling() and shard._identity is not None:
            self.fields["shard_number"] = shard._identity.number

    def add_labels(
        self, labels: Tensor, ignore_index: int, class_weights: Tensor | None = None
    ) -> None:
        if checks.tensor("labels", labels).is_floating_point():
            dtype = str(labels.dtype).removeprefix("torch.")
            raise ValueError(
                f"kloss: labels is {dtype}; it must hold integers. For soft labels, use "
                "divergence(logits, Probabilities(values), 'cross_entropy')"
            )
        self.expect_leading("labels", labels.shape)
        self.tensors["labels"] = labels
        self.fields["ignore_index"] = ignore_index
        self.add_class_weights(class_weights)

    def add_class_weights(self, weights: Tensor | None) -> None:
        if weights is not None:
            weights = checks.tensor("class_weights", weights, rank=1)
            self.tensors["class_weights"] = checks.constant("class_weights", weights)

    def add_ids(self, ids: Tensor) -> None:
        if checks.tensor("ids", ids).shape == self.shape:
            raise ValueError(
                "kloss: ids has one element for each row, and needs a last dimension for each "
                "row's K ids. For one, pass ids[..., None]"
            )
        self.tensors["ids"] = self.matrix("ids", ids)

    def add_teacher(self, teacher: Teacher, kind: str | None, transform: Transform | None) -> None:
        """The teacher gets no gradient from this call."""
        self.fields["divergence"] = 1 + checks.index("kind", kind, DIVERGENCES[1:])
        if isinstance(teacher, Linear) and (teacher.keep or teacher.weight_grad is not None):
            raise ValueError("kloss: keep and weight_grad are for the student, not the teacher")
        if isinstance(teacher, TopK):
            self.add_ids(teacher.ids)
            self.tensors["teacher_log_probs"] = self.matrix("teacher_log_probs", teacher.log_probs)
            self.fields["tail"] = checks.index("TopK.tail", teacher.tail, TAILS)
            self.fields["tail_floor"] = teacher.tail_floor
        elif isinstance(teacher, Probabilities):
            self.fields["teacher_probabilities"] = 1
            self.add_source("teacher_", "teacher", teacher.values)
        else:
            self.add_source("teacher_", "teacher", teacher)
        if transform is not None:
            self.add_transform(
                "teacher_", transform.scale, transform.softcap, transform.temperature
            )
        elif isinstance(teacher, (Probabilities, TopK)):
            self.fields["teacher_stated"] = 0
        else:
            self.add_transform("teacher_", *self.transform)
        for name in (
            "teacher",
            "teacher_hidden",
            "teacher_weight",
            "teacher_bias",
            "teacher_log_probs",
        ):
            if name in self.tensors and self.tensors[name].requires_grad:
                self.tensors[name] = self.tensors[name].detach()

    def ask_for(self, rows: Sequence[str] = (), reduced: Sequence[str] = ()) -> None:
        for field, terms in (("row_terms", rows), ("reduced_terms", reduced)):
            self.fields[field] = 0
            for term in terms:
                self.fields[field] |= 1 << checks.index("a term", term, TERMS)

    def asks_for_rows_of(self, term: str) -> bool:
        return bool(self.fields.get("row_terms", 0) >> TERMS.index(term) & 1)

    def options(self) -> Options:
        """The fields as plain numbers. One that is traced in a tensor joins the tensors."""
        options = {}
        for key, value in self.fields.items():
            usual = type(value) is int or (type(value) is float and key in REAL_OPTIONS)
            if not usual and key != "group_name":
                value = checks.number(key, value, key in REAL_OPTIONS)
                if isinstance(value, Tensor):
                    self.tensors[HELD_OPTION + key] = value
                    continue
            if key not in _DEFAULTS or not checks.surely_equal(value, _DEFAULTS[key]):
                options[key] = value
        return options

    def evaluate(self) -> Tensors:
        """The outputs by name."""
        options = self.options()
        return dict(zip(output_names(options), evaluate(self.tensors, options), strict=True))
