"""token_loss: a loss that the caller writes for each token."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ._linear import Linear
from ._losses import Reduction
from ._ops.autograd import apply_plain
from ._ops.forward_plan import ForwardPlan
from ._ops.public_function import public_function
from ._ops.request import Request
from ._ops.row_function import RowFunction
from ._runtime.call import trained_bits
from ._runtime.torch_private import has_tangents, is_plain
from ._scores import TERM_OUTPUTS, TokenTerms
from ._shards import Shard


@dataclasses.dataclass(frozen=True, eq=False)
class TokenLoss:
    """`loss` is differentiable, and `terms` are detached."""

    loss: Tensor
    terms: TokenTerms


@public_function
def token_loss(
    logits: Tensor | Linear,
    labels: Tensor,
    function: Callable[..., Tensor],
    *per_token: Tensor,
    among: Tensor | None = None,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    row_weights: Tensor | None = None,
    inplace: bool = False,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> TokenLoss:
    """Reduces a loss that `function` computes from each token's terms, in three GEMMs.

    The function is refused if it trains anything but the logits, or if it mixes rows: after several
    blocks it runs once more on all rows, and the results are compared.

    Args:
        logits: [..., V], or a Linear.
        labels: [...], integers.
        function: `function(terms, *slices)` returns [n] losses for a block of n rows. `terms` are
            the block's TokenTerms, and `slices` are its rows of each of `per_token`.
        per_token: tensors of shape [...], or with further dimensions after those.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_reduction(reduction, divisor, row_weights, inplace)
    request.add_labels(labels, ignore_index)
    request.add_among(among)
    request.ask_for(TokenTerms._fields)
    rows = RowFunction(request, function, per_token)
    if (plan := _plan_with_callback(request)) is not None:
        found = dict(zip(plan.outputs, apply_plain(plan, request.tensors, rows.run), strict=True))
        return TokenLoss(found["loss"], TokenTerms(*[found[name] for name in TERM_OUTPUTS]))

    # Otherwise autograd differentiates the function, and backward takes the terms' gradients.
    request.given.update(label_weight=0.0, row_count=1)
    found = request.evaluate()
    losses = rows.losses(rows.terms_in(found), slice(None))
    if divisor is None:
        divisor = found["count"] if reduction == "mean" else 1
    loss = losses.view(rows.shape) if reduction == "none" else _divided_sum(losses, divisor)
    return TokenLoss(loss, TokenTerms(*[found[name].detach() for name in TERM_OUTPUTS]))


def _plan_with_callback(request: Request) -> ForwardPlan | None:
    """None unless forward can compute the gradient, and no mode or compiler needs to see how."""
    tensors = request.tensors
    if torch.compiler.is_compiling() or not is_plain(tensors.values()) or has_tangents():
        return None
    if not (trained := trained_bits(tensors)):
        return None
    plan = ForwardPlan(tensors, request.options() | {"gradients": trained, "detached_rows": 1})
    return plan if plan.differentiated is not None else None


def _divided_sum(losses: Tensor, divisor: float | Tensor) -> Tensor:
    """As in the library, a divisor of 0 gives a loss of 0."""
    divisor = divisor.reshape(()) if isinstance(divisor, Tensor) else divisor
    exact = losses.new_ones((), dtype=torch.float64) * divisor
    inverse = torch.where(exact == 0, 0, 1 / exact)
    return torch.where(exact == 0, 0, losses.sum(dtype=torch.float64) * inverse).float()
