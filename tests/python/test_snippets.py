"""Runs the Python that the docs show, but for what they quote from the examples."""

import re
from pathlib import Path

import kloss
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import VOCABULARY, tiny

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/pytorch.md", "docs/policy.md"]


def snippets(page):
    return re.findall(r"(?<!-->\n)```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def model():
    return tiny("llama")


@pytest.mark.parametrize("code", [code for page in PAGES for code in snippets(page)])
def test_a_snippet_gives_a_loss_with_a_gradient(code, model):
    labels = torch.randint(VOCABULARY, (4, 6))
    labels[:, :2] = -100
    hidden = torch.randn(4, 6, model.config.hidden_size, requires_grad=True)
    weight = model.lm_head.weight
    names = {"kloss": kloss, "torch": torch, "F": F, "model": model, "labels": labels, "beta": 0.1}
    names |= {"hidden": hidden, "weight": weight, "logits": hidden @ weight.T}
    names["advantages"] = torch.randn(4, 6)
    names["candidates"] = torch.randint(-1, VOCABULARY, (4, 6, 5))
    names["ppo"] = lambda terms, old, advantage: (terms.log_prob - old).exp() * advantage
    for other in ("teacher", "reference"):
        names[f"{other}_hidden"] = torch.randn_like(hidden)
        names[f"{other}_weight"] = torch.randn_like(weight)
    exec(code, names)
    names["loss"].backward()
    assert 0 < hidden.grad.norm() < float("inf")


def test_the_trainers_snippet_trains(model, tmp_path):
    model.save_pretrained(tmp_path)
    ids = torch.randint(VOCABULARY, (8,))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[])
    names = {"name": tmp_path, "arguments": arguments}
    names["data"] = [{"input_ids": ids, "labels": ids}] * 2
    exec(snippets("docs/frameworks.md")[0], names)
    assert not torch.equal(names["model"].lm_head.weight, model.lm_head.weight)


def test_the_recipe_for_log_probabilities_has_the_models_cap():
    model, ids = tiny("gemma2"), torch.randint(VOCABULARY, (2, 8))
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    names = {"kloss": kloss, "model": kloss.patch(model), "ids": ids}
    exec(snippets("docs/frameworks.md")[1], names)
    torch.testing.assert_close(names["log_prob"], expected)
