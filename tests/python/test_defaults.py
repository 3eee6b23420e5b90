"""Calls that users make without a thought, and that must be right or refused."""

import io

import kloss
import pytest
import torch
import torch.nn.functional as F
from kloss.compat import liger, megatron
from oracle import labels_for, leaf
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

LOSSES = {
    "linear": lambda h, w, y: kloss.cross_entropy(kloss.Linear(h, w), y, reduction="sum"),
    "in place": lambda h, w, y: kloss.cross_entropy(h @ w.T, y, reduction="sum", inplace=True),
    "stored": lambda h, w, y: kloss.cross_entropy(h @ w.T, y, reduction="sum"),
    "rows": lambda h, w, y: kloss.token_terms(kloss.Linear(h, w), y).log_prob.sum(),
    "token_loss": lambda h, w, y: kloss.token_loss(kloss.Linear(h, w), y, lambda t: t.entropy).loss,
}


def head(device, rows=6, width=32, dtype=torch.float32):
    layer = [leaf(count, 8, device=device, dtype=dtype, spread=1) for count in (rows, width)]
    return *layer, torch.randint(width, (rows,), device=device)


def refused(text, call):
    """On a GPU, an error in the data is raised later."""
    with pytest.raises(ValueError, match=text):
        call()
        kloss.check()


@pytest.mark.parametrize("form", LOSSES)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dropped_rows_add_nothing_under_any_upstream_gradient(device, form, compiled, dtype):
    hidden, weight, labels = head(device, dtype=dtype)
    torch.compiler.reset()
    loss = torch.compile(LOSSES[form], backend="aot_eager") if compiled else LOSSES[form]
    none, some = torch.full_like(labels, -100), labels.where(torch.arange(6).to(device) < 2, -100)
    for upstream in torch.tensor([torch.inf, torch.nan], device=device):
        gradients = torch.autograd.grad(loss(hidden, weight, none), (hidden, weight), upstream)
        assert not any(each.any() for each in gradients)
        (found,) = torch.autograd.grad(loss(hidden, weight, some), hidden, upstream)
        # A gradient scaler must still see the overflow.
        assert not found[2:].any() and not found[:2].isfinite().all()


@pytest.mark.parametrize("form", ["stored", "linear"])
def test_a_sure_label_keeps_its_relative_accuracy(device, form):
    margins = torch.tensor([10.0, 22.0, 40.0, 60.0], device=device)
    logits = F.pad(margins[:, None], (7, 92)).requires_grad_()
    source = logits if form == "stored" else kloss.Linear(logits, torch.eye(100, device=device))
    log_prob = kloss.token_terms(source, torch.full((4,), 7, device=device)).log_prob
    rest = 99 * (-margins.double()).exp()
    assert_close(log_prob.double(), -rest.log1p(), rtol=1e-4, atol=0)
    (gradient,) = torch.autograd.grad(log_prob.sum(), logits)
    assert_close(gradient[:, 7].double(), rest / (1 + rest), rtol=1e-4, atol=0)


@pytest.mark.parametrize("temperature", [0.1, 0.001])
def test_a_sure_student_learns_a_top_k_teachers_tail(device, temperature):
    logits = F.pad(torch.tensor([[10.0]], device=device), (0, 15)).requires_grad_()
    half = torch.full((1, 1), 0.5, device=device).log()
    log_q = (logits.double() / temperature).log_softmax(-1)[0]
    expected = half[0, 0] - (log_q[0] + log_q[1:].logsumexp(0)) / 2
    teacher = kloss.TopK(torch.zeros(1, 1, dtype=torch.long, device=device), half)
    options = {"temperature": temperature, "teacher_transform": kloss.Transform()}
    loss = kloss.divergence(logits, teacher, "forward_kl", **options)
    assert_close(loss, expected.float())
    assert_close(*[torch.autograd.grad(each, logits) for each in (loss, expected)])


