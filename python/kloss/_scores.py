"""The functions that return values for each token, and no loss: token_terms, score and top_k."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ._linear import Linear
from ._ops import checks
from ._ops.public_function import public_function
from ._ops.request import Request
from ._runtime.call import MOST_IDS
from ._shards import Shard
from ._teachers import TopK

Extra = Literal["entropy", "argmax", "mean_logit", "log_sum_squares"]
_EXTRAS = get_args(Extra)


class TokenTerms(NamedTuple):
    """Each has the labels' shape. All but `argmax` are differentiable."""

    log_prob: Tensor
    log_sum_exp: Tensor
    entropy: Tensor
    argmax: Tensor


# The keys of the outputs that fill a TokenTerms.
TERM_OUTPUTS = ("rows.log_prob", "rows.log_sum_exp", "rows.entropy", "argmax")


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """`log_probs` is [..., K], and the others are [...]. The first three are differentiable.

    An extra that was not asked for is None.
    """

    log_probs: Tensor
    log_sum_exp: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None


@public_function
def token_terms(
    logits: Tensor | Linear,
    labels: Tensor,
    *,
    among: Tensor | None = None,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> TokenTerms:
    """Each token's log-probability of its label, log-sum-exp, entropy and argmax.

    Args:
        logits: [..., V], or a Linear.
        labels: [...], integers.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_labels(labels, ignore_index)
    request.add_among(among)
    request.ask_for(TokenTerms._fields)
    request.given["label_weight"] = 0.0
    found = request.evaluate()
    return TokenTerms(*[found[name] for name in TERM_OUTPUTS])


@public_function
def score(
    logits: Tensor | Linear,
    ids: Tensor,
    *,
    extras: Sequence[Extra] = (),
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> Scores:
    """Each token's log-probabilities at K ids of its own.

    Args:
        logits: [..., V], or a Linear.
        ids: [..., K], integers, which may repeat. An id of -1 gives 0.
        extras: the further members of Scores to compute.
    """
    request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
    request.add_transform(scale, softcap, temperature)
    request.add_ids(ids)
    names = checks.names(extras)
    for name in names:
        checks.index("an extra", name, _EXTRAS)
    request.ask_for(["log_probs", "log_sum_exp", *names])
    found = request.evaluate()
    return Scores(**{key.removeprefix("rows."): found[key] for key in found if key != "loss"})


@public_function
def top_k(
    logits: Tensor | Linear,
    k: int,
    *,
    mask: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    shard: Shard | None = None,
    skip_dropped_rows: bool | None = None,
    workspace_budget: int | None = None,
) -> TopK:
    """Each token's likeliest ids in falling order, and their log-probabilities, both [..., k].

    The result has no gradient. Past the vocabulary's size, and in an ignored row, the ids are -1.

    Args:
        logits: [..., V], or a Linear.
        k: from 1 to kloss.MOST_IDS.
    """
    count = checks.number("k", k, False)
    if isinstance(count, Tensor) or not 1 <= count <= MOST_IDS:
        raise ValueError(f"kloss: k is {k}; it must be a number from 1 to {MOST_IDS}")
    with torch.no_grad():
        request = Request(logits, mask, vocab_size, shard, skip_dropped_rows, workspace_budget)
        request.add_transform(scale, softcap, temperature)
        request.given["top_count"] = count
        found = request.evaluate()
    return TopK(found["top_ids"], found["top_log_probs"])
