"""The operators under PyTorch's tracers, transforms and compiler."""

import kloss
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_loss, labels_for, leaf
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

LOSSES = {
    "stored": lambda h, w, y, t: kloss.cross_entropy(h @ w.T, y, z_loss=0.01, divisor=3),
    "inplace": lambda h, w, y, t: kloss.cross_entropy(h @ w.T, y, inplace=True) * 3,
    "linear": lambda h, w, y, t: kloss.divergence(kloss.Linear(h, w), t, "jsd") * 3,
    "terms": lambda h, w, y, t: kloss.token_terms(kloss.Linear(h, w, keep=True), y).entropy.sum(),
}


def inputs(device, length=3):
    trained = [leaf(2, length, 8, device=device, spread=1), leaf(50, 8, device=device, spread=1)]
    return (
        *trained,
        labels_for((2, length), 50, device),
        torch.randn(2, length, 50, device=device),
    )


def assert_like_eager(other, loss, given):
    actual, expected = other(*given), loss(*given)
    assert_loss(actual, expected.double())
    gradients = [torch.autograd.grad(each, given[:2]) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=2e-7, atol=0)


class Calling(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, h, w, y, t):
        return self.loss(h, w, y, t)


def detached(given):
    return tuple(each.detach() for each in given)


TRACERS = {
    "make_fx": lambda loss, given: make_fx(loss)(*given),
    "make_fx, untrained": lambda loss, given: make_fx(loss, tracing_mode="fake")(*detached(given)),
    "pre_dispatch": lambda loss, given: make_fx(loss, pre_dispatch=True)(*given),
    "export": lambda loss, given: torch.export.export(Calling(loss), given, strict=False).module(),
    "strict export": lambda loss, given: torch.export.export(
        Calling(loss), detached(given), strict=True
    ).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("case", LOSSES)
def test_a_traced_graph_trains_on_other_values(device, tracer, case):
    traced = TRACERS[tracer](LOSSES[case], inputs(device))
    assert_like_eager(traced, LOSSES[case], inputs(device))


@pytest.mark.parametrize("case", LOSSES)
def test_make_fx_traces_backward_too(device, case):
    def step(*given):
        return torch.autograd.grad(LOSSES[case](*given), given[:2])

    traced, given = make_fx(step)(*inputs(device)), inputs(device)
    torch.testing.assert_close(tuple(traced(*given)), step(*given), rtol=2e-7, atol=0)


@pytest.mark.parametrize("case", ["stored", "terms"])
def test_an_exported_program_is_saved_and_loaded(device, case, tmp_path):
    program = torch.export.export(Calling(LOSSES[case]), inputs(device), strict=False)
    torch.export.save(program, tmp_path / "loss.pt2")
    loaded = torch.export.load(tmp_path / "loss.pt2").module()
    assert_like_eager(loaded, LOSSES[case], inputs(device))


def test_torch_func_under_the_compiler(device):
    gradient, given = torch.func.grad(LOSSES["linear"], (0, 1)), detached(inputs(device))
    torch.compiler.reset()
    # Older compilers break their graph at an autograd function within a transform.
    compiled = torch.compile(gradient, fullgraph=torch.__version__ >= "2.16", backend="aot_eager")
    torch.testing.assert_close(compiled(*given), gradient(*given))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "kloss":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", [*LOSSES, "weight_grad"])
def test_opcheck(device, case):
    def adding(h, w, y, t):
        return kloss.cross_entropy(kloss.Linear(h, w, weight_grad=torch.zeros_like(w)), y)

    with Recorder() as recorder:
        LOSSES.get(case, adding)(*inputs(device)).backward()
    assert len(recorder.calls) == (1 if case in ("inplace", "linear") else 2)
    for operator, arguments in recorder.calls:
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("case", LOSSES)
def test_torch_func(device, case):
    loss, (h, w, y, t) = LOSSES[case], inputs(device)
    expected = torch.autograd.grad(loss(h, w, y, t), [h, w])
    h, w = h.detach(), w.detach()
    close = {"rtol": 1e-5, "atol": 1e-6}
    for transform in (torch.func.grad, torch.func.jacrev):
        torch.testing.assert_close(transform(loss, (0, 1))(h, w, y, t), expected, **close)

    dims = (0, None, 0, 0)
    apart = torch.stack([torch.func.grad(loss, 1)(h[i], w, y[i], t[i]) for i in range(2)])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss, 1), dims)(h, w, y, t), apart)
    summed = torch.func.grad(lambda w: torch.vmap(loss, dims)(h, w, y, t).sum())(w)
    torch.testing.assert_close(summed, apart.sum(0), **close)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.func.grad(lambda h: torch.func.grad(loss)(h, w, y, t).sum())(h)


@pytest.mark.parametrize(
    ("gemms", "layer", "options"),
    [
        (3, lambda h, w: kloss.Linear(h, w), {}),
        (2, lambda h, w: kloss.Linear(h, w.detach()), {}),
        (4, lambda h, w: kloss.Linear(h, w), {"reduction": "none"}),
        (3, lambda h, w: kloss.Linear(h, w, keep=True), {"reduction": "none"}),
        (4, lambda h, w: kloss.Linear(h, w, weight_grad=torch.zeros_like(w)), {}),
    ],
)
def test_flops_are_counted(device, gemms, layer, options):
    h, w, y, _ = inputs(device)
    with FlopCounterMode(display=False) as counter:
        kloss.cross_entropy(layer(h, w), y, **options).sum().backward()
    assert counter.get_total_flops() == gemms * 2 * 6 * 8 * 50


@pytest.mark.parametrize("case", LOSSES)
def test_torch_compile_takes_the_whole_graph_at_any_row_count(device, case):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if case == "linear" else "aot_eager")
    compiled = torch.compile(LOSSES[case], fullgraph=True, backend=backend)
    for length in (3, 4, 5, 6):
        assert_like_eager(compiled, LOSSES[case], inputs(device, length))
    assert backend.frame_count == 2


@pytest.mark.parametrize("form", [float, torch.tensor])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_numbers_that_change_are_not_compiled_anew(device, compiler, form):
    def loss(h, w, y, t, first, second, count):
        return kloss.objective(
            *(kloss.Linear(h, w), y, t, "jsd"),
            **{"z_loss": first, "divergence_weight": 1 - first, "beta": first},
            **{"temperature": second, "softcap": 10 * second, "distillation_temperature": second},
            divisor=count,
        ).loss

    torch.compiler.reset()
    backend = CompileCounterWithBackend(compiler)
    compiled, given = torch.compile(loss, fullgraph=True, backend=backend), inputs(device)
    counts = []
    for step in range(1, 7):
        numbers = (form(step / 16), form(1 + step / 8), form(step + 0.5))
        assert_like_eager(compiled, loss, (*given, *numbers))
        counts.append(backend.frame_count)
    assert counts[-1] == counts[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torch_compile_without_gradients(device, mode):
    torch.compiler.reset()
    compiled = torch.compile(kloss.cross_entropy, fullgraph=True, backend="aot_eager")
    x, labels = leaf(4, 9, device=device), labels_for((4,), 9, device)
    for divisor in range(1, 12):  # more than PyTorch would compile
        # In inference mode, PyTorch 2.7 compiles no function of a float that changes.
        temperature = divisor / 4 if mode is torch.no_grad or torch.__version__ >= "2.8" else 2.0
        with mode():
            loss = compiled(x, labels, divisor=divisor, temperature=temperature)
        expected = F.cross_entropy(x.double() / temperature, labels, reduction="sum") / divisor
        assert_loss(loss, expected)
