"""The last step of training a language model: from logits or hidden states to loss and gradient."""

from ._build import __version__ as __version__
from ._build import build_info

# isort: split
from . import _stored_names  # noqa: F401
from . import compat as compat
from . import frameworks as frameworks
from ._linear import Linear
from ._losses import Result, cross_entropy, divergence, objective
from ._models.patch import patch, unpatch
from ._models.patched_forward import PatchedForward
from ._runtime.call import MOST_AMONG, MOST_IDS
from ._runtime.contexts import check
from ._runtime.errors import ArgumentError
from ._runtime.usage_warning import UsageWarning
from ._scores import Scores, TokenTerms, score, token_terms, top_k
from ._shards import Shard
from ._teachers import Probabilities, TopK, Transform
from ._token_loss import TokenLoss, token_loss

__all__ = [
    "MOST_AMONG",
    "MOST_IDS",
    "ArgumentError",
    "Linear",
    "PatchedForward",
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

# So that a pickle names public paths only.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
