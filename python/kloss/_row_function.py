"""A caller's function of each row's terms, with the weights and the reduction of any other loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks as checks
from ._call import MEAN, NO_REDUCTION, has_placements, kept_rows, leading
from ._losses import TokenTerms
from ._ownership import is_transformed
from ._request import Request

# How far a row's results may move with the length of the tensors around it, by rounding alone.
_SAME = 1e-5
_TRAINS_MORE = (
    "kloss.token_loss: the function's result needs a gradient for more than its terms. Detach the "
    "other tensors, or use token_terms"
)


def _depends_only_on(result: Tensor, terms: TokenTerms) -> bool:
    """Whether every way back through its graph meets a term."""
    edges = [torch.autograd.graph.get_gradient_edge(each) for each in terms if each.requires_grad]
    seen: set[Any] = {None, *[edge.node for edge in edges]}
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if not node.next_functions:
                return False
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return True


class Block(NamedTuple):
    """Some rows' losses, and the reduced loss's gradient by each of their terms, if it has one."""

    losses: Tensor
    gradients: Sequence[Tensor | None]

    def stacked(self) -> Tensor:
        zeros = torch.zeros_like(self.losses)
        return torch.stack(
            [self.losses, *[zeros if each is None else each for each in self.gradients]]
        )


class RowFunction:
    def __init__(
        self, request: Request, function: Callable[..., Tensor], per_token: Sequence[Tensor]
    ) -> None:
        tensors, fields = request.tensors, request.fields
        first = leading(tensors)
        if has_placements(first):
            raise TypeError("kloss.token_loss takes no DTensor rows; use token_terms")
        self.function, self.shape = function, first.shape[:-1]
        self.per_token = []
        for index, given in enumerate(per_token):
            name = f"per_token[{index}]"
            value = request.broadcast(checks.tensor(name, given))
            request.expect_leading(name, value.shape[: len(self.shape)])
            self.per_token.append(self.flat(value))
        self.kept = self.flat(kept_rows(tensors, fields))
        self.weights = (
            self.flat(tensors["row_weights"]).float() if "row_weights" in tensors else None
        )
        divisor: Any = tensors.get("divisor", fields.get("divisor"))
        self.reduces = fields["reduction"] != NO_REDUCTION
        if divisor is not None and not self.reduces:
            raise ValueError("kloss: divisor needs reduction 'sum' or 'mean'")
        if (
            isinstance(divisor, float)
            and not torch.compiler.is_compiling()
            and not math.isfinite(divisor)
        ):
            raise ValueError(f"kloss: divisor is {divisor}; it must be finite")
        if divisor is None:
            divisor = self.kept.sum() if fields["reduction"] == MEAN else 1
        divisor = divisor.reshape(()) if isinstance(divisor, Tensor) else divisor
        exact = first.new_ones((), dtype=torch.float64) * divisor
        self.inverse = torch.where(exact == 0, 0, 1 / exact)

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(self.shape), *tensor.shape[len(self.shape) :])

    def losses(self, terms: TokenTerms, rows: slice) -> Tensor:
        """Those of a block, times their weights. A dropped row's is 0 in any case."""
        slices = [each[rows] for each in self.per_token]
        result = self.function(terms, *slices)
        if not isinstance(result, Tensor) or result.shape != terms.log_prob.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"kloss.token_loss: the function returned {found}; it must return one loss for "
                f"each row, a tensor of shape {tuple(terms.log_prob.shape)}"
            )
        if torch.compiler.is_compiling() or is_transformed():
            # There is no graph to walk, so it is called again.
            apart = TokenTerms(*[each.detach() for each in terms])
            trains_more = self.function(apart, *slices).requires_grad
        else:
            trains_more = result.requires_grad and not _depends_only_on(result, terms)
        if trains_more and torch.is_grad_enabled():
            raise ValueError(_TRAINS_MORE)
        result = result.float() if self.weights is None else result.float() * self.weights[rows]
        return torch.where(self.kept[rows], result, 0)

    def reduced(self, losses: Tensor) -> Tensor:
        if not self.reduces:
            return losses.view(self.shape)
        total = losses.sum(dtype=torch.float64) * self.inverse
        return torch.where(self.inverse == 0, 0, total).float()

    def differentiate(self, terms: TokenTerms, rows: slice) -> Block:
        trained = [term.detach().requires_grad_() for term in terms[:3]]
        losses = self.losses(TokenTerms(trained[0], trained[1], trained[2], terms.argmax), rows)
        if not losses.requires_grad:
            return Block(losses, [None] * len(trained))
        upstream = self.inverse.float().expand(losses.shape)
        return Block(
            losses.detach(), torch.autograd.grad(losses, trained, upstream, allow_unused=True)
        )

    def mixes_rows(self, terms: TokenTerms, blocks: list[Block]) -> Tensor:
        """Whether all `terms` at once give other losses or gradients than the `blocks` did."""
        whole = self.differentiate(terms, slice(None)).stacked()
        apart = torch.cat([block.stacked() for block in blocks], 1)
        sizes = whole.abs().nan_to_num(0, 0)
        far = (apart - whole).abs() > _SAME * (sizes + sizes.mean(1, keepdim=True))
        return (far | (apart.isnan() != whole.isnan())).any()
