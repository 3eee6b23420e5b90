"""What each of four ranks runs for test_shards.py: DTensor, FSDP2 and DDP."""

import copy
import functools
import itertools

import families
import kloss
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exact import exact_gradients
from launch import ranks
from oracle import assert_gradient, assert_loss, double, labels_for, leaf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from wrappers import check_random_stack, whole


def spread(tensor, mesh, *placements):
    split = distribute_tensor(tensor.detach(), mesh, placements)
    return split.requires_grad_(tensor.requires_grad)


def check_loss_parallel(line):
    x, labels = leaf(6, 13, device=line.device_type), labels_for((6,), 13, line.device_type)
    for reduction in ("mean", "sum", "none"):
        ours, theirs = spread(x, line, Shard(1)), spread(x, line, Shard(1))
        actual = kloss.cross_entropy(ours, labels, reduction=reduction)
        actual.sum().backward()
        with loss_parallel():
            expected = F.cross_entropy(theirs, labels, reduction=reduction)
            expected.sum().backward()
        assert actual.placements == (Replicate(),) and ours.grad.placements == (Shard(1),)
        torch.testing.assert_close(actual.to_local(), expected.to_local())
        torch.testing.assert_close(ours.grad.to_local(), theirs.grad.to_local())


def check_reported_terms(grid):
    """All of one rank's rows are dropped, and the teacher is cut at other columns."""
    device = grid.device_type
    x, teacher = leaf(5, 14, device=device), leaf(5, 21, device=device).detach()
    labels = torch.tensor([1, 2, 11, -100, -100], device=device)
    options = {
        "rows": ["cross_entropy"],
        "reduced": ["cross_entropy", "divergence"],
        "argmax": True,
    }
    options |= {"class_weights": torch.rand(14, device=device)[:12], "vocab_size": 12}
    options |= {"label_smoothing": 0.25, "row_weights": torch.rand(5, device=device)}
    expected = kloss.objective(x, labels, teacher, "jsd", **options)
    partial = DTensor.from_local(x.detach() / 2, grid, [Partial(), Replicate()])
    for logits in (
        spread(x, grid, Shard(0), Shard(1)),
        spread(x, grid, Shard(1), Shard(1)),
        partial,
    ):
        soft = spread(teacher, grid, Replicate(), Shard(1))
        actual = kloss.objective(logits, labels, soft, "jsd", **options)
        torch.testing.assert_close(torch.utils._pytree.tree_map(whole, actual), expected)
    with torch.inference_mode():
        logits = spread(x.detach(), grid, Shard(0), Shard(1))
        actual = kloss.objective(logits, labels, teacher, "jsd", **options)
    assert_loss(whole(actual.loss), expected.loss.double())


def check_chosen_columns(grid):
    device = grid.device_type
    h, w = leaf(6, 8, device=device), leaf(13, 8, device=device, spread=0.5)
    ids = torch.randint(-1, 13, (6, 3), device=device)

    def results(hidden, weight):
        student = kloss.Linear(hidden, weight)
        teacher = kloss.top_k(student, 4, temperature=3, mask=ids[:, 0] % 3)
        scores = kloss.score(student, ids, extras=["mean_logit"])
        loss = kloss.divergence(student, teacher, "jsd") + scores.log_probs.exp().sum()
        gradients = torch.autograd.grad(loss, [hidden, weight])
        return [whole(each) for each in (loss, teacher.ids, scores.mean_logit, *gradients)]

    split = spread(h, grid, Shard(0), Replicate()), spread(w, grid, Replicate(), Shard(0))
    torch.testing.assert_close(results(*split), results(h, w))


