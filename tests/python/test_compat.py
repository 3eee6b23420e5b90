"""Each drop-in follows its peer's conventions, as docs/migration.md lists them."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import Exact, exact_gradients
from kloss.compat import fast_llm, liger, megatron, transformer_engine
from kloss.compat.liger import chunked_loss
from oracle import assert_gradient, assert_loss, assert_same_training, double, labels_for, leaf


def with_z(u, labels, weight, **options):
    rows = oracle.cross_entropy(u, labels, reduction="none", **options)
    return rows + weight * u.logsumexp(-1) ** 2 * (labels >= 0)


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("overwrites", [False, True])
def test_transformer_engine(device, reduces, overwrites):
    labels = labels_for((2, 4), 30, device)

    def ours(x):
        loss, log_sum_exp = transformer_engine.parallel_cross_entropy(
            *(x.clone(), labels, 0.25, reduces),
            z_loss_weight=0.125,
            return_log_sum_exp=True,
            overwrite_input=overwrites,
        )
        assert_loss(log_sum_exp, x.double().logsumexp(-1) * (labels >= 0))
        assert not log_sum_exp.requires_grad
        return loss

    def theirs(x):
        rows = with_z(x, labels, 0.125, label_smoothing=0.25)
        return rows[labels >= 0].mean() if reduces else rows

    assert_same_training([leaf(2, 4, 30, device=device)], ours, theirs)


def test_megatron_smooths_over_the_other_classes(device, without_megatron):
    labels = torch.randint(5, (3, 2), device=device)
    target = torch.full((3, 2, 5), 0.25 / 4, device=device).scatter(-1, labels[..., None], 0.75)
    assert_same_training(
        [leaf(3, 2, 5, device=device)],
        lambda x: megatron.vocab_parallel_cross_entropy(x, labels, 0.25),
        lambda x: -(target * x.log_softmax(-1)).sum(-1),
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("fused", [False, True])
def test_liger_cross_entropy(device, reduction, fused):
    labels = labels_for((20,), 3, device)
    kept = labels >= 0
    flags = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
    options = {"lse_square_scale": 0.125, "softcap": 4.0, "reduction": reduction, **flags}

    def reduce(rows):
        return rows[kept].mean() if reduction == "mean" else rows * kept

    def ours(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias)
        if fused:
            output = liger.LigerFusedLinearCrossEntropyLoss(**options)(weight, hidden, labels, bias)
        else:
            output = liger.LigerCrossEntropyLoss(**options)(logits.clone(), labels)
        u = oracle.transformed(logits.double(), softcap=4)
        assert_loss(output.z_loss, reduce(0.125 * u.logsumexp(-1) ** 2))
        assert_loss(output.token_accuracy, reduce((u.argmax(-1) == labels).double()))
        assert torch.equal(output.predicted_tokens, torch.where(kept, u.argmax(-1), -1))
        return output.loss

    assert_same_training(
        [leaf(*shape, device=device, spread=1) for shape in [(20, 4), (3, 4), (3,)]],
        ours,
        lambda *layer: reduce(
            with_z(oracle.transformed(F.linear(*layer), softcap=4), labels, 0.125)
        ),
    )


def test_liger_returns_the_logits_type_and_reads_changed_options(device):
    x, labels = leaf(4, 9, device=device, dtype=torch.bfloat16), labels_for((4,), 9, device)
    module = liger.LigerCrossEntropyLoss()
    module.reduction = "none"
    loss = module(x.T.contiguous().T, labels)
    assert (loss.dtype, loss.shape) == (torch.bfloat16, (4,))


def test_liger_takes_chunks_of_one_tensor(device):
    labels = labels_for((6,), 9, device)

    def in_chunks(loss):
        return lambda x: sum(map(loss, x.clone().chunk(2), labels.chunk(2)))

    assert_same_training(
        [leaf(6, 9, device=device)],
        in_chunks(liger.LigerCrossEntropyLoss()),
        in_chunks(F.cross_entropy),
    )


def test_liger_token_scaling(device):
    labels = labels_for((6,), 9, device)

    def theirs(hidden, weight):
        rows = F.cross_entropy(F.linear(hidden, weight), labels, reduction="none")
        return (rows * (-rows).exp().detach())[labels >= 0].mean()

    assert_same_training(
        [leaf(6, 4, device=device, spread=1), leaf(9, 4, device=device, spread=1)],
        lambda *layer: liger.liger_fused_linear_cross_entropy(
            *layer, labels, use_token_scaling=True, accum_dtype=torch.float32
        ),
        theirs,
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_liger_jsd(device, chunked):
    labels = labels_for((6,), 9, device)
    teacher = [leaf(6, 3, device=device, spread=1), leaf(9, 3, device=device, spread=1)]

    def ours(*student):
        if not chunked:
            return liger.LigerFusedLinearJSD(0.25, temperature=2)(*student, *teacher, labels)
        module = liger.LigerFusedLinearJSDLoss(
            0.5, 2, 0.25, temperature=2, return_soft_hard_loss=True
        )
        loss, soft, hard = module(*student, *teacher, labels)
        assert_loss(loss, 0.5 * hard.double() + 2 * soft.double())
        arguments = (*student, *teacher, labels, None, None, 0.5, 2, 0.25, -100, 2)
        assert chunked_loss.liger_fused_linear_jsd(*arguments) == loss
        return loss

    def theirs(*student):
        u, v = F.linear(*student), F.linear(*teacher).double()
        soft = oracle.divergence(u / 2, v / 2, "jsd", 0.25)[labels >= 0].mean()
        return 0.5 * F.cross_entropy(u, labels) + 2 * soft if chunked else soft

    inputs = [leaf(6, 4, device=device, spread=1), leaf(9, 4, device=device, spread=1)]
    assert_same_training(inputs, ours, theirs)


def test_fast_llm_labels(device):
    x, labels = leaf(2, 2, 9, device=device), torch.tensor([[1, -1], [-100, 8]], device=device)
    exact = double(x)
    expected = oracle.cross_entropy(2 * exact, labels.where(labels >= 0, -100), reduction="sum") / 4
    (answer,) = exact_gradients(3 * expected, [exact])
    former = torch.ones_like(x)
    loss, z_loss, gradient = fast_llm.triton_entropy_loss_forward_backward(
        x, labels, None, former, grad_output=3.0, logits_scale_factor=2.0
    )
    assert_loss(loss, expected)
    assert z_loss is None
    assert gradient is former
    assert_gradient(gradient, Exact(answer.value + 1, answer.magnitude))
    assert fast_llm.triton_entropy_loss_forward_backward(x, labels, None)[2] is None


@pytest.mark.parametrize("kind", oracle.KINDS[:3])
@pytest.mark.parametrize("form", ["logits", "probabilities"])
def test_fast_llm_teacher_and_z_loss(device, kind, form):
    x, teacher = leaf(4, 9, device=device), leaf(4, 9, device=device).detach()
    mask = torch.tensor([True, False, True, True], device=device)
    exact = double(x)
    expected = oracle.divergence(2 * exact, teacher.double() / 2, kind)[mask].sum() / 7
    expected_z = ((2 * exact).logsumexp(-1) ** 2)[mask].sum() / 7
    target = teacher if form == "logits" else (teacher / 2).softmax(-1)
    loss, z_loss, gradient = fast_llm.triton_entropy_loss_forward_backward(
        x, target, mask, None, 3.0, None, 2.0, 4.0, form, kind, z=(0.5,), divisor=7
    )
    assert_loss(loss, expected)
    assert_loss(z_loss, expected_z)
    assert_gradient(gradient, *exact_gradients(3 * expected + 0.5 * expected_z, [exact]))
    z_loss, gradient = fast_llm.triton_z_loss_forward_backward(
        x, mask, None, 0.5, None, 2.0, divisor=7
    )
    assert_loss(z_loss, expected_z)
    assert_gradient(gradient, *exact_gradients(0.5 * expected_z, [exact]))


def test_liger_takes_its_later_arguments(device):
    x, labels = leaf(6, 30, device=device, dtype=torch.bfloat16), labels_for((6,), 30, device)
    module = liger.LigerCrossEntropyLoss(reduction="none", loss_dtype=torch.float32, in_place=True)
    assert_loss(module(x.clone(), labels), F.cross_entropy(x.double(), labels, reduction="none"))
    assert "in_place=True" in repr(module)
    with pytest.raises(ValueError, match=r"loss_dtype is torch\.float16"):
        liger.liger_cross_entropy(x, labels, loss_dtype=torch.float16)
    weight = leaf(30, 30, device=device, dtype=torch.bfloat16)
    fused = liger.liger_fused_linear_cross_entropy
    assert fused(x, weight, labels, chunk_mem_const=4) == fused(x, weight, labels)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("shape", [None, (3,), (6, 3)])
def test_liger_scaled_cross_entropy(device, entropy, shape):
    inputs = [leaf(6, 8, device=device), leaf(30, 8, device=device, spread=0.5)]
    labels = labels_for((6,), 30, device)
    ids = None if shape is None else torch.randint(30, shape, device=device)
    apply = liger.LigerFusedLinearScaledCrossEntropyFunction.apply
    found = apply(*inputs, labels, 2.0, -100, 1, entropy, ids)
    log_q = (F.linear(*inputs) / 2).log_softmax(-1) * (labels >= 0)[:, None]
    expected = [F.nll_loss(log_q, labels, reduction="none")]
    expected += [-(log_q.exp() * log_q).sum(-1)] * entropy
    expected += [] if ids is None else [log_q.gather(-1, ids.expand(6, 3))]
    assert_same_terms(found if len(expected) > 1 else [found], expected, inputs)


@pytest.mark.parametrize("accum_dtype", [None, torch.bfloat16, torch.float32])
def test_liger_scaled_cross_entropy_sums_in_accum_dtype(device, monkeypatch, accum_dtype):
    sums, run = [], kloss._ops.operators.run_backward

    def noted(tensors, results, *more, **named):
        sums.append(results["gradient.weight"].dtype)
        run(tensors, results, *more, **named)

    monkeypatch.setattr(kloss._ops.operators, "run_backward", noted)
    hidden, weight = (leaf(rows, 8, device=device, dtype=torch.bfloat16) for rows in (6, 30))
    arguments = (hidden, weight, labels_for((6,), 30, device))
    # So many take a second call.
    ids = torch.randint(30, (kloss._core.MOST_IDS + 1,), device=device)
    losses, log_probs = liger.LigerFusedLinearScaledCrossEntropyFunction.apply(
        *arguments, selected_token_ids=ids, accum_dtype=accum_dtype
    )
    parallel = liger.liger_fused_linear_scaled_cross_entropy_tp(
        *arguments, None, accum_dtype=accum_dtype
    )
    (losses.sum() + log_probs.sum() + parallel.sum()).backward()
    assert sums == [accum_dtype or torch.bfloat16] * 3
    assert weight.grad.dtype == torch.bfloat16


def assert_same_terms(actual, expected, inputs):
    results = [
        (list(terms), torch.autograd.grad(sum(each.square().sum() for each in terms), inputs))
        for terms in (actual, expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum"])
@pytest.mark.parametrize("eps", [1e-10, 0.01])
def test_liger_fused_kl_does_not_normalise_its_target(device, reduction, eps):
    inputs = [leaf(6, 8, device=device), leaf(30, 8, device=device, spread=0.5)]
    labels, target = labels_for((6,), 30, device), torch.rand(6, 30, device=device) ** 3 / 6
    target[0], target[2, 5:] = 0, 0
    log_q = (F.linear(*inputs) / 2).log_softmax(-1)
    total = (target * (target.clamp(min=eps).log() - log_q))[labels >= 0].sum()
    target = torch.where(labels[:, None] < 0, torch.nan, target)
    module = liger.LigerFusedLinearKLDivLoss(reduction, temperature=2, eps=eps)
    divisor = {"batchmean": 5, "mean": 150, "sum": 1}[reduction]
    assert_same_terms([module(*inputs, target, labels)], [total / divisor], inputs)


def test_liger_cross_entropy_with_total_variation(device):
    x, teacher = leaf(6, 30, device=device), leaf(6, 30, device=device).detach()
    labels = labels_for((6,), 30, device)
    tvd = (x.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2 * (labels >= 0)
    expected = [F.cross_entropy(x, labels, reduction="none"), tvd]
    assert_same_terms(liger.LigerFusedCETVDLoss()(x, teacher, labels), expected, [x])


def test_liger_losses_on_stored_values_are_elementwise(device, monkeypatch):
    monkeypatch.setattr(liger._elementwise, "_ELEMENTS", 60)
    log_q = (leaf(6, 30, device=device).detach() / 2 - 4).requires_grad_()
    log_p, labels = torch.randn(6, 30, device=device) - 4, labels_for((6,), 30, device)
    kept, p = (labels >= 0)[:, None], log_p.exp()
    for beta in (0, 0.25, 1):
        log_m = (beta * p + (1 - beta) * log_q.exp()).log()
        to_p, to_q = (1, 0) if beta == 0 else (0, 1) if beta == 1 else (beta, 1 - beta)
        jsd = to_p * p * (log_p - log_m) + to_q * log_q.exp() * (log_q - log_m)
        found = liger.LigerJSD(beta)(log_q, log_p, labels)
        assert_same_terms([found], [(jsd * kept).sum() / 5], [log_q])
    for reduction, divisor in [("batchmean", 6), ("mean", 180), ("sum", 1), ("none", None)]:
        for log_target in (False, True):
            kl = p * (log_p - log_q)
            module = liger.LigerKLDIVLoss(reduction=reduction, log_target=log_target)
            found = module(log_q, log_p if log_target else p)
            assert_same_terms([found], [kl.sum() / divisor if divisor else kl], [log_q])
        tvd = (log_q.exp() - p).abs() / 2 * kept
        found = liger.LigerTVDLoss(reduction)(log_q.exp(), p, labels)
        divisor = divisor if divisor in (1, None) else divisor * 5 / 6
        assert_same_terms([found], [tvd.sum() / divisor if divisor else tvd], [log_q])
