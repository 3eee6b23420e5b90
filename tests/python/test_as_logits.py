"""A Linear stands for its model's logits: with their scale and cap, their shape and their rows."""

import random

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from families import VOCABULARY, tiny
from oracle import KINDS, assert_same_training, labels_for, leaf, transformed

OWN = {"scale": 0.5, "softcap": 3.0}
OTHER = {"scale": 0.25, "softcap": 2.0}


def layer(device, width=8):
    return leaf(2, 5, width, device=device, spread=1), leaf(30, width, device=device, spread=1)


CALLS = {
    "cross_entropy": lambda x, y, **more: kloss.cross_entropy(x, y, **more),
    "objective": lambda x, y, **more: kloss.objective(x, y, entropy_weight=0.1, **more).loss,
    "token_terms": lambda x, y, **more: kloss.token_terms(x, y, **more).log_prob,
    "token_loss": lambda x, y, **more: kloss.token_loss(x, y, lambda t: t.entropy, **more).loss,
    "score": lambda x, y, **more: kloss.score(x, y.clamp(min=0)[..., None], **more).log_probs,
    "top_k": lambda x, y, **more: kloss.top_k(x, 3, **more).log_probs,
}


@pytest.mark.parametrize("name", CALLS)
def test_its_own_transform_acts_as_the_calls_would(device, name):
    parts, labels = layer(device), labels_for((2, 5), 30, device)
    own = CALLS[name](kloss.Linear(*parts, **OWN), labels, temperature=0.7)
    assert torch.equal(own, CALLS[name](kloss.Linear(*parts), labels, temperature=0.7, **OWN))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ours, theirs", [(OWN, {}), ({}, OTHER), (OWN, OTHER)])
def test_neither_model_lends_its_transform_to_the_other(device, kind, ours, theirs):
    hidden, weight = layer(device, 16)
    teacher = kloss.Linear(hidden, weight, **theirs).detach()
    v = transformed(hidden.double() @ weight.double().T, temperature=2, **theirs)
    assert_same_training(
        layer(device),
        lambda h, w: kloss.divergence(kloss.Linear(h, w, **ours), teacher, kind, temperature=2),
        lambda h, w: oracle.divergence(transformed(h @ w.T, temperature=2, **ours), v, kind).mean(),
    )


def test_other_teachers_do_not_get_the_students_transform(device):
    parts, logits = layer(device), torch.randn(2, 5, 30, device=device)
    for teacher in (logits, kloss.Probabilities(logits.softmax(-1)), kloss.top_k(logits, 4)):
        apart = {"teacher_transform": kloss.Transform(), **OWN}
        expected = kloss.divergence(kloss.Linear(*parts), teacher, "jsd", **apart)
        assert torch.equal(kloss.divergence(kloss.Linear(*parts, **OWN), teacher, "jsd"), expected)


def test_a_trained_teacher_gets_each_transform_once(device):
    student, teacher = layer(device), layer(device, 16)
    options = {"kind": "forward_kl", "teacher_gradient": True, "distillation_temperature": 2}
    own = kloss.divergence(
        kloss.Linear(*student, **OWN), kloss.Linear(*teacher, **OTHER), **options
    )
    options |= {"teacher_transform": kloss.Transform(**OTHER), **OWN}
    called = kloss.divergence(kloss.Linear(*student), kloss.Linear(*teacher), **options)
    gradients = [torch.autograd.grad(each, student + teacher) for each in (own, called)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("own", [{"scale": 2}, {"softcap": 3}])
@pytest.mark.parametrize("called", [{"scale": 2}, {"softcap": 3}])
def test_a_transform_in_both_places_is_refused(own, called):
    parts = layer("cpu")
    plain, head = kloss.Linear(*parts), kloss.Linear(*parts, **own)
    with pytest.raises(ValueError, match="the Linear has a scale or softcap of its own"):
        kloss.cross_entropy(head, labels_for((2, 5), 30), **called)
    for options in (called, {"teacher_transform": kloss.Transform(**called)}):
        with pytest.raises(ValueError, match="the teacher's Linear has a scale or softcap"):
            kloss.divergence(plain, head.detach(), "jsd", **options)


FAMILIES = {
    "gemma2": ({"final_logit_softcapping": 2.0}, {"softcap": 2.0}),
    "granite": ({"logits_scaling": 4.0}, {"scale": 1 / 4.0}),
    "cohere": ({"logit_scale": 0.125}, {"scale": 0.125}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_documented_keywords_give_the_models_log_probabilities(family):
    config, own = FAMILIES[family]
    model, ids = tiny(family, **config).eval(), torch.randint(VOCABULARY, (2, 7))
    head = kloss.Linear.of(model.model(ids).last_hidden_state, model.lm_head, **own)
    ours = kloss.token_terms(head[:, :-1], ids[:, 1:]).log_prob
    theirs = -F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(each.mean(), model.lm_head.weight) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_an_index_chooses_the_logits_rows_or_is_refused():
    """All sizes are equal, so that an index of the wrong dimension raises no error by itself."""
    hidden, weight = leaf(3, 3, 3), leaf(3, 3)
    head, logits = kloss.Linear(hidden, weight, **OWN), hidden @ weight.T
    masks = [torch.rand(size) < 0.6 for size in ((3,), (3, 3), (3, 3, 3))]
    items = [1, -1, None, ..., slice(None), slice(-1), slice(1, None), [2, 0], *masks]
    items += [torch.tensor(2), torch.tensor([[1], [0]])]
    columns, draw, chosen = torch.arange(3).expand(3, 3, 3), random.Random(0), 0
    for _ in range(2000):
        index = tuple(draw.choices(items, k=draw.randrange(5)))
        if sum(item is ... for item in index) > 1:
            continue
        try:
            expected = logits[index]
        except IndexError:
            continue
        try:
            rows = head[index]
        except IndexError as error:
            assert "its columns" in str(error)
            left = columns[index]
            is_whole = left.shape[-1:] == (3,) and (left == torch.arange(3)).all()
            # A mask or a list that happens to name all columns is still a choice among them.
            assert not is_whole or any(isinstance(item, (list, torch.Tensor)) for item in index)
            continue
        assert rows.shape == expected.shape and (rows.scale, rows.softcap) == (0.5, 3.0)
        assert torch.equal(rows.hidden @ weight.T, expected)
        chosen += 1
    assert chosen > 500


def test_it_compiles_whole(device):
    def loss(hidden, weight, labels):
        head = kloss.Linear(hidden, weight, **OWN)[..., :-1, :]
        return kloss.cross_entropy(head, labels[:, 1:]) * head.shape[-1]

    given = (*layer(device), labels_for((2, 5), 30, device))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*given), loss(*given))
