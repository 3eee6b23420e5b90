"""The last step of training a language model: from logits or hidden states to loss and gradient."""

from ._arguments import Linear, Probabilities, Shard, Transform
from ._contexts import check
from ._losses import Result, TokenTerms, cross_entropy, divergence, objective, token_terms

__all__ = [
    "Linear",
    "Probabilities",
    "Result",
    "Shard",
    "TokenTerms",
    "Transform",
    "check",
    "cross_entropy",
    "divergence",
    "objective",
    "token_terms",
]
