"""Loads the compiled module, and says what it was built with."""

import ctypes
from pathlib import Path

# It loads the CUDA runtime and cuBLAS, so that the module needs no toolkit.
import torch

# Kokkos links the GPU's driver, which a login node lacks.
if (_stand_in := Path(__file__).with_name("_no_driver.so")).exists():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        ctypes.CDLL(str(_stand_in))

try:
    from . import _core
except ImportError as error:
    if "libcu" not in str(error):
        raise
    raise ImportError(
        f"kloss was built with CUDA, and takes its libraries from PyTorch, but {error}. PyTorch "
        f"{torch.__version__} has CUDA {torch.version.cuda}. Install one with the same major "
        "version of CUDA as kloss"
    ) from error

# For a Linear on the CPU, where Kokkos Kernels is absent or cannot run.
if (_sgemm := getattr(ctypes.CDLL(torch._C.__file__), "sgemm_", None)) is not None:
    _core.offer_sgemm(ctypes.cast(_sgemm, ctypes.c_void_p).value or 0)


def build_info() -> dict[str, str | None]:
    """What this build has, and which host instructions it uses here. None is for what it lacks."""
    return _core.build_info()


__version__ = str(build_info()["version"])
