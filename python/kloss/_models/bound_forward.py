"""A replacement for one module's forward."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import nn

from .._runtime.torch_private import REPLICATE


class BoundForward:
    """It acts as a bound method does, but can be pickled, and does not keep its module alive."""

    def __init__(self, module: nn.Module, former: Any) -> None:
        self.reference = weakref.ref(module)
        self.former = former  # another library's replacement, or None

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.module, "former": self.former}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.reference, self.former = weakref.ref(state["model"]), state["former"]

    @property
    def module(self) -> Any:
        module = self.reference()
        if module is None:
            raise RuntimeError("kloss.patch: this forward's model is gone. Keep the model itself")
        return module

    def install(self, name: str = "forward") -> None:
        attributes = self.module.__dict__
        attributes[REPLICATE] = self.replicate
        attributes[name] = self

    def uninstall(self, name: str = "forward") -> None:
        attributes = self.module.__dict__
        attributes.pop(REPLICATE, None)
        del attributes[name]
        if self.former is not None:
            attributes[name] = self.former

    def bound_to(self, module: nn.Module) -> Any:
        former = self.former
        if hasattr(former, "__func__"):
            former = functools.partial(former.__func__, module)
        return type(self)(module, former)

    def replicate(self) -> nn.Module:
        """nn.DataParallel's copies would all call the first module's forward."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self.bound_to(replica).install()
        return replica

    def original(self, *given: Any, **named: Any) -> Any:
        if self.former is not None:
            return self.former(*given, **named)
        return type(self.module).forward(self.module, *given, **named)
