"""Fine-tunes distilgpt2 with kloss.patch, and then distils gpt2 into it, live and from its top-64.

Each is also done in plain PyTorch, and this fails unless the two loss curves agree within 0.1%.
The models come from Hugging Face.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import kloss
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
TEMPERATURE = 2.0
TOP = 64
TOLERANCE = 1e-3
TASKS = {
    "alone": f"Fine-tuning {STUDENT}",
    "live": f"Distilling {TEACHER} into it",
    "saved": f"Distilling from a saved top-{TOP} of {TEACHER}",
}

Teacher = Tensor | kloss.TopK


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # of a step
    peak_mib: float


def with_tail(log_probs: Tensor) -> Tensor:
    """One more class holds the rest of the probability."""
    rest = (1 - log_probs.double().exp().sum(-1, keepdim=True)).clamp(min=1e-8)
    return torch.cat([log_probs, rest.log().float()], -1)


def plain_distillation(student: Tensor, teacher: Teacher, labels: Tensor) -> Tensor:
    logits = student.flatten(0, 1)
    if isinstance(teacher, kloss.TopK):
        log_q = with_tail(logits.log_softmax(-1).gather(-1, teacher.ids.flatten(0, 1).long()))
        log_p = with_tail(teacher.log_probs.flatten(0, 1))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    loss = F.cross_entropy(logits, labels.flatten())
    log_q = F.log_softmax(logits / TEMPERATURE, -1)
    log_p = F.log_softmax(teacher.flatten(0, 1) / TEMPERATURE, -1)
    return loss + TEMPERATURE**2 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def kloss_distillation(student: Tensor, teacher: Teacher, labels: Tensor) -> Tensor:
    if isinstance(teacher, kloss.TopK):
        return kloss.divergence(student, teacher, "forward_kl")
    # docs: begin
    return kloss.objective(
        student,
        labels,
        teacher,
        "forward_kl",
        divergence_weight=TEMPERATURE**2,
        distillation_temperature=TEMPERATURE,
    ).loss
    # docs: end


def read_tokens(path: Path, least: int, model: str = STUDENT) -> Tensor:
    files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    try:
        text = "\n".join(each.read_text(encoding="utf-8-sig") for each in files)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"{path} cannot be read as UTF-8 text: {error}")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    if len(tokens) < least:
        sys.exit(f"{path} holds {len(tokens)} tokens; at least {least} are needed")
    return torch.tensor(tokens)


def load(name: str, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Evaluation mode has no dropout, so both runs see the same model.
    return model.to(device).eval()


def logits_of(model: Any, batch: Tensor) -> Tensor:
    logits: Tensor = model(batch[:, :-1]).logits
    return logits


@torch.no_grad()
def save_top_k(batches: Tensor, device: str, file: Path) -> None:
    teacher = kloss.patch(load(TEACHER, device))
    found = [kloss.top_k(logits_of(teacher, each.to(device)), TOP) for each in batches]
    torch.save([each.to("cpu") for each in found], file)


def train(with_kloss: bool, task: str, batches: Tensor, device: str, file: Path) -> Run:
    student = load(STUDENT, device)
    distil = kloss_distillation if with_kloss else plain_distillation
    teacher = load(TEACHER, device).requires_grad_(False) if task == "live" else None
    for model in filter(None, (student, teacher)) if with_kloss else ():
        kloss.patch(model)
    saved = torch.load(file, map_location=device) if task == "saved" else None
    optimiser = torch.optim.AdamW(student.parameters(), lr=5e-5, fused=True)
    losses, seconds = [], []
    for step, batch in enumerate(batches.to(device)):
        start = time.perf_counter()
        if task == "alone":
            inputs = batch[:, :-1].contiguous()
            loss = student(input_ids=inputs, labels=inputs).loss
        else:
            taught = saved[step] if saved else logits_of(teacher, batch)
            loss = distil(logits_of(student, batch), taught, batch[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if batch.is_cuda else resident
    return Run(losses, sorted(seconds)[len(seconds) // 2], peak / 2**20)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def curves_agree(task: str, batches: Tensor, device: str, file: Path) -> bool:
    print(TASKS[task])
    if task == "saved":
        in_own_process(save_top_k, batches, device, file)
    curves = []
    for name in ("PyTorch", "kloss"):
        run = in_own_process(train, name == "kloss", task, batches, device, file)
        print(
            f"  {name:8} loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}, "
            f"{run.seconds:.3f} s a step, peak {run.peak_mib:.0f} MiB",
            flush=True,
        )
        curves.append(torch.tensor(run.losses))
    difference = (curves[1] / curves[0] - 1).abs().max().item()
    print(f"  over {len(batches)} steps the losses differ by at most {difference:.5%}")
    return difference <= TOLERANCE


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
    random = torch.Generator().manual_seed(0)
    shape = (options.steps, options.batch, 1)
    firsts = torch.randint(len(tokens) - options.length, shape, generator=random)
    batches = tokens[firsts + torch.arange(options.length + 1)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "top_k.pt")
        agree = [curves_agree(task, batches, options.device, file) for task in TASKS]
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
