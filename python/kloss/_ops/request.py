"""Gathers a public function's arguments as tensors and options, by the library's keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _core
from .._distributed.fsdp import expect_reduced_gradient
from .._linear import Linear
from .._runtime.arrays import broadcast, has_separate_rows
from .._runtime.call import (
    DIVERGENCES,
    DTYPES,
    NO_REDUCTION,
    REAL_OPTIONS,
    REDUCTIONS,
    ROW_SUMMARIES,
    TAILS,
    TENSOR_OPTION,
    TERMS,
    Options,
    Tensors,
    cast_dtype,
    is_dtensor,
    output_names,
    student_rows,
)
from .._runtime.errors import ArgumentError
from .._shards import Shard
from .._teachers import Probabilities, Teacher, TopK, Transform
from . import checks
from .autograd import evaluate

_DEFAULTS = {**_core.DEFAULTS, "softcap": math.inf, "teacher_softcap": math.inf}
_DEFAULT_TYPES = {key: float if key in REAL_OPTIONS else int for key in _DEFAULTS}
# The per-row outputs other than the terms, and the flag that asks for each.
EXTRAS = {"log_probs": "scores"} | {name: name for name in ROW_SUMMARIES}
TEACHER_TENSORS = (
    "teacher",
    "teacher_hidden",
    "teacher_weight",
    "teacher_bias",
    "teacher_log_probs",
)

# By the model's prefix: the refusal of a scale or cap that both its Linear and the call give.
_GIVEN_TWICE = {
    "": "kloss: the Linear has a scale or softcap of its own, so the call takes neither. To soften "
    "its logits, pass temperature",
    "teacher_": "kloss: the teacher's Linear has a scale or softcap of its own, so it takes "
    "neither from the call. Pass a teacher_transform that has at most a temperature",
}


def _transforms(scale: float, softcap: float | None) -> bool:
    return softcap is not None or checks.is_set(scale, 1)


class Request:
    """One call. The library checks all that is not particular to PyTorch."""

    def __init__(
        self,
        logits: Tensor | Linear,
        mask: Tensor | None,
        vocab_size: int | None,
        shard: Shard | None,
        skip_dropped_rows: bool | None,
        workspace_budget: int | None,
    ) -> None:
        self.tensors: Tensors = {}
        # The options as the caller gave them, which may be NumPy's numbers or tensors.
        self.given: Options = {"reduction": NO_REDUCTION}
        self.leading_shape: torch.Size | None = None
        # A Linear's own scale and cap, by its model's prefix.
        self.own_transforms: dict[str, tuple[float, float | None]] = {}
        self.add_source("", "logits", logits)
        if isinstance(logits, Linear):
            self.add_layer_options(logits)
        if mask is not None:
            self.tensors["mask"] = self.per_row("mask", mask).detach()
        if vocab_size is not None:
            self.given["vocab_size"] = vocab_size
        if shard is not None:
            self.add_shard(shard)
        if skip_dropped_rows is not None:
            self.given["skip_dropped_rows"] = 1 if skip_dropped_rows else 0
        if workspace_budget is not None:
            if not 0 <= workspace_budget < 1 << 64:
                raise ValueError(f"kloss: workspace_budget is {workspace_budget}; it counts bytes")
            self.given["workspace_budget"] = min(int(workspace_budget), 1 << 62)

    def set_flags(self, **flags: object) -> None:
        for key, is_set in flags.items():
            if is_set:
                self.given[key] = 1

    def expect_leading(self, name: str, shape: torch.Size) -> None:
        if self.leading_shape is None:
            self.leading_shape = shape
        # Beside a DTensor, a plain tensor may have this rank's rows alone.
        elif shape != self.leading_shape and not is_dtensor(student_rows(self.tensors)):
            raise ArgumentError(
                f"kloss: `{name}` has the leading shape {tuple(shape)}; it must have that of the "
                f"logits, {tuple(self.leading_shape)}"
            )

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Beside a DTensor, a plain tensor is broadcast later, once this rank's rows are known."""
        assert self.leading_shape is not None
        later = is_dtensor(student_rows(self.tensors)) and not is_dtensor(tensor)
        return tensor if later else broadcast(tensor, self.leading_shape)

    def per_row(self, name: str, value: object) -> Tensor:
        tensor = self.broadcast(checks.tensor(name, value))
        self.expect_leading(name, tensor.shape)
        return tensor

    def matrix(self, name: str, value: object) -> Tensor:
        tensor = checks.tensor(name, value)
        if tensor.dim() == 0:
            raise ArgumentError(f"kloss: `{name}` is a scalar; it needs at least one dimension")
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
            expect_reduced_gradient(source.weight)
        if source.bias is not None:
            self.tensors[prefix + "bias"] = checks.tensor(prefix + "bias", source.bias, rank=1)
        if source.round_logits:
            self.given[prefix + "round_logits"] = 1
        if _transforms(source.scale, source.softcap):
            self.own_transforms[prefix] = source.scale, source.softcap
        device = "cuda" if source.hidden.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            self.given["autocast"] = DTYPES.index(torch.get_autocast_dtype(device))

    def add_layer_options(self, layer: Linear) -> None:
        if layer.float32_sums:
            self.given["wide_weight_gradient"] = 1
        if layer.keep is not None:
            self.given["keep" if layer.keep else "recompute"] = 1
        if layer.weight_grad is None or not torch.is_grad_enabled():
            return
        buffer = checks.constant("weight_grad", checks.tensor("weight_grad", layer.weight_grad))
        weight = layer.weight
        if not weight.requires_grad:
            raise ValueError("kloss: weight_grad is given, but the weight requires no gradient")
        # The library would see the buffer only in backward, far from the mistake.
        dtype = cast_dtype(weight, self.given)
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

    def add_shard(self, shard: Shard) -> None:
        if "vocab_size" not in self.given:
            raise ValueError("kloss: a shard needs vocab_size, the size over all ranks")
        self.given.update(group_name=shard._group_name, shard_start=shard.start)
        self.set_flags(partial_hidden=shard.partial_hidden, check_calls=shard.check_calls)
        if not torch.compiler.is_compiling() and shard._identity is not None:
            self.given["shard_number"] = shard._identity.number

    def is_for_each_row(self, values: Tensor) -> bool:
        """A tensor of one element counts as a number, unless the call or rank may have one row."""
        if values.numel() != 1:
            return True
        student = student_rows(self.tensors)
        fits = values.shape == self.leading_shape or (
            is_dtensor(student) and values.dim() == student.dim() - 1
        )
        return values.dim() > 0 and fits and values.device == student.device

    def add_transform(
        self, scale: float, softcap: float | None, temperature: float | Tensor, prefix: str = ""
    ) -> None:
        if prefix in self.own_transforms:
            if _transforms(scale, softcap):
                raise ValueError(_GIVEN_TWICE[prefix])
            scale, softcap = self.own_transforms[prefix]
        self.given[prefix + "scale"] = scale
        if isinstance(temperature, Tensor) and self.is_for_each_row(temperature):
            key = prefix + "row_temperatures"
            self.tensors[key] = checks.constant(key, self.per_row(key, temperature))
        else:
            self.given[prefix + "temperature"] = temperature
        if softcap is not None:
            self.given[prefix + "softcap"] = softcap

    def transform(self, prefix: str = "") -> Transform:
        """What `add_transform` was given, with a Linear's own scale and cap."""
        given = self.given
        number: float = given.get(prefix + "temperature", 1.0)
        temperature = self.tensors.get(prefix + "row_temperatures", number)
        return Transform(
            given.get(prefix + "scale", 1.0), given.get(prefix + "softcap"), temperature
        )

    def add_reduction(
        self, kind: str, divisor: float | Tensor | None, row_weights: Tensor | None, inplace: bool
    ) -> None:
        self.given["reduction"] = checks.index("reduction", kind, REDUCTIONS)
        if isinstance(divisor, Tensor):
            self.tensors["divisor"] = checks.constant("divisor", divisor)
        elif divisor is not None:
            self.given["divisor"] = divisor
        if row_weights is not None:
            row_weights = self.per_row("row_weights", row_weights)
            self.tensors["row_weights"] = checks.constant("row_weights", row_weights)
        if inplace:
            if "logits" not in self.tensors:
                raise ValueError("kloss: inplace=True needs stored logits; a Linear has none")
            self.given["inplace"] = 1

    def add_labels(self, labels: Tensor, ignore_index: int) -> None:
        if checks.tensor("labels", labels).is_floating_point():
            dtype = str(labels.dtype).removeprefix("torch.")
            raise ArgumentError(
                f"kloss: `labels` is {dtype}; it must hold integers. For soft labels, use "
                "divergence(logits, Probabilities(values), 'cross_entropy')"
            )
        self.expect_leading("labels", labels.shape)
        self.tensors["labels"] = labels
        self.given["ignore_index"] = ignore_index

    def add_class_weights(self, weights: Tensor | None) -> None:
        if weights is not None:
            weights = checks.tensor("class_weights", weights, rank=1)
            self.tensors["class_weights"] = checks.constant("class_weights", weights)

    def add_ids(self, ids: Tensor, name: str = "ids") -> None:
        if checks.tensor(name, ids).shape == self.leading_shape:
            raise ArgumentError(
                f"kloss: `{name}` has one element for each row, and needs a last dimension for "
                f"each row's K ids. For one, pass `{name}`[..., None]"
            )
        self.tensors[name] = self.matrix(name, ids)

    def add_among(self, among: Tensor | None) -> None:
        """The candidates' logits are always saved for backward, so `keep` has no use."""
        if among is not None:
            self.add_ids(among, "among")
            self.given.pop("keep", None)

    def add_teacher(self, teacher: Teacher, kind: str | None, transform: Transform | None) -> None:
        """Comes after the student's `add_transform`, which a teacher's logits take by default."""
        self.given["divergence"] = 1 + checks.index("kind", kind, DIVERGENCES[1:])
        if isinstance(teacher, Linear) and (teacher.keep or teacher.weight_grad is not None):
            raise ValueError("kloss: keep and weight_grad are for the student, not the teacher")
        if isinstance(teacher, TopK):
            self.add_ids(teacher.ids)
            self.tensors["teacher_log_probs"] = self.matrix("teacher_log_probs", teacher.log_probs)
            self.given["tail"] = checks.index("tail", teacher.tail, TAILS)
            self.given["tail_floor"] = teacher.tail_floor
        elif isinstance(teacher, Probabilities):
            self.given["teacher_probabilities"] = 1
            self.add_source("teacher_", "teacher", teacher.values)
        else:
            self.add_source("teacher_", "teacher", teacher)
        if transform is None and isinstance(teacher, (Probabilities, TopK)):
            self.given["teacher_stated"] = 0
            return
        if transform is None:
            transform = self.transform()
            if "" in self.own_transforms:
                transform = Transform(temperature=transform.temperature)
        self.add_transform(transform.scale, transform.softcap, transform.temperature, "teacher_")

    def ask_for(self, rows: Sequence[str] = (), reduced: Sequence[str] = ()) -> None:
        """`rows` may also name EXTRAS."""
        for option, names in (("row_terms", rows), ("reduced_terms", reduced)):
            for name in names:
                if option == "row_terms" and name in EXTRAS:
                    self.given[EXTRAS[name]] = 1
                else:
                    bit = 1 << checks.index("a term", name, TERMS)
                    self.given[option] = self.given.get(option, 0) | bit

    def options(self) -> Options:
        """Those that differ from their defaults, as numbers. A traced one joins the tensors."""
        options = {}
        is_eager = not torch.compiler.is_compiling()
        for key, value in self.given.items():
            if is_eager and type(value) is _DEFAULT_TYPES.get(key) and value == _DEFAULTS[key]:
                continue
            is_number = type(value) is int or (type(value) is float and key in REAL_OPTIONS)
            if not is_number and key != "group_name":
                value = checks.number(key, value, key in REAL_OPTIONS)
                if isinstance(value, Tensor):
                    self.tensors[TENSOR_OPTION + key] = value
                    continue
            if key not in _DEFAULTS or not checks.surely_equal(value, _DEFAULTS[key]):
                options[key] = value
        return options

    def evaluate(self) -> Tensors:
        """The outputs by their keys."""
        options = self.options()
        return dict(zip(output_names(options), evaluate(self.tensors, options), strict=True))
