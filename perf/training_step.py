#!/usr/bin/env python3
"""Times whole steps of a transformers model on a GPU: stock, with Liger, and with kloss.

The models are randomly initialised in bfloat16, with gradient checkpointing and fused AdamW.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kloss
import torch
import transformers
from facts import facts

# Each family's name, and the published sizes.
MODELS = {
    "Qwen3-0.6B": (
        "qwen3",
        {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072}
        | {"num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128},
    ),
    "Llama-3.2-1B": (
        "llama",
        {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
        | {"num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 64},
    ),
}
LENGTH = 2048
# Each library and setting, with what that adds to the model's arguments.
CONTENDERS: dict[tuple[str, str], dict[str, int]] = {
    ("kloss", ""): {},
    ("stock", ""): {},
    ("Liger", "default"): {},
    ("Liger", "one chunk"): {"chunk_mem_const": 1 << 20},
}
# Each kind of step, as it ends an entry's name: its share of prompt tokens, and whether it trains.
STEPS = {"": (0.0, True), ", three fifths prompt": (0.6, True), ", evaluation": (0.0, False)}


def build(name: str) -> Any:
    family, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False
    )
    with torch.device("cuda"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    return model.train()


@contextlib.contextmanager
def using(implementation: str, model: Any) -> Iterator[None]:
    if implementation == "kloss":
        kloss.patch(model)
    elif implementation == "Liger":
        liger = importlib.import_module("liger_kernel.transformers")
        apply = getattr(liger, "apply_liger_kernel_to_" + model.config.model_type)
        apply(
            rope=False, rms_norm=False, swiglu=False, fused_linear_cross_entropy=True, model=model
        )
    try:
        yield
    finally:
        vars(kloss.unpatch(model)).pop("forward", None)


def step(
    model: Any, optimiser: torch.optim.Optimizer, batch: dict[str, torch.Tensor], **options: int
) -> dict[str, float]:
    """An evaluation's peak includes the optimiser's state, as it does during training."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with torch.set_grad_enabled(model.training):
        loss = model(**batch, **options).loss
    if model.training:
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak": torch.cuda.max_memory_allocated(), "loss": loss.item()}


def measure(
    name: str, model: Any, optimiser: torch.optim.Optimizer, count: int, kind: str, samples: int
) -> list[dict[str, Any]]:
    """They take turns, since the GPU's clock drifts. With no learning rate, the losses agree."""
    tokens = torch.randint(model.config.vocab_size, (count // LENGTH, LENGTH), device="cuda")
    prompt, trains = STEPS[kind]
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    batch["labels"][:, : round(prompt * LENGTH)] = -100
    model.train(trains)
    steps: dict[tuple[str, str], list[dict[str, float]]] = {
        who: []
        for who in CONTENDERS
        if who[0] != "Liger" or importlib.util.find_spec("liger_kernel")
    }
    for _ in range(1 + samples):
        for who in list(steps):
            try:
                # Liger must be told to leave out the logits of an evaluation.
                options = CONTENDERS[who] | ({"skip_logits": True} if who[0] == "Liger" else {})
                with using(who[0], model):
                    steps[who].append(step(model, optimiser, batch, **options))
            except torch.OutOfMemoryError:
                del steps[who]
                optimiser.zero_grad()
    entries: list[dict[str, Any]] = []
    for (implementation, setting), (first, *timed) in steps.items():
        if abs(first["loss"] / steps["kloss", ""][0]["loss"] - 1) > 1e-3:
            raise RuntimeError(f"the loss of {implementation} differs from kloss's")
        seconds = statistics.median(each["seconds"] for each in timed)
        entries.append(
            {
                "name": f"{name}, {count} tokens{kind}",
                "implementation": implementation,
                "setting": setting,
                "time_ms": 1e3 * seconds,
                "tokens_per_second": count / seconds,
                "peak_MiB": max(each["peak"] for each in timed) / 2**20,
            }
        )
    return [each | {"ratio": each["time_ms"] / entries[0]["time_ms"]} for each in entries]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file, for report.py")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 32768], help="in a step")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--commit", help="what to record, outside a git checkout")
    options = parser.parse_args()
    if options.samples < 1 or any(count < 1 or count % LENGTH for count in options.tokens):
        parser.error(f"the numbers must be positive, and the tokens multiples of {LENGTH}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    entries = []
    for name in MODELS:
        model = build(name)
        optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        for count, kind in itertools.product(options.tokens, STEPS):
            entries += measure(name, model, optimiser, count, kind, options.samples)
    context = facts("cuda", options.commit)
    options.out.write_text(json.dumps({"context": context, "benchmarks": entries}, indent=1) + "\n")


if __name__ == "__main__":
    main()
