"""A function that the caller writes, against the same in float64."""

import runpy
from pathlib import Path

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_loss, assert_same_training, labels_for, leaf
from torch.utils.flop_counter import FlopCounterMode
from wrappers import CHECKPOINTS, SELECTIVE

SHAPE, WIDTH = (3, 50), 600
# Each holds a few dozen rows at most.
SMALL_BUDGET = 400_000


def policy(terms, old, advantage):
    ratio = (terms.log_prob - old[:, 0]).exp()
    clipped = torch.min(ratio * advantage, ratio.clamp(0.5, 2) * advantage)
    return -clipped - terms.entropy / 8 + terms.log_sum_exp / 16


def rollout(device, dtype=torch.float32):
    shapes = [(*SHAPE, 16), (WIDTH, 16), (WIDTH,)]
    layer = [leaf(*shape, device=device, dtype=dtype, spread=0.5) for shape in shapes]
    old, advantage = (
        torch.rand(*SHAPE, 2, device=device) - 7,
        torch.rand(SHAPE, device=device) + 0.5,
    )
    return layer, labels_for(SHAPE, WIDTH, device), (old, advantage)


def exact_terms(u, labels):
    log_prob = -F.cross_entropy(u, labels, reduction="none")
    return kloss.TokenTerms(log_prob, u.logsumexp(-1), oracle.entropy(u), u.argmax(-1))


