"""Each recipe of docs/recipes.md, against plain PyTorch."""

import copy
import re
from pathlib import Path

import kloss
import pytest
import torch
import torch.nn.functional as F
from families import VOCABULARY, batch, tiny, warnings_of_any_size
from torch.testing import assert_close

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()


def run(heading, **names):
    section = PAGE.split("\n## " + heading)[1].split("\n## ")[0]
    names |= {"kloss": kloss, "torch": torch}
    for each in ("model", "teacher"):
        names[each] = names.get(each) and kloss.patch(copy.deepcopy(names[each]))
    with warnings_of_any_size() as said:
        for code in re.findall(r"```python\n(.*?)```", section, re.S):
            exec(code, names)
    assert not said
    return names


@pytest.fixture
def given():
    inputs = batch()
    return {"model": tiny("gemma2"), "ids": inputs["input_ids"], "labels": inputs["labels"]}


def log_probs(model, ids, **_):
    return model(ids).logits[:, :-1].log_softmax(-1)


def at_labels(values, labels):
    return -F.nll_loss(values.transpose(1, 2), labels, reduction="none")


def test_shifting(given):
    expected = given["model"](given["ids"], labels=given["labels"]).loss
    assert_close(run("Shifting", **given)["loss"], expected)


def test_evaluation(given):
    best = log_probs(**given).argmax(-1)
    given["labels"][1, 1:4] = best[1, :3]
    labels, found = given["labels"][:, 1:], run("Evaluation", **given)
    assert_close(found["perplexity"], F.nll_loss(log_probs(**given).mT, labels).exp())
    assert_close(found["accuracy"], (best == labels)[labels != -100].float().mean())
    assert found["accuracy"] > 0


def test_gspo(given):
    own = at_labels(log_probs(**given), given["labels"][:, 1:]).detach()
    shifts, advantages = torch.tensor([[0.5], [-0.5]]), torch.tensor([2.0, 3.0])
    found = run("A loss on whole", old_log_prob=own + shifts, advantages=advantages, **given)
    assert_close(found["loss"], -(2 * torch.tensor(-0.5).exp() + 3 * (1 + 4e-4)) / 2)


def test_top_p(given):
    labels, candidates = given["labels"], torch.randint(VOCABULARY, (2, 12, 5))
    candidates[..., 0] = labels.clamp(min=0)
    outside = torch.full((2, 11, VOCABULARY), -torch.inf).scatter(-1, candidates[:, 1:], 0)
    expected = at_labels((log_probs(**given) + outside).log_softmax(-1), labels[:, 1:])
    assert_close(run("Replaying", candidates=candidates, **given)["log_prob"], expected)


def test_a_cached_teacher(given, tmp_path):
    teacher = tiny("granite")
    log_p, ids = log_probs(teacher, given["ids"]).topk(64)
    p, q = log_p.exp(), log_probs(**given).gather(-1, ids).exp()
    p, q = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1) for each in (p, q))
    expected = (p * (p / q).log()).sum(-1)[given["labels"][:, 1:] != -100].mean()
    assert_close(run("A cached", teacher=teacher, path=tmp_path / "top", **given)["loss"], expected)


@pytest.mark.parametrize(("family", "kind"), [("t5", "encoder-decoder"), ("bert", "masked")])
def test_other_models(given, family, kind):
    given["model"] = tiny(family, kind).eval()
    expected = given["model"](given["ids"], labels=given["labels"])
    found = run("Encoder-decoder", **given)
    assert_close(found["loss"], expected.loss)
    assert_close(found["log_prob"], at_labels(expected.logits.log_softmax(-1), given["labels"]))


def test_moving_from_other_libraries():
    hidden, weight, bias = torch.randn(2, 12, 8), 4 * torch.randn(160, 8), torch.randn(160)
    given = {"hidden": hidden, "weight": weight, "bias": bias, "labels": batch()["labels"]}
    expected = F.cross_entropy(
        F.linear(hidden, weight, bias).mT, given["labels"], label_smoothing=0.1
    )
    assert_close(run("Moving from `F.", **given)["loss"], expected)
    capped = 30 * (hidden[:, :-1] @ weight.T / 30).tanh()
    expected = F.cross_entropy(capped.mT, given["labels"][:, 1:])
    assert_close(run("Moving from Cut", **given)["loss"], expected)
