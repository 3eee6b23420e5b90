"""Linear.of gives what the module would."""

import kloss
import peft
import pytest
import torch
import torch.nn.functional as F
from oracle import labels_for, leaf
from torch import nn


def adapted(**options):
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "head": nn.Linear(8, 30)})
    options = {"r": 3, "target_modules": ["head"], "init_lora_weights": False} | options
    return peft.inject_adapter_in_model(peft.LoraConfig(**options), model)


def changed(module, change):
    change(module)
    return module


def two_adapters():
    config = peft.LoraConfig(r=5, target_modules=["head"], init_lora_weights=False)
    head = peft.inject_adapter_in_model(config, adapted(), "second").head
    return changed(head, lambda head: head.set_adapter(["default", "second"]))


def saved():
    head = adapted(target_modules=["body"], modules_to_save=["head"]).head
    return changed(head, lambda head: nn.init.normal_(head.modules_to_save.default.weight))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Called(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Intercepting(torch.Tensor):
    pass


def intercepted(head):
    head.weight = nn.Parameter(head.weight.detach().as_subclass(Intercepting))


REPRODUCED = {
    "plain": lambda: nn.Linear(8, 30),
    "no bias": lambda: nn.Linear(8, 30, bias=False),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 30)),
    "lora": lambda: adapted(lora_alpha=7).head,
    "dropout": lambda: adapted(lora_dropout=0.5, use_rslora=True).head,
    "lora bias": lambda: adapted(lora_bias=True).head,
    "two adapters": two_adapters,
    "merged": lambda: changed(adapted().head, lambda head: head.merge()),
    "disabled": lambda: changed(adapted().head, lambda head: head.enable_adapters(False)),
    "saved": saved,
    "saved, disabled": lambda: changed(saved(), lambda head: head.enable_adapters(False)),
}


@pytest.mark.filterwarnings("ignore:Already found a")
@pytest.mark.parametrize("case", REPRODUCED)
def test_the_loss_and_every_gradient_are_the_modules(device, case):
    module, hidden = REPRODUCED[case]().to(device), leaf(2, 3, 8, device=device, spread=1)
    labels = labels_for((2, 3), 30, device)
    trained = [hidden, *(each for each in module.parameters() if each.requires_grad)]

    def step(logits):
        torch.manual_seed(1)
        loss = logits()
        return loss, torch.autograd.grad(loss, trained, materialize_grads=True)

    torch.testing.assert_close(
        step(lambda: kloss.cross_entropy(kloss.Linear.of(hidden, module), labels)),
        step(lambda: F.cross_entropy(module(hidden).flatten(0, 1), labels.flatten())),
    )


@pytest.mark.parametrize("case", ["plain", "lora"])
def test_torch_compile_takes_it(case):
    module, hidden, labels = REPRODUCED[case](), leaf(3, 8), labels_for((3,), 30)

    def loss():
        return kloss.cross_entropy(kloss.Linear.of(hidden, module, keep=True), labels)

    torch.compiler.reset()
    assert torch.compile(loss, fullgraph=True, backend="aot_eager")() == loss()


REFUSED = {
    "neither nn.Linear's": lambda: Scaled(8, 30),
    "this Sequential": lambda: nn.Sequential(nn.Linear(8, 30)),
    "hooks": lambda: changed(nn.Linear(8, 30), lambda head: head.register_forward_hook(print)),
    "replaced": lambda: changed(nn.Linear(8, 30), lambda head: setattr(head, "forward", abs)),
    "has been replaced": lambda: Called(8, 30),
    "may redefine F.linear": lambda: changed(nn.Linear(8, 30), intercepted),
    "such as DoRA": lambda: adapted(use_dora=True).head,
    "not a Tensor": lambda: torch.zeros(30, 8),
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_forward_that_it_cannot_reproduce_is_refused(text):
    with pytest.raises(TypeError, match=text):
        kloss.Linear.of(torch.zeros(2, 8), REFUSED[text]())
