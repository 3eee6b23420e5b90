"""What a forward holds for its backward by default: kept logits, a frozen head's gradient, or the
operands of the weight's GEMM."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import exact_gradients
from kloss._ops import pending
from kloss._runtime import engine
from kloss._runtime.contexts import ContextPool
from oracle import assert_gradient, assert_same_training, double, labels_for, leaf
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

ROWS, WIDTH = 1280, 1000


@pytest.fixture
def verbs(monkeypatch):
    """The library's verbs as they run, each with its number of kept rows."""
    seen, run = [], engine._core.Context.run

    def recorded(context, verb, tensors, results, *more):
        done = run(context, verb, tensors, results, *more)
        kept = (tensors | results).get("kept")
        seen.extend([(engine._core.VERBS[verb], 0 if kept is None else len(kept))] * done)
        return done

    monkeypatch.setattr(engine._core.Context, "run", recorded)
    return seen


def head(device, dtype=torch.bfloat16, rows=ROWS):
    inputs = [leaf(size, 16, device=device, dtype=dtype, spread=1) for size in (rows, WIDTH)]
    return inputs, labels_for((rows,), WIDTH, device)


def budget_for(rows, device):
    return int((rows + 1) * WIDTH * (2 * 12 / 11 if device != "cpu" else 4 * 2))


def log_probs(hidden, weight, labels):
    return -F.cross_entropy(F.linear(hidden, weight), labels, reduction="none")


@pytest.mark.parametrize(("room", "kept"), [(2000, ROWS), (1100, 1024), (600, 0)])
def test_a_forward_keeps_the_rows_that_the_budget_holds(device, verbs, room, kept):
    inputs, labels = head(device)
    budget = budget_for(room, device)

    def ours(*layer):
        return kloss.token_terms(kloss.Linear(*layer), labels, workspace_budget=budget).log_prob

    with torch.enable_grad():
        found = torch.autograd.grad(ours(*inputs).sum(), inputs)
    assert verbs == [("forward", kept), ("backward", kept)]
    doubles = [double(each) for each in inputs]
    exact = exact_gradients(log_probs(*doubles, labels).sum(), doubles)
    for gradient, answer in zip(found, exact, strict=True):
        assert (gradient - answer.value).norm() < 1e-2 * answer.value.norm()
    assert_gradient(found[0], exact[0], summed=torch.bfloat16)


def test_pending_calls_share_the_budget(device, verbs):
    inputs, labels = head(device)

    def call():
        budget = budget_for(2 * ROWS + 100, device)
        return kloss.token_terms(kloss.Linear(*inputs), labels, workspace_budget=budget).log_prob

    first, second, _ = call(), call(), call()
    assert [kept for _, kept in verbs] == [ROWS, ROWS, 0]
    first.sum().backward()
    del second
    assert not pending._held
    call()
    assert verbs[-1] == ("forward", ROWS)


def test_nothing_is_kept_on_request_or_in_a_checkpoint(device, verbs):
    inputs, labels = head(device, rows=8)

    def call(keep=None):
        return kloss.token_terms(kloss.Linear(*inputs, keep=keep), labels).log_prob.sum()

    call(False).backward()
    checkpoint(call, use_reentrant=False).backward()
    assert [kept for _, kept in verbs] == [0] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("output", ["log_prob", "loss", "entropy too"])
def test_a_frozen_head_makes_its_gradient_in_forward(device, verbs, dtype, output):
    (hidden, weight), labels = head(device, dtype, rows=12)
    weight = weight.detach()

    def ours(hidden):
        source = kloss.Linear(hidden.view(3, 4, 16), weight)
        if output == "loss":
            return -kloss.cross_entropy(source, labels.view(3, 4), reduction="none").flatten()
        terms = kloss.token_terms(source, labels.view(3, 4))
        return (
            terms.log_prob if output == "log_prob" else terms.log_prob + terms.entropy
        ).flatten()

    def theirs(hidden):
        values = log_probs(hidden, weight.double(), labels)
        entropy = oracle.entropy(F.linear(hidden, weight.double())) * (labels >= 0)
        return values + entropy if output == "entropy too" else values

    assert_same_training([hidden], ours, theirs, summed=dtype)
    assert verbs == [("forward_backward", 0)] + [("backward", 0)] * (output == "entropy too")


def test_a_frozen_heads_ignored_rows_stay_zero_through_two_backwards(device):
    (hidden, weight), _ = head(device, rows=2)
    labels = torch.tensor([3, -100], device=device)
    values = kloss.token_terms(kloss.Linear(hidden, weight.detach()), labels).log_prob
    upstream = torch.tensor([2, torch.nan], device=device)
    (first,) = torch.autograd.grad(values, hidden, upstream, retain_graph=True)
    (second,) = torch.autograd.grad(values, hidden, upstream / 2)
    assert first[0].any() and not first[1].any() and torch.equal(first, 2 * second)


