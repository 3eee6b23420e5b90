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
from contenders import FOR_EVERY_CASE, Library, Step
from facts import facts
from linear_contenders import FOR_A_LINEAR_HEAD
from peer_problem import Case, Inputs, Problem, Result
from stored_contenders import FOR_STORED_LOGITS, IN_PLACE, WITHOUT_AUTOGRAD

# Each set has a results file. The last is for the CPU.
SETS = {
    "batches": [
        Case("labels", 8192, 128256, 4096, "pretraining"),
        Case("labels", 8192, 128256, 2048, "fine-tuning, 60% prompt", "prompts"),
        Case("labels", 2048, 128256, 4096, batch="prompts"),
        Case("labels", 8192, 128256, 4096, "LoRA (a frozen head), 60% prompt", "lora"),
        Case("labels", 8192, 128256, 2048, batch="adapter"),
        Case("labels", 2048, 128256, 4096, batch="accumulating"),
        Case("labels", 2048, 128256, 4096, batch="autocast"),
        Case("policy", 8192, 128256, 4096),
        Case("policy", 8192, 128256, 2048, "policy loss, half without advantage", "idle"),
        Case("policy", 8192, 128256, 4096, batch="among"),
        Case("policy", 2048, 128256, 4096, batch="terms"),
        Case("policy", 8192, 128256, 4096, batch="terms"),
        Case("policy", 8192, 128256, 4096, batch="frozen"),
        Case("forward_kl", 8192, 128256, 4096, "distillation by forward KL"),
        Case("jsd", 8192, 128256, 4096),
    ],
    "shapes": [
        Case("labels", 8192, 128256, 2048),
        Case("labels", 8192, 151936, 1024),
        Case("labels", 8192, 151936, 896),
        Case("labels", 32768, 151936, 2560),
        Case("policy", 8192, 151936, 1024),
        Case("policy", 8192, 151936, 1024, batch="frozen"),
        Case("forward_kl", 8192, 151936, 1024, teacher_hidden=4096),
        Case("jsd", 8192, 151936, 1024, teacher_hidden=4096),
    ],
    "stored": [
        *(Case("labels", 8192, vocab) for vocab in (32000, 50257, 128256, 262144)),
        Case("labels", 512, 128256),
        *(Case(kind, 8192, 128256) for kind in ("forward_kl", "reverse_kl", "jsd")),
    ],
    "given": [
        *(Case("labels", 8192, vocab, batch="given") for vocab in (32000, 128256)),
        *(Case(kind, 8192, 128256, batch="given") for kind in ("forward_kl", "reverse_kl")),
    ],
    "host": [
        *(Case(kind, 512, 128256) for kind in ("labels", "forward_kl", "reverse_kl", "jsd")),
        Case("labels", 1024, 32000, 1024),
        Case("labels", 2048, 128256, 256),
    ],
}
# By norm. Peers may round their loss, and their logits, to 16 bits.
MOST_LOSS_ERROR, MOST_GRADIENT_ERROR = 0.01, 0.1
# The GPU idles for these cycles first, so that the CPU runs ahead of it, as it does in training.
HEAD_START = 6_000_000
# After these turns, a setting stops if it takes over NEAR times as long as its library's fastest.
FIRST_TURNS, NEAR = 3, 1.03

# A setting's entry in the results, its step, and its times so far.
Runner = tuple[dict[str, Any], Step, list[float]]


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

    of_loss = error(loss.double().sum(), expected[0])
    of_gradients = [error(*pair) for pair in zip(gradients, expected[1], strict=True)]
    if not (of_loss <= MOST_LOSS_ERROR and all(e <= MOST_GRADIENT_ERROR for e in of_gradients)):
        raise ArithmeticError(f"its loss is off by {of_loss:.2g}, its gradients by {of_gradients}")
    return {"loss_error": of_loss, "gradient_errors": of_gradients, "partial": loss.numel() > 1}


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


