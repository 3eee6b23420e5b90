"""Three uses of patched models' logits: distillation, DPO, and perplexity with accuracy.

Each runs on patched and on unpatched models, and this fails unless the results agree within 0.1%,
or if the patched models' logits are materialized. The models come from Hugging Face.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kloss
import torch
import torch.nn.functional as F
import transformers
from fine_tune import STUDENT, TEACHER, TOLERANCE, load, read_tokens
from torch import Tensor

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH = 4, 129
# Less than these batches' logits, so that kloss would warn if it materialized them.
BUDGET = 64 << 20

Loss = Callable[[Any, Any, Tensor], Tensor]


def distillation(student: Any, teacher: Any, ids: Tensor) -> Tensor:
    # docs: begin
    with torch.no_grad():
        taught = teacher(ids).logits
    loss = kloss.divergence(student(ids).logits, taught, "forward_kl")
    # docs: end
    return loss


def plain_distillation(student: Any, teacher: Any, ids: Tensor) -> Tensor:
    with torch.no_grad():
        log_p = teacher(ids).logits.log_softmax(-1).flatten(0, 1)
    log_q = student(ids).logits.log_softmax(-1).flatten(0, 1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def sequence_log_probs(model: Any, ids: Tensor) -> Tensor:
    log_probs: Tensor = model(ids).logits[:, :-1].log_softmax(-1)
    return log_probs.gather(-1, ids[:, 1:, None]).sum((1, 2))


def dpo(policy: Any, reference: Any, ids: Tensor) -> Tensor:
    """Plain PyTorch, which needs no change for patched models. It prefers text to its reverse."""
    pairs = torch.cat([ids[: ROWS // 2], ids[: ROWS // 2].flip(1)])
    with torch.no_grad():
        old = sequence_log_probs(reference, pairs)
    chosen, rejected = (sequence_log_probs(policy, pairs) - old).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def train(loss_of: Loss, student: Any, other: Any, batches: Tensor) -> list[float]:
    optimiser, losses = torch.optim.SGD(student.parameters(), lr=2e-6), []
    for ids in batches:
        loss = loss_of(student, other, ids)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate(model: Any, batches: Tensor) -> list[float]:
    losses, hits = [], []
    for ids in batches:
        outputs = model(ids, labels=ids)
        losses.append(outputs.loss)
        hits.append(outputs.logits[:, :-1].argmax(-1) == ids[:, 1:])
    return [torch.stack(losses).mean().exp().item(), torch.cat(hits).float().mean().item()]


def results(task: str, patched: bool, text: Path, steps: int, device: str) -> list[float]:
    def model(name: str) -> Any:
        found = load(name, device)
        return kloss.patch(found, workspace_budget=BUDGET) if patched else found

    name = CHAT_MODEL if task == "evaluation" else STUDENT
    count = steps * ROWS * LENGTH
    batches = read_tokens(text, count, name)[:count].view(steps, ROWS, LENGTH).to(device)
    if task == "evaluation":
        return evaluate(model(name), batches)
    if task == "DPO":
        return train(dpo, model(name), model(name), batches)
    loss_of = distillation if patched else plain_distillation
    return train(loss_of, model(name), model(TEACHER), batches)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", default="/usr/share/common-licenses")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=4, help="default 4")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("the steps must be positive")
    warnings.simplefilter("error", kloss.UsageWarning)
    transformers.logging.set_verbosity_error()
    agree = True
    for task, title in {
        "distillation": f"Distilling {TEACHER} into {STUDENT}: each step's loss",
        "DPO": f"DPO of {STUDENT}: each step's loss",
        "evaluation": f"{CHAT_MODEL}: perplexity and accuracy",
    }.items():
        print(title)
        found = []
        for name in ("PyTorch", "kloss"):
            found.append(
                results(task, name == "kloss", options.text, options.steps, options.device)
            )
            print(f"  {name:8}", *[f"{each:.5f}" for each in found[-1]], flush=True)
        expected, actual = torch.tensor(found)
        agree &= torch.allclose(actual, expected, rtol=TOLERANCE, atol=0)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
