"""Replaces Liger-Kernel's losses. The chunked JSD's functional form is in `chunked_loss`."""

from ._distillation import LigerFusedCETVDLoss, LigerFusedLinearKLDivLoss
from ._elementwise import LigerJSD, LigerKLDIVLoss, LigerTVDLoss
from ._parallel import LigerMegatronCrossEntropy, LigerVocabParallelCrossEntropy
from ._policy import (
    LigerFusedLinearScaledCrossEntropyFunction,
    LigerFusedLinearScaledCrossEntropyTPFunction,
)
from .chunked_loss import LigerFusedLinearJSDLoss
from .functional import (
    CrossEntropyOutput,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
    liger_fused_linear_jsd,
    liger_fused_linear_kl_div,
    liger_fused_linear_scaled_cross_entropy_tp,
    liger_jsd,
    liger_kl_div,
    liger_tvd,
)
from .modules import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss, LigerFusedLinearJSD

__all__ = [
    "CrossEntropyOutput",
    "LigerCrossEntropyLoss",
    "LigerFusedCETVDLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKLDivLoss",
    "LigerFusedLinearScaledCrossEntropyFunction",
    "LigerFusedLinearScaledCrossEntropyTPFunction",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerMegatronCrossEntropy",
    "LigerTVDLoss",
    "LigerVocabParallelCrossEntropy",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_fused_linear_scaled_cross_entropy_tp",
    "liger_jsd",
    "liger_kl_div",
    "liger_tvd",
]

# So that a pickle names public paths only.
for _name in __all__:
    globals()[_name].__module__ = __name__
