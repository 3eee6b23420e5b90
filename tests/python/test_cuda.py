"""Streams, graphs and memory on a GPU."""

import ctypes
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
    # Autograd's own thread may still hold the gradients just after it has returned them.
    with torch.autograd.set_multithreading_enabled(False):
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
    with pytest.raises(ValueError, match="temperature holds -2 in row 1"):
        kloss.check()
    loss.backward()
    assert loss.isnan() and (x.grad[1] == 0).all()
    with pytest.raises(ValueError, match="temperature holds -2 in row 1"):
        kloss.check()


@pytest.mark.parametrize("later", ["backward", "another stream", "the CPU"])
def test_a_bad_label_is_raised_by_a_later_call(later):
    hidden, weight = leaf(2, 8, device="cuda"), leaf(5, 8, device="cuda")
    loss = kloss.cross_entropy(kloss.Linear(hidden, weight), torch.tensor([1, 5], device="cuda"))
    assert loss.isnan()
    device = "cpu" if later == "the CPU" else "cuda"
    with pytest.raises(ValueError, match=r"^kloss: in an earlier call.*labels holds 5 in row 1"):
        if later == "backward":
            loss.backward()
        with torch.cuda.stream(torch.cuda.Stream()):
            kloss.cross_entropy(leaf(1, 5, device=device), torch.tensor([0], device=device))
    assert weight.grad is None
    kloss.check()


def released_together(streams):
    """What is queued next starts on all of them at once, when the CPU has long finished."""
    torch.cuda._sleep(200_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


def test_two_graphs_may_be_replayed_at_once():
    graphs, losses, expected, inputs = [], [], [], []
    for kept in (32, 8):
        logits = torch.randn(32, 1 << 21, device="cuda", dtype=torch.bfloat16)
        labels = torch.arange(32, device="cuda")
        inputs.append((logits, labels.masked_fill(labels >= kept, -100)))
        expected.append(kloss.cross_entropy(*inputs[-1]).item())
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            losses.append(kloss.cross_entropy(*inputs[-1]))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        released_together(streams)
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert [loss.item() for loss in losses] == expected


def test_two_streams_may_share_a_weight_grad():
    hidden, weight = leaf(128, 128, device="cuda").detach(), leaf(1024, 128, device="cuda")
    labels, streams = labels_for((128,), 1024, "cuda"), [torch.cuda.Stream() for _ in range(2)]
    (one,) = torch.autograd.grad(kloss.cross_entropy(kloss.Linear(hidden, weight), labels), weight)
    for _ in range(20):
        buffer, losses = torch.zeros_like(weight), []
        released_together(streams)
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)
                layer = kloss.Linear(hidden, weight, weight_grad=buffer)
                losses.append(kloss.cross_entropy(layer, labels))
        torch.autograd.backward(losses)
        # With no wait in between: backward has ordered the additions before this stream.
        torch.testing.assert_close(buffer, 2 * one)


@pytest.mark.parametrize("form", ["inplace", "linear"])
def test_a_call_stays_in_its_green_context(form):
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext
    step, labels = training(form)
    expected, copy = step(), labels.clone()
    context = green.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        number = kloss._core.secondary_context(0)
        with torch.autograd.set_multithreading_enabled(False):
            step()
            labels.zero_()
            torch.cuda._sleep(200_000_000)
            labels.copy_(copy)
            actual = step()
        assert kloss._core.secondary_context(0) == number != 0
    finally:
        context.pop_context()
    assert kloss._core.secondary_context(0) == 0
    torch.testing.assert_close(actual, expected)


def test_check_needs_no_stream_that_was_used():
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    x, labels = leaf(2, 5, device="cuda").detach(), torch.tensor([1, 5], device="cuda")
    assert driver.cuStreamCreate(ctypes.byref(handle), 0) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        kloss.cross_entropy(x, labels)
    torch.cuda.synchronize(), torch.cuda.empty_cache()
    assert driver.cuStreamDestroy_v2(handle) == 0
    with pytest.raises(ValueError, match="holds 5 in row 1"):
        kloss.check()


def test_check_reports_and_clears_every_stream():
    x, streams = leaf(1, 5, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    for labels in torch.tensor([[[0], [0]], [[5], [6]]], device="cuda"):
        released_together(streams)
        for stream, label in zip(streams, labels, strict=True):
            with torch.cuda.stream(stream):
                kloss.cross_entropy(x, label)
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


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "temperature": 0.7}])
def test_a_rows_bits_depend_on_nothing_but_the_row(options):
    """Not on the batch, nor on skipping, nor on whether a gradient is made."""
    if torch.cuda.get_device_capability() != (9, 0) or not kloss.build_info()["cutlass"]:
        pytest.skip("this is promised for Hopper's own GEMM")
    hidden = torch.randn(20000, 256, device="cuda").bfloat16().requires_grad_()
    weight = (torch.randn(128256, 256, device="cuda") / 8).bfloat16().requires_grad_()
    labels = torch.randint(128256, (20000,), device="cuda")
    some = torch.arange(20000, device="cuda") % 7 == 3

    def terms(rows=slice(None), weight=weight, keep=None, **more):
        source = kloss.Linear(hidden[rows], weight, keep=keep)
        return kloss.token_terms(source, labels[rows], **options, **more)

    with torch.no_grad():
        expected = terms()
        found = [terms(some), [each[some] for each in terms(mask=some)]]
    source = kloss.Linear(hidden, weight)
    for whole in (
        terms(),
        terms(keep=False),
        terms(weight=weight.detach()),
        terms(mask=some, skip_dropped_rows=False),
        kloss.token_loss(source, labels, lambda terms: terms.log_prob, mask=some, **options).terms,
    ):
        found.append([each[some] for each in whole])
    for index, each in enumerate(found):
        for ours, theirs in zip(each, expected, strict=True):
            assert torch.equal(ours, theirs[some]), index
    assert torch.equal(terms(slice(5, 6)).log_prob, expected.log_prob[5:6])
    losses = kloss.cross_entropy(source, labels, reduction="none", **options)
    assert torch.equal(-losses, expected.log_prob)


@pytest.mark.parametrize("teacher", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_skipping_waits_for_nothing_and_changes_only_the_rounding(teacher, compiles):
    hidden = torch.randn(9000, 1032, device="cuda").bfloat16().requires_grad_()
    weight = (torch.randn(50257, 1032, device="cuda") / 16).bfloat16().requires_grad_()
    position = torch.arange(9000, device="cuda")
    labels = torch.randint(50257, (9000,), device="cuda").where(position % 1000 > 500, -100)
    other = kloss.Linear(hidden.detach().flip(0), weight.detach()) if teacher else None
    kind = "forward_kl" if teacher else None

    def loss(skip):
        options = {"skip_dropped_rows": skip, "row_weights": (position % 3).float()}
        source = kloss.Linear(hidden, weight)
        return kloss.objective(
            source, labels, other, kind, workspace_budget=400 << 20, **options
        ).loss

    def gradients(loss):
        return [loss, *torch.autograd.grad(loss, (hidden, weight))]

    torch.compiler.reset()
    call = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
    expected, graph = gradients(loss(False)), torch.cuda.CUDAGraph()
    expected[0] = expected[0].detach()
    gradients(call(None))
    with torch.cuda.graph(graph):
        found = gradients(call(None))
    graph.replay()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).float().norm() <= 2**-8 * theirs.float().norm()
