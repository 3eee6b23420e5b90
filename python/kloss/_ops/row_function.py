"""The function that the caller gives to token_loss: its checks, its gradient and its blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import engine
from .._runtime.call import Options, Tensors, is_dtensor, student_rows
from .._runtime.deferred_weight import DeferredWeight
from .._runtime.torch_private import under_torch_func
from .._scores import TERM_OUTPUTS, TokenTerms
from . import checks
from .request import Request

# The relative difference that rounding alone may cause, when a row is in a tensor of another size.
_ROUNDING = 1e-5


def _depends_only_on(result: Tensor, nodes: list[Any]) -> bool:
    """Whether every path back through the result's graph meets one of the `nodes`."""
    seen: set[Any] = {None, *nodes}
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if not node.next_functions:
                return False
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return True


def _copied(terms: TokenTerms) -> TokenTerms:
    """The function may change or keep its arguments."""
    return TokenTerms(*[each.clone() for each in terms])


def _stacked(block: Tensors) -> Tensor:
    zeros = torch.zeros_like(block["loss"])
    return torch.stack([block.get(name, zeros) for name in ("loss", *TokenTerms._fields[:-1])])


class RowFunction:
    def __init__(
        self, request: Request, function: Callable[..., Tensor], per_token: Sequence[Tensor]
    ) -> None:
        """Takes the row weights out of the request. Applied here, they are right even if the
        function mixes the rows of a call that has one block."""
        student = student_rows(request.tensors)
        if is_dtensor(student):
            raise TypeError("kloss.token_loss takes no DTensor rows; use token_terms")
        self.function, self.shape = function, student.shape[:-1]
        self.per_token = []
        for index, given in enumerate(per_token):
            name = f"per_token[{index}]"
            value = request.broadcast(checks.tensor(name, given))
            request.expect_leading(name, value.shape[: len(self.shape)])
            self.per_token.append(self.flat(value))
        weights = request.tensors.pop("row_weights", None)
        self.weights = None if weights is None else self.flat(weights).float()

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(self.shape), *tensor.shape[len(self.shape) :])

    def terms_in(self, outputs: Tensors) -> TokenTerms:
        return TokenTerms(*[self.flat(outputs[name]) for name in TERM_OUTPUTS])

    def losses(self, terms: TokenTerms, rows: slice) -> Tensor:
        """The losses of these rows, times their weights. An ignored row's is 0 in any case."""
        slices = [each[rows] for each in self.per_token]
        # An ignored row has an argmax of -1 and terms of 0. A row with bad data has NaN.
        counts = (terms.argmax >= 0) | terms.log_prob.isnan()
        has_graph = not torch.compiler.is_compiling() and not under_torch_func()
        copies = _copied(terms)
        nodes = [each.grad_fn for each in copies] if has_graph else []
        result = self.function(copies, *slices)
        if not isinstance(result, Tensor) or result.shape != terms.log_prob.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"kloss.token_loss: the function returned {found}; it must return one loss for "
                f"each row, a tensor of shape {tuple(terms.log_prob.shape)}"
            )
        if not has_graph:
            # There is no graph to walk, so the function is called again with detached terms.
            detached = _copied(TokenTerms(*[each.detach() for each in terms]))
            trains_more = self.function(detached, *slices).requires_grad
        else:
            trains_more = result.requires_grad and not _depends_only_on(result, nodes)
        if trains_more and torch.is_grad_enabled():
            raise ValueError(
                "kloss.token_loss: the function's result needs a gradient for more than its terms. "
                "Detach the other tensors, or use token_terms"
            )
        result = result.float() if self.weights is None else result.float() * self.weights[rows]
        return torch.where(counts, result, 0)

    def differentiate(self, terms: TokenTerms, rows: slice) -> Tensors:
        """These rows' "loss", and its gradient by each term that it depends on."""
        trained = [term[rows].detach().requires_grad_() for term in terms[:-1]]
        # The graph ends here, so a checkpoint or an offloader must not take its tensors. Autograd's
        # own thread may be waiting for the context that this thread holds.
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            torch.autograd.set_multithreading_enabled(False),
        ):
            losses = self.losses(TokenTerms._make([*trained, terms.argmax[rows]]), rows)
            block = {"loss": losses.detach()}
            if losses.requires_grad:
                ones = torch.ones_like(losses)
                gradients = torch.autograd.grad(losses, trained, ones, allow_unused=True)
                pairs = zip(TokenTerms._fields, gradients, strict=False)
                block |= {name: each.contiguous() for name, each in pairs if each is not None}
        return block

    def run(
        self,
        _verb: str,
        tensors: Tensors,
        results: Tensors,
        options: Options,
        deferred: DeferredWeight | None,
    ) -> int:
        """In place of `engine.run`: the library calls the function for each block of rows."""
        terms, blocks = self.terms_in(results), []

        def callback(first: int, end: int) -> Tensors:
            blocks.append(self.differentiate(terms, slice(first, end)))
            return blocks[-1]

        capture = engine.run("token_loss", tensors, results, options, deferred, callback)
        if len(blocks) > 1:
            mixed = self.mixes_rows(terms, blocks)
            engine.refuse_if_mixed(mixed)
            results["loss"].masked_fill_(mixed, torch.nan)
        return capture

    def mixes_rows(self, terms: TokenTerms, blocks: list[Tensors]) -> Tensor:
        """Whether all rows at once give other losses or gradients than the `blocks` did."""
        whole = _stacked(self.differentiate(terms, slice(None)))
        apart = torch.cat([_stacked(block) for block in blocks], 1)
        sizes = whole.abs().nan_to_num(0, 0)
        far = (apart - whole).abs() > _ROUNDING * (sizes + sizes.mean(1, keepdim=True))
        return (far | (apart.isnan() != whole.isnan())).any()
