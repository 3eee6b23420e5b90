"""One case of the comparison: its tensors, its floor, and its loss in plain PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The loss, and the gradient of each trained tensor.
Result = tuple[Tensor, list[Tensor]]

SPREAD = 3
ROWS_AT_ONCE = 1024
MICRO_BATCHES = 4
ADAPTER_RANK = 16

# What a trainer's call has that the plain one lacks.
BATCHES = {
    "": "",
    "prompts": "three fifths prompt",
    "lora": "frozen head, three fifths prompt",
    "adapter": "LoRA on the head",
    "idle": "half without advantage",
    "terms": "by log-probabilities",
    "frozen": "frozen head",
    "among": "among 64 ids",
    "accumulating": "accumulating",
    "autocast": "accumulating under autocast",
    "given": "upstream gradient given",
    "trained": "a trained model",
}


class Case(NamedTuple):
    kind: str  # "labels", "policy", or a divergence
    rows: int
    vocab: int
    hidden: int = 0
    title: str = ""  # for the README, whose cases have one
    batch: str = ""  # one of BATCHES
    teacher_hidden: int = 0  # if it differs
    tensors: Path | None = None  # from trained_head.py, in place of random ones

    @staticmethod
    def of_trained(path: Path) -> Case:
        saved = torch.load(path, mmap=True)
        rows, (vocab, hidden) = len(saved["labels"]), saved["weight"].shape
        return Case("labels", rows, vocab, hidden, batch="trained", tensors=path)

    @property
    def name(self) -> str:
        names = {"labels": "cross-entropy", "jsd": "JSD", "policy": "clipped policy loss"}
        loss = names.get(self.kind, self.kind.replace("_kl", " KL"))
        parts = [f"linear + {loss}" if self.hidden else loss, BATCHES[self.batch]]
        if self.hidden:
            parts += [f"teacher of {self.teacher_hidden}" if self.teacher_hidden else ""]
            parts += [f"{self.rows} x {self.hidden} x {self.vocab}"]
        else:
            parts += [f"V = {self.vocab}", "" if self.rows == 8192 else f"{self.rows} rows"]
        return ", ".join(filter(None, parts))


def clipped(log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor) -> Tensor:
    ratio = (log_prob - old_log_prob).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def _logits(values: Tensor, weight: Tensor | None, adapter: tuple[Tensor, ...] = ()) -> Tensor:
    logits = values if weight is None else F.linear(values, weight)
    if adapter:
        logits = logits + F.linear(F.linear(values, adapter[0]), adapter[1])
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _with_adapter(weight: Tensor) -> Any:
    """PEFT's LoRA layer around this frozen weight."""
    import peft

    base = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    base.weight = nn.Parameter(weight, requires_grad=False)
    config = peft.LoraConfig(
        r=ADAPTER_RANK, lora_alpha=ADAPTER_RANK, target_modules=["head"], init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, nn.ModuleDict({"head": base})).head


