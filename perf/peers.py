#!/usr/bin/env python3
"""Times kloss, through PyTorch, beside each peer that can be imported, on the same tensors."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peer_losses import ANYWHERE, ON_A_GPU, Data, Step


class Case(NamedTuple):
    kind: str
    rows: int
    vocab: int
    hidden: int = 0

    @property
    def name(self) -> str:
        names = {"labels": "cross-entropy", "jsd": "JSD", "policy": "clipped policy loss"}
        loss = names.get(self.kind, self.kind.replace("_kl", " KL"))
        if self.hidden:
            return f"linear + {loss}, {self.rows} x {self.hidden} x {self.vocab}"
        return f"{loss}, V = {self.vocab}"


DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
CASES = {
    "cuda": [
        *(Case("labels", 8192, vocab) for vocab in (32000, 50257, 128256, 262144)),
        *(Case(kind, 8192, 128256) for kind in DIVERGENCES),
        Case("labels", 8192, 128256, 4096),
        Case("labels", 8192, 128256, 2048),
        Case("labels", 8192, 151936, 1024),
        Case("labels", 32768, 151936, 2560),
        Case("jsd", 8192, 128256, 4096),
        Case("policy", 8192, 128256, 4096),
    ],
    "cpu": [
        *(Case(kind, 512, 128256) for kind in ("labels", *DIVERGENCES)),
        Case("labels", 1024, 32000, 1024),
    ],
}


class Bench:
    """One case's tensors and its floor: a copy of the logits, or the bare GEMMs."""

    def __init__(self, case: Case, device: str) -> None:
        dtype = torch.bfloat16 if device == "cuda" else torch.float32

        def normal(rows: int, columns: int, spread: float) -> torch.Tensor:
            return torch.randn(rows, columns, device=device, dtype=dtype).mul_(spread)

        def model() -> tuple[torch.Tensor, torch.Tensor | None]:
            if not case.hidden:
                return normal(case.rows, case.vocab, 3), None
            return normal(case.rows, case.hidden, 1), normal(
                case.vocab, case.hidden, 3 / case.hidden**0.5
            )

        self.on_gpu = device == "cuda"
        self.original, weight = model()
        labels = torch.randint(case.vocab, (case.rows,), device=device)
        self.data = Data(case.kind, self.original.clone().requires_grad_(), labels, weight=weight)
        if case.kind == "policy":
            self.data.advantages = torch.rand(case.rows, device=device)
        elif case.kind != "labels":
            self.data.teacher, self.data.teacher_weight = model()
        self.floor_factor = 1.5 if case.kind != "labels" and weight is None else 1.0
        if weight is not None:
            weight.requires_grad_()
            self.products = [normal(case.rows, case.vocab, 1), *model()]

    @torch.no_grad()
    def restore(self) -> None:
        self.data.student.copy_(self.original)

    @torch.no_grad()
    def floor(self) -> None:
        data = self.data
        if data.weight is None:
            return self.restore()
        logits, d_hidden, d_weight = self.products
        assert logits is not None
        if data.teacher is not None:
            torch.mm(data.teacher, data.teacher_weight.T, out=logits)
        torch.mm(data.student, data.weight.T, out=logits)
        torch.mm(logits, data.weight, out=d_hidden)
        torch.mm(logits.T, data.student, out=d_weight)

    def milliseconds(self, step: Callable[[], object]) -> float:
        if not self.on_gpu:
            self.restore()
            begin = time.perf_counter()
            step()
            return 1e3 * (time.perf_counter() - begin)
        # In training, the host runs ahead of the GPU. These copies let it do so here.
        for _ in range(4):
            self.restore()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def try_out(self, step: Step) -> dict[str, float]:
        """Warms it up, and gives its loss and its memory."""
        self.milliseconds(step)
        self.restore()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if self.on_gpu else 0
        loss, gradients = step()
        result = {"loss": loss.item()}
        if self.on_gpu:
            # A linear layer's gradients are needed in any case; that of stored logits is not.
            needed = 0 if self.data.weight is None else sum(each.nbytes for each in gradients)
            result["extra_MiB"] = (torch.cuda.max_memory_allocated() - before - needed) / 2**20
        return result

    def race(self, steps: dict[str, Step], samples: int) -> tuple[float, dict[str, float]]:
        """A GPU's clock follows its power draw, so all take turns, and share one floor."""
        floors = []
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(samples):
            for name in random.sample(list(steps), len(steps)):
                floors.append(self.milliseconds(self.floor))
                times[name].append(self.milliseconds(steps[name]))
        medians = {name: statistics.median(each) for name, each in times.items()}
        return statistics.median(floors) * self.floor_factor, medians


def run_case(case: Case, device: str, samples: int) -> list[dict[str, Any]]:
    bench = Bench(case, device)
    entries: list[dict[str, Any]] = []
    steps = {}
    for name, make in (ANYWHERE | ON_A_GPU if device == "cuda" else ANYWHERE).items():
        try:
            step = make(bench.data)
            if step is None:
                continue
            result = bench.try_out(step)
        except Exception as error:
            if name.startswith("kloss"):
                raise
            print(f"{case.name:46} {name:20} left out: {error!r:.200}", flush=True)
            continue
        # Some peers return a 16-bit loss.
        if entries and abs(result["loss"] / entries[0]["loss"] - 1) > 0.02:
            sys.exit(f"{case.name}: {name} gives {result['loss']}, and kloss {entries[0]['loss']}")
        entries.append({"name": case.name, "implementation": name, **result})
        steps[name] = step
    floor, times = bench.race(steps, samples)
    for entry, (name, call) in zip(entries, times.items(), strict=True):
        entry.update(time_ms=call, floor_ms=floor, ratio=call / floor)
        print(f"{case.name:46} {name:20} {call:9.3f} ms {call / floor:6.2f}", flush=True)
    return entries


def facts(device: str, commit: str | None) -> dict[str, str]:
    versions = []
    for package in (
        "torch",
        "triton",
        "transformers",
        "liger_kernel",
        "quack",
        "fast_llm",
        "transformer_engine",
        "cut_cross_entropy",
    ):
        if package in sys.modules:
            name = "quack-kernels" if package == "quack" else package
            versions += [f"{package} {each.version}" for each in metadata.distributions(name=name)][
                :1
            ]
    if commit is None:
        arguments = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
        commit = subprocess.run(arguments, capture_output=True, text=True).stdout.strip()
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "backend": torch.cuda.get_device_name() if device == "cuda" else threads,
        "versions": ", ".join(versions),
        "commit": commit or "unknown",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=list(CASES), default=default)
    parser.add_argument("--samples", type=int, default=11, help="timings; their median is reported")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--commit", help="what to record, outside a git checkout")
    parser.add_argument("--out", type=Path, help="where to write JSON for report.py")
    options = parser.parse_args()
    cases = [case for case in CASES[options.device] if options.only in case.name]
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
