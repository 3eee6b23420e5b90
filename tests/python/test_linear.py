"""A Linear's own options: keep and weight_grad."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import Exact, exact_gradients
from oracle import DTYPES, assert_gradient, assert_same_training, double, labels_for, leaf


def layer(device, dtype):
    return [leaf(*shape, device=device, dtype=dtype, spread=1) for shape in [(12, 16), (501, 16)]]


def compiled(function, compiles):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("compiles", [False, True])
def test_keep_gives_the_same_gradients(device, dtype, compiles):
    labels = labels_for((12,), 501, device)

    def ours(hidden, weight):
        terms = kloss.token_terms(kloss.Linear(hidden, weight, keep=True), labels)
        return terms.entropy - terms.log_prob

    def theirs(hidden, weight):
        u = F.linear(hidden, weight)
        return oracle.entropy(u) * (labels >= 0) + F.cross_entropy(u, labels, reduction="none")

    assert_same_training(layer(device, dtype), compiled(ours, compiles), theirs, summed=dtype)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_second_backward_does_not_use_what_the_first_used_up(device, compiles):
    inputs, labels = layer(device, torch.bfloat16), labels_for((12,), 501, device)

    def ours(hidden, weight):
        source = kloss.Linear(hidden, weight, keep=True)
        return kloss.cross_entropy(source, labels, reduction="none", label_smoothing=0.25).sum()

    doubles = [double(each) for each in inputs]
    expected = F.cross_entropy(F.linear(*doubles), labels, reduction="sum", label_smoothing=0.25)
    loss = compiled(ours, compiles)(*inputs)
    for _ in range(2):
        gradients = torch.autograd.grad(loss, inputs, retain_graph=True)
        for gradient, answer in zip(gradients, exact_gradients(expected, doubles), strict=True):
            assert_gradient(gradient, answer, summed=torch.bfloat16)


@pytest.mark.parametrize("keep", [False, True])
def test_only_keep_holds_more_than_a_few_floats_per_row(device, keep):
    hidden, weight = layer(device, torch.bfloat16)
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        source = kloss.Linear(hidden, weight, keep=keep)
        kloss.token_terms(source, labels_for((12,), 501, device))
    each = 2 if device == "cuda" else 4
    large = [x.nbytes for x in held if x.numel() > 12 * 16 and x.shape != weight.shape]
    assert large == [12 * 504 * each] * keep


def test_keep_takes_a_weight_at_any_address(device):
    labels = labels_for((12,), 501, device)
    assert_same_training(
        [leaf(12, 16, device=device).bfloat16(), leaf(501, 19, device=device).bfloat16()],
        lambda h, w: -kloss.token_terms(kloss.Linear(h, w[:, 3:], keep=True), labels).log_prob,
        lambda h, w: F.cross_entropy(F.linear(h, w[:, 3:]), labels, reduction="none"),
        summed=torch.bfloat16,
    )


@pytest.mark.parametrize("buffer_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_two_calls_add_to_one_weight_grad(device, buffer_dtype, keep, compiles):
    (hidden, weight), labels = layer(device, torch.bfloat16), labels_for((12,), 501, device)
    buffer = torch.full(weight.shape, 0.25, dtype=buffer_dtype, device=device)

    def ours(hidden, labels):
        source = kloss.Linear(hidden, weight, keep=keep, weight_grad=buffer)
        return kloss.cross_entropy(source, labels, reduction="sum")

    step = compiled(ours, compiles)
    if compiles and torch.__version__ < "2.11":  # which forbids a change before a backward
        for rows in (slice(6), slice(6, 12)):
            (3 * step(hidden[rows], labels[rows])).backward()
    else:
        loss = step(hidden[:6], labels[:6]) + step(hidden[6:], labels[6:])
        assert (buffer == 0.25).all()
        (3 * loss).backward()
    doubles = [double(hidden), double(weight)]
    expected = 3 * F.cross_entropy(F.linear(*doubles), labels, reduction="sum")
    of_hidden, of_weight = exact_gradients(expected, doubles)
    assert weight.grad is None
    assert_gradient(hidden.grad, of_hidden, summed=torch.bfloat16)
    with_former = Exact(of_weight.value + 0.25, of_weight.magnitude + 0.25)
    assert_gradient(buffer, with_former, summed=torch.bfloat16, parts=2)


def test_weight_grad_alone_is_enough_for_a_backward_and_idle_without_one(device):
    (hidden, weight), labels = layer(device, torch.float32), labels_for((12,), 501, device)
    source = kloss.Linear(hidden.detach(), weight, weight_grad=torch.zeros_like(weight))
    with torch.no_grad():
        kloss.cross_entropy(source, labels)
    kloss.cross_entropy(source, labels).backward()
    exact = double(weight)
    expected = F.cross_entropy(F.linear(hidden.double().detach(), exact), labels)
    assert_gradient(source.weight_grad, *exact_gradients(expected, [exact]))


@pytest.mark.parametrize("keep", [False, True])
def test_a_backward_for_other_inputs_adds_nothing_to_weight_grad(device, keep):
    (hidden, weight), labels = layer(device, torch.float32), labels_for((12,), 501, device)
    source = kloss.Linear(hidden, weight, keep=keep, weight_grad=torch.zeros_like(weight))
    loss = kloss.cross_entropy(source, labels)
    (first,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    loss.backward(inputs=[hidden], retain_graph=True)
    assert torch.equal(first, hidden.grad) and (source.weight_grad == 0).all()
    loss.backward()
    exact = double(weight)
    expected = F.cross_entropy(F.linear(hidden.double().detach(), exact), labels)
    assert_gradient(source.weight_grad, *exact_gradients(expected, [exact]))
