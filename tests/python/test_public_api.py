"""The public names are complete and documented, and the adapters need no others."""

import ast
import inspect
import pickle
import pickletools
import re
from pathlib import Path

import kloss
import pytest
import torch
import torch.nn.functional as F
from kloss.compat import liger
from oracle import assert_loss, labels_for, leaf
from test_released import StoredModel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

PACKAGE = Path(kloss.__file__).parent
ADAPTERS = sorted([*PACKAGE.glob("compat/**/*.py"), *PACKAGE.glob("frameworks/*.py")])
FUNCTIONS = [
    "cross_entropy",
    "divergence",
    "objective",
    "score",
    "token_loss",
    "token_terms",
    "top_k",
]


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_an_adapter_imports_only_public_names_and_other_adapters(path):
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    imported = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*base, *filter(None, (node.module or "").split(".")))
            imported += [(*module, each.name) for each in node.names]
        elif isinstance(node, ast.Import):
            imported += [tuple(each.name.split(".")) for each in node.names]
    used = {name[1] for name in imported if name[0] == "kloss"}
    assert used <= {*kloss.__all__, "compat", "frameworks"}


@pytest.mark.parametrize("name", [*FUNCTIONS, "Linear", "TopK", "Shard"])
def test_every_argument_is_spelled_out_and_documented(name):
    public = getattr(kloss, name)
    entries = re.findall(r"^    (\w+(?:, \w+)*): ", inspect.getdoc(public), re.M)
    assert sorted(", ".join(entries).split(", ")) == sorted(inspect.signature(public).parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_defaults_in_a_signature_are_the_librarys(name):
    parameters = inspect.signature(getattr(kloss, name)).parameters
    keys = {each: {"z_loss": "z_weight"}.get(each, each) for each in parameters}
    numbers = [each for each in parameters if type(parameters[each].default) in (int, float)]
    assert numbers
    for each in numbers:
        assert parameters[each].default == kloss._core.DEFAULTS[keys[each]], each


@pytest.mark.parametrize(
    "make",
    [
        lambda: kloss.top_k(torch.randn(2, 5), 2),
        lambda: kloss.patch(StoredModel()),
        lambda: kloss.Transform(2.0),
        lambda: kloss.objective(torch.randn(2, 5), torch.tensor([1, 2])),
        lambda: kloss.cross_entropy,
        lambda: [liger.LigerJSD(), liger.LigerFusedCETVDLoss(), liger.LigerMegatronCrossEntropy()],
    ],
)
def test_a_pickle_names_public_paths_only(make):
    data = pickle.dumps(value := make(), protocol=2)
    names = [name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"]
    ours = [name for name in names if name.startswith("kloss")]
    assert ours
    assert not [name for name in ours if re.search(r"[. ]_", name)]
    assert type(pickle.loads(data)) is type(value)


def test_objective_gives_log_probs_at_ids_beside_its_loss(device):
    x, labels = leaf(4, 30, device=device), torch.randint(30, (4,), device=device)
    ids = torch.randint(30, (4, 3), device=device)
    result = kloss.objective(x, labels, ids=ids, rows=["log_probs", "mean_logit"])
    exact = x.detach().double().requires_grad_()
    log_probs = exact.log_softmax(-1).gather(-1, ids)
    assert_loss(result.rows["log_probs"], log_probs)
    assert_close(result.rows["mean_logit"], x.detach().mean(-1))
    (result.loss + result.rows["log_probs"].sum()).backward()
    (F.cross_entropy(exact, labels) + log_probs.sum()).backward()
    assert_close(x.grad, exact.grad.float())


def test_detached_rows_have_their_values_and_no_gradient(device):
    x, labels = leaf(4, 30, device=device), labels_for((4,), 30, device)
    plain, detached = (
        kloss.objective(x, labels, rows=["entropy"], detach_rows=each) for each in (False, True)
    )
    assert plain.rows["entropy"].requires_grad
    assert not detached.rows["entropy"].requires_grad
    assert_close(detached.rows, plain.rows)
    assert_close(*(torch.autograd.grad(each.loss, x) for each in (detached, plain)))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_objective_writes_or_adds_to_a_given_gradient(device, accumulate, reduction):
    x, labels = leaf(4, 30, device=device), labels_for((4,), 30, device)
    expected = kloss.cross_entropy(x, labels, reduction=reduction)
    (exact,) = torch.autograd.grad(expected.sum(), x)
    total = torch.ones_like(x)
    options = {"gradient": total, "accumulate": accumulate, "reduction": reduction}
    assert_close(kloss.objective(x.detach(), labels, **options).loss, expected)
    assert_close(total, exact + accumulate)
    with pytest.raises(ValueError, match="logits requires a gradient"):
        kloss.objective(x, labels, **options)


def test_a_detached_linear_serves_as_a_teacher(device):
    hidden, weight, other = (leaf(rows, 8, device=device) for rows in (4, 30, 30))
    student, teacher = kloss.Linear(hidden, weight), kloss.Linear(hidden, other)
    with pytest.raises(ValueError, match="teacher_gradient"):
        kloss.divergence(student, teacher, "forward_kl")
    loss = kloss.divergence(student, teacher.detach(), "forward_kl")
    assert_close(loss, kloss.divergence(student, (hidden @ other.T).detach(), "forward_kl"))


def test_a_tokens_function_may_call_kloss(device):
    hidden, weight = leaf(4, 8, device=device), leaf(30, 8, device=device)
    labels, other = torch.randint(30, (4,), device=device), torch.randn(4, 30, device=device)

    def function(terms, logits, labels):
        return terms.log_prob * kloss.token_terms(logits, labels).entropy

    layer = kloss.Linear(hidden, weight)
    loss = kloss.token_loss(layer, labels, function, other, labels).loss
    expected = function(kloss.token_terms(layer, labels), other, labels).mean()
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, (hidden, weight)) for each in (loss, expected)))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def counted_in_inference_mode(function):
    def run(*arguments):
        with torch.inference_mode(), FlopCounterMode(display=False):
            return function(*arguments)

    return run


