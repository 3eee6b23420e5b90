"""Warnings about calls that are allowed, but are nearly always mistakes."""

from __future__ import annotations

from torch import Tensor

from ._messages import warn

_IDLE_VALUES = {"label_weight": (1, 0), "divergence_weight": (1, 0), "ignore_index": (-100,)}


def _differs(value: object, *usual: float) -> bool:
    """To read a tensor might wait for the GPU."""
    return isinstance(value, Tensor) or all(value != each for each in usual)


def about_beta(beta: float, kind: str | None) -> None:
    if kind != "jsd" and _differs(beta, 0.5):
        warn("beta has no effect unless kind is 'jsd'. Leave it out")


def about_absent(target: str, **options: float) -> None:
    for name, value in options.items():
        if _differs(value, *_IDLE_VALUES[name]):
            warn(f"{name} has no effect without the argument {target}. Give that, or leave it out")
