"""Turns on the TRL adapter when one of TRL's trainers runs a patched model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn

from .._runtime.torch_private import run_while_compiling
from .._runtime.usage_warning import warn
from .settings import SETTINGS, loss_terms

_trunks: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _expect_none(terms: Iterable[str]) -> bool:
    if terms:
        raise ValueError(
            f"kloss.patch cannot add {' or '.join(terms)} under TRL, whose trainers compute the "
            "loss themselves. Patch the model without that"
        )
    return True


def _any_is_patched() -> bool:
    found = [vars(trunk)[SETTINGS] for trunk in _trunks if SETTINGS in vars(trunk)]
    return bool([_expect_none(loss_terms(each)) for each in found])


def _turn_on(is_wanted: Callable[[], bool]) -> None:
    if "trl.trainer.utils" in sys.modules:
        from ..frameworks import trl

        try:
            trl._patch_while(is_wanted)
        except RuntimeError as error:
            warn(f"TRL's own loss runs. {error}")


@run_while_compiling
def _turn_on_for_good(*terms: str) -> None:
    """The compiler passes only constants to code that it runs, so no model can be watched."""
    _turn_on(lambda: _expect_none(terms))


def take_over(trunk: nn.Module) -> None:
    if torch.compiler.is_compiling():
        _turn_on_for_good(*loss_terms(trunk.__dict__[SETTINGS]))
    else:
        _trunks.add(trunk)
        _turn_on(_any_is_patched)
