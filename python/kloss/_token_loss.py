"""A loss that the caller writes for each token, differentiated between a block's GEMMs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._agreement import sharing_mistakes
from ._arguments import Linear
from ._autograd import Finished, has_tangents
from ._call import NO_REDUCTION, Schedule, trained_bits
from ._engine import refuse_if_mixed
from ._losses import LossOptions, TokenTerms, terms_of
from ._ownership import is_plain
from ._request import Request
from ._row_blocks import RowBlocks
from ._row_function import RowFunction

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OF_THE_LAYER = ("hidden", "weight", "bias", "weight_grad")


@dataclasses.dataclass(frozen=True, eq=False)
class TokenLoss:
    """`loss` is differentiable, and `terms` are detached."""

    loss: Tensor
    terms: TokenTerms


@sharing_mistakes
def token_loss(
    logits: Tensor | Linear,
    labels: Tensor,
    function: Callable[..., Tensor],
    *per_token: Tensor,
    ignore_index: int = -100,
    **options: Unpack[LossOptions],
) -> TokenLoss:
    """Reduces `function(terms, *slices)`, which gives one loss for each row of a block.

    `terms` are the block's `TokenTerms`, and `slices` its rows of each of `per_token`, all with one
    leading dimension. The function is refused if it trains anything but the logits, or if it mixes
    rows: after several blocks, it runs once more on all rows, and the results are compared.
    """
    request = Request(logits, **options)
    request.add_labels(labels, ignore_index)
    objective = RowFunction(request, function, per_token)
    schedule = _early_schedule(request)
    # What is left asks for each row's terms.
    request.fields["reduction"] = NO_REDUCTION
    request.fields.pop("divisor", None)
    for name in ("divisor", "row_weights"):
        request.tensors.pop(name, None)
    if schedule is not None:
        return _in_blocks(request, objective, schedule)
    terms = terms_of(request)
    rows = objective.losses(TokenTerms(*[objective.flat(term) for term in terms]), slice(None))
    return TokenLoss(objective.reduced(rows), TokenTerms(*[term.detach() for term in terms]))


def _early_schedule(request: Request) -> Schedule | None:
    """If a Linear's gradient can be made in forward, and nothing has to see how."""
    tensors = request.tensors
    if torch.compiler.is_compiling() or "logits" in tensors:
        return None
    trained = trained_bits(tensors)
    if not trained or not is_plain(tensors.values()) or has_tangents():
        return None
    layer = {name: each for name, each in tensors.items() if name in _OF_THE_LAYER}
    schedule = Schedule(layer, request.options() | {"gradients": trained})
    return schedule if schedule.early else None


def _in_blocks(request: Request, objective: RowFunction, schedule: Schedule) -> TokenLoss:
    blocks = RowBlocks(
        request.tensors, request.options() | {"gradients": schedule.options["gradients"]}
    )
    done, found = [], []
    # The function's own graph ends here, so a checkpoint or an offloader must not take it.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        for rows in blocks:
            found.append(blocks.forward(rows))
            done.append(objective.differentiate(found[-1], rows))
            blocks.backward(rows, done[-1].gradients)
        terms = TokenTerms(*[torch.cat(parts) for parts in zip(*found, strict=True)])
        loss = objective.reduced(torch.cat([block.losses for block in done]))
        if len(done) > 1:
            mixed = objective.mixes_rows(terms, done)
            refuse_if_mixed(mixed)
            loss = loss.masked_fill(mixed, torch.nan)
    layer = [request.tensors[name] for name in schedule.names]
    return TokenLoss(
        Finished.apply((schedule, loss, blocks.sums), *layer),
        TokenTerms(*[term.view(objective.shape) for term in terms]),
    )
