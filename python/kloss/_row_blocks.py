"""A Linear's rows, a block at a time: a forward that keeps, and a backward that accumulates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import _core
from ._arrays import VECTORS, aligned_inputs, readable
from ._call import Options, Tensors, gradient_names, width_of
from ._engine import run
from ._losses import TOKEN_OUTPUTS, TokenTerms
from ._ranks import group_named
from ._results import empty_results, kept_dtype


def _most_rows(width: int, features: int, kept: torch.dtype, budget: int) -> int:
    """Those that can be kept, and leave the library room to take them as one block.

    If the room falls short, the library takes smaller blocks of its own.
    """
    tiles = width // 9 if kept == torch.bfloat16 else 4 * width  # statistics, or a gradient
    room = max(tiles, 4 * features) + width // 32 + 1024
    return max((budget - (32 << 10)) // (width * kept.itemsize + room), 1)


class RowBlocks:
    def __init__(self, tensors: Tensors, options: Options) -> None:
        """`options` have no reduction, and ask for gradients."""
        self.options = options | {"keep": 1, "label_weight": 0}
        self.rows = math.prod(tensors["hidden"].shape[:-1])
        dtype = kept_dtype(tensors, options)
        aligned = aligned_inputs(dtype)
        # Once for all blocks.
        self.inputs = {
            name: readable(name, tensor.detach(), options, name in aligned)
            for name, tensor in tensors.items()
        }
        self.per_row = {
            name: self.inputs.pop(name).reshape(
                self.rows, *tensors[name].shape[tensors["labels"].dim() :]
            )
            for name in ("hidden", *VECTORS)
            if name in tensors
        }
        budget = options.get("workspace_budget", _core.DEFAULT_BUDGET)
        # All ranks must take the same blocks, so each counts on an even share.
        width = width_of(tensors)
        if "group_name" in options:
            width = -(-options["vocab_size"] // group_named(options["group_name"]).size())
        most = _most_rows(width, tensors["hidden"].shape[-1], dtype, budget)
        self.options["workspace_budget"] = max(budget - most * width * dtype.itemsize, 0)
        self.step = _core.rows_per_block(self.rows, most)
        self.firsts = range(0, max(self.rows, 1), self.step)

        # A 16-bit sum is rounded for each block.
        if len(self.firsts) > _core.MOST_ROUNDINGS:
            options = options | {"wide_weight_gradient": 1}
        self.sums = empty_results(gradient_names(tensors, options), tensors, options)
        if "gradient.bias" in self.sums:
            self.sums["gradient.bias"] = self.sums["gradient.bias"].float()
        first = self.block(slice(self.step))
        self.held = empty_results(["saved", "kept"], first, self.options)

    def __iter__(self) -> Iterator[slice]:
        return (slice(first, first + self.step) for first in self.firsts)

    def block(self, rows: slice) -> Tensors:
        return self.inputs | {name: tensor[rows] for name, tensor in self.per_row.items()}

    def held_for(self, block: Tensors) -> Tensors:
        return {name: tensor[: len(block["hidden"])] for name, tensor in self.held.items()}

    def forward(self, rows: slice) -> TokenTerms:
        block = self.block(rows)
        terms = empty_results(TOKEN_OUTPUTS, block, self.options)
        self.run("forward", block, terms | self.held_for(block), self.options)
        return TokenTerms(*terms.values())

    def backward(self, rows: slice, upstream: Sequence[Tensor | None]) -> None:
        """`upstream` has the gradients of the terms of the latest `forward`."""
        block = self.block(rows)
        given = {
            "upstream.rows." + name: gradient
            for name, gradient in zip(TokenTerms._fields, upstream, strict=False)
            if gradient is not None
        }
        options = self.options | {"upstream.loss": 0}
        if rows.start > 0:
            options |= {"add_to.weight": 1, "add_to.bias": 1}
        sums = dict(self.sums)
        if "gradient.hidden" in sums:
            sums["gradient.hidden"] = sums["gradient.hidden"].view(self.per_row["hidden"].shape)[
                rows
            ]
        self.run("backward", block | self.held_for(block) | given, sums, options)

    def run(self, verb: str, tensors: Tensors, results: Tensors, options: Options) -> None:
        try:
            run(verb, tensors, results, options)
        except ValueError as error:
            if "workspace_budget is" in str(error):
                error.args = (f"{error}. That is beside what token_loss keeps of one block",)
            elif " in row " in str(error) and len(self.firsts) > 1:
                error.args = (f"{error}. Rows are counted within a block of {self.step}",)
            raise
