"""Turns on the TRL adapter when one of TRL's trainers runs a patched model."""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection

import torch
from torch import nn

from .._runtime.torch_private import run_while_compiling, traced_places
from .._runtime.usage_warning import warn
from .settings import SETTINGS, loss_terms

_trunks: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that TRL has run


def _is_called_by_trl() -> bool:
    if "trl.trainer.utils" not in sys.modules:
        return False
    package = os.path.dirname(str(sys.modules["trl"].__file__)) + os.sep
    files = [file for file, _ in traced_places()]
    files += [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    return any(file.startswith(package) for file in files)


def _is_wanted(terms_of_models: list[Collection[str]]) -> bool:
    """Whether TRL has run any patched model. Raises if one has terms that TRL would leave out."""
    for terms in filter(None, terms_of_models):
        raise ValueError(
            f"kloss.patch cannot add {' or '.join(terms)} under TRL, whose trainers compute the "
            "loss themselves. Patch the model without that"
        )
    return bool(terms_of_models)


def _terms_of_patched_models() -> list[Collection[str]]:
    return [loss_terms(vars(trunk)[SETTINGS]) for trunk in _trunks if SETTINGS in vars(trunk)]


def _turn_on(terms_of_models: Callable[[], list[Collection[str]]]) -> None:
    from ..frameworks import trl

    try:
        trl._patch_while(lambda: _is_wanted(terms_of_models()))
    except RuntimeError as error:
        warn(f"TRL's own loss runs. {error}")


@run_while_compiling
def _take_over_for_good(*terms: str) -> None:
    """The compiler passes only constants to code that it runs, so no model can be watched."""
    if _is_called_by_trl():
        _turn_on(lambda: [terms])


def take_over(trunk: nn.Module) -> None:
    if torch.compiler.is_compiling():
        _take_over_for_good(*loss_terms(trunk.__dict__[SETTINGS]))
    elif _is_called_by_trl():
        _trunks.add(trunk)
        _turn_on(_terms_of_patched_models)
