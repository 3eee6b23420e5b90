"""Logits that have not been computed, and the operations that leave them so.

Each operation returns the logits that result, or NotImplemented if it needs their values.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._linear import Linear, parts_of, row_index
from .._runtime.call import LEAST_SCALE, MOST_SCALE
from .settings import warn_if_large
from .tape import Step, Tape, product

LOGIT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Form(NamedTuple):
    """How a tensor differs from the logits of its Linear."""

    dtype: torch.dtype
    device: torch.device
    is_normalized: bool = False  # by log_softmax
    has_columns_second: bool = False  # as F.cross_entropy takes them

    def of(self, layer: Linear, product_dtype: torch.dtype) -> Tensor:
        """The values, up to rounding."""
        values = product(layer, product_dtype).float() * layer.scale
        if layer.softcap is not None:
            values = layer.softcap * torch.tanh(values / layer.softcap)
        values = values.log_softmax(-1) if self.is_normalized else values
        values = values.transpose(1, 2) if self.has_columns_second else values
        return values.to(self.device, self.dtype)


def _copied(argument: Any) -> Any:
    """The caller may change an index or a bias before its step is replayed."""
    if isinstance(argument, tuple):
        return tuple([_copied(each) for each in argument])
    if isinstance(argument, list):
        return list(argument)
    if isinstance(argument, slice):
        return slice(*_copied((argument.start, argument.stop, argument.step)))
    return argument.clone() if isinstance(argument, Tensor) else argument


def _is_list_of_rows(item: Any) -> bool:
    return isinstance(item, list) and all(type(each) is int for each in item)


def _sequence(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes sizes one by one, or as one sequence."""
    return tuple(given[0]) if isinstance(given[0], (tuple, list, torch.Size)) else given


