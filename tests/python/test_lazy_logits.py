"""Random chains of operations give the same loss on a patched model's logits as on real ones."""

import collections
import copy
import pickle
import random

import kloss
import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import batch, is_lazy, tiny
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")

# Each keeps the columns last, and at least one dimension of rows.
FOLLOWED = [
    lambda x: x * 1.5,
    lambda x: 0.5 * x,
    lambda x: torch.div(x, 3),
    lambda x: 2 * torch.tanh(x / 2),
    lambda x: x.float().contiguous(),
    lambda x: x.to(device=x.device, dtype=x.dtype),
    lambda x: x.reshape(-1, x.size(-1)),
    lambda x: torch.flatten(x, 0, -2),
    lambda x: x[None],
    lambda x: x[..., : max(1, x.shape[-2] - 1), :],
    lambda x: x[..., :-3],
    lambda x: x[torch.arange(len(x)) % 2 == 0],
    lambda x: x[torch.tensor([0, -1])],
    lambda x: x.unsqueeze(0).transpose(0, -2),
    lambda x: x[None].squeeze(0),
    lambda x: x.chunk(2)[-1],
    lambda x: x.split(1, dim=-2)[0],
    lambda x: next(iter(x[None])),
    lambda x: x.narrow(-2, 0, 1).unflatten(0, (1, -1)),
    lambda x: x[[0, -1]].index_select(0, torch.tensor([1, 1, 0])),
    lambda x: x.permute(*reversed(range(x.dim() - 1)), -1),
    lambda x: x - torch.linspace(0, 2, x.shape[-1]),
    lambda x: x + torch.linspace(0, 1, x.shape[-1]),
    lambda x: F.log_softmax(x, dim=-1),
]
OTHERS = [
    lambda x: x * x / 4,
    lambda x: 1 / (x.abs() + 1),
    lambda x: x.div(0.25, rounding_mode=None),
    lambda x: x + torch.tensor(x),
    lambda x: x + torch.Tensor(x),
    lambda x: x + torch.zeros(1).new_tensor(x),
    lambda x: x + copy.deepcopy(x.detach()),
    lambda x: x + pickle.loads(pickle.dumps(x.detach())),
    lambda x: x + torch.from_numpy(numpy.asarray(x.detach())),
    lambda x: x * (x.argmax(-1, keepdim=True) % 2 + 1),
    lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    lambda x: torch.linspace(1, 2, x.shape[-1]) * x,
    lambda x: x[..., 1:],
    lambda x: x.clone().mul_(2),
    lambda x: x - x.detach() / 2,
    lambda x: x - x.data / 2,
    lambda x: x.mT.mT,
    lambda x: torch.cat([x, x]),
    lambda x: torch.where(x > 0, x, 0),
    lambda x: torch.as_tensor(x),
    lambda x: x + x.new_zeros(x.shape[-1]),
    lambda x: x + torch.from_dlpack(x.detach()),
    lambda x: torch.asarray(x, requires_grad=True) + 0,
    lambda x: x + torch.zeros_like(x),
    lambda x: x + torch.zeros(x.shape).copy_(x),
    lambda x: x + torch.zeros(1).new_tensor(x.tolist()),
    lambda x: x.as_subclass(torch.Tensor),
    lambda x: x.log_softmax(0),
    lambda x: torch.add(torch.ones(x.shape[-1]), x, alpha=0.5),
    lambda x: torch.cat(collections.namedtuple("Pair", "a b")(x, x)),
    lambda x: x.transpose(numpy.int64(x.dim() - 1), 0).transpose(0, -1),
    lambda x: checkpoint(lambda x: (x / 2).log_softmax(-1).exp(), x, use_reentrant=False),
    lambda x: checkpoint(lambda x: x + LOSSES[0](x, x.argmax(-1)), x, use_reentrant=False),
]
LOSSES = [
    lambda x, y: F.cross_entropy(x.reshape(-1, x.shape[-1]), y.flatten()),
    lambda x, y: F.cross_entropy(x.reshape(-1, x.shape[-1]), y.flatten(), label_smoothing=0.1),
    lambda x, y: -x.log_softmax(-1).gather(-1, y[..., None]).mean(),
    lambda x, y: kloss.cross_entropy(x, y),
    lambda x, y: checkpoint(LOSSES[0], x, y, use_reentrant=False),
    lambda x, y: x.log_softmax(-1).gather(-1, torch.stack([y, y - 2], -1)[:1]).mean(),
    lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, -2), y.flatten(), reduction="none").mean(),
    lambda x, y: kloss.token_terms(x, y, temperature=2.0).log_sum_exp.mean(),
    lambda x, y: kloss.cross_entropy(x, y, scale=0.5, softcap=3.0, vocab_size=9, inplace=True),
    lambda x, y: kloss.divergence(x, x.detach() / 2, "forward_kl", temperature=2.0),
]