MIXING = {
    "whitened": lambda terms, a: terms.log_prob * (a - a.mean()) / a.std(),
    "in the gradient alone": lambda terms, a: (terms.log_prob - terms.log_prob.detach()) * a.mean(),
    "over the terms": lambda terms, a: terms.log_prob - terms.entropy.mean(),
    "shifted": lambda terms, a: terms.log_prob * a.roll(1),
    "NaN in a block alone": lambda terms, a: terms.log_prob * (1 + 0 * (a.max() - 2.9).sqrt()),
}


@pytest.mark.parametrize("form", MIXING)
def test_a_token_loss_that_mixes_rows_is_right_or_refused(device, form):
    hidden, weight, labels = head(device, rows=150, width=1000)
    layer, advantage = kloss.Linear(hidden, weight), torch.linspace(-1, 3, 150, device=device)
    expected = MIXING[form](kloss.token_terms(layer, labels), advantage).mean()
    in_one_block = kloss.token_loss(layer, labels, MIXING[form], advantage).loss
    assert_close(*[torch.autograd.grad(each, hidden) for each in (in_one_block, expected)])

    def in_blocks():
        found = kloss.token_loss(layer, labels, MIXING[form], advantage, workspace_budget=600_000)
        assert found.loss.isnan()

    refused("use token_terms", in_blocks)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32, torch.bfloat16])
def test_a_mask_holds_whole_numbers(device, dtype):
    hidden, weight, labels = head(device)
    logits, mask = hidden @ weight.T, torch.tensor([0, 1, 1, 2, 3, 0], device=device)
    expected = kloss.cross_entropy(logits, labels, mask=mask != 0)
    assert kloss.cross_entropy(logits, labels, mask=mask.to(dtype)) == expected
    for value in [-100] + [0.5] * dtype.is_floating_point:
        wrong = mask.to(dtype).masked_fill(mask == 2, value)
        refused(
            f"mask holds {value} in row 3",
            lambda wrong=wrong: kloss.cross_entropy(logits, labels, mask=wrong),
        )


def test_values_for_each_sequence_broadcast(device):
    logits, labels = leaf(2, 3, 32, device=device), labels_for((2, 3), 32, device)
    each = torch.tensor([[1.0], [2.0]], device=device)

    def results(given):
        teacher = {"teacher_transform": kloss.Transform(temperature=given)}
        return [
            kloss.cross_entropy(logits, labels, row_weights=given),
            kloss.cross_entropy(logits, labels, temperature=given),
            kloss.cross_entropy(logits, labels, mask=given - 1),
            kloss.divergence(logits, logits.detach().flip(-1), "jsd", **teacher),
            kloss.token_loss(logits, labels, lambda terms, a: terms.log_prob * a, given).loss,
        ]

    assert results(each) == results(each.repeat(1, 3))
    with pytest.raises(ValueError, match=r"row_weights has the leading shape \(3,\)"):
        kloss.cross_entropy(logits, labels, row_weights=torch.ones(3, device=device))
    with pytest.raises(ValueError, match=r"labels has the leading shape \(2, 1\)"):
        kloss.cross_entropy(logits, labels[:, :1])


