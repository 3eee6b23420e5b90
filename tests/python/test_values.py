"""Each function's losses and gradients, against float64 PyTorch."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, KINDS, assert_loss, assert_same_training, labels_for, leaf

TRANSFORM = {"scale": 1.5, "softcap": 8.0, "temperature": 2.0}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("width", [7, 20011])
def test_cross_entropy(device, dtype, reduction, inplace, width):
    labels = labels_for((2, 5), width, device)
    weights = torch.rand(width, device=device) + 0.5
    options = {"label_smoothing": 0.125, "reduction": reduction}
    assert_same_training(
        [leaf(2, 5, width, device=device, dtype=dtype)],
        lambda x: kloss.cross_entropy(
            x.clone(), labels, class_weights=weights, inplace=inplace, **options, **TRANSFORM
        ),
        lambda x: oracle.cross_entropy(
            oracle.transformed(x, **TRANSFORM), labels, weight=weights.double(), **options
        ),
        roundings=2 if inplace and reduction != "none" else 1,
    )


@pytest.mark.parametrize("divisor", [3, 2.5, torch.tensor(3), torch.tensor([2.5]).bfloat16()])
def test_padding_weights_mask_z_loss_and_divisor(device, divisor):
    labels = torch.tensor([0, 4, 7, 2], device=device, dtype=torch.int32)
    mask = torch.tensor([1.0, 1.0, 1.0, 0.0], device=device)
    weights = torch.tensor([0.5, 2, 1, 1], device=device)

    def theirs(x):
        x = x[:2, :5]
        rows = F.cross_entropy(x, labels[:2].long(), reduction="none") + 0.25 * x.logsumexp(-1) ** 2
        return (rows * weights[:2]).sum() / float(divisor)

    options = {"mask": mask, "row_weights": weights, "divisor": divisor, "vocab_size": 5}
    assert_same_training(
        [leaf(4, 8, device=device)],
        lambda x: kloss.cross_entropy(x, labels, ignore_index=7, z_loss=0.25, **options),
        theirs,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["same transform", "own transform", "probabilities", "linear"])
def test_divergence(device, dtype, kind, form):
    hidden, weight = leaf(3, 4, 5, device=device), leaf(301, 5, device=device, spread=0.5)
    hidden, weight = hidden.detach(), weight.detach()
    logits = F.linear(hidden, weight)
    teacher, transform, v = logits, None, oracle.transformed(logits.double(), **TRANSFORM)
    if form == "own transform":
        transform, v = kloss.Transform(temperature=4), logits.double() / 4
    elif form == "probabilities":
        teacher, transform = kloss.Probabilities(logits.softmax(-1)), kloss.Transform()
        v = teacher.values.double().log()
    elif form == "linear":
        teacher = kloss.Linear(hidden, weight)
    assert_same_training(
        [leaf(3, 4, 301, device=device, dtype=dtype)],
        lambda x: kloss.divergence(
            x,
            teacher,
            kind,
            beta=0.25 if kind == "jsd" else 0.5,
            teacher_transform=transform,
            **TRANSFORM,
        ),
        lambda x: oracle.divergence(oracle.transformed(x, **TRANSFORM), v, kind, 0.25).mean(),
    )


@pytest.mark.parametrize("beta", [1 - 1e-8, 1e-50])
def test_a_beta_that_a_float_would_round_stays_a_jsd(device, beta):
    teacher = leaf(4, 30, device=device).detach()
    assert_same_training(
        [leaf(4, 30, device=device)],
        lambda x: kloss.divergence(x, teacher, "jsd", beta=beta),
        lambda x: oracle.divergence(x, teacher.double(), "jsd", beta).mean(),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("budget", [None, 100_000])
@pytest.mark.parametrize("skip", [False, True])
def test_linear(device, dtype, reduction, budget, skip):
    labels = labels_for((3, 20), 1003, device)
    shapes = [(3, 20, 8), (1003, 8), (1003,)]
    options = {"reduction": reduction, "workspace_budget": budget, "skip_dropped_rows": skip}
    assert_same_training(
        [leaf(*shape, device=device, dtype=dtype, spread=1) for shape in shapes],
        lambda *layer: kloss.cross_entropy(kloss.Linear(*layer), labels, **options),
        lambda *layer: oracle.cross_entropy(F.linear(*layer), labels, reduction=reduction),
        roundings=1 if reduction == "none" else 2,
        parts=1 if budget is None else 8,
        summed=dtype,
    )


def test_rounded_logits_are_those_of_a_separate_layer(device):
    hidden = leaf(9, 16, device=device, dtype=torch.bfloat16)
    weight = leaf(50, 16, device=device, dtype=torch.bfloat16)
    labels = labels_for((9,), 50, device)
    exact = F.linear(hidden.double(), weight.double())
    for rounds, logits in [(False, exact), (True, exact.bfloat16().double())]:
        layer = kloss.Linear(hidden, weight, round_logits=rounds)
        assert_loss(kloss.cross_entropy(layer, labels), F.cross_entropy(logits, labels))


@pytest.mark.parametrize("linear", [False, True])
def test_a_clipped_policy_gradient_from_token_terms(device, linear):
    actions = torch.randint(33, (2, 6), device=device)
    old, advantage = -3 - torch.rand(2, 6, device=device), torch.randn(2, 6, device=device)

    def loss(log_prob, log_sum_exp, entropy):
        ratio = (log_prob - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return (-gain - 0.01 * entropy + 0.1 * log_sum_exp).mean()

    def ours(hidden, weight):
        logits = kloss.Linear(hidden, weight) if linear else F.linear(hidden, weight)
        terms = kloss.token_terms(logits, actions, temperature=2)
        assert torch.equal(terms.argmax, F.linear(hidden, weight).argmax(-1))
        return loss(terms.log_prob, terms.log_sum_exp, terms.entropy)

    def theirs(hidden, weight):
        u = F.linear(hidden, weight) / 2
        log_prob = -oracle.cross_entropy(u, actions, reduction="none")
        return loss(log_prob, u.logsumexp(-1), oracle.entropy(u))

    inputs = [leaf(2, 6, 4, device=device, spread=1), leaf(33, 4, device=device, spread=1)]
    assert_same_training(inputs, ours, theirs)


def test_a_mixed_objective_reports_each_term(device):
    x, teacher = leaf(6, 40, device=device), leaf(6, 40, device=device).detach()
    labels = labels_for((6,), 40, device)
    kept = labels >= 0
    weights = {
        "label_weight": 0.5,
        "z_loss": 0.125,
        "log_sum_exp_weight": 0.25,
        "log_prob_weight": -0.75,
        "entropy_weight": 1.5,
        "divergence_weight": 4.0,
    }

    def terms_of(u):
        label_loss = F.cross_entropy(u, labels, reduction="none")
        return {
            "cross_entropy": label_loss,
            "z_loss": u.logsumexp(-1) ** 2 * kept,
            "log_sum_exp": u.logsumexp(-1) * kept,
            "log_prob": -label_loss,
            "entropy": oracle.entropy(u) * kept,
            "divergence": oracle.divergence(u / 2, teacher.double() / 3, "reverse_kl") * kept,
        }

    def ours(logits):
        expected = terms_of(logits.double())
        result = kloss.objective(
            *(logits, labels, teacher, "reverse_kl"),
            distillation_temperature=2,
            teacher_transform=kloss.Transform(temperature=1.5),
            rows=list(expected),
            reduced=list(expected),
            argmax=True,
            **weights,
        )
        for name, values in expected.items():
            assert_loss(result.rows[name], values)
            assert_loss(result.reduced[name], values.sum() / 5)
            assert not result.reduced[name].requires_grad
        assert torch.equal(result.argmax, torch.where(kept, logits.argmax(-1), -1))
        assert result.kept_rows == 5
        return result.loss + result.rows["divergence"][0]

    def theirs(u):
        terms = terms_of(u)
        pairs = zip(weights.values(), terms.values(), strict=True)
        return sum(weight * values.sum() / 5 for weight, values in pairs) + terms["divergence"][0]

    assert_same_training([x], ours, theirs)


LAYOUTS = {
    "transposed rows": lambda x: x.transpose(0, 1),
    "transposed columns": lambda x: x.transpose(1, 2),
    "shifted": lambda x: x[:, :-1],
    "padded": lambda x: x[..., 1:-2],
    "every other column": lambda x: x[..., ::2],
    "expanded": lambda x: x[0, :1].expand(3, -1),
    "one token": lambda x: x[1, 2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    view = LAYOUTS[layout]
    x = leaf(3, 9, 41, device=device)
    shape = view(x).shape
    labels = torch.randint(shape[-1], (*shape[:-1], 2), device=device)[..., 0]
    teacher = view(torch.randn_like(x))
    assert_same_training(
        [x],
        lambda x: kloss.objective(view(x), labels, teacher, "jsd", reduction="none").loss,
        lambda x: (
            oracle.cross_entropy(view(x), labels, reduction="none")
            + oracle.divergence(view(x), teacher.double(), "jsd")
        ),
    )
    assert_same_training(
        [x, leaf(shape[-1], shape[-1], device=device, spread=0.25)],
        lambda x, w: kloss.cross_entropy(kloss.Linear(view(x), w.T), labels),
        lambda x, w: oracle.cross_entropy(view(x) @ w, labels),
    )


def test_a_weight_mapped_from_a_file_at_an_odd_address():
    weight = torch.frombuffer(bytearray(1 + 4 * 15), dtype=torch.float32, offset=1).view(5, 3)
    weight.copy_(leaf(5, 3).detach()).requires_grad_()
    labels = labels_for((4,), 5)
    assert_same_training(
        [leaf(4, 3), weight],
        lambda *layer: kloss.cross_entropy(kloss.Linear(*layer), labels),
        lambda *layer: F.cross_entropy(F.linear(*layer), labels),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("probabilities", [False, True])
def test_distillation_temperature_softens_both_models_for_the_divergence(
    device, kind, probabilities
):
    teacher, labels = leaf(4, 30, device=device).detach(), labels_for((4,), 30, device)
    transform = {"scale": 0.5, "softcap": 3.0, "temperature": 1.5}
    v = teacher.double() if probabilities else oracle.transformed(teacher.double(), **transform)

    def ours(x):
        soft = kloss.Probabilities(teacher.exp()) if probabilities else teacher
        options = transform | {"teacher_transform": kloss.Transform() if probabilities else None}
        return kloss.objective(x, labels, soft, kind, distillation_temperature=3, **options).loss

    def theirs(x):
        u = oracle.transformed(x, **transform)
        return (
            F.cross_entropy(u, labels) + oracle.divergence(u / 3, v / 3, kind)[labels >= 0].mean()
        )

    assert_same_training([leaf(4, 30, device=device)], ours, theirs)
    if kind != "cross_entropy":
        same = kloss.objective(
            teacher, None, teacher, kind, distillation_temperature=3, **transform
        )
        assert_loss(same.loss, torch.zeros((), dtype=torch.float64, device=device))


@pytest.mark.parametrize("form", ["stored", "linear", "token_loss", "compiled"])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_temperature_for_each_row(device, form, softcap):
    layer = [
        leaf(*rows, 16, device=device, dtype=torch.bfloat16, spread=0.5)
        for rows in [(2, 9), (300,)]
    ]
    labels, teacher = labels_for((2, 9), 300, device), leaf(2, 9, 300, device=device).detach()
    temperature = torch.rand(2, 9, device=device) + 0.5
    # That of a dropped row may be anything.
    options = {"softcap": softcap, "temperature": temperature.where(labels >= 0, 0)}

    def ours(hidden, weight):
        if form == "stored":
            logits = F.linear(hidden.float(), weight.float())
            return kloss.objective(logits, labels, teacher, "reverse_kl", **options).loss
        if form == "token_loss":
            return kloss.token_loss(
                kloss.Linear(hidden, weight), labels, lambda t: -t.log_prob, **options
            ).loss
        return kloss.cross_entropy(kloss.Linear(hidden, weight), labels, **options)

    def theirs(hidden, weight):
        u, v = (
            oracle.transformed(x, 1, softcap, temperature[..., None].double())
            for x in (F.linear(hidden, weight), teacher.double())
        )
        soft = oracle.divergence(u, v, "reverse_kl")[labels >= 0].mean() if form == "stored" else 0
        return oracle.cross_entropy(u, labels) + soft

    if form == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_training(layer, ours, theirs, roundings=2, summed=torch.bfloat16)


def test_a_temperature_of_one_element_on_the_cpu_is_a_number_for_one_row_too(device):
    x, labels = leaf(1, 9, device=device), labels_for((1,), 9, device)
    loss = kloss.cross_entropy(x, labels, temperature=torch.tensor([2.0]))
    assert_loss(loss, F.cross_entropy(x.double() / 2, labels))
    elsewhere = kloss._ops.request.Request(x.to("meta"), None, None, None, False, None)
    elsewhere.add_transform(1.0, None, torch.tensor([2.0]))
    assert elsewhere.options()["temperature"] == 2