class Deferred:
    def __init__(self, tape: Tape, position: int, form: Form) -> None:
        self.tape, self.position, self.form = tape, position, form
        if tape.users is not None:
            tape.users[position] = self

    @property
    def layer(self) -> Linear:
        return self.tape.layers[self.position]

    @property
    def shape(self) -> torch.Size:
        shape = self.layer.shape
        return torch.Size((shape[0], shape[2], shape[1])) if self.form.has_columns_second else shape

    @property
    def requires_grad(self) -> bool:
        return any(each.requires_grad for each in parts_of(self.layer))

    def is_last(self, dim: Any) -> bool:
        return dim is not None and dim in (-1, self.layer.hidden.dim() - 1)

    def taken(self) -> Linear:
        """The Linear, for a fused use."""
        self.tape.expect_unchanged(may_wait=False)
        if torch.is_grad_enabled() and self.requires_grad:
            self.tape.gave_gradient = True
        return self.layer

    def materialized(self, use: str, keep: bool = True) -> Tensor:
        tape = self.tape
        values = tape.values
        if not values:
            values = tape.replayed()
            size = values[0].numel() * max([each.element_size() for each in values.values()])
            warn_if_large(tape.settings, size, use, self.form.is_normalized)
            if keep:
                tape.values = values
        return values[self.position]

    def _after(self, method: str, arguments: tuple[Any, ...], layer: Linear, **form: Any) -> Any:
        with_gradient = torch.is_grad_enabled()
        step = Step(self.position, method, _copied(arguments), with_gradient)
        position = self.tape.record(step, layer if with_gradient else layer.detach())
        return Deferred(self.tape, position, self.form._replace(**form))

    # Operations on the values.

    def _scaled(self, method: str, number: float, factor: float) -> Any:
        layer = self.layer
        scale, cap = layer.scale * factor, layer.softcap and layer.softcap * factor
        factors = (scale,) if cap is None else (scale, cap, scale / cap if cap else 0)
        if self.form.is_normalized or not all(LEAST_SCALE <= f <= MOST_SCALE for f in factors):
            return NotImplemented
        return self._after(method, (number,), replace(layer, scale=scale, softcap=cap))

    def mul(self, other: Any) -> Any:
        is_number = isinstance(other, (int, float))
        return self._scaled("mul", other, other) if is_number else NotImplemented

    def div(self, other: Any) -> Any:
        is_number = isinstance(other, (int, float)) and other != 0
        return self._scaled("div", other, 1 / other) if is_number else NotImplemented

    def tanh(self) -> Any:
        if self.form.is_normalized or self.layer.softcap is not None:
            return NotImplemented
        return self._after("tanh", (), replace(self.layer, softcap=1.0))

    def add(self, other: Any) -> Any:
        """A bias over the columns, which must come before any cap."""
        layer, form = self.layer, self.form
        if (
            not isinstance(other, Tensor)
            or not 1 <= other.dim() <= len(layer.shape)
            or other.shape != (*[1] * (other.dim() - 1), layer.shape[-1])
            or other.dtype not in LOGIT_TYPES
            or other.device != form.device
            or layer.softcap is not None
            or form.is_normalized
        ):
            return NotImplemented
        bias = other.flatten().to(layer.weight.device, torch.float32) / layer.scale
        bias = bias if layer.bias is None else bias + layer.bias
        # Autocast would round the bias too, so the other parts are cast here.
        hidden, weight = layer.hidden.to(self.tape.dtype), layer.weight.to(self.tape.dtype)
        layer = replace(layer, hidden=hidden, weight=weight, bias=bias)
        return self._after(
            "add", (other,), layer, dtype=torch.promote_types(form.dtype, other.dtype)
        )

    def sub(self, other: Any) -> Any:
        return (
            self.add(-other)
            if isinstance(other, Tensor) and other.is_floating_point()
            else NotImplemented
        )

    def log_softmax(self, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
        if not self.is_last(dim):
            return NotImplemented
        probe = torch.empty(0, dtype=self.form.dtype, device=self.form.device)
        dtype = probe.log_softmax(0, dtype=dtype).dtype  # autocast may choose it
        if dtype not in LOGIT_TYPES:
            return NotImplemented
        return self._after("log_softmax", (-1, dtype), self.layer, dtype=dtype, is_normalized=True)

    # Operations on the type, the device and the gradient.

    def to(self, *given: Any, copy: bool = False, **options: Any) -> Any:
        """A model's own move to another device is recorded. A caller's is meant to free memory."""
        form = self.form
        probe = torch.empty(0, dtype=form.dtype, device=form.device).to(*given, **options)
        moves_out = probe.device != form.device and self.tape.call_has_ended
        copies = copy or "memory_format" in options or sum(each is True for each in given) > 1
        if copies or moves_out or probe.dtype not in LOGIT_TYPES or probe.is_meta:
            return NotImplemented
        if (probe.device, probe.dtype) == (form.device, form.dtype):
            return self
        arguments = (probe.device, probe.dtype)
        return self._after("to", arguments, self.layer, device=probe.device, dtype=probe.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    def half(self) -> Any:
        return self.to(torch.float16)

    def contiguous(self) -> Any:
        return self._after("contiguous", (), self.layer)

    def detach(self) -> Any:
        return self._after("detach", (), self.layer.detach())

    # Operations on the rows.

    def _on_rows(self, method: str, arguments: tuple[Any, ...], hidden: Tensor) -> Any:
        return self._after(method, arguments, replace(self.layer, hidden=hidden))

    def _reshaped(self, method: str, given: tuple[Any, ...]) -> Any:
        shape = _sequence(given)
        *rows, columns = self.layer.shape
        if not shape or not (
            shape[-1] == columns or (shape[-1] == -1 and math.prod(shape[:-1]) == math.prod(rows))
        ):
            return NotImplemented
        hidden = self.layer.hidden
        return self._on_rows(method, (shape,), hidden.reshape(*shape[:-1], hidden.shape[-1]))

    def view(self, *shape: Any) -> Any:
        return self._reshaped("view", shape)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped("reshape", shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if self.is_last(end_dim):
            return NotImplemented
        dims = (start_dim, end_dim)
        return self._on_rows("flatten", dims, self.layer.hidden.flatten(*dims))

    def along(self, method: str, dim: Any = None, *more: Any) -> Any:
        """A method, such as `narrow`, whose first argument is the dimension that it acts on."""
        if (
            not isinstance(dim, int)
            or self.is_last(dim)
            or self.layer.hidden.device != self.form.device
        ):
            return NotImplemented
        return self._on_rows(method, (dim, *more), getattr(self.layer.hidden, method)(dim, *more))

    def parts(self, method: str, sizes: Any, dim: int = 0) -> Any:
        """`chunk` or `split`."""
        if self.is_last(dim):
            return NotImplemented
        lengths = [each.shape[dim] for each in getattr(self.layer.hidden, method)(sizes, dim)]
        firsts = itertools.accumulate(lengths, initial=0)
        return tuple([self._narrowed(dim, *each) for each in zip(firsts, lengths, strict=False)])

    def _narrowed(self, *arguments: int) -> Any:
        return self._on_rows("narrow", arguments, self.layer.hidden.narrow(*arguments))

    def unbind(self, dim: int = 0) -> Any:
        if self.is_last(dim):
            return NotImplemented
        rows = enumerate(self.layer.hidden.unbind(dim))
        return tuple([self._on_rows("select", (dim, index), each) for index, each in rows])

    def permute(self, *given: Any) -> Any:
        rank = self.layer.hidden.dim()
        dims = tuple([each % rank for each in _sequence(given)])
        if dims == (0, 2, 1):
            return self.transpose(1, 2)
        if dims[-1] != rank - 1:
            return NotImplemented
        return self._on_rows("permute", dims, self.layer.hidden.permute(dims))

    def unsqueeze(self, dim: int) -> Any:
        if dim in (-1, self.layer.hidden.dim()):
            return NotImplemented
        return self._on_rows("unsqueeze", (dim,), self.layer.hidden.unsqueeze(dim))

    def transpose(self, dim0: int, dim1: int) -> Any:
        hidden, dims = self.layer.hidden, (dim0, dim1)
        if not (self.is_last(dim0) or self.is_last(dim1)):
            return self._on_rows("transpose", dims, hidden.transpose(*dims))
        if hidden.dim() != 3 or not (dim0 in (1, -2) or dim1 in (1, -2)):
            return NotImplemented
        return self._after("transpose", dims, self.layer, has_columns_second=True)

    def index(self, index: Any) -> Any:
        """Any choice of rows, with the first columns."""
        layer, items = self.layer, _copied(index if isinstance(index, tuple) else (index,))
        if not all(
            x is ... or x is None or isinstance(x, (int, slice, Tensor)) or _is_list_of_rows(x)
            for x in items
        ):
            return NotImplemented
        moved = layer.hidden.device != self.form.device
        if moved and any(isinstance(each, Tensor) for each in items):
            items = tuple(
                [x.to(layer.hidden.device) if isinstance(x, Tensor) else x for x in items]
            )
        if (rows := row_index(items, layer.hidden.dim())) is None:
            columns = items[-1]
            is_first = isinstance(columns, slice) and columns.start in (None, 0)
            if not is_first or columns.step not in (None, 1) or self.form.is_normalized:
                return NotImplemented
            rows = (*items[:-1], slice(None))
            bias = None if layer.bias is None else layer.bias[columns]
            layer = replace(layer, weight=layer.weight[columns], bias=bias)
        return self._after("__getitem__", (index,), replace(layer, hidden=layer.hidden[rows]))


def autocast_of(all_logits: list[Deferred]) -> Any:
    """The mode under which their Linears have their heads' type, which they share."""
    dtype, layers = all_logits[0].tape.dtype, [each.layer for each in all_logits]
    device = layers[0].hidden.device.type
    if all(each.hidden.dtype == dtype and each.weight.dtype == dtype for each in layers):
        return torch.autocast(device, enabled=False)
    return torch.autocast(device, dtype)
