"""What the public functions have in common: their shared options' docs, and their errors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._distributed.agreement import share_error
from .._runtime.errors import FreedStorage, LibraryError
from .._shards import Shard

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

_SHARED_DOCS = {
    "among": "[..., K], integers. The softmax runs over these ids and the label. -1 is padding.",
    "ignore_index": "a row with this label is ignored.",
    "mask": "[...], booleans or whole numbers from 0. A row where it is 0 is ignored.",
    "scale": "multiplies the logits.",
    "softcap": "c for c * tanh(scale * logits / c), or None.",
    "temperature": "a number, or [...]. It divides the logits, after the softcap.",
    "reduction": '"mean" over the rows that are not ignored, "sum", or "none" for a loss of [...].',
    "divisor": "a number, or a tensor of one element. It replaces the reduction's denominator.",
    "row_weights": "[...], multiplies each row's loss. It gets no gradient.",
    "inplace": "allows the gradient to overwrite stored logits. Do not read them afterwards.",
    "vocab_size": "columns from this one on are padding. A shard needs it.",
    "shard": "this rank's part of a vocabulary that is split over ranks.",
    "skip_dropped_rows": "by default, a Linear's GEMMs leave out the rows that do not count,\n"
    "        wherever that needs no wait for the GPU. True also waits, and False skips none.",
    "workspace_budget": "the bytes that a Linear may use. The default is about 1100 MiB.",
}
_SHAPES = (
    "\n\n[...] is the logits' leading shape, such as [batch, sequence], and V is their width.\n"
    "A mask, row weights and temperatures may have a dimension of 1, which is broadcast."
)

# For keywords that other libraries' losses have.
_INSTEAD = {
    "weight": "class_weights for each class, or row_weights for each row",
    "size_average": "reduction",
    "reduce": "reduction",
    "lse_square_scale": "z_loss",
    "divergence_temperature": "distillation_temperature, with its inverse in teacher_transform",
}


class HoldsLinear(torch.Tensor):
    """A student or teacher that stands for a Linear, as a patched model's logits do."""

    def call_with_linears(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        raise NotImplementedError


def _unknown_keyword(function: str, keyword: str) -> TypeError:
    if keyword in ("reduction", "divisor", "row_weights", "inplace"):
        return TypeError(f"kloss.{function} returns no loss, so it takes no {keyword}")
    remedy = f"; use {_INSTEAD[keyword]}" if keyword in _INSTEAD else ""
    return TypeError(f"kloss.{function} got an unexpected keyword argument {keyword!r}{remedy}")


def public_function(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """The function's docstring must end with its own arguments. The shared options are appended."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        for each in (*arguments[:3], keywords.get("logits"), keywords.get("teacher")):
            if isinstance(each, HoldsLinear):
                return each.call_with_linears(checked, arguments, keywords)  # type: ignore[no-any-return]
        return checked(*arguments, **keywords)

    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        if torch.compiler.is_compiling():
            return function(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError, FreedStorage) as error:
            unknown = [name for name in keywords if name not in parameters]
            refusal = _unknown_keyword(function.__name__, unknown[0]) if unknown else None
            shard = keywords.get("shard")
            if isinstance(shard, Shard) and shard.check_calls and type(error) is not LibraryError:
                logits = arguments[0] if arguments else keywords.get("logits")
                share_error(shard.group, getattr(logits, "hidden", logits), str(refusal or error))
            if refusal is None:
                raise
        raise refusal

    shared = [f"\n    {name}: {_SHARED_DOCS[name]}" for name in parameters if name in _SHARED_DOCS]
    wrapper.__doc__ = (inspect.getdoc(function) or "") + "".join(shared) + _SHAPES
    return wrapper
