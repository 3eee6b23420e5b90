"""Says what this build has. On each device it checks a loss, and names the kernels."""

import argparse
import sys

import torch
import torch.nn.functional as F

from . import Linear, build_info, cross_entropy
from ._runtime.contexts import kernels_for

# Two roundings to bfloat16.
_TOLERANCE = 2**-7


def _relative_error(device: torch.device) -> float:
    """The larger of the loss's and the hidden gradient's, against float64."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(n, 64, generator=generator).bfloat16() / 2 for n in (256, 4096))
    labels = torch.randint(len(weight), (len(hidden),), generator=generator)
    exact = hidden.double().requires_grad_()
    expected = F.cross_entropy(exact @ weight.double().T, labels)

    hidden, weight = hidden.to(device).requires_grad_(), weight.to(device)
    can_multiply = device.type == "cuda" or build_info()["blas"]
    logits = Linear(hidden, weight) if can_multiply else hidden.float() @ weight.float().T
    loss = cross_entropy(logits, labels.to(device))
    found = (loss, *torch.autograd.grad(loss, hidden))
    pairs = zip(found, (expected, *torch.autograd.grad(expected, exact)), strict=True)
    return torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()


def _fault(device: torch.device) -> str | None:
    try:
        error = _relative_error(device)
    except (RuntimeError, ValueError) as refusal:
        return str(refusal)
    return None if error <= _TOLERANCE else f"the result is off by {error:.1e}"


def main() -> int:
    argparse.ArgumentParser("python -m kloss", description=__doc__).parse_args()
    for name, value in {**build_info(), "torch": torch.__version__}.items():
        print(f"{name.replace('_', ' '):<18} {value or 'none'}")
    faults = []
    for name in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        faults.append(_fault(torch.device(name)))
        outcome = (
            f"FAILED: {faults[-1]}" if faults[-1] else f"ok: {kernels_for(torch.device(name))}"
        )
        print(f"{name:<18} {outcome}")
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
