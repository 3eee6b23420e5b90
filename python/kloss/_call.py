"""A call in the form that the library and the operators read: tensors and numbers, by name."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from . import _core

TERMS = _core.TERMS
DIVERGENCES = (None, *_core.DIVERGENCES[1:])
REDUCTIONS = _core.REDUCTIONS
TAILS = _core.TAILS
MOST_IDS = _core.MOST_IDS
MOST_COLUMNS = _core.MOST_COLUMNS
MOST_ROWS = _core.MOST_ROWS
LEAST_SCALE = _core.LEAST_SCALE
MOST_SCALE = _core.MOST_SCALE
REAL_OPTIONS = frozenset(_core.REAL_OPTIONS)
NO_REDUCTION = REDUCTIONS.index("none")
MEAN = REDUCTIONS.index("mean")
DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in _core.TYPES)

DIFFERENTIABLE = ("logits", "hidden", "weight", "bias")
# Before the name of an option whose value is in a tensor.
HELD_OPTION = "option."

# By the keys of the library's table of fields, in the caller's own leading shape; and weight_grad.
Tensors = dict[str, Tensor]

# By those keys too; what is absent has its default. These are Python's own:
#   row_terms, reduced_terms    the outputs beside the loss, as sets of bits over TERMS
#   scores, argmax, mean_logit, log_sum_squares, row_count    further outputs
#   top_count                   the k of a top-k
#   detached_rows               the row terms are not differentiable
#   gradients                   a set of bits over DIFFERENTIABLE
#   shared                      the logits are part of a DTensor, and so are not overwritten
#   late                        under torch.func: the gradient waits for backward in any case
#   autocast                    the index in DTYPES that a Linear is cast to
#   inplace, keep, wide_weight_gradient, workspace_budget
#   shard_number, shard_start, check_calls, and the string group_name
#   peer_groups                 a list of groups' names: a mesh over which a DTensor splits its rows
Options = dict[str, Any]


def leading(tensors: Tensors) -> Tensor:
    """The student's tensor that has one row for each token."""
    return tensors["logits"] if "logits" in tensors else tensors["hidden"]


def width_of(tensors: Tensors, prefix: str = "") -> int:
    """The student's number of columns, or with the prefix "teacher_" the teacher's."""
    if prefix + "weight" in tensors:
        return tensors[prefix + "weight"].shape[0]
    return tensors["teacher" if prefix else "logits"].shape[-1]


def has_placements(tensor: Tensor) -> bool:
    """Tells a DTensor without its module, which takes a second to import."""
    return hasattr(tensor, "placements")


def has_dense_teacher(options: Options) -> bool:
    """One with a value for each column, unlike a top-k."""
    return "divergence" in options and "tail" not in options


def cast_dtype(tensor: Tensor, options: Options) -> torch.dtype:
    """The type in which the library gets a part of a Linear."""
    casts = "autocast" in options and tensor.is_floating_point() and tensor.element_size() < 8
    return DTYPES[options["autocast"]] if casts else tensor.dtype


def kept_rows(tensors: Tensors, options: Options) -> Tensor:
    """For a reduction that Python takes itself."""
    first = leading(tensors)
    kept = first.new_ones(first.shape[:-1], dtype=torch.bool)
    if "mask" in tensors:
        kept = kept & (tensors["mask"] != 0)
    if "labels" in tensors:
        kept = kept & (tensors["labels"].long() != options.get("ignore_index", -100))
    if "teacher_log_probs" in tensors:
        kept = kept & (tensors["ids"].long() != -1).any(-1)
    return kept


def is_per_row(output: str, options: Options) -> bool:
    if output == "loss":
        return bool(options["reduction"] == NO_REDUCTION)
    return output != "count" and not output.startswith("reduced.")


def chosen(names: tuple[str, ...], bits: int) -> list[str]:
    return [name for index, name in enumerate(names) if bits >> index & 1]


def output_names(options: Options) -> list[str]:
    names = ["loss"]
    if "row_terms" in options:
        names += ["rows." + term for term in chosen(TERMS, options["row_terms"])]
    if "scores" in options:
        names.append("log_probs")
    if "reduced_terms" in options:
        names += ["reduced." + term for term in chosen(TERMS, options["reduced_terms"])]
    for name in ("argmax", "mean_logit", "log_sum_squares"):
        if name in options:
            names.append(name)
    if "top_count" in options:
        names += ["top_ids", "top_log_probs"]
    if "row_count" in options:
        names.append("count")
    return names


_GRADIENTS = [
    ["gradient." + name for name in chosen(DIFFERENTIABLE, bits)]
    for bits in range(1 << len(DIFFERENTIABLE))
]


def gradient_bits(names: Container[str]) -> int:
    return sum(1 << index for index, name in enumerate(DIFFERENTIABLE) if name in names)


def trained_bits(tensors: Tensors) -> int:
    bits = 0
    if torch.is_grad_enabled():
        for index, name in enumerate(DIFFERENTIABLE):
            if name in tensors and tensors[name].requires_grad:
                bits |= 1 << index
    return bits


def gradient_names(tensors: Tensors, options: Options) -> list[str]:
    """Those that are returned, and not added to a buffer."""
    names = _GRADIENTS[options.get("gradients", 0)]
    if "weight_grad" in tensors:
        return [name for name in names if name != "gradient.weight"]
    return names


class Schedule:
    """What forward makes: its `outputs`, and what is `held` for backward.

    If the gradient is made `early`, in forward, that is what is held.
    """

    __slots__ = ("differentiable", "early", "held", "names", "options", "outputs")

    def __init__(self, tensors: Tensors, options: Options) -> None:
        self.names = tuple(tensors)
        self.options = options
        self.outputs = output_names(options)
        # How many of the first outputs are.
        self.differentiable = 1 + ("scores" in options)
        if "detached_rows" not in options:
            self.differentiable += int(options.get("row_terms", 0)).bit_count()
        self.early = False
        self.held: list[str] = []
        if "gradients" in options:
            self.early = self._suits_early_gradient(tensors, options)
            if self.early:
                self.held = gradient_names(tensors, options)
            else:
                self.held = ["saved", "kept"] if "keep" in options else ["saved"]

    def _suits_early_gradient(self, tensors: Tensors, options: Options) -> bool:
        """A gradient made in forward can only be multiplied by one number later.

        float16 waits for the loss scale, without which nearly all of its gradient underflows.
        """
        if "logits" in tensors and "inplace" not in options:
            return False
        if "late" in options or "weight_grad" in tensors or self.differentiable > 1:
            return False
        first = leading(tensors)
        dtype = first.dtype if "logits" in tensors else cast_dtype(first, options)
        return dtype != torch.float16 and not is_per_row("loss", options)

    @property
    def verb(self) -> str:
        return "forward_backward" if self.early else "forward"
