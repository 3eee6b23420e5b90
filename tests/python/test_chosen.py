"""score, top_k and TopK teachers, against float64 PyTorch."""

import dataclasses

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, KINDS, assert_loss, labels_for, leaf

TRANSFORM = {"scale": 1.5, "softcap": 8.0, "temperature": 2.0}
TAILS = ["bucket", "drop", "zero", "renormalize"]
EXTRAS = ["entropy", "argmax", "mean_logit", "log_sum_squares"]


def layer(device, dtype=torch.float32, width=301):
    return [
        leaf(2, 5, 16, device=device, dtype=dtype),
        leaf(width, 16, device=device, dtype=dtype, spread=0.25),
    ]


def teacher_for(device, count=6, width=301, **options):
    log_probs, ids = (2 * torch.randn(2, 5, width, device=device)).log_softmax(-1).topk(count)
    ids[0, 1, 2:], ids[1, 3] = -1, -1
    return kloss.TopK(ids, log_probs.masked_fill(ids < 0, torch.nan), **options)


def assert_same_gradients(actual, expected, inputs, doubles):
    """The C++ tests hold each element to its own tolerance."""
    found, wanted = torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, doubles)
    for each, gradient, answer in zip(inputs, found, wanted, strict=True):
        assert gradient.dtype == each.dtype
        allowed = (3e-5 + 2 * torch.finfo(each.dtype).eps) * answer.abs().max().item()
        torch.testing.assert_close(gradient.double(), answer, rtol=0, atol=allowed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", ["stored", "linear", "kept"])
def test_score_with_padding_and_repeats(device, dtype, source):
    inputs = (
        [leaf(2, 5, 301, device=device, dtype=dtype)]
        if source == "stored"
        else layer(device, dtype)
    )
    doubles = [oracle.double(each) for each in inputs]
    logits = inputs[0] if source == "stored" else kloss.Linear(*inputs, keep=source == "kept")
    u = oracle.transformed(doubles[0] if source == "stored" else F.linear(*doubles), **TRANSFORM)
    ids = torch.randint(-1, 7, (2, 5, 9), device=device)
    found = kloss.score(logits, ids, extras=EXTRAS, **TRANSFORM)

    log_q = u.log_softmax(-1)
    log_probs = log_q.gather(-1, ids.clamp(min=0)) * (ids >= 0)
    entropy = -(log_q.exp() * log_q).sum(-1)
    assert_loss(found.log_probs, log_probs)
    assert_loss(found.log_sum_exp, u.logsumexp(-1))
    assert_loss(found.entropy, entropy)
    assert_loss(found.mean_logit, u.mean(-1))
    assert_loss(found.log_sum_squares, (2 * log_q).logsumexp(-1))
    assert torch.equal(found.argmax, u.argmax(-1))
    assert not found.mean_logit.requires_grad and not found.log_sum_squares.requires_grad
    weights = torch.randn(2, 5, 9, device=device)
    assert_same_gradients(
        (weights * found.log_probs).sum() + (found.entropy - found.log_sum_exp).sum(),
        (weights * log_probs).sum() + (entropy - u.logsumexp(-1)).sum(),
        inputs,
        doubles,
    )


def test_score_gives_only_what_is_asked_for_and_zeros_for_dropped_rows(device):
    x = leaf(3, 7, device=device)
    ids = torch.tensor([[1, 2], [99, 99], [0, 6]], device=device)
    found = kloss.score(x, ids, mask=torch.tensor([1, 0, 1], device=device))
    assert [getattr(found, name) for name in EXTRAS] == [None] * 4
    found.log_probs.sum().backward()
    assert not found.log_probs[1].any() and not x.grad[1].any() and x.grad[0].all()
    assert kloss.score(x, ids % 7, extras="entropy").entropy.shape == (3,)
    named = kloss.objective(x, rows="entropy", reduced="z_loss")
    assert (list(named.rows), list(named.reduced)) == (["entropy"], ["z_loss"])
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.entropy = found.log_sum_exp


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("source", ["stored", "in place", "linear"])
def test_teacher(device, kind, tail, source):
    teacher = teacher_for(device, tail=tail, tail_floor=0.5)
    inputs = (
        layer(device, torch.bfloat16) if source == "linear" else [leaf(2, 5, 301, device=device)]
    )
    doubles = [oracle.double(each) for each in inputs]

    def ours():
        logits = kloss.Linear(*inputs) if source == "linear" else inputs[0].clone()
        options = {"inplace": source == "in place", "teacher_transform": kloss.Transform()}
        return kloss.divergence(logits, teacher, kind, **options, **TRANSFORM)

    if (tail, kind) == ("zero", "reverse_kl"):
        with pytest.raises(ValueError, match=r"TopK.tail is zero, with which a reverse KL is inf"):
            ours()
        return
    u = oracle.transformed(F.linear(*doubles) if source == "linear" else doubles[0], **TRANSFORM)
    taught = (teacher.ids >= 0).any(-1)
    actual, expected = ours(), oracle.top_k_divergence(u, teacher, kind)[taught].mean()
    assert_loss(actual, expected)
    assert_same_gradients(actual, expected, inputs, doubles)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("temperature", [None, 2.0])
def test_teacher_mixes_with_labels(device, keep, temperature):
    inputs, labels = layer(device, torch.bfloat16), labels_for((2, 5), 301, device)
    doubles = [oracle.double(each) for each in inputs]
    teacher = teacher_for(device, tail="zero")
    found = kloss.objective(
        kloss.Linear(*inputs, keep=keep),
        labels,
        teacher,
        "forward_kl",
        divergence_weight=3,
        distillation_temperature=temperature,
        reduction="none",
        rows=["divergence"],
    )
    u, divisor = F.linear(*doubles), temperature or 1
    softer = dataclasses.replace(teacher, log_probs=teacher.log_probs / divisor)
    kl = oracle.top_k_divergence(u / divisor, softer, "forward_kl") * (labels != -100)
    taught = (teacher.ids >= 0).any(-1)
    expected = oracle.cross_entropy(u, labels, reduction="none") * taught + 3 * kl
    assert_loss(found.rows["divergence"], kl)
    assert_loss(found.loss, expected)
    assert_same_gradients(found.loss.sum(), expected.sum(), inputs, doubles)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("count", [1, 64, 1024])
def test_top_k(device, dtype, linear, count):
    inputs = (
        layer(device, dtype, 1000) if linear else [leaf(2, 5, 1000, device=device, dtype=dtype)]
    )
    x = F.linear(*map(oracle.double, inputs)) if linear else oracle.double(inputs[0])
    found = kloss.top_k(kloss.Linear(*inputs) if linear else inputs[0], count, temperature=2)
    ids = x.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    assert torch.equal(found.ids, F.pad(ids, (0, count - ids.shape[-1]), value=-1))
    assert_loss(found.log_probs[..., :1000], (x / 2).log_softmax(-1).gather(-1, ids))
    assert not found.log_probs.requires_grad and found.tail == "bucket"


def test_a_model_is_no_distance_from_its_own_top_k(device):
    x = leaf(4, 50, device=device)
    for count in (5, 64):
        assert kloss.divergence(x, kloss.top_k(x, count), "forward_kl").abs() < 2e-6


def test_saved_values_in_any_type_and_layout_give_the_same(device):
    x, teacher = leaf(2, 4, 301, device=device), teacher_for(device)
    ids, log_probs = teacher.ids[:, 1:], teacher.log_probs.half()[:, 1:]
    expected = kloss.divergence(x, kloss.TopK(ids.clone(), log_probs.float()), "jsd")
    for each in [
        (ids, log_probs),
        (ids.short(), log_probs.double()),
        (ids.int().mT.contiguous().mT, log_probs.mT.contiguous().mT),
    ]:
        assert kloss.divergence(x, kloss.TopK(*each), "jsd") == expected
    same = torch.tensor([3, 0], device=device).expand(2, 4, 2)
    assert torch.equal(kloss.score(x, same).log_probs, kloss.score(x, same.clone()).log_probs)


def test_no_rows(device):
    x = leaf(0, 7, device=device)
    top = kloss.top_k(x, 3)
    assert top.ids.shape == kloss.score(x, top.ids).log_probs.shape == (0, 3)
    loss = kloss.divergence(x, top, "forward_kl")
    assert loss == 0 and torch.autograd.grad(loss, x)[0].shape == (0, 7)


def everything(hidden, weight, ids):
    student = kloss.Linear(hidden, weight)
    teacher = kloss.top_k(kloss.Linear(hidden, weight.flip(0)), 4)
    found = kloss.score(student, ids, extras=("entropy", "mean_logit"))
    loss = kloss.divergence(student, teacher, "forward_kl")
    return loss + (found.log_probs.sum(-1) * found.mean_logit + found.entropy).mean()


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "grad", "vmap"])
def test_under_pytorchs_machinery(device, wrapper):
    inputs, ids = layer(device), torch.randint(-1, 301, (2, 5, 3), device=device)
    expected = torch.autograd.grad(everything(*inputs, ids), inputs)
    if wrapper == "grad":
        found = torch.func.grad(everything, (0, 1))(*inputs, ids)
    else:
        call = {
            "compile": torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager"),
            "checkpoint": lambda *given: torch.utils.checkpoint.checkpoint(
                everything, *given, use_reentrant=False
            ),
            "vmap": lambda *given: torch.vmap(everything, (0, None, 0))(*given).mean(),
        }[wrapper]
        found = torch.autograd.grad(call(*inputs, ids), inputs)
    torch.testing.assert_close(found, expected)


