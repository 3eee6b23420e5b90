"""The last step of training a language model: from logits or hidden states to loss and gradient."""

from ._arguments import Linear, Probabilities, Transform
from ._contexts import check
from ._losses import Result, TokenTerms, cross_entropy, divergence, objective, token_terms
from ._messages import UsageWarning
from ._shard import Shard
from ._token_loss import TokenLoss, token_loss

__all__ = [
    "Linear",
    "Probabilities",
    "Result",
    "Shard",
    "TokenLoss",
    "TokenTerms",
    "Transform",
    "UsageWarning",
    "check",
    "cross_entropy",
    "divergence",
    "objective",
    "token_loss",
    "token_terms",
]
