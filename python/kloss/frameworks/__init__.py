"""Adapters for training frameworks, each imported on first use. See docs/frameworks.md."""

from types import ModuleType

from ..compat._submodules import submodule


def __getattr__(name: str) -> ModuleType:
    return submodule(__name__, name)