def test_refusals(device):
    x, ids = leaf(2, 5, device=device), torch.tensor([[0, 1], [2, 3]], device=device)
    log_probs = torch.full((2, 2), -1.0, device=device)

    def kl(*given, transform=None, **options):
        return kloss.divergence(
            x, kloss.TopK(*given, **options), "forward_kl", teacher_transform=transform
        )

    for message, call in {
        r"ids holds 5 in row 1; an id must lie in \[0, 5\)": lambda: kloss.score(x, ids + 2),
        "ids holds -100 in row 0": lambda: kl(ids - 100, log_probs),
        "ids holds 0 more than once in row 0": lambda: kl(ids * 0, log_probs),
        "ids has 1026 columns; it must have from 1 to 1024": lambda: kloss.score(
            x, ids.repeat(1, 513)
        ),
        "ids is float32": lambda: kloss.score(x, log_probs),
        r"ids has the leading shape \(1,\); it must have": lambda: kloss.score(x, ids[:1]),
        "needs a last dimension": lambda: kloss.score(x, ids[:, 0]),
        "TopK.log_probs has 1 columns; it must have 2, as ids does": lambda: kl(
            ids, log_probs[:, :1]
        ),
        "TopK.log_probs is int64": lambda: kl(ids, ids),
        "TopK.tail is 'rest'; it must be one of 'bucket'": lambda: kl(ids, log_probs, "rest"),
        "TopK.tail_floor is 2": lambda: kl(ids, log_probs, tail_floor=2),
        "a top-k takes only one": lambda: kl(ids, log_probs, transform=kloss.Transform(scale=2)),
        "TopK.log_probs holds probabilities that sum to 2 in row 0": lambda: kl(ids, log_probs * 0),
        "an extra is 'mean'": lambda: kloss.score(x, ids, extras=["mean"]),
        "k is 0; it must be a number from 1 to 1024": lambda: kloss.top_k(x, 0),
        "k is 1025": lambda: kloss.top_k(x, 1025),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
            kloss.check()
    with pytest.raises(TypeError, match=r"kloss.top_k returns no loss, so it takes no reduction"):
        kloss.top_k(x, 2, reduction="sum")
    with pytest.raises(ValueError, match=r"TopK.log_probs requires a gradient"):
        kl(ids, log_probs.requires_grad_())
