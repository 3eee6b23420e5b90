"""DTensors: each rank calls the library on its own part, and the parts make DTensors again.

Each dimension of the mesh splits the rows, or the vocabulary, or nothing.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .._runtime.arrays import broadcast
from .._runtime.call import (
    MATRICES,
    VECTORS,
    Options,
    Tensors,
    has_dense_teacher,
    is_dtensor,
    is_per_row,
    output_names,
    student_rows,
    width_of,
)
from .._runtime.errors import ArgumentError
from .fsdp import Policy, policy_for

Evaluate = Callable[[Tensors, Options], list[Tensor]]

_HEAD = ("weight", "bias", "teacher_weight", "teacher_bias", "weight_grad")
_NO_WEIGHT_GRAD = (
    "kloss: weight_grad would not be reduced over the ranks. Leave it out, unless the hidden "
    "states are a replicated DTensor and the weight is split by vocabulary alone"
)


def _api() -> Any:
    """DTensor's module, or None until the program has imported it, which takes a second."""
    return sys.modules.get("torch.distributed.tensor")


def has_dtensor(tensors: Tensors) -> bool:
    return _api() is not None and any(map(is_dtensor, tensors.values()))


def evaluate_locally(tensors: Tensors, options: Options, evaluate: Evaluate) -> list[Tensor]:
    if is_dtensor(student_rows(tensors)):
        return Layout(tensors).evaluate(options, evaluate)
    if "weight_grad" in tensors and is_dtensor(tensors["weight"]):
        raise ValueError(_NO_WEIGHT_GRAD)
    return evaluate({name: _gathered(name, tensors, options) for name in tensors}, options)


def _from_part(part: Tensor, mesh: Any, placements: list[Any], shape: torch.Size) -> Any:
    """Given no shape, PyTorch would assume that all ranks' parts have the same size."""
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return _api().DTensor.from_local(
        part.contiguous(), mesh, placements, shape=shape, stride=stride
    )


