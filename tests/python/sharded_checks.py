"""What each rank runs for test_shards.py: python sharded_checks.py BACKEND FILE RANK SIZE."""

import copy
import datetime
import gc
import itertools
import pickle
import weakref

import kloss
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exact import exact_gradients
from kloss.compat import fast_llm, liger, megatron, transformer_engine
from launch import ranks
from oracle import KINDS, assert_gradient, assert_loss, double, labels_for, leaf


def own(cuts):
    return slice(cuts[dist.get_rank()], cuts[dist.get_rank() + 1])


def splits(width):
    """Uneven ones with an empty shard, in which the last rank's columns stay the same."""
    if dist.get_world_size() == 2:
        return [[0, 7, width], [0, width, width]]
    return [[0, 7, width, width], [0, 30, width, width]]


def check_stored(device):
    x, teacher = leaf(6, 50, device=device), leaf(6, 50, device=device).detach()
    labels = labels_for((6,), 45, device)
    for columns in map(own, splits(50)):
        shard = kloss.Shard(columns.start)
        for kind, inplace in zip(KINDS, itertools.cycle([False, True])):
            exact, part = double(x), x[:, columns].detach().requires_grad_()
            soft = oracle.divergence(exact[:, :45], teacher[:, :45].double(), kind)[labels >= 0]
            expected = F.cross_entropy(exact[:, :45], labels, label_smoothing=0.25) + soft.mean()
            options = {
                "shard": shard,
                "vocab_size": 45,
                "inplace": inplace,
                "label_smoothing": 0.25,
            }
            loss = kloss.objective(part.clone(), labels, teacher[:, columns], kind, **options).loss
            assert_loss(loss, expected)
            (3 * loss).backward()
            assert_gradient(part.grad, exact_gradients(3 * expected, [exact])[0][:, columns])


def check_chosen_columns(device):
    x, teacher = leaf(6, 50, device=device), leaf(6, 50, device=device).detach()
    top = kloss.top_k(teacher[:, :45], 9)
    exact = double(x)
    expected = oracle.top_k_divergence(exact[:, :45], top, "forward_kl").mean()
    expected.backward()
    for columns in map(own, splits(50)):
        options = {"shard": kloss.Shard(columns.start, check_calls=True), "vocab_size": 45}
        found = kloss.top_k(teacher[:, columns], 9, **options)
        assert torch.equal(found.ids, top.ids)
        part = x[:, columns].detach().requires_grad_()
        loss = kloss.divergence(part, found, "forward_kl", **options)
        loss.backward()
        assert_loss(loss, expected)
        torch.testing.assert_close(part.grad, exact.grad[:, columns].float(), rtol=1e-4, atol=1e-7)


def check_ligers_shards(device):
    size, rank, group = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    hidden, weight = leaf(6, 8, device=device), leaf(5 * size, 8, device=device, spread=0.5)
    labels, part = labels_for((6,), 5 * size, device), weight.chunk(size)[rank]
    x = F.linear(hidden, weight)
    nll = F.cross_entropy(x, labels, reduction="none")
    found = liger.liger_fused_linear_scaled_cross_entropy_tp(hidden, part, labels, group)
    gradients = [
        torch.autograd.grad(each.sum(), hidden, retain_graph=True) for each in (found, nll)
    ]
    torch.testing.assert_close((found, gradients[0]), (nll, gradients[1]))

    own = x.detach().chunk(size, -1)[rank].requires_grad_()
    found = liger.LigerVocabParallelCrossEntropy(label_smoothing=0.25)(own, labels, group)
    torch.testing.assert_close(
        found, F.cross_entropy(x, labels, reduction="none", label_smoothing=0.25)
    )
    found = liger.LigerMegatronCrossEntropy(label_smoothing=0.2)(own, labels, group)
    smoothed = (x.logsumexp(-1) - own.mean(-1)) * (labels >= 0)
    torch.testing.assert_close(found, 0.75 * nll + 0.25 * smoothed)
    target = 0.75 * F.one_hot(labels.clamp(min=0), 5 * size) + 0.25 / 5
    gradient = ((x.softmax(-1) - target) * (labels >= 0)[:, None]).chunk(size, -1)[rank]
    torch.testing.assert_close(torch.autograd.grad(found.sum(), own)[0], gradient)


