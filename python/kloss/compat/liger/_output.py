"""The result of Liger's cross-entropies, when they return more than the loss."""

from __future__ import annotations

import abc
import dataclasses
import sys

from torch import Tensor

_LIGERS = "liger_kernel.transformers.functional"


@dataclasses.dataclass
class CrossEntropyOutput(abc.ABC):
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """Liger's class of this name counts as one of these."""
        return (other.__module__, other.__name__) == (_LIGERS, cls.__name__) or NotImplemented


def output_type() -> type[CrossEntropyOutput]:
    """Liger's model code takes only its own class, so that is used if it has been imported."""
    return getattr(sys.modules.get(_LIGERS), "CrossEntropyOutput", CrossEntropyOutput)
