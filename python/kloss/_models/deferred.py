"""Logits that have not been made, followed through a model's code to its cross-entropy.

Scales, a cap, casts and any change of rows are recorded. A step that cannot be recorded
materializes the logits, and so gives the right value.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import Linear, row_index
from .._losses import cross_entropy
from .._runtime.call import LEAST_SCALE, MOST_SCALE
from .tape import Step, Tape

LOGIT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclasses.dataclass(eq=False, repr=False)
class Deferred:
    """`cap * tanh(scale * x)` or `scale * x`, for the first `columns` of x.

    x is `F.linear(rows, weight, bias)`, or without a weight `rows` itself.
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

        tape = Tape(first, [hidden, weight] if bias is None else [hidden, weight, bias], options)
        return Deferred(hidden, weight, bias, tape, len(weight), dtype, dtype)

    @staticmethod
    def of_stored(logits: Tensor) -> Deferred:
        tape = Tape(lambda: logits, [logits], {})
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
        self.tape.expect_unchanged()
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

    def times(self, other: Any) -> Any:
        return self._scaled("a product", lambda x: x * other, other)

    def over(self, other: Any) -> Any:
        factor = 1 / other if isinstance(other, (int, float)) and other != 0 else None
        return self._scaled("a quotient", lambda x: x / other, factor)

    def tanh(self) -> Any:
        return self._after("a second tanh", torch.tanh, **({} if self.cap else {"cap": 1.0}))

    def contiguous(self) -> Any:
        return self._after("contiguous", lambda x: x.contiguous(), rows=self.rows)

    def to(self, *given: Any, **options: Any) -> Any:
        probe = self.rows.new_empty(0, dtype=self.dtype).to(*given, **options)
        follows = probe.device == self.rows.device and probe.dtype in LOGIT_TYPES
        changes = {"dtype": probe.dtype} if follows else {}
        return self._after("to", lambda x: x.to(*given, **options), **changes)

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

    def chosen(self, index: Any) -> Any:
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

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Any:
        """F.cross_entropy, or NotImplemented for a form that kloss does not take."""
        if self.ndim != 2 or target.is_floating_point() or (size_average, reduce) != (None, None):
            return NotImplemented
        source = self if self.tape.cause is None else Deferred.of_stored(self.materialized(""))
        loss = source.loss(
            target,
            class_weights=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        return loss if torch.is_autocast_enabled(self.rows.device.type) else loss.to(self.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)


_FIELDS = tuple(field.name for field in dataclasses.fields(Deferred))