def check_a_head_is_not_gathered(line):
    device = line.device_type
    h, w, labels = (
        leaf(4, 8, device=device),
        leaf(50, 8, device=device),
        labels_for((4,), 50, device),
    )
    hidden, weight = spread(h, line, Replicate()), spread(w, line, Shard(0))
    buffer = torch.zeros_like(weight)
    with CommDebugMode() as seen:
        kloss.cross_entropy(kloss.Linear(hidden, weight, weight_grad=buffer), labels).backward()
    assert not any("functional" in str(each) for each in seen.get_comm_counts())
    exact = [double(h), double(w)]
    answers = exact_gradients(F.cross_entropy(F.linear(*exact), labels), exact)
    assert_gradient(whole(hidden.grad), answers[0])
    assert weight.grad is None
    assert_gradient(whole(buffer), answers[1])
    for other in (h, spread(h, line, Shard(0)).repeat(20, 1).redistribute(line, [Shard(0)])):
        with pytest.raises(ValueError, match="weight_grad would not be reduced"):
            layer = kloss.Linear(other, weight, weight_grad=buffer)
            kloss.cross_entropy(layer, labels.repeat(len(other) // 4))


def check_mistakes(line, grid):
    device = line.device_type
    x, labels = spread(leaf(8, 12, device=device), line, Shard(1)), labels_for((8,), 12, device)
    with pytest.raises(ValueError, match="takes no shard"):
        kloss.cross_entropy(x, labels, shard=kloss.Shard(0), vocab_size=12)
    with pytest.raises(ValueError, match=r"labels has the leading shape \(3,\)"):
        kloss.cross_entropy(x, labels[:3])
    with pytest.raises(ValueError, match="teacher has 11 columns"):
        kloss.divergence(x, torch.zeros(8, 11, device=device), "jsd")
    with pytest.raises(ValueError, match="teacher has 13 columns"):
        kloss.divergence(x, torch.zeros(8, 13, device=device), "jsd")
    with pytest.raises(TypeError, match=r"no DTensor under torch\.func"):
        torch.func.grad(kloss.cross_entropy)(x.detach(), labels)
    with pytest.raises(ValueError, match="Put them on one mesh"):
        kloss.cross_entropy(x, spread(labels, grid, Shard(0), Replicate()))


def check_a_bad_label_raises_on_all_ranks(line, grid):
    device = line.device_type
    x, labels = leaf(8, 12, device=device), torch.randint(12, (8,), device=device)
    bad = labels.index_fill(0, torch.tensor(7, device=device), 99)
    torch.compiler.reset()
    for loss in (kloss.cross_entropy, torch.compile(kloss.cross_entropy, backend="aot_eager")):
        for logits in (spread(x, line, Shard(0)), spread(x, grid, Shard(0), Shard(1))):
            with pytest.raises(
                ValueError, match=r"labels holds 99 in row \d of the mesh's rank [23]"
            ):
                assert whole(loss(logits, bad)).isnan()
                kloss.check()
            assert_loss(whole(loss(logits, labels)), F.cross_entropy(x.double(), labels))


def check_values_for_each_row(line):
    """A rank's one temperature is that of its one row, and a sequence's weight is broadcast."""
    device, rank = line.device_type, dist.get_rank()
    x, labels = leaf(4, 3, 12, device=device), torch.randint(12, (4, 3), device=device)
    each = torch.rand(4, 1, device=device) + 0.5
    for logits, y, values in ((x, labels, each), (x[:, 0], labels[:, 0], each[:, 0])):
        expected = kloss.cross_entropy(logits, y, temperature=values, row_weights=values)
        for given in (values, values[rank, None], spread(values, line, Shard(0))):
            options = {"temperature": given, "row_weights": given}
            actual = kloss.cross_entropy(spread(logits, line, Shard(0)), y, **options)
            torch.testing.assert_close(whole(actual), expected)


class Model(nn.Module):
    """Returns its hidden states, or with labels its loss."""

    def __init__(self, tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None):
        hidden = self.embedding(tokens).tanh()
        return hidden if labels is None else self.loss(hidden, labels)

    def loss(self, hidden, labels):
        return kloss.cross_entropy(kloss.Linear.of(hidden, self.head), labels)


def assert_averaged(wrap, loss, device, groups=4, tied=False, divisor=2, **tolerance):
    """Each of `groups` of ranks has data of its own."""
    model = Model(tied).to(device)
    exact = copy.deepcopy(model).double()
    tokens, labels = torch.randint(50, (2, groups, 6), device=device)
    oracle.cross_entropy(exact.head(exact(tokens)), labels).backward()
    own = dist.get_rank() * groups // 4
    wrapped = wrap(model)
    for _ in range(2):
        (loss(wrapped, tokens[own], labels[own]) / divisor).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad.to(device)), theirs.grad.float(), **tolerance)


