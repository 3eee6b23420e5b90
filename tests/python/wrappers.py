"""Random losses under random stacks of PyTorch's machinery, against float64."""

import contextlib
import functools
import random

import kloss
import oracle
import torch
import torch.nn.functional as F
from exact import exact_gradients
from oracle import assert_gradient, assert_loss, double, labels_for, leaf
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils import checkpoint


def _checkpoint(keeps=None, **options):
    def policy(context, operator, *arguments, **more):
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if keeps(str(operator)) else choices.PREFER_RECOMPUTE

    if keeps is not None:
        options["context_fn"] = functools.partial(
            checkpoint.create_selective_checkpoint_contexts, policy
        )
    return lambda function: lambda *given: checkpoint.checkpoint(function, *given, **options)


CHECKPOINTS = {
    "reentrant": _checkpoint(use_reentrant=True),
    "whole": _checkpoint(use_reentrant=False),
}
SELECTIVE = {
    "keeps GEMMs": _checkpoint(lambda name: "mm" in name, use_reentrant=False),
    "keeps kloss": _checkpoint(lambda name: "kloss" in name, use_reentrant=False),
}


class Case:
    """One loss. All of its values are exact in bfloat16, so autocast rounds none of them."""

    def __init__(self, draw, device):
        self.shape = draw.choice([(7,), (5, 3), (2, 4)])
        self.width = draw.choice([3, 17, 64])
        self.linear = draw.random() < 0.5
        self.keep = draw.random() < 0.5
        self.kind = draw.choice([None, None, "forward_kl", "reverse_kl", "jsd"])
        self.entropy = draw.random() < 0.3
        self.class_weights = None
        if draw.random() < 0.3:
            self.class_weights = torch.rand(self.width, device=device) + 0.5
        self.options = {"reduction": draw.choice(["mean", "mean", "sum", "none"])}
        self.options["temperature"] = draw.choice([1.0, 2.0])
        if not self.linear:
            self.options["inplace"] = draw.random() < 0.7
        self.trained = [
            (leaf(*rows, 8, device=device, spread=0.2).detach() * 4).round().div(4).requires_grad_()
            for rows in (self.shape, (self.width,))
        ]
        self.labels = labels_for(self.shape, self.width, device)
        self.teacher = leaf(*self.shape, self.width, device=device).detach()

    def ours(self, hidden, weight, labels, teacher):
        logits = (
            kloss.Linear(hidden, weight, keep=self.keep)
            if self.linear
            else F.linear(hidden, weight)
        )
        result = kloss.objective(
            *(logits, labels, teacher if self.kind else None, self.kind),
            class_weights=self.class_weights,
            rows=["entropy"] if self.entropy else [],
            **self.options,
        )
        return result.loss.sum() + (result.rows["entropy"].sum() if self.entropy else 0)

    def theirs(self, hidden, weight):
        temperature, kept = self.options["temperature"], self.labels >= 0
        u = F.linear(hidden, weight) / temperature
        reduction = "mean" if self.options["reduction"] == "mean" else "sum"
        weights = None if self.class_weights is None else self.class_weights.double()
        loss = oracle.cross_entropy(u, self.labels, weight=weights, reduction=reduction)
        if self.kind:
            rows = oracle.divergence(u, self.teacher.double() / temperature, self.kind)
            loss = loss + getattr(rows[kept], reduction)()
        return loss + (oracle.entropy(u)[kept].sum() if self.entropy else 0)


def _distribute(draw, mesh, case):
    """Each dimension of the mesh splits the rows, the head, both or neither."""
    splits = [draw.choice(["rows", "head", "both", "neither"]) for _ in range(mesh.ndim)]
    if not case.linear:  # PyTorch's own layer takes few layouts
        splits = draw.choice([("rows", "head"), ("head", "rows"), ("neither", "head")])
    dims = [draw.randrange(len(case.shape)) if case.linear else 0 for _ in splits]
    if not case.linear and len(case.shape) > 1 and case.shape[0] % 2:
        splits = ("head", "neither")
    rows = [
        Shard(d) if s in ("rows", "both") else Replicate()
        for s, d in zip(splits, dims, strict=True)
    ]
    head = [Shard(0) if each in ("head", "both") else Replicate() for each in splits]
    given = [
        distribute_tensor(tensor.detach(), mesh, placements).requires_grad_()
        for tensor, placements in zip(case.trained, (rows, head), strict=True)
    ]
    for tensor in (case.labels, case.teacher):
        split = distribute_tensor(tensor, mesh, rows)
        given.append(draw.choice([tensor, split, split.to_local()]))
    return given, f"{rows} {head}"


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_random_stack(seed, device, mesh=None, compiles=0.15):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    case = Case(draw, device)
    given, layout = [*case.trained, case.labels, case.teacher], ""
    if mesh is not None:
        given, layout = _distribute(draw, mesh, case)
    casts, offloads, retains = (draw.random() < 0.3 for _ in range(3))
    compiled = draw.random() < compiles
    kind = draw.choice([None, None, *CHECKPOINTS, *SELECTIVE])
    # PyTorch's selective checkpoints take no hooks and one backward; so does what it compiles.
    offloads &= kind not in SELECTIVE
    retains &= kind not in SELECTIVE and not compiled

    def loss(*tensors):
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            return case.ours(*tensors)

    stack = [] if kind is None else [(CHECKPOINTS | SELECTIVE)[kind]]
    if compiled:
        torch.compiler.reset()
        # The compiler does not run under a selective checkpoint, nor take in a reentrant one.
        inside = kind == "reentrant" or (kind == "whole" and draw.random() < 0.5)
        compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
        stack.insert(0 if inside else 1, compile_whole)
    for wrap in stack:
        loss = wrap(loss)
    try:
        with torch.autograd.graph.save_on_cpu() if offloads else contextlib.nullcontext():
            actual = loss(*given)
        if retains:
            (5 * actual).backward(retain_graph=True)
            given[0].grad = given[1].grad = None
        (3 * actual).backward()

        doubles = [double(each) for each in case.trained]
        expected = case.theirs(*doubles)
        assert_loss(whole(actual), expected)
        for tensor, answer in zip(given, exact_gradients(3 * expected, doubles), strict=False):
            # PyTorch's layer rounds each rank's gradients to the type of its operands.
            rounded = casts and not case.linear
            gradient = whole(tensor.grad).bfloat16() if rounded else whole(tensor.grad)
            summed = torch.bfloat16 if casts else None
            assert_gradient(gradient, answer, 2, summed, parts=2 if rounded and mesh else 1)
    except Exception as error:
        flags = {"casts": casts, "offloads": offloads, "retains": retains, "compiled": compiled}
        raise AssertionError(f"seed {seed}: {kind} {flags} {layout} {case.options}") from error
