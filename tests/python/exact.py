"""Float64 gradients, each element with the summed magnitudes of its formula's terms.

docs/losses.md states a gradient's tolerance in those. They come from a second backward pass, in
which every step passes on the magnitude of what it would have passed on.
"""

from dataclasses import dataclass

import torch


@dataclass
class Exact:
    value: torch.Tensor
    magnitude: torch.Tensor

    def __getitem__(self, index):
        return Exact(self.value[index], self.magnitude[index])


class Term(torch.autograd.Function):
    """A row's term `formula(u)`, whose gradient has the given summed magnitudes."""

    @staticmethod
    def forward(ctx, u, formula, magnitude):
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            value = formula(u)
            (ctx.gradient,) = torch.autograd.grad(value.sum(), u)
        ctx.magnitude = magnitude
        return value.detach()

    @staticmethod
    def backward(ctx, upstream):
        return upstream[..., None] * ctx.gradient, None, None


def _magnitudes(node, passed, received):
    """A step that sums terms of either sign is redone; for the others, dropping the sign is all."""
    given, name = received[0], node.name()
    if given is None:
        return passed
    if name == "TermBackward":
        return (given[..., None] * node.magnitude, *passed[1:])
    if name == "LogSoftmaxBackward0":
        return (given + node._saved_result.exp() * given.sum(-1, keepdim=True),)
    if name in ("MmBackward0", "AddmmBackward0"):
        *bias, left, right = passed
        first = node._saved_self if name == "MmBackward0" else node._saved_mat1
        return (
            *bias,
            left if left is None else given @ node._saved_mat2.abs().T,
            right if right is None else first.abs().T @ given,
        )
    return tuple(each if each is None else each.abs() for each in passed)


def exact_gradients(output, inputs, upstream=None):
    upstream = torch.ones_like(output) if upstream is None else upstream.double()
    values = torch.autograd.grad(output, inputs, upstream, retain_graph=True)
    hooks, waiting = {}, [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in hooks and node.next_functions:
            hooks[node] = node.register_hook(lambda *flow, node=node: _magnitudes(node, *flow))
            waiting += [following for following, _ in node.next_functions]
    magnitudes = torch.autograd.grad(output, inputs, upstream.abs(), retain_graph=True)
    for hook in hooks.values():
        hook.remove()
    return [Exact(*pair) for pair in zip(values, magnitudes, strict=True)]