def check_linear(device):
    hidden, weight = leaf(40, 8, device=device, spread=1), leaf(50, 8, device=device, spread=1)
    labels, columns = labels_for((40,), 50, device), own(splits(50)[0])
    exact = [double(hidden), double(weight)]
    expected = F.cross_entropy(F.linear(*exact), labels, reduction="sum")
    answers = exact_gradients(expected, exact)
    for partial, reduction, compiled in [(0, "sum", 0), (1, "none", 0), (0, "sum", 1)]:
        shard = kloss.Shard(columns.start, dist.group.WORLD, partial_hidden=bool(partial))
        part = weight[columns].detach().requires_grad_()

        def total(hidden, part, shard=shard, reduction=reduction):
            options = {"shard": shard, "vocab_size": 50, "workspace_budget": 28_000}
            layer = kloss.Linear(hidden, part)
            return kloss.cross_entropy(layer, labels, reduction=reduction, **options).sum()

        step = torch.compile(total, fullgraph=True, backend="aot_eager") if compiled else total
        loss = step(hidden, part)
        assert_loss(loss, expected)
        d_hidden, d_part = torch.autograd.grad(loss, [hidden, part])
        if partial:
            dist.all_reduce(d_hidden)
        assert_gradient(d_hidden, answers[0])
        assert_gradient(d_part, answers[1][columns])


def check_sixteen_bit_linear(device):
    hidden, weight = (
        leaf(rows, 16, device=device, dtype=torch.bfloat16, spread=1) for rows in (40, 500)
    )
    labels, columns = labels_for((40,), 500, device), own(splits(500)[0])
    exact = [double(hidden), double(weight)]
    expected = F.cross_entropy(F.linear(*exact), labels, reduction="sum")
    answers = exact_gradients(expected, exact)
    for reduction, keep in [("sum", False), ("none", False), ("none", True)]:
        part = weight[columns].detach().requires_grad_()
        options = {"shard": kloss.Shard(columns.start), "vocab_size": 500, "reduction": reduction}
        loss = kloss.cross_entropy(kloss.Linear(hidden, part, keep=keep), labels, **options).sum()
        assert_loss(loss, expected)
        d_hidden, d_part = torch.autograd.grad(loss, [hidden, part])
        assert_gradient(d_hidden, answers[0], summed=torch.bfloat16)
        assert_gradient(d_part, answers[1][columns], summed=torch.bfloat16)


def check_token_loss(device):
    hidden, weight = leaf(90, 8, device=device, spread=1), leaf(2000, 8, device=device, spread=0.5)
    labels, columns = labels_for((90,), 2000, device), own(splits(2000)[0])
    exact = [double(hidden), double(weight)]
    rows = F.cross_entropy(F.linear(*exact), labels, reduction="none")[labels >= 0]
    expected = rows.square().mean()
    part = weight[columns].detach().requires_grad_()
    options = {"shard": kloss.Shard(columns.start), "vocab_size": 2000, "workspace_budget": 300_000}
    layer = kloss.Linear(hidden, part)
    loss = kloss.token_loss(layer, labels, lambda terms: terms.log_prob.square(), **options).loss
    assert_loss(loss, expected)
    d_hidden, d_part = torch.autograd.grad(loss, [hidden, part])
    answers = exact_gradients(expected, exact)
    assert_gradient(d_hidden, answers[0])
    assert_gradient(d_part, answers[1][columns])


