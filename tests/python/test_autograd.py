"""How the functions live with autograd and autocast."""

import threading

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import exact_gradients
from oracle import assert_gradient, assert_loss, assert_same_training, double, labels_for, leaf


def layer(device, dtype=torch.float32, rows=12):
    shapes = [(rows, 8), (500, 8), (500,)]
    return [leaf(*shape, device=device, dtype=dtype, spread=1) for shape in shapes]


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_is_right_and_leaves_the_first_alone(device, linear, reduction):
    inputs = layer(device)
    logits = kloss.Linear(*inputs) if linear else F.linear(*inputs)
    loss = kloss.cross_entropy(logits, labels_for((12,), 500, device), reduction=reduction).sum()
    first = torch.autograd.grad(2 * loss, inputs, retain_graph=True)
    copies = [each.clone() for each in first]
    second = torch.autograd.grad(-8 * loss, inputs)
    for one, copy, other in zip(first, copies, second, strict=True):
        assert torch.equal(one, copy)
        assert torch.equal(other, -4 * copy)


def test_second_derivatives_are_refused(device):
    x = leaf(2, 5, device=device)
    loss = kloss.cross_entropy(x, labels_for((2,), 5, device))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("options", [{}, {"inplace": True}, {"reduction": "none"}])
def test_a_teacher_may_come_from_inference_mode(device, options):
    with torch.inference_mode():
        teacher = torch.randn(3, 9, device=device)
    assert_same_training(
        [leaf(3, 9, device=device)],
        lambda x: kloss.divergence(x.clone(), teacher, "jsd", **options).mean(),
        lambda x: oracle.divergence(x, teacher.double().clone(), "jsd").mean(),
    )


def test_logits_stay_intact_by_default_and_without_a_gradient(device):
    x, labels = leaf(4, 50, device=device), labels_for((4,), 50, device)
    copy = x.detach().clone()
    kloss.cross_entropy(x, labels).backward()
    with torch.no_grad():
        assert not kloss.cross_entropy(x, labels, inplace=True).requires_grad
    with torch.inference_mode():
        loss = kloss.cross_entropy(x.clone(), labels, inplace=True)
    assert torch.equal(x, copy)
    assert_loss(loss, F.cross_entropy(copy.double(), labels))


@pytest.mark.parametrize("form", ["stored", "inplace", "linear"])
def test_a_loss_scale_rescues_a_float16_gradient(device, form):
    labels = labels_for((12,), 500, device)
    scale = torch.tensor(2.0**24, device=device)
    linear = form == "linear"

    def ours(*inputs):
        logits = kloss.Linear(*inputs) if linear else inputs[0].clone()
        return kloss.cross_entropy(logits, labels, divisor=2**24, inplace=form == "inplace")

    def theirs(*inputs):
        logits = F.linear(*inputs) if linear else inputs[0]
        return F.cross_entropy(logits, labels, reduction="sum") / 2**24

    inputs = layer(device, torch.float16) if linear else [leaf(12, 500, device=device).half()]
    assert_same_training(inputs, ours, theirs, scale, summed=torch.float16 if linear else None)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("linear", [False, True])
def test_an_empty_batch_gives_zero_gradients(device, rows, linear):
    inputs = layer(device, rows=rows)
    logits = kloss.Linear(*inputs) if linear else F.linear(*inputs)
    loss = kloss.cross_entropy(logits, torch.full((rows,), -100, device=device))
    loss.backward()
    assert loss == 0
    assert all(torch.equal(each.grad, torch.zeros_like(each)) for each in inputs)


@pytest.mark.parametrize("trained", range(3))
def test_frozen_parts_get_no_gradient(device, trained):
    inputs, labels = layer(device), labels_for((12,), 500, device)

    def with_part(part):
        return [part if i == trained else x.detach().to(part.dtype) for i, x in enumerate(inputs)]

    assert_same_training(
        [inputs[trained]],
        lambda part: kloss.cross_entropy(kloss.Linear(*with_part(part)), labels),
        lambda part: F.cross_entropy(F.linear(*with_part(part)), labels),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_casts_a_linear_and_keeps_float32_gradients(device, dtype, reduction):
    hidden, weight, bias = layer(device)
    labels = labels_for((12,), 500, device)

    def ours(hidden, weight, bias):
        # The cast rounds this away from all but the zeros.
        nudged = weight * (1 + 2**-13)
        with torch.autocast(device, dtype):
            return kloss.cross_entropy(
                kloss.Linear(hidden, nudged, bias), labels, reduction=reduction
            )

    assert_same_training(
        [hidden.to(dtype), weight, bias],
        ours,
        lambda *inputs: F.cross_entropy(F.linear(*inputs), labels, reduction=reduction),
        summed=dtype,
    )


def test_a_call_allocates_its_workspace_once_and_enters_the_library_once(device, monkeypatch):
    calls = []
    run = kloss._core.Context.run
    inputs, labels = layer(device), labels_for((12,), 500, device)

    def counted(context, *arguments):
        *first, allocate, peers, held, deferral = arguments
        calls.append("run")
        return run(
            context,
            *first,
            lambda size: calls.append("allocate") or allocate(size),
            peers,
            held,
            deferral,
        )

    monkeypatch.setattr(kloss._core.Context, "run", counted)
    kloss.cross_entropy(kloss.Linear(*inputs), labels).backward()
    assert calls == ["run", "allocate"]


def test_threads_share_the_library(device):
    inputs = [leaf(16, 3000, device=device) for _ in range(4)]
    labels = labels_for((16,), 3000, device)

    def train(x):
        for _ in range(20):
            x.grad = None
            kloss.cross_entropy(x, labels).backward()

    threads = [threading.Thread(target=train, args=[x]) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        exact = double(x)
        assert_gradient(x.grad, *exact_gradients(F.cross_entropy(exact, labels), [exact]))
