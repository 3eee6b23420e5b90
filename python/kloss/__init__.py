"""The last step of training a language model: from logits or hidden states to loss and gradient."""

from ._build import __version__ as __version__
from ._build import build_info

# isort: split
from . import compat as compat
from . import frameworks as frameworks
from ._arguments import Linear, Probabilities, TopK, Transform
from ._chosen import Scores, score, top_k
from ._contexts import check
from ._losses import Result, TokenTerms, cross_entropy, divergence, objective, token_terms
from ._messages import UsageWarning
from ._patch import patch, unpatch
from ._shard import Shard
from ._token_loss import TokenLoss, token_loss

__all__ = [
    "Linear",
    "Probabilities",
    "Result",
    "Scores",
    "Shard",
    "TokenLoss",
    "TokenTerms",
    "TopK",
    "Transform",
    "UsageWarning",
    "build_info",
    "check",
    "cross_entropy",
    "divergence",
    "objective",
    "patch",
    "score",
    "token_loss",
    "token_terms",
    "top_k",
    "unpatch",
]