class Chained(transformers.LlamaForCausalLM):
    def forward(self, hidden, chain=(), loss=None):
        logits = self.lm_head(hidden)
        return logits if loss is None else through(logits, chain, loss)


def through(logits, chain, loss):
    for operation in chain:
        logits = operation(logits)
    return loss(logits, torch.full(logits.shape[:-1], 5))


@pytest.fixture
def models():
    plain = Chained(tiny("llama").config).train()
    torch.nn.init.normal_(plain.lm_head.weight, std=0.25)
    return plain, kloss.patch(copy.deepcopy(plain))


def assert_same(models, chain, loss, within_call=True):
    hidden, found = torch.randn(2, 6, 64, requires_grad=True), []
    for model in models:
        value = model(hidden, chain, loss) if within_call else through(model(hidden), chain, loss)
        found.append([value, *torch.autograd.grad(value, (hidden, model.lm_head.weight))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("index", range(len(OTHERS)))
def test_an_operation_that_needs_the_logits(models, index):
    assert_same(models, [OTHERS[index]], LOSSES[0])


@pytest.mark.parametrize("loss", LOSSES[:4] + LOSSES[5:])
def test_what_is_followed_and_fused_stores_no_logits(models, loss):
    for operation in FOLLOWED[:-1]:
        logits = models[1](torch.randn(2, 6, 64))
        through(logits, [operation], loss).backward()
        # A call cannot add its scale to that of a Linear.
        assert is_lazy(logits) or (loss is LOSSES[-2] and FOLLOWED.index(operation) < 4)


def after_a_graph_break(x):
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize("loss", LOSSES[:3:2])
def test_the_logits_pass_from_one_graph_to_the_next(models, loss):
    torch.compiler.reset()
    assert_same(models, [], torch.compile(loss, backend="aot_eager"))
    compiled = torch.compile(models[1], backend="aot_eager")
    for _ in range(2):
        assert_same((models[0], compiled), [after_a_graph_break], loss)


@pytest.mark.parametrize("index", range(len(LOSSES)))
def test_random_chains(models, index):
    draw = random.Random(index)
    for _ in range(100):
        choices = draw.choice([FOLLOWED, FOLLOWED + OTHERS])
        assert_same(
            models, draw.choices(choices, k=draw.randrange(7)), LOSSES[index], draw.random() < 0.5
        )


def fused_step(model):
    torch.optim.AdamW(model.parameters(), fused=True).step()


def change_in_place(model):
    with torch.no_grad():
        model.lm_head.weight[3, 5] += 1


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        change_in_place,
        lambda model: model.lm_head.weight.data.mul_(2),
    ],
)
@pytest.mark.parametrize("use", [torch.sum, lambda x: x.argmax(-1), lambda x: kloss.top_k(x, 2)])
def test_logits_are_refused_once_the_weight_has_changed(models, change, use):
    model, hidden = models[1], torch.randn(6, 64)
    logits, read, expected = model(hidden), model(hidden), models[0](hidden)
    read.sum().backward()
    change(model)
    with pytest.raises(RuntimeError, match="not stored, and the head's weight or its input has"):
        use(logits)
    assert torch.equal(read, expected)


@pytest.mark.parametrize("trained", [False, True])
def test_the_head_stays_trained_or_frozen_as_it_was_in_its_call(models, trained):
    hidden, labels = torch.randn(6, 64, requires_grad=True), torch.arange(6)
    for model in models:
        logits = model.requires_grad_(trained)(hidden)
        model.requires_grad_(not trained)
        loss = F.cross_entropy(logits, labels)
        model.requires_grad_(True)
        loss.backward()
    torch.testing.assert_close(*[model.lm_head.weight.grad for model in models])