def check_mistakes(device):
    x, labels = leaf(2, 4, device=device), labels_for((2,), 4, device)
    rank, size = dist.get_rank(), 4 * dist.get_world_size()
    with pytest.raises(ValueError, match="both hold column 0"):
        kloss.cross_entropy(x, labels, shard=kloss.Shard(0), vocab_size=4)
    shard = kloss.Shard(4 * rank, check_calls=True)
    with pytest.raises(ValueError, match="needs vocab_size"):
        kloss.cross_entropy(x, labels, shard=shard)
    with pytest.raises(ValueError, match=r"label_smoothing is 2.*on rank 1"):
        kloss.cross_entropy(x, labels, shard=shard, vocab_size=size, label_smoothing=2 * rank)
    with pytest.raises(ValueError, match=r"labels has the leading shape \(1,\).*on rank 1"):
        kloss.cross_entropy(x, labels[: 2 - (rank == 1)], shard=shard, vocab_size=size)
    with pytest.raises(ValueError, match="on a Shard, Probabilities get no gradient"):
        teacher = kloss.Probabilities(x.exp())
        kloss.divergence(x, teacher, "jsd", shard=shard, vocab_size=size, teacher_gradient=True)
    with pytest.raises(ValueError, match="holds 99 in row 0"):
        kloss.cross_entropy(x, labels * 0 + 99 * (rank == 1), shard=shard, vocab_size=size)
        kloss.check()


def check_disagreements(device):
    """By default, rank 1 alone has other arguments. All raise, and all go on."""
    hidden, weight = leaf(2048, 8, device=device), leaf(500, 8, device=device)
    labels, strays = labels_for((2048,), 500, device), dist.get_rank() == 1
    usual = {"logits": kloss.Linear(hidden, weight), "labels": labels, "mask": labels * 0 + 1}
    usual |= {
        "shard": kloss.Shard(500 * dist.get_rank()),
        "vocab_size": 500 * dist.get_world_size(),
    }
    expected = kloss.cross_entropy(**usual)
    changes = [
        ("labels or masks", {"labels": labels.roll(1)}),
        ("labels or masks", {"mask": labels % 2}),
        ("options", {"temperature": 2.0}),
    ]
    # These change the size of a collective, which NCCL cannot tell.
    if device == "cpu":
        changes += [
            ("options", {"label_smoothing": 0.1}),
            ("budgets", {"workspace_budget": 1_500_000}),
        ]
    for text, change in changes:
        with pytest.raises(ValueError, match=f"the ranks disagree.*{text}"):
            assert kloss.cross_entropy(**(usual | change if strays else usual)).isnan()
            kloss.check()
        assert kloss.cross_entropy(**usual) == expected
    # Budgets that give the same blocks may differ, and a new one needs no new context.
    pools = set(kloss._runtime.process.process.pools)
    for budget in range(1 << 24, 1 << 26, 1 << 24):
        assert kloss.cross_entropy(**usual, workspace_budget=budget if strays else None) == expected
    assert set(kloss._runtime.process.process.pools) == pools
    # Ranks whose first budgets differed may all ask for one of them.
    usual["shard"] = kloss.Shard(500 * dist.get_rank())
    for budget in (1_500_000 if strays else 3_000_000, 3_000_000, 1_500_000):
        assert_loss(kloss.cross_entropy(**usual, workspace_budget=budget), expected.double())


def check_a_destroyed_group_is_freed():
    group = dist.new_group()
    shard, reference = kloss.Shard(4 * dist.get_rank(), group), weakref.ref(group)
    kloss.cross_entropy(leaf(2, 4).detach(), labels_for((2,), 4), shard=shard, vocab_size=4)
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert reference() is None


