from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

from torch import Tensor


@dataclasses.dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


@functools.cache
def _also(ligers: type) -> type[CrossEntropyOutput]:
    def reduce(self: Any) -> Any:
        return CrossEntropyOutput, tuple(vars(self).values())

    return type(CrossEntropyOutput.__name__, (CrossEntropyOutput, ligers), {"__reduce__": reduce})


def output_type() -> type[CrossEntropyOutput]:
    """Liger's model code asks whether a result is of Liger's class, so if that is loaded, it is."""
    module = sys.modules.get("liger_kernel.transformers.functional")
    ligers = getattr(module, "CrossEntropyOutput", CrossEntropyOutput)
    return CrossEntropyOutput if ligers is CrossEntropyOutput else _also(ligers)


# torch.compiler.assume_constant_result, without importing the compiler.
output_type._dynamo_marked_constant = True  # type: ignore[attr-defined]
