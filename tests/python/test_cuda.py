"""Streams, graphs and memory on a GPU."""

import gc

import kloss
import pytest
import torch
from oracle import DEVICES, labels_for, leaf

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU, and a build with CUDA")


def training(form, budget=None):
    hidden = leaf(64, 16, device="cuda", dtype=torch.bfloat16, spread=1)
    weight = leaf(40000, 16, device="cuda", dtype=torch.bfloat16, spread=1)
    labels = labels_for((64,), 40000, "cuda")

    def step():
        logits = kloss.Linear(hidden, weight) if form == "linear" else hidden @ weight.T
        loss = kloss.cross_entropy(
            logits, labels, inplace=form == "inplace", workspace_budget=budget
        )
        return loss.detach(), *torch.autograd.grad(3 * loss, [hidden, weight])

    return step, labels


@pytest.mark.parametrize("form", ["stored", "inplace", "linear"])
def test_a_graph_replays_with_new_labels(form):
    step, labels = training(form, budget=5_000_000)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        labels.copy_(labels_for((64,), 40000))
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("form", ["stored", "inplace", "linear"])
def test_calls_follow_the_current_stream_and_never_wait(form):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step, labels = training(form)
        expected, copy = step(), labels.clone()
        labels.zero_()
        stream.synchronize()
        torch.cuda._sleep(500_000_000)
        labels.copy_(copy)
        actual = step()
        assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, actual, expected))


def test_the_workspace_is_pytorchs_and_within_the_budget():
    budget = 4 << 20
    step, _ = training("linear", budget)
    step()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = sum(each.nbytes for each in step())
    extra = torch.cuda.max_memory_allocated() - before - gradients
    assert budget / 2 < extra < budget + (1 << 20)
    assert torch.cuda.memory_allocated() == before


def test_weight_grad_makes_no_tensor_of_the_weights_size():
    hidden = leaf(64, 256, device="cuda", dtype=torch.bfloat16)
    weight = leaf(40000, 256, device="cuda", dtype=torch.bfloat16)
    source = kloss.Linear(hidden, weight, weight_grad=torch.zeros_like(weight))
    labels = labels_for((64,), 40000, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kloss.cross_entropy(source, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 2


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_follows_pytorchs_setting(precision):
    layer = kloss.Linear(torch.full((256, 256), 1 + 2**-12).cuda(), torch.ones(256, 256).cuda())
    torch.set_float32_matmul_precision(precision)
    try:
        terms = kloss.token_terms(layer, torch.zeros(256).long().cuda())
    finally:
        torch.set_float32_matmul_precision("highest")
    logit = terms.log_sum_exp[0] + terms.log_prob[0]
    assert logit.item() == pytest.approx(256 if precision == "high" else 256.0625, abs=1e-3)


def test_a_bad_label_gives_nan_and_is_named_by_check():
    x = leaf(2, 5, device="cuda")
    loss = kloss.cross_entropy(x, torch.tensor([1, 5], device="cuda"))
    assert loss.isnan()
    with pytest.raises(ValueError, match="holds 5 in row 1"):
        kloss.check()
    kloss.check()


def test_a_bad_temperature_is_treated_as_a_bad_label():
    x, temperature = leaf(2, 5, device="cuda"), torch.tensor([1.0, -2.0], device="cuda")
    loss = kloss.cross_entropy(x, torch.tensor([1, 2], device="cuda"), temperature=temperature)
    loss.backward()
    assert loss.isnan() and (x.grad[1] == 0).all()
    with pytest.raises(ValueError, match="temperature holds -2 in row 1"):
        kloss.check()


def test_check_reports_and_clears_every_stream():
    for label in (5, 6):
        with torch.cuda.stream(torch.cuda.Stream()):
            kloss.cross_entropy(leaf(1, 5, device="cuda"), torch.tensor([label], device="cuda"))
    with pytest.raises(ValueError) as error:
        kloss.check()
    assert "labels holds 5" in str(error.value) and "labels holds 6" in str(error.value)
    kloss.check()


@pytest.mark.parametrize("form", ["linear", "keep", "inplace", "inplace rows"])
def test_a_graphed_backward_can_be_replayed_alone(form):
    inputs = [leaf(rows, 16, device="cuda", dtype=torch.bfloat16, spread=1) for rows in (6, 40)]
    labels = labels_for((6,), 40, "cuda")

    def loss(hidden, weight):
        options = {"reduction": "sum" if form in ("linear", "inplace") else "none"}
        if "inplace" in form:
            return kloss.cross_entropy(hidden @ weight.T, labels, inplace=True, **options).sum()
        layer = kloss.Linear(hidden, weight, keep=True)
        return kloss.cross_entropy(layer, labels, label_smoothing=0.25, **options).sum()

    expected = torch.autograd.grad(2 * loss(*inputs), inputs)
    graphed = 2 * torch.cuda.make_graphed_callables(loss, tuple(inputs))(*inputs)
    for _ in range(2):
        assert all(
            map(torch.equal, torch.autograd.grad(graphed, inputs, retain_graph=True), expected)
        )


def waits(call):
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    call()
    return torch.cuda.current_stream().query()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_new_row_count_does_not_wait(dtype):
    hidden, weight = (leaf(rows, 256, device="cuda", dtype=dtype) for rows in (2048, 4096))
    labels = labels_for((2048,), 4096, "cuda")

    def step(rows):
        kloss.cross_entropy(kloss.Linear(hidden[:rows], weight), labels[:rows]).backward()

    step(2048), step(2040)
    assert not waits(lambda: step(1800))


def test_a_divisor_on_the_cpu_does_not_wait():
    x, labels = leaf(4, 9, device="cuda"), labels_for((4,), 9, "cuda")
    expected = kloss.cross_entropy(x, labels, divisor=7)
    losses = []
    assert not waits(lambda: losses.append(kloss.cross_entropy(x, labels, divisor=torch.tensor(7))))
    assert losses[0] == expected


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="labels is on cpu, but the logits are on cuda:0"):
        kloss.cross_entropy(leaf(2, 5, device="cuda"), torch.tensor([1, 2]))
