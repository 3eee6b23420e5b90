"""A stand-in for logits, which follows a model's code from its head to its cross-entropy.

It records scales, a cap, casts and any change of rows, and hands `F.cross_entropy` to kloss. Any
other use materializes the logits, by replaying the recorded steps, and so gives the right value.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import Linear, row_index
from .._losses import cross_entropy
from .._runtime.call import LEAST_SCALE, MOST_SCALE
from .._runtime.torch_private import inside_autograd_function, register_pytree_node

LOGIT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

Step = Callable[[Tensor], Tensor]


class Tape:
    """The steps that lead from one output of the head to each stand-in that stems from it."""

    def __init__(self, first: Callable[[], Tensor], options: dict[str, Any]) -> None:
        self.first = first
        self.options = options  # of the loss
        self.steps: list[tuple[int, Step]] = []
        self.values: list[Tensor] = []
        self.cause: str | None = None  # the use for which the logits were materialized
        self.gave_loss = False

    def value(self, index: int, cause: str) -> Tensor:
        """Replays all steps at once and in order, so that views and changes in place hold."""
        if not torch.compiler.is_compiling() and inside_autograd_function():
            raise RuntimeError(
                "kloss.patch: this model gives its logits to an autograd function of its own, "
                "which would get no gradient for them. Call kloss.unpatch(model)"
            )
        if self.cause is None:
            self.cause = cause
            with torch.enable_grad():
                self.values = [self.first()]
                for parent, step in self.steps:
                    self.values.append(step(self.values[parent]))
        return self.values[index]


@dataclasses.dataclass(eq=False, repr=False)
class Deferred:
    """`cap * tanh(scale * x)` or `scale * x`, for the first `columns` of x.

    x is `F.linear(rows, weight, bias)`, or without a weight `rows` itself. FSDP hangs its backward
    hooks on the tensors that it finds in a dataclass or, in older versions, in a pytree.
    """

    rows: Tensor
    weight: Tensor | None
    bias: Tensor | None
    tape: Tape
    columns: int
    dtype: torch.dtype
    product_dtype: torch.dtype
    index: int = 0
    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def of_layer(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]
    ) -> Deferred:
        device = hidden.device.type
        casts = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casts else weight.dtype

        def first() -> Tensor:
            parts = [part if part is None else part.to(dtype) for part in (weight, bias)]
            with torch.autocast(device, enabled=False):
                return F.linear(hidden.to(dtype), *parts)  # type: ignore[arg-type]

        return Deferred(hidden, weight, bias, Tape(first, options), len(weight), dtype, dtype)

    @staticmethod
    def of_stored(logits: Tensor) -> Deferred:
        tape = Tape(lambda: logits, {})
        return Deferred(logits, None, None, tape, logits.shape[-1], logits.dtype, logits.dtype)

    def materialized(self, cause: str) -> Tensor:
        return self.tape.value(self.index, cause)

    def _after(self, name: str, step: Step, **changes: Any) -> Any:
        """Records a step. Without `changes` it cannot be recorded, and runs on real logits."""
        if not changes or self.tape.cause is not None or not torch.is_grad_enabled():
            return step(self.materialized(name))
        self.tape.steps.append((self.index, step))
        fields = {field: getattr(self, field) for field in _FIELDS} | changes
        fields["index"] = len(self.tape.steps)
        return Deferred(**fields)

    def loss(self, labels: Tensor, **options: Any) -> Tensor:
        self.tape.gave_loss = True
        height = 1.0 if self.cap is None else self.cap
        options = {"vocab_size": self.columns} | self.tape.options | options
        options.update(scale=self.scale * height, softcap=self.cap)
        if self.weight is None:
            return cross_entropy(self.rows, labels, **options)
        device, dtype = self.rows.device.type, self.product_dtype
        same = self.rows.dtype == dtype and self.weight.dtype == dtype
        layer = Linear(self.rows, self.weight, self.bias)
        if dtype == torch.float32:
            with torch.autocast(device, enabled=False):
                return cross_entropy(layer, labels, **options)
        with torch.autocast(device, dtype, enabled=not same):
            return cross_entropy(layer, labels, **options)

    # What is known without the values.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.rows.shape[:-1], self.columns))

    @property
    def ndim(self) -> int:
        return self.rows.dim()

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        options.setdefault("dtype", self.dtype)
        return self.rows.new_zeros(*size, **options)

    # What is recorded.

    def _scaled(self, name: str, step: Step, factor: Any) -> Any:
        if not isinstance(factor, (int, float)):
            return self._after(name, step)
        scale = self.scale * factor if self.cap is None else self.scale
        cap = self.cap if self.cap is None else self.cap * factor
        if (
            not all(
                LEAST_SCALE <= each <= MOST_SCALE for each in (scale, cap or 1, scale * (cap or 1))
            )
            or cap == 0
        ):
            return self._after(name, step)
        return self._after(name, step, scale=scale, cap=cap)

    def __mul__(self, other: Any) -> Any:
        return self._scaled("a product", lambda x: x * _plain(other, "a product"), other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        factor = 1 / other if isinstance(other, (int, float)) and other != 0 else None
        return self._scaled("a quotient", lambda x: x / _plain(other, "a quotient"), factor)

    def tanh(self) -> Any:
        return self._after("a second tanh", torch.tanh, **({} if self.cap else {"cap": 1.0}))

    def contiguous(self) -> Any:
        return self._after("contiguous", lambda x: x.contiguous(), rows=self.rows)

    def to(self, *given: Any, **options: Any) -> Any:
        probe = self.rows.new_empty(0, dtype=self.dtype).to(*_plain(given, "to"), **options)
        follows = probe.device == self.device and probe.dtype in LOGIT_TYPES
        changes = {"dtype": probe.dtype} if follows else {}
        return self._after("to", lambda x: x.to(*_plain(given, "to"), **options), **changes)

    def _reshaped(self, name: str, step: Step, given: tuple[Any, ...]) -> Any:
        shape = tuple(given[0]) if isinstance(given[0], (tuple, list, torch.Size)) else given
        rows = math.prod(self.rows.shape[:-1])
        if shape[-1] == self.columns or (shape[-1] == -1 and math.prod(shape[:-1]) == rows):
            return self._after(name, step, rows=self.rows.reshape(*shape[:-1], self.rows.shape[-1]))
        return self._after(name, step)

    def view(self, *shape: Any) -> Any:
        return self._reshaped("view", lambda x: x.view(*shape), shape)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped("reshape", lambda x: x.reshape(*shape), shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        of_rows = end_dim % self.ndim < self.ndim - 1
        changes = {"rows": self.rows.flatten(start_dim, end_dim)} if of_rows else {}
        return self._after("flatten", lambda x: x.flatten(start_dim, end_dim), **changes)

    def __getitem__(self, index: Any) -> Any:
        return self._after("indexing", lambda x: x[index], **self._selection(index))

    def _selection(self, index: Any) -> dict[str, Any]:
        """Any choice of rows, with the first columns."""
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is ... or isinstance(item, (int, slice, Tensor)) for item in items):
            return {}
        if (rows := row_index(index, self.ndim)) is not None:
            return {"rows": self.rows[rows]}
        last = items[-1]
        if not isinstance(last, slice) or last.start not in (None, 0) or last.step not in (None, 1):
            return {}
        columns = len(range(self.columns)[: last.stop])
        return {"rows": self.rows[(*items[:-1], slice(None))], "columns": columns}

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        if self.ndim != 2 or target.is_floating_point() or (size_average, reduce) != (None, None):
            return None
        source = self if self.tape.cause is None else Deferred.of_stored(self.materialized(""))
        loss = source.loss(
            target,
            class_weights=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)

    # Everything else materializes the logits.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        options = options or {}
        if given and isinstance(given[0], Deferred):
            if function is torch.tanh and not options:
                return given[0].tanh()
            if function is F.cross_entropy:
                loss = given[0]._cross_entropy(*_plain(given[1:], "cross_entropy"), **options)
                if loss is not None:
                    return loss
        name = getattr(function, "__name__", "a function")
        return function(*_plain(given, name), **_plain(options, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.materialized(name), name)


_FIELDS = tuple(field.name for field in dataclasses.fields(Deferred))


def replaced(value: Any, replace: Callable[[Deferred], Any]) -> Any:
    """`value`, with each stand-in in its tuples, lists and dicts replaced."""
    if isinstance(value, Deferred):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(each, replace) for each in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*replaced(tuple(value), replace))
    if type(value) is dict:
        return {key: replaced(each, replace) for key, each in value.items()}
    return value


def _plain(value: Any, cause: str) -> Any:
    return replaced(value, lambda deferred: deferred.materialized(cause))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name)

    def method(*given: Any) -> Any:
        return function(*_plain(given[::-1] if reflected else given, name))

    return method


def _assignable(name: str) -> property:
    return property(
        lambda self: getattr(self.materialized(name), name),
        lambda self, value: setattr(self.materialized(name), name, _plain(value, name)),
    )


for _name in ("data", "requires_grad"):
    setattr(Deferred, _name, _assignable(_name))
# Python looks these up on the class, and so never asks `__getattr__`.
for _name in ("add", "sub", "pow", "matmul", "truediv"):
    setattr(Deferred, f"__r{_name}__", _operator(_name, reflected=True))
for _name in "add sub pow matmul iadd isub imul itruediv neg abs lt le gt ge eq ne setitem".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _operator(_name))

register_pytree_node(
    Deferred,
    lambda each: (
        [each.rows, each.weight, each.bias],
        [getattr(each, name) for name in _FIELDS[3:]],
    ),
    lambda tensors, rest: Deferred(*tensors, *rest),
)