@dataclass
class Problem:
    """With a `weight`, `student` and `teacher` are hidden states; without, they are logits."""

    kind: Any
    student: Tensor
    labels: Tensor
    weight: Any = None
    teacher: Any = None
    teacher_weight: Any = None
    policy: tuple[Tensor, ...] = ()  # what `clipped` takes after the log-probabilities
    batch: str = ""
    among: Any = None  # distinct ids, of which the first is the label
    adapter: tuple[Tensor, ...] = ()  # LoRA's two matrices
    adapted_head: Any = None  # the module that holds them

    @property
    def head(self) -> tuple[Tensor, Tensor]:
        return self.student, self.weight

    @property
    def trains_weight(self) -> bool:
        return self.weight is not None and self.batch not in ("frozen", "lora", "adapter")

    @property
    def trained(self) -> list[Tensor]:
        return list(self.head) if self.trains_weight else [self.student, *self.adapter]

    @property
    def has_prompts(self) -> bool:
        return self.batch in ("prompts", "lora")

    @property
    def needs_log_probs(self) -> bool:
        """Whether a policy's loss must be written on all tokens' log-probabilities at once."""
        return self.batch in ("terms", "frozen", "among")

    @property
    def accumulates(self) -> bool:
        return self.batch in ("accumulating", "autocast")

    def with_labelled_rows(self) -> Problem:
        rows = (self.labels >= 0).nonzero()[:, 0]
        return replace(self, student=self.student[rows], labels=self.labels[rows])

    def differentiate(self, loss: Tensor) -> Result:
        if not self.accumulates:
            return loss.detach(), list(torch.autograd.grad(loss, self.trained))
        torch.autograd.backward(loss / MICRO_BATCHES)
        return loss.detach(), [each.grad for each in self.trained if each.grad is not None]

    def log_prob(self) -> Tensor:
        logits = _logits(self.student, self.weight)
        if self.among is not None:
            return logits.gather(-1, self.among).log_softmax(-1)[:, 0]
        return -F.cross_entropy(logits, self.labels, reduction="none")

    def plain_loss(self) -> Tensor:
        if self.kind == "labels":
            return F.cross_entropy(_logits(*self.head, self.adapter), self.labels)
        if self.kind == "policy":
            return clipped(self.log_prob(), *self.policy).mean()
        log_q = _logits(self.student, self.weight).log_softmax(-1)
        log_p = _logits(self.teacher, self.teacher_weight).log_softmax(-1)

        def kl(first: Tensor, second: Tensor) -> Tensor:
            return F.kl_div(second, first, reduction="batchmean", log_target=True)

        if self.kind == "jsd":
            log_m = torch.logaddexp(log_p, log_q) - math.log(2)
            return (kl(log_p, log_m) + kl(log_q, log_m)) / 2
        return kl(log_p, log_q) if self.kind == "forward_kl" else kl(log_q, log_p)

    def expected(self) -> Result:
        """By plain PyTorch in float64, a few rows at a time."""

        def wide(tensor: Any, rows: slice = slice(None)) -> Any:
            return None if tensor is None else tensor.detach()[rows].double()

        whole = replace(self, weight=wide(self.weight), teacher_weight=wide(self.teacher_weight))
        whole.adapter = tuple(map(wide, self.adapter))
        loss = self.student.new_zeros((), dtype=torch.float64)
        gradients = [torch.zeros_like(each, dtype=torch.float32) for each in self.trained]
        for first in range(0, len(self.labels), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            part = replace(
                whole,
                student=wide(self.student, rows),
                labels=self.labels[rows],
                teacher=wide(self.teacher, rows),
                policy=tuple(each[rows] for each in self.policy),
                among=None if self.among is None else self.among[rows],
                batch="" if self.accumulates else self.batch,
            )
            for each in part.trained:
                each.requires_grad_()
            share = (part.labels >= 0).sum().double() / (self.labels >= 0).sum()
            value, (of_rows, *of_parameters) = part.differentiate(part.plain_loss() * share)
            loss += value
            gradients[0][rows] = of_rows
            for total, each in zip(gradients[1:], of_parameters, strict=True):
                total += each
        return loss, [each / MICRO_BATCHES for each in gradients] if self.accumulates else gradients


class Inputs:
    """A case's problem, and its floor: a copy of the logits, or the bare GEMMs."""

    def __init__(self, case: Case, device: str) -> None:
        dtype = torch.bfloat16 if device == "cuda" else torch.float32

        def normal(rows: int, columns: int, spread: float) -> Tensor:
            return torch.randn(rows, columns, device=device, dtype=dtype).mul_(spread)

        def model(hidden: int = case.hidden) -> tuple[Tensor, Any]:
            if not hidden:
                return normal(case.rows, case.vocab, SPREAD), None
            return normal(case.rows, hidden, 1), normal(case.vocab, hidden, SPREAD / hidden**0.5)

        self.original, weight = model()
        labels = torch.randint(case.vocab, (case.rows,), device=device)
        position = torch.arange(case.rows, device=device)
        if case.tensors is not None:
            saved = torch.load(case.tensors, map_location=device)
            self.original, weight = saved["hidden"].to(dtype), saved["weight"].to(dtype)
            labels = saved["labels"]
        self.problem = problem = Problem(
            case.kind, self.original.clone(), labels, weight, batch=case.batch
        )
        if problem.has_prompts:
            problem.labels = labels.where(position % 1024 >= 614, -100)
        if case.batch == "adapter":
            problem.adapted_head = head = _with_adapter(weight)
            problem.adapter = head.lora_A["default"].weight, head.lora_B["default"].weight
        if case.batch == "among":
            steps = torch.randint(1, case.vocab // 64, (case.rows, 64), device=device).cumsum(-1)
            problem.among = (labels[:, None] + steps - steps[:, :1]) % case.vocab
        if case.kind == "policy":
            # A tenth of the tokens are clipped, and none is so near the edge that rounding decides.
            drift = 0.5 * (torch.rand(case.rows, device=device) < 0.1)
            advantages = torch.rand(case.rows, device=device)
            if case.batch == "idle":
                advantages *= position // 1024 % 2
            problem.policy = (problem.log_prob() - drift, advantages)
        elif case.kind != "labels":
            problem.teacher, problem.teacher_weight = model(case.teacher_hidden or case.hidden)
        self.weight = weight
        if case.batch == "autocast":
            problem.weight = weight.float()
        for each in problem.trained:
            each.requires_grad_()
        self.floor_factor = 1.5 if problem.teacher is not None and weight is None else 1.0
        self.products = [normal(case.rows, case.vocab, 1), *model()] if case.hidden else []

    def clear_gradients(self) -> None:
        for each in self.problem.trained if self.problem.accumulates else ():
            each.grad = torch.zeros_like(each)

    @torch.no_grad()
    def floor(self) -> None:
        """This also restores stored logits, which a contender may have overwritten."""
        problem = self.problem
        if problem.weight is None:
            problem.student.copy_(self.original)
            return
        logits, d_hidden, d_weight = self.products
        if problem.teacher is not None:
            torch.mm(problem.teacher, problem.teacher_weight.T, out=logits)
        torch.mm(problem.student, self.weight.T, out=logits)
        torch.mm(logits, self.weight, out=d_hidden)
        if problem.trains_weight:
            torch.mm(logits.T, problem.student, out=d_weight)
