"""What is overwritten, and what is held for backward."""

import gc
import weakref

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from kloss.compat import liger
from oracle import assert_same_training, labels_for, leaf
from wrappers import CHECKPOINTS

REDUCTIONS = ["mean", "none"]


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("form", ["whole", "viewed", "unpadded", "leaf"])
def test_inplace_overwrites_logits_that_nothing_else_holds(device, dtype, reduction, form):
    x, labels = leaf(2, 2, 50, device=device, dtype=dtype), labels_for((2, 2), 45, device)
    logits = {
        "whole": lambda: x.clone(),
        "viewed": lambda: x.flatten(0, 1).clone().view(2, 2, 50),
        "unpadded": lambda: x.clone()[..., :45],
        "leaf": lambda: x.detach().clone().requires_grad_(),
    }[form]()
    options = {"reduction": reduction, "labels": labels}
    (expected,) = torch.autograd.grad(kloss.cross_entropy(logits, **options).sum(), logits)
    kloss.cross_entropy(logits, inplace=True, **options).sum().backward()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(
        logits.grad if form == "leaf" else x.grad[..., : logits.shape[-1]], expected
    )


HELD_ELSEWHERE = {
    "as a result": lambda x, loss: loss(x.tanh()),
    "as an input": lambda x, loss: (lambda y: y.square().mean() + loss(y))(x.clone()),
    "as a base": lambda x, loss: (lambda y: y.square().mean() + loss(y.view(x.shape)))(x.clone()),
    "by another loss": lambda x, loss: (lambda y: loss(y, False) + loss(y))(x.clone()),
    "as another slice": lambda x, loss: (lambda y: loss(y[0]) + loss(y[1]))(
        torch.stack([x, 2 * x])
    ),
    "by its other rows": lambda x, loss: loss(x[:, :1].clone().expand(x.shape)),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("case", HELD_ELSEWHERE)
def test_inplace_spares_logits_that_are_held_elsewhere(device, reduction, case):
    x, labels = leaf(2, 3, 50, device=device), labels_for((2, 3), 50, device)

    def loss(logits, inplace=True):
        return kloss.cross_entropy(logits, labels, inplace=inplace, reduction=reduction).sum()

    losses = [HELD_ELSEWHERE[case](x, each) for each in (loss, lambda y, _=0: loss(y, False))]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in losses))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_change_to_overwritten_logits_is_noticed(device, reduction):
    logits, labels = leaf(4, 50, device=device).clone(), labels_for((4,), 50, device)
    loss = kloss.cross_entropy(logits, labels, inplace=True, reduction=reduction).sum()
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("loss", [liger.liger_cross_entropy, kloss.cross_entropy])
def test_overwriting_allows_a_second_backward(device, reduction, loss):
    x, labels = leaf(4, 50, device=device), labels_for((4,), 50, device)
    options = {"inplace": True} if loss is kloss.cross_entropy else {}
    total = loss(x.clone(), labels, reduction=reduction, **options).sum()
    (first,) = torch.autograd.grad(2 * total, x, retain_graph=True)
    (second,) = torch.autograd.grad(-8 * total, x)
    assert torch.equal(second, -4 * first)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoints_own_input_is_not_overwritten(device, reduction, kind):
    x, labels = leaf(4, 50, device=device), labels_for((4,), 50, device)
    logits, copy = x.clone(), x.detach().clone()

    def loss(logits):
        return kloss.cross_entropy(logits, labels, inplace=True, reduction=reduction).sum()

    total = CHECKPOINTS[kind](loss)(logits)
    total.backward(retain_graph=True)
    total.backward()
    assert torch.equal(logits, copy)
    torch.testing.assert_close(x.grad, 2 * torch.autograd.grad(loss(x.clone()), x)[0])


def tensors_alive():
    gc.collect()
    return {id(each): each.shape for each in gc.get_objects() if type(each) is torch.Tensor}


FORMS = {
    "stored": lambda h, w, y: kloss.cross_entropy(h @ w.T, y),
    "inplace": lambda h, w, y: kloss.cross_entropy(h @ w.T, y, inplace=True),
    "linear": lambda h, w, y: kloss.cross_entropy(kloss.Linear(h, w), y),
    "keep": lambda h, w, y: kloss.cross_entropy(kloss.Linear(h, w, keep=True), y, reduction="none"),
}


@pytest.mark.parametrize("form", FORMS)
def test_hooks_see_all_that_is_held(device, form):
    inputs, labels = (
        [leaf(rows, 8, device=device, spread=1) for rows in (6, 20)],
        labels_for((6,), 20, device),
    )

    def pack(x):
        return x.contiguous().view(-1).view(torch.uint8).tolist(), x.dtype, x.shape

    def unpack(packed):
        data, dtype, shape = packed
        return torch.tensor(data, dtype=torch.uint8, device=device).view(dtype).view(shape)

    def ours(h, w):
        before = tensors_alive()
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            loss = FORMS[form](h, w, labels).sum()
        assert [shape for key, shape in tensors_alive().items() if key not in before] == [()]
        return loss

    reduction = "sum" if form == "keep" else "mean"
    assert_same_training(
        inputs,
        ours,
        lambda h, w: F.cross_entropy(h @ w.T, labels, reduction=reduction),
        roundings=2,
    )


@pytest.mark.parametrize("form", [*FORMS, "weight_grad"])
def test_nothing_is_held_after_backward(device, form):
    def adding(h, w, y):
        return kloss.cross_entropy(kloss.Linear(h, w, weight_grad=torch.zeros_like(w)), y)

    hidden, weight = leaf(6, 8, device=device), leaf(20, 8, device=device)
    before, labels = tensors_alive(), labels_for((6,), 20, device)
    storage = weakref.ref(labels.untyped_storage())
    loss = FORMS.get(form, adding)(hidden, weight, labels).sum()
    del labels
    torch.autograd.grad(loss, hidden)
    assert storage() is None
    assert [shape for key, shape in tensors_alive().items() if key not in before] == [()]


def test_autograd_takes_over_the_weights_gradient_without_a_copy(device):
    hidden, weight, addresses = leaf(6, 8, device=device), leaf(20, 8, device=device), {}

    def note(x):
        addresses[x.shape] = x.data_ptr()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = kloss.cross_entropy(kloss.Linear(hidden, weight), labels_for((6,), 20, device))
    (2 * loss).backward()
    assert weight.grad.data_ptr() == addresses[weight.shape]
