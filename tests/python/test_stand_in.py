"""Random chains of operations give the same loss on a patched model's logits as on real ones."""

import copy
import random
import warnings

import kloss
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import tiny
from torch.utils.checkpoint import CheckpointError, checkpoint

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
]
OTHERS = [
    lambda x: x * x / 4,
    lambda x: 1 / (x.abs() + 1),
    lambda x: x.div(0.25, rounding_mode=None),
    lambda x: x + torch.linspace(0, 1, x.shape[-1]),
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
    lambda x: x.log_softmax(-1),
]
LOSSES = [
    lambda x, y: F.cross_entropy(x.reshape(-1, x.shape[-1]), y.flatten()),
    lambda x, y: F.cross_entropy(x.reshape(-1, x.shape[-1]), y.flatten(), label_smoothing=0.1),
    lambda x, y: -x.log_softmax(-1).gather(-1, y[..., None]).mean(),
    lambda x, y: kloss.cross_entropy(x, y),
    lambda x, y: checkpoint(LOSSES[0], x, y, use_reentrant=False),
]


class Chained(transformers.LlamaForCausalLM):
    def forward(self, hidden, labels, chain, loss):
        logits = self.lm_head(hidden)
        for operation in chain:
            logits = operation(logits)
        return loss(logits, labels.new_full(logits.shape[:-1], 5))


@pytest.fixture(scope="module")
def models():
    plain = Chained(tiny("llama").config).train()
    torch.nn.init.normal_(plain.lm_head.weight, std=0.25)
    return plain, kloss.patch(copy.deepcopy(plain))


def assert_same(models, chain, loss):
    hidden, found = torch.randn(2, 6, 64, requires_grad=True), []
    for model in models:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kloss.UsageWarning)
            value = model(hidden, torch.tensor(0), chain, loss)
        found.append([value, *torch.autograd.grad(value, (hidden, model.lm_head.weight))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("index", range(len(OTHERS)))
def test_an_operation_that_needs_the_logits(models, index):
    assert_same(models, [OTHERS[index]], LOSSES[0])


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("make", [torch.tensor, torch.Tensor, torch.zeros(1).new_tensor])
def test_a_constructor_that_cannot_be_followed_is_refused(models, make):
    with pytest.raises(RuntimeError, match="in a way that kloss cannot follow"):
        assert_same(models, [lambda x: x + make(x)], LOSSES[0])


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


def test_logits_that_are_first_made_in_a_checkpoint_raise(models):
    with pytest.raises(CheckpointError):
        assert_same(models, [lambda x: checkpoint(torch.sin, x, use_reentrant=False)], LOSSES[0])


@pytest.mark.parametrize("index", range(len(LOSSES)))
def test_random_chains(models, index):
    draw = random.Random(index)
    for _ in range(100):
        choices = draw.choice([FOLLOWED, FOLLOWED + OTHERS])
        assert_same(models, draw.choices(choices, k=draw.randrange(7)), LOSSES[index])