def exact_rows(layer, labels, per_token, temperature=1):
    labels, (old, advantage) = labels.flatten(), per_token
    u = F.linear(layer[0].flatten(0, 1), *layer[1:]) / temperature
    return policy(exact_terms(u, labels), old.flatten(0, 1), advantage.flatten()) * (labels >= 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("budget", [None, SMALL_BUDGET])
def test_a_policy_loss(device, dtype, reduction, budget):
    layer, labels, per_token = rollout(device, dtype)
    mask, weights = torch.rand(SHAPE, device=device) < 0.8, torch.rand(SHAPE, device=device)
    options = {"mask": mask, "row_weights": weights, "temperature": 2, "reduction": reduction}

    def ours(*layer):
        source = kloss.Linear(*layer)
        return kloss.token_loss(
            source, labels, policy, *per_token, workspace_budget=budget, **options
        ).loss

    def theirs(*layer):
        rows = exact_rows(layer, labels, per_token, 2).view(SHAPE) * mask * weights
        count = (mask & (labels >= 0)).sum() if reduction == "mean" else 1
        return rows if reduction == "none" else rows.sum() / count

    parts = 1 if budget is None else 16
    assert_same_training(layer, ours, theirs, roundings=2, summed=dtype, parts=parts)


WRAPPERS = {
    "compiled": lambda loss: torch.compile(loss, fullgraph=True, backend="aot_eager"),
    "autocast": lambda loss: loss,
    "stored": lambda loss: loss,
    "checkpoint": CHECKPOINTS["whole"],
    **SELECTIVE,
}


@pytest.mark.parametrize("form", WRAPPERS)
def test_it_lives_with_the_rest_of_pytorch(device, form):
    layer, labels, per_token = rollout(device)
    options = {"inplace": True} if form == "stored" else {"workspace_budget": SMALL_BUDGET}

    def ours(*layer):
        source = F.linear(*layer) if form == "stored" else kloss.Linear(*layer)
        with torch.autocast(device, torch.bfloat16, enabled=form == "autocast"):
            return kloss.token_loss(source, labels, policy, *per_token, divisor=7, **options).loss

    torch.compiler.reset()
    assert_same_training(
        layer,
        WRAPPERS[form](ours),
        lambda *layer: exact_rows(layer, labels, per_token).sum() / 7,
        summed=torch.bfloat16 if form == "autocast" else None,
    )


def test_it_takes_three_gemms_in_blocks_and_reports_the_terms(device, monkeypatch):
    layer, labels, per_token = rollout(device)
    verbs, blocks, run = [], [], kloss._runtime.engine.run
    monkeypatch.setattr(
        kloss._runtime.engine, "run", lambda verb, *rest: verbs.append(verb) or run(verb, *rest)
    )

    def noted(terms, *slices):
        blocks.append(len(terms.log_prob))
        return policy(terms, *slices)

    source = kloss.Linear(*layer)
    result = kloss.token_loss(source, labels, noted, *per_token, workspace_budget=SMALL_BUDGET)
    # The last call, on all rows, checks that the function does not mix them.
    assert (verbs, sum(blocks[:-1]), blocks[-1]) == (["token_loss"], 150, 150)
    assert len(blocks) > 2
    with FlopCounterMode(display=False) as counter:
        result.loss.backward()
    assert counter.get_total_flops() == 0
    with torch.no_grad():
        expected = kloss.token_terms(source, labels)
    torch.testing.assert_close(result.terms, expected)
    assert not any(term.requires_grad for term in result.terms)


@pytest.mark.parametrize("rows", [0, 4])
def test_dropped_rows_count_for_nothing_whatever_the_function_says(device, rows):
    layer = [leaf(count, 8, device=device) for count in (rows, 20)]
    labels = torch.full((rows,), -100, device=device)
    loss = kloss.token_loss(kloss.Linear(*layer), labels, lambda terms: terms.log_prob / 0).loss
    loss.backward()
    assert loss == 0 and all((each.grad == 0).all() for each in layer)


def test_a_function_that_ignores_its_terms_trains_nothing(device):
    layer, labels, (_, advantage) = rollout(device)
    loss = kloss.token_loss(kloss.Linear(*layer), labels, lambda _, each: each, advantage).loss
    assert_loss(loss, advantage[labels >= 0].double().mean())
    assert all((each == 0).all() for each in torch.autograd.grad(loss, layer))


def test_many_blocks_sum_a_16_bit_gradient_in_float32(device):
    hidden = torch.ones(16384, 8, device=device, dtype=torch.bfloat16)
    labels = torch.zeros(16384, device=device, dtype=torch.int64)
    blocks = []

    def ours(weight):
        source = kloss.Linear(hidden, weight)
        return kloss.token_loss(
            source, labels, lambda t: blocks.append(1) or t.log_prob, workspace_budget=2_700_000
        ).loss

    assert_same_training(
        [leaf(2000, 8, device=device, dtype=torch.bfloat16, spread=0.25)],
        ours,
        lambda weight: -F.cross_entropy(F.linear(hidden.double(), weight), labels),
        summed=torch.bfloat16,
    )
    assert len(blocks) > 17


def test_a_narrow_vocabulary_takes_many_rows_in_blocks(device):
    hidden, weight = leaf(20000, 8, device=device), leaf(3, 8, device=device)
    layer = kloss.Linear(hidden.bfloat16(), weight.bfloat16())
    labels = labels_for((20000,), 3, device)
    blocks = []
    result = kloss.token_loss(
        layer, labels, lambda t: blocks.append(1) or -t.log_prob, workspace_budget=3_000_000
    )
    assert_loss(result.loss, F.cross_entropy(F.linear(hidden, weight).double(), labels))
    assert len(blocks) > 2


def test_the_example_learns():
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(Path(__file__).parents[2] / "examples/grpo.py", run_name="__main__")
    assert not ending.value.code


GAIN = torch.ones((), requires_grad=True)
MISTAKES = {
    "more than its terms": (lambda terms: terms.log_prob * GAIN, (), {}),
    "needs a gradient for more": (lambda terms, each: each, (GAIN.expand(SHAPE),), {}),
    r"returned \(\); it must": (lambda terms: terms.log_prob.mean(), (), {}),
    "returned NoneType": (lambda terms: None, (), {}),
    r"per_token\[0\] has the leading shape \(3,\)": (policy, (torch.ones(3),), {}),
    "divisor is inf; it must be finite": (policy, (), {"divisor": float("inf")}),
    "divisor needs reduction": (policy, (), {"divisor": 2, "reduction": "none"}),
    "workspace_budget is": (lambda terms: terms.log_prob, (), {"workspace_budget": 100}),
}


@pytest.mark.parametrize("text", MISTAKES)
@pytest.mark.parametrize("linear", [False, True])
def test_a_mistake_is_named(text, linear):
    (layer, labels, _), (function, per_token, options) = rollout("cpu"), MISTAKES[text]
    source = kloss.Linear(*layer) if linear else F.linear(*layer)
    with pytest.raises(ValueError, match=text):
        kloss.token_loss(source, labels, function, *per_token, **options)