def check_strays(device):
    """With check_calls, rank 1 alone does something else. All raise, and all go on."""
    x, labels = leaf(2, 4, device=device), labels_for((2,), 4, device)
    shard, strays = kloss.Shard(4 * dist.get_rank(), check_calls=True), dist.get_rank() == 1
    usual = {"logits": x, "labels": labels, "shard": shard, "vocab_size": 4 * dist.get_world_size()}
    expected = kloss.cross_entropy(**usual)
    kloss.cross_entropy(**usual, workspace_budget=1 << 21)
    changes = {
        "labels holds": {"labels": (labels + 1).clamp(min=0) % 4},
        "vocab_size": {"vocab_size": 5},
        "width": {"logits": x[:, :3]},
        "a context is being made": {"shard": kloss.Shard(4, check_calls=True)},
        "budget is 2097152": {"workspace_budget": 1 << 21},
        "logits is a list": {"logits": []},
        "softcap is 1e": {"softcap": 1e39},
    }
    for text, change in changes.items():
        with pytest.raises(ValueError, match=text):
            kloss.cross_entropy(**(usual | change if strays else usual))
        assert kloss.cross_entropy(**usual) == expected
    with pytest.raises(ValueError, match="backward, but on rank 1 the call is forward"):
        kloss.cross_entropy(**usual) if strays else expected.backward()
    kloss.cross_entropy(**usual).backward()


def check_a_rank_that_never_comes():
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    shard = kloss.Shard(4 * dist.get_rank(), group, check_calls=True)
    dist.barrier()
    loss = kloss.cross_entropy(leaf(2, 4), labels_for((2,), 4), shard=shard, vocab_size=8)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="may have skipped a backward"):
            loss.backward()
    dist.barrier()


def check_drop_ins(device):
    group, size = dist.group.WORLD, 8 * dist.get_world_size()
    x, labels = leaf(2, 3, size, device=device), torch.randint(size, (2, 3), device=device)
    exact = double(x)
    expected = oracle.cross_entropy(exact, labels, reduction="none")
    (answer,) = exact_gradients(expected.mean(), [exact])
    part = x.detach().chunk(group.size(), -1)[group.rank()].contiguous()
    assert_loss(transformer_engine.parallel_cross_entropy(part, labels, 0, False, group), expected)
    assert_loss(megatron.vocab_parallel_cross_entropy(part, labels, tp_group=group), expected)
    loss, _, gradient = fast_llm.triton_entropy_loss_forward_backward(
        part, labels, None, None, 1.0, group
    )
    assert_loss(loss, expected.mean())
    assert_gradient(gradient, answer[..., 8 * group.rank() : 8 * group.rank() + 8])


def check_copies(device):
    x, labels = leaf(2, 4, device=device), labels_for((2,), 4, device)
    size = 4 * dist.get_world_size()
    for group in (None, dist.new_group()):
        shard = kloss.Shard(4 * dist.get_rank(), group, check_calls=True)
        expected = kloss.cross_entropy(x, labels, shard=shard, vocab_size=size)
        stored = pickle.dumps(shard)
        # One rank alone may use a copy.
        for other in (copy.deepcopy(shard) if dist.get_rank() else shard, pickle.loads(stored)):
            assert other.group is shard.group and other.check_calls
            assert kloss.cross_entropy(x, labels, shard=other, vocab_size=size) == expected
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="is not found again"):
        pickle.loads(stored)


def check_graph():
    x, labels = leaf(4, 8, device="cuda"), labels_for((4,), 16, "cuda")
    options = {"shard": kloss.Shard(8 * dist.get_rank()), "vocab_size": 16}
    expected = kloss.cross_entropy(x, labels, **options).detach()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = kloss.cross_entropy(x, labels, **options)
    graph.replay()
    assert loss == expected


if __name__ == "__main__":
    with ranks() as device:
        for check in (
            check_stored,
            check_chosen_columns,
            check_linear,
            check_sixteen_bit_linear,
            check_token_loss,
            check_mistakes,
            check_disagreements,
            check_strays,
            check_drop_ins,
            check_ligers_shards,
            check_copies,
        ):
            check(device)
        if device == "cuda":
            check_graph()
        elif dist.get_world_size() == 2:
            check_a_destroyed_group_is_freed()
            check_a_rank_that_never_comes()
