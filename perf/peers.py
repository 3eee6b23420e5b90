#!/usr/bin/env python3
"""Times kloss, through PyTorch, beside each setting of each peer that can be imported."""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from facts import facts
from peer_losses import ANYWHERE, ON_A_GPU, Step
from peer_problem import Case, Inputs, Result

CASES = {
    "cuda": [
        Case("labels", 8192, 128256, 4096, headline=True),
        Case("labels", 8192, 128256, 2048),
        Case("labels", 8192, 151936, 1024, headline=True),
        Case("labels", 32768, 151936, 2560),
        Case("policy", 8192, 128256, 4096, headline=True),
        Case("jsd", 8192, 128256, 4096, headline=True),
        Case("forward_kl", 8192, 128256, 4096),
        Case("jsd", 8192, 151936, 1024, teacher_hidden=4096),
        Case("forward_kl", 8192, 151936, 1024, teacher_hidden=4096),
        Case("labels", 8192, 128256, 2048, batch="prompts"),
        Case("labels", 2048, 128256, 4096, batch="prompts"),
        Case("policy", 8192, 128256, 2048, batch="idle"),
        Case("policy", 2048, 128256, 4096, batch="idle"),
        Case("policy", 8192, 128256, 4096, batch="among"),
        Case("policy", 8192, 151936, 1024, batch="among"),
        Case("policy", 2048, 128256, 4096, batch="terms"),
        Case("policy", 8192, 128256, 4096, batch="terms"),
        Case("policy", 8192, 128256, 4096, batch="frozen"),
        Case("policy", 8192, 151936, 1024, batch="frozen"),
        Case("labels", 2048, 128256, 4096, batch="accumulating"),
        Case("labels", 2048, 128256, 4096, batch="autocast"),
        Case("labels", 8192, 32000, headline=True),
        Case("labels", 8192, 50257),
        Case("labels", 8192, 128256, headline=True),
        Case("labels", 8192, 262144),
        Case("labels", 512, 128256),
        Case("forward_kl", 8192, 128256, headline=True),
        Case("reverse_kl", 8192, 128256),
        Case("jsd", 8192, 128256),
    ],
    "cpu": [
        *(Case(kind, 512, 128256) for kind in ("labels", "forward_kl", "reverse_kl", "jsd")),
        Case("labels", 1024, 32000, 1024),
        Case("labels", 2048, 128256, 256),
    ],
}
# By norm. Peers may round their loss, and their logits, to 16 bits.
MOST_LOSS_ERROR, MOST_GRADIENT_ERROR = 0.01, 0.1
# The GPU idles for these cycles first, so that the CPU runs ahead of it, as it does in training.
HEAD_START = 6_000_000


def milliseconds(step: Callable[[], object], device: str) -> float:
    if device == "cpu":
        begin = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - begin)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START)
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def check(result: Result, expected: Result) -> dict[str, Any]:
    """A result with each row's loss is `partial`: the mean is left to the caller."""
    loss, gradients = result

    def error(value: torch.Tensor, right: torch.Tensor) -> float:
        norm = torch.linalg.vector_norm
        return float(norm(torch.sub(right, value.detach(), alpha=1 / loss.numel())) / norm(right))

    of_loss = error(loss.float().sum(), expected[0])
    of_gradients = [error(*pair) for pair in zip(gradients, expected[1], strict=True)]
    if not (of_loss <= MOST_LOSS_ERROR and all(e <= MOST_GRADIENT_ERROR for e in of_gradients)):
        raise ArithmeticError(f"its loss is off by {of_loss:.2g}, its gradients by {of_gradients}")
    return {"loss_error": of_loss, "gradient_error": max(of_gradients), "partial": loss.numel() > 1}


def try_out(inputs: Inputs, step: Step, expected: Result) -> dict[str, Any]:
    """Warms it up, checks its values, and measures its memory."""
    inputs.floor()
    inputs.clear_gradients()
    found = check(step(), expected)
    if inputs.original.is_cuda:
        inputs.floor()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _, gradients = step()
        # A linear layer's gradients are needed in any case; that of stored logits is not.
        needed = 0 if inputs.problem.weight is None else sum(each.nbytes for each in gradients)
        found["extra_MiB"] = (torch.cuda.max_memory_allocated() - before - needed) / 2**20
    return found


def enlist(inputs: Inputs, device: str) -> list[tuple[dict[str, Any], Step | None]]:
    """Every setting of every library. One that fails has no step, and its entry says why."""
    expected = inputs.problem.expected()
    contenders: list[tuple[dict[str, Any], Step | None]] = []
    for library, settings_for in (ANYWHERE | ON_A_GPU if device == "cuda" else ANYWHERE).items():
        try:
            settings = settings_for(inputs.problem)
        except ImportError as error:
            print(f"{library} is left out: {error}", flush=True)
            continue
        for setting, step in settings.items():
            entry = {"implementation": library, "setting": setting}
            try:
                contenders.append((entry | try_out(inputs, step, expected), step))
            except Exception as error:
                if library.startswith("kloss"):
                    raise
                contenders.append((entry | {"failure": f"{error!r:.200}"}, None))
    return contenders


def run_case(case: Case, device: str, samples: int) -> list[dict[str, Any]]:
    inputs = Inputs(case, device)
    contenders = enlist(inputs, device)
    # A GPU's clock follows its power draw, so all take turns, and share one floor.
    floors: list[float] = []
    runners: list[tuple[dict[str, Any], Step, list[float]]]
    runners = [(entry, step, []) for entry, step in contenders if step is not None]
    for _ in range(samples):
        for _entry, step, times in random.sample(runners, len(runners)):
            floors.append(milliseconds(inputs.floor, device))
            times.append(milliseconds(step, device))
    floor = statistics.median(floors) * inputs.floor_factor
    for entry, _step, times in runners:
        call = statistics.median(times)
        entry.update(time_ms=call, floor_ms=floor, ratio=call / floor)
    entries = [{"name": case.name, "headline": case.headline} | each for each, _ in contenders]
    for entry in entries:
        outcome = entry.get("failure") or f"{entry['time_ms']:9.3f} ms {entry['ratio']:6.2f}"
        print(f"{case.name:76}{entry['implementation']:20}{entry['setting']:23}{outcome}")
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=list(CASES), default=default)
    parser.add_argument("--samples", type=int, default=15, help="timings; their median is reported")
    parser.add_argument(
        "--only", default="", help="the cases whose names match this regular expression"
    )
    parser.add_argument("--commit", help="what to record, outside a git checkout")
    parser.add_argument("--out", type=Path, help="where to write JSON for report.py")
    options = parser.parse_args()
    cases = [case for case in CASES[options.device] if re.search(options.only, case.name)]
    if not cases or options.samples < 1:
        parser.error("--only must match a case, and --samples must be positive")
    torch.manual_seed(0)
    random.seed(0)
    # Waking autograd's thread would delay each peer that waits for the GPU.
    torch.autograd.set_multithreading_enabled(False)
    entries = [entry for case in cases for entry in run_case(case, options.device, options.samples)]
    if options.out:
        results = {"context": facts(options.device, options.commit), "benchmarks": entries}
        options.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