def check_data_parallel(line, grid):
    device = line.device_type

    def inside(model, tokens, labels):
        return model(tokens, labels)

    def outside(model, tokens, labels):
        return model.loss(model(tokens), labels)

    def fsdp(mesh, *parts, **options):
        def wrap(model):
            for part in parts:
                fully_shard(getattr(model, part), mesh=mesh, **options)
            return fully_shard(model, mesh=mesh, **options)

        return wrap

    for tied in (False, True):
        assert_averaged(nn.parallel.DistributedDataParallel, inside, device, tied=tied)
        for loss in (inside, outside):
            assert_averaged(fsdp(line, reshard_after_forward=True), loss, device, tied=tied)
    for mesh in (line, grid):
        for loss in (inside, outside):
            assert_averaged(fsdp(mesh, "head"), loss, device)
    mixed = fsdp(line, "head", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_averaged(mixed, inside, device, rtol=0.03, atol=0.002)

    if device == "cuda":
        assert_averaged(fsdp(line, "head", offload_policy=CPUOffloadPolicy()), inside, device)

    # Summed over the ranks in float16, this gradient would overflow.
    for reduce_dtype in (torch.float32, None):
        policy = MixedPrecisionPolicy(torch.float16, reduce_dtype)
        model = fsdp(line, "head", mp_policy=policy)(Model(False).to(device))
        zeros = torch.zeros(1, dtype=torch.long, device=device)
        (model(zeros, zeros) * 40000).backward()
        assert 20000 < whole(model.head.bias.grad).abs().max() <= 40000

    def gathering(model, tokens, labels):
        layer = kloss.Linear(model(tokens), model.head.weight.full_tensor())
        return kloss.cross_entropy(layer, labels)

    with pytest.raises(ValueError, match=r"comes from full_tensor\(\)"):
        assert_averaged(fsdp(line, "head"), gathering, device)

    def summing(model):
        for module in (fsdp(line, "head")(model), model.head):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        return model

    assert_averaged(summing, inside, device, divisor=8)
    with pytest.raises(ValueError, match="temporary shard"):
        assert_averaged(fsdp(line, reshard_after_forward=2), outside, device)

    def both(model):
        parallelize_module(model.head, grid["vocabulary"], ColwiseParallel())
        return fsdp(grid["data"], "head")(model)

    def by_parts(model, tokens, labels):
        layer = kloss.Linear(model(tokens), model.head.weight, model.head.bias)
        return kloss.cross_entropy(layer, labels)

    assert_averaged(both, by_parts, device, groups=2)


def check_patched_model(line):
    """Over two steps, so that a stale or unreduced parameter would show."""

    def fsdp(head_with, **options):
        def wrap(model):
            for layer in model.model.layers:
                fully_shard(layer, mesh=line, **options)
            if head_with is not None:
                fully_shard([*head_with(model), model.lm_head], mesh=line, **options)
            return fully_shard(model, mesh=line, **options)

        return wrap

    inputs = families.batch(line.device_type, rows=4)
    inputs["labels"] = inputs["input_ids"]
    own = {name: each[dist.get_rank(), None] for name, each in inputs.items()}
    ddp = nn.parallel.DistributedDataParallel
    wraps = [
        (ddp, True),
        (lambda model: ddp(model, find_unused_parameters=True), False),
        (lambda model: ddp(model, static_graph=True), False),
        (fsdp(None), True),
        (fsdp(None, reshard_after_forward=True), True),
        (fsdp(lambda model: []), False),
        (fsdp(lambda model: [model.model.norm], reshard_after_forward=True), False),
    ]
    compiled = functools.partial(torch.compile, backend="aot_eager")
    if line.device_type == "cpu":
        wraps += [(lambda model: ddp(compiled(model), find_unused_parameters=True), False)]
    for (wrap, tied), takes_labels in itertools.product(wraps, (True, False)):
        plain = families.tiny("granite", tie_word_embeddings=tied).to(line.device_type)
        patched, gathered = kloss.patch(wrap(copy.deepcopy(plain))), []
        if not isinstance(patched, ddp):
            note_addresses(patched, gathered)
        for model, given in ((plain, inputs), (patched, own)):
            # Larger steps magnify rounding, until plain float32 is 1e-5 away from float64.
            optimiser, tokens = torch.optim.SGD(model.parameters(), lr=0.1), given["input_ids"]
            for _ in range(2):
                optimiser.zero_grad()
                outputs = model(**given) if takes_labels else model(tokens)
                if model is patched and gathered:
                    assert outputs.logits.deferred.layer.weight.data_ptr() == gathered[-1]
                terms = kloss.token_terms(outputs.logits[:, :-1], tokens[:, 1:])
                (outputs.loss if takes_labels else -terms.log_prob.mean()).backward()
                optimiser.step()
        assert families.is_lazy(outputs.logits)
        with torch.no_grad():
            found = [model(own["input_ids"]).logits for model in (patched, plain)]
        torch.testing.assert_close(*found)
        for module in patched.modules():
            getattr(module, "reshard", lambda: None)()
        for ours, theirs in zip(patched.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(ours), theirs)


def note_addresses(model, found):
    """Where FSDP has gathered the head's weight, to show that it is not copied later."""
    head, forward = model.lm_head, model.lm_head.forward

    class Noting(type(forward)):
        def __call__(self, hidden):
            found.append(head.weight.data_ptr())
            return forward(hidden)

    Noting(head, None).install()


if __name__ == "__main__":
    with ranks() as device:
        line = init_device_mesh(device, (4,))
        grid = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "vocabulary"))
        check_loss_parallel(line)
        check_reported_terms(grid)
        check_chosen_columns(grid)
        check_a_head_is_not_gathered(line)
        check_mistakes(line, grid)
        check_a_bad_label_raises_on_all_ranks(line, grid)
        check_values_for_each_row(line)
        # On gloo, the FSDP of PyTorch 2.7 sums what it means to average.
        if device == "cuda" or torch.__version__ >= "2.8":
            check_data_parallel(line, grid)
            check_patched_model(line)
        for seed in range(40):
            check_random_stack(seed, device, grid, compiles=0.1)
