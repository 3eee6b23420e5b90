"""Uses the Python API of release 0.1.0. The student's q is (1/4, 3/4), and the label is 1."""

import sys
from math import log

import kloss
import torch
import torch.distributed as dist
from kloss.compat import fast_llm, liger, megatron, transformer_engine
from kloss.compat.liger import chunked_loss

LOSS = log(4 / 3)
KL = LOSS / 2
JSD = (log(4 / 3) + log(4 / 5)) / 4 + log(2 / 3) / 8 + 3 * log(6 / 5) / 8
labels, teacher = torch.tensor([1]), torch.zeros(1, 2)
hidden = torch.ones(1, 1, requires_grad=True)
weight = torch.tensor([[0.0], [log(3)]], requires_grad=True)
flat = torch.zeros(2, 1)


def logits():
    return hidden @ weight.T


def near(value, answer):
    assert abs(value.sum().item() - answer) < 1e-5, (value, answer)


def trains(loss, answer=LOSS, slope=0.25):
    near(loss, answer)
    near(torch.autograd.grad(loss.sum(), weight)[0][0], slope)


def functions(**options):
    for source in (logits, lambda: kloss.Linear(hidden, weight, torch.zeros(2), True)):
        trains(kloss.cross_entropy(source(), labels, **options))
        trains(kloss.divergence(source(), teacher, "forward_kl", **options), KL, -0.25)
        log_prob, log_sum_exp, entropy, argmax = kloss.token_terms(source(), labels, **options)
        trains(-log_prob)
        near(log_sum_exp - entropy, 0.75 * log(3))
        assert argmax == 1


functions()
functions(scale=2, temperature=2.0, softcap=None, vocab_size=2, shard=None, mask=torch.ones(1))
functions(softcap=float("inf"), skip_dropped_rows=True, workspace_budget=1 << 20)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
functions(
    shard=kloss.Shard(0, dist.group.WORLD, partial_hidden=True, check_calls=True), vocab_size=2
)
kloss.check()

twos = torch.full((2,), 2.0)
trains(kloss.cross_entropy(logits(), labels, class_weights=twos, ignore_index=0, inplace=True))
trains(kloss.cross_entropy(logits(), labels, reduction="sum", divisor=2, row_weights=twos[:1]))
trains(kloss.cross_entropy(logits(), labels, label_smoothing=1, z_loss=0), KL + log(2), -0.25)
near(kloss.divergence(logits(), kloss.Probabilities(twos[None]), "jsd", beta=0.5), JSD)
near(kloss.divergence(logits(), kloss.Linear(hidden.detach(), flat), "cross_entropy"), KL + log(2))
loss, rows, reduced, argmax, kept_rows = kloss.objective(
    *(logits(), labels, teacher, "reverse_kl"),
    label_weight=2,
    class_weights=None,
    ignore_index=-1,
    label_smoothing=0,
    z_loss=0,
    log_sum_exp_weight=0,
    log_prob_weight=1,
    entropy_weight=1,
    divergence_weight=1,
    divergence_temperature=1,
    beta=0.5,
    teacher_transform=kloss.Transform(2, 30, 2),
    rows=["cross_entropy", "z_loss", "log_sum_exp"],
    reduced=["log_prob", "entropy", "divergence"],
    argmax=True,
)
trains(loss, LOSS + log(2))
near(rows["z_loss"] + reduced["log_prob"], log(4) ** 2 - LOSS)
assert argmax == kept_rows == 1
assert kloss.Result._fields == ("loss", "rows", "reduced", "argmax", "kept_rows")
assert kloss.TokenTerms._fields == ("log_prob", "log_sum_exp", "entropy", "argmax")
trains(torch.compile(kloss.cross_entropy, fullgraph=True, backend="aot_eager")(logits(), labels))

defaults = (-100, 0.0, 0.0, "mean", None)
trains(liger.LigerCrossEntropyLoss(None, *defaults, True, True, True)(logits(), labels).loss)
trains(liger.liger_cross_entropy(logits(), labels, None, None, -100, None, "sum", 0.0, 0.0, None))
trains(liger.LigerFusedLinearCrossEntropyLoss(None, *defaults)(weight, hidden, labels, None))
output = liger.liger_fused_linear_cross_entropy(
    hidden, weight, labels, None, None, *defaults, True, torch.float32, False, True, True
)
assert isinstance(output, liger.CrossEntropyOutput)
near(output.loss + output.z_loss + output.token_accuracy + output.predicted_tokens, LOSS + 2)
both = (hidden, weight, hidden.detach(), flat, labels)
near(liger.LigerFusedLinearJSD(0.5, -100, 1.0, None)(*both), JSD)
near(liger.liger_fused_linear_jsd(*both, 0.5, -100, 1.0, None), JSD)
near(liger.LigerFusedLinearJSDLoss(1, 2, 0.5, -100, 1.0, True, 8, False)(*both), LOSS + 2 * JSD)
near(chunked_loss.liger_fused_linear_jsd(*both, None, None, 1, 2), LOSS + 2 * JSD)
trains(megatron.vocab_parallel_cross_entropy(logits(), labels, 0.0, dist.group.WORLD))
loss, log_sum_exp = transformer_engine.parallel_cross_entropy(
    *(logits(), labels, 0.0, True, None, -100, False, 0.0),
    return_log_sum_exp=True,
    overwrite_input=True,
)
trains(loss)
near(log_sum_exp, log(4))
loss, z_loss, gradient = fast_llm.triton_entropy_loss_forward_backward(
    logits(), teacher, None, None, 1.0, None, 1.0, 1.0, "logits", "forward_kl", (0.0,), 8, 4, 1
)
near(loss + z_loss + gradient[0, 0], KL + log(4) ** 2 - 0.25)
z_loss, gradient = fast_llm.triton_z_loss_forward_backward(logits(), None, None, 0.5, None, 1.0)
near(z_loss + gradient.sum(), log(4) ** 2 + log(4))
dist.destroy_process_group()
