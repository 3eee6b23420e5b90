"""The formulas in float64 PyTorch, and how near kloss must be to them."""

import kloss
import torch
import torch.nn.functional as F


def _devices():
    if not torch.cuda.is_available():
        return ["cpu"]
    try:
        kloss.cross_entropy(torch.zeros(1, 1).cuda(), torch.zeros(1).long().cuda())
    except ValueError as error:
        assert "this build has no CUDA" in str(error)
        return ["cpu"]
    return ["cpu", "cuda"]


DEVICES = _devices()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = ["cross_entropy", "forward_kl", "reverse_kl", "jsd"]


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


def divergence(u, v, kind, beta=0.5):
    log_q, log_p = u.log_softmax(-1), v.log_softmax(-1)

    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    if kind == "jsd":
        log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
        return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    if kind == "cross_entropy":
        return -(log_p.exp() * log_q).sum(-1)
    return kl(log_p, log_q) if kind == "forward_kl" else kl(log_q, log_p)


def entropy(u):
    return -(u.softmax(-1) * u.log_softmax(-1)).sum(-1)


def assert_loss(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=1e-5, atol=2e-6)


def assert_gradient(actual, expected, roundings=1, summed=None):
    """Element by element. The C++ tests bound each element by its own formula's terms; here a
    share of the largest element stands in for those. `summed` is the type of a GEMM's operands."""
    info = torch.finfo(actual.dtype)
    largest = expected.abs().max().item() if expected.numel() else 0
    share = 1e-5 if summed in (None, torch.float32) else torch.finfo(summed).eps
    atol = share * largest + info.smallest_normal * info.eps
    torch.testing.assert_close(
        actual.double(), expected, rtol=roundings * info.eps + 3e-5, atol=atol
    )


def assert_same_training(inputs, ours, theirs, upstream=None, **tolerance):
    """Both take `inputs`; `theirs` gets them in float64."""
    doubles = [double(each) for each in inputs]
    expected, actual = theirs(*doubles), ours(*inputs)
    assert_loss(actual, expected)
    upstream = torch.rand_like(actual) + 0.5 if upstream is None else upstream
    gradients = torch.autograd.grad(actual, inputs, upstream)
    exact = torch.autograd.grad(expected, doubles, upstream.double())
    for each, gradient, answer in zip(inputs, gradients, exact, strict=True):
        assert gradient.dtype == each.dtype
        assert_gradient(gradient, answer, **tolerance)