def libraries_for(problem: Problem) -> dict[str, Library]:
    on_gpu = problem.student.is_cuda
    if problem.batch == "given":
        return WITHOUT_AUTOGRAD
    if problem.weight is None:
        return FOR_EVERY_CASE | IN_PLACE | (FOR_STORED_LOGITS if on_gpu else {})
    # Only PyTorch is set up for candidates and for an adapter.
    has_peers = on_gpu and problem.among is None and not problem.adapter
    return FOR_EVERY_CASE | (FOR_A_LINEAR_HEAD if has_peers else {})


def enlist(inputs: Inputs, without: list[str]) -> list[tuple[dict[str, Any], Step | None]]:
    """Every setting of every library. One that fails has no step, and its entry says why."""
    expected = inputs.problem.expected()
    contenders: list[tuple[dict[str, Any], Step | None]] = []
    for library, settings_for in libraries_for(inputs.problem).items():
        try:
            settings = {} if library in without else settings_for(inputs.problem)
        except Exception as error:  # a peer may fail in any way as it is imported
            if library.startswith("kloss"):
                raise
            print(f"{library} is left out: {error!r:.200}", flush=True)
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


def near_their_best(runners: list[Runner]) -> list[Runner]:
    """The settings that may still turn out to be their library's fastest."""
    timed = [(entry["implementation"], statistics.median(times)) for entry, _, times in runners]
    return [
        runner
        for runner, (library, median) in zip(runners, timed, strict=True)
        if median <= NEAR * min(each for other, each in timed if other == library)
    ]


def run_case(case: Case, device: str, samples: int, without: list[str]) -> list[dict[str, Any]]:
    inputs = Inputs(case, device)
    contenders = enlist(inputs, without)
    # A GPU's clock follows its power draw, so all take turns, and share one floor.
    floors: list[float] = []
    runners: list[Runner] = [(entry, step, []) for entry, step in contenders if step is not None]
    racing = runners
    for turn in range(samples):
        if turn == FIRST_TURNS:
            racing = near_their_best(runners)
        for _entry, step, times in random.sample(racing, len(racing)):
            floors.append(milliseconds(inputs.floor, device))
            times.append(milliseconds(step, device))
    floor = statistics.median(floors) * inputs.floor_factor
    for entry, _step, times in runners:
        call = statistics.median(times)
        entry.update(time_ms=call, floor_ms=floor, ratio=call / floor)
    names = {"name": case.name, "headline": bool(case.title), "title": case.title}
    entries = [names | each for each, _ in contenders]
    for entry in entries:
        outcome = entry.get("failure") or f"{entry['time_ms']:9.3f} ms {entry['ratio']:6.2f}"
        print(f"{case.name:76}{entry['implementation']:20}{entry['setting']:36}{outcome}")
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="?",
        default="batches" if torch.cuda.is_available() else "host",
        help=f"one of {', '.join(SETS)}; or a file from trained_head.py. All but host need a GPU",
    )
    parser.add_argument("--samples", type=int, default=11, help="timings; their median is reported")
    parser.add_argument(
        "--only", default="", help="the cases whose names match this regular expression"
    )
    parser.add_argument("--without", nargs="+", default=[], help="libraries to leave out")
    parser.add_argument("--commit", help="what to record, outside a git checkout")
    parser.add_argument("--out", type=Path, help="where to write JSON for report.py")
    options = parser.parse_args()
    if options.cases not in SETS and not Path(options.cases).is_file():
        parser.error(f"{options.cases} is neither a set of cases nor a file")
    device = "cpu" if options.cases == "host" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("these cases need a GPU")
    named = SETS.get(options.cases) or [Case.of_trained(Path(options.cases))]
    cases = [case for case in named if re.search(options.only, case.name)]
    if not cases or options.samples < 1:
        parser.error("--only must match a case, and --samples must be positive")
    torch.manual_seed(0)
    random.seed(0)
    # Waking autograd's thread would delay each peer that waits for the GPU.
    torch.autograd.set_multithreading_enabled(False)
    entries = []
    for case in cases:
        entries += run_case(case, device, options.samples, options.without)
        if options.out:  # after each case, so that an interrupted run loses little
            results = {"context": facts(device, options.commit), "benchmarks": entries}
            options.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
