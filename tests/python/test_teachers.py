"""What a teacher may be: trained, wider, softened, or padded."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from kloss.compat import fast_llm, liger
from oracle import KINDS, assert_loss, double, labels_for, leaf
from torch.testing import assert_close


def plain_divergence(u, v, kind, beta=0.5):
    """By autograd alone, so that both models get a gradient."""
    log_q, log_p = u.log_softmax(-1), v.log_softmax(-1)
    q, p = log_q.exp(), log_p.exp()
    log_m = (beta * p + (1 - beta) * q).log()
    return {
        "cross_entropy": -p * log_q,
        "forward_kl": p * (log_p - log_q),
        "reverse_kl": q * (log_q - log_p),
        "jsd": beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m),
        "tvd": (p - q).abs() / 2,
    }[kind].sum(-1)


def assert_same_gradients(actual, expected, inputs, doubles):
    wanted = [each.float() for each in torch.autograd.grad(expected, doubles)]
    assert_close(torch.autograd.grad(actual, inputs), wanted, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["stored", "linear", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_teacher_gets_its_gradient_on_request(device, kind, form, reduction):
    shapes = [(6, 8), (21, 8), (6, 4), (20, 4)]
    inputs = [leaf(*shape, device=device, spread=0.5) for shape in shapes]
    doubles, labels = [double(each) for each in inputs], labels_for((6,), 20, device)
    weights, beta = torch.rand(6, device=device), 0.25 if kind == "jsd" else 0.5
    student, teacher = kloss.Linear(*inputs[:2]), kloss.Linear(*inputs[2:])
    if form != "linear":
        student, teacher = F.linear(*inputs[:2]), F.linear(*inputs[2:])
    if form == "probabilities":
        teacher = kloss.Probabilities(3 * (teacher * 0.5).softmax(-1))
    found = kloss.objective(
        *(student, labels, teacher, kind),
        beta=beta,
        divergence_weight=3,
        softcap=4.0,
        teacher_transform=kloss.Transform(1 if form == "probabilities" else 0.5),
        distillation_temperature=2,
        teacher_gradient=True,
        vocab_size=20,
        row_weights=weights,
        reduction=reduction,
        rows=["divergence"] * (reduction == "none"),
        inplace=form == "stored",
    )
    u = oracle.transformed(F.linear(*doubles[:2])[:, :20], softcap=4.0)
    rows = plain_divergence(u / 2, F.linear(*doubles[2:]) / 4, kind, beta) * (labels >= 0)
    losses = weights * (oracle.cross_entropy(u, labels, reduction="none") + 3 * rows)
    if reduction == "mean":
        actual, expected = found.loss, losses.sum() / (labels >= 0).sum()
    else:
        actual, expected = (found.loss + found.rows["divergence"]).sum(), (losses + rows).sum()
    assert_loss(actual, expected)
    assert_same_gradients(actual, expected, inputs, doubles)


@pytest.mark.parametrize("wrapper", ["compile", "grad", "vmap"])
def test_a_trained_teacher_under_pytorchs_machinery(device, wrapper):
    inputs = [leaf(2, 3, 9, device=device) for _ in range(2)]
    doubles = [double(each) for each in inputs]

    def loss(student, teacher, asks=True):
        return kloss.divergence(student, teacher, "jsd", reduction="sum", teacher_gradient=asks)

    wanted = torch.autograd.grad(plain_divergence(*doubles, "jsd").sum(), doubles)
    if wrapper == "grad":
        found = torch.func.grad(loss, (0, 1))(*inputs)
    elif wrapper == "vmap":
        found = torch.autograd.grad(torch.vmap(loss)(*inputs).sum(), inputs)
        with pytest.raises(ValueError, match="teacher_gradient=True"):
            torch.vmap(loss)(*inputs, asks=False)
    else:
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        found = torch.autograd.grad(compiled(*inputs), inputs)
    assert_close(found, [each.float() for each in wanted])


def test_tiny_probabilities_get_the_gradient_of_their_logits(device):
    student, logits = leaf(2, 4, device=device).detach(), leaf(2, 4, device=device)
    sure = logits + torch.tensor([60, 0, 0, 0], device=device)
    losses = [
        kloss.divergence(student, teacher, "reverse_kl", teacher_gradient=True)
        for teacher in (kloss.Probabilities(sure.softmax(-1)), sure)
    ]
    assert_close(*[torch.autograd.grad(loss, logits) for loss in losses])


def test_a_teacher_gets_no_gradient_from_what_adds_nothing(device):
    student, labels = leaf(2, 3, device=device), torch.tensor([0, 1], device=device)
    p = torch.tensor([[0.5, 0.25, 0.25], [torch.nan] * 3], device=device, requires_grad=True)
    options = {"mask": 1 - labels, "teacher_gradient": True}

    def gradient(**more):
        found = kloss.objective(student, labels, kloss.Probabilities(p), "jsd", **options, **more)
        return torch.autograd.grad(found.loss, p)[0]

    assert gradient().ne(0).any(-1).tolist() == [True, False]
    assert gradient(class_weights=torch.zeros(3, device=device)).eq(0).all()


def test_soft_labels_get_a_gradient_at_their_zeros_and_none_in_padding(device):
    logits = leaf(2, 3, device=device)
    p = torch.tensor([[0.5, 0.5, 0], [0, 0, 0]], device=device, requires_grad=True)
    options = {"reduction": "sum", "teacher_gradient": True}
    loss = kloss.divergence(logits, kloss.Probabilities(p), "cross_entropy", **options)
    expected = F.cross_entropy(logits[0], p[0] / p[0].sum())
    assert_close(*[torch.autograd.grad(each, (logits, p)) for each in (loss, expected)])


def test_a_teacher_that_requires_a_gradient_is_refused(device):
    logits, trained = leaf(3, 5, device=device), leaf(5, 5, device=device)
    layer = torch.nn.Linear(5, 5, device=device)
    for teacher in (
        trained[:3],
        kloss.Linear(logits.detach(), trained),
        kloss.Linear(logits.detach(), trained.detach(), trained[0]),
        kloss.Linear.of(logits.detach(), layer),
        kloss.Probabilities(trained[:3].exp()),
    ):
        with pytest.raises(ValueError, match=r"Detach it.*teacher_gradient=True"):
            kloss.divergence(logits, teacher, "jsd")
        with torch.no_grad():
            assert kloss.divergence(logits, teacher, "jsd") > 0
    with torch.no_grad():
        constant = kloss.Linear.of(logits, layer)
    kloss.divergence(logits, constant, "jsd").backward()
    assert layer.weight.grad is None and logits.grad.any()


def test_a_wider_teacher_needs_vocab_size(device):
    hidden, weight, wider = (leaf(rows, 8, device=device).detach() for rows in (3, 5, 7))
    logits, teacher, labels = hidden @ weight.T, hidden @ wider.T, labels_for((3,), 5, device)
    for call in (
        lambda: kloss.divergence(logits, teacher, "jsd"),
        lambda: kloss.divergence(logits, kloss.Probabilities(teacher.exp()), "jsd"),
        lambda: kloss.divergence(kloss.Linear(hidden, weight), kloss.Linear(hidden, wider), "jsd"),
        lambda: liger.liger_fused_linear_jsd(hidden, weight, hidden, wider),
        lambda: liger.LigerFusedLinearJSDLoss()(hidden, weight, hidden, wider, labels),
        lambda: liger.liger_fused_linear_kl_div(hidden, weight, teacher.softmax(-1)),
    ):
        with pytest.raises(ValueError, match="has 7 columns, and the student 5"):
            call()
    with pytest.raises(ValueError, match="same number of columns"):
        fast_llm.triton_entropy_loss_forward_backward(logits, teacher, None, target_format="logits")
    expected = kloss.divergence(logits, teacher[:, :5], "jsd")
    assert_close(kloss.divergence(logits, teacher, "jsd", vocab_size=5), expected)


@pytest.mark.parametrize("form", ["top-k", "probabilities"])
def test_a_temperature_does_not_soften_the_student_alone(device, form):
    logits = leaf(3, 9, device=device)

    def teacher_at(temperature):
        if form == "probabilities":
            return kloss.Probabilities((logits.detach() / temperature).softmax(-1))
        top = kloss.top_k(logits, 9, temperature=temperature)
        return kloss.TopK(top.ids, top.log_probs, "renormalize")

    def loss(teacher, **options):
        return kloss.divergence(logits, teacher, "forward_kl", **options)

    for temperature in (2.0, torch.full((3,), 2.0, device=device)):
        both = r"as distillation_temperature.*teacher_transform=kloss\.Transform\(\)$"
        with pytest.raises(ValueError, match=both):
            loss(teacher_at(1), temperature=temperature)
    assert loss(teacher_at(1), distillation_temperature=2.0) < 1e-6
    assert loss(teacher_at(2), temperature=2.0, teacher_transform=kloss.Transform()) < 1e-6
    inverse = kloss.Transform(temperature=1 / 3)
    assert loss(teacher_at(3), distillation_temperature=3.0, teacher_transform=inverse) < 1e-6


def test_rows_that_top_k_dropped_leave_the_mean(device):
    logits, kept = leaf(6, 32, device=device), torch.arange(6, device=device) > 2
    top = kloss.top_k(2 * logits, 8, mask=kept)
    found = kloss.objective(logits, teacher=top, kind="forward_kl")
    assert found.kept_rows == 3
    assert_close(found.loss, kloss.divergence(logits[kept], top[kept], "forward_kl"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_zero_probabilities_adds_nothing(device, kind):
    logits, p = leaf(4, 9, device=device), leaf(4, 9, device=device).detach().softmax(-1)
    p[0] = 0
    actual = kloss.divergence(logits, kloss.Probabilities(p), kind)
    expected = kloss.divergence(logits[1:], kloss.Probabilities(p[1:]), kind, divisor=4)
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(each, logits) for each in (actual, expected)])


def test_a_teachers_own_call_skips_as_the_students_does(device, monkeypatch):
    seen, run = [], kloss._core.Context.run

    def recorded(context, verb, tensors, results, options, *more):
        seen.append(options.get("skip_dropped_rows"))
        return run(context, verb, tensors, results, options, *more)

    monkeypatch.setattr(kloss._core.Context, "run", recorded)
    student, teacher = (
        kloss.Linear(leaf(4, 8, device=device), leaf(50, 8, device=device)) for _ in range(2)
    )
    kloss.divergence(student, teacher, "jsd", teacher_gradient=True).backward()
    assert len(seen) > 1 and set(seen) == {None}