@pytest.fixture
def deferrals(monkeypatch):
    """Makes even small calls defer, and lists those that then finish."""
    finished, finish = [], pending.DeferredWeight.finish
    monkeypatch.setattr(pending, "_is_worth_deferring", lambda gradient: True)
    monkeypatch.setattr(
        pending.DeferredWeight, "finish", lambda *given: finished.append(1) or finish(*given)
    )
    return finished


@pytest.mark.parametrize("rows", [12, 600])
@pytest.mark.parametrize("kind", ["labels", "policy", "teacher", "padded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_block_leaves_the_weights_gemm_to_backward(device, deferrals, rows, kind, dtype):
    inputs, labels = head(device, dtype, rows)
    teacher = torch.randn(rows, WIDTH, device=device)
    size = WIDTH - 9 if kind == "padded" else WIDTH
    labels = labels.clamp(max=size - 1)
    factors = (torch.arange(rows, device=device) % 2).float()

    def ours(*layer):
        source = kloss.Linear(*layer)
        if kind == "policy":
            loss = kloss.token_loss(source, labels, lambda t, a: t.log_prob * a, factors).loss
        elif kind == "teacher":
            loss = kloss.divergence(source, teacher, "cross_entropy", mask=labels >= 0)
        else:
            loss = kloss.cross_entropy(source, labels, vocab_size=size)
        return loss / 3

    def theirs(hidden, weight):
        if kind == "teacher":
            values = F.cross_entropy(
                hidden @ weight.T, teacher.double().softmax(-1), reduction="none"
            )
        else:
            values = log_probs(hidden, weight[:size], labels) * (
                factors if kind == "policy" else -1
            )
        return values[labels >= 0].mean() / 3

    assert_same_training(inputs, ours, theirs, summed=dtype)
    assert deferrals == [1] and not pending._held


@pytest.mark.parametrize("autocast", [False, True])
def test_a_deferred_gradient_can_be_taken_twice(device, deferrals, autocast):
    inputs, labels = head(device, torch.float32 if autocast else torch.bfloat16, rows=8)

    def call(keep=None):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return kloss.cross_entropy(kloss.Linear(*inputs, keep=keep), labels)

    (expected,) = torch.autograd.grad(call(False), inputs[1])
    assert not deferrals
    loss = call()
    for factor in (4, 1):
        (found,) = torch.autograd.grad(loss * factor, inputs[1], retain_graph=True)
        torch.testing.assert_close(found, expected * factor, rtol=2**-7, atol=1e-8)
    assert deferrals == [1, 1]


def test_compiled_autograd_finishes_a_deferred_gradient(device, deferrals):
    inputs, labels = head(device, torch.float32, rows=8)
    expected = torch.autograd.grad(F.cross_entropy(F.linear(*inputs), labels) * 2, inputs)
    torch.compiler.reset()
    for _ in range(2):
        loss = kloss.cross_entropy(kloss.Linear(*inputs), labels)
        with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
    torch.testing.assert_close([each.grad for each in inputs], list(expected), rtol=1e-4, atol=1e-5)
    assert deferrals == [1, 1]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoints_two_runs_save_the_same_under_other_modes(device, deferrals, frozen):
    (hidden, weight), labels = head(device, torch.float32, rows=8)

    def call():
        source = kloss.Linear(hidden, weight.detach() if frozen else weight)
        return kloss.cross_entropy(source, labels, reduction="none" if frozen else "sum").sum()

    with FlopCounterMode(display=False):
        loss = checkpoint(call, use_reentrant=False)
    torch.testing.assert_close(
        torch.autograd.grad(loss, hidden), torch.autograd.grad(call(), hidden)
    )


def test_keeping_leaves_the_host_its_usual_workspace(monkeypatch):
    sizes, allocate = [], ContextPool.allocate
    monkeypatch.setattr(
        ContextPool, "allocate", lambda pool, size: sizes.append(size) or allocate(pool, size)
    )
    hidden, weight = leaf(1024, 8, device="cpu"), leaf(20000, 8, device="cpu")
    for keep in (None, True):
        terms = kloss.token_terms(kloss.Linear(hidden, weight, keep=keep), torch.arange(1024))
        terms.log_prob.sum().backward()
    assert sizes[:2] == sizes[2:]


def test_a_deferred_gradient_of_no_rows_is_zero_whatever_the_upstream(device, deferrals):
    inputs, labels = head(device, rows=300)
    loss = kloss.cross_entropy(kloss.Linear(*inputs), torch.full_like(labels, -100))
    gradients = torch.autograd.grad(loss * torch.inf, inputs)
    assert deferrals == [1] and not any(each.any() for each in gradients)
