"""Drop-ins with other libraries' signatures and conventions. docs/migration.md compares them."""

from types import ModuleType

from ._submodules import submodule


def __getattr__(name: str) -> ModuleType:
    return submodule(__name__, name)
