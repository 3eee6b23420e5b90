"""A few columns of each row: those that the caller names, and the likeliest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor

from . import _checks as checks
from ._agreement import sharing_mistakes
from ._arguments import Linear, TopK
from ._call import MOST_IDS
from ._losses import Options, request_for_rows
from ._request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

Extra = Literal["entropy", "argmax", "mean_logit", "log_sum_squares"]
_EXTRAS = get_args(Extra)


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """The first three are differentiable. An extra that was not asked for is None."""

    log_probs: Tensor
    log_sum_exp: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None


def ask_for_extras(request: Request, term: str, extras: Iterable[str]) -> None:
    """Beside each row's `term`."""
    terms = [term]
    for name in extras:
        checks.index("an extra", name, _EXTRAS)
        if name == "entropy":
            terms.append(name)
        else:
            request.fields[name] = 1
    request.ask_for(rows=terms)


@sharing_mistakes
def score(
    logits: Tensor | Linear,
    ids: Tensor,
    *,
    extras: Sequence[Extra] = (),
    **options: Unpack[Options],
) -> Scores:
    """Each token's log-probabilities at its K `ids`, which may repeat. An id of -1 gives 0."""
    request = request_for_rows("score", logits, options)
    request.add_ids(ids)
    request.fields["scores"] = 1
    ask_for_extras(request, "log_sum_exp", [extras] if isinstance(extras, str) else extras)
    found = request.evaluate()
    return Scores(
        found["log_probs"],
        found["rows.log_sum_exp"],
        found.get("rows.entropy"),
        found.get("argmax"),
        found.get("mean_logit"),
        found.get("log_sum_squares"),
    )


@sharing_mistakes
def top_k(logits: Tensor | Linear, k: int, **options: Unpack[Options]) -> TopK:
    """Each token's `k` likeliest columns in falling order, and their log-probabilities.

    It has no gradient. Past the vocabulary's size, and in a dropped row, the ids are -1.
    """
    count = checks.number("k", k, False)
    if isinstance(count, Tensor) or not 1 <= count <= MOST_IDS:
        raise ValueError(f"kloss: k is {k}; it must be a number from 1 to {MOST_IDS}")
    with torch.no_grad():
        request = request_for_rows("top_k", logits, options)
        request.fields["top_count"] = count
        found = request.evaluate()
    return TopK(found["top_ids"], found["top_log_probs"])
