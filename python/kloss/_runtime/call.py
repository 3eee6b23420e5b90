"""A call in the form that the library and the operators read: tensors and numbers, by key."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from .. import _core

TERMS = _core.TERMS
DIVERGENCES = _core.DIVERGENCES
REDUCTIONS = _core.REDUCTIONS
TAILS = _core.TAILS
MOST_IDS = _core.MOST_IDS
MOST_AMONG = _core.MOST_AMONG
MOST_COLUMNS = _core.MOST_COLUMNS
MOST_ROWS = _core.MOST_ROWS
LEAST_SCALE = _core.LEAST_SCALE
MOST_SCALE = _core.MOST_SCALE
REAL_OPTIONS = frozenset(_core.REAL_OPTIONS)
NO_REDUCTION = REDUCTIONS.index("none")
MEAN = REDUCTIONS.index("mean")
DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in _core.TYPES)

AXES = {key: [axis for axis, _, _ in shape] for key, (_, shape, _) in _core.ARRAYS.items()}
# The tensors whose first axis is the rows, which in Python may be any number of dimensions.
VECTORS = frozenset(key for key, axes in AXES.items() if axes == ["rows"])
MATRICES = frozenset(key for key, axes in AXES.items() if len(axes) == 2 and axes[0] == "rows")

# The per-row outputs that have no gradient. Each is asked for by a flag of the same name.
ROW_SUMMARIES = ("argmax", "mean_logit", "log_sum_squares")
DIFFERENTIABLE = ("logits", "hidden", "weight", "bias")
# The prefix of an option's key among the tensors, where it goes if the compiler traces its value.
TENSOR_OPTION = "option."

# By the keys of the library's table of fields, and "weight_grad".
Tensors = dict[str, Tensor]

# By those keys too. An option that has its default is left out, so a flag is set if it is present.
# Exported programs hold these keys. The following are Python's own:
#   row_terms, reduced_terms    the terms to report, as sets of bits over TERMS
#   scores, argmax, mean_logit, log_sum_squares, row_count    flags that ask for further outputs
#   top_count                   the k of a top-k
#   detached_rows               the row terms are not differentiable
#   gradients                   a set of bits over DIFFERENTIABLE
#   shared                      the logits are part of a DTensor, and so are not overwritten
#   late                        under torch.func, where the gradient must wait for backward
#   autocast                    the index in DTYPES that a Linear is cast to
#   wide_weight_gradient        Linear.float32_sums
#   keep, recompute             Linear.keep is true, or is false
#   kept_rows, held_bytes       if Linear.keep is None: the rows kept, and their share of the budget
#   inplace, workspace_budget
#   shard_number, shard_start, check_calls, and the string group_name
#   peer_groups                 the groups' names, for a mesh over which a DTensor splits its rows
#   peer_replicas               how many ranks of that mesh hold each row
Options = dict[str, Any]


def student_rows(tensors: Tensors) -> Tensor:
    """The student's logits or hidden states, which set a call's device and leading shape."""
    return tensors["logits"] if "logits" in tensors else tensors["hidden"]


def width_of(tensors: Tensors, prefix: str = "") -> int:
    """The student's number of columns, or with the prefix "teacher_" the teacher's."""
    if prefix + "weight" in tensors:
        return tensors[prefix + "weight"].shape[0]
    return tensors["teacher" if prefix else "logits"].shape[-1]


def is_dtensor(tensor: Tensor) -> bool:
    """Avoids importing DTensor's module, which takes a second."""
    return hasattr(tensor, "placements")


def has_dense_teacher(tensors: Tensors) -> bool:
    """Whether there is a teacher with a value for each column, unlike a top-k."""
    return "teacher" in tensors or "teacher_weight" in tensors


def cast_dtype(tensor: Tensor, options: Options) -> torch.dtype:
    """The type of a Linear's tensor after autocast."""
    casts = "autocast" in options and tensor.is_floating_point() and tensor.element_size() < 8
    return DTYPES[options["autocast"]] if casts else tensor.dtype


def is_per_row(output: str, options: Options) -> bool:
    return bool(options["reduction"] == NO_REDUCTION if output == "loss" else AXES[output])


def names_in(bits: int, names: tuple[str, ...]) -> list[str]:
    return [name for index, name in enumerate(names) if bits >> index & 1]


def output_names(options: Options) -> list[str]:
    """In the order in which the operator returns them. The differentiable outputs come first."""
    names = ["loss"]
    if "row_terms" in options:
        names += ["rows." + term for term in names_in(options["row_terms"], TERMS)]
    if "scores" in options:
        names.append("log_probs")
    if "reduced_terms" in options:
        names += ["reduced." + term for term in names_in(options["reduced_terms"], TERMS)]
    for name in ROW_SUMMARIES:
        if name in options:
            names.append(name)
    if "top_count" in options:
        names += ["top_ids", "top_log_probs"]
    if "row_count" in options:
        names.append("count")
    return names


_GRADIENTS = [
    ["gradient." + name for name in names_in(bits, DIFFERENTIABLE)]
    for bits in range(1 << len(DIFFERENTIABLE))
]


def gradient_bits(names: Container[str]) -> int:
    return sum(1 << index for index, name in enumerate(DIFFERENTIABLE) if name in names)


def trained_bits(tensors: Tensors) -> int:
    """The value of the option "gradients" for the tensors that require one."""
    bits = 0
    if torch.is_grad_enabled():
        for index, name in enumerate(DIFFERENTIABLE):
            if name in tensors and tensors[name].requires_grad:
                bits |= 1 << index
    return bits


def gradient_names(tensors: Tensors, options: Options) -> list[str]:
    """The gradients that are returned, and not added to a buffer."""
    names = _GRADIENTS[options.get("gradients", 0)]
    if "weight_grad" in tensors:
        return [name for name in names if name != "gradient.weight"]
    return names