@pytest.mark.parametrize("wrap", [compiled, counted_in_inference_mode])
def test_a_given_gradient_is_written_through_the_operators_too(device, wrap):
    x, labels = leaf(4, 30, device=device), labels_for((4,), 30, device)
    expected, total = kloss.cross_entropy(x, labels), torch.ones_like(x)
    run = wrap(lambda x, total: kloss.objective(x, labels, gradient=total, accumulate=True).loss)
    assert_close(run(x.detach(), total), expected)
    assert_close(total, torch.autograd.grad(expected, x)[0] + 1)


@pytest.mark.parametrize("wrap", [lambda function: function, counted_in_inference_mode])
@pytest.mark.parametrize("bad", [torch.zeros(4, 31), torch.zeros(4, 30).double()])
def test_a_wrong_gradient_is_named(wrap, bad):
    labels = torch.zeros(4, dtype=torch.long)
    with pytest.raises(kloss.ArgumentError, match=r"^kloss: gradient is torch\.float"):
        wrap(lambda: kloss.objective(torch.zeros(4, 30), labels, gradient=bad))()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_tokens_function_may_change_its_terms(device, inplace):
    x, labels = leaf(4, 30, device=device), labels_for((4,), 30, device)
    loss = kloss.token_loss(x * 1, labels, lambda t: t.log_prob.neg_(), inplace=inplace).loss
    expected = F.cross_entropy(x, labels)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, x) for each in (loss, expected)))


X = torch.zeros(3, 4)
MISSING = [
    ("target", lambda: liger.liger_cross_entropy(X, None)),
    ("target", lambda: liger.liger_fused_linear_cross_entropy(X, X, None)),
    ("target", lambda: liger.LigerFusedCETVDLoss()(X, X, None)),
    ("true_labels", lambda: liger.LigerFusedLinearJSDLoss()(X, X, X, X, None)),
    ("teacher_input", lambda: liger.liger_fused_linear_jsd(X, X, None, X)),
]


@pytest.mark.parametrize(("name", "call"), MISSING)
def test_a_drop_in_names_a_missing_tensor(name, call):
    with pytest.raises(TypeError, match=f"{name} is a NoneType; it must be a tensor"):
        call()
