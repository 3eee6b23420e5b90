"""Replaces Liger's cross-entropies for logits that are split by vocabulary."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from kloss import cross_entropy, token_terms

from .._conventions import equal_shards, expect_choice, over_all_classes, without_negatives
from .._names import with_names
from ._shared import ModuleWithOptions


class LigerVocabParallelCrossEntropy(ModuleWithOptions):
    ignore_index: int
    label_smoothing: float
    label_smoothing_formula: str
    label_smoothing_mode: str

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "none",
        label_smoothing_formula: str = "pytorch",
        label_smoothing_mode: str = "global",
    ) -> None:
        super().__init__()
        self.keep(locals())
        expect_choice("reduction", reduction, ["none"])
        expect_choice("label_smoothing_formula", label_smoothing_formula, ["pytorch", "megatron"])
        expect_choice("label_smoothing_mode", label_smoothing_mode, ["global", "partition"])

    @with_names({"logits": "vocab_parallel_logits", "labels": "target"})
    def forward(
        self,
        vocab_parallel_logits: Tensor,
        target: Tensor,
        tp_group: dist.ProcessGroup | None = None,
    ) -> Tensor:
        logits, width = vocab_parallel_logits, vocab_parallel_logits.shape[-1]
        shards = equal_shards(width, tp_group)
        size = shards.get("vocab_size") or width
        classes = size if self.label_smoothing_mode == "global" else width
        share = self.label_smoothing
        if self.label_smoothing_formula == "megatron":
            share = over_all_classes(share, classes)
        if classes == size or share == 0:
            return cross_entropy(
                logits,
                target,
                ignore_index=self.ignore_index,
                label_smoothing=share,
                reduction="none",
                **shards,
            )
        # Each rank smooths over its own columns, and so has a loss of its own.
        terms = token_terms(logits, target, ignore_index=self.ignore_index, **shards)
        mean = torch.where(target == self.ignore_index, 0, logits.mean(-1, dtype=torch.float32))
        return (share - 1) * terms.log_prob + share * (terms.log_sum_exp - mean)


class LigerMegatronCrossEntropy(LigerVocabParallelCrossEntropy):
    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "none",
        label_smoothing_formula: str = "megatron",
        label_smoothing_mode: str = "partition",
    ) -> None:
        smoothing = (label_smoothing_formula, label_smoothing_mode)
        super().__init__(ignore_index, label_smoothing, reduction, *smoothing)

    def forward(
        self,
        vocab_parallel_logits: Tensor,
        target: Tensor,
        tp_group: dist.ProcessGroup | None = None,
    ) -> Tensor:
        target = without_negatives(target, self.ignore_index)
        return super().forward(vocab_parallel_logits, target, tp_group)