def test_a_top_k_is_saved_indexed_moved_and_collated(device):
    found = kloss.top_k(leaf(4, 5, 32, device=device), 3)
    top = kloss.TopK(found.ids, found.log_probs, "drop")
    torch.save(top, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    kept = torch.rand(4, 5, device=device) < 0.5
    for index in (2, slice(1, None), (..., slice(None, -1)), (0, 1), kept):
        assert torch.equal(loaded[index].ids[..., 0], top.ids[..., 0][index])
        assert loaded[index].log_probs.shape[-1] == 3 and loaded[index].tail == "drop"
    moved = top.to("cpu", torch.bfloat16)
    assert (moved.ids.dtype, moved.log_probs.dtype) == (torch.int64, torch.bfloat16)
    assert moved.ids.is_cpu and moved.log_probs.is_cpu
    first, _ = DataLoader(moved, batch_size=2)
    assert torch.equal(first.ids, moved.ids[:2]) and first.tail == "drop"
    with pytest.raises(ValueError, match="must have one tail"):
        torch.utils.data.default_collate([top, found])


def test_hooks_on_all_modules_are_not_skipped(device):
    hidden, _, labels = head(device)
    layer = torch.nn.Linear(8, 32, device=device)
    with FlopCounterMode(display=False):
        assert kloss.cross_entropy(kloss.Linear.of(hidden, layer), labels) > 0
    halving = torch.nn.modules.module.register_module_forward_hook(lambda *call: call[2] / 2)
    with halving, pytest.raises(TypeError, match="hooks are set for all modules"):
        kloss.Linear.of(hidden, layer)


@pytest.mark.parametrize("asked", ["hidden", "weight", "both"])
def test_a_compiled_call_adds_to_weight_grad_only_if_asked(device, asked):
    hidden, weight, labels = head(device)
    (expected,) = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, labels), weight)

    @torch.compile(backend="aot_eager")
    def loss(hidden, weight, buffer):
        return kloss.cross_entropy(kloss.Linear(hidden, weight, weight_grad=buffer), labels)

    buffer = torch.zeros_like(weight)
    inputs = {"hidden": [hidden], "weight": [weight], "both": None}[asked]
    loss(hidden, weight, buffer).backward(inputs=inputs)
    assert_close(buffer, expected * (asked != "hidden"))
    with pytest.raises(RuntimeError, match="Give the graph the weight as a leaf"):
        torch.autograd.grad(loss(hidden, weight * 1, buffer), hidden)


def test_ligers_drop_in_overwrites_only_on_request(device):
    hidden, weight, labels = head(device)
    for in_place in (False, True):
        logits = hidden @ weight.T
        liger.LigerCrossEntropyLoss(in_place=in_place)(logits, labels)
        assert torch.equal(logits, hidden @ weight.T) != in_place


@pytest.mark.parametrize(
    "loss", [megatron.vocab_parallel_cross_entropy, liger.LigerMegatronCrossEntropy()]
)
def test_megatrons_negative_labels_are_dropped(device, loss, without_megatron):
    logits, labels = leaf(2, 5, 9, device=device), labels_for((2, 5), 9, device)
    assert torch.equal(loss(logits, labels.clamp(min=-1)), loss(logits, labels))
    kloss.check()


X, Y = torch.zeros(6, 32), torch.zeros(6, dtype=torch.long)
REMEDIES = {
    "class_weights": lambda: kloss.cross_entropy(X, Y, weight=torch.ones(32)),
    "Probabilities": lambda: kloss.cross_entropy(X, X.softmax(-1)),
    r"Linear\.of": lambda: kloss.cross_entropy(kloss.Linear(X, torch.nn.Linear(32, 4)), Y),
    "use distillation_temperature": lambda: kloss.objective(X, Y, divergence_temperature=2),
    # These would fill 4 TiB if they were copied.
    "1099511627776 columns; the most": lambda: kloss.cross_entropy(
        X[:1, :1].expand(1, 2**40), Y[:1]
    ),
    "1099511627776 rows; the most": lambda: kloss.cross_entropy(
        kloss.Linear(X[:, :1], X[:1, :1].expand(2**40, 1)), Y
    ),
}


@pytest.mark.parametrize("text", REMEDIES)
def test_an_error_names_the_remedy(text):
    with pytest.raises((TypeError, ValueError), match=text):
        REMEDIES[text]()


def test_adapters_are_imported_on_first_use(monkeypatch):
    monkeypatch.delattr(kloss.frameworks, "trl", raising=False)
    assert callable(kloss.frameworks.trl.patch) and kloss.compat.fast_llm
    assert not hasattr(kloss.frameworks, "missing")
