"""Lets pickles of kloss 0.2 open, which name private modules that no longer exist."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from ._models.patched_forward import PatchedForward
from ._shards import Shard
from ._teachers import TopK


def _shard_from(*state: Any) -> Shard:
    shard = object.__new__(Shard)
    shard.__setstate__(state)
    return shard


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "kloss._arguments": {"TopK": TopK},
    "kloss._patch": {"_Forward": PatchedForward, "_State": types.SimpleNamespace},
    "kloss._shard": {"_find_again": _shard_from},
}
for _name, _members in _OLD_MODULES.items():
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name]).update(_members)

torch.serialization.add_safe_globals([(TopK, "kloss._arguments.TopK")])
