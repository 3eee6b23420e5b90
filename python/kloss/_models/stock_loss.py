"""transformers' own loss functions, within a patched model's call."""

from __future__ import annotations

import types
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import eager_unless_one_graph
from .deferred import LOGIT_TYPES
from .model_call import ModelCall, running
from .operations import OWN_CROSS_ENTROPY

# These shift the labels at most, and give the logits to F.cross_entropy after `float` and `view`.
_KNOWN = ("ForCausalLMLoss", "ForMaskedLMLoss")


class _Stored(Tensor):
    """Real logits, which go to kloss as they are, with no copy in float32."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        options, call = options or {}, running.call
        if function.__name__ == "float":
            return given[0]
        if function is OWN_CROSS_ENTROPY and call is not None:
            names = ("ignore_index", "reduction", "label_smoothing")
            named = {name: options[name] for name in names}
            return call.own_loss(given[0].as_subclass(Tensor), given[1], **named)
        return super().__torch_function__(function, types, given, options)  # type: ignore[no-untyped-call]


def stock_loss(model: Any, *given: Any, **named: Any) -> Any:
    # The property would return kloss's function for the model itself.
    bare = types.SimpleNamespace(loss_type=getattr(model, "loss_type", None))
    function, call = type(model).loss_function.fget(bare), running.call
    if call is None or function.__name__ not in _KNOWN or F.cross_entropy is not OWN_CROSS_ENTROPY:
        return function(*given, **named)
    return _within(call, function, *given, **named)


@eager_unless_one_graph
def _within(
    call: ModelCall, function: Any, logits: Any, labels: Any, *more: Any, **named: Any
) -> Any:
    if type(logits) is Tensor and logits.dtype in LOGIT_TYPES:
        logits = logits.as_subclass(_Stored)
    used = labels if named.get("shift_labels") is None else named["shift_labels"]
    call.is_in_counted_loss = call.count is not None and len(more) < 2 and call.count.covers(used)
    try:
        return function(logits, labels, *more, **named)
    finally:
        call.is_in_counted_loss = False
