"""Fine-tunes distilgpt2, and distils gpt2 into it, once with plain PyTorch and once with kloss.

It fails unless the two loss curves agree within 0.1%. The models come from Hugging Face.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import kloss
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
TEMPERATURE = 2.0
TOLERANCE = 1e-3

# A model's last hidden states, and the weight of its head.
Head = tuple[Tensor, Tensor]


def plain_loss(student: Head, teacher: Head | None, labels: Tensor) -> Tensor:
    logits = F.linear(*student).flatten(0, 1)
    loss = F.cross_entropy(logits, labels.flatten())
    if teacher is None:
        return loss
    log_q = F.log_softmax(logits / TEMPERATURE, -1)
    log_p = F.log_softmax(F.linear(*teacher).flatten(0, 1) / TEMPERATURE, -1)
    return loss + TEMPERATURE**2 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def kloss_loss(student: Head, teacher: Head | None, labels: Tensor) -> Tensor:
    if teacher is None:
        return kloss.cross_entropy(kloss.Linear(*student), labels)
    # docs: begin
    return kloss.objective(
        kloss.Linear(*student),
        labels,
        kloss.Linear(*teacher),
        "forward_kl",
        divergence_weight=TEMPERATURE**2,
        distillation_temperature=TEMPERATURE,
    ).loss
    # docs: end


def read_tokens(path: Path, least: int) -> Tensor:
    files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    try:
        text = "\n".join(each.read_text(encoding="utf-8-sig") for each in files)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"{path} cannot be read as UTF-8 text: {error}")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(STUDENT)
    tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    if len(tokens) < least:
        sys.exit(f"{path} holds {len(tokens)} tokens; at least {least} are needed")
    return torch.tensor(tokens)


def train(
    loss_of: Callable[[Head, Head | None, Tensor], Tensor],
    distils: bool,
    tokens: Tensor,
    options: argparse.Namespace,
) -> tuple[list[float], float, float]:
    """Each step's loss, the seconds per step, and the peak memory in MiB."""
    device = torch.device(options.device)
    transformers.logging.disable_progress_bar()

    def load(name: str) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.to(device).eval()  # without dropout, so that both runs see the same model

    def head(model: Any, inputs: Tensor) -> Head:
        return model.transformer(inputs).last_hidden_state, model.lm_head.weight

    student, teacher = load(STUDENT), load(TEACHER).requires_grad_(False) if distils else None
    optimiser = torch.optim.AdamW(student.parameters(), lr=5e-5, fused=True)
    random = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in range(options.steps):
        start = time.perf_counter()
        firsts = torch.randint(len(tokens) - options.length, (options.batch, 1), generator=random)
        batch = tokens[firsts + torch.arange(options.length + 1)].to(device)
        taught = None if teacher is None else head(teacher, batch[:, :-1])
        loss = loss_of(head(student, batch[:, :-1]), taught, batch[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
    return losses, sorted(seconds)[len(seconds) // 2], peak / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", default="/usr/share/common-licenses")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in [("steps", 50), ("batch", 2), ("length", 64)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 1 or options.length > 1024:
        parser.error("the numbers must be positive, and the length at most 1024")
    tokens = read_tokens(options.text, options.length + 1)

    agree = True
    for distils in (False, True):
        print(f"Distilling {TEACHER} into {STUDENT}" if distils else f"Fine-tuning {STUDENT}")
        curves = []
        for name, loss_of in [("PyTorch", plain_loss), ("kloss", kloss_loss)]:
            # Each run has a process of its own, so that its peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                losses, seconds, peak = pool.submit(
                    train, loss_of, distils, tokens, options
                ).result()
            print(
                f"  {name:8} loss {losses[0]:.4f} -> {losses[-1]:.4f}, "
                f"{seconds:.3f} s a step, peak {peak:.0f} MiB",
                flush=True,
            )
            curves.append(torch.tensor(losses))
        difference = (curves[1] / curves[0] - 1).abs().max().item()
        print(f"  over {options.steps} steps the losses differ by at most {difference:.5%}")
        agree &= difference <= TOLERANCE
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
