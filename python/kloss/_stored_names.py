"""Lets pickles of kloss 0.2 open. They name each class by the private module that held it then."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from . import _losses
from ._linear import Linear
from ._models.patched_forward import PatchedForward
from ._scores import Scores, TokenTerms
from ._shards import Shard
from ._teachers import Probabilities, TopK, Transform


def _shard_from(*state: Any) -> Shard:
    shard = object.__new__(Shard)
    shard.__setstate__(state)
    return shard


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "kloss._arguments": {each.__name__: each for each in (Linear, Probabilities, TopK, Transform)},
    "kloss._chosen": {"Scores": Scores},
    "kloss._patch": {"_Forward": PatchedForward, "_State": types.SimpleNamespace},
    "kloss._shard": {"_find_again": _shard_from},
}
for _name, _members in _OLD_MODULES.items():
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
vars(_losses)["TokenTerms"] = TokenTerms

torch.serialization.add_safe_globals([(TopK, "kloss._arguments.TopK")])
