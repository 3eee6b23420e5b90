"""A patched model whose own code takes its loss in some other way than transformers does."""

import kloss
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import assert_same_step, batch, outcome, step, tiny
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


class Custom(transformers.LlamaForCausalLM):
    """Remote code takes its loss in many ways."""

    def forward(self, input_ids, labels, **_):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        loss = self.loss_of(logits, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def shifted(logits, labels, **options):
    logits = logits[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1), **options)


def masked_in_place(logits, labels):
    earlier = logits * 2
    logits[:, :, 1:3] = -30
    return shifted(logits, labels) + shifted(earlier, labels)


def changed_by_another_name(logits, labels):
    other = logits
    other /= 2
    return shifted(logits, labels)


def partly_without_gradient(logits, labels):
    with torch.no_grad():
        other = logits * 2
    return shifted(logits, labels) + shifted(other, labels)


def changed_behind_autograd(logits, labels):
    logits.data = logits.data * 3
    return shifted(logits, labels)


def hooked_before_the_loss(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
    return shifted(logits, labels)


def with_an_index_that_changes(logits, labels):
    index = torch.tensor([0, 0])
    chosen = logits.detach()[index]
    index += 1
    return shifted(chosen.sin() + logits, labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def changed_through_a_view(logits, labels):
    logits[:, 1:].mul_(3)
    return shifted(logits, labels)


@pytest.mark.parametrize(
    ("loss_of", "fused"),
    [
        (lambda x, y: shifted(x, y, label_smoothing=0.25, weight=torch.arange(160.0)), True),
        (lambda x, y: shifted(3 * (x / 2).tanh().float() * 2, y, reduction="none").mean(), True),
        (lambda x, y: torch.nn.CrossEntropyLoss()(x[y != -100].to(y.device), y[y != -100]), True),
        (lambda x, y: F.cross_entropy(x[:, :, :150].flatten(0, 1), y.flatten()), True),
        (lambda x, y: F.cross_entropy(x[1], y[1]) + shifted(x * 2, y), True),
        (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), True),
        (lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y), True),
        (lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()), True),
        (lambda x, y: shifted(torch.arange(160.0).sin() + x / 2, y), True),
        (lambda x, y: shifted(x.tanh() + torch.arange(160.0).sin(), y), False),
        (lambda x, y: F.nll_loss(x.flatten(0, 1), y.flatten()), False),
        (lambda x, y: shifted(Reversed.apply(x), y), False),
        (lambda x, y: shifted(checkpoint(torch.sin, x, use_reentrant=True), y), False),
        (lambda x, y: shifted(checkpoint(torch.sin, x, use_reentrant=False), y), False),
        (lambda x, y: F.cross_entropy(x[..., 2:].flatten(0, 1), y.flatten()), False),
        (lambda x, y: F.cross_entropy(x[1], torch.full((12, 160), 1 / 160)), False),
        (lambda x, y: shifted(x * -1, y), False),
        (lambda x, y: shifted(x.tanh().tanh(), y), False),
        (lambda x, y: shifted(1 - x * torch.arange(160) / 160, y), False),
        (lambda x, y: shifted(x, y) + torch.cat([x, x]).square().mean(), False),
        (lambda x, y: shifted(x, y) + (x.exp().mean() if torch.is_tensor(x) else 0), False),
        (lambda x, y: shifted(tree_map_only(torch.Tensor, lambda t: t / 2, x), y), True),
        (lambda x, y: shifted(x, y) * x.requires_grad * x.numel() / len(x), True),
        (hooked_before_the_loss, False),
        (masked_in_place, False),
        (changed_through_a_view, False),
        (changed_by_another_name, False),
        (changed_behind_autograd, False),
        (partly_without_gradient, True),
        (with_an_index_that_changes, False),
    ],
)
def test_any_way_to_the_loss(loss_of, fused):
    model, inputs = Custom(tiny("llama").config), batch()
    model.loss_of = loss_of
    assert (outcome(model, inputs, step(model, inputs)) is None) == fused


class Overwriting(Reversed):
    @staticmethod
    def forward(ctx, logits):
        ctx.mark_dirty(logits)
        logits.mul_(2)
        return logits


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda x, y: (shifted(x, y), x.register_hook(torch.neg))[0], "after their loss"),
        (lambda x, y: (shifted(x, y), x.retain_grad())[0], "after their loss"),
        (lambda x, y: torch.autograd.grad(shifted(x, y), x, allow_unused=True), "after their loss"),
        (lambda x, y: (x.mul_(2), Reversed.apply(x)), "hooked or changed in place"),
        (lambda x, y: (x.register_hook(torch.neg), Reversed.apply(x)), "hooked or changed"),
        (lambda x, y: shifted(Overwriting.apply(x), y), "in place by an autograd function"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused(loss_of, message):
    model = kloss.patch(Custom(tiny("llama").config))
    model.loss_of = loss_of
    with pytest.raises(RuntimeError, match=message):
        model(**batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_inside_a_checkpoint_makes_its_logits(reentrant):
    class Checkpointed(Custom):
        def forward(self, input_ids, labels, **_):
            hidden = self.model(input_ids).last_hidden_state
            logits = checkpoint(self.lm_head, hidden, use_reentrant=reentrant)
            return transformers.modeling_outputs.CausalLMOutput(shifted(logits, labels), logits)

    model, inputs = Checkpointed(tiny("llama").config), batch()
    assert "inside a checkpoint" in outcome(model, inputs, step(model, inputs))


def copied_by_assignment(logits, labels):
    other = torch.zeros(logits.shape)
    other[:, :5] = logits[:, :5]
    return shifted(other, labels)


@pytest.mark.parametrize("fullgraph", [False, True][: 1 + (torch.__version__ >= "2.16")])
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x, y: shifted(x * 2 if isinstance(x, torch.Tensor) else x, y),
        lambda x, y: shifted(torch.as_tensor(x), y),
        lambda x, y: shifted(x + torch.tensor(x), y),
        lambda x, y: shifted(Reversed.apply(x), y),
        masked_in_place,
        copied_by_assignment,
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_under_the_compiler(loss_of, fullgraph):
    model, inputs = Custom(tiny("llama", num_hidden_layers=0).config), batch()
    model.loss_of = loss_of
    expected = step(model, inputs)
    torch.compiler.reset()
    compiled = torch.compile(kloss.patch(model), backend="aot_eager", fullgraph=fullgraph)
    assert_same_step(step(model, inputs, compiled), expected)