def test_what_changes_later_leaves_the_logits_as_they_were(models):
    def results(model):
        with torch.inference_mode():
            hidden, first = torch.ones(6, 64).cumsum(0), torch.tensor(0)
            logits = model(hidden)[first : first + 4]
            hidden *= 2
            first += 2
        model.bfloat16()
        return logits.argmax(-1), logits.sum()

    torch.testing.assert_close(*map(results, models))


def test_only_the_steps_that_are_still_in_use_are_materialized(models):
    logits, labels = models[1](torch.randn(6, 64)), torch.arange(6)
    for temperature in range(1, 9):
        F.cross_entropy(logits / temperature, labels)
    kept = logits[1:] * 2
    assert torch.equal(kept, logits.clone()[1:] * 2)
    assert len(logits.deferred.tape.values) == 3


def test_logits_cannot_become_a_tensors_data(models):
    other = torch.zeros(6, 160)
    with pytest.raises(RuntimeError, match=r"as a tensor's .data.*logits.clone"):
        other.data = models[1](torch.randn(6, 64))
        other.sum()


def test_a_large_float32_bias_is_not_rounded_under_autocast(models):
    hidden, bias = torch.randn(50, 64), 1000 + torch.randn(160)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = (model(hidden) + bias for model in models)
        found = [F.cross_entropy(each, torch.arange(50)) for each in (actual, expected)]
    torch.testing.assert_close(*found, rtol=0.004, atol=0)
    assert is_lazy(actual) and torch.equal(actual.argmax(-1), expected.argmax(-1))


def test_a_frozen_models_logits_outlive_anothers_step(device, models):
    student, teacher = (each.to(device) for each in models)
    hidden = torch.randn(6, 64, device=device)
    expected = student(hidden)
    with torch.no_grad():
        logits = teacher(hidden)
    student(hidden).sum().backward()
    fused_step(student)
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    hidden += 1
    with pytest.raises(RuntimeError, match="has changed since"):
        logits.argmax(-1)


def test_logits_keep_the_modes_that_they_were_made_in(models):
    hidden = torch.randn(6, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = (model(hidden) for model in models)
    labels = torch.arange(6)
    found = [kloss.cross_entropy(each, labels) for each in (actual, expected)]
    torch.testing.assert_close(*found, rtol=0.004, atol=0)
    assert torch.equal(actual.argmax(-1), expected.argmax(-1)) and is_lazy(actual)
    with torch.inference_mode():
        assert torch.equal(actual, expected)
    assert actual.dtype == torch.bfloat16 and actual.sum().requires_grad


@pytest.mark.parametrize("casts", [(False, False), (True, False), (False, True), (True, True)])
def test_a_student_and_a_teacher_each_have_their_own_type_scale_and_cap(device, casts):
    pair, tokens = (
        [tiny(name).to(device) for name in ("granite", "gemma2")],
        batch(device)["labels"].abs(),
    )

    def results():
        logits = []
        for model, cast in zip(pair, casts, strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=cast):
                logits.append(model(tokens).logits)
        loss = kloss.divergence(logits[0], logits[1].detach(), "jsd")
        return logits, loss, *torch.autograd.grad(loss, pair[0].lm_head.weight)

    _, *expected = results()
    pair = [kloss.patch(each) for each in pair]
    logits, *actual = results()
    share = 0.02 if any(casts) else 1e-4
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=share * theirs.abs().max().item())
    assert all(map(is_lazy, logits))


@pytest.mark.parametrize("ids", [[-100], [-1], [3, -1], [160]])
def test_gather_refuses_the_ids_that_pytorch_does(models, ids):
    with pytest.raises(ValueError, match="holds"):
        models[1](torch.randn(1, 64)).log_softmax(-1).gather(1, torch.tensor([ids]))


def test_only_logits_over_the_budget_give_a_warning_and_only_one(models):
    model = kloss.patch(models[1], workspace_budget=10 * 160 * 4)
    model(torch.randn(10, 64)).sum()
    with pytest.warns(kloss.UsageWarning, match="materialized for sum, and are over the workspace"):
        model(torch.randn(11, 64)).sum()
    model(torch.randn(11, 64)).mean()