class _Part(torch.autograd.Function):
    """This rank's part by `placements`. Its gradient is placed by `gradient`."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Any, placements: list[Any], gradient: list[Any], policy: Policy
    ) -> Any:
        ctx.set_materialize_grads(False)
        mesh = tensor.device_mesh
        ctx.layout, ctx.policy = (mesh, gradient, tensor.shape), policy
        ctx.device, ctx.dtype = tensor.device, tensor.dtype
        ctx.given = [
            _api().Replicate() if each.is_partial() else each for each in tensor.placements
        ]
        tensor = tensor.to(policy.gather_dtype or tensor.dtype)
        if tensor.is_cpu:  # as under FSDP's CPUOffloadPolicy
            tensor = tensor.to(mesh.device_type)
        return tensor.redistribute(placements=placements).to_local().detach()

    @staticmethod
    def backward(ctx: Any, *parts: Tensor | None) -> Any:
        if parts[0] is None:
            return None, None, None, None
        divisor, _, dtype = ctx.policy
        dtype = dtype or ctx.dtype
        # A sum in float16 could overflow where the mean does not.
        part = parts[0].to(torch.float32 if dtype == torch.float16 and divisor != 1 else dtype)
        whole = _from_part(part, *ctx.layout).redistribute(placements=ctx.given)
        whole = whole if divisor == 1 else whole / divisor
        return whole.to(ctx.device, ctx.dtype), None, None, None


def _gathered(name: str, tensors: dict[str, Any], options: Options) -> Any:
    """A whole head for plain hidden states, whose gradient is reduced over the ranks.

    FSDP's average is right for ranks with data of their own, and for those with the same.
    """
    tensor = tensors[name]
    if not is_dtensor(tensor):
        return tensor
    policy = policy_for(tensor) if tensor.requires_grad else Policy(1)
    if name in _HEAD and "autocast" not in options:
        hidden = tensors["teacher_hidden" if name.startswith("teacher_") else "hidden"]
        policy = policy._replace(gather_dtype=hidden.dtype)
    mesh = tensor.device_mesh
    whole, summed = [_api().Replicate()] * mesh.ndim, [_api().Partial()] * mesh.ndim
    return _Part.apply(tensor, whole, summed, policy)


def _split_dimension(placement: Any, rank: int) -> int | None:
    return placement.dim % rank if hasattr(placement, "dim") else None


class Layout:
    """The placements that a call's tensors are brought to."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self.tensors = tensors
        self.student = cast(Any, student_rows(tensors))
        self.mesh = self.student.device_mesh
        self.width = width_of(tensors)
        for name, tensor in self.tensors.items():
            if is_dtensor(tensor) and tensor.device_mesh != self.mesh and self.is_split(name):
                raise ArgumentError(
                    f"kloss: `{name}` is on {tensor.device_mesh}, but the rows are on "
                    f"{self.mesh}. Put them on one mesh, or call kloss within the forward of the "
                    "FSDP module that holds the head"
                )
        rank = self.student.dim()
        self.whole = _api().Replicate()
        # How the caller has split the rows, and how the library gets them.
        self.given_rows = [
            self.whole if _split_dimension(each, rank) in (None, rank - 1) else each
            for each in self.student.placements
        ]
        self.vocabulary = self.choose_vocabulary()
        self.rows = [
            self.whole if dim == self.vocabulary else each
            for dim, each in enumerate(self.given_rows)
        ]
        self.summed = [each if each == self.whole else _api().Partial() for each in self.rows]
        self.splits_rows = any(each != self.whole for each in self.rows)
        self.start = self.count = 0
        if self.vocabulary is not None:
            share = -(-self.width // self.mesh.size(self.vocabulary))
            self.start = min(self.mesh.get_local_rank(self.vocabulary) * share, self.width)
            self.count = min(share, self.width - self.start)

    @staticmethod
    def is_split(name: str) -> bool:
        return name in MATRICES or name in VECTORS or name in _HEAD

    def choose_vocabulary(self) -> int | None:
        """The dimension of the mesh that splits the vocabulary, if any.

        If that dimension splits the rows too, as under FSDP and sequence parallelism, the smaller
        of the hidden states and the weight is gathered.
        """
        source = self.tensors.get("weight", self.student)
        columns = 0 if "weight" in self.tensors else source.dim() - 1
        dims = [
            dim
            for dim, each in enumerate(source.placements if is_dtensor(source) else ())
            if _split_dimension(each, source.dim()) == columns and self.mesh.size(dim) > 1
        ]
        free = [dim for dim in dims if self.given_rows[dim] == self.whole]
        if free or not dims:
            return free[-1] if free else None
        dim = dims[-1]
        extent = self.student.shape[self.given_rows[dim].dim]
        others = self.mesh.size() // self.mesh.size(dim)
        rows = math.prod(self.student.shape[:-1])
        return dim if extent > 1 and rows < self.width * others else None

    def distributed(self, name: str, tensor: Tensor) -> Any:
        """A plain tensor is the whole, or else this rank's rows."""
        if is_dtensor(tensor):
            return tensor
        leading_shape = self.student.shape[:-1]
        shape = tensor.shape[:-1] if name in MATRICES else tensor.shape
        own = self.student.to_local().shape[:-1]
        if name in VECTORS and name != "labels" and shape != leading_shape:
            tensor = broadcast(tensor, own)
            tensor = tensor if tensor.shape == own else broadcast(tensor, leading_shape)
            shape = tensor.shape
        if name in _HEAD or shape == leading_shape:
            return _api().DTensor.from_local(tensor, self.mesh, [self.whole] * self.mesh.ndim)
        if shape != own:
            raise ArgumentError(
                f"kloss: `{name}` has the leading shape {tuple(shape)}; it must have that "
                f"of the logits, {tuple(leading_shape)}, or of this rank's part, {tuple(own)}"
            )
        return self.from_rows(tensor, self.given_rows)

    def from_rows(self, part: Tensor, placements: list[Any]) -> Any:
        leading_shape = self.student.shape[:-1]
        shape = leading_shape + part.shape[len(leading_shape) :]
        return _from_part(part, self.mesh, placements, shape)

    def local(self, name: str, tensor: Any) -> Any:
        if not self.is_split(name):
            return tensor.full_tensor() if is_dtensor(tensor) else tensor
        head = name in _HEAD
        if head and not is_dtensor(tensor) and self.vocabulary is None and not self.splits_rows:
            return tensor
        tensor = self.distributed(name, tensor)
        placements = [self.whole] * self.mesh.ndim if head else list(self.rows)
        gradient = list(self.summed if head else self.rows)
        columns = 0 if head else tensor.dim() - 1
        split = self.vocabulary is not None and (head or name in ("logits", "teacher"))
        # A teacher of another width is cut at other columns.
        alike = split and tensor.shape[columns] == self.width
        if self.vocabulary is not None and alike:
            placements[self.vocabulary] = gradient[self.vocabulary] = _api().Shard(columns)
        if name == "weight_grad" and (self.splits_rows or list(tensor.placements) != placements):
            raise ValueError(_NO_WEIGHT_GRAD)
        part = _Part.apply(tensor, placements, gradient, Policy(1))
        if split and not alike:
            return part.movedim(columns, 0)[self.start : self.start + self.count].movedim(
                0, columns
            )
        return part

    def shard_options(self, options: Options) -> Options:
        if self.vocabulary is None:
            return {}
        if "group_name" in options:
            raise ValueError("kloss: a DTensor that is split by vocabulary takes no shard")
        vocab_size = options.get("vocab_size", self.width)
        # The library would find a teacher of another width on some ranks only.
        dense = has_dense_teacher(self.tensors)
        teacher_width = width_of(self.tensors, "teacher_") if dense else vocab_size
        if teacher_width < vocab_size or (
            teacher_width > vocab_size and "vocab_size" not in options
        ):
            raise ArgumentError(
                f"kloss: `teacher` has {teacher_width} columns, and the vocabulary {vocab_size}. "
                "If the wider model's last columns are padding, set vocab_size"
            )
        return {
            "group_name": self.mesh.get_group(self.vocabulary).group_name,
            "shard_number": -self.width,  # which decides every rank's columns
            "shard_start": self.start,
            "vocab_size": vocab_size,
        }

    def peer_options(self) -> Options:
        """The library shares a mean's denominator, and any bad data, among these ranks."""
        if not self.splits_rows:
            return {}
        dims = [dim for dim in range(self.mesh.ndim) if self.mesh.size(dim) > 1]
        replicated = [dim for dim in dims if self.rows[dim] == self.whole]
        return {
            "peer_groups": [self.mesh.get_group(dim).group_name for dim in dims],
            "peer_replicas": math.prod(self.mesh.size(dim) for dim in replicated),
        }

    def whole_output(self, name: str, part: Tensor, options: Options) -> Any:
        if is_per_row(name, options):
            return self.from_rows(part, self.rows).redistribute(self.mesh, self.given_rows)
        replicated = [self.whole] * self.mesh.ndim
        # The library counts all peers' rows, but sums the terms of this rank's only.
        placements = replicated if name == "count" else self.summed
        whole = _api().DTensor.from_local(part, self.mesh, placements)
        return whole.redistribute(self.mesh, replicated)

    def evaluate(self, options: Options, evaluate: Evaluate) -> list[Tensor]:
        options = options | self.shard_options(options) | self.peer_options() | {"shared": 1}
        parts = {name: self.local(name, tensor) for name, tensor in self.tensors.items()}
        outputs = zip(output_names(options), evaluate(parts, options), strict=True)
        return [self.whole_output(name, part, options) for name, part in outputs]
