"""Loads the compiled module, and says what it was built with."""

import ctypes
from pathlib import Path

# It loads the CUDA runtime and cuBLAS, so that the module needs no toolkit.
import torch  # noqa: F401

# Kokkos links the GPU's driver, which a login node lacks.
if (_stand_in := Path(__file__).with_name("_no_driver.so")).exists():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        ctypes.CDLL(str(_stand_in))

from . import _core


def build_info() -> dict[str, str | None]:
    """What this build has, and which host instructions it uses here. None is for what it lacks."""
    return _core.build_info()


__version__ = str(build_info()["version"])
