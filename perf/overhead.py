#!/usr/bin/env python3
"""What loss and gradient cost the CPU, over plain PyTorch, on inputs too small to matter."""

import argparse
import statistics
import time
from collections.abc import Callable

import kloss
import torch
import torch.nn.functional as F
from torch import Tensor

ROWS, HIDDEN, VOCABULARY = 8, 64, 256
CALLS, ROUNDS = 200, 15


def microseconds(loss: Callable[[], Tensor], trained: list[Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        torch.autograd.grad(loss(), trained)
    elapsed = time.perf_counter() - start
    if trained[0].is_cuda:
        torch.cuda.synchronize()
    return elapsed / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    # Waking autograd's thread would add as much to both, and much noise.
    torch.autograd.set_multithreading_enabled(False)
    logits, hidden, weight = (
        torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in [(ROWS, VOCABULARY), (ROWS, HIDDEN), (VOCABULARY, HIDDEN)]
    )
    labels = torch.randint(VOCABULARY, (ROWS,), device=device)
    cases: dict[str, tuple[list[Tensor], Callable[[], Tensor], Callable[[], Tensor]]] = {
        "stored logits": (
            [logits],
            lambda: kloss.cross_entropy(logits, labels),
            lambda: F.cross_entropy(logits, labels),
        ),
        "linear": (
            [hidden, weight],
            lambda: kloss.cross_entropy(kloss.Linear(hidden, weight), labels),
            lambda: F.cross_entropy(hidden @ weight.T, labels),
        ),
    }
    print("| case | kloss µs | PyTorch µs | ratio |\n|---|---:|---:|---:|")
    for name, (trained, *losses) in cases.items():
        rounds = [[microseconds(loss, trained) for loss in losses] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
