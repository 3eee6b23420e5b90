"""The formulas in float64 PyTorch, and how near kloss must be to them."""

import kloss
import torch
import torch.nn.functional as F
from exact import Term, exact_gradients

DEVICES = ["cpu", "cuda"] if kloss.build_info()["cuda"] and torch.cuda.is_available() else ["cpu"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = ["cross_entropy", "forward_kl", "reverse_kl", "jsd", "tvd"]


def leaf(*shape, device="cpu", dtype=torch.float32, spread=2.0):
    """Multiples of 1/16, whose products sum exactly."""
    return ((torch.randn(shape) * spread * 16).round() / 16).to(device, dtype).requires_grad_()


def labels_for(shape, size, device="cpu"):
    labels = torch.randint(size, shape)
    labels.view(-1)[1::5] = -100
    return labels.to(device)


def double(tensor):
    return tensor.detach().double().requires_grad_()


def transformed(x, scale=1.0, softcap=None, temperature=1.0):
    x = scale * x
    return (x if softcap is None else softcap * torch.tanh(x / softcap)) / temperature


def cross_entropy(u, labels, **options):
    loss = F.cross_entropy(u.reshape(-1, u.shape[-1]), labels.reshape(-1), **options)
    return loss.view(labels.shape) if loss.dim() else loss


def _loss(value):
    """A term that is itself a loss brings its absolute tolerance along."""
    return value.abs()[..., None] + 2e-6 / 3e-5


def _kl(log_a, log_b):
    return (log_a.exp() * (log_a - log_b)).sum(-1)


def _kl_magnitude(log_q, log_other):
    return log_q.exp() * (log_q.abs() + log_other.abs() + _loss(_kl(log_q, log_other)))


def divergence(u, v, kind, beta=0.5):
    log_p = v.detach().log_softmax(-1)

    def log_mixture(log_q):
        return (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()

    def jsd(log_q):
        log_m = log_mixture(log_q)
        return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)

    log_q = u.detach().log_softmax(-1)
    both = log_q.exp() + log_p.exp()
    formula, magnitude = {
        "cross_entropy": (lambda log_q: -(log_p.exp() * log_q).sum(-1), both),
        "forward_kl": (lambda log_q: _kl(log_p, log_q), both),
        "reverse_kl": (lambda log_q: _kl(log_q, log_p), _kl_magnitude(log_q, log_p)),
        "jsd": (jsd, (1 - beta) * _kl_magnitude(log_q, log_mixture(log_q))),
        "tvd": (lambda log_q: (log_q.exp() - log_p.exp()).abs().sum(-1) / 2, log_q.exp()),
    }[kind]
    return Term.apply(u, lambda u: formula(u.log_softmax(-1)), magnitude)


def top_k_divergence(u, teacher, kind):
    """Each row's, by autograd alone. The tail is one more class, which some do not count."""
    listed = teacher.ids >= 0
    q = u.softmax(-1).gather(-1, teacher.ids.clamp(min=0)) * listed
    p = torch.where(listed, teacher.log_probs.double().exp(), 0)
    if teacher.tail in ("zero", "renormalize"):
        p = F.normalize(p, 1, -1)
    if teacher.tail == "renormalize":
        q = F.normalize(q, 1, -1)
    if teacher.tail in ("bucket", "zero"):
        rest = (1 - p.sum(-1, True)).clamp(min=teacher.tail_floor) * (teacher.tail == "bucket")
        p, q = torch.cat([p, rest], -1), torch.cat([q, 1 - q.sum(-1, True)], -1)

    def kl(a, b):
        return a * (a.clamp(min=1e-300).log() - b.clamp(min=1e-300).log())

    classes = {
        "cross_entropy": -p * q.clamp(min=1e-300).log(),
        "forward_kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "jsd": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
        "tvd": (p - q).abs() / 2,
    }[kind]
    return classes.sum(-1) * listed.any(-1)


def entropy(u):
    log_q = u.detach().log_softmax(-1)
    magnitude = _kl_magnitude(log_q, torch.zeros_like(log_q))
    return Term.apply(u, lambda u: -(u.softmax(-1) * u.log_softmax(-1)).sum(-1), magnitude)


def assert_loss(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=1e-5, atol=2e-6)


def assert_gradient(actual, exact, roundings=1, summed=None, parts=1):
    """The tolerance of docs/losses.md. `summed` is the type of a linear layer's operands.

    A gradient that is rescaled in backward has two `roundings`.
    """
    info = torch.finfo(actual.dtype)
    size = exact.value.abs().clamp(min=info.smallest_normal)
    last_place = size.log2().floor().exp2() * info.eps
    share = 3e-5 + (0 if summed in (None, torch.float32) else torch.finfo(summed).eps)
    share += (parts - 1) * info.eps / 2
    allowed = (roundings * last_place + share * exact.magnitude).clamp(min=1e-30)
    assert actual.shape == exact.value.shape
    excess = (actual.double() - exact.value).abs() / allowed
    assert (excess <= 1).all(), f"{excess.max()} times the tolerance"


def assert_same_training(inputs, ours, theirs, upstream=None, **tolerance):
    """Both take `inputs`; `theirs` gets them in float64."""
    doubles = [double(each) for each in inputs]
    expected, actual = theirs(*doubles), ours(*inputs)
    assert_loss(actual, expected)
    upstream = torch.rand_like(actual) + 0.5 if upstream is None else upstream
    gradients = torch.autograd.grad(actual, inputs, upstream)
    exact = exact_gradients(expected, doubles, upstream)
    for each, gradient, answer in zip(inputs, gradients, exact, strict=True):
        assert gradient.dtype == each.dtype
        assert_gradient(gradient, answer, **tolerance)
